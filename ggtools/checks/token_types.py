"""Compares token types, which decide what is cut out of a prompt and what a reply shows."""

import re
from collections.abc import Iterator

from ggtools.checks.findings import Finding
from ggtools.errors import listing
from ggtools.formats.tokens import GEMMA4_SHOWN, PREFIX, TokenType
from ggtools.tokenizer.runtime import RuntimeTokenizer
from ggtools.tokenizer.source import SourceTokenizer

# llama.cpp's converter hides these even if the source does not: does_token_look_special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMES = {kind.value: kind.name for kind in TokenType}


def _fitting(source: SourceTokenizer, index: int) -> tuple[TokenType, ...]:
    """The types that a token may have, the usual one first."""
    text = source.texts[index]
    token = source.added.get(index)
    if source.pieces.is_byte_token(text):
        return (TokenType.BYTE,)
    if token is None:
        if index == source.roles.get("unk"):
            return (*_HIDDEN, TokenType.NORMAL)
        return (TokenType.NORMAL, TokenType.UNUSED) if "unused" in text else (TokenType.NORMAL,)
    if token.special:
        return (*_HIDDEN, TokenType.USER_DEFINED) if GEMMA4_SHOWN.fullmatch(text) else _HIDDEN
    if _LOOKS_SPECIAL.fullmatch(text) or index == source.roles.get("unk"):
        return (TokenType.USER_DEFINED, *_HIDDEN)
    if source.pieces.merges_added_tokens and text in source.pieces.ids:
        # Merging may make it just as well: the comparison of ids decides.
        return (TokenType.USER_DEFINED, TokenType.NORMAL)
    return (TokenType.USER_DEFINED,)


def _is_only_shown(source: SourceTokenizer, index: int, token_type: int) -> bool:
    """Whether it is a special token that llama.cpp's converter would leave visible too."""
    if not source.pieces.special_tokens_may_show or not source.is_special(index):
        return False
    is_end = index in (source.roles.get("bos"), source.roles.get("eos"))
    return token_type == TokenType.USER_DEFINED and not is_end


def type_findings(source: SourceTokenizer, file: RuntimeTokenizer) -> Iterator[Finding]:
    wrong: list[str] = []
    shown: list[str] = []
    for index, token_type in enumerate(file.types.tolist()):
        if not source.texts.get(index) or index in file.special.forced_types:
            continue
        fitting = _fitting(source, index)
        if token_type not in fitting:
            found = _NAMES.get(token_type, token_type)
            group = shown if _is_only_shown(source, index, token_type) else wrong
            group.append(f"{source.texts[index]!r} ({index}) is {found}, not {fitting[0].name}")
    if wrong:
        yield Finding(f"{PREFIX}token_type differs: {listing(wrong, 3)}")
    if shown:
        yield Finding(f"{PREFIX}token_type differs: {listing(shown, 3)}", is_fault=False)
