"""GGUF's tokenizer keys: token types, and the spellings to which llama.cpp gives a meaning."""

import re
from collections.abc import Mapping
from enum import IntEnum

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SUPPRESSED = PREFIX + "suppress_tokens"
TYPE_COUNT = PREFIX + "token_type_count"
CHARSMAP = PREFIX + "precompiled_charsmap"
SPACE = "\u2581"
"""SentencePiece's stand-in for a space."""
LINE_RULES = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small", "mmbert")
"""The values of tokenizer.ggml.pre with which the model "gpt2" has SentencePiece's spelling."""
CHARACTER_RULES = ("whitespace", "soprano")
"""Those with which it merges plain characters, and has no token for a byte."""


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


CUT_OUT = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
"""The types of token that llama.cpp cuts out of a text whole."""

# The spellings are those of llama_vocab::impl::load, in src/llama-vocab.cpp.
STOP_SPELLINGS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "<end_of_utterance>",
)
NEWER_STOP_SPELLINGS = (
    "<|eot|>",
    "<|flush|>",
    "<|calls|>",
    "[EOT]",
    "[EOS]",
    "<\uff5cend▁of▁sentence\uff5c>",
    "[e~[",
    "<|ifm|im_end|>",
)
"""Not every build in use knows these."""
INFILL_SPELLINGS = {
    "fim_pre": (
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<\uff5cfim▁begin\uff5c>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
        "<|prefix|>",
        "<|plamo:fim_prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<\uff5cfim▁hole\uff5c>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
        "<|suffix|>",
        "<|plamo:fim_suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<\uff5cfim▁end\uff5c>",
        "<MID>",
        "▁<MID>",
        "<|code_middle|>",
        "<|middle|>",
        "<|plamo:fim_middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
"""By role. They count only if no key gives the role to a token."""
INFILL_STOPS = ("fim_pad", "fim_rep", "fim_sep")
GEMMA4_SHOWN = re.compile(r'<\|?(channel|tool_call|tool_response)\|?>|<\|"\|>')
"""Special tokens that Gemma 4's parsers in llama.cpp look for in the generated text."""
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
"""The keys that name stop tokens."""


def template_key(name: str) -> str:
    """The key that holds the chat template of this name."""
    return TEMPLATE if name == "default" else f"{TEMPLATE}.{re.sub('[^A-Za-z0-9]', '_', name)}"


def never_stops(ids: Mapping[str, int]) -> dict[str, TokenType]:
    """Spellings at which llama.cpp does not stop here, even by a key, and the type each gets."""
    spared = {}
    calls = "<|call|>" in ids or "<|calls|>" in ids
    if "<|end|>" in ids and calls and ("<|return|>" in ids or "<|flush|>" in ids):
        spared["<|end|>"] = TokenType.USER_DEFINED  # In gpt-oss it ends a message, not a turn.
    if "</s>" in ids and ("<|tool_response>" in ids or '<rfl:parameter name="' in ids):
        spared["</s>"] = TokenType.NORMAL  # In Gemma 4 it is HTML.
    return spared


def spelled_stops(ids: Mapping[str, int], in_every_build: bool = False) -> list[int]:
    """The tokens that end generation in llama.cpp by their text alone."""
    spellings = list(STOP_SPELLINGS)
    if not in_every_build:
        spellings += NEWER_STOP_SPELLINGS
        spellings += [text for role in INFILL_STOPS for text in INFILL_SPELLINGS[role]]
    spared = never_stops(ids)
    return [ids[text] for text in spellings if text in ids and text not in spared]
