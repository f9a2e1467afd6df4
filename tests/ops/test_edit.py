"""`edit`, judged by the programs that load its output."""

import json

import gguf
import numpy as np
import pytest
from safetensors import safe_open

import ggtools
from tests.support import oracles
from tests.support.files import (
    Broken,
    assert_refused,
    change_json,
    change_weights,
    cli,
    gguf_values,
    read_gguf,
)
from tests.support.places import MINI


def test_edit_changes_only_what_it_is_asked_to(model, tmp_path):
    file, types = Broken(model), gguf.GGUFValueType
    file.keys |= {
        "general.alignment": (64, [types.UINT32]),
        "bytes": ([1, 255], [types.ARRAY, types.UINT8]),
        "wide": (1, [types.INT64]),
    }
    file.save(model)
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages }}\r\n")
    changes = [
        "general.name=123",
        "llama.rope.freq_base=1000",
        "tokenizer.ggml.eot_token_id=1",
        "tokenizer.ggml.add_bos_token=True",
        "wide=2",
        "new:int8=-3",
        "list=[1.5, 2]",
    ]
    edited = model.with_name("edited.gguf")
    assert (
        cli(
            "edit",
            model,
            edited,
            *(f"--set={c}" for c in changes),
            "--remove",
            "general.type",
            "--chat-template",
            tmp_path / "t.jinja",
        ).status
        == 0
    )
    keys, tensors = read_gguf(edited)
    del file.keys["general.type"]
    assert keys == file.keys | {
        "general.name": ("123", [types.STRING]),
        "llama.rope.freq_base": (1000, [types.FLOAT32]),
        "tokenizer.ggml.eot_token_id": (1, [types.UINT32]),
        "tokenizer.ggml.add_bos_token": (True, [types.BOOL]),
        "tokenizer.chat_template": ("{{ messages }}\n", [types.STRING]),
        "wide": (2, [types.INT64]),
        "new": (-3, [types.INT8]),
        "list": ([1.5, 2], [types.ARRAY, types.FLOAT32]),
    }
    assert {n: (d.tobytes(), t) for n, (d, t) in tensors.items()} == {
        n: (d.tobytes(), t) for n, (d, t) in file.tensors.items()
    }
    assert oracles.llama_logits(edited, "a")[0][0] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "tokenizer.ggml.eos_token_id=512"], "512 tokens"),
        (["--set", "tokenizer.chat_template={% if %}"], "not valid Jinja"),
        (["--set", "llama.context_length=-1"], "UINT32"),
        (["--set", "llama.context_length=1.5"], "UINT32"),
        (["--set", "llama.context_length:int32=5"], "demands UINT32"),
        (["--set", "llama.rope.freq_base=1e99"], "FLOAT32"),
        (["--set", "general.alignment=3"], "power of two"),
        (["--set", "split.count=3"], "split"),
        (["--remove", "absent"], "absent"),
        (["--set", "tokenizer.ggml.eos_token_id=<|no|>"], "has no '<|no|>'"),
        (["--drop-tensor", "output.weight"], "no tensor output.weight"),
        (["--drop-tensor", "*"], "every tensor"),
        (["--rename-tensor", "attn_q=query"], "no tensor attn_q"),
        (["--rename-tensor", "blk.0.*=blk.1.*"], "two tensors"),
        (["--rename-tensor", "blk.*=one"], "number of *"),
        (["--rename-tensor", "*token_embd.weight=*"], "cannot be named"),
        ([], "nothing to change"),
    ],
)
def test_a_bad_edit_is_refused_and_changes_nothing(model, arguments, words):
    before = model.read_bytes()
    assert_refused(cli("edit", model, "--in-place", *arguments), words)
    assert [path.read_bytes() for path in model.parent.iterdir()] == [before]


def test_editing_in_place_must_be_asked_for_and_warns_of_harm(model):
    assert_refused(cli("edit", model, "--set", "a=1"), "--in-place")
    assert_refused(cli("edit", model, model, "--set", "a=1", "--force"), "input")
    assert "would not load" in cli("edit", model, "--in-place", "--remove", "llama.block_count").err
    assert "llama.block_count" not in gguf_values(model)


