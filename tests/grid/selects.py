"""Generates random tuples and deterministic SELECTs, and evaluates them in a reference DuckDB database."""

import math
import os
from datetime import date
from decimal import Decimal
from typing import NamedTuple

import duckdb
import pyarrow as pa

COLUMNS = "site TEXT, host TEXT, n BIGINT, v DOUBLE, ok BOOLEAN, born DATE, note TEXT"
SCHEMA = pa.schema(
    {"site": pa.string(), "host": pa.string(), "n": pa.int64(), "v": pa.float64(), "ok": pa.bool_()}
    | {"born": pa.date32(), "note": pa.string(), "RgmaTimestamp": pa.timestamp("us", "UTC")}
)
HOSTS = ["a", "B", "b", "é", "日本", "🙂", "it's", "wn1", "wn10", "wn2"]

_TERMS = """
    @site = 'RAL' | @site IN ('CERN', 'DESY') | @site > 'CERN' | @site <> 'DESY' | @host < 'b' | @host >= 'é'
    | @host IN ('a', 'it''s', '日本') | @host LIKE 'wn%' | @n > 1 | @n BETWEEN -1 AND 2 | @n = 9007199254740993
    | @n % 2 = 0 | @n IS NULL | @n NOT IN (1, 2) | @v > 0.5 | @v <= 1 | 2 > @v | @v IS NOT NULL | @v * 2 < @n | @ok
    | NOT @ok | @ok IS NOT TRUE | @born >= '2024-02-29' | @note = '' | @note IS DISTINCT FROM 'x'
    | length(@host) > 1 | coalesce(@v, 0) = 0
"""
_KEYS = """
    @site | @host | @n | @v | @ok | @born | @note | @n % 3 | upper(@host) | @v > 1 | (floor(@v)) | year(@born)
    | coalesce(@note, @site) | CASE WHEN @ok THEN 'A' ELSE 'a' END | date_trunc('hour', @RgmaTimestamp)
    | time_bucket(INTERVAL 2 HOUR, @RgmaTimestamp) | @born - DATE '2024-01-01'
"""
# Doubles are multiples of 0.25, so that their sums are exact in any order.
_NUMERIC_AGGREGATES = """
    count(*) | count(*) | count(*)
    | count(@v) | sum(@n) | sum(@v) | min(@n) | max(@v) | avg(@v) | count_if(@ok) | count(DISTINCT @host)
    | count(DISTINCT @n % 2) | sum(DISTINCT @v) | bit_xor(@n) | bit_and(@n) | max(length(@note)) | sum(@n % 5 * 0.5)
    | count(DISTINCT (@site, @ok))
"""
_EXACT_AGGREGATES = """
    min(@host) | max(@note) | max(@born) | min(@RgmaTimestamp) | bool_and(@ok) | bool_or(@v > 1) | median(@v)
    | quantile_disc(@n, 0.9) | arg_max(length(@host), @host) | min_by(nullif(@n % 3, 0), @n) | max([@n, 1])
    | string_agg(@host, ',' ORDER BY @host) | any_value(@n - @n)
"""
# Their last digits depend on the order of the tuples, so no query sorts or filters by them.
_INEXACT_AGGREGATES = """
    avg(@n) | mean(@n % 7) | stddev(@v) | var_pop(@v) | var_samp(@n % 100) | stddev_pop(@v + 1000)
    | quantile_cont(@v, 0.3) | avg(DISTINCT @v)
"""
_WINDOWS = """
    rank() OVER (ORDER BY v) | sum(v) OVER (PARTITION BY host) | count(*) OVER ()
    | max(n) OVER (PARTITION BY site ORDER BY RgmaTimestamp) | dense_rank() OVER (PARTITION BY ok ORDER BY n DESC)
"""
_JOINS = "JOIN | LEFT JOIN | RIGHT JOIN | FULL JOIN | SEMI JOIN | ANTI JOIN | CROSS JOIN"


def get_seeds(default_count):
    """For a long run, set GRID_SEEDS to a range such as 100-200."""
    first, _, end = os.environ.get("GRID_SEEDS", f"0-{default_count}").partition("-")
    return range(int(first), int(end))


