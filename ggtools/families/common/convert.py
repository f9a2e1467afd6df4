"""How a plain decoder maps to GGUF and back, in steps that each family replaces.

The verifier never imports this, so a mistake here cannot hide from it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from ggtools import families
from ggtools.errors import GGToolsError
from ggtools.families.common.blueprint import Blueprint
from ggtools.families.common.layer import PRE_NORMS, Layer
from ggtools.families.common.rope import RopeSupport, add_rope, restore_scaling
from ggtools.families.common.rules import SAME, Transform
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING, Config
from ggtools.source.loading import HEAD
from ggtools.source.task import Task


class Converter(Blueprint):
    """Fills itself with a family's keys and rules, or refuses settings that llama.cpp lacks."""

    model_type: ClassVar[str]
    layers_name: ClassVar[str] = "model.layers"
    final_norm_names: ClassVar[tuple[str, str]] = ("model.norm", "output_norm")
    activations: ClassVar[tuple[str, ...]] = ("silu",)
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    norm_transform: ClassVar[Transform] = SAME
    rope: ClassVar[RopeSupport] = RopeSupport()
    permutes: ClassVar[bool] = False
    """Whether llama.cpp rotates adjacent pairs: LLAMA_ROPE_TYPE_NORM in src/llama-model.cpp."""
    loads_biases: ClassVar[bool] = False
    """Whether attention_bias and mlp_bias give every projection one."""
    any_head_size: ClassVar[bool] = True
    """If not, llama.cpp takes it to be hidden_size / num_attention_heads."""
    has_window: ClassVar[bool] = False
    """If not, the context is capped to the source's sliding window."""
    requires_head: ClassVar[bool] = False
    """Whether a tied head must be written out."""
    is_recent: ClassVar[bool] = False
    """Whether the older llama.cpp of the tests lacks the architecture."""
    is_causal: ClassVar[bool] = True
    loads_dense: ClassVar[bool] = False
    """Whether one linear module may follow the pooling."""
    rerank_template: ClassVar[str] = ""
    """The prompt of the family's rerankers, if llama.cpp loads a decoder's classifier."""

    def __init__(self, config: Config, has_head: bool) -> None:
        super().__init__(config, has_head)
        self.check()
        self.add_keys()
        self.add_ends()
        for index in range(config.num_layers):
            self.add_layer(Layer(self, index, self.layers_name))
        self.fold(self.multipliers())
        if self.is_recent:
            self.need_recent_runtime(f"the architecture {self.architecture}")
        if config.task:
            self.add_task(config.task)

    @classmethod
    def variants(cls) -> tuple[type["Converter"], ...]:
        """Converters of the same model_type to other architectures."""
        return ()

    @classmethod
    def takes(cls, config: Config) -> bool:
        """Whether, as a variant, it is the one for these settings."""
        return False

    # Settings to keys

    def check(self) -> None:
        if self.config.activation not in self.activations:
            raise self.refusal("hidden_act", f"has only {' and '.join(self.activations)}")
        if self.is_causal and (key := self.config.bidirectional_key):
            raise self.refusal(key, "is always causal")

    def feed_forward_length(self) -> int | list[int]:
        return self.config.intermediate_size

    def add_keys(self) -> None:
        config = self.config
        self.set_key("block_count", config.num_layers)
        self.set_key("context_length", config.context_length)
        self.set_key("embedding_length", config.hidden_size)
        self.set_key("feed_forward_length", self.feed_forward_length())
        self.set_key("attention.head_count", config.num_heads)
        self.set_key("vocab_size", config.vocab_size)
        self.add_attention_keys()

    def add_attention_keys(self) -> None:
        """Sizes and RoPE of the full-attention layers."""
        config = self.config
        layer = config.layer_types.index(FULL) if FULL in config.layer_types else 0
        size = config.head_size(layer)
        if not self.any_head_size and size * config.num_heads != config.hidden_size:
            raise self.refusal("head_dim", "needs heads of hidden_size / num_attention_heads")
        self.set_key("attention.head_count_kv", config.num_kv_heads(layer))
        self.set_key("attention.key_length", size)
        self.set_key("attention.value_length", size)
        self.set_key(self.epsilon_key, config.epsilon)
        add_rope(self, self.rope, config.rope_of(FULL, size), size)
        if SLIDING in config.layer_types and not self.has_window:
            self._cap_to_window()

    def _cap_to_window(self) -> None:
        keys = "sliding_window", "use_sliding_window", "max_window_layers", "layer_types"
        self.inexpressible.update(keys)
        window = self.config.count("sliding_window")
        if window < self.config.context_length:
            self.cap_context(window, "ignores this model's sliding_window")

    def add_hybrid_kv_heads(self) -> None:
        """llama.cpp tells a layer without attention by its having none."""
        config = self.config
        attends = [kind in (FULL, SLIDING) for kind in config.layer_types]
        self.set_key(
            "attention.head_count_kv", [config.num_kv_heads() if a else 0 for a in attends]
        )

    def add_expert_keys(self, size: int | None = None) -> None:
        self.set_key("expert_count", self.config.num_experts)
        self.set_key("expert_used_count", self.config.num_experts_used)
        if size:
            self.set_key("expert_feed_forward_length", size)

    # Tensor rules

    def writes_head(self) -> bool:
        return self.has_head or self.requires_head

    def add_ends(self) -> None:
        """The embedding, the last norm and the head."""
        config = self.config
        shape = config.vocab_size, config.hidden_size
        self.add(config.embedding_name, "token_embd.weight", shape)
        self.add_final_norm()
        if self.writes_head():
            self.add(HEAD if self.has_head else config.embedding_name, "output.weight", shape)

    def add_final_norm(self) -> None:
        shape = (self.config.hidden_size,)
        source, target = self.final_norm_names
        self.add(f"{source}.weight", f"{target}.weight", shape, self.norm_transform)

    def multipliers(self) -> Mapping[str, float | np.ndarray]:
        """Those that llama.cpp has no key for, by the end of the name of the tensor for each."""
        return {}

    def add_layer(self, layer: Layer) -> None:
        self.add_norms(layer)
        self.add_mixer(layer)
        self.add_feed_forward(layer)

    def add_norms(self, layer: Layer) -> None:
        layer.norms(PRE_NORMS, self.norm_transform)

    def add_mixer(self, layer: Layer) -> None:
        """Attention, or whatever else mixes tokens in this kind of layer."""
        bias = self.loads_biases and self.config.flag("attention_bias")
        layer.attention(self.permutes, bias=bias, output_bias=bias)

    def add_feed_forward(self, layer: Layer) -> None:
        layer.feed_forward(bias=self.loads_biases and self.config.flag("mlp_bias"))

    # Embedders and rerankers. A language model's conversion imports nothing for them.

    def add_task(self, task: Task) -> None:
        from ggtools.families.common import pooled

        pooled.set_pooling(self, task.pooling)
        if task.ranks:
            self.add_classifier(task)
        if task.dense_sizes:
            self.add_dense(task)

    def add_classifier(self, task: Task) -> None:
        from ggtools.families.common import pooled

        if not self.rerank_template:
            raise GGToolsError(
                f"this is a classifier, reranker or reward model, but such a head cannot "
                f"be converted for llama.cpp's {self.architecture}"
            )
        pooled.add_softmax_classifier(self, task, self.rerank_template)

    def add_dense(self, task: Task) -> None:
        from ggtools.families.common import pooled

        if len(task.dense_sizes) > self.loads_dense:
            most = "only one" if self.loads_dense else "none"
            raise GGToolsError(
                f"modules.json lists Dense modules, of which llama.cpp's {self.architecture} loads "
                f"{most}; without them the model gives other vectors"
            )
        self.set_key("embedding_length_out", task.dense_sizes[0])
        pooled.add_dense_modules(self, task, with_bias=True)

    # The way back. The rules run both ways, so only the keys need one.

    @classmethod
    def claims(cls, header: Header) -> bool:
        """Whether a file of this architecture can be of this family, where several share one."""
        return True

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        """config.json's values, in a spelling that transformers 4 and 5 both read."""
        values = restore_sizes(header)
        heads = max(values["num_attention_heads"], 1)
        head_size = header.count("attention.key_length", values["hidden_size"] // heads)
        values |= {
            "num_key_value_heads": _first_nonzero(header, "attention.head_count_kv", heads),
            "head_dim": head_size,
            "rms_norm_eps": header.real(cls.epsilon_key),
            **cls.restore_rope(header),
            "attention_bias": any(name.endswith("attn_q.bias") for name in header.tensors),
        }
        if any(name.endswith("ffn_up.bias") for name in header.tensors):
            values["mlp_bias"] = True
        rotated = header.count("rope.dimension_count", head_size)
        if cls.rope.partial or rotated != head_size:
            values["partial_rotary_factor"] = rotated / max(head_size, 1)
        if header.count("expert_count", 0):
            values["num_local_experts"] = header.count("expert_count")
            values["num_experts_per_tok"] = header.count("expert_used_count")
        return values

    @classmethod
    def restore_rope(cls, header: Header) -> dict[str, Any]:
        return {
            "rope_theta": header.real("rope.freq_base", 1e4),
            "rope_scaling": restore_scaling(header, cls.rope),
        }

    @classmethod
    def is_70b(cls, header: Header) -> bool:
        """Whether llama.cpp calls such a file of 80 layers LLM_TYPE_70B. Its mixes favour those."""
        return False


def _first_nonzero(header: Header, key: str, default: int) -> int:
    """A layer that lacks a part has 0 for its size."""
    return next(filter(None, header.per_layer(key, default)), default)


def restore_sizes(header: Header) -> dict[str, Any]:
    if "token_embd.weight" not in header.tensors:
        problem = "names a model, but token_embd.weight is missing"
        raise header.error("general.architecture", problem)
    values = {
        "vocab_size": header.tensors["token_embd.weight"].rows,
        "hidden_size": header.count("embedding_length"),
        "num_hidden_layers": header.layers,
        "num_attention_heads": header.per_layer("attention.head_count")[0],
        "max_position_embeddings": header.count("context_length"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if "feed_forward_length" in header:
        values["intermediate_size"] = _first_nonzero(header, "feed_forward_length", 1)
    return values


def blueprint_of(config: Config, has_head: bool, only_to_size: bool = False) -> Blueprint:
    converter = families.find("convert", Converter, config.model_type)
    assert converter, f"no convert.py has the model_type {config.model_type}"
    fitting = (each for each in converter.variants() if each.takes(config))
    blueprint = next(fitting, converter)(config, has_head)
    if blueprint.obstacles and not only_to_size:
        raise blueprint.obstacles[0]
    return blueprint


def converters_of(architecture: str) -> Iterator[type[Converter]]:
    known = families.registered("convert", Converter, architecture)
    every = (each for converter in known for each in (converter, *converter.variants()))
    return (each for each in every if each.architecture == architecture)
