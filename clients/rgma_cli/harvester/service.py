"""A harvest source that reads a paged HTTP service.

Large offsets are slow in such services, so it requests time ranges that fit in one page.
"""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import quote

from lxml import etree

from rgma import PermanentError, TemporaryError
from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma_cli.harvester.harvest import Record, RecordRange
from rgma_cli.harvester.time_formats import TimeFormat
from rgma_servlet.common import strict_json

_DEFAULT_QUERY_TEMPLATE = "fromDate={from}&toDate={to}&start={start}&count={count}"
_MAX_READ_ATTEMPTS = 5


class _Page(NamedTuple):
    total: int
    records: list[Record]


@dataclass(frozen=True)
class PagedService:
    url: str
    fetch_body: Callable[[str], bytes]
    # The next three fields are in microseconds.
    since: int
    until: int | None
    look_back: int
    id_field: str | None
    page_size: int
    time_format: TimeFormat

    def read_ranges(self, start_position: int | None, seen_until: int | None) -> Iterator[RecordRange]:
        resolution, now = self._resolution, time.time_ns() // 1000
        # Read only complete time steps in the past, and nothing before `start_position`, where hashes may be deleted.
        start = self.since - self.since % resolution if start_position is None else self._round_up(start_position)
        end = min(now - now % resolution, now if self.until is None else self._round_up(self.until))
        if end <= start:
            return
        candidates = () if self.id_field else self._compute_boundaries(end, seen_until)
        boundaries = sorted(boundary for boundary in candidates if start < boundary < end)
        for bounds in pairwise([start, *boundaries, end]):
            for range_start, range_end, records in self._bisect_range(*bounds):
                progress = (range_end - start) / (end - start)
                yield RecordRange(range_start, range_end, records, progress, ends_vector=range_end in boundaries)

    @property
    def _resolution(self) -> int:
        return self.time_format.resolution_micros

    def _round_up(self, micros: int) -> int:
        return micros + -micros % self._resolution

    def _compute_boundaries(self, end: int, seen_until: int | None) -> set[int]:
        """Return the positions at which a vector must end, for records without ids.

        Equal records are distinguished only by counting, so a later pass must start where a count started. Every pass
        splits at the same multiples of `look_back`. After `seen_until`, all records are new.
        """
        window_size = self._round_up(self.look_back or 1)
        return {*range((end // window_size - 1) * window_size, end, window_size), self._round_up(seen_until or 0)}

    def _bisect_range(self, range_start: int, end: int) -> Iterator[tuple[int, int, list[Record]]]:
        # A stack of unread ranges, the earliest on top: each range's end, and its record count when last fetched.
        pending_ranges, resolution = [(end, self._fetch_count(range_start, end))], self._resolution
        while pending_ranges:
            range_end, total = pending_ranges.pop()
            if total > self.page_size and range_end - range_start > resolution:
                middle = range_start + (range_end - range_start) // resolution // 2 * resolution
                first_half_count = self._fetch_count(range_start, middle)
                # Records may have arrived since the count, so a difference of 0 does not prove that the range is empty.
                pending_ranges += [(range_end, max(total - first_half_count, 1)), (middle, first_half_count)]
            else:
                yield range_start, range_end, self._fetch_range(range_start, range_end) if total else []
                range_start = range_end

    def _fetch_count(self, range_start: int, range_end: int) -> int:
        return self._fetch_page(range_start, range_end, 0, 1).total

    def _fetch_range(self, range_start: int, range_end: int) -> list[Record]:
        """Fetch all pages of a time range. Restart if the total changes, because new records shift the pages."""
        for _ in range(_MAX_READ_ATTEMPTS):
            total, records = self._fetch_page(range_start, range_end, 0, self.page_size)
            first_page = list(records)
            while (
                len(records) < total
                and (page := self._fetch_page(range_start, range_end, len(records), self.page_size)).records
            ):
                if page.total != total:
                    break
                if self.id_field and page.records == first_page:
                    raise PermanentError(
                        ErrorCode.BAD_SOURCE, "the service returns the same page for every `start` offset"
                    )
                records += page.records
            if len(records) == total:
                return records
        start_time = wire.from_micros(range_start).isoformat()
        raise TemporaryError(
            ErrorCode.BAD_SOURCE, f"the service's pages from {start_time} on do not add up to its total"
        )

    def _fetch_page(self, range_start: int, range_end: int, start: int, count: int) -> _Page:
        # After one `%` that starts no escape, requests would encode the valid escapes a second time.
        url = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", self.url)
        if "{from}" not in url:
            url += ("&" if "?" in url else "?") + _DEFAULT_QUERY_TEMPLATE
        start_time, end_time = self.time_format.encode(range_start), self.time_format.encode(range_end)
        for name, value in {"from": start_time, "to": end_time, "start": start, "count": count}.items():
            url = url.replace(f"{{{name}}}", quote(str(value)))
        return _parse_page(self.fetch_body(url))


def _parse_page(body: bytes) -> _Page:
    try:
        total, record_lists = (
            _parse_xml_page(body) if body.lstrip(b"\xef\xbb\xbf \r\n\t")[:1] == b"<" else _parse_json_page(body)
        )
        records = next((candidate for candidate in record_lists if candidate), [])
        if sum(map(bool, record_lists)) <= 1 and all(isinstance(record, dict) for record in records):
            return _Page(int(total), records)
    except strict_json.DuplicateKeyError as error:
        raise PermanentError(ErrorCode.BAD_SOURCE, f"in a page of the service, {error}") from None
    except ValueError, TypeError, KeyError, AttributeError, etree.XMLSyntaxError:
        pass
    raise PermanentError(ErrorCode.BAD_SOURCE, f"a page must have a total and one list of records; got {body[:100]!r}")


def _parse_json_page(body: bytes) -> tuple[Any, list[list[Any]]]:
    page = strict_json.decode_json(body)
    return page["total"], [
        value for value in page.values() if isinstance(value, list) and any(type(item) is dict for item in value)
    ]


def _parse_xml_page(body: bytes) -> tuple[Any, list[list[Any]]]:
    root = etree.fromstring(body, etree.XMLParser(resolve_entities=False, no_network=True))
    return root.attrib["total"], [list(map(_parse_xml_record, root.iterchildren(etree.Element)))]


def _parse_xml_record(element: Any) -> Record:
    """Convert an element's attributes and children to a record. Children with the same name become a list."""
    children: dict[str, list[Any]] = {}
    for child in element.iterchildren(etree.Element):
        is_nested = next(child.iterchildren(etree.Element), None) is not None
        value = _parse_xml_record(child) if is_nested else "".join(child.itertext())
        children.setdefault(etree.QName(child).localname, []).append(value)
    return {**element.attrib, **{name: values if len(values) > 1 else values[0] for name, values in children.items()}}
