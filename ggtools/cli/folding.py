"""Folds the tensors that repeat from layer to layer, and from expert to expert, into one row."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggtools.ops.dump import TensorInfo

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?=\.)")


def _ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3,6,9"."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _places(numbers: Iterable[Sequence[int]]) -> str:
    """The layers, each with its experts if there is a second number."""
    experts: dict[int, list[int]] = defaultdict(list)
    for layer, *expert in numbers:
        experts[layer] += expert
    layers: dict[str, list[int]] = defaultdict(list)
    for layer, each in experts.items():
        layers[_ranges(each)].append(layer)
    return "; ".join(
        f"{_ranges(each)} x {inner}" if inner else _ranges(each) for inner, each in layers.items()
    )


def fold(tensors: Sequence["TensorInfo"]) -> list[tuple[str, "TensorInfo", str]]:
    """A name, a tensor and the layers, for each set that differs only in the names' numbers."""
    sets: dict[str, dict[object, list[TensorInfo]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        pattern = _NUMBER.sub("*", tensor.name, count=2)
        has_number = pattern != tensor.name
        sets[pattern][tensor.dimensions, tensor.type, has_number].append(tensor)
    rows = []
    for pattern, kinds in sets.items():
        for first, *others in kinds.values():
            if others:
                numbers = ([*map(int, _NUMBER.findall(t.name)[:2])] for t in (first, *others))
                rows.append((pattern, first, _places(numbers)))
            else:
                rows.append((first.name, first, ""))
    return rows
