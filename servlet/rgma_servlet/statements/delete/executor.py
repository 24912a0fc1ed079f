"""The interface that the local and the distributed DELETE executor implement."""

from typing import NamedTuple, Protocol

from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.rpc_messages import DeleteRequest


class DeleteResult(NamedTuple):
    """Servlets send the fields by position."""

    deleted_count: int
    warnings: list[str]


class DeleteExecutor(Protocol):
    def delete_tuples(self, principal: Principal, request: DeleteRequest) -> DeleteResult:
        """Delete the tuples that match `request.sql`. A retry with the same `request.key` deletes no further tuples.

        Raises `PermanentError` (`evaluation_failed`), and deletes nothing, if the condition fails on a tuple.
        """
