"""Tests of the TOML settings file."""

from pathlib import Path

import pytest

from rgma_servlet.common.settings import Settings
from tests.harness.load import expect_error


def test_only_config_file_paths_are_relative_to_its_directory(create_file, tmp_path):
    settings = Settings.load(create_file('data = "site"\nca_file = "/etc/ca.pem"'), {"token_file": "site.token"})
    assert (settings.data, settings.ca_file) == (tmp_path / "site", Path("/etc/ca.pem"))
    assert settings.token_file == Path("site.token")


def test_rgma_data_that_conflicts_with_config_file_is_rejected(create_file, tmp_path, monkeypatch):
    config = create_file(f'name = "CERN"\ndata = "{tmp_path}/cern"')
    monkeypatch.setenv("RGMA_DATA", str(tmp_path / "ral"))
    with expect_error("bad_setting", "RGMA_DATA is"):
        Settings.load(config, {})
    assert Settings.load(config, {"data": "chosen"}).data == Path("chosen")
    monkeypatch.setenv("RGMA_DATA", str(tmp_path / "cern"))
    assert Settings.load(config, {}).data == tmp_path / "cern"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('data = ""', "setting data: the value must be a non-empty string"),
        ('name = ""', "setting name"),
        ('name = ["RAL"]', "setting name"),
        ('name =\xa0"RAL"', "retype the no-break space"),
        ("name = \u201cRAL\u201d", "retype the left double quotation mark"),
        ("replay_window = 24h", "text in quotes"),
        ('name = "Zürich"'.encode("cp1252"), "not UTF-8"),
        ('[stores.a]\nurl = "postgresql:///a"\nport = 1', "other settings go above"),
    ],
)
def test_invalid_config_error_names_cause(create_file, content, cause):
    with expect_error("bad_setting", cause):
        Settings.load(create_file(content), {})
