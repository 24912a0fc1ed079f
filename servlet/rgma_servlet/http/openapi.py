"""Generates the OpenAPI description from the routes and their request types."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from rgma.codec import wire
from rgma.transport.discovery import SITE_HEADER
from rgma_servlet.api_types import SCHEMA_OVERRIDES_KEY
from rgma_servlet.http.routing import Route

_REFERENCE_TEMPLATE = "#/components/schemas/{name}"

Count = Annotated[int, msgspec.Meta(ge=0)]
Object = dict[str, Any]
Rows = list[Object | list[Any]]


# The bodies that are not request types. Their keys are field names in the API.
class NamedRows(TypedDict):
    columns: NotRequired[list[str]]
    rows: Rows


class Statements(TypedDict):
    statements: list[str]


class Error(TypedDict):
    code: str
    message: str
    reason: str
    temporary: bool
    row: NotRequired[Count]
    column: NotRequired[str]
    cursor: NotRequired[str]


class ErrorResponse(TypedDict):
    error: Error


class Outcome(TypedDict):
    stored: Count
    rejected: list[Error]


class Producer(TypedDict):
    id: str
    kind: str
    declarations: Object


class Column(TypedDict):
    name: str
    type: str


class Frame(TypedDict, total=False):
    columns: list[Column]
    rows: list[Object]
    total: Count
    warnings: list[str]
    missing: list[str]
    answer: str
    end: bool
    id: str
    holder: str
    cursor: str
    more: bool
    error: Error


class Job(TypedDict):
    name: str
    last_success: NotRequired[str | None]
    failing: bool


class Health(TypedDict):
    status: Literal["ok", "degraded", "failing"]
    obstacles: list[Literal["disk", "store", "stopping"]]
    problems: dict[str, Count]
    jobs: list[Job]


# The components, by the names that routes give for their bodies. A class must have the name of its component.
_BODY_TYPES: dict[str, Any] = {
    "Object": Object,
    "Tuples": Rows | NamedRows,
    "Statements": Statements,
    "Outcome": Outcome,
    "Producer": Producer,
    "Frame": Frame,
    "Health": Health,
    "Error": Error,
}


def _build_reference(name: str) -> dict[str, str]:
    return {"$ref": _REFERENCE_TEMPLATE.format(name=name)}


def _generate_schema(annotation: Any) -> Any:
    """Return the JSON Schema of `annotation`. It refers to the classes in `_BODY_TYPES` and inlines all others."""
    (schema,), definitions = msgspec.json.schema_components([annotation], ref_template="{name}")

    def resolve_node(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(resolve_node, node))
        if not isinstance(node, dict):
            return node
        if name := node.get("$ref"):
            return _build_reference(name) if name in _BODY_TYPES else resolve_node(get_definition(name))
        resolved = {key: resolve_node(value) for key, value in node.items() if key != SCHEMA_OVERRIDES_KEY}
        return resolved | node.get(SCHEMA_OVERRIDES_KEY, {})

    def get_definition(name: str) -> dict[str, Any]:
        # The title is the name of the class, which is not part of the API.
        return {key: value for key, value in definitions[name].items() if key != "title"}

    return resolve_node(get_definition(schema["$ref"]) if "$ref" in schema else schema)


_TEXT_SCHEMA, _COUNT_SCHEMA = _generate_schema(str), _generate_schema(Count)


def _describe_parameter(name: str, location: str, schema: object, description: str = "") -> dict[str, Any]:
    return {"name": name, "in": location, "required": location == "path", "schema": schema, "description": description}


_INSERT_PARAMETERS = [
    _describe_parameter("on_error", "query", {"enum": ["raise", "skip"]}, "With skip, the valid rows are stored."),
    _describe_parameter(
        "Idempotency-Key", "header", _TEXT_SCHEMA, "The same body under this key is stored once, for 7 days."
    ),
    _describe_parameter(
        "Rgma-Sequence", "header", _COUNT_SCHEMA, "The sequence number among the inserts that share one random key."
    ),
    _describe_parameter(
        "Rgma-Time", "header", _COUNT_SCHEMA, "Epoch microseconds, for the tuples that have no timestamp."
    ),
]


_SITE_PARAMETER = _describe_parameter(
    SITE_HEADER, "header", _TEXT_SCHEMA, "A site's id. Any other site rejects the request with other_site."
)
_SITE_HEADERS = {
    SITE_HEADER: {"description": "The site's id. Only an active servlet sends it.", "schema": _TEXT_SCHEMA}
}
_ERROR_RESPONSE_SCHEMA = _generate_schema(ErrorResponse)


def _describe_content(schema: object) -> dict[str, Any]:
    return {content_type: {"schema": schema} for content_type in ("application/json", wire.MSGPACK)}


def _generate_request_schema(request_type: type | str) -> Any:
    return _build_reference(request_type) if isinstance(request_type, str) else _generate_schema(request_type)


# Body formats that other systems define and document.
_EXTERNAL_BODY_TYPES = {
    "Lines": "text/plain",
    "Form": "application/x-www-form-urlencoded",
    "Samples": "application/x-protobuf",
    "Report": "application/octet-stream",
}


def _describe_external_operation(route: Route) -> dict[str, Any]:
    success_status = "204" if route.response_schema == "Nothing" else "200"
    return {
        "summary": route.summary,
        "requestBody": {"content": {_EXTERNAL_BODY_TYPES[str(route.request_type)]: {}}},
        "responses": {
            success_status: {"description": "Success."},
            "default": {"description": "Error. Status 503 is temporary."},
        },
    }


def _describe_operation(route: Route) -> dict[str, Any]:
    parameters = [_describe_parameter(name, "path", _TEXT_SCHEMA) for name in re.findall(r"<(\w+)>", route.rule)]
    parameters += _INSERT_PARAMETERS if route.response_schema == "Outcome" else []
    parameters += [_describe_parameter("row", "query", _COUNT_SCHEMA)] if "<answer>" in route.rule else []
    if route.request_type in _EXTERNAL_BODY_TYPES:
        return _describe_external_operation(route)
    response_content = (
        {"text/plain": {"schema": _TEXT_SCHEMA}}
        if route.response_schema == "Text"
        else _describe_content(_build_reference(route.response_schema))
    )
    if route.response_schema == "Frame":
        response_content |= {"application/x-ndjson": {"schema": _build_reference("Frame")}, wire.ARROW: {}}
    operation = {
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success.", "content": response_content},
            "default": {
                "description": "Error. Status 503 is temporary: retry, at another URL if the code is standby.",
                "content": _describe_content(_ERROR_RESPONSE_SCHEMA),
            },
        },
    }
    if route.request_type is None:
        return operation
    bodies = _describe_content(_generate_request_schema(route.request_type))
    if route.request_type == "Tuples":
        bodies[wire.ARROW] = {}
    return operation | {"requestBody": {"content": bodies}}


def _add_site_header(operation: dict[str, Any]) -> dict[str, Any]:
    return operation | {
        "parameters": [*operation.get("parameters", []), _SITE_PARAMETER],
        "responses": {
            status: response | {"headers": _SITE_HEADERS} for status, response in operation["responses"].items()
        },
    }


def build_description(routes: Iterable[Route]) -> dict[str, Any]:
    health = {
        "summary": "Check whether the servlet accepts inserts.",
        "responses": {
            status: {"description": description, "content": {"application/json": {"schema": schema}}}
            for status, description, schema in (
                ("200", "It accepts inserts.", _build_reference("Health")),
                (
                    "503",
                    "It does not accept inserts. A standby returns the error code standby.",
                    {"oneOf": [_build_reference("Health"), _ERROR_RESPONSE_SCHEMA]},
                ),
            )
        },
    }
    paths: dict[str, dict[str, Any]] = {"/health": {"get": health | {"security": []}}}
    paths["/ping"] = {
        "get": {"summary": "InfluxDB's liveness check.", "security": [], "responses": {"204": {"description": "Up."}}}
    }
    for route in routes:
        paths.setdefault(re.sub(r"<(\w+)>", r"{\1}", route.rule), {})[route.method.lower()] = _describe_operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "R-GMA servlet", "version": version("rgma")},
        "security": [{"token": []}],
        "paths": {
            rule: {method: _add_site_header(operation) for method, operation in path_item.items()}
            for rule, path_item in paths.items()
        },
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {name: _generate_schema(body_type) for name, body_type in _BODY_TYPES.items()},
        },
    }
