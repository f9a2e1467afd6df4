"""Turns text that a user typed into a GGUF value of the type that llama.cpp demands."""

import json
import re
from typing import Any

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.formats.checkpoint import Strings, Value
from ggtools.formats.header import type_name

_SCALARS = (
    "UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64",
    "FLOAT32", "FLOAT64", "BOOL", "STRING",
)  # fmt: skip
_PER_LAYER = r"(feed_forward_length|head_count(_kv)?|sliding_window_pattern)$"
_KNOWN = {
    r"^general\.(architecture|type|name|author|version|organization|basename|finetune|description"
    r"|quantized_by|size_label|license(\.name|\.link)?|(.*\.)?(url|doi|uuid|repo_url))$": "STRING",
    r"^general\.(tags|languages|datasets)$"
    r"|^tokenizer\.(chat_templates|ggml\.(tokens|merges))$": "[STRING]",
    r"^tokenizer\.(chat_template(\..*)?|ggml\.(model|pre))$|\.rope\.scaling\.type$": "STRING",
    r"^general\.sampling\.sequence$|^tokenizer\.ggml\.metaspace\.prepend_scheme$": "STRING",
    r"^tokenizer\.ggml\.suppress_tokens$": "[INT32]",
    r"^tokenizer\.ggml\.(clean_spaces|dna_auto_tags|normalizer\.\w+)$": "BOOL",
    r"^tokenizer\.ggml\.(token_type|eos_token_ids)$|\.rope\.dimension_sections$": "[INT32]",
    r"^tokenizer\.ggml\.scores$": "[FLOAT32]",
    r"^tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces)$|\.(finetuned|causal)$": "BOOL",
    r"^general\.sampling\.(top_k|penalty_last_n|mirostat)$": "INT32",
    r"^general\.sampling\.(?!sequence)|(_epsilon|_softcapping|[._]scale|\.freq_base(_swa)?)$"
    r"|\.rope\.(scale_linear|scaling\.(\w*factor|yarn_\w+))$": "FLOAT32",
    r"^general\.(file_type|quantization_version|alignment)$|_token_id$|\.ssm\.\w+$"
    r"|(_length|_count)(_swa|_kv)?$"
    r"|\.(sliding_window(_pattern)?|vocab_size|shared_kv_layers)$": "UINT32",
}
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def demanded_type(key: str, architecture: str) -> str | None:
    if not key.startswith(("general.", "tokenizer.", f"{architecture}.")):
        return None
    return next((kind for pattern, kind in _KNOWN.items() if re.search(pattern, key)), None)


def _natural_type(value: object) -> str:
    if isinstance(value, list):
        kinds = {_natural_type(item).replace("UINT32", "INT32") for item in value}
        return f"[{'FLOAT32' if 'FLOAT32' in kinds else min(kinds, default='STRING')}]"
    if type(value) is int:
        return "UINT32" if 0 <= value < 2**32 else "INT32" if -(2**31) <= value < 0 else "INT64"
    return {"bool": "BOOL", "float": "FLOAT32"}.get(type(value).__name__, "STRING")


def _scalar(value: Any, kind: str) -> Any:
    if kind == "STRING":
        return value if isinstance(value, str) else json.dumps(value)
    text = str(value).strip().lower()
    if kind == "BOOL":
        return np.bool_(_TRUTH[text])
    with np.errstate(over="raise"):
        number = np.dtype(kind.lower()).type(float(text) if kind.startswith("FLOAT") else int(text))
    if not np.isfinite(number):
        raise ValueError(text)
    return number


def typed_value(
    spec: str, value: object, existing: dict[str, Value], architecture: str
) -> tuple[str, Value]:
    """`spec` is KEY or KEY:TYPE. An unknown key keeps the type it has, or takes the value's."""
    key, _, stated = spec.rpartition(":")
    if not key or stated.upper().strip("[]") not in _SCALARS:
        key, stated = spec, ""
    if not key:
        raise GGToolsError("a key's name cannot be empty")
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = value
    demanded = demanded_type(key, architecture)
    if demanded and isinstance(parsed, list) and re.search(_PER_LAYER, key):
        demanded = _natural_type(parsed)
    if demanded and stated and stated.upper() != demanded:
        raise GGToolsError(f"llama.cpp demands {demanded} for {key}, not {stated}")
    kind = (
        stated.upper()
        or demanded
        or (type_name(existing[key]) if key in existing else _natural_type(parsed))
    )
    try:
        if not kind.startswith("["):
            return key, _scalar(value, kind)
        if not isinstance(parsed, list):
            raise TypeError(key)
        items = [_scalar(item, kind[1:-1]) for item in parsed]
        return key, Strings.of(items) if kind == "[STRING]" else np.array(items, kind[1:-1].lower())
    except (ValueError, KeyError, TypeError, ArithmeticError):
        hint = " (write an array as JSON)" * kind.startswith("[")
        raise GGToolsError(
            f"{key} takes {kind}, and {str(value)[:80]!r} is not one{hint}"
        ) from None
