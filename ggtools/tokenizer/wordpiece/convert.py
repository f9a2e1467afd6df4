"""WordPiece as llama.cpp's tokenizer model "bert", and back."""

import json

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.header import Header
from ggtools.formats.tokens import CUT_OUT, PREFIX, SPACE, TokenType
from ggtools.tokenizer.common.convert import Reader, Restored, Vocabulary, unpadded_ids
from ggtools.tokenizer.wordpiece.source import CONTINUATION, PRE_TOKENIZER, WordPieces, normalizer


def _respelled(token: str) -> str:
    """GGUF marks the start of a word, where WordPiece marks the rest."""
    is_continuation = token.startswith(CONTINUATION) and token != CONTINUATION
    return token.removeprefix(CONTINUATION) if is_continuation else SPACE + token


def _check_rules(vocabulary: Vocabulary, pieces: WordPieces) -> None:
    usual = [[normalizer(pieces.lowercases, strips)] for strips in (None, True, False)]
    if pieces.normalizers not in usual or pieces.pre_tokenizers != [PRE_TOKENIZER]:
        rules = json.dumps(pieces.normalizers + pieces.pre_tokenizers)[:400]
        raise GGToolsError(f"llama.cpp's WordPiece prepares text only as BERT does, not by {rules}")
    source = vocabulary.source
    if not (source.before and source.after):
        raise GGToolsError(
            "llama.cpp's WordPiece always puts a token on each side of a text, and this tokenizer "
            "does not"
        )
    if vocabulary.role("unk") is None:
        raise GGToolsError("the WordPiece tokenizer has no unknown token")


def write(vocabulary: Vocabulary, preferred_model: str | None) -> None:
    pieces = vocabulary.source.pieces
    assert isinstance(pieces, WordPieces)
    _check_rules(vocabulary, pieces)
    ordinary = (vocabulary.types == TokenType.NORMAL).tolist()
    tokens = zip(vocabulary.tokens, ordinary, strict=True)
    vocabulary.tokens = [_respelled(text) if respell else text for text, respell in tokens]
    vocabulary.check_distinct(vocabulary.tokens)
    vocabulary.set("model", "bert")
    vocabulary.set("pre", "default")
    vocabulary.set("normalizer.lowercase", np.bool_(pieces.lowercases))
    vocabulary.set("normalizer.strip_accents", np.bool_(pieces.strips_accents))
    if pieces.strips_accents:
        vocabulary.notes.append(
            "llama.cpp strips accents more crudely than this tokenizer: Korean, and scripts with "
            "vowel signs such as Hindi, get other ids"
        )
    if not (pieces.lowercases and pieces.strips_accents):
        vocabulary.notes.append(
            "the tokenizer keeps case or accents, which older llama.cpp builds, such as b9222, "
            "remove all the same"
        )
    if pieces.lowercases and any(t.normalized and not t.special for t in vocabulary.added.values()):
        vocabulary.differences.append("added tokens that match in any letter case")


def _as_in_source(token: str) -> str:
    return token.removeprefix(SPACE) if token.startswith(SPACE) else CONTINUATION + token


def _read(header: Header, tokens: list[str], types: list[int]) -> Restored:
    kept = (*CUT_OUT, TokenType.UNUSED)
    tokens = [
        t if kind in kept else _as_in_source(t) for t, kind in zip(tokens, types, strict=True)
    ]
    lowercase = header.flag(PREFIX + "normalizer.lowercase", True)
    strips = header.flag(PREFIX + "normalizer.strip_accents", lowercase)
    pieces = WordPieces(
        unpadded_ids(tokens, types),
        normalizers=[normalizer(lowercase, strips)],
        pre_tokenizers=[PRE_TOKENIZER],
        unknown=dict(enumerate(tokens)).get(header.count(PREFIX + "unknown_token_id", 100)),
    )
    return Restored(pieces, tokens, adds_bos=True, end_key="seperator_token_id")


READERS: dict[str, Reader] = {"bert": _read}
