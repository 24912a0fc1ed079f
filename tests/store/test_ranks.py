"""Grouping, sorting and matching give the results of plain Python, whichever method their inputs select."""

import random

import pyarrow as pa
import pytest

from rgma_servlet.store import ranks

VALUES = {
    "small": (pa.int64(), [-3, 0, 1, 7]),
    "wide": (pa.int64(), [0, 5, 2**35 - 1]),
    "other_wide": (pa.int64(), [-(2**34), 0, 2**34 - 1]),
    "extreme": (pa.int64(), [-(2**63), 0, 2**63 - 1]),
    "nullable": (pa.int64(), [None, 1, -1]),
    "time": (pa.timestamp("us", "UTC"), [-1, 0, 10**9]),
    "double": (pa.float64(), [-0.0, 0.0, 1.5, -2.0]),
    "text": (pa.dictionary(pa.int32(), pa.string()), ["b", "a", "é", None]),
    "distinct": (pa.int64(), range(10**6)),
}
KEYS = [[], *([name] for name in VALUES), ["text", "distinct"], ["wide", "other_wide", "time"], list(VALUES)]


def generate_keys(names, row_count=300):
    """Return a batch with all the columns, and each row's values in `names`."""
    rng = random.Random(1)
    columns = {name: rng.choices(values, k=row_count) for name, (_, values) in VALUES.items()}
    batch = pa.record_batch({name: pa.array(columns[name], arrow_type) for name, (arrow_type, _) in VALUES.items()})
    return batch, [tuple(columns[name][row] for name in names) for row in range(row_count)]


@pytest.mark.parametrize("names", KEYS, ids=" ".join)
@pytest.mark.parametrize("max_hashed_codes", [0, 1 << 16], ids=["sorted", "hashed"])
def test_groups_are_numbered_in_order_of_their_first_rows(names, max_hashed_codes, monkeypatch):
    monkeypatch.setattr(ranks, "_MAX_HASHED_CODES", max_hashed_codes)
    batch, keys = generate_keys(names)
    ids_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    group_ids, group_count = ranks.compute_group_ids(batch, [*names, "missing"])
    assert (group_ids.to_pylist(), group_count) == ([ids_by_key[key] for key in keys], len(ids_by_key))


@pytest.mark.parametrize("names", KEYS, ids=" ".join)
def test_sort_is_stable_with_nulls_last(names):
    batch, keys = generate_keys(names)
    expected = sorted(range(len(keys)), key=lambda row: [(value is None, value) for value in keys[row]])
    assert ranks.sort_ranks(ranks.compute_ranks(batch, names)).to_pylist() == expected


def test_ranks_that_leave_no_bits_for_an_index_are_sorted_stably():
    assert ranks.sort_ranks(pa.array([2**62, 0, 2**62, 0])).to_pylist() == [1, 3, 0, 2]


def test_every_tie_for_a_maximum_is_found():
    values, group_ids = pa.array([-5, -7, -5, 3, -6]), pa.array([0, 1, 0, 2, 1], pa.int32())
    assert ranks.find_maximal_rows(values, group_ids, 3).to_pylist() == [0, 2, 3, 4]


@pytest.mark.parametrize(
    ("subset", "expected"), [([3, 1], [True, False, False, True]), ([1, 4], None), ([2], None), ([2, 4], None)]
)
def test_each_row_of_a_subset_must_match_once(subset, expected):
    parts = [pa.record_batch({"id": ids}) for ids in ([1, 2], [2, 3])]
    mask = ranks.find_subset(parts, pa.record_batch({"id": subset}), ["id"])
    assert (mask and mask.to_pylist()) == expected
