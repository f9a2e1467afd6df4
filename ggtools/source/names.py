"""One spelling for tensor names, whatever wrapped the model when it was saved."""

import re

from ggtools.source.config import Config

_WRAPPING = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PREFIXES = re.compile(
    r"^((module|base_model|language_model|text_model|model|transformer|backbone)\.)+"
)
_UNREAD = "unread."
_BUFFERS = re.compile(r"rotary_emb\.(original_)?inv_freq$|\.(attn|attention)\.(masked_)?bias$")
_OTHER_PARTS = re.compile(
    r"(visual|vision_tower|vision_model|audio_tower|embed_vision|embed_audio"
    r"|vision_adapter|vision_projection|mm_projector|multi_modal_projector|connector|mtp)\."
)
_PART_SPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
"""Released checkpoints and transformers 5 differ in these (conversion_mapping.py)."""


def canonical(name: str, config: Config) -> str:
    """The name in the family's plain causal language model."""
    bare = _PREFIXES.sub("", _WRAPPING.sub("", name))
    for other, usual in _PART_SPELLINGS.items():
        bare = bare.replace(other, usual)
    for new, released in config.renamed_modules.items():
        bare = bare.replace(f".{new}.", f".{released}.")
    return config.plain_name(bare) or _UNREAD + bare


def is_buffer(name: str) -> bool:
    """Whether a tensor is derived from the settings, or of no use to the model's task."""
    return name.startswith(_UNREAD) or _BUFFERS.search(name) is not None


def other_part(name: str) -> str | None:
    """The part of a larger model, such as its vision tower, to which a tensor belongs."""
    match = _OTHER_PARTS.match(name.partition(".")[2])
    return match[1] if match else None
