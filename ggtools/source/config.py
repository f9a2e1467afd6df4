"""config.json, with its family's defaults and in one spelling.

A family subclasses `Config` in its lineage's config.py, and states only what differs.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

from ggtools.source.mlx_layout import MlxLayout
from ggtools.source.rope import RopeSettings, read_rope
from ggtools.source.settings import Settings
from ggtools.source.task import SCORE, Task
from ggtools.source.tokenizer_classes import TokenizerClasses

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
"""Any layer with a recurrent state."""
_OLDER_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}  # configuration_utils.py

MAX_LAYERS = 512  # LLAMA_MAX_LAYERS in llama.cpp's src/llama-hparams.h.
MAX_EXPERTS = 1024
MAX_VOCABULARY = 1 << 21
MAX_HEAD_SIZE = 1 << 16
MAX_LABELS = 1 << 16

# Names in transformers' activations.py that stand for the same function.
_ACTIVATIONS = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}


def class_stem(class_name: str) -> str:
    """What the classes of one family share: "llama" for LlamaForCausalLM and LlamaModel."""
    name = class_name.lower().partition("for")[0]
    for suffix in ("model", "lmhead", "text"):
        name = name.removesuffix(suffix)
    return name


def activation_name(name: str) -> str:
    return _ACTIVATIONS.get(name, name)


def periodic_layer_types(layers: int, period: int, other: str = SLIDING) -> list[str]:
    """Every `period`-th layer has full attention, or none if that is 0."""
    return [FULL if period and (i + 1) % period == 0 else other for i in range(layers)]


class Wrapper:
    """A multimodal type, whose text model is in text_config."""

    model_type: ClassVar[str]
    text_type: ClassVar[str]
    """The text model's type, unless text_config names another."""
    tied: ClassVar[bool]
    """The default of tie_word_embeddings."""
    needs_text_config: ClassVar[bool] = True
    """Whether a config.json of this type without text_config is the text model's own."""
    tokenizer_classes: ClassVar[TokenizerClasses | None] = None
    """If not the text model's."""


