"""Folders that mlx-lm wrote, judged by the model it was given and by MLX's own decoding."""

import itertools
import json
import shutil

import numpy as np
import pytest

import ggtools
from ggtools.conversion.translate import open_model
from tests.support import oracles
from tests.support.families import save_model
from tests.support.files import assert_refused, change_json, change_weights, cli
from tests.support.logits import TEXT

pytestmark = pytest.mark.filterwarnings("ignore")

_GEMMA4 = {"global_head_dim": 64, "vocab_size": 512}
_RELEASED_KEYS = {
    "qwen3_moe": {"num_experts": 4, "head_dim": 32},
    "qwen3_5_text": {"model_type": "qwen3_5"},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe"},
    "qwen3_next": {"full_attention_interval": 2},
    "gemma3": {"vocab_size": 512},
    "gemma4_text": _GEMMA4 | {"num_global_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "gpt2": {"n_ctx": 256},
    "lfm2": {"block_dim": 256, "block_ff_dim": 300},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 32},
    "falcon_h1": {"head_dim": 32},
    "exaone4": {"head_dim": 32},
    "gpt_neox": {"rotary_emb_base": 5e5, "rotary_pct": 0.5},
}
"""mlx-lm needs keys that released models have, and that transformers 5 no longer writes."""
CASES = (
    *("llama-tied-mqa", "mixtral", "qwen3-moe", "qwen3.5-wrapped", "qwen3-next", "gemma3-wrapped"),
    *("gemma4-moe", "granite-moe", "granite-hybrid", "lfm2", "lfm2-moe", "falcon-h1"),
    *("nemotron-h-moe", "glm4-moe", "deepseek-v3", "minimax-m2"),
)
"""Those in which mlx-lm changes something, and that it loads as transformers saves them."""


def mlx_library(name):
    oracles.linux_only("mlx-lm")
    return oracles.library(name)


def saved_by_mlx(source, folder, **quantization):
    """As `mlx_lm.convert` does, less the tokenizer's round trip. Also returns the model."""
    utils = mlx_library("mlx_lm.utils")
    stated = json.loads((source / "config.json").read_text())
    rope = stated.get("rope_parameters") or {}
    extra = {"rope_theta": 1e4, "rope_scaling": None} | rope | stated
    extra |= _RELEASED_KEYS.get(stated["model_type"], {})
    model, loaded = utils.load_model(source, model_config=extra)
    if extra.get("quantization_config"):  # Loading has put its own settings in their place.
        stated |= {"quantization": loaded["quantization"]}
    if quantization:
        options = {"group_size": None, "bits": None} | quantization
        model, stated = utils.quantize_model(model, stated, **options)
    utils.save_model(folder, model)
    utils.save_config(stated, folder / "config.json")
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder, model


def assert_same_model(folder, original):
    got, expected = (
        open_model(each, tokenizer=each.is_file()).gguf.tensors for each in (folder, original)
    )
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(got[name].array(), tensor.array(), 1e-6, 1e-7, err_msg=name)


def decoded_by_mlx(model, folder, like):
    """A float folder of the same weights."""
    utils = mlx_library("mlx_lm.utils")
    for _, layer in model.named_modules():
        if "scales" in layer:
            scheme = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
            layer.weight = mlx_library("mlx.core").dequantize(
                layer.weight,
                layer.pop("scales"),
                layer.pop("biases", None),
                dtype=mlx_library("mlx.core").float32,
                **scheme,
            )
    utils.save_model(folder, model)
    shutil.copy(like / "config.json", folder)
    change_json(folder / "config.json", quantization=None, quantization_config=None)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_float_folder_gives_the_original_model(tiny, tmp_path, case):
    folder, _ = saved_by_mlx(tiny(case), tmp_path / "mlx")
    assert_same_model(folder, tiny(case))


@pytest.mark.parametrize(
    ("case", "changes", "released"),
    [
        ("gpt2", {"n_inner": None}, lambda name: name.removeprefix("transformer.")),
        ("gpt-neox", {"intermediate_size": 1024}, None),
        ("granite-hybrid", {"num_local_experts": 0, "intermediate_size": 512}, None),
        ("qwen3.5-moe", {"save": {"save_original_format": False}}, None),
        ("muse-glimmer", {}, lambda name: name.replace("model.vision", "vision")),
    ],
)
def test_models_that_mlx_lm_loads_only_as_released(tmp_path, case, changes, released):
    original = save_model(tmp_path / "original", case, **changes)
    source = shutil.copytree(original, tmp_path / "released")
    if released:
        change_weights(source, lambda tensors: {released(n): t for n, t in tensors.items()})
    assert_same_model(saved_by_mlx(source, tmp_path / "mlx")[0], original)


def test_mxfp4_experts_with_biases_stay_mxfp4(tiny, tmp_path, out):
    def pack(tensors):
        random = np.random.default_rng(0)
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = random.integers(0, 256, (*shape, 16), np.uint8)
            tensors[f"{name}_scales"] = random.integers(120, 123, shape, np.uint8)

    source = shutil.copytree(tiny("gpt-oss"), tmp_path / "released")
    change_weights(source, pack)
    change_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    folder, _ = saved_by_mlx(source, tmp_path / "mlx")
    assert_same_model(folder, source)
    ggtools.convert(folder, out, "q8_0", verify=True)
    assert oracles.tensor_types(out)["blk.1.ffn_up_exps.weight"] == "MXFP4"


def _each_width_in_turn():
    turns = itertools.cycle([(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 32), None])

    def choose(path, layer):
        turn = next(turns)
        return {"bits": turn[0], "group_size": turn[1]} if turn else False

    return choose


