"""The base vocabulary and its rules, from whichever file a folder has. This tells their kind."""

from collections.abc import Callable, Iterator

from ggtools.errors import GGToolsError
from ggtools.formats.folder import Folder
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tokenizer.byte_level.source import ByteLevelPieces, from_vocab_and_merges
from ggtools.tokenizer.common.source import Pieces, Step
from ggtools.tokenizer.sentencepiece.source import SentencePieces, from_model_file
from ggtools.tokenizer.source.document import parse_tekken_json, parse_tokenizer_json

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "tiktoken.model",
)
_MAX_DEPTH = 64


class NoTokenizerError(GGToolsError):
    pass


def _steps(settings: Settings, key: str, members: str) -> list[Step]:
    def flatten(step: object, depth: int) -> Iterator[Step]:
        if not isinstance(step, dict) or depth > _MAX_DEPTH:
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


def _merges(model: Settings) -> list[str]:
    merges = model.items("merges", (str, list))
    try:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    except TypeError:
        raise GGToolsError("tokenizer.json: merges must be strings or pairs of strings") from None


def _unknown(model: Settings) -> str | None:
    unknown = model.values.get("unk_token")
    return unknown if isinstance(unknown, str) else None


def _bpe(model: Settings, pre_tokenizers: list[Step]) -> Pieces:
    """Its dropout is ignored: that only adds noise for training."""
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.values.get(key):
            raise model.error(key, "which llama.cpp does not support")
    # With every byte in its alphabet, a tokenizer never falls back.
    spells_bytes = any(step.get("type") == "ByteLevel" for step in pre_tokenizers)
    kind = SentencePieces if model.flag("byte_fallback") and not spells_bytes else ByteLevelPieces
    return kind(
        merges=_merges(model),
        ids=_checked_ids(model.values.get("vocab"), "tokenizer.json"),
        ignore_merges=model.flag("ignore_merges"),
        unknown=_unknown(model),
    )


def _wordpiece(model: Settings, pre_tokenizers: list[Step]) -> Pieces:
    from ggtools.tokenizer.wordpiece.source import CONTINUATION, WordPieces

    if model.word("continuing_subword_prefix", CONTINUATION) != CONTINUATION:
        raise model.error("continuing_subword_prefix", f"but must be {CONTINUATION}")
    return WordPieces(
        _checked_ids(model.values.get("vocab"), "tokenizer.json"),
        unknown=_unknown(model),
        longest_word=model.count("max_input_chars_per_word", 100),
    )


def _unigram(model: Settings, pre_tokenizers: list[Step]) -> Pieces:
    from ggtools.tokenizer.unigram.source import from_model

    if model.flag("byte_fallback"):
        raise model.error("byte_fallback", "which llama.cpp's Unigram lacks")
    return from_model(model)


_KINDS: dict[str, tuple[str, Callable[[Settings, list[Step]], Pieces]]] = {
    "bpe": ("merges", _bpe),
    "wordpiece": ("max_input_chars_per_word", _wordpiece),
    "unigram": ("unk_id", _unigram),
}
"""By the type of tokenizer.json's model: a key that tells it in old files, and its reader."""


def _from_tokenizer_json(folder: Folder) -> Pieces:
    spec = Settings(parse_tokenizer_json(folder.open("tokenizer.json")), "tokenizer.json")
    model = spec.section("model")
    implied = next((kind for kind, (key, _) in _KINDS.items() if model.has(key)), "")
    if (kind := model.word("type", implied)) not in _KINDS:
        raise model.error("type", "but only BPE, WordPiece and Unigram tokenizers are supported")
    pre_tokenizers = _steps(spec, "pre_tokenizer", "pretokenizers")
    pieces = _KINDS[kind][1](model, pre_tokenizers)
    pieces.normalizers = _steps(spec, "normalizer", "normalizers")
    pieces.pre_tokenizers = pre_tokenizers
    pieces.post_processors = _steps(spec, "post_processor", "processors")
    pieces.added = spec.items("added_tokens", dict)
    return pieces


def read_pieces(folder: Folder, config: Settings, classes: TokenizerClasses) -> Pieces:
    """tokenizer.json wins, as it does in transformers."""
    if "tokenizer.json" in folder:
        return _from_tokenizer_json(folder)
    if "tokenizer.model" in folder:
        return from_model_file(folder.open("tokenizer.model").content(), config)
    if "vocab.json" in folder and "merges.txt" in folder:
        ids = _checked_ids(folder.json("vocab.json"), "vocab.json")
        return from_vocab_and_merges(ids, folder.open("merges.txt").text(), config, classes)
    if "vocab.txt" in folder:
        from ggtools.tokenizer.wordpiece.source import from_vocab_file

        return from_vocab_file(folder.open("vocab.txt").text(), config)
    if "tekken.json" in folder:
        from ggtools.tokenizer.byte_level.ranks import from_tekken

        return from_tekken(Settings(parse_tekken_json(folder.open("tekken.json")), "tekken.json"))
    if "tiktoken.model" in folder:
        from ggtools.tokenizer.byte_level.ranks import from_tiktoken

        return from_tiktoken(folder.open("tiktoken.model").text(), config)
    raise NoTokenizerError(
        f"{folder} has no tokenizer: looked for tokenizer.json, tokenizer.model, vocab.txt, "
        "tekken.json, tiktoken.model, and vocab.json with merges.txt. Use --no-tokenizer for a "
        "file that takes token ids only"
    )
