"""The token ids on which a source and its files are run, a batch at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.model import corpus
from ggtools.model.text import SEQUENCE_LENGTH, Encoder, as_prompts

_PROMPT = (
    "The lighthouse keeper wrote down 3 things every night: the wind, the ships, and what he "
    "had cooked. Years later, a historian found that the weather notes were useless but the "
    "recipes were priceless.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Paris is the capital of France, and water boils at 100 degrees. "
)
_BATCH_TOKENS = 1024


def passages(text: Path | None, tokenizer: Encoder | None) -> Iterator[str]:
    """Without a file, a built-in text, endlessly."""
    return itertools.repeat(_PROMPT) if text is None else corpus.passages(text, tokenizer)


def batches(
    tokenizer: Encoder, texts: Iterable[str], count: int, context: int
) -> Iterator[np.ndarray]:
    """Up to `count` ids from the start, in equal sequences that begin as prompts do."""
    ids = itertools.chain.from_iterable(map(tokenizer.encode, texts))
    length = min(SEQUENCE_LENGTH, context, count)
    first = list(itertools.islice(ids, max(length - len(tokenizer.before), 1)))
    if not first:
        raise GGToolsError("the text is empty")
    body = len(first)
    length = body + len(tokenizer.before)
    wanted = itertools.islice(itertools.chain(first, ids), max(count // length, 1) * body)
    while len(batch := list(itertools.islice(wanted, _BATCH_TOKENS // length * body))) >= body:
        yield as_prompts(np.array(batch), tokenizer.before, body)[:, -context:]


def random_batch(vocabulary: int, count: int, context: int) -> np.ndarray:
    """For a model without a tokenizer."""
    length = min(count, context, _BATCH_TOKENS)
    return np.random.default_rng(0).integers(vocabulary, size=(1, length))
