"""Authentication of routes, and the OpenAPI document."""

import re
from contextlib import closing

import pytest

import rgma
from rgma_servlet.http.builder import build_flask_app
from tests.harness.servlets import EmbeddedServlet
from tests.http.calls import call_api, list_peer_routes


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with closing(EmbeddedServlet(tmp_path_factory.mktemp("routes") / "data")) as embedded_servlet:
        yield embedded_servlet.servlet


@pytest.fixture(scope="module")
def all_routes(services):
    """The (method, rule) of every route."""
    url_rules = build_flask_app(services)[0].url_map.iter_rules()
    return sorted((method, rule.rule) for rule in url_rules for method in rule.methods - {"OPTIONS"})


def test_all_routes_except_console_health_and_ping_require_token(shared_servlet, all_routes):
    invalid_authorizations = [
        None,
        "Bearer",
        "Bearer wrong",
        f"Bearer {shared_servlet.token[:-1]}",
        f"Basic {shared_servlet.token}",
        "Bearer \xe9",
    ]
    for method, rule in [*all_routes, ("GET", "/v1/nothing"), ("OPTIONS", "/v1/sql")]:
        for authorization in invalid_authorizations:
            response = call_api(shared_servlet, method, re.sub("[<>]", "", rule), Authorization=authorization)
            expected = {"/": (200, None), "/health": (200, None), "/ping": (204, None)}.get(rule, (401, "Bearer"))
            assert (response.status, response.headers["WWW-Authenticate"]) == expected, (method, rule)


def test_peer_routes_reject_user_tokens(shared_servlet, grid, services):
    token = grid.create_token("user", roles=["creator", "monitor"])["token"]
    for route in list_peer_routes(services):
        assert call_api(shared_servlet, route.method, route.rule, Authorization=f"Bearer {token}").status == 403
        assert "/registry/" in route.rule or call_api(shared_servlet, route.method, route.rule).status == 403


def test_unknown_route_error_refers_to_openapi_document(shared_servlet):
    for method, target, status in [("GET", "/v1/nothing", 404), ("GET", "/v1/sql", 405), ("GET", "/v1//%ff", 404)]:
        response = call_api(shared_servlet, method, target)
        assert (response.status, "/v1/openapi.json" in response.error["message"]) == (status, True)


def test_oversized_body_is_rejected_with_permanent_error(start_process):
    servlet = start_process(max_request_size="1MiB")
    text = "x" * (20 << 20)
    with pytest.raises(rgma.PermanentError, match="token is malformed"):
        servlet.connect(token="wrong", retry_for=0).execute(text)
    producer = servlet.connect(retry_for=0).producer()
    producer.declare_table("t", create="CREATE TABLE t (s TEXT)")
    with pytest.raises(rgma.PermanentError, match="max_request_size"):
        producer.insert("t", [(text,)])
    assert call_api(servlet, "POST", "/v1/sql", iter([text.encode()])).status == 413
    assert call_api(servlet, "POST", "/v1/sql", iter([text.encode()]), Authorization=None).status == 401
    assert producer.insert("t", [(text[:1_000_000],)]) == []


def test_openapi_describes_every_route(shared_servlet, services, all_routes):
    response = call_api(shared_servlet, "GET", "/v1/openapi.json")
    document = response.json
    assert document["openapi"] == "3.1.0" and set(document["info"]) == {"title", "version"}
    operations = {
        (method.upper(), target.replace("{", "<").replace("}", ">")): operation
        for target, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    undocumented_routes = {
        ("GET", "/"),
        ("GET", "/console/<name>"),
        ("POST", "/console/sign-in"),
        *(route[:2] for route in list_peer_routes(services)),
    }
    assert set(operations) == {route for route in all_routes if route[0] != "HEAD"} - undocumented_routes
    for (_, rule), operation in operations.items():
        path_parameters = [
            parameter["name"]
            for parameter in operation.get("parameters", [])
            if parameter["in"] == "path" and parameter["required"]
        ]
        assert path_parameters == re.findall(r"<(\w+)>", rule)
        assert operation["summary"] and all(response["description"] for response in operation["responses"].values())
    referenced_schemas = re.findall(r'"\$ref":"#/components/schemas/(\w+)"', response.body.decode())
    assert set(referenced_schemas) == set(document["components"]["schemas"])
