"""Finds the external programs that tests need."""

import os
import shutil
from glob import glob

import pytest


def find_program(name):
    """Return the path of `name`, or None. Debian installs servers in directories that are not on a user's PATH."""
    directories = [*os.get_exec_path(), "/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    return shutil.which(name, path=os.pathsep.join(directories))


def require_program(name, debian_package):
    """Return the path of `name`. If it is not installed, call `skip_or_fail_in_ci`."""
    if not (path := find_program(name)):
        skip_or_fail_in_ci(f"{name} is not installed (on Debian: apt-get install {debian_package})")
    return path


def skip_or_fail_in_ci(reason):
    """Skip a test that lacks a dependency. In CI it fails instead, because every test must run there."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
