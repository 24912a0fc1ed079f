"""R-GMA client library: publish monitoring tuples to a servlet and query them. Start with `connect`."""

from rgma.consumer import Consumer
from rgma.errors import GapError, PermanentError, RGMAError, TemporaryError
from rgma.grid import Grid, connect
from rgma.producer import Producer, Rejection
from rgma.republishers import Archiver, Rollup, Watch
from rgma.result import Result
from rgma.submissions import Submission

lazy from . import aio as aio

__all__ = [
    "Archiver",
    "Consumer",
    "GapError",
    "Grid",
    "PermanentError",
    "Producer",
    "RGMAError",
    "Rejection",
    "Result",
    "Rollup",
    "Submission",
    "TemporaryError",
    "Watch",
    "connect",
]
