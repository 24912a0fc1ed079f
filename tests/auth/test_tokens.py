"""Issuing, verifying and revoking the grid's tokens."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.harness.load import expect_error
from tests.harness.servlets import wait_until


def send_request(servlet, token, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(servlet.url + path, data, {"Authorization": f"Bearer {token}"})
    return urllib.request.urlopen(request)


def test_token_is_verifiable_with_published_public_key(shared_servlet, grid):
    issued_token = grid.create_token("gina", groups=["RAL"], roles=["monitor"], expires_in="1h")
    with send_request(shared_servlet, issued_token["token"], "/v1/keys") as reply:
        (key,) = json.load(reply)["keys"]
    claims = jwt.decode(issued_token["token"], jwt.PyJWK(key), ["EdDSA"], audience="rgma")
    assert "d" not in key
    assert (claims["sub"], claims["groups"], claims["roles"]) == ("gina", ["RAL"], ["monitor"])
    assert claims["exp"] - claims["iat"] == 3600
    assert {name: value for name, value in issued_token.items() if name != "token"} in grid.tokens()
    signature = issued_token["token"].rpartition(".")[2]
    assert signature.encode() not in (shared_servlet.data / "catalog.sqlite").read_bytes()


def test_forged_tokens_are_rejected(shared_servlet, grid):
    token = grid.create_token("hal")["token"]
    claims = jwt.decode(token, options={"verify_signature": False}) | {"roles": ["admin"]}
    unsigned_token = jwt.encode(claims, None, "none")
    tampered_token = ".".join([token.split(".")[0], unsigned_token.split(".")[1], token.split(".")[2]])
    keys = jwt.Key.load(Ed25519PrivateKey.generate(), "EdDSA"), jwt.Key.load("k" * 32, "HS256")
    wrong_key_tokens = [jwt.encode(claims, key) for key in keys]
    for forged_token in (unsigned_token, tampered_token, *wrong_key_tokens, token[:-4], "a.b.c"):
        with expect_error("unauthorized") as exc_info:
            shared_servlet.connect(token=forged_token).caller()
        assert forged_token not in str(exc_info.value)


def test_token_management_requires_admin_and_valid_arguments(grid, connect_as):
    user = connect_as("ida", roles=["creator", "monitor"])
    for operation in (
        lambda: user.create_token("ida", roles=["admin"]),
        user.tokens,
        lambda: user.revoke_token("admin"),
    ):
        with expect_error("forbidden"):
            operation()
    for name, claims in (("oidc:someone", {}), ("x", {"roles": ["root"]}), ("x", {"groups": "RAL"})):
        with expect_error("bad_request"):
            grid.create_token(name, **claims)
    with expect_error("unknown_token"):
        grid.revoke_token("no one")
    with expect_error("bad_request", "admin.token"):
        grid.revoke_token("admin")


def test_revocation_closes_open_streams(shared_servlet, grid, jobs_table):
    grid.execute(f"GRANT SELECT ON {jobs_table} TO jo")
    token, sql = grid.create_token("jo")["token"], f"SELECT * FROM {jobs_table}"
    with (
        shared_servlet.connect(token=token).continuous(sql) as consumer,
        send_request(shared_servlet, token, "/v1/query", {"type": "continuous", "sql": sql}) as stream,
        ThreadPoolExecutor() as executor,
    ):
        pending_pop = executor.submit(consumer.pop)
        wait_until(lambda: grid.status()["open_streams"] >= 2)
        grid.revoke_token("jo")
        with expect_error("unauthorized", "revoked"):
            pending_pop.result()
        assert json.loads(stream.readlines()[-1])["error"]["code"] == "unauthorized"


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


def test_expiry_and_revocation_persist_across_restart(servlet):
    admin = servlet.connect()
    short_lived_token, revoked_token, valid_token = (
        admin.create_token("kim", expires_in=lifetime) for lifetime in ("1m", "1d", "1d")
    )
    assert servlet.connect(token=short_lived_token["token"]).caller() == {"name": "kim", "groups": [], "roles": []}
    admin.revoke_token(revoked_token["id"])
    servlet.clock.advance(61)
    for _ in range(2):
        for token, expected_message in ((short_lived_token, "expired"), (revoked_token, "revoked")):
            with expect_error("unauthorized", expected_message):
                servlet.connect(token=token["token"]).caller()
        assert servlet.connect(token=valid_token["token"]).caller()["name"] == "kim"
        servlet.restart()


def test_new_admin_token_revokes_previous_one(servlet):
    old_token = servlet.token
    (servlet.data / "admin.token").unlink()
    servlet.restart()
    assert servlet.connect().caller()["roles"] == ["admin"]
    with expect_error("unauthorized", "revoked"):
        servlet.connect(token=old_token).caller()
