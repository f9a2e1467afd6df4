"""The commands that compare."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.inspecting import show_value
from ggtools.cli.rewriting import examples
from ggtools.cli.terminal import (
    Verdict,
    progress_bars,
    say,
    say_findings,
    say_json,
    say_verdict,
    table,
)
from ggtools.units import format_size

if TYPE_CHECKING:
    from ggtools.checks.verification import Report
    from ggtools.checks.weights import Proof

_MOST_SHOWN = 10


def _describe(proof: "Proof") -> str:
    if not proof.bounded:
        return f"all {proof.tensors:,} tensors are the source's own weights, exact or rounded"
    bounded = f"{proof.bounded:,} of {proof.tensors:,} tensors are {proof.reason}"
    if proof.update is not None:
        return f"error bounds, as {bounded}; they hold {proof.update:.0%} of the adapter's update"
    return f"error bounds only, as {bounded}: slightly different weights would pass too"


def show_fixes(fixes: Sequence[str]) -> None:
    """Converting again mends anything, but takes longest."""
    last_resort = [fix for fix in fixes if fix.startswith("ggtools convert ")]
    quicker = [fix for fix in fixes if fix not in last_resort]
    say_findings("fix", quicker)
    say_findings("if the tensors are at fault" if quicker else "fix", last_resort)


def _show_findings(report: "Report") -> None:
    if (error := getattr(report, "image_error", None)) is not None:
        say(f"  a generated image's embeddings differ by {error:.3%}")
    say_findings("fault", report.faults[:_MOST_SHOWN])
    if len(report.faults) > _MOST_SHOWN:
        say(f"  and {len(report.faults) - _MOST_SHOWN} more; --json lists them all")
    if report.first_bad_layer is not None:
        say(f"  the first layer that goes wrong is {report.first_bad_layer}")
    show_fixes(report.fixes)
    if report.proof:
        say_findings("proof", [_describe(report.proof)])
    say_findings("limit", report.limits)


def _show_similarity(report: "Report") -> None:
    if vectors := report.vectors:
        line = f"cosine similarity {vectors.cosine:.6f}, at least {vectors.least_cosine:.6f}"
        if vectors.cpu_cosine != vectors.cosine:
            line += f"; on a CPU, with llama.cpp's 8-bit activations, {vectors.cpu_cosine:.6f}"
        say(f"  over {vectors.texts} texts: {line}")
    if scores := report.scores:
        say(
            f"  over {scores.texts} texts: largest score difference {scores.max_difference:.3g} in "
            f"a range of {scores.spread:.3g}; {scores.same_order:.0%} of pairs keep their order"
        )


def _verdict(report: "Report") -> Verdict:
    return Verdict("faithful" if report.ok else "DIFFERS", report.ok)


def show_report(report: "Report") -> None:
    rest = "to its source" if report.ok else "from its source"
    say_verdict(report.file, _verdict(report).words, report.ok, rest)
    if figures := report.agreement:
        say(
            f"  over {figures.tokens} tokens: largest logit difference "
            f"{figures.max_logit_difference:.3g}, "
            f"top-1 agreement {figures.top1:.1%}"
        )
        kl = f"  KL divergence {figures.kl:.3g} +/- {figures.kl_error:.1g}"
        if figures.cpu_kl != figures.kl:
            on_cpu = f"{figures.cpu_kl:.3g} +/- {figures.cpu_kl_error:.1g}"
            kl += f"; on a CPU, with llama.cpp's 8-bit activations, {on_cpu}"
        say(kl)
    _show_similarity(report)
    _show_findings(report)


def _show_ranking(reports: Sequence["Report"]) -> None:
    rows: list[Sequence[object]] = [
        ("file", "size", "KL divergence", "on a CPU", "99th pct", "top-1", "perplexity", "verdict")
    ]
    for report in reports:
        figures = ["-"] * 5
        if a := report.agreement:
            figures = [
                f"{a.kl:.5f} +/- {a.kl_error:.5f}",
                f"{a.cpu_kl:.5f}",
                f"{a.kl_99:.4f}",
                f"{a.top1:.1%}",
                f"{a.perplexity:.3f}",
            ]
        rows.append((report.file, format_size(report.size), *figures, _verdict(report)))
    table(rows, right=range(1, 7))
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


@examples(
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


@examples("before.gguf after.gguf", "./base ./fine-tuned")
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
    rows = [
        (
            t.name,
            " -> ".join(dict.fromkeys(t.types)),
            " -> ".join(str(list(s)) for s in dict.fromkeys(t.shapes)),
            f"{t.rmse:.3g}",
            f"{t.relative_error:.3%}",
        )
        for t in result.changed
    ]
    if rows:
        table([("tensor", "type", "shape", "RMSE", "relative"), *rows], right=[3, 4])
    say(
        f"{'equal' if result.equal else 'different'}: {result.identical_tensors} tensors are "
        "identical"
    )
    raise SystemExit(0 if result.equal else 1)


COMMANDS = (verify, diff)
