"""`export` of a folder, judged by transformers and PEFT."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import ggtools
from tests.source.test_lora import ADAPTERS, train
from tests.support import oracles
from tests.support.families import COMMON, randomize
from tests.support.files import assert_refused, change_json, change_weights, cli, set_value
from tests.support.logits import assert_close
from tests.vision import support as vision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = [5, 70, 300, 7, 70, 511, 9]


def weights(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def config(folder):
    return json.loads((folder / "config.json").read_text("utf-8"))


def assert_computes(folder, model):
    assert_close(*(oracles.transformers_logits(each, IDS) for each in (folder, model)), 1e-3)


def test_a_cast_keeps_every_tensor_and_the_files_that_still_hold(llama, tmp_path):
    extra = {
        "mtp.fc.weight": np.full((2, 4), 0.1, np.float32),
        "model.position_ids": np.arange(1000),
        "model.layers.0.mlp.gate.e_score_correction_bias": np.full(4, 5.001, np.float32),
    }
    change_weights(llama, lambda tensors: tensors | extra)
    (llama / "1_Pooling").mkdir()
    kept = ["LICENSE", "modeling_own.py", "1_Pooling/config.json"]
    for name in [*kept, "pytorch_model.bin", "old.gguf", ".env"]:
        (llama / name).write_text(name)
    result = ggtools.export(llama, cast := tmp_path / "cast", "bf16", split_size="1MB")

    assert "not copied: old.gguf, pytorch_model.bin" in result.notes
    assert not (cast / ".env").exists()
    for name in [*kept, "tokenizer.json", "generation_config.json"]:
        assert (cast / name).read_bytes() == (llama / name).read_bytes()
    assert config(cast) == config(llama) | {"dtype": "bfloat16"}
    assert max(path.stat().st_size for path in cast.iterdir()) <= 10**6
    before, after = weights(llama), weights(cast)
    assert after.keys() == before.keys()
    for name, array in before.items():
        expected = array.astype(ml_dtypes.bfloat16) if name.endswith(".weight") else array
        np.testing.assert_array_equal(after[name], expected, strict=True)
    oracles.load_in_transformers(cast)  # No weight is missing from the shards' index.


@pytest.mark.parametrize(
    "kind",
    [
        "DoRA",
        "biases",
        "added tokens",
        "tied, kept tied",
        "tied, head saved",
        "tied, embedding adapted",
        "scaled embedding, DoRA",
        "Conv1D",
        "experts of mixtral",
        "experts of gpt-oss",
    ],
)
def test_a_merged_folder_gives_pefts_logits(tiny, tmp_path, kind):
    case, settings = ADAPTERS[kind]
    new_tokens = ("<a>", "<b>") if kind.startswith("added") else ()
    trained = train(tiny(case), adapter := tmp_path / "adapter", settings, new_tokens)
    assert cli("export", tiny(case), merged := tmp_path / "merged", "--lora", adapter).status == 0
    assert_computes(merged, trained)
    added = weights(merged).keys() ^ weights(tiny(case)).keys()
    assert all(name.endswith("lm_head.weight") for name in added)
    assert bool(added) == (config(merged) != config(tiny(case)) and not new_tokens)
    if new_tokens:
        tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(merged)
        assert tokenizer.convert_tokens_to_ids("<b>") == 513


def test_an_adapter_finds_its_base_and_brings_its_template(llama, tmp_path):
    change_json(llama / "tokenizer_config.json", chat_template="base")
    trained = train(llama, adapter := tmp_path / "adapter", ADAPTERS["plain"][1])
    (adapter / "chat_template.jinja").write_text("tuned")
    ggtools.export(adapter, merged := tmp_path / "merged")
    assert_computes(merged, trained)
    tokenizer = oracles.library("transformers").AutoTokenizer.from_pretrained(merged)
    assert tokenizer.chat_template == "tuned"
    assert not list(merged.glob("adapter*"))


def test_a_vision_tower_is_merged_too(tmp_path):
    base = vision.save_model(tmp_path / "base", "gemma3", vision.make_model("gemma3"))
    trained = train(base, adapter := tmp_path / "adapter", {"target_modules": ["q_proj", "fc1"]})
    ggtools.export(base, merged := tmp_path / "merged", lora=adapter)
    assert weights(merged).keys() == weights(base).keys()
    expected = trained.merge_and_unload().state_dict()
    for name, tensor in oracles.load_in_transformers(merged).state_dict().items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-6)


@pytest.mark.parametrize(
    ("model_type", "is_tied", "targets"),
    [
        ("stablelm", False, ["q_proj", "embed_tokens", "lm_head"]),
        ("opt", True, ["q_proj", "fc1"]),
        ("openai-gpt", True, ["c_proj"]),
        ("olmoe", False, "all-linear"),
    ],
)
def test_a_type_that_cannot_be_converted_is_merged_by_name(tmp_path, model_type, is_tied, targets):
    transformers = oracles.library("transformers")
    sizes = COMMON | {"hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 8}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": is_tied}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes)
    )
    randomize(model).save_pretrained(base := tmp_path / "base")
    trained = train(base, adapter := tmp_path / "adapter", {"target_modules": targets})
    ggtools.export(base, merged := tmp_path / "merged", lora=adapter)
    assert_computes(merged, trained)
    if model_type == "opt":
        train(base, adapter, {"target_modules": ["embed_tokens"]})
        assert_refused(cli("export", base, tmp_path / "never", "--lora", adapter), "two places")


def test_a_quantized_folder_is_decoded(tiny, tmp_path):
    oracles.library("bitsandbytes")
    transformers = oracles.library("transformers")
    scheme = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny("llama"), quantization_config=scheme, device_map="cpu"
    )
    model.save_pretrained(base := tmp_path / "base")
    ggtools.export(base, plain := tmp_path / "plain")
    assert "quantization_config" not in config(plain)
    assert_computes(plain, model.dequantize(oracles.library("torch").float32))


def test_refusals_leave_nothing_behind(sample, model, tmp_path):
    never = tmp_path / "never"
    before = {path: path.read_bytes() for path in sample.iterdir()}
    assert_refused(cli("export", sample, sample, "--dtype", "f32", "--force"), "input")
    assert {path: path.read_bytes() for path in sample.iterdir()} == before
    assert_refused(cli("export", sample, never, "--mmproj", model), "GGUF file")
    assert_refused(cli("export", sample, never, "--lora", model), "adapter's folder")
    assert_refused(cli("export", model, never, "--lora", sample), "model's folder")
    both = shutil.copytree(sample, tmp_path / "both")
    change_json(both / "adapter_config.json", r=4)
    assert_refused(cli("export", both, never), "ggtools export", "--lora")
    set_value(sample, 1e6)
    assert_refused(cli("export", sample, never, "--dtype", "f16"), "too large")
    change_weights(sample, lambda tensors: tensors | {"model.norm.weight": np.ones(256, np.int8)})
    assert_refused(cli("export", sample, never), "not a float type")
    assert not never.exists()
