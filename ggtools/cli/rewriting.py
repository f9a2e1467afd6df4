"""The commands that write a model again, in another form."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.terminal import progress_bars, say, say_json, tell
from ggtools.units import format_size

if TYPE_CHECKING:
    from ggtools.pipeline.written import Written


def run_writer(operation: Callable[..., "Written"], as_json: bool, **arguments: Any) -> None:
    with progress_bars() as progress:
        result = operation(**arguments, progress=progress)
    tell("note", result.notes)
    if as_json:
        say_json(result)
        return
    for path in result.paths:
        say(f"wrote {path}")
    say(f"{format_size(result.size)} in all")


def writer(function: Callable[..., None]) -> click.Command:
    return click.command()(options.threads(options.force(options.as_json(function))))


@options.examples(
    "model.gguf --in-place --set 'tokenizer.ggml.eos_token_id=<|im_end|>'",
    "model.gguf new.gguf --chat-template template.jinja",
    "./model ./new --rename-tensor '_orig_mod.*=*' --drop-tensor '*.inv_freq'",
)
@writer
@click.argument("source", type=options.PATH)
@click.argument("output", type=options.PATH, required=False)
@options.settings
@click.option("--remove", multiple=True, metavar="KEY", help="Remove a key; repeatable.")
@options.chat_template
@click.option(
    "--drop-tensor",
    "drop_tensors",
    multiple=True,
    metavar="NAME",
    help="Leave out a tensor, or those that match a glob; repeatable.",
)
@click.option(
    "--rename-tensor",
    "renamings",
    multiple=True,
    metavar="OLD=NEW",
    help="Rename a tensor, or several with * in both names; repeatable.",
)
@click.option("--in-place", is_flag=True, help="Replace SOURCE, atomically.")
def edit(changes: tuple[str, ...], renamings: tuple[str, ...], **arguments: Any) -> None:
    """Change metadata, or drop and rename tensors, leaving everything else identical."""
    run_writer(
        ggtools.edit,
        set=options.assignments("--set", changes),
        rename_tensors=options.assignments("--rename-tensor", renamings),
        **arguments,
    )


@options.examples("model.gguf parts.gguf --max-size 2GB")
@writer
@click.argument("source", type=options.PATH)
@click.argument("output", type=options.PATH)
@click.option(
    "--max-size", required=True, metavar="SIZE", help="The largest part, such as 2GB or 500MiB."
)
def split(**arguments: Any) -> None:
    """Cut a GGUF or safetensors model into parts."""
    run_writer(ggtools.split, **arguments)


@options.examples("parts-00001-of-00003.gguf model.gguf")
@writer
@click.argument("first", type=options.PATH)
@click.argument("output", type=options.PATH)
def merge(**arguments: Any) -> None:
    """Join the parts of a GGUF or safetensors model. For an adapter, see `convert --lora`."""
    run_writer(ggtools.merge, **arguments)


@options.examples(
    "model.gguf ./model --dtype bf16",
    "./base ./merged --lora ./adapter",
    "./model ./half --dtype f16 --split-size 2GB",
)
@writer
@click.argument("source", type=options.PATH)
@click.argument("folder", type=options.PATH)
@click.option(
    "--dtype", metavar="TYPE", help="f32, f16 or bf16.  [default: as stored; bf16 if quantized]"
)
@options.lora
@options.base
@click.option(
    "--split-size", metavar="SIZE", help="The largest shard.  [default: 5GB from a folder]"
)
@click.option(
    "--mmproj", type=options.PATH, metavar="FILE", help="Its projector, to export the whole model."
)
def export(**arguments: Any) -> None:
    """Write a folder that transformers loads: from a GGUF file, or a folder to cast or merge."""
    run_writer(ggtools.export, **arguments)


COMMANDS = (edit, split, merge, export)
