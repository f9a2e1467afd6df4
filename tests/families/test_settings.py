"""Settings that the usual cases lack, released spellings, and what llama.cpp cannot express."""

import shutil

import numpy as np
import pytest

import ggtools
from tests.support import oracles
from tests.support.families import USES_GELU, rope, save_model
from tests.support.files import assert_refused, change_json, change_weights, cli
from tests.support.logits import TEXT, assert_close, assert_noted_if_recent, our_logits

_KINDS = {"S": "sliding_attention", "F": "full_attention", "L": "linear_attention"}
_NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def layers(letters):
    return {"num_hidden_layers": len(letters), "layer_types": [_KINDS[each] for each in letters]}


def yarn(**settings):
    return rope("yarn", factor=8.0, original_max_position_embeddings=32, **settings)


VARIANTS = {
    **{f"{c} pruned": (c, layers("FSS")) for c in ("gemma2", "gemma3", "gpt-oss", "olmo3")},
    **{f"{c} unwindowed": (c, layers("FF")) for c in ("gemma2", "gemma3", "gpt-oss", "olmo3")},
    **{f"{c} pruned": (c, layers("FLL")) for c in ("qwen3.5", "qwen3-next")},
    "cohere2 pruned": ("cohere2", layers("FSS")),
    "gemma3 with another query scale": ("gemma3", {"query_pre_attn_scalar": 21}),
    "exaone4 32B": ("exaone4", _NARROW | layers("SSSF" * 16) | {"sliding_window": 8}),
    "exaone4 deep, without a window": ("exaone4", _NARROW | layers("F" * 64)),
    "granite dense hybrid": (
        "granite-hybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False},
    ),
    "granite micro": ("granite-hybrid", layers("FF") | {"num_local_experts": 0}),
    "gpt-neox in sequence": ("gpt-neox", {"use_parallel_residual": False, "attention_bias": False}),
    "lfm2 without a routing bias": (
        "lfm2-moe",
        {"use_expert_bias": False, "routed_scaling_factor": 1.7},
    ),
    "lfm3 with two norms": ("lfm3", {"use_sandwich_norm": False}),
    "nemotron at full width": ("nemotron-h-moe", {"moe_latent_size": None, "topk_group": 3}),
    "falcon without a norm": (
        "falcon-h1",
        {
            "mamba_rms_norm": False,
            "mlp_bias": True,
            "lm_head_multiplier": 4.0,
            "key_multiplier": 0.3,
        },
    ),
    "deepseek with plain yarn": ("deepseek-v3", yarn()),
    "deepseek with unequal mscales": ("deepseek-v3", yarn(mscale=1.3, mscale_all_dim=0.6)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_verify_and_export_agree_with_transformers(tmp_path, out, variant):
    case, settings = VARIANTS[variant]
    folder = save_model(tmp_path / "model", case, **settings)
    result = ggtools.convert(folder, out, "f32", verify=True)
    assert result.files[0].report.ok
    ids, logits = oracles.llama_logits(out, TEXT * 2)
    assert len(ids) > 64  # Past one run of Mamba's scan.
    expected = oracles.transformers_logits(folder, ids)
    assert_close(logits, expected, 2e-2 if case.startswith(USES_GELU) else 1e-3)
    assert_close(our_logits(folder, ids), expected, 1e-3)
    assert_noted_if_recent(result.notes, out)
    ggtools.export(out, back := tmp_path / "back")
    assert_close(oracles.transformers_logits(back, ids), expected, 1e-3)


def test_a_query_scale_that_nothing_makes_up_for_is_a_fault(tiny, tmp_path, out):
    ggtools.convert(tiny("gemma3"), out, "f32")
    change_json(
        (other := shutil.copytree(tiny("gemma3"), tmp_path / "m")) / "config.json",
        query_pre_attn_scalar=21,
    )
    assert "attention scale" in ggtools.verify(other, out).faults[0]


def test_an_epsilon_that_llama_cpp_lacks_is_a_limit_and_no_fault(tmp_path, out):
    folder = save_model(tmp_path / "model", "glm4-moe-lite", rms_norm_eps=0.1)
    result = ggtools.convert(folder, out, "f32", verify=True)
    report = result.files[0].report
    assert any("rms_norm_eps" in note for note in result.notes)
    assert report.ok
    assert "epsilon of 0.1" in report.limits[0]
    assert report.agreement.max_logit_difference > 0.01


_MAMBA_THEN_ATTENTION = ["mamba", "attention"]
RELEASED = {
    "lfm2": {
        "layer_types": None,
        "full_attn_idxs": [1],
        "intermediate_size": None,
        "block_ff_dim": 300,
        "tie_word_embeddings": None,
        "tie_embedding": True,
    },
    "lfm3": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.5,
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        }
    },
    "nemotron-h": {
        "layers_block_type": None,
        "hybrid_override_pattern": "M*-",
        "time_step_limit": [0.0, float("inf")],
    },
    "granite-hybrid": {"layer_types": _MAMBA_THEN_ATTENTION},
    "minimax-m2": {
        "rope_parameters": None,
        "partial_rotary_factor": None,
        "rope_theta": 5e5,
        "rotary_dim": 32,
    },
    "gpt-neox": {"rope_parameters": None, "rotary_emb_base": 500000, "rotary_pct": 0.5},
    "cohere2": {"layer_types": None, "sliding_window_pattern": 2},
    "qwen3-next": {"layer_types": None, "full_attention_interval": 2},
    "deepseek-v3": {"model_type": "kimi_k2", "scoring_func": "sigmoid", "head_dim": None},
}


