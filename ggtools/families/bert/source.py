"""After modeling_*.py in transformers' models/bert, roberta, modernbert and nomic_bert."""

from dataclasses import replace

from ggtools.families.bert.config import BertConfig
from ggtools.families.common.source import Decoder
from ggtools.model.attention import Attention, Projections
from ggtools.model.network import TokenInputs
from ggtools.model.parts import FeedForward, Linear, Norm, Part, Residual, chain
from ggtools.model.pooling import (
    Activation,
    Embedder,
    EncoderInputs,
    PooledHead,
    TextNetwork,
    TwoWayAttention,
)
from ggtools.model.run import Weight
from ggtools.source.task import Task


class Encoder(Decoder):
    def norm(self, name: str, size: int = 0) -> Norm:
        has_bias = f"{name}.bias" in self.tensors
        bias = self.weight(f"{name}.bias", self.hidden_size) if has_bias else None
        return replace(super().norm(name), bias=bias, centered=True)

    def is_causal(self, layer: int) -> bool:
        return self.config.flag("is_decoder")

    def fused_projections(self, name: str) -> Projections:
        size = self.hidden_size
        query, key, value = self.linear(name, 3 * size, size).split(size, size, size)
        return query, key, value

    def token_types(self) -> Weight:
        count = self.config.count("type_vocab_size")
        return self.weight("embeddings.token_type_embeddings.weight", count, self.hidden_size)

    def final_norm(self) -> Norm | None:
        return None

    def classifier(self, task: Task, final_norm: Norm | None) -> PooledHead:
        size = self.hidden_size
        steps = chain(
            self.linear("pooler.dense", size, size),
            Activation("tanh"),
            self.linear("classifier", len(task.labels), size),
        )
        return PooledHead(final_norm, "cls", steps, gives_scores=True)

    def network(self) -> TextNetwork:
        config = self.config
        assert config.task
        inputs = self.inputs()
        layers = tuple(self.layer(f"{self.layers_name}.{i}", i) for i in range(config.num_layers))
        head = self.pooled_head(config.task, self.final_norm())
        context = inputs.positions.tensor.rows if inputs.positions else config.context_length
        return Embedder(inputs, layers, head, context, frozenset(self.caveats))


class Bert(Encoder):
    model_type = "bert"
    layers_name = "encoder.layer"
    config: BertConfig

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        return (
            self.linear(f"{name}.self.query", q_size, self.hidden_size),
            self.linear(f"{name}.self.key", kv_size, self.hidden_size),
            self.linear(f"{name}.self.value", kv_size, self.hidden_size),
        )

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.output.dense", self.hidden_size, q_size)

    def layer(self, name: str, layer: int) -> Part:
        size = self.config.intermediate_size
        up = self.linear(f"{name}.intermediate.dense", size, self.hidden_size)
        down = self.linear(f"{name}.output.dense", self.hidden_size, size)
        return chain(
            Residual(self.attention(f"{name}.attention", layer)),
            self.norm(f"{name}.attention.output.LayerNorm"),
            Residual(FeedForward(None, up, down, self.activation)),
            self.norm(f"{name}.output.LayerNorm"),
        )

    def inputs(self) -> TokenInputs:
        config = self.config
        if config.word("position_embedding_type", "absolute") != "absolute":
            raise config.error("position_embedding_type", "which the verifier cannot compute")
        rows = config.context_length
        table = self.weight("embeddings.position_embeddings.weight", rows, self.hidden_size)
        return EncoderInputs(
            super().inputs().embedding,
            positions=replace(table, tensor=table.tensor.part(config.first_position, rows)),
            token_types=self.token_types(),
            input_norm=self.norm("embeddings.LayerNorm"),
        )


class Roberta(Bert):
    model_type = "roberta"

    def classifier(self, task: Task, final_norm: Norm | None) -> PooledHead:
        size = self.hidden_size
        steps = chain(
            self.linear("classifier.dense", size, size),
            Activation("tanh"),
            self.linear("classifier.out_proj", len(task.labels), size),
        )
        return PooledHead(final_norm, "cls", steps, gives_scores=True)


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"


class ModernBert(Encoder):
    model_type = "modernbert"
    layers_name = "layers"

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        return self.fused_projections(f"{name}.Wqkv")

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.Wo", self.hidden_size, q_size)

    def attention(self, name: str, layer: int) -> Attention:
        window = self.config.window(layer)
        return TwoWayAttention.of(super().attention(name, layer), window and window // 2)

    def dense(self, name: str, size: int) -> FeedForward:
        gate, up = self.linear(f"{name}.Wi", 2 * size, self.hidden_size).split(size, size)
        down = self.linear(f"{name}.Wo", self.hidden_size, size)
        return FeedForward(gate, up, down, self.activation)

    def branches(self, name: str, layer: int) -> list[Part]:
        norm = self.norm(f"{name}.attn_norm") if layer else None
        return [
            chain(norm, self.attention(f"{name}.attn", layer)),
            chain(self.norm(f"{name}.mlp_norm"), self.feed_forward(name, layer)),
        ]

    def inputs(self) -> TokenInputs:
        return EncoderInputs(super().inputs().embedding, input_norm=self.norm("embeddings.norm"))

    def final_norm(self) -> Norm | None:
        return self.norm("final_norm")

    def classifier(self, task: Task, final_norm: Norm | None) -> PooledHead:
        config = self.config
        size = self.hidden_size
        if (activation := config.word("classifier_activation")) not in ("gelu", "silu", "tanh"):
            raise config.error("classifier_activation", "which the verifier cannot compute")
        steps = chain(
            self.linear("head.dense", size, size),
            Activation(activation),
            self.norm("head.norm"),
            self.linear("classifier", len(task.labels), size),
        )
        return PooledHead(final_norm, config.word("classifier_pooling"), steps, gives_scores=True)


class NomicBert(Encoder):
    """Under the names that transformers saves, which conversion_mapping.py changes on loading."""

    model_type = "nomic_bert"
    layers_name = "encoder.layers"

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        return self.fused_projections(f"{name}.Wqkv")

    def attention_output(self, name: str, q_size: int) -> Linear:
        return self.linear(f"{name}.out_proj", self.hidden_size, q_size)

    def dense(self, name: str, size: int) -> FeedForward:
        gate = self.linear(f"{name}.fc12", size, self.hidden_size)
        up = self.linear(f"{name}.fc11", size, self.hidden_size)
        down = self.linear(f"{name}.fc2", self.hidden_size, size)
        return FeedForward(gate, up, down, self.activation)

    def layer(self, name: str, layer: int) -> Part:
        return chain(
            Residual(self.attention(f"{name}.attn", layer)),
            self.norm(f"{name}.norm1"),
            Residual(self.feed_forward(name, layer)),
            self.norm(f"{name}.norm2"),
        )

    def inputs(self) -> TokenInputs:
        embedding = super().inputs().embedding
        norm = self.norm("emb_ln")
        return EncoderInputs(embedding, token_types=self.token_types(), input_norm=norm)
