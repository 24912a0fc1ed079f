"""The shell's read-eval-print loop and key bindings."""

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

import rgma
from rgma_cli.exit_codes import format_error
from rgma_cli.messages import escape_text, print_message
from rgma_cli.shell.completion import SqlCompleter
from rgma_cli.shell.history import open_history
from rgma_cli.shell.session import ShellSession, is_complete


def run_shell(grid: rgma.Grid, no_retry_grid: rgma.Grid, format_name: str) -> None:
    # Report an invalid URL or token before the user types a statement.
    name = escape_text(grid.caller()["name"])
    click.echo(f"Connected as {name}. SQL ends with a semicolon, \\? lists the commands, and Ctrl-D exits.", err=True)
    session, completer = ShellSession(grid, no_retry_grid, format_name), SqlCompleter(no_retry_grid)
    # If standard output is piped, the prompt is written to standard error.
    with create_app_session(output=create_output(always_prefer_tty=True)):
        editor = _create_editor(completer)
        while True:
            try:
                completer.clear_cache()
                _run_input(session, editor.prompt([("bold", session.prompt)]))
            except KeyboardInterrupt:
                continue
            except EOFError:
                return


def _run_input(session: ShellSession, text: str) -> None:
    try:
        session.run(text)
    except rgma.RGMAError as error:
        print_message(format_error(error))
    except KeyboardInterrupt as interrupt:
        click.echo(err=True)  # Start a new line after the terminal's ^C.
        print_message("; ".join(["stopped", *getattr(interrupt, "__notes__", ())]))


def _create_editor(completer: SqlCompleter) -> PromptSession[str]:
    key_bindings = KeyBindings()

    @key_bindings.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def run_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if is_complete(buffer.text):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)  # Indentation would become part of an unclosed string.

    return PromptSession(
        multiline=True,
        prompt_continuation=lambda width, _line, is_wrapped: "" if is_wrapped else "... ".rjust(width),
        key_bindings=key_bindings,
        history=open_history(),
        completer=completer,
        complete_while_typing=False,
        enable_suspend=True,
    )