class Config(Settings):
    """The text model's settings."""

    model_type: ClassVar[str]
    class_name: ClassVar[str]
    """As config.json lists it under "architectures"."""
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
    }
    """What transformers assumes when config.json leaves a key out."""
    spellings: ClassVar[dict[str, str]] = {}
    """For a usual key, the family's own name."""
    older_spellings: ClassVar[dict[str, str]] = {}
    """For a usual key, a name that transformers still heeds, but no longer writes."""
    epsilon_key: ClassVar[str] = "rms_norm_eps"
    layer_kinds: ClassVar[tuple[str, ...]] = ()
    """What layer_types may list. With none, transformers does not read that key."""
    rope_aliases: ClassVar[dict[str, str]] = {}
    """Former names of kinds of RoPE."""
    scales_sliding_rope: ClassVar[bool] = True
    """Whether RoPE settings that name no kind of layer hold in sliding layers too."""

    root: ClassVar[str] = "model."
    """What the names of all tensors but the head start with."""
    embedding_name: ClassVar[str] = "model.embed_tokens.weight"
    keeps_draft_layer: ClassVar[bool] = False
    """Whether `mtp.*` tensors are a draft layer that llama.cpp can use."""
    renamed_modules: ClassVar[dict[str, str]] = {}
    """For a module's name in transformers 5, its name in released checkpoints."""
    norm_names: ClassVar[tuple[str, ...]] = ("norm.weight",)
    """How the names of norms' weights end."""
    norm_offset: ClassVar[float] = 0.0
    """Added to a norm's stored weight."""
    tokenizer_classes: ClassVar[TokenizerClasses] = TokenizerClasses()
    is_encoder: ClassVar[bool] = False
    rerank_answers: ClassVar[tuple[str, ...]] = ()
    """The words for yes and no, in a family whose language models are trained to rerank."""

    untied_by_adapter = False
    asked_task: str | None = None
    """What the user says that the model is for: "embed" or "rerank"."""
    drops_head = False
    """Whether the model has an output matrix of its own that its task never reads."""

    def __init__(
        self,
        values: Mapping[str, Any],
        outer: Settings,
        wrapper: type[Wrapper] | None = None,
        is_assumed: bool = False,
    ) -> None:
        self.outer = outer
        """The whole of config.json."""
        self.wrapper = wrapper
        """The multimodal type around the text model, if any."""
        self.is_assumed = is_assumed
        """Whether the user named the family, and not config.json."""
        self.stated = self._respelled(values)
        super().__init__(self.defaults | self.stated, outer.origin)

        self.vocab_size = self.count("vocab_size")
        self.hidden_size = self.count("hidden_size")
        self.num_layers = self.count("num_hidden_layers")
        self.num_heads = self.count("num_attention_heads")
        self.context_length = self.count("max_position_embeddings")
        self.tied = self.flag("tie_word_embeddings")
        if self.vocab_size > MAX_VOCABULARY:
            raise self.error("vocab_size", f"but the limit is {MAX_VOCABULARY}")
        if self.num_layers > MAX_LAYERS:
            raise self.error("num_hidden_layers", f"but llama.cpp's limit is {MAX_LAYERS}")
        self.task = self.stated_task()
        """None for a language model. `purpose.settle_task` adds what the folder says."""

    def _respelled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        stated = dict(values)
        for usual, own in self.spellings.items():
            if values.get(own) is not None:
                stated[usual] = values[own]
            elif usual == "hidden_act":  # Old configs hold a stale one that nothing reads.
                stated.pop(usual, None)
        for usual, older in self.older_spellings.items():
            if values.get(older) is not None:
                stated[usual] = values[older]
        return stated

    def spelling(self, key: str) -> str:
        return self.spellings.get(key, key)

    def with_vocab_size(self, size: int) -> Self:
        values = self.stated | {"vocab_size": size}
        resized = type(self)(values, self.outer, self.wrapper, self.is_assumed)
        resized.take_up(self.task)
        return resized

    # The task

    def _labels(self) -> tuple[str, ...]:
        names = self.outer.section("id2label").values
        count = len(names) or self.outer.count("num_labels", 2)
        if count > MAX_LABELS:
            raise self.outer.error("num_labels", f"but the limit is {MAX_LABELS}")
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))

    def stated_task(self) -> Task | None:
        """As far as config.json tells."""
        classes = self.outer.items("architectures", str)
        if any(name.endswith("ForSequenceClassification") for name in classes):
            return Task("rank", self._labels())
        return None

    def take_up(self, task: Task | None) -> None:
        self.task = task
        if task and not task.answers and not self.tied:
            self.drops_head = True
            self.tied = True

    @property
    def ranks(self) -> bool:
        return self.task is not None and self.task.ranks

    # Sizes

    def layer_overrides(self, layer: int) -> Mapping[str, Any]:
        """The settings in which one layer differs from the model."""
        table = self.section("per_layer_config")
        key = next((k for k in table.values if k.isdecimal() and int(k) == layer), "")
        return table.section(key).values

    def _of_layer(self, layer: int) -> Settings:
        overrides = self.layer_overrides(layer)
        return Settings({**self.values, **overrides}, self.origin) if overrides else self

    def head_size(self, layer: int = 0) -> int:
        settings = self._of_layer(layer)
        size = settings.count("head_dim", self.hidden_size // self.num_heads)
        if size > MAX_HEAD_SIZE:
            raise settings.error("head_dim", f"but the limit on a head's size is {MAX_HEAD_SIZE}")
        return size

    def num_kv_heads(self, layer: int = 0) -> int:
        settings = self._of_layer(layer)
        count = settings.count("num_key_value_heads", self.num_heads)
        if self.num_heads % count:
            problem = f"which does not divide {self.num_heads} heads"
            raise settings.error("num_key_value_heads", problem)
        return count

    @property
    def intermediate_size(self) -> int:
        return self.count("intermediate_size")

    @property
    def num_experts(self) -> int:
        count = self.count("num_local_experts")
        if count > MAX_EXPERTS:
            raise self.error("num_local_experts", f"but the limit is {MAX_EXPERTS}")
        return count

    @property
    def num_experts_used(self) -> int:
        """By each token."""
        used = self.count("num_experts_per_tok")
        if used > self.num_experts:
            problem = f"but there are only {self.num_experts} experts"
            raise self.error("num_experts_per_tok", problem)
        return used

    # Arithmetic

    @property
    def epsilon(self) -> float:
        is_zero = self.real(self.epsilon_key, positive=False) == 0
        return 0.0 if is_zero else self.real(self.epsilon_key)

    @property
    def activation(self) -> str:
        return activation_name(self.word("hidden_act"))

    @property
    def bidirectional_key(self) -> str | None:
        """The setting that lets a token see later ones, if any does (masking_utils.py)."""
        if self.values.get("use_bidirectional_attention") not in (None, False, "vision"):
            return "use_bidirectional_attention"
        return None if self.flag("is_causal", True) else "is_causal"

    # Kinds of layer

    def default_layer_types(self) -> list[str]:
        return [FULL] * self.num_layers

    def _listed_layer_types(self) -> list[str]:
        names = [name.lower() for name in self.items("layer_types", str, self.num_layers)]
        types = [_OLDER_LAYER_TYPES.get(name, name) for name in names]
        if not set(types) <= set(self.layer_kinds):
            kinds = " and ".join(self.layer_kinds)
            raise self.error("layer_types", f"but {self.model_type} has only {kinds}")
        return types

    @cached_property
    def layer_types(self) -> list[str]:
        """How each layer mixes tokens: FULL, SLIDING, or a kind of the family's own."""
        is_listed = self.layer_kinds and self.has("layer_types")
        types = self._listed_layer_types() if is_listed else self.default_layer_types()
        is_switched_on = "use_sliding_window" not in self.defaults or self.flag(
            "use_sliding_window"
        )
        if is_switched_on and self.has("sliding_window"):
            return types
        return [FULL if kind == SLIDING else kind for kind in types]

    def window(self, layer: int) -> int | None:
        return self.count("sliding_window") if self.layer_types[layer] == SLIDING else None

    # RoPE

    def uses_rope(self, layer: int) -> bool:
        return True

    def rope_theta(self, layer_type: str) -> float:
        """The base, unless the RoPE settings have their own."""
        return self.real("rope_theta", self.defaults["rope_theta"])

    def _rope_section(self, layer_type: str) -> Settings:
        """transformers 4 has rope_theta and rope_scaling; 5 moves both into rope_parameters."""
        key = "rope_scaling" if self.values.get("rope_scaling") else "rope_parameters"
        # A null stands for the default, as it does in transformers.
        section = Settings(self.values if self.has(key) else self.defaults, self.origin).section(
            key
        )
        if section.has(FULL) or section.has(SLIDING):
            return section.section(SLIDING if layer_type == SLIDING else FULL)
        if layer_type == SLIDING and not self.scales_sliding_rope:
            return Settings({}, self.origin)
        return section

    def rope_of(self, layer_type: str, head_size: int) -> RopeSettings:
        section = self._rope_section(layer_type)
        return read_rope(section, self, self.rope_theta(layer_type), head_size, self.rope_aliases)

    def rope(self, layer: int = 0) -> RopeSettings:
        return self.rope_of(self.layer_types[layer], self.head_size(layer))

    # Tensors

    def plain_name(self, bare: str) -> str | None:
        """For a name less its usual prefixes. None if the model's task never reads the tensor."""
        if bare.startswith("lm_head."):
            return None if self.drops_head else bare
        if bare == SCORE and self.task:
            return bare if self.ranks else None
        return self.root + bare

    def saved_name(self, name: str) -> str:
        """What transformers calls a tensor of this plain name, in the class for the task."""
        return name

    @classmethod
    def as_saved(cls, values: dict[str, Any]) -> dict[str, Any]:
        """config.json for these settings, in a type with which transformers can generate."""
        return values

    def has_bias(self, name: str) -> bool:
        """Whether the model has this bias of a layer's projection."""
        return self.flag("attention_bias" if ".self_attn." in name else "mlp_bias")

    def is_stored_transposed(self, name: str) -> bool:
        """Whether this weight of a linear module is (inputs, outputs)."""
        return False

    @property
    def mlx_layout(self) -> MlxLayout:
        """What `sanitize` in the family's module of mlx-lm does that is particular to it."""
        return MlxLayout()

    def check_embedding_adapter(self, adapter: Settings) -> None:
        """Refuse an adapter with these settings, if its change to the embedding is ambiguous."""
