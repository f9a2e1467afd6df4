"""The command that prepares a model for the hub."""

from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.converting import projector_choice, stopping_at_a_fault
from ggtools.cli.terminal import Verdict, progress_bars, say, say_command, say_json, table, tell
from ggtools.display import figures

if TYPE_CHECKING:
    from ggtools.ops.release import Release


def _show(result: "Release") -> None:
    rows = figures.release_rows(result.files)
    words = ("faithful, kept" if file.was_kept else "faithful" for file in result.files)
    verdicts = ["verdict", *(Verdict(each, ok=True) for each in words)]
    table([(*row, v) for row, v in zip(rows, verdicts, strict=True)], right=range(1, len(rows[0])))
    if agreement := result.files[0].quality.agreement:
        say(f"measured on {agreement.tokens:,} tokens")
    say(f"also in {result.folder}: {', '.join(path.name for path in result.others)}")
    say(f"done in {result.seconds:.1f} s. Nothing was uploaded; to publish, run:")
    say_command("  ", result.upload_command)


@options.examples(
    "HuggingFaceTB/SmolLM2-135M-Instruct smol-gguf",
    "my-adapter pirate-gguf --quant q4_k,q8_0 --repo me/Pirate-GGUF",
)
@click.command()
@click.argument("source", type=options.PATH)
@click.argument("folder", type=options.PATH)
@click.option(
    "--quant",
    metavar="TYPE[,TYPE]",
    help="The mixes, as in convert.  [default: q8_0,q6_k,q5_k_m,q4_k_m,q3_k_m]",
)
@click.option("--repo", metavar="OWNER/NAME", help="Where it will go, for the card's commands.")
@click.option("--calibrate", metavar="METHOD", help="quick or best.  [default: quick]")
@options.calibration_text
@click.option(
    "--test-text",
    type=options.PATH,
    metavar="FILE",
    help="Measure quality on this text.  [default: a built-in one]",
)
@click.option(
    "--tokens",
    type=int,
    metavar="N",
    help="Tokens to measure on.  [default: 128, or 2048 of --test-text]",
)
@options.settings
@options.chat_template
@options.lora
@options.base
@options.family
@options.task
@options.projector
@options.no_projector
@options.split_size
@options.requantize
@options.threads
@options.force
@options.as_json
def release(
    changes: tuple[str, ...], mmproj: str | None, no_mmproj: bool, as_json: bool, **arguments: Any
) -> None:
    """Make a folder that is ready for the hub: verified files, checksums and a model card.

    Nothing is uploaded. After a failure, the same command keeps what was finished.
    """
    arguments["set"] = options.assignments("--set", changes)
    arguments["mmproj"] = projector_choice(mmproj, no_mmproj)
    with stopping_at_a_fault(), progress_bars() as progress:
        result = ggtools.release(**arguments, progress=progress)
    tell("note", result.notes)
    if as_json:
        say_json(result)
    else:
        _show(result)


COMMANDS = (release,)
