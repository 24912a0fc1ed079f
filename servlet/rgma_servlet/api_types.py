"""The request types of the HTTP API. msgspec validates requests against them and generates their JSON Schemas.

Each field states its name in the API, so renaming an attribute does not change the API. A type whose rule msgspec
cannot express has a parser, which runs first.
"""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, final

import msgspec
from msgspec import Meta, Struct, field, inspect

from rgma.durations import to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value
from rgma_servlet.auth.principal import ROLES
from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.model.names import MAX_NAME_LENGTH, is_valid_name
from rgma_servlet.model.tables import build_unknown_name_error
from rgma_servlet.sessions.instances import PRODUCER_KINDS
from rgma_servlet.sql.ddl_parser import parse_positive_duration
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS, ConversionError, convert_timestamp

# The default interval between the passes of a clean-up predicate, in seconds.
DEFAULT_CLEANUP_INTERVAL_SECONDS = 60.0
# msgspec overwrites a `type` in `extra_json_schema`, so overrides go under this key, for `http.openapi` to apply.
SCHEMA_OVERRIDES_KEY = "x-overrides"
_MAX_LIST_LENGTH = 32
_QUERY_TYPES = ("latest", "history", "continuous")
_ARCHIVER_KINDS = ("history", "latest", "stream")
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")

# Takes a decoded value and the field's name. Returns the value for msgspec to validate, or raises `PermanentError`.
type _Parser = Callable[[Any, str], object]


@final
class TimeBound:
    """An absolute time, or a duration before now, in microseconds."""

    def __init__(self, microseconds: int, is_relative: bool) -> None:
        self._microseconds = microseconds
        self._is_relative = is_relative

    def to_timestamp(self, now: int) -> int:
        """Return the time in epoch microseconds, given the current time `now` in the same unit."""
        return max(now - self._microseconds, MIN_TIMESTAMP_MICROS) if self._is_relative else self._microseconds


def parse_time_bound(value: object, name: str) -> TimeBound:
    """Parse a timestamp or a duration. Raises `PermanentError` (`bad_request`) that names the field `name`."""
    try:
        if isinstance(value, datetime) or (isinstance(value, str) and "-" in value[1:]):
            return TimeBound(convert_timestamp(value), is_relative=False)
    except ConversionError as error:
        raise PermanentError(ErrorCode.BAD_REQUEST, f"{name}: {error}") from None
    return TimeBound(to_microseconds(to_seconds(value, name)), is_relative=True)


def _reject_value(name: str, expected: str, value: object) -> NoReturn:
    raise PermanentError(ErrorCode.BAD_REQUEST, f"{name} must be {expected}, not {format_value(value)}")


def _parse_text(value: object, name: str) -> object:
    if not isinstance(value, str) or _INVALID_CHARACTER.search(value):
        _reject_value(name, "Unicode text without NUL", value)
    return value


def _parse_name(value: object, name: str) -> object:
    return value if is_valid_name(value) else _reject_value(name, f"1 to {MAX_NAME_LENGTH} printable characters", value)


def _parse_names(value: object, name: str) -> object:
    for item in value if isinstance(value, list) else ():
        _parse_name(item, f"each of {name}")
    return value


def _parse_params(value: object, _name: str) -> object:
    for param in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if any(isinstance(item, list | dict) for item in (param if isinstance(param, list) else [param])):
            raise PermanentError(ErrorCode.BAD_PARAMS, "a param is one value, or a list of values")
    return value


def _parse_declarations(value: object, name: str) -> object:
    if not isinstance(value, dict):
        return value
    return {
        _parse_text(table, f"each key of {name}"): parse_request(DeclareTableRequest, content)
        for table, content in value.items()
    }


def _parse_with(parser: _Parser, **json_schema: object) -> Meta:
    """Return the annotation that attaches `parser` to a type. `json_schema` overrides keys of the generated schema."""
    return Meta(extra={"parser": parser}, extra_json_schema={SCHEMA_OVERRIDES_KEY: json_schema})


_DURATION_SCHEMA = {"type": ["number", "string"], "description": "Seconds, or text such as 90s, 10m, 2h or 7d."}
_TIME_SCHEMA = _DURATION_SCHEMA | {"description": "A duration back from now, or an ISO 8601 time."}

Text = Annotated[str, _parse_with(_parse_text)]
Sql = Annotated[Text, Meta(description="SQL.", extra={"is_sql": True})]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH), _parse_with(_parse_name)]
Names = Annotated[list[Name], _parse_with(_parse_names)]
ProducerNames = Annotated[Names, Meta(min_length=1, max_length=1000)]
Params = Annotated[list[Any] | dict[Any, Any], _parse_with(_parse_params)]
Seconds = Annotated[float, _parse_with(to_seconds, **_DURATION_SCHEMA)]
Interval = Annotated[float, _parse_with(parse_positive_duration, **_DURATION_SCHEMA)]
Time = Annotated[TimeBound, _parse_with(parse_time_bound, **_TIME_SCHEMA)]


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class SqlRequest(Request, frozen=True):
    sql: Sql = field(name="sql")
    params: Params | None = field(name="params", default=None)
    key: Name | None = field(name="key", default=None)
    first_frame_only: bool = field(name="first_frame_only", default=False)


