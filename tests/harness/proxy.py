"""A TCP proxy in front of a servlet, which drops connections on command."""

import socket
import threading
from collections import deque
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        # None while there is no servlet.
        self.port = port
        # If set, new connections are closed immediately.
        self.is_down = False
        # While this event is clear, responses are blocked, as if the server hung.
        self.responses_enabled = threading.Event()
        self.responses_enabled.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()  # Guards _clients and _byte_limits.
        self._clients = set()
        self._byte_limits = deque()
        # If set to a bytearray, it records everything that clients send.
        self.requests = None
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def disconnect_after(self, *byte_counts):
        """For each count in turn, forward that many response bytes and disconnect. 0 drops a complete response."""
        self._byte_limits.extend(byte_counts)

    @property
    def pending_disconnects(self):
        return len(self._byte_limits)

    def disconnect_all(self):
        """Drop all client connections, and return their number."""
        with self._lock:
            _shut_down(*self._clients)
            return len(self._clients)

    def close(self):
        self.responses_enabled.set()
        _shut_down(self._listener)
        self._listener.close()
        self.disconnect_all()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_client, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve_client(self, client):
        if (port := self.port) is None or self.is_down:
            client.close()
            return
        # Closed only after both directions have stopped, or a thread might use a descriptor that has been reused.
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as servlet:
            with self._lock:
                self._clients.add(client)
            response_thread = threading.Thread(
                target=forward_bytes, args=(servlet, client, self._limit_response), daemon=True
            )
            response_thread.start()
            forward_bytes(client, servlet, self._record_request)
            response_thread.join()
            with self._lock:
                self._clients.remove(client)

    def _record_request(self, data):
        if self.requests is not None:
            self.requests += data
        return len(data)

    def _limit_response(self, data):
        self.responses_enabled.wait()
        size = len(data)
        with self._lock:
            if self._byte_limits:
                if self._byte_limits[0] < size:
                    return self._byte_limits.popleft()
                self._byte_limits[0] -= size
            return size


def forward_bytes(source, target, get_allowed_size):
    """Copy from `source` to `target`. Shut both down when `get_allowed_size(data)` is less than `len(data)`."""
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            allowed_size = get_allowed_size(data)
            target.sendall(data[:allowed_size])
            if allowed_size < len(data):
                break
    _shut_down(source, target)


def _shut_down(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
