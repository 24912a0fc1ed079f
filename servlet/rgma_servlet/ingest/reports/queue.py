"""The submission queue on disk.

`ID.json` is written after `ID.report` is durable. The report is deleted once its tuples are durable.
"""

import json
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.serialization import Key, from_dict, to_dict
from rgma_servlet.common.file_replicator import FileReplicator

VERSION = 1
QUEUED, RUNNING, DONE, FAILED = "queued", "running", "done", "failed"


@dataclass(frozen=True)
class Submission:
    id: Annotated[str, Key("id")]
    name: Annotated[str | None, Key("name")]
    mapping: Annotated[str, Key("mapping")]
    # Of the report, in bytes.
    size: Annotated[int, Key("size")]
    # In epoch microseconds.
    submitted_at: Annotated[int, Key("submitted")]
    # The principal that submitted it, with whose privileges its tuples are published.
    owner: Annotated[str, Key("owner")]
    groups: Annotated[list[str], Key("groups")]
    roles: Annotated[list[str], Key("roles")]
    state: Annotated[str, Key("state")] = QUEUED
    reason: Annotated[str | None, Key("reason")] = None
    # The number of tuples stored, by table. None until the state is DONE.
    row_counts: Annotated[dict[str, int] | None, Key("rows")] = None


class SubmissionQueue:
    """The submissions in `directory`. The reports that are not done may total `max_bytes`."""

    def __init__(self, directory: Path, max_bytes: int, file_replicator: FileReplicator) -> None:
        self._file_replicator = file_replicator
        self._directory = directory
        self._max_bytes = max_bytes
        self._lock = threading.Lock()  # Guards the three attributes below, and the files.
        # Oldest first.
        self._submissions: dict[str, Submission] = {}
        self._queued_ids: dict[str, None] = {}
        self._total_bytes = 0
        files.create_directory(directory)
        stored_submissions = map(_read_submission, directory.glob("*.json"))
        for submission in sorted(stored_submissions, key=lambda submission: submission.submitted_at):
            self._update_index(submission)
        for path in list(directory.iterdir()):
            submission_of_file = self._submissions.get(path.stem)
            if submission_of_file is None or (path.suffix == ".report" and submission_of_file.state == DONE):
                file_replicator.discard(path)

    def list_submissions(self) -> list[Submission]:
        return list(self._submissions.copy().values())

    def find_submission(self, submission_id: str) -> Submission | None:
        return self._submissions.get(submission_id)

    def get_report_path(self, submission: Submission) -> Path:
        return self._directory / f"{submission.id}.report"

    def add_submission(self, submission: Submission, report: bytes) -> Submission:
        """Store and queue `report`. If the id exists, as on a retry, return the existing submission.

        Raises `TemporaryError` (`busy`) if the reports would exceed `max_reports_size`.
        """
        with self._lock:
            if existing_submission := self._submissions.get(submission.id):
                return existing_submission
            if self._total_bytes + submission.size > self._max_bytes:
                reason = f"queued and failed reports fill max_reports_size ({self._max_bytes:,} bytes)"
                raise TemporaryError(ErrorCode.BUSY, reason)
            self._write_file(self.get_report_path(submission), report)
            self._save_submission(submission)
            return submission

    def claim_next(self) -> Submission | None:
        """Mark the oldest queued submission as running and return it, or None if none is queued.

        The running state is not saved, so after a crash the submission is queued again.
        """
        with self._lock:
            if (oldest_id := next(iter(self._queued_ids), None)) is None:
                return None
            self._update_index(claimed_submission := replace(self._submissions[oldest_id], state=RUNNING))
            return claimed_submission

    def requeue(self, submission: Submission, reason: str) -> None:
        """Put a running submission at the end of the queue, after the temporary failure `reason`."""
        with self._lock:
            self._update_index(replace(submission, state=QUEUED, reason=reason))

    def change_state(
        self,
        submission_id: str,
        expected_state: str,
        state: str,
        reason: str | None,
        row_counts: dict[str, int] | None = None,
    ) -> None:
        """Save the new `state`, `reason` and `row_counts`, if the submission is in `expected_state`."""
        with self._lock:
            if (submission := self._submissions.get(submission_id)) and submission.state == expected_state:
                submission = replace(submission, state=state, reason=reason, row_counts=row_counts)
                self._save_submission(submission)
                if submission.state == DONE:
                    self._file_replicator.discard(self.get_report_path(submission))

    def remove_submission(self, submission_id: str) -> None:
        """Delete a submission and its files. Raises `PermanentError` (`in_use`) if it is queued or running."""
        with self._lock:
            if submission := self._submissions.get(submission_id):
                if submission.state in (QUEUED, RUNNING):  # Some of its tables may have been written.
                    raise PermanentError(ErrorCode.IN_USE, f"submission {submission.id} is {submission.state}")
                for suffix in (".json", ".report"):
                    self._file_replicator.discard(self._directory / f"{submission.id}{suffix}")
                self._total_bytes -= _get_quota_bytes(self._submissions.pop(submission.id))

    def _save_submission(self, submission: Submission) -> None:
        self._write_file(self._directory / f"{submission.id}.json", json.dumps([VERSION, to_dict(submission)]).encode())
        self._update_index(submission)

    def _write_file(self, path: Path, content: bytes) -> None:
        files.write_atomically(path, content)
        self._file_replicator.replicate(path)

    def _update_index(self, submission: Submission) -> None:
        self._total_bytes += _get_quota_bytes(submission) - _get_quota_bytes(self._submissions.get(submission.id))
        self._submissions[submission.id] = submission
        self._queued_ids.pop(submission.id, None)
        if submission.state == QUEUED:
            self._queued_ids[submission.id] = None


def _get_quota_bytes(submission: Submission | None) -> int:
    """Return the bytes that the submission counts towards `max_reports_size`."""
    return submission.size if submission and submission.state != DONE else 0


def _read_submission(path: Path) -> Submission:
    try:
        version, fields = json.loads(path.read_bytes())
    except ValueError:
        reason = f"{path} is corrupt; remove it, and submit its report again"
        raise PermanentError(ErrorCode.DATA_DAMAGED, reason) from None
    if version > VERSION:
        raise PermanentError(ErrorCode.NEWER_FORMAT, f"{path} was written by a newer R-GMA (format {version})")
    return from_dict(Submission, fields)
