"""Finds the codewords and signs nearest to eight weights, at a given scale.

Rounding each weight of a run to a level gives a cell of the full lattice, of which a grid holds
only a small part. A table lists each cell's closest codewords, and only those are scored.
"""

import numpy as np

from ggtools.quant.kernels.codewords import FIRST_DIGIT, SHIFT, Grid, build_level, parity
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    Vectors,
    absolute,
    bits_of,
    floats,
    from_bits,
    gather_lists,
    inline,
    ints,
    maximum,
    minimum,
    rint,
    stack,
    to_floats,
    to_ints,
    where,
    where_ints,
)


def shortlists(grid: Grid) -> np.ndarray:
    """(cells, 16) words. Distances are integers, so every machine makes the same table."""
    digits = np.arange(len(grid.levels))
    apart = np.square(digits[:, None] - digits).astype(np.int16)
    distances = np.zeros((1, len(grid.digits)), np.int16)
    for column in grid.digits.T:
        distances = (distances[:, None] + apart[:, column]).reshape(-1, len(column))
    closest = [np.argsort(cell, kind="stable")[:LANES].copy() for cell in distances]
    return np.asarray(grid.words[np.array(closest)])


def _build_signs(grid: Grid) -> Kernel:
    """`signs_of(y, w)` gives a bit for each of eight weights y, which are in units of the scale."""
    even = grid.codebook.signs == "even"
    lowest = grid.levels[0]

    @inline
    def signs_of(y: Vectors, w: Vectors) -> Vector:
        signs = ints(0)
        least = floats(3e38)
        cheapest = ints(1)
        for i in range(8):
            signs |= bits_of(y[i]) >> 31 << i
            if even:
                # With the wrong sign, a weight does best at the lowest level.
                excess = maximum(absolute(y[i]) - lowest, 0)
                cost = w[i] * (absolute(y[i]) * (4 * lowest) + excess * excess)
                cheapest = where_ints(cost < least, 1 << i, cheapest)
                least = minimum(cost, least)
        return signs ^ (cheapest * parity(signs)) if even else signs

    return signs_of


def _build_nearest(grid: Grid, candidates: int) -> Kernel:
    """`nearest(y, w, first, signs, table)` is the word for the run that starts at y[first].

    `table` is the address of the shortlists. The first `candidates` of a list are scored.
    """
    run = grid.codebook.run
    shifted = grid.codebook.signs == "shift"
    lowest = grid.levels[0]
    base = len(grid.levels)
    per_step = (base - 1) / (grid.levels[-1] - lowest)
    bits = grid.digit_bits
    mask = (1 << bits) - 1

    @inline
    def nearest(y: Vectors, w: Vectors, first: int, signs: Vector, table: int) -> Vector:
        # A digit k costs k * (square * k + linear), plus a constant. The two factors are scaled
        # to the digit's place in the word, which saves shifting it down for each candidate.
        square = stack(run, floats(0))
        linear = stack(run, floats(0))
        cell = floats(0)
        for i in range(run):
            if shifted:
                wanted = y[first + i] - where(signs == 0, SHIFT, -SHIFT)
            else:
                wanted = from_bits(bits_of(y[first + i]) ^ (signs >> (first + i) << 31))
            digit = (wanted - lowest) * per_step
            cell = cell * base + rint(minimum(maximum(digit, 0), base - 1))  # NaN becomes 0.
            per_place = 1 / (1 << bits * i)
            square[i] = w[first + i] * (per_place * per_place / (1 << FIRST_DIGIT))
            linear[i] = w[first + i] * digit * (-2 * per_place)

        words = stack(LANES, ints(0))
        least = floats(3e38)
        best = ints(0)
        gather_lists(words, table, to_ints(cell) * (4 * LANES))
        for candidate in range(candidates):
            word = words[candidate]
            cost = floats(0)
            for i in range(run):
                k = to_floats(word & (mask << (FIRST_DIGIT + bits * i)))
                cost += k * (square[i] * k + linear[i])
            best = where_ints(cost < least, word, best)
            least = minimum(cost, least)
        return best

    return nearest


def build_round_eight(grid: Grid, candidates: int) -> Kernel:
    """`round_eight` returns the words of the first and last run, the signs, and the loss.

    `shift` is the sign bit of a shift that the whole sub-block shares.
    """
    run = grid.codebook.run
    shifted = grid.codebook.signs == "shift"
    own_shifts = 2 if shifted and grid.codebook.signed_together == 8 else 1
    signs_of = _build_signs(grid)
    nearest = _build_nearest(grid, candidates)
    level = build_level(grid)

    @inline
    def round_eight(y: Vectors, w: Vectors, shift: int, table: int) -> tuple[Vector, ...]:
        least = floats(3e38)
        best_first = best_last = best_signs = ints(0)
        for own_shift in range(own_shifts):
            signs = ints(shift + own_shift) if shifted else signs_of(y, w)
            first = nearest(y, w, 0, signs, table)
            last = nearest(y, w, 4, signs, table) if run == 4 else first
            loss = floats(0)
            for i in range(8):
                miss = y[i] - level(first if i < 4 else last, signs, i)
                loss += w[i] * miss * miss
            if own_shifts == 1:
                return first, last, signs, loss
            best_first = best_last = where_ints(loss < least, first, best_first)
            best_signs = where_ints(loss < least, signs, best_signs)
            least = minimum(loss, least)
        return best_first, best_last, best_signs, least

    return round_eight
