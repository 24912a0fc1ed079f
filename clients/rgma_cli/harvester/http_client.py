"""The harvester's HTTP client: requests follows the redirects, and urllib3 retries until a deadline."""

import contextlib
import os
import time
from typing import Any, Self

import requests
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError, InvalidHeader

from rgma import PermanentError, TemporaryError
from rgma.credentials import is_printable_ascii
from rgma.error_codes import ErrorCode
from rgma_cli.messages import print_message
from rgma_servlet.common.http_session import create_session, describe_request_error

_AUTHORIZATION_VARIABLE = "RGMA_HARVEST_AUTHORIZATION"
_REQUEST_TIMEOUT_SECONDS = 120.0
_RETRYABLE_STATUSES = frozenset([408, 429, *range(500, 600)])
_BACKOFF_FACTOR_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 3.0
# urllib3 recurses for each retry, so a long timeout is divided into about this many delays.
_MAX_RETRY_COUNT = 200
_FAILURE_PREFIX = "the request to the service failed"


class _DeadlineRetry(Retry):
    """A retry policy that ends `timeout` seconds after the first failure. `Retry` itself can only count attempts."""

    timeout = 0.0
    _deadline = 0.0

    def new(self, **changes: Any) -> Self:
        retry = super().new(**changes)
        retry.timeout = self.timeout
        retry._deadline = self._deadline if self.history else time.monotonic() + self.timeout
        return retry

    def is_exhausted(self) -> bool:
        return time.monotonic() >= self._deadline

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        """Wait for the back-off delay or for Retry-After, whichever is longer, but not beyond the deadline."""
        if len(self.history) == 1:
            error = self.history[0].error
            cause = describe_request_error(error) if error else f"HTTP {self.history[0].status}"
            print_message(f"{_FAILURE_PREFIX}: {cause}; retrying")
        delay = self.get_backoff_time()
        if response:
            with contextlib.suppress(InvalidHeader):
                delay = max(delay, self.get_retry_after(response) or 0)
        time.sleep(max(min(delay, self._deadline - time.monotonic()), 0))


class ServiceClient:
    """Sends GET requests to a harvested service, and retries each for `retry_timeout` seconds."""

    def __init__(self, retry_timeout: float) -> None:
        self._retry = _DeadlineRetry(
            total=None,
            status_forcelist=_RETRYABLE_STATUSES,
            raise_on_status=False,
            backoff_factor=_BACKOFF_FACTOR_SECONDS,
            backoff_jitter=_BACKOFF_FACTOR_SECONDS,
            backoff_max=max(_MAX_BACKOFF_SECONDS, retry_timeout / _MAX_RETRY_COUNT),
        )
        self._retry.timeout = retry_timeout
        self._session = create_session(self._retry)
        self._session.headers["Accept"] = "application/json, application/xml"
        if authorization := os.environ.get(_AUTHORIZATION_VARIABLE, "").strip():
            # requests would quote an invalid value in its error.
            if not is_printable_ascii(authorization):
                reason = f"{_AUTHORIZATION_VARIABLE} must contain only printable ASCII characters"
                raise PermanentError(ErrorCode.BAD_SOURCE, reason)
            # requests removes this header on a redirect to another host or port, or from https to http.
            self._session.headers["Authorization"] = authorization

    def fetch_body(self, url: str) -> bytes:
        """Return the body of the response from `url`.

        Raises `PermanentError` (`bad_source`) if the service rejects the request, or if a URL or a redirect is invalid.
        Raises `TemporaryError` (`unreachable`) if the request still fails after `retry_timeout`.
        """
        try:
            return self._fetch_complete_body(url)
        except (ValueError, requests.TooManyRedirects) as error:
            raise PermanentError(ErrorCode.BAD_SOURCE, f"{_FAILURE_PREFIX}: {describe_request_error(error)}") from None
        except (requests.RequestException, HTTPError) as error:
            raise TemporaryError(ErrorCode.UNREACHABLE, f"{_FAILURE_PREFIX}: {describe_request_error(error)}") from None

    def _fetch_complete_body(self, url: str) -> bytes:
        """The session's retries end with the response headers, so apply the same policy to an interrupted body."""
        retry = self._retry
        while True:
            with self._session.get(url, timeout=_REQUEST_TIMEOUT_SECONDS, stream=True) as response:
                _check_status(response)
                try:
                    return response.content
                except requests.RequestException as error:
                    retry = retry.increment(error=error)
            retry.sleep()


def _check_status(response: requests.Response) -> None:
    cause = f"HTTP {response.status_code} {response.reason}"
    if response.status_code in _RETRYABLE_STATUSES:
        raise TemporaryError(ErrorCode.UNREACHABLE, f"{_FAILURE_PREFIX}: {cause}")
    if response.status_code >= 300:
        raise PermanentError(ErrorCode.BAD_SOURCE, f"the service rejected the request: {cause}")
