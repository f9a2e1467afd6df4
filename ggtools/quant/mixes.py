"""llama.cpp's mixes: which type each tensor gets. The rules follow its src/llama-quant.cpp."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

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
    def inner(self) -> bool:
        """In neither the first eighth nor the last."""
        return not self.early and self.i < 7 * self.n // 8

    @property
    def favoured(self) -> bool:
        """The first and last eighth, and every third in between."""
        return not self.inner or (self.i - self.n // 8) % 3 == 2

    @property
    def few_kv_heads(self) -> bool:
        return self.model.heads_per_kv_head >= 4


Choice: TypeAlias = Callable[[Place], str | None]


def _when(condition: Callable[[Place], bool], then: str, otherwise: str | None = None) -> Choice:
    return lambda place: then if condition(place) else otherwise


def _always(name: str) -> Choice:
    return lambda _: name


Part: TypeAlias = Kind | Literal["gate_or_up", "experts"]
Rules: TypeAlias = Mapping[Part, Choice]
"""Where a choice gives None, the mix's base type stays."""

_WIDE_KV: Rules = {"attn_k": _always("Q8_0"), "attn_v": _always("Q8_0")}
_WIDE_ATTENTION: Rules = {**_WIDE_KV, "attn_output": _always("Q5_K")}


@dataclass(frozen=True)
class Mix:
    name: str
    file_type: int
    base: str
    exceptions: Rules = field(default_factory=dict)
    with_8_experts: Rules = field(default_factory=lambda: _WIDE_KV)
    """These replace the exceptions for the same parts."""
    head: str = "Q6_K"
    embedding: str | None = None
    """Unless it is the head too."""

    @property
    def is_iq1_or_iq2(self) -> bool:
        """llama.cpp decides these in a branch of their own, which some general rules miss."""
        return self.base.startswith(("IQ1", "IQ2"))


def _favouring(name: str) -> Rules:
    choice = _when(lambda p: p.favoured, name)
    return {"attn_v": choice, "ffn_down": choice}


def _early_with_imatrix(name: str) -> Rules:
    return {"ffn_down": _when(lambda p: p.early and p.model.has_imatrix, name)}


def _iq1_or_iq2(name: str, file_type: int, base: str, wider: str, output: str) -> Mix:
    """`wider` is for the tensors that suffer most, and `output` for the attention's output."""
    exceptions: Rules = {
        "attn_v": _when(lambda p: p.few_kv_heads or p.model.experts >= 4, "Q4_K", wider),
        "ffn_down": _when(lambda p: p.early, wider),
        "attn_output": _always(output),
    }
    with_8_experts: Rules = {"attn_k": _always("Q4_K"), "attn_output": _always("Q5_K")}
    return Mix(name, file_type, base, exceptions, with_8_experts, head="Q5_K", embedding=wider)


def _with_wide_ends(name: str, mix: Mix) -> Mix:
    """Publishers make these with llama-quantize's options for the embedding and the output."""
    return replace(mix, name=name, head="Q8_0", embedding="Q8_0")


