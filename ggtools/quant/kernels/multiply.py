"""Multiplies by stored rows, decoding a panel of them into the L1 cache at a time.

Each output is summed in the order of its columns, so it depends on neither the panels' shape
nor the rows and tokens around it.
"""

from ggtools.dtypes import DTYPES, FLOATS
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vectors,
    bits_of,
    floats,
    inline,
    ints,
    load_float,
    load_floats,
    stack,
    store_words,
)
from ggtools.quant.kernels.tiles import build_tile_reader, load_floats_tile
from ggtools.quant.layouts import READABLE_LAYOUTS

_PANEL_COLUMNS = 256


def _build_load(type_name: str) -> Kernel:
    """`load(panel, at, count, address, stride, last)` puts `count` columns at panel[at:]."""
    dtype = DTYPES[type_name]
    if dtype in FLOATS:
        kind = FLOATS.index(dtype)
        return inline(
            lambda panel, at, count, address, stride, last: load_floats_tile(
                panel, at, count, kind, address, stride, last
            )
        )
    layout = READABLE_LAYOUTS[dtype]
    size = dtype.block
    nbytes = dtype.size
    slots = layout.slots("dmin").stop
    unpack, grid_of, value_of = build_tile_reader(layout)

    @inline
    def load(panel: Vectors, at: int, count: int, address: int, stride: int, last: int) -> None:
        fields = stack(slots, ints(0))
        for block in range(count // size):
            unpack(fields, address + block * nbytes, stride, last)
            for start in range(0, size, LANES):
                scale, offset = grid_of(fields, start)
                for i in range(start, start + LANES):
                    panel[at + block * size + i] = value_of(fields, i, scale, offset)

    return load


def build_multiply(type_name: str, tile_count: str, token_count: str) -> Kernel:
    """The sums of `tile_count` tiles and `token_count` tokens must fit in registers."""
    tiles = int(tile_count)
    together = int(token_count)
    panel_size = tiles * _PANEL_COLUMNS
    sum_count = tiles * together
    size = DTYPES[type_name].block
    nbytes = DTYPES[type_name].size
    load = _build_load(type_name)

    @inline
    def accumulate(panel: Vectors, count: int, x: int, out: int, width: int, fresh: bool) -> None:
        sums = stack(sum_count, floats(0))
        for k in range(sum_count):
            at = out + k // tiles * width + 4 * LANES * (k % tiles)
            sums[k] = floats(0) if fresh else load_floats(at)
        for column in range(count):
            for k in range(sum_count):
                value = load_float(x + 4 * (column * together + k // tiles))
                sums[k] += panel[k % tiles * _PANEL_COLUMNS + column] * value
        for k in range(sum_count):
            store_words(out + k // tiles * width + 4 * LANES * (k % tiles), bits_of(sums[k]))

    def multiply(
        source: int, rows: int, columns: int, x: int, groups: int, out: int, width: int
    ) -> int:
        """x is (groups, columns, tokens together). Each token's output has `width` bytes."""
        panel = stack(panel_size, floats(0))
        stride = columns // size * nbytes
        for left in range(0, columns, _PANEL_COLUMNS):
            count = min(_PANEL_COLUMNS, columns - left)
            for top in range(0, rows, tiles * LANES):
                for tile in range(tiles):
                    first = min(top + tile * LANES, rows - 1)
                    address = source + first * stride + left // size * nbytes
                    last = min(LANES, rows - first) - 1
                    load(panel, tile * _PANEL_COLUMNS, count, address, stride, last)
                for group in range(groups):
                    inputs = x + 4 * together * (group * columns + left)
                    sums = out + group * together * width + 4 * top
                    accumulate(panel, count, inputs, sums, width, left == 0)
        return 0

    return multiply
