"""Only its owner has access to the data directory."""

import stat

from rgma_servlet.common.data_directory import DataDirectory
from tests.harness.load import (
    connect_with_load_table,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)


def get_group_and_other_permissions(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o077


def test_new_and_existing_files_are_private(start_process, tmp_path):
    servlet = start_process()
    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
    servlet.stop()
    paths = [servlet.data, *servlet.data.rglob("*")]
    assert len(paths) > 10 and not any(map(get_group_and_other_permissions, paths))

    (outside_file := tmp_path / "outside").touch()
    for path in (*paths, outside_file):
        path.chmod(0o775)
    (link := servlet.data / "link").symlink_to(outside_file)
    servlet.start()
    assert query_history_values(servlet.connect()) == [1]
    servlet.stop()
    paths = [servlet.data, *servlet.data.rglob("*")]
    assert list(filter(get_group_and_other_permissions, paths)) == [link]


def test_home_or_shared_directory_is_rejected_and_unchanged(tmp_path, monkeypatch):
    for name, mode in (("home", 0o755), ("shared", 0o1777)):
        (directory := tmp_path / name).mkdir()
        (directory / ".profile").touch()
        directory.chmod(mode)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        with expect_error("bad_setting", "use a dedicated one"):
            DataDirectory(directory)
        assert stat.S_IMODE(directory.stat().st_mode) == mode
