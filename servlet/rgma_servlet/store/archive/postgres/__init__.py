"""Archive tables in a user's PostgreSQL database. docs/reference/postgresql.md describes the tables."""

from rgma_servlet.store.archive.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
