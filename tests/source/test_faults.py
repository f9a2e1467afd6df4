"""Folders as people really have them: each converts correctly, or is refused by name."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggtools
from tests.support import oracles
from tests.support.families import rope, save_model
from tests.support.files import (
    assert_refused,
    change_json,
    change_weights,
    cli,
    gguf_values,
    read_gguf,
    set_value,
)  # fmt: skip
from tests.support.logits import TEXT, assert_close
from tests.support.marks import posix_only

UP, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture
def refused(sample, out):
    def check(*words, options=()):
        assert_refused(cli("convert", sample, out, *options), *words)
        assert not list(out.parent.iterdir())

    return check


@pytest.fixture
def unchanged(sample, out):
    """Checks that the folder still gives the file that it gave when clean; returns the notes."""
    ggtools.convert(sample, out, "q8_0")
    expected = out.read_bytes()
    out.unlink()

    def check(folder=sample):
        notes = ggtools.convert(folder, out, "q8_0", force=True).notes
        assert out.read_bytes() == expected
        return " ".join(notes)

    return check


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {
        name: f"model-0000{1 + ('layers.1' in name)}-of-00002.safetensors" for name in tensors
    }
    for file in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    change_json(folder / "model.safetensors.index.json", weight_map=places)


INEXPRESSIBLE = [
    ("llama", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
    ("llama", {"model_type": "mpnet"}, 'model_type is "mpnet"'),
    ("llama", {"architectures": ["MyOwnForCausalLM"]}, "MyOwnForCausalLM"),
    ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
    ("llama", {"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
    ("llama", {"rope_scaling": {"type": "invented", "factor": 2}}, 'type is "invented"'),
    ("llama", rope("invented"), 'rope_type is "invented"'),
    ("llama", rope("yarn", factor=4, beta_fast=16), "beta_fast is 16"),
    ("llama", rope("yarn", factor=4, truncate=False), "truncate is false"),
    ("llama", {"head_dim": 64}, "q_proj.weight has shape [256, 256]"),
    ("qwen2", {"head_dim": 64}, "head_dim is 64"),
    (
        "qwen2",
        rope("llama3", factor=8, low_freq_factor=1, high_freq_factor=4),
        'rope_type is "llama3"',
    ),
    ("qwen3", {"attention_bias": True}, "attention_bias is true"),
    ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob is false"),
    ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers is [0]"),
    ("gemma", {"tie_word_embeddings": False}, "tie_word_embeddings is false"),
    ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is null"),
    ("gemma2", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar is 100"),
    ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
    (
        "gemma3",
        {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
        "sliding layers",
    ),
    ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
    ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
    ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights is false"),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is true"),
    ("gpt2", {"activation_function": "relu"}, 'activation_function is "relu"'),
    ("gpt-oss", {"swiglu_limit": 3}, "swiglu_limit is 3"),
    ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers is [1, 0, 1, 0]"),
]


@pytest.mark.parametrize(
    ("case", "settings", "words"), INEXPRESSIBLE, ids=[each[2] for each in INEXPRESSIBLE]
)
def test_a_setting_that_llama_cpp_cannot_express_is_refused(
    tiny, tmp_path, out, case, settings, words
):
    folder = shutil.copytree(tiny(case), tmp_path / "model")
    change_json(folder / "config.json", **settings)
    assert_refused(cli("convert", folder, out), words)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("mistral", {}),
        ("phi3", {}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None}),
    ],
)
def test_a_window_that_llama_cpp_ignores_caps_the_context(tiny, tmp_path, out, case, settings):
    folder = shutil.copytree(tiny(case), tmp_path / "model")
    change_json(folder / "config.json", sliding_window=24, **settings)
    result = ggtools.convert(folder, out, verify=True)
    assert "context capped to 24" in result.notes[0]
    assert ggtools.dump(out).context == 24
    assert "exact up to 24" in result.files[0].report.limits[0]
    ids, logits = oracles.llama_logits(out, TEXT)
    expected = oracles.transformers_logits(folder, ids)
    assert_close(logits[:24], expected[:24], 1e-3)
    assert abs(logits[24:] - expected[24:]).max() > 0.1


def test_dynamic_rope_says_where_it_stops_being_exact(tiny, out):
    assert "context capped to 256" in ggtools.convert(tiny("llama-dynamic"), out).notes[0]


def test_an_untied_model_without_a_head_is_refused(sample, refused):
    change_json(sample / "config.json", tie_word_embeddings=False)
    refused("tie_word_embeddings", "lm_head.weight")


def test_a_tied_head_stored_twice_or_under_the_heads_name(sample, unchanged):
    change_weights(sample, lambda t: t.update({"lm_head.weight": t[EMBEDDING].copy()}))
    assert unchanged() == ""
    change_weights(sample, lambda t: t.__delitem__(EMBEDDING))
    assert unchanged() == ""


def test_a_tied_model_whose_head_differs_in_one_value_keeps_it(sample, out):
    change_weights(sample, lambda t: t.update({"lm_head.weight": t[EMBEDDING].copy()}))
    set_value(sample, 3.0, "lm_head.weight", (300, 7))
    assert "lm_head.weight differs" in ggtools.convert(sample, out, "f32", verify=True).notes[0]
    assert read_gguf(out)[1]["output.weight"][0][300, 7] == 3.0


@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.model.", "module.model.", "base_model.model.model."]
)
def test_prefixes_and_saved_buffers_are_harmless(sample, unchanged, prefix):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, "f4")}
    change_weights(
        sample,
        lambda t: {name.replace("model.", prefix): value for name, value in (t | buffer).items()},
    )
    unchanged()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({"extra.weight": t[UP]}), ["unexpected", "extra.weight"]),
        (
            lambda t: t.update({"model.layers.0.self_attn.q_proj.bias": t["model.norm.weight"]}),
            ["unexpected", "q_proj.bias"],
        ),
        (
            lambda t: {n: v for n, v in t.items() if ".1." not in n},
            ["missing", "layers.1.input_layernorm", "4 more"],
        ),
        (lambda t: t.clear(), ["missing", EMBEDDING]),
        (lambda t: t.update({UP: t[UP].T.copy()}), [UP, "[256, 512]", "[512, 256]"]),
        (lambda t: t.update({UP: t[UP].astype("i1")}), [UP, "I8", "quantization_config"]),
        (
            lambda t: t.update({UP.replace("weight", "lora_A.weight"): t[UP]}),
            ["unmerged LoRA", "lora_A"],
        ),
        (
            lambda t: t.update({UP.replace("weight", "base_layer.weight"): t.pop(UP)}),
            ["unmerged LoRA", "base_layer"],
        ),
    ],
)
def test_tensors_that_do_not_match_are_refused(sample, refused, change, words):
    change_weights(sample, change)
    refused(*words)


def test_an_adapter_is_refused_with_the_command_that_merges_it(sample, refused):
    change_json(sample / "adapter_config.json", base_model_name_or_path="owner/base; rm x")
    refused(f"ggtools convert {sample} OUT.gguf --lora {sample}")
    (sample / "config.json").unlink()
    (sample / "model.safetensors").unlink()
    refused("owner/base; rm x", "--base")


@pytest.mark.parametrize("quant", ["bf16", "f16", "f32", "q8_0", "q4_k"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "Inf")])
@pytest.mark.parametrize(
    ("name", "target", "where"),
    [(UP, "blk.1.ffn_up.weight", (3, 5)), ("model.norm.weight", "output_norm.weight", 7)],
)
def test_nan_and_inf_are_refused_by_name(sample, refused, quant, value, word, name, target, where):
    set_value(sample, value, name, where)
    refused(target, word, options=["--quant", quant])


def test_overflow_is_refused_with_a_type_that_holds_it(sample, refused):
    set_value(sample, 1e5)
    refused("blk.1.ffn_up.weight", "F16", "BF16", options=["--quant", "f16"])
    set_value(sample, 1e30)
    refused("blk.1.ffn_up.weight", "too large for Q4_K", options=["--quant", "q4_k"])


def test_zero_and_tiny_rows_convert(sample, out):
    set_value(sample, 0, where=3)
    set_value(sample, 1e-30, where=4)
    ggtools.convert(sample, out, "q4_k", verify=True)
    assert abs(ggtools.read(ggtools.open(out), "blk.1.ffn_up.weight", slice(3, 5))).max() < 1e-6


def test_the_default_keeps_each_matrixs_type_and_norms_become_f32(sample, out):
    down = UP.replace("up", "down")
    change_weights(sample, lambda t: t.update({UP: t[UP].astype("f2"), down: t[down].astype("f4")}))
    assert (
        ggtools.convert(sample, out, verify=True).files[0].report.agreement.max_logit_difference
        < 1e-4
    )
    types = oracles.tensor_types(out)
    assert [types[f"blk.1.ffn_{n}.weight"] for n in ("gate", "up", "down", "norm")] == [
        "BF16",
        "F16",
        "F32",
        "F32",
    ]


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_refused(sample, refused, name):
    (sample / name).write_text(LFS)
    refused(name, "git lfs pull")


def test_a_truncated_shard_is_refused_with_both_sizes(sample, refused):
    path = sample / "model.safetensors"
    size = path.stat().st_size
    os.truncate(path, size - 100)
    refused("model.safetensors", f"{size:,}", f"{size - 100:,}")
    os.truncate(path, 0)
    refused("model.safetensors", "0 bytes")


def test_shards_follow_the_index_and_stray_files_are_named(sample, unchanged):
    for name in ("consolidated.safetensors", "optimizer.safetensors"):
        save_file({UP: np.zeros((512, 256), "f4")}, sample / name)
    (sample / "optimizer.pt").write_text("never loaded")
    assert "ignored consolidated.safetensors, optimizer.safetensors" in unchanged()
    shard(sample)
    shutil.copy(sample / "consolidated.safetensors", sample / "model-00003-of-00003.safetensors")
    assert "model-00003-of-00003.safetensors" in unchanged()


def test_missing_and_stale_shards_are_refused(sample, refused):
    index = sample / "model.safetensors.index.json"
    shard(sample)
    shutil.copy(sample / "model-00001-of-00002.safetensors", sample / "model.safetensors")
    refused("both model.safetensors and shards")
    (sample / "model.safetensors").unlink()
    change_json(index, lambda i: i["weight_map"].update(ghost="model-00001-of-00002.safetensors"))
    refused("ghost")
    (sample / "model-00002-of-00002.safetensors").unlink()
    refused("lacks model-00002-of-00002.safetensors")
    index.unlink()
    refused("no model.safetensors.index.json")


@pytest.mark.parametrize(
    "name",
    [
        "../outside.safetensors",
        "a/../../outside.safetensors",
        "..\\outside.safetensors",
        "C:outside",
        "ABSOLUTE",
    ],
)
def test_an_index_cannot_name_a_file_outside_the_folder(sample, refused, name):
    outside = shutil.move(sample / "model.safetensors", sample.parent / "outside.safetensors")
    change_json(
        sample / "model.safetensors.index.json",
        weight_map={UP: name.replace("ABSOLUTE", str(outside))},
    )
    refused("outside the model's folder")


@posix_only
def test_a_hub_cache_of_symlinks_under_an_awkward_path(sample, unchanged, tmp_path):
    shard(sample)
    repository = tmp_path / "mes modèles 模型" / "models--owner--model"
    snapshot = repository / "snapshots" / "0123abc"
    snapshot.mkdir(parents=True)
    shutil.copytree(sample, repository / "blobs")
    for file in sample.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    unchanged(snapshot)


def test_pickles_are_never_loaded(sample, refused):
    (sample / "model.safetensors").rename(sample / "pytorch_model.bin")
    refused("pytorch_model.bin", "save_pretrained")


def test_bom_crlf_case_key_order_and_an_ascii_locale_change_nothing(sample, out, unchanged):
    for path in sample.glob("*.json"):
        values = json.loads(path.read_text("utf-8"), object_pairs_hook=lambda p: dict(p[::-1]))
        text = json.dumps(values, indent=1, ensure_ascii=False)
        path.write_bytes(
            text.replace("\n", "\r\n").replace('"llama"', '"LLaMA"').encode("utf-8-sig")
        )
    (sample / "config.json").rename(sample / "Config.JSON")
    unchanged()
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (
        ["convert", sample, out.with_name("c.gguf"), "--quant", "q8_0", "--verify"],
        ["dump", out],
    ):
        subprocess.run(
            [sys.executable, "-m", "ggtools", *arguments],
            env=os.environ | locale,
            check=True,
            capture_output=True,
        )
    assert out.with_name("c.gguf").read_bytes() == out.read_bytes()


def test_broken_json_is_refused_with_file_and_line(sample, refused):
    (sample / "tokenizer_config.json").write_text('{\n"a": 1,\n}')
    refused("tokenizer_config.json", "line")
    (sample / "config.json").write_text('{"a":' * 100 + "1" + "}" * 100)
    refused("config.json", "nested too deeply")


@pytest.mark.parametrize(
    ("width", "types", "head"), [(288, {"Q5_0", "Q8_0"}, "Q8_0"), (272, {"F16"}, "F16")]
)
def test_rows_that_256_does_not_divide_fall_back(tmp_path, out, width, types, head):
    folder = save_model(tmp_path / "model", "llama", hidden_size=width, intermediate_size=width)
    result = cli(
        "convert", folder, out, "--quant", "Q4_K", "--tensor-type", "token_embd=q6_k", "--verify"
    )
    found, tensors = oracles.tensor_types(out), ggtools.dump(out).tensors
    assert set(found.values()) == types | {"F32"}
    assert found["token_embd.weight"] == head
    assert f"from Q6_K to {head}" in result.out
    assert (
        f"{8 * sum(t.nbytes for t in tensors) / sum(t.count for t in tensors):.2f} bits per weight"
        in result.out
    )
    assert gguf_values(out)["general.file_type"] == 15
    assert np.isfinite(oracles.llama_logits(out, TEXT)[1]).all()
