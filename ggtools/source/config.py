"""config.json, with its family's defaults and in one spelling."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ggtools.source.defaults import MODEL_TYPES, SPELLINGS, WRAPPERS
from ggtools.source.rope import RopeSettings, read_rope
from ggtools.source.settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MAX_LAYERS = 512  # llama.cpp's limit.
MAX_EXPERTS = 1024
MAX_VOCABULARY = 1 << 21
MAX_HEAD_SIZE = 1 << 16

_ACTIVATIONS = {
    "swish": "silu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_python_tanh": "gelu_tanh", "gelu_accurate": "gelu_tanh",
}  # fmt: skip


def class_stem(architecture: str) -> str:
    """What the classes of one family share: "llama" for LlamaForCausalLM and LlamaModel."""
    name = architecture.lower().partition("for")[0]
    for suffix in ("model", "lmhead", "text"):
        name = name.removesuffix(suffix)
    return name


def _model_type(settings: Settings, default: str | None = None) -> str:
    classes = settings.items("architectures", str)
    by_stem = {class_stem(known.architecture): name for name, known in MODEL_TYPES.items()}
    named = by_stem.get(class_stem(classes[0])) if classes else None
    model_type = settings.word("model_type", default or named or "")
    if model_type in WRAPPERS and (settings.has("text_config") or model_type == "gemma3"):
        return model_type
    model_type = model_type if model_type in MODEL_TYPES else f"{model_type}_text"
    if model_type not in MODEL_TYPES:
        raise settings.error(
            "model_type", f"which is not supported. Known: {', '.join(MODEL_TYPES)}"
        )
    if classes and named != model_type and not default:
        raise settings.error("architectures", f"which is not a class of model_type {model_type}")
    return model_type


class Config(Settings):
    """The text model's settings. `wrapper` names the multimodal type around it, if any."""

    untied_by_adapter = False

    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self.outer = Settings(values, origin)
        self.model_type, self.wrapper = _model_type(self.outer), None
        if self.model_type in WRAPPERS:
            self.wrapper, (usual, tied) = self.model_type, WRAPPERS[self.model_type]
            text = self.outer.section("text_config")
            self.model_type = _model_type(text, usual)
            if self.model_type in WRAPPERS:
                raise text.error("model_type", "which is not a text model")
            tied = self.outer.flag("tie_word_embeddings", text.flag("tie_word_embeddings", tied))
            values = {**text.values, "tie_word_embeddings": tied}
        self.stated = dict(values)
        self._spellings = SPELLINGS.get(self.model_type, {})
        for ours, theirs in self._spellings.items():
            if values.get(theirs) is not None:
                self.stated[ours] = values[theirs]
            elif ours == "hidden_act":  # Old Gemma configs hold a stale one that nothing reads.
                self.stated.pop(ours, None)
        super().__init__(MODEL_TYPES[self.model_type].defaults | self.stated, origin)

        self.vocab, self.width = self.count("vocab_size"), self.count("hidden_size")
        self.layers, self.heads = self.count("num_hidden_layers"), self.count("num_attention_heads")
        self.context = self.count("max_position_embeddings")
        self.tied = self.flag("tie_word_embeddings")
        if self.vocab > MAX_VOCABULARY:
            raise self.error("vocab_size", f"but the limit is {MAX_VOCABULARY}")
        if self.layers > MAX_LAYERS:
            raise self.error("num_hidden_layers", f"but llama.cpp's limit is {MAX_LAYERS}")

    def spelling(self, key: str) -> str:
        return self._spellings.get(key, key)

    def _of_layer(self, layer: int) -> Settings:
        """Gemma 4 gives its full-attention layers other head sizes and counts."""
        changes: Mapping[str, Any] = {}
        if self.has("per_layer_config"):
            table = self.section("per_layer_config")
            key = next((k for k in table.values if k.isdecimal() and int(k) == layer), "")
            changes = table.section(key).values
        elif self.model_type == "gemma4_text" and self.layer_types[layer] == FULL:
            changes = {"head_dim": self.count("global_head_dim")}
            if self.flag("attention_k_eq_v") and self.has("num_global_key_value_heads"):
                changes["num_key_value_heads"] = self.count("num_global_key_value_heads")
        return Settings({**self.values, **changes}, self.origin) if changes else self

    def head_size(self, layer: int = 0) -> int:
        settings = self._of_layer(layer)
        size = settings.count("head_dim", self.width // self.heads)
        if size > MAX_HEAD_SIZE:
            raise settings.error("head_dim", f"but the limit on a head's size is {MAX_HEAD_SIZE}")
        return size

    def kv_heads(self, layer: int = 0) -> int:
        settings = self._of_layer(layer)
        count = settings.count("num_key_value_heads", self.heads)
        if self.heads % count:
            raise settings.error("num_key_value_heads", f"which does not divide {self.heads} heads")
        return count

    @property
    def hidden(self) -> int:
        """The width inside a feed-forward layer."""
        return self.count(
            "intermediate_size", 4 * self.width if self.model_type == "gpt2" else None
        )

    @property
    def experts(self) -> tuple[int, int]:
        """How many there are, and how many each token uses."""
        count, used = self.count("num_local_experts"), self.count("num_experts_per_tok")
        if count > MAX_EXPERTS:
            raise self.error("num_local_experts", f"but the limit is {MAX_EXPERTS}")
        if used > count:
            raise self.error("num_experts_per_tok", f"but there are only {count} experts")
        return count, used

    @property
    def epsilon(self) -> float:
        key = "layer_norm_epsilon" if self.model_type == "gpt2" else "rms_norm_eps"
        return self.real(key, positive=self.real(key, positive=False) != 0)

    @property
    def activation(self) -> str:
        name = self.word("hidden_act")
        # Gemma's released configs say "gelu" and mean its tanh form; transformers corrects them.
        return (
            "gelu_tanh"
            if (self.model_type, name) == ("gemma", "gelu")
            else _ACTIVATIONS.get(name, name)
        )

    @cached_property
    def rope_layers(self) -> list[bool]:
        if self.model_type != "smollm3":
            return [True] * self.layers
        if self.has("no_rope_layers"):
            listed = self.items("no_rope_layers", int)[: self.layers]
            if len(listed) < self.layers:
                raise self.error("no_rope_layers", f"but must have {self.layers} items")
            return list(map(bool, listed))
        return [bool((i + 1) % self.count("no_rope_layer_interval")) for i in range(self.layers)]

    @cached_property
    def layer_types(self) -> list[str]:
        """How each layer mixes tokens: FULL, SLIDING or LINEAR."""
        family, layers = self.model_type, range(self.layers)
        has_switch = "use_sliding_window" in MODEL_TYPES[family].defaults
        windowed = self.has("sliding_window") and (
            not has_switch or self.flag("use_sliding_window")
        )
        if family in ("mistral", "mixtral", "ministral3", "phi3", "qwen3_moe"):
            return [SLIDING if windowed else FULL for _ in layers]
        if family in ("llama", "gemma", "granite", "olmo2", "gpt2"):
            return [FULL for _ in layers]
        other = LINEAR if family.startswith("qwen3_5") else SLIDING
        if self.has("layer_types"):
            types = [name.lower() for name in self.items("layer_types", str, self.layers)]
            if not set(types) <= {FULL, other}:
                raise self.error("layer_types", f"but {family} has only {FULL} and {other}")
        elif family in ("qwen2", "qwen3"):
            first = self.count("max_window_layers", least=0)
            types = [SLIDING if i >= first else FULL for i in layers]
        elif family == "smollm3":
            types = [FULL if rotates else SLIDING for rotates in self.rope_layers]
        else:
            key = "full_attention_interval" if other == LINEAR else "sliding_window_pattern"
            period = {"gemma2": 2, "gpt_oss": 2, "gemma4_text": 6}.get(family) or self.count(key)
            types = [other if (i + 1) % period else FULL for i in layers]
        if family == "gemma4_text":
            types[-1] = FULL
        return [FULL if each == SLIDING and not windowed else each for each in types]

    def window(self, layer: int) -> int | None:
        return self.count("sliding_window") if self.layer_types[layer] == SLIDING else None

    def rope(self, layer: int = 0) -> RopeSettings:
        return self.rope_of(self.layer_types[layer], self.head_size(layer))

    def rope_of(self, layer_type: str, head_size: int) -> RopeSettings:
        """transformers 4 has rope_theta and rope_scaling; 5 moves both into rope_parameters."""
        key = "rope_scaling" if self.values.get("rope_scaling") else "rope_parameters"
        # A null stands for the default, as it does in transformers.
        defaults = MODEL_TYPES[self.model_type].defaults
        stated = Settings(
            {key: defaults.get(key)} if not self.has(key) else self.values, self.origin
        )
        section, theta = stated.section(key), self.real("rope_theta", defaults["rope_theta"])
        local = layer_type == SLIDING and self.has("rope_local_base_freq")
        if section.has(FULL) or section.has(SLIDING):
            section = section.section(SLIDING if layer_type == SLIDING else FULL)
        elif local:
            section = Settings({}, self.origin)
        theta = self.real("rope_local_base_freq") if local else theta
        return read_rope(section, self, theta, head_size, legacy_names=self.model_type == "phi3")
