"""The tokens that merging their own letters does not give. Only they need ignore_merges.

All tokens are merged at once, as rows of ids. The tokenizers library would do it one by one, but
needs 200 MB to load a large vocabulary.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain, repeat

import numpy as np

from ggtools.tokenizer.common.source import Pieces

_ABSENT = -1
_BATCH = 10_000


def _look_up(ids: dict[str, int], texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(ids.get, texts, repeat(_ABSENT)), np.int64)


class _Merges:
    """Finds the merge of two ids."""

    def __init__(self, pieces: Pieces) -> None:
        ids = pieces.ids
        self.count = len(pieces.merges)
        starts = range(0, self.count, _BATCH)
        halves = (" ".join(pieces.merges[start : start + _BATCH]).split(" ") for start in starts)
        pairs = _look_up(ids, chain.from_iterable(halves)).reshape(-1, 2)
        self.made = _look_up(ids, (merge.replace(" ", "") for merge in pieces.merges))
        """By rank."""
        keys, ranks = np.unique(self._key(pairs[:, 0], pairs[:, 1]), return_index=True)
        # A last entry, so that every search lands somewhere.
        self._keys = np.append(keys, np.iinfo(np.int64).max)
        self._ranks = np.append(ranks, self.count)

    @staticmethod
    def _key(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        keys: np.ndarray = (left << 32) + right
        return keys

    def ranks(self, rows: np.ndarray) -> np.ndarray:
        """For each two neighbours in each row. `count` where they have no merge."""
        keys = self._key(rows[:, :-1], rows[:, 1:])
        distinct, where = np.unique(keys, return_inverse=True)  # Sorted keys are found faster.
        places = np.searchsorted(self._keys, distinct)
        ranks = np.where(self._keys[places] == distinct, self._ranks[places], self.count)
        return ranks[where].reshape(keys.shape)

    def apply_best(self, rows: np.ndarray) -> np.ndarray:
        """The rows that have a merge, each one id shorter."""
        ranks = self.ranks(rows)
        best = ranks.min(axis=1)
        merges = best < self.count
        rows = rows[merges]
        places = ranks[merges].argmin(axis=1)[:, None]
        columns = np.arange(rows.shape[1] - 1)
        merged: np.ndarray = np.where(columns < places, rows[:, :-1], rows[:, 1:])
        np.put_along_axis(merged, places, self.made[best[merges], None], axis=1)
        return merged


def unmergeable_words(pieces: Pieces, added: Collection[str]) -> list[str]:
    """Every merge must be two tokens with a space between them."""
    ids = pieces.ids
    by_length = defaultdict(list)
    for word in ids:
        if len(word) > 1 and word not in added:
            by_length[len(word)].append(word)
    merges = _Merges(pieces)
    longest = max(by_length, default=1)
    rows = np.empty((0, longest), np.int64)
    for length in range(longest, 1, -1):
        joining = _look_up(ids, "".join(by_length[length])).reshape(-1, length)
        rows = merges.apply_best(np.concatenate([rows, joining]))
    whole = set(rows[:, 0].tolist())
    words = (word for group in by_length.values() for word in group if ids[word] not in whole)
    return sorted(words, key=ids.__getitem__)
