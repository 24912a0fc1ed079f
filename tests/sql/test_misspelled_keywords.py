"""A syntax error names a misspelled keyword, and not the valid token after it."""

import pytest

from rgma import PermanentError
from rgma_servlet.sql.parsing import parse_select


def get_error_message(sql):
    with pytest.raises(PermanentError) as exc_info:
        parse_select(sql, None)
    assert exc_info.value.code == "bad_sql"
    return exc_info.value.reason


@pytest.mark.parametrize(
    ("prefix", "misspelling", "suffix", "keyword"),
    [
        ("SELECT host ", "FORM", " t", "FROM"),
        ("SELECT * ", "form", " t", "FROM"),
        ("SELECT host, avg(v)\n", "FRM", " t\nGROUP BY host", "FROM"),
        ("SELECT v AS w ", "FORM", " t", "FROM"),
        ("SELECT '😀' ", "FORM", " t WERE v > 1", "FROM"),
        ("SELECT * FROM (SELECT host ", "FORM", " t)", "FROM"),
        ("SELECT * FROM t ", "WERE", " v > 1", "WHERE"),
        ("SELECT host FROM t ", "GRUOP", " BY host", "GROUP"),
        ("SELECT host FROM t ", "ODER", " BY host", "ORDER"),
        ("SELECT host FROM t ", "LIMT", " 5", "LIMIT"),
        ("SELECT host FROM t ", "JION", " u ON t.a = u.a", "JOIN"),
        ("SELECT host FROM t WHERE v > 1 ", "ADN", " v < 2", "AND"),
        ("SELECT host FROM t WHERE v ", "BETWEN", " 1 AND 2", "BETWEEN"),
    ],
)
def test_the_error_is_at_the_misspelled_keyword(prefix, misspelling, suffix, keyword):
    lines = (prefix + misspelling).split("\n")
    message = get_error_message(prefix + misspelling + suffix)
    assert message.startswith(f"syntax error at line {len(lines)}, column {len(lines[-1])}, near `")
    assert message.endswith(f"{misspelling}`; did you mean {keyword}?")


@pytest.mark.parametrize(
    "sql", ["SELECT host name t", 'SELECT host "FORM" t', "SELECT form FROM t WHERE ) ", "SELECT host, form ) FROM t"]
)
def test_no_keyword_is_suggested_where_none_would_help(sql):
    message = get_error_message(sql)
    assert message.startswith("syntax error") and "did you mean" not in message


def test_a_name_that_resembles_a_keyword_stays_valid():
    assert parse_select("SELECT host form FROM t were", None).selects[0].alias == "form"
