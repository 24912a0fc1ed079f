"""Status, health checks and Prometheus metrics."""
