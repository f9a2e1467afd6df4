"""The commands that quantize."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.rewriting import run_writer, writer
from ggtools.cli.terminal import progress_bars, say, say_command, say_json, table, tell
from ggtools.cli.verifying import show_report
from ggtools.units import format_size

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ggtools.conversion.job import ConvertedFile


@contextmanager
def _cluster(address: str | None) -> Iterator["Executor | None"]:
    if address is None:
        yield None
        return
    from ggtools.pipeline.cluster import connect

    with connect(address) as executor:
        yield executor


def projector_choice(mmproj: str | None, no_mmproj: bool) -> bool | str:
    if no_mmproj and mmproj is not None:
        raise ggtools.GGToolsError("--mmproj and --no-mmproj contradict each other")
    return not no_mmproj if mmproj is None else mmproj


@contextmanager
def stopping_at_a_fault() -> Iterator[None]:
    try:
        yield
    except ggtools.VerificationError as error:
        show_report(error.report)
        tell("error", ["the file failed verification and was not kept"])
        raise SystemExit(1) from None


def _show(file: "ConvertedFile", dry_run: bool) -> None:
    if dry_run:
        rows = [
            (t.name, " x ".join(map(str, t.shape[::-1])), t.type, f"{t.nbytes:,}")
            for t in file.tensors
        ]
        table([("tensor", "dimensions", "type", "bytes"), *rows], right=[3])
    parts = f" in {len(file.paths)} parts" if len(file.paths) > 1 else ""
    size = f"{format_size(file.size)} ({file.size:,} bytes){parts}"
    say(f"{file.path}: {file.quant}, {size}, {file.bits_per_weight:.2f} bits per weight")
    types = Counter(tensor.type for tensor in file.tensors)
    say("  tensors: " + ", ".join(f"{count} {name}" for name, count in types.most_common()))
    fallbacks = Counter(f"{t.fell_back_from} to {t.type}" for t in file.tensors if t.fell_back_from)
    if fallbacks:
        listed = ", ".join(f"{count} from {change}" for change, count in fallbacks.items())
        say(f"  fallbacks, for rows that the blocks do not divide: {listed}")
    if file.report:
        show_report(file.report)


@options.examples(
    "HuggingFaceTB/SmolLM2-135M-Instruct --quant q4_k --verify",
    "my-adapter models/ --quant q4_k,q8_0 --set general.author=Me",
)
@click.command()
@click.argument("source", type=options.PATH)
@click.argument("output", type=options.PATH, required=False)
@click.option(
    "--quant",
    metavar="TYPE[,TYPE]",
    help="f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m, iq4_xs, iq3_m, iq2_m and more. Several "
    "need a folder, or {quant}, as OUTPUT.  [default: lossless]",
)
@click.option("--verify", is_flag=True, help="Keep the file only if it passes `verify`.")
@click.option(
    "--dry-run", is_flag=True, help="Print each tensor's type and the exact size; write nothing."
)
@click.option(
    "--imatrix",
    type=options.PATH,
    metavar="FILE",
    help="Take each weight's importance from this matrix, in place of measuring it.",
)
@click.option(
    "--tensor-type", multiple=True, metavar="PATTERN=TYPE", help="Force a type; repeatable."
)
@click.option(
    "--calibrate",
    metavar="METHOD",
    help="none, norms, quick or best.  [default: quick]",
)
@click.option(
    "--size", metavar="SIZE", help="The most faithful file within this size, such as 900MB."
)
@click.option("--bits", type=float, metavar="BITS", help="The same, in bits per weight.")
@options.calibration_text
@click.option(
    "--recipe", type=options.PATH, metavar="FILE", help="Take the tensors' types from this recipe."
)
@click.option(
    "--save-recipe", type=options.PATH, metavar="FILE", help="Save the tensors' types as a recipe."
)
@options.requantize
@options.split_size
@options.lora
@options.base
@click.option("--adapter", is_flag=True, help="Write the adapter as a LoRA GGUF; do not merge it.")
@click.option("--mtp/--no-mtp", default=True, help="Keep a draft layer, for faster generation.")
@options.family
@options.task
@options.projector
@options.no_projector
@options.settings
@options.chat_template
@click.option(
    "--tokenizer/--no-tokenizer", default=True, help="Without one, the file takes token ids only."
)
@click.option(
    "--stream", is_flag=True, help="Read a hub model's weights by range, without storing them."
)
@click.option("--scheduler", metavar="ADDRESS", help="Run the work on this Dask cluster.")
@options.threads
@options.force
@options.as_json
def convert(
    tensor_type: tuple[str, ...],
    changes: tuple[str, ...],
    mmproj: str | None,
    no_mmproj: bool,
    scheduler: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Convert a model folder, a hub model or a GGUF file to GGUF.

    OUTPUT is a file or a folder. In a folder, by default the current one, the file gets GGUF's
    conventional name, such as SmolLM2-135M-Instruct-Q4_K_M.gguf.
    """
    arguments["set"] = options.assignments("--set", changes)
    rules = options.assignments("--tensor-type", tensor_type, last=True)
    arguments["mmproj"] = projector_choice(mmproj, no_mmproj)
    with stopping_at_a_fault(), _cluster(scheduler) as executor, progress_bars() as progress:
        result = ggtools.convert(
            **arguments, tensor_types=rules, executor=executor, progress=progress
        )
    tell("note", result.notes)
    if as_json:
        say_json(result)
        return
    for file in result.files:
        _show(file, arguments["dry_run"])
    if result.files[-1].is_projector:
        pair = "-m", str(result.files[0].path), "--mmproj", str(result.files[-1].path)
        say_command("to run the pair: ", ["llama-server", *pair])
    say(
        "dry run: nothing was written"
        if arguments["dry_run"]
        else f"done in {result.seconds:.1f} s"
    )


@options.examples("my-model imatrix.gguf --text chats.jsonl")
@writer
@click.argument("source", type=options.PATH)
@click.argument("output", type=options.PATH)
@options.calibration_text
@click.option("--tokens", type=int, metavar="N", help="Tokens to run.  [default: 4096]")
@options.lora
@options.family
def calibrate(**arguments: Any) -> None:
    """Save an importance matrix, for --imatrix or llama-quantize."""
    run_writer(ggtools.calibrate, **arguments)


COMMANDS = (convert, calibrate)
