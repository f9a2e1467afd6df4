"""Runs a language model on a short passage, twice over, to see that it works at all.

The first reading shows whether it knows a language. The second shows whether attention works:
any working model of some size copies what it has just read, whatever it was trained on.
"""

import math
from dataclasses import dataclass

import numpy as np

from ggtools.checks.agreement import log_softmax
from ggtools.checks.alone.chat import Chat
from ggtools.checks.alone.report import Examination
from ggtools.formats.checkpoint import Checkpoint
from ggtools.model.network import Model
from ggtools.model.run import Run
from ggtools.parallel import Progress
from ggtools.roles import layer_of
from ggtools.tokenizer.runtime import RuntimeTokenizer

_PASSAGE = (
    "Once upon a time, there was a little girl who lived in a small house near the sea. Every "
    "morning she walked to school with her brother, and every evening she came home to feed seven "
    "white ducks. One day she found a green key under the old bridge."
)
_POSITIONS_AT_ONCE = 64
_SHARE_OF_CHANCE = 0.1
"""Guessing gives the vocabulary's size. Small models at under two bits stay below this share."""
_WORST_COPYING = 10.0
"""From three bits up, models of 124M parameters and more give 1 to 2."""
_FEWEST_BITS_TO_COPY = 3
_FEWEST_PARAMETERS_TO_COPY = 100_000_000


@dataclass(frozen=True)
class _Reading:
    first: float
    again: float | None
    """None if the context is too short for it."""


@dataclass(frozen=True)
class _Reader:
    model: Model
    tokenizer: RuntimeTokenizer
    threads: int
    progress: Progress | None

    def _losses(self, ids: np.ndarray, start: int) -> np.ndarray:
        """Of the ids from `start` on."""
        run = Run(ids[None], self.threads)
        x = self.model.embed(run)
        for index, layer in enumerate(self.model.layers):
            x = layer(x, run)
            if self.progress:
                self.progress("running layers", index + 1, len(self.model.layers))
        losses = []
        for first in range(start, len(ids), _POSITIONS_AT_ONCE):
            places = np.arange(first, min(first + _POSITIONS_AT_ONCE, len(ids)))
            logits = self.model.logits(x[0, places - 1], run.of_tokens(places - 1))
            losses += [-log_softmax(row)[i] for row, i in zip(logits, ids[places], strict=True)]
        return np.array(losses, float)

    def read(self, opening: list[int]) -> _Reading | None:
        """None if the context has no room for the passage after these ids."""
        once = opening + self.tokenizer.encode(_PASSAGE)
        twice = once + self.tokenizer.encode(" " + _PASSAGE)
        if not len(opening) + 1 < len(once) <= self.model.context_length:
            return None
        fits_twice = len(twice) <= self.model.context_length
        start = len(opening) + 1  # Nothing foretells the passage's first word.
        losses = self._losses(np.array(twice if fits_twice else once), start)
        first, again = np.split(losses, [len(once) - start])
        return _Reading(_perplexity(first), _perplexity(again[1:]) if fits_twice else None)


def _perplexity(losses: np.ndarray) -> float:
    return float(np.exp(losses.mean()))


def _must_copy(file: Checkpoint) -> bool:
    bits = [each.dtype.bits for name, each in file.tensors.items() if layer_of(name) is not None]
    is_large = file.parameters >= _FEWEST_PARAMETERS_TO_COPY
    return is_large and min(bits, default=0) >= _FEWEST_BITS_TO_COPY


def _problem(reading: _Reading, file: Checkpoint, vocabulary: int) -> str | None:
    if math.isnan(reading.first):
        return "the logits are not finite"
    if reading.first > _SHARE_OF_CHANCE * vocabulary:
        return (
            f"the perplexity on simple English is {reading.first:.4g}, and guessing would give "
            f"{vocabulary:,}: the model is broken or untrained, unless it is not meant for text"
        )
    if reading.again and not reading.again <= _WORST_COPYING and _must_copy(file):
        return (
            f"the perplexity on a passage that the model has just read is {reading.again:.3g}, "
            "where a working one has under 3. Wrong RoPE settings do that, and so do query and "
            "key rows in the wrong order"
        )
    return None


def _as_reply(tokenizer: RuntimeTokenizer, chat: Chat | None) -> list[int] | None:
    if chat is None or chat.before_reply is None:
        return None
    ids = tokenizer.encode(chat.before_reply)
    return ids if ids[:1] == tokenizer.before else tokenizer.before + ids


def check_perplexity(
    model: Model,
    tokenizer: RuntimeTokenizer,
    chat: Chat | None,
    exam: Examination,
    threads: int,
    progress: Progress | None,
) -> None:
    file = tokenizer.header.checkpoint
    reader = _Reader(model, tokenizer, threads, progress)
    if (reading := reader.read(tokenizer.before)) is None:
        exam.unchecked.append("perplexity, as the passage for it does not fit the context")
        return
    problem = _problem(reading, file, len(tokenizer.ids))
    # A heavily tuned model may make sense only inside a chat.
    opening = _as_reply(tokenizer, chat) if problem else None
    in_chat = reader.read(opening) if opening else None
    if in_chat and not _problem(in_chat, file, len(tokenizer.ids)):
        reading = in_chat
        problem = None
    exam.perplexity = reading.first
    if problem:
        exam.fault(problem, exam.mend.repair(), exam.mend.convert(file))
    else:
        exam.passed.append(f"perplexity ({reading.first:.1f})")
