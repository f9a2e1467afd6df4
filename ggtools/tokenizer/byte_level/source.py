"""What transformers does with byte-level BPE.

Some of its classes rebuild the rules of tokenizer.json: see tokenization_utils_tokenizers.py.
GPT2Tokenizer is not followed. Many models that name it were trained, under transformers 4, with
the rules in their tokenizer.json.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggtools.formats.tokens import NOT_LOWER, NOT_UPPER
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.common.source import (
    Correction,
    Pieces,
    SourceTokenizer,
    Step,
    class_name,
    is_heeded,
    substrings,
)

# PRETOKENIZE_REGEX in models/qwen2/tokenization_qwen2.py and models/qwen3_5/.
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN_CLASSES = {"qwen2tokenizer": QWEN2_SPLIT, "qwen3_5tokenizer": QWEN35_SPLIT}
_LEAST_TEKKEN_TOKENS = 100_000


def cased_split(suffix: str, digits: str) -> str:
    """A pattern that starts a new word at a capital."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    words = f"{lead}{_UPPER}*{_LOWER}+{suffix}|{lead}{_UPPER}+{_LOWER}*{suffix}"
    return words + f"|{digits}" + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


TEKKEN_SPLIT = cased_split("", r"\p{N}")


def split_step(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_step(*, use_regex: bool, add_prefix_space: bool = False) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


class ByteLevelPieces(Pieces):
    kind = "byte_level"

    def model_json(self, ids: dict[str, int], unknown: str | None) -> dict[str, Any]:
        return {
            "type": "BPE",
            "unk_token": unknown,
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": self.ignore_merges,
            "vocab": ids,
            "merges": self.merges,
        }

    def decoder_json(self) -> Step:
        return byte_step(use_regex=True)

    def usable_tokens(self, texts: Sequence[str]) -> set[str]:
        from tokenizers.pre_tokenizers import ByteLevel

        as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
        usable = set(ByteLevel.alphabet())
        for text in texts:
            spelled, _ = as_bytes.pre_tokenize_str(text)[0]
            usable |= substrings(spelled)
        return usable

    def within_reach(self, tokenizer: SourceTokenizer, space_prefix: bool) -> Pieces:
        rules = json.dumps(self.pre_tokenizers)
        for exact, rough in ((_UPPER, NOT_LOWER), (_LOWER, NOT_UPPER)):
            rules = rules.replace(json.dumps(exact)[1:-1], json.dumps(rough)[1:-1])
        return replace(self, normalizers=[], pre_tokenizers=json.loads(rules))

    def corrected(self, config: Settings, classes: TokenizerClasses) -> Correction | None:
        if classes.fix_mistral_regex and self._is_tekken_with_llamas_pattern(config):
            steps = [split_step(TEKKEN_SPLIT), *self.pre_tokenizers[1:]]
            fixed = replace(self, pre_tokenizers=steps)
            return Correction(fixed, "transformers' fix_mistral_regex")
        name = class_name(config, classes)
        if name not in _QWEN_CLASSES or not is_heeded(name, classes):
            return None
        if self._pattern == _QWEN_CLASSES[name] or not self._is_qwens(config):
            return None
        return Correction(self.with_qwens_rules(name), "transformers' class for Qwen")

    def overridden(self, config: Settings, classes: TokenizerClasses) -> Pieces | None:
        name = classes.imposed.lower()
        if name in _QWEN_CLASSES and self._pattern != _QWEN_CLASSES[name]:
            return self.with_qwens_rules(name)
        return None

    def with_qwens_rules(self, name: str) -> Pieces:
        """As the Qwen class of this name builds them."""
        steps = [split_step(_QWEN_CLASSES[name]), byte_step(use_regex=False)]
        normalizers = [{"type": "NFC"}]
        return replace(self, normalizers=normalizers, pre_tokenizers=steps, ignore_merges=False)

    @property
    def _pattern(self) -> object:
        pattern = self.pre_tokenizers[0].get("pattern") if self.pre_tokenizers else None
        return pattern.get("Regex") if isinstance(pattern, dict) else None

    def _is_qwens(self, config: Settings) -> bool:
        """One that is Qwen's neither by its class nor by its pattern is the author's own."""
        return config.word("tokenizer_class", "").startswith("qwen") or self._pattern == QWEN2_SPLIT

    def _is_tekken_with_llamas_pattern(self, config: Settings) -> bool:
        """Mistral Small 3.1's fault. transformers warns of it, and mends it only on request."""
        if self._pattern != LLAMA3_SPLIT:
            return False
        # A vocabulary that was really made with Llama 3's pattern has tokens of several digits.
        single_digits = len(self.ids) > _LEAST_TEKKEN_TOKENS and "00" not in self.ids
        has_markers = any(entry.get("content") == "[INST]" for entry in self.added)
        return config.flag("fix_mistral_regex", single_digits or has_markers)


def from_vocab_and_merges(
    ids: dict[str, int], merges_file: str, config: Settings, classes: TokenizerClasses
) -> Pieces:
    """vocab.json and merges.txt leave the splitting rule to the tokenizer's class."""
    lines = merges_file.split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    pieces = ByteLevelPieces(ids, merges)
    name = config.word("tokenizer_class", classes.default.lower())
    if name.startswith("gpt2"):  # models/gpt2/tokenization_gpt2.py
        step = byte_step(use_regex=True, add_prefix_space=config.flag("add_prefix_space"))
        return replace(pieces, pre_tokenizers=[step])
    if name.startswith("qwen3_5"):
        return pieces.with_qwens_rules("qwen3_5tokenizer")
    if name.startswith(("qwen2", "qwen3")):
        return pieces.with_qwens_rules("qwen2tokenizer")
    raise config.error("tokenizer_class", "whose splitting rule is unknown; add a tokenizer.json")
