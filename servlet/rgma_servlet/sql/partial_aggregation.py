"""Splits an aggregate SELECT into partial aggregates, computed at each site, and a final SELECT that merges them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlglot import exp

from rgma_servlet.sql import allowlist
from rgma_servlet.sql.parsing import generate_sql

_SELF_MERGING_AGGREGATES = ("min", "max", "sum", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor", "any_value")
AGGREGATE_ALIASES = {"mean": "avg", "countif": "count_if", "stddev": "stddev_samp", "variance": "var_samp"}
AGGREGATE_ALIASES |= {"argmax": "arg_max", "max_by": "arg_max", "argmin": "arg_min", "min_by": "arg_min"}
# Chan's formula, where {5} is the group's mean. The CASE stops rounding from giving equal values a variance.
_MOMENTS = ("count", "avg", "var_pop", "min", "max")
_SQUARED_DEVIATIONS = "(CASE WHEN min({3}) = max({4}) THEN 0 ELSE sum({0} * ({2} + pow({1} - {5}, 2))) END)"
_VARIANCES = {
    "pop": f"({_SQUARED_DEVIATIONS} / sum({{0}}))",
    "samp": f"(CASE WHEN sum({{0}}) > 1 THEN {_SQUARED_DEVIATIONS} / (sum({{0}}) - 1) END)",
}
# By function name: the partial aggregates that each site computes, and the SQL template that merges them.
_MERGES: dict[str, tuple[tuple[str, ...], str]] = {
    **{name: ((name,), name + "({0})") for name in _SELF_MERGING_AGGREGATES},
    "count": (("count",), "CAST(coalesce(sum({0}), 0) AS BIGINT)"),
    "count_if": (("count_if",), "sum({0})"),
    "avg": (("count", "sum"), "(sum({1}) / sum({0}))"),
    "arg_max": (("arg_max", "max"), "arg_max({0}, {1})"),
    "arg_min": (("arg_min", "min"), "arg_min({0}, {1})"),
    **{f"var_{variant}": (_MOMENTS, sql) for variant, sql in _VARIANCES.items()},
    **{f"stddev_{variant}": (_MOMENTS, f"sqrt{sql}") for variant, sql in _VARIANCES.items()},
}
# Clauses in which an output alias can shadow a column.
ALIAS_VISIBLE_CLAUSES = ("having", "qualify", "order", "distinct")
_POST_GROUPING_CLAUSES = ("expressions", "windows", *ALIAS_VISIBLE_CLAUSES)
_GROUPING_SET_NODES = (exp.Cube, exp.Rollup, exp.GroupingSets)
_RESERVED_ALIAS_PREFIXES = ("rgmakey", "rgmastate", "rgmamean")
_VALUE_AGGREGATES = allowlist.AGGREGATES - {"grouping"}
_CALL_MODIFIER_NODES = (exp.Filter, exp.IgnoreNulls, exp.RespectNulls, exp.WithinGroup)


class UnsplittableQueryError(Exception):
    """The query cannot be reduced at each site without changing its result."""


def find_aggregate_calls(select: exp.Select) -> list[exp.Expr]:
    """Return the non-window aggregate calls of `select`, including modifiers such as FILTER."""
    calls = []
    for node in select.find_all(exp.Func):
        if allowlist.get_function_name(node) in _VALUE_AGGREGATES and node.parent_select is select:
            call: exp.Expr = node
            while isinstance(call.parent, _CALL_MODIFIER_NODES) and call.arg_key == "this":
                call = call.parent
            if not (isinstance(call.parent, exp.Window) and call.arg_key == "this"):
                calls.append(call)
    return calls


@dataclass
class PartialAggregation:
    """Rewrites a single-table SELECT in place into the final SELECT. Column names must have their declared case."""

    select: exp.Select
    columns: set[str]
    # Each site's grouping keys and partial aggregates, as aliases keyed by SQL.
    keys: dict[str, str] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)
    # Window expressions over each complete group, which the final SELECT reads.
    window_expressions: list[str] = field(default_factory=list)

    def split_select(self) -> None:
        """Rewrite `select`, and fill in `keys`, `states` and `window_expressions`.

        May raise `UnsplittableQueryError`.
        """
        select = self.select
        groups = self._rewrite_group_by()
        select.set("expressions", [_preserve_output_name(output) for output in select.expressions])
        aliases = {output.alias.lower(): output.this.copy() for output in select.expressions if output.alias}
        self._reject_ambiguous_names(aliases)
        merge_sql_by_call = {
            id(call): self._build_merge_sql(call, list(groups.values())) for call in find_aggregate_calls(select)
        }

        def rewrite_node(node: exp.Expr) -> exp.Expr:
            if id(node) in merge_sql_by_call:
                return exp.Var(this=merge_sql_by_call[id(node)])
            if node in groups and not is_output_name(node, aliases):
                return exp.column(groups[node])
            if isinstance(node, exp.Column) and node.name.lower() not in aliases:
                raise UnsplittableQueryError
            return node

        for clause in _POST_GROUPING_CLAUSES:
            if isinstance(value := select.args.get(clause), list):
                select.set(clause, [node.transform(rewrite_node, copy=False) for node in list(value)])
            elif value:
                value.transform(rewrite_node, copy=False)
        select.set("where", None)

    def _rewrite_group_by(self) -> dict[exp.Expr, str]:
        """Rewrite GROUP BY to use the key aliases. Return those aliases, keyed by their original expressions."""
        select, groups = self.select, {}
        if (group := select.args.get("group")) is None:
            return {}
        if group.args.get("all"):
            calls = find_aggregate_calls(select)
            non_aggregate_outputs = [
                output for output in select.expressions if not any(is_descendant(call, output) for call in calls)
            ]
            if not non_aggregate_outputs:
                select.set("group", None)
                return {}
            ordinals = [
                exp.Literal.number(output.index + 1) for output in non_aggregate_outputs if output.find(exp.Column)
            ]
            select.set("group", group := exp.Group(expressions=ordinals))
        for term in list(_iterate_grouping_terms(group)):
            expression = resolve_output_reference(term, select.expressions, self.columns).unnest()
            if expression.find(exp.Column):
                groups[expression.copy()] = name = self._register_key(expression)
                term.replace(exp.column(name))
        if not groups:  # A site without tuples would still send a row, creating a spurious group.
            raise UnsplittableQueryError
        return groups

    def _reject_ambiguous_names(self, aliases: dict[str, exp.Expr]) -> None:
        """Raise `UnsplittableQueryError` if a name after grouping could mean either a column or a different output."""
        calls = find_aggregate_calls(self.select)
        if any(name.startswith(_RESERVED_ALIAS_PREFIXES) for name in aliases):
            raise UnsplittableQueryError
        for clause in filter(None, map(self.select.args.get, ALIAS_VISIBLE_CLAUSES)):
            for column in clause.find_all(exp.Column):
                is_ambiguous = column.name in self.columns and aliases.get(column.name.lower(), column) != column
                if (
                    is_ambiguous
                    and not is_output_name(column, aliases)
                    and not any(is_descendant(column, call) for call in calls)
                ):
                    raise UnsplittableQueryError

    def _register_key(self, node: exp.Expr) -> str:
        return self.keys.setdefault(generate_sql(node), f"RgmaKey{len(self.keys)}")

    def _build_merge_sql(self, call: exp.Expr, groups: list[str]) -> str:
        conditions = [call.expression.this] if isinstance(call, exp.Filter) else []
        call = call.this if conditions else call
        if (name := allowlist.get_function_name(call)) is None or call.find(exp.Order, exp.IgnoreNulls):
            raise UnsplittableQueryError
        name, arguments = AGGREGATE_ALIASES.get(name, name), get_arguments(call)
        if arguments and isinstance(arguments[0], exp.Distinct):
            return self._build_distinct_merge_sql(name, arguments, conditions)
        is_arg_extremum = name.startswith("arg_")
        if name not in _MERGES or len(arguments) > 1 + is_arg_extremum:
            raise UnsplittableQueryError
        if is_arg_extremum:  # arg_min and arg_max ignore rows whose first argument is NULL.
            conditions.append(exp.Not(this=exp.Is(this=exp.paren(arguments[0]), expression=exp.Null())))
        condition_sql = " AND ".join(f"({generate_sql(condition)})" for condition in conditions)
        filter_sql = f" FILTER (WHERE {condition_sql})" if conditions else ""
        state_functions, final_template = _MERGES[name]
        states = []
        for function in state_functions:
            state_arguments = arguments[1:] if is_arg_extremum and not function.startswith("arg_") else arguments
            sql = f"{function}({', '.join(map(generate_sql, state_arguments))}){filter_sql}"
            states.append(self.states.setdefault(sql, f"RgmaState{len(self.states)}"))
        if state_functions == _MOMENTS:
            states.append(self._register_group_mean(states[0], states[1], groups))
        return final_template.format(*states)

    def _build_distinct_merge_sql(self, name: str, arguments: list[exp.Expr], conditions: list[exp.Expr]) -> str:
        """Add the argument to the grouping keys, so that each site sends each distinct value once."""
        if len(arguments) > 1 or len(arguments[0].expressions) > 1:
            raise UnsplittableQueryError
        filter_sql = "".join(f" FILTER (WHERE {self._register_key(condition)})" for condition in conditions)
        return f"{name}(DISTINCT {self._register_key(arguments[0].expressions[0])}){filter_sql}"

    def _register_group_mean(self, count: str, mean: str, groups: list[str]) -> str:
        if (group := self.select.args.get("group")) and group.find(*_GROUPING_SET_NODES):
            raise UnsplittableQueryError  # A partial row would belong to several groups.
        over_clause = f"OVER (PARTITION BY {', '.join(groups)})" if groups else "OVER ()"
        name = f"RgmaMean{len(self.window_expressions)}"
        self.window_expressions.append(f"sum({count} * {mean}) {over_clause} / sum({count}) {over_clause} AS {name}")
        return name


def get_arguments(call: exp.Expr) -> list[exp.Expr]:
    """Return the arguments of `call`, which is anonymous or one of sqlglot's dedicated classes, such as Max."""
    return [
        child for child in call.iter_expressions() if not (isinstance(call, exp.Anonymous) and child.arg_key == "this")
    ]


