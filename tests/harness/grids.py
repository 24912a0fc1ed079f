"""Several servlets that form one grid."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from tests.harness.servlets import ServletProcess


class Sites:
    """The first site is the registry. `sites["CERN"]` is a servlet; `get_connection("CERN")` connects to it."""

    def __init__(self, directory, *names, kind=ServletProcess, **settings):
        self._directory, self._servlet_class, self._settings = directory, kind, settings
        self._servlets, self._grids, self._exit_stack = {}, {}, ExitStack()
        try:
            self.registry = self.start_site(names[0])
            self.token_file = directory / "site.token"
            self.token_file.write_text(self.registry.connect().create_token("sites", roles=["site"])["token"])
            with ThreadPoolExecutor() as pool:
                list(pool.map(self.join_site, names[1:]))
        except BaseException:
            self.close()
            raise

    def start_site(self, name, **settings):
        servlet = self._servlet_class(self._directory / name, name=name, **self._settings | settings)
        self._servlets[name] = self._exit_stack.enter_context(closing(servlet))
        return servlet

    def join_site(self, name, **settings):
        return self.start_site(name, **{"registry": self.registry.url, "token_file": self.token_file} | settings)

    def __getitem__(self, name):
        return self._servlets[name]

    def __iter__(self):
        return iter(sorted(self._servlets))

    def get_connection(self, name):
        """Return a connection with the registry's admin token. It does not retry, so tests see temporary errors."""
        if name not in self._grids:
            self._grids[name] = self[name].connect(token=self.registry.token, retry_for=0)
        return self._grids[name]

    def connect_as(self, name, token):
        return self[name].connect(token=token, retry_for=0)

    def close(self):
        self._exit_stack.close()
