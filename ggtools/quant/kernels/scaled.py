"""Decodes the weights of other quantization libraries: (value - zero) * scale, by groups."""

import math
from typing import Any

from llvmlite import ir

from ggtools.quant.kernels import simd
from ggtools.quant.kernels.floats import from_half
from ggtools.quant.kernels.fp4 import from_e2m1
from ggtools.quant.kernels.simd import (
    ADDRESS,
    FLOATS,
    I32,
    INTS,
    LANES,
    Kernel,
    Vector,
    bits_of,
    floats,
    inline,
    load_float,
    load_words,
    store_words,
    to_floats,
    where,
)
from ggtools.quant.scaled import CODE_BITS


def _emit_gather(builder: Any, address: Any, indices: Any) -> Any:
    table = builder.inttoptr(address, ir.FloatType().as_pointer())
    result = ir.Constant(FLOATS.llvm, ir.Undefined)
    for lane in map(I32, range(LANES)):
        item = builder.load(builder.gep(table, [builder.extract_element(indices, lane)]))
        result = builder.insert_element(result, item, lane)
    return result


_gather = simd.primitive(FLOATS, (ADDRESS, INTS), _emit_gather)


def _build_load_codes(bits: int, high_first: bool) -> Kernel:
    count = LANES * bits // 8
    firsts = [lane * bits // 8 for lane in range(LANES)]
    seconds = [min(first + 1, count - 1) for first in firsts]
    shifts = [lane * bits % 8 for lane in range(LANES)]
    if high_first:
        shifts = [8 - bits - shift for shift in shifts]

    def emit(builder: Any, address: Any) -> Any:
        data = simd.load(builder, address, ir.VectorType(simd.I8, count))

        def spread(order: list[int]) -> Any:
            picked = builder.shuffle_vector(data, data, ir.Constant(INTS.llvm, order))
            return builder.zext(picked, INTS.llvm)

        words = spread(firsts)
        if 8 % bits:
            words = builder.or_(words, builder.shl(spread(seconds), simd.constant(8)))
        fields = builder.lshr(words, ir.Constant(INTS.llvm, shifts))
        return builder.and_(fields, simd.constant((1 << bits) - 1))

    return simd.primitive(INTS, (ADDRESS,), emit)


@inline
def _e4m3(code: Vector, table: int) -> Vector:
    value = from_half((code & 0x80) << 8 | (code & 0x7F) << 7) * 256
    return where((code & 0x7F) == 0x7F, math.nan, value)


_VALUES = {
    "I8": inline(lambda code, table: to_floats(code - (code & 0x80) * 2)),
    "F8_E4M3": _e4m3,
    "F8_E5M2": inline(lambda code, table: from_half(code << 8)),
    "E2M1": inline(lambda code, table: from_e2m1(code)),
    "TABLE4": inline(lambda code, table: _gather(table, code)),
}
_unsigned = inline(lambda code, table: to_floats(code))


def build_scaled(kind: str) -> Kernel:
    bits = CODE_BITS[kind]
    value_of = _VALUES.get(kind, _unsigned)
    load_codes = _build_load_codes(bits, high_first=kind == "TABLE4")

    def scaled(
        codes: int,
        stride: int,
        rows: int,
        columns: int,
        table: int,
        zeros: int,
        scales: int,
        group_count: int,
        groups: int,
        run: int,
        adds: int,
        out: int,
    ) -> int:
        """Groups are `run` consecutive columns or, if `run` is 0, listed for each in `groups`.

        With `adds`, `zeros` holds what is added after scaling.
        """
        for row in range(rows):
            row_zeros = zeros + 4 * row * group_count
            row_scales = scales + 4 * row * group_count
            group = 0
            left = run
            for column in range(0, columns, LANES):
                if run:
                    zero = floats(load_float(row_zeros + 4 * group))
                    scale = floats(load_float(row_scales + 4 * group))
                    group, left = (group + 1, run) if left == LANES else (group, left - LANES)
                else:
                    listed = load_words(groups + 4 * column)
                    zero = _gather(row_zeros, listed)
                    scale = _gather(row_scales, listed)
                value = value_of(load_codes(codes + row * stride + column * bits // 8), table)
                value = value * scale + zero if adds else (value - zero) * scale
                store_words(out + 4 * (row * columns + column), bits_of(value))
        return 0

    return scaled
