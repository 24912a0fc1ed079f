"""Batches whose tag columns share the indices of their series."""

import pyarrow as pa

from rgma_servlet.store import batches

ENCODED_NAMES = {"series", "host", "device"}


def build_shared_batch(indices, **dictionaries):
    indices = pa.array(indices, pa.int32())
    columns = {name: pa.DictionaryArray.from_arrays(indices, pa.array(values)) for name, values in dictionaries.items()}
    return pa.record_batch(columns | {"value": pa.arange(0, len(indices))})


def count_index_buffers(batch):
    return len({batch[name].indices.buffers()[1].address for name in ENCODED_NAMES})


def test_indices_stay_shared_until_the_dictionaries_are_compacted():
    parts = [
        build_shared_batch([0, 1, 0], series=["a1", "a2"], host=["a", "a"]),
        build_shared_batch([2, 1, 0], series=["b", "a2", "c"], host=["b", "a", None], device=["sda", None, "sda"])[:2],
    ]
    expected = [{"device": None} | row for part in parts for row in part.to_pylist()]
    batch = batches.concat_batches(parts, ENCODED_NAMES, "series")
    assert (batch.to_pylist(), count_index_buffers(batch)) == (expected, 1)
    taken = batches.take_rows(batch, pa.array([3, 0, 2, 4]))
    assert (taken.to_pylist(), count_index_buffers(taken)) == ([expected[row] for row in (3, 0, 2, 4)], 1)
    for rows in (taken, batch.take([3, 0, 2, 4])):
        compacted = batches.compact_dictionaries(rows, ["series"])
        assert sorted(compacted["series"].dictionary.to_pylist()) == ["a1", "a2", "c"]
        assert compacted.to_pylist() == taken.to_pylist()
        assert [compacted[name].dictionary.to_pylist() for name in ("host", "device")] == [["a"], ["sda"]]


def test_a_flat_row_keeps_tags_that_differ_from_those_of_its_series():
    parts = [
        build_shared_batch([0, 0], series=["a"], host=["a"]),
        pa.record_batch({"series": ["a"], "host": ["other"], "value": [2]}),
    ]
    assert batches.concat_batches(parts, ENCODED_NAMES, "series")["host"].to_pylist() == ["a", "a", "other"]


def test_shared_indices_count_once_unless_they_are_grouped_with_a_flat_batch():
    flat = pa.record_batch({"series": ["a"], "value": [2]})
    small, large = (
        build_shared_batch(pa.repeat(0, row_count), series=["a"], **{f"tag{number}": ["x"] for number in range(99)})
        for row_count in (1000, 50_000)
    )

    def list_group_lengths(parts, max_size):
        return list(map(len, batches.group_by_size(parts, max_size)))

    assert list_group_lengths([small] * 4, 100_000) == [4]
    assert list_group_lengths([small] * 4 + [flat], 1_000_000) == [2, 3]
    assert list_group_lengths([flat, large, small, flat, small], 1 << 30) == [1, 2, 2]
