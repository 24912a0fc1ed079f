"""Ingestion from monitoring agents, in InfluxDB line protocol and Prometheus remote write.

`line_protocol` and `remote_write` parse a request into `points.Points`. `writer.AgentWriter` gives each tag and field
a column (`column_mapper`), drops resent lines (`deduplication`) and resent remote-write requests (`retries`), and
stores the points through `ingest.inserts`.
"""
