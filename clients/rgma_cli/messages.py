"""Messages on standard error, and escaping that stops untrusted text from injecting terminal control sequences."""

import logging
import re

import click

# Control characters, bidirectional controls, line separators and lone surrogates.
_UNSAFE_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_JSON_CHARACTER = re.compile("[\x80-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_text(text: str) -> str:
    """Replace characters that are unsafe on a terminal with Python escape sequences."""
    return text if text.isprintable() else _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_json(data: bytes) -> bytes:
    """Escape the control characters that JSON allows unescaped. The decoded values are unchanged."""
    if data.isascii():
        return data
    return _UNSAFE_JSON_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()


def print_message(message: str) -> None:
    click.echo(f"rgma: {escape_text(message)}", err=True)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class MessageLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())
