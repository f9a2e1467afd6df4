"""Writes and verifies those of a release's GGUF files that no earlier run finished."""

from collections.abc import Sequence
from dataclasses import replace

from ggtools.conversion import writing
from ggtools.conversion.job import Job
from ggtools.conversion.ladder import Ladder
from ggtools.conversion.options import Quantization
from ggtools.conversion.translate import Opened
from ggtools.formats import naming
from ggtools.formats.projector import is_projector
from ggtools.pipeline.execute import Workers, write
from ggtools.pipeline.plan import oversized
from ggtools.publishing import fingerprints
from ggtools.publishing.importance import ImportanceMatrix
from ggtools.publishing.ledger import Ledger
from ggtools.publishing.quality import Measurement, Quality, ReleasedFile


class Build:
    """The jobs write into the ledger's `work`."""

    def __init__(
        self, opened: Opened, ladder: Ladder, projectors: Sequence[Job], options: Quantization
    ) -> None:
        self._ladder = ladder
        self._text = options.text
        model = fingerprints.of_model(opened.gguf, opened.source, opened.paths)
        text = fingerprints.of_text(options.text)
        calibration = fingerprints.digest(options.method, text)
        jobs = (*ladder.jobs, *projectors)
        self._jobs = {fingerprints.of_job(job, model, calibration): job for job in jobs}
        self._made: set[str] = set()
        self.matrix_name = None
        self._matrix = None
        if any(job.uses_importance for job in ladder.jobs):
            # llama.cpp's -hf takes no file for the model that has this word in its name.
            stem = naming.file_stem(opened.gguf.metadata | ladder.jobs[0].overrides)
            self.matrix_name = f"{stem}-imatrix.gguf"
            self._matrix = fingerprints.digest(model, text, self.matrix_name)

    @property
    def fingerprints(self) -> list[str]:
        return [*self._jobs, *filter(None, [self._matrix])]

    @property
    def names(self) -> list[str]:
        names = [output.path.name for job in self._jobs.values() for output in job.outputs]
        return [*names, *filter(None, [self.matrix_name])]

    def write(self, ledger: Ledger, workers: Workers, notes: list[str]) -> None:
        """One reading of the source makes every missing file, and the importance matrix."""
        missing = {key: job for key, job in self._jobs.items() if not ledger.paths(key)}
        lacks_matrix = self._matrix is not None and not ledger.paths(self._matrix)
        matrix = None
        if lacks_matrix or any(job.uses_importance for job in missing.values()):
            matrix = ImportanceMatrix(self._ladder.model, self._text, workers)
        if missing:
            # Projectors are last, and need no calibration.
            texts = [job for job in missing.values() if job in self._ladder.jobs]
            jobs = self._ladder.calibrated(workers, notes, texts, matrix.sample if matrix else None)
            jobs += list(missing.values())[len(texts) :]
            files = writing.write(jobs, (), workers, notes, force=True, verify=False)
            ledger.add({key: file.paths for key, file in zip(missing, files, strict=True)})
            notes += [note for job in jobs for note in oversized(job.outputs, job.part_limit)]
            self._made = set(missing)
        if lacks_matrix:
            assert matrix and self._matrix and self.matrix_name
            path = ledger.work / self.matrix_name
            write([matrix.output(path)], (), True, Workers(1))
            ledger.add({self._matrix: [path]})

    def verify(self, ledger: Ledger, test: Measurement, workers: Workers) -> None:
        """One pass of the source measures every file. One that fails goes; the others stay."""

        def is_measured(key: str) -> bool:
            quality = ledger.records[key].quality
            return quality is not None and quality.test == test.fingerprint

        keys = {job: key for key, job in self._jobs.items() if not is_measured(key)}
        paths = {job: ledger.paths(key)[0] for job, key in keys.items()}
        partner = ledger.paths(self.fingerprints[0])[0]
        failed = {}
        for job, report in writing.verified(paths, partner, workers, test.text, test.tokens):
            if report.ok:
                ledger.approve(keys[job], Quality.of(report, test.fingerprint))
            else:
                failed[keys[job]] = replace(report, file=job.path.name)
        for key in failed:
            ledger.reject(key)
        if failed:
            raise writing.VerificationError(next(iter(failed.values())))

    def files(self, ledger: Ledger) -> list[ReleasedFile]:
        """Once verified, under the paths that they are to have."""
        files = []
        for key, job in self._jobs.items():
            quality = ledger.records[key].quality
            assert quality and job.mix
            file = ReleasedFile(
                quant=job.mix.name,
                paths=tuple(ledger.folder / path.name for path in ledger.paths(key)),
                size=sum(path.stat().st_size for path in ledger.paths(key)),
                quality=quality,
                is_projector=is_projector(job.model),
                was_kept=key not in self._made,
            )
            files.append(file)
        return files
