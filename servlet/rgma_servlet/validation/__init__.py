"""Validates inserted values and converts them to a typed vector. Errors identify the row and column."""
