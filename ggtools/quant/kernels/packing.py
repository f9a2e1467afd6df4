"""Moves a block's fields to and from its bytes, unrolled from the type's `Layout`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llvmlite import ir
from numba import types

from ggtools.quant.kernels import simd
from ggtools.quant.kernels.simd import I16, I32, LANES, Kernel, constant
from ggtools.quant.layouts import Layout, Plane

_INT8_MINIMUM = -128


def _pieces(layout: Layout) -> Iterator[tuple[Plane, int, int, int]]:
    """Each run of bits in a block: its plane, its slot, its 32-bit word and its shift there."""
    for plane in layout.planes:
        slots = layout.slots(plane.field)
        for item in plane.items or range(len(slots)):
            word, shift = divmod(plane.position(item), 32)
            here = min(plane.width, 32 - shift)
            yield replace(plane, width=here), slots[item], word, shift
            if rest := plane.width - here:
                yield replace(plane, width=rest, low=plane.low + here), slots[item], word + 1, 0


def _stretches(layout: Layout) -> Iterator[tuple[int, int]]:
    """A block in stretches of one vector: each one's first word and its length in 16 bits."""
    halves = layout.dtype.size // 2
    for start in range(0, halves, 2 * LANES):
        yield start // 2, min(2 * LANES, halves - start)


def _resize(builder: Any, halves: Any, count: int) -> Any:
    """Cut or zero-extend a vector, so that no byte outside the block is touched."""
    order = [min(i, halves.type.count) for i in range(count)]
    zeros = ir.Constant(halves.type, None)
    return builder.shuffle_vector(halves, zeros, ir.Constant(ir.VectorType(I32, count), order))


def build_pack(layout: Layout) -> Kernel:
    """`pack(fields, address, stride, last)` writes one block to each lane's row."""

    def emit(builder: Any, fields: Any, *tile: Any) -> None:
        addresses = simd.row_addresses(builder, *tile)
        for first, length in _stretches(layout):
            words = [constant(0)] * LANES
            for plane, slot, word, shift in _pieces(layout):
                if not first <= word < first + LANES:
                    continue
                value = builder.load(builder.gep(fields, [I32(slot)]))
                if (minimum := layout.minimum(plane.field)) != _INT8_MINIMUM:
                    value = builder.sub(value, constant(minimum))
                value = builder.lshr(value, constant(plane.low))
                value = builder.and_(value, constant((1 << plane.width) - 1))
                value = builder.shl(value, constant(shift))
                words[word - first] = builder.or_(words[word - first], value)
            for at, row in zip(addresses, simd.transpose(builder, words), strict=True):
                halves = builder.bitcast(row, ir.VectorType(I16, 2 * LANES))
                start = builder.add(at, at.type(4 * first))
                simd.store(builder, start, _resize(builder, halves, length))

    return simd.primitive(types.void, simd.TILE, emit)


def build_unpack(layout: Layout) -> Kernel:
    """`unpack(fields, address, stride, last)` reads one block from each lane's row."""

    def emit(builder: Any, fields: Any, *tile: Any) -> None:
        addresses = simd.row_addresses(builder, *tile)
        words = []
        for first, length in _stretches(layout):
            starts = [builder.add(at, at.type(4 * first)) for at in addresses]
            halves = [simd.load(builder, at, ir.VectorType(I16, length)) for at in starts]
            rows = [_resize(builder, row, 2 * LANES) for row in halves]
            words += simd.transpose(builder, [builder.bitcast(r, simd.INTS.llvm) for r in rows])

        by_slot: dict[int, list[tuple[Plane, int, int]]] = {}
        for plane, slot, word, shift in _pieces(layout):
            by_slot.setdefault(slot, []).append((plane, word, shift))
        for slot, pieces in by_slot.items():
            value = constant(0)
            for plane, word, shift in pieces:
                bits = builder.lshr(words[word], constant(shift))
                bits = builder.and_(bits, constant((1 << plane.width) - 1))
                value = builder.or_(value, builder.shl(bits, constant(plane.low)))
            if (minimum := layout.minimum(pieces[0][0].field)) == _INT8_MINIMUM:
                value = builder.ashr(builder.shl(value, constant(24)), constant(24))
            else:
                value = builder.add(value, constant(minimum))
            builder.store(value, builder.gep(fields, [I32(slot)]))

    return simd.primitive(types.void, simd.TILE, emit)
