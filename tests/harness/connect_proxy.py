"""An HTTP proxy on loopback, which tunnels every CONNECT request to the same port on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.harness.proxy import forward_bytes

# Not a loopback address, so clients proxy it. A direct connection still stays on this host, without a DNS query.
PROXIED_HOST = "0.0.0.0"


class ConnectProxy(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200
        # The target and the headers of each request.
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def targets(self):
        return {target for target, _ in self.requests}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers))
        self.send_response(self.server.status)
        self.end_headers()
        if self.server.status == 200:
            with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as upstream:
                response_thread = threading.Thread(
                    target=forward_bytes, args=(upstream, self.connection, len), daemon=True
                )
                response_thread.start()
                forward_bytes(self.connection, upstream, len)
                response_thread.join()

    def log_message(self, *_):
        pass
