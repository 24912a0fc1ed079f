"""The disk model loses the data that a real disk may lose."""

import pytest

from tests.faults.disk import DiskModel
from tests.faults.shim import TracedCall

CREATE_CALLS = [("c", "a"), ("w", "a", 0, b"old")]
SYNCED_CALLS = [*CREATE_CALLS, ("s", "a", 2), ("s", ".", 3)]


@pytest.mark.parametrize(
    ("calls", "expected_files"),
    [
        ([*CREATE_CALLS, ("s", "a", 2)], {}),
        ([*CREATE_CALLS, ("s", ".", 2)], {"a": b""}),
        ([*CREATE_CALLS, ("w", "a", 3, b"during the sync"), ("s", "a", 2), ("s", ".", 4)], {"a": b"old"}),
        ([*SYNCED_CALLS, ("w", "a", 1, b"newer"), ("r", "a", 0, "b"), ("u", "b")], {"a": b"old"}),
        ([*SYNCED_CALLS, ("t", "a", 1), ("s", "a", 5), ("r", "a", 0, "b"), ("s", ".", 7)], {"b": b"o"}),
        ([*SYNCED_CALLS, ("w", "a", 3, b"x"), ("f", "a", 5), ("w", "a", 4, b"y"), ("s", "a", 7)], {"a": b"old\0y"}),
    ],
)
def test_power_loss_keeps_only_synced_data(tmp_path, calls, expected_files):
    disk = DiskModel(data := tmp_path / "data")
    for position, (kind, name, *arguments) in enumerate(calls):
        call = TracedCall(position, kind, data / name, *arguments)
        disk.replay_calls([call._replace(data=bytes(data / call.data)) if kind == "r" else call])
    disk.write_to_disk()
    disk.lose_power()
    disk.write_to_disk()
    assert {path.name: path.read_bytes() for path in data.iterdir()} == expected_files
