"""NVFP4 and MXFP4 as compressed-tensors writes them, and files whose weights have scales."""

import shutil

import numpy as np
import pytest

import ggtools
from ggtools.dtypes import MXFP4, NVFP4
from ggtools.families.loading import load_source
from ggtools.quant.codec import decode
from ggtools.source.loading import open_folder
from tests.source.test_lora import train
from tests.support import oracles
from tests.support.families import save_model
from tests.support.files import assert_refused, change_json, cli, read_gguf, write_gguf
from tests.support.logits import assert_close, assert_runs_as_in_llama_cpp, our_logits

pytestmark = pytest.mark.filterwarnings("ignore")

IDS = list(range(3, 40, 2))


def compressed(source, folder, schemes):
    """`schemes` has a preset's name for each target. Returns what the library reads back."""
    torch, library = oracles.library("torch"), oracles.library("compressed_tensors")
    utils = oracles.library("compressed_tensors.quantization.utils")
    model = oracles.load_in_transformers(source)
    groups = {preset: [target] for target, preset in schemes.items()}
    config = library.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight = layer.weight.data
        peaks = weight.reshape(*layer.weight_scale.shape, -1).abs().amax(-1)
        outer = None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = utils.generate_gparam(
                weight.min(), weight.max()
            )
        arguments = layer.quantization_scheme.weights
        layer.weight_scale.data = utils.calculate_qparams(-peaks, peaks, arguments, outer)[0]
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    compressor.decompress_model(model)
    return {name: tensor.to(torch.float32) for name, tensor in model.state_dict().items()}


@pytest.fixture(scope="module")
def nvfp4(tiny, tmp_path_factory):
    """The folder, and its file."""
    folder = tmp_path_factory.mktemp("nvfp4") / "model"
    compressed(tiny("llama"), folder, {"Linear": "NVFP4"})
    return folder, ggtools.convert(folder, folder.with_name("model.gguf")).files[0].path


@pytest.mark.parametrize("dtype", [MXFP4, NVFP4])
def test_every_code_and_scale_is_decoded_as_by_gguf(dtype):
    blocks = np.random.default_rng(0).integers(0, 256, (253, 3, dtype.size), np.uint8)
    blocks[:, 0, 0] = np.arange(253)
    if dtype == MXFP4:
        blocks[..., 0] %= 253
    else:
        blocks[..., :4] %= 128
    rows = blocks.reshape(253, -1)
    assert decode(rows, dtype).tolist() == oracles.dequantize(rows, dtype).tolist()


@pytest.mark.parametrize(
    ("schemes", "up_type"),
    [
        ({"Linear": "NVFP4A16"}, "NVFP4"),
        ({"Linear": "MXFP4A16"}, "MXFP4"),
        ({"Linear": "MXFP8A16"}, "BF16"),
        (
            {"re:.*up_proj": "NVFP4", "re:.*attn.*proj": "FP8_DYNAMIC", "re:.*down.*": "W4A16"},
            "NVFP4",
        ),
    ],
)
def test_compressed_tensors(tiny, tmp_path, out, schemes, up_type):
    expected = compressed(tiny("llama"), folder := tmp_path / "model", schemes)
    for name, tensor in load_source(open_folder(folder)).tensors.items():
        np.testing.assert_allclose(tensor.array(), expected[name], 2**-8)  # It decodes to BF16.
    assert ggtools.convert(folder, out, verify=True).files[0].quant == "lossless"
    assert oracles.tensor_types(out)["blk.0.ffn_up.weight"] == up_type


