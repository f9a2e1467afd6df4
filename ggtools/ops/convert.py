"""`ggtools convert`."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.dtypes import DTYPES, DType
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix as imatrix_format
from ggtools.formats.checkpoint import Checkpoint
from ggtools.ops import choose
from ggtools.ops.translate import Opened, open_model
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers, fill
from ggtools.pipeline.plan import Entry, Output, lay_out_parts, oversized
from ggtools.pipeline.staging import check_targets, staged
from ggtools.quant.mixes import Mix, find_mix
from ggtools.units import parse_size

if TYPE_CHECKING:
    from ggtools.ops.verify import Report

PLACEHOLDER = "{quant}"


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy order."""
    type: str
    nbytes: int
    fell_back_from: str | None


@dataclass(frozen=True)
class ConvertedFile:
    """One quant of the model. It has several `paths` if it is split."""

    quant: str
    paths: tuple[Path, ...]
    size: int
    bits_per_weight: float
    tensors: tuple[PlannedTensor, ...]
    report: "Report | None" = None

    @property
    def path(self) -> Path:
        return self.paths[0]


@dataclass(frozen=True)
class Conversion:
    files: tuple[ConvertedFile, ...]
    notes: tuple[str, ...]
    seconds: float


class VerificationError(GGToolsError):
    """A converted file failed `verify`, and so nothing was kept."""

    def __init__(self, report: "Report") -> None:
        super().__init__(f"{report.file} failed verification and was not kept: {report.faults[0]}")
        self.report = report


@dataclass(frozen=True)
class _Job:
    """One quant, laid out."""

    outputs: list[Output]
    summary: ConvertedFile


def _mixes(quant: str | Sequence[str] | None, output: StrPath) -> dict[Path, Mix | None]:
    names = quant.split(",") if isinstance(quant, str) else quant
    if not names:
        return {Path(str(output).replace(PLACEHOLDER, "lossless")): None}
    mixes = list({mix.name: mix for mix in map(find_mix, names)}.values())
    if len(mixes) > 1 and PLACEHOLDER not in str(output):
        raise GGToolsError(f"several quant types need {PLACEHOLDER} in the output's name")
    return {Path(str(output).replace(PLACEHOLDER, mix.name)): mix for mix in mixes}


def _lay_out(
    model: Checkpoint, path: Path, mix: Mix | None, entries: list[Entry],
    fallbacks: Mapping[str, DType], limit: int | None,
) -> _Job:  # fmt: skip
    outputs = lay_out_parts(
        path, "gguf", choose.with_file_type(model.metadata, mix, entries), entries, limit
    )
    tensors = tuple(
        PlannedTensor(
            e.name,
            e.tensor.shape,
            e.dtype.name,
            e.nbytes,
            fallbacks[e.name].name if e.name in fallbacks else None,
        )
        for e in entries
    )
    paths, size = tuple(each.path for each in outputs), sum(each.size for each in outputs)
    bits = 8 * sum(entry.nbytes for entry in entries) / model.parameters
    return _Job(outputs, ConvertedFile(mix.name if mix else "lossless", paths, size, bits, tensors))


def _read_imatrix(
    model: Checkpoint, path: StrPath, choices: choose.Choices, notes: list[str]
) -> choose.Choices:
    importance = choose.column_weights(model, imatrix_format.read(LocalFile.at(path)), path)
    if absent := [
        n for n in choose.quantizable(model) if n.startswith("blk.") and n not in importance
    ]:
        notes.append(f"{path} has no entry for {listing(absent, 3)}; they get the plain search")
    return replace(choices, importance=importance, has_imatrix=True)


def _verified(
    opened: Opened, jobs: list[_Job], first_parts: list[Path], workers: Workers
) -> list[_Job]:
    from ggtools.ops.verify import verify_opened

    names = [str(job.summary.path) for job in jobs]
    reports = verify_opened(
        opened.source or opened.gguf,
        first_parts,
        names,
        threads=workers.threads,
        progress=workers.progress,
    )
    for report in reports:
        if not report.ok:
            raise VerificationError(report)
    return [
        replace(job, summary=replace(job.summary, report=r))
        for job, r in zip(jobs, reports, strict=True)
    ]


def convert(
    source: StrPath,
    output: StrPath,
    quant: str | Sequence[str] | None = None,
    *,
    verify: bool = False,
    threads: int | None = None,
    tokenizer: bool = True,
    force: bool = False,
    dry_run: bool = False,
    imatrix: StrPath | None = None,
    tensor_types: Mapping[str, str] | None = None,
    requantize: bool = False,
    split_size: int | str | None = None,
    lora: StrPath | None = None,
    stream: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Convert a model folder, a hub model or a GGUF file to GGUF, in one pass.

    `quant` is a mix or several; without it the conversion is lossless. The other arguments
    are the command's options, which docs/commands.md describes.
    """
    began, mixes = time.perf_counter(), _mixes(quant, output)
    workers = Workers(thread_count(threads), executor, progress, stream)
    limit = None if split_size is None else parse_size(split_size)
    opened = open_model(
        source, lora=lora, tokenizer=tokenizer, stream=stream or dry_run, glance=dry_run
    )
    model, notes = opened.gguf, list(opened.gguf.notes)
    inputs = opened.paths + [Path(each) for each in (imatrix,) if each]
    if not dry_run and limit is None:
        check_targets(list(mixes), inputs, force)

    choices = choose.Choices(choose.forced_types(model, tensor_types or {}), requantize=requantize)
    if imatrix is not None:
        if not (
            choices.forced or any(mix and DTYPES[mix.base].quantized for mix in mixes.values())
        ):
            raise GGToolsError("--imatrix has no effect without a quantized type; add --quant")
        choices = _read_imatrix(model, imatrix, choices, notes)
    jobs = []
    for path, mix in mixes.items():
        types, fallbacks = choose.choose_types(model, mix, choices)
        jobs.append(
            _lay_out(
                model,
                path,
                mix,
                choose.entries_of(model, types, choices.importance),
                fallbacks,
                limit,
            )
        )
    outputs = [each for job in jobs for each in job.outputs]
    notes += oversized(outputs, limit)

    if not dry_run:
        with staged(outputs, inputs, force) as temporaries:
            fill(outputs, temporaries, workers)
            if verify:
                firsts = [temporaries[outputs.index(job.outputs[0])] for job in jobs]
                jobs = _verified(opened, jobs, firsts, workers)
    return Conversion(tuple(job.summary for job in jobs), tuple(notes), time.perf_counter() - began)
