"""The command line: parse, call one function, print. Exit status 1 is "differs", 2 "bad input"."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import click

import ggtools
from ggtools.cli import exits

# Each has COMMANDS. Those whose work is shortest come first, as a command imports all before it.
_MODULES = (
    "inspecting",
    "sizing",
    "converting",
    "verifying",
    "rewriting",
    "mending",
    "running",
    "publishing",
)


def _all_commands() -> Iterator[click.Command]:
    for name in _MODULES:
        yield from importlib.import_module(f"{__name__}.{name}").COMMANDS


class _Commands(Mapping[str, click.Command]):
    """By name. Modules are imported only until the command is found."""

    def __getitem__(self, name: str) -> click.Command:
        for command in _all_commands():
            if command.name == name:
                return command
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (str(command.name) for command in _all_commands())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Program(click.Group):
    """click exits with 1 on a closed pipe or an interrupt, so it must never see one."""

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        exits.open_closed_streams()
        with exits.reporting():
            return super().main(*arguments, **keywords)

    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        with exits.reporting():
            return super().make_context(*arguments, **keywords)

    def invoke(self, context: click.Context) -> Any:
        with exits.reporting():
            try:
                return super().invoke(context)
            except click.NoSuchOption as error:
                from ggtools.cli import spellings

                command = str(context.invoked_subcommand)
                if pointer := spellings.for_option(command, error.option_name):
                    raise ggtools.GGToolsError(pointer) from None
                raise

    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if arguments[0] not in self.commands and not context.resilient_parsing:
            from ggtools.cli import spellings

            if pointer := spellings.for_command(arguments[0]):
                raise ggtools.GGToolsError(pointer)
        return super().resolve_command(context, arguments)


_EXAMPLES = """\b
Examples:
  ggtools size HuggingFaceTB/SmolLM2-1.7B-Instruct --fit 2GB
  ggtools convert ./my-model out.gguf --quant q4_k_m --verify
  ggtools dump out.gguf

\b
A model is named as any of these:
  FOLDER or FILE      OWNER/REPO/PATH       https://huggingface.co/...
  OWNER/REPO          OWNER/REPO@REVISION   ollama:NAME
  OWNER/REPO:Q4_K_M
"""


@click.group(
    cls=_Program,
    commands=_Commands(),
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(ggtools.__version__, prog_name="ggtools")
def main() -> None:
    """Convert, quantize, verify and inspect GGUF and safetensors models."""
    # We make our own threads. OpenBLAS's would only take time to start and then sit idle.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # Headers make many small objects and no cycles.
    atexit.register(gc.freeze)  # Spares Python a last search for them.
    exits.interrupt_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
