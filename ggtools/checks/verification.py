"""Puts the checks together, into one report for each file."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ggtools.checks import prompts, similarity
from ggtools.checks.agreement import Agreement
from ggtools.checks.drafts import draft_findings
from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.fixes import Fixes
from ggtools.checks.forward import Contender, run_side_by_side
from ggtools.checks.loading import REFUSED, container_problems
from ggtools.checks.similarity import Outputs, ScoreAgreement, Texts, VectorAgreement
from ggtools.checks.structure import Comparison, Pair
from ggtools.checks.tally import Tally
from ggtools.checks.tokens import TokenCheck
from ggtools.checks.weights import Proof, judge_weights
from ggtools.display import reprs
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.runtime import build_from_gguf
from ggtools.files import LocalFile, StrPath
from ggtools.formats import sampling
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.gguf import encode_value
from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.locate import open_gguf
from ggtools.formats.own_keys import ROUNDING_KEY, WITH_FEEDBACK
from ggtools.model.network import Model
from ggtools.model.parts import Linear
from ggtools.model.pooling import Embedder, TextNetwork
from ggtools.model.run import Weight, computing
from ggtools.parallel import Progress, thread_count
from ggtools.runnable import Runnable
from ggtools.tensors import Tensor
from ggtools.tokenizer.byte_level.splitting import candidates
from ggtools.tokenizer.common.runtime import UnknownSplittingError
from ggtools.tokenizer.runtime import RuntimeTokenizer, has_tokenizer
from ggtools.tokenizer.source import SourceEncoder

DEFAULT_TOKENS = 64
DEFAULT_TEXT_TOKENS = 2048


@dataclass(frozen=True)
class Report:
    file: str
    size: int
    faults: tuple[str, ...]
    limits: tuple[str, ...]
    """Differences that no GGUF could avoid, and what could not be checked. They do not fail."""
    first_bad_layer: int | None
    agreement: Agreement | None
    """None if the file is too unlike its source to run beside it, or is no language model."""
    proof: Proof | None
    """How its weights are known to be the source's. None if it has a fault."""
    vectors: VectorAgreement | None = None
    """An embedder's agreement."""
    scores: ScoreAgreement | None = None
    """A reranker's or a classifier's."""
    fixes: tuple[str, ...] = ()
    """Commands that mend the faults. Of several, the first that works will do."""
    bits_per_weight: float = field(kw_only=True)

    __repr__ = reprs.report

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def kl(self) -> float:
        return self.agreement.kl if self.agreement else math.nan

    @property
    def error(self) -> float:
        """What files are ranked by: `kl`, one less the cosine, or the largest change of a score."""
        if self.vectors:
            return 1 - self.vectors.cosine
        return self.scores.max_difference if self.scores else self.kl


@dataclass
class _Candidate:
    checkpoint: Checkpoint
    findings: list[Finding] = field(default_factory=list)
    comparison: Comparison[TextNetwork] | None = None
    contender: Contender | None = None
    outputs: Outputs | None = None
    agreement: Agreement | VectorAgreement | ScoreAgreement | None = None
    proof: Proof | None = None
    keys_differ: bool = False
    weights_differ: bool = False

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    def _fixes(self, mend: Fixes) -> tuple[str, ...]:
        """A wrong key can make right tensors look wrong, or stop them being compared."""
        if self.keys_differ and self.comparison and not self.weights_differ:
            return (mend.repair(),)
        again = mend.convert(self.checkpoint)
        return (mend.repair(), again) if self.keys_differ else (again,)

    def report(self, name: str, mend: Fixes | None) -> Report:
        faults = self.faults
        return Report(
            name,
            sum(file.size for file in self.checkpoint.files),
            tuple(finding.message for finding in faults),
            tuple(finding.message for finding in self.findings if not finding.is_fault),
            min((finding.layer for finding in faults if finding.layer is not None), default=None),
            self.agreement if isinstance(self.agreement, Agreement) else None,
            None if faults else self.proof,
            self.agreement if isinstance(self.agreement, VectorAgreement) else None,
            self.agreement if isinstance(self.agreement, ScoreAgreement) else None,
            self._fixes(dataclasses.replace(mend, file=name)) if faults and mend else (),
            bits_per_weight=self.checkpoint.bits_per_weight,
        )


