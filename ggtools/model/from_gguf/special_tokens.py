"""Which tokens llama.cpp treats specially: by a file's keys, and by their spelling alone."""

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
_DEFAULT_IDS = {"gpt2": {"bos": 11, "eos": 11}, "llama": {"bos": 1, "eos": 2}, "gemma4": {}}
_ALWAYS_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


class SpecialTokens:
    def __init__(self, header: Header, model: str, ids: dict[str, int]) -> None:
        self.stated: dict[str, int] = {}
        """Ids by role. One that is out of range counts as unstated."""
        for name in (*_ROLES, *_FORMER_NAMES):
            if (index := header.count(f"{PREFIX}{name}_token_id", len(ids))) < len(ids):
                self.stated[_FORMER_NAMES.get(name, name)] = index
        defaults = {role: i for role, i in _DEFAULT_IDS[model].items() if i < len(ids)}
        guessed = {
            role: ids[text]
            for role, spellings in INFILL_SPELLINGS.items()
            for text in spellings
            if text in ids and role not in self.stated
        }
        self.roles = defaults | guessed | self.stated

        spelled = {ids[text] for text in (*STOP_SPELLINGS, *NEWER_STOP_SPELLINGS) if text in ids}
        spared = {ids[text]: kind for text, kind in never_stops(ids).items()}
        named = {self.roles[r] for r in ("eos", "eot", "eom", *INFILL_STOPS) if r in self.roles}
        self.stops = (spelled | named) - spared.keys()

        self.forced_types = dict.fromkeys([*spelled, *guessed.values()], TokenType.CONTROL)
        """The types that hold whatever the file says."""
        for text in ids.keys() & _ALWAYS_SHOWN:
            self.forced_types[ids[text]] = TokenType.USER_DEFINED
        self.forced_types |= spared
