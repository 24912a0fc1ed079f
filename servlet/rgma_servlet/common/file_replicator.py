"""The interface that replicates the small files which must survive the loss of the servlet's disk."""

from pathlib import Path


class FileReplicator:
    """The standalone implementation, which replicates nothing."""

    has_replicas = False

    def replicate(self, path: Path) -> None:
        """Replicate `path`. Call it when the file is complete and fsynced, and before anything depends on it."""

    def discard(self, path: Path) -> None:
        """Delete `path` and its replica."""
        path.unlink(missing_ok=True)
