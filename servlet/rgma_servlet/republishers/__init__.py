"""Republishers: archivers, roll-ups and watches, and the log-consuming runner that they share."""
