"""`ggtools verify`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.checks.findings import Finding
from ggtools.checks.logits import Agreement, compare_logits
from ggtools.checks.structure import Comparison
from ggtools.checks.tokens import TokenCheck
from ggtools.checks.weights import check_weights
from ggtools.errors import GGToolsError, listing
from ggtools.files import LocalFile, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.gguf import encode_value
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.locate import open_gguf
from ggtools.model import from_gguf
from ggtools.model.from_gguf.tokenizer import RuntimeTokenizer, UnknownSplittingError, has_tokenizer
from ggtools.model.network import Model
from ggtools.model.parts import Linear
from ggtools.model.run import Weight, computing
from ggtools.ops.plot import Plot
from ggtools.ops.runnable import Runnable, open_runnable, runnable, sequences
from ggtools.parallel import Progress, thread_count
from ggtools.source.loading import Source
from ggtools.source.tokenizer.encoding import SourceEncoder
from ggtools.vocab.splitting import candidates

DEFAULT_TOKENS, DEFAULT_TEXT_TOKENS = 64, 2048
_PROMPT = (
    "The lighthouse keeper wrote down 3 things every night: the wind, the ships, and what he "
    "had cooked. Years later, a historian found that the weather notes were useless but the "
    "recipes were priceless.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Paris is the capital of France, and water boils at 100 degrees. "
)
# A layer may magnify its weights' rounding error by this much before that counts as a fault.
_AMPLIFICATION, _ARITHMETIC_NOISE = 25, 2e-3


@dataclass(frozen=True)
class Report:
    file: str
    size: int
    faults: tuple[str, ...]
    limits: tuple[str, ...]
    """Differences that no GGUF could avoid, and what could not be checked. They do not fail."""
    first_bad_layer: int | None
    agreement: Agreement | None
    """None if the file is too unlike its source to run beside it."""

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def kl(self) -> float:
        return self.agreement.kl if self.agreement else math.nan


@dataclass
class _Candidate:
    checkpoint: Checkpoint
    findings: list[Finding] = field(default_factory=list)
    model: Model | None = None
    comparison: Comparison | None = None
    noise: dict[int | None, float] = field(default_factory=dict)
    agreement: Agreement | None = None

    def report(self, name: str) -> Report:
        faults = [finding for finding in self.findings if finding.is_fault]
        return Report(
            name,
            sum(file.size for file in self.checkpoint.files),
            tuple(finding.message for finding in faults),
            tuple(finding.message for finding in self.findings if not finding.is_fault),
            min((finding.layer for finding in faults if finding.layer is not None), default=None),
            self.agreement,
        )


def _check_tokens(source: Runnable, file: Checkpoint, text: str | None) -> list[Finding]:
    header = Header(file)
    if not has_tokenizer(header):
        return [Finding("the file has no tokenizer, so none was checked", is_fault=False)]
    runtime, encoder = RuntimeTokenizer(header), source.tokenizer
    if isinstance(encoder, SourceEncoder):
        try:
            return TokenCheck(encoder, runtime).findings(text)
        except UnknownSplittingError as error:
            if not (known := candidates(encoder.tokenizer.pieces)):
                raise
            return [Finding(f"{error}; the source's is {known[0].names[0]!r}")]
    if encoder is None:
        return [
            Finding("the source has no tokenizer, so the file's was not checked", is_fault=False)
        ]
    ours, theirs = (
        {
            key: encode_value(value)
            for key, value in each.metadata.items()
            if key.startswith("tokenizer.")
        }
        for each in (encoder.header.checkpoint, file)
    )
    changed = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    return [Finding(f"the tokenizer differs in {listing(changed)}")] if changed else []


def _without_spare_rows(source: Runnable, rows: int) -> Model:
    """Other converters drop embedding rows that have no token."""
    model, tokenizer = source.model, source.tokenizer
    if (
        not isinstance(tokenizer, SourceEncoder)
        or not len(tokenizer.tokenizer.pieces.ids) <= rows < model.embedding.tensor.rows
    ):
        return model
    embedding, head = (
        Weight(w.name, w.tensor.part(0, rows)) for w in (model.embedding, model.head.weight)
    )
    return dataclasses.replace(model, embedding=embedding, head=Linear(head))


def _outline(model: Model) -> tuple[int, ...]:
    return len(model.layers), *model.embedding.tensor.shape


def _judge_layers(candidate: _Candidate, agreement: Agreement) -> None:
    candidate.agreement = agreement
    if not math.isfinite(agreement.kl):
        candidate.findings.append(Finding("the logits are not finite"))
    if candidate.comparison and candidate.comparison.approximate:
        return
    for layer, error in enumerate(agreement.layer_errors):
        if not error <= _ARITHMETIC_NOISE + _AMPLIFICATION * candidate.noise.get(layer, 0):
            text = (
                f"layer {layer} is off by {error:.1%} on the source's own input, more than "
                "rounding explains"
            )
            candidate.findings.append(Finding(text, layer))
            return


def verify_opened(
    origin: Source | Checkpoint | Runnable,
    files: Sequence[StrPath],
    names: Sequence[str],
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    threads, source = (
        thread_count(threads),
        origin if isinstance(origin, Runnable) else runnable(origin),
    )
    sample = None if text is None else LocalFile.at(text).text()
    contenders, runs = (
        [_Candidate(open_gguf(file)) for file in files],
        dict[int, list[_Candidate]](),
    )
    for candidate in contenders:
        try:
            model = from_gguf.build(candidate.checkpoint)
            candidate.findings += _check_tokens(source, candidate.checkpoint, sample)
        except UnloadableError as error:
            candidate.findings.append(Finding(f"llama.cpp would not load the file: {error}"))
            continue
        reference = _without_spare_rows(source, model.embedding.tensor.rows)
        candidate.model, candidate.comparison = model, Comparison(reference, model)
        with computing():
            faults, candidate.noise = check_weights(candidate.comparison.pairs, threads, progress)
        candidate.findings[:0] = candidate.comparison.findings + faults
        if _outline(reference) == _outline(model):
            runs.setdefault(model.embedding.tensor.rows, []).append(candidate)

    count = tokens or (DEFAULT_TOKENS if sample is None else DEFAULT_TEXT_TOKENS)
    for rows, group in runs.items():
        context = min(each.comparison.exact_context for each in group if each.comparison)
        if source.tokenizer:
            ids = sequences(
                source.tokenizer,
                _PROMPT * (1 + count // 48) if sample is None else sample,
                count,
                context,
            )
        elif sample is None:
            ids = np.random.default_rng(0).integers(rows, size=(1, min(count, context)))
        else:
            raise GGToolsError("--text needs a source with a tokenizer")
        models = [each.model for each in group if each.model]
        with computing():
            agreements = compare_logits(
                _without_spare_rows(source, rows), models, ids, threads, progress
            )
        for candidate, agreement in zip(group, agreements, strict=True):
            _judge_layers(candidate, agreement)
    return [candidate.report(name) for candidate, name in zip(contenders, names, strict=True)]


def rank(
    source: StrPath,
    files: Sequence[StrPath],
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    plot: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """Verify several GGUF files, running the source once. The most faithful comes first."""
    if tokens is not None and tokens < 1:
        raise GGToolsError(f"tokens must be at least 1, not {tokens}")
    inputs = [LocalFile.at(file).path for file in files]  # Fail before any download.
    picture = None if plot is None else Plot(plot, inputs, force)
    names = [str(file) for file in files]
    reports = verify_opened(
        open_runnable(source, lora),
        files,
        names,
        text=text,
        tokens=tokens,
        threads=threads,
        progress=progress,
    )
    reports.sort(key=lambda report: (not report.ok, np.nan_to_num(report.kl, nan=math.inf)))
    if picture:
        picture.save([(r.file, r.size, r.agreement) for r in reports if r.agreement])
    return reports


def verify(
    source: StrPath,
    file: StrPath,
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    lora: StrPath | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Check that a GGUF file, from any converter, computes what its source does."""
    return rank(
        source, [file], text=text, tokens=tokens, lora=lora, threads=threads, progress=progress
    )[0]
