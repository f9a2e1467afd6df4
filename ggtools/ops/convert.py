"""`ggtools convert`."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.calibration import prior
from ggtools.dtypes import F32, DType
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix as imatrix_format
from ggtools.formats import recipe as recipe_format
from ggtools.formats.checkpoint import Checkpoint
from ggtools.ops import choose
from ggtools.ops.budget import Budget, stated_budget
from ggtools.ops.translate import Opened, open_model
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers, fill
from ggtools.pipeline.plan import Entry, Output, lay_out_parts, oversized
from ggtools.pipeline.staging import check_targets, staged
from ggtools.quant.codec import Guidance
from ggtools.quant.mixes import Mix, find_mix
from ggtools.units import parse_size

if TYPE_CHECKING:
    from ggtools.ops.calibrate import Calibrator
    from ggtools.ops.verify import Report

PLACEHOLDER = "{quant}"
DEFAULT_MIX = "q4_k_m"
METHODS = ("none", "norms", "quick", "best")
_ON_TEXT = ("quick", "best")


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


def _mixes(quant: str | Sequence[str] | None, output: StrPath) -> dict[Path, Mix | None]:
    names = quant.split(",") if isinstance(quant, str) else quant
    if not names:
        if PLACEHOLDER in str(output):
            raise GGToolsError(f"{PLACEHOLDER} in the output's name needs --quant")
        return {Path(output): None}
    mixes = list({mix.name: mix for mix in map(find_mix, names)}.values())
    if len(mixes) > 1 and PLACEHOLDER not in str(output):
        raise GGToolsError(f"several quant types need {PLACEHOLDER} in the output's name")
    return {Path(str(output).replace(PLACEHOLDER, mix.name)): mix for mix in mixes}


@dataclass(frozen=True)
class _Job:
    """One quant of the model."""

    model: Checkpoint
    path: Path
    mix: Mix | None
    part_limit: int | None
    types: Mapping[str, DType]
    fallbacks: Mapping[str, DType]
    guidance: Mapping[str, Sequence[Guidance]] = field(default_factory=dict)
    swept: bool = False

    @cached_property
    def entries(self) -> list[Entry]:
        entries = choose.entries_of(self.model, self.types, self.guidance)
        return [
            replace(e, supplied=self.swept and e.dtype.quantized and not e.verbatim)
            for e in entries
        ]

    @cached_property
    def outputs(self) -> list[Output]:
        metadata = choose.with_file_type(self.model.metadata, self.mix, self.entries)
        return lay_out_parts(self.path, "gguf", metadata, self.entries, self.part_limit)

    def size_with(self, types: Mapping[str, DType]) -> int:
        return sum(output.size for output in replace(self, types=types).outputs)

    def summary(self, report: "Report | None") -> ConvertedFile:
        wanted = {name: dtype.name for name, dtype in self.fallbacks.items()}
        lossless = all(e.dtype in (e.tensor.origin, F32) for e in self.entries)
        return ConvertedFile(
            self.mix.name if self.mix else "lossless" if lossless else "custom",
            tuple(output.path for output in self.outputs),
            sum(output.size for output in self.outputs),
            8 * sum(entry.nbytes for entry in self.entries) / self.model.parameters,
            tuple(
                PlannedTensor(e.name, e.tensor.shape, e.dtype.name, e.nbytes, wanted.get(e.name))
                for e in self.entries
            ),
            report,
        )

    def recipe(self, path: StrPath) -> Output:
        types = {name: self.types[name].name for name in choose.quantizable(self.model)}
        name = str(path).replace(PLACEHOLDER, self.mix.name if self.mix else "custom")
        return Output.of_text(Path(name), recipe_format.to_text(types))


def _method(calibrate: str | None, has_budget: bool, has_imatrix: bool, has_text: bool) -> str:
    method = (calibrate or ("best" if has_budget else "norms")).lower()
    if method not in METHODS:
        raise GGToolsError(f"unknown calibration {calibrate!r}; choose from {', '.join(METHODS)}")
    if has_budget and method != "best":
        raise GGToolsError(
            f"--size and --bits choose types as --calibrate best does, not as {method}"
        )
    if has_imatrix and method in _ON_TEXT:
        raise GGToolsError(
            f"--imatrix cannot be combined with --calibrate {method}, which measures its own"
        )
    if has_text and method not in _ON_TEXT:
        raise GGToolsError("--text is for --calibrate quick or best")
    return method


def _imatrix_guidance(
    model: Checkpoint, path: StrPath, notes: list[str]
) -> dict[str, list[Guidance]]:
    guidance = choose.guidance_from(model, imatrix_format.read(LocalFile.at(path)), path)
    if absent := [
        n for n in choose.quantizable(model) if n.startswith("blk.") and n not in guidance
    ]:
        notes.append(f"{path} has no entry for {listing(absent, 3)}; they get the usual search")
    return guidance


def _best(
    jobs: list[_Job], choices: choose.Choices, limit: int | None, calibrator: "Calibrator"
) -> list[_Job]:
    """Choose each job's types anew, within `limit` or else the bytes of its mix."""
    budgets = [Budget(job.model, choices, job.size_with) for job in jobs]
    return [
        replace(
            job,
            types=budget.spend(limit or job.size_with(job.types), calibrator.best_types),
            fallbacks={},
            swept=True,
        )
        for job, budget in zip(jobs, budgets, strict=True)
    ]


