"""Runs a servlet in the current process, with its event loop on the main thread."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from importlib.metadata import version
from ssl import SSLContext
from urllib.parse import urlsplit

import uvloop

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma_servlet.common.allocator import reuse_large_buffers
from rgma_servlet.common.settings import Settings
from rgma_servlet.server import tls
from rgma_servlet.server.high_availability import ActiveRole, FailoverRole, ServerRole
from rgma_servlet.server.http_server import LISTEN_BACKLOG, HttpServer
from rgma_servlet.server.logging_setup import configure_logging

log = logging.getLogger(__name__)

_MAX_OPEN_FILES = 1 << 20
# While a thread runs Python code, the event loop waits this long for the GIL after each system call. The default of
# 5 ms doubles the latency of small inserts beside a large JSON result.
_SWITCH_INTERVAL_SECONDS = 0.001
# The kernel closes a connection if the peer is unreachable or has read none of a response for five minutes.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 20, "TCP_USER_TIMEOUT": 300_000}
# Grace period for requests in flight at shutdown. Clients retry the requests that are aborted.
_SHUTDOWN_TIMEOUT_SECONDS = 3.0


def serve(settings: Settings, on_ready: Callable[[str, bool], None]) -> None:
    """Serve requests until SIGTERM or SIGINT. `on_ready` receives the URL and whether the servlet is a standby."""
    _prepare_process()
    configure_logging(settings)
    try:
        _run_server(settings, on_ready)
    except Exception as error:
        if settings.log_file or settings.log_syslog:  # The caller also reports the error on standard error.
            log.error("cannot run: %s", error, exc_info=not isinstance(error, RGMAError))
        raise
    log.info("stopped")


def _run_server(settings: Settings, on_ready: Callable[[str, bool], None]) -> None:
    certificate = None
    if settings.tls_certificate and settings.tls_key:
        certificate = tls.load_certificate(settings.tls_certificate, settings.tls_key)
    log.debug("opening %s", settings.data)
    try:
        role: ServerRole = FailoverRole(settings) if settings.log else ActiveRole(settings)
    except OSError as error:
        raise PermanentError(ErrorCode.DISK_ERROR, f"cannot use the data directory {settings.data}: {error}") from None
    with contextlib.closing(role):
        listener = _create_listener(settings)
        url = _get_local_url(listener, "https" if certificate else "http")
        server = HttpServer(role.start(_get_public_url(url, settings, certificate)), settings.request_timeout)

        def announce_ready() -> None:
            verb = "stands by for" if role.is_standby else "serves"
            log.info("R-GMA %s %s %s at %s", version("rgma"), verb, settings.name, url)
            role.directory.publish_address(url, certificate.fingerprint if certificate else None)
            on_ready(url, role.is_standby)

        uvloop.run(_serve_until_signal(server, role, listener, certificate and certificate.context, announce_ready))


async def _serve_until_signal(
    server: HttpServer,
    role: ServerRole,
    listener: socket.socket,
    tls_context: SSLContext | None,
    on_ready: Callable[[], None],
) -> None:
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    await server.start(listener, tls_context)
    on_ready()
    await stop_event.wait()
    log.info("stopping")
    role.stop_serving()
    if not await server.stop(_SHUTDOWN_TIMEOUT_SECONDS):
        try:  # A normal exit would wait for the threads of the unfinished requests.
            role.close()
            log.info("stopped; aborted the requests that were still in flight")
        finally:
            os._exit(0)


def _prepare_process() -> None:
    os.umask(0o077)
    reuse_large_buffers()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))


def _create_listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        reason = f"cannot listen on {settings.host} port {settings.port}: {str(error.strerror).partition(' (')[0]}"
        raise PermanentError(ErrorCode.CANNOT_LISTEN, reason) from None
    # Accepted connections inherit these options.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


def _get_public_url(url: str, settings: Settings, certificate: tls.Certificate | None) -> str:
    """Return the URL at which other sites can reach this servlet."""
    parsed_url = urlsplit(url)
    host = socket.getfqdn() if settings.host in ("", "0.0.0.0", "::") else settings.host
    host = certificate.select_host(host) if certificate else host
    return f"{parsed_url.scheme}://{f'[{host}]' if ':' in host else host}:{parsed_url.port}"


def _get_local_url(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
