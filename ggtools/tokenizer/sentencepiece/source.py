"""What transformers does with SentencePiece BPE, from tokenizer.json or from tokenizer.model.

LlamaTokenizer (models/llama/tokenization_llama.py) rebuilds the rules on spaces. It is followed
only where transformers 4 and 5 agree: many models that name it were trained, under transformers
4, with the rules in their tokenizer.json.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.tokens import SPACE
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.common.source import (
    Backend,
    Correction,
    Pieces,
    SourceTokenizer,
    Step,
    class_name,
    cutter,
    is_heeded,
    substrings,
)

ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
_LLAMA_CLASS = "llamatokenizer"


def space_normalizers(space_prefix: bool) -> list[Step]:
    """SentencePiece's own treatment of spaces, with or without its add_dummy_prefix."""
    return [PREPEND_SPACE, ESCAPE_SPACES] if space_prefix else [ESCAPE_SPACES]


def metaspace(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def _llamas_metaspace(config: Settings) -> Step:
    return metaspace("always" if config.flag("legacy") else "first")


def scores_by_merge(merges: list[str], texts: Iterable[str]) -> list[float]:
    """SentencePiece merges the best-scoring pair first: score each token by its first merge."""
    made = dict.fromkeys(merge.replace(" ", "") for merge in merges)
    ranks = {text: -rank for rank, text in enumerate(made)}
    return [ranks.get(text, -len(made)) for text in texts]


def merges_by_score(ids: Mapping[str, int], scores: list[float]) -> list[str]:
    """SentencePiece joins any two pieces that spell a third, the best-scoring third first."""
    return [
        f"{text[:cut]} {text[cut:]}"
        for text in sorted(ids, key=lambda text: (-scores[ids[text]], ids[text]))
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids and " " not in text
    ]


@dataclass
class SentencePieces(Pieces):
    scores: list[float] | None = None
    """None where merges take their place, as in tokenizer.json."""
    proto: bytes | None = field(default=None, repr=False)
    """tokenizer.model, if that is the source."""

    kind = "sentencepiece"
    default_bos = "<s>"
    merges_added_tokens = True
    special_tokens_may_show = True  # It hides only those that it can name.

    @property
    def _prepend_scheme(self) -> str:
        """Where a Metaspace adds a missing space: "first", "always" (after any token), "never"."""
        for step in self.pre_tokenizers:
            if step.get("type") == "Metaspace":
                older = "always" if step.get("add_prefix_space", True) else "never"
                return str(step.get("prepend_scheme", older))
        return "never"

    def gets_leading_space(self, stretch: str, *, is_first: bool) -> bool:
        """Whether a space is put before this stretch of text between added tokens."""
        if PREPEND_SPACE in self.normalizers:
            return True
        if self._prepend_scheme == "never" or stretch.startswith(" "):
            return False
        return is_first or self._prepend_scheme == "always"

    @property
    def adds_leading_space(self) -> bool:
        return self.gets_leading_space("a", is_first=True)

    @property
    def leading_space_varies(self) -> bool:
        return self._prepend_scheme != "never"

    @property
    def steps_fit_json(self) -> bool:
        if self.proto is None:
            return True
        return bool(self.pre_tokenizers) and self.normalizers == [ESCAPE_SPACES]

    def is_byte_token(self, text: str) -> bool:
        return text in BYTE_TOKENS

    def own_backend(self, tokenizer: SourceTokenizer) -> Backend | None:
        return None if self.proto is None else _Processor(self, tokenizer)

    def model_json(self, ids: dict[str, int], unknown: str | None) -> dict[str, Any]:
        return {
            "type": "BPE",
            "unk_token": unknown,
            "fuse_unk": True,
            "byte_fallback": True,
            "ignore_merges": self.ignore_merges,
            "vocab": ids,
            "merges": self.merges,
        }

    def decoder_json(self) -> Step:
        steps: list[Step] = [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self.adds_leading_space:
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {"type": "Sequence", "decoders": steps}

    def usable_tokens(self, texts: Sequence[str]) -> set[str]:
        usable = set(BYTE_TOKENS)
        for text in texts:
            usable |= substrings(SPACE + text.replace(" ", SPACE))
        return usable

    def within_reach(self, tokenizer: SourceTokenizer, space_prefix: bool) -> Pieces:
        scores = self.scores
        if scores is None:
            texts = (tokenizer.texts.get(index, "") for index in range(max(tokenizer.texts) + 1))
            scores = scores_by_merge(self.merges, texts)
        ids = {text: index for text, index in self.ids.items() if tokenizer.ids.get(text) == index}
        return replace(
            self,
            merges=merges_by_score(ids, scores),
            normalizers=space_normalizers(space_prefix),
            pre_tokenizers=[],
            scores=scores,
            proto=None,
        )

    def corrected(self, config: Settings, classes: TokenizerClasses) -> Correction | None:
        if class_name(config, classes) != _LLAMA_CLASS:
            return None
        if self.proto is None and not is_heeded(_LLAMA_CLASS, classes):
            return None  # transformers reads tokenizer.json as it stands.
        prefix = config.flag("add_prefix_space", self.adds_leading_space)
        legacy = config.flag("legacy", True)
        only_first = prefix and not legacy and self.proto is not None
        if prefix == self.adds_leading_space and not only_first:
            return None
        pieces = replace(
            self,
            normalizers=[step for step in self.normalizers if step != PREPEND_SPACE],
            pre_tokenizers=[_llamas_metaspace(config) if prefix else metaspace("never")],
        )
        return Correction(pieces, "tokenizer_config.json")

    def overridden(self, config: Settings, classes: TokenizerClasses) -> Pieces | None:
        is_llamas = class_name(config, classes) == _LLAMA_CLASS and is_heeded(_LLAMA_CLASS, classes)
        if is_llamas and PREPEND_SPACE in self.normalizers:
            return replace(self, normalizers=[], pre_tokenizers=[_llamas_metaspace(config)])
        return None


class _Processor:
    """Runs a tokenizer.model with the sentencepiece library."""

    def __init__(self, pieces: SentencePieces, tokenizer: SourceTokenizer) -> None:
        import sentencepiece

        self._pieces = pieces
        self._tokenizer = tokenizer
        self._library = sentencepiece.SentencePieceProcessor(model_proto=pieces.proto)
        # SentencePiece itself matches its user-defined pieces; the rest are cut out first.
        own = {entry["content"] for entry in pieces.added if not entry.get("special")}
        self._cutter = cutter({token.content for token in tokenizer.added.values()} - own)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for position, part in enumerate(self._cutter.split(text)):
            if position % 2:
                ids.append(self._tokenizer.ids[part])
            elif part:
                spaced = self._pieces.gets_leading_space(part, is_first=position == 0)
                ids += self._library.encode(f" {part}" if spaced else part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        texts = self._tokenizer.texts
        text = str(self._library.decode_pieces([texts.get(index, "") for index in ids]))
        return text.removeprefix(" ") if self._pieces.adds_leading_space else text


def _parse(content: bytes) -> Any:
    """The ModelProto of sentencepiece's src/sentencepiece_model.proto."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError:
        proto.Clear()
    if not proto.pieces or not all(isinstance(piece.piece, str) for piece in proto.pieces):
        raise GGToolsError("tokenizer.model is not a SentencePiece model; add a tokenizer.json")
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise GGToolsError("tokenizer.model is not of type BPE, the only one that is supported")
    return proto


def from_model_file(content: bytes, config: Settings) -> Pieces:
    proto = _parse(content)
    rules = proto.normalizer_spec
    space_prefix = config.flag("add_prefix_space", rules.add_dummy_prefix)
    normalizers = space_normalizers(space_prefix)
    if rules.precompiled_charsmap:
        normalizers.append({"type": rules.name or "custom"})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "remove_extra_whitespaces"})
    # _Processor adds the space, where the steps say, unless the library would remove it again.
    rules.add_dummy_prefix = space_prefix and rules.remove_extra_whitespaces
    types = proto.SentencePiece
    added = [
        {"id": index, "content": piece.piece, "special": piece.type != types.USER_DEFINED}
        for index, piece in enumerate(proto.pieces)
        if piece.type in (types.UNKNOWN, types.CONTROL, types.USER_DEFINED)
    ]
    return SentencePieces(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        normalizers=normalizers,
        added=added,
        unknown=next((piece.piece for piece in proto.pieces if piece.type == types.UNKNOWN), None),
        scores=[piece.score for piece in proto.pieces],
        proto=proto.SerializeToString(),
    )
