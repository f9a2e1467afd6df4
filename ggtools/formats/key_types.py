"""The type that llama.cpp demands of each key. Converting, reading and editing all ask here."""

import re
from collections.abc import Sequence

import numpy as np

from ggtools.formats.checkpoint import Value

# Each lists the types that the loader takes. We write the first scalar, or the first array.
_COUNT = ("UINT32",)
_REAL = ("FLOAT32",)
_FLAG = ("BOOL",)
_TEXT = ("STRING",)
_INTEGERS = ("[INT32]", "[UINT32]")
_COUNT_PER_LAYER = ("UINT32", "[INT32]", "[UINT32]", "[BOOL]")
_FLAG_PER_LAYER = ("UINT32", "[BOOL]", "[INT32]", "[UINT32]")

MODEL_KEYS: dict[str, tuple[str, ...]] = {
    "attention.causal": _FLAG,
    "attention.head_count": _COUNT_PER_LAYER,
    "attention.head_count_kv": _COUNT_PER_LAYER,
    "attention.key_length": _COUNT,
    "attention.key_length_mla": _COUNT,
    "attention.key_length_swa": _COUNT,
    "attention.kv_lora_rank": _COUNT,
    "attention.layer_norm_epsilon": _REAL,
    "attention.layer_norm_rms_epsilon": _REAL,
    "attention.q_lora_rank": _COUNT,
    "attention.recurrent_layers": _FLAG_PER_LAYER,
    "attention.scale": _REAL,
    "attention.shared_kv_layers": _COUNT,
    "attention.sliding_window": _COUNT,
    "attention.sliding_window_pattern": _FLAG_PER_LAYER,
    "attention.temperature_length": _COUNT,
    "attention.temperature_scale": _REAL,
    "attention.value_length": _COUNT,
    "attention.value_length_mla": _COUNT,
    "attention.value_length_swa": _COUNT,
    "attn_logit_softcapping": _REAL,
    "block_count": _COUNT,
    "classifier.activation": _TEXT,
    "classifier.output_labels": ("[STRING]",),
    "classifier.pooling_type": _COUNT,
    "classifier_free_guidance": _FLAG,
    "context_length": _COUNT,
    "decision.block_count": _COUNT,
    "dense_2_feat_in": _COUNT,
    "dense_2_feat_out": _COUNT,
    "dense_3_feat_in": _COUNT,
    "dense_3_feat_out": _COUNT,
    "embedding_length": _COUNT,
    "embedding_length_out": _COUNT,
    "embedding_length_per_layer_input": _COUNT,
    "embedding_scale": _REAL,
    "expert_count": _COUNT,
    "expert_feed_forward_length": _COUNT_PER_LAYER,
    "expert_gating_func": _COUNT,
    "expert_group_count": _COUNT,
    "expert_group_used_count": _COUNT,
    "expert_shared_count": _COUNT,
    "expert_shared_feed_forward_length": _COUNT,
    "expert_used_count": _COUNT_PER_LAYER,
    "expert_weights_norm": _FLAG,
    "expert_weights_scale": _REAL,
    "feed_forward_length": _COUNT_PER_LAYER,
    "final_logit_softcapping": _REAL,
    "full_attention_interval": _COUNT,
    "hidden_activation": _TEXT,
    "leading_dense_block_count": _COUNT,
    "logit_scale": _REAL,
    "moe_latent_size": _COUNT,
    "n_deepstack_layers": _COUNT,
    "nextn_predict_layers": _COUNT,
    "pooling_type": _COUNT,
    "realtime_delay_tokens": _COUNT,
    "residual_scale": _REAL,
    "rope.dimension_count": _COUNT,
    "rope.dimension_count_swa": _COUNT,
    "rope.dimension_sections": _INTEGERS,
    "rope.freq_base": _REAL,
    "rope.freq_base_swa": _REAL,
    "rope.scale_linear": _REAL,
    "rope.scaling.alpha": _REAL,
    "rope.scaling.attn_factor": _REAL,
    "rope.scaling.factor": _REAL,
    "rope.scaling.finetuned": _FLAG,
    "rope.scaling.original_context_length": _COUNT,
    "rope.scaling.type": _TEXT,
    "rope.scaling.yarn_beta_fast": _REAL,
    "rope.scaling.yarn_beta_slow": _REAL,
    "rope.scaling.yarn_log_multiplier": _REAL,
    "rope.section_order": _TEXT,
    "shortconv.l_cache": _COUNT,
    "ssm.conv_kernel": _COUNT,
    "ssm.group_count": _COUNT,
    "ssm.inner_size": _COUNT,
    "ssm.state_size": _COUNT,
    "ssm.time_step_rank": _COUNT,
    "use_parallel_residual": _FLAG,
    "vocab_size": _COUNT,
}
"""Those under an architecture's prefix that we write or read (src/llama-model.cpp, src/models/)."""

