"""Prometheus remote write, against VictoriaMetrics: `python -m benchmarks.remote_write`."""
