"""Estimates the KL divergence that each tensor would cause in each type.

To second order, an error e in a layer's output costs (g . e)^2 / 2, where g is the gradient
of the log-likelihood of labels sampled from the model itself.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.calibration.feedback import HeadFeedback
from ggtools.calibration.gradients import Tracing, back
from ggtools.calibration.inputs import NotFiniteError
from ggtools.dtypes import F32, DType
from ggtools.errors import file_errors
from ggtools.model.network import Model
from ggtools.model.parts import chain, softmax
from ggtools.model.run import Run, Weight
from ggtools.parallel import Progress, for_each
from ggtools.quant.codec import Floats, Guidance, decode, encode
from ggtools.tensors import Tensor

_LOGITS_AT_ONCE = 1 << 25
_SAMPLED_RUNS, _RUN_ROWS = 8, 16
_BATCH_TOKENS = 1024


@dataclass
class Sensitivity:
    """A tensor's errors e cost sum(columns * mean(e^2 over rows)), for each token."""

    columns: Floats
    looked_up: Floats | None = None
    """For an embedding, the part of `columns` that is due to looking rows up."""
    heads: Floats | None = None
    """For queries and keys, the covariance of the gradient within each head."""


def _last_gradient(model: Model, x: Floats, run: Tracing, random: np.random.Generator) -> Floats:
    flat, out = x.reshape(-1, x.shape[-1]), []
    step = max(_LOGITS_AT_ONCE // model.head.weight.tensor.rows, 1)
    for rows in (flat[start : start + step] for start in range(0, len(flat), step)):
        g = softmax(model.logits(rows, Run(run.ids, run.threads)))
        drawn = (g.cumsum(axis=1) < random.random((len(g), 1), np.float32)).sum(axis=1)
        g[np.arange(len(g)), np.minimum(drawn, g.shape[1] - 1)] -= 1
        g *= model.logit_scale
        out.append(back(chain(model.final_norm, model.head), rows, g, run))
    return np.concatenate(out).reshape(x.shape)


def measure_sensitivity(
    model: Model,
    tensors: Mapping[str, Tensor],
    ids: np.ndarray,
    threads: int,
    progress: Progress | None,
) -> dict[str, Sensitivity]:
    found: dict[str, Sensitivity] = {}
    by_head: dict[str, Floats] = {}

    def add(name: str, columns: Floats) -> None:
        found.setdefault(name, Sensitivity(np.zeros_like(columns))).columns += columns / (
            2 * ids.size
        )

    def on_gradient(weight: Weight, x: Floats, g: Floats) -> None:
        add(weight.name, np.vecdot(g, g) @ np.square(x))

    def on_heads(weight: Weight, g: Floats) -> None:
        if weight.tensor is tensors.get(weight.name):  # Not a part of a fused tensor.
            by_head[weight.name] = by_head.get(weight.name, 0) + g.transpose(1, 2, 0) @ g.swapaxes(
                0, 1
            )

    random = np.random.default_rng(0)
    batches = np.array_split(ids, min(-(-ids.size // _BATCH_TOKENS), len(ids)))
    looked_up, layers = np.zeros(model.embedding.tensor.columns, np.float32), len(model.layers)
    for number, batch in enumerate(batches):
        run = Tracing(batch, threads, on_gradient=on_gradient, on_heads=on_heads)
        forward = Run(batch, threads, shared=run.shared)
        # Each layer's input waits on disk, so that memory does not grow with depth.
        with file_errors("use", "a temporary file"), tempfile.TemporaryFile() as spool:
            x = model.embed(forward)
            for index, layer in enumerate(model.layers):
                spool.write(x.tobytes())
                x = layer(x, forward)
                if progress:
                    progress(
                        "measuring sensitivity",
                        4 * number * layers + index + 1,
                        4 * len(batches) * layers,
                    )
            g = _last_gradient(model, x, run, random)
            for index in reversed(range(layers)):
                spool.seek(index * x.nbytes)
                x = np.frombuffer(spool.read(x.nbytes), np.float32).reshape(x.shape)
                run.products.clear()
                g = back(model.layers[index], x, g, run)
                if progress:
                    progress(
                        "measuring sensitivity",
                        4 * (number + 1) * layers - 3 * index,
                        4 * len(batches) * layers,
                    )
        looked_up += np.square(g * model.embedding_scale).sum(axis=(0, 1))
    if not np.isfinite(looked_up).all():
        raise NotFiniteError("the model's predictions are not finite")
    for name, covariance in by_head.items():
        found[name].heads = covariance
    add(model.embedding.name, looked_up)
    found[model.embedding.name].looked_up = looked_up / np.float32(2 * ids.size)
    return found


def _sample_rows(tensor: Tensor) -> Floats:
    if tensor.rows <= _SAMPLED_RUNS * _RUN_ROWS:
        return tensor.values()
    starts = np.linspace(0, tensor.rows - _RUN_ROWS, _SAMPLED_RUNS).astype(int).tolist()
    return np.concatenate([tensor.values(start, start + _RUN_ROWS) for start in starts])


def estimate_costs(
    tensors: Mapping[str, Tensor],
    options: Mapping[str, Sequence[DType]],
    sensitivities: Mapping[str, Sensitivity],
    threads: int,
) -> dict[str, dict[DType, float]]:
    """Each tensor's cost in each of its options, from encoding a sample of its rows."""
    costs: dict[str, dict[DType, float]] = {name: {} for name in options}

    def estimate(name: str) -> None:
        rows, columns = _sample_rows(tensors[name]), sensitivities[name].columns
        heads = sensitivities[name].heads
        remaining = 1.0 if heads is None else HeadFeedback(heads).remaining
        for dtype in options[name]:
            errors = (
                decode(encode(rows.view(np.uint8), F32, dtype, Guidance(columns)), dtype) - rows
            )
            costs[name][dtype] = remaining * float(np.square(errors).mean(axis=0) @ columns)

    for_each(estimate, options, threads)
    return costs
