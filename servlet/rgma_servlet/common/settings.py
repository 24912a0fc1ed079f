"""The definitions of all settings. Flags override RGMA_* variables, which override the TOML file.

`rgma --help` imports this module for its flags, so it must import no server library.
"""

import difflib
import os
import re
import socket
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rgma import local
from rgma.credentials import redact_secrets
from rgma.durations import to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.transport.proxies import is_loopback
from rgma_servlet.common import resources

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# As the value of `registry`, it promotes a member site to be the registry.
SELF = "self"
_LOG_LEVELS = ("debug", "info", "warning", "error")
_POSTGRESQL_SCHEMES = ("postgresql://", "postgres://")
_SIZE_UNITS = {"": 1, "kib": KIB, "mib": MIB, "gib": GIB, "kb": 10**3, "mb": 10**6, "gb": 10**9}


def _parse_size(value: object) -> int:
    match = re.fullmatch(r"(\d+)\s*([kmg]i?b)?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size, such as 4096, 64MiB or 2GiB")
    return int(match[1]) * _SIZE_UNITS[match[2] or ""]


def _parse_count(value: object) -> int:
    if not str(value).isdecimal():
        raise ValueError(f"{value!r} is not a non-negative integer")
    return int(str(value))


def _parse_positive_count(value: object) -> int:
    if (count := _parse_count(value)) == 0:
        raise ValueError("the value must be 1 or more")
    return count


def _parse_text(value: object) -> str:
    if isinstance(value, list | dict | bool) or not str(value).strip():
        raise ValueError("the value must be a non-empty string")
    return str(value)


def _parse_text_list(value: object) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else tuple(str(value).replace(",", " ").split())


def _parse_secure_url(value: object) -> str:
    parsed_url = urlsplit(str(value))
    is_secure = parsed_url.scheme == "https" or (parsed_url.scheme == "http" and is_loopback(parsed_url.hostname))
    if "@" in parsed_url.netloc or not is_secure:
        raise ValueError("the value must be an https URL, or http on loopback, with no user name or password")
    return str(value)


def _parse_registry_urls(value: object) -> tuple[str, ...]:
    return (SELF,) if value == SELF else tuple(map(_parse_secure_url, _parse_text_list(value)))


def _parse_database_url(value: object) -> str:
    if not str(value).startswith(_POSTGRESQL_SCHEMES):
        raise ValueError("the value must start with postgresql://")
    return str(value)


def _parse_log_urls(value: object) -> tuple[str, ...]:
    if not all(re.fullmatch(r"(nats|tls)://[^/?#]+", url) for url in _parse_text_list(value)):
        raise ValueError("expected comma-separated URLs such as nats://host:4222 or tls://user:password@host")
    return _parse_text_list(value)


def _parse_stores(value: object) -> dict[str, str]:
    """Parse `[stores.NAME] url = "..."` from the file, or `NAME=URL NAME=URL` from a variable or flag.

    Errors never include a URL.
    """
    if isinstance(value, dict):
        urls = {
            name: store.get("url") if isinstance(store, dict) and len(store) == 1 else None
            for name, store in value.items()
        }
    else:
        urls = {name: url for name, _, url in (pair.partition("=") for pair in str(value).split())}
    if not all(name.isidentifier() and str(url).startswith(_POSTGRESQL_SCHEMES) for name, url in urls.items()):
        advice = "; other settings go above the first [stores.NAME]" if None in urls.values() else ""
        raise ValueError(f"each store has a name and just a url, which starts with postgresql://{advice}")
    return {name: str(url) for name, url in urls.items()}


def _parse_port(value: object) -> int:
    if (port := _parse_count(value)) > 65535:
        raise ValueError(f"{port} is not a port number")
    return port


def _parse_path(value: object) -> Path:
    return Path(os.path.expanduser(_parse_text(value)))


