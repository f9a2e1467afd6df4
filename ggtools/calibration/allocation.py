"""Chooses one type for each tensor: the least total cost within a number of bytes."""

import bisect
import functools
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from ggtools.calibration import speed
from ggtools.dtypes import DType

Options: TypeAlias = Mapping[DType, tuple[int, float]]
"""The bytes and the cost of a tensor in each type."""

_STEPS_PER_TENSOR = 256
_ALIGNMENT = 32
_PRICES = np.geomspace(1e-3, 1e3, 256)
"""Of time, relative to the free choice's cost over its time."""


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
        costs = new_costs
        used = new_used
        picks.append(pick)

    reachable = np.isfinite(costs)
    enough = min(least - floor, used[reachable].max())
    total = int(np.where(reachable & (used >= enough), costs, np.inf).argmin())
    chosen = {}
    for (name, options), pick in zip(reversed(list(tensors.items())), reversed(picks), strict=True):
        chosen[name] = list(options)[pick[total]]
        total -= -(-(options[chosen[name]][0] - smallest[name]) // unit)
    return chosen


def allocate_in_time(
    tensors: Mapping[str, Options], budget: int, least: int, work: Mapping[str, float], time: float
) -> dict[str, DType]:
    """`allocate`, with the lowest price on time that keeps the generation time within `time`."""
    free = allocate(tensors, budget, least)
    if (free_time := speed.generation_time(free, work)) <= time:
        return free
    unit = sum(tensors[name][dtype][1] for name, dtype in free.items()) / free_time

    @functools.cache
    def choice(price: float) -> dict[str, DType]:
        priced = {
            name: {
                dtype: (size, cost + price * unit * work.get(name, 0) * speed.cost(dtype))
                for dtype, (size, cost) in options.items()
            }
            for name, options in tensors.items()
        }
        return allocate(priced, budget, least)

    def is_fast(price: float) -> bool:
        return speed.generation_time(choice(price), work) <= time

    prices = _PRICES.tolist()
    return choice(prices[bisect.bisect_left(prices[:-1], True, key=is_fast)])
