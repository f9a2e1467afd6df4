"""RoPE settings as GGUF keys and tensors, and back.

llama.cpp reads the keys in src/llama-model.cpp, and applies YaRN's in src/llama-context.cpp.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.families.common.blueprint import Blueprint
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING
from ggtools.source.rope import ORIGINAL_CONTEXT, RopeSettings, llama3_divisors, yarn_magnitude
from ggtools.tensors import InMemory

FREQUENCIES = "rope_freqs.weight"
SHORT = "rope_factors_short.weight"
LONG = "rope_factors_long.weight"
FREQUENCY_KINDS = ("llama3", "longrope")
"""What an architecture that loads all three tensors can express."""
_NEED_TENSORS = (*FREQUENCY_KINDS, "proportional")
_USUAL_BETAS = (32, 1)


class RopeSupport(NamedTuple):
    """What an architecture's RoPE can do in llama.cpp, beyond plain, linear and YaRN."""

    tensor_kinds: tuple[str, ...] = ()
    """The kinds that need tensors of divisors, and whose tensors it loads."""
    partial: bool = False
    """Whether part of a head may stay unrotated."""
    yarn_keys: bool = False
    """Whether it reads YaRN's betas and log multiplier."""
    unrounded_yarn: bool = False
    """Whether to accept YaRN's `truncate: false`, which llama.cpp can only come near."""


def _add_yarn(blueprint: Blueprint, support: RopeSupport, rope: RopeSettings) -> None:
    if support.yarn_keys:
        blueprint.set_key("rope.scaling.yarn_beta_fast", rope.betas[0])
        blueprint.set_key("rope.scaling.yarn_beta_slow", rope.betas[1])
    elif rope.betas != _USUAL_BETAS:
        key = "beta_fast" if rope.betas[0] != _USUAL_BETAS[0] else "beta_slow"
        refusal = rope.stated.error(
            key,
            f"but for {blueprint.architecture} llama.cpp reads no betas from a file. Take them out "
            f"of config.json, and run llama.cpp with --yarn-beta-fast {rope.betas[0]:g} "
            f"--yarn-beta-slow {rope.betas[1]:g}",
        )
        blueprint.obstacles.append(refusal)
    if not rope.stated.flag("truncate", True):
        if not support.unrounded_yarn:
            raise rope.stated.error("truncate", "but llama.cpp always truncates YaRN's range")
        blueprint.inexpressible.update(("rope_parameters", "rope_scaling"))
        blueprint.notes.append(
            "llama.cpp rounds YaRN's range, so logits differ slightly from the source's"
        )
    if rope.factor < 1:
        raise rope.stated.error("factor", "but must be at least 1")
    applied = yarn_magnitude(rope.factor)
    if support.yarn_keys and rope.stated.has("mscale_all_dim"):
        multiplier = rope.stated.real("mscale_all_dim", positive=False)
        blueprint.set_key("rope.scaling.yarn_log_multiplier", multiplier)
        applied /= yarn_magnitude(rope.factor, multiplier)
    if not math.isclose(rope.magnitude, applied):
        blueprint.set_key("rope.scaling.attn_factor", rope.magnitude / applied)


def _add_longrope(blueprint: Blueprint, rope: RopeSettings) -> None:
    blueprint.set_key("rope.scaling.attn_factor", rope.magnitude)
    blueprint.constants[LONG] = InMemory.of(rope.long_divisors)
    blueprint.constants[SHORT] = InMemory.of(rope.divisors)
    if rope.divisors != rope.long_divisors:
        blueprint.notes.append(
            "llama.cpp picks longrope's long factors by the context allocated, not the "
            f"prompt's length: run with at most {rope.original_context:,} to match short prompts"
        )


def add_rope(
    blueprint: Blueprint, support: RopeSupport, rope: RopeSettings, head_size: int
) -> None:
    if rope.dimensions != head_size and not support.partial:
        owner = rope.stated if rope.stated.has("partial_rotary_factor") else blueprint.config
        raise owner.error("partial_rotary_factor", "but this family rotates whole heads")
    if rope.kind in _NEED_TENSORS and rope.kind not in support.tensor_kinds:
        key = "rope_type" if rope.stated.has("rope_type") else "type"
        raise rope.stated.error(key, f"which llama.cpp's {blueprint.architecture} does not support")
    blueprint.set_key("rope.freq_base", rope.theta)
    blueprint.set_key("rope.dimension_count", rope.dimensions)
    if rope.kind in ("linear", "yarn", "longrope"):
        blueprint.set_key("rope.scaling.type", rope.kind)
    if rope.kind in ("linear", "yarn"):
        blueprint.set_key("rope.scaling.factor", rope.factor)
    if rope.kind in ("yarn", "longrope"):
        blueprint.set_key("rope.scaling.original_context_length", rope.original_context)

    if rope.kind == "yarn":
        _add_yarn(blueprint, support, rope)
    elif rope.kind == "longrope":
        _add_longrope(blueprint, rope)
    elif rope.kind == "dynamic":
        blueprint.inexpressible.update(("rope_parameters", "rope_scaling"))
        reason = "has no dynamic RoPE, which acts only beyond that"
        blueprint.cap_context(blueprint.config.context_length, reason)
    elif rope.divisors:
        blueprint.constants[FREQUENCIES] = InMemory.of(rope.divisors)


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


