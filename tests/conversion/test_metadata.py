"""The general.* keys and the conventional name, judged by the gguf package; and --set."""

import os
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggtools
from ggtools.dtypes import F32
from ggtools.formats import naming
from ggtools.formats.projector import projector_beside
from ggtools.tensors import Placeholder
from ggtools.tokenizer.convert.to_gguf import renamed
from tests.source.test_trained import save_adapter
from tests.support.files import assert_refused, change_json, cli
from tests.support.places import MINI

CARD = """---
license: [apache-2.0, mit]
license_name: two
license_link: https://example.org/licence
model_creator: Someone
description: >-
  A small model,
  for tests and/or play.
language:
- en
- no
pipeline_tag: text-generation
tags:
\t- small
\t- transformers.js
base_model:
- the-owner/Base-7B-v0.2
- https://huggingface.co/other/second-model
- name: Third
  doi: 10.1000/182
datasets: [wikitext, allenai/c4, "https://example.org/data"]
model-index:
- name: results
---
# Title
license: not this
"""
NOT_FROM_THE_CARD = ("architecture", "type", "file_type", "quantization_version", "sampling")
WORDS = [
    *("Llama", "qwen2.5", "3", "3.1", "v0.2", "iter2", "7B", "7b1", "0_5b", "8x7B", "a3b"),
    *("135M", "128k", "mini", "XL"),
    *("Instruct", "chat", "lora", "bf16", "Q4_K_M", "hf", "2x", "", "my model"),
]


def general(path):
    model = ggtools.open(path)
    keys = (key for key in model.metadata if key.startswith("general."))
    return {key: model.get(key) for key in keys if key.split(".")[1] not in NOT_FROM_THE_CARD}


def converted(folder, out, **options):
    result = ggtools.convert(folder, out, force=True, **options)
    return general(result.files[0].path), " ".join(result.notes)


@pytest.fixture
def carded(tmp_path):
    folder = shutil.copytree(MINI, tmp_path / "Mini-llama-1M-Instruct-v0.3")
    (folder / "README.md").write_text(CARD, "utf-8")
    return folder


def test_the_keys_and_the_name_are_those_of_llama_cpps_converter(carded, out):
    change_json(carded / "config.json", _name_or_path=f"the-owner/{carded.name}")
    (file,) = ggtools.convert(carded, out.parent, "q4_k").files
    theirs = gguf.Metadata.load(None, carded, None, ggtools.open(file.path).parameters)
    writer = gguf.GGUFWriter(None, "llama")
    theirs.set_gguf_meta_model(writer)
    expected = {key: item.value for key, item in writer.kv_data[0].items()}
    del expected["general.architecture"]
    assert general(file.path) == expected and len(expected) > 25
    parts = theirs.name, theirs.basename, theirs.finetune, theirs.version, theirs.size_label
    assert file.path.name == gguf.naming_convention(*parts, "q4_k_m") + ".gguf"
    assert ggtools.size(carded).file_sizes["q4_k_m"] == file.path.stat().st_size


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6), st.sampled_from([0, 7 * 10**9]))
def test_names_are_read_as_the_gguf_package_reads_them(words, parameters):
    name = "-".join(words)
    theirs = gguf.Metadata.get_model_id_components(name, parameters)[2:]
    ours = naming.name_parts(name, parameters)
    found = ours.basename, ours.finetune, ours.version, ours.size_label
    assert tuple(each or None for each in found) == theirs
    assert naming.title_case(name) == gguf.Metadata.id_to_title(name)


@pytest.mark.parametrize("rows", [1, 9_400, 135_000, 1_711_000, 70_600_000])
@pytest.mark.parametrize("experts", [0, 8])
def test_a_counted_size_label_is_the_gguf_packages(rows, experts):
    shapes = {"token_embd.weight": (rows, 1000)}
    if experts:
        shapes["blk.0.ffn_up_exps.weight"] = (experts, rows, 500)
    writer = gguf.GGUFWriter(None, "llama")
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype("f4"), 0)
    tensors = {name: Placeholder(shape, F32) for name, shape in shapes.items()}
    assert naming.size_label(tensors) == gguf.size_label(*writer.get_total_parameter_count())


