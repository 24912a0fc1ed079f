"""Latest and history queries."""
