"""Table definitions, DDL and authorization."""
