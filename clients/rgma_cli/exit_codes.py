"""Converts a command's exception to a one-line message and an exit code that identifies the error type."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread

import click
from click.exceptions import Exit, NoArgsIsHelpError

from rgma import GapError, RGMAError, TemporaryError
from rgma.error_codes import ErrorCode
from rgma_cli.messages import print_message

EXIT_PERMANENT_ERROR = 1
EXIT_USAGE_ERROR = 2
EXIT_TEMPORARY_ERROR = 3
EXIT_GAP_ERROR = 4


def get_signal_exit_code(signal_number: int) -> int:
    """Return the exit code that a shell reports for a process terminated by this signal."""
    return 128 + signal_number


def format_error(error: RGMAError) -> str:
    """Return the message and notes of `error`, with library argument names replaced by command-line options."""
    message = re.sub(r"\b(replace|snapshot)=True", r"--\1", error.message)
    if error.code == ErrorCode.SITE_UNREACHABLE:
        message = message.replace("allow_partial", "`rgma query --allow-partial`")
    return "; ".join([message, *getattr(error, "__notes__", ())])


@contextmanager
def report_failures() -> Iterator[None]:
    """Print any expected exception on standard error, and raise `Exit` with the corresponding exit code."""
    try:
        yield
    except NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" (see `{error.ctx.command_path} --help`)" if error.ctx else ""
        print_message(error.format_message().removesuffix(".") + hint)
        raise Exit(EXIT_USAGE_ERROR) from None
    except RGMAError as error:
        print_message(format_error(error))
        if isinstance(error, TemporaryError):
            raise Exit(EXIT_TEMPORARY_ERROR) from None
        raise Exit(EXIT_GAP_ERROR if isinstance(error, GapError) else EXIT_PERMANENT_ERROR) from None
    except KeyboardInterrupt:
        raise Exit(get_signal_exit_code(signal.SIGINT)) from None
    except BrokenPipeError:
        _discard_unwritten_output()
        raise Exit(get_signal_exit_code(signal.SIGPIPE)) from None
    except OSError as error:
        print_message(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        _discard_unwritten_output()
        raise Exit(EXIT_PERMANENT_ERROR) from None


def reraise_exit_exception(unraisable: sys.UnraisableHookArgs) -> None:
    """An `unraisablehook` that raises KeyboardInterrupt or SystemExit again, from a timer.

    Python discards an exception that a signal handler raises inside a finalizer, so the command would keep running.
    """
    exception = unraisable.exc_value
    if not isinstance(exception, KeyboardInterrupt | SystemExit) or current_thread() is not main_thread():
        sys.__unraisablehook__(unraisable)
        return

    def raise_exception(*_: object) -> None:
        raise exception

    signal.signal(signal.SIGALRM, raise_exception)
    signal.setitimer(signal.ITIMER_REAL, 0.01)


def _discard_unwritten_output() -> None:
    """Redirect standard output to /dev/null if a flush fails, so that Python's flush at exit reports no error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
