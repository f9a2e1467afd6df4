"""Merged adapters, judged by PEFT's own merge and run in llama.cpp."""

import pytest
from tokenizers import Tokenizer

import ggtools
from tests.support import oracles
from tests.support.files import assert_refused, change_json, cli
from tests.test_families import TEXT, assert_close

_LINEAR = {"target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"]}
_ENDS = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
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
    "Conv1D": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "experts": ("qwen3-moe", {"target_modules": ["q_proj", "o_proj"]}),
    "wrapped": ("gemma3-wrapped", _LINEAR),
}


def train(base, folder, settings, new_tokens=()):
    """Save a random adapter, and return the model that PEFT merges it into."""
    torch, peft = oracles.library("torch"), oracles.library("peft")
    torch.manual_seed(0)
    model = oracles.load_in_transformers(base)
    if new_tokens:
        model.resize_token_embeddings(512 + len(new_tokens))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn(parameter.shape))
    model.save_pretrained(folder)
    if new_tokens:
        tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_bytes(
            (base / "tokenizer_config.json").read_bytes()
        )
    return model.merge_and_unload()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_adapter_gives_pefts_logits_in_llama_cpp(tiny, tmp_path, out, kind):
    (case, settings), adapter = ADAPTERS[kind], tmp_path / "adapter"
    new_tokens = ("<a>", "<b>") if kind.startswith("added") else ()
    merged = train(tiny(case), adapter, settings, new_tokens)
    assert cli("convert", tiny(case), out, "--lora", adapter).status == 0
    ids, logits = oracles.llama_logits(out, TEXT + "<b>")
    assert (513 in ids) == bool(new_tokens)
    assert_close(
        logits, oracles.transformers_logits(merged, ids), 2e-2 if case.startswith("g") else 1e-3
    )
    assert cli("verify", tiny(case), out, "--lora", adapter).status == 0
    assert not ggtools.verify(tiny(case), out).ok


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, out):
    train(tiny("llama"), adapter := tmp_path / "adapter", _LINEAR)
    assert_refused(
        cli("convert", tiny("llama-tied-mqa"), out, "--lora", adapter), "k_proj", "base model"
    )
    assert_refused(cli("convert", tiny("gpt2"), out, "--lora", adapter), "matches no weight")
    for key, value in (
        ("use_dora", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 1]]),
        ("peft_type", "IA3"),
    ):
        change_json(adapter / "adapter_config.json", **{key: value})
        assert_refused(
            cli("convert", tiny("llama"), out, "--lora", adapter),
            "incomplete" if key == "use_dora" else key,
        )
