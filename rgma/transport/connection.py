"""One HTTP connection, on a non-blocking socket. Failures raise `OSError`, and timeouts are in seconds."""

import errno
import os
import select
import socket
import ssl
from contextlib import suppress
from typing import Self

from rgma.runtime.interface import Runtime
from rgma.transport.response import ResponseParser

_READ_BYTES = 256 << 10
# Receive buffers that are not in use. `recv` would map new memory for each call, and pay a fault for each page of it.
_free_buffers: list[memoryview] = []


class Connection:
    def __init__(self, sock: socket.socket, runtime: Runtime) -> None:
        self.response = ResponseParser()
        self._runtime = runtime
        self._pid = os.getpid()
        self._socket = sock
        self._poller = runtime.create_poller(sock)
        self._idle_poll = select.poll()
        self._idle_poll.register(sock, select.POLLIN)

    @classmethod
    async def open(cls, host: str, port: int, runtime: Runtime, timeout: float) -> Self:
        """Connect to the first address of `host` that accepts within `timeout`."""
        *other_addresses, last_address = await runtime.resolve_host(host, port)
        for family, *_, address in other_addresses:
            with suppress(OSError):
                return await cls._connect(family, address, runtime, timeout)
        return await cls._connect(last_address[0], last_address[-1], runtime, timeout)

    @classmethod
    async def _connect(cls, family: int, address: tuple[object, ...], runtime: Runtime, timeout: float) -> Self:
        connection = cls(sock := socket.socket(family), runtime)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (error_number := sock.connect_ex(address)) == errno.EINPROGRESS:
                await connection._poller.wait_writable(timeout)
                error_number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if error_number:
                raise OSError(error_number, os.strerror(error_number))
        except BaseException:
            connection.close()
            raise
        return connection

    async def start_tls(self, context: ssl.SSLContext, host: str, timeout: float) -> bytes:
        """Perform the TLS handshake, and return the server's DER-encoded certificate."""
        self._poller.close()
        self._socket = sock = context.wrap_socket(self._socket, server_hostname=host, do_handshake_on_connect=False)
        self._poller = self._runtime.create_poller(sock)
        self.response = ResponseParser()  # The response to CONNECT has no end.
        while True:
            try:
                sock.do_handshake()
                return sock.getpeercert(binary_form=True) or b""
            except ssl.SSLWantReadError:
                await self._poller.wait_readable(timeout)
            except ssl.SSLWantWriteError:
                await self._poller.wait_writable(timeout)

    async def write(self, data: bytes | memoryview, timeout: float) -> None:
        while True:
            try:
                if (sent_bytes := self._socket.send(data)) == len(data):
                    return
                data = memoryview(data)[sent_bytes:]
            except BlockingIOError, ssl.SSLWantWriteError:
                await self._poller.wait_writable(timeout)
            except ssl.SSLWantReadError:
                await self._poller.wait_readable(timeout)

    async def read(self, timeout: float) -> None:
        """Wait for more of the response, and feed it to `response`. Cancellation loses no data."""
        # OpenSSL buffers nothing that the poller would miss, because a TLS record is smaller than each read.
        await self._poller.wait_readable(timeout)
        try:
            buffer = _free_buffers.pop()
        except IndexError:
            buffer = memoryview(bytearray(_READ_BYTES))
        try:
            self.response.feed(buffer[: self._socket.recv_into(buffer)])
        except BlockingIOError, ssl.SSLWantReadError:
            pass
        except ssl.SSLWantWriteError:
            await self._poller.wait_writable(timeout)
        finally:
            _free_buffers.append(buffer)

    def is_closed_by_peer(self) -> bool:
        """An idle connection is readable only if the peer has closed it."""
        return bool(self._idle_poll.poll(0))

    def interrupt(self) -> None:
        """Make a waiting read or write fail. Thread-safe. Closing the socket would not wake the waiter."""
        if self._pid == os.getpid():  # In a forked child, shutdown() would also end the parent's connection.
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._poller.close()
        self._socket.close()
        self.response.chunks.clear()  # The parser is in a reference cycle, so it outlives the connection.
