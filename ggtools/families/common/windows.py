"""Which layers have a sliding window, as GGUF keys and back: load_swa_pattern in llama.cpp."""

from typing import Any

from ggtools.families.common.blueprint import Blueprint
from ggtools.formats.header import Header
from ggtools.source.config import FULL, SLIDING, periodic_layer_types

WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"


def full_attention_period(types: list[str]) -> int | None:
    """Every how many layers one has full attention. None if that is irregular."""
    period = types.index(FULL) + 1 if FULL in types else len(types) + 1
    is_regular = all((kind == FULL) == ((i + 1) % period == 0) for i, kind in enumerate(types))
    return period if is_regular else None


def require_window(blueprint: Blueprint) -> None:
    config = blueprint.config
    if SLIDING not in config.layer_types:
        key = "layer_types" if config.has("sliding_window") else "sliding_window"
        raise blueprint.refusal(key, "needs a layer with a sliding window")


def add_window(blueprint: Blueprint, usual_period: int) -> None:
    """A period is preferred to a list, since more versions of llama.cpp read it.

    llama.cpp aborts if no layer slides. Then all do, in a window as long as the context.
    """
    config = blueprint.config
    types = config.layer_types
    if SLIDING not in types:
        blueprint.set_key(WINDOW, config.context_length)
        blueprint.set_key(PATTERN, 0)
        blueprint.inexpressible.update(("sliding_window", "layer_types"))
        blueprint.need_recent_runtime("its lack of a sliding window")
        return
    blueprint.set_key(WINDOW, config.count("sliding_window"))
    if (period := full_attention_period(types)) is None:
        blueprint.set_key(PATTERN, [kind == SLIDING for kind in types])
        blueprint.need_recent_runtime("its irregular pattern of sliding layers")
    elif types != periodic_layer_types(len(types), usual_period):
        blueprint.set_key(PATTERN, period)


def restore_window(header: Header, usual_period: int, usual_window: int = 0) -> dict[str, Any]:
    window = header.count(WINDOW, usual_window)
    if not window:
        types = [FULL] * header.layers
    elif header.is_array(PATTERN):
        types = [SLIDING if each else FULL for each in header.per_layer(PATTERN)]
    else:
        types = periodic_layer_types(header.layers, header.count(PATTERN, usual_period))
    return {"sliding_window": window or header.count("context_length"), "layer_types": types}
