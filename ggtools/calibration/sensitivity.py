"""Estimates the KL divergence that each tensor would cause in each type.

To second order, an error e in a layer's output costs (g . e)^2 / 2, where g is the gradient
of the log-likelihood of labels sampled from the model itself. For an embedder, g is that of a
random direction across its vector, which makes the cost one less the cosine; for a reranker, that
of its scores.
"""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ggtools.calibration.allocation import Options
from ggtools.calibration.feedback import HeadFeedback
from ggtools.calibration.gradients import Tracing, back
from ggtools.calibration.inputs import NotFiniteError
from ggtools.dtypes import F32, DType
from ggtools.errors import file_errors
from ggtools.model.network import Model
from ggtools.model.parts import chain, softmax
from ggtools.model.pooling import Embedder, TextNetwork
from ggtools.model.run import Run, Weight
from ggtools.parallel import Progress, for_each
from ggtools.quant.activations import LARGE_BLOCK, SMALL_BLOCK, round_activations
from ggtools.quant.codec import Floats, Guidance, decode, encode
from ggtools.roles import layer_of, role_of
from ggtools.tensors import Tensor

_LOGITS_AT_ONCE = 1 << 25
_SAMPLED_RUNS = 8
_RUN_ROWS = 16
_BATCH_TOKENS = 1024
_BACKWARD_WORK = 3
"""Of a layer, in forward passes."""
_SAMPLED_OUTPUTS = 128
_MOST_COHERENCE = 4.0
_AFTER_A_NORM = 2 / 3
"""Feedback leaves so much less of an error there than elsewhere, as those inputs correlate more."""


@dataclass
class Sensitivity:
    """A tensor's errors e cost sum(columns * mean(e^2 over rows)), for each token."""

    columns: Floats
    looked_up: Floats | None = None
    """For an embedding, the part of `columns` that is due to looking rows up."""
    heads: Floats | None = None
    """For queries and keys, the covariance of the gradient within each head."""
    input_rounding: dict[int, float] = field(default_factory=dict)
    """What it costs to round the inputs to 8 bits, by the size of the blocks that share a scale."""
    work: float = 0.0
    """How many of its weights a token is multiplied by."""
    first_token: float | None = None
    """How much an error in a sequence's first token costs, over one in all the others together."""
    coherence: float = 1.0
    """How much more errors cost because a sequence's tokens share them, as a head's values do."""


class _RoundingErrors:
    """Of the latest inputs, which queries, keys and values share, as do gate and up."""

    def __init__(self) -> None:
        self._inputs: Floats | None = None
        self._by_block: dict[int, Floats] = {}

    def of(self, x: Floats) -> dict[int, Floats]:
        held = self._inputs  # Holding them keeps their address unique.
        if held is None or (held.ctypes.data, held.shape) != (x.ctypes.data, x.shape):
            blocks = (each for each in (SMALL_BLOCK, LARGE_BLOCK) if x.shape[1] % each == 0)
            self._by_block = {block: round_activations(x, block) - x for block in blocks}
            self._inputs = x
        return self._by_block


