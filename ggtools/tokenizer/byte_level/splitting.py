"""Names a tokenizer's splitting rule for llama.cpp, by its structure alone.

The names are those of llama_vocab::impl::load, in src/llama-vocab.cpp. The patterns are spelled
as in tokenizer.json.
"""

from typing import NamedTuple

from ggtools.tokenizer.byte_level.source import (
    LLAMA3_SPLIT,
    QWEN2_SPLIT,
    QWEN35_SPLIT,
    TEKKEN_SPLIT,
    byte_step,
    cased_split,
    split_step,
)
from ggtools.tokenizer.common.source import Pieces, Step

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPELLED_OUT = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
)


class Splitting(NamedTuple):
    names: tuple[str, ...]
    """We write the first. Other converters write the rest."""
    patterns: tuple[str, ...]
    ignore_merges: bool = False
    approximate: bool = False
    """Whether llama.cpp tells upper from lower case only in ASCII."""
    drops_ignore_merges: bool = False
    """Whether its tokenizers all set that flag, and llama.cpp runs them all without it."""

    def steps(self) -> list[Step]:
        if self.patterns == (_GPT2,):
            return [byte_step(use_regex=True)]
        return [*map(split_step, self.patterns), byte_step(use_regex=False)]


SPLITTINGS = (
    Splitting(
        ("gpt-2", "phi-2", "exaone4", "mpt", "olmo", "jais", "roberta-bpe", "modern-bert"), (_GPT2,)
    ),
    Splitting(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"), (_DIGIT, _GPT2)
    ),
    Splitting(("llama-bpe", "llama3", "llama-v3", "falcon3"), (LLAMA3_SPLIT,), ignore_merges=True),
    Splitting(("dbrx", "smaug-bpe"), (LLAMA3_SPLIT,)),
    Splitting(("qwen2", "deepseek-r1-qwen", "stablelm2"), (QWEN2_SPLIT,)),
    Splitting(("qwen35",), (QWEN35_SPLIT,)),
    Splitting(("tekken", "pixtral"), (TEKKEN_SPLIT,), ignore_merges=True, approximate=True),
    Splitting(
        ("gpt-4o", "llama4"),
        (cased_split(f"{_CONTRACTIONS}?", r"\p{N}{1,3}"),),
        approximate=True,
        drops_ignore_merges=True,
    ),
    Splitting(("deepseek-v3",), _DEEPSEEK),
)
BY_NAME = {name: splitting for splitting in SPLITTINGS for name in splitting.names}


def _pattern(step: Step, is_last: bool) -> str | None:
    """The one pattern by which a step splits, in one spelling."""
    if step.get("type") == "Digits" and step.get("individual_digits"):
        return _DIGIT
    pattern = step.get("pattern")
    behavior = step.get("behavior")
    # Keeping only the matches is the same as isolating them, for patterns that match everything.
    keeps_matches = behavior == "Removed" and step.get("invert") and is_last
    isolates = behavior == "Isolated" or keeps_matches
    if step.get("type") != "Split" or not isolates or not isinstance(pattern, dict):
        return None
    text = str(pattern.get("Regex"))
    return text.replace(_SPELLED_OUT, _CONTRACTIONS).replace("\r", r"\r").replace("\n", r"\n")


def candidates(pieces: Pieces) -> list[Splitting]:
    """The rules of llama.cpp that split as this tokenizer does."""
    *splits, last = pieces.pre_tokenizers or [{}]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space"):
        return []
    own = [_GPT2] if last.get("use_regex", True) else []
    patterns = [_pattern(step, step is splits[-1] and not own) for step in splits] + own
    return [each for each in SPLITTINGS if list(each.patterns) == patterns]
