import contextlib
import signal

import click

from rgma_cli.options import Duration
lazy from rgma_cli.demo.scenario import run_demo

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NEXT_STEPS_TEXT = """
The demo's servlets and their data have been removed. To run your own servlet:

  rgma serve &
  rgma sql --standard-tables
  rgma sql "INSERT INTO HostLoad (site, host, load1) VALUES ('RAL', 'wn1', 0.3)"
  rgma query --latest "SELECT * FROM HostLoad"
  rgma console
  rgma insert --help"""


@click.command("demo")
@click.option("--seconds", metavar="N", type=Duration(), default=20, help="Run time of the demo. Default: 20.")
def start_demo(seconds: float) -> None:
    """Watch a grid of three simulated sites through live queries.

    It runs one servlet per site in a temporary directory, and does not access your data. It prints a link to the
    grid's web console.

    \b
    Example:
      rgma demo --seconds 10
    """
    with contextlib.suppress(KeyboardInterrupt):
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, _handle_stop_signal)
        run_demo(seconds)
    click.echo(_NEXT_STEPS_TEXT)


def _handle_stop_signal(*_: object) -> None:
    # A second signal must not interrupt the cleanup.
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    raise KeyboardInterrupt
