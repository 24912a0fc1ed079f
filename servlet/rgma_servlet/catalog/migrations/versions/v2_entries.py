"""Stores tables and tokens as versioned entries, like sites and coverage, so that other servlets can replicate them."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    connection, old_metadata = op.get_bind(), sa.MetaData()
    servlet_id = connection.scalar(sa.text("SELECT id FROM servlet"))
    rows = []
    for table_id, table in connection.execute(sa.Table("tables", old_metadata, autoload_with=connection).select()):
        for republisher in table["followers"] if table else ():
            republisher |= {"site": servlet_id, "created": 0}
        # Each servlet creates these locally.
        is_unmodified_builtin = table and table["owner"] is None and not table["grants"]
        rows.append(("table", str(table_id), table, 0 if is_unmodified_builtin else 1))
    for token in connection.execute(sa.Table("tokens", old_metadata, autoload_with=connection).select()).mappings():
        rows.append(("token", token["id"], {**token, "issuer": servlet_id}, 1))
    entries = op.create_table(
        "entries",
        sa.Column("kind", sa.String(16), primary_key=True),
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("content", sa.JSON(none_as_null=True)),
        sa.Column("version", sa.BigInteger, nullable=False, index=True),
        sa.Column("written", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(entries, [dict(zip(entries.c.keys(), (*row, row[-1]), strict=True)) for row in rows])
    op.drop_table("tables")
    op.drop_table("tokens")
    versions = op.create_table("versions", sa.Column("version", sa.BigInteger, primary_key=True, autoincrement=False))
    op.bulk_insert(versions, [{"version": 0}, {"version": 1}])
    op.add_column("servlet", sa.Column("grid", sa.String(16)))
    op.add_column("servlet", sa.Column("version", sa.BigInteger))
    op.add_column("servlet", sa.Column("is_copy", sa.Boolean))
    op.execute(f"UPDATE servlet SET grid = id, version = {1 if rows else 0}, is_copy = false")
    op.create_table(
        "heartbeats",
        sa.Column("site", sa.String(16), primary_key=True),
        sa.Column("time", sa.BigInteger, nullable=False),
        sa.Column("producers", sa.Integer, nullable=False),
    )