def test_editing_split_files_and_safetensors(model, sample, tmp_path):
    first = ggtools.split(model, model.with_name("part.gguf"), "300kB").paths[0]
    copy = ggtools.edit(first, model.with_name("copy.gguf"), set={"general.name": "new"}).paths[0]
    assert ggtools.edit(first, set={"general.name": "new"}, in_place=True).paths == (first,)
    assert ggtools.diff(first, copy).equal
    assert [key.name for key in ggtools.diff(model, copy).metadata] == ["general.name"]

    ggtools.edit(sample / "model.safetensors", set={"note": "é"}, in_place=True)
    with safe_open(sample / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "note": "é"}
    ggtools.split(sample, tmp_path / "shards", "1MB")
    (tmp_path / "t.jinja").write_text("new")
    ggtools.edit(
        tmp_path / "shards",
        tmp_path / "edited",
        remove=["note"],
        chat_template=tmp_path / "t.jinja",
    )
    difference = ggtools.diff(MINI, tmp_path / "edited")
    assert [key.name for key in difference.metadata] == ["chat_template.jinja"]
    assert not difference.changed
    assert (tmp_path / "edited" / "chat_template.jinja").read_text() == "new"


def test_a_template_is_taken_out_of_a_tokenizer_config(model, sample, tmp_path):
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    file = tmp_path / "tokenizer_config.json"
    file.write_text("\ufeff" + json.dumps({"chat_template": templates["default"]}), "utf-8")
    ggtools.edit(model, chat_template=file, in_place=True)
    assert gguf_values(model)["tokenizer.chat_template"] == templates["default"]

    listed = [{"name": name, "template": text} for name, text in templates.items()]
    file.write_text(json.dumps({"chat_template": listed}))
    for each in (model, sample):
        ggtools.edit(each, chat_template=file, in_place=True)
    assert gguf_values(model)["tokenizer.chat_template.tool_use"] == templates["tool_use"]
    assert gguf_values(model)["tokenizer.chat_templates"] == ["tool_use"]
    loader = oracles.library("transformers").AutoTokenizer
    assert loader.from_pretrained(sample).chat_template == templates

    assert_refused(cli("edit", sample, "--in-place", "--remove", "chat_template"), ".jinja")
    file.write_text('{"eos_token": "x"}')
    assert_refused(cli("edit", model, "--in-place", "--chat-template", file), "no chat_template")


def test_editing_a_folder_changes_the_settings_that_load(sample, tmp_path):
    change_json(sample / "generation_config.json", do_sample=True, temperature=0.5)
    changes = ["max_position_embeddings=64", "temperature=2", "attention_dropout:json=0.25"]
    options = [f"--set={change}" for change in changes]
    result = cli("edit", sample, edited := tmp_path / "edited", *options, "--remove", "rope_theta")
    assert (result.status, result.err) == (0, "")
    loaded = oracles.load_in_transformers(edited)
    assert (loaded.config.max_position_embeddings, loaded.config.attention_dropout) == (64, 0.25)
    assert loaded.config.rope_parameters["rope_theta"] == 10000
    assert loaded.generation_config.temperature == 2

    result = cli("diff", sample, edited, "--json")
    assert result.status == 1
    assert {key["name"] for key in result.json["metadata"]} == {
        "max_position_embeddings",
        "attention_dropout",
        "rope_theta",
        "generation_config.json:temperature",
    }
    assert_refused(cli("edit", edited, "--in-place", "--set", "hidden_size=wide"), "a number")
    assert "nothing that loads" in cli("edit", edited, "--in-place", "--set", "note=x").err
    assert "hidden_size" in cli("edit", edited, "--in-place", "--set", "hidden_size=0").err


