"""The setting definitions, and the example files that use them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from rgma_servlet.common.settings import Settings
from tests.harness.load import expect_error

ROOT = Path(__file__).parents[2]
VALUES = {"host": "::1", "issuer": "https://issuer.example", "log_level": "error", "log_syslog": "[::1]:514"}
VALUES["stores"] = "warehouse=postgresql://localhost/grid"
VALUES |= {"registry": "https://a.example,https://b.example", "public_url": "https://c.example"}
VALUES |= {"database": "postgresql:///grid", "log": "nats://a.example,nats://b.example"}
VALUES |= {name: "/1" for name, definition in Settings.get_definitions().items() if definition.placeholder == "PATH"}
ALL_SETTINGS = {name: VALUES.get(name, "1") for name in Settings.get_definitions()}


def capture_settings(monkeypatch, *arguments, **variables):
    """Return the settings with which `rgma serve` would run a servlet."""
    captured = []
    monkeypatch.setattr("rgma_servlet.server.process.serve", lambda settings, _: captured.append(settings))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert CliRunner().invoke(root_group, ["serve", *arguments], env=variables, catch_exceptions=False).exit_code == 0
    return captured[0]


def test_every_setting_is_a_key_a_variable_and_a_flag(tmp_path, monkeypatch):
    config = tmp_path / "rgma.toml"
    config.write_text("".join(f'{name} = "{text}"\n' for name, text in ALL_SETTINGS.items()))
    variables = {f"RGMA_{name.upper()}": text for name, text in ALL_SETTINGS.items()}
    flags = [f"--{name.replace('_', '-')}={text}".replace("proxy=1", "proxy") for name, text in ALL_SETTINGS.items()]
    settings = capture_settings(monkeypatch, "--config", str(config))
    assert settings == capture_settings(monkeypatch, **variables) == capture_settings(monkeypatch, *flags)
    assert [name for name in ALL_SETTINGS if getattr(settings, name) == getattr(Settings(), name)] == []
    assert settings.log_syslog == ("::1", 514)
    repeated_flags = "--registry=https://a.example", "--registry=https://b.example"
    assert capture_settings(monkeypatch, *repeated_flags).registry == settings.registry
    assert capture_settings(monkeypatch) == Settings()
    assert not capture_settings(monkeypatch, "--no-behind-tls-proxy", **variables).behind_tls_proxy


@pytest.mark.parametrize(
    "flags", [{"log_level": "loud"}, {"log_syslog": "syslog"}, {"behind_tls_proxy": "no"}, {"issuer": "https://:pw@a"}]
)
def test_invalid_value_error_names_setting(flags):
    with expect_error("bad_setting", f"setting {next(iter(flags))}: "):
        Settings.load(None, flags)


def test_the_example_file_loads():
    assert Settings.load(ROOT / "examples/rgma.toml", {}).tls_key


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_example_unit_is_valid(tmp_path):
    text = (ROOT / "examples/rgma.service").read_text().replace("/opt/rgma/bin/rgma", sys.executable)
    (unit := tmp_path / "rgma.service").write_text(text)
    result = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert result.returncode == 0 and "rgma.service" not in result.stderr, result.stderr
