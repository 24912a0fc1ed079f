"""Initial schema: the servlet id, table definitions, idempotency keys of DDL statements, and tokens."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    servlet = op.create_table("servlet", sa.Column("id", sa.String(16), primary_key=True))
    op.bulk_insert(servlet, [{"id": secrets.token_hex(8)}])
    op.create_table("tables", sa.Column("id", sa.Integer, primary_key=True), sa.Column("definition", sa.JSON))
    op.create_table(
        "statements",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("time", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.String(16), primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("groups", sa.JSON, nullable=False),
        sa.Column("roles", sa.JSON, nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("expires", sa.BigInteger),
        sa.Column("revoked", sa.BigInteger),
    )
