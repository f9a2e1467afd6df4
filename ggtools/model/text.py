"""Turns a text's ids into the sequences that a forward pass takes."""

from typing import Protocol

import numpy as np

from ggtools.chat import ChatTemplate

SEQUENCE_LENGTH = 512


class Encoder(Protocol):
    """A source's tokenizer, or a file's."""

    before: list[int]

    @property
    def chat(self) -> ChatTemplate | None: ...

    def encode(self, text: str) -> list[int]: ...


def as_prompts(ids: np.ndarray, before: list[int], body: int) -> np.ndarray:
    """As many whole sequences as there are, each of `before` and then `body` ids."""
    rows = ids[: len(ids) // body * body].reshape(-1, body)
    return np.concatenate([np.tile(np.array(before, np.intp), (len(rows), 1)), rows], axis=1)
