"""Which tokens llama.cpp treats specially: by a file's keys, and by their spelling alone.

After llama_vocab::impl::load, in src/llama-vocab.cpp.
"""

from collections.abc import Mapping

from ggtools.formats.header import Header
from ggtools.formats.tokens import (
    INFILL_SPELLINGS,
    INFILL_STOPS,
    NEWER_STOP_SPELLINGS,
    PREFIX,
    STOP_SPELLINGS,
    TokenType,
    never_stops,
)

_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask", *INFILL_SPELLINGS)
_FORMER_NAMES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_STOP_ROLES = ("eos", "eot", "eom", *INFILL_STOPS)
_ALWAYS_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
_WITHOUT_DEFAULT_BOS = ("chatglm-bpe", "glm4", "glm5", "inkling2")
_STOPS_OF_RULE = {"flint": ("<|user|>", "<|observation|>")}


def _stated_roles(header: Header, count: int) -> dict[str, int]:
    """An id that is out of range counts as unstated."""
    stated = {}
    for name in (*_ROLES, *_FORMER_NAMES):
        index = header.count(f"{PREFIX}{name}_token_id", count)
        if index < count:
            stated[_FORMER_NAMES.get(name, name)] = index
    return stated


def _guessed_roles(ids: Mapping[str, int], stated: dict[str, int]) -> dict[str, int]:
    return {
        role: ids[text]
        for role, spellings in INFILL_SPELLINGS.items()
        for text in spellings
        if role not in stated and text in ids
    }


class SpecialTokens:
    def __init__(
        self, header: Header, ids: Mapping[str, int], default_ids: dict[str, int], pre: str
    ) -> None:
        """`pre` is tokenizer.ggml.pre."""
        self.stated = _stated_roles(header, len(ids))
        """Ids by role, as the keys give them."""
        defaults = {role: index for role, index in default_ids.items() if index < len(ids)}
        if pre in _WITHOUT_DEFAULT_BOS:
            defaults.pop("bos", None)
        guessed = _guessed_roles(ids, self.stated)
        self.roles = defaults | guessed | self.stated

        spellings = (*STOP_SPELLINGS, *NEWER_STOP_SPELLINGS, *_STOPS_OF_RULE.get(pre, ()))
        spelled = {ids[text] for text in spellings if text in ids}
        named = {self.roles[role] for role in _STOP_ROLES if role in self.roles}
        spared = {ids[text]: token_type for text, token_type in never_stops(ids).items()}
        self.stops = (spelled | named) - spared.keys()

        hidden = dict.fromkeys([*spelled, *guessed.values()], TokenType.CONTROL)
        shown = {ids[text]: TokenType.USER_DEFINED for text in _ALWAYS_SHOWN if text in ids}
        self.forced_types = hidden | shown | spared
        """The types that hold whatever the file says."""
