"""Runs the command with a controlling pseudo-terminal, and renders its output with a terminal emulator."""

import os
import pty
import select
import subprocess
import sys
import termios

import pyte
import pytest

from tests.harness.servlets import wait_until

# Only a controlling terminal converts Ctrl-C to SIGINT. A test run in the background inherits SIGINT as ignored.
_STARTUP_SCRIPT = """
import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
from rgma_cli.main import main
main()
"""
# The emulator reads only when a test polls it, so it cannot answer cursor position requests in time.
_TERMINAL_VARIABLES = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
CTRL_C, CTRL_D, CTRL_R, UP = "\x03", "\x04", "\x12", "\x1b[A"


class Screen:
    def __init__(self, arguments, settings, height=60, width=120, **popen_options):
        self._master_fd, self._slave_fd = pty.openpty()
        termios.tcsetwinsize(self._slave_fd, (height, width))
        self._screen = pyte.Screen(width, height)
        self._stream = pyte.ByteStream(self._screen)
        self.received = b""
        inherited_variables = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _STARTUP_SCRIPT, *map(str, arguments)],
            env=inherited_variables | _TERMINAL_VARIABLES | settings,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave_fd) | popen_options,
        )

    @property
    def text(self):
        while select.select([self._master_fd], [], [], 0)[0]:
            self.received += (data := os.read(self._master_fd, 65536))
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    @property
    def is_in_line_mode(self):
        """Whether the terminal is in canonical mode, which means that no line editor is reading keys."""
        return bool(termios.tcgetattr(self._slave_fd)[3] & termios.ICANON)

    def resize(self, height, width):
        self._screen.resize(height, width)
        termios.tcsetwinsize(self._slave_fd, (height, width))

    def type_text(self, text):
        os.write(self._master_fd, text.encode())

    def wait_for(self, condition, timeout=30):
        """Wait until the screen's text satisfies `condition`, and return the text."""
        try:
            return wait_until(lambda: condition(text := self.text) and text, timeout=timeout)
        except AssertionError:
            pytest.fail(f"timed out; the screen shows:\n{self.text}")

    def wait_for_text(self, expected, timeout=30):
        return self.wait_for(lambda text: expected in text, timeout)

    def wait_for_exit(self):
        self.wait_for(lambda _: self.process.poll() is not None)
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.communicate()
        os.close(self._master_fd)
        os.close(self._slave_fd)
