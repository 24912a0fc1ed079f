"""Options that several commands share."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import click

import rgma
from rgma import local
from rgma.durations import to_seconds
from rgma_cli.messages import print_message
from rgma_cli.output import WRITERS


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return to_seconds(value, "the value")
        except rgma.PermanentError as error:
            self.fail(f"{error}.", param, ctx)


def add_format_option(*choices: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds --format, with `choices` or by default all output formats."""
    formats = click.Choice(choices or list(WRITERS))
    return click.option("--format", "format_name", type=formats, default="table", help="Default: table.")


def _parse_pairs(_context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not {option.metavar}.")
    return [(name, value) for name, _, value in (text.partition("=") for text in texts)]


def add_mapping_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --set, --rename and --ignore, which map input columns to table columns."""
    pair_option = functools.partial(click.option, multiple=True, callback=_parse_pairs)
    ignore_option = click.option("--ignore", "ignored", metavar="NAME", multiple=True, help="Ignore this input column.")
    rename_option = pair_option("--rename", "renames", metavar="OLD=NEW", help="Read the input's OLD as column NEW.")
    set_help = "Set a column to this value in every row."
    set_option = pair_option("--set", "constants", metavar="COLUMN=VALUE", help=set_help)
    return set_option(rename_option(ignore_option(command)))


def with_grid(command: Callable[..., None]) -> Callable[..., None]:
    """Add --url and --retry-for, and pass a connected `Grid` as the command's first argument.

    The token is not an option, because other users can read a command line.
    """

    @click.option(
        "--url",
        metavar="URL",
        help="Comma-separated URLs of the servlet and its standbys. Default: RGMA_URL, else local.",
    )
    @click.option(
        "--retry-for", type=Duration(), help="Retry timeout. Default: 2m, or 10s if the servlet has never responded."
    )
    @functools.wraps(command)
    def run_with_grid(url: str | None, retry_for: float | None, **arguments: object) -> None:
        if not (url or os.environ.get("RGMA_URL")) and retry_for != 0:
            _report_missing_servlet()
        with rgma.connect(url, retry_for=retry_for) as grid:
            command(grid, **arguments)

    return run_with_grid


def _report_missing_servlet() -> None:
    """Tell a terminal user that no local servlet is running. The library waits for one without any output."""
    if sys.stderr.isatty() and not local.find_running_servlet(directory := local.get_default_data_directory()):
        print_message(f"waiting for a servlet to start in {directory}")


def connect_without_retry() -> rgma.Grid:
    """Open a second connection for a `with_grid` command. It never retries, so interactive output stays responsive."""
    return rgma.connect(click.get_current_context().params["url"], retry_for=0)
