"""The file loader: reads a file in chunks, validates all rows, then inserts them into a table."""