class QueryRequest(Request, frozen=True):
    type: Literal[*_QUERY_TYPES] = field(name="type")  # type: ignore[valid-type]
    sql: Sql = field(name="sql")
    params: Params | None = field(name="params", default=None)
    since: Time | None = field(name="since", default=None)
    until: Time | None = field(name="until", default=None)
    cursor: Text | None = field(name="cursor", default=None)
    snapshot: bool = field(name="snapshot", default=False)
    first_frame_only: bool = field(name="first_frame_only", default=False)
    producers: ProducerNames | None = field(name="producers", default=None)
    allow_partial: bool = field(name="allow_partial", default=False)

    def resolve_time_range(self, now: int) -> tuple[int | None, int | None]:
        """Return `since` and `until` in epoch microseconds, given the current time `now` in the same unit."""
        return self.since and self.since.to_timestamp(now), self.until and self.until.to_timestamp(now)


class DeclareTableRequest(Request, frozen=True):
    predicate: Sql | None = field(name="predicate", default=None)
    create: Sql | None = field(name="create", default=None)
    cleanup: Sql | None = field(name="cleanup", default=None)
    cleanup_interval: Interval | None = field(name="cleanup_interval", default=None)
    history_retention: Interval | None = field(name="history_retention", default=None)
    latest_retention: Interval | None = field(name="latest_retention", default=None)
    store: Name | None = field(name="store", default=None)
    # The table's log id and epoch, from an earlier response.
    log_epoch: Name | None = field(name="mark", default=None)


Declarations = Annotated[dict[str, DeclareTableRequest], _parse_with(_parse_declarations)]


class OpenProducerRequest(Request, frozen=True):
    kind: Literal[*PRODUCER_KINDS] = field(name="kind", default="full")  # type: ignore[valid-type]
    name: Name | None = field(name="name", default=None)
    termination_interval: Interval = field(name="termination_interval", default=600.0)
    auto_timestamp: bool = field(name="auto_timestamp", default=True)
    tuple_checking: bool = field(name="tuple_checking", default=True)
    replace: bool = field(name="replace", default=False)
    # The default for declarations that name no store.
    store: Name | None = field(name="store", default=None)
    # From an earlier response. It gives the same id on a servlet that no longer has the producer.
    seed: Name | None = field(name="seed", default=None)
    declarations: Declarations = field(name="declarations", default_factory=dict)


class ChangeProducerRequest(Request, frozen=True):
    state: Literal["live", "disconnected", "closed"] = field(name="state", default="live")
    termination_interval: Interval | None = field(name="termination_interval", default=None)


class OpenConsumerRequest(Request, frozen=True):
    sql: Sql = field(name="sql")
    params: Params | None = field(name="params", default=None)
    name: Name | None = field(name="name", default=None)
    session_token: Name | None = field(name="holder", default=None)
    cursor: Text | None = field(name="cursor", default=None)
    since: Time | None = field(name="since", default=None)
    snapshot: bool = field(name="snapshot", default=False)
    termination_interval: Interval | None = field(name="termination_interval", default=None)
    max_lag: Interval | None = field(name="max_lag", default=None)
    producers: ProducerNames | None = field(name="producers", default=None)
    replace: bool = field(name="replace", default=False)


class ConsumerSessionRequest(Request, frozen=True):
    session_token: Name | None = field(name="holder", default=None)


class CommitCursorRequest(Request, frozen=True):
    cursor: Text = field(name="cursor")
    session_token: Name | None = field(name="holder", default=None)


class PopRequest(Request, frozen=True):
    cursor: Text | None = field(name="cursor", default=None)
    session_token: Name | None = field(name="holder", default=None)
    wait: Seconds = field(name="wait", default=0.0)
    max_count: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = field(name="max_count", default=None)
    # For a client that prefetches: the cursor up to which the application has consumed rows.
    processed_cursor: Text | None = field(name="reached", default=None)


class DropConsumerRequest(Request, frozen=True):
    name: Name = field(name="name")


class CreateTokenRequest(Request, frozen=True):
    name: Annotated[Name, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.@-]*$")] = field(name="name")
    groups: Annotated[Names, Meta(max_length=_MAX_LIST_LENGTH)] = field(name="groups", default_factory=list)
    roles: Annotated[list[Literal[*ROLES]], Meta(max_length=_MAX_LIST_LENGTH)] = field(  # type: ignore[valid-type]
        name="roles", default_factory=list
    )
    expires_in: Interval = field(name="expires_in", default=90 * 86400.0)


