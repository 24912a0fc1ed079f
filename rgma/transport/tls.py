"""TLS contexts and certificate verification, which cannot be disabled."""

import hashlib
import os
import re
import ssl
from functools import cached_property

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")


def compute_fingerprint(certificate: bytes) -> str:
    """Return the SHA-256 hex digest of a DER-encoded certificate."""
    return hashlib.sha256(certificate).hexdigest()


def create_tls_context(ca_path: str | os.PathLike[str] | None) -> ssl.SSLContext:
    """Trust the CAs in `ca_path`, a PEM file or a hashed directory; or with None the system's."""
    try:
        if ca_path and os.path.isdir(ca_path):
            if not any(map(_HASHED_NAME.fullmatch, os.listdir(ca_path))):
                reason = f"the CA directory {ca_path} has no certificate with a hashed name; run `openssl rehash` on it"
                raise PermanentError(ErrorCode.BAD_CERTIFICATE, reason)
            context = ssl.create_default_context(capath=ca_path)
        else:
            context = ssl.create_default_context(cafile=ca_path)
    except OSError as error:
        cause = "it contains no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise PermanentError(ErrorCode.BAD_CERTIFICATE, f"cannot use the CA file {ca_path}: {cause}") from None
    # As in curl and psql. Strict mode rejects a CA without keyUsage, such as one from `openssl req -x509`.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def check_fingerprint(certificate: bytes, pinned_fingerprint: str | None, url: str) -> None:
    """Raise `PermanentError` (`bad_certificate`) if a fingerprint is pinned, and is not that of `certificate`."""
    if pinned_fingerprint and compute_fingerprint(certificate) != pinned_fingerprint:
        raise PermanentError(ErrorCode.BAD_CERTIFICATE, f"{url} has a different certificate from the local servlet")


class TlsConnector:
    """Provides the TLS contexts of connections that trust the CAs in `ca_file`, or the system's if it is None."""

    def __init__(self, ca_file: str | os.PathLike[str] | None) -> None:
        self._ca_file = ca_file and os.path.abspath(os.path.expanduser(ca_file))

    def get_context(self, pinned_fingerprint: str | None) -> ssl.SSLContext:
        """With a pinned fingerprint, the context verifies nothing, and the caller must call `check_fingerprint`."""
        return self._pinned_context if pinned_fingerprint else self._verifying_context

    @cached_property
    def _verifying_context(self) -> ssl.SSLContext:
        return create_tls_context(self._ca_file)

    @cached_property
    def _pinned_context(self) -> ssl.SSLContext:
        # For the local servlet. Host name verification would fail, because a certificate rarely names loopback.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
