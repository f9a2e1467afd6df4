"""Importance that the weights alone suggest: a column that a norm scales up meets large inputs."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from ggtools.formats.checkpoint import Checkpoint
from ggtools.quant.codec import Guidance
from ggtools.roles import layer_of, role_of
from ggtools.tensors import Tensor

_FLOOR = 0.5
"""Of the median, added to every column: a small norm weight may be there to tame a huge input."""
_INNER_NORMS = {
    "attn_q_b.weight": "attn_q_a_norm",
    "attn_v_b.weight": "attn_kv_a_norm",
    "ssm_out.weight": "ssm_norm",
}


def _feed_forward_norm(tensors: Mapping[str, Tensor], layer: str, routed: bool) -> str:
    def has(norm: str) -> bool:
        return f"{layer}{norm}.weight" in tensors or layer + norm in tensors

    if routed and has("pre_ffw_norm_2"):  # Gemma 4's experts have their own.
        return "pre_ffw_norm_2"
    # In Qwen3.5 and gpt-oss, post_attention_norm opens the feed-forward branch. Beside
    # post_ffw_norm, as in Gemma and OLMo 2, it closes the attention's.
    if has("ffn_norm") or has("post_ffw_norm"):
        return "ffn_norm"
    return "post_attention_norm" if has("post_attention_norm") else "attn_norm"


def _norm_before(tensors: Mapping[str, Tensor], name: str) -> str | None:
    if name == ("output.weight" if "output.weight" in tensors else "token_embd.weight"):
        # An encoder's token_embd_norm follows its embedding; a decoder's may be its last norm.
        is_misnamed = not ("output_norm.weight" in tensors or "token_types.weight" in tensors)
        return "token_embd_norm" if is_misnamed else "output_norm"
    reads = role_of(name).reads
    layer = f"blk.{layer_of(name)}."
    if inner := _INNER_NORMS.get(name.removeprefix(layer)):
        return layer + inner
    if reads == "mixer":
        return layer + "attn_norm"
    if reads in ("feed_forward", "experts"):
        return layer + _feed_forward_norm(tensors, layer, routed=reads == "experts")
    return None


def _guidance(tensors: Mapping[str, Tensor], norm: str, columns: int) -> list[Guidance]:
    parts = [tensors[name] for name in (norm, f"{norm}.weight", f"{norm}.bias") if name in tensors]
    if not parts or any(part.count != columns for part in parts):
        return []
    with np.errstate(all="ignore"):
        squares = np.sum([np.square(part.array()).ravel() for part in parts], axis=0)
        squares += _FLOOR * np.sort(squares)[columns // 2]
    # A norm that is not finite is refused, by name, when it is written.
    return [Guidance(squares, thorough=False)] if np.isfinite(squares).all() else []


def from_norms(model: Checkpoint, names: list[str]) -> dict[str, list[Guidance]]:
    """Guidance for those of the named matrices that read a norm's output."""
    of_norm = cache(partial(_guidance, model.tensors))
    found = {}
    for name in names:
        norm = _norm_before(model.tensors, name)
        if norm and (guidance := of_norm(norm, model.tensors[name].columns)):
            found[name] = guidance
    return found
