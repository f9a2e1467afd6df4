"""A source's draft (MTP) layer, which predicts the token after next. transformers ignores it."""

from ggtools.source import quantized, zeros
from ggtools.source.config import FULL, Config
from ggtools.source.loading import Source
from ggtools.tensors import Tensor

ROOT = "mtp"


def draft_tensors(source: Source) -> dict[str, Tensor]:
    """As floats, under their released names. config.json may announce a layer that is not there."""
    if not source.drafts:
        return {}
    config = source.config
    floats = quantized.decode_all(zeros.watch_all(source.drafts, config), config, source.folder)
    return {name.removeprefix(config.root): tensor for name, tensor in floats.items()}


def similar_layer(config: Config) -> int:
    """The draft layer has the sizes of any layer with full attention."""
    if FULL not in config.layer_types:
        raise config.error("layer_types", "but a draft layer needs one with full attention")
    return config.layer_types.index(FULL)