def generate_tuple(rng, site, time):
    values = (
        [None, -1, 0, 1, 1, 2, 3, 7, 2**53, 2**53 + 1, 2**63 - 1, -(2**62)],
        [None, None, -2.5, 0.0, 0.25, 0.5, 1.0, 1.0, 1.75, 3.0, 1024.5],
        [None, True, False],
        [None, date(1969, 12, 31), date(2024, 2, 28), date(2024, 2, 29)],
        [None, "", "x", "X", "ß"],
    )
    return dict(zip(SCHEMA.names, (site, rng.choice(HOSTS), *map(rng.choice, values), time), strict=True))


class Select(NamedTuple):
    sql: str
    is_ordered: bool = False


class SelectGenerator:
    """Generates SELECTs over two tables that have `COLUMNS`."""

    def __init__(self, rng, first_table, second_table, extra_terms=()):
        self._rng, self._first_table, self._second_table = rng, first_table, second_table
        self._terms = " | ".join([_TERMS, *extra_terms])

    def generate_select(self):
        generators = [self._generate_group_by] * 6 + [
            self._generate_top_n,
            self._generate_join,
            self._generate_subquery,
        ] * 2
        return self._rng.choice(
            [*generators, self._generate_distinct, self._generate_window, self._generate_shadowing_alias]
        )()

    def generate_condition(self, prefix="", depth=2):
        if not depth or self._random_bool(0.55):
            return self._choose_one(self._terms, prefix)
        left, right = self.generate_condition(prefix, depth - 1), self.generate_condition(prefix, depth - 1)
        return self._choose_one(
            f"{left} AND {right} | {left} AND {right} | ({left} OR {right}) | NOT ({left} AND {right})"
        )

    def _random_bool(self, probability=0.5):
        return self._rng.random() < probability

    def _choose_one(self, choices, prefix=""):
        return self._rng.choice(choices.split("|")).strip().replace("@", prefix)

    def _choose_several(self, choices, min_count, max_count, prefix=""):
        return list(
            dict.fromkeys(self._choose_one(choices, prefix) for _ in range(self._rng.randint(min_count, max_count)))
        )

    def _generate_where(self, *prefixes):
        terms = [self.generate_condition(prefix) for prefix in prefixes or [""] if self._random_bool(0.6)]
        return f" WHERE {' AND '.join(terms)}" if terms else ""

    def _generate_aggregate(self, choices, prefix):
        return self._choose_one(choices, prefix) + (
            f" FILTER (WHERE {self.generate_condition(prefix, 1)})" * self._random_bool(0.2)
        )

    def _add_order_by(self, sql, terms):
        """Add a random ORDER BY and LIMIT. `terms` must order distinct rows totally."""
        terms = self._rng.sample(terms, len(terms))
        order = ", ".join(f"{term} {self._choose_one(' | DESC | NULLS FIRST | DESC NULLS FIRST')}" for term in terms)
        limit = self._choose_one(" | LIMIT 0 | LIMIT 1 | LIMIT 5 | LIMIT 3 OFFSET 2 | LIMIT 4 OFFSET 9 | OFFSET 2")
        return Select(f"{sql} ORDER BY {order} {limit}", True)

    def _generate_group_by(self):
        prefix = self._choose_one(" | | x.")
        keys = self._choose_several(_KEYS, 0, 2, prefix)
        choices = f"{_NUMERIC_AGGREGATES} | {_EXACT_AGGREGATES} | {_INEXACT_AGGREGATES}"
        values = [self._generate_aggregate(choices, prefix) for _ in range(self._rng.randint(1, 3))]
        if self._random_bool(0.2):
            values.append(
                self._choose_one(f"sum(count(*)) OVER () | 1 + {self._choose_one(_NUMERIC_AGGREGATES, prefix)} % 5")
            )
        names = [f"k{number}" for number in range(len(keys))]
        outputs = [f"{key} AS {name}" for key, name in zip(keys, names, strict=True)]
        outputs += [value + f" AS a{number}" * self._random_bool() for number, value in enumerate(values)]
        key_references = [
            (key, name, str(number)) for number, (key, name) in enumerate(zip(keys, names, strict=True), 1)
        ]
        key_list, reference_list = ", ".join(keys), ", ".join(map(self._rng.choice, key_references))
        grouping = (
            self._choose_one(f"{reference_list} | {reference_list} | ALL | ({key_list})")
            if keys
            else self._choose_one(" | | ALL")
        )
        if has_totals := keys and self._random_bool(0.2):
            parenthesized_keys = ", ".join(f"({key})" for key in keys)
            grouping = self._choose_one(
                f"ROLLUP ({parenthesized_keys}) | CUBE ({parenthesized_keys}) | GROUPING SETS (({keys[0]}), "
                f"({key_list}), ())"
            )
            outputs += [f"grouping({keys[0]}) AS level"] * self._random_bool()
        sql = f"SELECT {', '.join(outputs)} FROM {self._first_table} x{self._generate_where(prefix)}"
        sql += f" GROUP BY {grouping}" * bool(grouping)
        sql += f" HAVING {self._generate_aggregate(_NUMERIC_AGGREGATES, prefix)} > 1" * self._random_bool(0.25)
        if has_totals or not keys or self._random_bool():
            return Select(sql)
        return self._add_order_by(
            sql, [*map(self._rng.choice, key_references), *self._choose_several(_NUMERIC_AGGREGATES, 0, 1, prefix)]
        )

    def _generate_shadowing_alias(self):
        """Generate a query in which an output alias shadows a column."""
        name, inner = self._choose_one("n | v"), self._choose_one("n | x.n | v | x.v")
        output = self._choose_one(f"{inner} % 2 | -{inner} | {inner}")
        source = f"FROM {self._first_table} x{self._generate_where()}"
        reference = self._choose_one(f"{name} | x.{name} | {name} % 3 | ({name})")
        having = self._choose_one(f" | HAVING {reference} > 0 | HAVING max({name}) > 0")
        forms = [
            (
                f"SELECT {output} AS {name}, "
                f"count(*) {source} GROUP BY {self._choose_one(f'1 | n, v | {output}')} {having}",
                2,
            ),
            (f"SELECT host, max({inner}) AS {name} {source} GROUP BY host {having}", 2),
            (f"SELECT {output} AS {name} {source}", 1),
            (f"SELECT n AS v, v AS n {source} {self._choose_one(' | GROUP BY n, v')}", 2),
        ]
        sql, column_count = self._rng.choice(forms)
        return self._add_order_by(sql, [reference, *map(str, range(1, column_count + 1))])

    def _generate_top_n(self):
        if self._random_bool(0.2):
            star = self._choose_one("* | x.* | * EXCLUDE (ok) | * REPLACE (-v AS v) | * RENAME (n AS v, v AS n)")
            return self._add_order_by(f"SELECT {star} FROM {self._first_table} x{self._generate_where()}", SCHEMA.names)
        keys = self._choose_several(_KEYS, 1, 3)
        outputs = ", ".join(f"{key} AS k{number}" for number, key in enumerate(keys))
        terms = [self._rng.choice([key, f"k{number}", str(number + 1)]) for number, key in enumerate(keys)]
        return self._add_order_by(
            f"SELECT {outputs} FROM {self._first_table}{self._generate_where()}",
            terms + self._choose_several(_KEYS, 0, 1),
        )

    def _generate_distinct(self):
        keys, source = self._choose_several(_KEYS, 1, 2), f"FROM {self._first_table}{self._generate_where()}"
        if self._random_bool(0.3):
            return Select(f"SELECT DISTINCT ON (host) host, v {source} ORDER BY host, v DESC", True)
        sql = f"SELECT DISTINCT {', '.join(keys)} {source}"
        return self._add_order_by(sql, keys) if self._random_bool() else Select(sql)

    def _generate_window(self):
        qualify = f" QUALIFY {self._choose_one(_WINDOWS)} > 1" * self._random_bool(0.3)
        sql = (
            "SELECT host, v, "
            f"{self._choose_one(_WINDOWS)} AS w FROM {self._first_table}{self._generate_where()}{qualify}"
        )
        return self._add_order_by(sql, ["host", "v", "w"]) if self._random_bool() else Select(sql)

    def _generate_join(self):
        join = self._choose_one(_JOINS)
        right_table = self._rng.choice([self._first_table, self._second_table, self._second_table])
        on = (
            f"ON a.host = b.host AND {self.generate_condition('a.', 1)} | ON a.n = b.n AND "
            f"{self.generate_condition('b.', 1)}"
        )
        on = "" if "CROSS" in join else self._choose_one(f"{on} | USING (host) | USING (site, ok)")
        prefixes = ["a."] if join[:4] in ("SEMI", "ANTI") else ["a.", "b."]
        source = f"{self._first_table} a {join} {right_table} b {on}"
        if self._random_bool(0.25):
            source += (
                f" {self._choose_one('JOIN | LEFT JOIN | RIGHT JOIN')} (VALUES (1), (2)) c (m) ON m = {prefixes[-1]}n"
            )
        where = self._generate_where(*prefixes)
        if "USING" in on and self._random_bool(0.4):
            where = " WHERE host < 'b'" if "host" in on else " WHERE site = 'RAL'"
        value = self._choose_one(f"count(*) | {self._generate_aggregate(_NUMERIC_AGGREGATES, prefixes[-1])}")
        return Select(f"SELECT {self._choose_one(_KEYS, 'a.')}, {value} FROM {source}{where} GROUP BY 1")

    def _generate_subquery(self):
        first = f"{self._first_table} a{self._generate_where()}"
        second = f"{self._rng.choice([self._first_table, self._second_table, self._second_table])} b"
        filtered, number = second + self._generate_where(), self._generate_aggregate(_NUMERIC_AGGREGATES, "")
        correlated = f"{second} WHERE b.host = a.host AND {self.generate_condition(self._choose_one('a. | b. | '), 1)}"
        groups = f"SELECT host, {number} AS m FROM {filtered} GROUP BY host"
        operator = self._choose_one("UNION | UNION ALL | EXCEPT | EXCEPT ALL | INTERSECT")
        forms = [
            f"SELECT host, (SELECT {number} FROM {filtered}) FROM {first}",
            f"SELECT host, (SELECT {number} FROM {correlated}) FROM {first}",
            f"SELECT n, n {self._choose_one('IN | NOT IN')} (SELECT DISTINCT n FROM {filtered}) FROM {first}",
            f"SELECT v FROM {self._first_table} a WHERE {self._choose_one('NOT | ')} EXISTS (SELECT 1 "
            f"FROM {correlated})",
            f"SELECT v FROM {self._first_table} WHERE v >= (SELECT avg(v) FROM {filtered})",
            f"WITH g AS ({groups}) SELECT a.v, "
            f"m FROM g {self._choose_one('JOIN | FULL JOIN')} {self._first_table} a USING (host)",
            f"WITH g AS ({groups}) SELECT count(*), max(m) FROM g WHERE m > (SELECT min(m) FROM g)",
            f"WITH {self._first_table} AS (SELECT * FROM {first}) SELECT site, "
            f"{number} FROM {self._first_table} GROUP BY ALL",
            f"SELECT ok, count(*) FROM {first} GROUP BY 1 {operator} SELECT ok, count(v) FROM {filtered} GROUP BY 1",
            f"SELECT sum(m) FROM (SELECT host, {number} FROM {filtered} GROUP BY 1) g (h, m) WHERE h > 'a'",
            f"SELECT count(*), sum(v) FROM (SELECT v FROM {first} ORDER BY v DESC LIMIT 7) WHERE v < 1000",
            f"(SELECT v FROM {first} ORDER BY v LIMIT 3) ORDER BY v DESC",
            f"SELECT a.host, m FROM {self._first_table} a, LATERAL (SELECT max(b.v) AS m FROM {correlated}) c",
            f"SELECT * FROM (SELECT count(ok) FROM {first}) g NATURAL JOIN (SELECT count(n) FROM {filtered}) h",
        ]
        return Select(self._rng.choice(forms))


