"""A forward pass that encodes each weight on its way.

A weight's inputs, and so its importance, are known before it is read. One read of its rows then
serves both to multiply and to encode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.calibration import outliers
from ggtools.calibration.inputs import NotFiniteError
from ggtools.dtypes import DType
from ggtools.model.run import Route, Run, Weight
from ggtools.pipeline.execute import Filling, Matrix
from ggtools.pipeline.plan import Entry
from ggtools.quant.codec import Floats, Guidance
from ggtools.quant.product import Inputs
from ggtools.tensors import Tensor

_FLOOR = 0.5
"""Of the median importance, added to all: a short text leaves some columns quiet by chance."""
_BORROWED_TOKENS = 8
"""An expert sees few tokens or none, so its layer's mean counts as this many more."""


def _median(values: Floats) -> Floats:
    """Of each row, roughly. NumPy's own takes several times as long."""
    sample = np.sort(values[..., :: max(values.shape[-1] // 256, 1)])
    return sample[..., sample.shape[-1] // 2]


@dataclass(frozen=True)
class _Measured:
    """One matrix of inputs. Queries, keys and values all read the same."""

    x: Floats
    guidance: Guidance
    inputs: Inputs
    has_outliers: bool


@dataclass(kw_only=True)
class QuickRun(Run):
    filling: Filling
    tensors: Mapping[str, Tensor]
    """The model's quantizable tensors, by name."""
    thorough: bool
    changeable: Mapping[Entry, float]
    """Entries whose type the mix chose, each with the harm of rounding its whole file."""
    changes: dict[Entry, DType] = field(default_factory=dict)
    _latest: _Measured | None = None
    _products: dict[Tensor, Floats] = field(default_factory=dict)
    """Of tensors whose parts, such as fused queries and keys, are multiplied one at a time."""

    def _guidance(self, squares: Floats, median: Floats) -> Guidance:
        return Guidance(squares + _FLOOR * median, self.thorough)

    def _measure(self, name: str, x: Floats) -> _Measured:
        if self._latest is None or self._latest.x is not x:
            flat = x.reshape(-1, x.shape[-1])
            squares = np.einsum("ij,ij->j", flat, flat)
            if not np.isfinite(squares.max()):
                raise NotFiniteError(f"the inputs of {name} are not finite")
            median = _median(squares)
            suspect = outliers.may_have_outliers(squares, float(median))
            self._latest = _Measured(x, self._guidance(squares, median), Inputs(flat), suspect)
            self._products.clear()
        return self._latest

    def _show(self, weight: Weight, x: Floats) -> None:
        if self.observer:
            self.observer(weight, x.reshape(-1, x.shape[-1]))

    def _guard(self, tensor: Tensor, measured: _Measured, matrices: int | None) -> None:
        entries = [each for each in self.filling.entries_of(tensor) if each in self.changeable]
        if not entries or not measured.has_outliers:
            return
        flat = measured.x.reshape(-1, tensor.columns)
        trial = outliers.Trial.of(tensor, flat, measured.guidance, matrices)
        found = {e: trial.better_type(e.dtype, self.changeable[e]) for e in entries}
        changes = {entry: dtype for entry, dtype in found.items() if dtype}
        self.filling.change_types(tensor, changes)
        self.changes |= changes

    def multiply(self, weight: Weight, x: Floats) -> Floats:
        tensor = self.tensors.get(weight.name)
        if tensor is None or not self.filling.entries_of(tensor):
            return super().multiply(weight, x)
        measured = self._measure(weight.name, x)
        self._show(weight, x)
        if (product := self._products.get(tensor)) is None:
            self._guard(tensor, measured, len(self.tensors))
            product = np.empty((measured.inputs.tokens, tensor.rows), np.float32)
            self.filling.take(tensor, [Matrix(None, measured.guidance, measured.inputs, product)])
        if weight.tensor is not tensor:
            self._products[tensor] = product
            product = product.take(weight.tensor.rows_in(tensor), axis=1)
        return product.reshape(*x.shape[:-1], -1)

    def multiply_experts(self, weight: Weight, x: Floats, routes: Sequence[Route]) -> Floats:
        tensor = self.tensors.get(weight.name)
        if tensor is None or not self.filling.entries_of(tensor):
            return super().multiply_experts(weight, x, routes)
        measured = self._measure(weight.name, x)
        for route in routes if self.observer else ():
            self._show(weight.of_expert(route.expert), x[route.rows])
        height = tensor.shape[1]
        if (product := self._products.get(tensor)) is None:
            product = np.empty((len(x), height), np.float32)
            self.filling.guide_rest(tensor, measured.guidance)
            self.filling.take(tensor, self._experts(x, routes, product))
        if weight.tensor is not tensor:
            self._products[tensor] = product
            product = product.take(weight.tensor.rows_in(tensor)[: weight.tensor.shape[1]], axis=1)
        return product

    def _experts(self, x: Floats, routes: Sequence[Route], product: Floats) -> list[Matrix]:
        squares = np.square(x)
        own = np.add.reduceat(squares, [route.rows.start for route in routes])
        own += _BORROWED_TOKENS * squares.mean(axis=0)
        return [
            Matrix(route.expert, self._guidance(*sums), Inputs(x[route.rows]), product[route.rows])
            for route, *sums in zip(routes, own, _median(own), strict=True)
        ]

    def end_at(self, head: Weight, x: Floats) -> None:
        """Nothing needs the logits, so the head only gets its importance."""
        if (tensor := self.tensors.get(head.name)) is not None:
            measured = self._measure(head.name, x)
            self._show(head, x)
            self._guard(tensor, measured, None)
            self.filling.guide_rest(tensor, measured.guidance)
