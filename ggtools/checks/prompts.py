"""The token ids on which a source and its files are run, a batch at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ggtools.errors import GGToolsError, file_errors
from ggtools.model.text import SEQUENCE_LENGTH, Encoder, as_prompts

_PROMPT = (
    "The lighthouse keeper wrote down 3 things every night: the wind, the ships, and what he "
    "had cooked. Years later, a historian found that the weather notes were useless but the "
    "recipes were priceless.\n\ndef mean(values):\n    return sum(values) / len(values)\n\n"
    "Paris is the capital of France, and water boils at 100 degrees. "
)
_PASSAGE_CHARACTERS = 20_000
_BATCH_TOKENS = 1024


def passages(text: Path | None) -> Iterator[str]:
    """A text in pieces that end with a word. Without a file, a built-in one, endlessly."""
    if text is None:
        yield from itertools.repeat(_PROMPT)
        return
    with file_errors("read", text), open(text, encoding="utf-8-sig") as stream:
        rest = ""
        try:
            while more := stream.read(_PASSAGE_CHARACTERS):
                cut = more.rfind(" ") if len(more) == _PASSAGE_CHARACTERS else -1
                cut = cut if cut > 0 else len(more)
                yield rest + more[:cut]
                rest = more[cut:]
        except UnicodeDecodeError:
            raise GGToolsError(f"{text} is not UTF-8 text") from None
        yield rest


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
