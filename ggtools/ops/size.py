"""`ggtools size`."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ggtools.arguments import public
from ggtools.conversion import choose
from ggtools.conversion.job import Job
from ggtools.conversion.translate import draw, metadata_of
from ggtools.dtypes import F32
from ggtools.errors import GGToolsError
from ggtools.files import StrPath
from ggtools.formats.checkpoint import Checkpoint
from ggtools.formats.folder import Folder
from ggtools.formats.gguf import alignment, padded
from ggtools.formats.header import Header
from ggtools.formats.locate import locate, read_single_model
from ggtools.model import from_gguf
from ggtools.model.attention import Attention
from ggtools.quant.mixes import MIXES
from ggtools.source.config import Config
from ggtools.source.loading import read_config
from ggtools.tensors import Placeholder, Tensor
from ggtools.tokenizer.source import read_tokenizer

_SHARES = {
    "other": r"norm|^rope_",
    "embeddings": r"token_embd|position_embd|^output\.",
    "attention": r"\.(attn|ssm)_",
    "feed_forward": r"\.ffn_",
}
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


def _from_settings(config: Config, folder: Folder | None) -> tuple[Checkpoint, set[str]]:
    """The model that convert would write, and those of its tensors that are not parameters."""
    blueprint, title = draw(config, not config.tied), folder.title if folder else "model"
    metadata, _ = metadata_of(blueprint, None, title)
    notes: tuple[str, ...] = ("file sizes leave out the tokenizer, usually 2 to 10 MB",)
    if folder:
        try:
            metadata, _ = metadata_of(blueprint, read_tokenizer(folder, config), title)
            notes = ()
        except GGToolsError as error:
            notes += (str(error),)
    tensors: dict[str, Tensor] = blueprint.constants | {
        r.target: Placeholder(r.shape, F32) for r in blueprint.rules
    }
    derived = set(blueprint.constants) | ({"output.weight"} if config.tied else set())
    return Checkpoint(config.origin, "gguf", metadata, tensors, notes=notes), derived


def _open(name: StrPath) -> tuple[Checkpoint, set[str]]:
    place = locate(name, stream=True)
    if isinstance(place, Folder):
        return _from_settings(read_config(place), place)
    if place.name.lower().endswith(".json"):
        return _from_settings(Config(place.json(), place.name), None)
    return read_single_model(place), set()


def _attention_layers(part: object) -> Iterator[Attention]:
    if isinstance(part, Attention):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _attention_layers(item)
    elif dataclasses.is_dataclass(part):
        yield from _attention_layers(tuple(vars(part).values()))


def _share_of(name: str) -> str:
    return next((share for share, pattern in _SHARES.items() if re.search(pattern, name)), "other")


def _file_sizes(model: Checkpoint) -> dict[str, int]:
    """Every mix has a header of the same size, so only one is laid out."""
    unit, choices = alignment(model.metadata), choose.Choices(requantize=True)
    chosen = {name: choose.choose_types(model, mix, choices) for name, mix in MIXES.items()}
    header = len(Job(model, Path(), MIXES["f32"], *chosen["f32"]).outputs[0].header)
    return {
        name: header + sum(padded(types[n].nbytes(t.count), unit) for n, t in model.tensors.items())
        for name, (types, _) in chosen.items()
    }


@public
def size(model: StrPath, context: int | None = None) -> Size:
    """Sizes and costs, from a config.json, a folder, a hub model or a GGUF file's header."""
    if context is not None and context < 1:
        raise GGToolsError(f"the context must be at least 1, not {context}")
    checkpoint, derived = _open(model)
    header, network = Header(checkpoint), from_gguf.build(checkpoint)
    counts = {
        name: tensor.count for name, tensor in checkpoint.tensors.items() if name not in derived
    }
    shares = dict.fromkeys(reversed(_SHARES), 0)
    for name, count in counts.items():
        shares[_share_of(name)] += count
    experts, used = header.count("expert_count", 0) or 1, header.count("expert_used_count", 0) or 1
    active = {
        name: count // experts * used if "_exps." in name else count
        for name, count in counts.items()
    }
    multiplied = sum(
        n
        for name, n in active.items()
        if name.startswith("blk.") and len(checkpoint.tensors[name].shape) > 1
    )

    longest, layers = network.context_length, list(_attention_layers(network.layers))
    context = context or longest

    def seen(layer: Attention, tokens: int) -> int:
        return min(tokens, layer.sliding_window or tokens) * layer.head_size

    def cache(tokens: int) -> int:
        return sum(
            2 * _CACHE_ITEM_BYTES * each.kv_head_count * seen(each, tokens)
            for each in layers
            if each.key
        )

    return Size(
        header.architecture,
        sum(counts.values()),
        sum(active.values()),
        shares,
        _file_sizes(checkpoint),
        cache(1),
        {
            n: cache(n)
            for n in sorted({*(n for n in _USUAL_CONTEXTS if n < longest), longest, context})
        },
        2 * (multiplied + network.head.weight.tensor.count),
        sum(4 * layer.head_count * seen(layer, context) for layer in layers),
        context,
        checkpoint.notes,
    )
