"""What llama.cpp does with byte-level BPE, after llm_tokenizer_bpe in src/llama-vocab.cpp."""

from collections.abc import Iterable
from typing import ClassVar

from ggtools.errors import GGToolsError
from ggtools.formats.header import Header
from ggtools.formats.tokens import CHARACTER_RULES, PREFIX, SPACE
from ggtools.tokenizer.byte_level.alphabet import as_bytes, as_letters
from ggtools.tokenizer.byte_level.pre_tokenizers import PRE_TOKENIZERS
from ggtools.tokenizer.common.runtime import MergeListModel, TokenizerModel, UnknownSplittingError
from ggtools.tokenizer.common.string_index import StringIndex

_NON_JOINER = "\u200c"


class ByteLevelModel(MergeListModel):
    default_ids: ClassVar[dict[str, int]] = {"bos": 11, "eos": 11}

    def __init__(self, header: Header, ids: StringIndex) -> None:
        super().__init__(header, ids)
        self.ignore_merges = self.pre in PRE_TOKENIZERS and PRE_TOKENIZERS[self.pre].ignore_merges

    @property
    def adds_bos_by_default(self) -> bool:
        return self.pre in PRE_TOKENIZERS and PRE_TOKENIZERS[self.pre].adds_bos

    @property
    def deciding_keys(self) -> str:
        return "metaspace.prepend_scheme" if self.prepend_scheme == "first" else "pre"

    def check_known(self) -> None:
        if self.pre in CHARACTER_RULES:
            raise GGToolsError(f"{PREFIX}pre is {self.pre!r}, which ggtools cannot run")
        if self.pre not in PRE_TOKENIZERS:
            raise UnknownSplittingError(
                f"{PREFIX}pre is {self.pre!r}, a pre-tokenizer that ggtools does not know"
            )

    def skips_merging(self, word: str) -> bool:
        return self.ignore_merges

    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        self.check_known()
        if is_first and self.prepend_scheme == "first" and not text.startswith(SPACE):
            text = SPACE + text
        if self.pre == "nemotron-3.5-embed":
            text = text.replace(f"[{_NON_JOINER}", "[").replace(f"<{_NON_JOINER}", "<")
        words = PRE_TOKENIZERS[self.pre].split(text)
        return self.word_ids([as_letters(word.encode(errors="replace")) for word in words])

    def token_bytes(self, token: str) -> bytes:
        return as_bytes(token)

    def byte_spellings(self, byte: int) -> list[str]:
        return [chr(byte)] if chr(byte).isascii() else []


MODELS: dict[str, type[TokenizerModel]] = {"gpt2": ByteLevelModel}
