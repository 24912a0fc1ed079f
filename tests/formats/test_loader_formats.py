"""Golden tests of the files with which `rgma insert` resumes a load. The literals are from release 0.1.0.

Their names hold hashes of the validated rows, so they also pin how the loader builds and serializes a vector.
"""

import re
from types import SimpleNamespace

import pytest

from tests.harness.load import expect_error
from tests.maintenance.commands import run_command

CSV = "host,v,n,up,RgmaTimestamp\nwn1,0.5,1,true,2026-01-01T11:00:01Z\nZürich,,-2,false,2026-01-01T11:00:02Z\n"
CHECKPOINT_NAME = "load-a9077f9b1eff38ac99a717d1588b19ea"
ROWS_DIGEST = "a3e7e999200059830f01f14460629ee5"
KEY_PREFIX = "0123456789abcdef" * 2


@pytest.fixture
def loader(start_embedded, tmp_path):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE, n INTEGER, up BOOLEAN)")
    (csv_path := tmp_path / "load.csv").write_text(CSV)
    (state_directory := tmp_path / "state" / "rgma").mkdir(parents=True)

    def run_insert(*options, token=servlet.token, exit_code=0):
        environment = {"RGMA_URL": servlet.url, "RGMA_TOKEN": token, "XDG_STATE_HOME": str(state_directory.parent)}
        return run_command("insert", "load", csv_path, *options, env=environment, exit_code=exit_code)

    marker_name = f"{grid.status()['grid']}-{grid.describe('load')['id']}-{ROWS_DIGEST}"
    return SimpleNamespace(
        grid=grid,
        run_insert=run_insert,
        state_directory=state_directory,
        marker_path=state_directory / "loaded" / marker_name,
    )


def read_files(directory):
    return {path: path.read_text() for path in directory.rglob("*") if path.is_file()}


def test_failed_load_leaves_its_key_prefix_in_a_checkpoint(loader):
    loader.grid.execute("GRANT INSERT ON load TO alice WHERE host <> 'wn1'")
    loader.run_insert(token=loader.grid.create_token("alice")["token"], exit_code=1)
    ((path, content),) = read_files(loader.state_directory).items()
    assert path == loader.state_directory / CHECKPOINT_NAME
    assert re.fullmatch("[0-9a-f]{32}", content)


def test_checkpoint_gives_the_idempotency_keys_of_a_resumed_load(loader):
    for _attempt in range(2):
        (loader.state_directory / CHECKPOINT_NAME).write_text(KEY_PREFIX)
        loader.run_insert("--again")
        assert len(loader.grid.history("FROM load")) == 2
    producer = loader.grid.producer()
    producer.declare_table("load")
    with expect_error("key_conflict"):
        producer.insert("load", [{"host": "other"}], key=f"{KEY_PREFIX}/0")


def test_completed_load_leaves_only_an_empty_marker(loader):
    loader.run_insert()
    assert read_files(loader.state_directory) == {loader.marker_path: ""}


def test_marker_prevents_a_second_load(loader):
    loader.marker_path.parent.mkdir()
    loader.marker_path.touch()
    assert "--again" in loader.run_insert(exit_code=1)
    assert not loader.grid.history("FROM load")
