"""Compares values with their rounding. Here a vector is 16 columns that share a scale."""

from ggtools.dtypes import DTYPES
from ggtools.quant.kernels.floats import to_bfloat
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    absolute,
    floats,
    from_bits,
    inline,
    ints,
    load_float,
    load_floats,
    maximum,
    minimum,
    rint,
    store_float,
    total,
    where,
)
from ggtools.quant.rounding import LEVELS, Levels

_ARITHMETIC = 2.0**-20
"""The relative error that a few float32 operations may leave."""


def _build_distance(values: tuple[int, ...]) -> Kernel:
    """`distance(u)` is how far u lies from the nearest level."""
    low = values[0]
    high = values[-1]
    count = len(values)
    if count == high - low + 1:
        return inline(lambda u: absolute(u - rint(minimum(maximum(u, low), high))))

    @inline
    def in_table(u: Vector) -> Vector:
        least = absolute(u - low)
        for k in range(1, count):
            least = minimum(absolute(u - values[k]), least)
        return least

    return in_table


def _build_allowance(levels: Levels) -> Kernel:
    """`allowance(x, scale, offset, doubt)` is the largest error that rounding x can give."""
    relative = 1.01 * levels.relative_error + _ARITHMETIC
    least = levels.absolute_error
    if not levels.values:
        return inline(lambda x, scale, offset, doubt: absolute(x) * relative + least + doubt)
    distance = _build_distance(levels.values)

    @inline
    def allowance(x: Vector, scale: Vector, offset: Vector, doubt: Vector) -> Vector:
        step = absolute(scale)
        u = (x - offset) * where(step > 0, 1 / scale, 0)
        doubt += (absolute(u) + 1) * maximum(step * relative, least) + absolute(offset) * relative
        # Near a midpoint, either neighbour may have been the nearer.
        return where(step > 0, distance(u) * step + 2 * doubt, 3e38)

    return allowance


@inline
def _inversions(given: int, rounded: int, count: int, doubt: Vector) -> Vector:
    found = floats(0)
    for start in range(0, 4 * count, 4 * LANES):
        x = load_floats(given + start) + 2 * doubt
        v = load_floats(rounded + start)
        for at in range(0, 4 * count, 4):
            found += where((x < load_float(given + at)) & (v > load_float(rounded + at)), 1, 0)
    return found


def build_compare(type_name: str) -> Kernel:
    levels = LEVELS[type_name]
    has_grid = bool(levels.values)
    group = levels.refitted_group
    vanishing = levels.vanishing
    block = max(DTYPES[type_name].block, LANES)
    spacing = (levels.values[-1] - levels.values[0]) / (len(levels.values) - 1) if has_grid else 0
    allowance = _build_allowance(levels)

    def compare(
        given: int, rounded: int, grid: int, out: int, rows: int, columns: int, doubt_bits: int
    ) -> int:
        """Write the six numbers of `RowSums` for each row."""
        doubt = from_bits(ints(doubt_bits))
        zero = floats(0)
        for row in range(rows):
            xx = zero
            xe = zero
            ee = zero
            steps = zero
            misses = zero
            inversions = zero
            first = 4 * row * columns
            row_grid = grid + 8 * (row // LANES) * columns + 4 * (row % LANES)
            for start in range(0, columns, block):
                scales = zero
                blanks = zero
                for column in range(start, start + block, LANES):
                    x = load_floats(given + first + 4 * column)
                    v = load_floats(rounded + first + 4 * column)
                    scale = zero
                    offset = zero
                    if has_grid:
                        scale = floats(load_float(row_grid + 8 * column))
                        offset = floats(load_float(row_grid + 8 * column + 4 * LANES))
                        scales += scale * scale
                        blanks += where(absolute(v - x) > 0.1 * absolute(v) + vanishing, 1, 0)
                    e = v - x
                    xx += x * x
                    xe += x * e
                    ee += e * e
                    # A pass through BF16, or F16, moves a value by at most this.
                    narrowing = absolute(from_bits(to_bfloat(x) << 16) - x)
                    allowed = allowance(x, scale, offset, doubt + narrowing)
                    misses += where(absolute(e) > allowed, 1, 0)
                # Without a scale, a block has one level, which must then be its value.
                misses += where(scales == 0, blanks, 0)
                steps += scales
            if group and total(misses) > 0:
                for at in range(first, first + 4 * columns, 4 * group):
                    inversions += _inversions(given + at, rounded + at, group, doubt)
            sums = out + 24 * row
            store_float(sums, total(xx))
            store_float(sums + 4, total(xe))
            store_float(sums + 8, total(ee))
            store_float(sums + 12, total(steps * spacing * spacing))
            store_float(sums + 16, total(misses))
            store_float(sums + 20, total(inversions))
        return 0

    return compare
