"""What transformers assumes for each `model_type` when config.json leaves a key out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelType:
    architecture: str
    """The class that config.json names."""
    defaults: dict[str, Any]


def _decoder(architecture: str, sizes: tuple[int | None, ...], **differences: Any) -> ModelType:
    names = (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "max_position_embeddings",
    )  # fmt: skip
    common = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    }
    return ModelType(architecture, common | dict(zip(names, sizes, strict=True)) | differences)


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_QWEN35 = {
    "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip

MODEL_TYPES = {
    "llama": _decoder("LlamaForCausalLM", (32000, 4096, 11008, 32, 32, None, 2048)),
    "mistral": _decoder(
        "MistralForCausalLM", (32000, 4096, 14336, 32, 32, 8, 131072), sliding_window=4096
    ),
    "mixtral": _decoder(
        "MixtralForCausalLM", (32000, 4096, 14336, 32, 32, 8, 131072),
        rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2,
    ),
    "ministral3": _decoder(
        "Ministral3ForCausalLM", (131072, 4096, 14336, 34, 32, 8, 262144),
        head_dim=128, rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1,
        },
    ),
    "qwen2": _decoder("Qwen2ForCausalLM", (151936, 4096, 22016, 32, 32, 32, 32768), **_QWEN),
    "qwen3": _decoder(
        "Qwen3ForCausalLM", (151936, 4096, 22016, 32, 32, 32, 32768), **_QWEN, head_dim=128
    ),
    "qwen3_moe": _decoder(
        "Qwen3MoeForCausalLM", (151936, 2048, 6144, 24, 32, 4, 32768),
        use_sliding_window=False, sliding_window=4096, decoder_sparse_step=1,
        moe_intermediate_size=768, num_local_experts=128, num_experts_per_tok=8,
        norm_topk_prob=False,
    ),
    "qwen3_5_text": _decoder(
        "Qwen3_5ForCausalLM", (248320, 4096, 12288, 32, 16, 4, 32768), **_QWEN35
    ),
    "qwen3_5_moe_text": _decoder(
        "Qwen3_5MoeForCausalLM", (248320, 2048, None, 40, 16, 2, 32768), **_QWEN35,
        moe_intermediate_size=512, shared_expert_intermediate_size=512,
        num_local_experts=256, num_experts_per_tok=8,
    ),
    "gemma": _decoder("GemmaForCausalLM", (256000, 3072, 24576, 28, 16, 16, 8192), **_GEMMA),
    "gemma2": _decoder(
        "Gemma2ForCausalLM", (256000, 2304, 9216, 26, 8, 4, 8192), **_GEMMA2,
        final_logit_softcapping=30.0, attn_logit_softcapping=50.0,
    ),
    "gemma3_text": _decoder(
        "Gemma3ForCausalLM", (262208, 2304, 9216, 26, 8, 4, 131072), **_GEMMA2,
        rope_theta=1e6, rope_local_base_freq=1e4, sliding_window_pattern=6,
    ),
    "gemma4_text": _decoder(
        "Gemma4ForCausalLM", (262144, 2304, 9216, 30, 8, 4, 131072), **_GEMMA,
        sliding_window=512, global_head_dim=512, vocab_size_per_layer_input=262144,
        hidden_size_per_layer_input=256, num_kv_shared_layers=0,
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
            },
        },
    ),
    "phi3": _decoder(
        "Phi3ForCausalLM", (32064, 3072, 8192, 32, 32, None, 4096),
        rms_norm_eps=1e-5, original_max_position_embeddings=4096,
    ),
    "granite": _decoder(
        "GraniteForCausalLM", (32000, 4096, 11008, 32, 32, None, 2048),
        embedding_multiplier=1.0, logits_scaling=1.0, residual_multiplier=1.0,
        attention_multiplier=1.0,
    ),
    "olmo2": _decoder(
        "Olmo2ForCausalLM", (50304, 4096, 11008, 32, 32, None, 2048), rms_norm_eps=1e-5
    ),
    "smollm3": _decoder(
        "SmolLM3ForCausalLM", (128256, 2048, 11008, 36, 16, 4, 32768),
        rope_theta=2e6, tie_word_embeddings=True, no_rope_layer_interval=4,
        use_sliding_window=False,
    ),
    "gpt_oss": _decoder(
        "GptOssForCausalLM", (201088, 2880, 2880, 36, 64, 8, 131072),
        head_dim=64, rms_norm_eps=1e-5, rope_theta=1.5e5, sliding_window=128,
        attention_bias=True, num_local_experts=128, num_experts_per_tok=4,
        swiglu_alpha=1.702, swiglu_limit=7.0,
        rope_parameters={
            "rope_type": "yarn", "factor": 32.0, "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    ),
    "gpt2": _decoder(
        "GPT2LMHeadModel", (50257, 768, None, 12, 12, None, 1024),
        hidden_act="gelu_new", layer_norm_epsilon=1e-5, tie_word_embeddings=True,
        scale_attn_weights=True,
    ),
}  # fmt: skip

SPELLINGS: dict[str, dict[str, str]] = {
    "gpt2": {
        "hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions", "intermediate_size": "n_inner",
        "hidden_act": "activation_function",
    },
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "qwen3_5_moe_text": {"num_local_experts": "num_experts"},
    "gemma2": {"hidden_act": "hidden_activation"},
    "gemma3_text": {"hidden_act": "hidden_activation"},
    "gemma4_text": {
        "hidden_act": "hidden_activation", "num_local_experts": "num_experts",
        "num_experts_per_tok": "top_k_experts",
    },
}  # fmt: skip
"""A family's own name for a key that we know by Llama's."""

WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}
"""Multimodal types: the usual type of their text model, and whether their head is tied."""
