"""Servlets of a clustered site, whose data is in JetStream and PostgreSQL."""

import shutil
from contextlib import ExitStack, closing

import rgma
from rgma_servlet.cluster.node import Cluster, Standby
from tests.harness.servlets import EmbeddedServlet, ServletProcess, wait_until


def flush_store(servlet):
    """Apply the logs of the embedded `servlet`, and commit every table."""
    servlet.run_jobs("apply")
    for stored_table in servlet.servlet.storage.store.list_tables():
        stored_table.flush()


class ClusteredSite:
    """Servlet processes, each with its own data directory. A restarted one keeps its port, which clients know."""

    def __init__(self, work_directory, log, database, kind=ServletProcess, **settings):
        self.settings = {"name": "RAL", "log": log, "database": database, "takeover_after": 2} | settings
        self.servlets = []
        self._work_directory, self._servlet_class = work_directory, kind
        self._exit_stack = ExitStack()

    @property
    def token(self):
        return self.servlets[0].token

    def add_servlet(self, data=None):
        data = data or self._work_directory / f"{self.settings['name']}{len(self.servlets)}"
        self.servlets.append(self._exit_stack.enter_context(closing(self._servlet_class(data, **self.settings))))
        return self.servlets[-1]

    def connect(self, url=None, **options):
        url = url or [servlet.url for servlet in self.servlets]
        return self._exit_stack.enter_context(rgma.connect(url, **{"token": self.token} | options))

    def wait_for_active(self, candidates=None):
        candidates = candidates or self.servlets
        return wait_until(lambda: next((servlet for servlet in candidates if servlet.is_healthy()), None), 60)

    def destroy_active(self):
        """Kill the active servlet and delete its data directory. Restart it after another has taken over."""
        destroyed = self.wait_for_active()
        destroyed.stop()
        shutil.rmtree(destroyed.data)
        if survivors := [servlet for servlet in self.servlets if servlet is not destroyed]:
            self.wait_for_active(survivors)
        destroyed.start()

    def close(self):
        self._exit_stack.close()


class ClusteredEmbeddedServlet(EmbeddedServlet):
    """An embedded servlet of a clustered site. Its data directory is emptied whenever it stops."""

    def stop(self):
        if self.servlet:
            super().stop()
            self._exit_stack.close()
            for path in self.data.iterdir():
                if path.name != "admin.token":  # Tests may read the token at any time.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _create_storage(self, settings):
        self._exit_stack = ExitStack()
        cluster = Cluster(settings, self._exit_stack)
        standby = Standby(cluster, cluster.database.ensure_site(), self._exit_stack)
        wait_until(standby.try_acquire_lease)
        standby.lease.start_renewal(lambda: None)
        return standby.take_over()
