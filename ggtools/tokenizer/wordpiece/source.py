"""What transformers does with WordPiece, after models/bert/tokenization_bert.py."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.common.source import (
    Correction,
    Pieces,
    SourceTokenizer,
    Step,
    class_name,
    substrings,
)

CONTINUATION = "##"
PRE_TOKENIZER = {"type": "BertPreTokenizer"}
_SPECIAL_TOKENS = ("unk", "sep", "pad", "cls", "mask")
_SYLLABLES = range(0xAC00, 0xD7A4, 588)
"""Korean's, in runs that start with the same letter."""
_FIRST_JAMO = 0x1100


def normalizer(lowercase: bool, strip_accents: bool | None, splits_chinese: bool = True) -> Step:
    return {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": splits_chinese,
        "strip_accents": strip_accents,
        "lowercase": lowercase,
    }


def _normalizer_of_class(config: Settings) -> Step:
    strips = config.flag("strip_accents") if config.has("strip_accents") else None
    splits_chinese = config.flag("tokenize_chinese_chars", True)
    return normalizer(config.flag("do_lower_case", True), strips, splits_chinese)


@dataclass
class WordPieces(Pieces):
    longest_word: int = 100
    """A longer one is unknown."""

    kind = "wordpiece"
    ignores_spaces = True

    @property
    def _rules(self) -> Step:
        return self.normalizers[-1] if self.normalizers else {}

    @property
    def lowercases(self) -> bool:
        return bool(self._rules.get("lowercase"))

    @property
    def strips_accents(self) -> bool:
        stated = self._rules.get("strip_accents")
        return self.lowercases if stated is None else bool(stated)

    def lowercased(self) -> Pieces | None:
        if self.lowercases:
            return self
        rules = self._rules | {"lowercase": True, "strip_accents": self.strips_accents}
        return replace(self, normalizers=[*self.normalizers[:-1], rules])

    def model_json(self, ids: dict[str, int], unknown: str | None) -> dict[str, Any]:
        return {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": self.longest_word,
            "vocab": ids,
        }

    def decoder_json(self) -> Step:
        return {"type": "WordPiece", "prefix": CONTINUATION, "cleanup": True}

    def usable_tokens(self, texts: Sequence[str]) -> set[str]:
        forms = {form for text in texts for form in (text, unicodedata.normalize("NFD", text))}
        forms |= {"".join(c for c in form if unicodedata.category(c) != "Mn") for form in forms}
        parts = {part for form in forms for part in substrings(form) | substrings(form.lower())}
        return parts | {CONTINUATION + part for part in parts} | {str(self.unknown)}

    def within_reach(self, tokenizer: SourceTokenizer, space_prefix: bool) -> Pieces:
        """llama.cpp drops every mark, and keeps only the first letter of a Korean syllable."""

        def replacing(pattern: str, content: str) -> Step:
            return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

        steps = [replacing("[\v\f\x85]", " ")]
        if self.strips_accents:
            for index, first in enumerate(_SYLLABLES):
                syllables = f"[{chr(first)}-{chr(first + _SYLLABLES.step - 1)}]"
                steps.append(replacing(syllables, chr(_FIRST_JAMO + index)))
            steps += [{"type": "NFD"}, replacing(r"\p{M}", "")]
        steps.append(normalizer(self.lowercases, strip_accents=False))
        return replace(self, normalizers=steps, longest_word=1 << 30)

    def corrected(self, config: Settings, classes: TokenizerClasses) -> Correction | None:
        if class_name(config, classes) != "berttokenizer":
            return None
        steps = [_normalizer_of_class(config)]
        if self.normalizers == steps and self.pre_tokenizers == [PRE_TOKENIZER]:
            return None
        rebuilt = replace(self, normalizers=steps, pre_tokenizers=[PRE_TOKENIZER])
        return Correction(rebuilt, "tokenizer_config.json")


def from_vocab_file(text: str, config: Settings) -> Pieces:
    """vocab.txt leaves all the rules to the tokenizer's class."""
    name = config.word("tokenizer_class", "berttokenizer")
    if not name.startswith("berttokenizer"):
        raise config.error("tokenizer_class", "whose rules are unknown; add a tokenizer.json")
    ids = {token: index for index, token in enumerate(text.removesuffix("\n").split("\n"))}
    named = {}
    for role in _SPECIAL_TOKENS:
        stated = config.values.get(f"{role}_token") or f"[{role.upper()}]"
        named[role] = str(stated.get("content") if isinstance(stated, dict) else stated)
        if named[role] not in ids:
            raise GGToolsError(f"vocab.txt lacks the {role} token, {named[role]!r}")
    marks = {role: [named[role], ids[named[role]]] for role in ("cls", "sep")}
    return WordPieces(
        ids,
        normalizers=[_normalizer_of_class(config)],
        pre_tokenizers=[PRE_TOKENIZER],
        post_processors=[{"type": "BertProcessing", **marks}],
        added=[{"id": ids[each], "content": each, "special": True} for each in named.values()],
        unknown=named["unk"],
    )
