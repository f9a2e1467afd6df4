"""Tiny random models saved by transformers, one for each family and each kind of RoPE."""

from tests.support.oracles import library
from tests.support.tokenizers_ import save_byte_level, save_sentencepiece

# Eight heads of 32 on two KV heads, and an unusual base: each wrong choice changes the logits.
COMMON = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SHORT, _LONG = [1 + i / 16 for i in range(16)], [2.0 + i for i in range(16)]
_ORIGINAL = {"original_max_position_embeddings": 32}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
_QWEN35 = {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "rope_parameters": {
        "rope_theta": 5e5,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "vocab_size_per_layer_input": 512,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_ROUTED = _EXPERTS | {
    "n_routed_experts": 4,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_GROUPED = _ROUTED | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
_LATENT = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
}
_GRANITE_MOE = _GRANITE | {"num_local_experts": 4, "intermediate_size": 256}
_MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
_NEMOTRON = {
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_SLIDING_THEN_FULL = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e5, **settings}}


CASES = {
    "llama": ("llama", rope()),
    "llama-tied-mqa": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-biases-head-dim": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "num_key_value_heads": 8},
    ),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", factor=8.0, **_ORIGINAL)),
    "llama-yarn-attention": ("llama", rope("yarn", factor=8.0, attention_factor=1.5, **_ORIGINAL)),
    "llama-llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "llama-longrope": (
        "llama",
        rope("longrope", factor=8.0, short_factor=_SHORT, long_factor=_LONG, **_ORIGINAL),
    ),
    "llama-dynamic": ("llama", rope("dynamic", factor=2.0)),
    "mistral": ("mistral", {"sliding_window": 128}),
    "mixtral": ("mixtral", {"num_local_experts": 8, "intermediate_size": 256}),
    "ministral3": (
        "ministral3",
        {"head_dim": 32}
        | rope(
            "yarn",
            factor=8.0,
            mscale=1.0,
            mscale_all_dim=1.0,
            llama_4_scaling_beta=0.3,
            beta_fast=8.0,
            **_ORIGINAL,
        ),
    ),
    "qwen2": ("qwen2", rope()),
    "qwen3": ("qwen3", {"head_dim": 64} | rope("yarn", factor=4.0, **_ORIGINAL)),
    "qwen3-moe": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
            "norm_topk_prob": True,
        },
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN35),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _QWEN35
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
            "shared_expert_intermediate_size": 256,
        },
    ),
    "gemma": ("gemma", {"head_dim": 64}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 3,
            "sliding_window_pattern": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 64,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 9.0,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 256,
        },
    ),
    "phi3": ("phi3", {}),
    "phi3-longrope-partial": (
        "phi3",
        _ORIGINAL
        | rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=_SHORT[:12],
            long_factor=_LONG[:12],
            **_ORIGINAL,
        ),
    ),
    "granite": ("granite", _GRANITE),
    "granite-moe": ("granitemoe", _GRANITE_MOE),
    "granite-shared": ("granitemoeshared", _GRANITE_MOE | {"shared_intermediate_size": 512}),
    "granite-hybrid": (
        "granitemoehybrid",
        _GRANITE_MOE
        | _MAMBA
        | {"shared_intermediate_size": 512, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gpt2": ("gpt2", {"n_inner": 512}),
    "gpt-oss": (
        "gpt_oss",
        {
            "head_dim": 32,
            "sliding_window": 8,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 256,
        }
        | rope("yarn", factor=8.0, **_ORIGINAL),
    ),
    "olmo2": ("olmo2", {"tie_word_embeddings": True}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": {"rope_type": "yarn", "factor": 8.0, **_ORIGINAL},
        },
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "ministral": ("ministral", _SLIDING_THEN_FULL | {"sliding_window": 128, "head_dim": 64}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "intermediate_size": 300}),
    "lfm2-moe": (
        "lfm2_moe",
        _EXPERTS
        | {
            "layer_types": ["conv", "full_attention"],
            "num_experts": 4,
            "num_dense_layers": 1,
            "routed_scaling_factor": 2.0,
        },
    ),
    "lfm3": (
        "lfm3",
        {
            "num_hidden_layers": 3,
            "head_dim": 64,
            "sliding_window": 8,
            "layer_types": ["conv", "sliding_attention", "full_attention"],
        },
    ),
    "qwen3-next": (
        "qwen3_next",
        _QWEN35
        | _EXPERTS
        | rope(partial_rotary_factor=0.25)
        | {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "num_experts": 4,
            "shared_expert_intermediate_size": 256,
        },
    ),
    "nemotron-h": (
        "nemotron_h",
        _NEMOTRON
        | {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "mlp_bias": True},
    ),
    "nemotron-h-moe": (
        "nemotron_h",
        _NEMOTRON
        | _GROUPED
        | {
            "layers_block_type": ["linear_attention", "full_attention", "moe"],
            "moe_shared_expert_intermediate_size": 512,
            "moe_latent_size": 128,
        },
    ),
    "glm4": ("glm4", {"head_dim": 64} | rope(partial_rotary_factor=0.5)),
    "glm4-moe": (
        "glm4_moe",
        _GROUPED
        | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True, "norm_topk_prob": False},
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        _ROUTED | _LATENT | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _GROUPED
        | _LATENT
        | {"q_lora_rank": 256}
        | rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.7, **_ORIGINAL),
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256, "head_dim": 64}
        | rope(partial_rotary_factor=0.5),
    ),
    "cohere2": ("cohere2", _SLIDING_THEN_FULL | {"logit_scale": 0.5} | rope()),
    "falcon-h1": (
        "falcon_h1",
        _MAMBA
        | {
            "mamba_d_ssm": 256,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "tie_word_embeddings": True,
            # Powers of two, so that folding them into BF16 weights can be undone.
            "embedding_multiplier": 4.0,
            "lm_head_multiplier": 0.5,
            "key_multiplier": 0.25,
            "attention_in_multiplier": 2.0,
            "attention_out_multiplier": 0.5,
            "ssm_in_multiplier": 2.0,
            "ssm_out_multiplier": 0.25,
            "mlp_multipliers": [0.5, 2.0],
            "ssm_multipliers": [0.5, 0.25, 2.0, 1.0, 0.125],
        },
    ),
    "exaone4": (
        "exaone4",
        {"sliding_window": None, "layer_types": ["full_attention"] * 2}
        | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "muse-glimmer": (
        "muse_glimmer_text",
        _SLIDING_THEN_FULL
        | {
            "head_dim": 64,
            "final_logit_softcapping": 3.0,
            "output_multiplier": 1.5,
            "qk_scale_factor": 1.4,
        },
    ),
    "gpt-neox": ("gpt_neox", rope(partial_rotary_factor=0.5)),
}

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WRAPPED = {
    "gemma3-wrapped": ("gemma3", "gemma3", _VISION | {"image_size": 32, "patch_size": 16}),
    "gemma4-wrapped": ("gemma4", "gemma4", None),
    "mistral3-wrapped": (
        "mistral3",
        "ministral3",
        _VISION | {"model_type": "pixtral", "head_dim": 8},
    ),
    "qwen3.5-wrapped": (
        "qwen3_5",
        "qwen3.5",
        {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 256,
        },
    ),
}
USES_GELU = ("gemma", "gpt2", "gpt-neox")
STORED_BUFFERS = ("layer_scalar", "e_score_correction_bias", "expert_bias")


