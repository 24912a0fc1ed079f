"""Real reverse proxies on loopback: pgbouncer and nginx."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.harness.programs import require_program
from tests.harness.servlets import wait_until


class _Daemon:
    def __init__(self):
        # Not under pytest's directory, which an unprivileged user cannot enter.
        self._directory = Path(tempfile.mkdtemp(prefix="rgma-daemon-"))
        self._credentials = {}
        if os.geteuid() == 0:
            account = pwd.getpwnam("nobody")
            os.chown(self._directory, account.pw_uid, account.pw_gid)
            self._credentials = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        # A bound socket that does not listen reserves the port across restarts.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self._process = None

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def close(self):
        self.stop()
        self._reservation.close()
        shutil.rmtree(self._directory)

    def _start_process(self, command, configuration):
        self.stop()
        path, log_path = self._directory / "daemon.conf", self._directory / "daemon.log"
        path.write_text(configuration)
        with log_path.open("a") as log:
            self._process = subprocess.Popen([*command, path], cwd=self._directory, stderr=log, **self._credentials)
        wait_until(lambda: self._process.poll() is not None or self._is_listening())
        assert self._process.poll() is None, log_path.read_text()

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class PgBouncer(_Daemon):
    """pgbouncer in transaction mode. With `discards_state`, the server session is reset after each transaction."""

    def __init__(self, postgres, discards_state=True):
        program = require_program("pgbouncer", "pgbouncer")
        super().__init__()
        self._postgres_port = postgres.port
        configuration = f"""
[databases]
* = host=127.0.0.1 port={postgres.port} user=rgma
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {self.port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_reset_query_always = {discards_state:d}
"""
        self._start_process([program], configuration)

    def get_url(self, direct_url):
        return direct_url.replace(f":{self._postgres_port}/", f":{self.port}/")


class Nginx(_Daemon):
    def __init__(self, upstream_url, max_body_size):
        self._program = require_program("nginx", "nginx-light")
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self._upstream_url = upstream_url
        self.restart(max_body_size)

    def restart(self, max_body_size):
        modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        configuration = f"""
            daemon off;
            master_process off;
            pid nginx.pid;
            events {{}}
            http {{
                access_log off;
                {" ".join(f"{module}_temp_path {module};" for module in modules)}
                server {{
                    listen 127.0.0.1:{self.port};
                    client_max_body_size {max_body_size};
                    location / {{ proxy_pass {self._upstream_url}; }}
                }}
            }}
        """
        self._start_process([self._program, "-p", self._directory, "-e", "stderr", "-c"], configuration)