POOLING_TYPES = ("none", "mean", "cls", "last", "rank")
"""The meaning of each value of pooling_type: llama_pooling_type in include/llama.h."""

GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}
"""Values of expert_gating_func: llama_expert_gating_func_type in src/llama-hparams.h."""

_BY_NAME = {
    r"^clip\.(has_\w+|use_\w+)$": "BOOL",
    r"^clip\.vision\.image_(mean|std)$": "[FLOAT32]",
    r"^clip\.vision\.(\w+_(size|pixels|dim)|projector\.scale_factor|n_wa_pattern)$": "UINT32",
    r"^general\.(architecture|type|name|author|version|organization|basename|finetune|description"
    r"|quantized_by|size_label|license(\.name|\.link)?|(.*\.)?(url|doi|uuid|repo_url))$": "STRING",
    r"^general\.(tags|languages|datasets)$"
    r"|^tokenizer\.(chat_templates|ggml\.(tokens|merges))$": "[STRING]",
    r"^tokenizer\.(chat_template(\..*)?|ggml\.(model|pre))$": "STRING",
    r"^general\.sampling\.sequence$|^tokenizer\.ggml\.metaspace\.prepend_scheme$": "STRING",
    r"^tokenizer\.ggml\.suppress_tokens$": "[INT32]",
    r"^tokenizer\.ggml\.(clean_spaces|dna_auto_tags|normalizer\.\w+)$": "BOOL",
    r"^tokenizer\.ggml\.(token_type|eos_token_ids)$": "[INT32]",
    r"^tokenizer\.ggml\.scores$": "[FLOAT32]",
    r"^tokenizer\.ggml\.(add_\w+|remove_extra_whitespaces)$": "BOOL",
    r"^general\.sampling\.(top_k|penalty_last_n|mirostat)$": "INT32",
    r"^general\.sampling\.(?!sequence)|(_epsilon|_softcapping|[._]scale)$"
    r"|\.rope\.scaling\.(\w*factor|yarn_\w+)$": "FLOAT32",
    r"^general\.(file_type|quantization_version|alignment)$|_token_id$|\.ssm\.\w+$"
    r"|(_length|_count)(_swa|_kv)?$": "UINT32",
}
"""For the other keys, by the conventions of their names."""
_PER_LAYER = r"(feed_forward_length|head_count(_kv)?|sliding_window_pattern)$"


def accepted_types(key: str, architecture: str) -> tuple[str, ...]:
    """The types in which llama.cpp takes a key, or none if that is not known."""
    prefix = f"{architecture}."
    if not key.startswith(("general.", "tokenizer.", prefix)):
        return ()
    if known := MODEL_KEYS.get(key.removeprefix(prefix)):
        return known
    if re.search(_PER_LAYER, key):
        return _COUNT_PER_LAYER
    return next(((kind,) for pattern, kind in _BY_NAME.items() if re.search(pattern, key)), ())


def demanded_type(key: str, architecture: str) -> str | None:
    """The usual one of the accepted types."""
    return next(iter(accepted_types(key, architecture)), None)


def model_value(key: str, value: float | str | Sequence[int]) -> Value:
    """A value for one of MODEL_KEYS, in that key's type."""
    if isinstance(value, str):
        return value
    is_array = isinstance(value, Sequence)
    kind = next(each for each in MODEL_KEYS[key] if each.startswith("[") == is_array)
    typed: Value = np.array(value, kind.strip("[]").lower())[()]
    return typed
