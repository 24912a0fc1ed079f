"""The value types that are stored in the catalog."""
