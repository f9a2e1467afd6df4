"""What llama.cpp does with WordPiece, after llm_tokenizer_wpm in src/llama-vocab.cpp."""

import unicodedata
from collections.abc import Iterable
from typing import ClassVar

from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX, SPACE
from ggtools.tokenizer.common.runtime import TokenizerModel
from ggtools.tokenizer.common.string_index import StringIndex

_CHINESE = (
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F),
    (0x2B920, 0x2CEAF),
    (0xF900, 0xFAFF),
    (0x2F800, 0x2FA1F),
)


def _stands_alone(letter: str, category: str) -> bool:
    code = ord(letter)
    if category == "P" or (category == "S" and letter.isascii()):
        return True
    return any(first <= code <= last for first, last in _CHINESE)


class WordPieceModel(TokenizerModel):
    default_ids: ClassVar[dict[str, int]] = {"bos": 101, "unknown": 100, "seperator": 102}
    always_adds_bos = True
    always_ends_with = "seperator"
    adds_separator_by_default = True

    def __init__(self, header: Header, ids: StringIndex) -> None:
        super().__init__(header, ids)
        self.lowercase = header.flag(PREFIX + "normalizer.lowercase", True)
        self.strip_accents = header.flag(PREFIX + "normalizer.strip_accents", self.lowercase)
        self.unknown = header.count(PREFIX + "unknown_token_id", self.default_ids["unknown"])
        self._longest = int(ids.lengths.max(initial=0))

    @property
    def deciding_keys(self) -> str:
        return "normalizer.lowercase, normalizer.strip_accents"

    def spelling(self, token: str) -> str:
        return token[2:] if token.startswith("##") and token != "##" else SPACE + token

    def _prepared(self, letter: str) -> str:
        """Spaces part the words."""
        if self.strip_accents:  # unicode_cpts_normalize_nfd keeps only the first code point.
            letter = unicodedata.normalize("NFD", letter)[0]
        category = unicodedata.category(letter)[0]
        if category == "Z" or letter in "\t\n\v\f\r\x85":
            return " "
        if category == "C" or letter == "\ufffd" or (self.strip_accents and category == "M"):
            return ""
        cased = letter.lower()[0] if self.lowercase else letter
        return f" {cased} " if _stands_alone(letter, category) else cased

    def _word_ids(self, word: str) -> list[int]:
        ids = []
        while word:
            for end in range(min(len(word), self._longest), 0, -1):
                if (index := self.ids.find(word[:end])) is not None:
                    break
            else:
                return [self.unknown]
            ids.append(index)
            word = word[end:]
        return ids

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        words = text.translate({ord(each): self._prepared(each) for each in set(text)}).split()
        known = {word: self._word_ids(SPACE + word) for word in set(words)}
        return [index for word in words for index in known[word]]

    def token_bytes(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode(errors="replace")

    def byte_spellings(self, byte: int) -> list[str]:
        return []


MODELS: dict[str, type[TokenizerModel]] = {"bert": WordPieceModel}
