"""The commands for trying a model."""

import re
from typing import Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.terminal import emit, say, say_json, table, tell


@options.examples(
    'model.gguf "What is the capital of France?" --chat',
    './model "Once upon a time" --lora ./adapter --top 5',
)
@click.command()
@click.argument("model", type=options.PATH)
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template.")
@click.option("--ids", is_flag=True, help="PROMPT is token ids, such as 3,17,5; print ids too.")
@click.option(
    "--temperature", type=float, default=0.0, metavar="T", help="Sample.  [default: greedy]"
)
@click.option("--seed", type=int, metavar="N", help="Make sampling repeatable.")
@click.option("--max-tokens", type=int, default=32, show_default=True, metavar="N")
@click.option("--top", type=int, default=0, metavar="K", help="Show each step's K best tokens.")
@options.lora
@options.family
@options.threads
@options.as_json
def generate(prompt: str, ids: bool, as_json: bool, **arguments: Any) -> None:
    """Continue a prompt, from a folder or a GGUF file. A smoke test, not a serving engine."""
    if ids and not re.fullmatch(r"\[?[0-9]{0,18}([,\s]+[0-9]{1,18})*[,\s]*\]?", prompt):
        raise ggtools.GGToolsError(
            f"with --ids the prompt is token ids, such as 3,17,5, not {prompt!r}"
        )
    given = [int(number) for number in re.findall("[0-9]+", prompt)] if ids else prompt
    live = not (ids or as_json or arguments["top"])
    result = ggtools.generate(prompt=given, **arguments, on_text=emit if live else None)
    if as_json:
        say_json(result)
        return
    for number, step in enumerate(result.steps if arguments["top"] else (), 1):
        say(f"step {number}: chose {step.chosen.id}")
        rows = [
            (
                c.id,
                "" if c.text is None else repr(c.text),
                f"logit {c.logit:.3f}",
                f"p {c.probability:.3f}",
            )
            for c in step.top
        ]
        table(rows, [0, 2], "  ")
    emit("\n" if live else (" ".join(map(str, result.ids)) if ids else result.text or "") + "\n")


@options.examples(
    "model.gguf Modelfile && ollama create my-model",
    "model.gguf Modelfile --mmproj mmproj-model.gguf",
)
@click.command()
@click.argument("model", type=options.PATH)
@click.argument("output", type=options.PATH, required=False)
@click.option(
    "--mmproj", type=options.PATH, metavar="FILE", help="Its projector, so that it takes images."
)
@options.force
@options.as_json
def modelfile(as_json: bool, **arguments: Any) -> None:
    """Write an Ollama Modelfile with the model's own template, to OUTPUT or standard output."""
    result = ggtools.modelfile(**arguments)
    tell("note", result.notes)
    if as_json:
        say_json(result)
    elif arguments["output"] is None:
        emit(result.text)
    else:
        say(f"wrote {arguments['output']}")


COMMANDS = (generate, modelfile)
