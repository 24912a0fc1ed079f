"""The HTTP client: connection pooling, retries, failover, TLS and proxies."""
