"""How the program ends. Status 1 means "differs", so no failure may exit with it."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from ggtools.cli import terminal
from ggtools.display.text import printable
from ggtools.errors import GGToolsError, describe

FAILED = 2
BUG = 70  # EX_SOFTWARE in sysexits.h.
INTERRUPTED = 130
CLOSED_PIPE = 141


def open_closed_streams() -> None:
    """Python gives None for a stream that the caller has closed."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115


def interrupt_on_signals() -> None:
    """Clean up as after Ctrl-C. A signal that is ignored, as under nohup, stays so."""
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK", "SIGXCPU"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _exit(status: int, message: str | None = None) -> NoReturn:
    if message:
        with suppress(OSError, GGToolsError):
            terminal.tell("error", [message])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Python flushes again as it exits, and would then change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise SystemExit(status)


@contextmanager
def reporting() -> Iterator[None]:
    """Turn any failure into its message and its exit status."""
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except GGToolsError as error:
        _exit(FAILED, str(error))
    except MemoryError:
        _exit(FAILED, "out of memory")
    except KeyboardInterrupt:
        _exit(INTERRUPTED, "interrupted")
    except OSError as error:
        if terminal.is_closed_pipe(error):
            _exit(CLOSED_PIPE)
        _exit(FAILED, describe(error))
    except Exception:
        with suppress(OSError):
            for line in traceback.format_exc().splitlines():
                print(printable(line), file=sys.stderr)
        _exit(BUG, "this is a bug in ggtools")
