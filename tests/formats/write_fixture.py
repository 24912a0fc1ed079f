"""Writes a two-site grid with every kind of object, as the installed release stores it.

    python tests/formats/write_fixture.py tests/formats/fixtures/grid-VERSION.tar.xz

Run it once for each release, and never replace a release's archive. It uses only public interfaces and imports nothing
from `tests`, so it also runs with the interpreter of an earlier release. The archive holds:

    RAL/, CERN/       the data directories of the registry and of a second site, after SIGKILL
    RAL.rgma          a backup, taken before the writes of `write_after_backup`
    spool/            a spool with sent, rejected and unsent tuples
    harvest.sqlite    the state of a harvest of source.sqlite
    client.json       what clients keep: tokens, cursors, a producer handle and ids

The wall clock starts at `START_TIME` in every process. The signing keys and tokens are valid for this grid alone.
"""

import json
import os
import runpy
import socket
import sqlite3
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from datetime import time as time_of_day
from pathlib import Path

import pyarrow as pa

import rgma

START_TIME = datetime(2026, 1, 1, 12, tzinfo=UTC)
ALL_TYPES = (
    "i INTEGER, n INT, b BIGINT, r REAL, f FLOAT, d DOUBLE, yes BOOLEAN, c CHAR(2), s VARCHAR(20), t TEXT, "
    "day DATE, hour TIME, moment TIMESTAMP"
)
_SCALARS = (-(2**63), 0, 2**63 - 1, 0.1, 1e308, -5e-324, True, "ab", "Zürich 東京", "it's C:\\tmp\\")
_TIMES = (date(1, 1, 1), time_of_day(23, 59, 59, 999999), datetime(2026, 1, 1, 0, 0, 0, 1, tzinfo=UTC))
ALL_TYPES_ROWS = [(*_SCALARS, *_TIMES), (None,) * 13]
PRODUCER_KINDS = ("full", "history", "latest", "resilient", "stream")
HARVEST_ARGUMENTS = ("harvest", "harvested", "sqlite:///source.sqlite", "--from-table", "log")
REPORT = """<rteval version="3.7"><Measurements><Profile><hwlatdetect>
<RunParams duration="60" threshold="15" window="1000000" width="800000"/>
<samples count="1"><sample timestamp="1352993574.25" duration="{}"/></samples>
</hwlatdetect></Profile></Measurements></rteval>"""
_CLOCK_OFFSET_VARIABLE = "FIXTURE_CLOCK_OFFSET_NS"


def compute_clock_offset(wall_time):
    """Return the nanoseconds to add to the wall clock so that it reads `wall_time` now."""
    return int(wall_time.timestamp()) * 10**9 - time.time_ns()


def shift_wall_clock(offset_ns, set_attribute=setattr):
    original_time_ns = time.time_ns
    set_attribute(time, "time_ns", lambda: original_time_ns() + offset_ns)
    set_attribute(time, "time", lambda: (original_time_ns() + offset_ns) / 1e9)


def start_fixture_clock():
    """Set the wall clock to `START_TIME`, or to the clock of a parent process that has done so."""
    shift_wall_clock(int(os.environ.setdefault(_CLOCK_OFFSET_VARIABLE, str(compute_clock_offset(START_TIME)))))


def get_timestamp(second):
    """Return a tuple's timestamp: `second` seconds into the hour before `START_TIME`."""
    return START_TIME + timedelta(hours=-1, seconds=second)


def insert_row(producer, table, second, key=None, **values):
    producer.insert(table, [values | {"RgmaTimestamp": get_timestamp(second)}], key=key)


def send_request(grid, target, body=None, method=None, **headers):
    """Return the response's body. A `body` that is not bytes is sent as JSON."""
    url, token = grid.endpoint()
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = urllib.request.Request(url + target, data, {"Authorization": f"Bearer {token}", **headers}, method=method)
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.read()


