"""The encoder for MXFP4, whose scale is a bare power of two.

| e: 1 | q: 16       |    Weight i is 2**(e - 128) times (0, 1, 2, 3, 4, 6, 8, 12)[q[i] & 7],
|      | [q0 q16]... |    and negative if bit 3 of q[i] is set.

Here a vector holds half of a block, so the two halves are the low and the high nibbles.
"""

from ggtools.quant.kernels.floats import F32, MAGNITUDE, widen
from ggtools.quant.kernels.simd import (
    LANES,
    Kernel,
    Vector,
    absolute,
    bits_of,
    from_bits,
    inline,
    ints,
    largest,
    load_floats,
    load_halves,
    maximum,
    minimum,
    rint,
    store_bytes,
    to_ints,
    total,
    where,
)

_BLOCK_BYTES = 17


@inline
def _load(source: int, kind: int, index: int) -> Vector:
    if kind == F32:
        return load_floats(source + 4 * index)
    return widen(load_halves(source + 2 * index), kind)


@inline
def _round(x: Vector, e: int) -> tuple[Vector, Vector]:
    """The nearest q, and its error."""
    scale = from_bits(ints((e - 1) << 23))
    size = minimum(absolute(x) / scale, 12)
    step = where(size < 4, 1, where(size < 8, 2, 4))
    steps = rint(size / step)
    q = to_ints(steps + where(size < 4, 0, step))
    return q | (bits_of(x) >> 31 << 3), absolute(x) - steps * step * scale


def build_encode() -> Kernel:
    def encode(
        source: int,
        kind: int,
        rows: int,
        blocks: int,
        importance: int,
        thorough: int,
        feedback: int,
        out: int,
    ) -> int:
        """As `encode.build_encode` describes, but nothing is fed back within a block."""
        peak = 0
        for row in range(rows):
            for block in range(blocks):
                index = row * blocks + block
                low = _load(source, kind, 2 * LANES * index)
                high = _load(source, kind, 2 * LANES * index + LANES)
                top = int(largest(maximum(bits_of(low) & MAGNITUDE, bits_of(high) & MAGNITUDE)))
                peak = max(peak, top)
                w_low = load_floats(importance + 8 * LANES * block)
                w_high = load_floats(importance + 8 * LANES * block + 4 * LANES)
                # ggml's choice puts the largest weight between levels 8 and 16, and so may clip it.
                usual = max((top >> 23) - 2, 2)
                least = 0.0
                for e in (usual, usual + 1):
                    q_low, error_low = _round(low, e)
                    q_high, error_high = _round(high, e)
                    loss = total(w_low * error_low * error_low + w_high * error_high * error_high)
                    if e == usual or loss < least:
                        least = loss
                        store_bytes(out + _BLOCK_BYTES * index, ints(e))
                        store_bytes(out + _BLOCK_BYTES * index + 1, q_low | q_high << 4)
        return peak

    return encode
