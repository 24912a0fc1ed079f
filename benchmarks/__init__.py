"""Benchmarks of R-GMA and comparable systems.

Each system runs alone on the same tuples, and every result is checked.
"""
