"""Options that several commands share, and the examples that end their help."""

from collections.abc import Callable, Iterable

import click

from ggtools.errors import GGToolsError

PATH = click.Path(readable=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
force = click.option("--force", is_flag=True, help="Replace existing outputs.")
threads = click.option(
    "--threads", type=int, metavar="N", help="Threads to use.  [default: all cores]"
)
lora = click.option(
    "--lora", type=PATH, metavar="ADAPTER", help="Merge this adapter into the source."
)
base = click.option(
    "--base",
    type=PATH,
    metavar="MODEL",
    help="An adapter's base.  [default: the one that it names]",
)
family = click.option(
    "--family", metavar="TYPE", help="Take the source as this model_type, if it is a renamed copy."
)
task = click.option(
    "--task", metavar="embed|rerank", help="What the model is for, if its folder does not say."
)
settings = click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="KEY[:TYPE]=VALUE",
    help="Set a key; repeatable. A token's text may stand for its id.",
)
chat_template = click.option(
    "--chat-template",
    type=PATH,
    metavar="FILE",
    help="Take the chat template from this Jinja file or tokenizer_config.json.",
)
requantize = click.option(
    "--requantize", is_flag=True, help="Allow a source GGUF that is already quantized."
)
split_size = click.option(
    "--split-size", metavar="SIZE", help="Write parts of at most this size, such as 2GB."
)
projector = click.option(
    "--mmproj",
    metavar="TYPE",
    help="The image encoder's file: f16, bf16, f32 or q8_0.  [default: f16]",
)
no_projector = click.option("--no-mmproj", is_flag=True, help="Leave the image encoder out.")
calibration_text = click.option(
    "--text", type=PATH, metavar="FILE", help="Calibrate on this text.  [default: a built-in one]"
)


def assignments(option: str, items: Iterable[str], last: bool = False) -> dict[str, str]:
    """NAME=VALUE pairs, cut at the first "=", or the last."""
    pairs: dict[str, str] = {}
    for item in items:
        name, sign, value = item.rpartition("=") if last else item.partition("=")
        if not sign or not name:
            raise GGToolsError(f"{option} needs a name and a value joined by '=', not {item!r}")
        if pairs.setdefault(name, value) != value:
            raise GGToolsError(f"{option} gives {name} two values")
    return pairs


def examples(*lines: str) -> Callable[[click.Command], click.Command]:
    """Ends a command's help with these uses of it."""

    def add(command: click.Command) -> click.Command:
        uses = "".join(f"\n  ggtools {command.name} {line}" for line in lines)
        command.epilog = f"\b\nExamples:{uses}"
        return command

    return add
