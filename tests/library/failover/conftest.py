import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rgma import TemporaryError
from rgma.codec import wire
from rgma_servlet.http import encoding


class FakeStandby(ThreadingHTTPServer):
    """Rejects every request as a standby does, and records each request's path and headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _StandbyHandler)
        self.port = self.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _StandbyHandler(BaseHTTPRequestHandler):
    def reject_request(self):
        self.server.requests.append((self.path, self.headers))
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        content_type = wire.MSGPACK if self.headers["Accept"] == wire.MSGPACK else encoding.JSON
        response = encoding.build_error_response(content_type, TemporaryError("standby", "this servlet is a standby"))
        self.send_response(response.status)
        for header in response.headers:
            self.send_header(*header)
        self.send_header("Content-Length", len(response.body))
        self.end_headers()
        self.wfile.write(response.body)

    do_GET = do_POST = do_PUT = do_PATCH = reject_request

    def log_message(self, *_):
        pass


class FailoverPair:
    """Two proxy URLs of one site. Each is routed to the active servlet or to a standby."""

    def __init__(self, servlet, standby, start_proxy):
        self._servlet, self._standby = servlet, standby
        self.first, self.second = start_proxy(servlet), start_proxy(standby)
        self.urls = [self.first.url, self.second.url]

    def connect(self, **options):
        return self._servlet.connect(self.urls, **options)

    def route_to_active(self, proxy):
        _redirect_proxy(proxy, self._servlet)

    def route_to_standby(self, proxy):
        _redirect_proxy(proxy, self._standby)


def _redirect_proxy(proxy, server):
    proxy.port = server.port
    proxy.disconnect_all()


@pytest.fixture
def standby():
    with closing(FakeStandby()) as server:
        yield server


@pytest.fixture
def failover_pair(shared_servlet, standby, start_proxy):
    return FailoverPair(shared_servlet, standby, start_proxy)


@pytest.fixture
def fast_stall_detection(monkeypatch):
    """Shorten the failover watchdog's check interval and stall threshold."""
    monkeypatch.setattr("rgma.transport.failover._CHECK_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("rgma.transport.failover._STALL_THRESHOLD_SECONDS", 0.05)
