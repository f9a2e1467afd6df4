"""The commands that find and mend a file's faults."""

from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.inspecting import show_value
from ggtools.cli.rewriting import writer
from ggtools.cli.terminal import progress_bars, say, say_findings, say_json, say_verdict, tell
from ggtools.cli.verifying import show_fixes, show_report

if TYPE_CHECKING:
    from ggtools.checks.alone.report import Checkup
    from ggtools.editing.repair import Change


def _show_checkup(checkup: "Checkup") -> None:
    count = len(checkup.faults)
    words = "no fault" if checkup.ok else f"{count} {'FAULT' if count == 1 else 'FAULTS'}"
    say_verdict(checkup.file, words, checkup.ok, f"found in this {checkup.kind}")
    say_findings("fault", checkup.faults)
    show_fixes(checkup.fixes)
    if any(" SOURCE" in fix for fix in checkup.fixes):
        say("  SOURCE is the folder or hub id of the model that the file was made from")
    say_findings("passed", [", ".join(checkup.passed)] if checkup.passed else [])
    say_findings("unchecked", checkup.unchecked)
    say_findings("note", checkup.notes)


@options.examples("model.gguf")
@click.command()
@click.argument("file", type=options.PATH)
@options.threads
@options.as_json
def check(as_json: bool, **arguments: Any) -> None:
    """Look for what spoils a GGUF file in use. It needs no source.

    Exit status: 0 no fault found, 1 a fault, 2 bad input.
    """
    with progress_bars() as progress:
        checkup = ggtools.check(**arguments, progress=progress)
    if as_json:
        say_json(checkup)
    else:
        _show_checkup(checkup)
    raise SystemExit(0 if checkup.ok else 1)


def _describe(change: "Change") -> str:
    before = change.before
    after = change.after
    if before is None or after is None:
        side = before or after
        assert side, "a change has a side"
        return f"{'added' if after else 'removed'} {change.name}: {show_value(side)}"
    if change.items:
        return f"changed {change.name}: {change.items:,} of {after.length:,} items"
    types = f" ({before.type} -> {after.type})" if before.type != after.type else ""
    return f"changed {change.name}: {show_value(before)} -> {show_value(after)}{types}"


@options.examples(
    "model.gguf mended.gguf --from HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.gguf --in-place --from ./base --lora ./adapter",
)
@writer
@click.argument("file", type=options.PATH)
@click.argument("output", type=options.PATH, required=False)
@click.option(
    "--from",
    "source",
    type=options.PATH,
    required=True,
    metavar="SOURCE",
    help="The model that FILE was made from.",
)
@options.lora
@options.base
@options.family
@options.task
@click.option("--in-place", is_flag=True, help="Replace FILE, atomically.")
def repair(as_json: bool, **arguments: Any) -> None:
    """Give a GGUF file its source's settings, tokenizer and chat template.

    No tensor byte changes, and nothing is written unless the result passes `verify`.
    Exit status: 0 repaired, 1 it would still differ, 2 bad input.
    """
    try:
        with progress_bars() as progress:
            result = ggtools.repair(**arguments, progress=progress)
    except ggtools.VerificationError as error:
        (say_json if as_json else show_report)(error.report)
        tell("error", [str(error).removesuffix(f": {error.report.faults[0]}")])
        raise SystemExit(1) from None
    tell("note", result.notes)
    if as_json:
        say_json(result)
        return
    for line in map(_describe, result.changes):
        say(line)
    if not result.changes:
        say("no key needed a change")
    for path in result.paths:
        say(f"wrote {path}")
    show_report(result.report)


COMMANDS = (check, repair)
