"""The asyncio client has the names, parameters and documentation of the blocking one."""

import inspect
import subprocess
import sys

import pytest

import rgma

CLASS_NAMES = ["Grid", "Producer", "Consumer", "Result", "Archiver", "Rollup", "Watch", "Submission"]
# `iter_packed_frames` is for the servlet, and the others are alternative constructors.
INTERNAL_NAMES = {"iter_packed_frames", "open", "fetch", "send", "collection_name"}

TYPED_PROGRAM = """
import rgma

def use_blocking(grid: rgma.Grid) -> None:
    reveal_type(grid.history("", since=1))
    reveal_type(grid.archiver("a").retry())
    reveal_type(grid.producer().declare_table("t"))
    grid.history("", after=1)

async def use_asyncio() -> None:
    async with rgma.aio.connect() as grid, grid.producer() as producer:
        reveal_type(await producer.insert("t", []))
        reveal_type(await grid.continuous(""))
        producer.declare_table("t")
"""


def get_members(api_class):
    return {name: member for name, member in inspect.getmembers(api_class) if not name.startswith("_")}


def get_parameters(function, *ignored_names):
    return [
        parameter for name, parameter in inspect.signature(function).parameters.items() if name not in ignored_names
    ]


def test_modules_have_the_same_names():
    assert rgma.aio.__all__ == rgma.__all__
    assert get_parameters(rgma.aio.connect) == get_parameters(rgma.connect)
    for name in set(rgma.__all__) - {*CLASS_NAMES, "connect"}:
        assert getattr(rgma.aio, name) is getattr(rgma, name)


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_classes_have_the_same_members(class_name):
    members, async_members = get_members(getattr(rgma, class_name)), get_members(getattr(rgma.aio, class_name))
    extra_names = {"load"} if class_name == "Result" else set()
    assert async_members.keys() - INTERNAL_NAMES == members.keys() - INTERNAL_NAMES | extra_names
    for name in members.keys() - INTERNAL_NAMES:
        member, async_member = members[name], async_members[name]
        assert type(member) is type(async_member)
        assert member.__doc__ == async_member.__doc__ or name == "producer"
        if inspect.isfunction(member):
            assert not inspect.iscoroutinefunction(member)
            assert get_parameters(member, "spool", "spool_size") == get_parameters(async_member)
            assert "Async" not in str(inspect.signature(member))


def test_asyncio_is_imported_on_first_use():
    script = "import sys, rgma; print('asyncio' in sys.modules); rgma.aio.connect; print('asyncio' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]


@pytest.mark.long
def test_type_checker_sees_both_interfaces(pytestconfig, tmp_path):
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", "--config-file=", "--follow-imports=silent"]
    process = subprocess.run([*command, "-c", TYPED_PROGRAM], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    for expected_message in [
        ':5: note: Revealed type is "rgma.result.Result"',
        ':6: note: Revealed type is "int"',
        ':7: note: Revealed type is "None"',
        ':8: error: Unexpected keyword argument "after"',
        ':12: note: Revealed type is "list[tuple[',
        ':13: note: Revealed type is "rgma.consumer.AsyncConsumer"',
        ':14: error: Value of type "Coroutine[Any, Any, None]" must be used',
    ]:
        assert expected_message in process.stdout
