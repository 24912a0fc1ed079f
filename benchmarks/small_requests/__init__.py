"""Benchmarks of many small publishers and many streams, with clients that cost far less than the server."""
