"""Tab completion of shell commands, table names, the columns of a statement's tables, and keywords."""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

import rgma
from rgma_cli.messages import escape_text
from rgma_cli.output import WRITERS
from rgma_cli.shell.session import COMMANDS
from rgma_servlet.sql.scanner import Scanner

_KEYWORDS = """
    ADD ALL ALTER AND AS ASC BETWEEN BY CASE CAST COLUMN CREATE DELETE DESC DESCRIBE DISTINCT DROP ELSE END EXCEPT
    EXISTS EXPLAIN FALSE FROM GRANT GROUP HAVING IF IN INSERT INTERSECT INTERVAL INTO IS JOIN KEY LEFT LIKE LIMIT
    NOT NULL OFFSET ON OR ORDER OVER PARTITION PRIMARY REVOKE RIGHT SELECT SET SHOW TABLE TABLES THEN TO TRUE UNION
    USING VALUES VIEW WHEN WHERE WINDOW WITH
"""
_KEYWORD_SET = frozenset(_KEYWORDS.split())
# DESCRIBE omits these columns.
_METADATA_COLUMNS = ("RgmaInsertTime", "RgmaProducer", "RgmaTupleId")
_KEYWORDS_BEFORE_TABLE = frozenset(["FROM", "JOIN", "INTO", "TABLE", "VIEW", "DESCRIBE", "EXISTS"])
_PLAIN_NAME = re.compile(r"[^\W\d]\w*")
# Applied from the start of the input, so that opening and closing quotes are distinguished.
_TOKEN = re.compile(r"""'[^']*'?|(?:"[^"]*")+(?:"[^"]*)?|"[^"]*|--[^\n]*|/\*.*?(?:\*/|\Z)|\w+|.""", re.DOTALL)
_LOOKUP_TIMEOUT_SECONDS = 5.0
_MAX_CANDIDATE_TABLES = 50


class SqlCompleter(Completer):
    def __init__(self, grid: rgma.Grid) -> None:
        self._grid = grid
        self._name_cache: dict[str, list[str]] = {}
        self._has_timed_out = False

    def clear_cache(self) -> None:
        """Discard cached names. It is called before each input, because tables may be created or dropped."""
        self._name_cache = {}
        self._has_timed_out = False

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        text_before = document.text_before_cursor.lstrip()
        if not text_before.startswith("\\"):
            return self._complete_sql(text_before, document.text_after_cursor)
        command, space, argument = text_before.partition(" ")
        argument = argument.lstrip()
        if not space:
            return _complete_words(COMMANDS, command)
        if command == "\\i":
            return PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        if command == "\\d":
            return _complete_names(self._list_tables(), argument)
        return _complete_words({"\\format": list(WRITERS), "\\timing": ["on", "off"]}.get(command, []), argument)

    def _complete_sql(self, text_before: str, text_after: str) -> Iterator[Completion]:
        last_token = _TOKEN.findall(text_before)[-1] if text_before else ""
        if last_token.startswith(("'", "--", "/*")):
            return
        prefix = last_token if re.match(r'["\w]', last_token) else ""
        tokens_before = _get_last_statement(Scanner(text_before.removesuffix(prefix)).tokens[:-1])
        tokens_after = Scanner(text_after).tokens[:-1]
        tokens = tokens_before + (tokens_after[: tokens_after.index(";")] if ";" in tokens_after else tokens_after)
        previous_token = tokens_before[-1].upper() if tokens_before else ""

        if previous_token in _KEYWORDS_BEFORE_TABLE or (
            previous_token == "ON" and tokens_before[0].upper() in ("GRANT", "REVOKE")
        ):
            yield from _complete_names(self._list_tables(), prefix)
        elif previous_token == "." and len(tokens_before) > 1:
            table = self._find_referenced_tables(tokens).get(_normalize_name(tokens_before[-2]))
            yield from _complete_names(self._list_columns(table) if table else [], prefix)
        else:
            if tokens_before:
                tables = dict.fromkeys(self._find_referenced_tables(tokens).values())
                if prefix and not tables:  # A SELECT's columns are typed before its table.
                    tables = dict.fromkeys(self._list_tables()[:_MAX_CANDIDATE_TABLES])
                yield from _complete_names((column for table in tables for column in self._list_columns(table)), prefix)
            if prefix:
                keywords = sorted(_KEYWORD_SET)
                yield from _complete_words(map(str.lower, keywords) if prefix.islower() else keywords, prefix)

    def _find_referenced_tables(self, tokens: list[str]) -> dict[str, str]:
        """Map each table name in `tokens`, and the following word, which may be an alias, to the table."""
        tables_by_name = {table.lower(): table for table in self._list_tables()}
        words = [_normalize_name(token) for token in tokens if token.upper() != "AS"]
        referenced_tables = {}
        for word, next_word in zip(words, [*words[1:], ""], strict=False):
            if word in tables_by_name:
                referenced_tables[word] = tables_by_name[word]
                if next_word not in tables_by_name:
                    referenced_tables.setdefault(next_word, tables_by_name[word])
        return referenced_tables

    def _list_tables(self) -> list[str]:
        return self._fetch_names("SHOW TABLES")

    def _list_columns(self, table: str) -> list[str]:
        return [*self._fetch_names(f"DESCRIBE {_quote_name(table)}"), *_METADATA_COLUMNS]

    def _fetch_names(self, statement: str) -> list[str]:
        """Return the cached `name` column of `statement`.

        The query runs in a thread with a timeout, because Ctrl-C does not work while completion is blocked.
        """
        if statement not in self._name_cache and not self._has_timed_out:
            names = self._name_cache[statement] = []

            def run_lookup() -> None:
                with contextlib.suppress(rgma.RGMAError):
                    names.extend([row.name for row in self._grid.execute(statement)])

            (thread := threading.Thread(target=run_lookup, daemon=True)).start()
            thread.join(_LOOKUP_TIMEOUT_SECONDS)
            self._has_timed_out = thread.is_alive()
        return self._name_cache.get(statement, [])


def _get_last_statement(tokens: list[str]) -> list[str]:
    return tokens[len(tokens) - tokens[::-1].index(";") :] if ";" in tokens else tokens


def _normalize_name(name: str) -> str:
    return name.removeprefix('"').removesuffix('"').replace('""', '"').lower()


def _quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _complete_words(words: Iterable[str], prefix: str) -> list[Completion]:
    return [Completion(word, -len(prefix)) for word in words if word.lower().startswith(prefix.lower())]


def _complete_names(names: Iterable[str], prefix: str) -> Iterator[Completion]:
    for name in dict.fromkeys(names):
        if name.lower().startswith(_normalize_name(prefix)):
            is_plain = _PLAIN_NAME.fullmatch(name) and name.upper() not in _KEYWORD_SET and not prefix.startswith('"')
            yield Completion(name if is_plain else _quote_name(name), -len(prefix), display=escape_text(name))
