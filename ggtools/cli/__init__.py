"""The command line: parse, call one function, print. Exit status 1 is "differs", 2 "bad input"."""

import gc
import io
import os
import signal
import sys
from typing import Any

import click

import ggtools
from ggtools.cli import converting, inspecting, rewriting, running, terminal, verifying


class _Program(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except ggtools.GGToolsError as error:
            terminal.tell("error", [str(error)])
            context.exit(2)
        except MemoryError:
            terminal.tell("error", ["out of memory"])
            context.exit(2)
        except KeyboardInterrupt:
            terminal.tell("error", ["interrupted"])
            context.exit(130)
        except BrokenPipeError:
            # Exiting flushes standard output, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            context.exit(141)


@click.group(
    cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(ggtools.__version__, prog_name="ggtools")
def main() -> None:
    """Convert, quantize, verify and inspect GGUF and safetensors models."""
    # We make our own threads. OpenBLAS's would only take time to start and then sit idle.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # Headers make many small objects and no cycles.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for _module in (converting, verifying, inspecting, rewriting, running):
    for _command in _module.COMMANDS:
        main.add_command(_command)
