"""Reads a LoRA GGUF as llama.cpp does: src/llama-adapter.cpp, and build_lora_mm in its graphs."""

from collections.abc import Container
from dataclasses import replace

from ggtools.errors import GGToolsError
from ggtools.formats import fused
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.header import Header, UnloadableError, type_name
from ggtools.source.adapters.low_rank import Changes, Update
from ggtools.tensors import Tensor, transposed

ALPHA_KEY = "adapter.lora.alpha"
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


_ALWAYS_PLAIN = ("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b", "ffn_latent")
"""Multiplied by ggml_mul_mat, and not by build_lora_mm."""


def is_adaptable(name: str, weights: Container[str]) -> bool:
    """llama.cpp loads an adapter for any other weight, and never applies it."""
    has_latent_attention = "blk.0.attn_kv_a_mqa.weight" in weights
    if has_latent_attention and (name == HEAD or name.endswith(".attn_q.weight")):
        return False
    if any(part in name for part in _ALWAYS_PLAIN):
        return False
    return name in (EMBEDDING, HEAD) or (name.startswith("blk.") and name.endswith(".weight"))


def is_scaled_apart(name: str, weights: Container[str]) -> bool:
    """Whether experts have scales, which b9222 applies to their update, and later builds do not."""
    return name.endswith("_exps.weight") and name.removesuffix("weight") + "scale" in weights


def _alpha(adapter: Checkpoint, base: Checkpoint) -> float:
    needed = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "general.architecture": Header(base).architecture,
    }
    for key, value in needed.items():
        if adapter.get(key) != value:
            raise UnloadableError(f"key {key} is {adapter.get(key)}, but must be {value}")
    if "adapter.alora.invocation_tokens" in adapter.metadata:
        raise GGToolsError(f"{adapter.name} is an aLoRA, which acts on only some of the tokens")
    if ALPHA_KEY in adapter.metadata and type_name(adapter.metadata[ALPHA_KEY]) != "FLOAT32":
        raise UnloadableError(f"key {ALPHA_KEY} must be FLOAT32")
    return float(adapter.get(ALPHA_KEY, 0))


def _pairs(adapter: Checkpoint) -> dict[str, tuple[Tensor, Tensor]]:
    pairs = {}
    for stored in adapter.tensors:
        name, _, suffix = stored.rpartition(".")
        if stored.endswith("_norm.weight"):
            continue  # llama.cpp passes over these.
        if suffix not in ("lora_a", "lora_b"):
            raise UnloadableError(f"tensor {stored} is no part of a LoRA")
        a = adapter.tensors.get(f"{name}.lora_a")
        b = adapter.tensors.get(f"{name}.lora_b")
        if a is None or b is None or min(len(a.shape), len(b.shape)) < 2 or not b.count:
            raise UnloadableError(f"the tensors for {name} are incomplete")
        pairs[name] = a, b
    return pairs


def _check_fit(name: str, update: Update, base: Checkpoint) -> None:
    if name not in base.tensors:
        raise UnloadableError(f"the base model has no {name}")
    if not update.fits(_as_matrix(base.tensors[name]).shape):
        raise UnloadableError(f"the tensors for {name} do not fit the base model's")
    if is_scaled_apart(name, base.tensors):
        raise UnloadableError(f"its versions disagree on how to scale the update of {name}")
    if name == EMBEDDING and HEAD not in base.tensors:
        raise UnloadableError(f"it adapts {name}, which is also the base model's head")


def _as_matrix(tensor: Tensor) -> Tensor:
    """To ggml, a vector is a matrix of one row."""
    return tensor if len(tensor.shape) > 1 else tensor.window(0, (1, tensor.columns))


def check_alone(adapter: Checkpoint) -> None:
    """Raises UnloadableError for what would stop llama.cpp using the adapter on any base."""
    for name, (a, b) in _pairs(adapter).items():
        if b.columns != (a.columns if name == EMBEDDING else a.shape[-2]):
            raise UnloadableError(f"the tensors for {name} are of two ranks")
    _alpha(adapter, adapter)


def read_changes(adapter: Checkpoint, base: Checkpoint, notes: list[str]) -> Changes:
    """Raises UnloadableError for whatever would stop llama.cpp using the adapter."""
    alpha = _alpha(adapter, base)
    shapes = {name: tensor.shape for name, tensor in base.tensors.items()}
    changes = Changes()
    for name, (a, b) in _pairs(adapter).items():
        scale = alpha / b.columns if alpha else 1.0
        left = a if name == EMBEDDING else b
        right = transposed(b) if name == EMBEDDING else a
        parts = fused.taken_apart(name, left, shapes)
        if name not in parts and not notes:
            notes.append(f"llama.cpp applies {adapter.name} only to a base file that has {name}")
        for part, rows in parts.items():
            update = Update(rows, right, scale)
            _check_fit(part, update, base)
            if is_adaptable(part, shapes):
                changes.updates[part] = update
    return changes


def applied(changes: Changes, base: Checkpoint) -> Checkpoint:
    tensors = dict(base.tensors)
    for name, update in changes.updates.items():
        shape = tensors[name].shape
        merged = update.applied_to(_as_matrix(tensors[name]))
        tensors[name] = merged if merged.shape == shape else merged.window(0, shape)
    return replace(base, tensors=tensors)
