"""llama.cpp's mixes: which type each tensor gets. The rules follow its src/llama-quant.cpp."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ggtools.dtypes import DTYPES, F16, DType
from ggtools.errors import GGToolsError
from ggtools.roles import Kind, layer_of, role_of


@dataclass(frozen=True)
class Traits:
    """What the rules ask about a model."""

    layers: int
    heads_per_kv_head: int
    experts: int
    has_imatrix: bool
    is_70b: bool = False


@dataclass(frozen=True)
class Place:
    """A tensor as number `i` of the `n` of its kind."""

    i: int
    n: int
    model: Traits

    @property
    def early(self) -> bool:
        return self.i < self.n // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighth, and every third in between."""
        return self.early or self.i >= 7 * self.n // 8 or (self.i - self.n // 8) % 3 == 2

    @property
    def few_kv_heads(self) -> bool:
        return self.model.heads_per_kv_head >= 4


Choice: TypeAlias = Callable[[Place], str | None]


def _when(condition: Callable[[Place], bool], then: str, otherwise: str | None = None) -> Choice:
    return lambda place: then if condition(place) else otherwise


def _always(name: str) -> Choice:
    return lambda _: name


@dataclass(frozen=True)
class Mix:
    name: str
    file_type: int
    base: str
    exceptions: Mapping[Kind, Choice] = field(default_factory=dict)


def _favouring(name: str) -> dict[Kind, Choice]:
    choice = _when(lambda p: p.favoured, name)
    return {"attn_v": choice, "ffn_down": choice}


def _early_with_imatrix(name: str) -> dict[Kind, Choice]:
    return {"ffn_down": _when(lambda p: p.early and p.model.has_imatrix, name)}


_IQ4: dict[Kind, Choice] = {
    "attn_v": _when(lambda p: p.few_kv_heads, "Q5_K"),
    "ffn_down": _when(lambda p: p.early and not p.model.has_imatrix, "Q5_K"),
}
_Q4_K_S: dict[Kind, Choice] = {
    "attn_v": _when(lambda p: p.i < 4, "Q5_K"),
    "ffn_down": _when(lambda p: p.early, "Q5_K"),
}
_Q3_K_L: dict[Kind, Choice] = {
    "attn_v": _always("Q5_K"),
    "ffn_down": _always("Q5_K"),
    "attn_output": _always("Q5_K"),
}
_Q3_K_M: dict[Kind, Choice] = {
    "attn_v": _when(lambda p: p.i < 2, "Q5_K", "Q4_K"),
    "ffn_down": _when(lambda p: p.i < p.n // 16, "Q5_K", "Q4_K"),
    "attn_output": _always("Q4_K"),
}
_Q2_K: dict[Kind, Choice] = {
    "attn_v": _when(lambda p: p.few_kv_heads, "Q4_K", "Q3_K"),
    "ffn_down": _always("Q3_K"),
    "attn_output": _always("Q3_K"),
}
_MIXES = (
    Mix("f32", 0, "F32"),
    Mix("f16", 1, "F16"),
    Mix("bf16", 32, "BF16"),
    Mix("q8_0", 7, "Q8_0"),
    Mix("q6_k", 18, "Q6_K"),
    Mix("q5_1", 9, "Q5_1"),
    Mix("q5_k_m", 17, "Q5_K", _favouring("Q6_K")),
    Mix("q5_k_s", 16, "Q5_K"),
    Mix("q5_0", 8, "Q5_0", _early_with_imatrix("Q5_1")),
    Mix("q4_1", 3, "Q4_1"),
    Mix("q4_k_m", 15, "Q4_K", _favouring("Q6_K")),
    Mix("q4_k_s", 14, "Q4_K", _Q4_K_S),
    Mix("q4_0", 2, "Q4_0", _early_with_imatrix("Q4_1")),
    Mix("iq4_nl", 25, "IQ4_NL", _IQ4),
    Mix("iq4_xs", 30, "IQ4_XS", _IQ4),
    Mix("q3_k_l", 13, "Q3_K", _Q3_K_L),
    Mix("q3_k_m", 12, "Q3_K", _Q3_K_M),
    Mix("q3_k_s", 11, "Q3_K"),
    Mix("q2_k", 10, "Q2_K", _Q2_K),
)
MIXES = {mix.name: mix for mix in _MIXES}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

_WIDER_OUTPUT_WITH_8_EXPERTS = {"q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs"}
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
_COUNTED_KINDS: tuple[Kind, ...] = ("attn_v", "attn_k", "attn_output", "ffn_down")


def find_mix(name: str) -> Mix:
    key = name.strip().lower()
    if mix := MIXES.get(_ALIASES.get(key, key)):
        return mix
    raise GGToolsError(f"unknown quant type {name!r}; choose from {', '.join(MIXES)}")


def fitting(dtype: DType, columns: int) -> DType:
    """`dtype`, or the type that stands in for it when its blocks do not divide a row."""
    if columns % dtype.block:
        dtype = DTYPES[_FALLBACKS.get(dtype.name, "F16")]
    return F16 if columns % dtype.block else dtype


def _layer_type(mix: Mix, kind: Kind, place: Place) -> str:
    model = place.model
    if model.experts == 8 and kind in ("attn_k", "attn_v"):
        return "Q8_0"
    if model.experts == 8 and kind == "attn_output":
        return "Q5_K" if mix.name in _WIDER_OUTPUT_WITH_8_EXPERTS else mix.base
    chosen = (kind in mix.exceptions and mix.exceptions[kind](place)) or mix.base
    is_widened = model.is_70b and kind == "attn_v" and chosen in ("Q3_K", "Q4_K")
    return "Q5_K" if is_widened else chosen


def _of_kind(kind: Kind, names: list[str]) -> list[str]:
    members = [name for name in names if role_of(name).kind == kind]
    return sorted(members, key=lambda name: (layer_of(name) or 0, name))


def _places(kind: Kind, names: list[str], model: Traits) -> Iterator[tuple[str, Place]]:
    members = _of_kind(kind, names)
    for index, name in enumerate(members):
        if kind != "ffn_down":
            yield name, Place(index, len(members), model)
        elif model.experts > 1:  # A layer may then have several.
            yield name, Place(layer_of(name) or 0, model.layers, model)
        else:
            yield name, Place(index, model.layers, model)


def wanted_types(mix: Mix, model: Traits, names: list[str]) -> dict[str, DType]:
    """The type of each quantizable tensor in `names`, before any fallback."""
    types = dict.fromkeys(names, mix.base)
    if DTYPES[mix.base].quantized:
        for kind in _COUNTED_KINDS:
            for name, place in _places(kind, names, model):
                types[name] = _layer_type(mix, kind, place)
        if mix.base != "Q8_0":
            heads = _of_kind("output", names) or _of_kind("token_embd", names)
            types |= dict.fromkeys(heads, "Q6_K")
    return {name: DTYPES[chosen] for name, chosen in types.items()}
