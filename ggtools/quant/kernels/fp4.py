"""The decoder for MXFP4 and NVFP4, after dequantize_row_* in ggml's ggml-quants.c.

| MXFP4 | e: 1  | q: 16 |    One scale, a power of two, for 32 weights.
| NVFP4 | d: 4  | q: 32 |    An unsigned E4M3 scale for each 16 of 64 weights.

Of the weights that share a scale, the first half are the low nibbles, and the rest the high ones.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ggtools.dtypes import MXFP4, NVFP4
from ggtools.quant.kernels import simd
from ggtools.quant.kernels.floats import from_half
from ggtools.quant.kernels.simd import (
    ADDRESS,
    I8,
    I32,
    INTS,
    LANES,
    Kernel,
    Vector,
    bits_of,
    from_bits,
    inline,
    ints,
    store_words,
    to_floats,
    where,
)

_MX_BYTES = MXFP4.size
_NV_BYTES = NVFP4.size
_NV_SCALES = NVFP4.block // LANES


@inline
def from_e2m1(code: Vector) -> Vector:
    """0, 0.5, 1, 1.5, 2, 3, 4 or 6, and negative if bit 3 is set. Higher bits are ignored."""
    level = code & 7
    size = where(level < 2, to_floats(level) * 0.5, from_bits((level << 22) + (126 << 23)))
    return from_bits(bits_of(size) | (code & 8) << 28)


def _build_load_nibbles(count: int) -> Kernel:
    """`count` bytes fill the lanes: first with their low nibbles, then with the high ones."""

    def emit(builder: Any, address: Any) -> Any:
        data = simd.load(builder, address, ir.VectorType(I8, count))
        order = ir.Constant(INTS.llvm, [i % count for i in range(LANES)])
        spread = builder.zext(builder.shuffle_vector(data, data, order), INTS.llvm)
        return builder.lshr(spread, ir.Constant(INTS.llvm, [i // count * 4 for i in range(LANES)]))

    return simd.primitive(INTS, (ADDRESS,), emit)


_load_byte = simd.primitive(
    types.int32, (ADDRESS,), lambda b, at: b.zext(simd.load(b, at, I8), I32)
)
_load_sixteen = _build_load_nibbles(LANES)
_load_eight = _build_load_nibbles(LANES // 2)


@inline
def _store(out: int, codes: Vector, scale: Vector) -> None:
    store_words(out, bits_of(from_e2m1(codes) * scale + 0.0))  # ggml has no negative zero.


def build_decode_mxfp4() -> Kernel:
    def decode(source: int, blocks: int, out: int) -> int:
        for block in range(blocks):
            at = source + _MX_BYTES * block
            e = _load_byte(at)
            scale = from_bits(ints(e << 23 if e else 1 << 22))
            codes = _load_sixteen(at + 1)
            _store(out + 8 * LANES * block, codes, scale)
            _store(out + 8 * LANES * block + 4 * LANES, codes >> 4, scale)
        return 0

    return decode


def build_decode_nvfp4() -> Kernel:
    def decode(source: int, blocks: int, out: int) -> int:
        for block in range(blocks):
            at = source + _NV_BYTES * block
            for group in range(_NV_SCALES):
                d = ints(_load_byte(at + group))
                scale = where(d == 0x7F, 0.0, from_half((d & 0x7F) << 7) * 256)
                codes = _load_eight(at + _NV_SCALES + LANES // 2 * group)
                _store(out + 4 * LANES * (_NV_SCALES * block + group), codes, scale)
        return 0

    return decode