def write_prometheus_sample(grid, value, second):
    """Send the sample `up{job="node"}` by remote write."""

    def encode_field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    labels = [encode_field(1, name) + encode_field(2, text) for name, text in [(b"__name__", b"up"), (b"job", b"node")]]
    milliseconds = int(get_timestamp(second).timestamp()) * 1000
    varint = bytes(milliseconds >> shift & 0x7F | (0x80 if shift < 35 else 0) for shift in range(0, 42, 7))
    sample = b"\x09" + struct.pack("<d", value) + b"\x10" + varint
    series = b"".join(encode_field(1, label) for label in labels) + encode_field(2, sample)
    body = pa.compress(encode_field(1, series), "snappy", asbytes=True)
    send_request(grid, "/api/v1/write", body, Content_Type="application/x-protobuf", Content_Encoding="snappy")


def write_line(grid, line, second):
    send_request(grid, "/write?precision=s", f"{line} {get_timestamp(second).timestamp():.0f}".encode())


def pop_rows(consumer, count):
    rows = []
    while len(rows) < count:
        popped_rows = consumer.pop(count - len(rows), timeout=60)
        assert popped_rows, f"only {rows} arrived, of {count} rows"
        rows += popped_rows
    return rows


def create_tables(grid):
    grid.execute(f"CREATE TABLE types ({ALL_TYPES})")
    grid.execute("CREATE TABLE dropped (n INTEGER)")
    grid.execute("DROP TABLE dropped")
    grid.execute("CREATE TABLE altered (host VARCHAR(8) PRIMARY KEY, v DOUBLE NOT NULL)")
    producer = grid.producer(termination_interval="1d")
    producer.declare_table("types")
    producer.declare_table("altered")
    producer.insert("types", ALL_TYPES_ROWS)
    insert_row(producer, "altered", 1, host="old", v=1)
    grid.execute("ALTER TABLE altered ADD COLUMN rack TEXT")
    grid.execute("ALTER TABLE altered SET (history_retention = '30d', latest_retention = '2d')")
    insert_row(producer, "altered", 2, host="new", v=2, rack="r2")
    producer.close()
    write_line(grid, "disk,host=wn1 used=81.5,inodes=52000i", 1)
    write_line(grid, 'disk,host=wn1 mount="/tmp"', 1)
    write_prometheus_sample(grid, 1.0, 1)


def create_producers(grid):
    grid.execute("CREATE TABLE kinds (host TEXT PRIMARY KEY, v DOUBLE)")
    for number, kind in enumerate(PRODUCER_KINDS):
        producer = grid.producer(kind, name=kind, termination_interval="1d")
        producer.declare_table("kinds", f"host = '{kind}'")
        insert_row(producer, "kinds", number, key="first", host=kind, v=number)
        producer.disconnect()

    grid.execute("CREATE TABLE cleaned (host TEXT PRIMARY KEY, v DOUBLE)")
    producer = grid.producer(termination_interval="1d", auto_timestamp=False, tuple_checking=False)
    producer.declare_table("cleaned", cleanup="v < 0", cleanup_interval="1h", history_retention="7d")
    for second, (host, value) in enumerate([("negative", -1), ("deleted", 1), ("retained", 2)], 10):
        insert_row(producer, "cleaned", second, host=host, v=value)
    assert producer.clean("cleaned") == 1
    grid.execute("DELETE FROM cleaned WHERE host = 'deleted'")
    grid.history("FROM cleaned")  # The query makes the store apply the DELETE.

    send_request(grid, "/v1/sql", {"sql": "CREATE TABLE keyed (n INTEGER)", "key": "create-keyed"})
    send_request(grid, "/v1/tables/keyed/tuples", [{"n": 1}], Idempotency_Key="row-1")
    return {"producer_id": producer.id, "handle": producer.disconnect()}


