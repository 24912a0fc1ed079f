"""Backup, restore, check and repair of a data directory."""
