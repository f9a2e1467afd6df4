"""After transformers' models/falcon_h1/modeling_falcon_h1.py."""

from dataclasses import replace

from ggtools.families.common.source import Decoder
from ggtools.families.common.source_parts import mamba_layer, times
from ggtools.families.falcon.config import FalconH1Config
from ggtools.model.attention import Projections
from ggtools.model.mamba import Mamba2
from ggtools.model.network import LanguageHead, TokenInputs
from ggtools.model.parts import Linear, Part, Sum, chain


def _on_inputs(linear: Linear, factor: float) -> Linear:
    """A multiplier of the inputs leaves the bias alone."""
    return replace(times(linear, factor), bias=linear.bias)


class FalconH1(Decoder):
    """Each multiplier is folded into the projection beside it."""

    model_type = "falcon_h1"
    final_norm_name = "model.final_layernorm"
    config: FalconH1Config

    def projections(self, name: str, layer: int, q_size: int, kv_size: int) -> Projections:
        query, key, value = super().projections(name, layer, q_size, kv_size)
        assert key and value
        factor = self.config.real("attention_in_multiplier")
        key = times(_on_inputs(key, factor), self.config.real("key_multiplier"))
        return _on_inputs(query, factor), key, _on_inputs(value, factor)

    def attention_output(self, name: str, q_size: int) -> Linear:
        output = super().attention_output(name, q_size)
        return times(output, self.config.real("attention_out_multiplier"))

    def _mamba(self, name: str, layer: int) -> Mamba2:
        config = self.config
        mamba = mamba_layer(self, name, layer, config.mamba)
        factors = config.real("ssm_in_multiplier") * config.projection_multipliers
        return replace(
            mamba,
            projection=times(mamba.projection, factors),
            output=times(mamba.output, config.real("ssm_out_multiplier")),
        )

    def feed_forward(self, name: str, layer: int) -> Part:
        dense = self.dense(f"{name}.feed_forward", self.config.intermediate_size)
        assert dense.gate
        of_gate, of_down = self.config.multiplier_list("mlp_multipliers", 2)
        return replace(dense, gate=times(dense.gate, of_gate), down=times(dense.down, of_down))

    def branches(self, name: str, layer: int) -> list[Part]:
        mixers = Sum(self.mixer(name, layer), self._mamba(f"{name}.mamba", layer))
        return [
            chain(self.norm(f"{name}.input_layernorm"), mixers),
            chain(self.norm(f"{name}.pre_ff_layernorm"), self.feed_forward(name, layer)),
        ]

    def inputs(self) -> TokenInputs:
        table = Linear(super().inputs().embedding)
        return TokenInputs(times(table, self.config.real("embedding_multiplier")).weight)

    def head(self) -> LanguageHead:
        head = super().head()
        return replace(head, output=times(head.output, self.config.real("lm_head_multiplier")))