def create_grants(grid):
    grid.execute("CREATE TABLE jobs (site TEXT, id TEXT, owner TEXT, PRIMARY KEY (site, id))")
    grid.execute("INSERT INTO jobs VALUES ('RAL', '1', 'alice'), ('RAL', '2', 'bob'), ('CERN', '3', 'bob')")
    grid.execute("CREATE VIEW ral_jobs AS SELECT site, id FROM jobs WHERE site = 'RAL'")
    grid.execute("GRANT SELECT ON ral_jobs TO PUBLIC WHERE id <> '1'")
    grid.execute("GRANT SELECT ON jobs TO alice WHERE owner = current_user")
    grid.execute("GRANT INSERT ON jobs TO GROUP RAL WHERE member_of(site)")
    grid.execute("GRANT DELETE ON jobs TO alice WHERE site = 'RAL'")
    try:
        grid.execute("GRANT INSERT ON jobs TO bob WHERE owner = current_user")
    except rgma.PermanentError:  # After 0.1.0, a rule outside the primary key needs WITH OVERWRITE.
        grid.execute("GRANT INSERT ON jobs TO bob WITH OVERWRITE WHERE owner = current_user")
    tokens = {
        "alice": grid.create_token("alice", groups=["RAL"], roles=["creator"])["token"],
        "bob": grid.create_token("bob", expires_in="2d")["token"],
        "revoked": grid.create_token("revoked", roles=["monitor"])["token"],
    }
    grid.revoke_token("revoked")
    with rgma.connect(grid.endpoint().url, token=tokens["alice"]) as alice_grid:
        alice_grid.archiver("alice_jobs", "SELECT * FROM jobs").flush()
    return {"tokens": tokens}


def create_republishers(grid):
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE)")
    republishers = [
        grid.archiver("high_history", "SELECT * FROM load WHERE v > 2", retention="30d", cleanup="v > 99"),
        grid.archiver("all_latest", "SELECT * FROM load", kind="latest"),
        grid.rollup("hourly", "SELECT host, sum(v) AS total, avg(v) AS mean FROM load GROUP BY host", period="1h"),
        grid.watch("alarms", "SELECT v FROM load WHERE v > 4"),
        grid.archiver("paused", "SELECT * FROM load WHERE v < 0"),
    ]
    # This kind stores nothing, so queries can find its tuples only in the archivers.
    producer = grid.producer("resilient", name="load", termination_interval="1d")
    producer.declare_table("load")
    for second, (host, value) in enumerate([("wn1", 1), ("wn1", 3), ("wn2", 5)], 1):
        insert_row(producer, "load", second, host=host, v=value)
    producer.disconnect()
    for republisher in republishers:
        republisher.flush()
    grid.archiver("paused").pause()


def create_consumers(grid, remote_grid):
    grid.execute("CREATE TABLE usage (site TEXT PRIMARY KEY, v INTEGER)")
    named_consumer = grid.continuous("SELECT * FROM usage", name="billing", termination_interval="1d")
    unnamed_consumer = grid.continuous("SELECT v FROM usage", termination_interval="1d")
    for value in (1, 2):
        grid.execute(f"INSERT INTO usage VALUES ('RAL', {value})")
        remote_grid.execute(f"INSERT INTO usage VALUES ('CERN', {value * 10})")
        if value == 1:
            pop_rows(named_consumer, 2)
            named_consumer.commit()
            named_consumer.close()
            pop_rows(unnamed_consumer, 2)

    grid.execute("CREATE TABLE numbers (n INTEGER PRIMARY KEY)")
    send_request(grid, "/v1/tables/numbers/tuples", [{"n": number} for number in range(200)])
    snapshot_consumer = grid.continuous("SELECT n FROM numbers WHERE n < 3", name="snapshot", snapshot=True)
    (first_snapshot_row,) = pop_rows(snapshot_consumer, 1)
    snapshot_consumer.commit()
    snapshot_consumer.close()
    query = {"type": "history", "sql": "SELECT a.n FROM numbers a, numbers b ORDER BY 1"}
    first_frame = json.loads(send_request(grid, "/v1/query", query).splitlines()[0])
    return {
        "cursor": unnamed_consumer.cursor,
        "first_snapshot_value": first_snapshot_row.n,
        "result_id": first_frame["answer"],
    }


def create_submissions(grid):
    done, failed = grid.submit(REPORT.format(17).encode(), name="done"), grid.submit(b"<rteval>", name="failed")
    done.wait(120)
    while failed.status()["state"] != "failed":
        time.sleep(0.05)


