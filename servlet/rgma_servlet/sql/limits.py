"""Rejects SQL that is too long or too deeply nested, before it is parsed."""

from itertools import accumulate

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.sql.scanner import Scanner

_DEPTH_CHANGES = {"(": 1, "[": 1, ")": -1, "]": -1}


def check_size(sql: str, max_length: int, max_depth: int) -> None:
    """Raise `PermanentError` (`too_large`) if `sql` exceeds `max_length` characters or `max_depth` nested brackets."""
    if len(sql) > max_length:
        reason = f"the SQL has {len(sql):,} characters; the limit is {max_length:,} (max_sql_length)"
        raise PermanentError(ErrorCode.TOO_LARGE, reason)
    if sql.count("(") + sql.count("[") > max_depth:
        depth = max(accumulate(_DEPTH_CHANGES.get(token, 0) for token in Scanner(sql).tokens))
        if depth > max_depth:
            reason = f"the SQL is nested too deeply: max_sql_depth allows {max_depth} brackets, not {depth:,}"
            raise PermanentError(ErrorCode.TOO_LARGE, reason)