def _costs_in_sequences(x: Floats, g: Floats, length: int) -> np.ndarray:
    """Of an error in some outputs' weights: as a sequence feels it, and token by token."""
    inputs = x.reshape(-1, length, x.shape[1])
    sample = g[:, :: max(g.shape[1] // _SAMPLED_OUTPUTS, 1)]
    by_weight = (
        np.ascontiguousarray(sample.reshape(len(inputs), length, -1).swapaxes(1, 2)) @ inputs
    )
    return np.array([np.vdot(by_weight, by_weight), np.vecdot(sample, sample) @ np.vecdot(x, x)])


def _last_gradient(model: Model, x: Floats, run: Tracing, random: np.random.Generator) -> Floats:
    flat = x.reshape(-1, x.shape[-1])
    out = []
    step = max(_LOGITS_AT_ONCE // model.head.output.weight.tensor.rows, 1)
    for rows in (flat[start : start + step] for start in range(0, len(flat), step)):
        g = softmax(model.logits(rows, Run(run.ids, run.threads)))
        drawn = (g.cumsum(axis=1) < random.random((len(g), 1), np.float32)).sum(axis=1)
        g[np.arange(len(g)), np.minimum(drawn, g.shape[1] - 1)] -= 1
        g *= model.head.logit_scale
        out.append(back(chain(model.head.final_norm, model.head.output), rows, g, run))
    return np.concatenate(out).reshape(x.shape)


def _pooled_gradient(
    model: Embedder, x: Floats, run: Tracing, random: np.random.Generator
) -> Floats:
    head = model.head
    outputs = head.steps_after_pooling(head.pool(x, run), run)
    g: Floats = np.sign(random.standard_normal(outputs.shape, np.float32))
    if not head.gives_scores:
        lengths = np.linalg.norm(outputs, axis=1, keepdims=True)
        along = outputs / lengths
        g = (g - along * np.vecdot(g, along)[:, None]) / lengths
    return back(head, x, g, run)


def _there_and_back(
    model: TextNetwork, run: Tracing, random: np.random.Generator, advance: Callable[[int], None]
) -> Floats:
    """The gradient at the embedding. Layers' inputs wait on disk, lest memory grow with depth."""
    forward = Run(run.ids, run.threads, shared=run.shared)
    with file_errors("use", "a temporary file"), tempfile.TemporaryFile() as spool:
        x = model.embed(forward)
        for layer in model.layers:
            spool.write(x.tobytes())
            x = layer(x, forward)
            advance(1)
        if isinstance(model, Embedder):
            g = _pooled_gradient(model, x, run, random)
        else:
            g = _last_gradient(model, x, run, random)
        for index, layer in reversed(list(enumerate(model.layers))):
            spool.seek(index * x.nbytes)
            x = np.frombuffer(spool.read(x.nbytes), np.float32).reshape(x.shape)
            run.products.clear()
            g = back(layer, x, g, run)
            advance(_BACKWARD_WORK)
    if model.inputs.input_norm:
        g = back(model.inputs.input_norm, model.inputs.summed(forward), g, run)
    return g


def measure_sensitivity(
    model: TextNetwork,
    tensors: Mapping[str, Tensor],
    ids: np.ndarray,
    threads: int,
    progress: Progress | None,
) -> dict[str, Sensitivity]:
    found: dict[str, Sensitivity] = {}
    by_head: dict[str, Floats] = {}
    by_position: dict[str, Floats] = {}
    in_sequences: dict[str, np.ndarray] = {}
    rounding = _RoundingErrors()

    def add(name: str, columns: Floats) -> None:
        entry = found.setdefault(name, Sensitivity(np.zeros_like(columns)))
        entry.columns += columns / (2 * ids.size)

    def on_gradient(weight: Weight, x: Floats, g: Floats, to_inputs: Floats) -> None:
        squares = np.vecdot(g, g)
        add(weight.name, squares @ np.square(x))
        if weight.expert is None and layer_of(weight.name) is not None:
            sums = squares.reshape(-1, ids.shape[1]).sum(axis=0)
            by_position[weight.name] = by_position.get(weight.name, 0) + sums
            costs = _costs_in_sequences(x, g, ids.shape[1])
            in_sequences[weight.name] = in_sequences.get(weight.name, 0) + costs
        known = found[weight.name]
        known.work += len(x) * weight.tensor.count / ids.size
        for block, errors in rounding.of(x).items():
            effects = np.vecdot(to_inputs, errors)
            cost = float(effects @ effects) / (2 * ids.size)
            known.input_rounding[block] = known.input_rounding.get(block, 0) + cost

    def on_heads(weight: Weight, g: Floats) -> None:
        if weight.tensor is tensors.get(weight.name):  # Not a part of a fused tensor.
            covariance = g.transpose(1, 2, 0) @ g.swapaxes(0, 1)
            by_head[weight.name] = by_head.get(weight.name, 0) + covariance

    random = np.random.default_rng(0)
    batches = np.array_split(ids, min(-(-ids.size // _BATCH_TOKENS), len(ids)))
    looked_up = np.zeros(model.embedding.tensor.columns, np.float32)
    done = 0

    def advance(work: int) -> None:
        nonlocal done
        done += work
        if progress:
            total = (1 + _BACKWARD_WORK) * len(batches) * len(model.layers)
            progress("measuring sensitivity", done, total)

    for batch in batches:
        run = Tracing(batch, threads, on_gradient=on_gradient, on_heads=on_heads)
        g = _there_and_back(model, run, random, advance)
        looked_up += np.square(g * model.inputs.embedding_scale).sum(axis=(0, 1))
    if not np.isfinite(looked_up).all():
        raise NotFiniteError("the model's predictions are not finite")
    for name, sums in by_position.items():
        if rest := sums[1:].sum():
            found[name].first_token = float(sums[0] / rest)
    for name, (together, apart) in in_sequences.items():
        if together > apart > 0:
            found[name].coherence = min(float(together / apart), _MOST_COHERENCE)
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


def _left_by_feedback(name: str, known: Sensitivity) -> float:
    """Relative to a weight such as ffn_down. Experts see too few tokens to gain more."""
    role = role_of(name)
    is_head = known.work > 0 and role.group == "embeddings"
    gains_more = is_head or (role.reads in ("mixer", "feed_forward") and role.kind != "attn_v")
    across_rows = 1.0 if known.heads is None else HeadFeedback(known.heads).remaining
    return across_rows * (_AFTER_A_NORM if gains_more else 1)


def _measured_costs(
    name: str, tensor: Tensor, types: Iterable[DType], known: Sensitivity
) -> dict[DType, float]:
    """From encoding a sample of the tensor's rows."""
    rows = _sample_rows(tensor)
    guidance = Guidance(known.columns)
    costs = {}
    felt = known.coherence * _left_by_feedback(name, known)
    for dtype in types:
        errors = decode(encode(rows.view(np.uint8), F32, dtype, guidance), dtype) - rows
        costs[dtype] = felt * float(np.square(errors).mean(axis=0) @ known.columns)
        costs[dtype] += known.input_rounding.get(dtype.block, 0)
    return costs


def estimate_costs(
    tensors: Mapping[str, Tensor],
    sizes: Mapping[str, Mapping[DType, int]],
    sensitivities: Mapping[str, Sensitivity],
    threads: int,
) -> dict[str, Options]:
    """Adds a cost to each tensor's size in each of the types that it may take."""
    costs: dict[str, dict[DType, float]] = {}

    def measure(name: str) -> None:
        costs[name] = _measured_costs(name, tensors[name], sizes[name], sensitivities[name])

    for_each(measure, [n for n in sizes if n in sensitivities and len(sizes[n]) > 1], threads)
    # A tensor that gradients do not reach is taken to be as sensitive as the typical weight.
    per_weight = []
    for name, measured in costs.items():
        smallest = min(measured, key=lambda dtype: dtype.bits)
        per_weight.append(measured[smallest] * 4**smallest.bits / tensors[name].count)
    typical = float(np.median(per_weight or [1.0]))
    for name in sizes.keys() - costs.keys():
        count = max(tensors[name].count, 1 << 20)
        costs[name] = {dtype: typical * count / 4**dtype.bits for dtype in sizes[name]}
    return {
        name: {dtype: (size, costs[name][dtype]) for dtype, size in by_type.items()}
        for name, by_type in sizes.items()
    }