_SHARED_V: Rules = {"attn_v": _when(lambda p: p.few_kv_heads, "Q4_K")}
_IQ4: Rules = {
    "attn_v": _when(lambda p: p.few_kv_heads, "Q5_K"),
    "ffn_down": _when(lambda p: p.early and not p.model.has_imatrix, "Q5_K"),
}
_Q6_K = Mix("q6_k", 18, "Q6_K")
_Q5_K_M = Mix("q5_k_m", 17, "Q5_K", _favouring("Q6_K"))
_Q4_K_M = Mix("q4_k_m", 15, "Q4_K", _favouring("Q6_K"), _WIDE_ATTENTION)
_Q4_K_S = Mix(
    "q4_k_s",
    14,
    "Q4_K",
    {"attn_v": _when(lambda p: p.i < 4, "Q5_K"), "ffn_down": _when(lambda p: p.early, "Q5_K")},
    _WIDE_ATTENTION,
)
_Q3_K_L = Mix(
    "q3_k_l",
    13,
    "Q3_K",
    {"attn_v": _always("Q5_K"), "ffn_down": _always("Q5_K"), "attn_output": _always("Q5_K")},
    {**_WIDE_KV, "attn_output": _always("Q3_K")},
)
_Q3_K_M = Mix(
    "q3_k_m",
    12,
    "Q3_K",
    {
        "attn_v": _when(lambda p: p.i < 2, "Q5_K", "Q4_K"),
        "ffn_down": _when(lambda p: p.i < p.n // 16, "Q5_K", "Q4_K"),
        "attn_output": _always("Q4_K"),
    },
    _WIDE_ATTENTION,
)
_IQ3_M = Mix(
    "iq3_m",
    27,
    "IQ3_S",
    {
        "attn_v": _always("Q4_K"),
        "ffn_down": _when(lambda p: p.early, "Q4_K"),
        "attn_output": _always("Q4_K"),
    },
    {**_WIDE_ATTENTION, "ffn_down": _when(lambda p: p.favoured, "Q4_K")},
)
_IQ3_XS = Mix(
    "iq3_xs",
    22,
    "IQ3_S",
    {
        **_SHARED_V,
        "attn_q": _always("IQ3_XXS"),
        "attn_k": _always("IQ3_XXS"),
        "gate_or_up": _when(lambda p: p.inner, "IQ3_XXS"),
    },
    _WIDE_ATTENTION,
)
# llama-quantize has other rules for this mix without an imatrix, but then refuses to make it.
_IQ3_XXS = Mix(
    "iq3_xxs",
    23,
    "IQ3_XXS",
    {
        **_SHARED_V,
        "attn_q": _always("IQ2_S"),
        "attn_k": _always("IQ2_S"),
        "attn_output": _always("IQ3_S"),
    },
    _WIDE_ATTENTION,
    head="Q5_K",
    embedding="IQ3_S",
)
_Q2_K = Mix(
    "q2_k",
    10,
    "Q2_K",
    {
        "attn_v": _when(lambda p: p.few_kv_heads, "Q4_K", "Q3_K"),
        "ffn_down": _always("Q3_K"),
        "attn_output": _always("Q3_K"),
    },
    _WIDE_ATTENTION,
)
_MIXES = (
    Mix("f32", 0, "F32"),
    Mix("f16", 1, "F16"),
    Mix("bf16", 32, "BF16"),
    Mix("q8_0", 7, "Q8_0", head="Q8_0"),
    _with_wide_ends("q6_k_l", _Q6_K),
    _Q6_K,
    Mix("q5_1", 9, "Q5_1"),
    _with_wide_ends("q5_k_l", _Q5_K_M),
    _Q5_K_M,
    Mix("q5_k_s", 16, "Q5_K"),
    Mix("q5_0", 8, "Q5_0", _early_with_imatrix("Q5_1")),
    Mix("q4_1", 3, "Q4_1"),
    _with_wide_ends("q4_k_l", _Q4_K_M),
    _Q4_K_M,
    _Q4_K_S,
    Mix("q4_0", 2, "Q4_0", _early_with_imatrix("Q4_1")),
    Mix("iq4_nl", 25, "IQ4_NL", _IQ4, _WIDE_ATTENTION),
    Mix("iq4_xs", 30, "IQ4_XS", _IQ4, _WIDE_ATTENTION),
    Mix("mxfp4_moe", 38, "Q8_0", {"experts": _always("MXFP4")}, head="Q8_0"),
    _with_wide_ends("q3_k_xl", _Q3_K_L),
    _Q3_K_L,
    _Q3_K_M,
    _IQ3_M,
    Mix("q3_k_s", 11, "Q3_K", {}, _WIDE_ATTENTION),
    Mix("iq3_s", 26, "IQ3_S", _SHARED_V, _WIDE_ATTENTION),
    _IQ3_XS,
    _IQ3_XXS,
    _with_wide_ends("q2_k_l", _Q2_K),
    _Q2_K,
    Mix("q2_k_s", 21, "Q2_K", {**_SHARED_V, "ffn_down": _when(lambda p: p.early, "Q4_K")}),
    _iq1_or_iq2("iq2_m", 29, "IQ2_S", wider="IQ3_S", output="IQ3_S"),
    _iq1_or_iq2("iq2_s", 28, "IQ2_XS", wider="IQ3_S", output="IQ3_S"),
    _iq1_or_iq2("iq2_xs", 20, "IQ2_XS", wider="Q2_K", output="IQ2_XS"),
    _iq1_or_iq2("iq2_xxs", 19, "IQ2_XXS", wider="Q2_K", output="IQ2_XXS"),
    _iq1_or_iq2("iq1_m", 31, "IQ1_M", wider="Q2_K", output="IQ2_XXS"),
    _iq1_or_iq2("iq1_s", 24, "IQ1_S", wider="Q2_K", output="IQ2_XXS"),
)
MIXES = {mix.name: mix for mix in _MIXES}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **{name: "IQ4_NL" for name in DTYPES if name.startswith("IQ")},
}


