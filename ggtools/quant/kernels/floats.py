"""Conversions between float32, float16 and bfloat16, all rounding to nearest even.

They use integer arithmetic, so they need no CPU support for 16-bit floats.
"""

from ggtools import dtypes
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    bits_of,
    from_bits,
    inline,
    ints,
    largest,
    load_columns,
    load_halves,
    load_words,
    maximum,
    minimum,
    stack,
    store_halves,
    store_words,
    where,
    where_ints,
)

F32, F16, BF16 = (dtypes.FLOATS.index(each) for each in (dtypes.F32, dtypes.F16, dtypes.BF16))
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23
_BAND = 256  # Rows transposed in one go, so that each cache line of the output is filled at once.


@inline
def from_half(half: Vector) -> Vector:
    exponent = half & 0x7C00
    normal = ((half & 0x7FFF) << 13) + _REBIAS
    subnormal = bits_of(from_bits(normal + (1 << 23)) - 2.0**-14)
    bits = where_ints(exponent == 0, subnormal, normal)
    bits = where_ints(exponent == 0x7C00, normal + _REBIAS, bits)
    return from_bits(bits | (half & 0x8000) << 16)


@inline
def to_half(value: Vector) -> Vector:
    """Values beyond the range of float16 become infinite."""
    bits = bits_of(value) & MAGNITUDE
    normal = (bits - _REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13
    # Adding 0.5 leaves the multiples of 2**-24 in the low bits, rounded by the FPU.
    subnormal = bits_of(from_bits(bits) + 0.5) - 0x3F000000
    half = where_ints(bits < _REBIAS + (1 << 23), subnormal, minimum(normal, 0x7C00))
    return half | bits_of(value) >> 16 & 0x8000


@inline
def half_unit(value: Vector) -> Vector:
    """A float16 unit for sub-scales. Subnormals round up, lest the largest sub-block clip."""
    return from_half(to_half(value + where(value > 0, 2.0**-25, where(value < 0, -(2.0**-25), 0))))


@inline
def to_bfloat(value: Vector) -> Vector:
    bits = bits_of(value)
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@inline
def widen(half: Vector, kind: int) -> Vector:
    """The value of the 16-bit float in the low half of each lane."""
    return from_bits(half << 16) if kind == BF16 else from_half(half)


def build_cast() -> Kernel:
    def cast(source: int, source_kind: int, count: int, out: int, out_kind: int) -> int:
        """Convert a multiple of 16 floats, or with `out` 0 only scan them.

        Returns the float32 bits of the largest magnitude; NaN counts as the largest.
        """
        peak = ints(0)
        for i in range(0, count, LANES):
            if source_kind == F32:
                value = from_bits(load_words(source + 4 * i))
            else:
                value = widen(load_halves(source + 2 * i), source_kind)
            bits = bits_of(value)
            peak = maximum(peak, bits & MAGNITUDE)
            if out == 0:
                continue
            if out_kind == F32:
                store_words(out + 4 * i, bits)
            elif out_kind == F16:
                store_halves(out + 2 * i, to_half(value))
            else:
                store_halves(out + 2 * i, to_bfloat(value))
        return int(largest(peak))

    return cast


def build_transpose() -> Kernel:
    def transpose(
        source: int,
        stride: int,
        height: int,
        width: int,
        size: int,
        half: int,
        out: int,
        pitch: int,
    ) -> int:
        """Items of 2 or 4 bytes, a tile or more. The last tiles overlap their neighbours.

        With `half` 0 or 1, only that half of each 4-byte item is kept.
        The output's rows are `pitch` items apart.
        """
        words = stack(LANES, ints(0))
        tile_width = 4 * LANES // size
        out_size = size if half < 0 else 2
        for band in range(0, height, _BAND):
            for across in range(0, width * size, 4 * LANES):
                left = min(across // size, width - tile_width)
                for down in range(band, min(band + _BAND, height), LANES):
                    top = min(down, height - LANES)
                    load_columns(words, source + top * stride + size * left, stride, LANES - 1)
                    corner = out + out_size * (left * pitch + top)
                    for i in range(LANES):
                        if half >= 0:
                            kept = words[i] >> 16 if half else words[i]
                            store_halves(corner + 2 * i * pitch, kept)
                        elif size == 4:
                            store_words(corner + 4 * i * pitch, words[i])
                        else:
                            store_halves(corner + 4 * i * pitch, words[i])
                            store_halves(corner + (4 * i + 2) * pitch, words[i] >> 16)
        return 0

    return transpose
