"""After configuration_*.py in transformers' models/qwen*."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ggtools.source.config import FULL, LINEAR, SLIDING, Config, Wrapper, periodic_layer_types
from ggtools.source.mlx_layout import MlxLayout
from ggtools.source.settings import Settings
from ggtools.source.tokenizer_classes import TokenizerClasses
from ggtools.tensors import Tensor, transposed

_TOKENIZERS = ("Qwen2Tokenizer", "Qwen3_5Tokenizer")
_QWEN2_TOKENIZER = TokenizerClasses(default="Qwen2Tokenizer", heeded=_TOKENIZERS)
_QWEN35_TOKENIZER = TokenizerClasses(default="Qwen3_5Tokenizer", heeded=_TOKENIZERS)
# The released models name Qwen2's class, and hold its pattern, by mistake.
_RELEASED_QWEN35_TOKENIZER = _QWEN35_TOKENIZER._replace(actual="Qwen3_5Tokenizer")


class Qwen2Config(Config):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER._replace(imposed="Qwen2Tokenizer")
    defaults = Config.defaults | {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    layer_kinds: ClassVar[tuple[str, ...]] = (FULL, SLIDING)

    def default_layer_types(self) -> list[str]:
        first = self.count("max_window_layers", least=0)
        return [SLIDING if i >= first else FULL for i in range(self.num_layers)]

    def has_bias(self, name: str) -> bool:
        return name.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias"))


class Qwen3Config(Qwen2Config):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Qwen2Config.defaults | {"head_dim": 128}
    rerank_answers: ClassVar[tuple[str, ...]] = ("yes", "no")

    def has_bias(self, name: str) -> bool:
        return ".self_attn." in name and self.flag("attention_bias")


class Qwen3MoeConfig(Config):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Config.defaults | {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    spellings = {"num_local_experts": "num_experts"}

    def default_layer_types(self) -> list[str]:
        return [SLIDING] * self.num_layers

    @property
    def renormalizes(self) -> bool:
        """Whether the chosen experts' weights are made to sum to 1."""
        return self.flag("norm_topk_prob")


class Qwen35Config(Config):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    tokenizer_classes = _QWEN35_TOKENIZER
    defaults = Config.defaults | {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    layer_kinds = (FULL, LINEAR)
    norm_offset = 1.0
    keeps_draft_layer = True

    def default_layer_types(self) -> list[str]:
        return periodic_layer_types(self.num_layers, self.count("full_attention_interval"), LINEAR)

    @property
    def mlx_layout(self) -> MlxLayout:
        norms = "input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm"
        return MlxLayout(shifted_norms=tuple(f"{norm}.weight" for norm in norms))


class Qwen35MoeConfig(Qwen35Config):
    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER
    defaults = Qwen35Config.defaults | {
        "hidden_size": 2048,
        "intermediate_size": None,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    spellings = {"num_local_experts": "num_experts"}


class Qwen3NextConfig(Qwen35MoeConfig):
    model_type = "qwen3_next"
    class_name = "Qwen3NextForCausalLM"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Qwen35MoeConfig.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    }


class Qwen35Wrapper(Wrapper):
    model_type = "qwen3_5"
    text_type = "qwen3_5_text"
    tied = False
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER


class Qwen35MoeWrapper(Wrapper):
    model_type = "qwen3_5_moe"
    text_type = "qwen3_5_moe_text"
    tied = False
    tokenizer_classes = _RELEASED_QWEN35_TOKENIZER


class Qwen2VLWrapper(Wrapper):
    model_type = "qwen2_vl"
    text_type = "qwen2_vl_text"
    tied = False


class Qwen25VLWrapper(Qwen2VLWrapper):
    model_type = "qwen2_5_vl"
    text_type = "qwen2_5_vl_text"


class Qwen3VLWrapper(Wrapper):
    model_type = "qwen3_vl"
    text_type = "qwen3_vl_text"
    tied = False


class Qwen3VLMoeWrapper(Qwen3VLWrapper):
    model_type = "qwen3_vl_moe"
    text_type = "qwen3_vl_moe_text"


class Qwen2VLConfig(Qwen2Config):
    model_type = "qwen2_vl_text"
    class_name = "Qwen2VLTextModel"
    tokenizer_classes = _QWEN2_TOKENIZER
    defaults = Qwen2Config.defaults | {
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    }
    rope_aliases = {"mrope": "default"}
    own_wrapper: type[Wrapper] = Qwen2VLWrapper

    def __init__(
        self,
        values: Mapping[str, Any],
        outer: Settings,
        wrapper: type[Wrapper] | None = None,
        is_assumed: bool = False,
    ) -> None:
        """The released models have the text's settings beside vision_config, not in text_config."""
        if wrapper is None and outer.has("vision_config"):
            wrapper = self.own_wrapper
        super().__init__(values, outer, wrapper, is_assumed)


class Qwen25VLConfig(Qwen2VLConfig):
    model_type = "qwen2_5_vl_text"
    class_name = "Qwen2_5_VLTextModel"
    own_wrapper = Qwen25VLWrapper


_QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3VLConfig(Qwen3Config):
    model_type = "qwen3_vl_text"
    class_name = "Qwen3VLTextModel"
    rerank_answers = ()
    defaults = Qwen3Config.defaults | _QWEN3_VL_DEFAULTS
    layer_kinds = ()

    def default_layer_types(self) -> list[str]:
        return [FULL] * self.num_layers


class Qwen3VLMoeConfig(Qwen3MoeConfig):
    model_type = "qwen3_vl_moe_text"
    class_name = "Qwen3VLMoeTextModel"
    defaults = Qwen3MoeConfig.defaults | {
        **_QWEN3_VL_DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
    }

    def default_layer_types(self) -> list[str]:
        return [FULL] * self.num_layers

    @property
    def renormalizes(self) -> bool:
        return True

    def upright(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Released experts are (inputs, outputs), as their shapes show (conversion_mapping.py)."""
        size = self.count("moe_intermediate_size")
        columns = {"gate_up_proj": self.hidden_size, "down_proj": size}

        def turned(name: str, tensor: Tensor) -> Tensor:
            expected = columns.get(name.rpartition(".experts.")[2], tensor.columns)
            is_turned = len(tensor.shape) == 3 and tensor.columns != expected
            return transposed(tensor) if is_turned else tensor

        return {name: turned(name, tensor) for name, tensor in tensors.items()}


def rope_sections(config: Config) -> list[int]:
    """How many of a head's pairs turn with an image's time, rows and columns (modeling_*.py)."""
    if stated := config.rope().stated.items("mrope_section", int):
        return stated
    if isinstance(config, Qwen2VLConfig):
        return [16, 24, 24]
    return [11, 11, 10] if isinstance(config, Qwen35Config) else [24, 20, 20]


def deepstack_layers(config: Config) -> list[int]:
    """The image encoder's blocks whose outputs are added to the text model's first layers."""
    if not isinstance(config, Qwen3VLConfig | Qwen3VLMoeConfig):
        return []
    vision = config.outer.section("vision_config")
    key = "deepstack_visual_indexes"
    return vision.items(key, int) if vision.has(key) else [8, 16, 24]
