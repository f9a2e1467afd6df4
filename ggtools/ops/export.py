"""`ggtools export`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ggtools.arch import FAMILIES
from ggtools.arch.family import Family
from ggtools.arch.rope import FREQUENCIES, LONG, SHORT
from ggtools.arch.rules import Pool
from ggtools.arguments import public
from ggtools.conversion.translate import SOURCE_KEY, SOURCE_KEY_VERSION, draw
from ggtools.dtypes import BF16, DTYPES, F32, FLOATS, DType
from ggtools.errors import GGToolsError, listing
from ggtools.files import StrPath
from ggtools.formats.checkpoint import to_bytes
from ggtools.formats.folder import SINGLE
from ggtools.formats.header import Header
from ggtools.formats.locate import local_paths, open_gguf
from ggtools.jsontext import parse_json
from ggtools.parallel import Progress
from ggtools.pipeline.execute import Workers
from ggtools.pipeline.plan import Entry, Output, lay_out
from ggtools.pipeline.written import Written, folder_path, write_all
from ggtools.quant.codec import BadValuesError, decode, encode
from ggtools.source.config import Config
from ggtools.source.defaults import MODEL_TYPES, SPELLINGS
from ggtools.source.settings import Settings
from ggtools.tensors import Stored, Tensor
from ggtools.tokenizer.convert.from_gguf import generation_settings, read_tokenizer, tokenizer_files

_TORCH_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SMALL = 1 << 22


def _kept(header: Header) -> Settings:
    """What our converter stored because no GGUF key holds it."""
    stored = to_bytes(str(header.checkpoint.get(SOURCE_KEY, "{}")))
    kept = Settings(parse_json(stored, SOURCE_KEY), SOURCE_KEY)
    if kept.count("version", SOURCE_KEY_VERSION) > SOURCE_KEY_VERSION:
        raise kept.error("version", "which needs a newer ggtools")
    return kept


def _family(header: Header, kept: Settings) -> Family:
    matches = [
        f for f in FAMILIES.values() if f.architecture == header.architecture and f.claims(header)
    ]
    if not matches:
        raise GGToolsError(
            f"{header.checkpoint.name} has the architecture {header.architecture}, which "
            "cannot be exported"
        )
    return next((f for f in matches if f.model_type == kept.word("model_type", "")), matches[0])


def _weights(header: Header, config: Config) -> dict[str, Tensor]:
    blueprint = draw(config, "output.weight" in header.tensors)
    pool = Pool(header.tensors)
    for rule in blueprint.rules:
        pool.take(rule.target, rule.shape)
    idle = {FREQUENCIES, SHORT, LONG, *blueprint.idle}
    unknown = [name for name in header.without_drafts(pool.unused) if name not in idle]
    for problem, names in (
        ("lacks", pool.missing),
        ("has tensors that transformers would not load:", unknown),
    ):
        if names:
            raise GGToolsError(f"{header.checkpoint.name} {problem} {listing(names)}")
    return {
        name: tensor
        for rule in blueprint.rules
        for name, tensor in rule.scatter(header.tensors).items()
    }


def _usual_type(tensors: dict[str, Tensor]) -> DType:
    counts: Counter[DType] = Counter()
    for tensor in tensors.values():
        counts[tensor.origin if tensor.origin in FLOATS else BF16] += tensor.count
    return counts.most_common(1)[0][0]


def _lossless_type(tensor: Tensor, usual: DType) -> DType:
    """GGUF widens norms and biases to F32. Narrow them again if that loses nothing."""
    if tensor.origin != F32 or tensor.count > _SMALL:
        return tensor.origin if tensor.origin in FLOATS else usual
    values = tensor.values()
    try:
        narrowed = decode(encode(values.view(np.uint8), F32, usual), usual)
    except BadValuesError:
        return F32
    # Undoing "+1" or an exponential leaves float32's rounding behind.
    slack = 0 if isinstance(tensor, Stored) else 2.0**-21
    return usual if np.allclose(narrowed, values, rtol=slack, atol=slack) else F32


def _config_json(family: Family, values: dict[str, Any], dtype: DType) -> dict[str, Any]:
    spellings = SPELLINGS.get(family.model_type, {})
    return {
        "architectures": [MODEL_TYPES[family.model_type].architecture],
        "model_type": family.model_type,
        **{spellings.get(key, key): value for key, value in values.items()},
        "dtype": _TORCH_NAMES[dtype.name],
        "torch_dtype": _TORCH_NAMES[dtype.name],
    }


def _json_output(path: Path, values: dict[str, Any]) -> Output:
    return Output.of_text(path, json.dumps(values, indent=2) + "\n")


@public
def export(
    source: StrPath,
    folder: StrPath,
    dtype: str | None = None,
    *,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Written:
    """Turn a GGUF file, from any converter, into a folder that transformers loads.

    Without `dtype`, float tensors keep their type and quantized ones become BF16.
    """
    folder = folder_path(folder)
    forced = DTYPES.get((dtype or "").upper())
    if dtype is not None and forced not in FLOATS:
        raise GGToolsError(f"unknown dtype {dtype!r}; choose from f32, f16, bf16")
    header = Header(open_gguf(source))
    kept, notes = _kept(header), []
    family = _family(header, kept)
    values = family.restore(header) | dict(kept.section("config").values)
    usual = forced or _usual_type(header.tensors)
    values = _config_json(family, values, usual)
    config = Config(values, f"the settings of {header.checkpoint.name}")
    entries = [
        Entry(name, t, forced or _lossless_type(t, usual))
        for name, t in _weights(header, config).items()
    ]
    entries.sort(key=lambda entry: -entry.dtype.size)  # Keeps every tensor aligned.
    outputs = [lay_out(folder / SINGLE, "safetensors", {"format": "pt"}, entries)]

    special: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if tokenizer := read_tokenizer(header, kept.section("tokenizer")):
        special = {key: tokenizer.roles.get(key[:3]) for key in special}
        special["eos_token_id"] = (
            tokenizer.stops if len(tokenizer.stops) > 1 else special["eos_token_id"]
        )
        outputs += [
            Output.of_text(folder / n, text)
            for n, text in tokenizer_files(tokenizer, config.context).items()
        ]
        generation = special | generation_settings(tokenizer)
        outputs.append(_json_output(folder / "generation_config.json", generation))
    else:
        notes.append("the file has no tokenizer, so the folder has none")
    outputs.insert(0, _json_output(folder / "config.json", values | special))
    return write_all(
        outputs,
        local_paths(header.checkpoint),
        force,
        Workers(threads, progress=progress),
        notes,
        folder,
    )
