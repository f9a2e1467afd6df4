"""SentencePiece BPE as llama.cpp's tokenizer models "llama", "gemma4" and "gpt2", and back."""

import json
from unicodedata import category

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Strings
from ggtools.formats.header import Header
from ggtools.formats.tokens import GEMMA4_SHOWN, LINE_RULES, PREFIX, SPACE, TokenType
from ggtools.tokenizer.common.convert import Reader, Restored, Vocabulary, unpadded_ids
from ggtools.tokenizer.common.source import SourceTokenizer, Step, cutter
from ggtools.tokenizer.sentencepiece.source import (
    BYTE_TOKENS,
    ESCAPE_SPACES,
    PREPEND_SPACE,
    SentencePieces,
    merges_by_score,
    metaspace,
    scores_by_merge,
    space_normalizers,
)

_SPLITTING_METASPACE = metaspace("always") | {"split": True}


def _wants_space_prefix(source: SourceTokenizer, pieces: SentencePieces) -> bool:
    """llama.cpp adds a space before every stretch of text or before none; a Metaspace chooses.

    The setting that gets fewer stretches of a chat prompt wrong wins. metaspace.prepend_scheme
    is no help: llama.cpp's SentencePiece ignores it.
    """
    if not pieces.leading_space_varies or source.chat is None:
        return pieces.adds_leading_space
    markers = cutter({token.content for token in source.added.values()})
    stretches = markers.split(source.chat.sample_prompt())[::2]
    spaced = [
        pieces.gets_leading_space(stretch, is_first=position == 0)
        for position, stretch in enumerate(stretches)
        if stretch
    ]
    return spaced.count(True) >= spaced.count(False)


def _mark_byte_tokens(vocabulary: Vocabulary) -> None:
    ids = vocabulary.source.ids
    absent = [text for text in BYTE_TOKENS if ids.get(text, vocabulary.rows) >= vocabulary.rows]
    for byte in map(BYTE_TOKENS.__getitem__, absent):
        # Gemma has a plain tab in place of its byte. byte_to_token in llama-vocab.cpp finds it.
        if not chr(byte).isascii() or chr(byte) not in ids:
            raise GGToolsError(f"llama.cpp needs every byte token, but lacks {listing(absent)}")
    vocabulary.types[[ids[text] for text in BYTE_TOKENS if text not in absent]] = TokenType.BYTE


def _note_metaspace(vocabulary: Vocabulary, pieces: SentencePieces, step: Step) -> None:
    differences = vocabulary.differences
    if vocabulary.space_prefix:
        differences.append("Metaspace's rule for leading spaces (it always adds one)")
    elif pieces.adds_leading_space:
        differences.append(
            "Metaspace's rule for leading spaces (it adds none, to suit chat prompts; "
            "start a plain prompt with a space)"
        )
    if step.get("split", True) and any(SPACE in text[1:] for text in pieces.ids):
        differences.append("splitting at spaces")


def _splits_nothing(step: Step, vocabulary: Vocabulary, pieces: SentencePieces) -> bool:
    """Whether a step changes no ids, once spaces are escaped."""
    if step.get("type") == "Digits":
        unmerged = {token.content for token in vocabulary.added.values()} | BYTE_TOKENS.keys()
        merged = (text for text in pieces.ids if len(text) > 1 and text not in unmerged)
        return not any(category(letter)[0] == "N" for text in merged for letter in text)
    return step.get("type") == "Split" and step.get("pattern") == {"String": " "}


def _check_space_rules(vocabulary: Vocabulary, pieces: SentencePieces) -> None:
    """llama.cpp escapes spaces, and does nothing else to a text."""
    others = [step for step in pieces.normalizers if step not in (ESCAPE_SPACES, PREPEND_SPACE)]
    vocabulary.note_normalizers(others)
    escapes = ESCAPE_SPACES in pieces.normalizers
    for step in pieces.pre_tokenizers:
        if step.get("type") == "Metaspace" and step.get("replacement") == SPACE:
            escapes = True
            if not _fits_mmbert(vocabulary, pieces):
                _note_metaspace(vocabulary, pieces, step)
        elif not (escapes and _splits_nothing(step, vocabulary, pieces)):
            escapes = False
            break
    if not escapes:
        rule = json.dumps([*pieces.normalizers, *pieces.pre_tokenizers], ensure_ascii=False)
        raise GGToolsError(f"llama.cpp's SentencePiece cannot split text like this: {rule}")


def _unescape_added_tokens(vocabulary: Vocabulary, pieces: SentencePieces) -> None:
    """llama.cpp matches and prints user-defined tokens as they stand."""
    for index, token in vocabulary.added.items():
        if SPACE not in token.content or token.special:
            continue
        spaced = token.content.replace(SPACE, " ")
        if token.content in pieces.ids and pieces.scores is None:
            vocabulary.types[index] = TokenType.NORMAL  # Merging makes it.
        elif spaced not in vocabulary.source.ids:
            vocabulary.tokens[index] = spaced


def _merges_by_list(pieces: SentencePieces) -> bool:
    """One merge for each token means that the list is not SentencePiece's."""
    made = set()
    for merge in pieces.merges:
        if (token := merge.replace(" ", "")) in made:
            return False
        made.add(token)
    return bool(made)


