"""BEARER_TOKEN and BEARER_TOKEN_FILE, which WLCG tools set."""

import pytest

import rgma
from tests.harness.connect_proxy import PROXIED_HOST
from tests.harness.load import expect_error


@pytest.fixture
def token_file(grid, tmp_path, monkeypatch):
    path = tmp_path / "token"
    path.write_text(f"{grid.create_token('from_file')['token']}\n")
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(path))
    return path


def get_caller_name(url):
    with rgma.connect(url, retry_for=0) as connection:
        return connection.caller()["name"]


def test_precedence_of_token_sources(shared_servlet, grid, token_file, monkeypatch):
    assert get_caller_name(shared_servlet.url) == "from_file"
    for variable in ("BEARER_TOKEN", "RGMA_TOKEN"):
        monkeypatch.setenv(variable, grid.create_token(variable)["token"])
        assert get_caller_name(shared_servlet.url) == variable


def test_file_is_reread(shared_servlet, grid, token_file):
    with rgma.connect(shared_servlet.url, retry_for=0) as connection:
        assert connection.caller()["name"] == "from_file"
        token_file.write_text(grid.create_token("rotated")["token"])
        assert connection.caller()["name"] == "rotated"


def test_local_servlet_keeps_its_admin_token(shared_servlet, token_file, monkeypatch):
    monkeypatch.setenv("RGMA_DATA", str(shared_servlet.data))
    assert get_caller_name(None) == get_caller_name(shared_servlet.url) == "admin"
    token_file.unlink()
    assert get_caller_name(None) == "admin"


def test_token_is_not_sent_unencrypted_beyond_loopback(shared_servlet, token_file, start_proxy):
    proxy = start_proxy(shared_servlet)
    proxy.requests = bytearray()
    with expect_error("unauthorized"):
        get_caller_name(proxy.url.replace("127.0.0.1", PROXIED_HOST))
    assert b"GET /v1/caller" in proxy.requests
    assert b"Bearer" not in proxy.requests


def test_servlet_joins_a_registry_with_the_token(start_process, tmp_path, monkeypatch):
    registry = start_process(name="RAL")
    (tmp_path / "token").write_text(registry.connect().create_token("cern", roles=["site"])["token"])
    monkeypatch.setenv("BEARER_TOKEN_FILE", str(tmp_path / "token"))
    site = start_process(name="CERN", registry=registry.url)
    assert {entry["name"] for entry in site.connect().sites()} == {"RAL", "CERN"}
