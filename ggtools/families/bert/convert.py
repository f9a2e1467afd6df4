"""The encoders to GGUF and back."""

from typing import Any, ClassVar

import numpy as np

from ggtools.families.bert.config import BertConfig
from ggtools.families.common import pooled
from ggtools.families.common.convert import Converter, restore_sizes
from ggtools.families.common.layer import Layer
from ggtools.families.common.rules import Axis, Transform
from ggtools.families.common.windows import PATTERN
from ggtools.formats.header import Header
from ggtools.formats.key_types import POOLING_TYPES
from ggtools.formats.tokens import TYPE_COUNT
from ggtools.source.config import FULL, SLIDING
from ggtools.source.task import Task
from ggtools.tensors import InMemory, Shape, Tensor

_EPSILON = "attention.layer_norm_epsilon"


class Encoder(Converter):
    is_causal = False

    def check(self) -> None:
        super().check()
        self.forbid("is_decoder", "add_cross_attention")

    def add_attention_keys(self) -> None:
        self.config.head_size()
        self.set_key(_EPSILON, self.config.epsilon)
        self.set_key("attention.causal", False)

    def set_rope_base(self, key: str, layer_type: str) -> None:
        rope = self.config.rope_of(layer_type, self.config.head_size())
        if rope.kind != "default" or rope.dimensions != self.config.head_size():
            raise rope.stated.error("rope_type", "but an encoder converts only with plain RoPE")
        self.set_key(key, rope.theta)

    def add_pair(self, source: str, target: str, shape: Shape) -> None:
        """A weight and its bias."""
        self.add(f"{source}.weight", f"{target}.weight", shape)
        self.add(f"{source}.bias", f"{target}.bias", shape[:1])

    def add_embedding(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        self.add(config.embedding_name, "token_embd.weight", shape)

    def add_token_types(self) -> None:
        count = self.config.count("type_vocab_size")
        self.keys[TYPE_COUNT] = np.uint32(count)
        shape = count, self.config.hidden_size
        self.add("embeddings.token_type_embeddings.weight", "token_types.weight", shape)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return restore_sizes(header) | {
            "layer_norm_eps": header.real(_EPSILON),
            "type_vocab_size": header.count(TYPE_COUNT),
        }


def _from_row(first: int) -> Transform:
    """The rows before it are for padding, which is masked: zeros will do on the way back."""

    def padded(table: Tensor) -> Tensor:
        return InMemory.of(np.pad(table.values(), ((first, 0), (0, 0))))

    return Transform(Axis.ROWS, lambda table: table.part(first, table.rows), padded)


class Bert(Encoder):
    model_type = "bert"
    architecture = "bert"
    layers_name = "encoder.layer"
    activations = ("gelu", "gelu_tanh")
    classifier_names: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")
    config: BertConfig

    def check(self) -> None:
        super().check()
        if self.config.word("position_embedding_type", "absolute") != "absolute":
            raise self.refusal("position_embedding_type", "has only absolute positions")
        self.inexpressible.add("hidden_act")

    def add_ends(self) -> None:
        config = self.config
        width = config.hidden_size
        self.add_embedding()
        self.add_token_types()
        context = config.context_length - config.first_position
        self.set_key("context_length", context)
        self.add(
            "embeddings.position_embeddings.weight",
            "position_embd.weight",
            (context, width),
            _from_row(config.first_position),
            (config.context_length, width),
        )
        self.add_pair("embeddings.LayerNorm", "token_embd_norm", (width,))

    def add_classifier(self, task: Task) -> None:
        width = self.config.hidden_size
        dense, output = self.classifier_names
        self.add_pair(dense, "cls", (width, width))
        self.add_pair(output, pooled.CLASSIFIER, (len(task.labels), width))
        pooled.set_labels(self, task.labels)
        if self.config.count("type_vocab_size") > 1:
            self.notes.append(
                "llama.cpp knows no second token type, so it scores a pair of texts differently "
                "from the source, perhaps by much; verify measures how much"
            )

    def add_layer(self, layer: Layer) -> None:
        width = self.config.hidden_size
        size = self.config.intermediate_size
        for source, target, shape in (
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (size, width)),
            ("output.dense", "ffn_down", (width, size)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ):
            layer.linear(source, target, shape, bias=True)


class Roberta(Bert):
    model_type = "roberta"
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def check(self) -> None:
        super().check()
        self.inexpressible.update(("pad_token_id", "max_position_embeddings"))


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"


class NomicBert(Encoder):
    model_type = "nomic_bert"
    architecture = "nomic-bert"
    layers_name = "encoder.layers"
    activations = ("silu",)

    def add_attention_keys(self) -> None:
        super().add_attention_keys()
        self.set_rope_base("rope.freq_base", FULL)

    def add_ends(self) -> None:
        self.add_embedding()
        self.add_token_types()
        self.add_pair("emb_ln", "token_embd_norm", (self.config.hidden_size,))

    def add_layer(self, layer: Layer) -> None:
        width = self.config.hidden_size
        size = self.config.intermediate_size
        layer.linear("attn.Wqkv", "attn_qkv", (3 * width, width))
        layer.linear("attn.out_proj", "attn_output", (width, width))
        layer.linear("norm1", "attn_output_norm", (width,), bias=True)
        layer.linear("mlp.fc12", "ffn_gate", (size, width))
        layer.linear("mlp.fc11", "ffn_up", (size, width))
        layer.linear("mlp.fc2", "ffn_down", (width, size))
        layer.linear("norm2", "layer_output_norm", (width,), bias=True)

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        return super().restore(header) | {"rope_theta": header.real("rope.freq_base", 1e4)}


class ModernBert(Encoder):
    model_type = "modernbert"
    architecture = "modern-bert"
    layers_name = "layers"
    activations = ("gelu", "silu")

    def check(self) -> None:
        super().check()
        self.forbid("norm_bias", "attention_bias", "mlp_bias")

    def add_attention_keys(self) -> None:
        super().add_attention_keys()
        types = self.config.layer_types
        period = types.index(FULL, 1) if FULL in types[1:] else len(types)
        window = self.config.count("local_attention") if SLIDING in types else 0
        self.set_key("attention.sliding_window", window)
        if all((kind == FULL) == (i % period == 0) for i, kind in enumerate(types)):
            self.set_key(PATTERN, period)
        else:
            self.set_key(PATTERN, [kind == SLIDING for kind in types])
            self.need_recent_runtime("its irregular pattern of sliding layers")
        self.set_rope_base("rope.freq_base", FULL)
        self.set_rope_base("rope.freq_base_swa", SLIDING)
        self.set_key("hidden_activation", self.config.activation)

    def add_ends(self) -> None:
        shape = (self.config.hidden_size,)
        self.add_embedding()
        self.add("embeddings.norm.weight", "token_embd_norm.weight", shape)
        self.add("final_norm.weight", "output_norm.weight", shape)

    def add_classifier(self, task: Task) -> None:
        config = self.config
        width = config.hidden_size
        self.forbid("classifier_bias")
        if (pooling := config.word("classifier_pooling")) not in ("cls", "mean"):
            raise self.refusal("classifier_pooling", "has only cls and mean")
        if (activation := config.word("classifier_activation")) not in ("gelu", "silu", "tanh"):
            raise self.refusal("classifier_activation", "has only gelu, silu and tanh")
        pooled.set_pooling(self, pooling, "classifier.pooling_type")
        self.set_key("classifier.activation", activation)
        self.add("head.dense.weight", "cls.weight", (width, width))
        self.add("head.norm.weight", "cls.norm.weight", (width,))
        self.add_pair("classifier", pooled.CLASSIFIER, (len(task.labels), width))
        pooled.set_labels(self, task.labels)

    def add_layer(self, layer: Layer) -> None:
        width = self.config.hidden_size
        size = self.config.intermediate_size
        if layer.index:
            layer.norms({"attn_norm": "attn_norm"})
        layer.linear("attn.Wqkv", "attn_qkv", (3 * width, width))
        layer.linear("attn.Wo", "attn_output", (width, width))
        layer.norms({"mlp_norm": "ffn_norm"})
        layer.linear("mlp.Wi", "ffn_up", (2 * size, width))
        layer.linear("mlp.Wo", "ffn_down", (width, size))

    @classmethod
    def restore(cls, header: Header) -> dict[str, Any]:
        by_mean = POOLING_TYPES.index("mean")
        is_mean = header.count("classifier.pooling_type", by_mean) == by_mean
        window = header.count("attention.sliding_window", 0)
        values = restore_sizes(header)
        if window and header.is_array(PATTERN):
            values["layer_types"] = [
                SLIDING if each else FULL for each in header.per_layer(PATTERN)
            ]
        else:
            values["global_attn_every_n_layers"] = header.count(PATTERN, 3) if window else 1
        return values | {
            "norm_eps": header.real(_EPSILON),
            "hidden_act": header.text("hidden_activation", "gelu"),
            "local_attention": window or 128,
            "global_rope_theta": header.real("rope.freq_base", 1e4),
            "local_rope_theta": header.real("rope.freq_base_swa", 1e4),
            "classifier_pooling": "mean" if is_mean else "cls",
            "classifier_activation": header.text("classifier.activation", "gelu"),
        }
