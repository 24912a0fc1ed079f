"""Continuous queries: consumers, log scans and long polls."""
