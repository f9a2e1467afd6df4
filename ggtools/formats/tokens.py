"""GGUF's tokenizer keys: token types, and the spellings to which llama.cpp gives a meaning."""

import re
from enum import IntEnum

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SPACE = "\u2581"
"""SentencePiece's stand-in for a space."""


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CUT_OUT = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
"""The types of token that llama.cpp cuts out of a text whole."""

STOP_SPELLINGS = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<turn|>", "<|tool_response>", "<|endoftext|>", "<|end_of_text|>",
    "</s>", "<eos>", "<EOT>", "_<EOT>", "<end_of_utterance>",
)  # fmt: skip
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
"""The only keys by which a file can name other stop tokens."""


def template_key(name: str) -> str:
    """The key that holds the chat template of this name."""
    return TEMPLATE if name == "default" else f"{TEMPLATE}.{re.sub('[^A-Za-z0-9]', '_', name)}"


def spelled_stops(ids: dict[str, int]) -> list[int]:
    """The tokens that end generation in llama.cpp by their text alone."""
    stops = {text: ids[text] for text in STOP_SPELLINGS if text in ids}
    if "<|return|>" in stops and "<|call|>" in stops:
        stops.pop("<|end|>", None)  # In gpt-oss's format it ends a message, not a turn.
    if "<|tool_response>" in stops:
        stops.pop("</s>", None)  # In Gemma 4 it is HTML.
    return list(stops.values())
