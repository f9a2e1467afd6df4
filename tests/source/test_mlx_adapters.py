"""mlx-lm's adapters. Each is a PEFT adapter in mlx-lm's layout, so PEFT's logits judge it."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggtools
from tests.source.test_lora import train
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.support.logits import assert_close, our_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = list(range(3, 40, 2))
_ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
_EXPERTS = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


def _stacks(module, a, b, case):
    """PEFT's update of fused experts, as those of LoRASwitchLinear."""
    a = a.reshape(-1, 4, a.shape[1])
    b = b.reshape(len(b), 4, -1).transpose(2, 0, 1)
    stem = {"gpt-oss": "experts", "gemma4-moe": "experts.switch_glu"}.get(case, "switch_mlp")
    name = re.sub(r"experts(\.base_layer)?$", stem, module)
    if "base_layer" not in module:
        return {f"{name}.down_proj": (a, b)}
    gate, up = (b[:, ::2], b[:, 1::2]) if case == "gpt-oss" else np.split(b, 2, axis=1)
    return {f"{name}.gate_proj": (a, gate), f"{name}.up_proj": (2 * a, up / 2)}


def as_mlx(adapter, folder, base, case):
    stored = load_file(adapter / "adapter_model.safetensors")
    stored = {name.removeprefix("base_model.model."): each for name, each in stored.items()}
    tensors = {}
    for module in [name.partition(".lora_A")[0] for name in stored if ".lora_A" in name]:
        a = stored[f"{module}.lora_A.weight"]
        b = stored[f"{module}.lora_B.weight"]
        pairs = _stacks(module, a, b, case) if ".experts" in module else {module: (a.T, b.T)}
        for name, (first, second) in pairs.items():
            tensors |= {f"{name}.lora_a": first.copy(), f"{name}.lora_b": second.copy()}
        if f"{module}.lora_magnitude_vector" in stored:
            tensors[f"{module}.m"] = stored[f"{module}.lora_magnitude_vector"]
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    change_json(
        folder / "adapter_config.json",
        model=str(base),
        fine_tune_type="dora" if any(name.endswith(".m") for name in tensors) else "lora",
        lora_parameters={"rank": 4, "scale": 2.0, "dropout": 0.0},
    )
    return folder


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", _ATTENTION),
        ("llama", _ATTENTION | {"use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        *((case, _EXPERTS) for case in ("qwen3-moe", "mixtral", "gpt-oss", "gemma4-moe")),
    ],
)
def test_a_merged_adapter_gives_the_trained_logits(tiny, tmp_path, out, case, settings):
    trained = train(tiny(case), tmp_path / "peft", settings)
    ggtools.convert(as_mlx(tmp_path / "peft", tmp_path / "mlx", tiny(case), case), out)
    limit = 2e-2 if case.startswith("g") else 1e-3
    assert_close(our_logits(out, IDS), oracles.transformers_logits(trained, IDS), limit)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fine_tune_type": "full"}, "fine_tune_type"),
        ({"fine_tune_type": "dora"}, "incomplete"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "scale"),
        ({"lora_parameters": {"rank": 4, "scale": 0}}, "changes nothing"),
    ],
)
def test_what_cannot_be_merged_is_refused(tiny, tmp_path, out, settings, words):
    train(tiny("llama"), tmp_path / "peft", _ATTENTION)
    adapter = as_mlx(tmp_path / "peft", tmp_path / "mlx", tiny("llama"), "llama")
    assert_refused(cli("convert", tiny("llama-tied-mqa"), out, "--lora", adapter), "base model")
    change_json(adapter / "adapter_config.json", **settings)
    assert_refused(cli("convert", adapter, out), words)


def test_an_adapter_for_weights_with_folded_multipliers_is_refused(tiny, tmp_path, out):
    base = tiny("falcon-h1")
    train(base, tmp_path / "peft", _ATTENTION)
    as_mlx(tmp_path / "peft", tmp_path / "mlx", base, "falcon-h1")
    assert_refused(cli("convert", base, out, "--lora", tmp_path / "mlx"), "mlx_lm.fuse")
