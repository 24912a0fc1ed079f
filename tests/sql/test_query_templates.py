"""A query that is bound from a template equals the same query compiled directly."""

import pytest

from rgma import PermanentError
from rgma_servlet.query import compiler
from rgma_servlet.sql.query_compiler import compile_query
from rgma_servlet.sql.query_templates import extract_template


@pytest.fixture
def servlet(start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE t (site TEXT PRIMARY KEY, note TEXT, n INTEGER, \"a = 'b'\" TEXT)")
    return servlet


@pytest.fixture
def bind_template(servlet):
    """Returns a function that compiles a query through its template, or returns None, and checks the result."""

    def find_table(name):
        return servlet.servlet.tables.schema.find_by_name(name)[0].table

    def bind(sql, params=None):
        if not (template := extract_template(sql, params)):
            return None
        query = template.bind_texts(compile_query(template.sql, template.params, find_table))
        assert query in (None, compile_query(sql, params, find_table)), sql
        return query

    return bind


def test_equalities_share_template(bind_template):
    for sql, params in (
        ("SELECT * FROM t WHERE site = 'p' AND (note='')", None),
        ("SELECT n FROM t WHERE site in ( 'p','q' , 'p') AND note LIKE 'a%'", None),
        ("SELECT site, sum(n) FROM t WHERE site = '東京 \"$1\" ?;' GROUP BY 1", None),
        ("SELECT date_trunc('hour', RgmaTimestamp), 'x = ' FROM t WHERE n = '01' AND note <> 'it''s'", None),
        ("SELECT n FROM t WHERE site = 'p' AND RgmaTimestamp >= '2026-01-01' ORDER BY n LIMIT 3", None),
        ("SELECT \"a = 'b'\" FROM t WHERE site = 'p' AND note = 'it''s'", None),
        ("SELECT n FROM t WHERE ? = site AND n > ? AND note IN ?", ["p", 3, ["a", "it's", "a\\b", "\n"]]),
        ("SELECT count(*) FROM t WHERE site IN ('p', $site)", {"site": "q"}),
    ):
        assert bind_template(sql, params), sql


def test_other_texts_are_compiled_directly(bind_template):
    for sql, params in (
        ("SELECT n FROM t WHERE site = 'p' AND site = 'p'", None),
        ("SELECT n FROM t WHERE site = 'p' AND site IN ('p', 'it''s')", None),
        ("SELECT n FROM t WHERE site = $1 AND site = $2 AND note = $1 AND n = $2", ["1", "1"]),
        ("SELECT n FROM t WHERE site = 'p' OR note = 'a'", None),
        ("SELECT n FROM t WHERE site NOT IN ('p')", None),
        ("SELECT site = 'p' FROM t", None),
        ("SELECT n FROM t WHERE site = 'p' || 'q'", None),
        ("SELECT n FROM t WHERE RgmaTimestamp = '2026-01-01'", None),
        ("SELECT n FROM t WHERE note = 'a' -- AND site = 'p'", None),
        ("SELECT n FROM t WHERE site = 'a\\1'", None),
        ("SELECT n FROM t WHERE site = ?", ["' OR 'a' = 'a"]),
        ("SELECT n FROM t WHERE site = 'p'", {"unused": "q"}),
        ("SELECT date_trunc(?, RgmaTimestamp) FROM t", ["hour"]),
        ("SELECT 1 FROM t, t AS u WHERE t.site = 'p'", None),
    ):
        assert bind_template(sql, params) is None, sql


def test_servlet_compiles_template_once(servlet, monkeypatch):
    grid, compiled_sqls, resolve_query = servlet.connect(), [], compiler.resolve_query
    with grid.producer() as producer:
        producer.declare_table("t")
        producer.insert("t", [{"site": site, "n": n} for n, site in enumerate("pqr")])
    monkeypatch.setattr(
        compiler, "resolve_query", lambda sql, *rest: compiled_sqls.append(sql) or resolve_query(sql, *rest)
    )
    for n, site in enumerate("pqr"):
        assert list(grid.latest(f"SELECT n FROM t WHERE site = '{site}'")) == [(n,)]
        assert list(grid.history("SELECT n + 1 FROM t WHERE site = ?", [site])) == [(n + 1,)]
    assert len(compiled_sqls) == 2
    with pytest.raises(PermanentError, match=r"near .*site = 'p'"):
        grid.history("SELECT n FROM t WHERE site = 'p' )")
