"""PostgreSQL connections, and conversion of driver errors to R-GMA errors."""

import os
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
lazy import psycopg

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError

Session = sa.Connection
# Selects the driver only: libpq parses the real URL, in `parse_connect_arguments`.
DRIVER_URL = "postgresql+psycopg://"
URL_PREFIXES = ("postgresql://", "postgres://")

# These detect an unresponsive server after about 30 seconds. Parameters in the URL override them.
_CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "application_name": "rgma",
}
_TRANSACTION_SETTINGS = {
    # Values are read as text, whose form must not depend on the database's defaults.
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "extra_float_digits": "3",
    "standard_conforming_strings": "on",
    "lock_timeout": "30s",
    "jit": "off",
}
# With these the server closes the connection of an unreachable servlet, and releases its locks.
_SERVER_KEEPALIVES = {"tcp_keepalives_idle": "15", "tcp_keepalives_interval": "5", "tcp_keepalives_count": "3"}
# Replacements for the driver's messages, which would disclose the host and the user.
_CONNECTION_ERROR_CAUSES = {
    "authentication failed": "authentication failed",
    "no password supplied": "a password is required",
    "pg_hba.conf": "its pg_hba.conf rejects the connection",
    "does not exist": "the database or the user does not exist",
    "too many": "it has too many connections",
    "timeout": "the connection timed out",
}


class Database:
    """A lazily created connection pool. `display_name` identifies the database in error messages.

    Settings are local to each transaction, because a pooler may run the next one in another server session.
    """

    def __init__(self, display_name: str, url: str, **settings: str) -> None:
        self.display_name = display_name
        self._set_statements = _format_settings("LOCAL", _TRANSACTION_SETTINGS | settings)
        self._url = url
        self._engine: sa.Engine | None = None
        self._engine_lock = threading.Lock()

    @contextmanager
    def begin_transaction(self) -> Iterator[Session]:
        with self.convert_errors(), self._get_engine().begin() as session:
            execute_sql(session, self._set_statements)
            yield session

    @contextmanager
    def listen_to_channel(self, channel: str) -> Iterator[Any | None]:
        """Yield a driver connection whose `notifies` waits for `channel`, or None through a pooler."""
        connection = self._get_engine().raw_connection()
        try:
            listener: Any = connection.driver_connection
            if is_direct := _is_direct_connection(listener):
                listener.execute(f"LISTEN {channel}")
            listener.commit()
            yield listener if is_direct else None
        finally:
            connection.invalidate()

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Convert driver errors to `TemporaryError` (`store_error` or `store_unreachable`)."""
        engine = self._get_engine()
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, engine.dialect.loaded_dbapi.Error) as error:
            raise self._convert_error(error) from None

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _get_engine(self) -> sa.Engine:
        with self._engine_lock:
            if self._engine is None:
                self._engine = sa.create_engine(
                    DRIVER_URL,
                    connect_args=self._build_connect_arguments(),
                    isolation_level="READ COMMITTED",
                    pool_pre_ping=True,
                    max_overflow=25,
                )
                sa.event.listen(self._engine, "connect", _enable_server_keepalives)
            return self._engine

    def _build_connect_arguments(self) -> dict[str, Any]:
        arguments = _CONNECTION_DEFAULTS | parse_connect_arguments(self._url, self.display_name)
        if "," in arguments.get("host", "") and "PGTARGETSESSIONATTRS" not in os.environ:
            arguments.setdefault("target_session_attrs", "read-write")  # libpq's default also accepts a standby.
        return arguments

    def _convert_error(self, error: Exception) -> TemporaryError:
        if (state := get_sqlstate(error)) and not state.startswith(("08", "57P")):
            reason = _unwrap_error(error).diag.message_primary
            return TemporaryError(ErrorCode.STORE_ERROR, f"{self.display_name} reports: {reason:.1000}")
        message = str(_unwrap_error(error))
        causes = (f": {cause}" for substring, cause in _CONNECTION_ERROR_CAUSES.items() if substring in message)
        return TemporaryError(ErrorCode.STORE_UNREACHABLE, f"{self.display_name} cannot be reached{next(causes, '')}")


def parse_connect_arguments(url: str, display_name: str) -> dict[str, Any]:
    """Convert a libpq URL to arguments of `psycopg.connect`.

    Errors name `display_name`, since `url` may contain a password.
    """
    try:
        arguments = psycopg.conninfo.conninfo_to_dict(url) if url.startswith(URL_PREFIXES) else None
    except psycopg.ProgrammingError:
        arguments = None
    # With an unencoded / in the password, libpq takes the start of the password for the port.
    if arguments is None or not re.fullmatch("[0-9,]*", str(arguments.get("port", ""))):
        advice = "check the names of its parameters, and percent-encode any /, @ or % in its password"
        reason = f"the url of {display_name} is not a valid postgresql:// URL; {advice}"
        raise PermanentError(ErrorCode.BAD_SETTING, reason)
    # A prepared statement is session state, and would outlive the column types that it was planned for.
    return {**arguments, "client_encoding": "UTF8", "prepare_threshold": None}


def _format_settings(scope: str, settings: dict[str, str]) -> str:
    return "; ".join(f"SET {scope} {name} = '{value}'" for name, value in settings.items())


def _is_direct_connection(connection: Any) -> bool:
    """Return False behind a pooler such as pgbouncer, which reports its own process id in the handshake."""
    return bool(connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid)


def _enable_server_keepalives(connection: Any, _: object) -> None:
    if _is_direct_connection(connection):  # Behind a pooler, the server's socket is not the servlet's.
        connection.execute(_format_settings("SESSION", _SERVER_KEEPALIVES))
    connection.commit()


def execute_sql(session: Session, statement: str) -> sa.CursorResult[*tuple[Any, ...]]:
    """Execute `statement` without parameter substitution, so a % or : in an identifier is literal."""
    return session.exec_driver_sql(statement, execution_options={"no_parameters": True})


def stream_rows(session: Session, query: str, *params: object) -> Generator[tuple[Any, ...]]:
    """Yield the rows of `query` one at a time, in binary format. Intended for large rows."""
    driver_connection: Any = session.connection.driver_connection
    with driver_connection.cursor(binary=True) as cursor:
        yield from cursor.stream(query, params)


def acquire_writer_lock(session: Session, key: int) -> None:
    """Take a shared advisory lock on the 63-bit `key` until the transaction ends."""
    execute_sql(session, f"SELECT pg_advisory_xact_lock_shared({key:d})")


def terminate_writers(session: Session, key: int) -> None:
    """Terminate the sessions that hold the writer lock `key`, and take it exclusively.

    On return, each of their transactions has committed or never will. A suspended servlet's would otherwise stay open.
    """
    writers = f"""
        FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ShareLock' AND objsubid = 1
        AND (classid::bigint << 32) + objid::bigint = {key:d}
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    """
    execute_sql(session, f"SELECT pg_terminate_backend(pid) {writers}")
    execute_sql(session, f"SELECT pg_advisory_xact_lock({key:d})")


def _unwrap_error(error: Exception) -> Any:
    """Return the psycopg error. SQLAlchemy wraps it, except in COPY, which uses the driver directly."""
    return getattr(error, "orig", error)


def get_sqlstate(error: Exception) -> str:
    return getattr(_unwrap_error(error), "sqlstate", None) or ""
