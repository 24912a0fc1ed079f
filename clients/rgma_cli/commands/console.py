import html
import tempfile
import time
import webbrowser
from pathlib import Path

import click

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.messages import print_message
from rgma_cli.options import with_grid

_BROWSER_START_TIMEOUT_SECONDS = 15


@click.command("console")
@click.option("--print", "print_only", is_flag=True, help="Print the single-use link instead of opening a browser.")
@with_grid
def open_console(grid: rgma.Grid, print_only: bool) -> None:
    """Open the servlet's web console in your browser, signed in with your token.

    \b
    Example:
      rgma console
      rgma console --print
    """
    link = grid.console_link()
    if print_only:
        click.echo(link)
        return
    # Other users can read the browser's command line, so pass a private file that redirects to the link.
    with tempfile.TemporaryDirectory(prefix="rgma-console-") as directory:
        redirect_page = Path(directory) / "open.html"
        redirect_page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">')
        if not webbrowser.open(redirect_page.as_uri()):
            raise rgma.PermanentError(ErrorCode.NO_BROWSER, "no browser found; `rgma console --print` prints the link")
        print_message(
            f"Opening {grid.endpoint().url}/ in your browser. If it does not appear, use `rgma console --print`."
        )
        time.sleep(_BROWSER_START_TIMEOUT_SECONDS)
