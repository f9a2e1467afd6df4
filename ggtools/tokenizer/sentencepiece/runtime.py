"""What llama.cpp does with SentencePiece vocabularies, after src/llama-vocab.cpp."""

import re
from collections.abc import Iterable
from typing import ClassVar

from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX, SPACE
from ggtools.tokenizer.common.runtime import MergeListModel, TokenizerModel, merge
from ggtools.tokenizer.common.string_index import StringIndex


class _EscapedSpaces(TokenizerModel):
    """Tokens are plain text with SPACE for a space, and bytes are spelled <0x0A>."""

    @property
    def deciding_keys(self) -> str:
        return "scores, add_space_prefix"

    def token_bytes(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode(errors="replace")

    def byte_spellings(self, byte: int) -> list[str]:
        spelled = f"<0x{byte:02X}>"
        return [spelled, chr(byte)] if chr(byte).isascii() else [spelled]

    def escaped(self, text: str, *, is_first: bool) -> str:
        """A stretch of text as it is merged, with its leading space if it gets one."""
        text = text.replace(" ", SPACE)
        if self.space_prefix is not None:
            gets_space = self.space_prefix
        else:
            gets_space = is_first and self.prepend_scheme == "first" and not text.startswith(SPACE)
        return SPACE + text if gets_space else text


class ScoredModel(_EscapedSpaces):
    """llm_tokenizer_spm: any two symbols that spell a token merge, the best-scoring first."""

    default_ids: ClassVar[dict[str, int]] = {"bos": 1, "eos": 2}
    prepend_schemes = ("never", "first", "always")  # It ignores them all.

    def __init__(self, header: Header, ids: StringIndex) -> None:
        super().__init__(header, ids)
        self.space_prefix = header.flag(PREFIX + "add_space_prefix", True)

    def _rank(self, left: str, right: str) -> float | None:
        index = self.ids.find(left + right)
        return None if index is None else -self.scores.item(index)

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        return self.symbol_ids(merge(self.escaped(text, is_first=is_first), self._rank))


class LineModel(_EscapedSpaces, MergeListModel):
    """LLAMA_VOCAB_PRE_TYPE_SARVAM_MOE: each line is merged by a list, as if it were a word."""

    default_ids: ClassVar[dict[str, int]] = {"bos": 11, "eos": 11}

    @property
    def adds_bos_by_default(self) -> bool:
        return False

    @property
    def deciding_keys(self) -> str:
        return "metaspace.prepend_scheme" if self.prepend_scheme == "first" else "merges"

    def skips_merging(self, word: str) -> bool:
        return False

    def words(self, text: str) -> list[str]:
        return re.findall(r"[^\n]+|\n+", text)

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        return self.word_ids(self.words(self.escaped(text, is_first=is_first)))


class _WholeLineEnds(LineModel):
    def skips_merging(self, word: str) -> bool:
        return word.startswith("\n")


class Gemma4Rule(_WholeLineEnds):
    """LLAMA_VOCAB_PRE_TYPE_GEMMA4."""

    always_adds_bos = True


class Gemma4Model(Gemma4Rule):
    default_ids: ClassVar[dict[str, int]] = {}


class MetaspaceModel(_WholeLineEnds):
    """LLAMA_VOCAB_PRE_TYPE_MMBERT: each line starts with a space, and each space starts a word."""

    def words(self, text: str) -> list[str]:
        spaced = re.sub(f"(?m)^(?=[^\n{SPACE}])", SPACE, text)
        return re.findall(f"{SPACE}[^\n{SPACE}]*|\n+", spaced)


MODELS: dict[str, type[TokenizerModel]] = {
    "llama": ScoredModel,
    "gemma4": Gemma4Model,
    "gpt2/gemma4": Gemma4Rule,
    "gpt2/granite-embed-multi-311m": Gemma4Rule,
    "gpt2/sarvam-moe": LineModel,
    "gpt2/domyn-small": LineModel,
    "gpt2/mmbert": MetaspaceModel,
}
