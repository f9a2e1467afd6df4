"""The sentences and rows in which both a command and a notebook give a result's figures."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ggtools.display.text import Row
from ggtools.units import format_size

if TYPE_CHECKING:
    from ggtools.checks.verification import Report
    from ggtools.checks.weights import Proof
    from ggtools.ops.diff import Diff, TensorChange
    from ggtools.ops.dump import Dump
    from ggtools.publishing.quality import Quality, ReleasedFile

RANKING_HEADS = (
    "file",
    "size",
    "bits",
    "KL divergence",
    "on a CPU",
    "99th pct",
    "top-1",
    "perplexity",
)


def verdict(report: "Report") -> str:
    return "faithful" if report.ok else "DIFFERS"


def proof(found: "Proof") -> str:
    if not found.bounded:
        return f"all {found.tensors:,} tensors are the source's own weights, exact or rounded"
    bounded = f"{found.bounded:,} of {found.tensors:,} tensors are {found.reason}"
    if found.update is not None:
        return f"error bounds, as {bounded}; they hold {found.update:.0%} of the adapter's update"
    return f"error bounds only, as {bounded}: slightly different weights would pass too"


def measurements(report: "Report") -> Iterator[str]:
    if figures := report.agreement:
        yield (
            f"over {figures.tokens} tokens: largest logit difference "
            f"{figures.max_logit_difference:.3g}, top-1 agreement {figures.top1:.1%}"
        )
        line = f"KL divergence {figures.kl:.3g} +/- {figures.kl_error:.1g}"
        if figures.cpu_kl != figures.kl:
            on_cpu = f"{figures.cpu_kl:.3g} +/- {figures.cpu_kl_error:.1g}"
            line += f"; on a CPU, with llama.cpp's 8-bit activations, {on_cpu}"
        yield line
    if vectors := report.vectors:
        line = f"cosine similarity {vectors.cosine:.6f}, at least {vectors.least_cosine:.6f}"
        if vectors.cpu_cosine != vectors.cosine:
            line += f"; on a CPU, with llama.cpp's 8-bit activations, {vectors.cpu_cosine:.6f}"
        yield f"over {vectors.texts} texts: {line}"
    if scores := report.scores:
        yield (
            f"over {scores.texts} texts: largest score difference {scores.max_difference:.3g} in "
            f"a range of {scores.spread:.3g}; {scores.same_order:.0%} of pairs keep their order"
        )
    if (error := getattr(report, "image_error", None)) is not None:
        yield f"a generated image's embeddings differ by {error:.3%}"


def ranking_row(report: "Report") -> Row:
    figures = ["-"] * 5
    if found := report.agreement:
        figures = [
            f"{found.kl:.5f} +/- {found.kl_error:.5f}",
            f"{found.cpu_kl:.5f}",
            f"{found.kl_99:.4f}",
            f"{found.top1:.1%}",
            f"{found.perplexity:.3f}",
        ]
    return (report.file, format_size(report.size), f"{report.bits_per_weight:.2f}", *figures)


def overview(dump: "Dump") -> list[Row]:
    parts = f" in {len(dump.files)} files" if len(dump.files) > 1 else ""
    return [
        ("format", f"{dump.format}, {format_size(dump.size)}{parts}"),
        ("architecture", dump.architecture or "unknown"),
        ("parameters", f"{dump.parameters:,}"),
        ("context", f"{dump.context:,}" if dump.context else "unknown"),
        ("bits per weight", f"{dump.bits_per_weight:.2f}"),
    ]


def changed_tensors(changes: Sequence["TensorChange"]) -> list[Row]:
    """With a row of heads, unless there are none."""
    rows: list[Row] = [
        (
            change.name,
            " -> ".join(dict.fromkeys(change.types)),
            " -> ".join(str(list(shape)) for shape in dict.fromkeys(change.shapes)),
            f"{change.rmse:.3g}",
            f"{change.relative_error:.3%}",
        )
        for change in changes
    ]
    return [("tensor", "type", "shape", "RMSE", "relative"), *rows] if rows else []


def equality(diff: "Diff") -> str:
    words = "equal" if diff.equal else "different"
    return f"{words}: {diff.identical_tensors} tensors are identical"


def quality_cells(quality: "Quality") -> dict[str, str]:
    """By the column's title. A projector has none."""
    if agreement := quality.agreement:
        return {
            "KL divergence": f"{agreement.kl:.4f} +/- {agreement.kl_error:.4f}",
            "on a CPU": f"{agreement.cpu_kl:.4f}",
            "same top token": f"{agreement.top1:.0%}",
        }
    if vectors := quality.vectors:
        return {"cosine": f"{vectors.cosine:.5f}", "least cosine": f"{vectors.least_cosine:.5f}"}
    if scores := quality.scores:
        return {
            "largest change of a score": f"{scores.max_difference:.3g}",
            "pairs in the same order": f"{scores.same_order:.0%}",
        }
    return {}


def release_rows(files: Sequence["ReleasedFile"]) -> list[Row]:
    """With their titles. The columns after the first hold numbers."""
    titles = list(quality_cells(files[0].quality))
    rows: list[Row] = [("file", "size", *titles)]
    for file in files:
        cells = quality_cells(file.quality)
        rows.append((file.path.name, format_size(file.size), *(cells.get(t, "-") for t in titles)))
    return rows
