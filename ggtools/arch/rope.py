"""RoPE settings as GGUF keys and tensors, and back."""

import math
from typing import Any

import numpy as np

from ggtools.arch.family import Blueprint
from ggtools.errors import GGToolsError
from ggtools.formats.header import Header
from ggtools.source.rope import ORIGINAL_CONTEXT, RopeSettings, llama3_divisors, yarn_magnitude
from ggtools.tensors import InMemory

FREQUENCIES = "rope_freqs.weight"
SHORT, LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_LOADERS = {
    "llama3": ("llama", "granite", "mistral3"),
    "longrope": ("llama", "granite", "mistral3", "phi3"),
    "proportional": ("gemma4",),
}
"""The architectures that load the tensors which these kinds need."""


def _yarn(plan: Blueprint, rope: RopeSettings) -> None:
    if plan.architecture == "mistral3":
        plan.set("rope.scaling.yarn_beta_fast", rope.betas[0])
        plan.set("rope.scaling.yarn_beta_slow", rope.betas[1])
    elif rope.betas != (32, 1):
        key = "beta_fast" if rope.betas[0] != 32 else "beta_slow"
        raise rope.stated.error(key, "but llama.cpp always uses beta_fast 32 and beta_slow 1")
    if not rope.stated.flag("truncate", True):
        if plan.architecture != "gpt-oss":
            raise rope.stated.error("truncate", "but llama.cpp always truncates YaRN's range")
        plan.inexpressible.update(("rope_parameters", "rope_scaling"))
        plan.notes.append(
            "llama.cpp rounds YaRN's range, so logits differ slightly from the source's"
        )
    if rope.factor < 1:
        raise rope.stated.error("factor", "but must be at least 1")
    applied = yarn_magnitude(rope.factor)
    if plan.architecture == "mistral3" and rope.stated.has("mscale_all_dim"):
        multiplier = rope.stated.real("mscale_all_dim", positive=False)
        plan.set("rope.scaling.yarn_log_multiplier", multiplier)
        applied /= yarn_magnitude(rope.factor, multiplier)
    if not math.isclose(rope.magnitude, applied):
        plan.set("rope.scaling.attn_factor", rope.magnitude / applied)


def draw_rope(plan: Blueprint, rope: RopeSettings, head_size: int, partial: bool = False) -> None:
    if rope.dimensions != head_size and not partial:
        owner = rope.stated if rope.stated.has("partial_rotary_factor") else plan.config
        raise owner.error("partial_rotary_factor", "but this family rotates whole heads")
    if plan.architecture not in _LOADERS.get(rope.kind, (plan.architecture,)):
        key = "rope_type" if rope.stated.has("rope_type") else "type"
        raise rope.stated.error(key, f"which llama.cpp's {plan.architecture} does not support")
    plan.set("rope.freq_base", rope.theta)
    plan.set("rope.dimension_count", rope.dimensions)
    if rope.kind in ("linear", "yarn", "longrope"):
        plan.set("rope.scaling.type", rope.kind)
    if rope.kind in ("linear", "yarn"):
        plan.set("rope.scaling.factor", rope.factor)
    if rope.kind in ("yarn", "longrope"):
        plan.set("rope.scaling.original_context_length", rope.original_context)

    if rope.kind == "yarn":
        _yarn(plan, rope)
    elif rope.kind == "dynamic":
        reason = "has no dynamic RoPE, which acts only beyond that"
        plan.cap_context(plan.config.context, reason, "rope_parameters", "rope_scaling")
    elif rope.kind == "longrope":
        plan.set("rope.scaling.attn_factor", rope.magnitude)
        plan.constants |= {LONG: InMemory.of(rope.long_divisors), SHORT: InMemory.of(rope.divisors)}
        if rope.divisors != rope.long_divisors:
            plan.notes.append(
                "llama.cpp picks longrope's long factors by the context allocated, not the "
                f"prompt's length: run with at most {rope.original_context:,} to match short "
                "prompts"
            )
    elif rope.divisors:
        plan.constants[FREQUENCIES] = InMemory.of(rope.divisors)


def _as_llama3(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Settings that give these divisors. They are not unique, so round ones are tried."""
    factor = float(divisors.max())
    for low, high in ((1.0, 4.0), (1.0, 2.0), (1.0, 8.0), (1.0, 32.0), (1.0, 1.0)):
        for original in (8192, *(1 << power for power in range(3, 21))):
            candidate = llama3_divisors(theta, 2 * len(divisors), factor, low, high, original)
            if np.allclose(candidate, divisors, rtol=1e-5, atol=0):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": low,
                    "high_freq_factor": high,
                    ORIGINAL_CONTEXT: original,
                }
    return None


def _as_longrope(short: np.ndarray, long: np.ndarray, header: Header) -> dict[str, Any]:
    context = header.count("context_length")
    original = header.positive("rope.scaling.original_context_length", context)
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": max(context / original, 1.0),
        "attention_factor": header.real("rope.scaling.attn_factor", 1.0),
        ORIGINAL_CONTEXT: original,
    }


def restore_scaling(header: Header) -> dict[str, Any] | None:
    """config.json's rope_scaling."""
    kind, factor = header.text("rope.scaling.type", "linear"), header.real("rope.scaling.factor", 0)
    scaled = kind != "none" and factor not in (0, 1)
    tensors = header.tensors
    if FREQUENCIES in tensors or (SHORT in tensors and LONG in tensors):
        if scaled:
            raise GGToolsError("the file combines two kinds of RoPE scaling; transformers cannot")
        if FREQUENCIES not in tensors:
            return _as_longrope(tensors[SHORT].array(), tensors[LONG].array(), header)
        divisors, theta = tensors[FREQUENCIES].array(), header.real("rope.freq_base", 1e4)
        # longrope with one list twice expresses any divisors exactly.
        return _as_llama3(divisors, theta) or _as_longrope(divisors, divisors, header)
    if kind != "yarn":
        return {"rope_type": "linear", "factor": factor} if scaled else None
    original = header.count("rope.scaling.original_context_length", header.count("context_length"))
    scaling = {"rope_type": "yarn", "factor": factor or 1.0, ORIGINAL_CONTEXT: original}
    magnitude = yarn_magnitude(factor)
    if header.architecture == "mistral3":
        multiplier = header.real("rope.scaling.yarn_log_multiplier", 0)
        magnitude /= yarn_magnitude(factor, multiplier)
        scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier} if multiplier else {}
        scaling["beta_fast"] = header.real("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = header.real("rope.scaling.yarn_beta_slow", 1)
    if "rope.scaling.attn_factor" in header:
        scaling["attention_factor"] = magnitude * header.real("rope.scaling.attn_factor")
    return scaling
