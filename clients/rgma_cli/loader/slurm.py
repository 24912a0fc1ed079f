"""Parses the fields of Slurm's `sacct --parsable2` output. Units follow Slurm's src/sacct/print.c."""

import re
import time

import pyarrow as pa
import pyarrow.compute as pc

from rgma.errors import format_value
from rgma_cli.loader.headers import Header
from rgma_cli.loader.source import Chunk, LineError

DELIMITER_ADVICE = (
    "sacct does not quote a field that contains the delimiter, so choose another: "
    "sacct --parsable2 --delimiter='^' | rgma insert ... --format sacct --delimiter '^'"
)
TIME_ADVICE = "run sacct with SLURM_TIME_FORMAT=%s, which prints epoch seconds"

# Printed instead of a time or a number.
_NULL_MARKERS = ("Unknown", "None", "INVALID", "UNLIMITED", "Partition_Limit", "N/A", "0?")
_DURATION = re.compile(r"(?:(?:(\d+)-)?(\d\d+):)?(\d\d):(\d\d(?:\.\d+)?)", re.ASCII)
_AMOUNT = re.compile(r"(\d+(?:\.\d+)?)([KMGTP])", re.ASCII)
# Their prefixes are powers of 1000. All other fields use 1024, even counts of nodes and pages.
_DECIMAL_PREFIX_FIELDS = re.compile("consumedenergy|avecpufreq|reqcpufreq(min|max)?")
# Older releases print ReqMem per node (4000Mn) or per CPU (4000Mc). These fields give the multiplier.
_MULTIPLIER_FIELDS = {"n": ("NNodes", "ReqNodes", "AllocNodes"), "c": ("ReqCPUS", "NCPUS", "AllocCPUS")}
_JOB_ID_FIELDS = {"jobid", "jobidraw"}
# The first match applies. JobID is text, because 12.1 and 12.10 are two steps of job 12.
_FIELD_PATTERNS = {
    "text": "jobid.*|.*(name|code|comment|node|tres|gres|gov)|tres.*|std(in|out|err)|account|blockid|cluster"
    "|constraints|container|extra|flags|group|layout|licenses|mcslabel|nodelist|partition|qos(req)?|reason"
    "|reservation(req)?|sluid|state|submitline|user|wckey|workdir",
    "timestamp": "submit|eligible|start|end",
    "double": "(total|user|system)cpu",
    "integer": "(ave|max|min)(cpu|cpufreq|diskread|diskwrite|pages|rss|vmsize)(task)?|(n|req|alloc)(cpus|nodes)|ntasks"
    "|(consumedenergy|cputime|elapsed|timelimit|plannedcpu|resvcpu)(raw)?|reqcpufreq(min|max)?|reqmem|planned|reserved"
    "|suspended|priority|qosraw|restarts|segmentsize|dbindex|(u|g|assoc|reservation|wckey)id",
}


def is_sacct(header: Header) -> bool:
    has_job_id = any(name.strip().lower() in _JOB_ID_FIELDS for name in header.names)
    return has_job_id and header.delimiter == "|" and '"' not in header.text


def is_job_id(name: str) -> bool:
    """Return whether `name` is a job id field, including variants such as `Job ID` from a spreadsheet."""
    return re.sub(r"[\s_]", "", name).lower() in _JOB_ID_FIELDS


def get_field_kind(name: str) -> str | None:
    field = name.strip().lower()
    return next((kind for kind, pattern in _FIELD_PATTERNS.items() if re.fullmatch(pattern, field)), None)


def find_local_times(cells: pa.Array) -> pa.Array:
    """Return a mask of the timestamps without an offset, or all false if this machine uses UTC.

    sacct prints timestamps in the local time of its machine.
    """
    has_utc_offset = bool(time.timezone or time.altzone)
    return pc.and_(pc.match_substring_regex(cells, r"T\d\d:\d\d:\d\d$"), has_utc_offset)


def normalize_column(chunk: Chunk, index: int, kind: str) -> pa.Array:
    """Return the cells for a column of a `kind` other than text: markers as NULL, and numbers in their base unit."""
    cells, field = chunk.columns[index], chunk.names[index].strip().lower()
    if kind not in ("integer", "double"):
        return _convert_cells(cells, None)
    if field == "reqmem":
        return _compute_total_memory(chunk, index)
    return _convert_cells(cells, 1000 if _DECIMAL_PREFIX_FIELDS.fullmatch(field) else 1024)


def _convert_cells(cells: pa.Array, prefix_base: int | None) -> pa.Array:
    encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(cells))
    texts = [
        None if text in _NULL_MARKERS else _convert_number(text, prefix_base) if prefix_base else text
        for text in encoded.dictionary.to_pylist()
    ]
    return pa.array(texts, pa.string()).take(encoded.indices)


def _convert_number(text: str, prefix_base: int) -> str:
    if duration := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = duration.groups("0")
        integer_part, point, fraction = seconds.partition(".")
        return f"{((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(integer_part)}{point}{fraction}"
    if amount := _AMOUNT.fullmatch(text):
        return f"{float(amount[1]) * prefix_base ** ('KMGTP'.index(amount[2]) + 1):.0f}"
    return text


def _compute_total_memory(chunk: Chunk, index: int) -> pa.Array:
    """Return ReqMem in bytes for the entire job, which is what current releases print."""
    cells = pc.replace_substring_regex(chunk.columns[index], "^0[nc]$", "0")
    columns = {name.strip().lower(): column for name, column in zip(chunk.names, chunk.columns, strict=True)}
    totals = _convert_cells(cells, 1024)
    for suffix, fields in _MULTIPLIER_FIELDS.items():
        has_suffix = pc.match_substring_regex(cells, rf"^\d{{1,9}}(\.\d+)?[KMGT]{suffix}$").fill_null(False)
        if not has_suffix.true_count:
            continue
        counts = pa.nulls(len(cells), pa.string())
        for field in fields:
            candidates = _convert_cells(columns.get(field.lower(), counts), 1024)
            counts = pc.coalesce(
                counts, pc.if_else(pc.match_substring_regex(candidates, r"^[1-9]\d{0,8}$"), candidates, None)
            )
        if (row := pc.index(pc.and_(has_suffix, counts.is_null()), True).as_py()) >= 0:
            reason = (
                f"{format_value(cells[row].as_py())} is per {'node' if suffix == 'n' else 'CPU'}, "
                f"so the job's total needs the field {fields[0]}; "
                f"add it to sacct --format, or pass --ignore {chunk.names[index]}"
            )
            raise LineError(chunk.lines[row].as_py(), reason, chunk.names[index])
        amounts = _convert_cells(pc.if_else(has_suffix, pc.utf8_rtrim(cells, suffix), None), 1024)
        products = pc.multiply(amounts.cast(pa.decimal128(25)), counts.cast(pa.decimal128(9)))
        totals = pc.coalesce(products.cast(pa.string()), totals)
    return totals
