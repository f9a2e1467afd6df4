"""Keys that llama.cpp reads for every architecture, in `load_hparams` of src/llama-model.cpp.

It checks each one's type, even where the graph has no use for it. Those that the graphs here do
not model are reported whenever they depart from the default.
"""

from collections.abc import Iterator

from ggtools.formats.header import Header, UnloadableError
from ggtools.formats.scales import FOUR_BIT_INPUTS, PRECISION_NAMES

ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
_ALWAYS_READ = (
    "vocab_size",
    "classifier.pooling_type",
    "expert_group_used_count",
    "rope.scaling.original_context_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scaling.factor",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.alpha",
    "rope.scaling.finetuned",
    "attention.causal",
)
_SAME_IN_SLIDING_LAYERS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_HEADS = ("classifier.activation", "classifier.output_labels")
_WEIGHT_CHANGES = ("prism.hadamard.",)


def _check_precisions(header: Header) -> None:
    """llama_prec_policy::load. It says only how finely a GPU rounds some weights' inputs."""
    names = header.checkpoint.get(PRECISION_NAMES)
    flags = header.checkpoint.get(FOUR_BIT_INPUTS)
    is_list = isinstance(names, list) and isinstance(flags, list) and len(names) == len(flags)
    if names is not None and not (is_list and all(isinstance(flag, bool) for flag in flags)):
        raise UnloadableError(f"key {FOUR_BIT_INPUTS} must have a bool for each {PRECISION_NAMES}")


def check_types(header: Header) -> None:
    for key in _ALWAYS_READ:
        header.check_type(key)
    header.count("general.file_type", 0)
    header.text("general.name", "")
    header.per_layer("feed_forward_length", 0)
    if (kind := header.text("rope.scaling.type", "linear")) not in ROPE_SCALINGS:
        raise header.error("rope.scaling.type", f"is {kind!r}, which llama.cpp does not know")
    _check_precisions(header)
    count = header.count("expert_count", 0)
    used = max(header.per_layer("expert_used_count", 0))
    if used > count or (count and not used):
        raise header.error("expert_used_count", f"is {used}, but there are {count} experts")


def expert_groups(header: Header) -> tuple[int, int]:
    """How many there are, and from how many a token chooses."""
    count = header.count("expert_count")
    groups = header.count("expert_group_count", 0)
    if groups >= count or count % max(groups, 1):
        raise header.error("expert_group_count", f"is {groups}, but there are {count} experts")
    if groups <= 1:
        return 1, 1
    return groups, header.positive("expert_group_used_count", most=groups - 1)


def _departing_keys(header: Header, has_experts: bool, own_sliding_sizes: bool) -> Iterator[str]:
    width = header.count("embedding_length")
    usual = {
        "classifier_free_guidance": not header.flag("classifier_free_guidance", False),
        "expert_count": has_experts or not header.count("expert_count", 0),
        "expert_group_count": header.count("expert_group_count", 0) == 0 or has_experts,
        "rope.section_order": header.text("rope.section_order", "tyxz") == "tyxz",
    }
    yield from (key for key, is_usual in usual.items() if not is_usual)
    if "decision.labels" in header:
        yield "decision.labels"
    if own_sliding_sizes:
        return
    head_size = header.count(
        "attention.key_length", width // header.per_layer("attention.head_count")[0]
    )
    for key in _SAME_IN_SLIDING_LAYERS:
        full = header.count(key, head_size)
        if header.count(f"{key}_swa", full) != full:
            yield f"{key}_swa"


def describe(header: Header, key: str) -> str:
    value = str(header.checkpoint.get(key))[:60]
    return (
        f"key {key} is {value}, which changes what llama.cpp does; the source has no such setting"
    )


def pooling_departures(header: Header) -> set[str]:
    """For a language model: keys that are modelled only in embedders and rerankers."""
    keys = [key for key in _HEADS if key in header]
    if header.count("embedding_length_out", 0) not in (0, header.count("embedding_length")):
        keys.append("embedding_length_out")
    return {describe(header, header.full_key(key)) for key in keys}


def departures(header: Header, has_experts: bool, own_sliding_sizes: bool) -> set[str]:
    keys = [header.full_key(key) for key in _departing_keys(header, has_experts, own_sliding_sizes)]
    keys += [key for key in header.checkpoint.metadata if key.startswith(_WEIGHT_CHANGES)]
    return {describe(header, key) for key in keys}