def _iterate_grouping_terms(node: exp.Expr) -> Iterator[exp.Expr]:
    for child in node.iter_expressions():
        if isinstance(child, (*_GROUPING_SET_NODES, exp.Tuple, exp.Paren)):
            yield from _iterate_grouping_terms(child)
        else:
            yield child


def resolve_output_reference(node: exp.Expr, selects: list[exp.Expr], preferred_columns: set[str]) -> exp.Expr:
    """Resolve an ordinal, or an alias not in `preferred_columns`, in GROUP BY or ORDER BY to its expression."""
    if node.is_int:
        if any(output.is_star for output in selects) or not 0 < int(node.sql()) <= len(selects):
            raise UnsplittableQueryError
        return selects[int(node.sql()) - 1].unalias()
    if isinstance(node, exp.Column) and not node.table and node.name not in preferred_columns:
        matches = [output.unalias() for output in selects if output.alias.lower() == node.name.lower()]
        if len(matches) > 1:
            raise UnsplittableQueryError
        return matches[0] if matches else node
    return node


def _preserve_output_name(node: exp.Expr) -> exp.Expr:
    if node.is_star:
        raise UnsplittableQueryError
    is_column = isinstance(node, exp.Column | exp.Paren) and isinstance(node.unnest(), exp.Column)
    return exp.Alias(this=node, alias=exp.to_identifier(node.unnest().name)) if is_column else node


def is_output_name(node: exp.Expr, aliases: dict[str, exp.Expr]) -> bool:
    """Return whether `node` is a bare name in the SELECT's ORDER BY that refers to an output alias."""
    order_clause = node.parent.parent if isinstance(node.parent, exp.Ordered) else None
    is_term = order_clause is not None and isinstance(order_clause.parent, exp.Select)
    return is_term and isinstance(node, exp.Column) and node.name.lower() in aliases


def is_descendant(node: exp.Expr | None, ancestor: exp.Expr) -> bool:
    """Return whether `node` is `ancestor` or one of its descendants."""
    while node is not None and node is not ancestor:
        node = node.parent
    return node is ancestor
