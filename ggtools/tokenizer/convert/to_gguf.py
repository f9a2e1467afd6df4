"""A source tokenizer as GGUF keys, with notes on whatever llama.cpp will do differently."""

import re
from typing import NamedTuple

import numpy as np

from ggtools.errors import GGToolsError, listing
from ggtools.formats.checkpoint import Metadata, Strings
from ggtools.formats.sampling import sampling_keys
from ggtools.formats.tokens import (
    PREFIX,
    STOP_KEYS,
    SUPPRESSED,
    TEMPLATE,
    TokenType,
    spelled_stops,
    template_key,
)
from ggtools.tokenizer.common.convert import Vocabulary
from ggtools.tokenizer.common.source import SourceTokenizer
from ggtools.tokenizer.convert.kinds import writer_of
from ggtools.tokenizer.source.reach import example, excerpt, short_texts, within_reach

ROLE_KEYS = {"bos": "bos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
# No key stores rstrip. At the end of llama_vocab::impl::load, in src/llama-vocab.cpp, a
# general.name like this sets it on every special token but these.
_RSTRIP_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_NEVER_STRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class Translation(NamedTuple):
    keys: Metadata
    name: str
    """A general.name that does not disturb tokenizing."""
    notes: list[str]


def _first_token(vocabulary: Vocabulary) -> int | None:
    """The token that llama.cpp is to put before a text. It adds one at most."""
    source = vocabulary.source
    if not all(index in source.texts for index in source.before):
        raise GGToolsError("tokenizer.json's post-processor adds an id that is not a token")
    if len(source.before) <= 1:
        return next(iter(source.before), None)
    start = "".join(source.texts[index] for index in source.before)
    problem = f"every text starts with {start!r}, and llama.cpp can add only one token"
    if not source.generates:
        raise GGToolsError(problem)
    # Like GLM-4's [gMASK]<sop>. A chat template writes them itself.
    vocabulary.notes.append(f"{problem}; none is added, so start a plain prompt with them")
    return None


def _write_special_tokens(vocabulary: Vocabulary) -> None:
    source = vocabulary.source
    if source.after not in ([], source.stops[:1]):
        raise GGToolsError(
            f"the post-processor ends a text with the ids {source.after}; llama.cpp can add only "
            "the EOS token"
        )
    roles = {role: vocabulary.role(role) for role in ROLE_KEYS}
    if (first := _first_token(vocabulary)) is not None:
        roles["bos"] = first
    for role, index in roles.items():
        if index is not None:
            vocabulary.set(ROLE_KEYS[role], np.uint32(index))
    vocabulary.set("add_bos_token", np.bool_(first is not None))
    vocabulary.set("add_eos_token", np.bool_(source.after != []))
    if source.after and (not source.generates or source.pieces.ignores_spaces):
        _write_separator(vocabulary)


def _write_separator(vocabulary: Vocabulary) -> None:
    """llama.cpp's server parts a query from its document with EOS, and then this token."""
    source = vocabulary.source
    is_doubled = source.between == source.after * 2
    vocabulary.set("seperator_token_id", np.uint32(source.after[0]))
    vocabulary.set("add_sep_token", np.bool_(is_doubled))


def _write_harmless_stop(vocabulary: Vocabulary) -> None:
    """Left unset, llama.cpp would stop at some ordinary token: 11, or 2."""
    spare = np.flatnonzero(np.isin(vocabulary.types, (TokenType.UNUSED, TokenType.CONTROL)))
    if not len(spare):
        raise GGToolsError(
            "the tokenizer has no EOS token; name one as eos_token in tokenizer_config.json"
        )
    if vocabulary.source.generates:
        vocabulary.notes.append("the model has no stop token, so generation will not end by itself")
    vocabulary.set(STOP_KEYS[0], np.uint32(spare[-1]))


def _write_stops(vocabulary: Vocabulary) -> None:
    source = vocabulary.source
    stops = source.stops
    spelled = spelled_stops(source.ids)
    dependable = spelled_stops(source.ids, in_every_build=True)
    others = [index for index in stops[1:] if index not in dependable]
    others.sort(key=lambda index: index in spelled)
    # The tokenizer's eot_token gets its own key, unless a stop token needs the room.
    if (end := vocabulary.role("eot")) is not None:
        rest = [index for index in others if index != end]
        if len(rest) <= 1:
            others = [end, *rest]
    named = stops[:1] + others
    for key, index in zip(STOP_KEYS, named, strict=False):
        vocabulary.set(key, np.uint32(index))
    if len(stops) > 1:
        vocabulary.set("eos_token_ids", np.array(stops, np.int32))  # Ollama's key.
    if lost := [index for index in named[len(STOP_KEYS) :] if index not in spelled]:
        texts = listing(source.texts[index] for index in lost)
        vocabulary.notes.append(
            f"llama.cpp has room for three stop tokens, and will not stop at {texts}"
        )


def _write_templates(vocabulary: Vocabulary) -> None:
    keys = {template_key(name): text for name, text in vocabulary.source.templates.items()}
    vocabulary.keys |= keys
    if TEMPLATE not in keys and vocabulary.source.generates:
        vocabulary.notes.append("the model has no chat template")
    if names := [key.removeprefix(f"{TEMPLATE}.") for key in keys if key != TEMPLATE]:
        vocabulary.keys[f"{TEMPLATE}s"] = Strings.of(names)


def _write_generation(vocabulary: Vocabulary) -> None:
    source = vocabulary.source
    vocabulary.keys |= sampling_keys(source.sampling)
    if source.suppressed:
        vocabulary.keys[SUPPRESSED] = np.array(source.suppressed, np.int32)


def _rstrip_by_name(vocabulary: Vocabulary) -> set[str]:
    """The tokens with rstrip, if they are just those to which a name can give it. Else none."""
    tokens = vocabulary.added.values()
    texts = {token.content for token in tokens}
    stripping = {token.content for token in tokens if token.rstrip}
    fits = texts >= _NEVER_STRIPPED | {"</s>"} and stripping == texts - _NEVER_STRIPPED
    return stripping if fits else set()


def _name(name: str, rstrip: bool) -> str:
    """A name that switches rstrip on if it is wanted, and not by accident."""
    if not rstrip:
        return _RSTRIP_NAME.sub(r"\1 3", name)
    return name if _RSTRIP_NAME.search(name) else f"{name} (Phi-3)"


def renamed(former: str, name: str) -> str:
    """The new name, so spelled that llama.cpp tokenizes as it did under the former."""
    return _name(name, rstrip=_RSTRIP_NAME.search(former) is not None)


def _note_differences(vocabulary: Vocabulary, rstrip: set[str]) -> None:
    lacking = ("lstrip", "single_word") if rstrip else ("lstrip", "rstrip", "single_word")
    for flag in ("single_word",) if vocabulary.source.pieces.ignores_spaces else lacking:
        flagged = [token.content for token in vocabulary.added.values() if getattr(token, flag)]
        if flag == "lstrip":
            flagged = [text for text in flagged if text not in vocabulary.lstrip]
        if flagged:
            vocabulary.differences.append(f"{flag} on {listing(flagged, 3)}")
    if not vocabulary.differences:
        return
    texts = short_texts(vocabulary.source)
    small = excerpt(vocabulary.source, texts)
    shown = example(small, within_reach(small, vocabulary.space_prefix, rstrip), texts)
    vocabulary.notes.append(
        "llama.cpp will tokenize some texts differently, as it lacks: "
        f"{'; '.join(vocabulary.differences)}{shown}"
    )


def translate_tokenizer(
    source: SourceTokenizer, rows: int, name: str, preferred_model: str | None = None
) -> Translation:
    """The keys for an embedding of so many rows.

    `preferred_model` is a tokenizer.ggml.model to write in place of the kind's usual one, if
    the tokenizer fits it.
    """
    vocabulary = Vocabulary(source, rows)
    writer_of(source.pieces)(vocabulary, preferred_model)
    vocabulary.set("tokens", Strings.of(vocabulary.tokens))
    vocabulary.set("token_type", vocabulary.types)
    _write_special_tokens(vocabulary)
    if source.stops:
        _write_stops(vocabulary)
    else:
        _write_harmless_stop(vocabulary)
    _write_templates(vocabulary)
    _write_generation(vocabulary)
    rstrip = _rstrip_by_name(vocabulary)
    _note_differences(vocabulary, rstrip)
    return Translation(vocabulary.keys, _name(name, bool(rstrip)), vocabulary.notes)


def without_tokenizer() -> Metadata:
    return {PREFIX + "model": "none"}
