"""Checkpoints that are already quantized, judged by each scheme's own library or transformers."""

import importlib.util
import shutil
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import ggtools
from ggtools.dtypes import DTYPES
from ggtools.families.loading import load_source
from ggtools.quant import fp8
from ggtools.quant.codec import decode
from ggtools.quant.scaled import decode_scaled
from ggtools.source.loading import open_folder
from tests.support import oracles
from tests.support.families import save_model
from tests.support.files import assert_refused, change_json, change_weights, cli
from tests.support.logits import TEXT

pytestmark = pytest.mark.filterwarnings("ignore")

_SAMPLES = Path(__file__).with_name("quantized_samples")


def module_alone(package, name):
    """Import one module of a package whose __init__ needs an older transformers."""
    oracles.linux_only(package)
    oracles.library("torch")
    if package not in sys.modules:
        spec = importlib.util.find_spec(package) or oracles.unavailable(package)
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = spec.submodule_search_locations
    parts = name.split(".")
    for depth in range(1, len(parts)):
        parent = types.ModuleType(".".join([package, *parts[:depth]]))
        parent.__path__ = ["/".join([sys.modules[package].__path__[0], *parts[:depth]])]
        sys.modules.setdefault(parent.__name__, parent)
    return importlib.import_module(f"{package}.{name}")


