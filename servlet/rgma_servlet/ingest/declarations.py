"""Validates producers' table declarations, and compiles their predicates."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import DeclareTableRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.republishers.commands import RepublisherCommands
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.ddl import DdlService
from rgma_servlet.sessions.instances import Declaration, Producer
from rgma_servlet.sql.ddl_parser import CreateTable, parse_ddl
from rgma_servlet.sql.regions import UNBOUNDED_REGION
from rgma_servlet.sql.selection import Condition, SelectionCompiler
from rgma_servlet.wal.table_log import TableLog

_MAX_CACHED_PREDICATES = 20_000


class DeclarationService:
    """Builds the `Declaration`s that `ProducerService` saves."""

    def __init__(
        self,
        authorizer: Authorizer,
        ddl: DdlService,
        republisher_commands: RepublisherCommands,
        coverage: Coverage,
        selection_compiler: SelectionCompiler,
        clock: Clock,
    ) -> None:
        self._authorizer = authorizer
        self._ddl = ddl
        self._republisher_commands = republisher_commands
        self._coverage = coverage
        self._selection_compiler = selection_compiler
        self._clock = clock
        self.compile_predicate = lru_cache(maxsize=_MAX_CACHED_PREDICATES)(self._compile_predicate)

    def prepare_declaration(
        self, principal: Principal, producer: Producer, table_name: str, request: DeclareTableRequest
    ) -> tuple[TableLog, Declaration]:
        """Authorize and validate `request`, and return the table's log with the declaration.

        The table is created if the request has `create`, and its external store is opened.
        """
        if request.create is not None:
            self._ensure_table(principal, table_name, request.create)
        log = self._authorizer.authorize_insert(principal, table_name).log
        if (store := request.store or producer.store) is not None:
            self._republisher_commands.open_store(principal, log.table, store)
        declaration = self._build_declaration(log, request, store)
        if request.cleanup is not None:
            self._selection_compiler.compile_cleanup(request.cleanup, log.table, self._clock.now())
        elif request.cleanup_interval is not None:
            raise PermanentError(ErrorCode.BAD_REQUEST, "cleanup_interval needs a cleanup predicate")
        self.ensure_coverage(log, producer, declaration)
        return log, declaration

    def prepare_default_declarations(
        self, principal: Principal, producer: Producer, logs: Sequence[TableLog]
    ) -> dict[TableLog, Declaration]:
        """As `prepare_declaration` with no options, for all of `logs` with one commit to the catalog."""
        self._coverage.ensure_fully_covered(logs)
        request = DeclareTableRequest()
        return dict(self.prepare_declaration(principal, producer, log.table.name, request) for log in logs)

    def restore_declarations(
        self, principal: Principal, client_declarations: dict[str, DeclareTableRequest]
    ) -> dict[int, Declaration]:
        """Return, by table id, those of the `client_declarations` that are still valid and authorized.

        A client sends its declarations when it reopens a producer, in case the servlet no longer has them.
        """
        declarations = {}
        for table_name, request in client_declarations.items():
            with suppress(PermanentError):
                log = self._authorizer.authorize_insert(principal, table_name).log
                declarations[log.table.id] = self._build_declaration(log, request, request.store)
        return declarations

    def ensure_coverage(self, log: TableLog, producer: Producer, declaration: Declaration) -> None:
        """Register with the grid that this site may have any tuple that `producer` can insert under `declaration`."""
        predicate = declaration.predicate if producer.tuple_checking else None
        region = self.compile_predicate(log, predicate).region if predicate else UNBOUNDED_REGION
        self._coverage.ensure_covered(log, predicate, region)

    def _ensure_table(self, principal: Principal, table_name: str, create_sql: str) -> None:
        statement = parse_ddl(create_sql)
        if not isinstance(statement, CreateTable) or statement.table.name.lower() != table_name.lower():
            raise PermanentError(ErrorCode.BAD_REQUEST, f"create must be a CREATE TABLE statement for {table_name}")
        self._ddl.ensure_table(principal, statement.table)

    def _build_declaration(self, log: TableLog, request: DeclareTableRequest, store: str | None) -> Declaration:
        predicate = (request.predicate or "").strip() or None
        if predicate:
            self.compile_predicate(log, predicate)
        if store is not None and not log.table.has_producer_archiver(self._coverage.local_site_id, store):
            raise PermanentError(ErrorCode.UNKNOWN_STORE, f"{log.table.name} has no tuples in store {store}")
        return Declaration(predicate, request.history_retention, request.latest_retention, store)

    def _compile_predicate(self, log: TableLog, predicate: str) -> Condition:
        return self._selection_compiler.compile_predicate(predicate, log.table)
