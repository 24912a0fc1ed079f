"""Numbers in timestamp columns: epoch seconds, milliseconds, microseconds or nanoseconds, identified by magnitude."""

import math
import re
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import wire
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, ConversionError

# In the year 2286.
MAX_SECONDS = 10**10
# The end of the year 9999, which many programs write for "never".
_LAST_SECOND = MAX_TIMESTAMP_MICROS // 10**6
# For each finer unit: its count in one second, and the smallest value that is read in it.
_SUBSECOND_UNITS = {10**3: _LAST_SECOND + 1, 10**6: 10**15, 10**9: 10**18}
# Epoch seconds from here on have more digits than 20260331.
_MIN_BULK_SECONDS = 10**8
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
# The years 2000 to 2049 as spreadsheet serial dates. As epoch seconds, they are a few hours of 1 January 1970.
_SPREADSHEET_DAYS = range(36526, 54789)


def parse_epoch(text: str) -> float | datetime:
    """Convert the number `text` to epoch seconds or a datetime. Digits beyond microseconds are truncated."""
    if _COMPACT_DATE.fullmatch(text):
        raise ConversionError(f"could be a date or epoch seconds; write {text[:4]}-{text[4:6]}-{text[6:]}, or {text}.0")
    number = Decimal(text)
    if (units_per_second := _find_unit(abs(number))) is None:
        raise ConversionError(
            "is neither epoch seconds (up to 10 digits) nor ms, us or ns (13, 16 or 19); write it as ISO 8601"
        )
    if units_per_second > 1 and "e" in text.lower():
        raise ConversionError("is in exponent notation, and may have lost digits; write all digits, or ISO 8601")
    if int(number) in _SPREADSHEET_DAYS:
        raise ConversionError("could be a spreadsheet's count of days or epoch seconds; write it as ISO 8601")
    # The output of time.time() is rounded, as it is when a program inserts it.
    if units_per_second == 1 and repr(float(text)) == text:
        return float(text)
    try:
        return wire.from_micros(math.floor(number * 10**6 / units_per_second))
    except OverflowError:
        raise ConversionError("is outside the years 1 to 9999") from None


def parse_epoch_column(cells: pa.Array) -> pa.Array | None:
    """Return None, or raise ArrowInvalid, unless all `cells` are unambiguous and have one unit."""
    if not pc.ascii_is_decimal(cells).false_count:
        numbers, scale = cells.cast(pa.int64()), 1
    elif not pc.ascii_is_decimal(pc.replace_substring(cells, ".", "")).false_count:
        if pc.match_substring_regex(cells.drop_null()[:1], r"\.\d{9}").true_count:
            cells = pc.replace_substring_regex(cells, r"(\.\d{6})\d{3,}", r"\1")
        numbers, scale = cells.cast(pa.decimal128(18, 6)).cast(pa.decimal64(18, 6)).view(pa.int64()), 10**6
    else:
        return None
    minimum, maximum = (bound // scale for bound in pc.min_max(numbers).as_py().values())
    unit = _find_unit(minimum)
    if unit is None or minimum < _MIN_BULK_SECONDS or maximum >= MAX_SECONDS * unit:
        return None
    unit *= scale
    micros = pc.divide(numbers, unit // 10**6) if unit > 10**6 else pc.multiply(numbers, 10**6 // unit)
    return micros.view(TIMESTAMP.arrow_type)


def _find_unit(magnitude: Decimal | int) -> int | None:
    """Return the number of units in one second, or None if `magnitude` does not identify the unit."""
    if magnitude < MAX_SECONDS or magnitude == _LAST_SECOND:
        return 1
    return next((unit for unit, start in _SUBSECOND_UNITS.items() if start <= magnitude < MAX_SECONDS * unit), None)
