"""Tokenizer for the statements that the servlet parses itself: DDL and INSERT.

Their grammar is small, any keyword may be a column name, and a general parser is far too slow for INSERT.
"""

import re
from collections.abc import Callable
from typing import NoReturn

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

_TOKEN = re.compile(
    r"""
      [(),]
    | '[^']*(?:''[^']*)*'
    | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*
    | \w+
    | "[^"]*(?:""[^"]*)*"
    | --[^\n]* | /\*.*?(?:\*/|\Z)
    | [^\s\ufeff]
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_PREFIXES = ("--", "/*")
END = ""
_SPECIAL_TOKEN_DESCRIPTIONS = {END: "the statement ends", "'": "found a quote that is never closed"}


def split_statements(script: str) -> list[str]:
    """Split `script` at semicolons outside quotes and comments. Empty statements are omitted."""
    statements, start = [], 0
    for token in _TOKEN.finditer(script):
        if token[0] == ";":
            statements.append(script[start : token.start()])
            start = token.end()
    return [text.strip() for text in (*statements, script[start:]) if Scanner(text).peek() != END]


class Scanner:
    """A cursor over the tokens of one statement. Syntax errors raise `PermanentError` (`bad_sql`)."""

    def __init__(self, sql: object) -> None:
        if not isinstance(sql, str):
            raise PermanentError(ErrorCode.BAD_REQUEST, f"SQL must be text, not {type(sql).__name__}")
        self._sql = sql
        self.tokens: list[str] = _TOKEN.findall(sql)
        if "--" in sql or "/*" in sql:
            self.tokens = [token for token in self.tokens if not token.startswith(_COMMENT_PREFIXES)]
        self.tokens.append(END)
        self.index = 0

    def peek(self) -> str:
        return self.tokens[self.index]

    def read_token(self) -> str:
        token = self.tokens[self.index]
        self.index += token != END
        return token

    def accept(self, *words: str) -> bool:
        """Consume the uppercase `words` if they are the next tokens, ignoring case. Return whether they were."""
        end = self.index + len(words)
        if tuple(map(str.upper, self.tokens[self.index : end])) != words:
            return False
        self.index = end
        return True

    def expect(self, *words: str) -> None:
        for word in words:
            if not self.accept(word):
                self.raise_syntax_error(word)

    def read_name(self, object_type: str) -> str:
        """Consume a bare or double-quoted identifier. `object_type` is used in the error message."""
        token = self.peek()
        if len(token) > 2 and token[0] == '"':
            return self.read_token()[1:-1].replace('""', '"')
        if not (token[:1].isalpha() or token[:1] == "_"):
            self.raise_syntax_error(f"the name of a {object_type}")
        return self.read_token()

    def read_string(self) -> str | None:
        """Consume a string literal and return its value. Return None if the next token is not one."""
        token = self.peek()
        return self.read_token()[1:-1].replace("''", "'") if len(token) > 1 and token[0] == "'" else None

    def read_remainder(self, expected: str) -> str:
        """Consume the rest of the statement and return its original text.

        `expected` is used in the error if it is empty.
        """
        tokens = [token for token in _TOKEN.finditer(self._sql) if not token[0].startswith(_COMMENT_PREFIXES)]
        remaining_tokens = tokens[self.index : -1 if tokens[-1][0] == ";" else None]
        if not remaining_tokens:
            self.raise_syntax_error(expected)
        self.index += len(remaining_tokens)
        return self._sql[remaining_tokens[0].start() : remaining_tokens[-1].end()]

    def read_list[T](self, read_item: Callable[[], T]) -> list[T]:
        items = [read_item()]
        while self.accept(","):
            items.append(read_item())
        return items

    def read_parenthesized_list[T](self, read_item: Callable[[], T]) -> list[T]:
        self.expect("(")
        items = self.read_list(read_item)
        if not self.accept(")"):
            self.raise_syntax_error("a comma or )")
        return items

    def expect_end(self) -> None:
        self.accept(";")
        if self.peek() != END:
            self.raise_syntax_error("the end of the statement")

    def raise_syntax_error(self, expected: str) -> NoReturn:
        token = self.peek()
        actual = _SPECIAL_TOKEN_DESCRIPTIONS.get(token, f"found `{token:.60}`")
        preceding_text = " ".join(self.tokens[max(self.index - 4, 0) : self.index])[-60:]
        context = f" after `{preceding_text}`" if preceding_text else ""
        raise PermanentError(ErrorCode.BAD_SQL, f"expected {expected}{context}, but {actual}")
