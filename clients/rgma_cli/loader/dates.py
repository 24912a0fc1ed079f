"""Converts common and spreadsheet date and time formats to ISO 8601."""

import re
from collections.abc import Iterable
from datetime import datetime, tzinfo

from rgma_servlet.validation.values import ConversionError

DAY_FIRST, MONTH_FIRST = "dmy", "mdy"
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"(?:\s*(?P<meridiem>[ap])\.?m\.?)? ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?"
)
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first>\d\d?)[-/](?P<second_part>\d\d?)[-/](?P<year>\d{4}|\d\d)",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
    r"(?P<day>\d\d?)[-/ ](?P<name>[a-z]{3,9})\.?[-/ ](?P<year>\d{4}|\d\d)",
    r"(?P<name>[a-z]{3,9})\.? +(?P<day>\d\d?),? (?P<year>\d{4})",
)
_DATE_TIME_PATTERNS = [
    re.compile(f"{_WEEKDAY}{date}(?:(?:,? +|t|:){_TIME})?", re.IGNORECASE | re.ASCII) for date in _DATE_PATTERNS
]
_TIME_OF_DAY = re.compile(_TIME, re.IGNORECASE | re.ASCII)


class AmbiguousValueError(ConversionError):
    """A value has several interpretations. An option must choose one, so the row cannot be skipped as invalid."""


class ClockChangeError(ConversionError):
    """A local time is repeated or skipped by a change of UTC offset. The message has no advice."""


def _match_fields(text: str) -> dict[str, str] | None:
    text = text.replace("\u202f", " ").replace("\xa0", " ")
    return next((match.groupdict("") for pattern in _DATE_TIME_PATTERNS if (match := pattern.fullmatch(text))), None)


def is_date(text: str) -> bool:
    return _match_fields(text) is not None


def infer_date_order(texts: Iterable[str]) -> str | None:
    """Return DAY_FIRST or MONTH_FIRST if all unambiguous dates in `texts` agree on it, otherwise None."""
    orders = set()
    for fields in map(_match_fields, texts):
        if fields and "first" in fields:
            first, second = int(fields["first"]), int(fields["second_part"])
            if second > 12 >= first:
                orders.add(MONTH_FIRST)
            elif first > 12 >= second and len(fields["year"]) == 4:  # In 13/03/24 the year may be first.
                orders.add(DAY_FIRST)
    return orders.pop() if len(orders) == 1 else None


def to_iso(text: str, order: str | None, zone: tzinfo | None) -> str:
    """Convert a date or timestamp to ISO 8601. Text in an unknown format is returned unchanged, for later validation.

    Raises `AmbiguousValueError` if `order` is needed and None, and `ClockChangeError` for a local time that `zone`
    repeats or skips.
    """
    if (fields := _match_fields(text)) is None:
        return text
    if len(fields["year"]) == 2:
        if order is None:
            raise AmbiguousValueError(
                "may have the year first or last; if last, pass --date-order dmy or --date-order mdy"
            )
        fields["year"] = str(datetime.strptime(fields["year"], "%y").year)
    if "first" in fields:
        first, second = fields["first"], fields["second_part"]
        if order is None and int(first) != int(second):
            raise AmbiguousValueError("may have the day or the month first; pass --date-order dmy or --date-order mdy")
        fields["day"], fields["month"] = (second, first) if order == MONTH_FIRST else (first, second)
    if name := fields.get("name", "").lower():
        fields["month"] = str(
            next((number for number, month_name in enumerate(_MONTHS.split(), 1) if month_name.startswith(name)), 0)
        )
    day = f"{fields['year']}-{fields['month']:0>2}-{fields['day']:0>2}"
    iso_text = f"{day}T{_format_time(fields)}" if fields["hour"] else day
    if fields["zone"]:
        return iso_text + ("Z" if fields["zone"].isalpha() else fields["zone"])
    return _append_utc_offset(iso_text, zone) if zone else iso_text


def normalize_time(text: str) -> str:
    match = _TIME_OF_DAY.fullmatch(text)
    return _format_time(match.groupdict("")) if match and not match["zone"] else text


def _format_time(fields: dict[str, str]) -> str:
    hour = int(fields["hour"])
    if fields["meridiem"]:
        if not 0 < hour <= 12:
            raise ConversionError("has AM or PM, but its hour is outside 1 to 12")
        hour = hour % 12 + 12 * (fields["meridiem"].lower() == "p")
    fraction = f".{fields['fraction'][:6]}" if fields["fraction"] else ""
    return f"{hour:02}:{fields['minute']}:{fields['second'] or '00'}{fraction}"


def _append_utc_offset(iso_text: str, zone: tzinfo) -> str:
    try:
        local_time = datetime.fromisoformat(iso_text).replace(tzinfo=zone)
    except ValueError:
        return iso_text
    if local_time.utcoffset() != local_time.replace(fold=1).utcoffset():
        raise ClockChangeError(f"falls in the hour when the clocks of {zone} change")
    return f"{iso_text if 'T' in iso_text else f'{iso_text}T00:00:00'}{local_time:%z}"
