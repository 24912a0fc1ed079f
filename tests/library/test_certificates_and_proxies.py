"""CA files and HTTPS_PROXY, which the library handles as curl does."""

import base64
import ssl
import subprocess
from contextlib import closing
from http.server import HTTPServer

import pytest
from click.testing import CliRunner

from rgma.transport.proxies import is_proxy_bypassed
from rgma_cli.main import root_group
from tests.harness.connect_proxy import PROXIED_HOST
from tests.harness.load import (
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.openssl import OpenSslAuthority
from tests.harness.paged import COLUMNS, PagedLog
from tests.harness.servlets import RGMA_COMMAND


@pytest.fixture
def get_caller(tls_servlet, authority):
    def send_request(host=PROXIED_HOST, ca_file=authority.file):
        with tls_servlet.connect(f"https://{host}:{tls_servlet.port}", ca_file=ca_file, retry_for=0) as grid:
            return grid.caller()["name"]

    return send_request


@pytest.mark.parametrize("form", ["file", "directory"])
def test_ca_from_plain_openssl_is_trusted(get_caller, authority, tmp_path, form):
    assert get_caller("127.0.0.1", getattr(authority, form)) == "admin"
    with expect_error("bad_certificate", "not trusted"):
        get_caller("127.0.0.1", getattr(OpenSslAuthority(tmp_path), form))


def test_directory_without_hashed_names_is_reported(get_caller, authority, tmp_path):
    authority.file.copy_into(tmp_path)
    with expect_error("bad_certificate", "openssl rehash"):
        get_caller("127.0.0.1", tmp_path)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
def test_request_is_tunnelled_with_the_proxy_credentials(get_caller, tls_servlet, connect_proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, connect_proxy.url.replace("http://", "user:p%40ss@"))
    assert get_caller() == "admin"
    ((target, headers),) = connect_proxy.requests
    assert target == f"{PROXIED_HOST}:{tls_servlet.port}"
    assert headers["Proxy-Authorization"] == f"Basic {base64.b64encode(b'user:p@ss').decode()}"
    assert tls_servlet.token not in str(headers)


def test_loopback_no_proxy_and_plain_http_are_direct(get_caller, shared_servlet, connect_proxy, monkeypatch):
    for variable in ("HTTPS_PROXY", "http_proxy"):
        monkeypatch.setenv(variable, connect_proxy.url)
    connect_proxy.status = 502
    assert get_caller("127.0.0.1") == "admin"
    assert (
        shared_servlet.connect(f"http://{PROXIED_HOST}:{shared_servlet.port}", retry_for=0).caller()["name"] == "admin"
    )
    monkeypatch.setenv("NO_PROXY", f"example.org, {PROXIED_HOST}")
    assert get_caller() == "admin"
    assert connect_proxy.requests == []


@pytest.mark.parametrize(
    ("host", "no_proxy", "expected"),
    [
        ("localhost", "", True),
        ("app.localhost.", "", True),
        ("127.0.0.2", "", True),
        ("::1", "", True),
        ("grid.example.org", "", False),
        ("grid.example.org", "*", True),
        ("grid.example.org", "other, .Example.org", True),
        ("example.org.", "other example.org", True),
        ("badexample.org", "example.org", False),
        ("192.0.2.7", "example.org,192.0.2.0/24", True),
        ("192.0.2.7", "2.7,192.0.2.8,::/0", False),
        ("2001:db8::7", "2001:db8::/32", True),
    ],
)
def test_no_proxy_matching(monkeypatch, host, no_proxy, expected):
    monkeypatch.setenv("no_proxy", no_proxy)
    assert is_proxy_bypassed(host) is expected


def test_proxy_errors_name_the_proxy_but_not_its_password(get_caller, connect_proxy, monkeypatch):
    proxy_url = connect_proxy.url.replace("//", "//user:secret@")
    for url, connect_proxy.status, expectation in [
        (proxy_url, 407, expect_error("bad_url", "through the proxy 127.0.0.1.*407")),
        (proxy_url, 503, expect_temporary_error("unreachable", "through the proxy 127.0.0.1.*503")),
        (proxy_url.replace("http", "socks5"), 200, expect_error("bad_url", "HTTPS_PROXY")),
        ("http://user:secret/@127.0.0.1", 200, expect_error("bad_url", "HTTPS_PROXY")),
    ]:
        monkeypatch.setenv("HTTPS_PROXY", url)
        with expectation as caught:
            get_caller()
        assert "secret" not in str(caught.value)


def test_command_uses_the_standard_variables(tls_servlet, authority, connect_proxy, monkeypatch, tmp_path):
    (tmp_path / "token").write_text(tls_servlet.token)
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("HTTPS_PROXY", connect_proxy.url)
    monkeypatch.setenv("RGMA_CA_FILE", str(authority.directory))
    command = [*RGMA_COMMAND, "sql", "--url", f"https://{PROXIED_HOST}:{tls_servlet.port}", "SELECT 6 * 7"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "42" in process.stdout, process.stderr
    assert connect_proxy.targets == {f"{PROXIED_HOST}:{tls_servlet.port}"}


def test_servlets_reach_each_other_through_a_proxy(start_process, authority, connect_proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("HTTPS_PROXY", connect_proxy.url)
    settings = authority.settings | {"ca_file": authority.directory}
    ral = start_process(name="RAL", **settings)
    ral.settings["public_url"] = registry_url = f"https://{PROXIED_HOST}:{ral.port}"
    ral.restart()
    ral_grid = connect_with_load_table(ral, url=f"https://127.0.0.1:{ral.port}", ca_file=authority.file)
    (tmp_path / "token").write_text(ral_grid.create_token("cern", roles=["site"])["token"])
    cern = start_process(name="CERN", registry=registry_url, token_file=tmp_path / "token", **settings)
    publish_values(open_declared_producer(ral_grid), 1)
    assert query_history_values(cern.connect(f"https://127.0.0.1:{cern.port}", ca_file=authority.file)) == [1]
    assert connect_proxy.targets == {f"{PROXIED_HOST}:{ral.port}"}


@pytest.mark.parametrize("host", [PROXIED_HOST, "127.0.0.1"])
def test_harvest_of_an_https_service(
    shared_servlet, create_table, authority, connect_proxy, monkeypatch, tmp_path, host
):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.settings.values())

    def accept_with_tls(server):
        connection, address = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(HTTPServer, "get_request", accept_with_tls)
    monkeypatch.setattr(connect_proxy, "get_request", connect_proxy.socket.accept)
    environment = {
        "RGMA_URL": shared_servlet.url,
        "RGMA_TOKEN": shared_servlet.token,
        "XDG_STATE_HOME": str(tmp_path),
        "HTTPS_PROXY": connect_proxy.url,
        "SSL_CERT_DIR": str(authority.directory),
    }
    with closing(PagedLog()) as service:
        service.add_records([(1, "read", 1_700_000_000 * 10**6)])
        url = service.url.replace("http://127.0.0.1", f"https://{host}")
        arguments = ["harvest", create_table(COLUMNS), url, "--ignore=dateLogged", "--retry-for=0"]
        assert "stored 1 new record" in CliRunner().invoke(root_group, arguments, env=environment).stderr
    assert bool(connect_proxy.requests) == (host == PROXIED_HOST)
