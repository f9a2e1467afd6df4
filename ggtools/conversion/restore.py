"""Plans the folder that `export` writes: a conversion, backwards."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from ggtools.conversion import restore_task
from ggtools.dtypes import BF16, F32, FLOATS, TORCH_NAMES, DType
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.convert import Converter, blueprint_of, converters_of
from ggtools.families.common.draft_rules import draft_blueprint
from ggtools.families.common.rope import FREQUENCIES, LONG, SHORT
from ggtools.families.common.rules import Pool
from ggtools.families.loading import config_class, parse_config
from ggtools.formats.checkpoint import Checkpoint, to_bytes
from ggtools.formats.folder import SINGLE
from ggtools.formats.fused import unfused
from ggtools.formats.header import Header
from ggtools.formats.own_keys import SOURCE_KEY, SOURCE_KEY_VERSION
from ggtools.formats.scales import folded
from ggtools.jsontext import parse_json
from ggtools.pipeline.plan import Entry, Output, lay_out
from ggtools.quant.codec import BadValuesError, decode, encode
from ggtools.source.config import Config
from ggtools.source.settings import Settings
from ggtools.tensors import Stored, Tensor
from ggtools.tokenizer.convert.from_gguf import generation_settings, read_tokenizer, tokenizer_files
from ggtools.tokenizer.source import SourceTokenizer

_SMALL = 1 << 22


def _kept(header: Header) -> Settings:
    """What our converter stored because no GGUF key holds it."""
    stored = to_bytes(str(header.checkpoint.get(SOURCE_KEY, "{}")))
    kept = Settings(parse_json(stored, SOURCE_KEY), SOURCE_KEY)
    if kept.count("version", SOURCE_KEY_VERSION) > SOURCE_KEY_VERSION:
        raise kept.error("version", "which needs a newer ggtools")
    return kept


def _converter(header: Header, kept: Settings) -> type[Converter]:
    """That of the source's type, if the file records it; else of the first family that fits."""
    matches = [each for each in converters_of(header.architecture) if each.claims(header)]
    if not matches:
        raise GGToolsError(
            f"{header.checkpoint.name} has the architecture {header.architecture}, which "
            "cannot be exported"
        )
    recorded = kept.word("model_type", "")
    return next((each for each in matches if each.model_type == recorded), matches[0])


def _has_one_draft_layer(header: Header) -> bool:
    has_norm = f"blk.{header.layers}.nextn.shared_head_norm.weight" in header.tensors
    return has_norm and header.count("nextn_predict_layers", 0) == 1


def _weights(header: Header, config: Config) -> dict[str, Tensor]:
    blueprint = blueprint_of(config, "output.weight" in header.tensors and not config.ranks)
    if config.keeps_draft_layer and _has_one_draft_layer(header):
        blueprint.rules += draft_blueprint(config).rules
    tensors = unfused(folded(header.tensors), {rule.target: rule.shape for rule in blueprint.rules})
    pool = Pool(tensors)
    for rule in blueprint.rules:
        pool.take(rule.target, rule.shape)
    ignored = {FREQUENCIES, SHORT, LONG, *blueprint.constants, *blueprint.ignored}
    if config.ranks:  # A classifier has no place for a language model's head.
        ignored.add("output.weight")
    unknown = [name for name in header.without_drafts(pool.unused) if name not in ignored]
    file = header.checkpoint.name
    if pool.missing:
        raise GGToolsError(f"{file} lacks {listing(pool.missing)}")
    if unknown:
        raise GGToolsError(
            f"{file} has tensors that transformers would not load: {listing(unknown)}"
        )
    return {
        config.saved_name(name): tensor
        for rule in blueprint.rules
        for name, tensor in rule.scatter(tensors).items()
    }


def _usual_type(tensors: dict[str, Tensor]) -> DType:
    counts: Counter[DType] = Counter()
    for tensor in tensors.values():
        counts[tensor.origin if tensor.origin in FLOATS else BF16] += tensor.count
    return max(counts, key=counts.__getitem__, default=BF16)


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


def _config_json(header: Header, kept: Settings, dtype: DType) -> dict[str, Any]:
    converter = _converter(header, kept)
    family = config_class(converter.model_type)
    values = converter.restore(header) | dict(kept.section("config").values)
    if family.keeps_draft_layer and _has_one_draft_layer(header):
        values["mtp_num_hidden_layers"] = 1
    spelled = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        **{family.spellings.get(key, key): value for key, value in values.items()},
    }
    types = dict.fromkeys(("dtype", "torch_dtype"), TORCH_NAMES[dtype.name])
    return family.as_saved(spelled) | types


def _json_output(path: Path, values: object) -> Output:
    return Output.of_text(path, json.dumps(values, indent=2) + "\n")


def _token_ids(tokenizer: SourceTokenizer | None) -> dict[str, Any]:
    roles = tokenizer.roles if tokenizer else {}
    ids: dict[str, Any] = {f"{role}_token_id": roles.get(role) for role in ("bos", "eos", "pad")}
    if tokenizer and len(tokenizer.stops) > 1:
        ids["eos_token_id"] = tokenizer.stops
    return ids


def _tokenizer_outputs(folder: Path, tokenizer: SourceTokenizer, config: Config) -> list[Output]:
    files = tokenizer_files(tokenizer, config.context_length)
    outputs = [Output.of_text(folder / name, text) for name, text in files.items()]
    if config.task is None:
        generation = _token_ids(tokenizer) | generation_settings(tokenizer)
        outputs.append(_json_output(folder / "generation_config.json", generation))
    return outputs


def plan_folder(
    header: Header, folder: Path, forced: DType | None, projector: Checkpoint | None = None
) -> tuple[list[Output], list[str]]:
    """The folder's files, and notes. `forced` is the user's type for every tensor."""
    kept = _kept(header)
    usual = forced or _usual_type(header.tensors)
    values = _config_json(header, kept, usual)
    config = parse_config(values, f"the settings of {header.checkpoint.name}")
    task = restore_task.read_task(header) or config.task
    config.take_up(task)
    tensors = _weights(header, config)

    def weights_file(path: Path, tensors: dict[str, Tensor]) -> Output:
        entries = [Entry(n, t, forced or _lossless_type(t, usual)) for n, t in tensors.items()]
        entries.sort(key=lambda entry: -entry.dtype.size)  # Keeps every tensor aligned.
        return lay_out(path / SINGLE, "safetensors", {"format": "pt"}, entries)

    tokenizer = read_tokenizer(header, kept.section("tokenizer"))
    outputs = []
    if projector:
        from ggtools.conversion.restore_pair import joined  # Most models see no images.

        whole = joined(header, _token_ids(tokenizer) | values, tensors, projector)
        values = whole.config
        tensors = whole.tensors
        outputs += [_json_output(folder / name, content) for name, content in whole.files.items()]
    if task and task.ranks:
        values |= restore_task.classifier_settings(config, task)
    elif task and not task.is_guessed:
        files = restore_task.module_files(config, task, kept.section("task"))
        outputs += [_json_output(folder / name, content) for name, content in files.items()]
        for index in range(len(task.dense_sizes)):
            dense = restore_task.take_dense(tensors, index)
            outputs.append(weights_file(folder / restore_task.dense_folder(index), dense))
    ids = {key: index for key, index in _token_ids(tokenizer).items() if key not in values}
    model = [_json_output(folder / "config.json", values | ids), weights_file(folder, tensors)]
    outputs = model + outputs
    notes = []
    if tokenizer:
        outputs += _tokenizer_outputs(folder, tokenizer, config)
    else:
        notes.append("the file has no tokenizer, so the folder has none")
    return outputs, notes
