"""Loads and validates the servlet's TLS certificate and key."""

import re
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.transport.tls import compute_fingerprint

_FIRST_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


class Certificate(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str
    # Subject alternative names: DNS names and IP addresses.
    hosts: list[str]

    def select_host(self, host: str) -> str:
        """Return `host` if the certificate covers it, or else the certificate's first non-wildcard name, if any.

        Clients would reject a host that the certificate does not cover.
        """
        lowercase_host = host.lower()
        if {lowercase_host, f"*.{lowercase_host.partition('.')[2]}"} & {*self.hosts}:
            return host
        return next((certified_host for certified_host in self.hosts if "*" not in certified_host), host)


def load_certificate(certificate_path: Path, key_path: Path) -> Certificate:
    """Load a PEM certificate and check it against its key. Raises `PermanentError` (`bad_setting`) on failure."""

    def build_error(cause: str) -> PermanentError:
        reason = f"cannot use tls_certificate {certificate_path} with tls_key {key_path}: {cause}"
        return PermanentError(ErrorCode.BAD_SETTING, reason)

    def reject_password() -> str:  # Otherwise OpenSSL would prompt on the terminal.
        raise build_error("the key has a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate_path, key_path, reject_password)
        leaf_pem = _FIRST_CERTIFICATE.findall(certificate_path.read_text("ascii", "replace"))[0]
    except ssl.SSLError, IndexError:
        raise build_error("they are not a certificate and its key, in PEM") from None
    except OSError as error:
        raise build_error(str(error.strerror)) from None
    der_bytes = ssl.PEM_cert_to_DER_cert(leaf_pem)
    return Certificate(context, compute_fingerprint(der_bytes), _read_subject_alt_names(der_bytes))


def _read_subject_alt_names(der_bytes: bytes) -> list[str]:
    try:
        extensions = x509.load_der_x509_certificate(der_bytes).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except ValueError, x509.ExtensionNotFound:
        return []
    return [str(name.value).lower() for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]
