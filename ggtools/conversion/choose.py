"""Decides each tensor's type and importance for one output."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ggtools.dtypes import DTYPES, F32, FLOATS, MXFP4, NVFP4, DType
from ggtools.errors import GGToolsError, listing
from ggtools.families.common.convert import converters_of
from ggtools.files import LocalFile, StrPath
from ggtools.formats import imatrix, recipe
from ggtools.formats.checkpoint import Checkpoint, Metadata
from ggtools.formats.fused import with_shared_inputs
from ggtools.formats.header import Header
from ggtools.patterns import matching
from ggtools.pipeline.plan import Entry
from ggtools.quant.codec import ENCODABLE, Guidance, is_float
from ggtools.quant.mixes import MIXES, Mix, Traits, fitting, wanted_types
from ggtools.roles import is_quantizable, layer_of

_FILE_TYPES = {MXFP4: 38, NVFP4: 39}  # llama_ftype in include/llama.h.
_LAYERS_OF_70B = 80


def find_type(name: str) -> DType:
    dtype = DTYPES.get(name.strip().upper())
    if dtype is None or dtype not in ENCODABLE:
        raise GGToolsError(
            f"unknown tensor type {name!r}; choose from "
            f"{', '.join(t.name.lower() for t in ENCODABLE)}"
        )
    return dtype


def is_lossy(dtype: DType) -> bool:
    """Whether weights of this type have been quantized already."""
    return dtype.quantized or dtype.name == "F8_E4M3"


def quantizable(model: Checkpoint) -> list[str]:
    return [
        name
        for name, tensor in model.tensors.items()
        if is_quantizable(name, tensor.shape) and (is_float(tensor.dtype) or is_lossy(tensor.dtype))
    ]


def forced_types(model: Checkpoint, rules: Mapping[str, str]) -> dict[str, DType]:
    """`rules` maps patterns to types. The first pattern that matches a tensor wins."""
    forced: dict[str, DType] = {}
    for pattern, type_name in rules.items():
        dtype = find_type(type_name)
        names = matching(pattern, quantizable(model))
        if not names:
            reason = (
                "only tensors that must stay F32"
                if matching(pattern, model.tensors)
                else "no tensor"
            )
            raise GGToolsError(f"--tensor-type {pattern} matches {reason}")
        forced = dict.fromkeys(names, dtype) | forced
    return forced


def recipe_types(model: Checkpoint, path: StrPath) -> dict[str, DType]:
    types = recipe.read(LocalFile.at(path))
    if unknown := sorted(types.keys() - set(quantizable(model))):
        raise GGToolsError(f"{path} is for another model: this one has no {listing(unknown)}")
    kept = {name: model.tensors[name].dtype for name in types}
    return {n: kept[n] if t.upper() == kept[n].name else find_type(t) for n, t in types.items()}


def imatrix_guidance(
    model: Checkpoint, path: StrPath, notes: list[str]
) -> dict[str, list[Guidance]]:
    """An importance matrix, checked against the model."""
    entries = with_shared_inputs(imatrix.read(LocalFile.at(path)), model.tensors)
    names = quantizable(model)
    guidance = {}
    for name in filter(entries.__contains__, names):
        tensor = model.tensors[name]
        count = entries[name].sums.size
        experts = tensor.shape[0] if len(tensor.shape) > 2 else 1
        if count != experts * tensor.columns:
            raise GGToolsError(
                f"{path} is for another model: it has {count} values "
                f"for {name}, which needs {experts * tensor.columns}"
            )
        guidance[name] = list(map(Guidance, entries[name].means().reshape(experts, -1)))
    if not guidance:
        raise GGToolsError(f"{path} is for another model: it names none of this one's tensors")
    if absent := [name for name in names if layer_of(name) is not None and name not in guidance]:
        notes.append(f"{path} has no entry for {listing(absent, 3)}; they get the usual search")
    return guidance


def _traits(model: Checkpoint, has_imatrix: bool) -> Traits:
    header = Header(model)
    layers = header.count("block_count")
    heads = header.per_layer("attention.head_count", 0)[0]
    kv_heads = header.per_layer("attention.head_count_kv", heads)[0]
    converters = converters_of(header.architecture) if layers == _LAYERS_OF_70B else ()
    return Traits(
        layers=layers,
        heads_per_kv_head=heads // kv_heads if kv_heads else 0,
        experts=header.count("expert_count", 0),
        has_imatrix=has_imatrix,
        is_70b=any(each.is_70b(header) for each in converters),
    )


@dataclass(frozen=True)
class Choices:
    """What the user asked for, beyond the mix."""

    forced: Mapping[str, DType] = field(default_factory=dict)
    has_imatrix: bool = False
    requantize: bool = False


def check_requantizing(model: Checkpoint, names: Sequence[str], choices: Choices) -> None:
    if names and not choices.requantize:
        raise GGToolsError(
            f"{model.name} is already quantized ({listing(names, 2)}), and quantizing again adds "
            "error. Start from the original weights, or pass --requantize"
        )


def choose_types(
    model: Checkpoint, mix: Mix | None, choices: Choices
) -> tuple[dict[str, DType], dict[str, DType]]:
    """Each tensor's type, and what was wanted for those that had to fall back."""
    names = quantizable(model)
    if mix is None:
        wanted = {name: model.tensors[name].origin for name in names}
        wanted = {name: F32 if dtype.name == "F64" else dtype for name, dtype in wanted.items()}
    else:
        columns = {name: model.tensors[name].columns for name in names}
        wanted = wanted_types(mix, _traits(model, choices.has_imatrix), columns)
        if DTYPES[mix.base].quantized and not choices.requantize:
            # Such models were trained in MXFP4: any other quant type could only be worse.
            wanted |= {name: MXFP4 for name in names if model.tensors[name].dtype == MXFP4}
    wanted |= choices.forced
    types = {name: F32 if is_float(t.dtype) else t.dtype for name, t in model.tensors.items()}
    types |= {name: fitting(dtype, model.tensors[name].columns) for name, dtype in wanted.items()}
    changed = [
        n
        for n, t in model.tensors.items()
        if is_lossy(t.dtype) and types[n] not in (t.dtype, *FLOATS)
    ]
    check_requantizing(model, changed, choices)
    return types, {name: dtype for name, dtype in wanted.items() if types[name] != dtype}


def with_file_type(metadata: Metadata, mix: Mix | None, entries: Sequence[Entry]) -> Metadata:
    """Add the keys that describe the quantization. Without a mix, the commonest type names it."""
    weights: Counter[DType] = Counter()
    for entry in entries:
        weights[entry.dtype] += entry.tensor.count
    commonest = weights.most_common(1)[0][0]
    mix = mix or next((each for each in MIXES.values() if each.base == commonest.name), None)
    stated = (
        metadata.get("general.file_type")
        if all(e.dtype == e.tensor.dtype for e in entries)
        else None
    )
    file_type = _FILE_TYPES.get(commonest, mix.file_type if mix else 0)
    kept = {
        key: value
        for key, value in metadata.items()
        if stated is not None or not key.startswith("quantize.")
    }
    return kept | {
        "general.quantization_version": np.uint32(2),
        "general.file_type": np.uint32(file_type) if stated is None else stated,
    }
