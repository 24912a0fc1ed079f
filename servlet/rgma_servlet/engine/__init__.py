"""DuckDB connections and crash recovery."""
