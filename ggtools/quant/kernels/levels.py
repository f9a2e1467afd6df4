"""Rounding to a type's levels, evenly spaced or from a table."""

import numpy as np

from ggtools.quant.kernels.simd import (
    Kernel,
    Vector,
    absolute,
    floats,
    inline,
    maximum,
    minimum,
    rint,
    where,
)
from ggtools.quant.layouts import Layout


def _polynomial(inputs: np.ndarray, outputs: np.ndarray, degree: int) -> Kernel:
    degree = min(degree, len(inputs) - 1)
    # Rounded, so that the last bits of a machine's linear algebra cannot change our output.
    coefficients = tuple(float(f"{c:.6g}") for c in np.polyfit(inputs, outputs, degree))

    def evaluate(x: Vector) -> Vector:
        total = floats(coefficients[0])
        for k in range(1, degree + 1):
            total = total * x + coefficients[k]
        return total

    return inline(evaluate)


def build_levels(layout: Layout) -> tuple[Kernel, Kernel]:
    """Return `nearest(value) -> q` and `level(q) -> value`, both on floats.

    Vectors have no portable table look-up, so a table is followed by polynomials: one
    that rounds to its exact levels, and one through the midpoints between them.
    """
    if not layout.table:
        # Any bound that rounds to the lowest level serves. With 0, LLVM would spend two
        # instructions on the maximum, which costs a fifth of the speed on AVX2.
        low = layout.q_range[0] - 0.25
        high = layout.q_range[1]
        return inline(lambda v: rint(minimum(maximum(v, low), high))), inline(lambda q: q)

    low = layout.table[0]
    high = layout.table[-1]
    table = np.array(layout.table, float)
    index = np.arange(len(layout.table))
    forward = _polynomial(index, table, 4)
    backward = _polynomial((table[1:] + table[:-1]) / 2, index[1:] - 0.5, 5)
    return (
        inline(lambda v: rint(backward(minimum(maximum(v, low), high)))),
        inline(lambda q: rint(forward(q))),
    )


def build_exact_nearest(layout: Layout) -> Kernel:
    """`nearest`, corrected where its polynomial passes beside a table's midpoint."""
    nearest, level = build_levels(layout)
    if not layout.table:
        return nearest
    top = len(layout.table) - 1

    @inline
    def exact(value: Vector) -> Vector:
        q = nearest(value)
        miss = value - level(q)
        other = where(miss > 0, minimum(q + 1, top), maximum(q - 1, 0))
        return where(absolute(value - level(other)) < absolute(miss), other, q)

    return exact
