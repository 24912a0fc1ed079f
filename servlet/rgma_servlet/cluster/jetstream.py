"""JetStream streams as single-writer sequences of numbered messages. nats-py runs on a dedicated event-loop thread."""

import asyncio
import base64
import logging
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec
from nats import errors
from nats.aio.client import Client

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.transport.tls import create_tls_context
from rgma_servlet.cluster import versions

log = logging.getLogger(__name__)

REPLICA_COUNT = 3
# A leader election takes up to 9 seconds, and several can occur in succession.
RETRY_TIMEOUT_SECONDS = 30.0
_REPLY_TIMEOUT_SECONDS = 2.0
_RETRY_DELAY_SECONDS = 0.1
_MAX_MESSAGE_BYTES = 1 << 20
# A message's headers count towards the server's max_payload.
_HEADER_RESERVE_BYTES = 256
# A server disconnects a client that has 64 MB of pending replies, and lease renewals queue behind read replies.
_MAX_CONCURRENT_READS = 8
# An older server replays a recent purge after a restart, and then purges the whole stream; see docs/durability.md.
_MIN_SAFE_PURGE_VERSION = (2, 10)
_MAX_DELETIONS_PER_STEP = 256
_DISCONNECT_ERRORS = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError, ssl.SSLEOFError)
# JetStream API error codes.
_NO_PEERS, _NO_MESSAGE, _NO_STREAM, _NOT_CLUSTERED = 10005, 10037, 10059, 10074


class SequenceConflictError(Exception):
    """Another message already has the requested sequence number."""


class MessagePurgedError(Exception):
    """The requested message has been purged, or its stream has been deleted."""


class _RetryableError(Exception):
    """A transient failure. `code` is the JetStream API error code, if there is one."""

    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code


class StreamState(NamedTuple):
    first_sequence: int
    last_sequence: int
    description: str


