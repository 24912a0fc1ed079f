"""A producer that appends to a local log, so that inserts never wait for the servlet."""

from rgma.spool.directory import Refusal
from rgma.spool.producer import SpoolingProducer

__all__ = ["Refusal", "SpoolingProducer"]
