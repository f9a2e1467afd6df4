"""The Gemma families to GGUF and back."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ggtools.errors import GGToolsError
from ggtools.families.common.convert import Converter
from ggtools.families.common.layer import SANDWICH_NORMS, Layer
from ggtools.families.common.rope import RopeSupport, add_sliding_rope, restore_sliding_rope
from ggtools.families.common.rules import PLUS_ONE, SAME
from ggtools.families.common.windows import WINDOW, add_window, require_window, restore_window
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING, Config
from ggtools.source.task import Task

_EXPERT_NORMS = {
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_QUERY_SCALAR = "query_pre_attn_scalar"
_GEMMA2_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
"""With their defaults in src/llama-hparams.h."""


class Gemma(Converter):
    model_type = "gemma"
    architecture = "gemma"
    activations = ("gelu_tanh",)
    norm_transform = PLUS_ONE
    loads_head: ClassVar[bool] = False

    def check(self) -> None:
        super().check()
        self.forbid("attention_bias")
        if not self.loads_head:
            self.forbid_own_head()


class _Windowed(Gemma):
    """What Gemma 2 and 3 share. The numbers are from src/models/gemma2.cpp and gemma3.cpp."""

    has_window = True
    layers_of_27b: ClassVar[int]
    usual_period: ClassVar[int]
    usual_window: ClassVar[int]

    @classmethod
    def query_scalar(cls, layers: int, hidden_size: int, heads: int, head_size: int) -> int:
        """llama.cpp has no key for it, and tells the one model that differs by its depth."""
        return hidden_size // max(heads, 1) if layers == cls.layers_of_27b else head_size

    def fixed_query_scalar(self) -> int:
        config = self.config
        sizes = config.num_layers, config.hidden_size, config.num_heads, config.head_size()
        return self.query_scalar(*sizes)

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        if self.usual_window or SLIDING in config.layer_types:
            add_window(self, self.usual_period)
        else:
            self.set_key(WINDOW, 0)

    def add_norms(self, layer: Layer) -> None:
        layer.norms(SANDWICH_NORMS, PLUS_ONE)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        sizes = values["hidden_size"], values["num_attention_heads"], values["head_dim"]
        values[_QUERY_SCALAR] = cls.query_scalar(header.layers, *sizes)
        return values | restore_window(header, cls.usual_period, cls.usual_window)


class Gemma2(_Windowed):
    model_type = "gemma2"
    architecture = "gemma2"
    layers_of_27b = 46
    usual_period = 2
    usual_window = 4096

    def check(self) -> None:
        super().check()
        if self.config.real(_QUERY_SCALAR) != (fixed := self.fixed_query_scalar()):
            raise self.refusal(_QUERY_SCALAR, f"always uses {fixed} for this model")

    def add_keys(self) -> None:
        super().add_keys()
        for key in _GEMMA2_CAPS:
            if not self.config.has(key):
                raise self.refusal(key, "always applies this cap")
            self.set_key(key, self.config.real(key))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        caps = {key: header.real(key, usual) for key, usual in _GEMMA2_CAPS.items()}
        return super().restore(header) | caps


class Gemma3(_Windowed):
    model_type = "gemma3_text"
    architecture = "gemma3"
    loads_head = True
    layers_of_27b = 62
    usual_period = 6
    usual_window = 0

    @classmethod
    def variants(cls) -> tuple[type[Converter], ...]:
        return (EmbeddingGemma,) if cls is Gemma3 else ()

    def add_keys(self) -> None:
        super().add_keys()
        config = self.config
        self.forbid("attn_logit_softcapping")
        if config.has("final_logit_softcapping"):
            self.set_key("final_logit_softcapping", config.real("final_logit_softcapping"))
        sliding = config.rope_of(SLIDING, config.head_size())
        if sliding.kind != "default":
            problem = "but llama.cpp never scales RoPE in sliding layers"
            raise sliding.stated.error("rope_type", problem)
        if "rope.scaling.attn_factor" in self:
            full = config.rope_of(FULL, config.head_size())
            problem = "which llama.cpp would apply to sliding layers too"
            raise full.stated.error("attention_factor", problem)
        self.set_key("rope.freq_base_swa", sliding.theta)
        if config.real(_QUERY_SCALAR) != self.fixed_query_scalar():
            self.inexpressible.add(_QUERY_SCALAR)

    def multipliers(self) -> Mapping[str, float | np.ndarray]:
        """The queries' norm makes up for another scalar, as a pruned 27B model has."""
        ratio = self.fixed_query_scalar() / self.config.real(_QUERY_SCALAR)
        return {"attn_q_norm.weight": math.sqrt(ratio)}

    def add_mixer(self, layer: Layer) -> None:
        layer.attention()
        layer.head_norms(PLUS_ONE)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {
            "final_logit_softcapping": header.real("final_logit_softcapping", 0) or None,
            "rope_local_base_freq": header.real("rope.freq_base_swa", 1e4),
        }


