"""`ggtools size`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ggtools.arguments import public
from ggtools.conversion import choose, provenance
from ggtools.conversion.identity import identified
from ggtools.conversion.job import Job
from ggtools.conversion.projector_size import ProjectorSize, size_beside, size_from_settings
from ggtools.conversion.translate import metadata_of
from ggtools.display import reprs
from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.families.common.convert import blueprint_of
from ggtools.families.common.runtime import build_from_gguf
from ggtools.families.loading import parse_config, read_config, refuse_family_for_file
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.gguf import alignment, stored_size
from ggtools.formats.header import Header
from ggtools.formats.locate import locate, read_single_model
from ggtools.formats.projector import refuse_projector
from ggtools.model.attention import Attention
from ggtools.model.network import Model
from ggtools.quant.codec import uses_importance
from ggtools.quant.mixes import MIXES
from ggtools.roles import layer_of, role_of
from ggtools.source.config import Config
from ggtools.source.purpose import assumption
from ggtools.tensors import Placeholder, Tensor
from ggtools.tokenizer.source import read_tokenizer

_GROUPS = ("feed_forward", "attention", "embeddings", "other")
_USUAL_CONTEXTS = (2048, 8192, 32768, 131072)
_CACHE_ITEM_BYTES = 2


@dataclass(frozen=True)
class Size:
    architecture: str
    parameters: int
    active_parameters: int
    """Those that one token uses: fewer than all, in a model with experts."""
    shares: dict[str, int]
    file_sizes: dict[str, int]
    kv_bytes_per_token: int
    """Of a 16-bit cache, before any sliding window is full."""
    kv_bytes: dict[int, int]
    """By context."""
    flops_per_token: int
    """Of the matrix multiplications by weights."""
    attention_flops_per_token: int
    """On top of those, at the end of `context`."""
    context: int
    notes: tuple[str, ...]
    projector: ProjectorSize | None = None
    """The image encoder, which none of the other figures include."""

    __repr__ = reprs.size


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
        r.target: Placeholder(r.shape, F32) for r in blueprint.rules
    }
    derived = set(blueprint.constants) | ({"output.weight"} if config.tied else set())
    model = Checkpoint(
        config.origin, "gguf", metadata, tensors, notes=(*assumption(config), *notes)
    )
    return identified(model, folder) if folder else model, derived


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
    return checkpoint, set(), size_beside(name)


def _attention_layers(part: object) -> Iterator[Attention]:
    if isinstance(part, Attention):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _attention_layers(item)
    elif dataclasses.is_dataclass(part):
        yield from _attention_layers(tuple(vars(part).values()))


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


def _attended(layer: Attention, tokens: int) -> int:
    """How many of these tokens the last one sees."""
    return min(tokens, layer.sliding_window or tokens)


def _cache_bytes(layers: list[Attention], tokens: int) -> int:
    return _CACHE_ITEM_BYTES * sum(each.cached_values * _attended(each, tokens) for each in layers)


def _file_sizes(model: Checkpoint) -> dict[str, int]:
    """A header's size depends only on whether the mix uses importance, so two are laid out."""
    unit = alignment(model.metadata)
    choices = choose.Choices(requantize=True)
    chosen = {name: choose.choose_types(model, mix, choices) for name, mix in MIXES.items()}
    headers: dict[bool, int] = {}
    sizes = {}
    for name, (types, fallbacks) in chosen.items():
        job = Job(
            model, Path(), MIXES[name], types, fallbacks, provenance=provenance.from_text(None)
        )
        weighted = any(map(uses_importance, types.values()))
        if weighted not in headers:
            headers[weighted] = len(job.outputs[0].header)
        data = sum(stored_size(t.count, types[n], unit) for n, t in model.tensors.items())
        sizes[name] = headers[weighted] + data
    return sizes


@public
def size(model: StrPath, context: int | None = None, *, family: str | None = None) -> Size:
    """A model's parameters, file sizes and running costs. No weights are read.

    Args:
        model: A config.json, a model folder, a hub id or a GGUF file.
        context: Also give the costs at this many tokens. By default, at the model's longest.
        family: A known `model_type` to take the source as, if it is a renamed copy of that.

    Returns:
        `parameters`, `active_parameters` and their `shares`; `file_sizes` by mix; the 16-bit
        cache's `kv_bytes_per_token` and `kv_bytes` by context; `flops_per_token`; `notes`; and
        the `projector`'s own `parameters` and `file_sizes`, if the model sees images.

    Example:
        >>> result = ggtools.size("samples/configs/llama-3-8b.json", context=8192)
        >>> result.parameters, result.kv_bytes[8192]
        (8030261248, 1073741824)
    """
    if context is not None and context < 1:
        raise GGToolsError(f"the context must be at least 1, not {context}")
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

    layers = list(_attention_layers(network.layers))
    cached = [each for each in layers if each.causal or isinstance(network, Model)]
    longest = network.context_length
    context = context or longest
    contexts = sorted({*(n for n in _USUAL_CONTEXTS if n < longest), longest, context})
    attended = sum(each.head_count * each.head_size * _attended(each, context) for each in layers)
    return Size(
        architecture=header.architecture,
        parameters=sum(counts.values()),
        active_parameters=sum(active.values()),
        shares=_shares(counts),
        file_sizes=_file_sizes(checkpoint),
        kv_bytes_per_token=_cache_bytes(cached, 1),
        kv_bytes={tokens: _cache_bytes(cached, tokens) for tokens in contexts},
        flops_per_token=2 * multiplied,
        attention_flops_per_token=4 * attended,
        context=context,
        notes=checkpoint.notes,
        projector=projector,
    )
