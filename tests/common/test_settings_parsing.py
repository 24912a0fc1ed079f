"""Parsing of durations and settings."""

from datetime import timedelta

import pytest

import rgma
from rgma.durations import format_duration, to_seconds
from rgma_servlet.common.settings import Settings


@pytest.mark.parametrize(
    ("duration", "expected"),
    [(90, 90), ("90s", 90), (" 1.5 m ", 90), ("2h", 7200), ("7d", 604800), ("250ms", 0.25), (timedelta(1), 86400)],
)
def test_durations_are_parsed_and_formatted(duration, expected):
    assert to_seconds(duration) == to_seconds(format_duration(expected)) == expected


def test_invalid_durations_are_rejected():
    for duration in (-1, "", "-1s", "1 month", "1h30m", True, None, float("nan"), float("inf"), 10**5000):
        with pytest.raises(rgma.PermanentError, match="hold must be seconds or text"):
            to_seconds(duration, "hold")


def test_flags_override_environment_which_overrides_file(tmp_path, monkeypatch):
    (config := tmp_path / "rgma.toml").write_text('port = 1\nname = "file"\nreplay_size = "2MiB"\nmax_streams = 5')
    monkeypatch.setenv("RGMA_PORT", "2")
    monkeypatch.setenv("RGMA_NAME", "variable")
    settings = Settings.load(config, {"port": 0, "name": None})
    assert (settings.port, settings.name, settings.replay_size, settings.max_streams) == (0, "variable", 2 << 20, 5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot = 1", "did you mean port"),
        ("port = 70000", "setting port"),
        ('replay_size = "lots"', "is not a size"),
        ('replay_window = "soon"', "setting replay_window"),
        ("port =", "cannot read"),
    ],
)
def test_error_names_invalid_setting(tmp_path, text, message):
    (config := tmp_path / "rgma.toml").write_text(text)
    with pytest.raises(rgma.PermanentError, match=message):
        Settings.load(config, {})
