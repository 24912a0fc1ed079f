"""The harvester: copies an external log into a table, storing each record exactly once."""
