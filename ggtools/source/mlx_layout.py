"""How mlx-lm's weights of one family differ from transformers', beyond what all families share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class MlxLayout:
    names: Mapping[str, str] = field(default_factory=dict)
    """For a part of one of mlx-lm's names, between dots, what transformers has in its place."""
    halves: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For a module of transformers', the two that hold its upper and its lower rows."""
    shifted_norms: tuple[str, ...] = ()
    """How the names end of norms to which mlx-lm adds 1, as it turns the convolutions."""
    multipliers: Mapping[str, float | np.ndarray] = field(default_factory=dict)
    """What it folds into a module's weight at that time: one number, or one for each row."""
    unheeded: tuple[str, ...] = ()
    """Keys of config.json that matter in this model, but that mlx-lm does not apply."""

    def renamed(self, name: str) -> str:
        for theirs, usual in self.names.items():
            name = name.replace(f".{theirs}.", f".{usual}.")
        return name
