"""Allowlist of the functions and syntax nodes in a user's SELECT. Anything else is rejected."""

import math
import re

from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import build_unknown_name_error

# No listed function reads a file, a setting or DuckDB's catalog.
_AGGREGATE_NAMES = """
    any_value approx_count_distinct approx_quantile arg_max arg_min argmax argmin array_agg avg bit_and bit_or bit_xor
    bool_and bool_or corr count count_if countif covar_pop covar_samp entropy first geomean group_concat grouping
    kurtosis last list listagg mad max max_by mean median min min_by mode percentile_cont percentile_disc product
    quantile quantile_cont quantile_disc regr_intercept regr_r2 regr_slope skewness stddev stddev_pop stddev_samp
    string_agg sum var_pop var_samp variance weighted_avg
"""
_WINDOW_FUNCTION_NAMES = (
    "cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number"
)
_SCALAR_FUNCTION_NAMES = """
    abs acos asin atan atan2 cbrt ceil ceiling coalesce cos cosh degrees exp floor greatest ifnull isfinite isinf isnan
    least ln log log10 log2 mod nullif pi pow power radians round round_even sign sin sinh sqrt tan tanh trunc
    ascii char_length character_length chr concat concat_ws contains ends_with format format_bytes instr lcase left len
    length levenshtein lower lpad ltrim md5 prefix printf regexp_extract regexp_extract_all regexp_full_match
    regexp_matches regexp_replace replace reverse right rpad rtrim sha1 sha256 split_part starts_with string_split
    strlen strpos substr substring suffix translate trim ucase upper
    array_to_string list_contains list_distinct list_extract list_sort
    date date_add date_diff date_part date_sub date_trunc datediff datepart datetrunc day dayname dayofmonth dayofweek
    dayofyear epoch epoch_ms epoch_us extract hour isodow isoyear last_day make_date make_time make_timestamp
    microsecond millisecond minute month monthname quarter second strftime strptime time_bucket timezone to_days
    to_hours to_microseconds to_milliseconds to_minutes to_seconds to_timestamp try_strptime week weekday weekofyear
    year
"""
CLOCK_FUNCTIONS = frozenset({"now", "current_timestamp", "current_date", "today"})
AGGREGATES = frozenset(_AGGREGATE_NAMES.split())
SCALAR_FUNCTIONS = frozenset(_SCALAR_FUNCTION_NAMES.split())
FUNCTIONS = (
    SCALAR_FUNCTIONS | CLOCK_FUNCTIONS | {"random", "unnest", *(_AGGREGATE_NAMES + _WINDOW_FUNCTION_NAMES).split()}
)

_OPERATOR_NODE_NAMES = """
    Add And Array AtTimeZone Between BitwiseAnd BitwiseLeftShift BitwiseNot BitwiseOr BitwiseRightShift Boolean Case
    Cast Column DPipe DataType DataTypeParam Div EQ Escape GT GTE Glob ILike Identifier If In IntDiv Interval Is LT LTE
    Like Literal Mod Mul NEQ Neg Not Null NullSafeEQ NullSafeNEQ Or Paren Placeholder Pow RegexpFullMatch Sub TryCast
    Tuple Var
"""
_CLAUSE_NODE_NAMES = """
    Alias All Any CTE Cube Distinct Except Exists Fetch Filter From Group Grouping GroupingSets Having IgnoreNulls
    Intersect Join Lateral Limit LimitOptions Offset Order Ordered Qualify RespectNulls Rollup Select Star Subquery
    Table TableAlias Union Values Where Window WindowSpec With WithinGroup
"""
OPERATORS = frozenset(getattr(exp, name) for name in _OPERATOR_NODE_NAMES.split())
_ALLOWED_NODES = OPERATORS | frozenset(getattr(exp, name) for name in _CLAUSE_NODE_NAMES.split())

# A cast uses the type that the same name has in CREATE TABLE, which is wider than DuckDB's.
_CAST_TYPES = {
    "INT": "BIGINT",
    "SMALLINT": "BIGINT",
    "BIGINT": "BIGINT",
    "FLOAT": "DOUBLE",
    "DOUBLE": "DOUBLE",
    "TIMESTAMP": "TIMESTAMPTZ",
    "TIMESTAMPNTZ": "TIMESTAMPTZ",
    "TIMESTAMPTZ": "TIMESTAMPTZ",
    **{name: name for name in ("BOOLEAN", "CHAR", "VARCHAR", "TEXT", "DATE", "TIME", "DECIMAL", "INTERVAL")},
}
_TABLE_PARENT_NODES = (exp.From, exp.Join, exp.Lateral, exp.Subquery)
_TABLE_SOURCE_NODES = (exp.Table, exp.Query, exp.Values, exp.Lateral)
_BOUNDED_WIDTH = re.compile(r"\d{1,3}")
_UNBOUNDED_FORMAT_FIELD = re.compile(r"%[^%a-zA-Z]{0,20}(\*|\d{4})|\{[^{}:]*:[^{}]{0,20}(\{|\d{4})")
_MAX_GROWTH_FACTOR = 10_000
# Assumed when the replacement is not a literal.
_DEFAULT_GROWTH_FACTOR = 10
_WORDS_AND_SPACES = re.compile(r"[\w ]*")


