"""Puts the update of a stack of experts on the base's tensors, which may be fused or apart."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.quant.codec import Floats, Rows
from ggtools.source.adapters.low_rank import Update
from ggtools.tensors import Shape, Tensor

GATE_UP = "gate_up_proj"
UP = "up_proj"
"""In place of GATE_UP, for experts without a gate."""
DOWN = "down_proj"
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class _Joined(Tensor):
    """For each expert, the matrices of two stacks above each other, or on a diagonal."""

    def __init__(self, first: Tensor, second: Tensor, diagonal: bool, interleaved: bool) -> None:
        count, height, width = first.shape
        super().__init__((count, 2 * height, 2 * width if diagonal else width), F32)
        self.halves = first, second
        self.diagonal = diagonal
        self.interleaved = interleaved

    def _matrix(self, index: int) -> Floats:
        first, second = (half.item(index).values() for half in self.halves)
        if self.diagonal:
            blank = np.zeros_like(first)
            first = np.hstack([first, blank])
            second = np.hstack([blank, second])
        return np.stack([first, second], axis=int(self.interleaved)).reshape(self.shape[1:])

    def read(self, start: int, stop: int) -> Rows:
        height = self.shape[1]
        matrices = [self._matrix(index) for index in range(start // height, -(-stop // height))]
        return np.concatenate(matrices)[start % height :][: stop - start].view(np.uint8)


class Experts:
    """One layer's experts in the base. Updates are (experts, outputs, inputs), however stored."""

    def __init__(self, base: Mapping[str, Tensor], module: str) -> None:
        self._module = module
        self._fused = {
            role: name
            for role in (GATE_UP, UP, DOWN)
            for name in (f"{module}.{role}", f"{module}.{role}.weight")
            if name in base and len(base[name].shape) == 3
        }
        self._spelling: tuple[str, ...] = next(
            (s for s in _SPELLINGS if self._name(0, s[2]) in base), ()
        )
        has_gate = GATE_UP in self._fused or any(self._name(0, s[0]) in base for s in _SPELLINGS)
        self.roles = (GATE_UP if has_gate else UP, DOWN)
        self.is_transposed = False
        """Whether they are stored as (experts, inputs, outputs)."""
        # In transformers, only the experts that have biases alternate their gate and up rows.
        self._is_interleaved = f"{module}.{GATE_UP}_bias" in base
        if len(self._fused) == 2:
            gate_up, down = (base[self._fused[role]].shape for role in self.roles)
            self.is_transposed = gate_up == (down[0], down[2], 2 * down[1])
            count, width, size = down
            if self.is_transposed:
                width, size = size, width
        elif self._spelling and len(base[self._name(0, self._spelling[2])].shape) == 2:
            width, size = base[self._name(0, self._spelling[2])].shape
            count = 1
            while self._name(count, self._spelling[2]) in base:
                count += 1
        else:
            raise GGToolsError(f"the adapter's {module} matches no weight of the base model")
        self.shapes: dict[str, Shape] = {
            GATE_UP: (count, 2 * size, width),
            UP: (count, size, width),
            DOWN: (count, width, size),
        }

    def _name(self, expert: int, projection: str) -> str:
        return f"{self._module}.{expert}.{projection}.weight"

    def _apart(self, update: Update, projection: str, rows: range) -> dict[str, Update]:
        return {
            self._name(expert, projection): Update(
                update.left.item(expert).part(rows.start, rows.stop),
                update.right.item(expert),
                update.scale,
            )
            for expert in range(update.left.shape[0])
        }

    def place(self, role: str, update: Update) -> dict[str, Update]:
        """The update of one of `roles`, by the names of the weights that it changes."""
        if len(self._fused) == 2:
            return {self._fused[role]: replace(update, is_transposed=self.is_transposed)}
        gate, up, down = self._spelling
        height = self.shapes[role][1]
        if role != GATE_UP:
            return self._apart(update, down if role == DOWN else up, range(height))
        gates = self._apart(update, gate, range(height // 2))
        return gates | self._apart(update, up, range(height // 2, height))

    def place_halves(self, gate: Update, up: Update) -> dict[str, Update]:
        """The same, for gate and up projections that were adapted apart, at one rank and scale."""
        if len(self._fused) < 2:
            rows = range(gate.left.shape[1])
            gates = self._apart(gate, self._spelling[0], rows)
            return gates | self._apart(up, self._spelling[1], rows)
        left = _Joined(gate.left, up.left, diagonal=True, interleaved=self._is_interleaved)
        right = _Joined(gate.right, up.right, diagonal=False, interleaved=False)
        return self.place(GATE_UP, Update(left, right, gate.scale))
