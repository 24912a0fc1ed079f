"""Overhead of a grid of servlets compared with a single servlet, for GROUP BY, stream replay and query planning."""
