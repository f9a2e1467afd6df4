"""dump, diff, edit, split, merge, export and generate."""

import json

import gguf
import numpy as np
import pytest
from safetensors import safe_open

import ggtools
from ggtools.units import parse_size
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
from tests.support.places import SAMPLES
from tests.test_families import TEXT

MINI, UP = SAMPLES / "mini-llama", "blk.1.ffn_up.weight"


@pytest.fixture
def model(out):
    return ggtools.convert(MINI, out, "q4_k").files[0].path


def test_dump_describes_a_gguf_as_the_gguf_package_does(model):
    result, reader = cli("dump", model, "--json").json, gguf.GGUFReader(model)
    assert [(t["name"], t["dimensions"], t["type"]) for t in result["tensors"]] == [
        (t.name, t.shape.tolist(), t.tensor_type.name) for t in reader.tensors
    ]
    assert list(result["metadata"]) == list(gguf_values(model))
    assert (result["architecture"], result["context"], result["warnings"]) == ("llama", 512, [])
    assert result["parameters"] == sum(t.n_elements for t in reader.tensors)
    assert "512 x 256" in cli("dump", model, "--tensor", "1.ffn_down").out


def test_dump_describes_a_folder_and_a_safetensors_file():
    folder, file = (cli("dump", each, "--json").json for each in (MINI, MINI / "model.safetensors"))
    assert (folder["architecture"], folder["context"], folder["bits_per_weight"]) == (
        "llama",
        512,
        16,
    )
    assert folder["tensors"] == file["tensors"]
    assert cli("dump", MINI, "--key", "rope_theta").out == "500000.0\n"


def test_dump_prints_a_whole_key_and_statistics(model, tmp_path):
    assert (
        cli("dump", model, "--key", "tokenizer.chat_template").out
        == gguf_values(model)["tokenizer.chat_template"] + "\n"
    )
    assert_refused(cli("dump", model, "--key", "absent"), "absent")
    assert_refused(cli("dump", model, "--tensor", "absent"), "absent")
    np.save(tmp_path / "x.npy", 1)
    assert_refused(cli("dump", tmp_path / "x.npy"), "neither")
    file = Broken(model)
    file.alter("output_norm.weight", lambda row: np.float32([np.nan, np.inf, -3, 4, *[0] * 252]))
    (tensor,) = cli("dump", file.save(model), "--stats", "--tensor", "output_norm", "--json").json[
        "tensors"
    ]
    assert tensor["stats"] == {
        "minimum": -3,
        "maximum": 4,
        "rms": pytest.approx(5 / 254**0.5),
        "zeros": 252,
        "non_finite": 2,
    }


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: f.tensors.pop(UP), f"{UP} is missing"),
        (lambda f: f.keys.pop("llama.context_length"), "llama.context_length is missing"),
        (lambda f: f.set("tokenizer.ggml.tokens", lambda t: [t[1], *t[1:]]), "twice"),
        (lambda f: f.set("tokenizer.ggml.pre", "nonsense"), "nonsense"),
        (lambda f: f.set("general.name", "phi3"), "Phi-3"),
    ],
)
def test_dump_warns_of_what_llama_cpp_refuses(model, damage, words):
    damage(file := Broken(model))
    result = cli("dump", file.save(model))
    assert result.status == 0
    assert words in result.err
    with pytest.raises(AssertionError):
        oracles.llama_logits(model, "a b c")


def test_control_characters_never_reach_the_terminal(out):
    evil = "\x1b]0;x\x07\x9b\r\u202e"
    ggtools.save(out, {evil: [1.0]}, {evil: evil, "general.architecture": evil})
    ggtools.save(other := out.with_name("other.gguf"), {"w": [1.0]})
    for arguments in (
        ["dump", out],
        ["dump", out, "--json"],
        ["diff", out, other],
        ["size", out],
        ["export", out, out.parent / "x"],
        ["verify", MINI, out],
    ):
        result = cli(*arguments)
        assert "]0;x" in result.out + result.err
        assert not set(evil) - set("]0;x") & set(result.out + result.err)


