"""Importance that the weights alone suggest: a column that a norm scales up meets large inputs."""

import re

import numpy as np

from ggtools.formats.checkpoint import Checkpoint
from ggtools.quant.codec import Guidance

_NORM_BEFORE = {
    re.compile(r"(blk\.\d+\.)(attn_(q|k|v|qkv|gate)|ssm_(alpha|beta))\.weight"): "attn_norm",
    re.compile(r"(blk\.\d+\.)ffn_(gate|up)(_exps|_shexp)?\.weight"): "ffn_norm",
    re.compile(r"()output\.weight"): "output_norm",
}
_FLOOR = 0.5
"""Of the median, added to every column: a small norm weight may be there to tame a huge input."""


def from_norms(model: Checkpoint, names: list[str]) -> dict[str, list[Guidance]]:
    tensors, by_norm, found = model.tensors, dict[str, list[Guidance]](), {}
    for name in names:
        role = (
            "output.weight"
            if name == "token_embd.weight" and "output.weight" not in tensors
            else name
        )
        for pattern, norm in _NORM_BEFORE.items():
            if not (match := pattern.fullmatch(role)):
                continue
            norm, shape = match[1] + norm, (tensors[name].columns,)
            parts = [tensors[n] for n in (f"{norm}.weight", f"{norm}.bias") if n in tensors]
            if norm not in by_norm and parts and all(part.shape == shape for part in parts):
                with np.errstate(all="ignore"):
                    squares = np.sum([np.square(part.array()) for part in parts], axis=0)
                    squares += _FLOOR * np.sort(squares)[len(squares) // 2]
                # A norm that is not finite is refused, by name, when it is written.
                by_norm[norm] = [Guidance(squares, thorough=False)] * bool(
                    np.isfinite(squares).all()
                )
            if by_norm.get(norm) and by_norm[norm][0].importance.shape == shape:
                found[name] = by_norm[norm]
    return found
