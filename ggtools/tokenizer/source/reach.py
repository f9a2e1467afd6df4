"""How near llama.cpp can come to a source tokenizer, and a text that shows the gap."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ggtools.tokenizer.common.source import MATCHING_FLAGS, AddedToken, SourceTokenizer
from ggtools.tokenizer.source.encoding import SourceEncoder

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
    source: SourceTokenizer, space_prefix: bool, rstrip: Collection[str]
) -> SourceTokenizer:
    """The source's tokenizer, less the features that llama.cpp lacks.

    `space_prefix` is the file's add_space_prefix, and `rstrip` the tokens that keep that flag.
    """
    pieces = source.pieces.within_reach(source, space_prefix)
    added = {
        index: AddedToken(
            token.content, token.special, rstrip=token.rstrip and token.content in rstrip
        )
        for index, token in source.added.items()
    }
    return replace(source, pieces=pieces, added=added)


def short_texts(source: SourceTokenizer) -> list[str]:
    """Texts on which tokenizers tend to part, with one for each flag of the added tokens."""
    texts = list(_SHORT_TEXTS)
    for flag in MATCHING_FLAGS:
        flagged = [token.content for token in source.added.values() if getattr(token, flag)]
        texts += [form.format(token) for token in flagged[:2] for form in ("a {} b", "a{}b")]
    return texts


def excerpt(source: SourceTokenizer, texts: Sequence[str]) -> SourceTokenizer:
    """Only the tokens and merges that these texts can use: it loads in no time."""
    usable = source.pieces.usable_tokens(texts)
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
    one = SourceEncoder(first)
    other = SourceEncoder(second)
    text = next((text for text in texts if one.encode(text) != other.encode(text)), None)
    return "" if text is None else f". The ids differ on {text!a}"
