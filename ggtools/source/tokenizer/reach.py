"""How near llama.cpp can come to a source tokenizer, and a text that shows the gap."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from ggtools.formats.tokens import NOT_LOWER, NOT_UPPER, SPACE
from ggtools.source.tokenizer.encoding import SourceEncoder
from ggtools.source.tokenizer.pieces import (
    ESCAPE_SPACES,
    LOWER,
    PREPEND_SPACE,
    UPPER,
    merges_by_score,
    scores_by_merge,
)
from ggtools.source.tokenizer.tokenizer import Added, SourceTokenizer

_SHORT_TEXTS = (
    "Hello",
    " Hello",
    "cafe\u0301",
    "café",
    "\ufb01ne",
    "two  spaces ",
    "a\n\n    b",
    "'The'",
    "it's",
    "iPhone",
    "2025",
    "caféAu ÉcoleÉté",
    "ПриветМир",
    "हिन्दी भाषा",
    "สวัสดี",
    "the nation is interesting",
)


def within_reach(
    source: SourceTokenizer, space_prefix: bool, stripping: Collection[str]
) -> SourceTokenizer:
    """The source's tokenizer, less the features that llama.cpp lacks."""
    pieces = replace(source.pieces, normalizers=[], sentencepiece=None)
    if pieces.byte_fallback:
        pieces.normalizers = [PREPEND_SPACE, ESCAPE_SPACES] if space_prefix else [ESCAPE_SPACES]
        pieces.pre_tokenizers = []
        if pieces.scores is None:
            texts = (source.texts.get(index, "") for index in range(max(source.texts) + 1))
            pieces.scores = scores_by_merge(pieces.merges, texts)
        pieces.merges = merges_by_score(
            {t: i for t, i in pieces.ids.items() if source.ids.get(t) == i}, pieces.scores
        )
    else:
        rules = json.dumps(pieces.pre_tokenizers)
        for exact, rough in ((UPPER, NOT_LOWER), (LOWER, NOT_UPPER)):
            rules = rules.replace(json.dumps(exact)[1:-1], json.dumps(rough)[1:-1])
        pieces.pre_tokenizers = json.loads(rules)
    added = {
        i: Added(t.content, t.special, rstrip=t.rstrip and t.content in stripping)
        for i, t in source.added.items()
    }
    return replace(source, pieces=pieces, added=added)


def short_texts(source: SourceTokenizer) -> list[str]:
    """Texts on which tokenizers tend to part, with one for each flag of the added tokens."""
    texts = list(_SHORT_TEXTS)
    for flag in ("lstrip", "rstrip", "single_word", "normalized"):
        flagged = [token.content for token in source.added.values() if getattr(token, flag)]
        texts += [form.format(token) for token in flagged[:2] for form in ("a {} b", "a{}b")]
    return texts


def excerpt(source: SourceTokenizer, texts: Sequence[str]) -> SourceTokenizer:
    """Only the tokens and merges that these texts can use: it loads in no time."""
    from tokenizers.pre_tokenizers import ByteLevel

    if source.pieces.byte_fallback:
        spelled = [SPACE + text.replace(" ", SPACE) for text in texts]
        usable = {f"<0x{byte:02X}>" for byte in range(256)}
    else:
        as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
        spelled = [as_bytes.pre_tokenize_str(text)[0][0] for text in texts]
        usable = set(ByteLevel.alphabet())
    for text in spelled:
        usable.update(text[start:end] for end in range(len(text) + 1) for start in range(end))
    ids = {text: source.pieces.ids[text] for text in usable if text in source.pieces.ids}
    merges = [
        merge
        for merge in source.pieces.merges
        if merge.replace(" ", "") in ids and all(part in ids for part in merge.split(" "))
    ]
    joined = "\0".join(texts)
    added = {index: token for index, token in source.added.items() if token.content in joined}
    return SourceTokenizer(replace(source.pieces, ids=ids, merges=merges), added)


def example(first: SourceTokenizer, second: SourceTokenizer, texts: Sequence[str]) -> str:
    """The end of a note: a text to which the two give other ids, if one of these is such."""
    one, other = SourceEncoder(first), SourceEncoder(second)
    text = next((text for text in texts if one.encode(text) != other.encode(text)), None)
    return "" if text is None else f". The ids differ on {text!a}"
