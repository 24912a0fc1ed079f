"""A watch's conditions on the key, and on an agent's tags, select the keys that can become stale."""

import pytest

from rgma_servlet.republishers import watch as watch_module
from tests.http.calls import call_api
from tests.ingest.test_prometheus import encode_series, send_write_request

_LINES = b"disk,host=a,path=/ used=9\ndisk,host=a,path=/tmp used=1\ndisk,host=b,path=/ used=1\ndisk,host=c used=9"


def get_alarms(watch, grid, key="series"):
    watch.flush()
    return dict(list(grid.latest(f"SELECT {key}, event FROM {watch.name}")))


def write_lines(scenario, lines=_LINES):
    assert call_api(scenario.servlet, "POST", "/write", lines).status == 204


def test_stopped_exporter_raises_one_alarm_for_watched_metric(scenario, grid):
    metrics = ["node_load1", *(f"node_other_{index}" for index in range(20))]
    series = [encode_series(1.0, __name__=name, instance="wn1") for name in metrics]
    assert send_write_request(scenario.servlet, *series).status == 204
    watch = grid.watch("hot", "SELECT * FROM prometheus WHERE metric = 'node_load1' AND value > 4", stale_after=100)
    scenario.advance_clock(100)
    assert get_alarms(watch, grid) == {"node_load1,instance=wn1": "stale"}


@pytest.mark.parametrize(
    ("condition", "expected_tags"),
    [
        ("path = '/' AND used > 4", ["host=a,path=/", "host=b,path=/"]),
        ("used > 4 AND (HOST LIKE 'a%' AND used < 99)", ["host=a,path=/", "host=a,path=/tmp"]),
        ("(host = 'b' AND used > 4) OR (path = '/tmp' AND used > 8)", ["host=a,path=/tmp", "host=b,path=/"]),
        ("NOT (host <> 'b' OR used <= 4)", ["host=b,path=/"]),
        ("path IS NULL AND used > 4", ["host=c"]),
        ("host = 'c' OR used > 4", ["host=a,path=/", "host=a,path=/tmp", "host=b,path=/", "host=c"]),
        ("NOT (host = 'c' AND used > 4)", ["host=a,path=/", "host=a,path=/tmp", "host=b,path=/", "host=c"]),
    ],
)
def test_only_series_in_scope_become_stale(scenario, grid, condition, expected_tags):
    write_lines(scenario)
    watch = grid.watch("hot", f"SELECT * FROM disk WHERE {condition}", stale_after=100)
    write_lines(scenario)
    scenario.advance_clock(100)
    assert get_alarms(watch, grid) == {f"disk,{tags}": "stale" for tags in expected_tags}


def test_disjunction_on_primary_key_defines_scope(scenario, grid):
    sql = "SELECT * FROM load WHERE (host = 'a' AND v > 4) OR (host = 'b' AND v > 8)"
    watch = grid.watch("hot", sql, stale_after=100)
    scenario.insert_tuples(("a", 1.0, 0), ("b", 1.0, 0), ("c", 1.0, 0))
    scenario.advance_clock(100)
    assert get_alarms(watch, grid, "host") == {"a": "stale", "b": "stale"}


def test_a_column_may_become_a_tag_after_the_watch_is_created(scenario, grid):
    grid.execute("CREATE TABLE disk (series TEXT PRIMARY KEY, host TEXT, used DOUBLE) WITH (merge_fields = true)")
    watch = grid.watch("hot", "SELECT * FROM disk WHERE host = 'b' AND used > 4", stale_after=100)
    write_lines(scenario)
    scenario.advance_clock(100)
    assert get_alarms(watch, grid) == {"disk,host=b,path=/": "stale"}


def test_narrowing_scope_clears_out_of_scope_alarms(scenario, grid, monkeypatch):
    write_lines(scenario)
    monkeypatch.setattr(watch_module, "derive_scope", lambda *_: None)
    watch = grid.watch("hot", "SELECT * FROM disk WHERE host = 'b' AND used > 4", stale_after=100)
    scenario.advance_clock(100)
    assert len(get_alarms(watch, grid)) == 4
    monkeypatch.undo()
    scenario.servlet.restart()
    scenario.advance_clock(100)
    assert get_alarms(watch, grid) == {"disk,host=b,path=/": "stale"}


def test_delete_clears_alarm_of_series_scoped_by_tag(scenario, grid):
    write_lines(scenario)
    watch = grid.watch("hot", "SELECT * FROM disk WHERE host = 'c' AND used > 4", stale_after=100)
    assert get_alarms(watch, grid) == {"disk,host=c": "enter"}
    grid.execute("DELETE FROM disk WHERE host = 'c'")
    scenario.advance_clock(100)
    assert get_alarms(watch, grid) == {}
