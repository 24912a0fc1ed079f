"""Queues submitted reports, which workers convert to tuples.

A report's tuples are all stored exactly once, or none are.
"""

import logging
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable
from subprocess import PIPE
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from rgma.codec import arrow, wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError, format_value
from rgma.serialization import to_dict
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.common.request_memory import MAX_EXPANSION
from rgma_servlet.common.settings import Settings
from rgma_servlet.ingest.inserts import InsertOptions, InsertService
from rgma_servlet.ingest.reports.mappings import SUBMISSION_COLUMN, ReportMapping, load_mapping
from rgma_servlet.ingest.reports.queue import DONE, FAILED, QUEUED, RUNNING, Submission, SubmissionQueue
from rgma_servlet.model.names import MAX_NAME_LENGTH, is_valid_name
from rgma_servlet.schema.authorization import get_owner_principal
from rgma_servlet.schema.ddl import DdlService
from rgma_servlet.validation.vectors import ColumnPayload

log = logging.getLogger(__name__)

_RETENTION_MICROSECONDS = to_microseconds(7 * 86400)
_EXTRACTION_TIMEOUT_SECONDS = 600
# By name, so that the servlet does not import lxml.
_EXTRACTION_MODULE = "rgma_servlet.ingest.reports.extraction"


class SubmissionService:
    def __init__(
        self, queue: SubmissionQueue, ddl: DdlService, insert_service: InsertService, settings: Settings, clock: Clock
    ) -> None:
        self._queue = queue
        self._ddl = ddl
        self._insert_service = insert_service
        self._settings = settings
        self._clock = clock
        # One for each worker.
        self.wakeup_events = [threading.Event() for _ in range(settings.report_workers)]
        self._extraction_processes: set[subprocess.Popen[bytes]] = set()
        self._is_stopping = False

    def submit_report(
        self, principal: Principal, report: bytes, mapping: str, name: str | None, key: str | None
    ) -> dict[str, Any]:
        """Queue `report` for conversion with `mapping`, and return its status.

        A retry with the same `key` returns the same submission. Raises `too_large` above `max_report_size`, and `busy`
        at `max_reports_size`.
        """
        if len(report) > (limit := self._settings.max_report_size):
            reason = f"the report has {len(report):,} bytes; max_report_size is {limit:,}"
            raise PermanentError(ErrorCode.TOO_LARGE, reason)
        if name and not is_valid_name(name):
            reason = f"name must be up to {MAX_NAME_LENGTH} printable characters, not {format_value(name)}"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        # Only a principal who may publish to the mapping's tables may use queue space.
        self._prepare_mapping(principal, mapping)
        seed = ascii([principal.name, mapping, key or secrets.token_hex(16)]).encode()
        submission = Submission(
            id=xxh3_128_hexdigest(seed + report)[:20],
            name=name,
            mapping=mapping,
            size=len(report),
            submitted_at=self._clock.now(),
            owner=principal.name,
            groups=sorted(principal.groups),
            roles=sorted(principal.roles),
        )
        stored_submission = self._queue.add_submission(submission, report)
        self._wake_workers()
        return _describe_submission(stored_submission)

    def list_submissions(self, principal: Principal) -> list[dict[str, Any]]:
        return [
            _describe_submission(submission)
            for submission in self._queue.list_submissions()
            if principal.can_view(submission.owner)
        ]

    def get_status(self, principal: Principal, submission_id: str) -> dict[str, Any]:
        return _describe_submission(self._get_submission(submission_id, principal.can_view))

    def retry_submission(self, principal: Principal, submission_id: str) -> None:
        """Queue a failed submission again. A submission in any other state is unchanged."""
        submission = self._get_submission(submission_id, principal.can_modify)
        self._queue.change_state(submission.id, FAILED, state=QUEUED, reason=None)
        self._wake_workers()

    def drop_submission(self, principal: Principal, submission_id: str) -> None:
        if self._queue.find_submission(submission_id):
            self._queue.remove_submission(self._get_submission(submission_id, principal.can_modify).id)

    def process_queue(self) -> None:
        """Process submissions until the queue is empty. Each worker runs this as its job."""
        while not self._is_stopping and (submission := self._queue.claim_next()):
            try:
                self._process_submission(submission)
            except Exception as error:
                self._queue.requeue(submission, str(error))
                if not self._is_stopping:
                    raise

    def purge_expired(self) -> None:
        for submission in self._queue.list_submissions():
            if submission.state == DONE and submission.submitted_at < self._clock.now() - _RETENTION_MICROSECONDS:
                self._queue.remove_submission(submission.id)

    def stop(self) -> None:
        self._is_stopping = True
        for process in self._extraction_processes.copy():
            process.kill()

    def _process_submission(self, submission: Submission) -> None:
        try:
            row_counts = self._store_report(submission)
            self._queue.change_state(submission.id, RUNNING, state=DONE, reason=None, row_counts=row_counts)
        except PermanentError as error:
            self._queue.change_state(submission.id, RUNNING, state=FAILED, reason=error.to_wire()["message"])

    def _store_report(self, submission: Submission) -> dict[str, int]:
        """Extract and insert the report's rows, and return their number by table name."""
        principal = get_owner_principal(submission)
        mapping = self._prepare_mapping(principal, submission.mapping)
        # After a crash between two tables, this idempotency key prevents the first from being written again.
        # It is also the body, because a key with an empty body is an agent's, and expires within minutes.
        key = f"submission {submission.id}"
        options = InsertOptions(key.encode(), key=key, call_time=submission.submitted_at)
        table_plans, extracted_tables = mapping.extraction_plan["tables"], self._run_extraction(submission, mapping)
        prepared_inserts, row_counts = [], {}
        for table, (_, columns), packed_columns in zip(mapping.tables, table_plans, extracted_tables, strict=True):
            values = [column if isinstance(column, list) else arrow.unpack_array(column) for column in packed_columns]
            row_counts[table.name] = max(map(len, values), default=0)
            submission_ids = pa.repeat(submission.id, row_counts[table.name])
            tuples = ColumnPayload([SUBMISSION_COLUMN, *(name for name, _, _ in columns)], [submission_ids, *values])
            try:
                prepared_insert = self._insert_service.prepare_insert(principal, None, table.name, tuples, options)
            except PermanentError as error:
                raise PermanentError(error.code, f"table {table.name}, {error}") from None
            prepared_inserts.append(prepared_insert)
        self._insert_service.write_inserts(prepared_inserts)
        return row_counts

    def _run_extraction(self, submission: Submission, mapping: ReportMapping) -> list[list[Any]]:
        extraction_plan = mapping.extraction_plan | {"max_size": MAX_EXPANSION * self._settings.max_report_size}
        command = [sys.executable, "-P", "-m", _EXTRACTION_MODULE, str(self._queue.get_report_path(submission))]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            self._extraction_processes.add(process)
            try:
                output, error_output = process.communicate(wire.pack(extraction_plan), _EXTRACTION_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                reason = f"extraction timed out after {_EXTRACTION_TIMEOUT_SECONDS} seconds"
                raise PermanentError(ErrorCode.BAD_REPORT, reason) from None
            finally:
                self._extraction_processes.discard(process)
        if self._is_stopping:
            raise TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")
        if process.returncode:
            output_tail = error_output.decode(errors="replace")[-500:]
            log.error("extracting submission %s failed: %s", submission.id, output_tail)
            reason = f"extraction exited with status {process.returncode}; see the servlet's log"
            raise PermanentError(ErrorCode.BAD_REPORT, reason)
        if "error" in (result := wire.unpack(output)):
            raise PermanentError(ErrorCode.BAD_REPORT, result["error"])
        return list(result["tables"])

    def _prepare_mapping(self, principal: Principal, name: str) -> ReportMapping:
        """Load the mapping `name`, and ensure that its tables exist and that `principal` may publish to them."""
        mapping = load_mapping(name, self._settings.mappings)
        for table in mapping.tables:
            self._ddl.ensure_table(principal, table)
        return mapping

    def _get_submission(self, submission_id: str, is_allowed: Callable[[str], bool]) -> Submission:
        submission = self._queue.find_submission(submission_id)
        if submission is None or not is_allowed(submission.owner):
            raise PermanentError(ErrorCode.UNKNOWN_SUBMISSION, f"there is no submission {submission_id:.40}")
        return submission

    def _wake_workers(self) -> None:
        for wakeup_event in self.wakeup_events:
            wakeup_event.set()


def _describe_submission(submission: Submission) -> dict[str, Any]:
    fields = {name: value for name, value in to_dict(submission).items() if name not in ("groups", "roles")}
    return fields | {"submitted": wire.from_micros(submission.submitted_at)}