def connect_reference_duckdb():
    connection = duckdb.connect(config={"threads": 1})
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def create_duckdb_table(connection, name, tuples, schema=SCHEMA):
    connection.register("input_rows", pa.Table.from_pylist(tuples, schema))
    connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM input_rows")


def fetch_rows(connection, sql):
    return list(zip(*(column.to_pylist() for column in connection.sql(sql).to_arrow_table().columns), strict=True))


def assert_same_rows(rows, expected, select, context=""):
    rows, expected = ([tuple(map(_normalize_decimal, row)) for row in result] for result in (rows, expected))
    if not select.is_ordered:
        rows, expected = sorted(rows, key=_get_sort_key), sorted(expected, key=_get_sort_key)
    is_same = len(rows) == len(expected) and all(map(_is_close, rows, expected, strict=True))
    assert is_same, f"{select.sql}\n{context}\nactual   {rows}\nexpected {expected}"


def _normalize_decimal(value):
    if isinstance(value, Decimal):
        return float(value) if value.as_tuple().exponent else int(value)
    return value


def _get_sort_key(row):
    return [f"{value + 0:.7g}" if isinstance(value, float) else str(value) for value in row]


def _is_close(row, other_row):
    return all(
        math.isclose(a, b, rel_tol=1e-9) if isinstance(a, float) and isinstance(b, float) else a == b
        for a, b in zip(row, other_row, strict=True)
    )
