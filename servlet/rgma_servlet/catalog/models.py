"""The catalog's SQL tables. A change here requires a migration; a test checks that they agree."""

import sqlalchemy as sa

metadata = sa.MetaData()

servlet = sa.Table(
    "servlet",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("grid", sa.String(16)),
    sa.Column("version", sa.BigInteger),
    # True for a replica of another catalog, which must not accept local changes.
    sa.Column("is_copy", sa.Boolean),
)

entries = sa.Table(
    "entries",
    metadata,
    sa.Column("kind", sa.String(16), primary_key=True),
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("content", sa.JSON(none_as_null=True)),
    sa.Column("version", sa.BigInteger, nullable=False, index=True),
    # `Entry.origin_version`.
    sa.Column("written", sa.BigInteger, nullable=False),
)

# Every version of this catalog, to distinguish a lagging replica from one that has diverged.
versions = sa.Table("versions", metadata, sa.Column("version", sa.BigInteger, primary_key=True, autoincrement=False))

# Idempotency keys of executed statements, so that a retry does not execute one again.
statements = sa.Table(
    "statements",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("time", sa.BigInteger, nullable=False),
)

# Populated only when several registries share the catalog.
heartbeats = sa.Table(
    "heartbeats",
    metadata,
    sa.Column("site", sa.String(16), primary_key=True),
    sa.Column("time", sa.BigInteger, nullable=False),
    sa.Column("producers", sa.Integer, nullable=False),
)