def test_editing_reaches_settings_that_newer_configs_nest(llama):
    ggtools.edit(llama, set={"rope_theta": 123.0}, in_place=True)
    assert oracles.load_in_transformers(llama).config.rope_parameters["rope_theta"] == 123
    ggtools.edit(llama, set={"rope_parameters.rope_theta": "45.0"}, in_place=True)
    assert oracles.load_in_transformers(llama).config.rope_parameters["rope_theta"] == 45
    assert_refused(cli("edit", llama, "--in-place", "--set", "rope_scaling={}"), "rope_parameters")


def test_a_tokens_text_stands_for_its_id(model, sample):
    (space_t,) = oracles.llama_ids(model, " t")
    (seven,) = oracles.llama_ids(model, "7")
    changes = {
        "eot_token_id": ("<|im_start|>", 1),
        "eom_token_id": (" t", space_t),
        "bos_token_id": ("7", 7),
        "padding_token_id": ('"7"', seven),
        "eos_token_ids": ('["<|im_end|>", 0]', [2, 0]),
    }
    options = [f"--set=tokenizer.ggml.{key}={text}" for key, (text, _) in changes.items()]
    assert cli("edit", model, "--in-place", *options).status == 0
    found = gguf_values(model)
    for key, (_, expected) in changes.items():
        assert found[f"tokenizer.ggml.{key}"] == expected

    ggtools.edit(sample, set={"eos_token_id": ["<|im_start|>", " t"]}, in_place=True)
    assert json.loads((sample / "config.json").read_text())["eos_token_id"] == [1, space_t]
    assert_refused(cli("edit", sample, "--in-place", "--set", "eos_token_id=<|no|>"), "<|no|>")


@pytest.mark.parametrize("is_split", [False, True])
def test_gguf_tensors_are_dropped_and_renamed(model, is_split):
    good = ggtools.open(model)
    file = Broken(model)
    file.tensors["output.weight"] = file.tensors["token_embd.weight"]
    file.tensors = {n.replace("ffn_up", "mlp_up"): each for n, each in file.tensors.items()}
    path = file.save(model.with_name("odd.gguf"))
    if is_split:
        path = ggtools.split(path, model.with_name("part.gguf"), "110kB").paths[0]
    options = ["--drop-tensor", "output.weight", "--rename-tensor", "blk.*.mlp_*=blk.*.ffn_*"]
    result = cli("edit", path, "--in-place", *options)
    assert "dropped output.weight\n" in result.err
    assert list(ggtools.open(path).tensors) == list(good.tensors)
    assert ggtools.diff(model, path).equal
    assert (oracles.llama_logits(path, "a b")[1] == oracles.llama_logits(model, "a b")[1]).all()
    assert "would not load" in cli("edit", path, "--in-place", "--drop-tensor", "blk.1.*").err


@pytest.mark.parametrize("named", ["file", "folder", "index", "copy"])
def test_safetensors_are_dropped_and_renamed(sample, tmp_path, named):
    def spoil(tensors):
        spare = {"rotary.inv_freq": np.ones((600, 600), np.float32)}  # It fills a shard.
        return {f"_orig_mod.{name}": each for name, each in tensors.items()} | spare

    change_weights(sample, spoil)
    folder = sample
    if named != "file":
        ggtools.split(sample, folder := tmp_path / "shards", "1MB")
    names = {"file": "model.safetensors", "index": "model.safetensors.index.json"}
    ggtools.edit(
        folder / names.get(named, ""),
        tmp_path / "copy" if named == "copy" else None,
        drop_tensors=["*.inv_freq"],
        rename_tensors={"_orig_mod.*": "*"},
        in_place=named != "copy",
    )
    folder = tmp_path / "copy" if named == "copy" else folder
    assert ggtools.diff(MINI, folder).equal
    assert oracles.load_in_transformers(folder).config.hidden_size == 256
    if named == "folder":
        shard = max(folder.glob("model-*"), key=lambda path: path.stat().st_size)
        assert_refused(cli("edit", shard, "--in-place", "--rename-tensor", "*=a.*"), "folder")