def _as_yarn(header: Header, support: RopeSupport, factor: float) -> dict[str, Any]:
    original = header.count("rope.scaling.original_context_length", header.count("context_length"))
    scaling = {"rope_type": "yarn", "factor": factor or 1.0, ORIGINAL_CONTEXT: original}
    magnitude = yarn_magnitude(factor)
    if support.yarn_keys:
        if multiplier := header.real("rope.scaling.yarn_log_multiplier", 0):
            magnitude /= yarn_magnitude(factor, multiplier)
            scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        scaling["beta_fast"] = header.real("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = header.real("rope.scaling.yarn_beta_slow", 1)
    if "rope.scaling.attn_factor" in header:
        scaling["attention_factor"] = magnitude * header.real("rope.scaling.attn_factor")
    return scaling


def restore_scaling(header: Header, support: RopeSupport) -> dict[str, Any] | None:
    """config.json's rope_scaling."""
    kind = header.text("rope.scaling.type", "linear")
    factor = header.real("rope.scaling.factor", 0)
    is_scaled = kind != "none" and factor not in (0, 1)
    tensors = header.tensors
    if FREQUENCIES in tensors or (SHORT in tensors and LONG in tensors):
        if is_scaled:
            raise GGToolsError("the file combines two kinds of RoPE scaling; transformers cannot")
        if FREQUENCIES not in tensors:
            return _as_longrope(tensors[SHORT].array(), tensors[LONG].array(), header)
        divisors = tensors[FREQUENCIES].array()
        theta = header.real("rope.freq_base", 1e4)
        # longrope with one list twice expresses any divisors exactly.
        return _as_llama3(divisors, theta) or _as_longrope(divisors, divisors, header)
    if kind == "yarn":
        return _as_yarn(header, support, factor)
    return {"rope_type": "linear", "factor": factor} if is_scaled else None


def pop_rope_parameters(values: dict[str, Any]) -> dict[str, Any]:
    """Take rope_scaling and rope_theta out of restored values, in transformers 5's spelling."""
    scaling = values.pop("rope_scaling") or {"rope_type": "default"}
    return scaling | {"rope_theta": values.pop("rope_theta")}


def add_sliding_rope(blueprint: Blueprint, sliding_size: int, full_size: int) -> None:
    """For architectures with plain RoPE in sliding layers, and a tensor of divisors in the rest."""
    sliding = blueprint.config.rope_of(SLIDING, sliding_size)
    full = blueprint.config.rope_of(FULL, full_size)
    problem = f"which llama.cpp's {blueprint.architecture} does not support here"
    if sliding.kind != "default" or sliding.dimensions != sliding_size:
        raise sliding.stated.error("rope_type", problem)
    if full.kind not in ("default", "proportional"):
        raise full.stated.error("rope_type", problem)
    blueprint.constants.setdefault(FREQUENCIES, InMemory.of([1.0] * (full.dimensions // 2)))
    blueprint.set_key("rope.freq_base_swa", sliding.theta)


def restore_sliding_rope(header: Header) -> dict[str, Any]:
    if FREQUENCIES not in header.tensors:
        problem = f"is {header.architecture}, but {FREQUENCIES} is missing"
        raise header.error("general.architecture", problem)
    divisors = header.tensors[FREQUENCIES].array()
    sliding = {"rope_type": "default", "rope_theta": header.real("rope.freq_base_swa", 1e4)}
    full = {
        "rope_type": "proportional",
        "rope_theta": header.real("rope.freq_base", 1e4),
        "partial_rotary_factor": float((divisors < 1e20).mean()),  # The rest stand still.
        "factor": float(divisors[0]),
    }
    return {"rope_parameters": {SLIDING: sliding, FULL: full}}
