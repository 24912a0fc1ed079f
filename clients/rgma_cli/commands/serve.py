import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import click

from rgma import local
from rgma_cli.messages import print_message
from rgma_servlet.common.allocator import delay_arrow_release, limit_arena_count
from rgma_servlet.common.settings import Settings
lazy from rgma_servlet.server import process


def _join_values(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) or None


def _add_setting_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option for each setting. None has a default, so an omitted option defers to the environment and file."""
    for name, definition in reversed(Settings.get_definitions().items()):
        flag, help_text = name.replace("_", "-"), definition.help
        if definition.placeholder is None:
            option = click.option(f"--{flag}/--no-{flag}", default=None, help=help_text)
        elif name == "registry":
            option = click.option(f"--{flag}", metavar="URL", help=help_text, multiple=True, callback=_join_values)
        else:
            help_text += f" Default: {definition.default}." if definition.default else ""
            option = click.option(f"--{flag}", metavar=definition.placeholder, help=help_text)
        command = option(command)
    return command


@click.command("serve")
@click.option("--config", metavar="FILE", type=Path, help="A TOML file of settings.")
@_add_setting_options
def run_servlet(config: Path | None, **options: str | bool | None) -> None:
    """Run a servlet, until Ctrl-C or SIGTERM.

    Each option, such as --log-level, is also an environment variable (RGMA_LOG_LEVEL) and a key in the settings file
    (log_level). Options override variables, which override the file. Other commands find a servlet in the default data
    directory automatically; for another directory, set RGMA_DATA.

    \b
    Example:
      rgma serve --name RAL --port 8480
    """
    # The server replaces these handlers once it runs. A signal before then also exits with status 0.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    delay_arrow_release()
    limit_arena_count()
    settings = Settings.load(config, options)

    def print_startup_message(url: str, is_standby: bool) -> None:
        state = "a standby" if is_standby else "ready"
        data_location = "the cluster" if settings.log else settings.data.absolute()
        click.echo(f"Servlet {settings.name} is {state} at {url}, with its data in {data_location}")
        if sys.stderr.isatty() and settings.data.resolve() != local.get_default_data_directory().resolve():
            print_message(
                f"for other commands to find it: export RGMA_DATA={shlex.quote(str(settings.data.absolute()))}"
            )

    process.serve(settings, print_startup_message)
