"""What llama.cpp does with Unigram, after llm_tokenizer_ugm in src/llama-vocab.cpp."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from ggtools.formats.header import Header
from ggtools.formats.tokens import CHARSMAP, PREFIX, SPACE, TokenType
from ggtools.tokenizer.common.runtime import TokenizerModel, read_per_token
from ggtools.tokenizer.common.string_index import StringIndex

_UNKNOWN_PENALTY = 10
_MATCHED = (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED)


class _CharacterMap:
    """SentencePiece's table: a double-array trie of byte sequences, and then their replacements."""

    def __init__(self, header: Header) -> None:
        self._header = header
        data = read_per_token(header, CHARSMAP, 0, 0, "UINT8", "INT8", whole=True).tobytes()
        size = int.from_bytes(data[:4], "little")
        if data and size + 4 >= len(data):
            raise header.error(CHARSMAP, "is cut short")
        self._nodes = np.frombuffer(data[4 : 4 + size // 4 * 4], "<u4")
        self._replacements = data[4 + size :]

    def _node(self, index: int) -> int:
        if index >= len(self._nodes):
            raise self._header.error(CHARSMAP, "points outside itself")
        return int(self._nodes[index])

    def _base(self, index: int) -> int:
        node = self._node(index)
        return (node >> 10) << ((node & 1 << 9) >> 6)

    def _longest(self, text: bytes, start: int) -> tuple[bytes, int]:
        """The replacement of the longest sequence that has one, and where that ends."""
        found = text[start : start + 1], start + 1
        index = self._base(0)
        for place in range(start, len(text)):
            index ^= text[place]
            node = self._node(index)
            if not text[place] or node & 0x800000FF != text[place]:
                break
            index ^= self._base(index)
            if node >> 8 & 1:
                offset = self._node(index) & 0x7FFFFFFF
                end = self._replacements.find(0, offset)
                found = self._replacements[offset:end], place + 1
        return found

    def apply(self, text: str) -> str:
        if not len(self._nodes):
            return text
        data = text.encode(errors="replace")
        out = bytearray()
        place = 0
        while place < len(data):
            replacement, place = self._longest(data, place)
            out += replacement
        return out.decode(errors="replace")


class UnigramModel(TokenizerModel):
    default_ids: ClassVar[dict[str, int]] = {"eos": 1, "unknown": 2}
    adds_eos_by_default = True

    def __init__(self, header: Header, ids: StringIndex) -> None:
        super().__init__(header, ids)
        self._map = _CharacterMap(header)
        self._composes = header.flag(PREFIX + "normalizer.nfc", False)
        self._adds_space = header.flag(PREFIX + "add_space_prefix", False)
        self._merges_spaces = header.flag(PREFIX + "remove_extra_whitespaces", False)
        self._unknown = header.count(PREFIX + "unknown_token_id", self.default_ids["unknown"])
        key = PREFIX + "token_type"
        self._types = read_per_token(header, key, len(ids), TokenType.NORMAL, "INT32")
        lowest = self.scores[self._types == TokenType.NORMAL].min(initial=0)
        self._unknown_score = float(lowest) - _UNKNOWN_PENALTY
        self._longest = int(ids.lengths.max(initial=1))

    @property
    def adds_bos_by_default(self) -> bool:
        return False

    @property
    def deciding_keys(self) -> str:
        return "scores, precompiled_charsmap, add_space_prefix, remove_extra_whitespaces"

    def _normalized(self, text: str) -> str:
        text = self._map.apply(unicodedata.normalize("NFC", text) if self._composes else text)
        if self._merges_spaces:
            return "".join(SPACE + word for word in text.split(" ") if word)
        if self._adds_space:
            text = re.sub("(?=[^ ])", " ", text, count=1)
        return text.replace(" ", SPACE)

    def _match(self, piece: str) -> tuple[int, float] | None:
        index = self.ids.find(piece)
        if index is not None and self._types[index] in _MATCHED:
            is_free = self._types[index] == TokenType.USER_DEFINED
            return index, 0.0 if is_free else float(self.scores[index])
        return (self._unknown, self._unknown_score) if len(piece) == 1 else None

    def _word_ids(self, word: str) -> list[int]:
        """Viterbi. For each end: the best total, its last token, and where that starts."""
        best = [(0.0, 0, 0)] + [(-math.inf, 0, 0)] * len(word)
        for start in range(len(word)):
            for end in range(start + 1, min(start + self._longest, len(word)) + 1):
                match = self._match(word[start:end])
                if match and best[start][0] + match[1] > best[end][0]:
                    best[end] = best[start][0] + match[1], match[0], start
        ids: list[int] = []
        end = len(word)
        while end:
            _, index, end = best[end]
            if index != self._unknown or ids[-1:] != [index]:
                ids.append(index)
        return ids[::-1]

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        """Word by word, since SentencePiece's pieces have a space only at their start."""
        words = re.findall(f"{SPACE}*[^{SPACE}]+|{SPACE}+", self._normalized(text))
        known = {word: self._word_ids(word) for word in set(words)}
        return [index for word in words for index in known[word]]

    def token_bytes(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode(errors="replace")

    def byte_spellings(self, byte: int) -> list[str]:
        return []


MODELS: dict[str, type[TokenizerModel]] = {"t5": UnigramModel}
