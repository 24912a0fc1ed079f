"""Caches the parsed heads of requests, because a publisher sends the same few heads repeatedly."""

import msgspec

from rgma_servlet.http.messages import Request, Target

_MAX_CACHED_BYTES = 32 << 20
# For each header and query parameter, apart from its text.
_BYTES_PER_FIELD = 150
# A head with this header does not recur.
_UNIQUE_HEADER = "idempotency-key"


class ParsedHead(msgspec.Struct, gc=False):
    method: str
    target: Target
    headers: dict[str, str]
    content_length: int


class HeadCache:
    def __init__(self) -> None:
        # By the exact bytes before the empty line.
        self.heads: dict[bytes, ParsedHead] = {}
        self._size = 0

    def add_head(self, head: bytes, body: bytes, request: Request) -> None:
        """Cache `head`, if `request` consists of it and `body`, and keeps its connection alive."""
        headers = request.headers
        if _UNIQUE_HEADER in headers or not (request.is_complete and request.keeps_alive):
            return
        if request.body_chunks == [body] and "content-length" in headers:
            if self._size > _MAX_CACHED_BYTES:
                self.heads, self._size = {}, 0
            self.heads[head] = ParsedHead(request.method, request.target, headers, len(body))
            self._size += 2 * len(head) + _BYTES_PER_FIELD * (len(headers) + len(request.target.arguments))
