"""The demo's timeline."""

import time
from contextlib import ExitStack, closing

from rich.console import Console

import rgma
from rgma_cli.demo.queries import HISTORY_SECONDS, DemoQueries
from rgma_cli.demo.screens import LiveScreen, PlainScreen
from rgma_cli.demo.servlets import start_temporary_grid
from rgma_cli.demo.sites import SITES, SimulatedSite
from rgma_schemas import standard_tables

_TICK_SECONDS = 0.5
# A short demo, or one on a busy machine, continues for up to this long until it has shown a site failure.
_MAX_OVERTIME_SECONDS = 20
_QUERY_SITE = "CERN"
_FAILING_SITE = "NIKHEF"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise instead of exiting, because Rich would exit with its own status code."""
        raise BrokenPipeError


def _create_visitor_token(grid: rgma.Grid) -> str:
    """Create a read-only token, which is safe to print."""
    for table in (*standard_tables(), "RgmaProducers", "RgmaConsumers"):
        grid.execute(f"GRANT SELECT ON {table} TO visitor")
    return str(grid.create_token("visitor", roles=["monitor"])["token"])


def run_demo(seconds: float) -> None:
    console = _Console(highlight=False, markup=False)
    console.print(f"Starting a grid of {len(SITES)} servlets, whose sites have {sum(SITES.values())} simulated hosts.")
    with start_temporary_grid(*SITES) as servlets, ExitStack() as stack:

        def connect(site: str) -> rgma.Grid:
            return stack.enter_context(servlets.connect(site))

        grid = connect(_QUERY_SITE)
        for statement in standard_tables().values():
            grid.execute(statement)
        console.print("The web console is available until the demo ends; `rgma demo --seconds 10m` runs longer:")
        console.out(f"{servlets.get_url(_QUERY_SITE)}/#token={_create_visitor_token(grid)}", highlight=False)
        # The producer must expire well before the end, even in a short demo.
        termination_interval = min(max(seconds / 5, 0.5), 3)
        sites = {
            name: SimulatedSite(name, connect(name), termination_interval if name == _FAILING_SITE else 60)
            for name in SITES
        }
        for site in sites.values():
            site.publish_history(HISTORY_SECONDS)
        is_live = console.is_terminal and not console.is_dumb_terminal
        chart_characters = "▁▂▃▄▅▆▇█" if is_live and console.encoding.startswith("utf") else "_.-=#@"
        queries = DemoQueries(grid, _QUERY_SITE, chart_characters)
        screen = stack.enter_context(closing(LiveScreen(console) if is_live else PlainScreen(console)))

        start_time = time.monotonic()
        while True:
            elapsed = time.monotonic() - start_time
            if elapsed > seconds / 4:
                sites[_FAILING_SITE].stop_heartbeats()
            # Only the site's own servlet can report the producer's expiry, so kill it only after that report.
            if has_failed := elapsed > seconds * 0.7 and queries.has_seen_expiry:
                servlets.kill_servlet(_FAILING_SITE)
            for site in sites.values():
                site.publish_tick()
            screen.update(queries.poll_events(), queries.run_queries(), queries.format_site_status())
            if elapsed >= seconds + (0 if has_failed else _MAX_OVERTIME_SECONDS):
                return
            time.sleep(_TICK_SECONDS - (time.monotonic() - start_time) % _TICK_SECONDS)
