"""A certificate authority for tests."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class CertificateAuthority:
    def __init__(self, directory):
        directory.mkdir(exist_ok=True)
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca_file = directory / "ca.pem"
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = self._sign_certificate("authority", self._key, x509.BasicConstraints(True, None), usage)
        self.ca_file.write_bytes(certificate)

    def issue_certificate(self, name, password=None):
        """Issue a certificate for the host name or IP address `name`, and return the servlet settings that use it."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)
        settings = {"tls_certificate": self._directory / f"{name}.pem", "tls_key": self._directory / f"{name}.key"}
        certificate = self._sign_certificate(name, key, x509.SubjectAlternativeName([subject]))
        settings["tls_certificate"].write_bytes(certificate)
        encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        key_format = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, encryption
        settings["tls_key"].write_bytes(key.private_bytes(*key_format))
        return settings

    def _sign_certificate(self, name, key, *extensions):
        def build_name(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now, day = datetime.now(UTC), timedelta(1)
        builder = x509.CertificateBuilder(
            build_name("authority"),
            build_name(name),
            key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + day,
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
