"""Detects the compression, encoding and format of an input file, and selects its reader."""

import codecs
import csv
import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

from rgma import PermanentError
from rgma.error_codes import ErrorCode
from rgma_cli.loader.delimited import read_delimited
from rgma_cli.loader.influxdb import is_annotated_csv, read_annotated_csv
from rgma_cli.loader.json_objects import read_json_lines, read_json_list
from rgma_cli.loader.source import MAX_ROW_CHARACTERS, Block, BlockReader, Chunk, FormatOptions, LineError
lazy from rgma_cli.loader.columnar import read_parquet

_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_COMMENTS_BEFORE_JSON = re.compile(r'(?:\s*+(?:```|//|#)[^\r\n]*+)++\s*+(?=(?:\[\s*)?\{\s*")')


class InputFile:
    """A possibly gzipped input file in any supported format. `exit_stack` owns its temporary copies."""

    def __init__(self, file: IO[bytes], options: FormatOptions, exit_stack: ExitStack) -> None:
        self._file: Any = file if hasattr(file, "peek") else io.BufferedReader(file)
        self.options = options
        self._exit_stack = exit_stack
        self._start_offset = file.tell() if file.seekable() else None

    @property
    def fraction_read(self) -> float | None:
        try:
            return int(self._file.tell()) / os.fstat(self._file.fileno()).st_size
        except OSError, ZeroDivisionError:
            return None

    def make_rereadable(self) -> None:
        """Copy a non-seekable input to a temporary file, so that `read_chunks` can be called again."""
        if self._start_offset is None:
            self._file, self._start_offset = self._copy_to_temporary_file(self._file), 0

    def read_chunks(self, is_known: Callable[[str], bool] | None) -> Iterator[Chunk]:
        """Yield the rows from the start of the file. `is_known` tests a column name, and is None without a table."""
        if self._start_offset is not None:
            self._file.seek(self._start_offset)
        try:
            is_gzipped = self._file.peek(2)[:2] == _GZIP_MAGIC
            yield from self._read_stream(gzip.GzipFile(fileobj=self._file) if is_gzipped else self._file, is_known)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise PermanentError(ErrorCode.BAD_FILE, f"the file is not valid gzip: {error}") from None

    def _read_stream(self, stream: Any, is_known: Callable[[str], bool] | None) -> Iterator[Chunk]:
        options, prefix = self.options, stream.peek(5)[:5]
        has_parquet_magic = prefix[:4] == _PARQUET_MAGIC and prefix[4:] < b" "
        if options.format_name == "parquet" or (not options.format_name and has_parquet_magic):
            _reject_column_names(options, "Parquet")
            is_seekable = stream is self._file and self._start_offset == 0
            yield from read_parquet(stream if is_seekable else self._copy_to_temporary_file(stream), options)
            return
        is_utf16 = prefix[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        source = BlockReader(stream, options.encoding or ("utf-16" if is_utf16 else "utf-8"))
        try:
            first_block = source.skip_preamble(options.skip_lines)
            csv.field_size_limit(MAX_ROW_CHARACTERS)
            if options.column_names:
                if options.format_name in ("json", "jsonl") or (
                    not options.format_name and _JSON_START.match(first_block.text)
                ):
                    _reject_column_names(options, "JSON")
                yield from read_delimited(source, options, is_known)
                return
            # An empty file is JSON Lines with no rows, which is how an empty query result is saved.
            match options.format_name or {"{": "jsonl", "[": "json", "": "jsonl"}.get(first_block.text.lstrip()[:1]):
                case "jsonl":
                    yield from read_json_lines(source)
                case "json":
                    yield from read_json_list(source)
                case None | "csv" if is_annotated_csv(first_block):
                    yield from read_annotated_csv(source, options, is_known)
                case _:
                    if not options.format_name:
                        _check_for_json(first_block)
                    yield from read_delimited(source, options, is_known)
        finally:
            source.detach()

    def _copy_to_temporary_file(self, stream: IO[bytes]) -> IO[bytes]:
        shutil.copyfileobj(stream, copy := self._exit_stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        copy.seek(0)
        return copy


def _reject_column_names(options: FormatOptions, format_name: str) -> None:
    if options.column_names:
        reason = f"--columns is for delimited files without a header, but this is {format_name}; see --rename"
        raise PermanentError(ErrorCode.BAD_FILE, reason)


def _check_for_json(block: Block) -> None:
    """Reject JSON that is preceded by comment lines, which would otherwise be parsed as CSV."""
    if comments := _COMMENTS_BEFORE_JSON.match(block.text):
        skip_count = block.get_line_number(comments.end()) - 1
        raise LineError(block.line, f"this is not part of the JSON below it; pass --skip-lines {skip_count}")
