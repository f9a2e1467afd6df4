"""Ollama's built-in renderers (model/renderers), each of which stands for one chat template.

A template is recognised by the prompts that it gives, not by its name or its text, so a
reformatted one is, and a fine-tune's changed one is not. The digests are of the prompts that
Ollama 0.24 gives, and the tests work them out again.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ggtools.formats.ollama import samples
from ggtools.formats.ollama.samples import Request

Prompter: TypeAlias = Callable[[Request], str | None]

# Go's spelling of the values in the samples, and Python's.
_SPELLINGS = {r"\u003c": "<", r"\u003e": ">", r"\u0026": "&", "[1,2]": "[1, 2]", "true": "True"}


@dataclass(frozen=True)
class Renderer:
    name: str
    parser: str
    chat_digest: str
    whole_digest: str
    difference: str | None = None


RENDERERS = (
    Renderer("gemma4-small", "gemma4", "f4f4305d411532bc", "5109e129044f00bc"),
    Renderer("gemma4-large", "gemma4", "0743c494b5846288", "2b74fcffde0f17ab"),
    Renderer("nemotron-3-nano", "nemotron-3-nano", "046e31d503f846db", "69d61241cb21154c"),
    Renderer(
        "qwen3.5",
        "qwen3.5",
        "30c1292ed25bf152",
        "824c2e77fd2d24ca",
        "Ollama's qwen3.5 renderer differs from the template in how it spells the JSON of tools, "
        "and with thinking off it writes no empty <think> block before a call in the history",
    ),
)

IMPOSED = {
    "gemma4": "gemma4",
    "laguna": "laguna",
    "nemotron_h": "nemotron-3-nano",
    "nemotron_h_moe": "nemotron-3-nano",
    "nemotron_h_omni": "nemotron-3-nano",
}
"""By architecture, the parser that server/create.go sets, with its renderer, over any TEMPLATE."""


def _prompts(prompter: Prompter, scripts: Iterable[str], tools: int, think: bool) -> str:
    whole = (opening + script for script in scripts for opening in ("", "s "))
    return "\0".join(str(prompter(samples.request(script, tools, think))) for script in whole)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def chat_digest(prompter: Prompter) -> str:
    """Of conversations without tools, whatever their white space."""
    text = "".join(_prompts(prompter, samples.CHATS, 0, think) for think in (True, False))
    return _digest(re.sub(r"\s", "", text))


def whole_digest(prompter: Prompter) -> str:
    """Of conversations of every kind, however they spell JSON."""
    chats = samples.CHATS + samples.THOUGHTS
    modes = itertools.product((0, 2), (True, False))
    text = "".join(_prompts(prompter, chats, tools, think) for tools, think in modes)
    text += _prompts(prompter, samples.TOOL_USES + samples.THOUGHTFUL_TOOL_USES, 2, True)
    for go, python in _SPELLINGS.items():
        text = text.replace(go, python)
    return _digest(text)
