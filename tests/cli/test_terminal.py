"""What a model holds is printed as text. A terminal gets colour and wrapping, a pipe neither."""

import pytest

import ggtools
from ggtools.cli import terminal
from tests.cli.screen import plain, shown
from tests.support.files import cli
from tests.support.marks import posix_only
from tests.support.places import MINI

PROSE = (
    "the tokenizer's pre-tokenizer is missing, so llama.cpp would split words in another way " * 2
)
COMMAND = "ggtools repair 'my model.gguf' mended.gguf --from HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def colours_are_welcome(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def report():
    terminal.say_verdict("a.gguf", "DIFFERS", False, "from its source")
    terminal.say_findings("fault", [PROSE.strip()])
    terminal.table([("a", terminal.Verdict("faithful", True), 1), ("b", "unknown", 2)])
    terminal.tell("note", ["all\x1b[0m told"])


@posix_only
def test_a_terminal_gets_colour_and_whole_words():
    text = shown(report)
    for coloured in (
        "31m\x1b[1mDIFFERS",
        "31m\x1b[1mfault:",
        "32m\x1b[1mfaithful",
        "36m\x1b[1mnote:",
    ):
        assert coloured in text
    assert plain(text).splitlines() == [
        "a.gguf: DIFFERS from its source",
        "  fault: the tokenizer's pre-tokenizer is missing, so",
        "    llama.cpp would split words in another way the",
        "    tokenizer's pre-tokenizer is missing, so llama.cpp would",
        "    split words in another way",
        "a  faithful  1",
        "b  unknown   2",
        "note: all\\x1b[0m told",
    ]


@posix_only
@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_colour_can_be_refused(monkeypatch, name, value):
    coloured = shown(report)
    monkeypatch.setenv(name, value)
    assert shown(report) == plain(coloured) != coloured


def test_a_pipe_gets_plain_whole_lines(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    report()
    out, err = capsys.readouterr()
    assert f"  fault: {PROSE.strip()}" in out.splitlines()
    assert "\x1b" not in out + err


@posix_only
@pytest.mark.parametrize(
    "call",
    [
        (terminal.say, f"  {COMMAND}"),
        (terminal.say, f"{PROSE}To mend it: {COMMAND}"),
        (terminal.say_findings, "fix", [COMMAND]),
        (terminal.tell, "error", [f"{PROSE}; run `{COMMAND}`, {PROSE}"]),
        (terminal.say_command, "mend it with ", COMMAND),
    ],
)
def test_a_command_is_never_broken(call):
    assert COMMAND in shown(*call, columns=40)


def test_a_commands_words_are_quoted(capsys):
    terminal.say_command("to run it: ", ["llama-server", "-m", "a b;c.gguf", "-c", 512])
    assert capsys.readouterr().out == "to run it: llama-server -m 'a b;c.gguf' -c 512\n"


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
