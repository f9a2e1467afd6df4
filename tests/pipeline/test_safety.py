"""Whatever goes wrong, inputs and earlier outputs stay whole and nothing looks finished."""

import collections
import os
import shutil
import signal
import subprocess
import sys

import pytest

import ggtools
from tests.support.files import assert_refused, cli
from tests.support.marks import posix_only
from tests.support.places import MINI

# Runs the command, but waits on standard input once it has begun to write.
PAUSING = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
from ggtools.cli import main
from ggtools.pipeline.writer import Writer
store = Writer.store
def pausing(*arguments):
    store(*arguments)
    Writer.store = store
    print("writing", flush=True)
    sys.stdin.readline()
Writer.store = pausing
main()
"""


def paused(*arguments):
    command = [sys.executable, "-c", PAUSING, *map(str, arguments), "--threads", "1"]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "writing\n"
    return process


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_existing_output_is_kept_unless_forced(out):
    out.write_text("earlier")
    assert_refused(cli("convert", MINI, out), "--force")
    assert out.read_text() == "earlier"
    assert cli("convert", MINI, out, "--force").status == 0
    assert names(out.parent) == ["model.gguf"]
    assert_refused(cli("calibrate", MINI, out.parent, "--force"), "folder")
    assert_refused(cli("convert", MINI, out.parent / "absent" / "x.gguf"), "does not exist")


@pytest.mark.parametrize("link", [None, pytest.param(os.symlink, marks=posix_only), os.link])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_input_is_never_overwritten(sample, out, link, name):
    if link:
        link(sample / name, out)
    assert_refused(cli("convert", sample, out if link else sample / name, "--force"), "input")
    assert (sample / name).read_bytes() == (MINI / name).read_bytes()


@posix_only
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupt_cleans_up(out, stop):
    out.write_text("earlier")
    process = paused("convert", MINI, out, "--force")
    process.send_signal(getattr(signal, stop))
    assert process.wait(60) == 130
    assert process.communicate()[1] == "error: interrupted\n"
    assert (names(out.parent), out.read_text()) == (["model.gguf"], "earlier")


@pytest.mark.parametrize("command", ["convert", "edit"])
def test_kills_leave_the_old_file_and_no_pile(out, command):
    ggtools.convert(MINI, out, "q8_0")
    before = out.read_bytes()
    arguments = (
        ["convert", MINI, out, "--force"]
        if command == "convert"
        else ["edit", out, "--in-place", "--set", "a=1"]
    )
    for _ in range(2):
        process = paused(*arguments)
        process.kill()
        process.communicate()
        assert out.read_bytes() == before
        assert names(out.parent) == [".model.gguf.lock", ".model.gguf.partial", "model.gguf"]
        assert_refused(cli("dump", out.with_name(".model.gguf.partial")), "neither")
    assert cli(*arguments).status == 0
    assert names(out.parent) == ["model.gguf"]


def test_a_second_run_at_the_same_output_is_refused(out):
    first = paused("convert", MINI, out)
    assert_refused(cli("convert", MINI, out, "--quant", "q8_0", "--force"), "another run")
    first.communicate("\n")
    assert first.returncode == 0
    assert ggtools.verify(MINI, out).kl < 1e-6


def test_every_output_of_a_ladder_is_claimed(out):
    ladder = paused("convert", MINI, out.with_name("{quant}.gguf"), "--quant", "q4_k_m,q8_0")
    assert_refused(cli("convert", MINI, out.with_name("q8_0.gguf")), "another run")
    ladder.communicate("\n")
    assert names(out.parent) == ["q4_k_m.gguf", "q8_0.gguf"]


def test_a_file_that_appears_meanwhile_is_not_replaced(out):
    process = paused("convert", MINI, out)
    out.write_text("someone else's")
    assert "--force" in process.communicate("\n")[1]
    assert (names(out.parent), out.read_text()) == (
        ["model.gguf", "model.gguf.new"],
        "someone else's",
    )
    assert ggtools.verify(MINI, out.parent / "model.gguf.new" / "model.gguf").ok


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (os.unlink, "cannot read"),
        (lambda path: os.truncate(path, 5000), "changed"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "changed"),
    ],
)
def test_a_source_that_changes_midway_is_noticed(sample, out, change, words):
    process = paused("convert", sample, out)
    change(sample / "model.safetensors")
    assert words in process.communicate("\n")[1]
    assert (process.returncode, names(out.parent)) == (2, [])


def test_free_space_is_checked_first(out, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(1000)
    )
    assert_refused(cli("convert", MINI, out), "1,000 bytes free")
    assert names(out.parent) == []


@posix_only
def test_a_write_that_fails_midway_is_reported(out):
    import resource

    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    process = paused("convert", MINI, out)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
    assert process.communicate("\n")[1] == f"error: cannot write {out}: File too large\n"
    assert (process.returncode, names(out.parent)) == (2, [])


@pytest.mark.skipif(
    not os.path.isdir("/sys/kernel"), reason="needs a folder that even root cannot write"
)
def test_a_read_only_folder_is_refused():
    assert_refused(cli("convert", MINI, "/sys/kernel/model.gguf"), "cannot write")
