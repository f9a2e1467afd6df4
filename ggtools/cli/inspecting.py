"""The command that describes a model."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.terminal import emit, say, say_json, screen_width, table, tell
from ggtools.display import figures

if TYPE_CHECKING:
    from ggtools.formats.summary import Key
    from ggtools.ops.dump import Dump, TensorInfo

_LONGEST_VALUE = 100
_SHORTEST_VALUE = 20


def show_value(key: "Key", room: int | None = None) -> str:
    """`room` is the width that it should keep to, with any count of items."""
    text = json.dumps(key.value, ensure_ascii=False)
    count = f" ({key.length:,} items)" if key.length and key.length > len(key.value) else ""
    longest = _LONGEST_VALUE if room is None else max(room - len(count), _SHORTEST_VALUE)
    return (text if len(text) <= longest else text[: longest - 3] + "...") + count


def _tensor_row(tensor: "TensorInfo") -> tuple[str, ...]:
    row = tensor.name, " x ".join(map(str, tensor.dimensions)), tensor.type, f"{tensor.nbytes:,}"
    if (stats := tensor.stats) is None:
        return row
    return (
        *row,
        *(f"{n:.4g}" for n in (stats.minimum, stats.maximum, stats.rms)),
        f"{stats.zeros:,}",
        f"{stats.non_finite:,}",
    )


def _show_tensors(tensors: Sequence["TensorInfo"], with_stats: bool) -> None:
    heads = ["name", "dimensions", "type", "bytes"]
    if with_stats:
        heads += ["min", "max", "RMS", "zeros", "non-finite"]
    table([heads, *map(_tensor_row, tensors)], right=range(3, len(heads)), indent="  ")


def _show_folded(tensors: Sequence["TensorInfo"]) -> None:
    from ggtools.cli.folding import fold

    rows = [(name, *_tensor_row(tensor)[1:], layers) for name, tensor, layers in fold(tensors)]
    if len(rows) == len(tensors):
        _show_tensors(tensors, with_stats=False)
        return
    table([("name", "dimensions", "type", "bytes each", "layers"), *rows], right=[3], indent="  ")
    say(f"repeated layers are folded; --all lists the {len(tensors):,} tensors")


def _show_metadata(metadata: Mapping[str, "Key"], width: int) -> None:
    """Values are cut to fit `width`, unless it is 0."""
    names = max(map(len, metadata), default=0)
    types = max((len(key.type) for key in metadata.values()), default=0)
    room = width - names - types - 3 * len("  ") if width else None
    table([(name, key.type, show_value(key, room)) for name, key in metadata.items()], indent="  ")


def _show_summary(result: "Dump", width: int) -> None:
    table(figures.overview(result))
    say(f"metadata ({len(result.metadata)} keys)")
    _show_metadata(result.metadata, width)
    say(f"tensors ({len(result.tensors)})")


@options.examples(
    "model.gguf",
    "bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M",
    "ollama:llama3.2 --key tokenizer.chat_template",
    "model.gguf --tensor 'blk.0.*' --stats",
)
@click.command()
@click.argument("source", type=options.PATH)
@click.option("--key", metavar="NAME", help="Print only this key's whole value.")
@click.option("--tensor", metavar="PATTERN", help="List only the tensors that match.")
@click.option(
    "--stats", is_flag=True, help="Read the weights: range, RMS, zeros, non-finite values."
)
@click.option("--all", "unfolded", is_flag=True, help="Do not fold repeated layers on a terminal.")
@options.threads
@options.as_json
def dump(key: str | None, unfolded: bool, as_json: bool, **arguments: Any) -> None:
    """Describe a GGUF file, a safetensors file, a model folder or a hub model."""
    if key is not None:
        value = ggtools.read_key(arguments["source"], key)
        if isinstance(value, str) and not as_json:
            emit(value if "\n" in value else value + "\n")
        else:
            say_json(value)
        return
    result = ggtools.dump(**arguments)
    if as_json:
        say_json(result)
    else:
        width = 0 if unfolded else screen_width()
        if arguments["tensor"] is None:
            _show_summary(result, width)
        if width and not arguments["stats"]:
            _show_folded(result.tensors)
        else:
            _show_tensors(result.tensors, arguments["stats"])
    tell("warning", result.warnings)


COMMANDS = (dump,)
