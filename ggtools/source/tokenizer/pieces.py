"""The base vocabulary and its rules, from whichever file a folder has."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.formats.tokens import SPACE
from ggtools.source.settings import Settings

QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = QWEN2_SPLIT.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def cased_split(suffix: str, digits: str) -> str:
    """A pattern that starts a new word at a capital."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    words = f"{lead}{UPPER}*{LOWER}+{suffix}|{lead}{UPPER}+{LOWER}*{suffix}"
    return words + f"|{digits}" + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


TEKKEN_SPLIT = cased_split("", r"\p{N}")
ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
MAX_STEPS = 64

Step = dict[str, Any]


@dataclass
class Pieces:
    """In tokenizer.json's terms. Sequences of normalizers and pre-tokenizers are flattened."""

    ids: dict[str, int]
    merges: list[str] = field(default_factory=list)
    normalizers: list[Step] = field(default_factory=list)
    pre_tokenizers: list[Step] = field(default_factory=list)
    post_processors: list[Step] | None = None
    """None where there is no tokenizer.json to say what is added around a text."""
    added: list[dict[str, Any]] = field(default_factory=list)
    byte_fallback: bool = False
    ignore_merges: bool = False
    unknown: str | None = None
    scores: list[float] | None = None
    sentencepiece: bytes | None = None

    @property
    def adds_leading_space(self) -> bool:
        """Whether a SentencePiece-style tokenizer puts a space before a text."""
        return PREPEND_SPACE in self.normalizers or self.prepend_scheme != "never"

    @property
    def prepend_scheme(self) -> str:
        """Where a Metaspace adds a missing space: "first", "always" (after any token), "never"."""
        for step in self.pre_tokenizers:
            if step.get("type") == "Metaspace":
                older = "always" if step.get("add_prefix_space", True) else "never"
                return str(step.get("prepend_scheme", older))
        return "never"


def metaspace_step(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def split_step(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_step(use_regex: bool) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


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


def _steps(settings: Settings, key: str, members: str) -> list[Step]:
    def flatten(step: object, depth: int) -> Iterator[Step]:
        if not isinstance(step, dict) or depth > MAX_STEPS:
            raise settings.error(key, "which is malformed")
        if step.get("type") != "Sequence":
            yield step
            return
        for member in Settings(step, settings.origin).items(members, dict):
            yield from flatten(member, depth + 1)

    return list(flatten(settings.values[key], 0)) if settings.has(key) else []


def _checked_ids(ids: object, origin: str) -> dict[str, int]:
    if not isinstance(ids, dict) or set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
        raise GGToolsError(f"{origin}: the vocabulary must map tokens to ids from 0")
    return ids


def _from_tokenizer_json(folder: Folder) -> Pieces:
    spec = Settings(folder.json("tokenizer.json"), "tokenizer.json")
    model = spec.section("model")
    if model.word("type", "bpe" if model.has("merges") else "") != "bpe":
        raise model.error("type", "but only BPE tokenizers are supported")
    for key in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.values.get(key):
            raise model.error(key, "which llama.cpp does not support")
    merges = model.items("merges", (str, list))
    try:
        merges = [m if isinstance(m, str) else " ".join(m) for m in merges]
    except TypeError:
        raise GGToolsError("tokenizer.json: merges must be strings or pairs of strings") from None
    unknown = model.values.get("unk_token")
    return Pieces(
        _checked_ids(model.values.get("vocab"), "tokenizer.json"),
        merges,
        _steps(spec, "normalizer", "normalizers"),
        _steps(spec, "pre_tokenizer", "pretokenizers"),
        _steps(spec, "post_processor", "processors"),
        spec.items("added_tokens", dict),
        model.flag("byte_fallback"),
        model.flag("ignore_merges"),
        unknown if isinstance(unknown, str) else None,
    )


def _from_sentencepiece(folder: Folder, config: Settings) -> Pieces:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(folder.open("tokenizer.model").content())
    except DecodeError:
        proto.Clear()
    if not proto.pieces or not all(isinstance(piece.piece, str) for piece in proto.pieces):
        raise GGToolsError("tokenizer.model is not a SentencePiece model; add a tokenizer.json")
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise GGToolsError("tokenizer.model is not of type BPE, the only one that is supported")
    rules, kinds = proto.normalizer_spec, proto.SentencePiece
    rules.add_dummy_prefix = config.flag("add_prefix_space", rules.add_dummy_prefix)
    normalizers: list[Step] = [PREPEND_SPACE] * rules.add_dummy_prefix + [ESCAPE_SPACES]
    if not rules.remove_extra_whitespaces:  # Else it would remove the encoder's space.
        rules.add_dummy_prefix = False  # The encoder adds it, where the steps say.
    if rules.precompiled_charsmap:
        normalizers.append({"type": rules.name or "custom"})
    if rules.remove_extra_whitespaces:
        normalizers.append({"type": "remove_extra_whitespaces"})
    added = [
        {"id": index, "content": piece.piece, "special": piece.type != kinds.USER_DEFINED}
        for index, piece in enumerate(proto.pieces)
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    ]
    return Pieces(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        normalizers=normalizers,
        added=added,
        byte_fallback=proto.trainer_spec.byte_fallback,
        unknown=next((piece.piece for piece in proto.pieces if piece.type == kinds.UNKNOWN), None),
        scores=[piece.score for piece in proto.pieces],
        sentencepiece=proto.SerializeToString(),
    )


def _from_vocab_and_merges(folder: Folder, config: Settings, model_type: str) -> Pieces:
    """These two files leave the splitting rule to the tokenizer's class."""
    lines = folder.open("merges.txt").text().split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    pieces = Pieces(_checked_ids(folder.json("vocab.json"), "vocab.json"), merges)
    name = config.word("tokenizer_class", model_type)
    if name.startswith("gpt2"):
        pieces.pre_tokenizers = [
            byte_step(True) | {"add_prefix_space": config.flag("add_prefix_space")}
        ]
    elif name.startswith(("qwen2", "qwen3")):
        pattern = QWEN35_SPLIT if name.startswith("qwen3_5") else QWEN2_SPLIT
        pieces.normalizers = [{"type": "NFC"}]
        pieces.pre_tokenizers = [split_step(pattern), byte_step(False)]
    else:
        raise config.error(
            "tokenizer_class", "whose splitting rule is unknown; add a tokenizer.json"
        )
    return pieces


def read_pieces(folder: Folder, config: Settings, model_type: str) -> Pieces:
    """tokenizer.json wins, as it does in transformers."""
    if "tokenizer.json" in folder:
        return _from_tokenizer_json(folder)
    if "tokenizer.model" in folder:
        return _from_sentencepiece(folder, config)
    if "vocab.json" in folder and "merges.txt" in folder:
        return _from_vocab_and_merges(folder, config, model_type)
    raise NoTokenizerError(
        f"{folder} has no tokenizer: looked for tokenizer.json, tokenizer.model, and vocab.json "
        "with merges.txt. Use --no-tokenizer for a file that takes token ids only"
    )


class NoTokenizerError(GGToolsError):
    pass
