"""Adapters from the client's coroutines to the two public interfaces."""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from types import FunctionType
from typing import Any, Concatenate, Protocol, overload

from rgma.runtime.threads import run_blocking


class BlockingWrapper[T]:
    """The blocking interface of `wrapped`, an object of the asyncio interface that uses a `ThreadRuntime`."""

    def __init__(self, wrapped: T) -> None:
        self._wrapped = wrapped

    def __repr__(self) -> str:
        return repr(self._wrapped)


@overload
def make_blocking[T, **P, R](
    method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[BlockingWrapper[T], P], R]: ...


@overload
def make_blocking[T, **P, R, W](
    method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]], result_wrapper: Callable[[R], W]
) -> Callable[Concatenate[BlockingWrapper[T], P], W]: ...


def make_blocking(method: Any, result_wrapper: Any = None) -> Any:
    """Return a method for a `BlockingWrapper`, with the parameters and the docstring of the coroutine `method`.

    `result_wrapper` is the blocking class of the result, if the result has coroutine methods too.
    """

    @wraps(_replace_return_type(method, result_wrapper) if result_wrapper else method)
    def call_method(self: BlockingWrapper[Any], /, *arguments: Any, **options: Any) -> Any:
        result = run_blocking(method(self._wrapped, *arguments, **options))
        return result_wrapper(result) if result_wrapper else result

    return call_method


def _replace_return_type(function: Any, return_type: type) -> FunctionType:
    """Return a copy of `function` for which `help` and `inspect.signature` report `return_type`."""
    copy = FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__, kwdefaults=function.__kwdefaults__
    )
    copy.__annotate__ = lambda annotation_format: function.__annotate__(annotation_format) | {"return": return_type}
    return copy


class _Closable(Protocol):
    async def close(self) -> None: ...


class Opening[T: _Closable](Coroutine[Any, Any, T]):
    """A coroutine that opens a resource. Either await it, or use it in `async with`, which also closes the resource."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> T:
        self._resource = await self._coroutine
        return self._resource

    async def __aexit__(self, *exception: object) -> None:
        await self._resource.close()