@pytest.mark.parametrize(
    "saved",
    [
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.encode("utf-16"),
        ("\n" + CARD.replace("---\n", "--- \n")).encode() + b"\xff" * 3_000_000,
        CARD.replace("model-index:\n", "model-index:\n" + "- [{: ]\n" * 100_000).encode(),
        CARD.replace("apache-2.0,", "&same apache-2.0, *same,").encode(),
    ],
    ids=["bom-and-crlf", "utf-16", "long-and-not-utf-8", "broken-elsewhere", "alias"],
)
def test_a_card_as_people_save_it_gives_the_same_keys(carded, out, saved):
    clean = converted(carded, out)
    (carded / "README.md").write_bytes(saved)
    assert converted(carded, out) == clean


LAUGHS = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(60)) + "]"


@pytest.mark.parametrize(
    "tags",
    [
        LAUGHS,
        "&self [*self]",
        "[" * 900,
        "[unclosed",
        "!!python/object/apply:os.system {a: b}",
        '["\\U99999999"]',
        '"\\ud800\\e\\0"',
        "\x00",
        "[" + "tag, " * 100_000 + "]",
        "null",
    ],
    ids=lambda tags: ascii(tags[:12]),
)
def test_a_bad_entry_costs_only_itself(sample, out, tags):
    (sample / "README.md").write_text(f"---\ntags: {tags}\nlicense: mit\n---\n", "utf-8")
    keys, _ = converted(sample, out)
    assert keys["general.license"] == "mit" and "general.tags" not in keys


def test_a_broken_or_unreadable_card_gets_a_note(sample, out):
    (sample / "README.md").write_text("---\nlicense: 'mit\n---\n")
    assert "YAML: license" in converted(sample, out)[1]
    (sample / "README.md").unlink()
    (sample / "README.md").mkdir()
    assert "the model card is left out" in converted(sample, out)[1]


@pytest.mark.parametrize(
    "path",
    [
        *("/home/secret/m", "./secret", "~/secret", "C:\\secret\\m", "C:/secret", "secret/a/m"),
        *("secret/checkpoint-50", "secret-here/m", "file:///secret", "https://me:secret@a.org/m"),
    ],
)
def test_no_path_leaks(sample, out, monkeypatch, path):
    monkeypatch.chdir(sample)
    os.mkdir("secret-here")
    lines = [f"{key}: '{path}'" for key in ("base_model", "datasets", "model_name")]
    lines.append(f"tags: [lora, 'base_model:adapter:{path}']")
    (sample / "README.md").write_text("\n".join(["---", *lines, "---"]))
    change_json(sample / "config.json", _name_or_path=path)
    assert converted(sample, out)[0]["general.tags"] == ["lora"]
    assert b"secret" not in out.read_bytes()


def test_a_merged_fine_tune_is_named_for_its_adapter(carded, tmp_path, out):
    base = tmp_path / "models--the-owner--Mini-1M" / "snapshots" / "abc"
    adapter = save_adapter(tmp_path / "pirate", shutil.copytree(carded, base))
    (adapter / "README.md").write_text(f"---\nbase_model: {base}\ntags: [arr]\n---\n")
    (merged,) = ggtools.convert(adapter, out.parent, "q8_0").files
    keys = general(merged.path)
    assert merged.path.name == "Pirate-1M-Q8_0.gguf"
    assert keys["general.base_model.count"] == 1
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/the-owner/Mini-1M"
    assert (keys["general.license"], keys["general.tags"]) == ("apache-2.0,mit", ["arr"])
    assert "general.author" not in keys

    (apart,) = ggtools.convert(adapter, out.parent, adapter=True).files
    assert apart.path.name == "Pirate-1M-F32-LoRA.gguf"
    assert converted(base, out, lora=apart.path)[0] == keys
    namesake = shutil.copytree(adapter, tmp_path / "Mini-1M")
    assert converted(namesake, out)[0]["general.name"] == "Mini 1M Finetune"


