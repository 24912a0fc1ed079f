"""Logging configuration, with escaping and rate limiting so that user input cannot forge log lines or flood the log."""

import logging
import logging.handlers
import os
import threading
import time
from collections import Counter

from rgma.credentials import redact_secrets
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.settings import Settings

log = logging.getLogger(__name__)

_RATE_LIMIT_PERIOD_SECONDS = 60.0
_MAX_MESSAGES_PER_PERIOD = 10
_MAX_LINE_LENGTH = 2000


def _escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _SingleLineFormatter(logging.Formatter):
    """Formats a message as one line. The lines of a traceback follow it, each preceded by `line_separator`."""

    def __init__(self, prefix_format: str, line_separator: str) -> None:
        super().__init__()
        self._prefix_format = prefix_format
        self._line_separator = line_separator

    def format(self, record: logging.LogRecord) -> str:
        timestamp = f"{time.strftime('%FT%T', time.gmtime(record.created))}.{record.msecs:03.0f}Z"
        lines = [record.getMessage()]
        if suppressed_count := getattr(record, "suppressed_count", 0):
            lines[0] += f" (and {suppressed_count:,} similar messages suppressed)"
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        text = self._line_separator.join(_escape_unprintable(redact_secrets(line[:_MAX_LINE_LENGTH])) for line in lines)
        return f"{self._prefix_format.format(time=timestamp, pid=os.getpid())} {record.levelname} {text}"


class RateLimitFilter(logging.Filter):
    """Limits the rate of warnings and errors from each source line, because clients can cause them."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()  # Guards everything below.
        self._period_start = 0.0
        self._message_counts: Counter[tuple[str, int]] = Counter()
        self._suppressed_counts: Counter[tuple[str, int]] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        source = record.pathname, record.lineno
        with self._lock:
            if abs(record.created - self._period_start) > _RATE_LIMIT_PERIOD_SECONDS:
                self._period_start = record.created
                self._message_counts.clear()
            self._message_counts[source] += 1
            if self._message_counts[source] > _MAX_MESSAGES_PER_PERIOD:
                self._suppressed_counts[source] += 1
                return False
            record.suppressed_count = self._suppressed_counts.pop(source, 0)
            return True


def configure_logging(settings: Settings) -> None:
    handlers = _create_handlers(settings)
    for handler in handlers:
        handler.addFilter(RateLimitFilter())
    # Libraries log only warnings and errors, because their debug messages can contain requests.
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.basicConfig(handlers=handlers, level=max(level, logging.WARNING), force=True)
    logging.getLogger("rgma_servlet").setLevel(level)
    logging.captureWarnings(True)
    threading.excepthook = lambda hook_arguments: log.error("a thread failed", exc_info=hook_arguments.exc_value)


def _create_handlers(settings: Settings) -> list[logging.Handler]:
    handlers: list[logging.Handler] = []
    try:
        if settings.log_file:
            # This handler reopens the file after logrotate has renamed it.
            handlers.append(logging.handlers.WatchedFileHandler(settings.log_file, encoding="utf-8"))
        elif not settings.log_syslog:
            handlers.append(logging.StreamHandler())
        for handler in handlers:
            handler.setFormatter(_SingleLineFormatter("{time}", "\n  | "))
        if settings.log_syslog:
            handlers.append(_SyslogHandler(settings.log_syslog, _SyslogHandler.LOG_DAEMON))
            handlers[-1].setFormatter(_SingleLineFormatter("rgma[{pid}]:", " | "))
    except OSError as error:
        reason = f"cannot open {error.filename or 'syslog'}: {error.strerror}"
        raise PermanentError(ErrorCode.BAD_SETTING, reason) from None
    return handlers


class _SyslogHandler(logging.handlers.SysLogHandler):
    append_nul = False
    _SEND_TIMEOUT_SECONDS = 0.1

    def _connect_unixsocket(self, address: str) -> None:
        super()._connect_unixsocket(address)  # type: ignore[misc]
        # A syslog daemon that has stopped reading must not block the requests that log.
        self.socket.settimeout(self._SEND_TIMEOUT_SECONDS)  # type: ignore[attr-defined]