def as_nvfp4(source, folder):
    """Every matrix of a layer, at random, under ModelOpt's names."""
    torch, files = oracles.library("torch"), oracles.library("safetensors.torch")
    random = np.random.default_rng(0)
    shutil.copytree(source, folder)
    tensors = files.load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        is_matrix = weight.ndim == 2 and len(weight) >= 16 and weight.shape[1] % 16 == 0
        if is_matrix and name.endswith(".weight") and (".layers." in name or "head" in name):
            rows, columns = weight.shape
            scales = random.integers(0x74, 0x7F, (rows, columns // 16), np.uint8)
            tensors[name] = torch.from_numpy(
                random.integers(0, 256, (rows, columns // 2), np.uint8)
            )
            tensors[f"{name}_scale"] = torch.from_numpy(scales).view(torch.float8_e4m3fn)
            tensors[f"{name}_scale_2"] = torch.tensor(random.uniform(5e-5, 1e-4))
    files.save_file(tensors, folder / "model.safetensors")
    change_json(folder / "config.json", quantization_config={"quant_algo": "NVFP4"})
    return folder


@pytest.mark.parametrize(
    ("case", "scaled", "decoded"),
    [
        ("llama", ["blk.0.attn_q", "output"], []),
        ("qwen3.5-moe", ["blk.0.ssm_out", "blk.0.ffn_up_exps", "blk.0.ffn_down_shexp"], []),
        ("glm4-moe-lite", ["blk.1.attn_output"], ["blk.0.attn_q", "blk.0.attn_kv_a_mqa", "output"]),
        ("falcon-h1", ["blk.0.attn_k"], ["blk.0.ssm_in"]),
    ],
)
def test_llama_cpp_applies_every_scale(tiny, tmp_path, out, case, scaled, decoded):
    # A head must fill a block, if ssm_out's columns are to be reordered as blocks.
    heads = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    source = save_model(tmp_path / "wide", case, **heads) if "qwen" in case else tiny(case)
    folder = as_nvfp4(source, tmp_path / "model")
    assert "newer than b9222" in " ".join(ggtools.convert(folder, out, verify=True).notes)
    types = oracles.tensor_types(out)
    assert all((types[f"{n}.weight"], types[f"{n}.scale"]) == ("NVFP4", "F32") for n in scaled)
    assert all(types[f"{n}.weight"] == "BF16" and f"{n}.scale" not in types for n in decoded)
    assert_runs_as_in_llama_cpp(out, case)


def test_the_file_holds_the_folders_values(nvfp4):
    folder, file = nvfp4
    assert_close(our_logits(file, IDS), our_logits(folder, IDS), 1e-4)
    model = ggtools.open(file)
    assert model.get("general.file_type") == 39
    assert "blk.0.attn_q.weight" in model.get("general.tensor_extra.name")
    assert not any(model.get("general.tensor_extra.prec_a4"))
    assert cli("size", file).status == cli("dump", file, "--stats").status == 0
    assert "scale" not in cli("check", file).out.replace(str(file), "")


def test_llama_cpps_own_conversion(tiny, tmp_path, out):
    compressed(tiny("mistral"), folder := tmp_path / "model", {"Linear": "NVFP4"})
    ggtools.convert(folder, file := tmp_path / "ours.gguf")
    oracles.their_conversion(folder, out, "bf16")
    ours, theirs = (read_gguf(each)[1] for each in (file, out))
    assert any(name.endswith(".input_scale") for name in theirs)
    for name in ("blk.0.attn_q.weight", "blk.1.ffn_down.weight", "blk.1.ffn_down.scale"):
        np.testing.assert_array_equal(ours[name][0], theirs[name][0])
    assert_close(our_logits(out, IDS), our_logits(folder, IDS), 0.1)  # Its head is BF16.
    assert "ffn" not in cli("verify", folder, out).out


@pytest.mark.parametrize("part", ["scale", "zero scale", "no scale", "code"])
def test_verify_fails_a_changed_file(nvfp4, out, part):
    folder, file = nvfp4
    keys, tensors = read_gguf(file)
    name = "blk.1.ffn_up.weight" if part == "code" else "blk.1.ffn_up.scale"
    data, kind = tensors.pop(name)
    data = data.copy()
    if part == "code":
        data[7, 10] ^= 1
    else:
        data *= 1.02 if part == "scale" else 0
    write_gguf(out, keys, tensors if part == "no scale" else tensors | {name: (data, kind)})
    result = cli("verify", folder, out)
    assert result.status == 1
    assert "blk.1.ffn_up.weight" in result.out


def test_verify_fails_precisions_that_llama_cpp_refuses(nvfp4, out):
    keys, tensors = read_gguf(nvfp4[1])
    flags, types = keys["general.tensor_extra.prec_a4"]
    write_gguf(out, keys | {"general.tensor_extra.prec_a4": (flags[1:], types)}, tensors)
    assert "prec_a4 must have a bool" in cli("verify", nvfp4[0], out).out


def test_verify_proves_the_rounding_of_the_original(tiny, nvfp4):
    assert cli("verify", tiny("llama"), nvfp4[1]).status == 0


def test_export_and_diff_apply_the_scales(nvfp4, out):
    folder, file = nvfp4
    ggtools.export(file, back := out.with_name("back"), dtype="f32")
    assert_close(oracles.transformers_logits(back, IDS), our_logits(folder, IDS), 1e-3)
    ggtools.convert(folder, out, "f32")
    assert not any(name.endswith(".scale") for name in oracles.tensor_types(out))
    assert max(change.relative_error for change in ggtools.diff(file, out).changed) < 1e-6


def test_an_adapter_file_is_added_after_the_scale(tiny, nvfp4, tmp_path, out):
    folder, file = nvfp4
    train(tiny("llama"), adapter := tmp_path / "adapter", {"target_modules": ["q_proj", "up_proj"]})
    ggtools.convert(folder, out, lora=adapter, adapter=True)
    steps = [
        ggtools.generate(model, IDS, lora=lora, max_tokens=1, top=3).steps[0].top
        for model, lora in ((file, out), (folder, adapter))
    ]
    np.testing.assert_allclose(*([each.logit for each in top] for top in steps), 1e-2)


def test_types_that_the_user_names(nvfp4, out):
    folder, file = nvfp4
    recipe = out.with_name("recipe.txt")
    rules = {"*attn_v*": "q5_k"}
    ggtools.convert(folder, out, tensor_types=rules, save_recipe=recipe, verify=True)
    types = oracles.tensor_types(out)
    assert (types["blk.0.attn_v.weight"], types["blk.0.attn_q.weight"]) == ("Q5_K", "NVFP4")
    ggtools.convert(folder, out, recipe=recipe, force=True)
    assert oracles.tensor_types(out) == types
    ggtools.convert(folder, out, "q4_k_m", verify=True, force=True)
    assert "NVFP4" not in oracles.tensor_types(out).values()
    ggtools.convert(file, out, "q6_k", requantize=True, force=True)
    assert_close(our_logits(out, IDS), our_logits(file, IDS), 0.5)


@pytest.mark.parametrize("options", [[], ["--quant", "f32"]])
def test_a_scale_that_is_not_a_number_is_refused(tiny, tmp_path, out, options):
    torch, files = oracles.library("torch"), oracles.library("safetensors.torch")
    folder = as_nvfp4(tiny("llama"), tmp_path / "model")
    tensors = {n: t.clone() for n, t in files.load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight_scale"].view(torch.uint8)[3, 2] = 0x7F
    files.save_file(tensors, folder / "model.safetensors")
    assert_refused(cli("convert", folder, out, *options), "layers.1.mlp.up_proj", "NaN")
