"""Parses a user's SELECT or condition into a validated syntax tree with bound parameters, and generates SQL from it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from sqlglot import Dialect, exp
from sqlglot.errors import ErrorLevel, ParseError, SqlglotError

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value
from rgma_servlet.sql import allowlist
from rgma_servlet.sql.misspellings import find_misspelling
from rgma_servlet.sql.scanner import Scanner
from rgma_servlet.sql.tokenizer_fixes import adjust_tokens
from rgma_servlet.validation.values import CONVERTERS, ConversionError, convert_timestamp

Params = list[Any] | dict[str, Any] | None

_DIALECT = Dialect.get_or_raise("duckdb")
_MAX_REPEATED_PARAM_BYTES = 16 << 20
# Approximate size of a literal node in the syntax tree.
_BYTES_PER_LITERAL = 200


def parse_select(sql: str, params: Params) -> exp.Query:
    """Parse one SELECT, check it against the allowlist and bind `params`. Raises `PermanentError` if it is invalid."""
    first_token = Scanner(sql[:10_000]).peek().upper()
    if first_token not in ("SELECT", "WITH", "FROM", "(", ""):
        reason = (
            f"a query starts with SELECT, not `{first_token:.40}`. The other statements are "
            "CREATE, ALTER, DROP, SHOW, DESCRIBE, INSERT, DELETE, GRANT and REVOKE"
        )
        raise PermanentError(ErrorCode.BAD_SQL, reason)
    tree = _parse_and_validate(sql, params, None)
    while isinstance(tree, exp.Subquery) and tree.is_wrapper:
        tree = tree.this.pop()
    if not isinstance(tree, exp.Query) or not tree.selects:
        raise PermanentError(ErrorCode.BAD_SQL, "a query is one SELECT of one or more columns")
    return tree


def parse_condition(text: str, prepare: Callable[[exp.Expr], None] | None = None, params: Params = None) -> exp.Expr:
    """Parse a condition, with or without a leading WHERE. `prepare` may modify the tree before it is validated."""
    return _parse_and_validate(text, params, exp.Where if Scanner(text).accept("WHERE") else exp.Condition, prepare)


def generate_sql(tree: exp.Expr) -> str:
    """Return `tree` as DuckDB SQL with quoted identifiers."""
    with convert_parse_errors():
        return tree.sql(_DIALECT, identify=True, comments=False, unsupported_level=ErrorLevel.RAISE)


def substitute_columns(condition: str, expressions: Mapping[str, str]) -> str:
    """Replace columns in the generated SQL `condition` with the SQL in `expressions`, keyed by column name."""
    if not any(quote_identifier(name) in condition for name in expressions):
        return condition
    tree = exp.Paren(this=parse_condition(condition))
    for column in list(tree.find_all(exp.Column)):
        if column.name in expressions:
            column.replace(exp.Var(this=expressions[column.name]))
    return generate_sql(tree)


def format_expression(expression: exp.Expr) -> str:
    """Return `expression` as readable SQL, for error messages and as the default name of a result column."""
    return expression.sql(_DIALECT, normalize_functions="lower", comments=False, unsupported_level=ErrorLevel.IGNORE)


def add_quoting_hint(error: PermanentError, column: exp.Column) -> PermanentError:
    """Add a hint to an unknown-column `error` for cases like `site = "RAL"`, where a string was probably intended."""
    if column.this.args.get("quoted") and isinstance(column.parent, exp.Predicate) and column.arg_key != "this":
        return PermanentError(error.code, f"{error.reason.partition('; did you')[0]}; text goes in single quotes")
    return error


def alias_computed_columns(tree: exp.Query) -> None:
    """Give each computed column its SQL text as an alias. Call this before names in `tree` are rewritten."""
    select: exp.Expr = tree
    while not isinstance(select, exp.Select) and select.this:
        select = select.this
    aliased_outputs = [
        node if isinstance(node, exp.Alias | exp.Column | exp.Star) else _add_default_alias(node)
        for node in select.expressions
    ]
    select.set("expressions", aliased_outputs)


def _add_default_alias(node: exp.Expr) -> exp.Expr:
    return node if node.alias else exp.Alias(this=node, alias=exp.to_identifier(format_expression(node), quoted=True))


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def build_timestamp_literal(micros: int) -> exp.Expr:
    return _build_cast(wire.from_micros(micros).isoformat(), "TIMESTAMPTZ")


def restrict_to_producers(sql: str, params: Params, producer_ids: list[int]) -> str:
    """Return the continuous query `sql`, restricted to tuples from `producer_ids`."""
    if not isinstance(tree := parse_select(sql, params), exp.Select):
        return generate_sql(tree)
    alias_computed_columns(tree)
    id_literals = [exp.Literal.string(f"{producer_id:016x}") for producer_id in producer_ids]
    return generate_sql(tree.where(exp.In(this=exp.column("RgmaProducer"), expressions=id_literals)))


def bind_current_time(tree: exp.Expr, now: int) -> bool:
    """Replace now() and other clock functions with `now`, in epoch microseconds. Return whether there were any."""
    calls = [(node, name) for node in tree.find_all(exp.Func) if (name := allowlist.get_function_name(node))]
    calls = [(node, name) for node, name in calls if name in allowlist.CLOCK_FUNCTIONS]
    for node, name in calls:
        timestamp_node = build_timestamp_literal(now)
        node.replace(exp.cast(timestamp_node, "DATE") if name in ("current_date", "today") else timestamp_node)
    return bool(calls)


@contextmanager
def convert_parse_errors() -> Iterator[None]:
    """Re-raise sqlglot errors as `PermanentError` (`bad_sql`), and excessive recursion as `too_large`."""
    try:
        yield
    except ParseError as error:
        detail = error.errors[0] if error.errors else {}
        context = f"{detail.get('start_context', '')[-30:]}{detail.get('highlight', ''):.40}"
        is_keyword = str(detail.get("highlight")).upper() in _DIALECT.tokenizer_class.KEYWORDS
        hint = "; as a name, a keyword needs double quotes" if is_keyword and context[-1].isalpha() else ""
        raise _build_syntax_error(detail.get("line"), detail.get("col"), context, hint) from None
    except SqlglotError as error:
        raise PermanentError(ErrorCode.BAD_SQL, f"cannot read the SQL: {error.__cause__ or error}") from None
    except RecursionError:
        reason = "the SQL is nested too deeply; for a long list of alternatives, use IN"
        raise PermanentError(ErrorCode.TOO_LARGE, reason) from None


def _build_syntax_error(line: int | None, column: int | None, context: str, hint: str) -> PermanentError:
    return PermanentError(ErrorCode.BAD_SQL, f"syntax error at line {line}, column {column}, near `{context}`{hint}")


def _parse_statements(sql: str, into: type[exp.Expr] | None) -> list[exp.Expr | None]:
    def parse_text(text: str) -> list[exp.Expr | None]:
        tokens, parser = adjust_tokens(_DIALECT.tokenize(text), text), _DIALECT.parser()
        return parser.parse_into(into, tokens, text) if into else parser.parse(tokens, text)

    try:
        return parse_text(sql)
    except ParseError as error:
        if not (misspelling := find_misspelling(sql, error, _DIALECT, parse_text)):
            raise
    token, keyword = misspelling
    context = sql[max(token.start - 30, 0) : token.end + 1]
    raise _build_syntax_error(token.line, token.col, context, f"; did you mean {keyword}?")


def _parse_and_validate(
    sql: str, params: Params, into: type[exp.Expr] | None, prepare: Callable[[exp.Expr], None] | None = None
) -> exp.Expr:
    _check_text(sql, ErrorCode.BAD_SQL)
    sql = sql.removeprefix("\ufeff")  # sqlglot would treat a byte order mark as a letter.
    with convert_parse_errors():
        parsed = _parse_statements(sql, into)
        trees = [tree for tree in parsed if tree is not None and not isinstance(tree, exp.Semicolon)]
        if len(trees) != 1:
            reason = "there is text after the statement" if trees else "the SQL is empty"
            raise PermanentError(ErrorCode.BAD_SQL, reason)
        # The parentheses give the root a parent, so that it can be replaced like any other node.
        root = exp.Paren(this=trees[0].this if isinstance(trees[0], exp.Where) else trees[0])
        if prepare:
            prepare(root)
        allowlist.check_allowlist(root)
        _bind_params(root, params)
        allowlist.check_string_growth(root)
    tree: exp.Expr = root.this.pop()
    return tree


def _bind_params(tree: exp.Expr, params: Params) -> None:
    values = params if isinstance(params, dict) else {str(index + 1): value for index, value in enumerate(params or ())}
    placeholders = list(tree.find_all(exp.Placeholder))
    placeholder_names = {placeholder.name for placeholder in placeholders}
    if isinstance(params, dict):
        if missing_names := placeholder_names - set(values):
            raise PermanentError(ErrorCode.BAD_PARAMS, f"params has no value for ${min(missing_names)}")
    elif placeholder_names != set(values):
        reason = f"the SQL takes {len(placeholder_names)} params, and was given {len(values)}"
        raise PermanentError(ErrorCode.BAD_PARAMS, reason)
    _check_repeated_size(placeholders, values)

    def bind_placeholder(node: exp.Expr) -> exp.Expr | list[exp.Expr]:
        if not isinstance(node, exp.Placeholder):
            return node
        if not isinstance(value := values[node.name], list):
            return _build_literal(value)
        literals = list(map(_build_literal, value))
        return literals if _is_in_list_item(node) else exp.Array(expressions=literals)

    # Replacing list items one by one takes quadratic time; this takes linear time.
    parents_by_id = {id(node.parent): node.parent for node in placeholders if node.parent}
    for parent in parents_by_id.values():
        if isinstance(parent, exp.In) and isinstance(parent.args.get("field"), exp.Placeholder):
            parent.set("expressions", [parent.args.pop("field")])  # IN ? is IN (?).
        exp.replace_children(parent, bind_placeholder)
        if isinstance(parent, exp.In) and not any(map(parent.args.get, ("expressions", "field", "query"))):
            parent.replace(exp.false())  # SQL has no syntax for an empty IN list.


def _check_repeated_size(placeholders: list[exp.Placeholder], values: Mapping[str, Any]) -> None:
    """Limit the size added by repeated parameters. The request size bounds only the first use of each."""
    size = sum(
        (use_count - 1) * (_BYTES_PER_LITERAL + (len(item) if isinstance(item, str) else 0))
        for name, use_count in Counter(placeholder.name for placeholder in placeholders).items()
        if use_count > 1
        for item in (values[name] if isinstance(values[name], list) else [values[name]])
    )
    if size > _MAX_REPEATED_PARAM_BYTES:
        reason = f"repeated params add {size:,} bytes to the SQL, and the limit is {_MAX_REPEATED_PARAM_BYTES:,}"
        raise PermanentError(ErrorCode.TOO_LARGE, reason)


def _is_in_list_item(node: exp.Expr) -> bool:
    return isinstance(node.parent, exp.In) and node.arg_key == "expressions"


def _check_text(text: str, code: ErrorCode) -> None:
    try:
        if "\0" in CONVERTERS["text"](text):
            raise ConversionError(f"{format_value(text)} contains a NUL character")
    except ConversionError as error:
        raise PermanentError(code, str(error)) from None


def _build_cast(text: str, sql_type: str) -> exp.Expr:
    return exp.Cast(this=exp.Literal.string(text), to=exp.DataType(this=exp.DataType.Type[sql_type]))


def _build_number(text: str) -> exp.Expr:
    digits = exp.Literal(this=text.removeprefix("-"), is_string=False)
    return exp.Paren(this=exp.Neg(this=digits)) if text.startswith("-") else digits


def _build_literal(value: object) -> exp.Expr:
    match value:
        case None:
            return exp.Null()
        case bool():
            return exp.Boolean(this=value)
        case int() if value.bit_length() < 128:
            return _build_number(str(value))
        case Decimal() if value.is_finite() and abs(value.adjusted()) < 38:
            return _build_number(f"{value:f}")
        case float():
            return _build_cast(repr(value), "DOUBLE")
        case str():
            _check_text(value, ErrorCode.BAD_PARAMS)
            return exp.Literal.string(value)
        case datetime():
            try:
                return build_timestamp_literal(convert_timestamp(value))
            except ConversionError as error:
                raise PermanentError(ErrorCode.BAD_PARAMS, str(error)) from None
        case date():
            return _build_cast(value.isoformat(), "DATE")
        case time() if value.tzinfo is None:
            return _build_cast(value.isoformat(), "TIME")
        case timedelta():
            return _build_cast(f"{value // wire.MICROSECOND} microseconds", "INTERVAL")
    raise PermanentError(ErrorCode.BAD_PARAMS, f"{format_value(value)} is not a value of any SQL type")
