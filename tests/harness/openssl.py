"""Certificates from the openssl command with its default extensions, which RFC 5280's strict checks reject."""

import subprocess

from tests.harness.connect_proxy import PROXIED_HOST

_NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"


class OpenSslAuthority:
    """A CA, as `file` and as the hashed `directory`. `settings` has a server certificate that it signed."""

    def __init__(self, output_directory):
        self.directory = output_directory / "certificates"
        self.directory.mkdir(parents=True)
        self.file = self.directory / "ca.pem"
        self.settings = {"tls_certificate": output_directory / "host.pem", "tls_key": output_directory / "host.key"}
        names = f"subjectAltName=IP:127.0.0.1,IP:{PROXIED_HOST}"
        for arguments in (
            f"req -x509 {_NEW_KEY} -subj /CN=authority -keyout ca.key -out certificates/ca.pem",
            f"req {_NEW_KEY} -subj /CN=host -addext {names} -keyout host.key -out host.csr",
            "x509 -req -in host.csr -copy_extensions copy -CA certificates/ca.pem -CAkey ca.key -out host.pem",
            "rehash certificates",
        ):
            subprocess.run(["openssl", *arguments.split()], cwd=output_directory, check=True, capture_output=True)
