"""A TCP proxy that counts the bytes it forwards."""

import socket
import threading
from contextlib import suppress

from benchmarks.processes import LOOPBACK


class ByteCountingProxy:
    # The upstream servlet's port. Set later, because the servlet needs this proxy's URL to start.
    port: int

    def __init__(self) -> None:
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}"
        # Both directions, including HTTP headers.
        self.byte_count = 0
        self._lock = threading.Lock()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._proxy_connection, args=[self._listener.accept()[0]], daemon=True).start()

    def _proxy_connection(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection((LOOPBACK, self.port)) as servlet:
            response_thread = threading.Thread(target=self._forward_bytes, args=(servlet, client), daemon=True)
            response_thread.start()
            self._forward_bytes(client, servlet)
            response_thread.join()

    def _forward_bytes(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                with self._lock:  # Count before forwarding, so that a received response is fully counted.
                    self.byte_count += len(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)
