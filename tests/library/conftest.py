"""Fixtures for a TLS servlet, its CA and an HTTP proxy; and support for tests that are coroutines."""

import asyncio
import inspect
from contextlib import closing

import pytest

from tests.harness.connect_proxy import ConnectProxy
from tests.harness.openssl import OpenSslAuthority
from tests.harness.servlets import ServletProcess


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run each `async def` test on a new event loop. It fails if it leaves a task running, or a callback raises."""
    if inspect.iscoroutinefunction(test_function := pyfuncitem.obj):

        async def run_test(arguments):
            loop_errors = []
            asyncio.get_running_loop().set_exception_handler(lambda _loop, context: loop_errors.append(context))
            await test_function(**arguments)
            assert (asyncio.all_tasks(), loop_errors) == ({asyncio.current_task()}, [])

        pyfuncitem.obj = lambda **arguments: asyncio.run(run_test(arguments))
    return (yield)


@pytest.fixture(scope="package")
def authority(tmp_path_factory):
    return OpenSslAuthority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="package")
def tls_servlet(tmp_path_factory, authority):
    with closing(ServletProcess(tmp_path_factory.mktemp("tls") / "data", **authority.settings)) as servlet:
        yield servlet


@pytest.fixture
def connect_proxy():
    with closing(ConnectProxy()) as proxy:
        yield proxy
