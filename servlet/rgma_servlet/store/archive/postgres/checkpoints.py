"""The table rgma_holdings: the owner of each archive table, and the state that commits with its rows."""

from typing import NamedTuple

import sqlalchemy as sa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.postgresql import Session, execute_sql
from rgma_servlet.store.archive.interface import State
from rgma_servlet.store.archive.postgres import ddl

# Format 2 added the column RgmaPacked to the dead-letter table.
FORMAT = 2
_CREATION_LOCK = int.from_bytes(b"rgma")

_CHECKPOINT_TABLE = sa.Table(
    "rgma_holdings",
    sa.MetaData(),
    sa.Column("number", sa.Integer, sa.Identity(), primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("holding_id", sa.Numeric(20), nullable=False),
    sa.Column("format", sa.Integer, nullable=False),
    # Counts commits, so that a writer can verify that the state is the one that it last saw.
    sa.Column("revision", sa.BigInteger, nullable=False),
    sa.Column("state", sa.JSON),
)


class Checkpoint(NamedTuple):
    number: int
    archive_id: int
    revision: int
    state: State | None


def has_checkpoint_table(session: Session) -> bool:
    return ddl.has_relation(session, _CHECKPOINT_TABLE.name)


def ensure_checkpoint_table(session: Session) -> None:
    """Create rgma_holdings if needed, and block the creation of other archive tables until the transaction ends."""
    execute_sql(session, f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
    _CHECKPOINT_TABLE.create(session, checkfirst=True)


def lock_checkpoint(session: Session, name: str) -> Checkpoint | None:
    """Lock and return the checkpoint of `name`. It waits for a commit in progress, which resolves one in doubt."""
    row = session.execute(
        sa.select(_CHECKPOINT_TABLE).where(_CHECKPOINT_TABLE.c.name == name).with_for_update()
    ).first()
    if row and row.format > FORMAT:
        raise PermanentError(ErrorCode.NEWER_FORMAT, f"the table {name} was written by a newer R-GMA ({row.format})")
    return Checkpoint(row.number, int(row.holding_id), row.revision, row.state) if row else None


def create_checkpoint(session: Session, name: str, archive_id: int) -> Checkpoint:
    insert = _CHECKPOINT_TABLE.insert().values(name=name, holding_id=archive_id, format=FORMAT, revision=0)
    return Checkpoint(session.execute(insert.returning(_CHECKPOINT_TABLE.c.number)).scalar_one(), archive_id, 0, None)


def save_checkpoint(session: Session, number: int, revision: int, state: State) -> None:
    update = _CHECKPOINT_TABLE.update().where(_CHECKPOINT_TABLE.c.number == number)
    session.execute(update.values(format=FORMAT, revision=revision, state=state))


def delete_checkpoint(session: Session, number: int) -> None:
    session.execute(_CHECKPOINT_TABLE.delete().where(_CHECKPOINT_TABLE.c.number == number))
