"""Byte-level BPE as llama.cpp's tokenizer model "gpt2", and back."""

import json

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX
from ggtools.tokenizer.byte_level.source import ByteLevelPieces
from ggtools.tokenizer.byte_level.splitting import BY_NAME, Splitting, candidates
from ggtools.tokenizer.common.convert import Reader, Restored, Vocabulary, unpadded_ids
from ggtools.tokenizer.common.source import Pieces


def _unmergeable_words(pieces: Pieces, added: set[str]) -> list[str]:
    """Tokens that merging their own letters does not give. Only they need ignore_merges."""
    from tokenizers import Tokenizer, models

    pairs = [merge.partition(" ")[::2] for merge in pieces.merges]
    try:
        merger = Tokenizer(models.BPE(pieces.ids, pairs))
    except Exception as error:
        raise GGToolsError(f"the source's tokenizer does not load: {error}") from None
    words = [word for word in pieces.ids if word not in added]
    encodings = merger.encode_batch_fast(words)
    return [w for w, each in zip(words, encodings, strict=True) if each.ids != [pieces.ids[w]]]


def _recognise(pieces: Pieces, added: set[str]) -> Splitting:
    found = candidates(pieces)
    if not found:
        rule = json.dumps(pieces.pre_tokenizers, ensure_ascii=False)
        raise GGToolsError(f"llama.cpp has no pre-tokenizer that splits text like this one: {rule}")
    best = next((each for each in found if each.ignore_merges == pieces.ignore_merges), found[0])
    differs = best.ignore_merges != pieces.ignore_merges and not best.drops_ignore_merges
    if differs and (words := _unmergeable_words(pieces, added)):
        raise GGToolsError(
            f"tokenizer.json has ignore_merges {json.dumps(pieces.ignore_merges)}, which llama.cpp "
            f"cannot combine with this pre-tokenizer; it would get these wrong: {listing(words)}"
        )
    return best


def write(vocabulary: Vocabulary, preferred_model: str | None) -> None:
    pieces = vocabulary.source.pieces
    splitting = _recognise(pieces, {token.content for token in vocabulary.added.values()})
    vocabulary.check_merges()
    vocabulary.set("model", "gpt2")
    vocabulary.set("pre", splitting.names[0])
    vocabulary.set("merges", Strings.of(pieces.merges))
    vocabulary.note_normalizers(pieces.normalizers)
    if splitting.approximate:
        vocabulary.differences.append(
            "letter case beyond ASCII, and in older builds combining marks"
        )


def _read(header: Header, tokens: list[str], types: list[int]) -> Restored:
    name = header.text(PREFIX + "pre", "default")
    if name not in BY_NAME:
        raise GGToolsError(f"the pre-tokenizer {name!r} cannot be written as a tokenizer.json")
    splitting = BY_NAME[name]
    pieces = ByteLevelPieces(
        unpadded_ids(tokens, types),
        merges=header.items(PREFIX + "merges", "STRING"),
        pre_tokenizers=splitting.steps(),
        ignore_merges=splitting.ignore_merges,
    )
    # The pre-tokenizers with ignore_merges are also those that add BOS by default.
    return Restored(pieces, tokens, adds_bos=splitting.ignore_merges)


READERS: dict[str, Reader] = {"gpt2": _read}
