"""What each of llama.cpp's tokenizer models must do, after src/llama-vocab.cpp."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.tokens import LINE_RULES, PREFIX
from ggtools.tokenizer.common.string_index import StringIndex

PREPEND_SCHEME = PREFIX + "metaspace.prepend_scheme"


class UnknownSplittingError(GGToolsError):
    """llama.cpp may know this pre-tokenizer, but we do not."""


def model_name(header: Header) -> str:
    """tokenizer.ggml.model, joined by "/" to tokenizer.ggml.pre where that changes its kind."""
    model = header.text(PREFIX + "model", "none")
    pre = header.text(PREFIX + "pre", "") if model == "gpt2" else ""
    return f"{model}/{pre}" if pre in LINE_RULES else model


def read_strings(header: Header, key: str) -> Strings:
    """An array of strings, left undecoded."""
    value = header.checkpoint.metadata.get(key)
    return value if isinstance(value, Strings) else Strings.of(header.items(key, "STRING"))


def read_per_token(
    header: Header, key: str, count: int, default: int, *types: str, whole: bool = False
) -> np.ndarray:
    """`whole` keeps the items beyond `count`."""
    if key not in header:
        return np.full(count, default)
    values = header.checkpoint.metadata[key]
    if not isinstance(values, np.ndarray) or values.dtype.name.upper() not in types:
        values = np.array(header.items(key, *types))  # Raises, naming the types.
    if len(values) < count:
        raise header.error(key, f"has {len(values)} items for {count} tokens")
    return values if whole else values[:count]


class TokenizerModel(ABC):
    """One value of tokenizer.ggml.model: it tokenizes the text between special tokens."""

    default_ids: ClassVar[dict[str, int]] = {}
    """The special tokens by role, where no key names them."""
    prepend_schemes: ClassVar[tuple[str, ...]] = ("never", "first")
    """The values of metaspace.prepend_scheme with which it loads."""
    always_adds_bos: ClassVar[bool] = False
    always_ends_with: ClassVar[str | None] = None
    """The role of a token that follows every text, whatever add_eos_token says."""
    adds_eos_by_default: ClassVar[bool] = False
    adds_separator_by_default: ClassVar[bool] = False
    strip_accents = False
    ignore_merges = False
    """Whether a word that is in the vocabulary skips merging."""
    space_prefix: bool | None = None
    """add_space_prefix, or None if the model ignores that key."""
    merges: Strings | None = None
    """None if the model has no list of merges."""

    def __init__(self, header: Header, ids: StringIndex) -> None:
        self.ids = ids
        # These are read for every model, so a wrong type stops the load.
        self.scores = read_per_token(header, PREFIX + "scores", len(ids), 0, "FLOAT32", "INT32")
        self.pre = header.text(PREFIX + "pre", "") or "default"
        self.prepend_scheme = header.text(PREPEND_SCHEME, "never")
        if self.prepend_scheme not in self.prepend_schemes:
            problem = f"is {self.prepend_scheme!r}, which this tokenizer model does not take"
            raise header.error(PREPEND_SCHEME, problem)

    @property
    def adds_bos_by_default(self) -> bool:
        return True

    @property
    @abstractmethod
    def deciding_keys(self) -> str:
        """The keys to check when it gives the wrong ids."""

    def spelling(self, token: str) -> str:
        """How a file must spell an ordinary token of tokenizer.json."""
        return token

    def check_known(self) -> None:  # noqa: B027
        """Raises UnknownSplittingError if `encode` would."""

    @abstractmethod
    def encode(self, text: str, *, is_first: bool) -> Iterable[int]:
        """The ids of a stretch of text. `is_first` if nothing comes before it."""

    @abstractmethod
    def token_bytes(self, token: str) -> bytes:
        """What a normal token prints as."""

    @abstractmethod
    def byte_spellings(self, byte: int) -> list[str]:
        """The tokens that can stand for a byte of an unknown symbol, the best first."""

    def symbol_ids(self, symbols: Iterable[str]) -> Iterator[int]:
        find = self.ids.find
        for symbol in symbols:
            if (index := find(symbol)) is not None:
                yield index
                continue
            for byte in symbol.encode(errors="replace"):
                known = [self.ids[text] for text in self.byte_spellings(byte) if text in self.ids]
                yield from known[:1]


class MergeListModel(TokenizerModel):
    """llm_tokenizer_bpe: a text is split into words, and each is merged by a list of pairs."""

    merges: Strings

    def __init__(self, header: Header, ids: StringIndex) -> None:
        super().__init__(header, ids)
        self.merges = read_strings(header, PREFIX + "merges")

    @cached_property
    def _ranks(self) -> StringIndex:
        return StringIndex(self.merges)

    @abstractmethod
    def skips_merging(self, word: str) -> bool:
        """Whether a word is taken whole if the vocabulary has it."""

    def _rank(self, left: str, right: str) -> int | None:
        return self._ranks.find(f"{left} {right}")

    def word_ids(self, words: list[str]) -> list[int]:
        known: dict[str, list[int]] = {}
        for word in set(words):
            is_whole = self.skips_merging(word) and word in self.ids
            known[word] = list(self.symbol_ids([word] if is_whole else merge(word, self._rank)))
        return [index for word in words for index in known[word]]


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours, lowest rank and then leftmost first, until none has a rank."""
    symbols = list(word)
    end = len(word)
    following = list(range(1, end + 1))
    preceding = list(range(-1, end - 1))
    queue: list[tuple[float, int, str, str]] = []

    def offer(left: int) -> None:
        if left >= 0 and following[left] < end:
            pair = symbols[left], symbols[following[left]]
            if (order := rank(*pair)) is not None:
                heapq.heappush(queue, (order, left, *pair))

    for left in range(end):
        offer(left)
    while queue:
        _, left, first, second = heapq.heappop(queue)
        right = following[left]
        if right == end or (symbols[left], symbols[right]) != (first, second):
            continue  # One of the two has been merged since.
        symbols[left] = first + second
        symbols[right] = ""
        following[left] = following[right]
        if following[left] < end:
            preceding[following[left]] = left
        offer(preceding[left])
        offer(left)
    return [symbol for symbol in symbols if symbol]
