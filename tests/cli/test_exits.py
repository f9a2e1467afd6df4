"""The program as a process: its exit statuses, its streams and what it imports."""

import os
import subprocess
import sys

import pytest

from tests.support.files import cli
from tests.support.marks import posix_only
from tests.support.places import MINI, SAMPLES


def run(*arguments, **streams):
    command = [sys.executable, "-m", "ggtools", *map(str, arguments)]
    return subprocess.run(command, **{"stderr": subprocess.PIPE} | streams, check=False)


PRINTING = [["dump", MINI], ["--help"], ["dump", "--help"], ["diff", MINI, SAMPLES / "tiny-llama"]]


@pytest.mark.parametrize("arguments", PRINTING)
def test_a_closed_pipe_is_quiet(arguments):
    read, write = os.pipe()
    os.close(read)
    done = run(*arguments, stdout=write)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [*PRINTING, ["dump", "--no-such-option"]])
def test_a_full_standard_output_is_a_failure_and_no_difference(arguments):
    with open("/dev/full", "wb") as full:
        done = run(*arguments, stdout=full)
        assert done.returncode == run(*arguments, stdout=full, stderr=full).returncode == 2
    assert done.stderr.lower().count(b"error:") == 1
    assert b"Traceback" not in done.stderr


@posix_only
def test_closed_streams_are_no_failure():
    done = run("dump", MINI, "--key", "model_type", preexec_fn=lambda: os.closerange(1, 3))
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [(OSError(5, "Input/output error", "x"), 2, "x: Input/output"), (EOFError(), 70, "a bug")],
)
def test_no_failure_exits_with_one(monkeypatch, error, status, words):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr("ggtools.ops.dump.locate", fail)
    result = cli("dump", MINI)
    assert result.status == status
    assert words in result.err


def test_headers_alone_need_no_compiler_and_nothing_needs_an_oracle(out):
    def loaded(*arguments):
        script = (
            "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from "
            "ggtools.cli import main; main()"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        )
        return set(done.stdout.splitlines()[-1].split())

    assert not loaded("convert", MINI, out, "--quant", "q4_k", "--verify") & {
        "torch",
        "transformers",
        "huggingface_hub",
    }
    assert not loaded("dump", out) & {"ggtools.cli.converting", "ggtools.formats.hub_names"}
    assert not (loaded("dump", out) | loaded("size", MINI)) & {
        "numba",
        "llvmlite",
        "gguf",
        "tokenizers",
    }