def _verify(opened: Opened, first_parts: Mapping[Path, Path], workers: Workers) -> "list[Report]":
    """`first_parts` maps each quant's final name to its temporary one."""
    from ggtools.ops.verify import verify_opened

    names, files = [str(path) for path in first_parts], list(first_parts.values())
    reports = verify_opened(
        opened.source or opened.gguf,
        files,
        names,
        threads=workers.threads,
        progress=workers.progress,
    )
    for report in reports:
        if not report.ok:
            raise VerificationError(report)
    return reports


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
    calibrate: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    text: StrPath | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
    split_size: int | str | None = None,
    lora: StrPath | None = None,
    stream: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Convert a model folder, a hub model or a GGUF file to GGUF.

    `quant` is a mix or several; without it the conversion is lossless. The other arguments
    are the command's options, which docs/commands.md describes.
    """
    began, has_budget = time.perf_counter(), size is not None or bits is not None
    method, threads = (
        _method(calibrate, has_budget, imatrix is not None, text is not None),
        thread_count(threads),
    )
    if has_budget and quant:
        raise GGToolsError("--size and --bits choose the types themselves; leave out --quant")
    if dry_run and method == "best":
        raise GGToolsError(
            "--dry-run reads only headers, so it cannot show the types that calibration would "
            "choose"
        )
    mixes = _mixes(
        quant or (DEFAULT_MIX if method in _ON_TEXT and not (has_budget or recipe) else None),
        output,
    )
    if save_recipe is not None and len(mixes) > 1 and PLACEHOLDER not in str(save_recipe):
        raise GGToolsError(f"several quant types need {PLACEHOLDER} in the recipe's name")
    part_limit = None if split_size is None else parse_size(split_size)
    workers = Workers(threads, executor, progress, stream)

    opened = open_model(
        source, lora=lora, tokenizer=tokenizer, stream=stream or dry_run, glance=dry_run
    )
    model, notes = opened.gguf, list(opened.gguf.notes)
    inputs = opened.paths + [Path(each) for each in (imatrix, text, recipe) if each]
    forced = (
        choose.recipe_types(model, recipe_format.read(LocalFile.at(recipe)), recipe)
        if recipe
        else {}
    )
    choices = choose.Choices(
        forced | choose.forced_types(model, tensor_types or {}), imatrix is not None, requantize
    )
    jobs = [
        _Job(model, path, mix, part_limit, *choose.choose_types(model, mix, choices))
        for path, mix in mixes.items()
    ]
    if (limit := stated_budget(model, size, bits)) is not None:
        Budget(model, choices, jobs[0].size_with).check(limit)
    elif not any(dtype.quantized for job in jobs for dtype in job.types.values()):
        if imatrix is not None or method in _ON_TEXT:
            raise GGToolsError(
                "importance has no effect on float types; choose a quantized --quant"
            )
        method = "none"
    guidance = {} if imatrix is None else _imatrix_guidance(model, imatrix, notes)

    reports: Sequence[Report | None] = [None] * len(jobs)
    if not dry_run:
        recipes = [job.recipe(save_recipe) for job in jobs if save_recipe]
        check_targets([each.path for job in jobs for each in job.outputs + recipes], inputs, force)
        supplier = None
        if method != "none":
            guidance = prior.from_norms(model, choose.quantizable(model)) | guidance
        if method in _ON_TEXT:
            from ggtools.ops.calibrate import Calibrator

            calibrator = Calibrator(model, text, threads, progress)
            if method == "quick":
                guidance |= calibrator.quick_guidance()
            else:
                jobs = _best(jobs, choices, limit, calibrator)
                supplier = partial(
                    calibrator.sweep, [entry for job in jobs for entry in job.entries]
                )
        jobs = [replace(job, guidance=guidance) for job in jobs]
        outputs = [each for job in jobs for each in job.outputs] + [
            job.recipe(save_recipe) for job in jobs if save_recipe
        ]
        with staged(outputs, inputs, force) as temporaries:
            fill(outputs, temporaries, workers, supplier)
            if verify:
                firsts = {
                    job.outputs[0].path: temporaries[outputs.index(job.outputs[0])] for job in jobs
                }
                reports = _verify(opened, firsts, workers)
    notes += oversized([each for job in jobs for each in job.outputs], part_limit)
    files = tuple(job.summary(report) for job, report in zip(jobs, reports, strict=True))
    return Conversion(files, tuple(notes), time.perf_counter() - began)