def test_diff_lists_keys_and_tensors_with_the_worst_first(model):
    assert cli("diff", model, model).status == 0
    other = model.with_name("other.gguf")
    ggtools.convert(MINI, other, "q4_k", tensor_types={"1.ffn_up": "q8_0", "0.attn_k": "q2_k"})
    file = Broken(other)
    file.tensors["extra"] = file.tensors.pop("output_norm.weight")
    file.set("general.name", "changed")
    result = cli("diff", model, file.save(other), "--json")
    assert (result.status, result.json["added"], result.json["removed"]) == (
        1,
        ["extra"],
        ["output_norm.weight"],
    )
    assert [key["name"] for key in result.json["metadata"]] == ["general.name"]
    assert [(t["name"], t["types"]) for t in result.json["changed"]] == [
        ("blk.0.attn_k.weight", ["Q4_K", "Q2_K"]),
        (UP, ["Q4_K", "Q8_0"]),
    ]
    a, b = (gguf.quants.dequantize(*read_gguf(path)[1][UP]) for path in (model, other))
    assert result.json["changed"][1]["rmse"] == pytest.approx(
        np.sqrt(np.mean((a - b) ** 2)), rel=1e-4
    )
    assert "Q4_K -> Q2_K" in cli("diff", model, other).out
    assert_refused(cli("diff", model, MINI), "verify")


def test_diff_sees_one_changed_value_in_safetensors(sample):
    change_weights(sample, lambda t: t["model.norm.weight"].__setitem__(0, 9))
    assert [change.name for change in ggtools.diff(MINI, sample).changed] == ["model.norm.weight"]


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


def test_sizes_are_decimal_unless_written_as_binary():
    assert [parse_size(each) for each in ("2GB", "1.5 gib", "900MB", "3MiB", "4k", 7)] == [
        2 * 10**9,
        3 << 29,
        9 * 10**8,
        3 << 20,
        4000,
        7,
    ]
    for bad in ("", "-1GB", "0", "2 bananas", "nan"):
        with pytest.raises(ggtools.GGToolsError):
            parse_size(bad)


@pytest.mark.parametrize("limit", [80_000, 200_000, 10**9])
def test_gguf_parts_work_in_llama_cpp_and_merge_back(model, limit):
    result = ggtools.split(model, model.with_name("part.gguf"), limit)
    too_large = [path for path in result.paths if path.stat().st_size > limit]
    assert len(too_large) == len(result.notes) == (2 if limit == 80_000 else 0)
    assert all(len(gguf.GGUFReader(path).tensors) == 1 for path in too_large)
    np.testing.assert_array_equal(
        oracles.llama_logits(result.paths[0], TEXT)[1], oracles.llama_logits(model, TEXT)[1]
    )
    assert cli("merge", result.paths[0], merged := model.with_name("merged.gguf")).status == 0
    assert merged.read_bytes() == model.read_bytes()
    assert cli("diff", result.paths[0], model).status == 0
    oracles.run(
        "llama-gguf-split", "--merge", result.paths[0], theirs := model.with_name("theirs.gguf")
    )
    assert ggtools.diff(theirs, model).equal


def test_llama_gguf_splits_parts_are_read_and_a_missing_one_is_named(model):
    oracles.run("llama-gguf-split", "--split-max-tensors", 8, model, model.with_name("theirs"))
    first = model.with_name("theirs-00001-of-00003.gguf")
    assert ggtools.diff(first, model).equal
    model.with_name("theirs-00003-of-00003.gguf").unlink()
    assert_refused(
        cli("merge", first, model.with_name("merged.gguf")), "theirs-00003-of-00003.gguf"
    )


def test_safetensors_parts_work_in_transformers_and_merge_back(tmp_path):
    parts = ggtools.split(MINI, tmp_path / "shards", "1MB").paths
    shards = [path for path in parts if path.suffix == ".safetensors"]
    assert len(shards) == 3 and all(path.stat().st_size <= 10**6 for path in shards)
    np.testing.assert_array_equal(
        *(oracles.transformers_logits(f, [1, 2, 3]) for f in (tmp_path / "shards", MINI))
    )
    ggtools.merge(shards[0], tmp_path / "merged.safetensors")
    assert (tmp_path / "merged.safetensors").read_bytes() == (
        MINI / "model.safetensors"
    ).read_bytes()


