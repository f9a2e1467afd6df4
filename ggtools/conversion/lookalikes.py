"""Finds the known families that a model of an unknown type may be a renamed copy of."""

from contextlib import suppress

from ggtools.errors import GGToolsError
from ggtools.families.common.convert import blueprint_of
from ggtools.families.loading import model_types, parse_config
from ggtools.files import StrPath
from ggtools.formats.folder import read_weights
from ggtools.source.config import Config
from ggtools.source.loading import HEAD, model_tensors, open_folder, read_config_json

_READ_BY_ALL = {"head_dim", "num_key_value_heads", "rope_parameters"}


def _likeness(config: Config) -> int:
    """How many of the family's settings config.json states, less how many it leaves out."""
    return sum(1 if key in config.stated else -1 for key in config.defaults.keys() - _READ_BY_ALL)


def fitting_families(source: StrPath) -> list[str]:
    """Those that account for every tensor, the likeliest first. No weights are downloaded."""
    try:
        folder = open_folder(source, stream=True)
        values = read_config_json(folder)
        weights = read_weights(folder)
    except GGToolsError:
        return []
    likeness = {}
    for family in model_types():
        with suppress(GGToolsError):
            config = parse_config(values, family=family)
            tensors = model_tensors(weights, config, folder, dry_run=True, notes=[])
            blueprint_of(config, HEAD in tensors).assemble(tensors)
            likeness[(config.wrapper or config).model_type] = _likeness(config)
    return sorted(likeness, key=likeness.__getitem__, reverse=True)
