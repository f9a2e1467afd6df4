"""Plans the files of one model, one for each mix. They share its reading and its calibration."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ggtools.calibration import prior
from ggtools.calibration.outliers import MAY_SHRINK
from ggtools.conversion import choose, provenance
from ggtools.conversion.budget import Budget, stated_budget
from ggtools.conversion.job import Job
from ggtools.conversion.options import CUSTOM, Destination, Quantization
from ggtools.conversion.repacking import repacked
from ggtools.conversion.translate import Opened
from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.parallel import thread_count
from ggtools.pipeline.execute import Workers
from ggtools.quant.codec import Guidance
from ggtools.quant.mixes import Mix, mix_of_file_type

if TYPE_CHECKING:
    from ggtools.conversion.calibrator import Calibrator
    from ggtools.conversion.quick import Sample


def stored_type(model: Checkpoint) -> str:
    """What a lossless file is named for: the mix that a quantized one states, or its usual type."""
    if mix := mix_of_file_type(model.get("general.file_type")):
        return mix.name
    weights: Counter[str] = Counter()
    for tensor in model.tensors.values():
        weights[tensor.origin.name] += tensor.count
    return weights.most_common(1)[0][0].lower()


class Ladder:
    """`jobs` are decided from headers, as a dry run shows them. `calibrated` reads weights."""

    def __init__(
        self, opened: Opened, options: Quantization, destination: Destination, overrides: Metadata
    ) -> None:
        self.notes: list[str] = []
        self.model = repacked(opened.gguf, options, self.notes)
        self._source = opened.source
        self._options = options
        self._choices = self._stated_choices()
        self._imatrix = self._read_imatrix()
        self._provenance = self._read_provenance()
        unmixed = CUSTOM if options.chooses_types else stored_type(self.model)
        self.destination = destination.named_for(self.model.metadata | overrides, unmixed)
        self.jobs = [self._job(mix, overrides) for mix in options.mixes]
        if (options.imatrix or options.runs_on_text) and not self._quantizes:
            raise GGToolsError("importance needs a quantized --quant")
        self._byte_limit = self._checked_limit()

    def _stated_choices(self) -> choose.Choices:
        """--tensor-type overrides a recipe, and both override the mix."""
        options = self._options
        forced = choose.recipe_types(self.model, options.recipe) if options.recipe else {}
        forced |= choose.forced_types(self.model, options.tensor_types)
        return choose.Choices(forced, options.imatrix is not None, options.requantize)

    def _read_provenance(self) -> Metadata:
        options = self._options
        if options.imatrix:
            return provenance.from_matrix(options.imatrix, len(self._imatrix))
        if options.method == "norms":
            return provenance.FROM_NORMS
        return {} if options.method == "none" else provenance.from_text(options.text)

    def _job(self, mix: Mix | None, overrides: Metadata) -> Job:
        destination = self.destination
        types, fallbacks = choose.choose_types(self.model, mix, self._choices)
        return Job(
            model=self.model,
            path=destination.path_for(mix),
            mix=mix,
            types=types,
            fallbacks=fallbacks,
            part_limit=destination.part_limit,
            recipe_path=destination.recipe_for(mix),
            source=self._source,
            forced=self._choices.forced,
            provenance=self._provenance,
            overrides=overrides,
        )

    @property
    def _quantizes(self) -> bool:
        if self._options.has_budget:
            return True
        return any(dtype.quantized for job in self.jobs for dtype in job.types.values())

    def _checked_limit(self) -> int | None:
        limit = stated_budget(self.model, self._options.size, self._options.bits)
        if limit is not None:
            Budget(self.model, self._choices, self.jobs[0].size_with).check(limit)
        return limit

    def _read_imatrix(self) -> dict[str, list[Guidance]]:
        if self._options.imatrix is None:
            return {}
        return choose.imatrix_guidance(self.model, self._options.imatrix, self.notes)

    def dry_run_notes(self) -> list[str]:
        if self._options.method != "quick" or not any(job.uses_importance for job in self.jobs):
            return []
        return [MAY_SHRINK]

    def calibrated(
        self,
        workers: Workers,
        notes: list[str],
        only: Sequence[Job] | None = None,
        sample: "Sample | None" = None,
    ) -> list[Job]:
        """The jobs with the means to find importance, and under `best` with their final types.

        `only` are some of the jobs, and `sample` is what `quick` runs in place of its own.
        """
        guidance = self._guidance_without_text()
        jobs = [replace(job, guidance=guidance) for job in (self.jobs if only is None else only)]
        if self._options.method == "best":
            calibrator = self._calibrator(workers)
            return [job if job.is_float_mix else self._best(job, calibrator) for job in jobs]
        if self._options.method != "quick" or not any(job.uses_importance for job in jobs):
            return jobs
        from ggtools.conversion.quick import QuickCalibration

        try:
            quick = QuickCalibration(self.model, self._options.text, sample)
        except GGToolsError as error:
            if self._options.runs_on_text:
                raise
            notes.append(f"importance comes from the norms, as the model cannot be run: {error}")
            return [replace(job, provenance=provenance.FROM_NORMS) for job in jobs]
        return [replace(job, guide=quick.run) for job in jobs]

    def _guidance_without_text(self) -> dict[str, list[Guidance]]:
        if self._options.method == "none" or not self._quantizes:
            return dict(self._imatrix)
        return prior.from_norms(self.model, choose.quantizable(self.model)) | self._imatrix

    def _calibrator(self, workers: Workers) -> "Calibrator":
        from ggtools.conversion.calibrator import Calibrator  # It brings in the forward pass.

        threads = thread_count(workers.threads)
        return Calibrator(self.model, self._options.text, threads, workers.progress)

    def _best(self, job: Job, calibrator: "Calibrator") -> Job:
        """Spend the stated budget, or else the bytes that the job's mix would take."""
        budget = Budget(self.model, self._choices, job.size_with)
        # Where a recipe forces every type, nothing can shrink to make room for the sweep's key.
        limit = self._byte_limit or max(job.size, job.size_with(budget.smallest()))
        types = budget.spend(limit, partial(calibrator.best_types, job.types if job.mix else None))
        return replace(job, types=types, fallbacks={}, sweep=calibrator.sweep)
