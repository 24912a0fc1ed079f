"""Builds and installs the C library once for all workers, and provides fixtures that start programs linked to it."""

import fcntl
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.c.programs import COMPILER_FLAGS, SOURCE_DIRECTORY, Driver, Program, run_program
from tests.harness.programs import skip_or_fail_in_ci


def _has_build_tools():
    has_programs = all(map(shutil.which, ["cmake", "make", "cc", "c++", "pkg-config"]))
    probe_commands = [["pkg-config", "--exists", "libcurl", "jansson", msgpack] for msgpack in ("msgpack", "msgpack-c")]
    return has_programs and any(subprocess.run(command).returncode == 0 for command in probe_commands)


def _build_project(source, directory, *cmake_options):
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(COMPILER_FLAGS)}" for language in ("C", "CXX")]
    run_program("cmake", "-S", source, "-B", directory, "-DCMAKE_BUILD_TYPE=Debug", *flags, *cmake_options)
    run_program("cmake", "--build", directory, "--parallel", "2")


@pytest.fixture(scope="session")
def build_directory(tmp_path_factory):
    """A directory with `library` (build and examples), `installed` (install prefix) and `tests` (test programs)."""
    if not _has_build_tools():
        skip_or_fail_in_ci("no C tools; docs/reference/c-api.md lists them")
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "c"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "done").exists():
            _build_project(SOURCE_DIRECTORY, directory / "library", "-DRGMA_EXAMPLES=ON", "-DCMAKE_INSTALL_LIBDIR=lib")
            run_program("cmake", "--install", directory / "library", "--prefix", directory / "installed")
            _build_project(Path(__file__).parent, directory / "tests", f"-DCMAKE_PREFIX_PATH={directory / 'installed'}")
            (directory / "done").touch()
    return directory


@pytest.fixture
def start_program(build_directory):
    """Return a function that starts a built `Program` with the specified environment variables."""
    with ExitStack() as exit_stack:
        yield lambda path, **variables: exit_stack.enter_context(Program(build_directory / path, variables))


@pytest.fixture
def start_driver(build_directory):
    """Return a function that starts a connected `Driver`, by default with the servlet's URL and token."""
    with ExitStack() as exit_stack:

        def start(servlet, retry_for=60, **variables):
            variables = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token} | variables
            driver = exit_stack.enter_context(Driver(build_directory / "tests/driver", variables))
            driver.call_command("connect", retry_for)
            return driver

        yield start
