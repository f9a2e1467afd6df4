"""A vocabulary on its way into GGUF keys or out of them, and what each kind must do with it."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ggtools.errors import GGToolsError, listing, needs_recent_runtime
from ggtools.formats.checkpoint import Metadata, Value
from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX, TokenType
from ggtools.tokenizer.common.source import Pieces, SourceTokenizer, Step

NEWER_RULES = (
    "flint",
    "granite-embed-multi-97m",
    "k2-horizon",
    "laguna",
    "minicpm5",
    "mmbert",
    "spark2_5",
    "tekken-num3",
    "ufakzeka",
    "zonos3",
)
"""Of the values of tokenizer.ggml.pre that we write, those that llama.cpp b9222 refuses."""


def _padding(index: int) -> str:
    """The token of an embedding row that has none, as in llama.cpp's conversion/base.py."""
    return f"[PAD{index}]"


class Vocabulary:
    """One token for each row of the embedding, and the keys written so far."""

    def __init__(self, source: SourceTokenizer, rows: int) -> None:
        self.source = source
        self.rows = rows
        self.keys: Metadata = {}
        self.notes = list(source.notes)
        self.differences: list[str] = []
        """The tokenizer's features that llama.cpp lacks."""
        self.space_prefix = False
        """Whether llama.cpp will put a space before each stretch of text."""
        self.lstrip: set[str] = set()
        """The tokens that llama.cpp will let swallow the spaces before them."""
        self._check_rows()
        self.added = {index: token for index, token in source.added.items() if index < rows}
        self.tokens = self._list_tokens()
        self.types = self._list_types()

    def _check_rows(self) -> None:
        """Only special tokens that nothing needs may lie beyond the embedding."""
        source = self.source
        texts = source.texts
        beyond = [index for index in texts if index >= self.rows]
        if not beyond:
            return
        needed = {*source.stops, *source.before, *source.after, source.roles.get("bos")}
        if any(index in needed or not source.is_special(index) for index in beyond):
            raise GGToolsError(
                f"the tokenizer has {max(texts) + 1:,} tokens but the embedding has only "
                f"{self.rows:,} rows, none for {listing(repr(texts[i]) for i in beyond)}. "
                "Call resize_token_embeddings before saving"
            )
        dropped = listing(texts[index] for index in beyond)
        self.notes.append(f"dropped special tokens that have no embedding: {dropped}")

    def _list_tokens(self) -> list[str]:
        texts = self.source.texts
        tokens = [texts.get(index) or _padding(index) for index in range(self.rows)]
        self.check_distinct(tokens)
        return tokens

    def check_distinct(self, tokens: list[str]) -> None:
        if len(set(tokens)) < self.rows:
            twice = [repr(text) for text, count in Counter(tokens).items() if count > 1]
            raise GGToolsError(f"llama.cpp needs each token once, but two ids are {listing(twice)}")

    def _list_types(self) -> np.ndarray:
        types = np.full(self.rows, TokenType.UNUSED, np.int32)
        spelled = [index for index, text in self.source.texts.items() if index < self.rows and text]
        types[spelled] = TokenType.NORMAL
        for index, token in self.added.items():
            types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        return types

    def set(self, key: str, value: Value) -> None:
        self.keys[PREFIX + key] = value

    def set_rule(self, name: str) -> None:
        self.set("pre", name)
        if name in NEWER_RULES:
            self.notes.append(needs_recent_runtime(f"the pre-tokenizer {name}"))

    def role(self, name: str) -> int | None:
        """The token that has a role, if it has an embedding too."""
        index = self.source.roles.get(name, self.rows)
        return index if index < self.rows else None

    def check_merges(self) -> None:
        ids = self.source.ids
        for merge in self.source.pieces.merges:
            if merge.count(" ") != 1 or merge.replace(" ", "") not in ids:
                raise GGToolsError(f"the merge {merge!r} does not make a token of the vocabulary")

    def note_normalizers(self, steps: list[Step]) -> None:
        if steps:
            names = listing(step.get("type") for step in steps)
            self.differences.append(f"the normalizer ({names})")


def unpadded_ids(tokens: list[str], types: list[int]) -> dict[str, int]:
    """A file's tokens, less those that only fill a row."""
    return {
        text: index
        for index, text in enumerate(tokens)
        if types[index] != TokenType.UNUSED or text != _padding(index)
    }


class Restored(NamedTuple):
    pieces: Pieces
    tokens: list[str]
    """As the source spelled them."""
    adds_bos: bool
    """Whether llama.cpp does, where no key says."""
    adds_eos: bool = False
    end_key: str | None = None
    """The key of a token that ends every text, whatever add_eos_token says."""


Writer = Callable[[Vocabulary, str | None], None]
"""Adds a kind's own keys. It is given the tokenizer.ggml.model that the family prefers, if any."""
Reader = Callable[[Header, list[str], list[int]], Restored]
"""The way back, from a file's tokens and their types."""
