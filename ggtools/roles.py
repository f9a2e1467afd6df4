"""What each of GGUF's tensors is for, told from its name as llama.cpp tells it.

Mixes, importance, `size` and `verify` all ask here. The names are those of src/llama-arch.cpp; the
kinds, and what is never quantized, follow src/llama-quant.cpp.
"""

import re
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

Group: TypeAlias = Literal["embeddings", "attention", "feed_forward", "other"]
Kind: TypeAlias = Literal[
    "token_embd", "output", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_down", "other"
]
Input: TypeAlias = Literal["ids", "mixer", "feed_forward", "experts", "other"]


class Role(NamedTuple):
    group: Group
    kind: Kind = "other"
    """What a mix treats it as."""
    reads: Input = "other"
    """Ids, if it is a table; else the block whose normalized input it is multiplied by."""
    quantizable: bool = True
    per_expert: bool = False
    """Whether its first axis runs over experts, of which a token uses only some."""


# The first pattern that is found in a name decides.
_ROLES = {
    r"_norm(_\d)?(\.|$)|^rope_": Role("other", quantizable=False),
    r"^cls\.": Role("other", quantizable=False),  # Our choice: it is small, and decides all.
    r"^(per_layer_)?token_embd\.": Role("embeddings", "token_embd", "ids"),
    r"position_embd|token_types": Role("embeddings", reads="ids", quantizable=False),
    r"^output\.": Role("embeddings", "output"),
    r"attn_q\.": Role("attention", "attn_q", "mixer"),
    r"attn_k\.": Role("attention", "attn_k", "mixer"),
    r"attn_(v|qkv|qkv_gate)\.": Role("attention", "attn_v", "mixer"),
    r"attn_kv_b\.": Role("attention", "attn_v"),
    r"attn_output\.": Role("attention", "attn_output"),
    r"attn_(gate|q_a|kv_a_mqa)\.|shortconv\.in_proj": Role("attention", reads="mixer"),
    r"ssm_(alpha|beta|beta_alpha|ba|in)\.": Role("attention", reads="mixer"),
    r"ssm_conv1d|shortconv\.conv|attn_rel_b": Role("attention", quantizable=False),
    r"time_mix_(first|lerp|decay_w|[wvag]\d)": Role("attention", quantizable=False),
    r"attn_|ssm_|shortconv": Role("attention"),
    r"ffn_gate_inp\.|exp_probs_b": Role("feed_forward", quantizable=False),
    r"ffn_(gate|up|gate_up)_exps\.": Role("feed_forward", reads="experts", per_expert=True),
    r"ffn_(gate|up|gate_up)(_shexp)?\.": Role("feed_forward", reads="feed_forward"),
    r"ffn_down_exps\.": Role("feed_forward", "ffn_down", per_expert=True),
    r"ffn_down": Role("feed_forward", "ffn_down"),
    r"ffn_": Role("feed_forward"),
    r"per_layer_model_proj|altup|laurel": Role("other", quantizable=False),
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


@cache
def _role_within_layer(name: str) -> Role:
    return next(
        (role for pattern, role in _ROLES.items() if re.search(pattern, name)), Role("other")
    )


def role_of(name: str) -> Role:
    return _role_within_layer(_LAYER.sub("blk.", name))


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Whether llama.cpp accepts anything but F32 for this tensor."""
    is_matrix = any(size > 1 for size in shape[:-1])
    return is_matrix and name.endswith("weight") and role_of(name).quantizable
