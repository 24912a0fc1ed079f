"""InfluxDB's annotated CSV: one or more tables, each with annotation rows, a header and data rows."""

import csv
import re
from collections.abc import Callable, Iterator

import pyarrow.compute as pc

from rgma.errors import format_value
from rgma_cli.loader.delimited import create_empty_chunk, parse_block
from rgma_cli.loader.headers import Header
from rgma_cli.loader.quoting import read_row_blocks
from rgma_cli.loader.source import Block, BlockReader, Chunk, FormatOptions, LineError

# A comma after the name ends the annotation column. After a space, the table has no such column.
_ANNOTATION = re.compile(r"^#(group|datatype|default|constant|timezone|concat)(?: |(?=,))(.*)\n?", re.MULTILINE)
_FILE_START = re.compile(r"\s*(#(default|constant|timezone)[, ].*\n)*#(datatype[, ]|group[, ](true|false),)")
_KINDS = {
    "long": "integer",
    "unsignedLong": "integer",
    "double": "double",
    "boolean": "boolean",
    "dateTime": "timestamp",
} | dict.fromkeys(("string", "tag", "measurement"), "text")
# These describe the query, not the data.
_QUERY_COLUMNS = ("result", "table", "_start", "_stop")


def is_annotated_csv(block: Block) -> bool:
    return bool(_FILE_START.match(block.text))


def read_annotated_csv(
    source: BlockReader, options: FormatOptions, is_known: Callable[[str], bool] | None
) -> Iterator[Chunk]:
    annotations: list[Header] = []
    header = None
    for block, _ in read_row_blocks(source, ",", quotes=True):
        for section in _split_at_annotations(block):
            if _ANNOTATION.fullmatch(section.text):
                annotations, header = [*([] if header else annotations), _parse_annotation(section)], None
                continue
            if header is None:
                header, section = _split_header(section, annotations)
                yield _apply_annotations(create_empty_chunk(header), annotations, is_known)
            if section.text.strip():
                chunk = parse_block(section, header, options, create_empty_chunk(header), is_quoted=True)
                yield _apply_annotations(chunk, annotations, is_known)
    if header is None:
        raise LineError(annotations[-1].line, "no header follows this annotation")


def _split_at_annotations(block: Block) -> Iterator[Block]:
    """Yield each annotation row, and each non-blank range of lines between them."""
    offsets = [0]
    for annotation in _ANNOTATION.finditer(block.text):
        if block.text.count('"', offsets[-1], annotation.start()) % 2 == 0:  # Otherwise it is in a quoted cell.
            offsets += annotation.span()
    line = block.line
    for start, end in zip(offsets, [*offsets[1:], len(block.text)], strict=True):
        section = Block(line, block.text[start:end])
        if section.text.strip():
            yield section
        line = section.get_line_number(len(section.text))


def _parse_annotation(section: Block) -> Header:
    if not section.text.startswith(("#group", "#datatype", "#default")):
        reason = (
            f"the annotation {format_value(section.text.strip())} is not supported; use --set or --timezone instead"
        )
        raise LineError(section.line, reason)
    return Header(section.line, ",", next(csv.reader([_ANNOTATION.sub(r"\2", section.text)])), section.text)


def _split_header(section: Block, annotations: list[Header]) -> tuple[Header, Block]:
    """Return the header, whose text includes the annotations, and the rows after it."""
    section = Block(section.get_line_number(len(section.text) - len(text := section.text.lstrip())), text)
    text, *rows = section.split_lines()
    names = next(csv.reader([text]))
    if names == ["", "error", "reference"]:
        raise LineError(
            section.line, f"the export is incomplete, because InfluxDB reported {format_value(''.join(rows).strip())}"
        )
    for annotation in annotations:
        if len(annotation.names) != len(names):
            reason = f"{len(annotation.names)} cells, but the header on line {section.line} has {len(names)}"
            raise LineError(annotation.line, reason)
    header = Header(section.line, ",", names, "".join(annotation.text for annotation in annotations) + text)
    return header, Block(section.line + 1, "".join(rows))


def _apply_annotations(chunk: Chunk, annotations: list[Header], is_known: Callable[[str], bool] | None) -> Chunk:
    def get_cells(name: str) -> list[str]:
        return next((row.names for row in annotations if row.text.startswith(name)), [""] * len(chunk.names))

    defaults, datatypes = get_cells("#default"), get_cells("#datatype")
    indices = [
        index for index, name in enumerate(chunk.names) if name not in _QUERY_COLUMNS or not is_known or is_known(name)
    ]
    return chunk._replace(
        names=[chunk.names[index] for index in indices],
        columns=[pc.fill_null(chunk.columns[index], defaults[index] or None) for index in indices],
        declared_kinds=[_KINDS.get(datatypes[index].partition(":")[0]) for index in indices],
    )
