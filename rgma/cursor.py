"""A consumer's position in a stream, and its encoding as an opaque string."""

from collections.abc import Mapping
from typing import NamedTuple

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError


class Position(NamedTuple):
    """The next tuple to read: a log id, a record number and a row index. `epoch` is that of the preceding tuple."""

    log: int
    epoch: int
    record: int
    row: int = 0


# A stream's position at one site; or the start timestamp, if the site was unreachable when the stream was opened.
SitePosition = Position | int


class RetentionCutoff(NamedTuple):
    """The creation time of a consumer with `since`, and its table's retentions at that time, all in microseconds."""

    time: int
    history_retention: int | None
    latest_retention: int | None


# An encoded cursor lists the cutoff among the sites, under an id that no site has, so every client preserves it.
_CUTOFF_KEY = ""


class Cursor(NamedTuple):
    """A stream's position at every site.

    `origin` is the site of the last rows delivered. A site that is not listed is read from its first tuple.
    """

    origin: str
    position: Position
    # While a snapshot is being read: the id of its result, and the index of the next row.
    snapshot: tuple[str, int] | None = None
    # Set if the stream began with a snapshot: only tuples that become their key's latest are delivered.
    changes_only: bool = False
    other_positions: tuple[tuple[str, SitePosition], ...] = ()
    # Tuples that were inserted before this cutoff, and had expired by then, are skipped.
    retention_cutoff: RetentionCutoff | None = None

    @property
    def site_positions(self) -> dict[str, SitePosition]:
        return {self.origin: self.position, **dict(self.other_positions)}

    def move_to(self, origin: str, position: Position, site_positions: Mapping[str, SitePosition]) -> Cursor:
        """Return a copy that is at `position` of site `origin`, and at `site_positions` for the other sites."""
        other_positions = tuple(
            (site, site_position) for site, site_position in site_positions.items() if site != origin
        )
        return self._replace(origin=origin, position=position, other_positions=other_positions)

    def encode(self) -> str:
        site_positions = (
            {**self.site_positions, _CUTOFF_KEY: self.retention_cutoff}
            if self.retention_cutoff
            else self.site_positions
        )
        return wire.encode_opaque("cursor", [site_positions, self.snapshot, self.changes_only])

    @classmethod
    def decode(cls, text: object) -> Cursor:
        """Parse an encoded cursor. Raises `PermanentError` (`bad_cursor`) if it is invalid."""
        match wire.decode_opaque("cursor", text):
            case [dict(site_positions), None | [str(), int()] as snapshot, bool(changes_only)] if (
                site_positions.keys() - {_CUTOFF_KEY}
            ):
                cutoff = (
                    RetentionCutoff(*site_positions.pop(_CUTOFF_KEY)[:3]) if _CUTOFF_KEY in site_positions else None
                )
                (origin, position), *other_positions = (
                    (site, decode_site_position(encoded)) for site, encoded in site_positions.items()
                )
                if isinstance(position, Position):
                    snapshot = (snapshot[0], snapshot[1]) if snapshot else None
                    return cls(origin, position, snapshot, changes_only, tuple(other_positions), cutoff)
        raise PermanentError(ErrorCode.BAD_CURSOR, "this version of R-GMA does not support the cursor's format")


def decode_site_position(encoded: list[int] | int) -> SitePosition:
    return encoded if isinstance(encoded, int) else Position(*encoded)
