"""Checks a LoRA GGUF: applied as llama.cpp applies it, it must give the adapted source."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggtools.checks import prompts
from ggtools.checks.agreement import Agreement
from ggtools.checks.findings import Finding, runtime_limit
from ggtools.checks.forward import Contender, run_side_by_side
from ggtools.checks.loading import container_problems
from ggtools.checks.structure import Comparison, Pair
from ggtools.checks.tally import Tally
from ggtools.checks.verification import DEFAULT_TEXT_TOKENS, DEFAULT_TOKENS, Report
from ggtools.checks.weights import Proof
from ggtools.errors import GGToolsError
from ggtools.families.common.runtime import build_from_gguf
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import UnloadableError
from ggtools.model.network import Model
from ggtools.model.run import computing
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Floats
from ggtools.runnable import Runnable
from ggtools.source.adapters import file
from ggtools.tensors import Tensor

_ALLOWED = {"F32": 1e-4, "F16": 4e-3, "BF16": 1e-2, "Q8_0": 2e-2}
"""Of the update's size: a few times what rounding both factors to this type gives."""
_ALLOWED_IN_OTHER_TYPES = 0.2
_ARITHMETIC = 4e-7
"""Of the weight's size: what adding the update in float32 gives."""


@dataclass(frozen=True)
class _Sums:
    """Of products of the merged weight (w), the source's update (u) and the file's error (e)."""

    ww: float
    uu: float
    ue: float
    ee: float


def _file_values(pair: Pair, rows: tuple[int, int]) -> Floats:
    values = pair.file.tensor.values(*rows)
    return values.take(pair.file.columns, axis=1) if pair.file.columns else values


def _measure(pair: Pair, base: Tensor, threads: int) -> _Sums:
    pieces: dict[int, list[float]] = {}

    def measure(rows: tuple[int, int]) -> None:
        weight = pair.source.tensor.values(*rows)
        update = weight - base.values(*rows)
        error = _file_values(pair, rows) - weight
        factors = (weight, weight), (update, update), (update, error), (error, error)
        pieces[rows[0]] = [float(np.vdot(*each)) for each in factors]

    for_each(measure, pair.source.tensor.chunks(), threads)
    return _Sums(*np.sum([pieces[start] for start in sorted(pieces)], axis=0).tolist())


def _fault(pair: Pair, sums: _Sums, allowed: float) -> Finding | None:
    limit = allowed * math.sqrt(sums.uu) + _ARITHMETIC * math.sqrt(sums.ww)
    if math.sqrt(sums.ee) <= limit:
        return None
    if not sums.uu:
        problem = f"differs from the source's {pair.source.name}"
    elif sums.ee - sums.ue**2 / sums.uu <= limit**2 + 1e-4 * sums.ee:
        problem = f"gets {1 + sums.ue / sums.uu:z.3f} times the adapter's update"
    else:
        problem = f"gets an update that is off by {math.sqrt(sums.ee / sums.uu):.1%}"
    return Finding(f"{pair.file.name} {problem}", pair.layer)


@dataclass(frozen=True)
class AdapterCheck:
    """`base` is the source before its adapter, in GGUF's terms. The source's side judges it too."""

    source: Runnable
    base: Checkpoint
    text: Path | None
    tokens: int | None
    threads: int
    progress: Progress | None

    def _weights(
        self, comparison: Comparison[Model], adapter: Checkpoint
    ) -> tuple[list[Finding], Proof]:
        before = self.source.base_model()
        assert before, "the source has an adapter"
        types = {tensor.dtype.name for tensor in adapter.tensors.values()}
        allowed = max((_ALLOWED.get(name, _ALLOWED_IN_OTHER_TYPES) for name in types), default=0)
        bases = Comparison(before, comparison.file).pairs
        sums = {
            pair: _measure(pair, base.source.tensor, self.threads)
            for pair, base in zip(comparison.pairs, bases, strict=True)
        }
        faults = [fault for pair in sums if (fault := _fault(pair, sums[pair], allowed))]
        size = sum(each.uu for each in sums.values())
        share = 1 + sum(each.ue for each in sums.values()) / size if size else None
        count = len(adapter.tensors)
        return faults, Proof(count, count, "factors of an update", share)

    def _batches(self, comparison: Comparison[Model], tokens: int) -> Iterable[np.ndarray]:
        context = comparison.exact_context
        if tokenizer := self.source.tokenizer:
            return prompts.batches(
                tokenizer, prompts.passages(self.text, tokenizer), tokens, context
            )
        if self.text:
            raise GGToolsError("--text needs a source with a tokenizer")
        return [prompts.random_batch(comparison.source.embedding.tensor.rows, tokens, context)]

    def _run(self, comparison: Comparison[Model]) -> tuple[Agreement, list[Finding]]:
        tokens = self.tokens or (DEFAULT_TEXT_TOKENS if self.text else DEFAULT_TOKENS)
        batches = self._batches(comparison, tokens)
        contender = Contender(comparison.file, Tally(comparison.pairs))
        source = comparison.source
        run_side_by_side(source, [contender], batches, tokens, self.threads, self.progress)
        return contender.verdict()

    def _judge(self, adapter: Checkpoint) -> tuple[list[Finding], Agreement | None, Proof | None]:
        notes: list[str] = []
        try:
            if problems := container_problems(adapter):
                raise UnloadableError(problems[0])
            changes = file.read_changes(adapter, self.base, notes)
        except UnloadableError as error:
            return [Finding(f"llama.cpp cannot use the adapter: {error}")], None, None
        model = build_from_gguf(file.applied(changes, self.base))
        if not isinstance(model, Model) or not isinstance(self.source.network, Model):
            raise GGToolsError("an adapter file can be verified only on a language model")
        comparison = Comparison(self.source.network, model)
        findings = comparison.findings + [runtime_limit(note) for note in notes]
        findings += map(runtime_limit, self.source.assumptions)
        if any(finding.is_fault for finding in findings):
            return findings, None, None
        faults, proof = self._weights(comparison, adapter)
        agreement, surprises = self._run(comparison)
        return findings + faults + surprises, agreement, proof

    def report(self, name: str, adapter: Checkpoint) -> Report:
        with computing():
            findings, agreement, proof = self._judge(adapter)
        faults = [finding for finding in findings if finding.is_fault]
        layers = [fault.layer for fault in faults if fault.layer is not None]
        return Report(
            file=name,
            size=sum(each.size for each in adapter.files),
            bits_per_weight=adapter.bits_per_weight,
            faults=tuple(fault.message for fault in faults),
            limits=tuple(finding.message for finding in findings if not finding.is_fault),
            first_bad_layer=min(layers, default=None),
            agreement=agreement,
            proof=None if faults else proof,
        )
