"""Runs C and C++ programs. A sanitizer error, including a leak, causes an exit status that fails the test."""

import os
import subprocess
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parents[2] / "clients/c"
COMPILER_FLAGS = [
    "-Wall",
    "-Wextra",
    "-Wpedantic",
    "-Werror",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
]
NO_RETRY = -1


def _build_environment(variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


def run_program(*command, **variables):
    process = subprocess.run(command, env=_build_environment(variables), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


class Program:
    def __init__(self, path, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([path], env=_build_environment(variables), text=True, **pipes)
        self._is_killed = False

    def send(self, *fields):
        print(*fields, sep="\t", file=self._process.stdin, flush=True)

    def read_line(self):
        line = self._process.stdout.readline()
        assert line, f"the program ended with status {self._process.wait()}"
        return line.removesuffix("\n")

    def kill(self):
        assert self._process.poll() is None
        self._is_killed = True
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            self._process.communicate(timeout=30)
        finally:
            self._process.kill()
        assert self._is_killed or self._process.returncode == 0


class Driver(Program):
    """A process of driver.c, which executes one library call per input line."""

    def read_response(self):
        """Return the rows, and the error as (kind, code, message) or None."""
        rows = []
        while (line := self.read_line()) != "ok" and "\t" not in line:
            rows.append(int(line) if line.isdecimal() else line)
        return rows, None if line == "ok" else tuple(line.split("\t", 2))

    def read_rows(self):
        rows, error = self.read_response()
        assert error is None
        return rows

    def call_command(self, *fields):
        self.send(*fields)
        return self.read_rows()

    def get_error(self, *fields):
        """Send a command that must fail, and return the error's kind and code."""
        self.send(*fields)
        _, error = self.read_response()
        assert error
        return error[:2]

    def open_producer(self, table):
        self.call_command("producer")
        self.call_command("declare", table)

    def pop(self, count):
        rows = []
        while len(rows) < count:
            rows += self.call_command("pop", count - len(rows))
        return rows
