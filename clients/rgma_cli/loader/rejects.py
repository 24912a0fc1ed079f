"""Writes the rows that --skip-bad-rows skips to a file, verbatim, so that they can be fixed and loaded."""

from pathlib import Path
from typing import IO

from rgma import PermanentError
from rgma.error_codes import ErrorCode
from rgma_cli.loader.source import LineError
from rgma_cli.messages import print_message

_MAX_REPORTED_ROWS = 100


class RejectFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.row_count = 0
        self._header = ""
        self._file: IO[str] | None = None

    def add_row(self, error: LineError, text: str, header: str) -> None:
        """Write the row `text`, after `header` if the previous row had another."""
        if self._file is None:
            try:
                self._file = self.path.open("x", encoding="utf-8", errors="backslashreplace", newline="")
            except FileExistsError:
                reason = f"{self.path} already exists; move it, or choose another file with --rejects"
                raise PermanentError(ErrorCode.BAD_FILE, reason) from None
        if header != self._header:
            self._file.write(header)
            self._header = header
        self._file.write(text if text.endswith(("\n", "\r")) else f"{text}\n")
        self.row_count += 1
        if self.row_count <= _MAX_REPORTED_ROWS:
            print_message(f"skipped {error}")

    def __enter__(self) -> None:
        pass

    def __exit__(self, exception_type: object, *_: object) -> None:
        if self._file:
            self._file.close()
            if exception_type:  # A retry of the load finds the same rows.
                self.path.unlink()
