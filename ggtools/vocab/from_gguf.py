"""The way back: a source tokenizer from GGUF keys, and the files that transformers loads."""

import json
from dataclasses import asdict, replace
from typing import Any

from ggtools.errors import GGToolsError
from ggtools.formats.folder import TEMPLATES_FOLDER
from ggtools.formats.header import Header
from ggtools.formats.sampling import read_sampling
from ggtools.formats.tokens import (
    CUT_OUT,
    PREFIX,
    SPACE,
    STOP_KEYS,
    SUPPRESSED,
    TEMPLATE,
    TokenType,
)
from ggtools.source.settings import Settings
from ggtools.source.tokenizer import Added, SourceTokenizer
from ggtools.source.tokenizer.encoding import tokenizer_json
from ggtools.source.tokenizer.pieces import ESCAPE_SPACES, PREPEND_SPACE, Pieces, merges_by_score
from ggtools.vocab.splitting import BY_NAME
from ggtools.vocab.to_gguf import ROLE_KEYS

_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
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
        flag: [index for index, token in tokenizer.added.items() if asdict(token)[flag]]
        for flag in _FLAGS
    }
    if pieces.sentencepiece is None or (
        pieces.pre_tokenizers and pieces.normalizers == [ESCAPE_SPACES]
    ):
        kept |= {"normalizers": pieces.normalizers, "pre_tokenizers": pieces.pre_tokenizers}
        kept["ignore_merges"] = pieces.ignore_merges
    return kept


def _pieces(header: Header, ids: dict[str, int], types: list[int]) -> tuple[Pieces, bool]:
    """Also returns whether BOS is added by default."""
    model = header.text(PREFIX + "model")
    if model == "gpt2":
        name = header.text(PREFIX + "pre", "default")
        if name not in BY_NAME:
            raise GGToolsError(f"the pre-tokenizer {name!r} cannot be written as a tokenizer.json")
        merges, rule = header.items(PREFIX + "merges", "STRING"), BY_NAME[name]
        return Pieces(
            ids, merges, [], rule.steps(), ignore_merges=rule.ignore_merges
        ), rule.ignore_merges
    if model == "gemma4":
        return Pieces(
            ids, header.items(PREFIX + "merges", "STRING"), [ESCAPE_SPACES], byte_fallback=True
        ), True
    if model != "llama":
        raise GGToolsError(f"a tokenizer of model {model!r} cannot be written as a tokenizer.json")
    scores = header.items(PREFIX + "scores", "FLOAT32", "INT32", default=[0.0] * len(types))
    if len(scores) != len(types):
        raise header.error(PREFIX + "scores", "does not have one score for each token")
    mergeable = {
        text: i for text, i in ids.items() if types[i] in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    normalizers = [PREPEND_SPACE] * header.flag(PREFIX + "add_space_prefix", True) + [ESCAPE_SPACES]
    return Pieces(ids, merges_by_score(mergeable, scores), normalizers, byte_fallback=True), True


def read_tokenizer(header: Header, kept: Settings) -> SourceTokenizer | None:
    if header.text(PREFIX + "model", "none") in ("none", "no_vocab"):
        return None
    tokens = header.items(PREFIX + "tokens", "STRING")
    types = header.items(PREFIX + "token_type", "INT32", default=[TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise header.error(PREFIX + "token_type", "does not have one type for each token")
    if header.text(PREFIX + "model") != "gpt2":
        tokens = [t.replace(" ", SPACE) if t.isspace() else t for t in tokens]
    ids = {
        text: index
        for index, text in enumerate(tokens)
        if (types[index], text) != (TokenType.UNUSED, f"[PAD{index}]")
    }
    pieces, usual_bos = _pieces(header, ids, types)
    if kept.has("pre_tokenizers"):
        pieces.normalizers = kept.items("normalizers", dict)
        pieces.pre_tokenizers = kept.items("pre_tokenizers", dict)
        pieces.ignore_merges = kept.flag("ignore_merges")
    tokenizer = SourceTokenizer(pieces)
    for index in (index for index, kind in enumerate(types) if kind in CUT_OUT):
        tokenizer.added[index] = Added(tokens[index], types[index] != TokenType.USER_DEFINED)
    for flag in _FLAGS:
        for index in set(kept.items(flag, int)) & tokenizer.added.keys():
            tokenizer.added[index] = replace(tokenizer.added[index], **{flag: True})  # type: ignore[arg-type]

    def named(keys: dict[str, str]) -> dict[str, int]:
        found = {role: header.count(PREFIX + key, len(tokens)) for role, key in keys.items()}
        return {role: index for role, index in found.items() if index in tokenizer.texts}

    roles = tokenizer.roles = named(ROLE_KEYS | {"eos": STOP_KEYS[0]})
    listed = header.items(PREFIX + "eos_token_ids", "INT32", "UINT32", default=[])
    tokenizer.stops = list(
        dict.fromkeys([*named({key: key for key in STOP_KEYS}).values(), *listed])
    )
    end = header.count(PREFIX + "eot_token_id", len(tokens))
    if end in tokenizer.added and tokenizer.added[end].special:
        roles["eot"] = end
    tokenizer.suppressed = header.items(SUPPRESSED, "INT32", default=[])
    tokenizer.sampling = read_sampling(header.checkpoint.metadata)
    if pieces.byte_fallback and "unk" in roles:
        pieces.unknown = tokens[roles["unk"]]
    if "bos" in roles and header.flag(PREFIX + "add_bos_token", usual_bos):
        tokenizer.before = [roles["bos"]]
    if "eos" in roles and header.flag(PREFIX + "add_eos_token", False):
        tokenizer.after = [roles["eos"]]
    for key in header.checkpoint.metadata:
        name = "default" if key == TEMPLATE else key.removeprefix(f"{TEMPLATE}.")
        if name != key and name.isascii() and name.replace("_", "").isalnum():
            tokenizer.templates[name] = header.text(key)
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
    files = {
        "tokenizer.json": json.dumps(tokenizer_json(tokenizer), ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n",
    }
    for name, text in tokenizer.templates.items():
        files[
            "chat_template.jinja" if name == "default" else f"{TEMPLATES_FOLDER}/{name}.jinja"
        ] = text
    return files
