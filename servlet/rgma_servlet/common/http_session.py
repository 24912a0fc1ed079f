"""A requests session for services other than servlets, with the library's rules for certificates and proxy bypass."""

import ssl
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.exceptions import InvalidProxyURL
from requests.utils import get_environ_proxies
from urllib3 import Retry

from rgma.credentials import redact_secrets
from rgma.transport.proxies import is_proxy_bypassed
from rgma.transport.tls import create_tls_context


def create_session(retry: Retry | int = 0) -> requests.Session:
    """Return a session with the retry policy `retry`. It ignores ~/.netrc, REQUESTS_CA_BUNDLE and cookies."""
    session, adapter = requests.Session(), _ServiceAdapter(max_retries=retry)
    session.trust_env = False
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


def describe_request_error(error: BaseException) -> str:
    """Return the root cause of `error`. The exceptions that wrap it quote the URL, whose query may hold a secret."""
    if cause := error.__cause__ or next((arg for arg in error.args if isinstance(arg, BaseException)), None):
        return describe_request_error(cause)
    return redact_secrets(str(error)) or type(error).__name__


class _ServiceAdapter(HTTPAdapter):
    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        """Select the proxy here, because a redirect may lead to a host with a different rule."""
        options["proxies"] = _select_proxies(str(request.url))
        # Cookies are not bound to a port or a scheme, so a redirect could disclose one.
        request.headers.pop("Cookie", None)
        return super().send(request, *args, **options)

    def get_connection_with_tls_context(
        self, request: requests.PreparedRequest, verify: Any, proxies: Any = None, cert: Any = None
    ) -> Any:
        try:
            return super().get_connection_with_tls_context(request, verify, proxies, cert)
        except ValueError:
            if not proxies:
                raise
            # The original message may quote the proxy's password.
            (scheme,) = proxies
            raise InvalidProxyURL(f"{scheme}_proxy must have the form http://[user:password@]host:port") from None

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> tuple[Any, Any]:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(request, verify, cert)
        tls_options = {"ssl_context": self._tls_context} if host_parameters["scheme"] == "https" else {}
        return host_parameters, {**pool_options, **tls_options}

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Leave verification to `_tls_context`. The base method would add certifi's CAs to it."""

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return create_tls_context(None)


def _select_proxies(url: str) -> dict[str, str]:
    """Return the proxy for `url`, if any, by scheme. requests alone would proxy loopback, and use ALL_PROXY."""
    url_parts = urlsplit(url)
    if is_proxy_bypassed(url_parts.hostname or "") or not (proxy := get_environ_proxies(url).get(url_parts.scheme)):
        return {}
    return {url_parts.scheme: proxy if "://" in proxy else f"http://{proxy}"}