def test_export_of_a_quantized_file_and_its_refusals(model, tmp_path):
    assert cli("export", model, back := tmp_path / "back", "--dtype", "F32").status == 0
    # Under quantized weights llama.cpp rounds activations too, so it runs its own decoding.
    oracles.run("llama-quantize", "--allow-requantize", model, wide := tmp_path / "f32.gguf", "f32")
    ids, logits = oracles.llama_logits(wide, TEXT)
    np.testing.assert_allclose(oracles.transformers_logits(back, ids), logits, atol=1e-3)
    assert (back / "chat_template.jinja").read_text() == gguf_values(model)[
        "tokenizer.chat_template"
    ]
    assert_refused(cli("export", model, back), "--force")
    file = Broken(model)
    file.alter(UP, lambda rows: rows.fill(255))
    assert_refused(cli("export", file.save(model), tmp_path / "never"), "NaN")
    assert not (tmp_path / "never").exists()


def test_export_restores_the_sampling_settings(sample, out):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    settings |= {"repetition_penalty": 1.1, "suppress_tokens": [7, 9]}
    change_json(sample / "generation_config.json", **settings)
    ggtools.convert(sample, out)
    ggtools.export(out, back := out.parent / "back")
    loaded = oracles.load_in_transformers(back).generation_config
    assert {key: getattr(loaded, key) for key in settings} == settings


def test_export_restores_what_gguf_keys_cannot_hold(tiny, out):
    for case, key in (("mistral", "sliding_window"), ("llama-dynamic", "rope_parameters")):
        ggtools.convert(tiny(case), out, force=True)
        ggtools.export(out, back := out.parent / case)
        original, restored = (
            json.loads((folder / "config.json").read_text()) for folder in (tiny(case), back)
        )
        for each in (key, "model_type", "max_position_embeddings"):
            assert restored[each] == original[each]


def test_generate_samples_repeatably_and_stops(sample):
    def ids(*options):
        return cli(
            "generate", sample, "Once upon a time", "--max-tokens", 8, "--json", *options
        ).json["ids"]

    assert (
        ids("--temperature", 2, "--seed", 1)
        == ids("--temperature", 2, "--seed", 1)
        != ids("--temperature", 2, "--seed", 2)
    )
    assert ids("--temperature", 1e-4) == (greedy := ids())
    assert (
        cli("generate", sample, "Once upon a time", "--max-tokens", 8).out
        == ggtools.generate(sample, "Once upon a time", max_tokens=8).text + "\n"
    )
    (sample / "generation_config.json").write_text(json.dumps({"eos_token_id": greedy[0]}))
    assert ids() == greedy[:1]
    for arguments, words in (
        (["512", "--ids"], "0 to 511"),
        (["a,b", "--ids"], "token ids"),
        ([""], "0 tokens"),
    ):
        assert_refused(cli("generate", sample, *arguments), words)


def test_chat_templates_run_in_a_sandbox(sample):
    (sample / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    assert_refused(cli("generate", sample, "hi", "--chat"), "unsafe")
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    for template, words in ((endless, "steps"), ("{{ 'a' * 9999999999 }}", "more than 10,000")):
        (sample / "chat_template.jinja").write_text(template)
        assert_refused(cli("generate", sample, "hi", "--chat"), words)


def test_version_1_of_our_own_key_is_read_and_a_later_one_is_refused(model, tmp_path):
    stored = (
        '{"version":%d,"model_type":"mistral","config":{"sliding_window":64},'
        '"tokenizer":{"lstrip":[2],"normalizers":[{"type":"NFC"}],"ignore_merges":false,'
        '"pre_tokenizers":[{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true}]}}'
    )
    ggtools.edit(model, set={"ggtools.source": stored % 1}, in_place=True)
    ggtools.export(model, back := tmp_path / "back")
    config, tokenizer = (
        json.loads((back / f"{n}.json").read_text("utf-8")) for n in ("config", "tokenizer")
    )
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 64)
    assert (tokenizer["normalizer"], tokenizer["added_tokens"][2]["lstrip"]) == (
        {"type": "NFC"},
        True,
    )
    ggtools.edit(model, set={"ggtools.source": stored % 2}, in_place=True)
    assert_refused(cli("export", model, tmp_path / "later"), "newer ggtools")
