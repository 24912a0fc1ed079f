"""Tunnels for https URLs, from HTTPS_PROXY and NO_PROXY. As in curl, lower-case names take precedence."""

import os
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
lazy import base64
lazy import ipaddress

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.transport.connection import Connection

# As in curl.
_DEFAULT_PORT = 1080


class Proxy(NamedTuple):
    host: str
    port: int
    headers: dict[str, str]


def find_https_proxy(host: str) -> Proxy | None:
    """Return the proxy through which to tunnel to `host`, or None for a direct connection."""
    if not (url := _get_variable("https_proxy")) or is_proxy_bypassed(host):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or _DEFAULT_PORT
    except ValueError:
        parts = None
    if not parts or parts.scheme != "http" or not parts.hostname or " " in url or not url.isprintable():
        # The message omits the value, which may hold a password.
        reason = f"HTTPS_PROXY must have the form http://[user:password@]host:port; or add {host} to NO_PROXY"
        raise PermanentError(ErrorCode.BAD_URL, reason)
    if parts.username is None:
        return Proxy(parts.hostname, port, {})
    credentials = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    return Proxy(parts.hostname, port, {"Proxy-Authorization": f"Basic {credentials}"})


class TunnelDeniedError(Exception):
    """The proxy's policy or authentication rejected the tunnel, so a retry would fail too."""


async def open_tunnel(connection: Connection, proxy: Proxy, host: str, port: int, timeout: float) -> None:
    """Turn a connection to `proxy` into one to `host`. With TLS inside it, the proxy reads no tokens or tuples."""
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    fields = "".join(f"{name}: {value}\r\n" for name, value in proxy.headers.items())
    await connection.write(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{fields}\r\n".encode(), timeout)
    while not (status := connection.response.status):
        await connection.read(timeout)
    if status in (403, 407):
        raise TunnelDeniedError(f"the proxy returned HTTP status {status}; check HTTPS_PROXY and NO_PROXY")
    if status != 200:
        raise ConnectionError(f"the proxy returned HTTP status {status}")


def is_proxy_bypassed(host: str) -> bool:
    """Return whether `host` is loopback, or matches a domain, an address or a CIDR range in NO_PROXY."""
    patterns = _get_variable("no_proxy").lower().replace(",", " ").split()
    host = host.lower().removesuffix(".")
    if is_loopback(host) or "*" in patterns:
        return True
    if address := _parse_network(host):
        networks = filter(None, map(_parse_network, patterns))
        return any(address.network_address in network for network in networks)
    return any(f".{host}".endswith(f".{domain.strip('.')}") for domain in (*patterns, "localhost"))


def is_loopback(host: str | None) -> bool:
    return host == "localhost" or bool((address := _parse_network(host or "")) and address.is_loopback)


def _get_variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.upper(), "")


def _parse_network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
