"""Requests to external services: the harvester's retries and redirects, the issuer's limits, CAs and proxies."""

import base64
import ssl
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest

from rgma_cli.harvester.http_client import ServiceClient
from rgma_servlet.auth.oidc import OidcIssuer
from rgma_servlet.common.clock import Clock
from tests.harness.connect_proxy import PROXIED_HOST
from tests.harness.load import expect_error, expect_temporary_error

OK = 200, {}, b"page"
TRUNCATED = 200, {"Content-Length": "100"}, b"pa"
DISCONNECT = None


class ScriptedService(ThreadingHTTPServer):
    """Sends `responses` (status, headers, body) in order, and repeats the last. Records each request."""

    def __init__(self, responses, tls_context):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.server_port}/"
        self.responses, self.request_targets, self.request_headers = responses, [], []

    def get_header_values(self, name):
        return [headers[name] for headers in self.request_headers]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        service = self.server
        response = service.responses[min(len(service.request_targets), len(service.responses) - 1)]
        service.request_targets.append(self.path)
        service.request_headers.append(self.headers)
        if response is not DISCONNECT:
            status, headers, body = response
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def start_service(authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(*authority.settings.values())
    with ExitStack() as exit_stack:

        def start(*responses, use_tls=False):
            service = exit_stack.enter_context(ScriptedService(responses, tls_context if use_tls else None))
            threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
            exit_stack.callback(service.shutdown)
            return service

        yield start


def redirect_to(url, **headers):
    return 302, {"Location": url, **headers}, b""


def fetch_body(url, retry_timeout=0):
    return ServiceClient(retry_timeout).fetch_body(url)


@pytest.mark.parametrize(
    "failure", [DISCONNECT, TRUNCATED, (408, {}, b""), (429, {"Retry-After": "soon"}, b""), (520, {}, b"")]
)
def test_temporary_failure_is_retried_and_reported_once(start_service, capsys, failure):
    assert fetch_body(start_service(failure, failure, OK).url, retry_timeout=60) == b"page"
    assert capsys.readouterr().err.count("retrying") == 1


def test_retry_waits_for_retry_after(start_service):
    service, start_time = start_service((503, {"Retry-After": "1"}, b""), OK), time.monotonic()
    assert fetch_body(service.url, retry_timeout=60) == b"page"
    assert time.monotonic() - start_time >= 1


@pytest.mark.parametrize(
    ("failure", "cause"),
    [((503, {"Retry-After": "3600"}, b""), "HTTP 503"), (DISCONNECT, "closed connection"), (TRUNCATED, "Incomplete")],
)
def test_retries_end_at_the_timeout_and_errors_omit_the_query(start_service, capsys, failure, cause):
    service, start_time = start_service(failure), time.monotonic()
    with expect_temporary_error("unreachable", cause) as caught:
        fetch_body(f"{service.url}?key=secret", retry_timeout=0.3)
    assert 0.3 <= time.monotonic() - start_time < 30
    assert "secret" not in str(caught.value) + capsys.readouterr().err


def test_each_request_has_the_full_retry_timeout(start_service):
    service, client = start_service(*[(503, {"Retry-After": "1"}, b"")] * 3, OK), ServiceClient(0.9)
    with expect_temporary_error("unreachable", "HTTP 503"):
        client.fetch_body(service.url)
    assert client.fetch_body(service.url) == b"page"


@pytest.mark.parametrize(
    ("response", "cause"),
    [((403, {}, b""), "HTTP 403"), (redirect_to("/"), "redirects"), (redirect_to("ftp://127.0.0.1/"), "ftp")],
)
def test_rejection_or_invalid_redirect_is_permanent(start_service, response, cause):
    with expect_error("bad_source", cause):
        fetch_body(start_service(response).url, retry_timeout=60)


@pytest.mark.parametrize("use_tls", [False, True])
def test_redirect_to_another_origin_carries_no_credentials(start_service, monkeypatch, tmp_path, use_tls):
    (netrc_path := tmp_path / "netrc").write_text("default login user password secret")
    monkeypatch.setenv("NETRC", str(netrc_path))
    monkeypatch.setenv("RGMA_HARVEST_AUTHORIZATION", "Bearer abc")
    target = start_service(OK, use_tls=use_tls)
    origin = start_service(redirect_to("/moved"), redirect_to(target.url, **{"Set-Cookie": "id=1"}), use_tls=True)
    assert fetch_body(origin.url) == b"page"
    assert origin.get_header_values("Authorization") == ["Bearer abc"] * 2
    assert target.get_header_values("Authorization") == target.get_header_values("Cookie") == [None]


def test_invalid_authorization_is_not_quoted(monkeypatch):
    monkeypatch.setenv("RGMA_HARVEST_AUTHORIZATION", "Bearer\nsecret")
    with expect_error("bad_source", "RGMA_HARVEST_AUTHORIZATION") as caught:
        ServiceClient(0)
    assert "secret" not in str(caught.value)


def test_only_the_system_cas_are_trusted(start_service, authority, monkeypatch, tmp_path):
    service = start_service(OK, use_tls=True)
    assert fetch_body(service.url) == b"page"
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(authority.file))
    monkeypatch.setattr("requests.adapters.DEFAULT_CA_BUNDLE_PATH", str(authority.file))
    with expect_temporary_error("unreachable", "certificate verify failed"):
        fetch_body(service.url)


def test_proxy_is_selected_again_after_a_redirect(start_service, monkeypatch):
    target = start_service(OK)
    proxied_url = target.url.replace("127.0.0.1", PROXIED_HOST)
    proxy = start_service(redirect_to(target.url))
    monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "user:p%40ss@"))
    assert fetch_body(start_service(redirect_to(proxied_url)).url) == b"page"
    assert proxy.request_targets == [proxied_url]
    assert proxy.get_header_values("Proxy-Authorization") == [f"Basic {base64.b64encode(b'user:p@ss').decode()}"]
    assert target.get_header_values("Proxy-Authorization") == [None]
    monkeypatch.setenv("no_proxy", f"{PROXIED_HOST}/32")
    assert fetch_body(proxied_url) == b"page"
    assert len(proxy.request_targets) == 1


def test_invalid_proxy_url_is_not_quoted(start_service, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://user:secret/@127.0.0.1")
    with expect_error("bad_source", "http_proxy must have the form") as caught:
        fetch_body(start_service(OK).url.replace("127.0.0.1", PROXIED_HOST))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (redirect_to("/moved"), "HTTP status 302"),
        ((200, {}, b" " * (2**20 + 1)), "limit of 1,048,576 bytes"),
        ((200, {}, b"{}"), "lacks issuer and jwks_uri"),
        (TRUNCATED, "Incomplete"),
    ],
    ids=["redirect", "oversized", "empty", "truncated"],
)
def test_invalid_discovery_response_fails_after_one_request(start_service, caplog, response, cause):
    service = start_service(response, use_tls=True)
    token = f"{jwt.utils.base64url_encode(b'{"alg": "RS256"}').decode()}.e30.AAAA"
    with expect_temporary_error("issuer_unreachable"):
        OidcIssuer(service.url, ["audience"], Clock()).verify_token(token)
    assert cause in caplog.text
    assert len(service.request_targets) == 1