def _check_tokens(source: Runnable, file: Checkpoint, text: str | None) -> list[Finding]:
    header = Header(file)
    if not has_tokenizer(header):
        return [Finding("the file has no tokenizer, so none was checked", is_fault=False)]
    runtime = RuntimeTokenizer(header)
    encoder = source.tokenizer
    if isinstance(encoder, SourceEncoder):
        try:
            check = TokenCheck(encoder, runtime)
            joins_texts = isinstance(source.network, Embedder) and source.network.head.gives_scores
            return [*check.findings(text), *(check.pair_findings() if joins_texts else ())]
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
            if key.startswith(("tokenizer.", sampling.PREFIX))
        }
        for each in (encoder.header.checkpoint, file)
    )
    changed = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    samplers = [key for key in changed if key.startswith(sampling.PREFIX)]
    findings = (
        [runtime_limit(f"the default sampling differs in {listing(samplers)}")] if samplers else []
    )
    if others := [key for key in changed if key not in samplers]:
        findings.append(Finding(f"the tokenizer differs in {listing(others)}"))
    return findings


def _kept_rows(source: Runnable, file: TextNetwork) -> int:
    """Other converters drop embedding rows that have no token."""
    rows = file.embedding.tensor.rows
    every = source.network.embedding.tensor.rows
    tokenizer = source.tokenizer if rows < every else None
    if isinstance(tokenizer, SourceEncoder) and rows >= len(tokenizer.tokenizer.pieces.ids):
        return rows
    return every


def _with_rows(model: TextNetwork, rows: int) -> TextNetwork:
    if rows == model.embedding.tensor.rows:
        return model
    if isinstance(model, Embedder):
        kept = Weight(model.embedding.name, model.embedding.tensor.part(0, rows))
        return model.with_embedding(kept)
    embedding, head = (
        Weight(w.name, w.tensor.part(0, rows)) for w in (model.embedding, model.head.output.weight)
    )
    return Model(
        dataclasses.replace(model.inputs, embedding=embedding),
        model.layers,
        dataclasses.replace(model.head, output=Linear(head)),
        model.context_length,
        model.caveats,
        model.departures,
    )


def _with_pooling(source: Runnable, file: TextNetwork) -> tuple[TextNetwork, list[Finding]]:
    """Where neither the folder nor the file names a pooling, the user does."""
    network = source.network
    if not (source.guesses_pooling and isinstance(network, Embedder)):
        return file, []
    if not isinstance(file, Embedder) or file.head.pooling != "none":
        return file, []
    pooling = network.head.pooling
    limit = runtime_limit(f"the file names no pooling, and is run as with --pooling {pooling}")
    return dataclasses.replace(file.head, pooling=pooling).on_body_of(file), [limit]


def _kind(model: TextNetwork) -> str:
    if isinstance(model, Model):
        return "a language model"
    return "a reranker or classifier" if model.head.gives_scores else "an embedding model"


def _outline(model: TextNetwork) -> tuple[int, ...]:
    return len(model.layers), *model.embedding.tensor.shape


