import re
import shlex

import pytest

from rgma_cli.main import root_group

SUBCOMMANDS = [
    (name, subcommand_name)
    for name, group in root_group.commands.items()
    for subcommand_name in getattr(group, "commands", ())
]


@pytest.mark.parametrize(("group", "name"), SUBCOMMANDS)
def test_every_subcommand_has_an_example_that_parses(run_command, group, name):
    examples = re.findall(rf"^ +rgma {group} {name}\b(.*)", run_command(group, name, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples:
        root_group.commands[group].commands[name].make_context(name, shlex.split(example)).close()
