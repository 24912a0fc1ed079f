"""Helpers that run `backup`, `restore` and `check` in this process, and that corrupt a data directory."""

import os

from click.testing import CliRunner

from rgma_cli.main import root_group
from tests.formats.decoders import query_sqlite


def run_command(*arguments, exit_code=0, env=None):
    """Run an `rgma` command, assert its exit code, and return its output."""
    umask = os.umask(0o022)
    try:
        result = CliRunner().invoke(root_group, list(map(str, arguments)), env=env, catch_exceptions=False)
    finally:
        os.umask(umask)
    assert result.exit_code == exit_code, result.output
    return result.output


def create_backup(servlet, backup_path, *options, token=None, url=None, exit_code=0):
    env = {"RGMA_URL": url or servlet.url, "RGMA_TOKEN": token or servlet.token}
    return run_command("backup", backup_path, *options, exit_code=exit_code, env=env)


def restore_and_restart(servlet, backup_path):
    """Restore the backup into a new data directory, and restart the servlet there on the same port."""
    servlet.stop()
    servlet.data = servlet.data.with_name(f"{servlet.data.name}r")
    output = run_command("restore", backup_path, "--data", servlet.data)
    assert "is sound" in run_command("check", "--data", servlet.data)
    servlet.start()
    return output


def repair_and_restart(servlet):
    """Assert that a plain check reports corruption and changes nothing, then repair and start the servlet."""
    original_contents = read_contents(servlet.data)
    check_output = run_command("check", "--data", servlet.data, exit_code=1)
    assert read_contents(servlet.data) == original_contents
    output = run_command("check", "--data", servlet.data, "--repair")
    assert output.startswith(check_output.rpartition("rgma: ")[0])
    servlet.start()
    return output


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def find_segment(servlet, text, pattern="logs/*/*.log"):
    """Return the one file that matches `pattern` and contains `text`."""
    (path,) = (path for path in servlet.data.glob(pattern) if text.encode() in path.read_bytes())
    return path


def corrupt_byte(path, offset_or_text):
    """Flip a bit of the byte at an offset, or of the first byte of a text."""
    data = bytearray(path.read_bytes())
    data[data.index(offset_or_text.encode()) if isinstance(offset_or_text, str) else offset_or_text] ^= 0x10
    path.write_bytes(data)


def list_segment_paths(servlet, kind, table_id=3):
    """Return the files of a relation, oldest first. The default is the first table that a test creates."""
    sql = "SELECT name FROM store_segments WHERE table_id = ? AND kind = ? ORDER BY ordinal"
    rows = query_sqlite(servlet.data / "store/manifest.sqlite", sql, table_id, kind)
    return [servlet.data / "store/segments" / name for (name,) in rows]


def flush_store(servlet):
    """Apply the logs of an embedded servlet, and write each tail as a segment."""
    servlet.run_jobs("apply")
    for stored_table in servlet.servlet.storage.store.list_tables():
        stored_table.flush()
