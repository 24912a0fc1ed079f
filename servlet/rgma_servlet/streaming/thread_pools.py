"""The threads on which continuous queries do their blocking work. No stream occupies one while it waits for rows."""

from rgma_servlet.common.thread_pool import ThreadPool


class StreamThreadPools:
    """The pools are separate by what a call can wait for, so that a slow store or site delays no other stream."""

    def __init__(self) -> None:
        # Scanning the log and encoding frames.
        self.scans = ThreadPool("scan", 3)
        # Reads that wait for the store or for a site: snapshots, and the changes that follow them.
        self.snapshots = ThreadPool("snapshot", 4)
        # Compiling queries and writing the journal. These calls never wait for another site.
        self.sessions = ThreadPool("session", 3)
        # Opening consumers, which waits for the `sessions` pools of other sites.
        self.opens = ThreadPool("open", 6)

    def close(self) -> None:
        for pool in (self.scans, self.snapshots, self.sessions, self.opens):
            pool.close()