def _scores(vocabulary: Vocabulary, pieces: SentencePieces) -> np.ndarray:
    if pieces.scores is not None:
        scores = np.zeros(max(vocabulary.rows, len(pieces.scores)), np.float32)
        scores[: len(pieces.scores)] = pieces.scores
        return scores[: vocabulary.rows]
    vocabulary.check_merges()
    scores = np.array(scores_by_merge(pieces.merges, vocabulary.tokens), np.float32)
    if _merges_by_list(pieces):
        vocabulary.differences.append(
            "merging by a list where texts get a leading space or tokens span lines (it joins any "
            "two pieces that spell a token)"
        )
    return scores


def _write_llama(vocabulary: Vocabulary, pieces: SentencePieces) -> None:
    vocabulary.set("model", "llama")
    vocabulary.set("pre", "default")
    vocabulary.set("scores", _scores(vocabulary, pieces))


def _fits_lines(vocabulary: Vocabulary, pieces: SentencePieces) -> bool:
    """The models that merge by a list add no space, and split a text at line ends."""
    if not pieces.merges or vocabulary.space_prefix:
        return False
    return not any("\n" in text and text.strip("\n") for text in vocabulary.source.ids)


def _fits_mmbert(vocabulary: Vocabulary, pieces: SentencePieces) -> bool:
    """That rule adds a space after each line end, as Metaspace does if it is an added token."""
    if not pieces.merges or pieces.pre_tokenizers != [_SPLITTING_METASPACE]:
        return False
    added = {token.content: token for token in vocabulary.added.values()}
    strips_mask = "<mask>" not in added or added["<mask>"].lstrip
    return "\n" in added and strips_mask and PREPEND_SPACE not in pieces.normalizers


def _write_line_rule(vocabulary: Vocabulary, pieces: SentencePieces, name: str) -> None:
    vocabulary.check_merges()
    vocabulary.set("model", "gpt2")
    vocabulary.set_rule(name)
    vocabulary.set("merges", Strings.of(pieces.merges))
    vocabulary.set("clean_spaces", np.False_)


def _write_gemma4(vocabulary: Vocabulary, pieces: SentencePieces) -> None:
    vocabulary.check_merges()
    vocabulary.set("model", "gemma4")
    vocabulary.set("merges", Strings.of(pieces.merges))
    for index, token in vocabulary.added.items():
        if GEMMA4_SHOWN.fullmatch(token.content):
            vocabulary.types[index] = TokenType.USER_DEFINED
    if not vocabulary.source.before:
        vocabulary.differences.append("a way to leave out Gemma 4's BOS")


def write(vocabulary: Vocabulary, preferred_model: str | None) -> None:
    pieces = vocabulary.source.pieces
    assert isinstance(pieces, SentencePieces)
    is_mmbert = _fits_mmbert(vocabulary, pieces)
    vocabulary.space_prefix = not is_mmbert and _wants_space_prefix(vocabulary.source, pieces)
    _mark_byte_tokens(vocabulary)
    _check_space_rules(vocabulary, pieces)
    if (unknown := vocabulary.role("unk")) is not None:
        vocabulary.types[unknown] = TokenType.UNKNOWN
    _unescape_added_tokens(vocabulary, pieces)
    if vocabulary.space_prefix and any(token.normalized for token in vocabulary.added.values()):
        vocabulary.differences.append("matching added tokens after the space prefix")
    vocabulary.set("add_space_prefix", np.bool_(vocabulary.space_prefix))
    if is_mmbert:
        _write_line_rule(vocabulary, pieces, "mmbert")
        vocabulary.lstrip = {"<mask>"}
    elif preferred_model == "gemma4" and _fits_lines(vocabulary, pieces):
        _write_gemma4(vocabulary, pieces)
    elif _merges_by_list(pieces) and _fits_lines(vocabulary, pieces):
        _write_line_rule(vocabulary, pieces, "sarvam-moe")
    else:
        _write_llama(vocabulary, pieces)


def _restored(header: Header, tokens: list[str], types: list[int], space_prefix: bool) -> Restored:
    """All but the merges."""
    tokens = [text.replace(" ", SPACE) if text.isspace() else text for text in tokens]
    unknown = header.count(PREFIX + "unknown_token_id", len(tokens))
    pieces = SentencePieces(
        unpadded_ids(tokens, types),
        normalizers=space_normalizers(space_prefix),
        unknown=tokens[unknown] if unknown < len(tokens) else None,
    )
    return Restored(pieces, tokens, adds_bos=True)


def _read_llama(header: Header, tokens: list[str], types: list[int]) -> Restored:
    scores = header.items(PREFIX + "scores", "FLOAT32", "INT32", default=[0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise header.error(PREFIX + "scores", "does not have one score for each token")
    restored = _restored(header, tokens, types, header.flag(PREFIX + "add_space_prefix", True))
    mergeable = {
        text: index
        for text, index in restored.pieces.ids.items()
        if types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    restored.pieces.merges = merges_by_score(mergeable, scores)
    return restored


def _read_gemma4(header: Header, tokens: list[str], types: list[int]) -> Restored:
    restored = _restored(header, tokens, types, space_prefix=False)
    restored.pieces.merges = header.items(PREFIX + "merges", "STRING")
    return restored


def _read_line_rule(header: Header, tokens: list[str], types: list[int]) -> Restored:
    restored = _read_gemma4(header, tokens, types)
    name = header.text(PREFIX + "pre")
    if name == "mmbert":
        restored.pieces.pre_tokenizers = [_SPLITTING_METASPACE]
    return restored._replace(adds_bos=name in ("gemma4", "granite-embed-multi-311m"))


READERS: dict[str, Reader] = {"llama": _read_llama, "gemma4": _read_gemma4}
READERS |= {f"gpt2/{name}": _read_line_rule for name in LINE_RULES}
