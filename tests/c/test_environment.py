"""The C library with CA directories, proxies and the WLCG's token variables."""

from contextlib import closing

import pytest

from tests.c.programs import NO_RETRY
from tests.harness.connect_proxy import PROXIED_HOST, ConnectProxy
from tests.harness.daemons import Nginx
from tests.harness.openssl import OpenSslAuthority

QUERY = "history", "SELECT 1"


def test_ca_directory_and_https_proxy(start_process, start_driver, tmp_path):
    authority = OpenSslAuthority(tmp_path)
    servlet = start_process(**authority.settings)
    with closing(ConnectProxy()) as proxy:

        def connect(host=PROXIED_HOST, **variables):
            defaults = {"RGMA_CA_FILE": authority.directory, "HTTPS_PROXY": proxy.url}
            return start_driver(servlet, NO_RETRY, RGMA_URL=f"https://{host}:{servlet.port}", **defaults | variables)

        connect("127.0.0.1").call_command(*QUERY)
        connect(NO_PROXY=PROXIED_HOST).call_command(*QUERY)
        assert proxy.requests == []
        connect(RGMA_CA_FILE=authority.file).call_command(*QUERY)
        assert proxy.targets == {f"{PROXIED_HOST}:{servlet.port}"}
        for proxy.status, expected in ((407, ("permanent", "bad_url")), (503, ("temporary", "unreachable"))):
            assert connect().get_error(*QUERY) == expected
    driver = connect(HTTPS_PROXY="gopher://user:secret@127.0.0.1:1")
    driver.send(*QUERY)
    assert "secret" not in " ".join(driver.read_response()[1])


@pytest.mark.parametrize("variable", ["BEARER_TOKEN", "BEARER_TOKEN_FILE"])
def test_bearer_token_variables(shared_servlet, start_driver, tmp_path, variable):
    def connect(token, **variables):
        (path := tmp_path / "token").write_text(token)
        variables[variable] = token if variable == "BEARER_TOKEN" else path
        return start_driver(shared_servlet, NO_RETRY, **{"RGMA_TOKEN": ""} | variables)

    connect(shared_servlet.token).call_command(*QUERY)
    connect("invalid", RGMA_TOKEN=shared_servlet.token).call_command(*QUERY)
    connect("invalid", RGMA_DATA=shared_servlet.data).call_command(*QUERY)
    connect("invalid", RGMA_DATA=shared_servlet.data, RGMA_URL="").call_command(*QUERY)
    plaintext_driver = connect(shared_servlet.token, RGMA_URL=f"http://{PROXIED_HOST}:{shared_servlet.port}")
    assert plaintext_driver.get_error(*QUERY) == ("permanent", "unauthorized")


def test_proxy_413_maps_to_too_large(shared_servlet, create_table, start_driver, start_proxy):
    table = create_table("n INTEGER")
    with closing(Nginx(shared_servlet.url, "1k")) as nginx:
        proxy = start_proxy(nginx)
        driver = start_driver(shared_servlet, RGMA_URL=proxy.url)
        driver.open_producer(table)
        assert driver.get_error("insert", table, 0, 1000) == ("permanent", "too_large")
        proxy.disconnect_after(5)
        assert driver.get_error("insert", table, 0, 1000) == ("temporary", "too_large")
