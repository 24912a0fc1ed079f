"""The nesting limit of JSON input, and the harvester's stable JSON text."""

from datetime import UTC, datetime, timedelta

import pytest

from rgma_cli.harvester.record_json import encode_json
from rgma_servlet.common import strict_json


@pytest.mark.parametrize("decode", [strict_json.decode_json, strict_json.decode_allowing_duplicates])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'["]",', b"]"), (b"[[],", b"]"), (b'{"a":', b"}")])
def test_nesting_is_limited_to_1024_levels(decode, opening, closing):
    assert decode(opening * 1023 + b"[]" + closing * 1023)
    for depth in (1024, 100_000):
        with pytest.raises(ValueError, match="nested too deeply"):
            decode(opening * depth + b"[]" + closing * depth)


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        ({"b": [1e16, 1e-5, -1.5e300], "a": "é"}, '{"a":"é","b":[1e+16,0.00001,-1.5e+300]}'),
        ({"b": [2**64, 1e-5], "a": "é"}, '{"a":"\\u00e9","b":[18446744073709551616,1e-05]}'),
        ([datetime(2026, 1, 2, tzinfo=UTC), timedelta(hours=1)], '["2026-01-02T00:00:00+00:00","1:00:00"]'),
    ],
)
def test_harvested_json_matches_text_hashed_in_existing_checkpoints(value, expected_text):
    assert encode_json(value, sort_keys=True).decode() == expected_text
