"""Models on a mock hub, named as people name them."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest

import ggtools
from ggtools.formats.hub_names import HubName, hub_name
from tests.formats.mock_hub import FILES, MAIN, OTHER, REPO, TOKEN, Hub
from tests.source.test_trained import save_adapter
from tests.support.files import assert_refused, change_json, cli
from tests.support.places import MINI

QUANTS = "owner/mini-GGUF"


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("a/b", ()),
        ("a/b@main", ()),
        ("a/b:Q4_K_M", (None, "", "Q4_K_M")),
        ("a/b@v1.0:Q8_0", ("v1.0", "", "Q8_0")),
        ("a/b:Q8_0@v1", ("v1", "", "Q8_0")),
        ("a/b/c/d e.gguf", (None, "c/d e.gguf")),
        ("a/b/c.gguf@v1", ("v1", "c.gguf")),
        ("a/b@refs/pr/3/c/", ("refs/pr/3", "c")),
        ("hf.co/a/b:UD-Q4_K_XL", (None, "", "UD-Q4_K_XL")),
        ("hf://a/b@x%2Fy/c", ("x/y", "c")),
        ("https://huggingface.co/a/b/", ()),
        ("https://www.HuggingFace.co/a/b/tree/main#files", ()),
        ("huggingface.co/a/b/tree/refs%2Fpr%2F3/c", ("refs/pr/3", "c")),
        ("https://huggingface.co/a/b/blob/v1/c%20d.gguf", ("v1", "c d.gguf")),
        ("https://huggingface.co/a/b/resolve/main/c/d.gguf?download=true", (None, "c/d.gguf")),
        ("https://huggingface.co/a/b?show_file_info=c%2Fd.gguf", (None, "c/d.gguf")),
    ],
)
def test_the_spellings_of_a_hub_name(text, fields):
    assert hub_name(text) == HubName("a/b", *fields)


@pytest.mark.parametrize(
    "text", ["a", "a/b.gguf", "./a/b", "/a/b", "a/b/../c", "a/b@..", "C:/a/b", "here/b/c.gguf"]
)
def test_a_mistyped_path_is_no_hub_name(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("here")
    assert hub_name(text) is None


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants")
    ggtools.convert(MINI, folder / "{quant}.gguf", ["q4_k_m", "q8_0", "bf16"], calibrate="none")
    ggtools.split(folder / "q8_0.gguf", folder / "mini-Q8_0.gguf", "800kB")
    ggtools.split(MINI, folder / "shards", "1MB")
    ggtools.save(folder / "eyes.gguf", {"w": [1.0] * 8}, {"general.architecture": "clip"})
    return folder


def _enter(environment):
    os.environ.clear()
    os.environ.update(environment)


def _offline(*arguments):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    try:
        return cli(*arguments)
    finally:
        constants.HF_HUB_OFFLINE = False


@pytest.fixture(scope="module")
def served(local, tmp_path_factory):
    """One process for all the commands: huggingface_hub reads its settings as it is imported."""
    hub = Hub(tmp_path_factory.mktemp("hf"))
    small, parts = (local / "q4_k_m.gguf").read_bytes(), sorted(local.glob("mini-Q8_0-*"))
    other = (local / "bf16.gguf").read_bytes()
    quants = {f"Q8_0/{part.name}": part.read_bytes() for part in parts} | {
        "config.json": FILES["config.json"],
        "mini-Q4_K_M.gguf": small,
        "mini-UD-Q4_K_M.gguf": other,
        "mini-BF16.gguf": other,
        "mmproj-F16.gguf": (local / "eyes.gguf").read_bytes(),
        "imatrix.gguf": b"x",
    }
    shards = {f"v2/{path.name}": path.read_bytes() for path in (local / "shards").iterdir()}
    hub.repos |= {
        QUANTS: {MAIN: quants, OTHER: {"mini-Q4_K_M.gguf": other, "mini.imatrix.gguf": b"x"}},
        "owner/sizes": {MAIN: {"m-1B-Q4_0.gguf": small, "m-13B-Q4_0.gguf": other}},
        "owner/broken": {MAIN: {parts[0].name: parts[0].read_bytes()}},
        "owner/nested": {MAIN: shards},
    }
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _enter, (hub.environment,)) as process:
        hub.call = lambda *arguments: process.submit(*arguments).result()
        yield hub
    hub.stop()


@pytest.fixture
def hub(served, tmp_path):
    def command(*arguments, run=cli):
        result = served.call(run, *arguments)
        assert TOKEN not in result.out + result.err
        return result

    served.cli = command
    served.call(os.chdir, tmp_path)
    served.sent.clear()
    yield served
    assert not served.leaked


@pytest.mark.parametrize(
    ("name", "same"),
    [
        (f"{QUANTS}:q4_k_m", "q4_k_m.gguf"),
        (f"{QUANTS}:UD-Q4_K_M", "bf16.gguf"),
        (f"{QUANTS}/mini-Q4_K_M.gguf", "q4_k_m.gguf"),
        (f"{QUANTS}:Q8_0", "q8_0.gguf"),
        (f"{QUANTS}/Q8_0", "q8_0.gguf"),
        (f"{QUANTS}/Q8_0/mini-Q8_0.gguf", "q8_0.gguf"),
        (f"{QUANTS}/Q8_0/mini-Q8_0-00002-of-00002.gguf", "q8_0.gguf"),
        (f"{QUANTS}@other", "bf16.gguf"),
        (f"{QUANTS}@{OTHER}:Q4_K_M", "bf16.gguf"),
        (f"https://huggingface.co/{QUANTS}/blob/refs%2Fpr%2F3/mini-Q4_K_M.gguf", "bf16.gguf"),
        (f"hf.co/{QUANTS}@a%2Fb:latest", "bf16.gguf"),
        ("owner/sizes:1B-Q4_0", "q4_k_m.gguf"),
        ("owner/nested/v2", "shards"),
        ("owner/nested/v2/model-00001-of-00003.safetensors", "shards/model.safetensors.index.json"),
    ],
)
def test_a_name_finds_its_model(hub, local, name, same):
    result = hub.cli("diff", name, local / same)
    assert result.status == 0, result


def test_a_revision_of_a_folder_is_not_its_main_branch(hub):
    assert hub.cli("diff", f"{REPO}@main", MINI).status == 0
    assert hub.cli("diff", f"{REPO}@other", MINI).status == 1


@pytest.mark.parametrize("command", ["dump", "size"])
def test_only_the_headers_of_a_gguf_are_fetched(hub, local, command):
    result = hub.cli(command, f"{QUANTS}:Q8_0", "--json")
    assert result.json["parameters"] == ggtools.dump(local / "q8_0.gguf").parameters
    assert 0 < sum(size for _, size in hub.sent) < 2 * 70_000


def test_size_counts_the_projector_of_the_repository(hub, local):
    fit = hub.cli("size", f"{QUANTS}:Q8_0", "--fit", "1GB", "--json").json["fit"]
    assert fit["projector_bytes"] == (local / "eyes.gguf").stat().st_size


def test_several_models_are_listed_and_each_choice_works(hub):
    result = hub.cli("dump", QUANTS)
    assert_refused(result, "4 GGUF models", ":Q4_K_M (790.")
    choices = [each.split()[0] for each in result.err.rpartition(": ")[2].split(", ")]
    assert choices == [":Q4_K_M", ":Q8_0", ":BF16", ":UD-Q4_K_M"]
    assert not hub.sent
    assert all(hub.cli("dump", QUANTS + choice).status == 0 for choice in choices)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"{QUANTS}:F16", "has no F16. Add one of these"),
        (f"{QUANTS}/absent.gguf", "has no absent.gguf"),
        (f"{QUANTS}/mini-BF16.gguf:Q8_0", "takes no :Q8_0"),
        (f"{QUANTS}@absent", "branch, tag or commit"),
        ("owner/sizes:Q4_0", "2 GGUF models"),
        ("owner/broken", "lacks mini-Q8_0-00002-of-00002.gguf"),
        (f"{REPO}:Q4_K_M", "no GGUF model"),
        ("https://huggingface.co/datasets/owner/text", "not the address of a model"),
    ],
)
def test_a_name_that_finds_no_one_model_is_refused(hub, name, words):
    assert_refused(hub.cli("dump", name), words)


def test_another_site_is_never_asked(hub):
    result = hub.cli("dump", f"{hub.files.url}/{QUANTS}/resolve/main/mini-BF16.gguf")
    assert_refused(result, "only from the Hugging Face hub")
    assert not hub.sent
    assert hub.cli("dump", f"{hub.resolver.url}/{QUANTS}/resolve/main/mini-BF16.gguf").status == 0


def test_a_local_path_wins(hub, local, tmp_path):
    name = f"{QUANTS}/mini-BF16.gguf"
    (tmp_path / QUANTS).mkdir(parents=True)
    shutil.copy(local / "q4_k_m.gguf", tmp_path / name)
    assert hub.cli("diff", name, local / "q4_k_m.gguf").status == 0
    assert_refused(hub.cli("dump", f"{QUANTS}:BF16"), f"write hf.co/{QUANTS}:BF16")
    assert not hub.sent
    assert hub.cli("diff", f"hf.co/{name}", local / "bf16.gguf").status == 0


def test_commands_that_need_weights_download_only_that_model_and_then_work_offline(hub, local):
    name = f"{QUANTS}:Q8_0"
    assert hub.cli("merge", name, "whole.gguf").status == 0
    assert {file.partition("/")[0] for file, _ in hub.sent} == {"Q8_0"}
    assert hub.cli("diff", name, "whole.gguf", run=_offline).status == 0
    assert hub.cli("diff", local / "q8_0.gguf", "whole.gguf").status == 0
    assert_refused(hub.cli("dump", f"{QUANTS}:UD-Q4_K_M", run=_offline), "run this once online")
    assert_refused(hub.cli("dump", "owner/sizes@other", run=_offline), "that revision")


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", "out.gguf", "--quant", "q8_0", "--stream"],
        ["convert", "out.gguf", "--quant", "q8_0"],
        ["calibrate", "out.gguf", "--tokens", "32"],
        ["edit", "out.gguf", "--set", "general.name=x"],
        ["split", "out.gguf", "--max-size", "1MB"],
        ["export", "out"],
        ["generate", "a", "--max-tokens", "1"],
        ["modelfile"],
        ["repair", "out.gguf", "--from", REPO],
    ],
)
def test_every_command_takes_such_a_name(hub, arguments):
    result = hub.cli(arguments[0], f"{QUANTS}@other:Q4_K_M", *arguments[1:])
    assert result.status == 0, result


def test_check_finds_in_a_hub_file_what_it_finds_in_a_local_one(hub, local):
    there = hub.cli("check", f"{QUANTS}:BF16", "--json").json
    here = cli("check", local / "bf16.gguf", "--json").json
    assert (there["ok"], len(there["faults"])) == (here["ok"], len(here["faults"]))


def test_verify_takes_such_names_on_both_sides(hub):
    result = hub.cli("verify", REPO, f"{QUANTS}:Q8_0", f"{QUANTS}:BF16", "--json")
    assert result.status == 0, result
    assert [report["file"] for report in result.json] == [f"{QUANTS}:BF16", f"{QUANTS}:Q8_0"]


def test_an_adapters_base_is_fetched_at_its_revision(hub, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", REPO)
    change_json(adapter / "adapter_config.json", revision="a/b")
    assert hub.cli("convert", adapter, "named.gguf").status == 0
    assert hub.cli("verify", f"{REPO}@other", "named.gguf", "--lora", adapter).status == 0
    assert hub.cli("verify", REPO, "named.gguf", "--lora", adapter).status == 1


def test_a_lora_gguf_may_be_on_the_hub(hub, tmp_path):
    adapter = save_adapter(tmp_path / "adapter")
    file = ggtools.convert(adapter, tmp_path / "lora.gguf", "f32", adapter=True).files[0].path
    hub.repos["owner/lora"] = {MAIN: {"lora-F32.gguf": file.read_bytes()}}
    assert hub.cli("convert", MINI, "out.gguf", "--lora", "owner/lora").status == 0
    assert ggtools.verify(adapter, tmp_path / "out.gguf").ok


def test_a_hub_file_is_not_edited_in_place(hub):
    assert_refused(hub.cli("edit", f"{QUANTS}:BF16", "--in-place", "--set", "a=1"), "an output")
    assert not hub.sent
