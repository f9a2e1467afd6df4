"""The decoder, specialised for each type by its `Layout`."""

from ggtools.dtypes import DTYPES
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    bits_of,
    ints,
    stack,
    store_columns,
    store_words,
)
from ggtools.quant.kernels.tiles import build_tile_reader
from ggtools.quant.layouts import READABLE_LAYOUTS


def build_decode(type_name: str) -> Kernel:
    layout = READABLE_LAYOUTS[DTYPES[type_name]]
    size = layout.dtype.block
    nbytes = layout.dtype.size
    slots = layout.slots("dmin").stop
    unpack, grid_of, value_of = build_tile_reader(layout)

    def decode(source: int, rows: int, blocks: int, out: int, grid: int) -> int:
        """Write `rows` rows of `blocks` blocks each as float32, and unless it is 0, their grid."""
        fields = stack(slots, ints(0))
        columns = stack(LANES, ints(0))
        for top in range(0, rows, LANES):
            last = min(LANES, rows - top) - 1
            for block in range(blocks):
                index = top * blocks + block
                unpack(fields, source + index * nbytes, blocks * nbytes, last)
                for start in range(0, size, LANES):
                    scale, offset = grid_of(fields, start)
                    if grid:
                        store_words(grid, bits_of(scale))
                        store_words(grid + 4 * LANES, bits_of(offset))
                        grid += 8 * LANES
                    for i in range(LANES):
                        columns[i] = bits_of(value_of(fields, start + i, scale, offset))
                    address = out + 4 * (index * size + start)
                    store_columns(columns, address, 4 * blocks * size, last)
        return 0

    return decode
