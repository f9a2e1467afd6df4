"""After configuration_*.py in transformers' models/bert, roberta, modernbert and nomic_bert."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ggtools.source.config import FULL, SLIDING, Config
from ggtools.source.task import Task
from ggtools.source.tokenizer_classes import TokenizerClasses

_SHARED_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "tie_word_embeddings": True,
    "rope_theta": Config.defaults["rope_theta"],
}
_BERT_DEFAULTS = _SHARED_DEFAULTS | {
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_BASE_MODEL = re.compile(r"^(bert|roberta|nomic_bert)\.")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_NEVER_READ = (
    "cls.",
    "lm_head.",
    "decoder.",
    "embeddings.position_ids",
    "embeddings.token_type_ids",
)
"""The heads of pretraining, and buffers."""
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class EncoderConfig(Config):
    root = ""
    embedding_name = "embeddings.word_embeddings.weight"
    epsilon_key = "layer_norm_eps"
    norm_names: ClassVar[tuple[str, ...]] = ("LayerNorm.weight", "norm.weight")
    is_encoder = True
    base_prefix: ClassVar[str] = "bert"
    classifier_names: ClassVar[tuple[str, ...]] = ("pooler.", "classifier.")
    """How the names of the sequence classifier's tensors start."""

    def stated_task(self) -> Task | None:
        if any(name.endswith(_OTHER_HEADS) for name in self.items("architectures", str)):
            raise self.error("architectures", "but llama.cpp has no such head")
        return super().stated_task() or Task("mean", is_guessed=True)

    def plain_name(self, bare: str) -> str | None:
        name = _BASE_MODEL.sub("", bare)
        for old, new in _OLD_NORM_NAMES.items():
            name = name.replace(old, new)
        is_idle = name.startswith(("pooler.", *self.classifier_names)) and not (
            self.ranks and name.startswith(self.classifier_names)
        )
        return None if is_idle or name.startswith(_NEVER_READ) else name

    def saved_name(self, name: str) -> str:
        is_in_base = self.ranks and not name.startswith(("head.", "classifier."))
        return f"{self.base_prefix}.{name}" if is_in_base else name

    def head_size(self, layer: int = 0) -> int:
        if self.hidden_size % self.num_heads:
            problem = f"which does not divide a width of {self.hidden_size}"
            raise self.error("num_attention_heads", problem)
        return self.hidden_size // self.num_heads

    def num_kv_heads(self, layer: int = 0) -> int:
        return self.num_heads


class BertConfig(EncoderConfig):
    model_type = "bert"
    class_name = "BertModel"
    defaults = _BERT_DEFAULTS
    tokenizer_classes = TokenizerClasses(default="BertTokenizer")

    @property
    def first_position(self) -> int:
        """The row of the position table that a text's first token gets."""
        return 0

    def uses_rope(self, layer: int) -> bool:
        return False

    def has_bias(self, name: str) -> bool:
        return True


class RobertaConfig(BertConfig):
    model_type = "roberta"
    class_name = "RobertaModel"
    defaults = _BERT_DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1}
    tokenizer_classes = TokenizerClasses(default="RobertaTokenizer")
    base_prefix = "roberta"
    classifier_names = ("classifier.",)

    @property
    def first_position(self) -> int:
        """create_position_ids_from_input_ids counts on from the padding token's id."""
        first = self.count("pad_token_id", least=0) + 1
        if first >= self.context_length:
            raise self.error("pad_token_id", "which leaves no positions")
        return first


class XlmRobertaConfig(RobertaConfig):
    model_type = "xlm-roberta"
    class_name = "XLMRobertaModel"
    defaults = RobertaConfig.defaults | {"vocab_size": 30522}
    tokenizer_classes = TokenizerClasses(default="XLMRobertaTokenizer")


class ModernBertConfig(EncoderConfig):
    model_type = "modernbert"
    class_name = "ModernBertModel"
    defaults = _SHARED_DEFAULTS | {
        "vocab_size": 50368,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
    }
    spellings = {"hidden_act": "hidden_activation"}
    epsilon_key = "norm_eps"
    embedding_name = "embeddings.tok_embeddings.weight"
    layer_kinds = (FULL, SLIDING)
    base_prefix = "model"
    classifier_names = ("head.", "classifier.")

    def _respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return super()._respelled(values) | {"sliding_window": values.get("local_attention", 128)}

    def default_layer_types(self) -> list[str]:
        period = self.count("global_attn_every_n_layers", 3)
        return [SLIDING if i % period else FULL for i in range(self.num_layers)]

    def rope_theta(self, layer_type: str) -> float:
        if layer_type == SLIDING:
            return self.real("local_rope_theta", 1e4)
        return self.real("global_rope_theta", 16e4)


_NOMIC_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}
"""As the code that the first releases came with spells them."""
_NOMIC_SWITCHES = {
    "activation_function": "swiglu",
    "prenorm": False,
    "causal": False,
    "use_rms_norm": False,
    "parallel_block": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "moe_every_n_layers": 0,
}
"""Settings of that code, each with the one value that transformers' class stands for."""


class NomicBertConfig(EncoderConfig):
    model_type = "nomic_bert"
    class_name = "NomicBertModel"
    defaults = _BERT_DEFAULTS | {
        "vocab_size": 30528,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rope_theta": 1e3,
    }
    norm_names = ("emb_ln.weight", "norm1.weight", "norm2.weight")
    tokenizer_classes = TokenizerClasses(default="BertTokenizer")

    def _respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        for key, usual in _NOMIC_SWITCHES.items():
            if values.get(key) not in (None, usual):
                raise self.outer.error(key, "which transformers' nomic_bert does not follow")
        older = {new: values[old] for new, old in _NOMIC_NAMES.items() if values.get(old)}
        return older | dict(values)