def create_harvest(grid):
    grid.execute("CREATE TABLE harvested (id INTEGER, event TEXT)")
    with closing(sqlite3.connect("source.sqlite")) as source:
        source.executescript("CREATE TABLE log (id INTEGER, event TEXT); INSERT INTO log VALUES (1, 'a'), (3, 'c')")
    url, token = grid.endpoint()
    run_rgma(*HARVEST_ARGUMENTS, "--state", "harvest.sqlite", RGMA_URL=url, RGMA_TOKEN=token)


def create_spool(grid):
    grid.execute("CREATE TABLE spooled (n INTEGER)")
    producer = grid.producer(name="spooler", spool="spool", termination_interval="1d")
    producer.declare_table("spooled", "n < 100")
    producer.insert("spooled", [(1,), (100,)])
    assert len(producer.flush()) == 1
    return producer


def write_after_backup(grid):
    """Leave a submission queued, and log records that neither the store nor the deduplication index has."""
    producer = grid.producer(name="unapplied", termination_interval="1d")
    producer.declare_table("unapplied")
    grid.submit(REPORT.format(18).encode(), name="queued")
    insert_row(producer, "unapplied", 2, key="unapplied", n=2)


def run_rgma(*arguments, **environment):
    subprocess.run([sys.executable, __file__, *arguments], env=os.environ | environment, check=True)


@contextmanager
def run_servlet(name, *options, **environment):
    """Yield the URL of `rgma serve`, and end it with SIGKILL."""
    address_path = Path(name, "servlet.json")
    command = [sys.executable, __file__, "serve", "--data", name, "--name", name, "--port", "0", *options]
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            while not address_path.exists():
                assert process.poll() is None, f"servlet {name} exited with status {process.returncode}"
                time.sleep(0.05)
            yield json.loads(address_path.read_text())["url"]
        finally:
            process.kill()
    address_path.unlink()


def write_grid():
    """Write the contents of the archive to the current directory."""
    with ExitStack() as remote_site, run_servlet("RAL") as url:
        admin_token = Path("RAL/admin.token").read_text().strip()
        grid = rgma.connect(url, token=admin_token)
        Path("site.token").write_text(grid.create_token("sites", roles=["site"])["token"])
        remote_url = remote_site.enter_context(run_servlet("CERN", "--registry", url, "--token-file", "site.token"))
        create_tables(grid)
        client_state = create_producers(grid) | create_grants(grid)
        create_republishers(grid)
        client_state |= create_consumers(grid, rgma.connect(remote_url, token=admin_token))
        create_submissions(grid)
        create_harvest(grid)
        spooling_producer = create_spool(grid)
        grid.execute("CREATE TABLE unapplied (n INTEGER)")
        grid.execute("INSERT INTO unapplied VALUES (1)")
        grid.backup("RAL.rgma")
        write_after_backup(grid)
    spooling_producer.insert("spooled", [(2,), (200,)])
    spooling_producer.insert("spooled", pa.table({"n": [3]}))
    spooling_producer.insert_sql("INSERT INTO spooled VALUES (4)", key="fourth")
    spooling_producer.close()
    Path("client.json").write_text(json.dumps(client_state, indent=2))


def pack_directory(directory, archive_path):
    # A short host name may occur in any file by chance.
    private_texts = [text.encode() for text in (str(directory), sys.prefix, socket.gethostname()) if len(text) > 4]
    with tarfile.open(archive_path, "x:xz") as archive:
        for path in sorted(path for path in directory.rglob("*") if path.is_file()):
            assert not any(text in path.read_bytes() for text in private_texts), f"{path} identifies this machine"
            member = tarfile.TarInfo(str(path.relative_to(directory)))  # It has no owner and no modification time.
            member.size, member.mode = path.stat().st_size, 0o600
            with path.open("rb") as file:
                archive.addfile(member, file)


def main():
    is_child = _CLOCK_OFFSET_VARIABLE in os.environ
    start_fixture_clock()
    if is_child:  # The `rgma` command, with the same clock.
        runpy.run_module("rgma_cli", run_name="__main__")
        return
    archive_path = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_grid()
        pack_directory(Path(directory), archive_path)


if __name__ == "__main__":
    main()
