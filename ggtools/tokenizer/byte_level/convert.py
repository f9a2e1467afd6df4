"""Byte-level BPE as llama.cpp's tokenizer model "gpt2", and back."""

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.tokens import PREFIX
from ggtools.tokenizer.byte_level.pre_tokenizers import PRE_TOKENIZERS
from ggtools.tokenizer.byte_level.source import ByteLevelPieces
from ggtools.tokenizer.byte_level.splitting import Splitting, candidates, named
from ggtools.tokenizer.common.convert import (
    NEWER_RULES,
    Reader,
    Restored,
    Vocabulary,
    unpadded_ids,
)


def _name(vocabulary: Vocabulary, splitting: Splitting) -> str:
    """No key holds ignore_merges: it comes with the name."""
    pieces = vocabulary.source.pieces
    wanted = pieces.ignore_merges
    usual = splitting.names[0]
    fitting = next((n for n in splitting.names if PRE_TOKENIZERS[n].ignore_merges == wanted), None)
    if fitting and (fitting == usual or fitting not in NEWER_RULES):
        return fitting

    from ggtools.tokenizer.byte_level.unmergeable import unmergeable_words

    words = unmergeable_words(pieces, {token.content for token in vocabulary.added.values()})
    if not words:
        return usual
    if fitting:
        return fitting
    flag = f"ignore_merges {str(wanted).lower()}"
    if not splitting.lacks:
        raise GGToolsError(
            f"tokenizer.json has {flag}, which llama.cpp cannot combine with this pre-tokenizer; "
            f"it would get these wrong: {listing(words)}"
        )
    vocabulary.differences.append(f"{flag} with this rule, which decides {listing(words, 3)}")
    return usual


def write(vocabulary: Vocabulary, preferred_model: str | None) -> None:
    pieces = vocabulary.source.pieces
    if not (found := candidates(pieces)):
        from ggtools.tokenizer.byte_level.unknown import refusal

        raise refusal(pieces.pre_tokenizers)
    splitting = found[0]
    vocabulary.check_merges()
    vocabulary.note_normalizers(pieces.normalizers)
    if splitting.lacks:
        vocabulary.differences.append(splitting.lacks)
    vocabulary.set("model", "gpt2")
    vocabulary.set_rule(_name(vocabulary, splitting))
    vocabulary.set("merges", Strings.of(pieces.merges))
    # Many names make decoding drop spaces before punctuation. transformers never does, in BPE.
    vocabulary.set("clean_spaces", np.False_)


def _read(header: Header, tokens: list[str], types: list[int]) -> Restored:
    name = header.text(PREFIX + "pre", "") or "default"
    if name not in PRE_TOKENIZERS:
        raise GGToolsError(f"the pre-tokenizer {name!r} cannot be written as a tokenizer.json")
    pieces = ByteLevelPieces(
        unpadded_ids(tokens, types),
        merges=header.items(PREFIX + "merges", "STRING"),
        pre_tokenizers=named(name).steps,
        ignore_merges=PRE_TOKENIZERS[name].ignore_merges,
    )
    return Restored(pieces, tokens, adds_bos=PRE_TOKENIZERS[name].adds_bos)


READERS: dict[str, Reader] = {"gpt2": _read}
