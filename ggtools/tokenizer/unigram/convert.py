"""Unigram as llama.cpp's tokenizer model "t5", and back."""

import base64
import json

import numpy as np

from ggtools.errors import GGToolsError, needs_recent_runtime
from ggtools.formats.header import Header
from ggtools.formats.tokens import CHARSMAP, PREFIX, SPACE
from ggtools.tokenizer.common.convert import Reader, Restored, Vocabulary, unpadded_ids
from ggtools.tokenizer.common.source import Step
from ggtools.tokenizer.unigram.source import METASPACE, NFC, WORDS, UnigramPieces


def _merges_spaces(step: Step) -> bool:
    is_replacement = step.get("type") == "Replace" and step.get("content") in (" ", SPACE)
    return is_replacement and step.get("pattern") == {"Regex": " {2,}"}


def _marks_every_word(step: Step) -> bool:
    usual = "always" if step.get("add_prefix_space", True) else "never"
    is_metaspace = step.get("type") == "Metaspace" and step.get("replacement") == SPACE
    return is_metaspace and step.get("prepend_scheme", usual) == "always"


def _check_rules(pieces: UnigramPieces) -> None:
    """llama.cpp maps characters by one table, and puts one mark before each word."""
    *splits, last = pieces.pre_tokenizers or [{}]
    later = pieces.normalizers[len(pieces.composition) :]
    others = [step for step in later if step.get("type") not in ("Precompiled", "Strip")]
    merges_spaces = splits == [WORDS] or (not splits and others)
    fits = merges_spaces and _marks_every_word(last) and all(map(_merges_spaces, others))
    if not fits or len(pieces.character_maps) > 1:
        rules = json.dumps(others + pieces.pre_tokenizers, ensure_ascii=False)[:400]
        raise GGToolsError(
            "a Unigram is supported if it marks every word and merges runs of spaces, after NFC "
            f"and a precompiled table at most. This one has {rules}"
        )


def _table(step: Step) -> np.ndarray:
    try:
        return np.frombuffer(base64.b64decode(step.get("precompiled_charsmap") or ""), np.uint8)
    except (ValueError, TypeError):
        raise GGToolsError("tokenizer.json: precompiled_charsmap is not base64") from None


def write(vocabulary: Vocabulary, preferred_model: str | None) -> None:
    pieces = vocabulary.source.pieces
    assert isinstance(pieces, UnigramPieces)
    _check_rules(pieces)
    scores = np.zeros(vocabulary.rows, np.float32)
    scores[: len(pieces.scores)] = pieces.scores[: vocabulary.rows]
    vocabulary.set("model", "t5")
    vocabulary.set("pre", "default")
    vocabulary.set("scores", scores)
    vocabulary.set("add_space_prefix", np.True_)
    vocabulary.set("remove_extra_whitespaces", np.True_)
    if pieces.composition:
        vocabulary.set("normalizer.nfc", np.True_)
        vocabulary.notes.append(needs_recent_runtime("NFC"))
    for table in filter(len, map(_table, pieces.character_maps)):
        vocabulary.keys[CHARSMAP] = table


def _read(header: Header, tokens: list[str], types: list[int]) -> Restored:
    if not header.flag(PREFIX + "remove_extra_whitespaces", False):
        raise GGToolsError(
            "a Unigram that keeps runs of spaces cannot be written as tokenizer.json"
        )
    table = np.array(header.items(CHARSMAP, "UINT8", "INT8", default=[]), int).astype(np.uint8)
    step = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table.data).decode()}
    composition = [NFC] if header.flag(PREFIX + "normalizer.nfc", False) else []
    pieces = UnigramPieces(
        unpadded_ids(tokens, types),
        normalizers=[*composition, step] if len(table) else composition,
        pre_tokenizers=[WORDS, METASPACE],
        unknown=dict(enumerate(tokens)).get(header.count(PREFIX + "unknown_token_id", 2)),
        scores=header.items(PREFIX + "scores", "FLOAT32"),
    )
    return Restored(pieces, tokens, adds_bos=False, adds_eos=True)


READERS: dict[str, Reader] = {"t5": _read}
