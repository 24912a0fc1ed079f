"""A PostgreSQL server for tests, on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.harness.programs import find_program, require_program

_READY_MESSAGE = b"database system is ready to accept connections"


def find_bin_directory():
    """Return the directory of the server's programs, or None."""
    initdb = find_program("initdb")
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    def __init__(self, bin_directory):
        self._bin_directory = bin_directory
        # Not under pytest's directory, which only its owner can enter.
        self._directory = Path(tempfile.mkdtemp(prefix="rgma-postgres-"))
        self._process_options = {"cwd": self._directory}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            account = pwd.getpwnam("nobody")
            os.chown(self._directory, account.pw_uid, account.pw_gid)
            self._process_options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        self._database_counter = itertools.count()
        self._server = None
        # A bound socket that does not listen reserves the port while the server is stopped.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.url = self._build_url("postgres")
        options = ["--username=rgma", "--auth=trust", "--locale=C", "--encoding=UTF8", "--no-sync"]
        subprocess.run(
            [bin_directory / "initdb", "data", *options], check=True, stdout=subprocess.DEVNULL, **self._process_options
        )
        self.start()

    def start(self):
        """Start the server if it is not running, and wait until it accepts connections."""
        if self._server:
            return
        options = ["-h", "127.0.0.1", "-p", str(self.port), "--unix_socket_directories=", "--fsync=off"]
        self._server = subprocess.Popen(
            [self._bin_directory / "postgres", "-D", "data", *options], stderr=subprocess.PIPE, **self._process_options
        )
        log = b""
        # An unread pipe would fill and block the server. Closing it only discards the log.
        with self._server.stderr:
            while _READY_MESSAGE not in log:
                line = self._server.stderr.readline()
                assert line, f"PostgreSQL did not start:\n{log.decode()}"
                log += line

    def stop(self, mode="fast"):
        """Stop the server, which closes every connection. Mode "immediate" forces crash recovery at the next start."""
        if self._server:
            self._server.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
            self._server.wait()
            self._server = None

    def create_database(self, options=""):
        """Create an empty database, and return its URL."""
        name = f"test{next(self._database_counter)}"
        self.execute(self.url, f"CREATE DATABASE {name} {options}")
        return self._build_url(name)

    @staticmethod
    def execute(url, sql):
        """Execute `sql` in autocommit mode, and return the rows of its first statement."""
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description is not None else None

    def close(self):
        self.stop()
        self._reservation.close()
        shutil.rmtree(self._directory)

    def _build_url(self, database):
        return f"postgresql://rgma:secret@127.0.0.1:{self.port}/{database}"


@pytest.fixture(scope="session")
def postgres():
    """A shared server. A test that stops it must start it again."""
    require_program("initdb", "postgresql")
    with closing(Postgres(find_bin_directory())) as server:
        yield server
