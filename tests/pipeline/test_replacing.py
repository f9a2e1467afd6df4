"""A set of files is replaced whole, and nothing old stays to mix with it."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest

import ggtools
from ggtools.pipeline.staging import recover
from tests.support import oracles
from tests.support.files import assert_refused, change_weights, cli, gguf_values
from tests.support.marks import posix_only
from tests.support.places import MINI

# A program with no handlers of its own, which gets a signal just before its nth rename.
SIGNALLED = """
import itertools, os, signal, sys, ggtools
number, nth, replace, calls = int(sys.argv[1]), int(sys.argv[2]), os.replace, itertools.count()
if number != signal.SIGKILL:
    signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
def signalled(*names):
    if next(calls) == nth:
        os.kill(os.getpid(), number)
    replace(*names)
os.replace = signalled
eval(sys.argv[3])
"""


def signalled(name, nth, call):
    command = [sys.executable, "-c", SIGNALLED, str(int(getattr(signal, name))), str(nth), call]
    return subprocess.run(command, capture_output=True, check=False).returncode


def contents(folder, hidden=True):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*" if hidden else "[!.]*")
        if path.is_file()
    }


@pytest.fixture
def models(sample, tmp_path):
    """Two GGUF files of one layout, with different weights."""
    change_weights(sample, lambda tensors: {name: -array for name, array in tensors.items()})
    sources = {"old.gguf": MINI, "new.gguf": sample}
    return [ggtools.convert(s, tmp_path / name).files[0].path for name, s in sources.items()]


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_waits_until_every_part_is_replaced(models, out, name):
    old, new = models
    ggtools.split(new, out, "1MB")
    expected = contents(out.parent)
    ggtools.split(old, out, "1MB", force=True)
    status = signalled(name, 4, f"ggtools.split({str(new)!r}, {str(out)!r}, '1MB', force=True)")
    assert status == -getattr(signal, name)
    assert contents(out.parent) == expected


@posix_only
def test_a_kill_leaves_no_parts_that_load_and_the_next_run_restores_them(models, out):
    old, new = models
    first, *rest = ggtools.split(old, out, "1.5MB").paths
    before = contents(out.parent)
    for nth in range(1, 2 * (1 + len(rest))):
        call = f"ggtools.split({str(new)!r}, {str(out)!r}, '1.5MB', force=True)"
        assert signalled("SIGKILL", nth, call) == -signal.SIGKILL
        assert not first.exists()
        assert_refused(cli("split", new, out, "--max-size", "1.5MB"), "--force")
        assert contents(out.parent, hidden=False) == before
    ggtools.split(new, out, "1MB", force=True)
    assert not list(out.parent.glob(".*"))


@posix_only
def test_a_kill_during_an_edit_in_place_loses_nothing(tmp_path):
    ggtools.split(MINI, folder := tmp_path / "shards", "1.5MB")
    before = contents(folder)
    call = f"ggtools.edit({str(folder)!r}, set=dict(a='b', rope_theta=1.0), in_place=True)"
    for nth in itertools.count(1):
        if signalled("SIGKILL", nth, call) == 0:
            break
        assert cli("dump", folder).status == 2
        recover(folder)
        assert contents(folder, hidden=False) == before
    assert nth == 6
    signalled("SIGKILL", 3, call.replace("1.0", "2.0"))
    ggtools.edit(folder, set={"a": "c"}, in_place=True)
    assert (ggtools.read_key(folder, "rope_theta"), ggtools.read_key(folder, "a")) == (1, "c")
    assert contents(folder).keys() == before.keys()


@pytest.mark.parametrize("nth", range(5))
def test_a_failed_rename_leaves_the_old_set_and_keeps_the_new(models, out, monkeypatch, nth):
    old, new = models
    assert len(ggtools.split(old, out, "1MB").paths) == 3
    before, replace, calls = contents(out.parent), os.replace, itertools.count()

    def failing(*names):
        if next(calls) == nth:
            raise PermissionError(errno.EACCES, "In use")
        replace(*names)

    monkeypatch.setattr(os, "replace", failing)
    kept = out.with_name("model.gguf.new")
    assert_refused(cli("split", new, out, "--max-size", "1.5MB", "--force"), "In use", str(kept))
    assert ggtools.diff(new, kept / "model-00001-of-00002.gguf").equal
    shutil.rmtree(kept)
    assert contents(out.parent) == before


@pytest.mark.skipif(os.name != "nt", reason="other systems replace a file that is open")
def test_an_open_target_is_refused_before_the_work(out):
    with out.open("w"), pytest.raises(ggtools.GGToolsError, match="cannot replace"):
        ggtools.convert(MINI, out, force=True, progress=lambda *_: pytest.fail("it began"))


def test_parts_of_another_count_go_only_when_forced(models, out):
    old = ggtools.split(models[0], out, "1MB").paths
    assert_refused(cli("split", models[1], out, "--max-size", "1.5MB"), old[0].name, "--force")
    again = ggtools.split(old[0], out, "1.5MB", force=True)
    assert sorted(out.parent.iterdir()) == sorted(old + again.paths)  # Those were inputs.
    result = ggtools.convert(MINI, out, split_size="600kB", force=True)
    assert sorted(out.parent.iterdir()) == list(result.files[0].paths)
    assert any(note.startswith("removed") for note in result.notes)


@pytest.mark.parametrize("command", ["export", "split", "merge", "edit"])
def test_no_old_file_overrides_a_new_folder(models, tmp_path, command):
    ggtools.edit(models[0], remove="tokenizer.chat_template", in_place=True)
    source = models[0] if command == "export" else MINI
    options = {"split": ["--max-size", "1MB"], "edit": ["--set", "a=b"]}.get(command, [])
    assert cli(command, source, fresh := tmp_path / "fresh", *options).status == 0
    stale = {
        "Chat_Template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "added_tokens.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "model-00001-of-00009.safetensors",
    } - contents(fresh).keys()
    (used := tmp_path / "used").joinpath("additional_chat_templates").mkdir(parents=True)
    for name in [*stale, "notes.txt"]:
        (used / name).write_text("old")
    assert_refused(cli(command, source, used, *options), "would mix", "--force")
    assert contents(used) == dict.fromkeys([*stale, "notes.txt"], b"old")
    assert cli(command, source, used, *options, "--force").status == 0
    assert contents(used) == contents(fresh) | {"notes.txt": b"old"}
    oracles.load_in_transformers(used)


def test_shards_are_not_written_beside_their_own_source(sample):
    result = cli("split", sample, sample / "model.safetensors", "--max-size", "1MB", "--force")
    assert_refused(result, "is an input")
    assert contents(sample) == contents(MINI)


def test_merge_does_not_copy_a_base_into_an_adapter(out):
    out.with_name("adapter_config.json").write_text("{}")
    assert_refused(cli("merge", MINI, out.parent, "--force"), "--lora")
    assert list(contents(out.parent)) == ["adapter_config.json"]


@posix_only
def test_editing_in_place_follows_a_link(models, sample, out):
    out.symlink_to(models[0])
    ggtools.edit(out, set={"general.name": "linked"}, in_place=True)
    assert out.is_symlink()
    assert gguf_values(models[0])["general.name"] == "linked"
    for file in sample.iterdir():
        out.with_name(file.name).symlink_to(file)
    ggtools.edit(out.parent, set={"a": "b", "rope_theta": 7}, in_place=True)
    assert all(file.is_symlink() for file in out.parent.iterdir())
    assert (ggtools.read_key(sample, "a"), ggtools.read_key(sample, "rope_theta")) == ("b", 7)


@posix_only
def test_editing_in_place_never_writes_into_the_hubs_cache(sample, tmp_path):
    repository = tmp_path / "hub" / "models--owner--name"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    for file in shutil.copytree(sample, repository / "blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (link := tmp_path / "link.safetensors").symlink_to(snapshot / "model.safetensors")
    (template := tmp_path / "t.jinja").write_text("new")
    before = contents(repository)
    for arguments in (
        [snapshot, "--set", "rope_theta=1"],
        [snapshot, "--chat-template", template],
        [link, "--set", "a=b"],
    ):
        assert_refused(cli("edit", *arguments, "--in-place"), "Hugging Face cache")
    assert contents(repository) == before


def test_an_output_is_not_given_a_misleading_name(models, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    for arguments, words in (
        (["convert", MINI, "x.SafeTensors"], "is gguf"),
        (["calibrate", MINI, "x.safetensors"], "is gguf"),
        (["edit", models[0], "x.safetensors", "--set", "a=b"], "is gguf"),
        (["edit", MINI / "model.safetensors", "x.gguf", "--set", "a=b"], "is safetensors"),
        (["edit", MINI, "x.gguf", "--set", "a=b"], "is a folder"),
        (["export", models[0], "x.safetensors"], "is a folder"),
        (["merge", MINI, "x.gguf"], "is safetensors"),
        (["calibrate", MINI, "x/"], "names a folder"),
        (["split", models[0], "..", "--max-size", "1MB"], "names a folder"),
        (["export", models[0], "x" * 300], "cannot make"),
    ):
        assert_refused(cli(*arguments), words)
    assert not list(out.parent.iterdir())
