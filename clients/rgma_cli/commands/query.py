from typing import Any

import click
import msgspec
from click.core import ParameterSource

import rgma
from rgma_cli.options import Duration, add_format_option, connect_without_retry, with_grid
from rgma_cli.plans import print_statement_result, to_continuous_explain
from rgma_cli.query_polling import DEFAULT_INTERVAL_SECONDS, QueryPoller
from rgma_cli.stream_output import print_stream

_QUERY_TYPES = ("latest", "history", "continuous")
_CONTINUOUS_ONLY_OPTIONS = ("name", "replace", "snapshot", "cursor", "show_cursor", "max_count", "timeout")
_ONE_TIME_ONLY_OPTIONS = ("until", "allow_partial", "watch")


@click.command("query")
@click.argument("select")
@click.option("--latest", is_flag=True, help="Query the current tuple of each primary key.")
@click.option("--history", is_flag=True, help="Query every retained tuple.")
@click.option("--continuous", is_flag=True, help="Stream matching tuples as they arrive.")
@click.option("--since", metavar="WHEN", help="Start: a duration before now, such as 10m, or an ISO 8601 time.")
@click.option("--until", metavar="WHEN", help="Latest, history: end, in the same format as --since.")
@click.option("--param", "params", metavar="VALUE", multiple=True, help="Binds the next ? placeholder. Repeatable.")
@click.option(
    "--producer", "producers", metavar="NAME", multiple=True, help="Filter by producer name or id. Repeatable."
)
@click.option("--allow-partial", is_flag=True, help="Latest, history: omit unreachable sites.")
@click.option("--watch", is_flag=True, help="Latest, history: rerun the query and refresh the result.")
@click.option(
    "--interval", type=Duration(), default=DEFAULT_INTERVAL_SECONDS, help="Refresh interval of --watch. Default: 2s."
)
@click.option("--name", metavar="NAME", help="Continuous: resume from this consumer's committed position.")
@click.option("--replace", is_flag=True, help="Continuous: replace the query of --name and reset its position.")
@click.option("--snapshot", is_flag=True, help="Continuous: print the latest result first, then each change.")
@click.option("--cursor", metavar="CURSOR", help="Continuous: start after this cursor.")
@click.option("--show-cursor", is_flag=True, help="Continuous: end by printing the cursor on standard error.")
@click.option("--max-count", metavar="N", type=click.IntRange(0), help="Continuous: stop after N rows.")
@click.option("--timeout", type=Duration(), help="Continuous: stop after this long without a row.")
@add_format_option()
@with_grid
def run_query(grid: rgma.Grid, select: str, params: tuple[str, ...], format_name: str, **options: Any) -> None:
    """Run a latest, history or continuous query.

    With EXPLAIN before the SELECT, it shows which sources would be queried, and why.

    \b
    Examples:
      rgma query --latest "SELECT host, value FROM cpu"
      rgma query --latest --watch "SELECT host, value FROM cpu ORDER BY value DESC"
      rgma query --history "SELECT * FROM cpu WHERE host = ?" --param wn1
      rgma query --continuous "SELECT * FROM cpu WHERE value > 4" --name alarms
      rgma query --history "SELECT count(*) FROM cpu" --producer probe --allow-partial
      rgma query --latest "EXPLAIN SELECT * FROM cpu WHERE host = 'wn1'"
    """
    _validate_options(options)
    values = list(map(_parse_parameter, params))
    common_arguments = {"since": options["since"], "producers": options["producers"] or None}
    if not options["continuous"]:
        query_method = rgma.Grid.latest if options["latest"] else rgma.Grid.history

        def execute_query(connection: rgma.Grid) -> rgma.Result:
            return query_method(
                connection,
                select,
                values,
                **common_arguments,
                until=options["until"],
                allow_partial=options["allow_partial"],
            )

        if options["watch"]:
            with connect_without_retry() as no_retry_grid:
                QueryPoller(select, format_name, options["interval"]).run(
                    execute_query(grid), lambda: execute_query(no_retry_grid)
                )
        else:
            print_statement_result(select, execute_query(grid), format_name)
        return
    if statement := to_continuous_explain(select):
        print_statement_result(statement, grid.execute(statement, values), format_name)
        return
    start_arguments = {name: options[name] for name in ("name", "replace", "snapshot", "cursor")}
    with grid.continuous(select, values, **common_arguments, **start_arguments) as consumer:
        print_stream(consumer, format_name, options["max_count"], options["timeout"], options["show_cursor"])


def _validate_options(options: dict[str, Any]) -> None:
    if sum(options[query_type] for query_type in _QUERY_TYPES) != 1:
        raise click.UsageError("Pass exactly one of --latest, --history and --continuous.")
    for name in _ONE_TIME_ONLY_OPTIONS if options["continuous"] else _CONTINUOUS_ONLY_OPTIONS:
        if _is_option_set(name):
            relation = "cannot be used with" if options["continuous"] else "requires"
            raise click.UsageError(f"--{name.replace('_', '-')} {relation} --continuous.")
    if _is_option_set("interval") and not options["watch"]:
        raise click.UsageError("--interval requires --watch.")


def _is_option_set(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _parse_parameter(text: str) -> object:
    """Parse `text` as a JSON number, boolean, null or string. Anything else, such as 007, is returned unchanged."""
    try:
        value = msgspec.json.decode(text)
    except ValueError, RecursionError:
        return text
    return text if isinstance(value, list | dict) else value
