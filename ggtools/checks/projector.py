"""Verifies projector files: their settings, their tensors, and the embeddings of an image."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.loading import REFUSED, container_problems
from ggtools.checks.structure import Walk
from ggtools.checks.tally import Tally
from ggtools.checks.verification import Report
from ggtools.checks.weights import Proof, judge_weights
from ggtools.display import reprs
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.vision.config import load_vision
from ggtools.families.common.vision.runtime import projector_graph
from ggtools.families.common.vision.source import tower_from_source
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.locate import open_gguf
from ggtools.model.run import computing
from ggtools.model.vision import Sizing, Tower
from ggtools.parallel import Progress, thread_count
from ggtools.quant.codec import Floats
from ggtools.source.loading import Source

_PATCHES = (10, 14)
"""The image's rows and columns: unequal, and more than a window of attention spans."""
_FLOAT_ERROR = 0.25
"""Of the embeddings, if no tensor is quantized. Rounding to BF16 gives a few hundredths."""


@dataclass(frozen=True)
class ProjectorReport(Report):
    image_error: float | None = dataclasses.field(kw_only=True)
    """Of a generated image's embeddings, as a share of their size. None if it was not run."""

    __repr__ = reprs.report


class _TowerComparison(Walk):
    def __init__(self, source: Tower, file: Tower) -> None:
        super().__init__()
        if len(source.blocks) != len(file.blocks):
            counts = f"{len(source.blocks)} blocks but the file has {len(file.blocks)}"
            self._report(Finding(f"the source has {counts}"))
        for index, blocks in enumerate(zip(source.blocks, file.blocks, strict=False)):
            self._walk("block", *blocks, index)
        for name in ("inputs", "head", "patch_size", "merge_size", "text_width"):
            self._walk(name, getattr(source, name), getattr(file, name), None)
        self._compare_sizing(source.sizing, file.sizing)

    def _compare_sizing(self, source: Sizing, file: Sizing) -> None:
        for name, stated in dataclasses.asdict(source).items():
            if stated and getattr(file, name) is None:
                omitted = f"the file omits the source's {name} of {stated:,}"
                self._report(runtime_limit(f"{omitted}, so llama.cpp sizes images its own way"))
            else:
                self._walk(name, stated, getattr(file, name), None)


def generated_image(tower: Tower) -> Floats:
    """Gradients, a disc and noise. It is small, as a large one would prove no more."""
    token = tower.patch_size * tower.merge_size
    most = tower.sizing.image_size or math.inf
    height, width = (int(min(-(-n // tower.merge_size) * token, most)) for n in _PATCHES)
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    disc = np.hypot(x - 0.6, y - 0.4) < 0.25
    noise = np.random.default_rng(0).random((height, width, 3))
    return np.asarray(0.8 * np.stack([x, y, disc], axis=-1) + 0.2 * noise, np.float32)


class _Reference:
    """The source's side, which runs at most once."""

    def __init__(self, source: Source | Checkpoint, threads: int) -> None:
        if not isinstance(source, Source):
            raise GGToolsError(f"{source.name} is a file; a projector is verified against a folder")
        vision = load_vision(source)
        self.tower = tower_from_source(vision)
        self.rope_sections = vision.config.rope_sections
        self.threads = threads
        self._embeddings: Floats | None = None

    def error_of(self, file: Tower) -> float:
        image = generated_image(self.tower)
        if self._embeddings is None:
            try:
                self._embeddings = self.tower.embed(image, self.threads)
            except ValueError:
                raise GGToolsError("the source's image encoder does not fit its settings") from None
        difference = file.embed(image, self.threads) - self._embeddings
        return float(np.linalg.norm(difference) / np.linalg.norm(self._embeddings))

    def misfits(self, file: Tower, text: Checkpoint) -> Iterator[str]:
        """What a text model's file gets wrong about images, though its text may be right."""
        header = Header(text)
        width = header.count("embedding_length") * (1 + header.count("n_deepstack_layers", 0))
        if width != file.output_width:
            yield f"it takes embeddings of {width:,} values, and these have {file.output_width:,}"
        sections = header.items("rope.dimension_sections", default=[])[:3]
        if self.rope_sections is not None and sections != self.rope_sections:
            yield f"its rope.dimension_sections are {sections}, not {self.rope_sections}"


@dataclass
class _Verdict:
    findings: list[Finding]
    proof: Proof | None = None
    image_error: float | None = None

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    def report(self, name: str, file: Checkpoint) -> ProjectorReport:
        layers = [fault.layer for fault in self.faults if fault.layer is not None]
        return ProjectorReport(
            file=name,
            size=sum(each.size for each in file.files),
            bits_per_weight=file.bits_per_weight,
            faults=tuple(fault.message for fault in self.faults),
            limits=tuple(each.message for each in self.findings if not each.is_fault),
            first_bad_layer=min(layers, default=None),
            agreement=None,
            proof=None if self.faults else self.proof,
            image_error=self.image_error,
        )


def _pairing_findings(source: _Reference, file: Tower, text: Checkpoint) -> list[Finding]:
    try:
        problems = list(source.misfits(file, text))
    except UnloadableError as error:
        problems = [str(error)]
    return [Finding(f"it does not go with {text.name}: {problem}") for problem in problems]


def _judge(
    source: _Reference, file: Checkpoint, texts: Sequence[Checkpoint], progress: Progress | None
) -> _Verdict:
    try:
        if problems := container_problems(file):
            raise UnloadableError(problems[0])
        graph = projector_graph(file)
        tower = graph.tower()
    except UnloadableError as error:
        return _Verdict([Finding(f"{REFUSED}{error}")])
    comparison = _TowerComparison(source.tower, tower)
    verdict = _Verdict(comparison.findings)
    if strays := graph.strays():
        verdict.findings.append(Finding(f"the source has no counterpart of {listing(strays)}"))
    if graph.header.flag("has_audio_encoder", False):
        verdict.findings.append(runtime_limit("the audio encoder was not checked"))
    can_run = not verdict.faults

    tally = Tally(comparison.pairs)
    tally.finish(source.threads, progress)
    findings, verdict.proof = judge_weights(tally, False, {}, source.threads)
    verdict.findings += findings
    if can_run:
        off = verdict.image_error = source.error_of(tower)
        is_quantized = any(tensor.dtype.quantized for tensor in file.tensors.values())
        if not off < (1 if is_quantized else _FLOAT_ERROR):
            verdict.findings.append(Finding(f"a generated image's embeddings are off by {off:.0%}"))
    for text in texts:
        verdict.findings += _pairing_findings(source, tower, text)
    return verdict


def verify_projectors(
    source: Source | Checkpoint,
    files: Mapping[str, StrPath],
    texts: Sequence[StrPath],
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[ProjectorReport]:
    """`files` maps the name to report to the path to read. Each must fit all of `texts`."""
    reference = _Reference(source, thread_count(threads))
    partners = [open_gguf(text) for text in texts]
    opened = {name: open_gguf(path) for name, path in files.items()}
    with computing():
        return [
            _judge(reference, file, partners, progress).report(name, file)
            for name, file in opened.items()
        ]
