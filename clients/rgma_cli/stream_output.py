"""Prints the rows of a continuous query as they arrive."""

import contextlib
import math
import sys
import time
from typing import Any

import rgma
from rgma_cli.messages import print_message
from rgma_cli.output import BATCH_ROWS, WRITERS
from rgma_cli.pipes import check_pipe_open, wait_until_drained

_READER_CHECK_INTERVAL_SECONDS = 2.0


def print_stream(
    consumer: rgma.Consumer,
    format_name: str,
    max_count: int | None = None,
    timeout: float | None = None,
    show_cursor: bool = False,
) -> None:
    """Print rows until `max_count` are printed, or none arrives for `timeout` seconds.

    A named consumer is committed after each batch has been read from the output pipe.
    """
    if sys.stdout.isatty():
        print_message("streaming rows; Ctrl-C ends the query")
    writer = WRITERS[format_name](consumer.columns)
    remaining_count = math.inf if max_count is None else max_count
    written_cursor = consumer.cursor
    try:
        while remaining_count and (rows := _pop_rows(consumer, int(min(remaining_count, BATCH_ROWS)), timeout)):
            writer.write(rows)
            if consumer.name is not None or show_cursor:
                wait_until_drained()
            written_cursor, remaining_count = consumer.cursor, remaining_count - len(rows)
            if consumer.name is not None and remaining_count:
                # The stream continues through outages, and a later commit supersedes this one.
                with contextlib.suppress(rgma.TemporaryError):
                    consumer.commit()
        writer.finish()
        if consumer.name is not None:
            consumer.commit()
    except rgma.PermanentError as error:
        if error.cursor:
            error.add_note(f"to skip it, pass --cursor {error.cursor}")
        raise
    finally:
        if show_cursor:
            print_message(f"cursor {written_cursor}")


def _pop_rows(consumer: rgma.Consumer, max_count: int, timeout: float | None) -> list[Any]:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        if rows := consumer.pop(max_count, min(max(deadline - time.monotonic(), 0), _READER_CHECK_INTERVAL_SECONDS)):
            return rows
        if time.monotonic() >= deadline:
            break
        check_pipe_open()
    # An outage also yields no rows. The commit waits for the servlet or raises, so an outage is not reported as a
    # timeout.
    consumer.commit()
    return consumer.pop(max_count, 0)
