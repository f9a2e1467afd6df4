"""The Qwen families to GGUF and back."""

from typing import Any, ClassVar

import numpy as np

from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import RENAMED_PRE_NORMS, Layer
from ggtools.families.common.rope import RopeSupport, pop_rope_parameters
from ggtools.families.common.rules import DECAY, PLUS_ONE, Axis, Share, Transform, reorder
from ggtools.families.common.windows import full_attention_period
from ggtools.families.qwen.config import (
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
    Qwen3VLMoeConfig,
    deepstack_layers,
    rope_sections,
)
from ggtools.formats.header import Header
from ggtools.source.config import FULL, LINEAR, Config, periodic_layer_types
from ggtools.tensors import Tensor

_LINEAR_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_RECURRENT = "attention.recurrent_layers"
_MOST_LINEAR_VALUES = 1 << 20


def _add_sections(converter: Converter) -> None:
    converter.set_key("rope.dimension_sections", [*rope_sections(converter.config), 0, 0, 0][:4])


def _as_type(config: type[Config]) -> dict[str, Any]:
    """transformers cannot generate with these text models alone, but for text they equal others."""
    return {"model_type": config.model_type, "architectures": [config.class_name]}


def _check_experts(converter: Converter, renormalizes: bool) -> None:
    if not renormalizes:
        raise converter.refusal("norm_topk_prob", "always renormalizes the experts' weights")
    if converter.config.count("decoder_sparse_step") != 1:
        raise converter.refusal("decoder_sparse_step", "has experts in every layer")
    converter.forbid("mlp_only_layers")


class Qwen2(Converter):
    model_type = "qwen2"
    architecture = "qwen2"
    any_head_size = False

    def add_mixer(self, layer: Layer) -> None:
        layer.attention(bias=True)

    @classmethod
    def is_70b(cls, header: Header) -> bool:
        return True  # src/models/qwen2.cpp