def get_function_name(node: exp.Expr) -> str | None:
    """Return the lowercase name of the function that `node` calls, or None if it is not a call."""
    if type(node) in _ALLOWED_NODES or not isinstance(node, exp.Func):
        return None
    if isinstance(node, exp.Anonymous):
        return node.name.lower()
    # The remaining calls have special syntax, such as EXTRACT(a FROM b). Some, such as COLLATE, have no name.
    name = node.sql("duckdb", comments=False).partition("(")[0].lower()
    return name if name.isidentifier() else None


def is_row_local(node: exp.Expr) -> bool:
    """Return whether `node` itself is deterministic and depends on no other tuple and not on the clock."""
    return type(node) in OPERATORS or get_function_name(node) in SCALAR_FUNCTIONS


def check_allowlist(tree: exp.Expr) -> None:
    """Raise `PermanentError` if `tree` has a function or node outside the allowlist. Widens cast types in place."""
    for node in tree.walk():
        if (name := get_function_name(node)) is not None:
            if name not in FUNCTIONS:
                raise build_unknown_name_error("function", name, FUNCTIONS, " that a query may use")
        elif type(node) not in _ALLOWED_NODES:
            raise _build_unsupported_error(node)
        # In table position, DuckDB would treat a function as a table function and a string as a table name.
        if isinstance(node, _TABLE_PARENT_NODES) and not isinstance(node.this, _TABLE_SOURCE_NODES):
            raise _build_unsupported_error(node)
        if isinstance(node, exp.DataType):
            if (widened_type := _CAST_TYPES.get(getattr(node.this, "name", ""))) is None:
                raise _build_unsupported_error(node)
            node.set("this", exp.DataType.Type[widened_type])
        # Only literals and identifiers are quoted in generated SQL, so all other text must consist of word characters.
        words = (value for value in node.args.values() if isinstance(value, str))
        if not isinstance(node, exp.Literal | exp.Identifier) and not all(map(_WORDS_AND_SPACES.fullmatch, words)):
            raise _build_unsupported_error(node)


def check_string_growth(tree: exp.Expr) -> None:
    """Raise `PermanentError` (`too_large`) if a call could build a huge string.

    DuckDB's memory limit does not cover a value under construction.
    """
    growth_by_scope: dict[int, float] = {}
    for call in filter(_is_replace_call, tree.find_all(exp.Anonymous)):
        scope = id(call.parent_select)  # The output of one SELECT may be the input of the next.
        growth_by_scope[scope] = max(growth_by_scope.get(scope, 1), _estimate_growth_factor(call))
    if math.prod(growth_by_scope.values()) > _MAX_GROWTH_FACTOR:
        reason = f"the nested replace calls could make a string over {_MAX_GROWTH_FACTOR:,} times as long"
        raise PermanentError(ErrorCode.TOO_LARGE, reason)
    for call in tree.find_all(exp.Anonymous):
        name, arguments = call.name.lower(), call.expressions
        if name in ("lpad", "rpad") and len(arguments) > 1:
            is_bounded = isinstance(arguments[1], exp.Literal) and bool(_BOUNDED_WIDTH.fullmatch(arguments[1].name))
        elif name in ("printf", "format") and arguments:
            is_bounded = arguments[0].is_string and not _UNBOUNDED_FORMAT_FIELD.search(arguments[0].name)
        else:
            continue
        if not is_bounded:
            raise PermanentError(ErrorCode.TOO_LARGE, f"{name} accepts only literal widths of up to 999")


def _is_replace_call(node: exp.Expr) -> bool:
    return isinstance(node, exp.Anonymous) and node.name.lower().endswith("replace") and len(node.expressions) > 2


def _estimate_growth_factor(node: exp.Expr | None) -> float:
    """Return the factor by which `node` and its enclosing replace calls can lengthen a string."""
    growth_factor = 1.0
    while node is not None:
        if _is_replace_call(node):
            pattern, replacement = node.expressions[1:3]
            is_literal_pattern = pattern.is_string and node.name.lower() == "replace"
            growth_factor *= (
                max(len(replacement.name) / max(len(pattern.name) * is_literal_pattern, 1), 1)
                if replacement.is_string
                else _DEFAULT_GROWTH_FACTOR
            )
        node = node.parent
    return growth_factor


def _build_unsupported_error(node: exp.Expr) -> PermanentError:
    return PermanentError(ErrorCode.UNSUPPORTED_SQL, f"a query cannot use `{node.sql('duckdb', comments=False):.80}`")