class OpenArchiverRequest(Request, frozen=True):
    sql: Sql = field(name="sql")
    kind: Literal[*_ARCHIVER_KINDS] = field(name="kind", default="history")  # type: ignore[valid-type]
    query: Literal[*_QUERY_TYPES] = field(name="query", default="continuous")  # type: ignore[valid-type]
    interval: Interval | None = field(name="interval", default=None)
    store: Name | None = field(name="store", default=None)
    retention: Interval | None = field(name="retention", default=None)
    cleanup: Sql | None = field(name="cleanup", default=None)
    cleanup_interval: Interval | None = field(name="cleanup_interval", default=None)
    replace: bool = field(name="replace", default=False)


class OpenRollupRequest(Request, frozen=True):
    sql: Sql = field(name="sql")
    period: Interval = field(name="period")
    max_elements: Annotated[int, Meta(ge=1, le=10**6)] | None = field(name="max_elements", default=None)
    idle_flush: Interval = field(name="idle_flush", default=1.0)
    history_retention: Interval | None = field(name="history_retention", default=None)
    store: Name | None = field(name="store", default=None)
    replace: bool = field(name="replace", default=False)


class OpenWatchRequest(Request, frozen=True):
    sql: Sql = field(name="sql")
    hold: Seconds = field(name="hold", default=0.0)
    stale_after: Interval | None = field(name="stale_after", default=None)
    replace: bool = field(name="replace", default=False)


class PauseRequest(Request, frozen=True):
    paused: bool = field(name="paused")


class ConfirmAccessRequest(Request, frozen=True):
    sites_only: bool = field(name="sites_only", default=False)


class RetireSiteRequest(Request, frozen=True):
    retired: bool = field(name="retired")


class RestateRequest(Request, frozen=True):
    start: Time = field(name="start")
    end: Time = field(name="end")


class _Field(NamedTuple):
    attribute: str
    annotation: Any
    is_required: bool
    parser: _Parser | None
    is_sql: bool
    # The allowed values of an enumeration, or of the items in a list of one.
    choices: tuple[Any, ...]


@cache
def _get_fields(request_type: type[Request]) -> dict[str, _Field]:
    """Return the fields of `request_type` by their names in the API."""
    fields = {}
    for info in msgspec.structs.fields(request_type):
        node = inspect.type_info(info.type)
        node = node.types[0] if isinstance(node, inspect.UnionType) else node
        extra = (node.extra or {}) if isinstance(node, inspect.Metadata) else {}
        node = node.item_type if isinstance(node, inspect.ListType) else node
        choices = node.values if isinstance(node, inspect.LiteralType) else ()
        fields[info.encode_name] = _Field(
            info.name, info.type, info.required, extra.get("parser"), "is_sql" in extra, choices
        )
    return fields


def iterate_sql_texts(request: Request) -> Iterator[str]:
    """Yield every SQL text in `request`, including those of a producer's declarations."""
    for definition in _get_fields(type(request)).values():
        if definition.is_sql and (sql := getattr(request, definition.attribute)) is not None:
            yield sql
    for declaration in request.declarations.values() if isinstance(request, OpenProducerRequest) else ():
        yield from iterate_sql_texts(declaration)


def parse_request[R: Request](request_type: type[R], content: object) -> R:
    """Validate `content`, a decoded JSON or msgpack body, as a `request_type`. A null field counts as absent.

    Raises `PermanentError`: `bad_params` for a nested parameter, and otherwise `bad_request`, naming the field.
    """
    if not isinstance(content, dict):
        _reject_value("the request", "an object", content)
    fields, values = _get_fields(request_type), {}
    for name, value in content.items():
        if name not in fields:
            raise PermanentError(ErrorCode.BAD_REQUEST, build_unknown_name_error("field", name, fields).reason)
        if value is not None:
            values[name] = parser(value, name) if (parser := fields[name].parser) else value
    try:
        return msgspec.convert(values, request_type)
    except ValueError:
        _report_invalid_field(fields, values)
        raise


def _report_invalid_field(fields: dict[str, _Field], values: dict[str, object]) -> None:
    """Raise the error of the first invalid field. msgspec's own omits the choices, and the field for broken Unicode."""
    for name, definition in fields.items():
        if name in values:
            try:
                msgspec.convert(values[name], definition.annotation)
            except ValueError as error:
                choices = f"; the choices are {', '.join(definition.choices)}" if definition.choices else ""
                reason = f"{name} cannot be {format_value(values[name])}: {error!s:.200}{choices}"
                raise PermanentError(ErrorCode.BAD_REQUEST, reason) from None
        elif definition.is_required:
            raise PermanentError(ErrorCode.BAD_REQUEST, f"the request needs the field {name}")
