"""Gated DeltaNet, a linear attention: each head keeps a matrix that it corrects.

After torch_recurrent_gated_delta_rule in transformers' models/qwen3_5/modeling_qwen3_5.py.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ggtools.model.convolution import convolve
from ggtools.model.parts import Linear, Norm, Part, sigmoid, silu
from ggtools.model.run import Run, Weight
from ggtools.quant.codec import Floats
from ggtools.tensors import select_rows


@dataclass(frozen=True)
class DeltaNet(Part):
    layer: int
    mixed: Linear
    """Queries, keys and values in one."""
    convolution: Weight
    gate: Linear
    step: Linear
    step_bias: Weight
    decay: Weight
    strength: Linear
    norm: Norm
    output: Linear
    key_head_count: int
    value_head_count: int
    head_size: int
    tiled_heads: bool
    """Whether value heads take the key heads in turn (0 1 0 1), or in groups (0 0 1 1)."""

    def _key_head_of(self) -> np.ndarray:
        heads = np.arange(self.value_head_count)
        if self.tiled_heads:
            return heads % self.key_head_count
        return heads // (self.value_head_count // self.key_head_count)

    def in_convention_of(self, other: Self) -> Self:
        if self.tiled_heads == other.tiled_heads:
            return self
        turned = replace(self, tiled_heads=other.tiled_heads)
        heads = np.empty(self.value_head_count, int)
        heads[np.argsort(turned._key_head_of(), kind="stable")] = np.argsort(
            self._key_head_of(), kind="stable"
        )
        values = (heads[:, None] * self.head_size + np.arange(self.head_size)).ravel()
        keys = 2 * self.key_head_count * self.head_size
        mixed = np.concatenate([np.arange(keys), keys + values])

        def take(weight: Weight, order: np.ndarray) -> Weight:
            return Weight(weight.name, select_rows(weight.tensor, len(order), order.tolist()))

        return replace(
            turned,
            mixed=Linear(take(self.mixed.weight, mixed)),
            convolution=take(self.convolution, mixed),
            gate=Linear(take(self.gate.weight, values)),
            step=Linear(take(self.step.weight, heads)),
            step_bias=take(self.step_bias, heads),
            decay=take(self.decay, heads),
            strength=Linear(take(self.strength.weight, heads)),
            output=Linear(replace(self.output.weight, columns=tuple(values.tolist()))),
        )

    def recall(self, x: Floats, run: Run) -> Floats:
        """What the heads read from their matrices, normalized."""
        sequences, count = x.shape[:2]
        size = self.head_size
        state = run.state(("state", self.layer), sequences, self.value_head_count, size, size)
        mixed = silu(convolve(self.convolution, self.mixed(x, run), run))
        heads = mixed.reshape(sequences, count, -1, size)
        unit, values = np.split(heads, [2 * self.key_head_count], axis=2)
        unit = unit / np.sqrt(np.square(unit).sum(axis=-1, keepdims=True) + 1e-6)
        queries = unit[:, :, self._key_head_of()] * size**-0.5
        keys = unit[:, :, self.key_head_count + self._key_head_of()]
        steps = np.logaddexp(np.float32(0), self.step(x, run) + self.step_bias.tensor.array())
        kept = np.exp(steps * self.decay.tensor.array())
        strength = sigmoid(self.strength(x, run))

        out = np.empty_like(values)
        for t in range(count):
            state *= kept[:, t, :, None, None]
            key = keys[:, t, :, None]
            correction = (values[:, t, :, None] - key @ state) * strength[:, t, :, None, None]
            state += key.swapaxes(-1, -2) * correction
            out[:, t] = (queries[:, t, :, None] @ state)[:, :, 0]
        return self.norm(out, run).reshape(sequences, count, -1)

    def __call__(self, x: Floats, run: Run) -> Floats:
        return self.output(self.recall(x, run) * silu(self.gate(x, run)), run)
