"""Detects a NATS server whose replicas keep lagging.

The site still serves, but would not survive the loss of another server.
"""

from collections import Counter

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.cluster.jetstream import JetStream

# A replica is often briefly not current while a message is in transit.
_LAGGING_CHECK_THRESHOLD = 3


class ReplicaMonitor:
    def __init__(self, jetstream: JetStream, site_id: str) -> None:
        self._jetstream = jetstream
        self._prefix = f"rgma.{site_id}"
        # By server and stream: the number of consecutive checks in which the replica lagged.
        self._lagging_counts: Counter[tuple[str, str]] = Counter()

    def check_replicas(self) -> None:
        """Raise `TemporaryError` if a replica has lagged in `_LAGGING_CHECK_THRESHOLD` consecutive calls."""
        self._jetstream.check_connected_version()
        lagging_replicas = [
            (replica["name"], stream["config"]["name"])
            for stream in self._jetstream.list_streams("STREAM.LIST", self._prefix)
            for replica in stream.get("cluster", {}).get("replicas") or ()
            if not replica["current"]
        ]
        self._lagging_counts = Counter({replica: self._lagging_counts[replica] + 1 for replica in lagging_replicas})
        counts = self._lagging_counts.items()
        if servers := sorted({server for (server, _stream), count in counts if count >= _LAGGING_CHECK_THRESHOLD}):
            reason = f"the logs' replicas on {', '.join(servers)} are down or behind; see `nats stream report`"
            raise TemporaryError(ErrorCode.DISK_ERROR, reason)
