"""The keep-alives of idle continuous queries and pops."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pyarrow as pa
import pytest
import requests

import rgma
from rgma.codec import wire
from rgma_servlet.streaming import keep_alive, service
from tests.harness.load import SELECT_ALL, connect_with_load_table, open_declared_producer, publish_values
from tests.harness.servlets import wait_until


@pytest.fixture
def servlet(start_embedded, monkeypatch):
    monkeypatch.setattr(keep_alive, "MIN_INTERVAL_SECONDS", 0.01)
    return start_embedded()


@pytest.fixture
def grid(servlet):
    return connect_with_load_table(servlet)


def start_idle_pop(servlet, token, wait=300):
    """Open a consumer, and return the response to its pop after several bytes of padding have been read."""
    post = partial(requests.post, headers={"Authorization": f"Bearer {token}"}, timeout=15)
    consumer = post(f"{servlet.url}/v1/consumers", json={"sql": SELECT_ALL}).json()
    url = f"{servlet.url}/v1/consumers/{consumer['id']}/pop?keep_alive=true"
    response = post(url, json={"cursor": consumer["cursor"], "wait": wait}, stream=True)
    assert (response.status_code, response.raw.read(3)) == (200, b"   ")
    return response


def test_idle_stream_gets_keep_alives_until_its_token_expires(servlet, grid):
    grid.execute("GRANT SELECT ON load TO reader")
    token = grid.create_token("reader", expires_in="1h")["token"]
    headers = {"Authorization": f"Bearer {token}", "Accept": wire.ARROW}
    content = {"type": "continuous", "sql": SELECT_ALL}
    with requests.post(f"{servlet.url}/v1/query", json=content, headers=headers, stream=True, timeout=15) as response:
        reader = pa.ipc.open_stream(response.raw)
        assert [len(reader.read_next_batch()) for _ in range(5)] == [0] * 5
        publish_values(open_declared_producer(grid), 7)
        assert next(filter(len, reader))["v"].to_pylist() == [7]
        assert [len(reader.read_next_batch()) for _ in range(3)] == [0] * 3
        servlet.clock.advance(3601)
        assert b"the token expired" in response.raw.read()
    wait_until(lambda: grid.status()["consumers"] == [])


def test_idle_pop_gets_padding_until_a_row_arrives(servlet, grid):
    with start_idle_pop(servlet, servlet.token) as response:
        publish_values(open_declared_producer(grid), 7)
        assert [row["v"] for row in json.loads(response.raw.read())["rows"]] == [7]


def test_idle_pop_ends_with_an_empty_frame_at_the_maximum_wait(servlet, grid, monkeypatch):
    monkeypatch.setattr(service, "_MAX_IDLE_POP_WAIT_SECONDS", 0.5)
    with start_idle_pop(servlet, servlet.token, wait=3600) as response:
        assert json.loads(response.raw.read())["rows"] == []


def test_idle_pop_ends_with_an_error_frame_when_its_token_expires(servlet, grid):
    grid.execute("GRANT SELECT ON load TO reader")
    with start_idle_pop(servlet, grid.create_token("reader", expires_in="1m")["token"]) as response:
        servlet.clock.advance(61)
        assert json.loads(response.raw.read())["error"]["code"] == "unauthorized"


def test_consumer_does_not_expire_during_a_pop_that_outlasts_its_termination_interval(servlet, grid):
    with start_idle_pop(servlet, servlet.token, wait=1200) as response:
        for _ in range(3):
            servlet.clock.advance(300)
            wait_until(lambda: grid.status()["consumers"][0]["silence"] < 100)
            servlet.run_jobs("expiry")
        assert [row.state for row in grid.history("SELECT state FROM RgmaConsumers")] == ["live"]
        publish_values(open_declared_producer(grid), 7)
        assert [row["v"] for row in json.loads(response.raw.read())["rows"]] == [7]


def test_disconnect_releases_the_slot_of_an_idle_pop(servlet, grid):
    with start_idle_pop(servlet, servlet.token):
        assert grid.status()["open_streams"] == 1
    wait_until(lambda: grid.status()["open_streams"] == 0)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_idle_consumer_sends_no_renewals_or_heartbeats(servlet, grid, start_proxy, monkeypatch, is_dropped):
    monkeypatch.setattr("rgma.consumer._MAX_POLL_SECONDS", 0.02)
    padding_calls, pop_frame = [], service.StreamService.pop_with_keep_alives

    def count_padding(stream_service, context, consumer_id, request, send_padding):
        return pop_frame(stream_service, context, consumer_id, request, lambda: padding_calls.append(send_padding()))

    monkeypatch.setattr(service.StreamService, "pop_with_keep_alives", count_padding)
    proxy = start_proxy(servlet)
    proxy.requests = bytearray()
    with rgma.connect(proxy.url, token=servlet.token) as proxied_grid, ThreadPoolExecutor(1) as executor:
        pop = executor.submit(proxied_grid.continuous(SELECT_ALL, name="idle").pop, timeout=60)
        wait_until(lambda: len(padding_calls) >= 10)
        proxy.requests = bytearray()
        padding_calls.clear()
        wait_until(lambda: len(padding_calls) >= 20)
        assert proxy.requests == b""
        if is_dropped:
            grid.drop_consumer("idle")
            assert pop.exception().code == "unknown_consumer"
        else:
            publish_values(open_declared_producer(grid), 7)
            assert [row.v for row in pop.result()] == [7]


def test_interval_grows_only_above_2000_streams():
    assert list(map(keep_alive.compute_interval, [1, 2000, 4000, 20_000])) == [4.9, 4.9, 20, 49]


def test_timer_calls_each_function_until_its_block_ends(monkeypatch):
    monkeypatch.setattr(keep_alive, "MIN_INTERVAL_SECONDS", 0.001)

    async def count_calls():
        timer, call_counts = keep_alive.KeepAliveTimer(), Counter()

        async def wait_for_calls(numbers, count):
            while any(call_counts[number] < count for number in numbers):
                await asyncio.sleep(0)

        with ExitStack() as schedules:
            for number in range(100):
                schedules.enter_context(timer.schedule_calls(partial(call_counts.update, [number])))
            await wait_for_calls(range(100), 3)
        final_counts = call_counts.copy()
        with timer.schedule_calls(partial(call_counts.update, ["later"])):
            await wait_for_calls(["later"], 3)
        assert (call_counts - final_counts).keys() == {"later"}

    asyncio.run(asyncio.wait_for(count_calls(), 15))
