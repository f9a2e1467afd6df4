"""Runs code in this process with a real pseudo-terminal for its output."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress

from ggtools.cli import main


def _drain(descriptor):
    chunks = []
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
    return b"".join(chunks).decode().replace("\r\n", "\n")


def shown(function, *arguments, columns=60):
    """What the call writes to a terminal of this width."""
    import termios

    screen, program = os.openpty()
    termios.tcsetwinsize(program, (24, columns))
    with ThreadPoolExecutor(1) as reader:
        text = reader.submit(_drain, screen)
        with (
            open(program, "w", encoding="utf-8") as stream,
            redirect_stdout(stream),
            redirect_stderr(stream),
            suppress(SystemExit),
        ):
            assert sys.stdout.isatty()
            function(*arguments)
    os.close(screen)
    return text.result()


def on_screen(*arguments, columns=100):
    """What the command shows, less its colours."""
    return plain(shown(main, [str(each) for each in arguments], "ggtools", columns=columns))


def plain(text):
    return re.sub("\x1b\\[[0-9;]*m", "", text)
