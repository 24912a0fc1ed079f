"""The data directory: its lock, its permissions, and the address file by which local clients find the servlet."""

import fcntl
import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO

from rgma import files, local
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError


class DataDirectory:
    """An exclusively locked data directory, which is created if necessary.

    Raises `PermanentError`: `folder_in_use` if it is already locked, `bad_setting` if it is not dedicated to R-GMA.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._address_file: IO[str] | None = None
        files.create_directory(self.path)
        _check_dedicated(self.path)
        # The kernel releases the lock however the process ends.
        self._lock_file = (self.path / "lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise PermanentError(ErrorCode.FOLDER_IN_USE, f"another servlet is running in {self.path}") from None
        (self.path / local.ADDRESS_FILE).unlink(missing_ok=True)
        _restrict_permissions(self.path)

    def publish_address(self, url: str, certificate: str | None = None) -> None:
        """Create the address file atomically and already locked.

        The lock tells clients that `url` belongs to a running servlet.
        """
        temporary_path = self.path / f"{local.ADDRESS_FILE}.draft"
        self._address_file = temporary_path.open("w")
        fcntl.flock(self._address_file, fcntl.LOCK_EX)
        json.dump({"url": url} | ({"certificate": certificate} if certificate else {}), self._address_file)
        self._address_file.flush()
        temporary_path.replace(self.path / local.ADDRESS_FILE)

    def withdraw_address(self) -> None:
        if self._address_file:
            (self.path / local.ADDRESS_FILE).unlink(missing_ok=True)
            self._address_file.close()
            self._address_file = None

    def close(self) -> None:
        self.withdraw_address()
        self._lock_file.close()


def _check_dedicated(directory: Path) -> None:
    """Reject a shared, home or other user's directory, where removing group and other permissions would do harm."""
    file_status, home = directory.stat(), Path(os.path.expanduser("~")).resolve()
    is_home = home.is_relative_to(directory.resolve()) and any(home.glob(".*")) and not (directory / "lock").exists()
    if file_status.st_uid != os.geteuid() or file_status.st_mode & stat.S_ISVTX or is_home:
        reason = f"{directory} is a shared, home or other user's directory; use a dedicated one, such as a subdirectory"
        raise PermanentError(ErrorCode.BAD_SETTING, reason)


def _restrict_permissions(directory: Path) -> None:
    """Remove group and other permissions recursively, as a copy or an unpacked backup may have them.

    Symlinks are not followed.
    """
    descendants = (
        Path(parent, name) for parent, subdirectories, names in os.walk(directory) for name in (*subdirectories, *names)
    )
    for path in (directory.resolve(), *descendants):
        with suppress(FileNotFoundError):
            file_status = path.lstat()
            is_owned = file_status.st_uid == os.geteuid()  # False for lost+found, for example.
            if is_owned and file_status.st_mode & 0o077 and not stat.S_ISLNK(file_status.st_mode):
                path.chmod(stat.S_IMODE(file_status.st_mode) & ~0o077)
