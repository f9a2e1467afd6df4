"""What a model holds is printed as text."""

import ggtools
from tests.support.files import (
    cli,
)
from tests.support.places import MINI


def test_control_characters_never_reach_the_terminal(out):
    evil = "\x1b]0;x\x07\x9b\r\u202e"
    ggtools.save(out, {evil: [1.0]}, {evil: evil, "general.architecture": evil})
    ggtools.save(other := out.with_name("other.gguf"), {"w": [1.0]})
    for arguments in (
        ["dump", out],
        ["dump", out, "--json"],
        ["diff", out, other],
        ["size", out],
        ["export", out, out.parent / "x"],
        ["verify", MINI, out],
    ):
        result = cli(*arguments)
        assert "]0;x" in result.out + result.err
        assert not set(evil) - set("]0;x") & set(result.out + result.err)
