"""The entry point for DELETE statements."""

from rgma_servlet.api_types import SqlRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import (
    DeleteRequest,
)
from rgma_servlet.statements.delete.executor import DeleteExecutor, DeleteResult


class DeleteService:
    def __init__(
        self, peers: PeerClient, local_executor: DeleteExecutor, distributed_executor: DeleteExecutor, clock: Clock
    ) -> None:
        self._peers = peers
        self._local_executor = local_executor
        self._distributed_executor = distributed_executor
        self._clock = clock

    def execute_delete(self, principal: Principal, request: SqlRequest) -> DeleteResult:
        """Execute `request.sql`, a DELETE statement, at every site that may store matching tuples."""
        delete_request = DeleteRequest(request.sql, self._clock.now(), request.params, request.key)
        return self._choose_executor().delete_tuples(principal, delete_request)

    def _choose_executor(self) -> DeleteExecutor:
        # Chosen per statement, because a site can join a grid while it runs.
        return self._local_executor if self._peers.is_single_site else self._distributed_executor
