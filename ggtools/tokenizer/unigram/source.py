"""What transformers does with Unigram, as in models/xlm_roberta/tokenization_xlm_roberta.py."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.tokens import SPACE
from ggtools.source.settings import Settings
from ggtools.tokenizer.common.source import Pieces, SourceTokenizer, Step, substrings

METASPACE: Step = {
    "type": "Metaspace",
    "replacement": SPACE,
    "prepend_scheme": "always",
    "split": True,
}
WORDS = {"type": "WhitespaceSplit"}
NFC = {"type": "NFC"}


@dataclass
class UnigramPieces(Pieces):
    scores: list[float] = field(default_factory=list)
    """By id. Added tokens may lie beyond them."""

    kind = "unigram"
    ignores_spaces = True

    @property
    def steps_fit_json(self) -> bool:
        return False  # The table of characters has a key of its own, and is large.

    @property
    def character_maps(self) -> list[Step]:
        return [step for step in self.normalizers if step.get("type") == "Precompiled"]

    @property
    def composition(self) -> list[Step]:
        """NFC, if it comes first, as it does in llama.cpp."""
        return [step for step in self.normalizers[:1] if step == NFC]

    def model_json(self, ids: dict[str, int], unknown: str | None) -> dict[str, Any]:
        tokens = sorted(ids, key=ids.__getitem__)
        known = len(self.scores)
        return {
            "type": "Unigram",
            "unk_id": None if unknown is None else tokens.index(unknown),
            "vocab": [[t, self.scores[ids[t]] if ids[t] < known else 0.0] for t in tokens],
            "byte_fallback": False,
        }

    def decoder_json(self) -> Step:
        return METASPACE

    def usable_tokens(self, texts: Sequence[str]) -> set[str]:
        words = (word for text in texts for word in unicodedata.normalize("NFKC", text).split())
        return {part for word in words for part in substrings(SPACE + word)} | {str(self.unknown)}

    def within_reach(self, tokenizer: SourceTokenizer, space_prefix: bool) -> Pieces:
        spaces: Step = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed"}
        steps: list[Step] = [spaces | {"invert": False}, METASPACE]
        normalizers = self.composition + self.character_maps
        return replace(self, normalizers=normalizers, pre_tokenizers=steps)


def from_model(model: Settings) -> UnigramPieces:
    """The vocabulary of tokenizer.json's "model"."""
    entries = model.items("vocab", list)
    try:
        ids = {text: index for index, (text, _) in enumerate(entries)}
        scores = [float(score) for _, score in entries]
    except (TypeError, ValueError, OverflowError):
        ids = {}
    if set(map(type, ids)) != {str}:
        raise GGToolsError("tokenizer.json: the vocabulary must be pairs of a token and a score")
    if (unknown := model.count("unk_id", least=0)) >= len(entries):
        raise model.error("unk_id", "which is not a token")
    return UnigramPieces(ids, unknown=entries[unknown][0], scores=scores)