def requantize(folder, settings, pack):
    """Replace each projection by `pack(weight)`'s tensors; return what it says they hold."""
    files = oracles.library("safetensors.torch")
    tensors, expected = files.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, expected[name] = pack(tensors.pop(name).clone())
        tensors |= {
            name.removesuffix("weight") + part: value.contiguous().clone()
            for part, value in parts.items()
        }
    files.save_file(tensors, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    change_json(folder / "config.json", quantization_config=settings)
    return expected


def check(folder, expected, out, rtol=1e-6):
    tensors = load_source(open_folder(folder)).tensors
    projections = [name for name in expected if name.endswith(("_proj.weight", "_proj"))]
    assert projections
    for name in projections:
        wanted = expected[name].detach().float().numpy()
        np.testing.assert_allclose(tensors[name].array(), wanted, rtol=rtol, atol=0)
        np.testing.assert_array_equal(tensors[name].values(5, 27), tensors[name].values()[5:27])
    ggtools.convert(folder, out, verify=True)
    assert oracles.tensor_types(out)["blk.0.attn_q.weight"] == "BF16" or "mxfp4" in str(folder)
    assert ggtools.convert(folder, out, "q4_k", verify=True, force=True).files[0].report.ok
    change_json(folder / "config.json", quantization_config=None)
    assert_refused(cli("convert", folder, out, "--force"), "no quantization_config")


@pytest.mark.parametrize("tile", [None, [128, 128], [32, 64]])
def test_fp8(llama, out, tile):
    torch, transformers = oracles.library("torch"), oracles.library("transformers")

    def pack(weight):
        height, width = tile or weight.shape
        scales = torch.rand(-(-weight.shape[0] // height), weight.shape[1] // width) * 1e-3 + 1e-3
        return {
            "weight": (weight * 600).to(torch.float8_e4m3fn),
            "weight_scale_inv": scales if tile else scales[0, 0],
        }, None

    requantize(llama, {"quant_method": "fp8", "weight_block_size": tile}, pack)
    loading = {
        "dtype": torch.float32,
        "quantization_config": transformers.FineGrainedFP8Config(dequantize=True),
    }
    check(
        llama, transformers.AutoModelForCausalLM.from_pretrained(llama, **loading).state_dict(), out
    )


@pytest.mark.parametrize("kind", fp8.TYPES)
def test_the_values_of_fp8_types_are_those_of_ml_dtypes(kind):
    name = {"F8_E4M3": "F8_E4M3FN", "F8_E8M0": "F8_E8M0FNU"}.get(kind, kind)
    codes = np.arange(256, dtype=np.uint8)[None]
    expected = codes.view(getattr(ml_dtypes, name.lower().replace("f8", "float8"))).astype("f4")
    np.testing.assert_array_equal(decode(codes, DTYPES[kind]), expected)


def test_every_fp8_code_and_tiles_cut_by_the_edge():
    codes = np.arange(256, dtype=np.uint8)[None, 1:]
    for kind, dtype in (("F8_E4M3", ml_dtypes.float8_e4m3fn), ("F8_E5M2", ml_dtypes.float8_e5m2)):
        for run in (160, 150):
            expected = codes.view(dtype).astype("f4") * np.where(np.arange(255) < run, 2, 3)
            np.testing.assert_array_equal(
                decode_scaled(codes, kind, 255, np.float32([[2, 3]]), run), expected
            )


COMPRESSED = {
    "fp8 per tensor": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    "fp8 per channel": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "fp8 per block": {
        "type": "float",
        "num_bits": 8,
        "strategy": "block",
        "block_structure": [32, 128],
    },
    "int8 with activations": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "int8 packed": {"type": "int", "num_bits": 8, "strategy": "channel"},
    "int4": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
    "int3 asymmetric": {
        "type": "int",
        "num_bits": 3,
        "strategy": "group",
        "group_size": 64,
        "symmetric": False,
    },
    "int4 asymmetric": {
        "type": "int",
        "num_bits": 4,
        "strategy": "group",
        "group_size": 32,
        "symmetric": False,
    },
}


@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed_tensors(llama, out, kind):
    torch, library = oracles.library("torch"), oracles.library("compressed_tensors")
    model = oracles.load_in_transformers(llama)
    scheme = {"targets": ["Linear"], "weights": COMPRESSED[kind]}
    if "activations" in kind or "fp8" in kind:
        scheme["input_activations"] = COMPRESSED[kind] | {
            "strategy": "token",
            "dynamic": True,
            "block_structure": None,
        }
    library.quantization.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    )
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith("weight_scale"):
                value.copy_((torch.rand(value.shape) + 1) * (0.02 if "int4" in kind else 0.002))
            elif name.endswith("weight_zero_point") and "asymmetric" in kind:
                value.copy_(torch.randint(-3, 3, value.shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder := llama.with_name("compressed"))
    compressor.update_config(folder)
    for path in llama.glob("tokenizer*"):
        shutil.copy(path, folder)
    compressor.decompress_model(model)
    check(folder, model.state_dict(), out)


def linear_of(weight):
    layer = oracles.library("torch").nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def random_grid(weight, bits, group):
    """Scales and zeros for each row and group, and weights that lie on that grid."""
    torch = oracles.library("torch")
    shape = len(weight), int(group.max()) + 1
    scales = 2.0 ** -torch.randint(bits + 1, bits + 4, shape)
    zeros = torch.randint(1, 2**bits, shape).float()
    return (
        scales,
        zeros,
        (torch.randint(2**bits, weight.shape) - zeros[:, group]) * scales[:, group],
    )


@pytest.mark.parametrize(
    ("bits", "shuffled"), [(2, False), (3, True), (4, False), (4, True), (8, True)]
)
def test_gptq(llama, out, bits, shuffled):
    torch = oracles.library("torch")
    library = module_alone("auto_gptq", "nn_modules.qlinear.qlinear_cuda")

    def pack(weight):
        columns = weight.shape[1]
        group = (torch.randperm(columns) if shuffled else torch.arange(columns)).int() // 64
        scales, zeros, weight = random_grid(weight, bits, group)
        layer = library.QuantLinear(bits, 64, columns, len(weight), bias=True)
        layer.pack(linear_of(weight), scales, zeros, group)
        return layer.state_dict(), layer(torch.eye(columns)).T

    check(
        llama,
        requantize(llama, {"quant_method": "gptq", "bits": bits, "group_size": 64}, pack),
        out,
    )


def gptqmodel(folder, settings, sizes=lambda weight: (4, 64)):
    """As GPTQModel saves its default format: 1 is taken from every field of a word at once."""
    torch = oracles.library("torch")

    def words(fields, bits):
        shifts = np.arange(0, 32, bits)
        return (fields.numpy().astype("i8").reshape(len(fields), -1, len(shifts)) << shifts).sum(2)

    def pack(weight):
        bits, size = sizes(weight)
        group = torch.arange(weight.shape[1]).int() // size
        scales, zeros, _ = random_grid(weight, bits, group)
        zeros[::3] = 0
        codes = torch.randint(2**bits, weight.shape)
        stored = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits)
        return {
            "qweight": torch.from_numpy(words(codes, bits).T.astype("i4")),
            "qzeros": torch.from_numpy(stored.astype("i4")),
            "scales": scales.T.half(),
            "g_idx": group,
        }, (codes - zeros[:, group]) * scales[:, group]

    usual = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}
    return requantize(folder, usual | settings, pack)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptqmodels_zeros_borrow_from_their_neighbours(llama, out, bits):
    check(llama, gptqmodel(llama, {"bits": bits}, lambda _: (bits, 64)), out)


def test_gptqmodels_settings_for_single_modules(llama, out):
    dynamic = {r"+:.*\.down_proj": {"bits": 8, "group_size": 32}}
    expected = gptqmodel(
        llama, {"dynamic": dynamic}, lambda weight: (8, 32) if weight.shape[1] == 512 else (4, 64)
    )
    check(llama, expected, out)


def test_auto_rounds_last_group_may_be_short(llama, out):
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    expected = gptqmodel(llama, settings | {"group_size": 96}, lambda _: (4, 96))
    change_weights(llama, lambda tensors: {n: t for n, t in tensors.items() if "g_idx" not in n})
    check(llama, expected, out)


def test_quantize_config_json_counts(llama, out):
    gptqmodel(llama, {})
    ggtools.convert(llama, clean := out.with_name("clean.gguf"))
    own = llama / "quantize_config.json"
    change_json(own, bits=8, group_size=64)
    assert_refused(cli("convert", llama, out), "bits is 8, but config.json says 4")
    change_json(own, bits=4, rotation="hadamard")
    assert_refused(cli("convert", llama, out), 'rotation is "hadamard"')
    change_json(own, rotation=None)
    change_json(llama / "config.json", quantization_config=None)
    ggtools.convert(llama, out)
    assert out.read_bytes() == clean.read_bytes()


def test_awq(llama, out):
    torch, library = oracles.library("torch"), module_alone("awq", "modules.linear.gemm")

    def pack(weight):
        scales, zeros, weight = random_grid(weight, 4, torch.arange(weight.shape[1]) // 64)
        layer = library.WQLinear_GEMM.from_linear(
            linear_of(weight), 4, 64, scales=scales.T, zeros=zeros.T
        )
        return layer.state_dict(), library.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales, 4, 64
        ).T

    check(
        llama,
        requantize(
            llama, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, pack
        ),
        out,
    )


@pytest.mark.parametrize(
    ("kind", "nested", "width"), [("nf4", False, 256), ("nf4", True, 288), ("fp4", True, 256)]
)
def test_bitsandbytes(tmp_path, out, kind, nested, width):
    library = oracles.library("bitsandbytes.functional")
    folder = save_model(tmp_path / "model", "llama", hidden_size=width)

    def pack(weight):
        codes, state = library.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
        parts = {f"weight.{name}": value for name, value in state.as_dict(packed=True).items()}
        return {"weight": codes} | parts, library.dequantize_4bit(codes, state)

    check(
        folder,
        requantize(folder, {"quant_method": "bitsandbytes", "load_in_4bit": True}, pack),
        out,
        rtol=1e-5,
    )


def test_bitsandbytes_8_bit(llama, out):
    library = oracles.library("bitsandbytes")

    def pack(weight):
        layer = library.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
        layer.load_state_dict({"weight": weight})
        parts = layer.to("cpu").state_dict()
        return parts, library.functional.int8_vectorwise_dequant(parts["weight"], parts["SCB"])

    expected = requantize(llama, {"load_in_8bit": True}, pack)
    tiled = shutil.copytree(llama, llama.with_name("tiled"))
    check(llama, expected, out)
    change_weights(tiled, lambda t: t["model.layers.1.mlp.up_proj.weight_format"].fill(2))
    assert_refused(cli("convert", tiled, out, "--force"), "up_proj.weight", "tiled order")


@pytest.mark.parametrize("name", [path.name for path in sorted(_SAMPLES.glob("*-*"))])
def test_folders_that_other_libraries_wrote(name, out):
    """quantized_samples/make.py ran each library, and kept what its layers make of a probe."""
    expected = load_file(_SAMPLES / name / "expected" / "products.safetensors")
    probe = expected.pop("probe")
    tensors = load_source(open_folder(_SAMPLES / name)).tensors
    assert len(expected) == 7
    for module, product in expected.items():
        tensor = tensors[f"{module}.weight"]
        got = tensor.array() @ probe[: tensor.columns]
        np.testing.assert_allclose(got, product, atol=2e-3 * product.std())  # Some compute in F16.
        np.testing.assert_array_equal(tensor.values(5, 27), tensor.values()[5:27])
    ggtools.convert(_SAMPLES / name, out, tokenizer=False, verify=True)


def test_hf_quant_config_json_counts(tmp_path, out):
    folder = shutil.copytree(_SAMPLES / "modelopt-nvfp4", tmp_path / "model")
    ggtools.convert(folder, clean := out.with_name("clean.gguf"), tokenizer=False)
    change_json(folder / "config.json", quantization_config=None)
    ggtools.convert(folder, out, tokenizer=False)
    assert out.read_bytes() == clean.read_bytes()


def test_mxfp4_experts_are_repacked_without_loss(tiny, tmp_path, out):
    torch, files = oracles.library("torch"), oracles.library("safetensors.torch")
    folder = shutil.copytree(tiny("gpt-oss"), tmp_path / "mxfp4")
    tensors, expected = files.load_file(tiny("gpt-oss") / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = oracles.library(
            "transformers.integrations.mxfp4"
        ).convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    files.save_file(tensors, folder / "model.safetensors")
    change_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})

    ggtools.convert(folder, kept := out.with_name("kept.gguf"), "q8_0")
    assert oracles.tensor_types(kept)["blk.1.ffn_up_exps.weight"] == "MXFP4"
    up = expected["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].mT
    np.testing.assert_array_equal(ggtools.read(ggtools.open(kept), "blk.1.ffn_up_exps.weight"), up)
    assert np.isfinite(oracles.llama_logits(kept, TEXT)[1]).all()
    check(folder, expected, out)


_AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "hqq"}, '"hqq"'),
        ({"quant_method": "gptq", "bits": 5}, "bits is 5"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, '"marlin"'),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, '"gemv"'),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "mxfp6"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
            },
            "W4A8_AWQ",
        ),
        ({"quant_method": "auto-round", "bits": 4}, "packing_format"),
        (_AUTO_ROUND | {"data_type": "mx_int"}, "mx_int"),
        (_AUTO_ROUND | {"extra_config": {"a": {"data_type": "nv_fp"}}}, "nv_fp"),
        (_AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_other_schemes_are_refused_by_name(sample, out, settings, words):
    change_json(sample / "config.json", quantization_config=settings)
    assert_refused(cli("convert", sample, out), words)


def test_fp8_without_its_scale_is_never_just_cast(llama, out):
    fp8 = oracles.library("torch").float8_e4m3fn
    requantize(llama, {"quant_method": "fp8"}, lambda weight: ({"weight": weight.to(fp8)}, None))
    assert_refused(cli("convert", llama, out), "F8_E4M3")
