"""Report ingestion: mappings convert one XML or JSON report into rows of several tables."""
