"""What a notebook or the REPL shows of a result: a few lines, however large the model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ggtools.display import figures
from ggtools.display.text import Row, aligned, printable
from ggtools.errors import listing
from ggtools.units import format_size

if TYPE_CHECKING:
    from ggtools.checks.alone.report import Checkup
    from ggtools.checks.verification import Report
    from ggtools.conversion.job import ConvertedFile
    from ggtools.formats.checkpoint import Checkpoint
    from ggtools.ops.convert import Conversion
    from ggtools.ops.diff import Diff
    from ggtools.ops.dump import Dump
    from ggtools.ops.fit import Fit
    from ggtools.ops.generate import Generation
    from ggtools.ops.modelfile import Modelfile
    from ggtools.ops.release import Release
    from ggtools.ops.repair import Repaired
    from ggtools.ops.size import Size
    from ggtools.pipeline.written import Written

_MOST_SHOWN = 10
_USUAL_MIXES = ("bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "iq2_m")


def _text(*lines: str) -> str:
    return "\n".join(map(printable, lines))


def _rest(items: Sequence[object], indent: str = "") -> list[str]:
    return [f"{indent}and {len(items) - _MOST_SHOWN:,} more"] if len(items) > _MOST_SHOWN else []


def _labelled(label: str, items: Sequence[object], indent: str = "") -> list[str]:
    return [f"{indent}{label}: {item}" for item in items[:_MOST_SHOWN]] + _rest(items, indent)


def _listed(label: str, names: Sequence[str]) -> list[str]:
    return [f"{label}: {listing(names)}"] if names else []


def _types(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common())


def _report_lines(result: "Report") -> list[str]:
    relation = "to" if result.ok else "from"
    return [
        f"{result.file}: {figures.verdict(result)} {relation} its source",
        *(f"  {line}" for line in figures.measurements(result)),
        *_labelled("fault", result.faults, "  "),
        *_labelled("fix", result.fixes, "  "),
        *_labelled("proof", [figures.proof(result.proof)] if result.proof else [], "  "),
        *_labelled("limit", result.limits, "  "),
    ]


def report(result: "Report") -> str:
    return _text(*_report_lines(result))


def ranking(reports: Sequence["Report"]) -> str:
    """The table is for language models; any other file, and any with a fault, has its report."""
    rows: list[Row] = [
        (*figures.ranking_row(r), figures.verdict(r)) for r in reports if r.agreement
    ]
    table = aligned([(*figures.RANKING_HEADS, "verdict"), *rows], range(1, 8)) if rows else []
    others = (each for each in reports if not (each.agreement and each.ok))
    return _text(*table, *(line for each in others for line in _report_lines(each)))


def _files(files: Sequence["ConvertedFile"]) -> list[str]:
    rows: list[Row] = [
        (file.path, file.quant, format_size(file.size), f"{file.bits_per_weight:.2f}")
        for file in files
    ]
    table = aligned([("file", "quant", "size", "bits per weight"), *rows], right=[2, 3])
    return table + [line for file in files if file.report for line in _report_lines(file.report)]


def converted_file(file: "ConvertedFile") -> str:
    return _text(*_files([file]), f"tensors: {_types(tensor.type for tensor in file.tensors)}")


def conversion(result: "Conversion") -> str:
    return _text(*_files(result.files), *_labelled("note", result.notes))


def release(result: "Release") -> str:
    rows = figures.release_rows(result.files)
    table = aligned(rows, range(1, len(rows[0])))
    return _text(*table, *_labelled("note", result.notes), f"to publish: {result.upload_command}")


def _written_lines(result: "Written") -> list[str]:
    return [
        *(f"wrote {path}" for path in result.paths[:_MOST_SHOWN]),
        *_rest(result.paths),
        f"{format_size(result.size)} in all",
        *_labelled("note", result.notes),
    ]


def written(result: "Written") -> str:
    return _text(*_written_lines(result))


def repaired(result: "Repaired") -> str:
    changed = _listed("changed", [change.name for change in result.changes])
    return _text(*changed, *_written_lines(result), *_report_lines(result.report))


def checkup(result: "Checkup") -> str:
    return _text(
        f"{result.file}: {'no fault' if result.ok else 'FAULTS'} found in this {result.kind}",
        *_labelled("fault", result.faults, "  "),
        *_labelled("fix", result.fixes, "  "),
        *_labelled("unchecked", result.unchecked, "  "),
        *_labelled("note", result.notes, "  "),
    )


def _fit_lines(fit: "Fit", context: int) -> list[str]:
    best = f"best in {format_size(fit.limit)} at {context:,} tokens: {fit.best or 'nothing fits'}"
    return [best, f"to make it: {fit.command}"] if fit.command else [best]


def size(result: "Size") -> str:
    mixes = [mix for mix in _USUAL_MIXES if mix in result.file_sizes] or list(result.file_sizes)
    rows: list[Row] = [(mix, format_size(result.file_sizes[mix])) for mix in mixes]
    rows += [(f"KV cache, {n:,} tokens", format_size(b)) for n, b in result.kv_bytes.items()]
    is_sparse = result.active_parameters < result.parameters
    active = f", {result.active_parameters:,} active" if is_sparse else ""
    return _text(
        f"{result.architecture}: {result.parameters:,} parameters{active}",
        *aligned(rows, right=[1], indent="  "),
        *(_fit_lines(result.fit, result.context) if result.fit else ()),
        *_labelled("note", result.notes),
        *_labelled("warning", result.warnings),
    )


def dump(result: "Dump") -> str:
    contents = [
        ("metadata", f"{len(result.metadata)} keys"),
        ("tensors", _types(tensor.type for tensor in result.tensors)),
    ]
    table = aligned([*figures.overview(result), *contents])
    return _text(*table, *_labelled("warning", result.warnings))


def checkpoint(model: "Checkpoint") -> str:
    types = _types(tensor.dtype.name for tensor in model.tensors.values())
    rows = [("metadata", f"{len(model.metadata)} keys"), ("tensors", types)]
    return _text(
        f"{model.name}: {model.format}, {model.parameters:,} parameters",
        *aligned(rows, indent="  "),
    )


def diff(result: "Diff") -> str:
    return _text(
        figures.equality(result),
        *_listed("keys that differ", [key.name for key in result.metadata]),
        *_listed("tensors added", result.added),
        *_listed("tensors removed", result.removed),
        *aligned(figures.changed_tensors(result.changed[:_MOST_SHOWN]), right=[3, 4]),
        *_rest(result.changed),
    )


def generation(result: "Generation") -> str:
    text = str(list(result.ids)) if result.text is None else result.text
    return _text(*text.split("\n"), f"({len(result.ids):,} tokens, ended by {result.ended_by})")


def modelfile(result: "Modelfile") -> str:
    return _text(*result.text.rstrip("\n").split("\n"), *_labelled("note", result.notes))
