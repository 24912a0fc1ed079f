"""Benchmarks of a site backed by JetStream and PostgreSQL: insert throughput, resource usage and failover time."""
