"""Vocabularies in tiktoken's form: tokens ranked in order of merging, with no list of merges.

After TikTokenConverter in transformers' convert_slow_tokenizer.py, and MistralConverter in its
integrations/mistral/tokenizer.py.
"""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from ggtools.errors import GGToolsError
from ggtools.source.settings import Settings
from ggtools.tokenizer.byte_level.alphabet import as_letters
from ggtools.tokenizer.byte_level.source import ByteLevelPieces
from ggtools.tokenizer.byte_level.splitting import KIMI_SPLIT
from ggtools.tokenizer.byte_level.steps import split_by

# DEPRECATED_SPECIAL_TOKENS in mistral-common's tokens/tokenizers/tekken.py.
_EARLY_TEKKEN_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_EARLY_TEKKEN_VERSIONS = ("v1", "v2", "v3", "v7")
_MOST_TEKKEN_SPECIALS = 100_000
_KIMI_MODULES = ("tokenization_kimi", "tokenization_moonshot")
_KIMI_RESERVED = 256


class _RankedPieces(ByteLevelPieces):
    merges_are_derived = True


class _TekkenPieces(_RankedPieces):
    default_bos = "<s>"  # mistral-common starts every text with it.
    default_roles: ClassVar[dict[str, str]] = {
        "bos": "<s>",
        "eos": "</s>",
        "unk": "<unk>",
        "pad": "<pad>",
    }


def _ids(entries: Iterable[tuple[Any, Any]], first: int, origin: str) -> dict[str, int]:
    """From each token in base64 and its rank. The ids start at `first`."""
    ids: dict[str, int] = {}
    try:
        for encoded, rank in entries:
            token = as_letters(base64.b64decode(encoded, validate=True))
            if not token or token in ids or int(rank) != len(ids):
                raise ValueError
            ids[token] = first + len(ids)
    except (ValueError, TypeError, OverflowError):
        raise GGToolsError(
            f"{origin}: token number {len(ids)} must be a new one, in base64, with that rank"
        ) from None
    if not ids:
        raise GGToolsError(f"{origin} has no tokens")
    return ids


def _merges(ids: dict[str, int]) -> Iterator[str]:
    """tiktoken joins any two tokens that spell a third, the third of lowest rank first."""
    for token in ids:
        lefts = [
            left
            for cut in range(1, len(token))
            if (left := token[:cut]) in ids and token[cut:] in ids
        ]
        for left in sorted(lefts, key=ids.__getitem__):
            yield f"{left} {token[len(left) :]}"


def _special(index: int, text: str) -> dict[str, Any]:
    return {"id": index, "content": text, "special": True}


def _tekken_specials(tekken: Settings) -> list[str]:
    """They come before the ranked tokens."""
    config = tekken.section("config")
    if tekken.has("special_tokens"):
        entries = [Settings(each, tekken.origin) for each in tekken.items("special_tokens", dict)]
        by_rank = {entry.count("rank", least=0): entry.values.get("token_str") for entry in entries}
        texts = [text for rank in range(len(entries)) if isinstance(text := by_rank.get(rank), str)]
        if len(set(texts) - {""}) < len(entries):
            raise GGToolsError(f"{tekken.origin}: special_tokens must be distinct, ranked from 0")
    elif config.word("version", "v3") in _EARLY_TEKKEN_VERSIONS:
        texts = _EARLY_TEKKEN_SPECIALS.split()
    else:
        raise GGToolsError(f"{tekken.origin} has no special_tokens, which its version requires")
    count = config.count("default_num_special_tokens", len(texts), least=len(texts))
    if count > _MOST_TEKKEN_SPECIALS:
        raise config.error("default_num_special_tokens", "which is too many")
    return texts + [f"<SPECIAL_{index}>" for index in range(len(texts), count)]


def from_tekken(tekken: Settings) -> ByteLevelPieces:
    """It empties `tekken`'s vocabulary, which takes more memory than the result."""
    config = tekken.section("config")
    pattern = config.values.get("pattern")
    if not isinstance(pattern, str):
        raise config.error("pattern", "but must be a regular expression")
    specials = _tekken_specials(tekken)
    first = len(specials)
    entries = tekken.items("vocab", dict)
    # The file may hold more tokens than the model uses.
    size = config.count("default_vocab_size", first + len(entries), least=first + 1)
    used = ((entry.get("token_bytes"), entry.get("rank")) for entry in entries[: size - first])
    ids = _ids(used, first, tekken.origin)
    entries.clear()
    return _TekkenPieces(
        ids,
        list(_merges(ids)),
        pre_tokenizers=split_by(pattern),
        added=[_special(index, text) for index, text in enumerate(specials)],
        ignore_merges=True,
    )


def _is_kimis(config: Settings) -> bool:
    if config.has("auto_map"):
        return any(f"{name}." in json.dumps(config.values["auto_map"]) for name in _KIMI_MODULES)
    return config.word("tokenizer_class", "") == "tiktokentokenizer"


def from_tiktoken(text: str, config: Settings) -> ByteLevelPieces:
    """The splitting rule and the reserved tokens are in the model's code, which is never run."""
    if not _is_kimis(config):
        raise GGToolsError(
            "tiktoken.model holds no splitting rule, and tokenizer_config.json does not name "
            "Kimi's TikTokenTokenizer, the only one whose rule is known; add a tokenizer.json"
        )
    lines = (line.strip().partition(" ")[::2] for line in text.split("\n") if line.strip())
    ids = _ids(lines, 0, "tiktoken.model")
    named = config.section("added_tokens_decoder").values
    reserved = [
        index for index in range(len(ids), len(ids) + _KIMI_RESERVED) if str(index) not in named
    ]
    return _RankedPieces(
        ids,
        list(_merges(ids)),
        pre_tokenizers=split_by(KIMI_SPLIT),
        added=[_special(index, f"<|reserved_token_{index}|>") for index in reserved],
        ignore_merges=True,
    )
