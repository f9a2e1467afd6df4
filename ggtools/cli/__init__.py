"""The command line: parse, call one function, print. Exit status 1 is "differs", 2 "bad input"."""

import atexit
import gc
import io
import os
import sys
from typing import Any

import click

import ggtools
from ggtools.cli import (
    converting,
    exits,
    inspecting,
    mending,
    publishing,
    rewriting,
    running,
    sizing,
    verifying,
)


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
            return super().invoke(context)


@click.group(
    cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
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


for _module in (converting, publishing, verifying, mending, inspecting, sizing, rewriting, running):
    for _command in _module.COMMANDS:
        main.add_command(_command)