def find_mix(name: str) -> Mix:
    key = name.strip().lower()
    if mix := MIXES.get(_ALIASES.get(key, key)):
        return mix
    raise GGToolsError(f"unknown quant type {name!r}; choose from {', '.join(MIXES)}")


def mix_of_file_type(file_type: object) -> Mix | None:
    """A mix with a wider embedding has the file type of the plain one, which is listed later."""
    return next((mix for mix in reversed(_MIXES) if mix.file_type == file_type), None)


def fitting(dtype: DType, columns: int) -> DType:
    """`dtype`, or the type that stands in for it when its blocks do not divide a row."""
    if columns % dtype.block:
        dtype = DTYPES[_FALLBACKS.get(dtype.name, "F16")]
    return F16 if columns % dtype.block else dtype


def _is_in(part: Part, name: str) -> bool:
    role = role_of(name)
    if part == "gate_or_up":
        return role.reads in ("feed_forward", "experts")
    return role.per_expert if part == "experts" else role.kind == part


def _members(part: Part, names: Iterable[str]) -> list[str]:
    members = [name for name in names if _is_in(part, name)]
    return sorted(members, key=lambda name: (layer_of(name) or 0, name))


def _places(mix: Mix, model: Traits, part: Part, names: Iterable[str]) -> dict[str, Place]:
    members = _members(part, names)
    several_to_a_layer = part == "ffn_down" and model.experts > 1 and not mix.is_iq1_or_iq2
    if several_to_a_layer or part == "gate_or_up":
        return {name: Place(layer_of(name) or 0, model.layers, model) for name in members}
    count = model.layers if part == "ffn_down" else len(members)
    return {name: Place(index, count, model) for index, name in enumerate(members)}


def _layer_types(mix: Mix, model: Traits, names: Collection[str]) -> dict[str, str]:
    """Of the tensors that a rule covers."""
    rules = {**mix.exceptions, **mix.with_8_experts} if model.experts == 8 else mix.exceptions
    types = {
        name: choice(place) or mix.base
        for part, choice in rules.items()
        for name, place in _places(mix, model, part, names).items()
    }
    if model.is_70b and not mix.is_iq1_or_iq2:
        for name in _members("attn_v", names):
            if types.get(name, mix.base) in ("Q3_K", "Q4_K"):
                types[name] = "Q5_K"
    return types


def _end_types(mix: Mix, columns: Mapping[str, int]) -> dict[str, str]:
    """Of the embeddings and the head."""
    embeddings = _members("token_embd", columns)
    types = dict.fromkeys(embeddings, mix.embedding or mix.base)
    for name in _members("output", columns) or embeddings:
        # A head that blocks do not divide is always Q8_0, which is what Q6_K falls back to.
        falls_back = mix.head == "Q5_K" and columns[name] % DTYPES[mix.head].block
        types[name] = "Q6_K" if falls_back else mix.head
    return types


def wanted_types(mix: Mix, model: Traits, columns: Mapping[str, int]) -> dict[str, DType]:
    """The type of each quantizable tensor, given its row length, before any fallback."""
    types = dict.fromkeys(columns, mix.base)
    if DTYPES[mix.base].quantized:
        types |= _layer_types(mix, model, columns) | _end_types(mix, columns)
    return {name: DTYPES[chosen] for name, chosen in types.items()}
