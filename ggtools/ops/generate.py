"""`ggtools generate`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ggtools.arguments import Text, public
from ggtools.chat import turns
from ggtools.display import reprs
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.model.parts import softmax
from ggtools.model.run import Run, computing
from ggtools.ops.sources import open_runnable
from ggtools.parallel import thread_count
from ggtools.quant.codec import Floats
from ggtools.runnable import Runnable, Tokenizer


@dataclass(frozen=True)
class Candidate:
    id: int
    text: str | None
    logit: float
    probability: float
    """At temperature 1."""


@dataclass(frozen=True)
class Step:
    chosen: Candidate
    top: tuple[Candidate, ...]


@dataclass(frozen=True)
class Generation:
    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]
    """The new ones, with the stop token if one came."""
    text: str | None
    """None for a model without a tokenizer."""
    steps: tuple[Step, ...]
    ended_by: str
    """"stop token", "max tokens" or "context"."""

    __repr__ = reprs.generation


def _prompt_ids(prompt: str | Sequence[int], chat: bool, tokenizer: Tokenizer | None) -> list[int]:
    if not isinstance(prompt, str):
        if chat:
            raise GGToolsError("--chat needs a text, not ids")
        return list(prompt)
    if tokenizer is None:
        raise GGToolsError("the model has no tokenizer; give the prompt as token ids, with --ids")
    if not chat:
        return tokenizer.before + tokenizer.encode(prompt)
    if tokenizer.chat is None:
        raise GGToolsError("the model has no chat template, so --chat cannot be used")
    return tokenizer.encode(tokenizer.chat.render(turns(prompt)))


def _check_prompt(ids: Sequence[int], opened: Runnable) -> None:
    context = opened.model.context_length
    if not 0 < len(ids) <= context:
        raise GGToolsError(f"the prompt has {len(ids):,} tokens, but must have 1 to {context:,}")
    vocabulary = opened.model.embedding.tensor.rows
    if not all(0 <= index < vocabulary for index in ids):
        raise GGToolsError(f"token ids must be from 0 to {vocabulary - 1}")


class _Continuation:
    """A prompt, and the tokens that have been chosen after it."""

    def __init__(self, opened: Runnable, prompt_ids: list[int], threads: int) -> None:
        self.network = opened.model
        self.tokenizer = opened.tokenizer
        self.prompt_ids = prompt_ids
        self.ids: list[int] = []
        self._threads = threads
        self._cache: dict[object, object] = {}

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.ids)

    def next_logits(self) -> Floats:
        fresh = self.ids[-1:] or self.prompt_ids  # The cache holds all that came before.
        run = Run(np.array([fresh]), self._threads, len(self) - len(fresh), self._cache)
        logits: Floats = self.network.logits(self.network.hidden(run)[:, -1:], run)[0, 0]
        if not np.isfinite(logits).all():
            raise GGToolsError("the model's logits are not finite; try `ggtools dump --stats`")
        return logits

    def choose(self, logits: Floats, temperature: float, random: np.random.Generator) -> int:
        """The largest logit after Gumbel noise is a sample of their softmax."""
        noise = temperature * random.gumbel(size=len(logits)) if temperature else 0
        scores = logits + noise
        suppressed = self.tokenizer.suppressed if self.tokenizer else ()
        scores[[index for index in suppressed if index < len(scores)]] = -np.inf
        return int(np.argmax(scores))

    def text_of(self, ids: list[int]) -> str | None:
        """Decoded after the prompt's last token, so that a leading space survives."""
        if self.tokenizer is None:
            return None
        last = self.prompt_ids[-1:]
        return self.tokenizer.decode(last + ids).removeprefix(self.tokenizer.decode(last))

    def describe(self, logits: Floats, chosen: int, top: int) -> Step:
        chances = softmax(logits)

        def candidate(index: int) -> Candidate:
            text = self.text_of([index])
            return Candidate(index, text, float(logits[index]), float(chances[index]))

        best = np.argsort(-logits, kind="stable")[:top].tolist() if top else []
        return Step(candidate(chosen), tuple(map(candidate, best)))


@public
def generate(
    model: StrPath,
    prompt: Text | Sequence[int],
    *,
    chat: bool = False,
    temperature: float = 0.0,
    seed: int | None = None,
    max_tokens: int = 32,
    top: int = 0,
    lora: StrPath | None = None,
    family: str | None = None,
    threads: int | None = None,
    on_text: Callable[[str], None] | None = None,
) -> Generation:
    """Continue a prompt with the verifier's forward pass: a smoke test, not a serving engine.

    The model's suppressed tokens are never chosen.

    Args:
        model: A model folder, a hub id or a GGUF file.
        prompt: A text, or token ids.
        chat: Put the text in the model's chat template, as a user's message.
        temperature: Above 0, tokens are sampled. At 0 the likeliest is taken.
        seed: Makes sampling repeatable.
        max_tokens: The most tokens to add.
        top: How many of the likeliest tokens to record at each step.
        lora: A PEFT adapter to merge into the source first: a folder or a hub id.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.
        threads: How many threads work. By default, one for each core that the process may use.
        on_text: Called with each new piece of the text.

    Returns:
        The new `text` and `ids`, the `prompt_ids`, `steps` with each choice's logit and
        probability, and what it was `ended_by`.

    Example:
        >>> result = ggtools.generate("samples/tiny-llama", [3, 17, 5, 9], max_tokens=4)
        >>> len(result.ids), result.ended_by
        (4, 'max tokens')
    """
    if not 0 <= temperature < math.inf or min(max_tokens, top, seed or 0) < 0:
        raise GGToolsError("temperature, seed, max tokens and top must not be negative")
    threads = thread_count(threads)
    opened = open_runnable(model, lora, family)
    prompt_ids = _prompt_ids(prompt, chat, opened.tokenizer)
    _check_prompt(prompt_ids, opened)

    continuation = _Continuation(opened, prompt_ids, threads)
    random = np.random.default_rng(seed)
    steps: list[Step] = []
    text = continuation.text_of([])
    shown = 0
    ended_by = "max tokens"
    with computing():
        while len(steps) < max_tokens:
            if len(continuation) > opened.model.context_length:
                ended_by = "context"
                break
            logits = continuation.next_logits()
            chosen = continuation.choose(logits, temperature, random)
            continuation.ids.append(chosen)
            steps.append(continuation.describe(logits, chosen, top))
            if opened.tokenizer and chosen in opened.tokenizer.stops:
                ended_by = "stop token"
                break
            text = continuation.text_of(continuation.ids)
            if on_text and text and not text.endswith("\ufffd"):  # Wait for a whole character.
                on_text(text[shown:])
                shown = len(text)
    if on_text and text and text[shown:]:
        on_text(text[shown:])
    return Generation(tuple(prompt_ids), tuple(continuation.ids), text, tuple(steps), ended_by)
