"""Parses and validates user SQL, and generates the SQL that is executed."""
