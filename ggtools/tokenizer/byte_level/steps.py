"""tokenizer.json's pre-tokenizers, and their structure: what they do, however it is spelled."""

import re
from collections.abc import Sequence

from ggtools.tokenizer.byte_level.pre_tokenizers import (
    CASELESS_CONTRACTIONS,
    DIGIT,
    GPT2,
    LEAD,
    OTHERS,
    PUNCTUATION,
)
from ggtools.tokenizer.common.source import Step

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_TO_BYTES = "(bytes)"
"""In a structure, the place from which patterns see bytes in place of characters."""
_SYNONYMS = {
    "\r": r"\r",
    "\n": r"\n",
    "\t": r"\t",
    CASELESS_CONTRACTIONS: CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)|": f"{CONTRACTIONS}|",
    "'(?:[sSdDmMtT]|[lL][lL]|[vV][eE]|[rR][eE])|": f"{CONTRACTIONS}|",
    "'(?:[sdmt]|ll|ve|re)|": "'s|'t|'re|'ve|'m|'ll|'d|",
    r"\p{N}{1}|": r"\p{N}|",
    # Nothing that follows these could match what they gave back.
    rf"{LEAD}+\p{{L}}": rf"{LEAD}\p{{L}}",
    r"\p{L}++|": r"\p{L}+|",
    rf"{OTHERS}+[\r\n]*": rf"{OTHERS}[\r\n]*",
    r"[\r\n]*+|": r"[\r\n]*|",
    # Both end at the last line end of a run of blanks.
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
    r"[^\s\p{L}\p{N}\r\n]": r"[^\s\p{L}\p{N}]",
}
"""Each spelling that means the same as a usual one."""
_ESCAPED_CHARACTER = r"(?<!\\)\\u(?!00[0-7])([0-9A-Fa-f]{4})"
_CATCH_ALL = r"\\p\{N\}.*\| \?\[\^\\s\\p\{L\}(\\p\{M\})?\\p\{N\}\]\+.*\|\\s\+?$"
"""Finds a pattern that has a branch for every character."""


def split_step(pattern: str, behavior: str = "Isolated") -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def byte_step(*, use_regex: bool, add_prefix_space: bool = False) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


def digits_step(*, individual: bool) -> Step:
    return {"type": "Digits", "individual_digits": individual}


def split_by(*rules: str | Step) -> list[Step]:
    """The steps that split by these patterns or steps in turn, and then spell bytes."""
    is_gpt2 = rules[-1] == GPT2
    splits = rules[:-1] if is_gpt2 else rules
    steps = [split_step(rule) if isinstance(rule, str) else rule for rule in splits]
    return [*steps, byte_step(use_regex=is_gpt2)]


def _usual_spelling(pattern: str) -> str:
    for other, usual in _SYNONYMS.items():
        pattern = pattern.replace(other, usual)
    return re.sub(_ESCAPED_CHARACTER, lambda found: chr(int(found[1], 16)), pattern)


def _split_structure(step: Step) -> str | None:
    stated = step.get("pattern")
    if not isinstance(stated, dict) or not isinstance(stated.get("Regex"), str):
        return None
    pattern = _usual_spelling(stated["Regex"])
    behavior = step.get("behavior")
    if behavior == "Isolated":
        return pattern
    if not step.get("invert"):
        return f"({behavior}){pattern}"
    keeps_all = behavior == "Removed" and re.search(_CATCH_ALL, pattern)
    return pattern if keeps_all else None


def _structure_of(step: Step) -> list[str | None]:
    kind = step.get("type")
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return [GPT2, _TO_BYTES] if step.get("use_regex", True) else [_TO_BYTES]
    if kind == "Digits":
        return [DIGIT if step.get("individual_digits") else f"{DIGIT}+"]
    if kind == "Punctuation":
        patterns = {"Isolated": PUNCTUATION, "Contiguous": f"{PUNCTUATION}+"}
        return [patterns.get(str(step.get("behavior", "Isolated")))]
    return [_split_structure(step) if kind == "Split" else None]


def structure(steps: Sequence[Step]) -> list[str | None]:
    """The patterns by which these steps split, in turn. None stands for any other work."""
    return [pattern for step in steps for pattern in _structure_of(step)]
