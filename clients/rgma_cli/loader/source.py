"""The loader's basic types: format options, text blocks with line numbers, and parsed chunks."""

import io
import re
from collections.abc import Callable, Sequence
from datetime import tzinfo
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from rgma import PermanentError
from rgma.error_codes import ErrorCode
from rgma_servlet.validation.vectors import Values

# In characters. A block becomes one vector.
BLOCK_SIZE = 1 << 20
MAX_ROW_CHARACTERS = 32 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class FormatOptions(NamedTuple):
    """The file format options of `rgma insert`. Field names equal the click parameter names. None means detect."""

    format_name: str | None = None
    encoding: str | None = None
    skip_lines: int = 0
    delimiter: str | None = None
    # For a delimited file without a header.
    column_names: Sequence[str] = ()
    quotes: bool | None = None
    nulls: Sequence[str] = ()
    trim: bool | None = None
    date_order: str | None = None
    decimal_comma: bool | None = None
    timezone: tzinfo | None = None


class Chunk(NamedTuple):
    """A batch of input rows, by column: Arrow arrays of cell text, or lists of JSON values."""

    names: Sequence[str]
    columns: Sequence[Values]
    # The line number of each row.
    lines: pa.Array
    # Returns the original text of each row. It may be slow.
    get_row_texts: Callable[[], list[str]]
    # The header's line number and text. If `header_line` is None, each row contains its own names.
    header_line: int | None = None
    header: str = ""
    # The error and text of each row that could not be split into the columns.
    unparsed_rows: Sequence[tuple[LineError, str]] = ()
    # Whether the Arrow arrays have the file's own types instead of cell text.
    is_typed: bool = False
    is_sacct: bool = False
    # Whether 1.200 may mean 1200, because the file has semicolon delimiters or decimal commas.
    may_group_by_points: bool = False
    # For each column, the kind that the file's format gives it, if any.
    declared_kinds: Sequence[str | None] = ()
    # The number and description of each line that is neither a row nor the header.
    skipped_lines: Sequence[tuple[int, str]] = ()

    def get_unparsed_texts(self) -> dict[int, str]:
        return {error.line: text for error, text in self.unparsed_rows}


class Block(NamedTuple):
    """A range of the input text, and the number of its first line."""

    line: int
    text: str

    def split_lines(self) -> list[str]:
        return io.StringIO(self.text, newline="").readlines()

    def get_line_number(self, offset: int) -> int:
        return self.line + _count_line_breaks(self.text[:offset])


def _count_line_breaks(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


class LineError(PermanentError):
    """An error at a line of the input file, and optionally in a column. Its code is `bad_file`."""

    def __init__(self, line: int, reason: str, column: str | None = None) -> None:
        self.line, self.description = line, f"column {column:.60}: {reason}" if column else reason
        super().__init__(ErrorCode.BAD_FILE, f"line {line}{', ' if column else ': '}{self.description}")


class BlockReader:
    """Decodes a binary file into blocks of text, and tracks line numbers."""

    def __init__(self, file: BinaryIO, encoding: str) -> None:
        self._text_stream = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        self._line = 1
        self._pushback = ""
        self.is_at_end = False

    def detach(self) -> None:
        """Release the decoder without closing the file."""
        if not self._text_stream.closed:
            self._text_stream.detach()

    def read(self, complete_lines: bool = True) -> Block:
        """Return the pushed-back text followed by the next block.

        With `complete_lines`, the block ends at a line break.
        """
        try:
            text = "" if self.is_at_end else self._text_stream.read(BLOCK_SIZE)
            self.is_at_end = len(text) < BLOCK_SIZE
            if not self.is_at_end and (complete_lines or text.endswith("\r")):
                text += self._text_stream.readline(MAX_ROW_CHARACTERS)
        except UnicodeError as error:
            raise PermanentError(
                ErrorCode.BAD_FILE, f"the file is not {self._text_stream.encoding} text: {error}"
            ) from None
        block, self._pushback = Block(self._line, self._pushback + text), ""
        if complete_lines and len(text) == BLOCK_SIZE + MAX_ROW_CHARACTERS:
            raise LineError(
                block.get_line_number(-MAX_ROW_CHARACTERS), f"the line is longer than {MAX_ROW_CHARACTERS:,} characters"
            )
        if not text.isascii() and (byte := _UNDECODED_BYTE.search(block.text)):
            reason = f"this is not {self._text_stream.encoding} text; pass --encoding, such as cp1252 or utf-16"
            raise LineError(block.get_line_number(byte.start()), reason)
        self._line += _count_line_breaks(block.text)
        return block

    def push_back(self, text: str) -> None:
        """Prepend `text`, which must be a suffix of the last block, to the next block."""
        self._pushback = text
        self._line -= _count_line_breaks(text)

    def skip_preamble(self, skip_lines: int) -> Block:
        """Skip a byte-order mark and `skip_lines` lines, and return the next block without consuming it."""
        text = self.read(complete_lines=False).text.removeprefix("\ufeff")
        while skip_lines and text:
            lines = Block(0, text).split_lines()
            skipped_count = min(skip_lines, _count_line_breaks(text))
            skip_lines -= skipped_count
            text = "".join(lines[skipped_count:]) if not skip_lines else self.read(complete_lines=False).text
        self.push_back(text)
        return Block(self._line, text)
