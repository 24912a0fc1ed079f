"""The shell's input history, in a file that only its owner can read."""

import os
from pathlib import Path

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from rgma import files
from rgma_cli.loader.checkpoints import get_state_directory
from rgma_cli.messages import print_message


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        try:
            # The file may have been deleted since the last write.
            _create_private_file(Path(os.fsdecode(self.filename)))
            super().store_string(string.encode(errors="replace").decode())
        except OSError:
            pass  # A full disk must not prevent the statement from running.


def _create_private_file(path: Path) -> None:
    files.create_directory(path.parent)
    path.touch(0o600)
    # Skip devices: a symbolic link to /dev/null is the usual way to disable history.
    if path.is_file():
        path.chmod(0o600)


def open_history() -> History:
    path = get_state_directory() / "sql-history"
    try:
        _create_private_file(path)
        path.open("rb").close()
    except OSError as error:
        print_message(f"history will not be saved in {path}: {error.strerror}")
        return InMemoryHistory()
    return _PrivateHistory(path)
