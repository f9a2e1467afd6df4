"""What transformers does with byte-level BPE.

Some of its classes rebuild the rules of tokenizer.json: see tokenization_utils_tokenizers.py.
GPT2Tokenizer is not followed. Many models that name it were trained, under transformers 4, with
the rules in their tokenizer.json.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.byte_level.alphabet import as_letters
from ggtools.tokenizer.byte_level.splitting import (
    LLAMA3_SPLIT,
    QWEN2_SPLIT,
    QWEN35_SPLIT,
    TEKKEN_SPLIT,
    candidates,
)
from ggtools.tokenizer.byte_level.steps import (
    byte_step,
    digits_step,
    split_by,
    split_step,
    structure,
)
from ggtools.tokenizer.common.source import (
    Correction,
    Pieces,
    SourceTokenizer,
    Step,
    class_name,
    is_heeded,
    substrings,
)

_QWEN_CLASSES = {"qwen2tokenizer": QWEN2_SPLIT, "qwen3_5tokenizer": QWEN35_SPLIT}
_LEAST_TEKKEN_TOKENS = 100_000
_NFC: Step = {"type": "NFC"}


class _ClassRules(NamedTuple):
    """What a class puts before GPT-2's ByteLevel step, in models/NAME/tokenization_NAME.py."""

    normalizers: list[Step]
    splits: list[Step]


_GPT2_CLASSES = {
    "gpt2tokenizer": _ClassRules([], []),
    "gptneoxtokenizer": _ClassRules([_NFC], []),
    "coheretokenizer": _ClassRules([_NFC], [digits_step(individual=True)]),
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
        usable = set(as_letters(bytes(range(256))))
        for text in texts:
            usable |= substrings(as_letters(text.encode(errors="replace")))
        return usable

    def within_reach(self, tokenizer: SourceTokenizer, space_prefix: bool) -> Pieces:
        known = candidates(self)
        steps = known[0].steps_in_llama_cpp if known and known[0].lacks else self.pre_tokenizers
        return replace(self, normalizers=[], pre_tokenizers=steps)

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
        name = class_name(config, classes)
        if name in ("gptneoxtokenizer", "coheretokenizer"):
            rebuilt = self.with_gpt2s_rules(name, config)
            return (
                rebuilt
                if structure(rebuilt.pre_tokenizers) != structure(self.pre_tokenizers)
                else None
            )
        return None

    def with_gpt2s_rules(self, name: str, config: Settings) -> Pieces:
        """As one of the classes that keep GPT-2's pattern builds them."""
        rules = _GPT2_CLASSES[name]
        last = byte_step(use_regex=True, add_prefix_space=config.flag("add_prefix_space"))
        return replace(self, normalizers=rules.normalizers, pre_tokenizers=[*rules.splits, last])

    def with_qwens_rules(self, name: str) -> Pieces:
        """As the Qwen class of this name builds them."""
        steps = split_by(_QWEN_CLASSES[name])
        return replace(self, normalizers=[_NFC], pre_tokenizers=steps, ignore_merges=False)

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
    if (plain := name.removesuffix("fast")) in _GPT2_CLASSES:
        return pieces.with_gpt2s_rules(plain, config)
    if name.startswith("qwen3_5"):
        return pieces.with_qwens_rules("qwen3_5tokenizer")
    if name.startswith(("qwen2", "qwen3")):
        return pieces.with_qwens_rules("qwen2tokenizer")
    raise config.error("tokenizer_class", "whose splitting rule is unknown; add a tokenizer.json")
