"""Writes and verifies a conversion's list of files: all of them are kept, or none.

Each job carries its own model, source and calibration, so the files need not be of one model.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggtools.conversion.job import ConvertedFile, Guide, Job, Sweep
from ggtools.dtypes import DType
from ggtools.errors import GGToolsError, file_errors
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.locate import open_gguf
from ggtools.formats.projector import is_projector
from ggtools.formats.tokens import TEMPLATE
from ggtools.pipeline.execute import Filling, Workers
from ggtools.pipeline.plan import Entry, Output
from ggtools.pipeline.staging import staged
from ggtools.pipeline.targets import check_targets, stale_files
from ggtools.quant.codec import Sink

if TYPE_CHECKING:
    from ggtools.checks.verification import Report


class VerificationError(GGToolsError):
    """A converted file failed `verify`, and so nothing was kept. `report` says why."""

    def __init__(self, report: "Report") -> None:
        super().__init__(f"{report.file} failed verification and was not kept: {report.faults[0]}")
        self.report = report


@contextlib.contextmanager
def making(folder: Path | None) -> Iterator[None]:
    """Make the folder if it is missing, and remove it again if a failure leaves it empty."""
    if folder is None or folder.is_dir():
        yield
        return
    with file_errors("make the folder", folder):
        folder.mkdir()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise


def _outputs(jobs: Sequence[Job]) -> list[Output]:
    models = [output for job in jobs for output in job.outputs]
    recipes = [job.recipe for job in jobs if job.recipe]
    return models + recipes


def check_writable(jobs: Sequence[Job], inputs: Sequence[Path], force: bool) -> None:
    """Refuse now what `write` would refuse."""
    paths = [output.path for output in _outputs(jobs)]
    check_targets(paths, inputs, force)
    stale_files(paths, inputs, force)


def _run_sweeps(jobs: Sequence[Job], sink: Sink) -> None:
    """Jobs that share a sweep run it once."""
    entries_of: dict[Sweep, list[Entry]] = {}
    for job in jobs:
        for entry in job.entries:
            if job.sweep and entry.supplied:
                entries_of.setdefault(job.sweep, []).append(entry)
    for sweep, entries in entries_of.items():
        sweep(entries, sink)


def _run_guides(jobs: Sequence[Job], filling: Filling, notes: list[str]) -> list[Job]:
    """Jobs that share a guide run it once. Returns the jobs with their final types."""
    jobs_of: dict[Guide, list[Job]] = {}
    for job in jobs:
        if job.guide:
            jobs_of.setdefault(job.guide, []).append(job)
    changes: dict[Entry, DType] = {}
    for guide, group in jobs_of.items():
        changes |= dict(guide(group, filling, notes))
    return [job.with_changes(changes) for job in jobs]


def _with_source_templates(job: Job, path: Path) -> Checkpoint:
    """A chat template that the user gave differs from the source's on purpose."""
    file = open_gguf(path)
    own = job.model.metadata
    originals = {key: own[key] for key in job.overrides if key.startswith(TEMPLATE) and key in own}
    return replace(file, metadata=file.metadata | originals)


def _reports(
    paths: Mapping[Job, Path],
    partner: Path,
    workers: Workers,
    text: Path | None,
    tokens: int | None,
) -> "Sequence[Report]":
    """For jobs of one model. `partner` is the text model that a projector must fit."""
    from ggtools.checks.verification import verify_opened
    from ggtools.runnable import runnable

    first = next(iter(paths))
    origin = first.source or first.model
    if is_projector(first.model):
        from ggtools.checks.projector import verify_projectors

        named = {str(job.outputs[0].path): path for job, path in paths.items()}
        return verify_projectors(origin, named, [partner], workers.threads, workers.progress)
    return verify_opened(
        runnable(origin),
        {str(job.outputs[0].path): _with_source_templates(job, paths[job]) for job in paths},
        text=text,
        tokens=tokens,
        threads=workers.threads,
        progress=workers.progress,
    )


def verified(
    paths: Mapping[Job, Path],
    partner: Path,
    workers: Workers,
    text: Path | None = None,
    tokens: int | None = None,
) -> "Iterator[tuple[Job, Report]]":
    """`paths` has each job's file, or first part. Jobs that share a model run its source once."""
    by_model: dict[int, dict[Job, Path]] = {}
    for job, path in paths.items():
        by_model.setdefault(id(job.model), {})[job] = path
    for group in by_model.values():
        yield from zip(group, _reports(group, partner, workers, text, tokens), strict=True)


def _verify(
    jobs: Sequence[Job], temporaries: Mapping[Output, Path], workers: Workers
) -> "dict[Job, Report]":
    paths = {job: temporaries[job.outputs[0]] for job in jobs}
    reports: dict[Job, Report] = {}
    for job, report in verified(paths, paths[jobs[0]], workers):
        if not report.ok:
            raise VerificationError(report)
        reports[job] = report
    return reports


def write(
    jobs: Sequence[Job],
    inputs: Sequence[Path],
    workers: Workers,
    notes: list[str],
    *,
    force: bool,
    verify: bool,
) -> list[ConvertedFile]:
    """With `verify`, the files get their names only once all have passed."""
    with staged(_outputs(jobs), inputs, force, notes=notes) as temporaries:
        filling = Filling(_outputs(jobs), temporaries, workers)
        jobs = _run_guides(jobs, filling, notes)
        _run_sweeps(jobs, filling.writer.supply)
        outputs = _outputs(jobs)
        filling.finish(outputs)
        paths = dict(zip(outputs, temporaries, strict=True))
        reports = _verify(jobs, paths, workers) if verify else {}
    return [job.summary(reports.get(job)) for job in jobs]
