"""Compares token types, which decide what is cut out of a prompt and what a reply shows."""

import re
from collections.abc import Iterator

from ggtools.checks.findings import Finding
from ggtools.errors import listing
from ggtools.formats.tokens import GEMMA4_SHOWN, PREFIX, TokenType
from ggtools.model.from_gguf.tokenizer import RuntimeTokenizer
from ggtools.source.tokenizer import SourceTokenizer

_BYTE = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp's converter hides these even if the source does not: does_token_look_special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMES = {kind.value: kind.name for kind in TokenType}


def _fitting(source: SourceTokenizer, index: int) -> tuple[TokenType, ...]:
    """The types that a token may have, the usual one first."""
    text, token = source.texts[index], source.added.get(index)
    if source.pieces.byte_fallback and _BYTE.fullmatch(text):
        return (TokenType.BYTE,)
    if token is None:
        if index == source.roles.get("unk"):
            return (*_HIDDEN, TokenType.NORMAL)
        return (TokenType.NORMAL, TokenType.UNUSED) if "unused" in text else (TokenType.NORMAL,)
    if token.special:
        return (*_HIDDEN, TokenType.USER_DEFINED) if GEMMA4_SHOWN.fullmatch(text) else _HIDDEN
    if _LOOKS_SPECIAL.fullmatch(text) or index == source.roles.get("unk"):
        return (TokenType.USER_DEFINED, *_HIDDEN)
    if source.pieces.byte_fallback and text in source.pieces.ids:
        # Merging may make it just as well: the comparison of ids decides.
        return (TokenType.USER_DEFINED, TokenType.NORMAL)
    return (TokenType.USER_DEFINED,)


def _is_only_shown(source: SourceTokenizer, index: int, kind: float) -> bool:
    """With SentencePiece, llama.cpp's converter hides only the special tokens that it can name."""
    is_special = index in source.added and source.added[index].special
    is_end = index in (source.roles.get("bos"), source.roles.get("eos"))
    shown = kind == TokenType.USER_DEFINED
    return source.pieces.byte_fallback and is_special and shown and not is_end


def type_findings(source: SourceTokenizer, file: RuntimeTokenizer) -> Iterator[Finding]:
    wrong: dict[bool, list[str]] = {True: [], False: []}
    for index, kind in enumerate(file.types):
        if not source.texts.get(index) or index in file.special.forced_types:
            continue
        if kind not in (fitting := _fitting(source, index)):
            wrong[not _is_only_shown(source, index, kind)].append(
                f"{source.texts[index]!r} ({index}) is {_NAMES.get(int(kind), kind)}, "
                f"not {fitting[0].name}"
            )
    for is_fault, tokens in wrong.items():
        if tokens:
            yield Finding(f"{PREFIX}token_type differs: {listing(tokens, 3)}", is_fault=is_fault)
