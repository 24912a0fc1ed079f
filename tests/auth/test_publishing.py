"""INSERT privileges, and ownership of producers, consumers and tables."""

import pyarrow as pa

from rgma.codec import wire
from tests.harness.load import expect_error


def test_insert_rule_restricts_site_to_matching_tuples(grid, connect_as, jobs_table):
    grid.execute(f"GRANT INSERT ON {jobs_table} TO GROUP sites WITH OVERWRITE WHERE member_of(site)")
    ral = connect_as("ral-agent", groups=["sites", "RAL"])
    with ral.producer(tuple_checking=False) as producer:
        producer.declare_table(jobs_table, predicate="site = 'CERN'")
        for insert in (
            lambda: producer.insert(jobs_table, [{"id": "4", "site": "RAL"}, {"id": "5", "site": "CERN"}]),
            lambda: producer.insert(jobs_table, pa.table({"id": ["4", "5"], "site": ["RAL", None]})),
            lambda: producer.insert_sql(f"INSERT INTO {jobs_table} (id, site) VALUES ('4', 'RAL'), ('5', 'ral')"),
            lambda: ral.execute(f"INSERT INTO {jobs_table} (id, site) VALUES ('4', 'RAL'), ('5', 'CERN')"),
        ):
            with expect_error("forbidden", "row 1, column site"):
                insert()
        rows = [{"id": "6", "site": "CERN"}, {"id": "7", "site": "RAL"}]
        skipped = producer.insert(jobs_table, rows, on_error="skip")
        assert [(rejected_row.row, rejected_row.code) for rejected_row in skipped] == [(0, "forbidden")]
        grid.execute(f"REVOKE INSERT ON {jobs_table} FROM GROUP sites")
        with expect_error("forbidden"):
            producer.insert(jobs_table, [{"id": "8", "site": "RAL"}])
    assert list(grid.history(f"SELECT id FROM {jobs_table} WHERE id > '3'")) == [("7",)]


def test_select_and_insert_are_separate_privileges(grid, connect_as, jobs_table):
    grid.execute(f"GRANT INSERT ON {jobs_table} TO writer")
    grid.execute(f"GRANT SELECT ON {jobs_table} TO reader")
    with expect_error("forbidden"):
        connect_as("writer").history(f"SELECT * FROM {jobs_table}")
    with connect_as("reader").producer() as producer, expect_error("forbidden", "GRANT INSERT"):
        producer.declare_table(jobs_table)


def test_a_creator_owns_its_tables(grid, connect_as):
    create_sql = "CREATE TABLE owned (a TEXT)"
    with connect_as("unprivileged").producer() as producer, expect_error("forbidden", "role creator"):
        producer.declare_table("owned", create=create_sql)
    creator = connect_as("owner", roles=["creator"])
    with creator.producer() as producer:
        producer.declare_table("owned", create=create_sql)
        producer.insert("owned", [("x",)])
    creator.execute("GRANT SELECT ON owned TO unprivileged")
    assert list(connect_as("unprivileged").history("SELECT a FROM owned")) == [("x",)]
    with connect_as("other_creator", roles=["creator"]).producer() as producer, expect_error("forbidden"):
        producer.declare_table("owned", create=create_sql)
    creator.execute("DROP TABLE owned")
    grid.execute(create_sql)
    with expect_error("forbidden"):
        connect_as("unprivileged").history("SELECT a FROM owned")
    grid.execute("DROP TABLE owned")


def test_producers_and_consumers_belong_to_their_creators(grid, connect_as, jobs_table):
    grid.execute(f"GRANT ALL ON {jobs_table} TO PUBLIC")
    erin, frank = connect_as("erin"), connect_as("frank")
    sql = f"SELECT id FROM {jobs_table}"
    with erin.continuous(sql, name="watch") as erin_consumer, frank.continuous(sql, name="watch"):
        producer = erin.producer(name="probe")
        producer.declare_table(jobs_table, cleanup="false")
        with frank.producer(name="probe") as frank_producer:
            assert frank_producer.id != producer.id
        handle = producer.disconnect()
        with expect_error("forbidden"):
            frank.reconnect(handle)
        with expect_error("forbidden"):
            frank.cancel_cleanup(producer.id, jobs_table)
        frank.drop_consumer(erin_consumer.id)
        connect_as("erin").reconnect(handle).insert(jobs_table, [{"id": "4"}])
        assert erin_consumer.pop(timeout=10) == [("4",)]
        grid.drop_consumer(erin_consumer.id)
        with expect_error("unknown_consumer"):
            erin_consumer.pop(timeout=0)


def test_forged_handle_of_purged_producer_cannot_clean_up_its_tuples(start_embedded):
    servlet = start_embedded()
    admin = servlet.connect()
    admin.execute("CREATE TABLE t (a TEXT)")
    admin.execute("GRANT INSERT ON t TO PUBLIC")
    with admin.producer() as producer:
        producer.declare_table("t")
        producer.insert("t", [("kept",)])
    servlet.clock.advance(8 * 86400)
    servlet.run_jobs("expiry")
    other_client = servlet.connect(token=admin.create_token("other")["token"])
    with other_client.reconnect(wire.encode_opaque("handle", [producer.id, {}])) as claimed_producer:
        claimed_producer.declare_table("t", cleanup="true")
        assert claimed_producer.clean("t") == 0
    assert list(admin.history("SELECT a FROM t")) == [("kept",)]


def test_cleanup_removes_only_tuples_its_owner_may_insert(start_embedded):
    servlet = start_embedded()
    admin = servlet.connect()
    admin.execute("CREATE TABLE t (site TEXT)")
    admin.execute("GRANT INSERT ON t TO agent")
    with servlet.connect(token=admin.create_token("agent")["token"]).producer() as producer:
        producer.declare_table("t", cleanup="true")
        producer.insert("t", [("RAL",), ("CERN",)])
        with expect_error("unsupported_sql"):
            producer.declare_table("t", cleanup="EXISTS (SELECT 1 FROM RgmaProducers)")
    for statement, expected_count in (
        ("REVOKE INSERT ON t FROM agent", 2),
        ("GRANT INSERT ON t TO agent WHERE site = 'RAL'", 1),
    ):
        admin.execute(statement)
        servlet.restart()
        servlet.clock.advance(61)
        servlet.run_jobs("cleanup")
        assert len(admin.history("SELECT * FROM t")) == expected_count
