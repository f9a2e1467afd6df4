"""Numba kernels. Only `ggtools.quant.jit` imports them, and only to compile one.

A vector holds the same column of 16 rows, one row to a lane. Everything that a block
needs (ranges, sums, scales, bit packing) is then plain arithmetic within a lane.
"""
