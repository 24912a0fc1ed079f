"""Restricts a restored servlet to its administrator, because its catalog may hold revoked tokens and grants."""

import json
import logging
import math
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma.serialization import Key, from_dict, to_dict
from rgma_servlet.catalog import Replica
from rgma_servlet.common.file_replicator import FileReplicator

log = logging.getLogger(__name__)

# This file exists in the data directory from a restore until its confirmation.
STATE_FILE = "unconfirmed.json"


@dataclass(frozen=True)
class RestoreState:
    # In ISO 8601.
    backup_time: Annotated[str, Key("backup_time")]
    catalog_version: Annotated[int, Key("catalog_version")]
    # Whether tokens with the role `site` are already accepted, so that sites can return the changes since the backup.
    are_sites_confirmed: Annotated[bool, Key("sites_confirmed")] = False

    def save(self, directory: Path) -> None:
        files.write_atomically(directory / STATE_FILE, json.dumps(to_dict(self)).encode())


class RestoreLock:
    """After a restore, rejects requests until the administrator confirms it, or the catalog has caught up."""

    def __init__(self, directory: Path, replica: Replica, file_replicator: FileReplicator) -> None:
        self._path = directory / STATE_FILE
        self._replica = replica
        self._file_replicator = file_replicator
        self._state_lock = threading.Lock()
        self._state = from_dict(RestoreState, json.loads(self._path.read_bytes())) if self._path.exists() else None
        # The version of the registry's catalog that needs no confirmation. None until the registry has replied.
        self._current_version: float | None = None
        if self._state:
            log.warning("%s", self._build_error(self._state))
            if replica.has_remote_primary:
                replica.add_listener(self._compare_with_registry)

    def get_state(self) -> RestoreState | None:
        """Return None if there is nothing to confirm, which includes a site that has caught up with its registry."""
        if self._state and self._current_version is not None and self._replica.applied_version >= self._current_version:
            self.confirm()
        return self._state

    def check_confirmed(self, is_site: bool = False) -> None:
        """Raise `TemporaryError` (`restore_unconfirmed`) if a restore awaits confirmation."""
        if (state := self.get_state()) and not (is_site and state.are_sites_confirmed):
            raise self._build_error(state)

    def confirm(self, sites_only: bool = False) -> None:
        """Accept all valid tokens again or, with `sites_only`, those with the role `site`."""
        with self._state_lock:
            if self._state is None:
                return
            if sites_only:
                state = replace(self._state, are_sites_confirmed=True)
                state.save(self._path.parent)
                self._file_replicator.replicate(self._path)
                self._state = state
            else:
                self._file_replicator.discard(self._path)
                files.sync_path(self._path.parent)
                self._state = None
                log.info("the restored servlet accepts all valid tokens again")

    def _compare_with_registry(self) -> None:
        if not (state := self.get_state()) or self._current_version is not None or not self._replica.is_connected:
            return
        with suppress(RGMAError):  # The next refresh tries again.
            update = self._replica.primary.fetch_updates(state.catalog_version)
            # A catalog that never had the backup's version has lost changes too, or was filled from this replica.
            is_descendant = update.grid_id == self._replica.grid_id and update.entries is not None
            self._current_version = update.version if is_descendant else math.inf

    @staticmethod
    def _build_error(state: RestoreState) -> TemporaryError:
        return TemporaryError(
            ErrorCode.RESTORE_UNCONFIRMED,
            f"the servlet was restored from the backup of {state.backup_time}, and accepts only its admin.token "
            "until the administrator has run `rgma access review` and `rgma access confirm`",
        )
