"""A Bloom filter of the series in the deduplication index. It spares nearly every new key a database query."""

from collections.abc import Collection

_BIT_COUNT = 1 << 26


class SeriesFilter:
    """With a million series, its false positive rate is 1.5%. Only `may_contain` is thread-safe."""

    def __init__(self) -> None:
        self._bits = bytearray(_BIT_COUNT // 8)
        # A series counts each time that it is added.
        self.added_count = 0

    def add_series(self, all_series: Collection[bytes]) -> None:
        self.added_count += len(all_series)
        for series in all_series:
            index, bit = divmod(hash(series) % _BIT_COUNT, 8)
            self._bits[index] |= 1 << bit

    def may_contain(self, series: bytes) -> bool:
        index, bit = divmod(hash(series) % _BIT_COUNT, 8)
        return bool(self._bits[index] >> bit & 1)
