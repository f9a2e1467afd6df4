"""`ggtools size`."""

import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from ggtools.arguments import public
from ggtools.conversion import choose, provenance
from ggtools.conversion.drafts import with_draft_block
from ggtools.conversion.identity import identified
from ggtools.conversion.job import Job
from ggtools.conversion.projector_size import ProjectorSize, size_beside, size_from_settings
from ggtools.conversion.translate import metadata_of
from ggtools.display import reprs
from ggtools.dtypes import F32, MXFP4, DType
from ggtools.errors import GGToolsError
from ggtools.families.common.convert import blueprint_of
from ggtools.families.common.draft_rules import draft_blueprint
from ggtools.families.common.runtime import build_from_gguf
from ggtools.families.loading import parse_config, read_config, refuse_family_for_file
from ggtools.files import File, StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder, weight_names
from ggtools.formats.gguf import alignment, stored_size
from ggtools.formats.header import Header
from ggtools.formats.locate import locate, read_checkpoint, read_single_model, remote_projector
from ggtools.formats.projector import refuse_projector
from ggtools.model.attention import Attention
from ggtools.model.memory import Memory, find_cache_type, parts_of
from ggtools.model.network import Model
from ggtools.ops.fit import STORED, Fit, fit_within, is_poor
from ggtools.quant.codec import uses_importance
from ggtools.quant.mixes import MIXES
from ggtools.roles import layer_of, role_of
from ggtools.source.config import Config
from ggtools.source.purpose import assumption
from ggtools.tensors import Placeholder, Tensor
from ggtools.tokenizer.source import read_tokenizer
from ggtools.units import bits_per_weight, parse_size, parse_tokens

_GROUPS = ("feed_forward", "attention", "embeddings", "other")
_USUAL_CONTEXTS = (2048, 8192, 32768, 131072)
_CONTEXT_TO_FIT = 8192


@dataclass(frozen=True)
class StoredSize:
    size: int
    bits_per_weight: float


@dataclass(frozen=True)
class Size:
    architecture: str
    parameters: int
    active_parameters: int
    """Those that one token uses: fewer than all, in a model with experts."""
    shares: dict[str, int]
    file_sizes: dict[str, int]
    kv_bytes_per_token: int
    """Before any sliding window is full."""
    kv_bytes: dict[int, int]
    """By context, as llama.cpp allocates it."""
    flops_per_token: int
    """Of the matrix multiplications by weights."""
    attention_flops_per_token: int
    """On top of those, at the end of `context`."""
    context: int
    notes: tuple[str, ...]
    projector: ProjectorSize | None = None
    """The image encoder, which of the other figures only `fit` includes."""
    bits_per_weight: dict[str, float] = field(default_factory=dict)
    """By mix."""
    stored: StoredSize | None = None
    """A GGUF file as it is."""
    cache: str = "f16"
    state_bytes: int = 0
    """Of recurrent layers, at any context."""
    warnings: tuple[str, ...] = ()
    fit: Fit | None = None

    __repr__ = reprs.size


def _stored_type(config: Config, name: str) -> DType:
    """Experts that were released in MXFP4 keep it in every quantized mix."""
    owner = config.outer if config.outer.has("quantization_config") else config
    method = owner.section("quantization_config").values.get("quant_method")
    is_matrices = role_of(name).per_expert and name.endswith(".weight")
    return MXFP4 if str(method).lower() == "mxfp4" and is_matrices else F32


def _drafts(config: Config, folder: Folder) -> dict[str, Tensor]:
    """The tensors of a draft layer. config.json may announce one that the weights lack."""
    try:
        if not (config.keeps_draft_layer and any("mtp." in name for name in weight_names(folder))):
            return {}
        rules = draft_blueprint(config).rules
    except GGToolsError:  # The weights need not be there, and `convert` too goes on without it.
        return {}
    return {rule.target: Placeholder(rule.shape, F32) for rule in rules}


def _from_settings(config: Config, folder: Folder | None) -> tuple[Checkpoint, set[str]]:
    """The model that convert would write, and those of its tensors that are not parameters."""
    blueprint = blueprint_of(config, not config.tied, only_to_size=True)
    title = folder.title if folder else "model"
    metadata, _ = metadata_of(blueprint, None, title)
    notes: tuple[str, ...] = ("file sizes leave out the tokenizer, usually 2 to 10 MB",)
    if folder:
        try:
            metadata, _ = metadata_of(blueprint, read_tokenizer(folder, config), title)
            notes = ()
        except GGToolsError as error:
            notes += (str(error),)
    notes += tuple(f"convert refuses it: {each}" for each in blueprint.obstacles)
    tensors: dict[str, Tensor] = blueprint.constants | {
        r.target: Placeholder(r.shape, _stored_type(config, r.target)) for r in blueprint.rules
    }
    derived = set(blueprint.constants) | ({"output.weight"} if config.tied else set())
    model = Checkpoint(
        config.origin, "gguf", metadata, tensors, notes=(*assumption(config), *notes)
    )
    if folder is None:
        return model, derived
    model = identified(model, folder)
    drafts = _drafts(config, folder)
    return with_draft_block(model, drafts) if drafts else model, derived | set(drafts)