def _parse_boolean(value: object) -> bool:
    if (text := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError(f"{value!r} is neither true nor false")
    return text in ("true", "1")


def _parse_log_level(value: object) -> str:
    if (level := str(value).lower()) not in _LOG_LEVELS:
        raise ValueError(f"{value!r} is not one of {', '.join(_LOG_LEVELS)}")
    return level


def _parse_syslog_address(value: object) -> str | tuple[str, int]:
    if str(value).startswith("/"):
        return str(value)
    if not (match := re.fullmatch(r"\[?([^\s/@]+?)]?:(\d+)", str(value))):
        raise ValueError("the value must be a socket's path, such as /dev/log, or HOST:PORT")
    return match[1], _parse_port(match[2])


_PLACEHOLDERS = {
    _parse_size: "SIZE",
    to_seconds: "DURATION",
    _parse_path: "PATH",
    _parse_count: "N",
    _parse_positive_count: "N",
    _parse_port: "N",
}


class SettingDefinition(NamedTuple):
    """The parser, default and help text that a setting's TOML key, variable and flag share."""

    parse: Callable[[object], object]
    # In the syntax that a user would write.
    default: str | None
    help: str

    @property
    def placeholder(self) -> str | None:
        """The name of the flag's value in `--help`, or None for a flag that takes no value."""
        return None if self.parse is _parse_boolean else _PLACEHOLDERS.get(self.parse, "TEXT")


def _define_setting(
    parse: Callable[[object], object],
    default: str | Callable[[], object] | None,
    help_text: str,
    is_secret: bool = False,
) -> Any:
    default_text = None if callable(default) else default
    default_factory = default if callable(default) else lambda: None if default_text is None else parse(default_text)
    return field(
        default_factory=default_factory,
        repr=not is_secret,
        metadata={"definition": SettingDefinition(parse, default_text, help_text)},
    )


@dataclass(frozen=True)
class Settings:
    """The servlet's settings. Durations are in seconds, and sizes are in bytes."""

    data: Path = _define_setting(
        _parse_path, local.get_default_data_directory, "The data directory. Default: ~/.local/share/rgma."
    )
    host: str = _define_setting(str, "127.0.0.1", "The address to listen on. A non-loopback address requires TLS.")
    port: int = _define_setting(_parse_port, "8480", "The port to listen on. 0 selects a free port.")
    name: str = _define_setting(
        _parse_text, socket.gethostname, "The name of the site in the registry. Default: the host name."
    )
    registry: tuple[str, ...] = _define_setting(_parse_registry_urls, tuple, "The registry URLs of the grid to join.")
    token_file: Path | None = _define_setting(
        _parse_path, None, "A file that contains the token for the registry, instead of RGMA_TOKEN."
    )
    database: str | None = _define_setting(
        _parse_database_url,
        None,
        "The PostgreSQL URL for a shared catalog and, with log, for the state of a cluster.",
        is_secret=True,
    )
    log: tuple[str, ...] = _define_setting(
        _parse_log_urls,
        tuple,
        "The URLs of the NATS JetStream servers that store the logs of a cluster.",
        is_secret=True,
    )
    takeover_after: float = _define_setting(
        to_seconds, "5s", "The time without a lease renewal after which a standby takes over."
    )
    public_url: str | None = _define_setting(
        _parse_secure_url, None, "The URL at which other sites reach this servlet. Default: the listening address."
    )
    ca_file: Path | None = _define_setting(
        _parse_path,
        None,
        "A PEM file or hashed directory of the CAs for other sites and NATS. Default: the system's CAs.",
    )
    tls_certificate: Path | None = _define_setting(
        _parse_path, None, "A PEM file that contains the servlet's certificate, followed by its chain."
    )
    tls_key: Path | None = _define_setting(
        _parse_path, None, "A PEM file that contains the certificate's unencrypted private key."
    )
    behind_tls_proxy: bool = _define_setting(_parse_boolean, "false", "Declares that a reverse proxy provides TLS.")
    issuer: str | None = _define_setting(
        _parse_secure_url, None, "The URL of an OpenID Connect issuer of external tokens."
    )
    audience: tuple[str, ...] = _define_setting(
        _parse_text_list, tuple, "The audiences that identify this servlet in external tokens."
    )
    log_level: str = _define_setting(
        _parse_log_level, "info", "The minimum level of log messages: debug, info, warning or error."
    )
    log_file: Path | None = _define_setting(
        _parse_path, None, "A file to write log messages to, instead of standard error."
    )
    log_syslog: str | tuple[str, int] | None = _define_setting(
        _parse_syslog_address, None, "A syslog address for log messages: /dev/log, or HOST:PORT for UDP."
    )
    replay_window: float = _define_setting(to_seconds, "24h", "How long a table's log is kept if no consumer needs it.")
    replay_size: int = _define_setting(
        _parse_size, "1GiB", "How much of a table's log is kept if no consumer needs it."
    )
    segment_size: int = _define_setting(
        _parse_size, "16MiB", "The size of a log segment, the unit in which a log is trimmed."
    )
    stores: Mapping[str, str] = _define_setting(
        _parse_stores, dict, "PostgreSQL stores, as NAME=URL or as [stores.NAME] tables in the file.", is_secret=True
    )
    mappings: Path | None = _define_setting(
        _parse_path, None, "A directory of additional mappings for submitted reports."
    )
    report_workers: int = _define_setting(
        _parse_positive_count, "2", "The number of submitted reports that are processed concurrently."
    )
    store_memory: int = _define_setting(
        _parse_size,
        resources.get_default_store_memory,
        "The memory limit of the store. Larger queries spill to disk. Default: based on cores and memory.",
    )
    max_clock_skew: float = _define_setting(to_seconds, "10m", "How far an RgmaTimestamp can be in the future.")
    max_log_size: int = _define_setting(
        _parse_size,
        "8GiB",
        "The maximum size of one table's log. At this size, inserts wait for consumers to catch up.",
    )
    max_request_size: int = _define_setting(
        _parse_size, "64MiB", "The maximum size of one request, also after decompression and decoding."
    )
    max_in_flight_size: int = _define_setting(
        _parse_size,
        "512MiB",
        "The maximum total size of concurrent requests over 256 KiB. One token name can use a quarter.",
    )
    max_uploads: int = _define_setting(
        _parse_positive_count,
        "1024",
        "The maximum number of requests that are still being received. The token name with the most loses its oldest.",
    )
    request_timeout: float = _define_setting(
        to_seconds, "30s", "How long the servlet waits for a request's headers, and for more of its body."
    )
    max_answers_size: int = _define_setting(_parse_size, "16GiB", "The maximum total size of the result files on disk.")
    max_spill_size: int = _define_setting(
        _parse_size, "8GiB", "The maximum total size of the temporary files of queries."
    )
    max_report_size: int = _define_setting(
        _parse_size, "32MiB", "The maximum size of one submitted report, also after decompression."
    )
    max_reports_size: int = _define_setting(_parse_size, "4GiB", "The maximum total size of queued and failed reports.")
    max_query_time: float = _define_setting(
        to_seconds, "10m", "The maximum evaluation time of a latest or history query."
    )
    max_streams: int = _define_setting(
        _parse_count, "20000", "The maximum number of consumers that wait for rows concurrently."
    )
    max_queries: int = _define_setting(
        _parse_positive_count, "32", "The maximum number of latest and history queries that are evaluated concurrently."
    )
    max_producers: int = _define_setting(
        _parse_positive_count, "200000", "The maximum number of open or named producers."
    )
    max_consumers: int = _define_setting(
        _parse_positive_count, "50000", "The maximum number of open or named consumers."
    )
    max_columns: int = _define_setting(_parse_positive_count, "1000", "The maximum number of columns in a table.")
    max_sql_length: int = _define_setting(
        _parse_positive_count,
        "1000000",
        "The maximum number of characters in a statement or predicate, except in insert_sql.",
    )
    max_sql_depth: int = _define_setting(_parse_positive_count, "32", "The maximum nesting depth of brackets in SQL.")

    def __post_init__(self) -> None:
        if self.issuer and not self.audience:
            reason = "setting issuer needs audience: what that issuer's tokens call this servlet, usually its URL"
            raise PermanentError(ErrorCode.BAD_SETTING, reason)
        if self.log and (not self.database or self.registry == (SELF,)):
            raise PermanentError(
                ErrorCode.BAD_SETTING, f"setting log needs database, and conflicts with registry {SELF}"
            )
        if self.takeover_after < 1:
            raise PermanentError(
                ErrorCode.BAD_SETTING, f"setting takeover_after must be 1s or more, not {self.takeover_after}s"
            )
        if self.registry and self.database and not self.log:
            raise PermanentError(ErrorCode.BAD_SETTING, "setting database without log makes a registry; unset registry")
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise PermanentError(ErrorCode.BAD_SETTING, "settings tls_certificate and tls_key must be set together")
        if not (is_loopback(self.host) or self.tls_certificate or self.behind_tls_proxy):
            reason = (
                f"listening on {self.host or 'every address'} would let tokens cross the network in the clear; "
                "set tls_certificate and tls_key, or behind_tls_proxy if a proxy provides TLS"
            )
            raise PermanentError(ErrorCode.BAD_SETTING, reason)

    @classmethod
    def get_definitions(cls) -> dict[str, SettingDefinition]:
        return {setting.name: setting.metadata["definition"] for setting in fields(cls)}

    @classmethod
    def load(cls, config: Path | None, flags: Mapping[str, object]) -> Settings:
        """Merge the file `config`, the environment and `flags`, whose None values are ignored. Raises `bad_setting`."""
        parsers = {name: definition.parse for name, definition in cls.get_definitions().items()}
        file_values = _read_config(config) if config else {}
        variables = {name: text for name in parsers if (text := os.environ.get(f"RGMA_{name.upper()}"))}
        overrides = variables | {name: value for name, value in flags.items() if value is not None}

        def parse_setting(name: str, value: object, base_directory: Path = Path()) -> Any:
            if name not in parsers:
                close_matches = difflib.get_close_matches(name, parsers, 1)
                hint = f"; did you mean {close_matches[0]}?" if close_matches else ""
                raise PermanentError(ErrorCode.BAD_SETTING, f"there is no setting {name}{hint}")
            try:
                setting = parsers[name](value)
            except (ValueError, PermanentError) as error:
                raise PermanentError(ErrorCode.BAD_SETTING, redact_secrets(f"setting {name}: {error}")) from None
            return base_directory / setting if isinstance(setting, Path) else setting

        # Paths are relative to the file. Otherwise a change of working directory would start a new, empty site.
        config_directory = config.parent if config else Path()
        values = {
            name: parse_setting(name, value, config_directory)
            for name, value in file_values.items()
            if name not in overrides
        }
        values |= {name: parse_setting(name, value) for name, value in overrides.items()}
        # Clients use RGMA_DATA too, so it may be set for a different site than the file's.
        if "data" in file_values and "data" in variables and flags.get("data") is None:
            _check_same_directory(values["data"], parse_setting("data", file_values["data"], config_directory))
        # A standby that defaulted to its host name would be a separate site.
        if values.get("log") and "name" not in values:
            raise PermanentError(ErrorCode.BAD_SETTING, "setting log needs name, which all of a site's servlets share")
        return cls(**values)


def _check_same_directory(variable_path: Path, file_path: Path) -> None:
    if variable_path.resolve() != file_path.resolve():
        reason = f"RGMA_DATA is {variable_path}, but the file's data is {file_path}; unset it, or choose with --data"
        raise PermanentError(ErrorCode.BAD_SETTING, reason)


def _read_config(config: Path) -> dict[str, object]:
    try:
        return tomllib.loads(config.read_text("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        reason = f"it is not TOML: {error}; {_get_toml_advice(error.doc[error.pos : error.pos + 1])}"
    except UnicodeError:
        reason = "it is not UTF-8 text"
    except OSError as error:
        reason = error.strerror or str(error)
    raise PermanentError(ErrorCode.BAD_SETTING, f"cannot read {config}: {reason}")


def _get_toml_advice(character: str) -> str:
    """Return advice for a syntax error at `character`. The line is not quoted, because it may contain a password."""
    if not character.isascii():
        return f"retype the {unicodedata.name(character, 'character').lower()} there"
    return 'give each setting once, with text in quotes, as in replay_window = "24h"'