def test_files_in_a_folder_get_conventional_names(carded, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    stem = "Mini-llama-1M-Instruct-v0.3"
    assert cli("convert", carded, "new/", "--dry-run").status == 0 and not os.listdir()
    assert cli("convert", carded, "--quant", "q4_k").status == 0
    assert cli("convert", carded, "new/", "--quant", "f16,q8_0").status == 0
    assert cli("convert", carded, "{QUANT}.gguf", "--quant", "f16,q8_0").status == 0
    assert cli("convert", f"{stem}-Q4_K_M.gguf", "new").status == 0
    assert cli("convert", carded, "new").status == 0
    assert cli("convert", carded, "new", "--tensor-type", "ffn=q8_0").status == 0
    assert set(os.listdir()) == {f"{stem}-Q4_K_M.gguf", "F16.gguf", "Q8_0.gguf", "new"}
    mixes = "F16", "Q8_0", "Q4_K_M", "BF16", "CUSTOM"
    assert set(os.listdir("new")) == {f"{stem}-{mix}.gguf" for mix in mixes}
    assert_refused(cli("convert", carded, "--quant", "q4_k"), "--force")
    (out.parent / f"mmproj-{stem}-F16.gguf").touch()
    assert projector_beside(f"{stem}-Q4_K_M.gguf").name == f"mmproj-{stem}-F16.gguf"


@pytest.mark.parametrize("mix", ["iq2_m", "iq2_s", "iq3_xxs", "q3_k_m"])
def test_a_lossless_copy_is_named_for_the_mix_that_its_source_states(out, tmp_path, mix):
    ggtools.convert(MINI, out, mix, calibrate="norms")
    (copy,) = ggtools.convert(out, tmp_path, dry_run=True).files
    assert copy.path.name == f"Mini-Llama-1.2M-{mix.upper()}.gguf"


def test_a_card_cannot_choose_where_the_file_goes(sample, out):
    card = "---\nbasename: '..'\nfinetune: 'a/../{quant} $(x)'\nversion: " + "é" * 300 + "\n---\n"
    (sample / "README.md").write_text(card, "utf-8")
    (file,) = ggtools.convert(sample, out.parent, "q8_0").files
    assert list(out.parent.iterdir()) == [file.path]
    assert file.path.name.startswith("1.2M-a-..-quant-x-éé")


def test_a_file_says_where_its_importance_came_from(out, tmp_path):
    def said(quant="q4_k", **options):
        model = ggtools.open(ggtools.convert(MINI, out, quant, force=True, **options).files[0].path)
        keys = [key for key in model.metadata if key.startswith("quantize.imatrix.")]
        return {key.split(".")[2]: model.get(key) for key in keys}

    text = tmp_path / "mine.txt"
    text.write_text("Some words of my own. " * 40)
    matrix = ggtools.calibrate(MINI, tmp_path / "m.gguf", text=text, tokens=64).paths[0]
    assert said() == {"dataset": "ggtools built-in text"}
    assert said(text=text) == {"dataset": "mine.txt"}
    assert said(tokenizer=False) == said(calibrate="norms") == {"dataset": "the model's own norms"}
    assert said("q8_0") == said(calibrate="none") == {}
    counts = {"entries_count": len(ggtools.open(matrix).tensors) // 2, "chunks_count": 1}
    assert said(imatrix=matrix) == {"file": "m.gguf", "dataset": "mine.txt"} | counts


def test_convert_sets_keys_as_edit_does(out, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}")
    options = "--set", "general.name=Mine", "--set", "my.n:uint8=3", "--chat-template", template
    assert cli("convert", MINI, out.parent, "--quant", "q4_k", "--verify", *options).status == 0
    (direct,) = out.parent.iterdir()
    assert direct.name == "Mine-1.2M-Q4_K_M.gguf"
    ggtools.convert(MINI, out, "q4_k")
    assert cli("edit", out, "--in-place", *options).status == 0
    assert direct.read_bytes() == out.read_bytes()

    other = out.with_name("other.gguf")
    assert cli("convert", out, other, "--verify", "--set", "llama.rope.freq_base=5").status == 1
    assert_refused(cli("convert", MINI, other, "--set", "llama.block_count=x"), "block_count")
    assert_refused(cli("convert", MINI, template, "--chat-template", template, "--force"), "input")
    assert "would not load" in cli("convert", MINI, other, "--set", "llama.block_count=9").err


def test_a_new_name_does_not_change_how_llama_cpp_tokenizes(out):
    assert renamed("Phi-3-mini", "Pirate") == "Pirate (Phi-3)"
    keys, notes = converted(MINI, out, set={"general.name": "phi3-like"})
    assert keys["general.name"] == "phi 3-like" and "tokenizes" in notes


def test_a_plain_conversion_imports_neither_gguf_nor_yaml(out):
    script = "import sys, ggtools; ggtools.convert(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, MINI, out], text=True).split()
    assert not {"gguf", "yaml", "ggtools.editing"} & set(modules)
