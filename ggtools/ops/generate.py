"""`ggtools generate`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ggtools.chat import turns
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.model.parts import softmax
from ggtools.model.run import Run, computing
from ggtools.parallel import thread_count
from ggtools.quant.codec import Floats
from ggtools.runnable import Tokenizer, open_runnable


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


def _whole(name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise GGToolsError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def _checked_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    # Bytes would pass for ids, and sets and mappings have no order of tokens.
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | bytearray | Set | Mapping):
        raise GGToolsError(f"the prompt must be a text or token ids, not {type(prompt).__name__}")
    return [_whole("a token id", index) for index in prompt]


def _check_settings(
    chat: object, temperature: object, seed: object, max_tokens: object, top: object
) -> None:
    if not isinstance(chat, bool | np.bool_):
        raise GGToolsError(f"chat must be True or False, not {chat!r}")
    if not isinstance(temperature, Real) or isinstance(temperature, bool):
        raise GGToolsError(f"temperature must be a number, not {temperature!r}")
    counts = {"max_tokens": max_tokens, "top": top, "seed": 0 if seed is None else seed}
    least = min(_whole(name, value) for name, value in counts.items())
    if not 0 <= float(temperature) < math.inf or least < 0:
        raise GGToolsError("temperature, seed, max tokens and top must not be negative")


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


def generate(
    model: StrPath,
    prompt: str | Sequence[int],
    *,
    chat: bool = False,
    temperature: float = 0.0,
    seed: int | None = None,
    max_tokens: int = 32,
    top: int = 0,
    lora: StrPath | None = None,
    threads: int | None = None,
    on_text: Callable[[str], None] | None = None,
) -> Generation:
    """Continue a text or a list of ids with the verifier's forward pass. Greedy at temperature 0.

    The model's suppressed tokens are never chosen. `on_text` receives the text as it grows.
    """
    _check_settings(chat, temperature, seed, max_tokens, top)
    prompt = _checked_prompt(prompt)
    opened, threads = open_runnable(model, lora), thread_count(threads)
    network, tokenizer = opened.model, opened.tokenizer
    given = _prompt_ids(prompt, chat, tokenizer)
    if not 0 < len(given) <= network.context_length:
        raise GGToolsError(
            f"the prompt has {len(given):,} tokens, but must have 1 to {network.context_length:,}"
        )
    if not all(0 <= index < network.embedding.tensor.rows for index in given):
        raise GGToolsError(f"token ids must be from 0 to {network.embedding.tensor.rows - 1}")

    def text_of(ids: list[int]) -> str | None:
        # Decoded after the prompt's last token, so that a leading space survives.
        if tokenizer is None:
            return None
        return tokenizer.decode(given[-1:] + ids).removeprefix(tokenizer.decode(given[-1:]))

    def describe(logits: Floats, chosen: int) -> Step:
        chances = softmax(logits)
        best = np.argsort(-logits, kind="stable")[:top].tolist() if top else []
        first, *others = (
            Candidate(i, text_of([i]), float(logits[i]), float(chances[i])) for i in (chosen, *best)
        )
        return Step(first, tuple(others))

    ids: list[int] = []
    steps: list[Step] = []
    cache: dict[object, object] = {}
    suppressed = list(tokenizer.suppressed) if tokenizer else []
    random = np.random.default_rng(seed)
    ended_by, text, shown = "max tokens", text_of([]), 0
    with computing():
        while len(ids) < max_tokens:
            if len(given) + len(ids) > network.context_length:
                ended_by = "context"
                break
            fresh = ids[-1:] or given  # The cache holds all that came before.
            run = Run(np.array([fresh]), threads, len(given) + len(ids) - len(fresh), cache)
            logits = network.logits(network.hidden(run)[:, -1:], run)[0, 0]
            if not np.isfinite(logits).all():
                raise GGToolsError("the model's logits are not finite; try `ggtools dump --stats`")
            noise = temperature * random.gumbel(size=len(logits)) if temperature else 0
            scores = logits + noise
            scores[[index for index in suppressed if index < len(scores)]] = -np.inf
            ids.append(int(np.argmax(scores)))
            steps.append(describe(logits, ids[-1]))
            if tokenizer and ids[-1] in tokenizer.stops:
                ended_by = "stop token"
                break
            text = text_of(ids)
            if on_text and text and not text.endswith("\ufffd"):  # Wait for a whole character.
                on_text(text[shown:])
                shown = len(text)
    if on_text and text and text[shown:]:
        on_text(text[shown:])
    return Generation(tuple(given), tuple(ids), text, tuple(steps), ended_by)
