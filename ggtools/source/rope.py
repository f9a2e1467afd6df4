"""Rotary position settings, with the defaults of transformers' modeling_rope_utils.py."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ggtools.source.settings import Settings

KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")
STILL = 1e30
"""A divisor that stops a pair from turning."""
ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeSettings:
    stated: Settings
    kind: str
    theta: float
    dimensions: int
    factor: float = 1.0
    original_context: int = 0
    magnitude: float = 1.0
    """What transformers calls attention_factor: it scales queries and keys alike."""
    divisors: tuple[float, ...] = ()
    """Of each pair's frequency, for the kinds that list them."""
    long_divisors: tuple[float, ...] = ()
    """Those that longrope uses instead beyond the original context."""

    @property
    def betas(self) -> tuple[float, float]:
        fast, slow = (self.stated.real(key, 0, False) for key in ("beta_fast", "beta_slow"))
        return fast or 32.0, slow or 1.0


def yarn_magnitude(factor: float, multiplier: float = 1.0) -> float:
    return 1 + 0.1 * multiplier * math.log(factor) if factor > 1 else 1.0


def llama3_divisors(
    theta: float, dimensions: int, factor: float, low: float, high: float, original: float
) -> np.ndarray:
    """Slow pairs are divided by `factor`, fast ones by 1, and those between by a blend."""
    turns = original * theta ** -(np.arange(0, dimensions, 2) / dimensions) / (2 * math.pi)
    blend = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return np.asarray(1 / (blend + (1 - blend) / factor))


def _listed(stated: Settings, key: str, pairs: int) -> tuple[float, ...]:
    items = stated.items(key, (int, float), pairs)
    return tuple(Settings({key: item}, stated.origin).real(key) for item in items)


def read_rope(
    stated: Settings, model: Settings, theta: float, head_size: int, aliases: Mapping[str, str]
) -> RopeSettings:
    """`stated` is the section of RoPE settings, and `model` holds the rest of config.json."""
    kind_key = "rope_type" if stated.has("rope_type") else "type"
    kind = stated.word(kind_key, "default")
    kind = aliases.get(kind, kind)
    if kind not in KINDS:
        raise stated.error(kind_key, f"which is not a known kind of RoPE ({', '.join(KINDS)})")
    theta = stated.real("rope_theta", theta)
    if theta <= 1:
        raise (stated if stated.has("rope_theta") else model).error(
            "rope_theta", "but must exceed 1"
        )
    owner = stated if stated.has("partial_rotary_factor") else model
    share = owner.real("partial_rotary_factor", 1.0)
    size = int(head_size * min(share, 1))
    if share > 1 or size == 0 or (size % 2 and kind != "proportional"):
        raise owner.error("partial_rotary_factor", f"and heads of {head_size} do not pair up")

    if kind == "default":
        return RopeSettings(stated, kind, theta, size)
    if kind in ("linear", "dynamic"):
        return RopeSettings(stated, kind, theta, size, stated.real("factor"))
    if kind == "proportional":
        factor = stated.real("factor", 1.0)
        divisors = (factor,) * (size // 2) + (STILL,) * (head_size // 2 - size // 2)
        return RopeSettings(stated, kind, theta, head_size, divisors=divisors)

    context = model.count("max_position_embeddings")
    original = model.count(ORIGINAL_CONTEXT, stated.count(ORIGINAL_CONTEXT, context), least=2)
    if kind == "llama3":
        factor, low, high = map(stated.real, ("factor", "low_freq_factor", "high_freq_factor"))
        divisors = tuple(llama3_divisors(theta, size, factor, low, high, original))
        return RopeSettings(stated, kind, theta, size, factor, original, divisors=divisors)
    factor = stated.real("factor", context / original)
    if kind == "yarn":
        own, every = (stated.real(key, 0, False) for key in ("mscale", "mscale_all_dim"))
        usual = yarn_magnitude(factor)
        if own > 0 and every > 0:
            usual = yarn_magnitude(factor, own) / yarn_magnitude(factor, every)
        magnitude = stated.real("attention_factor", usual)
        return RopeSettings(stated, kind, theta, size, factor, original, magnitude)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    short, long = (_listed(stated, key, size // 2) for key in ("short_factor", "long_factor"))
    magnitude = stated.real("attention_factor", usual)
    return RopeSettings(stated, kind, theta, size, factor, original, magnitude, short, long)
