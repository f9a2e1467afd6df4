"""`ggtools convert`."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.arguments import public
from ggtools.calibration import prior
from ggtools.conversion import choose
from ggtools.conversion.budget import Budget, stated_budget
from ggtools.conversion.job import PLACEHOLDER, ConvertedFile, Job, named_for
from ggtools.conversion.translate import Opened, open_model
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.parallel import Progress, thread_count
from ggtools.pipeline.execute import Workers, fill
from ggtools.pipeline.plan import Output, oversized
from ggtools.pipeline.staging import staged
from ggtools.pipeline.targets import check_targets, stale_files
from ggtools.pipeline.written import file_path
from ggtools.quant.codec import Sink
from ggtools.quant.mixes import Mix, find_mix
from ggtools.units import parse_size

if TYPE_CHECKING:
    from ggtools.checks.verification import Report

DEFAULT_MIX = "q4_k_m"
METHODS = ("none", "norms", "quick", "best")
_ON_TEXT = ("quick", "best")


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


def _refuse(*conflicts: tuple[object, str]) -> None:
    for applies, message in conflicts:
        if applies:
            raise GGToolsError(message)


def _mixes(quant: str | Sequence[str] | None, *patterns: StrPath | None) -> list[Mix | None]:
    names = quant.split(",") if isinstance(quant, str) else quant or ()
    mixes: list[Mix | None] = list({mix.name: mix for mix in map(find_mix, names)}.values())
    for pattern in filter(None, patterns):
        if len(mixes) > 1 and PLACEHOLDER not in str(pattern):
            raise GGToolsError(f"several quant types need {PLACEHOLDER} in the name {pattern}")
    return mixes or [None]


def _calibrated(
    jobs: list[Job],
    method: str,
    choices: choose.Choices,
    limit: int | None,
    text: StrPath | None,
    workers: Workers,
) -> tuple[list[Job], Callable[[Sink], None] | None]:
    """The jobs after a run on text, and what will supply their tensors if tasks will not."""
    from ggtools.conversion.calibrator import Calibrator

    calibrator = Calibrator(jobs[0].model, text, thread_count(workers.threads), workers.progress)
    if method == "quick":
        measured = calibrator.quick_guidance()
        return [replace(job, guidance={**job.guidance, **measured}) for job in jobs], None

    def best(job: Job) -> Job:
        budget = Budget(job.model, choices, job.size_with)
        types = budget.spend(limit or job.size, calibrator.best_types)
        return replace(job, types=types, fallbacks={}, swept=True)

    jobs = [job if job.is_float_mix else best(job) for job in jobs]
    supplied = [entry for job in jobs for entry in job.entries if entry.supplied]
    return jobs, partial(calibrator.sweep, supplied) if supplied else None


def _verify(
    opened: Opened, jobs: list[Job], temporaries: Mapping[Output, Path], workers: Workers
) -> "list[Report]":
    from ggtools.checks.verification import verify_opened
    from ggtools.runnable import runnable

    reports = verify_opened(
        runnable(opened.source or opened.gguf),
        {str(job.outputs[0].path): temporaries[job.outputs[0]] for job in jobs},
        threads=workers.threads,
        progress=workers.progress,
    )
    for report in reports:
        if not report.ok:
            raise VerificationError(report)
    return reports


@public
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
    began = time.perf_counter()
    output = file_path(output, "gguf")
    save_recipe = save_recipe and file_path(save_recipe)
    budgeted = size is not None or bits is not None
    method = (calibrate or ("best" if budgeted else "norms")).lower()
    on_text = method in _ON_TEXT
    _refuse(
        (method not in METHODS, f"unknown calibration {method!r}; use {', '.join(METHODS)}"),
        (quant is not None and not quant, "quant names no type; leave it out for a lossless file"),
        (budgeted and quant, "--size and --bits choose the types themselves; leave out --quant"),
        (budgeted and method != "best", "--size and --bits always calibrate as best does"),
        (imatrix and on_text, f"--imatrix cannot be combined with --calibrate {method}"),
        (text and not on_text, "--text is for --calibrate quick or best"),
        (dry_run and method == "best", "--dry-run reads only headers, so it cannot calibrate"),
    )
    if on_text and not (quant or budgeted or recipe):
        quant = DEFAULT_MIX
    mixes = _mixes(quant, output, save_recipe)
    part_limit = None if split_size is None else parse_size(split_size)
    workers = Workers(thread_count(threads), executor, progress, stream)
    if not dry_run and part_limit is None:  # Before any download. Inputs are protected below.
        check_targets([named_for(output, mix) for mix in mixes], [Path(source)], force)

    opened = open_model(source, lora, tokenizer, stream=stream or dry_run, glance=dry_run)
    model, notes = opened.gguf, list(opened.gguf.notes)
    inputs = opened.paths + [Path(each) for each in (imatrix, text, recipe) if each]
    forced = choose.recipe_types(model, recipe) if recipe else {}
    forced |= choose.forced_types(model, tensor_types or {})
    choices = choose.Choices(forced, imatrix is not None, requantize)
    jobs = [
        Job(
            model,
            named_for(output, mix),
            mix,
            *choose.choose_types(model, mix, choices),
            part_limit,
        )
        for mix in mixes
    ]
    quantizes = budgeted or any(dtype.quantized for job in jobs for dtype in job.types.values())
    _refuse(((imatrix or on_text) and not quantizes, "importance needs a quantized --quant"))
    if (limit := stated_budget(model, size, bits)) is not None:
        Budget(model, choices, jobs[0].size_with).check(limit)
    guidance = choose.imatrix_guidance(model, imatrix, notes) if imatrix else {}

    def outputs() -> list[Output]:
        recipes = [job.recipe(save_recipe) for job in jobs if save_recipe]
        return [each for job in jobs for each in job.outputs] + recipes

    reports: Sequence[Report | None] = [None] * len(jobs)
    if not dry_run:
        if quantizes and method != "none":
            guidance = prior.from_norms(model, choose.quantizable(model)) | guidance
        jobs, supplier = [replace(job, guidance=guidance) for job in jobs], None
        if on_text:
            expected = [each.path for each in outputs()]  # Refuse before the long run on text.
            check_targets(expected, inputs, force)
            stale_files(expected, inputs, force)
            jobs, supplier = _calibrated(jobs, method, choices, limit, text, workers)
        with staged(planned := outputs(), inputs, force, notes=notes) as temporaries:
            fill(planned, temporaries, workers, supplier)
            if verify:
                paths = dict(zip(planned, temporaries, strict=True))
                reports = _verify(opened, jobs, paths, workers)
    notes += oversized([each for job in jobs for each in job.outputs], part_limit)
    files = tuple(job.summary(report) for job, report in zip(jobs, reports, strict=True))
    return Conversion(files, tuple(notes), time.perf_counter() - began)
