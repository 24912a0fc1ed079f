"""The tables in which archivers store tuples: in the servlet's DuckDB store or in PostgreSQL."""
