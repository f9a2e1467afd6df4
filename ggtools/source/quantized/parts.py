"""What all schemes share: taking a weight's parts out of a checkpoint, with checks."""

from abc import abstractmethod

import numpy as np

from ggtools.dtypes import BF16, DTYPES, F32, DType
from ggtools.errors import GGToolsError
from ggtools.quant.codec import Floats, Rows, is_float
from ggtools.source.settings import Settings
from ggtools.tensors import Shape, Stored, Tensor


class Module:
    """The tensors that together make one weight. Each leaves the checkpoint when it is taken."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self.tensors = tensors
        self.prefix = prefix

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self.tensors

    def take(self, part: str, *types: str, shape: Shape | None = None) -> Stored:
        """Without `types`, any type that scales come in will do."""
        tensor = self.tensors.pop(self.prefix + part, None)
        if not isinstance(tensor, Stored):
            raise GGToolsError(f"the quantized weights lack {self.prefix}{part}")
        fits = (
            tensor.dtype.name in types
            if types
            else is_float(tensor.dtype) or tensor.dtype.name == "F8_E8M0"
        )
        self.require(fits and tensor.count > 0 and shape in (None, tensor.shape), part, tensor)
        return tensor

    def require(self, condition: bool, part: str, tensor: Tensor) -> None:
        if not condition:
            raise GGToolsError(
                f"tensor {self.prefix}{part} is {tensor.dtype} {list(tensor.shape)}, "
                "which does not fit quantization_config or the tensors beside it"
            )

    def groups(self, part: str, columns: int, count: int, size: int = 0) -> int | np.ndarray:
        """Each column's group if `part` lists them out of order, or else the size of a group."""
        size = size if size > 0 else -(-columns // count)
        index = np.arange(columns) // size
        if part in self:
            tensor = self.take(part, "I32", shape=(columns,))
            listed = tensor.read(0, 1).view("<i4")[0]
            self.require(listed.min() >= 0 and listed.max() < count, part, tensor)
            return size if np.array_equal(listed, index) else listed
        if index[-1] + 1 != count:
            raise GGToolsError(
                f"{self.prefix}weight has {count} groups of scales, which does not fit "
                f"group_size {size}"
            )
        return size


def modules_with(tensors: dict[str, Tensor], part: str) -> list[Module]:
    return [Module(tensors, name.removesuffix(part)) for name in tensors if name.endswith(part)]


def flat(tensor: Stored, start: int, stop: int, dtype: DType | None = None) -> Stored:
    """Items `start` to `stop` of a tensor, whatever its shape."""
    dtype = dtype or tensor.dtype
    return Stored(tensor.file, tensor.offset + start * dtype.size, (stop - start,), dtype)


def retyped(tensor: Stored, type_name: str) -> Stored:
    """For libraries that store 8-bit floats as plain bytes."""
    return Stored(tensor.file, tensor.offset, tensor.shape, DTYPES[type_name])


def raw_bytes(tensor: Stored, start: int, stop: int) -> Rows:
    return flat(tensor, start, stop, DTYPES["U8"]).read(0, 1)


def checked_bits(settings: Settings, key: str, allowed: tuple[int, ...]) -> int:
    if settings.count(key) not in allowed:
        raise settings.error(key, f"but only {', '.join(map(str, allowed))} bits can be decoded")
    return settings.count(key)


class Decoded(Tensor):
    """A weight computed from its quantized parts. By default it is written as BF16."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, F32, BF16)

    def read(self, start: int, stop: int) -> Rows:
        return np.ascontiguousarray(self.compute(start, stop)).view(np.uint8)

    @abstractmethod
    def compute(self, start: int, stop: int) -> Floats: ...
