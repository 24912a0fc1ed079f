"""Report submission, from the upload to the stored tuples."""

import gzip
import json

import pytest

from rgma_servlet.ingest.inserts import InsertService
from tests.harness.load import expect_error, expect_temporary_error
from tests.maintenance.commands import create_backup, restore_and_restart, run_command

STATISTICS = """<statistics><samples>{}</samples><minimum unit="us">1</minimum><maximum unit="us">9</maximum>
<mean unit="us"> 2.5 </mean><mode>2</mode><range>8</range><median/></statistics>"""
REPORT = f"""<?xml version="1.0"?>
<rteval version="3.7"><Measurements><Profile>
  <cyclictest>
    <system>{STATISTICS.format(30)}
    <histogram><bucket index="1" value="10"/><bucket index="2" value="20"/></histogram></system>
    <core id="0" priority="95">{STATISTICS.format(7)}<histogram><bucket index="1" value="7"/></histogram></core>
  </cyclictest>
</Profile><Profile>
  <hwlatdetect><RunParams duration="60" threshold="15" window="1000000" width="800000"/>
    <samples count="1"><sample timestamp="1352993574.25" duration="17"/></samples>
  </hwlatdetect>
</Profile></Measurements></rteval>""".encode()
EXPECTED_ROW_COUNTS = {
    "cyclic_statistics": 2,
    "cyclic_histogram": 3,
    "hwlatdetect_summary": 1,
    "hwlatdetect_samples": 1,
}
JOBS_MAPPING = """
format = "json"
[tables.steps]
rows = "jobs/steps"
key = ["job", "step"]
[tables.steps.columns]
site = ["TEXT", "/site"]
job = ["INTEGER", "../id"]
step = ["{}", "name"]
RgmaTimestamp = ["TIMESTAMP", "ended"]
"""


def count_rows(grid):
    return {table: len(grid.history(f"FROM {table}")) for table in EXPECTED_ROW_COUNTS}