def _projector_of(name: StrPath, model: File) -> ProjectorSize | None:
    if (file := remote_projector(name, model)) is None:
        return size_beside(name)
    projector = read_checkpoint(file)
    size = sum(part.size for part in projector.files)
    return ProjectorSize(projector.parameters, {Path(file.name).name: size})


def _open(name: StrPath, family: str | None) -> tuple[Checkpoint, set[str], ProjectorSize | None]:
    place = locate(name, stream=True)
    if isinstance(place, Folder):
        config = read_config(place, family)
        return *_from_settings(config, place), size_from_settings(config, place)
    if place.name.lower().endswith(".json"):
        return *_from_settings(parse_config(place.json(), place.name, family), None), None
    refuse_family_for_file(place, family)
    checkpoint = read_single_model(place)
    refuse_projector(checkpoint, "name that, or see `ggtools dump`")
    return checkpoint, set(), _projector_of(name, place)


def _shares(counts: dict[str, int]) -> dict[str, int]:
    shares: dict[str, int] = dict.fromkeys(_GROUPS, 0)
    for name, count in counts.items():
        shares[role_of(name).group] += count
    return shares


def _active(counts: dict[str, int], header: Header) -> dict[str, int]:
    """How many of each tensor's weights one token uses."""
    experts = header.count("expert_count", 0) or 1
    used = max(header.per_layer("expert_used_count", 0)) or 1
    return {
        name: count // experts * used if role_of(name).per_expert else count
        for name, count in counts.items()
    }


def _attention_flops(layer: Attention, tokens: int) -> int:
    """For the last of these tokens: a multiplication and an addition, for keys and for values."""
    seen = min(tokens, layer.sliding_window or tokens)
    return 4 * layer.head_count * layer.head_size * seen


def _is_quantized(model: Checkpoint) -> bool:
    """Whether `convert` demands --requantize."""
    return any(choose.is_lossy(t.dtype) and t.dtype != MXFP4 for t in model.tensors.values())


def _planned(model: Checkpoint) -> dict[str, StoredSize]:
    """Headers differ only in their keys about importance, so few are laid out."""
    unit = alignment(model.metadata)
    choices = choose.Choices(requantize=_is_quantized(model))
    headers: dict[tuple[bool, bool], int] = {}
    planned = {}
    for name, mix in MIXES.items():
        types, fallbacks = choose.choose_types(model, mix, choices)
        new_types = {types[n] for n, t in model.tensors.items() if types[n] != t.dtype}
        kind = bool(new_types), any(map(uses_importance, new_types))
        if kind not in headers:
            job = Job(model, Path(), mix, types, fallbacks, provenance=provenance.from_text(None))
            headers[kind] = len(job.outputs[0].header)
        padded = sum(stored_size(t.count, types[n], unit) for n, t in model.tensors.items())
        exact = sum(types[n].nbytes(t.count) for n, t in model.tensors.items())
        bits = bits_per_weight(exact, model.parameters)
        planned[name] = StoredSize(headers[kind] + padded, bits)
    return planned


def _stored(model: Checkpoint) -> StoredSize | None:
    if not model.files:
        return None
    return StoredSize(sum(file.size for file in model.files), model.bits_per_weight)


def _projector_bytes(projector: ProjectorSize | None) -> int:
    """Of the type that `convert` writes by default, or of the file that there is."""
    if projector is None:
        return 0
    return projector.file_sizes.get("f16") or sum(projector.file_sizes.values())


def _command(model: StrPath, mix: str, family: str | None, requantize: bool) -> str:
    source = os.fspath(model)
    if not os.path.isdir(source) and source.lower().endswith(".json"):
        is_in_folder = os.path.basename(source).lower() == "config.json"
        source = (os.path.dirname(source) or ".") if is_in_folder else "MODEL_FOLDER"
    words = ["ggtools", "convert", source, "--quant", mix]
    if family:
        words += ["--family", family]
    if requantize:
        words.append("--requantize")
    return shlex.join(words)


