"""Merged adapters, run in llama.cpp and judged by PEFT's unmerged forward pass."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

import ggtools
from tests.support import oracles
from tests.support.files import assert_refused, change_json, change_weights, cli
from tests.support.logits import TEXT, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_TIED = "llama-tied-mqa"
_LINEAR = {"target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"]}
_ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
_EXPERTS = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.down_proj", "experts.gate_up_proj"],
}
ADAPTERS = {
    "plain": ("llama", _LINEAR),
    "rsLoRA": ("llama", _LINEAR | {"use_rslora": True}),
    "DoRA": ("llama", _LINEAR | {"use_dora": True}),
    "patterns": (
        "llama",
        _LINEAR
        | {
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3, "^model.layers.0.mlp.down_proj": 20},
        },
    ),
    "modules_to_save": (
        "llama",
        _LINEAR | {"modules_to_save": ["lm_head", "post_attention_layernorm"]},
    ),
    "embeddings": ("llama", _ENDS),
    "DoRA embeddings": ("llama", _ENDS | {"use_dora": True}),
    "biases": ("llama-biases-head-dim", _LINEAR | {"bias": "lora_only", "lora_bias": True}),
    "added tokens": ("llama", _LINEAR | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "added tokens, trained alone": (
        "llama-tied-mqa",
        _LINEAR | {"trainable_token_indices": [512, 513, 70]},
    ),
    "added tokens, adapted": ("llama", _ENDS),
    "tied, embedding adapted": ("llama-tied-mqa", {"target_modules": ["embed_tokens"]}),
    "tied, both ends adapted": ("llama-tied-mqa", _ENDS),
    "tied, head saved": ("llama-tied-mqa", _LINEAR | {"modules_to_save": ["lm_head"]}),
    "tied, embedding saved": ("llama-tied-mqa", _LINEAR | {"modules_to_save": ["embed_tokens"]}),
    "tied, kept tied": (
        "llama-tied-mqa",
        _LINEAR | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied, head adapted": (_TIED, {"target_modules": ["lm_head"]}),
    "tied, DoRA on both ends": (_TIED, _ENDS | {"use_dora": True}),
    "tied, both ends saved": (_TIED, _LINEAR | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tied, embedding saved and head adapted": (
        _TIED,
        {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]},
    ),
    "tied, head saved and embedding adapted": (
        _TIED,
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    ),
    "tied, adapted and kept tied": (
        _TIED,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tied, head saved and kept tied": (
        _TIED,
        _LINEAR | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    ),
    "tied, the head's tokens": (_TIED, _LINEAR | {"trainable_token_indices": {"lm_head": [70]}}),
    "tied, other tokens at each end": (
        _TIED,
        _LINEAR | {"trainable_token_indices": {"embed_tokens": [0, 70], "lm_head": [71, 72]}},
    ),
    "tied, tokens and head adapted": (
        _TIED,
        {"target_modules": ["lm_head"], "trainable_token_indices": [0, 70]},
    ),
    "added tokens, only resized and kept tied": (_TIED, _LINEAR),
    "added tokens, tied and embedding adapted": (_TIED, {"target_modules": ["embed_tokens"]}),
    "added tokens, tied and head saved": (_TIED, _LINEAR | {"modules_to_save": ["lm_head"]}),
    "added tokens, tied and embedding saved": (
        _TIED,
        _LINEAR | {"modules_to_save": ["embed_tokens"]},
    ),
    "scaled embedding": ("gemma3", {"target_modules": ["embed_tokens"]}),
    "scaled embedding, DoRA": ("gemma3-wrapped", _ENDS | {"use_dora": True}),
    "scaled embeddings of Gemma 4": (
        "gemma4",
        {"target_modules": ["embed_tokens", "embed_tokens_per_layer"]},
    ),
    "Gemma 2, kept tied": ("gemma2", _ENDS | {"ensure_weight_tying": True}),
    "Gemma 2, tokens kept tied": ("gemma2", _LINEAR | {"trainable_token_indices": [0, 1, 70]}),
    "GPT-2's embedding": ("gpt2", {"target_modules": ["wte"]}),
    "Phi-3's head": ("phi3", {"target_modules": ["lm_head", "qkv_proj"]}),
    **{
        f"initialised by {name}": ("llama", _LINEAR | {"init_lora_weights": name})
        for name in ("gaussian", "orthogonal", "mica", "nora", False)
    },
    "Conv1D": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "experts": ("qwen3-moe", {"target_modules": ["q_proj", "o_proj"]}),
    **{
        f"experts of {case}": (case, _EXPERTS)
        for case in ("qwen3-moe", "mixtral", "qwen3.5-moe", "gpt-oss", "gemma4-moe")
    },
    "experts by all-linear": ("qwen3-moe", {"target_modules": "all-linear"}),
    "experts' down alone, rsLoRA": (
        "mixtral",
        {"target_modules": [], "target_parameters": ["experts.down_proj"], "use_rslora": True},
    ),
    "a router's pattern": (
        "qwen3-moe",
        {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 20}},
    ),
    "wrapped": ("gemma3-wrapped", _LINEAR),
}


def train(base, folder, settings, new_tokens=(), step=0.05):
    """Save a random adapter, and return the model as it was trained."""
    torch, peft = oracles.library("torch"), oracles.library("peft")
    torch.manual_seed(0)
    model = oracles.load_in_transformers(base)
    if new_tokens:
        model.resize_token_embeddings(512 + len(new_tokens))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(step * torch.randn(parameter.shape))
    model.save_pretrained(folder)
    if new_tokens:
        tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_bytes(
            (base / "tokenizer_config.json").read_bytes()
        )
    return model


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_adapter_gives_pefts_logits_in_llama_cpp(tiny, tmp_path, out, kind):
    (case, settings), adapter = ADAPTERS[kind], tmp_path / "adapter"
    new_tokens = ("<a>", "<b>") if kind.startswith("added") else ()
    trained = train(tiny(case), adapter, settings, new_tokens)
    assert cli("convert", tiny(case), out, "--lora", adapter).status == 0
    ids, logits = oracles.llama_logits(out, TEXT + "<b>")
    assert (513 in ids) == bool(new_tokens)
    assert_close(
        logits, oracles.transformers_logits(trained, ids), 2e-2 if case.startswith("g") else 1e-3
    )
    if "kept tied" in kind:
        assert "output.weight" not in oracles.tensor_types(out)
    assert cli("verify", tiny(case), out, "--lora", adapter).status == 0
    assert not ggtools.verify(tiny(case), out).ok


@pytest.mark.parametrize(("case", "version"), [("mixtral", "0.18.1"), ("gpt-oss", "0.19.0")])
def test_square_experts_are_read_as_their_version_of_peft_wrote_them(
    tiny, tmp_path, out, case, version
):
    """Those versions gave A the outputs and B the inputs, in these families."""
    settings = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    train(tiny(case), adapter := tmp_path / "adapter", settings)
    ggtools.convert(tiny(case), out, lora=adapter)
    files = oracles.library("safetensors.numpy")
    tensors = files.load_file(adapter / "adapter_model.safetensors")
    for a_name in [name for name in tensors if "lora_A" in name]:
        b_name = a_name.replace("lora_A", "lora_B")
        a = tensors[a_name].reshape(-1, 4, 256)
        b = tensors[b_name].reshape(256, 4, -1)
        tensors[a_name] = b.transpose(2, 1, 0).reshape(-1, 256).copy()
        tensors[b_name] = a.transpose(2, 1, 0).reshape(256, -1).copy()
    files.save_file(tensors, adapter / "adapter_model.safetensors")
    assert not ggtools.verify(tiny(case), out, lora=adapter).ok
    change_json(adapter / "adapter_config.json", peft_version=version)
    assert ggtools.verify(tiny(case), out, lora=adapter).ok
    change_json(adapter / "adapter_config.json", peft_version="0.18.2.dev0")
    assert_refused(cli("verify", tiny(case), out, "--lora", adapter), "peft_version")


def test_an_update_of_mxfp4_experts_is_not_rounded_away(tiny, tmp_path, out):
    def pack(tensors):
        random = np.random.default_rng(0)
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = random.integers(256, size=(*blocks, 16), dtype="u1")
            tensors[f"{name}_scales"] = np.full(blocks, 121, "u1")

    change_weights(base := shutil.copytree(tiny("gpt-oss"), tmp_path / "mxfp4"), pack)
    change_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    train(tiny("gpt-oss"), adapter := tmp_path / "adapter", _EXPERTS)
    for quant, expected in ((None, "BF16"), ("q8_0", "Q8_0")):
        ggtools.convert(base, out, quant, lora=adapter, verify=True, force=True)
        assert oracles.tensor_types(out)["blk.1.ffn_up_exps.weight"] == expected
    assert ggtools.convert(base, out, lora=adapter, adapter=True, verify=True, force=True).files


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, out):
    train(tiny("llama"), adapter := tmp_path / "adapter", _LINEAR)
    assert_refused(
        cli("convert", tiny("llama-tied-mqa"), out, "--lora", adapter), "k_proj", "base model"
    )
    assert_refused(cli("convert", tiny("gpt2"), out, "--lora", adapter), "matches no weight")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "incomplete"),
        ({"use_dora": True, "lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"init_lora_weights": "astra"}, "init_lora_weights"),
        ({"init_lora_weights": "invented"}, "init_lora_weights"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"kasa_config": {"beta": 1e-4}}, "kasa_config"),
        ({"use_invented": True}, "use_invented"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"lora_alpha": 0}, "changes nothing"),
    ],
)
def test_settings_that_a_merge_cannot_honour_are_refused(tiny, tmp_path, out, settings, words):
    train(tiny("llama"), adapter := tmp_path / "adapter", _LINEAR)
    change_json(adapter / "adapter_config.json", **settings)
    assert_refused(cli("convert", tiny("llama"), out, "--lora", adapter), words)


def test_an_unknown_setting_is_noted(tiny, tmp_path, out):
    train(tiny("llama"), adapter := tmp_path / "adapter", _LINEAR)
    assert "unknown" not in cli("convert", tiny("llama"), out, "--lora", adapter).err
    change_json(adapter / "adapter_config.json", invented=3, use_invented=False)
    notes = ggtools.convert(tiny("llama"), out, lora=adapter, force=True).notes
    assert any(note.endswith("not applied: invented") for note in notes)


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("gemma", {"target_modules": ["lm_head"]}, "ensure_weight_tying"),
        ("gemma2", _LINEAR | {"modules_to_save": ["embed_tokens"]}, "ensure_weight_tying"),
        ("llama", _LINEAR | {"lora_bias": True}, "a bias that the base model lacks"),
        ("gemma3-wrapped", {"target_modules": ["fc1"]}, "changes nothing"),
    ],
)
def test_an_adapter_that_llama_cpp_cannot_express_is_refused(
    tiny, tmp_path, out, case, settings, words
):
    train(tiny(case), adapter := tmp_path / "adapter", settings)
    assert_refused(cli("convert", tiny(case), out, "--lora", adapter), "the adapter", words)


def test_an_embedding_that_older_peft_scaled_differently_is_refused(tiny, tmp_path, out):
    train(tiny("gemma3"), adapter := tmp_path / "adapter", _ENDS)
    change_json(adapter / "adapter_config.json", lambda values: values.pop("peft_version"))
    assert_refused(cli("convert", tiny("gemma3"), out, "--lora", adapter), "before 0.18")


@pytest.mark.parametrize(
    "settings",
    [
        _LINEAR,
        _ENDS,
        _ENDS | {"use_dora": True},
        _LINEAR | {"init_lora_weights": "orthogonal"},
        _LINEAR | {"modules_to_save": ["lm_head", "norm"]},
        _LINEAR | {"trainable_token_indices": [70]},
    ],
)
def test_an_untrained_adapter_is_refused(tiny, tmp_path, out, settings):
    train(tiny(_TIED), adapter := tmp_path / "adapter", settings, step=0)
    assert_refused(cli("convert", tiny(_TIED), out, "--lora", adapter), "changes nothing")


def test_an_empty_or_half_fetched_adapter_is_refused(tiny, tmp_path, out):
    train(tiny("llama"), adapter := tmp_path / "adapter", _LINEAR)
    weights = adapter / "adapter_model.safetensors"
    np.memmap(weights, mode="r+")[weights.stat().st_size // 2 :] = 0
    assert_refused(cli("convert", tiny("llama"), out, "--lora", adapter), "zeros", weights.name)
    oracles.library("safetensors.numpy").save_file({}, weights)
    assert_refused(cli("convert", tiny("llama"), out, "--lora", adapter), "has no tensors")
