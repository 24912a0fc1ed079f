"""Retries, TLS and proxies in the asyncio client."""

import socket

import pytest

import rgma
from rgma.runtime.event_loop import AsyncioRuntime
from rgma.transport.pool import Address, ConnectionPool
from rgma.transport.tls import TlsConnector
from tests.harness.aio import connect, open_declared_producer
from tests.harness.connect_proxy import PROXIED_HOST
from tests.harness.load import COLUMNS, expect_error, expect_temporary_error, query_history_values

pytestmark = pytest.mark.usefixtures("fast_retries")


async def test_lost_responses_are_retried(shared_servlet, load_table, start_proxy):
    proxy, table = start_proxy(shared_servlet), load_table.name
    async with (
        connect(shared_servlet, proxy.url) as grid,
        open_declared_producer(grid, table) as producer,
        grid.continuous(load_table.sql) as consumer,
    ):
        proxy.disconnect_after(0, 20, 100)
        await producer.insert(table, [(f"{index:05000}", index) for index in range(3000)])
        proxy.disconnect_after(0, 20, 5000)
        assert [(await anext(consumer)).v for _ in range(3000)] == list(range(3000))
        result = await grid.history(f"{load_table.sql} ORDER BY v")
        proxy.disconnect_after(0, 20, 5_000_000)
        assert [row.v async for row in result] == list(range(3000))
    assert proxy.pending_disconnects == 0


async def test_insert_is_repeated_with_the_key_of_its_error(shared_servlet, load_table, start_proxy):
    proxy, table = start_proxy(shared_servlet), load_table.name
    async with connect(shared_servlet, proxy.url, retry_for=0) as grid, open_declared_producer(grid, table) as producer:
        proxy.disconnect_after(0)
        with expect_temporary_error("unreachable") as caught:
            await producer.insert(table, [("a", 1)])
        await producer.insert(table, [("a", 1)], key=caught.value.key)
    assert query_history_values(load_table.grid, table) == [1]


async def test_refused_connection_and_silent_server_are_temporary_errors():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        connection_pool = ConnectionPool(TlsConnector(None), AsyncioRuntime())
        with expect_temporary_error("unreachable", "Connection refused"):
            await connection_pool.send(Address(url), "GET", "/health", None, {}, 0.01)
        listener.listen()
        with await connection_pool.send(Address(url), "GET", "/health", None, {}, 0.01) as exchange:
            with expect_temporary_error("unreachable", "timed out"):
                await exchange.read_head()
            with expect_temporary_error("unreachable", "timed out"):
                await connection_pool.send(Address(url), "PUT", "/health", bytes(32 << 20), {}, 0.01)


async def test_host_name_is_resolved(shared_servlet):
    async with connect(shared_servlet, f"http://localhost:{shared_servlet.port}") as grid:
        assert (await grid.caller())["name"] == "admin"


async def test_large_vector_and_result_over_tls(tls_servlet, authority):
    url, rows = f"https://127.0.0.1:{tls_servlet.port}", [(f"{index:05000}", index) for index in range(3000)]
    async with connect(tls_servlet, url, ca_file=authority.file) as grid:
        await grid.execute(f"CREATE TABLE encrypted ({COLUMNS})")
        async with open_declared_producer(grid, "encrypted") as producer:
            await producer.insert("encrypted", rows)
        assert [row async for row in await grid.history("SELECT host, v FROM encrypted ORDER BY v")] == rows
    async with connect(tls_servlet, url) as grid:
        with expect_error("bad_certificate", "not trusted"):
            await grid.caller()


async def test_local_servlet_is_trusted_by_its_fingerprint(tls_servlet, monkeypatch):
    monkeypatch.setenv("RGMA_DATA", str(tls_servlet.data))
    async with rgma.aio.connect() as grid:
        assert (await grid.caller())["name"] == "admin"
        address = Address((await grid.endpoint()).url, pinned_fingerprint="0" * 64)
    with expect_error("bad_certificate", "different certificate"):
        await ConnectionPool(TlsConnector(None), AsyncioRuntime()).send(address, "GET", "/health", None, {}, 30)


async def test_request_is_tunnelled(tls_servlet, authority, connect_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", connect_proxy.url)
    async with connect(tls_servlet, f"https://{PROXIED_HOST}:{tls_servlet.port}", ca_file=authority.file) as grid:
        connect_proxy.status = 407
        with expect_error("bad_url", "through the proxy 127.0.0.1.*407"):
            await grid.caller()
        connect_proxy.status = 200
        assert (await grid.caller())["name"] == "admin"
    assert connect_proxy.targets == {f"{PROXIED_HOST}:{tls_servlet.port}"}