def _fit_notes(fit: Fit, memory: Memory, requantize: bool) -> list[str]:
    notes = []
    if fit.command and requantize:
        notes.append("quantizing again adds error; the original weights would give a better file")
    if is_poor(fit) and fit.best:
        notes.append(
            f"{fit.best} ruins all but very large models; measure it with `ggtools verify`"
        )
    if is_poor(fit) and any(
        each.longest_context and not each.fits for each in fit.candidates.values()
    ):
        smaller = ", or --cache q8_0," if memory.cache_type.bits >= 16 and memory.cached else ""
        notes.append(f"a shorter --context{smaller} leaves more room for the weights")
    return notes


@public
def size(
    model: StrPath,
    context: int | str | None = None,
    *,
    fit: int | str | None = None,
    cache: str = "f16",
    family: str | None = None,
) -> Size:
    """A model's parameters, file sizes and running costs. No weights are read.

    Args:
        model: A config.json, a model folder, a GGUF file, or the name of one on the hub.
        context: Also give the costs at this many tokens, such as 4096 or "16k". By default, at the
            model's longest; with `fit`, at 8,192 if that is less.
        fit: The memory that llama.cpp may use, in bytes or as in "8GB".
        cache: The type of the cache's keys and values, such as "q8_0".
        family: A known `model_type` to take the source as, if it is a renamed copy of that.

    Returns:
        `parameters`, `active_parameters` and their `shares`; `file_sizes` and `bits_per_weight` by
        mix, and a GGUF file's own as `stored`; the cache's `kv_bytes_per_token` and `kv_bytes` by
        context; recurrent layers' `state_bytes`; `flops_per_token`; `notes` and `warnings`; and the
        `projector`'s own `parameters` and `file_sizes`, if the model sees images. `fit` has the
        `candidates` by mix, each with its `total`, whether it `fits` and its `longest_context`; the
        `best` that fits; and the `command` that makes it.

    Example:
        >>> result = ggtools.size("samples/configs/llama-3-8b.json", context="8k", fit="8GB")
        >>> result.parameters, result.kv_bytes[8192], result.fit.best
        (8030261248, 1073741824, 'q5_k_l')
    """
    tokens = None if context is None else parse_tokens(context)
    limit = None if fit is None else parse_size(fit)
    cache_type = find_cache_type(cache)
    checkpoint, derived, projector = _open(model, family)
    header = Header(checkpoint)
    network = build_from_gguf(checkpoint)
    tensors = checkpoint.tensors
    counts = {name: tensor.count for name, tensor in tensors.items() if name not in derived}
    active = _active(counts, header)
    matrices = [n for n in active if layer_of(n) is not None and len(tensors[n].shape) > 1]
    multiplied = sum(active[name] for name in matrices)
    if isinstance(network, Model):
        multiplied += network.head.output.weight.tensor.count

    memory = Memory(network, tensors["token_embd.weight"], cache_type)
    longest = network.context_length
    tokens = tokens or (longest if limit is None else min(longest, _CONTEXT_TO_FIT))
    contexts = sorted({*(n for n in _USUAL_CONTEXTS if n < longest), longest, tokens})
    too_long = f"a context of {tokens:,} tokens is past the {longest:,} that this model is made for"
    planned = _planned(checkpoint)
    result = Size(
        architecture=header.architecture,
        parameters=sum(counts.values()),
        active_parameters=sum(active.values()),
        shares=_shares(counts),
        file_sizes={name: each.size for name, each in planned.items()},
        kv_bytes_per_token=memory.cache_bytes_per_token,
        kv_bytes={each: memory.cache_bytes(each) for each in contexts},
        flops_per_token=2 * multiplied,
        attention_flops_per_token=sum(
            _attention_flops(layer, tokens) for layer in parts_of(Attention, network.layers)
        ),
        context=tokens,
        notes=checkpoint.notes,
        projector=projector,
        bits_per_weight={name: each.bits_per_weight for name, each in planned.items()},
        stored=_stored(checkpoint),
        cache=cache_type.name.lower(),
        state_bytes=memory.state_bytes,
        warnings=(too_long,) if tokens > longest else (),
    )
    if limit is None:
        return result
    sizes = ({STORED: result.stored.size} if result.stored else {}) | result.file_sizes
    found = fit_within(limit, sizes, memory, _projector_bytes(projector), tokens, longest)
    requantize = _is_quantized(checkpoint)
    if found.best is not None and found.best != STORED:
        found = replace(found, command=_command(model, found.best, family, requantize))
    return replace(result, fit=found, notes=(*result.notes, *_fit_notes(found, memory, requantize)))
