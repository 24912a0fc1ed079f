"""Reads and runs SQL scripts of several statements."""

from collections.abc import Callable
from typing import BinaryIO

import rgma
from rgma.error_codes import ErrorCode
from rgma_servlet.sql.scanner import split_statements


def read_script(file: BinaryIO) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise rgma.PermanentError(ErrorCode.BAD_FILE, f"line {line} of the SQL is not UTF-8 text") from None


def run_script(script: str, run_statement: Callable[[str], None]) -> None:
    """Call `run_statement` for each statement of `script`, and stop at the first error."""
    statements = split_statements(script)
    for number, statement in enumerate(statements, 1):
        try:
            run_statement(statement)
        except rgma.RGMAError as error:
            if len(statements) > 1:
                error.add_note(f"stopped at statement {number} of {len(statements)}")
            raise