def test_rteval_report_populates_four_tables(start_process, tmp_path):
    servlet = start_process()
    grid, env = servlet.connect(), {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    (file := tmp_path / "summary.xml.gz").write_bytes(gzip.compress(REPORT))
    submission_id, *output_lines = run_command("submit", file, "--wait", env=env).splitlines()
    assert output_lines == [f"rgma: submission {submission_id} is done: 7 rows in 4 tables"]
    sql = (
        "SELECT submission, core, priority, samples, mean, mode, range, median FROM cyclic_statistics ORDER BY samples"
    )
    assert list(grid.history(sql)) == [
        (submission_id, 0, 95, 7, 2.5, 2, 8, None),
        (submission_id, None, None, 30, 2.5, 2, 8, None),
    ]
    assert list(grid.history("SELECT index, value FROM cyclic_histogram WHERE core = 0")) == [(1, 7)]
    assert grid.history("FROM hwlatdetect_summary")[0][1:6] == (60, 15, 1_000_000, 800_000, 1)
    assert grid.history("FROM hwlatdetect_samples")[0][1:3] == (1352993574.25, 17)
    listed_submission = json.loads(run_command("submission", "list", "--format", "jsonl", env=env))
    assert [listed_submission[key] for key in ("name", "state", "rows")] == ["summary.xml.gz", "done", 7]
    assert [path.suffix for path in (servlet.data / "submissions").iterdir()] == [".json"]
    run_command("submission", "drop", submission_id, env=env)
    assert "no submission" in run_command("submission", "wait", submission_id, env=env, exit_code=1)


def test_failed_report_stores_nothing_and_has_reason(start_embedded, tmp_path):
    servlet = start_embedded()
    (secret := tmp_path / "secret").write_text("4711")
    entity = f'<!DOCTYPE rteval [<!ENTITY x SYSTEM "{secret.as_uri()}">]><rteval '.encode()
    invalid_reports = {
        "not XML": REPORT[:-3],
        "line 12, duration: 'long' is not a valid double": REPORT.replace(b'duration="17"', b'duration="long"'),
        "table hwlatdetect_samples, row 0, column duration: nan": REPORT.replace(b'duration="17"', b'duration="nan"'),
        "entities": REPORT.replace(b"<rteval ", entity).replace(b"<samples>7<", b"<samples>&x;<"),
        "root is <html>": b"<html/>",
        "the mapping matches nothing": b"<rteval/>",
    }
    grid = servlet.connect()
    submissions = {reason: grid.submit(report) for reason, report in invalid_reports.items()}
    assert [submission["state"] for submission in grid.submissions()] == ["queued"] * len(invalid_reports)
    servlet.run_jobs("reports-1")
    for reason, submission in submissions.items():
        with expect_error("bad_report", reason):
            submission.wait()
    assert not any(count_rows(grid).values())


def test_report_interrupted_by_crash_is_stored_once(start_embedded, monkeypatch, tmp_path):
    servlet = start_embedded()
    grid, original_write = servlet.connect(), InsertService.write_inserts
    submission = grid.submit(REPORT)

    def crash_after_two_tables(insert_service, prepared_inserts):
        original_write(insert_service, prepared_inserts[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(InsertService, "write_inserts", crash_after_two_tables)
        servlet.run_jobs("reports-1")
    assert (submission.status()["state"], list(count_rows(grid).values())) == ("running", [2, 3, 0, 0])
    create_backup(servlet, tmp_path / "backup")
    restore_and_restart(servlet, tmp_path / "backup")
    servlet.run_jobs("reports-2")
    assert submission.wait()["rows"] == count_rows(grid) == EXPECTED_ROW_COUNTS


def test_json_report_is_retried_with_corrected_mapping(start_embedded, tmp_path):
    (mapping := tmp_path / "jobs.toml").write_text(JOBS_MAPPING.format("TEXT").replace('"name"', '"nmae"'))
    servlet = start_embedded(mappings=tmp_path)
    grid, steps = servlet.connect(), [{"name": "007", "ended": "2026-03-31T14:30:00Z"}, {"name": "b", "ended": 0}]
    report = {"site": "RAL", "jobs": [{"id": 1, "steps": steps}, {"id": 2}, {"id": 3, "steps": None}]}
    submission = grid.submit(json.dumps(report).encode(), "jobs")
    servlet.run_jobs("reports-1")
    assert "column step: a value is required" in submission.status()["reason"]
    mapping.write_text(JOBS_MAPPING.format("TEXT"))
    submission.retry()
    servlet.run_jobs("reports-1")
    assert list(grid.latest("SELECT site, job, step, year(RgmaTimestamp) FROM steps ORDER BY 3")) == [
        ("RAL", 1, "007", 2026),
        ("RAL", 1, "b", 1970),
    ]
    malformed_submission = grid.submit(b"{", "jobs")
    servlet.run_jobs("reports-1")
    assert "the report is not JSON" in malformed_submission.status()["reason"]
    mapping.write_text(JOBS_MAPPING.format("BLOB"))
    for name, code in [("jobs", "bad_mapping"), ("../jobs", "unknown_mapping")]:
        with expect_error(code):
            grid.submit(b"{}", name)


def test_submission_enforces_grants_and_size_limits(start_embedded, start_proxy):
    servlet = start_embedded(max_report_size=len(REPORT), max_reports_size=2 * len(REPORT))
    admin, proxy = servlet.connect(retry_for=0), start_proxy(servlet)
    ann = servlet.connect(token=admin.create_token("ann")["token"])
    proxy.disconnect_after(0)
    first_submission = servlet.connect(proxy.url).submit(REPORT)
    with expect_error("forbidden", "may not publish to cyclic_statistics"):
        ann.submit(REPORT)
    with expect_error("unknown_submission"):
        ann.submission(first_submission.id).status()
    with expect_error("too_large", "max_report_size"):
        admin.submit(REPORT + b" ")
    admin.submit(REPORT)
    with expect_temporary_error("busy", "max_reports_size"):
        admin.submit(REPORT)
    assert (len(admin.submissions()), ann.submissions()) == (2, [])
