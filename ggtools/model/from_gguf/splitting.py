"""How llama.cpp splits a text into words, for each name of a pre-tokenizer that we know."""

from dataclasses import dataclass

from ggtools.errors import GGToolsError
from ggtools.formats.tokens import NOT_LOWER, NOT_UPPER

_APOSTROPHES = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CLASSIC = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(letters: str, digits: str) -> str:
    return rf"{_APOSTROPHES}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(ending: str, digits: str) -> str:
    words = f"{_LEAD}{NOT_LOWER}*{NOT_UPPER}+{ending}|{_LEAD}{NOT_LOWER}+{NOT_UPPER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary skips merging. These rules also add BOS by default."""

    def split(self, text: str) -> list[str]:
        import regex  # `dump` looks up a file's rule, but never splits a text.

        words = [text]
        for pattern in self.patterns:
            words = [part for word in words for part in regex.split(f"({pattern})", word) if part]
        return words


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
RULES = {
    name: rule
    for names, rule in {
        "default": Rule((r"[\p{P}\$\+<=>\^~\|]+", _CLASSIC, r"\p{N}+", "[0-9][0-9][0-9]")),
        "gpt-2 phi-2 exaone4 mpt olmo jais": Rule((_CLASSIC,)),
        "smollm starcoder refact command-r codeshell exaone": Rule((_ONE, _CLASSIC)),
        "llama-bpe llama3 llama-v3 falcon3": Rule((_words(r"\p{L}", _THREE),), True),
        "dbrx smaug-bpe": Rule((_words(r"\p{L}", _THREE),)),
        "qwen2 deepseek-r1-qwen stablelm2": Rule((_words(r"\p{L}", _ONE),)),
        "qwen35": Rule((_words(r"\p{L}\p{M}", _ONE),)),
        "tekken pixtral": Rule((_cased_words("", _ONE),), True),
        "gpt-4o llama4": Rule((_cased_words(_APOSTROPHES + "?", _THREE),)),
        "deepseek-v3": Rule((
            _THREE,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _BLANKS,
        )),
    }.items()
    for name in names.split()
}  # fmt: skip


class UnknownSplittingError(GGToolsError):
    """llama.cpp may know this pre-tokenizer, but we do not."""
