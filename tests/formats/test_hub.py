"""Hub models, from servers of our own on loopback."""

import os
import time

import pytest

import ggtools
from tests.formats.mock_hub import MAIN, OTHER, REPO, WEIGHTS, Hub
from tests.support.places import MINI


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "hf")
    yield hub
    hub.stop()


@pytest.fixture
def expected(tmp_path):
    return ggtools.convert(MINI, tmp_path / "local.gguf", "q4_k").files[0].path.read_bytes()


def test_only_the_needed_files_are_downloaded(hub, out, expected):
    assert hub.run("convert", REPO, out, "--quant", "q4_k").returncode == 0
    assert out.read_bytes() == expected
    assert {name for name, _ in hub.sent} == {path.name for path in MINI.iterdir()}
    hub.gated = True
    assert hub.run("verify", REPO, out, HF_HUB_OFFLINE="1").returncode == 0


def test_streaming_survives_faults_and_stores_no_weights(hub, out, expected, tmp_path):
    hub.faults = ["drop", None, 429, None, None, "short", "cut", None, 503, "drop"]
    assert hub.run("convert", REPO, out, "--quant", "q4_k", "--stream").returncode == 0
    assert not hub.faults
    assert out.read_bytes() == expected
    assert max(path.stat().st_size for path in (tmp_path / "hf").rglob("*")) < 100_000


@pytest.mark.parametrize("command", ["dump", "size", "convert"])
def test_header_commands_read_only_headers(hub, out, command):
    assert hub.run(command, REPO, *[out, "--dry-run"] * (command == "convert")).returncode == 0
    assert sum(size for name, size in hub.sent if name == "model.safetensors") < 5000


@pytest.mark.parametrize(
    ("faults", "words"),
    [([None] * 5 + [429] * 99, "HTTP 429"), (["no ranges"], "HTTP 200"), ([], "gated")],
)
def test_a_lasting_fault_is_one_error(hub, out, faults, words):
    hub.faults, hub.gated = list(faults), not faults
    done = hub.run("convert", REPO, out, "--stream")
    assert (done.returncode, list(out.parent.iterdir())) == (2, [])
    assert words in done.stderr


def test_an_unknown_model_is_named(hub, out):
    assert (
        "owner/absent is not a file, a folder, or a hub model"
        in hub.run("convert", "owner/absent", out).stderr
    )


def test_offline_takes_the_main_branch_and_no_other(hub, out, expected):
    hub.fetch_as_another_program("other")
    assert "main branch" in hub.run("convert", REPO, out, HF_HUB_OFFLINE="1").stderr
    hub.fetch_as_another_program("main")
    for blob in out.parents[1].glob(f"hf/hub/*/snapshots/{OTHER}/{WEIGHTS}"):
        os.utime(blob, (time.time() + 99,) * 2)
    assert hub.convert(out, HF_HUB_OFFLINE="1") == expected


def test_offline_follows_downloads_of_main_but_not_a_glance(hub, out, expected):
    hub.convert(out)
    hub.branches["main"] = OTHER
    assert hub.run("size", REPO).returncode == 0
    assert hub.convert(out, HF_HUB_OFFLINE="1") == expected
    assert hub.convert(out) == hub.convert(out, HF_HUB_OFFLINE="1") != expected


def test_a_file_that_was_not_fetched_is_not_taken_for_absent(hub, out):
    hub.convert(out)
    next(out.parents[1].glob("hf/hub/*/snapshots/*/tokenizer_config.json")).unlink()
    done = hub.run("convert", REPO, out, "--force", HF_HUB_OFFLINE="1")
    assert done.returncode == 2
    assert "lacks tokenizer_config.json" in done.stderr


def test_a_cached_model_works_while_the_hub_is_down(hub, out, expected):
    hub.outages = {"/": [503] * 99}
    assert "HTTP 503" in hub.run("convert", REPO, out).stderr
    hub.outages = {}
    hub.convert(out)
    hub.outages = {"/": [503] * 99}
    assert hub.convert(out) == expected
    hub.stop()
    assert hub.convert(out, "--stream") == expected
    assert f"cached revision {MAIN[:7]}" in hub.run("size", REPO).stderr


@pytest.mark.parametrize("options", [[], ["--stream"]])
def test_one_503_is_not_fatal(hub, out, expected, options):
    requests = ("/api/", "/config.json HEAD", "/tokenizer.json GET", f"{WEIGHTS} HEAD")
    hub.outages = {words: [503] for words in requests}
    assert hub.convert(out, *options) == expected
    assert not any(hub.outages.values())


def test_streaming_asks_the_resolver_only_when_a_signature_expires(hub, out, expected):
    hub.faults = [None] * 9 + ["expire"]
    assert hub.convert(out, "--stream", "--threads", "4") == expected
    assert len(hub.resolved) == 2


def test_streaming_waits_out_a_rate_limit(hub, out, expected):
    hub.limited_for = 2
    assert hub.convert(out, "--stream") == expected
    assert 2 <= len(hub.resolved) <= 3  # Before 1.0, huggingface_hub makes a try of its own.


def test_a_hub_that_serves_weights_itself_gets_the_token(hub, out, expected):
    hub.redirects = False
    assert hub.convert(out, "--stream") == expected