@dataclass
class _Verification:
    source: Runnable
    text: Path | None
    tokens: int
    threads: int
    progress: Progress | None
    _trimmed: dict[int, TextNetwork] = field(default_factory=dict)

    def compare_headers(self, candidate: _Candidate) -> None:
        """Settings, shapes and the tokenizer."""
        try:
            if problems := container_problems(candidate.checkpoint):
                raise UnloadableError(problems[0])
            model = build_from_gguf(candidate.checkpoint)
            sample = next(prompts.passages(self.text, None), "") if self.text else None
            about_tokens = _check_tokens(self.source, candidate.checkpoint, sample)
        except UnloadableError as error:
            candidate.findings.append(Finding(f"{REFUSED}{error}"))
            return
        if (kind := _kind(self.source.network)) != _kind(model):
            key = Header(candidate.checkpoint).full_key("pooling_type")
            message = f"the source is {kind} but the file is {_kind(model)}; check {key} and --task"
            candidate.findings.append(Finding(message))
            return
        model, about_pooling = _with_pooling(self.source, model)
        rows = _kept_rows(self.source, model)
        source = self._trimmed.setdefault(rows, _with_rows(self.source.network, rows))
        candidate.comparison = Comparison(source, model)
        tally = Tally(candidate.comparison.pairs)
        if isinstance(model, Model):
            candidate.contender = Contender(model, tally)
        else:
            candidate.outputs = Outputs(model, tally)
        candidate.findings += candidate.comparison.findings + about_tokens + about_pooling
        candidate.findings += [Finding(note, is_fault=False) for note in self.source.assumptions]

    def run(self, contenders: Sequence[_Candidate]) -> None:
        """Files run together unless they keep different numbers of spare embedding rows."""
        for source in self._trimmed.values():
            comparisons = [
                (each, each.comparison)
                for each in contenders
                if each.comparison and each.comparison.source.embedding is source.embedding
                if _outline(each.comparison.file) == _outline(source)
            ]
            if not comparisons:
                continue
            group = [each for each, _ in comparisons]
            context = min(comparison.exact_context for _, comparison in comparisons)
            takes_text = any(has_tokenizer(Header(each.checkpoint)) for each in group)
            if isinstance(source, Embedder):
                self._run_embedders(source, group, context, takes_text)
                continue
            batches = self._batches(source, context, takes_text)
            files = [each.contender for each in group if each.contender]
            run_side_by_side(source, files, batches, self.tokens, self.threads, self.progress)

    def _run_embedders(
        self, source: Embedder, group: Sequence[_Candidate], context: int, takes_text: bool
    ) -> None:
        encoder = self.source.tokenizer if takes_text or self.text else None
        texts = Texts(source, encoder.tokenizer if isinstance(encoder, SourceEncoder) else None)
        length = max(min(similarity.TEXT_LENGTH, context - texts.extra_tokens), 1)
        batches = self._batches(source, length, takes_text)
        files = [each.outputs for each in group if each.outputs]
        limits = similarity.run_beside(
            source, files, texts, batches, self.tokens, self.threads, self.progress
        )
        for each in group:
            each.findings += limits

    def _batches(self, source: TextNetwork, context: int, takes_text: bool) -> Iterable[np.ndarray]:
        if (takes_text or self.text) and (tokenizer := self.source.tokenizer):
            return prompts.batches(
                tokenizer, prompts.passages(self.text, tokenizer), self.tokens, context
            )
        if self.text:
            raise GGToolsError("--text needs a source with a tokenizer")
        return [prompts.random_batch(source.embedding.tensor.rows, self.tokens, context)]

    def _bases(self, comparison: Comparison[TextNetwork]) -> dict[Pair, Tensor]:
        """Each pair's source weight before the adapter, found by pairing up the base likewise."""
        if (base := self.source.base_model()) is None:
            return {}
        base = _with_rows(base, comparison.source.embedding.tensor.rows)
        pairs = zip(comparison.pairs, Comparison(base, comparison.file).pairs, strict=True)
        return {pair: before.source.tensor for pair, before in pairs}

    def judge(self, candidate: _Candidate) -> None:
        if not (candidate.comparison and (contender := candidate.contender or candidate.outputs)):
            return
        contender.tally.finish(self.threads, self.progress)
        declared = str(candidate.checkpoint.get(ROUNDING_KEY)) == WITH_FEEDBACK
        bases = self._bases(candidate.comparison)
        findings, candidate.proof = judge_weights(contender.tally, declared, bases, self.threads)
        candidate.findings += findings
        candidate.weights_differ = bool(findings)
        candidate.findings += draft_findings(
            self.source.origin,
            candidate.checkpoint,
            candidate.comparison.file,
            declared,
            self.threads,
        )
        if contender.has_run:
            candidate.agreement, findings = contender.verdict()
            candidate.findings += findings


def count_header_faults(source: Runnable, file: Checkpoint) -> float:
    """Without reading a weight. A file that does not load has more than any that does."""
    candidate = _Candidate(file)
    with computing():
        _Verification(source, None, DEFAULT_TOKENS, 1, None).compare_headers(candidate)
    return len(candidate.faults) if candidate.comparison else math.inf


def verify_opened(
    source: Runnable,
    files: Mapping[str, StrPath | Checkpoint],
    *,
    mend: Fixes | None = None,
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """`files` maps the name to report to the file. `mend` says how a command names the source."""
    path = None if text is None else LocalFile.at(text).path
    usual = similarity.TOKENS if isinstance(source.network, Embedder) else DEFAULT_TOKENS
    tokens = tokens or (usual if text is None else DEFAULT_TEXT_TOKENS)
    verification = _Verification(source, path, tokens, thread_count(threads), progress)
    contenders = [
        _Candidate(file if isinstance(file, Checkpoint) else open_gguf(file))
        for file in files.values()
    ]
    with computing():
        for candidate in contenders:
            verification.compare_headers(candidate)
            candidate.keys_differ = bool(candidate.faults)
        verification.run(contenders)
        for candidate in contenders:
            verification.judge(candidate)
    return [each.report(name, mend) for each, name in zip(contenders, files, strict=True)]
