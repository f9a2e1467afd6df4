"""Runs a source and its files side by side, a layer at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.model.network import Model
from ggtools.model.run import Run
from ggtools.parallel import Progress
from ggtools.quant.codec import Floats

_LOGITS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Agreement:
    """How a file's predictions compare with the source's, over `tokens` positions."""

    tokens: int
    max_logit_difference: float
    logit_deviation: float
    """The standard deviation of the source's logits, as a yardstick."""
    kl: float
    kl_error: float
    """The standard error of `kl`, the mean KL divergence."""
    kl_99: float
    top1: float
    perplexity: float
    source_perplexity: float
    layer_errors: tuple[float, ...]
    """The error in what each layer adds, given the source's input: the median over tokens."""


def log_softmax(logits: Floats) -> Floats:
    out: Floats = logits - logits.max(axis=-1, keepdims=True)
    out -= np.log(np.exp(out).sum(axis=-1, keepdims=True))
    return out


def _layer_error(before: Floats, expected: Floats, got: Floats) -> float:
    error, size = (np.linalg.norm(each, axis=-1) for each in (got - expected, expected - before))
    return float(np.median(error / (size + 1e-4 * np.linalg.norm(expected, axis=-1) + 1e-30)))


def _score(expected: Floats, got: Floats, targets: np.ndarray) -> np.ndarray:
    """One row of figures for each position."""
    p, q, rows = log_softmax(expected), log_softmax(got), np.arange(len(targets))
    return np.stack(
        [
            abs(got - expected).max(axis=1),
            expected.std(axis=1),
            np.maximum(np.vecdot(np.exp(p), p - q), 0),
            expected.argmax(axis=1) == got.argmax(axis=1),
            np.where(targets < 0, 0, -q[rows, targets]),
            np.where(targets < 0, 0, -p[rows, targets]),
        ],
        axis=1,
    ).astype(float)


def compare_logits(
    source: Model, files: Sequence[Model], ids: np.ndarray, threads: int, progress: Progress | None
) -> list[Agreement]:
    """`ids` is (sequences, positions). The files have the source's width, depth and vocabulary."""
    # Each file gets one more sequence: the first again, reset to the source's state at each layer.
    source_run = Run(ids, threads)
    runs = [Run(np.concatenate([ids, ids[:1]]), threads) for _ in files]
    x = source.embed(source_run)
    states = [file.embed(run) for file, run in zip(files, runs, strict=True)]
    layer_errors: list[list[float]] = [[] for _ in files]
    for index, layer in enumerate(source.layers):
        before, x = x, layer(x, source_run)
        for n, (file, run) in enumerate(zip(files, runs, strict=True)):
            states[n][-1] = before[0]
            states[n] = file.layers[index](states[n], run)
            layer_errors[n].append(_layer_error(before[0], x[0], states[n][-1]))
        if progress:
            progress("running layers", index + 1, len(source.layers))

    targets = np.concatenate([ids[:, 1:], np.full((len(ids), 1), -1)], axis=1).ravel()
    flat = [state.reshape(-1, x.shape[-1])[: ids.size] for state in (x, *states)]
    step = max(_LOGITS_AT_ONCE // source.head.weight.tensor.rows, 1)
    scores: list[list[np.ndarray]] = [[] for _ in files]
    for start in range(0, ids.size, step):
        part = slice(start, start + step)
        expected = source.logits(flat[0][part], source_run)
        for n, file in enumerate(files):
            scores[n].append(
                _score(expected, file.logits(flat[n + 1][part], runs[n]), targets[part])
            )

    predicted = max(int((targets >= 0).sum()), 1)
    agreements = []
    for pieces, errors in zip(scores, layer_errors, strict=True):
        difference, deviation, kl, same, loss, source_loss = np.concatenate(pieces).T
        figures = (
            difference.max(), deviation.mean(), kl.mean(), kl.std() / np.sqrt(len(kl)),
            np.quantile(kl, 0.99), same.mean(),
            np.exp(loss.sum() / predicted), np.exp(source_loss.sum() / predicted),
        )  # fmt: skip
        agreements.append(Agreement(ids.size, *map(float, figures), tuple(errors)))  # type: ignore[call-arg,arg-type]
    return agreements
