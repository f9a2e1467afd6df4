"""Finds strings in a GGUF array without decoding it.

A short text needs a few hundred of a vocabulary's tokens and merges. Decoding them all into a
dict would take far longer than tokenizing it.

The array holds each string as its length in 8 bytes, then its bytes:

    | 02 00 00 00 00 00 00 00 | h i | 05 00 00 00 00 00 00 00 | t h e r e |
                                ^ start                         ^ start
"""

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ggtools.formats.checkpoint import Strings, to_bytes, to_text

_WORD = 8
_MASK = (1 << 64) - 1
_SEARCH_COST = 8
"""One search takes about as long as decoding this many strings into a dict."""


def _words(data: bytes) -> np.ndarray:
    """The 64-bit number that starts at each byte."""
    return np.ndarray((max(len(data) - _WORD + 1, 0),), "<u8", data, strides=(1,))


def _hash(head: Any, tail: Any, length: Any) -> Any:
    """Of a string's first and last 8 bytes. Takes ints or arrays; the high bits are the best."""
    mixed = (head + length) * 0x9E3779B97F4A7C15 & _MASK
    return (mixed ^ (mixed >> 32) ^ tail) * 0xBF58476D1CE4E5B9 & _MASK


def _spans(strings: Strings) -> tuple[np.ndarray, np.ndarray]:
    """Where each string starts, and its length."""
    words = _words(strings.encoded)
    is_zero = np.frombuffer(strings.encoded, np.uint8) == 0
    # A string starts where its length's high zeros end.
    starts = np.flatnonzero(is_zero[_WORD - 1 : -1] > is_zero[_WORD:]) + _WORD
    lengths = words[starts - _WORD].view(np.int64)
    is_length = (lengths >> 32) == 0
    starts = starts[is_length]
    lengths = lengths[is_length]
    follow_on = np.array_equal(starts - _WORD, np.append(0, starts + lengths)[:-1])
    if follow_on and len(starts) == len(strings):
        return starts, lengths
    # Some string is empty or holds zeros of its own.
    lengths = np.array([len(to_bytes(text)) for text in strings], np.int64)
    return np.cumsum(lengths + _WORD) - lengths, lengths


class StringIndex(Mapping[str, int]):
    """Each string's first position in an array."""

    def __init__(self, strings: Strings) -> None:
        self.strings = strings
        self._starts, self.lengths = _spans(strings)
        self._position_bits = len(strings).bit_length()
        self._entries = self._sorted_entries()
        self._known: dict[str, int | None] = {}
        self._knows_all = False

    def _sorted_entries(self) -> np.ndarray:
        """For each string, its hash in the high bits and its position in the low ones."""
        words = _words(self.strings.encoded)
        tails = self._starts + self.lengths - _WORD  # A short string's reaches into its length.
        heads = np.minimum(self._starts, tails)
        entries: np.ndarray = _hash(words[heads], words[tails], self.lengths.view(np.uint64))
        entries >>= self._position_bits
        entries <<= self._position_bits
        entries |= np.arange(len(entries), dtype=np.uint64)
        entries.sort()
        return entries

    def _bytes_at(self, position: int) -> bytes:
        start = self._starts.item(position)
        return self.strings.encoded[start : start + self.lengths.item(position)]

    def text_at(self, position: int) -> str:
        return to_text(self._bytes_at(position))

    def find(self, text: str) -> int | None:
        """A string's position. Once searches have cost as much as a dict would, it builds one."""
        if self._knows_all or text in self._known:
            return self._known.get(text)
        position = self._known[text] = self._search(text)
        if len(self._known) * _SEARCH_COST > len(self):
            last_first = reversed(list(enumerate(self.strings)))
            self._known = {each: place for place, each in last_first}
            self._knows_all = True
        return position

    def _search(self, text: str) -> int | None:
        try:
            raw = text.encode("utf-8", "surrogateescape")
        except UnicodeEncodeError:
            return None
        stored = len(raw).to_bytes(_WORD, "little") + raw
        tail = stored[-_WORD:]
        head = raw[:_WORD] if len(raw) >= _WORD else tail
        hashed = _hash(int.from_bytes(head, "little"), int.from_bytes(tail, "little"), len(raw))
        step = 1 << self._position_bits
        least: int = hashed - hashed % step
        entries = self._entries.data
        for entry in entries[bisect.bisect_left(entries, least) :]:
            if entry >= least + step:
                break
            if self._bytes_at(entry - least) == raw:
                return entry - least
        return None

    def has_duplicates(self) -> bool:
        hashes = self._entries >> self._position_bits
        twins = np.flatnonzero(hashes[1:] == hashes[:-1])
        entries = {*self._entries[twins].tolist(), *self._entries[twins + 1].tolist()}
        suspects = [self._bytes_at(entry % (1 << self._position_bits)) for entry in entries]
        return len(set(suspects)) < len(suspects)

    def __getitem__(self, text: str) -> int:
        if (position := self.find(text)) is None:
            raise KeyError(text)
        return position

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and self.find(text) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    def __len__(self) -> int:
        return len(self.strings)
