"""The rows of a codebook's grid, each packed into one word, and the weights that they stand for.

A word has the row's code in its low bits, and from bit 12 up a digit for each weight: the
number of its level.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ggtools.quant.kernels.floats import from_half
from ggtools.quant.kernels.packing import build_unpack
from ggtools.quant.kernels.simd import (
    Kernel,
    Vector,
    Vectors,
    bits_of,
    embedded,
    floats,
    from_bits,
    gather,
    inline,
    to_floats,
    where,
)
from ggtools.quant.layouts import Codebook, Layout

FIRST_DIGIT = 12
SHIFT = 0.125
"""IQ1S_DELTA in ggml-common.h."""


@dataclass(frozen=True, eq=False)
class Grid:
    codebook: Codebook
    levels: tuple[float, ...]
    """Evenly spaced, except that the last may lie a little further out."""
    digits: np.ndarray
    """(codes, run)"""

    @property
    def digit_bits(self) -> int:
        return 16 // self.codebook.run

    @property
    def words(self) -> np.ndarray:
        places = FIRST_DIGIT + self.digit_bits * np.arange(self.codebook.run)
        words = (self.digits << places).sum(axis=1) + np.arange(len(self.digits))
        return np.asarray(words, "<i4")


@functools.cache
def grid_of_layout(layout: Layout) -> Grid:
    import gguf  # Only these types need it, and only to compile.

    assert layout.codebook
    source = getattr(gguf.quants, layout.dtype.name)
    source.init_grid()
    digits = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return Grid(layout.codebook, tuple(map(float, source.grid_map)), digits)


def build_level(grid: Grid) -> Kernel:
    """`level(word, signs, i)` is weight i of eight, before its scale."""
    run = grid.codebook.run
    shifted = grid.codebook.signs == "shift"
    bits = grid.digit_bits
    lowest = grid.levels[0]
    highest = grid.levels[-1]
    step = grid.levels[1] - lowest
    top = len(grid.levels) - 1
    uneven = highest != lowest + top * step

    @inline
    def level(word: Vector, signs: Vector, i: int) -> Vector:
        digit = (word >> (FIRST_DIGIT + bits * (i % run))) & ((1 << bits) - 1)
        value = to_floats(digit) * step + lowest
        if uneven:
            value = where(digit == top, highest, value)
        if shifted:
            return value + where(signs == 0, SHIFT, -SHIFT)
        return from_bits(bits_of(value) | (signs >> i << 31))

    return level


@inline
def parity(signs: Vector) -> Vector:
    """1 if an odd number of the low eight bits are set."""
    signs ^= signs >> 4
    signs ^= signs >> 2
    return (signs ^ signs >> 1) & 1


def build_codebook_reader(layout: Layout) -> tuple[Kernel, Kernel, Kernel]:
    """The three steps of `tiles.build_tile_reader`."""
    grid = grid_of_layout(layout)
    run = grid.codebook.run
    unit = grid.codebook.unit
    even = grid.codebook.signs == "even"
    signed_together = grid.codebook.signed_together
    group = layout.group
    codes = len(layout.slots("code"))
    signs_at = layout.slots("signs").start
    signs_end = layout.slots("signs").stop
    s_at = layout.slots("s").start
    d_at = layout.slots("d").start
    unpack_fields = build_unpack(layout)
    words = embedded("words", grid.words.tobytes())
    level = build_level(grid)

    @inline
    def unpack(fields: Vectors, address: int, stride: int, last: int) -> None:
        unpack_fields(fields, address, stride, last)
        for k in range(codes):
            fields[k] = gather(words(), fields[k] << 2)
        if even:
            for k in range(signs_at, signs_end):
                fields[k] |= parity(fields[k]) << 7

    @inline
    def grid_of(fields: Vectors, column: int) -> tuple[Vector, Vector]:
        odd = to_floats(fields[s_at + column // group] * 2 + 1)
        return from_half(fields[d_at]) * unit * odd, floats(0)

    @inline
    def value_of(fields: Vectors, column: int, scale: Vector, offset: Vector) -> Vector:
        signs = fields[signs_at + column // signed_together]
        return scale * level(fields[column // run], signs, column % 8)

    return unpack, grid_of, value_of