@pytest.mark.parametrize(
    ("case", "options", "kept"),
    [
        ("llama-tied-mqa", {"quant_predicate": _each_width_in_turn()}, "BF16"),
        ("granite-moe", {"bits": 4}, "BF16"),
        ("deepseek-v3", {"bits": 8, "group_size": 32}, "BF16"),
        ("llama-tied-mqa", {"mode": "mxfp8"}, "BF16"),
        ("qwen3-moe", {"mode": "mxfp4"}, "MXFP4"),
        ("qwen3-next", {"mode": "nvfp4"}, "NVFP4"),
    ],
)
def test_quantized_folders(tiny, tmp_path, out, case, options, kept):
    folder, model = saved_by_mlx(tiny(case), tmp_path / "mlx", **options)
    assert_same_model(folder, decoded_by_mlx(model, tmp_path / "twin", folder))
    ggtools.convert(folder, out, verify=True)
    types = oracles.tensor_types(out)
    assert {kind for name, kind in types.items() if name.startswith("blk.0.ffn_up")} == {kept}
    if kept != "BF16":
        assert_same_model(out, folder)
        assert np.isfinite(oracles.llama_logits(out, TEXT)[1]).all()
    assert ggtools.convert(folder, out, "q8_0", verify=True, force=True).files[0].report.ok


def test_a_global_scale_for_each_expert(tiny, tmp_path):
    mx = mlx_library("mlx.core")
    folder, model = saved_by_mlx(tiny("mixtral"), tmp_path / "mlx", mode="nvfp4", global_scale=True)
    layer = model.layers[1].block_sparse_moe.switch_mlp.down_proj
    got = open_model(folder, tokenizer=False).gguf.tensors["blk.1.ffn_down_exps.weight"].array()
    for expert, peak in enumerate(layer.global_scale):
        parts = layer.weight[expert], layer.scales[expert]
        expected = mx.dequantize(*parts, mode="nvfp4", global_scale=peak, dtype=mx.float32)
        np.testing.assert_allclose(got[expert], expected, 1e-6)


def test_shards_that_lost_their_metadata(tiny, tmp_path):
    folder, _ = saved_by_mlx(tiny("qwen3.5-wrapped"), tmp_path / "mlx")
    change_weights(folder, lambda tensors: None)
    assert_same_model(folder, tiny("qwen3.5-wrapped"))


def test_a_multiplier_that_mlx_lm_leaves_out_gets_a_note(tiny, tmp_path, out):
    folder, _ = saved_by_mlx(tiny("falcon-h1"), tmp_path / "mlx")
    assert "does not apply key_multiplier" in cli("convert", folder, out, "--verify").err
    change_json(folder / "config.json", ssm_multipliers=None)
    assert_refused(cli("convert", folder, out, "--force"), "ssm_multipliers")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_traditional": True}, "rope_traditional"),
        ({"model_file": "own.py"}, "model_file"),
        ({"quantization": {"bits": 4, "group_size": 32}}, "does not fit"),
        ({"quantization": {"bits": 7, "group_size": 64}}, "bits is 7"),
        ({"quantization": None, "quantization_config": None}, "comes from MLX"),
    ],
)
def test_settings_that_do_not_fit(sample, tmp_path, out, changes, words):
    folder, _ = saved_by_mlx(sample, tmp_path / "mlx", bits=4)
    change_json(folder / "config.json", **changes)
    assert_refused(cli("convert", folder, out), words)


def test_an_image_encoder_is_left_out_with_a_note(tiny, tmp_path, out):
    """mlx-vlm keeps the encoder and its settings."""
    original = tiny("qwen3.5-wrapped")
    folder, _ = saved_by_mlx(original, tmp_path / "mlx")
    shutil.copy(original / "config.json", folder)
    assert "MLX lays out an image encoder" in cli("convert", folder, out).err


def test_an_adapter_on_an_mlx_base(tiny, tmp_path, out):
    original = tiny("qwen3-next")
    folder, model = saved_by_mlx(original, tmp_path / "mlx")
    mx, tuner = mlx_library("mlx.core"), mlx_library("mlx_lm.tuner.utils")
    flatten = mlx_library("mlx.utils").tree_flatten
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.0}
    model.freeze()
    tuner.linear_to_lora_layers(model, 2, settings)
    mx.random.seed(0)
    trained = {n: 0.1 * mx.random.normal(t.shape) for n, t in flatten(model.trainable_parameters())}
    model.load_weights(list(trained.items()), strict=False)
    (adapter := tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
    change_json(adapter / "adapter_config.json", lora_parameters=settings)
    fused = [(name, each.fuse()) for name, each in model.named_modules() if hasattr(each, "fuse")]
    model.update_modules(mlx_library("mlx.utils").tree_unflatten(fused))
    ggtools.convert(folder, out, "f32", lora=adapter)
    assert_same_model(out, decoded_by_mlx(model, tmp_path / "fused", folder))
    assert_refused(cli("export", folder, tmp_path / "copy", "--lora", adapter), "mlx_lm.fuse")


def test_export_decodes_a_folder(tiny, tmp_path):
    folder, _ = saved_by_mlx(tiny("mixtral"), tmp_path / "mlx", bits=4)
    ggtools.export(folder, tmp_path / "floats", dtype="f32")
    assert_same_model(tmp_path / "floats", folder)


def test_a_missing_stack_is_named(tiny, tmp_path, out):
    folder, _ = saved_by_mlx(tiny("mixtral"), tmp_path / "mlx")
    (folder / "model.safetensors.index.json").unlink()
    change_weights(folder, lambda tensors: {n: t for n, t in tensors.items() if "up_" not in n})
    assert_refused(cli("convert", folder, out), "lack", "up_proj")
