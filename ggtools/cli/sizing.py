"""The command that says what a model takes, and what fits."""

from typing import TYPE_CHECKING, Any

import click

import ggtools
from ggtools.cli import options
from ggtools.cli.terminal import Verdict, say, say_command, say_json, say_verdict, table, tell
from ggtools.units import format_size

if TYPE_CHECKING:
    from ggtools.ops.fit import Fit
    from ggtools.ops.size import Size


def _show_parameters(result: "Size") -> None:
    say(f"{result.architecture}: {result.parameters:,} parameters")
    shares = dict(result.shares)
    if result.active_parameters < result.parameters:
        shares["active"] = result.active_parameters
    rows = [
        (name.replace("_", "-"), f"{count:,}", f"{count / result.parameters:.1%}")
        for name, count in shares.items()
    ]
    table(rows, right=[1, 2], indent="  ")


def _files(result: "Size") -> dict[str, tuple[str, str]]:
    """Each one's size and bits per weight."""
    from ggtools.ops.fit import STORED

    files = {mix: (size, result.bits_per_weight[mix]) for mix, size in result.file_sizes.items()}
    if stored := result.stored:
        files = {STORED: (stored.size, stored.bits_per_weight)} | files
    return {name: (format_size(size), f"{bits:.2f}") for name, (size, bits) in files.items()}


def _show_costs(result: "Size") -> None:
    say("file size, at most")
    rows = [
        (name, size, f"{bits} bits per weight") for name, (size, bits) in _files(result).items()
    ]
    table(rows, right=[1, 2], indent="  ")
    say(f"KV cache ({result.cache}): {result.kv_bytes_per_token:,} bytes per token")
    rows = [
        (f"{context:,} tokens", format_size(nbytes), f"{nbytes / 2**30:.2f} GiB")
        for context, nbytes in result.kv_bytes.items()
    ]
    table(rows, right=[0, 1, 2], indent="  ")
    if result.state_bytes:
        say(f"recurrent state, at any context: {format_size(result.state_bytes)}")
    say(
        f"compute: {result.flops_per_token / 1e9:.3g} GFLOPs per token, plus "
        f"{result.attention_flops_per_token / 1e9:.3g} for attention at {result.context:,} tokens"
    )
    if projector := result.projector:
        sizes = ", ".join(f"{name} {format_size(n)}" for name, n in projector.file_sizes.items())
        say(f"projector, on top of those: {projector.parameters:,} parameters; {sizes}")


def _show_candidates(result: "Size", fit: "Fit") -> None:
    rows: list[tuple[object, ...]] = [("mix", "file", "bits", "in all", "", "longest context")]
    for name, figures in _files(result).items():
        each = fit.candidates[name]
        verdict = Verdict("fits" if each.fits else "too large", each.fits)
        longest = f"{each.longest_context:,}" if each.longest_context else "-"
        rows.append((name, *figures, format_size(each.total), verdict, longest))
    table(rows, right=[1, 2, 3, 5], indent="  ")


def _show_room(result: "Size", fit: "Fit") -> None:
    say(f"of {format_size(fit.limit)}, at {result.context:,} tokens")
    takers = {
        f"KV cache ({result.cache})": fit.cache_bytes,
        "recurrent state": fit.state_bytes,
        "projector": fit.projector_bytes,
        "allowance for buffers": fit.buffer_bytes,
    }
    rows = [(name, format_size(nbytes)) for name, nbytes in takers.items() if nbytes]
    table([*rows, ("room for the file", format_size(fit.room))], right=[1], indent="  ")


def _show_best(result: "Size", fit: "Fit") -> None:
    if fit.best is None:
        least = min(each.total for each in fit.candidates.values())
        say_verdict("best", "nothing fits", False, f"(the least is {format_size(least)} in all)")
        return
    say_verdict("best", fit.best, True, f"({format_size(fit.candidates[fit.best].total)} in all)")
    if fit.command:
        say_command("to make it: ", fit.command)
    if fit.cache_bytes or fit.state_bytes:
        # With more slots, each has its own window and its own recurrent state.
        flags = f"-c {result.context} -np 1"
        if result.cache != "f16":
            flags += f" -ctk {result.cache} -ctv {result.cache}"
        projector = " --mmproj PROJECTOR" if fit.projector_bytes else ""
        say_command("to run it so: ", f"llama-server -m FILE{projector} {flags}")


@options.examples(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "./my-model --fit 8GB --context 16k",
    "model.gguf --fit 12GB --context 64k --cache q8_0",
)
@click.command()
@click.argument("model", type=options.PATH)
@click.option("--fit", metavar="SIZE", help="Find the best file that runs in this much memory.")
@click.option(
    "--context",
    metavar="N",
    help="Tokens, such as 4096 or 16k.  [default: the model's longest; with --fit, at most 8k]",
)
@click.option(
    "--cache",
    default="f16",
    show_default=True,
    metavar="TYPE",
    help="The KV cache's type. q8_0 about halves it.",
)
@options.family
@options.as_json
def size(as_json: bool, **arguments: Any) -> None:
    """Will it fit? From a config.json, a folder, a hub model or a GGUF file."""
    result = ggtools.size(**arguments)
    if as_json:
        say_json(result)
    elif result.fit is None:
        _show_parameters(result)
        _show_costs(result)
    else:
        say(f"{result.architecture}: {result.parameters:,} parameters")
        _show_candidates(result, result.fit)
        _show_room(result, result.fit)
        _show_best(result, result.fit)
    tell("note", result.notes)
    tell("warning", result.warnings)


COMMANDS = (size,)
