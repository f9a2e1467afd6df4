"""Runs a source tokenizer with its own library. This is the judge of token ids."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.tokens import SPACE
from ggtools.source.tokenizer.pieces import PREPEND_SPACE, Step, byte_step
from ggtools.source.tokenizer.tokenizer import SourceTokenizer, cutter


def _sequence(steps: Sequence[Step], members: str) -> Step | None:
    return {"type": "Sequence", members: list(steps)} if len(steps) > 1 else next(iter(steps), None)


def _decoder(tokenizer: SourceTokenizer) -> Step:
    pieces = tokenizer.pieces
    if not pieces.byte_fallback:
        return byte_step(True)
    steps = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {"type": "Sequence", "decoders": [*steps, *[strip] * pieces.adds_leading_space]}


def _post_processor(tokenizer: SourceTokenizer) -> Step:
    def text(name: str, type_id: int) -> list[Step]:
        def marks(ids: list[int]) -> list[Step]:
            return [{"SpecialToken": {"id": tokenizer.texts[i], "type_id": type_id}} for i in ids]

        sequence = {"Sequence": {"id": name, "type_id": type_id}}
        return [*marks(tokenizer.before), sequence, *marks(tokenizer.after)]

    used = {tokenizer.texts[i]: i for i in (*tokenizer.before, *tokenizer.after)}
    return {
        "type": "TemplateProcessing",
        "single": text("A", 0),
        "pair": text("A", 0) + text("B", 1),
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in used.items()},
    }


def tokenizer_json(tokenizer: SourceTokenizer) -> dict[str, Any]:
    """As one tokenizer.json. Added tokens are in the vocabulary too, which fixes their ids."""
    pieces = tokenizer.pieces
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, **asdict(token)} for i, token in sorted(tokenizer.added.items())
        ],
        "normalizer": _sequence(pieces.normalizers, "normalizers"),
        "pre_tokenizer": _sequence(pieces.pre_tokenizers, "pretokenizers"),
        "post_processor": _post_processor(tokenizer),
        "decoder": _decoder(tokenizer),
        "model": {
            "type": "BPE",
            "unk_token": pieces.unknown if pieces.unknown in tokenizer.ids else None,
            "fuse_unk": pieces.byte_fallback,
            "byte_fallback": pieces.byte_fallback,
            "ignore_merges": pieces.ignore_merges,
            "vocab": tokenizer.ids,
            "merges": pieces.merges,
        },
    }


class SourceEncoder:
    """Text to ids and back. `encode` adds no BOS: that is `before`."""

    def __init__(self, tokenizer: SourceTokenizer) -> None:
        self.tokenizer, self.before, self.chat = tokenizer, tokenizer.before, tokenizer.chat
        self.stops = set(tokenizer.stops)
        self.suppressed = set(tokenizer.suppressed)
        self._library: Any
        try:
            if tokenizer.pieces.sentencepiece is None:
                import tokenizers

                self._library = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(tokenizer)))
            else:
                import sentencepiece

                self._library = sentencepiece.SentencePieceProcessor(
                    model_proto=tokenizer.pieces.sentencepiece
                )
        except Exception as error:  # Neither library has an error type of its own.
            raise GGToolsError(f"the source's tokenizer does not load: {error}") from None
        # SentencePiece itself matches its user-defined pieces; the rest are cut out first.
        own = {e["content"] for e in tokenizer.pieces.added if not e.get("special")}
        self._cutter = cutter({t.content for t in tokenizer.added.values()} - own)

    def _spaced(self, part: str, is_first: bool) -> str:
        """A stretch between special tokens, as SentencePiece is to see it."""
        pieces = self.tokenizer.pieces
        if pieces.prepend_scheme == "first":
            adds = is_first and not part.startswith(" ")
        else:
            adds = PREPEND_SPACE in pieces.normalizers
        return f" {part}" if adds and part else part

    def encode(self, text: str) -> list[int]:
        if self.tokenizer.pieces.sentencepiece is None:
            return list(self._library.encode(text, add_special_tokens=False).ids)
        ids: list[int] = []
        for position, part in enumerate(self._cutter.split(text)):
            if position % 2:
                ids.append(self.tokenizer.ids[part])
            else:
                ids += self._library.encode(self._spaced(part, position == 0))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer.pieces.sentencepiece is None:
            return str(self._library.decode(list(ids), skip_special_tokens=False))
        text = str(self._library.decode_pieces([self.tokenizer.texts.get(i, "") for i in ids]))
        return text.removeprefix(" ") if self.tokenizer.pieces.adds_leading_space else text
