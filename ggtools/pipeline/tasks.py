"""Cuts the work of filling files into independent tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggtools.dtypes import DTYPES, DType
from ggtools.pipeline.plan import Entry, Output
from ggtools.quant.codec import BadValuesError, Guidance, Rows, encode
from ggtools.quant.product import Inputs
from ggtools.tensors import Stored, Tensor

_COPY_BYTES = 1 << 20


class Use(NamedTuple):
    """An entry, the index of its output, and its offset there."""

    entry: Entry
    output: int
    offset: int


class Target(NamedTuple):
    """One encoding of a matrix, and each (output, offset of its first row) that receives it."""

    dtype: DType
    guidance: Guidance | None
    verbatim: bool
    places: list[tuple[int, int]]


@dataclass(slots=True)
class Task:
    """Reads some rows once and encodes them for every output. It can be sent to another host."""

    name: str
    rows: Tensor
    first_row: int
    """Where `rows` start in the targets' matrix."""
    targets: Sequence[Target]
    inputs: Inputs | None = None
    """What to multiply by the rows, while they are at hand."""

    def read(self) -> Rows:
        return self.rows.read(0, self.rows.rows)

    def encode(self, data: Rows) -> list[Rows]:
        source = self.rows.dtype
        try:
            return [
                data if target.verbatim else encode(data, source, target.dtype, target.guidance)
                for target in self.targets
            ]
        except BadValuesError as error:
            raise error.naming(self.name) from None

    def run(self) -> list[Rows]:
        """The rows for each target, and then the bytes of any product."""
        data = self.read()
        results = self.encode(data)
        if self.inputs:
            results.append(self.inputs.times(data, self.rows.dtype).view(np.uint8))
        return results


def uses_by_tensor(outputs: Sequence[Output]) -> dict[Tensor, list[Use]]:
    uses: dict[Tensor, list[Use]] = {}
    for index, output in enumerate(outputs):
        for entry, offset in zip(output.entries, output.offsets, strict=True):
            if not entry.supplied:
                uses.setdefault(entry.tensor, []).append(Use(entry, index, offset))
    return uses


def _targets(
    uses: Sequence[Use], expert: int, first_row: int, guidance: Guidance | None
) -> list[Target]:
    targets: dict[tuple[DType, int], Target] = {}
    for entry, output, offset in uses:
        own = entry.guidance[expert % len(entry.guidance)] if entry.guidance else None
        chosen = guidance or own
        key = entry.dtype, id(chosen)
        if key not in targets:
            targets[key] = Target(entry.dtype, chosen, entry.verbatim, [])
        start = offset + entry.dtype.nbytes(first_row * entry.tensor.columns)
        targets[key].places.append((output, start))
    return list(targets.values())


def matrix_tasks(
    uses: Sequence[Use],
    weights: int,
    experts: range | None = None,
    guidance: Guidance | None = None,
    inputs: Inputs | None = None,
) -> Iterator[Task]:
    """For a whole tensor, or some of its `experts`. `guidance` takes the place of the entries'.

    The bytes do not depend on `weights`, a task's size.
    """
    entry = uses[0].entry
    tensor = matrix = entry.tensor
    first_row = 0
    if experts is not None:
        height = tensor.rows // tensor.shape[0]
        first_row = experts.start * height
        matrix = tensor.window(first_row, (len(experts) * height, tensor.columns))
    targets = _targets(uses, experts.start if experts else 0, first_row, guidance)
    for start, stop in matrix.chunks(weights):
        rows = matrix.window(start, (stop - start, tensor.columns))
        yield Task(entry.name, rows, start, targets, inputs)


def _copy_tasks(use: Use, tensor: Stored) -> Iterator[Task]:
    """Stored bytes are cut without regard to rows, which may be of any length."""
    for start in range(0, tensor.nbytes, _COPY_BYTES):
        count = min(_COPY_BYTES, tensor.nbytes - start)
        piece = Stored(tensor.file, tensor.offset + start, (count,), DTYPES["U8"])
        target = Target(piece.dtype, None, True, [(use.output, use.offset + start)])
        yield Task(use.entry.name, piece, 0, [target])


def tensor_tasks(uses: Sequence[Use], weights: int) -> Iterator[Task]:
    entry = uses[0].entry
    if isinstance(entry.tensor, Stored) and len(uses) == 1 and entry.verbatim:
        yield from _copy_tasks(uses[0], entry.tensor)
    elif max(len(use.entry.guidance) for use in uses) > 1:
        for expert in range(entry.tensor.shape[0]):  # Each has its own guidance.
            yield from matrix_tasks(uses, weights, range(expert, expert + 1))
    else:
        yield from matrix_tasks(uses, weights)
