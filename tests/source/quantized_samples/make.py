"""Writes the folders beside this file, with libraries that are too heavy for the test suite.

    python tests/source/quantized_samples/make.py [auto-round] [modelopt] [gptqmodel]

They were made with auto-round 0.16.1, nvidia-modelopt 0.49.0 and gptqmodel 7.7.0. Each folder's
expected/products.safetensors has what the library's own layers make of one input.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
SAMPLE = HERE.parents[2] / "samples" / "mini-llama"
KEPT = ("config.json", "model.safetensors", "hf_quant_config.json", "quantize_config.json")
PROBE = torch.randn(192, generator=torch.Generator().manual_seed(1)).half().float()


def tiny_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.1,
        architectures=["LlamaForCausalLM"],
    )
    return transformers.LlamaForCausalLM(config).half().eval()


def projections(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def keep(name, folder, weights):
    """`weights` are (outputs, inputs), as the library reads them back."""
    target = HERE / name
    shutil.rmtree(target, ignore_errors=True)
    (target / "expected").mkdir(parents=True)
    for path in (path for path in Path(folder).iterdir() if path.name in KEPT):
        shutil.copyfile(path, target / path.name)
    products = {n: w.detach().float() @ PROBE[: w.shape[1]] for n, w in weights.items()}
    save_file(products | {"probe": PROBE}, target / "expected" / "products.safetensors")


def auto_round(work):
    from auto_round import AutoRound
    from auto_round.export.export_to_autoround.export import (
        dynamic_import_quant_linear_for_packing as layer_for,
    )
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    mixed = {
        "model.layers.0.self_attn.q_proj": {"bits": 2},
        "model.layers.0.self_attn.k_proj": {"bits": 3},
        "model.layers.0.self_attn.v_proj": {"bits": 8},
        "model.layers.0.mlp.up_proj": {"bits": 5},
        "model.layers.0.mlp.down_proj": {"group_size": 64},
    }
    mixed = {name: own | {"data_type": "int"} for name, own in mixed.items()}
    kinds = {
        "symmetric": {"sym": True, "layer_config": mixed},
        "asymmetric": {"sym": False, "layer_config": mixed},
        "awq": {"sym": False},
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(SAMPLE)
    for kind, options in kinds.items():
        tuner = AutoRound(
            tiny_model(), tokenizer, bits=4, group_size=32, iters=0, disable_opt_rtn=True, **options
        )
        tuner.quantize_and_save(str(work / kind), format="auto_round")
        folder = next((work / kind).rglob("config.json")).parent
        form = json.loads((folder / "config.json").read_text())["quantization_config"]
        stored = load_file(folder / "model.safetensors")
        weights = {}
        for name, linear in projections(tiny_model()).items():
            parts = {part: stored[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")}
            if kind == "awq":
                weights[name] = dequantize_gemm(*parts.values(), 4, 32).T
                continue
            own = form | mixed.get(name, {})
            scheme = own["bits"], own["group_size"]
            layer = layer_for(form["packing_format"], *scheme, own["sym"])(
                *scheme, linear.in_features, linear.out_features, False, weight_dtype=torch.float16
            )
            layer.load_state_dict(parts)
            weights[name] = layer(torch.eye(linear.in_features, dtype=torch.float16)).T
        keep(f"autoround-{kind}", folder, weights)


def modelopt(work):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def read_back(stored, name):
        codes = stored[f"{name}.weight"]
        scale = stored[f"{name}.weight_scale"]
        if codes.dtype != torch.uint8:
            return from_quantized_weight(codes, scale, "fp8", torch.float32)
        tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        outer = stored[f"{name}.weight_scale_2"]
        return tensor.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})

    for kind, config in (("nvfp4", mtq.NVFP4_DEFAULT_CFG), ("fp8", mtq.FP8_DEFAULT_CFG)):
        model = mtq.quantize(tiny_model(), config, lambda model: model(torch.arange(32)[None]))
        for name, module in model.named_modules():
            if name.endswith("_quantizer"):
                module._if_quant = False  # Exporting runs the model, and rounding needs a GPU.
        export_hf_checkpoint(model, export_dir=work / kind)
        stored = load_file(work / kind / "model.safetensors")
        keep(f"modelopt-{kind}", work / kind, {n: read_back(stored, n) for n in projections(model)})


def gptqmodel(work):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for form, bits in ((FORMAT.GPTQ_V2, 4), (FORMAT.GPTQ, 4), (FORMAT.GPTQ, 3)):
        config = QuantizeConfig(
            bits=bits, group_size=32, sym=False, desc_act=True, format=form, offload_to_disk=False
        )
        model = tiny_model()
        weights = {}
        for name, linear in projections(model).items():
            linear.weight.data[::3].abs_()  # These rows get a zero of 0.
            solver = GPTQ(linear, config)
            solver.quantizer.configure(perchannel=True)
            solver.add_batch(torch.randn(1, 512, linear.in_features), None)
            linear.weight.data, scales, zeros, groups, *_ = solver.quantize()
            layer = TorchLinear(
                bits=bits,
                group_size=32,
                sym=False,
                desc_act=True,
                in_features=linear.in_features,
                out_features=linear.out_features,
                register_buffers=True,
            )
            layer.pack_original(linear, scales, zeros, groups)
            layer.post_init()
            weights[name] = layer.dequantize_weight().T.clone()
            if form == FORMAT.GPTQ:
                convert_gptq_v2_to_v1_format_module(layer, config)
            model.set_submodule(name, layer)
        model.save_pretrained(work)
        settings = json.loads((work / "config.json").read_text())
        settings["quantization_config"] = config.to_dict()
        (work / "config.json").write_text(json.dumps(settings, indent=2))
        keep(f"gptqmodel-{form.value}-{bits}", work, weights)


MAKERS = {"auto-round": auto_round, "modelopt": modelopt, "gptqmodel": gptqmodel}

if __name__ == "__main__":
    for library in sys.argv[1:] or MAKERS:
        with tempfile.TemporaryDirectory() as temporary:
            MAKERS[library](Path(temporary))
