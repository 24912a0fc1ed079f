"""Displays the demo's results: redrawn on a terminal, or appended to a pipe."""

from collections import defaultdict, deque
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from rgma_cli.demo.queries import QueryPanel

# With this limit, the display fits in 24 lines.
_MAX_EVENT_LINES = 3


def _format_panel(panel: QueryPanel) -> Iterator[Text]:
    yield Text.assemble((f" {panel.query_type} ", "bold reverse cyan"), " ", (panel.title, "bold"))
    yield Text(panel.sql, "dim")
    for line in panel.lines:
        yield Text("  ") + line


class LiveScreen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False)
        self._events: defaultdict[str, deque[Text]] = defaultdict(lambda: deque(maxlen=_MAX_EVENT_LINES))

    def update(self, event_panels: list[QueryPanel], result_panels: list[QueryPanel], site_status: Text) -> None:
        for panel in event_panels:
            self._events[panel.sql].extend(panel.lines)
        recent_panels = [
            panel._replace(lines=list(self._events[panel.sql]) or [Text("nothing yet", "dim")])
            for panel in event_panels
        ]
        sections = [[site_status], *(list(_format_panel(panel)) for panel in (*result_panels, *recent_panels))]
        has_space = self._console.height > sum(map(len, sections)) + len(sections) + _MAX_EVENT_LINES
        gap = [Text()] if has_space else []
        self._live.update(Group(*(line for section in sections for line in gap + section)))
        self._live.start()
        self._live.refresh()

    def close(self) -> None:
        self._live.stop()


class PlainScreen:
    """Prints continuous rows and site status changes as they occur, and the other results on `close`."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._result_panels: list[QueryPanel] = []
        self._site_status = Text()

    def update(self, event_panels: list[QueryPanel], result_panels: list[QueryPanel], site_status: Text) -> None:
        if not self._result_panels:
            self._print_panels([panel._replace(lines=[]) for panel in event_panels])
            self._console.print()
        if site_status != self._site_status:
            self._console.print(site_status)
        for line in (line for panel in event_panels for line in panel.lines):
            self._console.print(" ", line)
        self._result_panels, self._site_status = result_panels, site_status

    def close(self) -> None:
        self._print_panels(self._result_panels)

    def _print_panels(self, panels: list[QueryPanel]) -> None:
        for panel in panels:
            lines = [f"\n{panel.query_type}: {panel.title}", panel.sql, *(f"  {line}" for line in panel.lines)]
            self._console.out("\n".join(map(str.rstrip, lines)), highlight=False)
