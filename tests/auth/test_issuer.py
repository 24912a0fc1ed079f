"""Tokens from an external OpenID Connect issuer, mocked on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

import rgma
from rgma_servlet.common.settings import Settings
from tests.harness.load import expect_error

AUDIENCE = "https://rgma.example.org"


class MockIssuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _DiscoveryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/vo"
        self.keys = {"rsa": ("RS256", rsa.generate_private_key(65537, 2048))}
        self.request_count = 0
        self.is_down = False

    def add_key(self, key_id):
        self.keys[key_id] = "ES256", ec.generate_private_key(ec.SECP256R1())

    def create_token(self, key_id="rsa", signing_key=None, **claim_overrides):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "u-17", "exp": time.time() + 9e5, "wlcg.groups": ["/cms"]}
        algorithm, key = signing_key or self.keys[key_id]
        present_claims = {name: value for name, value in (claims | claim_overrides).items() if value is not None}
        return jwt.encode(present_claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": key_id})


class _DiscoveryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server
        issuer.request_count += 1
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": key_id}
            for key_id, (algorithm, key) in issuer.keys.items()
        ]
        documents = {
            "/vo/.well-known/openid-configuration": {"issuer": issuer.url, "jwks_uri": f"{issuer.url}/keys"},
            "/vo/keys": {"keys": keys},
        }
        self.send_response(503 if issuer.is_down else 200)
        self.end_headers()
        self.wfile.write(json.dumps(documents[self.path]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with MockIssuer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def servlet(start_embedded, issuer):
    return start_embedded(issuer=issuer.url, audience=AUDIENCE)


def get_principal(servlet, token):
    return servlet.connect(token=token, retry_for=0).caller()


def test_oidc_token_authorizes_inserts_by_subject_and_group(start_process, issuer):
    servlet = start_process(issuer=issuer.url, audience=f"https://other.example.org,{AUDIENCE}")
    admin = servlet.connect()
    admin.execute("CREATE TABLE job (owner TEXT)")
    admin.execute("GRANT ALL ON job TO GROUP '/cms' WHERE owner = current_user")
    subject = "x' OR 'a' = 'a"
    job_client = servlet.connect(token=issuer.create_token(sub=subject, roles=["admin"], groups=["/atlas"]))
    assert job_client.caller() == {"name": f"oidc:{subject}", "groups": ["/cms"], "roles": []}
    admin.execute("INSERT INTO job VALUES ('someone else')")
    job_client.execute("INSERT INTO job VALUES (?)", [f"oidc:{subject}"])
    assert list(job_client.history("SELECT owner FROM job")) == [(f"oidc:{subject}",)]
    with expect_error("forbidden"):
        servlet.connect(token=issuer.create_token(sub="admin", **{"wlcg.groups": None})).history("SELECT * FROM job")


def test_issuer_audience_expiry_and_signature_are_checked(servlet, issuer):
    untrusted_key = "ES256", ec.generate_private_key(ec.SECP256R1())
    for token, expected_message in [
        (issuer.create_token(iss=f"{issuer.url}/other"), "does not trust"),
        (issuer.create_token(aud="https://wlcg.cern.ch/jwt/v1/any"), "another audience"),
        (issuer.create_token(aud=None), "lacks the claim aud"),
        (issuer.create_token(exp=time.time() - 1), "expired"),
        (issuer.create_token(exp=None), "lacks the claim exp"),
        (issuer.create_token(exp="never"), "malformed"),
        (issuer.create_token(nbf=time.time() + 3600), "not valid yet"),
        (issuer.create_token(**{"wlcg.groups": "/cms"}), "malformed"),
        (issuer.create_token(signing_key=untrusted_key), "did not sign"),
        (issuer.create_token(signing_key=("HS256", "k" * 32)), "did not sign"),
        (issuer.create_token(signing_key=("none", None)), "did not sign"),
        *((issuer.create_token(f"key{number}", untrusted_key), "does not list") for number in range(5)),
    ]:
        with expect_error("unauthorized", expected_message):
            get_principal(servlet, token)
    assert issuer.request_count <= 4


def test_keys_rotate_and_stay_cached_during_outage(servlet, issuer):
    old_token = issuer.create_token()
    issuer.is_down = True
    with expect_error("issuer_unreachable", kind=rgma.TemporaryError):
        get_principal(servlet, old_token)
    issuer.is_down = False
    issuer.add_key("new")
    servlet.clock.advance(11)
    assert get_principal(servlet, old_token) == get_principal(servlet, issuer.create_token("new"))
    issuer.is_down = True
    servlet.clock.advance(7200)
    assert get_principal(servlet, old_token)["name"] == "oidc:u-17"
    issuer.is_down = False
    del issuer.keys["rsa"]
    servlet.run_jobs("issuer-keys")
    servlet.clock.advance(601)
    with expect_error("unauthorized", "does not list"):
        get_principal(servlet, old_token)


def test_issuer_setting_requires_https_and_audience():
    for overrides in (
        {"issuer": "http://iam.example.org", "audience": AUDIENCE},
        {"issuer": "https://iam.example.org"},
    ):
        with expect_error("bad_setting", "issuer"):
            Settings.load(None, overrides)