def assert_same_model(first, second, tmp_path):
    files = [
        ggtools.convert(each, tmp_path / f"{n}.gguf").files[0].path
        for n, each in enumerate((first, second))
    ]
    difference = ggtools.diff(*files)
    assert all(key.name.startswith(("general.", "ggtools.")) for key in difference.metadata)
    assert not (difference.changed or difference.added or difference.removed)


@pytest.mark.parametrize("case", RELEASED)
def test_the_released_spelling_gives_the_same_file(tiny, tmp_path, case):
    def respell(config):
        config.update(RELEASED[case])
        for key in [key for key, value in RELEASED[case].items() if value is None]:
            del config[key]

    released = shutil.copytree(tiny(case), tmp_path / "released")
    change_json(released / "config.json", respell)
    assert_same_model(tiny(case), released, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        "lfm2-moe",
        "lfm3",
        "nemotron-h-moe",
        "granite-hybrid",
        "minimax-m2",
        "deepseek-v3",
        "gpt-neox",
    ],
)
def test_the_tensors_of_transformers_5_give_the_same_file(tiny, tmp_path, case):
    newer = save_model(tmp_path / "newer", case, save={"save_original_format": False})
    assert ggtools.open(newer).tensors.keys() != ggtools.open(tiny(case)).tensors.keys()
    assert_same_model(tiny(case), newer, tmp_path)
    assert ggtools.verify(newer, tmp_path / "0.gguf").ok


def test_a_draft_layer_after_the_last_is_left_out_but_no_other(tiny, tmp_path, out):
    folder = shutil.copytree(tiny("deepseek-v3"), tmp_path / "model")
    change_weights(
        folder, lambda t: t.update({"model.layers.2.eh_proj.weight": np.ones((4, 4), "f4")})
    )
    assert "left out: mtp" in ggtools.convert(folder, out).notes[0]
    change_json(folder / "config.json", num_nextn_predict_layers=0)
    assert_refused(cli("convert", folder, out, "--force"), "layers.2.eh_proj")


REFUSED = [
    ("lfm2", "conv_bias", True),
    ("lfm2-moe", "norm_topk_prob", False),
    ("lfm3", "use_attention_gate", False),
    ("qwen3-next", "mlp_only_layers", [0]),
    ("nemotron-h", "time_step_limit", [0.001, 100]),
    ("nemotron-h", "use_bias", True),
    ("nemotron-h-moe", "layers_block_type", ["moe", "mlp"]),
    ("deepseek-v3", "scoring_func", "softmax"),
    ("deepseek-v3", "n_group", 4),
    ("deepseek-v3", "attention_bias", True),
    ("glm4-moe-lite", "mlp_layer_types", ["sparse", "dense"]),
    ("granite-hybrid", "mamba_expand", 1),
    ("falcon-h1", "mamba_norm_before_gate", True),
    ("cohere2", "tie_word_embeddings", False),
    ("cohere2", "layer_types", ["full_attention"] * 2),
    ("exaone4", "sliding_window", 8),
    ("gpt-neox", "hidden_act", "relu"),
]


@pytest.mark.parametrize(("case", "key", "value"), REFUSED)
def test_what_llama_cpp_cannot_express_is_refused_by_name(tiny, tmp_path, out, case, key, value):
    folder = shutil.copytree(tiny(case), tmp_path / "model")
    change_json(folder / "config.json", **{key: value})
    assert_refused(cli("convert", folder, out), f"{key} is")
    assert not out.exists()


def test_an_unknown_family_gets_a_short_refusal_with_a_way_forward(sample, out):
    change_weights(sample, lambda tensors: tensors.update(extra=np.ones(4, "f4")))
    settings = {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
    change_json(sample / "config.json", model_type="t5", **settings)
    with pytest.raises(
        ggtools.GGToolsError, match=r"encoder-decoder model \(T5For.*convert_hf"
    ) as error:
        ggtools.convert(sample, out)
    assert len(str(error.value)) < 250


def test_betas_that_no_file_can_hold_stop_a_conversion_but_not_size(sample, out):
    """As in Kimi K2."""
    parameters = ggtools.size(sample).parameters
    change_json(sample / "config.json", **rope("yarn", factor=4, beta_fast=1))
    assert_refused(cli("convert", sample, out), "--yarn-beta-fast 1")
    result = ggtools.size(sample)
    assert result.parameters == parameters
    assert "--yarn-beta-fast 1" in result.notes[-1]
