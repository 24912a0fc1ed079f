"""Execution of `/v1/sql` statements: dispatch, SHOW, DELETE and EXPLAIN."""
