"""The way back: a source tokenizer from GGUF keys, and the files that transformers loads."""

import json
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.folder import TEMPLATES_FOLDER
from ggtools.formats.header import Header
from ggtools.formats.sampling import read_sampling
from ggtools.formats.tokens import (
    CUT_OUT,
    PREFIX,
    STOP_KEYS,
    SUPPRESSED,
    TEMPLATE,
    TYPE_COUNT,
    TokenType,
)
from ggtools.source.settings import Settings
from ggtools.tokenizer.common.convert import Restored
from ggtools.tokenizer.common.runtime import model_name
from ggtools.tokenizer.common.source import MATCHING_FLAGS, AddedToken, Pieces, SourceTokenizer
from ggtools.tokenizer.convert.kinds import reader_of
from ggtools.tokenizer.convert.to_gguf import ROLE_KEYS
from ggtools.tokenizer.source.encoding import tokenizer_json

_GENERATION_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}


def inexpressible(tokenizer: SourceTokenizer) -> dict[str, Any]:
    """What no GGUF key holds, for `read_tokenizer` to get back."""
    pieces = tokenizer.pieces
    kept: dict[str, Any] = {
        flag: [index for index, token in tokenizer.added.items() if getattr(token, flag)]
        for flag in MATCHING_FLAGS
    }
    if pieces.steps_fit_json:
        kept["normalizers"] = pieces.normalizers
        kept["pre_tokenizers"] = pieces.pre_tokenizers
        kept["ignore_merges"] = pieces.ignore_merges
    if len(tokenizer.before) > 1:
        kept["before"] = tokenizer.before
    return kept


def _restore_steps(pieces: Pieces, kept: Settings) -> None:
    if kept.has("pre_tokenizers"):
        pieces.normalizers = kept.items("normalizers", dict)
        pieces.pre_tokenizers = kept.items("pre_tokenizers", dict)
        pieces.ignore_merges = kept.flag("ignore_merges")


def _added_tokens(tokens: list[str], types: list[int], kept: Settings) -> dict[int, AddedToken]:
    flagged = {flag: set(kept.items(flag, int)) for flag in MATCHING_FLAGS}
    added = {}
    for index, token_type in enumerate(types):
        if token_type in CUT_OUT:
            flags = {flag: index in ids for flag, ids in flagged.items()}
            special = token_type != TokenType.USER_DEFINED
            added[index] = AddedToken(tokens[index], special, **flags)
    return added


def _read_special_tokens(tokenizer: SourceTokenizer, header: Header, restored: Restored) -> None:
    def stated(key: str) -> int | None:
        index = header.count(PREFIX + key, -1)
        return index if index in tokenizer.texts else None

    roles = tokenizer.roles
    for role, key in (ROLE_KEYS | {"eos": "eos_token_id"}).items():
        if (index := stated(key)) is not None:
            roles[role] = index
    if (end := stated("eot_token_id")) is not None and tokenizer.is_special(end):
        roles["eot"] = end
    named = [index for index in map(stated, STOP_KEYS) if index is not None]
    listed = header.items(PREFIX + "eos_token_ids", "INT32", "UINT32", default=[])
    tokenizer.stops = list(dict.fromkeys(named + listed))
    if "bos" in roles and header.flag(PREFIX + "add_bos_token", restored.adds_bos):
        tokenizer.before = [roles["bos"]]
    if "eos" in roles and header.flag(PREFIX + "add_eos_token", restored.adds_eos):
        tokenizer.after = [roles["eos"]]
    if restored.end_key and (end := stated(restored.end_key)) is not None:
        tokenizer.after = [end]
    if PREFIX + "seperator_token_id" in header:
        is_doubled = header.flag(PREFIX + "add_sep_token", False) and not restored.end_key
        tokenizer.between = tokenizer.after * (2 if is_doubled else 1)
        tokenizer.types_second_text = header.count(TYPE_COUNT, 0) > 1 and not is_doubled


def _templates(header: Header) -> dict[str, str]:
    templates = {}
    for key in header.checkpoint.metadata:
        name = "default" if key == TEMPLATE else key.removeprefix(f"{TEMPLATE}.")
        # The name becomes a file's.
        if name != key and name.isascii() and name.replace("_", "").isalnum():
            templates[name] = header.text(key)
    return templates


def read_tokenizer(header: Header, kept: Settings) -> SourceTokenizer | None:
    """`kept` is what `inexpressible` gave, or empty for another converter's file."""
    model = model_name(header)
    if model in ("none", "no_vocab"):
        return None
    tokens = header.items(PREFIX + "tokens", "STRING")
    types = header.items(PREFIX + "token_type", "INT32", default=[TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise header.error(PREFIX + "token_type", "does not have one type for each token")
    if (reader := reader_of(model)) is None:
        raise GGToolsError(f"a tokenizer of model {model!r} cannot be written as a tokenizer.json")
    restored = reader(header, tokens, types)
    _restore_steps(restored.pieces, kept)
    tokenizer = SourceTokenizer(restored.pieces, _added_tokens(restored.tokens, types, kept))
    _read_special_tokens(tokenizer, header, restored)
    before = [index for index in kept.items("before", int) if index in tokenizer.texts]
    tokenizer.before = tokenizer.before or before
    tokenizer.suppressed = header.items(SUPPRESSED, "INT32", default=[])
    tokenizer.sampling = read_sampling(header.checkpoint.metadata)
    tokenizer.templates = _templates(header)
    return tokenizer


def generation_settings(tokenizer: SourceTokenizer) -> dict[str, Any]:
    """What generation_config.json holds besides the special tokens' ids."""
    stated = tokenizer.sampling
    settings: dict[str, Any] = {
        theirs: stated[ours] for ours, theirs in _GENERATION_NAMES.items() if ours in stated
    }
    if settings.get("temperature", 1) <= 0:
        settings = {"do_sample": False}
    elif settings:
        settings["do_sample"] = True
    if settings.get("top_k", 0) < 0:
        settings["top_k"] = 0
    if settings.get("min_p") == 0:
        del settings["min_p"]
    if stated.get("penalty_repeat", 1) != 1:
        settings["repetition_penalty"] = stated["penalty_repeat"]
    if tokenizer.suppressed:
        settings["suppress_tokens"] = tokenizer.suppressed
    return settings


def tokenizer_files(tokenizer: SourceTokenizer, context: int) -> dict[str, str]:
    """Each file's name and text."""
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.texts[index] for role, index in tokenizer.roles.items()},
    }
    if tokenizer.types_second_text:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    files = {
        "tokenizer.json": json.dumps(tokenizer_json(tokenizer), ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n",
    }
    for name, text in tokenizer.templates.items():
        path = "chat_template.jinja" if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja"
        files[path] = text
    return files
