"""TLS, and where a servlet may listen without it."""

import socket
import ssl
from contextlib import closing

import pytest

import rgma
from rgma.runtime.threads import run_blocking
from rgma.transport.pool import Address, ConnectionPool
from rgma.transport.tls import TlsConnector
from rgma_servlet.common.settings import Settings
from rgma_servlet.server import tls
from tests.harness.certificates import CertificateAuthority
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import ServletProcess


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def tls_servlet(tmp_path_factory, authority):
    settings = authority.issue_certificate("localhost")
    with closing(ServletProcess(tmp_path_factory.mktemp("tls") / "data", **settings)) as servlet:
        yield servlet


def test_client_that_trusts_ca_publishes_and_consumes(tls_servlet, authority, monkeypatch):
    url = f"https://localhost:{tls_servlet.port}"
    grid = connect_with_load_table(tls_servlet, url=url, ca_file=authority.ca_file)
    with grid.continuous(SELECT_ALL) as consumer:
        publish_values(open_declared_producer(grid), 1)
        assert [row.v for row in consumer.pop()] == [1]
    monkeypatch.setenv("RGMA_CA_FILE", str(authority.ca_file))
    assert query_history_values(tls_servlet.connect(url)) == [1]


def test_untrusted_ca_and_hostname_mismatch_are_rejected(tls_servlet, authority, tmp_path):
    for host, ca_file, expected_message in [
        ("localhost", None, "not trusted"),
        ("localhost", CertificateAuthority(tmp_path).ca_file, "not trusted"),
        ("127.0.0.1", authority.ca_file, "mismatch"),
        ("localhost", tmp_path / "missing", "No such file"),
        ("localhost", __file__, "no PEM certificate"),
    ]:
        with expect_error("bad_certificate", expected_message):
            tls_servlet.connect(f"https://{host}:{tls_servlet.port}", ca_file=ca_file).status()


def test_two_sites_need_only_their_certificates_and_the_authority(start_process, authority, tmp_path):
    settings = authority.issue_certificate("localhost") | {"ca_file": authority.ca_file}
    ral = start_process(name="RAL", **settings)
    ral_grid = connect_with_load_table(
        ral, url=(registry := f"https://localhost:{ral.port}"), ca_file=authority.ca_file
    )
    (tmp_path / "token").write_text(ral_grid.create_token("cern", roles=["site"])["token"])
    cern = start_process(name="CERN", registry=registry, token_file=tmp_path / "token", **settings)
    cern_grid = cern.connect(f"https://localhost:{cern.port}", ca_file=authority.ca_file)
    publish_values(open_declared_producer(ral_grid), 1)
    publish_values(open_declared_producer(cern_grid), 2)
    assert query_history_values(ral_grid) == query_history_values(cern_grid) == [1, 2]


def test_wrong_scheme_error_names_cause(tls_servlet, shared_servlet):
    with expect_error("bad_url", "use https"):
        tls_servlet.connect().status()
    with expect_error("bad_url", "does not use TLS"):
        shared_servlet.connect(f"https://127.0.0.1:{shared_servlet.port}").status()


def test_local_servlet_is_trusted_by_pinned_certificate_only(tls_servlet, monkeypatch):
    monkeypatch.setenv("RGMA_DATA", str(tls_servlet.data))
    url = f"https://127.0.0.1:{tls_servlet.port}"
    for options in ({}, {"url": url, "token": tls_servlet.token}):
        with rgma.connect(**options) as grid:
            assert grid.caller()["name"] == "admin"
    address = Address(url, pinned_fingerprint="0" * 64)
    with expect_error("bad_certificate", "different certificate"):
        run_blocking(ConnectionPool(TlsConnector(None)).send(address, "GET", "/health", None, {}, 30))


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
def test_minimum_tls_version_is_1_2(tls_servlet, authority):
    def negotiate_version(version):
        context = ssl.create_default_context(cafile=authority.ca_file)
        context.minimum_version = context.maximum_version = version
        context.set_ciphers("ALL:@SECLEVEL=0")
        tcp_socket = socket.create_connection(("127.0.0.1", tls_servlet.port))
        with context.wrap_socket(tcp_socket, server_hostname="localhost") as connection:
            return connection.version()

    assert negotiate_version(ssl.TLSVersion.TLSv1_2) == "TLSv1.2"
    assert negotiate_version(ssl.TLSVersion.TLSv1_3) == "TLSv1.3"
    with pytest.raises(ssl.SSLError, match=r"ALERT|EOF"):
        negotiate_version(ssl.TLSVersion.TLSv1_1)


def test_unusable_certificate_error_names_cause(authority, tmp_path):
    certificate, key = authority.issue_certificate("one").values()
    for certificate_and_key, expected_message in [
        ((certificate, authority.issue_certificate("two")["tls_key"]), "not a certificate and its key"),
        ((tmp_path / "missing", key), "No such file"),
        (authority.issue_certificate("three", b"secret").values(), "has a password"),
    ]:
        with expect_error("bad_setting", expected_message):
            tls.load_certificate(*certificate_and_key)


@pytest.mark.parametrize(
    ("certificate_name", "host", "expected_host"),
    [
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("rgma.ral.example", "node7.ral.example", "rgma.ral.example"),
        ("*.ral.example", "node7.ral.example", "node7.ral.example"),
    ],
)
def test_advertised_host_matches_certificate(authority, certificate_name, host, expected_host):
    certificate = tls.load_certificate(*authority.issue_certificate(certificate_name).values())
    assert certificate.select_host(host) == expected_host


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "rgma.example"])
def test_non_loopback_host_requires_tls_or_proxy(host):
    """This only loads the settings, and opens no socket."""
    for flags in ({}, {"behind_tls_proxy": "false"}):
        with expect_error("bad_setting", "in the clear"):
            Settings.load(None, {"host": host, **flags})
    with expect_error("bad_setting", "must be set together"):
        Settings.load(None, {"host": host, "tls_certificate": "a"})
    for flags in ({"behind_tls_proxy": True}, {"tls_certificate": "a", "tls_key": "b"}):
        assert Settings.load(None, {"host": host, **flags}).host == host


def test_loopback_host_requires_no_tls():
    for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"):
        assert Settings.load(None, {"host": host}).host == host