class JetStream:
    """A blocking, thread-safe client of a JetStream cluster, which retries transient failures."""

    def __init__(self, urls: Sequence[str], ca_file: Path | None) -> None:
        # nats-py neither percent-decodes a URL's password nor uses it for the servers that it discovers.
        parsed_urls = list(map(urlsplit, urls))
        self._urls = [f"{url.scheme}://{url.netloc.rpartition('@')[2]}" for url in parsed_urls]
        credentials_url = next((url for url in parsed_urls if url.username), parsed_urls[0])
        self._user = credentials_url.username and unquote(credentials_url.username)
        self._password = credentials_url.password and unquote(credentials_url.password)
        # nats-py requires TLS if it has a context.
        uses_tls = ca_file or any(url.scheme == "tls" for url in parsed_urls)
        self._tls_context = create_tls_context(ca_file) if uses_tls else None
        self._client = Client()
        self._connect_task: asyncio.Task[None] | None = None
        self._connection_error = "no server responds"
        self._max_retry_timeout = RETRY_TIMEOUT_SECONDS
        self._read_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="jetstream", daemon=True)
        self._thread.start()

    @property
    def max_message_size(self) -> int:
        return min(self._client.max_payload, _MAX_MESSAGE_BYTES) - _HEADER_RESERVE_BYTES

    @property
    def can_purge_safely(self) -> bool:
        version = self._client.connected_server_version
        return self._client.is_connected and (version.major, version.minor) >= _MIN_SAFE_PURGE_VERSION

    def check_all_versions(self) -> None:
        """Connect, and check each reachable server that the URLs name or the cluster announces."""

        async def check_servers() -> None:
            await self._ensure_connected()
            await asyncio.gather(*(versions.check_server(url.hostname, url.port) for url in self._client.servers))

        self.run_with_retry(check_servers)

    def check_connected_version(self) -> None:
        """A rolling upgrade ends with a connection to an upgraded server, so this detects one without a probe."""
        if url := self._client.connected_url:
            version = self._client.connected_server_version
            versions.check_version(url.netloc, f"{version.major}.{version.minor}.{version.patch}")

    def list_subjects(self, prefix: str) -> set[str]:
        """Return the subjects under `prefix` that have a stream."""
        return {name.replace("_", ".") for name in self.list_streams("STREAM.NAMES", prefix)}

    def list_streams(self, action: str, prefix: str) -> list[Any]:
        """Return all pages of the listing API `action` for the streams whose subjects are under `prefix`."""
        streams: list[Any] = []
        while True:
            page = self.call_api(action, subject=f"{prefix}.>", offset=len(streams))
            streams += page["streams"] or []
            if len(streams) >= page["total"] or not page["streams"]:
                return streams

    def call_api(self, action: str, retry_timeout: float = RETRY_TIMEOUT_SECONDS, /, **fields: object) -> Any:
        """Call the JetStream API `action` with `fields`, retrying for `retry_timeout` seconds."""
        return self.run_with_retry(lambda: self.send_api_request(action, **fields), retry_timeout)

    def run_with_retry[T](
        self, operation: Callable[[], Awaitable[T]], retry_timeout: float = RETRY_TIMEOUT_SECONDS
    ) -> T:
        """Run `operation` on the event loop, and retry transient failures for `retry_timeout` seconds.

        Raises `TemporaryError` (`disk_error`) at the timeout, and `bad_setting` if the server is not clustered.
        """
        return self._run_coroutine(self._retry_operation(operation, retry_timeout))

    def start_with_retry[T](self, operation: Callable[[], Awaitable[T]]) -> Future[T]:
        """As `run_with_retry`, but return at once."""
        return self._start_coroutine(self._retry_operation(operation, RETRY_TIMEOUT_SECONDS))

    def run_steps_in_background(self, step: Callable[[], Awaitable[bool]]) -> Future[None]:
        """Repeat `step` until it returns True, or until one step fails for `RETRY_TIMEOUT_SECONDS`."""

        async def run_steps() -> None:
            with suppress(TemporaryError):
                while not await self._retry_operation(step, RETRY_TIMEOUT_SECONDS):
                    pass

        return asyncio.run_coroutine_threadsafe(run_steps(), self._loop)

    def map_with_retry[T](self, read: Callable[[int], Awaitable[T]], numbers: Iterable[int]) -> list[T]:
        """Call `read` for each of `numbers`, `_MAX_CONCURRENT_READS` at a time. Each call is retried separately."""

        async def read_with_limit(number: int) -> T:
            async with self._read_semaphore:
                return await read(number)

        async def read_all() -> list[T]:
            tasks = [
                asyncio.create_task(self._retry_operation(partial(read_with_limit, number), RETRY_TIMEOUT_SECONDS))
                for number in numbers
            ]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return self._run_coroutine(read_all())

    async def send_api_request(self, action: str, /, **fields: object) -> Any:
        return await self.send_request(f"$JS.API.{action}", msgspec.json.encode(fields) if fields else b"")

    async def send_request(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> Any:
        await self._ensure_connected()
        try:
            message = await self._client.request(subject, data, _REPLY_TIMEOUT_SECONDS, headers=headers)
            reply = msgspec.json.decode(message.data)
        except errors.NoRespondersError:
            raise _RetryableError("the cluster or stream has no leader, or JetStream is not enabled") from None
        except (errors.Error, OSError) as error:
            raise _RetryableError(str(error)) from None
        if api_error := reply.get("error"):
            raise _RetryableError(api_error["description"], api_error.get("err_code"))
        return reply

    def disable_retries(self) -> None:
        """Make operations fail at their first error, so that a shutdown does not wait for a leader election."""
        self._max_retry_timeout = 0

    def close(self) -> None:
        self.disable_retries()
        self._run_coroutine(self._disconnect())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._start_coroutine(coroutine).result()

    def _start_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            coroutine.close()
            raise TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _retry_operation[T](self, operation: Callable[[], Awaitable[T]], retry_timeout: float) -> T:
        start_time = time.monotonic()
        while True:
            try:
                return await operation()
            except _RetryableError as error:
                if error.code == _NOT_CLUSTERED:
                    reason = f"setting log names a standalone NATS server; at least {REPLICA_COUNT} are required"
                    raise PermanentError(ErrorCode.BAD_SETTING, reason) from None
                if time.monotonic() - start_time >= min(retry_timeout, self._max_retry_timeout):
                    hint = f" (a log needs {REPLICA_COUNT} servers with free space)" if error.code == _NO_PEERS else ""
                    reason = f"the servlet cannot use its JetStream cluster: {error}{hint}"
                    raise TemporaryError(ErrorCode.DISK_ERROR, reason) from None
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _ensure_connected(self) -> None:
        """nats-py reconnects automatically, except after a server error such as a rejected password."""
        if self._client.is_connected:
            return
        if self._connect_task is None or (self._connect_task.done() and not self._client.is_reconnecting):
            self._connect_task = asyncio.create_task(self._connect())
        await asyncio.wait([self._connect_task], timeout=_REPLY_TIMEOUT_SECONDS)
        if not self._client.is_connected:
            raise _RetryableError(self._connection_error)

    async def _connect(self) -> None:
        self._client = Client()
        try:
            await self._client.connect(
                self._urls,
                error_cb=self._record_error,
                name="rgma",
                tls=self._tls_context,
                user=self._user,
                password=self._password,
                reconnect_time_wait=1,
                max_reconnect_attempts=-1,
                ping_interval=1,
                max_outstanding_pings=3,
                pending_size=0,  # No buffering: a message that cannot be sent now must not be delivered later.
            )
        except (errors.Error, OSError) as error:
            await self._record_error(error)

    async def _record_error(self, error: Exception) -> None:
        self._connection_error = str(error) or "no server responds"
        if isinstance(error, _DISCONNECT_ERRORS) and not self._client.is_connected:
            # With TLS, the server's error message can be lost when it closes the connection.
            self._connection_error = "a server closed the connection; check the user or password"
        log.debug("NATS: %s", self._connection_error)

    async def _disconnect(self) -> None:
        if self._connect_task:
            self._connect_task.cancel()
        with suppress(errors.Error, OSError):
            await asyncio.wait_for(self._client.close(), _REPLY_TIMEOUT_SECONDS)
        for task in (pending_tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)


class Stream:
    """One stream. All requests go to its leader, because other replicas can lag."""

    def __init__(self, jetstream: JetStream, subject: str) -> None:
        self._jetstream = jetstream
        self._subject = subject
        self.name = subject.replace(".", "_")
        # Whether the last append was sent but not acknowledged, so that it may or may not be stored.
        self._is_in_doubt = False
        self._deletion_future: Future[None] | None = None
        self._first_retained_sequence = 0

    def ensure_exists(self, description: str = "", max_message_count: int = -1) -> StreamState:
        """Create the stream if it does not exist, and return its state. A `max_message_count` of -1 means no limit."""

        async def fetch_or_create() -> StreamState:
            try:
                return await self._fetch_state()
            except _RetryableError as error:
                if error.code != _NO_STREAM:
                    raise
            config = {
                "name": self.name,
                "description": description,
                "subjects": [self._subject],
                "num_replicas": REPLICA_COUNT,
                "storage": "file",
                "max_msgs": max_message_count,
            }
            await self._jetstream.send_api_request(f"STREAM.CREATE.{self.name}", **config)
            return await self._fetch_state()

        return self._jetstream.run_with_retry(fetch_or_create)

    def read_last(self, retry_timeout: float = RETRY_TIMEOUT_SECONDS) -> tuple[int, bytes | None]:
        """Return the sequence number and data of the last message, or (0, None) if the stream has never had one."""

        async def fetch_last() -> tuple[int, bytes | None]:
            last_sequence = (await self._fetch_state()).last_sequence
            try:
                return last_sequence, await self._fetch_message(last_sequence) if last_sequence else None
            except MessagePurgedError:
                raise _RetryableError(f"the last message of {self.name} is missing") from None

        return self._jetstream.run_with_retry(fetch_last, retry_timeout)

    def read(self, sequences: Iterable[int]) -> list[bytes]:
        """Return the data of the messages `sequences`. Raises `MessagePurgedError` if one has been purged."""
        return self._jetstream.map_with_retry(self._fetch_message, sequences)

    def append(self, sequence: int, data: bytes, retry_timeout: float = RETRY_TIMEOUT_SECONDS) -> None:
        """Store `data` as message `sequence`, and return when a majority of replicas has it.

        Raises `SequenceConflictError` if another message has that number. After a `TemporaryError`, the next call must
        have the same arguments.
        """
        self._jetstream.run_with_retry(lambda: self._append(sequence, data), retry_timeout)

    def start_append(self, sequence: int, data: bytes) -> Future[None]:
        """As `append`, but return at once. The future must be done before the next append."""
        return self._jetstream.start_with_retry(lambda: self._append(sequence, data))

    def purge_before(self, sequence: int, description: str) -> None:
        """Delete the messages before `sequence`, oldest first and possibly in the background.

        `description` distinguishes this stream from a later one with the same name.
        """
        if self._jetstream.can_purge_safely:
            self._jetstream.call_api(f"STREAM.PURGE.{self.name}", seq=sequence)
            return
        self._first_retained_sequence, step = sequence, partial(self._delete_oldest, description)
        if (self._deletion_future is None or self._deletion_future.done()) and not self._jetstream.run_with_retry(step):
            self._deletion_future = self._jetstream.run_steps_in_background(step)

    def delete(self) -> None:
        async def delete_if_exists() -> None:
            try:
                await self._jetstream.send_api_request(f"STREAM.DELETE.{self.name}")
            except _RetryableError as error:
                if error.code != _NO_STREAM:
                    raise

        self._jetstream.run_with_retry(delete_if_exists)

    async def _delete_oldest(self, description: str) -> bool:
        """Delete one batch of messages, and return whether none remain to delete.

        Deleting in order leaves no gap in the stream.
        """
        if (state := await self._fetch_state()).description != description:
            return True
        stop = min(self._first_retained_sequence, state.first_sequence + _MAX_DELETIONS_PER_STEP)
        for sequence in range(state.first_sequence, stop):
            await self._jetstream.send_api_request(f"STREAM.MSG.DELETE.{self.name}", seq=sequence, no_erase=True)
        return stop == self._first_retained_sequence

    async def _append(self, sequence: int, data: bytes) -> None:
        # The expected sequence number replaces JetStream's duplicate window, and has no time limit. An in-doubt message
        # is looked up before it is resent, because replicas of older servers can diverge after rejecting a message.
        if self._is_in_doubt and await self._is_stored(sequence, data):
            return
        self._is_in_doubt = True
        headers = {"Nats-Expected-Last-Sequence": str(sequence - 1)}
        acknowledgement = await self._jetstream.send_request(self._subject, data, headers)
        if acknowledgement["seq"] != sequence:
            raise SequenceConflictError
        self._is_in_doubt = False

    async def _is_stored(self, sequence: int, data: bytes) -> bool:
        if (last_sequence := (await self._fetch_state()).last_sequence) < sequence - 1:
            raise _RetryableError(f"{self.name} has lost acknowledged messages after sequence {last_sequence}")
        if last_sequence < sequence:
            return False
        with suppress(MessagePurgedError):
            if await self._fetch_message(sequence) == data:
                self._is_in_doubt = False
                return True
        raise SequenceConflictError

    async def _fetch_state(self) -> StreamState:
        info = await self._jetstream.send_api_request(f"STREAM.INFO.{self.name}")
        if not info.get("cluster", {}).get("leader"):
            raise _RetryableError(f"{self.name} has no leader")
        return StreamState(info["state"]["first_seq"], info["state"]["last_seq"], info["config"].get("description", ""))

    async def _fetch_message(self, sequence: int) -> bytes:
        try:
            reply = await self._jetstream.send_api_request(f"STREAM.MSG.GET.{self.name}", seq=sequence)
        except _RetryableError as error:
            is_purged = error.code == _NO_MESSAGE and (await self._fetch_state()).first_sequence > sequence
            if is_purged or error.code == _NO_STREAM:
                raise MessagePurgedError from None
            raise
        return base64.b64decode(reply["message"]["data"])
