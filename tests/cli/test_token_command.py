import json
import stat

from tests.cli.conftest import run_command, settings  # noqa: F401
from tests.harness.load import expect_error

# ruff: noqa: F811


def test_create_list_and_revoke(run_command, shared_servlet):
    result = run_command(
        "token", "create", "listed", "--group", "a", "--group", "b", "--role", "monitor", "--expires", "2h"
    )
    (token,) = result.stdout.splitlines()
    assert token not in result.stderr
    token_grid = shared_servlet.connect(token=token)
    assert token_grid.caller() == {"name": "listed", "groups": ["a", "b"], "roles": ["monitor"]}
    run_command("token", "create", "listed")

    def list_tokens():
        rows = map(json.loads, run_command("token", "list", "--format", "jsonl").stdout.splitlines())
        return sorted((row for row in rows if row["name"] == "listed"), key=lambda row: row["expires"])

    assert [(row["state"], row["groups"], row["roles"]) for row in list_tokens()] == [
        ("valid", "a b", "monitor"),
        ("valid", "", ""),
    ]
    lifetimes = {
        (record["expires"] - record["created"]).total_seconds()
        for record in shared_servlet.connect().tokens()
        if record["expires"]
    }
    assert lifetimes >= {7200, 90 * 86400}
    run_command("token", "revoke", list_tokens()[0]["id"])
    assert [row["state"] for row in list_tokens()] == ["revoked", "valid"]
    with expect_error("unauthorized", "revoked"):
        token_grid.caller()
    run_command("token", "revoke", "listed")
    assert [row["state"] for row in list_tokens()] == ["revoked", "revoked"]
    assert "listed" in run_command("token", "list").stdout
    assert "no token has that name" in run_command("token", "revoke", "nobody", code=1).stderr
    assert token not in run_command("token", "revoke", token, code=1).stderr


def test_out_replaces_file_with_private_file(run_command, shared_servlet, grid, tmp_path):
    (path := tmp_path / "token").write_text("old")
    path.chmod(0o644)
    run_command("token", "create", "not a name!\n", "--out", path, code=1)
    assert path.read_text() == "old"
    assert run_command("token", "create", "filed", "--out", path).stdout == ""
    assert (stat.S_IMODE(path.stat().st_mode), list(tmp_path.iterdir())) == (0o600, [path])
    assert shared_servlet.connect(token=None, token_file=path).caller()["name"] == "filed"

    assert "No such file" in run_command("token", "create", "in-vain", "--out", tmp_path / "no/token", code=1).stderr
    assert "in-vain" not in [record["name"] for record in grid.tokens()]
