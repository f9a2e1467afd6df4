"""Token ids to calibrate on."""

import re
from importlib import resources

import numpy as np

from ggtools.chat import turns
from ggtools.errors import GGToolsError
from ggtools.model.corpus import render_chat
from ggtools.model.text import Encoder, as_prompts

_TURN = re.compile(r"^@(?:user|assistant) ", re.MULTILINE)
_CHARACTERS_PER_TOKEN = 6
_FEWEST_TOKENS = 32


def _conversation(passage: str, tokenizer: Encoder) -> str:
    contents = [content.strip() for content in _TURN.split(passage)[1:]]
    if tokenizer.chat:
        try:
            return render_chat(turns(*contents), tokenizer)
        except GGToolsError:
            pass  # A template that needs more than plain turns must not stop calibration.
    return "\n".join(f"{'QA'[i % 2]}: {content}" for i, content in enumerate(contents))


def built_in_text(tokenizer: Encoder) -> str:
    """Prose, code, mathematics and several languages, and chat turns in the model's template."""
    passages = resources.files(__package__).joinpath("text.txt").read_text("utf-8").split("\n\n")
    return "\n\n".join(_conversation(p, tokenizer) if _TURN.match(p) else p for p in passages)


def tokenize(tokenizer: Encoder, text: str, most: int) -> np.ndarray:
    """The text's ids. Of a text much longer than `most` tokens, only evenly spaced passages."""
    passage = 4096
    wanted = 2 * most * _CHARACTERS_PER_TOKEN
    step = max(len(text) * passage // wanted, passage)
    text = "".join(text[start : start + passage] for start in range(0, len(text), step))
    ids = np.array(tokenizer.encode(text), np.intp)
    if len(ids) < _FEWEST_TOKENS:
        raise GGToolsError(
            f"the calibration text has {len(ids)} tokens, but needs at least {_FEWEST_TOKENS}"
        )
    return ids


def spread(ids: np.ndarray, before: list[int], count: int, length: int, excerpt: int) -> np.ndarray:
    """Sequences of `length`, `count` ids in all, made of excerpts from all over the text."""
    length = min(length, count, len(ids))
    body = max(length - len(before), 1)
    needed = max(min(count // length, len(ids) // body), 1) * body
    excerpt = min(excerpt, body)
    starts = np.linspace(0, len(ids) - excerpt, -(-needed // excerpt)).astype(int)
    excerpts = ids[np.add.outer(starts, np.arange(excerpt)).ravel()[:needed]]
    return as_prompts(excerpts, before, body)
