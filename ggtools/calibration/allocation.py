"""Chooses one type for each tensor: the least total cost within a number of bytes."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from ggtools.dtypes import DType

Options: TypeAlias = Mapping[DType, tuple[int, float]]
"""The bytes and the cost of a tensor in each type."""

_STEPS_PER_TENSOR = 256
_ALIGNMENT = 32


def allocate(tensors: Mapping[str, Options], budget: int, least: int) -> dict[str, DType]:
    """A knapsack over totals in small steps. It uses at least `least` bytes if any choice can."""
    smallest = {
        name: min(size for size, _ in options.values()) for name, options in tensors.items()
    }
    floor = sum(smallest.values())
    unit = max((budget - floor) // (_STEPS_PER_TENSOR * max(len(tensors), 1)), _ALIGNMENT)
    # For each total of rounded-up extra bytes: the least cost, and its true extra bytes.
    costs = np.full((budget - floor) // unit + 1, np.inf)
    costs[0], used, picks = 0, np.zeros(len(costs), np.int64), []
    for name, options in tensors.items():
        new_costs = np.full_like(costs, np.inf)
        new_used = used.copy()
        pick = np.zeros(len(costs), np.uint8)
        for index, (size, cost) in enumerate(options.values()):
            extra = size - smallest[name]
            if (steps := -(-extra // unit)) < len(costs):
                kept = len(costs) - steps
                better = costs[:kept] + cost < new_costs[steps:]
                np.copyto(new_costs[steps:], costs[:kept] + cost, where=better)
                np.copyto(new_used[steps:], used[:kept] + extra, where=better)
                pick[steps:][better] = index
        costs, used = new_costs, new_used
        picks.append(pick)

    reachable = np.isfinite(costs)
    enough = min(least - floor, used[reachable].max())
    total, chosen = int(np.where(reachable & (used >= enough), costs, np.inf).argmin()), {}
    for (name, options), pick in zip(reversed(list(tensors.items())), reversed(picks), strict=True):
        chosen[name] = list(options)[pick[total]]
        total -= -(-(options[chosen[name]][0] - smallest[name]) // unit)
    return chosen
