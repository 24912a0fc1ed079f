"""Traffic with republishers, and traffic at several sites whose consumers read from all of them."""

import itertools

from tests.harness.audit_log import ArchiveContents
from tests.harness.traffic import SELECT_ROWS, Traffic

_KINDS = ("full", "history", "latest", "resilient")


class RepublisherTraffic(Traffic):
    """Adds an archiver and a roll-up, at different sites if there are several."""

    def collect_results(self):
        super().collect_results()
        self._rollup.flush()
        sums = self.grid.history("SELECT host, sum(n), sum(total) FROM sums GROUP BY host")
        self.audit_log.sums = {host: (count, total) for host, count, total in sums}
        # The tuples have then expired everywhere but in the archiver.
        self.grid.execute("ALTER TABLE load SET (history_retention = '1d')")
        self.audit_log.archive.rows = list(map(tuple, self.grid.history(SELECT_ROWS)))

    def _create_consumers(self):
        grids = [connections.retrying for connections in self._sites.values()][-2:]
        self.audit_log.archive = ArchiveContents(lambda row: row[1] % 4 > 0)
        grids[0].archiver("keep", "SELECT * FROM load WHERE v % 4 > 0")
        rollup_sql = "SELECT host, count(*) AS n, sum(v) AS total FROM load GROUP BY host"
        self._rollup = grids[-1].rollup("sums", rollup_sql, period=30, idle_flush=0.01)
        return super()._create_consumers()


class GridTraffic(RepublisherTraffic):
    # Slower, because each tuple is processed at several sites, which share one machine.
    _max_pause_seconds = 0.08

    def __init__(self, registry, urls, seed):
        """`urls` maps site names to URLs."""
        self._urls = urls
        super().__init__(registry, next(iter(urls.values())), seed, abandon_inserts=True, span_tables=True)

    def wait_for_all_sites(self):
        """Wait until every stream has delivered a newly published tuple from every site."""
        vectors, streams = self.audit_log.vectors, self.audit_log.streams.values()
        vector_count, delivered_counts = len(vectors), [len(stream.delivered) for stream in streams]

        def has_rows_from_all_sites():
            sites = {row: vector.site for vector in vectors[vector_count:] for row in vector.tuples}
            sites_by_stream = (
                {sites.get(row) for row in stream.delivered[offset:]}
                for stream, offset in zip(streams, delivered_counts, strict=True)
            )
            return all(stream_sites >= self._urls.keys() for stream_sites in sites_by_stream)

        self.wait_until(has_rows_from_all_sites)

    def _connect_sites(self, servlet, _url):
        return {site: self._open_connections(servlet, url) for site, url in self._urls.items()}

    def _create_publishers(self):
        kinds, threads = itertools.cycle(_KINDS), []
        for site, (retrying_grid, fail_fast_grid) in self._sites.items():
            threads.append(self._create_publisher(site, retrying_grid, next(kinds), f"retrying at {site}"))
            threads.append(self._create_publisher(site, fail_fast_grid, next(kinds), f"fail-fast at {site}"))
            threads.append(self._create_thread(f"queries at {site}", self._run_queries, fail_fast_grid))
        return threads
