"""Every `--help` ends with examples that the command accepts."""

import shlex
from itertools import takewhile

import pytest

from ggtools.cli import main
from tests.support.files import cli


@pytest.mark.parametrize("name", [None, *main.commands])
def test_help_has_examples_that_parse(name):
    text = cli(*filter(None, [name, "--help"])).out
    lines = text.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()
    assert lines
    used = set()
    for line in lines:
        program, command, *arguments = shlex.split(line)
        if program == "ggtools":
            arguments = list(takewhile(lambda word: word not in (">", "|", "&&"), arguments))
            main.commands[command].make_context(command, arguments)  # Raises on a wrong use.
            used.add(command)
    assert name is None or name in used
