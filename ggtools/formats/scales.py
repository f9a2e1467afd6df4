"""Weights that llama.cpp multiplies by a tensor beside them, NAME.scale, as NVFP4's are.

The names are those of the generic pass of load_tensors, in src/llama-model.cpp.
"""

import copy
import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ggtools.dtypes import F32
from ggtools.quant.codec import Floats, Rows
from ggtools.tensors import (
    ColumnSelection,
    Reshaped,
    Reunited,
    RowSelection,
    Scaled,
    Stacked,
    Tensor,
    Window,
)

PRECISION_NAMES = "general.tensor_extra.name"
FOUR_BIT_INPUTS = "general.tensor_extra.prec_a4"
"""For each of those tensors, whether a GPU may round its inputs to 4 bits."""

_SCALABLE = re.compile(
    r"(?:output|(blk\.\d+)\.(attn_(?:q|k|v|qkv|gate|output)|ssm_(?:in|out|alpha|beta)"
    r"|ffn_(?:gate|up|down)(?:_shexp|_exps)?|ffn_gate_up_exps|nextn\.(?:eh_proj|shared_head_head)))"
    r"\.weight"
)
_IDLE = ("input_scale", "k_scale", "v_scale")
"""For activations and the KV cache in small float types. They change no weight."""


def scale_name(weight: str, suffix: str = "scale") -> str:
    return weight.removesuffix("weight") + suffix


def takes_scale(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether llama.cpp would load a scale for this weight, and multiply by it as such."""
    if not (match := _SCALABLE.fullmatch(name)):
        return False
    layer, own = match.groups()
    if own in (None, "attn_q"):  # With latent attention, these go past build_lora_mm.
        return f"{layer or 'blk.0'}.attn_kv_a_mqa.weight" not in tensors
    # Where the router has a scale, that of the experts' outputs is a parameter of the model.
    return own != "ffn_down_exps" or f"{layer}.ffn_gate_inp.scale" not in tensors


def factors_of_rows(factors: Tensor, tensor: Tensor, start: int, stop: int) -> Floats:
    """A column, given a factor for each of the tensor's matrices."""
    matrices = np.arange(start, stop) // (tensor.rows // factors.count)
    return np.asarray(factors.values().reshape(-1, 1)[matrices])


class Factored(Tensor):
    """The values of `blocks`, times a factor for each matrix if there are `factors`.

    `decoded` is a quicker way to the same values.
    """

    def __init__(
        self, blocks: Tensor, factors: Tensor | None, decoded: Tensor | None = None
    ) -> None:
        super().__init__(blocks.shape, F32, (decoded or blocks).origin)
        self.blocks = blocks
        self.factors = factors
        self.decoded = decoded

    def read(self, start: int, stop: int) -> Rows:
        if self.decoded:
            return self.decoded.read(start, stop)
        values = self.blocks.values(start, stop)
        if self.factors:
            with np.errstate(all="ignore"):  # Non-finite results are refused when they are stored.
                values = values * factors_of_rows(self.factors, self, start, stop)
        return values.view(np.uint8)


def folded(tensors: Mapping[str, Tensor], only: Collection[str] | None = None) -> dict[str, Tensor]:
    """The weights as llama.cpp applies them. A scale that it would not apply stays a tensor."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if not takes_scale(name, tensors) or (only is not None and name not in only):
            continue
        for suffix in _IDLE:
            result.pop(scale_name(name, suffix), None)
        scale = tensors.get(scale_name(name))
        if scale and scale.dtype == F32 and scale.shape == (math.prod(weight.shape[:-2]),):
            result[name] = Factored(weight, result.pop(scale_name(name)))
    return result


class Factors(NamedTuple):
    """The two sides of a `Factored`, or of a view of one."""

    blocks: Tensor
    factors: Tensor | None


class _BlockSelection(Tensor):
    """Each row's blocks in another order."""

    def __init__(self, base: Tensor, order: np.ndarray) -> None:
        super().__init__((*base.shape[:-1], len(order) * base.dtype.block), base.dtype)
        self.base = base
        self.order = order
        self.grain = base.grain

    def read(self, start: int, stop: int) -> Rows:
        blocks = self.base.read(start, stop).reshape(stop - start, -1, self.dtype.size)
        return blocks.take(self.order, axis=1).reshape(stop - start, -1)


def _of_one(view: Window | RowSelection | ColumnSelection | Scaled) -> Factors | None:
    if (parts := factorized(view.base)) is None:
        return None
    blocks, factors = parts
    if isinstance(view, Scaled):
        is_uniform = len(view.factors) == 1
        return Factors(blocks, Scaled(factors, view.factors)) if factors and is_uniform else None
    if isinstance(view, ColumnSelection):
        size = blocks.dtype.block
        order = view.items[::size] // size
        whole_blocks = np.add.outer(order * size, np.arange(size)).ravel()
        if not np.array_equal(view.items, whole_blocks):
            return None
        return Factors(_BlockSelection(blocks, order), factors)
    if factors and view.shape[:-2] != blocks.shape[:-2]:
        return None
    moved = copy.copy(view)
    moved.base = blocks
    moved.dtype = moved.origin = blocks.dtype
    return Factors(moved, factors)


def _of_several(view: Stacked | Reunited) -> Factors | None:
    members = view.parts if isinstance(view, Stacked) else [part for part, _ in view.parts]
    parts = []
    for member in members:
        if (part := factorized(member)) is None:
            return None
        parts.append(part)
    blocks = [part.blocks for part in parts]
    factors = [part.factors for part in parts if part.factors]
    if len({each.dtype for each in blocks}) > 1:
        return None
    if isinstance(view, Reunited):
        if factors:
            return None
        placed = [(each, rows) for each, (_, rows) in zip(blocks, view.parts, strict=True)]
        return Factors(Reunited(placed, view.shape), None)
    stack = Stacked(blocks, view.shape)
    if not factors:
        return Factors(stack, None)
    if [each.count for each in factors] != [1] * len(blocks) or view.shape[:-2] != (len(blocks),):
        return None
    return Factors(stack, Reshaped(Stacked(factors, (len(factors), 1)), (len(factors),)))


def factorized(tensor: Tensor) -> Factors | None:
    """The blocks and factors behind a view, if it keeps blocks whole and one factor to a matrix."""
    if isinstance(tensor, Factored):
        return Factors(tensor.blocks, tensor.factors)
    if isinstance(tensor, Window | RowSelection | ColumnSelection | Scaled):
        return _of_one(tensor)
    return _of_several(tensor) if isinstance(tensor, Stacked | Reunited) else None
