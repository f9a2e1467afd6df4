"""GGUF tensors that some converters store as one: projections of one input, above each other."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from ggtools.tensors import Shape, Tensor, select_rows

_T = TypeVar("_T")

# The names are those of src/llama-arch.cpp, and the order that of src/models/.
_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def parts_of(name: str) -> list[str]:
    """The tensors that this one would take the place of, in the order of its rows."""
    stem, _, suffix = name.rpartition(".")
    block, _, own = stem.rpartition(".")
    return [f"{block}.{part}.{suffix}" for part in _PARTS.get(own, ())]


def taken_apart(name: str, tensor: Tensor, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """Its parts, if `shapes` has them in its place and their heights add up. Otherwise itself."""
    parts = parts_of(name)
    if name in shapes or not parts or not all(part in shapes for part in parts):
        return {name: tensor}
    heights = [_height(shapes[part]) for part in parts]
    if sum(heights) != _height(tensor.shape):
        return {name: tensor}
    pieces = {}
    first = 0
    for part, height in zip(parts, heights, strict=True):
        if len(tensor.shape) > 2:
            pieces[part] = select_rows(tensor, sum(heights), range(first, first + height))
        else:
            pieces[part] = tensor.part(first, first + height)
        first += height
    return pieces


def unfused(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """The tensors, with those taken apart whose parts `shapes` has and `tensors` lacks."""
    wanted = {name: shape for name, shape in shapes.items() if name not in tensors}
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        result |= {name: tensor} if name in shapes else taken_apart(name, tensor, wanted)
    return result


def with_shared_inputs(measured: Mapping[str, _T], names: Collection[str]) -> dict[str, _T]:
    """What is known of a tensor's inputs holds for its parts, and that of a part for the whole."""
    shared = {part: found for name, found in measured.items() for part in parts_of(name)}
    for name in names:
        if known := [part for part in parts_of(name) if part in measured]:
            shared[name] = measured[known[0]]
    return shared | dict(measured)


def _height(shape: Shape) -> int:
    """A bias has an item for each of its weight's rows."""
    return shape[-2:][0] if shape else 0
