"""Runs a source and its files side by side, a batch and a layer at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.checks.agreement import Agreement, Predictions, Score
from ggtools.checks.findings import Finding
from ggtools.checks.runs import FileRun, SourceRun
from ggtools.checks.tally import Tally
from ggtools.model.network import LayerInputs, Model
from ggtools.parallel import Progress
from ggtools.quant.codec import Floats

_LOGITS_AT_ONCE = 1 << 23
_FEWEST_PROBED = 16
_ARITHMETIC_NOISE = 2e-3


@dataclass
class Contender:
    """A file with its source's width, depth and vocabulary, and what running it has shown."""

    model: Model
    tally: Tally
    score: Score = field(default_factory=Score)
    layer_errors: list[float] = field(default_factory=list)
    """Against the source."""
    layer_surprises: list[float] = field(default_factory=list)
    """Against its twin: what the source's graph gives with the file's weights."""

    @property
    def is_quantized(self) -> bool:
        return any(pair.file.tensor.origin.quantized for pair in self.tally.pairs)

    @property
    def has_run(self) -> bool:
        return bool(self.layer_errors)

    def verdict(self) -> tuple[Agreement, list[Finding]]:
        agreement = self.score.agreement(self.layer_errors)
        is_finite = math.isfinite(agreement.kl + agreement.max_logit_difference)
        findings = [] if is_finite else [Finding("the logits are not finite")]
        for layer, surprise in enumerate(self.layer_surprises):
            if not surprise <= _ARITHMETIC_NOISE:
                message = (
                    f"layer {layer} is off by {surprise:.1%} on the source's own input, beyond "
                    "what the rounding of its weights gives"
                )
                return agreement, [*findings, Finding(message, layer)]
        return agreement, findings


def _layer_error(before: Floats, expected: Floats, got: Floats) -> float:
    error = np.linalg.norm(got - expected, axis=-1)
    size = np.linalg.norm(expected - before, axis=-1) + 1e-4 * np.linalg.norm(expected, axis=-1)
    return float(np.median(error / (size + 1e-30)))


def _counted(length: int) -> np.ndarray:
    """The positions that figures are taken over: not the first, unless it is alone.

    Attention rests on it, so its state is huge and its prediction turns on the slightest error.
    SmolLM2-1.7B as Q6_K has a KL divergence of 20 there, from any converter, and 0.02 elsewhere.
    """
    return np.arange(length) >= min(length - 1, 1)


class _Batch:
    """A file runs each sequence in floats and, if it is quantized, again as on a CPU.

    The first `probed` tokens run once more in each file, and in its twin beside the source. Those
    two are reset to the source's state before each layer.
    """

    def __init__(
        self, source: Model, files: Sequence[Contender], ids: np.ndarray, threads: int, probed: int
    ) -> None:
        self.source = source
        self.files = files
        self.ids = ids
        self.probed = probed
        probe = ids[:1] if probed else ids[:0]
        source_ids = np.concatenate([ids, *(probe for _ in files)])
        starts = [ids.size + n * probe.size for n in range(len(files))]
        self.source_run = SourceRun(
            source_ids,
            threads,
            as_runtime=np.arange(len(source_ids)) >= len(ids),
            own=range(ids.size),
            tallies=[file.tally for file in files],
            twins=[range(start, start + probed) for start in starts],
        )
        self.runs = []
        for file in files:
            again = ids if file.is_quantized else ids[:0]
            on_cpu = range(ids.size, ids.size + again.size)
            file_ids = np.concatenate([ids, again, probe])
            self.runs.append(FileRun(file_ids, threads, on_cpu=on_cpu, unused=probe.size - probed))
        self.state = source.embed(self.source_run)
        self.states = [file.model.embed(run) for file, run in zip(files, self.runs, strict=True)]
        if probed and source.inputs.layer_inputs:
            self._share_layer_inputs()

    def _share_layer_inputs(self) -> None:
        inputs = self.source_run.shared[LayerInputs]
        inputs[len(self.ids) :] = inputs[0]
        for run in self.runs:
            if (own := run.shared.get(LayerInputs)) is not None and own[0].shape == inputs[0].shape:
                own[-1] = inputs[0]

    def run_layer(self, index: int) -> None:
        before = self.state[0]
        self.state[len(self.ids) :] = before
        self.state = self.source.layers[index](self.state, self.source_run)
        for n, file in enumerate(self.files):
            if self.probed:
                self.states[n][-1] = before
            self.states[n] = file.model.layers[index](self.states[n], self.runs[n])
            if self.probed:
                states = before, self.state[0], self.state[len(self.ids) + n], self.states[n][-1]
                start, source, twin, got = (each[: self.probed] for each in states)
                file.layer_errors.append(_layer_error(start, source, got))
                file.layer_surprises.append(_layer_error(start, twin, got))

    def score(self) -> None:
        count = self.ids.size
        width = self.state.shape[-1]
        targets = np.pad(self.ids[:, 1:], ((0, 0), (0, 1)), constant_values=-1).ravel()
        counted = np.tile(_counted(self.ids.shape[1]), len(self.ids))
        step = max(_LOGITS_AT_ONCE // self.source.head.output.weight.tensor.rows, 64)
        for start in range(0, count, step):
            tokens = np.arange(start, min(start + step, count))
            states = self.state.reshape(-1, width)[tokens]
            logits = self.source.logits(states, self.source_run.of_tokens(tokens))
            expected = Predictions(logits, targets[tokens], counted[tokens])
            for file, run, state in zip(self.files, self.runs, self.states, strict=True):
                both = np.concatenate([tokens, tokens + count]) if run.on_cpu else tokens
                logits = file.model.logits(state.reshape(-1, width)[both], run.of_tokens(both))
                on_cpu = logits[len(tokens) :] if run.on_cpu else None
                file.score.add(expected, logits[: len(tokens)], on_cpu)


def _probed_tokens(length: int) -> int:
    """A sequence's start will do, since no token depends on a later one."""
    return min(max(length // 4, _FEWEST_PROBED), length)


def run_side_by_side(
    source: Model,
    files: Sequence[Contender],
    batches: Iterable[np.ndarray],
    most_tokens: int,
    threads: int,
    progress: Progress | None,
) -> None:
    """Each batch is (sequences, positions). Layers are probed on the first."""
    layers = len(source.layers)
    done = 0
    for number, ids in enumerate(batches):
        probed = _probed_tokens(ids.shape[1]) if number == 0 else 0
        batch = _Batch(source, files, ids, threads, probed)
        for index in range(layers):
            batch.run_layer(index)
            done += ids.size
            if progress:
                progress("running layers", done, most_tokens * layers)
        batch.score()
