"""The commands that compare."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.inspecting import show_value
from ggtools.cli.terminal import (
    Verdict,
    progress_bars,
    say,
    say_findings,
    say_json,
    say_verdict,
    table,
)
from ggtools.display import figures

if TYPE_CHECKING:
    from ggtools.checks.verification import Report

_MOST_SHOWN = 10


def show_fixes(fixes: Sequence[str]) -> None:
    """Converting again mends anything, but takes longest."""
    last_resort = [fix for fix in fixes if fix.startswith("ggtools convert ")]
    quicker = [fix for fix in fixes if fix not in last_resort]
    say_findings("fix", quicker)
    say_findings("if the tensors are at fault" if quicker else "fix", last_resort)


def _show_findings(report: "Report") -> None:
    say_findings("fault", report.faults[:_MOST_SHOWN])
    if len(report.faults) > _MOST_SHOWN:
        say(f"  and {len(report.faults) - _MOST_SHOWN} more; --json lists them all")
    if report.first_bad_layer is not None:
        say(f"  the first layer that goes wrong is {report.first_bad_layer}")
    show_fixes(report.fixes)
    if report.proof:
        say_findings("proof", [figures.proof(report.proof)])
    say_findings("limit", report.limits)


def _verdict(report: "Report") -> Verdict:
    return Verdict(figures.verdict(report), report.ok)


def show_report(report: "Report") -> None:
    rest = "to its source" if report.ok else "from its source"
    say_verdict(report.file, _verdict(report).words, report.ok, rest)
    for line in figures.measurements(report):
        say(f"  {line}")
    _show_findings(report)


def _show_ranking(reports: Sequence["Report"]) -> None:
    rows = [(*figures.ranking_row(report), _verdict(report)) for report in reports]
    table([(*figures.RANKING_HEADS, "verdict"), *rows], right=range(1, 8))
    if a := reports[0].agreement:
        say(f"over {a.tokens} tokens; the source's perplexity is {a.source_perplexity:.3f}")
    for report in reports:
        say(f"{report.file}:")
        _show_findings(report)


def _show_all(reports: Sequence["Report"]) -> None:
    """The table is for language models: not projectors, embedders or rerankers."""
    texts = [report for report in reports if not hasattr(report, "image_error")]
    ranked = [report for report in texts if not (report.vectors or report.scores)]
    if len(ranked) > 1:
        _show_ranking(ranked)
    for report in reports:
        if len(ranked) == 1 or report not in ranked:
            show_report(report)


@options.examples(
    "./model model.gguf",
    "./model q4_k_m.gguf q8_0.gguf --text sample.txt --plot quality.png",
)
@click.command()
@click.argument("source", type=options.PATH)
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@click.option("--text", type=options.PATH, metavar="FILE", help="Measure on this text.")
@click.option(
    "--tokens", type=int, metavar="N", help="Tokens to run.  [default: 64, or 2048 of --text]"
)
@options.lora
@options.base
@options.family
@options.task
@click.option(
    "--plot",
    type=options.PATH,
    metavar="FILE",
    help="Draw size against KL divergence, and error by layer.",
)
@options.threads
@options.force
@options.as_json
def verify(as_json: bool, **arguments: Any) -> None:
    """Check that GGUF files compute what their source does. Several are ranked.

    Exit status: 0 faithful, 1 differs, 2 bad input.
    """
    with progress_bars() as progress:
        reports = ggtools.rank(**arguments, progress=progress)
    if as_json:
        say_json(reports if len(reports) > 1 else reports[0])
    else:
        _show_all(reports)
    raise SystemExit(0 if all(report.ok for report in reports) else 1)


@options.examples("before.gguf after.gguf", "./base ./fine-tuned")
@click.command()
@click.argument("first", type=options.PATH)
@click.argument("second", type=options.PATH)
@options.threads
@options.as_json
def diff(as_json: bool, **arguments: Any) -> None:
    """Compare two GGUF or two safetensors models. Exit status: 0 equal, 1 not."""
    with progress_bars() as progress:
        result = ggtools.diff(**arguments, progress=progress)
    if as_json:
        say_json(result)
        raise SystemExit(0 if result.equal else 1)
    for key in result.metadata:
        sides = (
            f"{show_value(side)} ({side.type})" if side else "absent"
            for side in (key.first, key.second)
        )
        say(f"key {key.name}: {' -> '.join(sides)}")
    for label, names in (("added", result.added), ("removed", result.removed)):
        for name in names:
            say(f"tensor {name}: {label}")
    table(figures.changed_tensors(result.changed), right=[3, 4])
    say(figures.equality(result))
    raise SystemExit(0 if result.equal else 1)


COMMANDS = (verify, diff)
