"""What `--size`, `--bits` and `--calibrate best` may choose from, and how much they may spend."""

import math
from collections.abc import Callable, Mapping

from ggtools.conversion import choose
from ggtools.dtypes import DTYPES, DType
from ggtools.errors import GGToolsError
from ggtools.formats import gguf
from ggtools.formats.checkpoint import Checkpoint
from ggtools.units import format_size, parse_size

FULLNESS = 0.99
_CANDIDATES = (
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "Q2_K",
    "IQ3_XXS",
    "Q3_K",
    "IQ3_S",
    "IQ4_XS",
    "Q4_K",
    "IQ4_NL",
    "Q4_1",
    "Q5_K",
    "Q5_0",
    "Q5_1",
    "Q6_K",
    "Q8_0",
    "BF16",
)


def stated_budget(model: Checkpoint, size: int | str | None, bits: float | None) -> int | None:
    if size is not None and bits is not None:
        raise GGToolsError("give --size or --bits, not both")
    if bits is not None and not 0 < bits < math.inf:
        raise GGToolsError(f"--bits must be positive, not {bits}")
    if size is not None:
        return parse_size(size)
    return None if bits is None else int(bits * model.parameters / 8)


def _smaller_than(top: DType, columns: int) -> list[DType]:
    """The types worth trying for rows of this length, the smallest first."""
    types = (DTYPES[name] for name in _CANDIDATES)
    return [dtype for dtype in types if columns % dtype.block == 0 and dtype.bits < top.bits]


class Budget:
    """`file_size` gives the exact bytes, headers included, of a choice of types."""

    def __init__(
        self,
        model: Checkpoint,
        choices: choose.Choices,
        file_size: Callable[[Mapping[str, DType]], int],
    ) -> None:
        self.file_size = file_size
        unit = gguf.alignment(model.metadata)
        self.lossless, _ = choose.choose_types(model, None, choices)
        self.options: dict[str, dict[DType, int]] = {}
        for name in choose.quantizable(model):
            tensor = model.tensors[name]
            top = self.lossless[name]
            if choose.is_lossy(tensor.dtype) and tensor.dtype.name != "MXFP4":
                choose.check_requantizing(model, [name], choices)
            fixed = name in choices.forced or (choose.is_lossy(top) and not choices.requantize)
            types = [top] if fixed else [*_smaller_than(top, tensor.columns), top]
            self.options[name] = {t: gguf.stored_size(tensor.count, t, unit) for t in types}

    def smallest(self) -> dict[str, DType]:
        return self.lossless | {name: next(iter(sizes)) for name, sizes in self.options.items()}

    def check(self, limit: int) -> None:
        if limit < (least := self.file_size(self.smallest())):
            raise GGToolsError(
                f"a budget of {limit:,} bytes cannot be met: the smallest possible file has "
                f"{least:,} bytes ({format_size(least)})"
            )

    def spend(
        self,
        limit: int,
        pick: Callable[[Mapping[str, Mapping[DType, int]], int, int], dict[str, DType]],
    ) -> dict[str, DType]:
        """The types that `pick` chooses, given the options and their most and fewest bytes."""
        if self.file_size(self.lossless) <= limit:
            return self.lossless
        floor = sum(next(iter(sizes.values())) for sizes in self.options.values())
        room = limit - self.file_size(self.smallest()) + floor
        while True:
            types = self.lossless | pick(self.options, room, room - int(limit * (1 - FULLNESS)))
            if (excess := self.file_size(types) - limit) <= 0:
                return types
            room = max(room - excess, floor)  # More parts of a split file need more headers.
