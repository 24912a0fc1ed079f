"""Makes date and time functions of a timestamp column bypass DuckDB's time zone library, which is several times slower.

The session's time zone is always UTC, so a TIMESTAMPTZ has the same fields as the TIMESTAMP of the same microsecond.
"""

from sqlglot import exp

from rgma_servlet.model.tables import METADATA, Table
from rgma_servlet.sql import allowlist

_UNITS = frozenset({"second", "minute", "hour", "day", "week", "month", "quarter", "year"})
_FIELDS = _UNITS | {"dayofmonth", "dayofweek", "dayofyear", "isodow", "isoyear", "weekday", "weekofyear"}
_TRUNCATING_FUNCTIONS = frozenset({"date_trunc", "datetrunc"})
_EXTRACTING_FUNCTIONS = frozenset({"date_part", "datepart"})


def rewrite_utc_functions(select: exp.Select, table: Table) -> None:
    """Rewrite, in place, the calls in a SELECT that has no subquery and reads only `table`."""
    names = {column.name.lower() for column in (*table.published_columns, *METADATA) if column.kind == "timestamp"}
    # In some clauses, an alias takes precedence over a column.
    names -= {alias.alias.lower() for alias in select.find_all(exp.Alias)}
    for column in list(select.find_all(exp.Column)):
        call, where = column.parent, column.find_ancestor(exp.Where)
        while isinstance(call, exp.Paren):
            call = call.parent
        # DuckDB converts some conditions on such calls to ranges, by which it skips row groups.
        if column.name.lower() not in names or call is None or (where and where.parent is select):
            continue
        if _returns_timestamp(call):
            _wrap_node(call, "make_timestamptz")
        elif not _returns_field(call):
            continue
        _wrap_node(column, "make_timestamp")


def _returns_timestamp(call: exp.Expr) -> bool:
    if not isinstance(call, exp.Anonymous) or len(call.expressions) != 2:
        return False
    name, first_argument = call.name.lower(), call.expressions[0]
    if name == "time_bucket":  # The two implementations accept different combinations of units.
        return isinstance(first_argument, exp.Interval) and first_argument.name.isdecimal()
    return name in _TRUNCATING_FUNCTIONS and _is_one_of(first_argument, _UNITS)


def _returns_field(call: exp.Expr) -> bool:
    if isinstance(call, exp.Extract):
        return call.this.name.lower() in _FIELDS
    if isinstance(call, exp.Cast):
        return call.is_type("date")
    name, arguments = allowlist.get_function_name(call), list(call.iter_expressions())
    if name in _EXTRACTING_FUNCTIONS:
        return len(arguments) == 2 and _is_one_of(arguments[0], _FIELDS)
    return len(arguments) == 1 and name in _FIELDS


def _is_one_of(node: exp.Expr, values: frozenset[str]) -> bool:
    return node.is_string and node.name.lower() in values


def _wrap_node(node: exp.Expr, constructor: str) -> None:
    """Convert between TIMESTAMP and TIMESTAMPTZ through epoch microseconds, because a cast would use the time zone."""
    microseconds = exp.Anonymous(this="epoch_us")
    node.replace(exp.Anonymous(this=constructor, expressions=[microseconds]))
    microseconds.append("expressions", node)
