"""`ggtools verify`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.checks.findings import Finding
from ggtools.checks.loading import container_problems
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
from ggtools.model.from_gguf.splitting import UnknownSplittingError
from ggtools.model.from_gguf.tokenizer import RuntimeTokenizer, has_tokenizer
from ggtools.model.network import Model
from ggtools.model.parts import Linear
from ggtools.model.run import Weight, computing
from ggtools.ops.plot import Plot
from ggtools.ops.runnable import Runnable, open_runnable, sequences
from ggtools.parallel import Progress, thread_count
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
    model = source.model
    tokenizer = source.tokenizer if rows < model.embedding.tensor.rows else None
    if not isinstance(tokenizer, SourceEncoder) or rows < len(tokenizer.tokenizer.pieces.ids):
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


def _compare_statically(
    source: Runnable,
    candidate: _Candidate,
    text: str | None,
    threads: int,
    progress: Progress | None,
) -> None:
    """Settings, weights and the tokenizer: everything but the forward pass."""
    try:
        if problems := container_problems(candidate.checkpoint):
            raise UnloadableError(problems[0])
        model = from_gguf.build(candidate.checkpoint)
        about_tokens = _check_tokens(source, candidate.checkpoint, text)
    except UnloadableError as error:
        candidate.findings.append(Finding(f"llama.cpp would not load the file: {error}"))
        return
    comparison = Comparison(_without_spare_rows(source, model.embedding.tensor.rows), model)
    about_weights, candidate.noise = check_weights(comparison.pairs, threads, progress)
    candidate.comparison = comparison
    candidate.findings += comparison.findings + about_weights + about_tokens


def _test_ids(
    source: Runnable, group: list[_Candidate], text: str | None, count: int
) -> np.ndarray:
    comparisons = [each.comparison for each in group if each.comparison]
    context = min(each.exact_context for each in comparisons)
    takes_text = text is not None or any(has_tokenizer(Header(each.checkpoint)) for each in group)
    if takes_text and source.tokenizer:
        text = _PROMPT * (1 + count // 48) if text is None else text
        return sequences(source.tokenizer, text, count, context)
    if text is not None:
        raise GGToolsError("--text needs a source with a tokenizer")
    rows = comparisons[0].file.embedding.tensor.rows
    return np.random.default_rng(0).integers(rows, size=(1, min(count, context)))


def verify_opened(
    source: Runnable,
    files: Mapping[str, StrPath],
    *,
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """`files` maps the name to report to the path to read."""
    threads = thread_count(threads)
    sample = None if text is None else LocalFile.at(text).text()
    count = tokens or (DEFAULT_TOKENS if sample is None else DEFAULT_TEXT_TOKENS)
    contenders = [_Candidate(open_gguf(file)) for file in files.values()]
    # Files run together unless they keep different numbers of spare embedding rows.
    groups: dict[tuple[int, ...], list[_Candidate]] = {}
    with computing():
        for candidate in contenders:
            _compare_statically(source, candidate, sample, threads, progress)
            if (pair := candidate.comparison) and _outline(pair.source) == _outline(pair.file):
                groups.setdefault(_outline(pair.file), []).append(candidate)
        for group in groups.values():
            pairs = [each.comparison for each in group if each.comparison]
            ids, models = _test_ids(source, group, sample, count), [each.file for each in pairs]
            agreements = compare_logits(pairs[0].source, models, ids, threads, progress)
            for candidate, agreement in zip(group, agreements, strict=True):
                _judge_layers(candidate, agreement)
    return [candidate.report(name) for candidate, name in zip(contenders, files, strict=True)]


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
    named = {str(file): file for file in files}
    reports = verify_opened(
        open_runnable(source, lora),
        named,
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
