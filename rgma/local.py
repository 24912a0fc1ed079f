"""Discovery of the user's local servlet through the files in its data directory."""

import fcntl
import json
import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

ADDRESS_FILE = "servlet.json"
TOKEN_FILE = "admin.token"
_MAX_FILE_BYTES = 16 << 10


@dataclass(frozen=True)
class LocalServlet:
    url: str
    token: str = field(repr=False)
    # The certificate's fingerprint, if the servlet uses TLS.
    certificate: str | None


def get_default_data_directory() -> Path:
    if data_directory := os.environ.get("RGMA_DATA"):
        return Path(data_directory)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rgma"


def find_running_servlet(data_directory: Path) -> LocalServlet | None:
    """Return the servlet that is running in `data_directory`, or None.

    A servlet holds a lock on its address file until it exits. Without that lock, another process may own the port in
    the file, and must not receive the token.
    """
    # Called for every request, so it avoids file objects, which cost more than the system calls.
    try:
        address_file = os.open(f"{data_directory}/{ADDRESS_FILE}", os.O_RDONLY)
        try:
            fcntl.flock(address_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return _parse_files(os.read(address_file, _MAX_FILE_BYTES), _read_file(f"{data_directory}/{TOKEN_FILE}"))
        finally:
            os.close(address_file)
    except OSError:
        pass
    return None


def _read_file(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MAX_FILE_BYTES)
    finally:
        os.close(descriptor)


@lru_cache(maxsize=1)
def _parse_files(address_content: bytes, token_content: bytes) -> LocalServlet:
    address = json.loads(address_content)
    return LocalServlet(address["url"], token_content.decode().strip(), address.get("certificate"))
