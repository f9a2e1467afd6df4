"""Integers packed into 32-bit words: compressed-tensors, GPTQ and AWQ."""

from collections.abc import Sequence

import numpy as np

from ggtools.quant.codec import Floats
from ggtools.quant.scaled import decode_scaled
from ggtools.source.quantized.parts import Decoded, Module
from ggtools.tensors import Tensor, transposed

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # The field of a word that holds each of eight rows.


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unpack_straddling(words: Tensor, start: int, stop: int, bits: int) -> np.ndarray:
    """As `_unpack_rows`, for fields that may run on into the next row of words."""
    top = start * bits // 32
    data = words.read(top, words_for(stop, bits)).view("<u4").astype(np.uint64)
    data[:-1] |= data[1:] << np.uint64(32)
    index, shifts = np.divmod(np.arange(start, stop) * bits, 32)
    return np.asarray(data[index - top] >> shifts[:, None].astype(np.uint64)).astype(np.uint8)


def _unpack_rows(
    words: Tensor, start: int, stop: int, bits: int, awq: bool = False, less_one: bool = False
) -> np.ndarray:
    """Rows `start` to `stop`, a byte each, from words that each hold several rows' fields.

    With `less_one`, 1 is added. GPTQModel (utils/model.py) takes it from whole words where fields
    fill them evenly, so a field of 0 borrows from its neighbour, and adding must carry.
    """
    mask = (1 << bits) - 1
    if 32 % bits:
        return np.asarray(_unpack_straddling(words, start, stop, bits) + np.uint8(less_one) & mask)
    per_word = 32 // bits
    data = words.read(start // per_word, -(-stop // per_word)).view("<u4")
    if less_one:
        data = data + np.uint32(0xFFFFFFFF // mask)
    out = np.empty((len(data), per_word, words.columns), np.uint8)
    for row, field in enumerate(_AWQ_FIELDS if awq else range(per_word)):
        out[:, row] = data >> field * bits
    out &= mask
    return out.reshape(-1, words.columns)[start % per_word :][: stop - start]


class PackedRows(Decoded):
    """compressed-tensors packs weights along each row, and zeros along the rows."""

    def __init__(self, module: Module, widths: Sequence[int]) -> None:
        """`widths` are the numbers of bits that the settings give to any module."""
        stated = module.take("weight_shape", "I64", "I32", shape=(2,))
        super().__init__(tuple(int(size) for size in stated.array()))
        self.packed = module.take("weight_packed", "I32")
        fitting = [
            b for b in widths if self.packed.shape == (self.rows, words_for(self.columns, b))
        ]
        module.require(len(fitting) == 1, "weight_packed", self.packed)
        self.bits = fitting[0]
        self.scales = module.take("weight_scale")
        count = self.scales.columns
        module.require(
            self.scales.shape == (self.rows, count) and self.columns % count == 0,
            "weight_scale",
            self.scales,
        )
        self.groups, self.zeros = module.groups("weight_g_idx", self.columns, count), None
        if "weight_zero_point" in module:
            self.zeros = module.take(
                "weight_zero_point", "I32", shape=(words_for(self.rows, self.bits), count)
            )

    def compute(self, start: int, stop: int) -> Floats:
        zeros = (
            _unpack_rows(self.zeros, start, stop, self.bits) if self.zeros else 1 << self.bits - 1
        )
        codes = self.packed.read(start, stop)
        scales = self.scales.values(start, stop)
        return decode_scaled(codes, f"U{self.bits}", self.columns, scales, self.groups, zeros)


class PackedColumns(Decoded):
    """GPTQ and AWQ store the transpose. GPTQ packs along the inputs, AWQ along the outputs."""

    def __init__(self, module: Module, bits: int, form: str, group_size: int) -> None:
        packed = module.take("qweight", "I32")
        scales = module.take("scales")
        self.bits = bits
        self.awq = form == "gemm"
        self.zeros_are_less_one = form == "gptq"
        super().__init__((scales.columns, packed.rows if self.awq else packed.rows * 32 // bits))
        words, spare = divmod(self.rows * bits, 32)
        module.require(len(scales.shape) == 2 and not spare, "scales", scales)
        module.require(packed.shape[1:] == (words if self.awq else self.rows,), "qweight", packed)
        zeros = module.take("qzeros", "I32", shape=(scales.rows, words))
        self.parts = tuple(map(transposed, (packed, zeros, scales)))
        self.groups = module.groups("g_idx", self.columns, scales.rows, group_size)

    def compute(self, start: int, stop: int) -> Floats:
        packed, zeros, scales = self.parts
        codes = (
            _unpack_rows(packed, start, stop, self.bits, True)
            if self.awq
            else packed.read(start, stop)
        )
        offsets = _unpack_rows(zeros, start, stop, self.bits, self.awq, self.zeros_are_less_one)
        kind = "U8" if self.awq else f"U{self.bits}"
        return decode_scaled(
            codes, kind, self.columns, scales.values(start, stop), self.groups, offsets
        )
