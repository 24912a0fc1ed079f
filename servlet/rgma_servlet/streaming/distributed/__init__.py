"""Continuous queries that merge the streams of several sites."""