def make_config(case, **changes):
    import copy

    transformers = library("transformers")
    if case in WRAPPED:
        model_type, inner, vision = WRAPPED[case]
        text = make_config(inner).to_dict()
        return transformers.AutoConfig.for_model(
            model_type,
            text_config=text,
            vision_config=vision,
            tie_word_embeddings=text["tie_word_embeddings"],
        )
    model_type, settings = CASES[case]
    values = copy.deepcopy(COMMON | settings | changes)
    if model_type == "gpt2":
        del values["num_key_value_heads"], values["intermediate_size"]
    if model_type == "muse_glimmer_text":  # Only its multimodal type has a head.
        vision = _VISION | {"num_hidden_layers": 0, "pos_emb_height": 2, "pos_emb_width": 2}
        sizes = {"out_hidden_size": 64, "projector_hidden_size": 16}
        return transformers.MuseGlimmerConfig(text_config=values, vision_config=vision, **sizes)
    return transformers.AutoConfig.for_model(model_type, **values)


def randomize(model, seed=0):
    """Weights large enough for sharp attention, and norms and biases far from their defaults."""
    torch = library("torch")
    generator = torch.Generator().manual_seed(seed)
    scalars = [(name, b) for name, b in model.named_buffers() if name.endswith(STORED_BUFFERS)]
    with torch.no_grad():
        for name, parameter in [*model.named_parameters(), *scalars]:
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.add_(0.25 * noise)
            else:
                parameter.copy_(noise * (0.4 if parameter.shape[1] == 1 else 0.07))
    return model


def save_model(folder, case, dtype="float32", save=None, **changes):
    torch, transformers = library("torch"), library("transformers")
    config = make_config(case, **changes)
    loader = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "text_config")
        else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = randomize(loader.from_config(config))
    model.to(getattr(torch, dtype)).save_pretrained(folder, **(save or {}))
    if case.startswith(("gemma", "mistral", "mixtral", "phi3")) and case != "mistral3-wrapped":
        save_sentencepiece(folder, prefix=not case.startswith("gemma"), with_json=True)
    else:
        save_byte_level(
            folder,
            "qwen35" if "3.5" in case else "qwen2" if "qwen" in case else "llama-bpe",
            bos=case.startswith("llama"),
        )
    return folder