class Qwen3(Converter):
    model_type = "qwen3"
    architecture = "qwen3"
    loads_dense = True
    rerank_template = (  # As on the model card of Qwen3-Reranker, with its default instruction.
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        layer.head_norms()


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "qwen3moe"
    loads_dense = False
    rerank_template = ""
    config: Qwen3MoeConfig

    def check(self) -> None:
        super().check()
        _check_experts(self, self.config.renormalizes)

    def add_keys(self) -> None:
        super().add_keys()
        self.add_expert_keys(self.config.count("moe_intermediate_size"))

    def add_feed_forward(self, layer: Layer) -> None:
        layer.experts(self.config.count("moe_intermediate_size"))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {
            "moe_intermediate_size": header.per_layer("expert_feed_forward_length")[0],
            "norm_topk_prob": True,
        }


class Qwen2VL(Qwen2):
    model_type = "qwen2_vl_text"
    architecture = "qwen2vl"

    def add_keys(self) -> None:
        super().add_keys()
        _add_sections(self)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | _as_type(Qwen2Config)

    @classmethod
    def is_70b(cls, header: Header) -> bool:
        return False


class Qwen25VL(Qwen2VL):
    model_type = "qwen2_5_vl_text"


class Qwen3VL(Qwen3):
    model_type = "qwen3_vl_text"
    architecture = "qwen3vl"
    loads_dense = False
    rerank_template = ""

    def add_keys(self) -> None:
        super().add_keys()
        _add_sections(self)
        count = len(deepstack_layers(self.config))
        if count >= self.config.num_layers:
            raise self.refusal("num_hidden_layers", f"needs more than the {count} with deepstack")
        self.set_key("n_deepstack_layers", count)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | _as_type(Qwen3Config)


class Qwen3VLMoe(Qwen3Moe, Qwen3VL):
    model_type = "qwen3_vl_moe_text"
    architecture = "qwen3vlmoe"
    config: Qwen3VLMoeConfig

    def assemble(self, source: dict[str, Tensor]) -> dict[str, Tensor]:
        return super().assemble(self.config.upright(source))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | _as_type(Qwen3MoeConfig)


def _add_delta_net(layer: Layer) -> None:
    """transformers groups value heads by key head; llama.cpp tiles them (conversion/qwen.py)."""
    config = layer.config
    hidden_size = config.hidden_size
    size = config.count("linear_key_head_dim")
    key_heads = config.count("linear_num_key_heads")
    heads = config.count("linear_num_value_heads")
    qk_size = 2 * key_heads * size
    v_size = heads * size
    channels = qk_size + v_size
    taps = config.count("linear_conv_kernel_dim")

    head_order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    value_order = (head_order[:, None] * size + np.arange(size)).ravel()
    by_head = reorder(head_order.tolist())
    by_value = reorder(value_order.tolist())
    by_column = reorder(value_order.tolist(), Axis.COLUMNS)
    by_channel = reorder([*range(qk_size), *(qk_size + value_order)])

    layer.linear("linear_attn.in_proj_qkv", "attn_qkv", (channels, hidden_size), by_channel)
    layer.linear("linear_attn.in_proj_z", "attn_gate", (v_size, hidden_size), by_value)
    layer.linear("linear_attn.in_proj_a", "ssm_alpha", (heads, hidden_size), by_head)
    layer.linear("linear_attn.in_proj_b", "ssm_beta", (heads, hidden_size), by_head)
    layer.norms({"linear_attn.norm": "ssm_norm"}, size=size)
    layer.linear("linear_attn.out_proj", "ssm_out", (hidden_size, v_size), by_column)
    layer.add("linear_attn.A_log", "ssm_a", (heads,), DECAY.then(by_head))
    layer.add("linear_attn.dt_bias", "ssm_dt.bias", (heads,), by_head)
    layer.convolution("linear_attn.conv1d", "ssm_conv1d", channels, taps, by_channel)


def _add_fused_delta_net(layer: Layer) -> None:
    """The source holds, for each key head: its query, its key, its values and their gates."""
    config = layer.config
    hidden_size = config.hidden_size
    size = config.count("linear_key_head_dim")
    key_heads = config.count("linear_num_key_heads")
    heads = config.count("linear_num_value_heads")
    channels = (2 * key_heads + heads) * size
    taps = config.count("linear_conv_kernel_dim")

    rows = np.arange(channels + heads * size).reshape(key_heads, -1)
    *mixed, gates = np.split(rows, np.cumsum([size, size, heads // key_heads * size]), axis=1)
    shares = (
        Share("attn_qkv.weight", np.concatenate(mixed, axis=None).tolist()),
        Share("attn_gate.weight", gates.ravel().tolist()),
    )
    layer.split("linear_attn.in_proj_qkvz.weight", (rows.size, hidden_size), shares)
    layer.linear("linear_attn.in_proj_ba", "ssm_ba", (2 * heads, hidden_size))
    layer.norms({"linear_attn.norm": "ssm_norm"}, size=size)
    layer.linear("linear_attn.out_proj", "ssm_out", (hidden_size, heads * size))
    layer.add("linear_attn.A_log", "ssm_a", (heads,), DECAY)
    layer.add("linear_attn.dt_bias", "ssm_dt.bias", (heads,))
    layer.convolution("linear_attn.conv1d", "ssm_conv1d", channels, taps)


class Qwen35(Qwen3):
    model_type = "qwen3_5_text"
    architecture = "qwen35"
    loads_dense = False
    rerank_template = ""
    norm_transform = PLUS_ONE
    rope = RopeSupport(partial=True)
    has_sections: ClassVar[bool] = True

    def _inner_size(self) -> int:
        count = self.config.count
        return count("linear_num_value_heads") * count("linear_value_head_dim")

    def check(self) -> None:
        super().check()
        count = self.config.count
        if count("linear_key_head_dim") != count("linear_value_head_dim"):
            raise self.refusal("linear_value_head_dim", "needs it to equal linear_key_head_dim")
        is_uneven = count("linear_num_value_heads") % count("linear_num_key_heads")
        if is_uneven or self._inner_size() > _MOST_LINEAR_VALUES:
            raise self.config.error("linear_num_value_heads", "which does not fit the key heads")

    def add_keys(self) -> None:
        super().add_keys()
        if self.has_sections:
            _add_sections(self)
        types = self.config.layer_types
        if period := full_attention_period(types):
            self.set_key("full_attention_interval", period)
        else:
            self.set_key(_RECURRENT, [kind == LINEAR for kind in types])
            self.need_recent_runtime("its irregular pattern of layers")
        self.set_key("ssm.inner_size", self._inner_size())
        for setting, key in _LINEAR_KEYS.items():
            self.set_key(key, self.config.count(setting))

    def add_norms(self, layer: Layer) -> None:
        layer.norms(RENAMED_PRE_NORMS, PLUS_ONE)

    def add_delta_net(self, layer: Layer) -> None:
        _add_delta_net(layer)

    def add_mixer(self, layer: Layer) -> None:
        if self.config.layer_types[layer.index] == LINEAR:
            self.add_delta_net(layer)
        else:
            layer.attention(gated=True)
            layer.head_norms(PLUS_ONE)

    @classmethod
    def restore_experts(cls, header: Header) -> dict[str, Any]:
        return {}

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header) | cls.restore_experts(header)
        values["rope_parameters"] = pop_rope_parameters(values)
        values["rope_parameters"]["partial_rotary_factor"] = values["partial_rotary_factor"]
        if cls.has_sections:
            values["rope_parameters"]["mrope_section"] = header.items("rope.dimension_sections")[:3]
        interval = header.count("full_attention_interval", 4)
        values["layer_types"] = periodic_layer_types(header.layers, interval, LINEAR)
        if _RECURRENT in header:
            values["layer_types"] = [
                LINEAR if each else FULL for each in header.per_layer(_RECURRENT)
            ]
        return values | {setting: header.count(key) for setting, key in _LINEAR_KEYS.items()}


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "qwen35moe"

    def feed_forward_length(self) -> int:
        return self.config.count("shared_expert_intermediate_size")

    def add_keys(self) -> None:
        super().add_keys()
        self.add_expert_keys(self.config.count("moe_intermediate_size"))
        self.set_key("expert_shared_feed_forward_length", self.feed_forward_length())

    def add_feed_forward(self, layer: Layer) -> None:
        layer.experts(self.config.count("moe_intermediate_size"))
        layer.feed_forward(self.feed_forward_length(), module="mlp.shared_expert", suffix="_shexp")
        vector = (self.config.hidden_size,)
        row = 1, self.config.hidden_size
        squeeze = Transform(
            Axis.NONE,
            lambda tensor: tensor.window(0, vector),
            lambda tensor: tensor.window(0, row),
        )
        names = "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"
        layer.add(*names, vector, squeeze, row)

    @classmethod
    def restore_experts(cls, header: Header) -> dict[str, Any]:
        return {
            "moe_intermediate_size": header.per_layer("expert_feed_forward_length")[0],
            "shared_expert_intermediate_size": header.count("expert_shared_feed_forward_length"),
        }


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    architecture = "qwen3next"
    has_sections = False

    def check(self) -> None:
        super().check()
        _check_experts(self, self.config.flag("norm_topk_prob"))

    def add_delta_net(self, layer: Layer) -> None:
        _add_fused_delta_net(layer)
