"""The server's roles: a standalone servlet, or one of a clustered site's servlets with active/standby failover."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import NoReturn, Protocol
from urllib.parse import urlsplit

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.application import Servlet
from rgma_servlet.backend import StorageBackend
from rgma_servlet.cluster.node import Cluster, Standby, require_ready_site
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.data_directory import DataDirectory
from rgma_servlet.common.settings import Settings
from rgma_servlet.http import encoding
from rgma_servlet.http.app import Application
from rgma_servlet.http.messages import Request, RequestHandler, Response

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2
_JOIN_RETRY_DELAY_SECONDS = 1.0
# Set in the environment of a servlet that has restarted itself after losing the lease.
_DEPOSED_VARIABLE = "_RGMA_DEPOSED"


class ServerRole(Protocol):
    directory: DataDirectory

    @property
    def is_standby(self) -> bool: ...

    def start(self, url: str) -> RequestHandler: ...

    def stop_serving(self) -> None: ...

    def close(self) -> None: ...


class ActiveRole:
    """Runs a servlet: a standalone one, or with `backend` the active servlet of a cluster."""

    is_standby = False

    def __init__(self, settings: Settings, backend: StorageBackend | None = None) -> None:
        start_time = time.monotonic()
        self._servlet = servlet = Servlet(settings, Clock(), backend)
        self.directory, self.stop_serving, self.close = servlet.data_directory, servlet.stop_serving, servlet.close
        self._recovery_seconds = time.monotonic() - start_time

    def start(self, url: str) -> RequestHandler:
        summary = self._servlet.monitoring.table_status_service.format_summary()
        log.info("recovered %s in %.2f s: %s", self.directory.path, self._recovery_seconds, summary)
        app = Application(self._servlet)
        self._servlet.grid.membership.announce_url(url)
        self._servlet.start_jobs()
        gc.freeze()  # Otherwise every full collection would traverse the objects of all imported libraries.
        return app


class FailoverRole:
    """Runs as a standby until it acquires the site's lease, and then as the active servlet."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last_error: str | None = None
        # A first start fails immediately if the cluster is unreachable. A deposed servlet retries, because the outage
        # that deposed it may continue.
        if os.environ.get(_DEPOSED_VARIABLE):
            self._join_cluster_with_retry()
        else:
            self._join_cluster()
        self._has_lease = False
        self._active_role: ActiveRole | None = None
        self._active_handler: RequestHandler | None = None
        self._stop_event = threading.Event()
        self._takeover_lock = threading.Lock()  # Guards the resources that a takeover opens.

    @property
    def is_standby(self) -> bool:
        return self._active_handler is None

    def start(self, url: str) -> RequestHandler:
        """Return the request handler, once this servlet is active or has observed that another one is."""
        self._poll_until(url, lambda: self._standby.lease.is_contested and not self._has_lease)
        if self.is_standby:
            threading.Thread(target=self._run_standby, args=[url], name="standby", daemon=True).start()
        return self

    def stop_serving(self) -> None:
        self._stop_event.set()
        self._cluster.jetstream.disable_retries()
        self.directory.withdraw_address()
        if self._active_role:
            self._active_role.stop_serving()

    def close(self) -> None:
        self._stop_event.set()
        self._cluster.jetstream.disable_retries()
        with self._takeover_lock:
            self._exit_stack.close()

    def _join_cluster(self) -> None:
        with ExitStack() as exit_stack:
            self._cluster = cluster = Cluster(self._settings, exit_stack)
            self.directory = cluster.directory
            site = require_ready_site(cluster.database.ensure_site(), self._settings.name)
            self._standby = Standby(cluster, site, exit_stack)
            self._exit_stack = exit_stack.pop_all()

    def _join_cluster_with_retry(self) -> None:
        while not self._try_operation(self._join_cluster):
            time.sleep(_JOIN_RETRY_DELAY_SECONDS)

    def _try_operation(self, operation: Callable[[], None]) -> bool:
        """Run `operation`, and return False if it raises `TemporaryError`. A repeated error is logged once."""
        try:
            operation()
        except TemporaryError as error:
            if str(error) != self._last_error:
                log.warning("%s; trying again", error)
            self._last_error = str(error)
            return False
        self._last_error = None
        return True

    def try_start_batched(self, request: Request) -> bool:
        handler = self._active_handler
        return handler is not None and self._standby.lease.is_held() and handler.try_start_batched(request)

    async def handle_request(self, request: Request) -> Response:
        if self._active_handler is None:
            reason = f"this servlet is a standby for {self._settings.name}"
        elif not self._standby.lease.is_held():
            reason = "this servlet cannot renew its lease in JetStream, so another may have taken over"
        else:
            return await self._active_handler.handle_request(request)
        error = TemporaryError(ErrorCode.STANDBY, reason)
        return encoding.build_error_response(encoding.negotiate_content_type(request), error)

    def _run_standby(self, url: str) -> None:
        try:
            self._poll_until(url, self._stop_event.is_set)
        except Exception as error:
            log.error("cannot run: %s", error, exc_info=not isinstance(error, RGMAError))
            self._standby.lease.release()
            os._exit(1)

    def _poll_until(self, url: str, is_done: Callable[[], bool]) -> None:
        while True:
            with self._takeover_lock:
                if self._active_handler or is_done():
                    return
                self._try_operation(partial(self._try_takeover, url))
            if not self._active_handler:
                self._stop_event.wait(_POLL_INTERVAL_SECONDS)

    def _try_takeover(self, url: str) -> None:
        if not self._has_lease:
            # Read the lease first, so that a dead servlet's lease expires while the working copy is being built.
            if self._standby.lease.has_been_read:
                self._standby.refresh_working_copy()
            if not self._standby.try_acquire_lease():
                return
            self._has_lease = True
            self._standby.lease.start_renewal(partial(_restart_process, urlsplit(url).port))
            log.info("taking over %s, in term %d", self._settings.name, self._standby.lease.term)
        with ExitStack() as exit_stack:
            active_role = exit_stack.enter_context(closing(ActiveRole(self._settings, self._standby.take_over())))
            self._active_handler, self._active_role = active_role.start(url), active_role
            self._exit_stack.push(exit_stack.pop_all())
        log.info("this servlet is the active one of %s", self._settings.name)


def _restart_process(port: int | None) -> NoReturn:
    """Replace the process, as after a crash: all in-memory state is stale, and none of it may be written."""
    log.error("this servlet has lost its lease, and restarts as a standby")
    port_arguments = [] if os.environ.get(_DEPOSED_VARIABLE) else ["--port", str(port)]
    os.execve(sys.executable, [*sys.orig_argv, *port_arguments], os.environ | {_DEPOSED_VARIABLE: "1"})
