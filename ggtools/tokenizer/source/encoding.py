"""Runs a source tokenizer with its own library. This is the judge of token ids."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.tokenizer.common.source import SourceTokenizer, Step


def _sequence(steps: Sequence[Step], members: str) -> Step | None:
    if len(steps) > 1:
        return {"type": "Sequence", members: list(steps)}
    return steps[0] if steps else None


def _post_processor(tokenizer: SourceTokenizer) -> Step:
    def marks(ids: list[int], type_id: int) -> list[Step]:
        return [{"SpecialToken": {"id": tokenizer.texts[i], "type_id": type_id}} for i in ids]

    def wrapped(name: str, type_id: int) -> list[Step]:
        sequence = {"Sequence": {"id": name, "type_id": type_id}}
        return [*marks(tokenizer.before, type_id), sequence, *marks(tokenizer.after, type_id)]

    pair = wrapped("A", 0) + wrapped("B", 1)
    if tokenizer.between:
        second = wrapped("B", int(tokenizer.types_second_text))[len(tokenizer.before) :]
        pair = wrapped("A", 0)[: len(tokenizer.before) + 1] + marks(tokenizer.between, 0) + second
    marked = *tokenizer.before, *tokenizer.between, *tokenizer.after
    used = {tokenizer.texts[index]: index for index in marked}
    return {
        "type": "TemplateProcessing",
        "single": wrapped("A", 0),
        "pair": pair,
        "special_tokens": {
            text: {"id": text, "ids": [index], "tokens": [text]} for text, index in used.items()
        },
    }


def tokenizer_json(tokenizer: SourceTokenizer) -> dict[str, Any]:
    """As one tokenizer.json. Added tokens are in the vocabulary too, which fixes their ids."""
    pieces = tokenizer.pieces
    unknown = pieces.unknown if pieces.unknown in tokenizer.ids else None
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, **asdict(token)} for index, token in sorted(tokenizer.added.items())
        ],
        "normalizer": _sequence(pieces.normalizers, "normalizers"),
        "pre_tokenizer": _sequence(pieces.pre_tokenizers, "pretokenizers"),
        "post_processor": _post_processor(tokenizer),
        "decoder": pieces.decoder_json(),
        "model": pieces.model_json(tokenizer.ids, unknown),
    }


class _Tokenizers:
    """Runs a tokenizer with Hugging Face's tokenizers library."""

    def __init__(self, tokenizer: SourceTokenizer) -> None:
        import tokenizers

        self._library = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(tokenizer)))

    def encode(self, text: str) -> list[int]:
        return list(self._library.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._library.decode(list(ids), skip_special_tokens=False))


class SourceEncoder:
    """Text to ids and back. `encode` adds no BOS: that is `before`."""

    def __init__(self, tokenizer: SourceTokenizer) -> None:
        self.tokenizer = tokenizer
        self.before = tokenizer.before
        self.after = tokenizer.after
        self.chat = tokenizer.chat
        self.stops = set(tokenizer.stops)
        self.suppressed = set(tokenizer.suppressed)
        try:
            self._backend = tokenizer.pieces.own_backend(tokenizer) or _Tokenizers(tokenizer)
        except Exception as error:  # Neither library has an error type of its own.
            raise GGToolsError(f"the source's tokenizer does not load: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids)
