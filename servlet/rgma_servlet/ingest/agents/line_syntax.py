"""The lexical rules of InfluxDB line protocol.

Escaped and quoted separators are first masked, that is, replaced by bytes that never occur in UTF-8. Every remaining
separator is then a delimiter.
"""

import re

from rgma_servlet.ingest.agents.points import Series

AUTO_PRECISION = "auto"
# In nanoseconds. With None, the magnitude of each timestamp gives its unit.
PRECISIONS = {
    **dict.fromkeys(("n", "ns", "nanosecond"), 1),
    **dict.fromkeys(("u", "us", "microsecond"), 10**3),
    **dict.fromkeys(("ms", "millisecond"), 10**6),
    **dict.fromkeys(("s", "second"), 10**9),
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
    AUTO_PRECISION: None,
}
# As in InfluxDB 3, a timestamp has the largest unit in which it is less than this many seconds.
MAX_AUTO_SECONDS = 5 * 10**9

_SPECIAL_BYTES, _MASK_BYTES = b'\t\r, =\n"\\', b"\xf6\xf7\xf8\xf9\xfa\xfb\xfc\xfd"
_MASK_TABLE, UNMASK_TABLE = bytes.maketrans(_SPECIAL_BYTES, _MASK_BYTES), bytes.maketrans(_MASK_BYTES, _SPECIAL_BYTES)
# `in` finds an integer several times faster than a `bytes` of length 1.
_QUOTE, _BACKSLASH = b'"\\'
_STRING_PATTERN = rb'(?<=[^\\]=)"((?:[^"\\]++|\\.)*+)"(?![^, \r\n])'
# A quote is special only where a field's value begins.
_QUOTED_LINE_REGEX = re.compile(
    rb'(\n(?=[^\n"]*+")[ \t]*+(?!#)(?:\\ |[^ \n])++ )((?:[^"\n]++|' + _STRING_PATTERN + rb'|")*+)',
    re.DOTALL,
)
_STRING_REGEX, _ESCAPE_REGEX = re.compile(_STRING_PATTERN, re.DOTALL), re.compile(rb'\\(["\\])')
# The first byte of a masked quoted string.
QUOTE_MARKER = b"\xfe"
TRUE_LITERALS, FALSE_LITERALS = ["t", "T", "true", "True", "TRUE"], ["f", "F", "false", "False", "FALSE"]
_INTEGER_REGEX = re.compile(rb"-?\d{1,19}")
FLOAT_REGEX = re.compile(rb"-?(\d++\.?\d*+|\.\d++)([eE][+-]?\d++)?")


def parse_series(text: str) -> Series | None:
    """Parse a measurement with its tags. Return None if `text` is invalid."""
    return parse_masked_series(mask_separators(text.encode()))


def parse_masked_series(masked: bytes) -> Series | None:
    measurement, *pairs = masked.split(b",")
    split_pairs = (pair.split(b"=") for pair in pairs)
    tags = {
        unmask_text(key_and_value[0]): unmask_text(key_and_value[1])
        for key_and_value in split_pairs
        if len(key_and_value) == 2 and all(key_and_value)
    }
    return Series.from_tags(unmask_text(measurement), tags) if measurement and len(tags) == len(pairs) else None


def is_integer_text(text: bytes) -> bool:
    return bool(_INTEGER_REGEX.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def restore_line(masked: bytes) -> str:
    """Return a masked line with its quotes and escapes, for an error message."""
    masked = re.sub(QUOTE_MARKER + rb"([^, ]*)", lambda match: b'"' + match[1].translate(UNMASK_TABLE) + b'"', masked)
    return unmask_text(re.sub(b"(?=[" + _MASK_BYTES + b"])", rb"\\", masked))


def mask_separators(body: bytes) -> bytes:
    if not body.isascii():
        # Invalid UTF-8 becomes NUL, which rejects only the line that contains it.
        body = re.sub("[\udc80-\udcff]", "\0", body.decode("utf-8-sig", "surrogateescape")).encode()
    if _QUOTE in body:
        body = _mask_strings(body)
    if _BACKSLASH in body:
        for special in (b",", b" ", b"="):
            body = body.replace(b"\\" + special, special.translate(_MASK_TABLE))
    return re.sub(b"  +", b" ", body) if body.find(b"  ") >= 0 else body


def _mask_strings(body: bytes) -> bytes:
    # Only the lines from the first quote to the last are searched.
    start, end = body.rfind(b"\n", 0, body.find(b'"')) + 1, body.find(b"\n", body.rfind(b'"')) + 1 or len(body)
    # The leading newline gives the pattern a literal prefix, which is searched for much faster than ^.
    lines = _QUOTED_LINE_REGEX.sub(
        lambda line: line[1] + _STRING_REGEX.sub(_mask_string, line[2]), b"\n" + body[start:end]
    )
    return body[:start] + lines[1:] + body[end:]


def _mask_string(match: re.Match[bytes]) -> bytes:
    return QUOTE_MARKER + _ESCAPE_REGEX.sub(rb"\1", match[1]).translate(_MASK_TABLE)


def unmask_text(masked: bytes) -> str:
    return masked.translate(UNMASK_TABLE).decode()