class EmbeddingGemma(Gemma3):
    """Gemma 3 that attends both ways (src/models/gemma-embedding.cpp)."""

    architecture = "gemma-embedding"
    layers_of_27b = 0
    is_causal = False

    @classmethod
    def takes(cls, config: Config) -> bool:
        return config.task is not None and config.flag("use_bidirectional_attention")

    def add_keys(self) -> None:
        super().add_keys()
        self.set_key("attention.causal", False)

    def add_dense(self, task: Task) -> None:
        from ggtools.families.common import pooled

        width = self.config.hidden_size
        has_bias = any(name.endswith(".bias") for name in task.tensors)
        if has_bias or task.dense_sizes[1:] != (width,):
            raise GGToolsError(
                f"llama.cpp's {self.architecture} needs two Dense modules without biases, which "
                f"end at the model's width of {width}"
            )
        self.set_key("dense_2_feat_in", width)
        self.set_key("dense_2_feat_out", task.dense_sizes[0])
        self.set_key("dense_3_feat_in", task.dense_sizes[0])
        self.set_key("dense_3_feat_out", width)
        pooled.add_dense_modules(self, task, with_bias=False)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {"use_bidirectional_attention": True}


class Gemma4(Gemma):
    model_type = "gemma4_text"
    architecture = "gemma4"
    norm_transform = SAME
    has_window = True
    loads_head = True
    rope = RopeSupport(("proportional",))

    @property
    def _first_shared_layer(self) -> int:
        """From here on, layers read the keys and values of earlier ones."""
        return self.config.num_layers - self.config.count("num_kv_shared_layers", least=0)

    @property
    def _layer_input_size(self) -> int:
        return self.config.count("hidden_size_per_layer_input", 0, least=0)

    def check(self) -> None:
        super().check()
        config = self.config
        types = config.layer_types
        unshared = types[: max(self._first_shared_layer, 0)]
        if unshared != types and unshared[-2:] != [SLIDING, FULL]:
            needed = "needs the last two unshared layers to be sliding, then full"
            raise self.refusal("num_kv_shared_layers", needed)
        if len({(kind, config.head_size(i)) for i, kind in enumerate(types)}) > len(set(types)):
            raise self.refusal("per_layer_config", "has one head size for each kind of layer")
        key = "vocab_size_per_layer_input"
        if self._layer_input_size and config.count(key) != config.vocab_size:
            raise self.refusal(key, "needs it to equal vocab_size")

    def _intermediate_size(self, layer: int) -> int:
        is_doubled = self.config.flag("use_double_wide_mlp") and layer >= self._first_shared_layer
        return self.config.intermediate_size * (2 if is_doubled else 1)

    def feed_forward_length(self) -> list[int]:
        return [self._intermediate_size(i) for i in range(self.config.num_layers)]

    def add_attention_keys(self) -> None:
        super().add_attention_keys()
        config = self.config
        types = config.layer_types
        size = config.head_size(types.index(SLIDING) if SLIDING in types else 0)
        require_window(self)
        add_sliding_rope(self, size, config.head_size(config.num_layers - 1))
        self.set_key("attention.head_count_kv", [config.num_kv_heads(i) for i in range(len(types))])
        self.set_key("attention.sliding_window", config.count("sliding_window"))
        self.set_key("attention.sliding_window_pattern", [kind == SLIDING for kind in types])
        self.set_key("attention.shared_kv_layers", config.num_layers - self._first_shared_layer)
        self.set_key("attention.key_length_swa", size)
        self.set_key("attention.value_length_swa", size)
        self.set_key("rope.dimension_count_swa", size)

    def add_keys(self) -> None:
        super().add_keys()
        cap = self.config.real("final_logit_softcapping", 0.0, positive=False)
        self.set_key("embedding_length_per_layer_input", self._layer_input_size)
        self.set_key("final_logit_softcapping", cap)
        if self.config.flag("enable_moe_block"):
            self.add_expert_keys(self.config.count("moe_intermediate_size"))

    def add_ends(self) -> None:
        super().add_ends()
        config = self.config
        if size := self._layer_input_size:
            total = config.num_layers * size
            table = config.vocab_size, total
            matrix = total, config.hidden_size
            self.add("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight", table)
            self.add(
                "model.per_layer_model_projection.weight", "per_layer_model_proj.weight", matrix
            )
            self.add(
                "model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight", (size,)
            )

    def add_norms(self, layer: Layer) -> None:
        layer.norms(SANDWICH_NORMS)

    def add_mixer(self, layer: Layer) -> None:
        if layer.index >= self._first_shared_layer:
            layer.attention(inputs="q")
            layer.head_norms(letters="q")
            for source, target in (("k_proj", "k"), ("v_proj", "v"), ("k_norm", "k_norm")):
                names = layer.names(f"self_attn.{source}.weight", f"attn_{target}.weight")
                self.ignored.update(names)
        else:
            is_full = self.config.layer_types[layer.index] == FULL
            key_is_value = is_full and self.config.flag("attention_k_eq_v")
            layer.attention(inputs="qk" if key_is_value else "qkv")
            layer.head_norms()

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(self._intermediate_size(layer.index))

    def _add_experts(self, layer: Layer) -> None:
        count = self.config.num_experts
        hidden_size = self.config.hidden_size
        size = self.config.count("moe_intermediate_size")
        layer.norms(_EXPERT_NORMS)
        layer.linear("router.proj", "ffn_gate_inp", (count, hidden_size))
        layer.add("router.scale", "ffn_gate_inp.scale", (hidden_size,))
        layer.add("router.per_expert_scale", "ffn_down_exps.scale", (count,))
        layer.add("experts.gate_up_proj", "ffn_gate_up_exps.weight", (count, 2 * size, hidden_size))
        layer.add("experts.down_proj", "ffn_down_exps.weight", (count, hidden_size, size))

    def add_layer(self, layer: Layer) -> None:
        super().add_layer(layer)
        layer.add("layer_scalar", "layer_output_scale.weight", (1,))
        if self.config.flag("enable_moe_block"):
            self._add_experts(layer)
        if size := self._layer_input_size:
            layer.linear("per_layer_input_gate", "inp_gate", (size, self.config.hidden_size))
            layer.linear("per_layer_projection", "proj", (self.config.hidden_size, size))
            layer.norms({"post_per_layer_input_norm": "post_norm"})

    @classmethod
    def restore_rope(cls, header: Header) -> dict[str, Any]:
        return restore_sliding_rope(header)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        values = super().restore(header)
        slides = header.per_layer("attention.sliding_window_pattern")
        kv_heads = header.per_layer("attention.head_count_kv", values["num_attention_heads"])
        first_full = slides.index(0) if 0 in slides else 0
        has_experts = header.count("expert_count", 0) > 0
        if has_experts:
            values["moe_intermediate_size"] = header.per_layer("expert_feed_forward_length")[0]
        return values | {
            "layer_types": [SLIDING if each else FULL for each in slides],
            "sliding_window": header.count("attention.sliding_window"),
            "global_head_dim": values["head_dim"],
            "head_dim": header.count("attention.key_length_swa"),
            "num_global_key_value_heads": kv_heads[first_full],
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in header.tensors,
            "num_kv_shared_layers": header.count("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": len(set(header.per_layer("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": header.count("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": values["vocab_size"],
            "final_logit_softcapping": header.real("final_logit_softcapping", 30) or None,
            "enable_moe_block": has_experts,
            "rope_parameters": values.pop("rope_parameters"),
        }


class Gemma4Unified(Gemma4):
    model_type = "gemma4_unified_text"
