"""What each quantized type stores, and in which bits.

A scalar type decodes weight i of sub-block j as

    d * s[j] * level(q[i]) + sign * dmin * t[j]

where d and dmin are float16 and the rest are small integers. A type leaves out the
parts it lacks. A codebook type stores one code for each run of 4 or 8 weights, and decodes

    d * unit * (2 * s[j] + 1) * grid[code][i]

with a sign or a shift. The encoders and the decoder are specialised from this table.

A diagram shows a block's bytes in order, each part with its length. Within a byte, items are
listed from the low bits up: [q0 q16] has q[0] in its low half. The structs are in llama.cpp's
ggml/src/ggml-common.h.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ggtools.dtypes import DTYPES, DType

LANES = 16
"""Rows that a kernel works on at once."""

FEEDBACK_REACH = 0.5
"""The most that one stage of error feedback may shift a weight, as a share of its neighbours' RMS.
To offset one very loud input, it would otherwise overwrite the weights of all the quiet ones."""

Field = Literal["q", "s", "t", "d", "dmin", "code", "signs"]


@dataclass(frozen=True)
class Plane:
    """Puts `width` bits of a field's items, from bit `low` up, at bit `position(item)`."""

    field: Field
    width: int
    position: Callable[[int], int]
    low: int = 0
    items: range | None = None


@dataclass(frozen=True)
class Codebook:
    """The grid itself comes from the `gguf` package, when a kernel is compiled."""

    run: int
    """Weights in a row of the grid."""
    unit: float
    signs: Literal["free", "even", "shift"]
    """A set bit is minus. Free: a bit for each weight. Even: seven bits for eight weights, of
    which an even number are negative. Shift: a bit for the sign of 1/8, added to the grid."""
    signed_together: int = 8
    """Weights that share one item of the field "signs"."""


@dataclass(frozen=True)
class Layout:
    """One type's block. A negative range is stored less its minimum, but int8 as it is."""

    dtype: DType
    group: int
    """Weights in a sub-block."""
    planes: tuple[Plane, ...]
    q_range: tuple[int, int] = (0, 0)
    s_range: tuple[int, int] = (1, 1)
    """Of s, and of t where there is one. (1, 1): the block has no sub-scales."""
    offset_sign: int = 0
    table: tuple[int, ...] = ()
    """The levels, where they are not q itself."""
    codebook: Codebook | None = None

    @property
    def groups(self) -> int:
        return self.dtype.block // self.group

    def slots(self, field: Field) -> range:
        """Where a field's items sit in the kernels' unpacked form of a block."""
        size = self.dtype.block
        groups = self.groups
        end = size + 2 * groups
        if self.codebook and field in ("code", "signs"):  # They take the place of q.
            codes = size // self.codebook.run
            signs = size // self.codebook.signed_together
            return range(codes) if field == "code" else range(codes, codes + signs)
        return {
            "q": range(size),
            "s": range(size, size + groups),
            "t": range(size + groups, end),
            "d": range(end, end + 1),
            "dmin": range(end + 1, end + 2),
        }[field]

    def minimum(self, field: Field) -> int:
        return {"q": self.q_range[0], "s": min(self.s_range[0], 0)}.get(field, 0)


def _half(field: Field, byte: int) -> Plane:
    return Plane(field, 16, lambda _: 8 * byte)


def _striped(field: Field, byte: int, width: int, run: int, low: int = 0) -> Plane:
    """`run` items go to successive bytes; the next `run` take the next bits of those bytes."""
    span = run * 8 // width

    def position(i: int) -> int:
        return 8 * (byte + i // span * run + i % run) + i % span // run * width

    return Plane(field, width, position, low)


def _dense(field: Field, byte: int, width: int, low: int = 0) -> Plane:
    return _striped(field, byte, width, 1, low)


def _six_bit_pairs(byte: int) -> tuple[Plane, ...]:
    """The twelve bytes in which Q4_K and Q5_K keep eight s and eight t.

    Bytes 0-3: [s0, top 2 bits of s4]... Bytes 4-7: likewise for t. Bytes 8-11: [s4 t4]...
    """
    first = range(4)
    rest = range(4, 8)
    return (
        Plane("s", 6, lambda j: 8 * (byte + j), 0, first),
        Plane("t", 6, lambda j: 8 * (byte + 4 + j), 0, first),
        Plane("s", 4, lambda j: 8 * (byte + 4 + j), 0, rest),
        Plane("t", 4, lambda j: 8 * (byte + 4 + j) + 4, 0, rest),
        Plane("s", 2, lambda j: 8 * (byte + j - 4) + 6, 4, rest),
        Plane("t", 2, lambda j: 8 * (byte + j) + 6, 4, rest),
    )


_D = _half("d", 0)
_D_DMIN = (_D, _half("dmin", 2))
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_LAYOUTS = (
    # | d: 2 | q: 32   |
    # |      | [q0]... |
    Layout(DTYPES["Q8_0"], group=32, q_range=(-128, 127), planes=(_D, _dense("q", 2, 8))),
    # | d: 2 | q: 16       |
    # |      | [q0 q16]... |
    Layout(DTYPES["Q4_0"], group=32, q_range=(-8, 7), planes=(_D, _striped("q", 2, 4, 16))),
    # | d: 2 | dmin: 2 | q: 16       |
    # |      |         | [q0 q16]... |
    Layout(
        DTYPES["Q4_1"],
        group=32,
        q_range=(0, 15),
        planes=(*_D_DMIN, _striped("q", 4, 4, 16)),
        offset_sign=1,
    ),
    # | d: 2 | q, bit 4: 4      | q, bits 0-3: 16 |
    # |      | [q0 q1 .. q7]... | [q0 q16]...     |
    Layout(
        DTYPES["Q5_0"],
        group=32,
        q_range=(-16, 15),
        planes=(_D, _dense("q", 2, 1, low=4), _striped("q", 6, 4, 16)),
    ),
    # | d: 2 | dmin: 2 | q, bit 4: 4      | q, bits 0-3: 16 |
    # |      |         | [q0 q1 .. q7]... | [q0 q16]...     |
    Layout(
        DTYPES["Q5_1"],
        group=32,
        q_range=(0, 31),
        planes=(*_D_DMIN, _dense("q", 4, 1, low=4), _striped("q", 8, 4, 16)),
        offset_sign=1,
    ),
    # | s and t: 16 | q: 64               | d: 2 | dmin: 2 |
    # | [s0 t0]...  | [q0 q32 q64 q96]... |      |         |
    Layout(
        DTYPES["Q2_K"],
        group=16,
        q_range=(0, 3),
        planes=(
            Plane("s", 4, lambda j: 8 * j),
            Plane("t", 4, lambda j: 8 * j + 4),
            _striped("q", 16, 2, 32),
            _half("d", 80),
            _half("dmin", 82),
        ),
        s_range=(0, 15),
        offset_sign=-1,
    ),
    # | q, bit 2: 32        | q, bits 0-1: 64     | s, bits 0-3: 8 | s, bits 4-5: 4    | d: 2 |
    # | [q0 q32 .. q224]... | [q0 q32 q64 q96]... | [s0 s8]...     | [s0 s4 s8 s12]... |      |
    Layout(
        DTYPES["Q3_K"],
        group=16,
        q_range=(-4, 3),
        planes=(
            _striped("q", 0, 1, 32, low=2),
            _striped("q", 32, 2, 32),
            _striped("s", 96, 4, 8),
            _striped("s", 104, 2, 4, low=4),
            _half("d", 108),
        ),
        s_range=(-32, 31),
    ),
    # | d: 2 | dmin: 2 | s and t: 12   | q: 128      |
    # |      |         | six-bit pairs | [q0 q32]... |
    Layout(
        DTYPES["Q4_K"],
        group=32,
        q_range=(0, 15),
        planes=(*_D_DMIN, *_six_bit_pairs(4), _striped("q", 16, 4, 32)),
        s_range=(0, 63),
        offset_sign=-1,
    ),
    # | d: 2 | dmin: 2 | s and t: 12   | q, bit 4: 32        | q, bits 0-3: 128 |
    # |      |         | six-bit pairs | [q0 q32 .. q224]... | [q0 q32]...      |
    Layout(
        DTYPES["Q5_K"],
        group=32,
        q_range=(0, 31),
        planes=(
            *_D_DMIN,
            *_six_bit_pairs(4),
            _striped("q", 16, 1, 32, low=4),
            _striped("q", 48, 4, 32),
        ),
        s_range=(0, 63),
        offset_sign=-1,
    ),
    # | q, bits 0-3: 128 | q, bits 4-5: 64     | s: 16   | d: 2 |
    # | [q0 q64]...      | [q0 q32 q64 q96]... | [s0]... |      |
    Layout(
        DTYPES["Q6_K"],
        group=16,
        q_range=(-32, 31),
        planes=(
            _striped("q", 0, 4, 64),
            _striped("q", 128, 2, 32, low=4),
            _dense("s", 192, 8),
            _half("d", 208),
        ),
        s_range=(-128, 127),
    ),
    # | d: 2 | q: 16       |
    # |      | [q0 q16]... |
    Layout(
        DTYPES["IQ4_NL"],
        group=32,
        q_range=(0, 15),
        planes=(_D, _striped("q", 2, 4, 16)),
        table=_IQ4_LEVELS,
    ),
    # | d: 2 | s, bits 4-5: 2   | s, bits 0-3: 4 | q: 128      |
    # |      | [s0 s1 s2 s3]... | [s0 s1]...     | [q0 q16]... |
    Layout(
        DTYPES["IQ4_XS"],
        group=32,
        q_range=(0, 15),
        planes=(_D, _dense("s", 2, 2, low=4), _dense("s", 4, 4), _striped("q", 8, 4, 16)),
        s_range=(-32, 31),
        table=_IQ4_LEVELS,
    ),
)


def _seven_signs(byte: int, stride: int) -> tuple[Plane, ...]:
    """A u32 for each sub-block, `stride` bytes apart: four items of 7 signs, then s."""
    return (
        Plane("signs", 7, lambda k: 8 * (byte + k // 4 * stride) + k % 4 * 7),
        Plane("s", 4, lambda j: 8 * (byte + j * stride) + 28),
    )


def _nibble_of_d(k: int) -> Plane:
    return Plane("d", 4, lambda _: 8 * (48 + 2 * k) + 12, low=4 * k)


_CODEBOOK_LAYOUTS = (
    # | d: 2 | code, bits 0-7: 64 | code, bit 8: 8   | signs: 32 | s: 4       |
    # |      | [c0]...            | [c0 c1 .. c7]... |           | [s0 s1]... |
    Layout(
        DTYPES["IQ3_S"],
        group=32,
        planes=(
            _D,
            _dense("code", 2, 8),
            _dense("code", 66, 1, low=8),
            _dense("signs", 74, 8),
            _dense("s", 106, 4),
        ),
        s_range=(0, 15),
        codebook=Codebook(run=4, unit=1, signs="free"),
    ),
    # | d: 2 | code: 64 | 8 times u32      |
    # |      | [c0]...  | [4 x 7 signs, s] |
    Layout(
        DTYPES["IQ3_XXS"],
        group=32,
        planes=(
            _D,
            _dense("code", 2, 8),
            *_seven_signs(66, stride=4),
        ),
        s_range=(0, 15),
        codebook=Codebook(run=4, unit=1 / 4, signs="even"),
    ),
    # | d: 2 | code, bits 0-7: 32 | signs: 32 | code, bits 8-9: 8 | s: 8       |
    # |      | [c0]...            |           | [c0 c1 c2 c3]...  | [s0 s1]... |
    Layout(
        DTYPES["IQ2_S"],
        group=16,
        planes=(
            _D,
            _dense("code", 2, 8),
            _dense("signs", 34, 8),
            _dense("code", 66, 2, low=8),
            _dense("s", 74, 4),
        ),
        s_range=(0, 15),
        codebook=Codebook(run=8, unit=1 / 8, signs="free"),
    ),
    # | d: 2 | 32 times u16              | s: 8       |
    # |      | [9 bits of code, 7 signs] | [s0 s1]... |
    Layout(
        DTYPES["IQ2_XS"],
        group=16,
        planes=(
            _D,
            Plane("code", 9, lambda k: 16 + 16 * k),
            Plane("signs", 7, lambda k: 16 + 16 * k + 9),
            _dense("s", 66, 4),
        ),
        s_range=(0, 15),
        codebook=Codebook(run=8, unit=1 / 8, signs="even"),
    ),
    # | d: 2 | 8 times: 4 codes, then a u32         |
    # |      | [c0] [c1] [c2] [c3] [4 x 7 signs, s] |
    Layout(
        DTYPES["IQ2_XXS"],
        group=32,
        planes=(
            _D,
            Plane("code", 8, lambda k: 8 * (2 + k // 4 * 8 + k % 4)),
            *_seven_signs(6, stride=8),
        ),
        s_range=(0, 15),
        codebook=Codebook(run=8, unit=1 / 8, signs="even"),
    ),
    # | code, bits 0-7: 32 | 32 nibbles                 | 4 times u16            |
    # | [c0]...            | [code's bits 8-10, a sign] | [4 x s, a nibble of d] |
    Layout(
        DTYPES["IQ1_M"],
        group=16,
        planes=(
            _dense("code", 0, 8),
            Plane("code", 3, lambda k: 8 * 32 + 4 * k, low=8),
            Plane("signs", 1, lambda k: 8 * 32 + 4 * k + 3),
            Plane("s", 3, lambda j: 8 * 48 + j // 4 * 16 + j % 4 * 3),
            *map(_nibble_of_d, range(4)),
        ),
        s_range=(0, 7),
        codebook=Codebook(run=8, unit=1, signs="shift"),
    ),
    # | d: 2 | code, bits 0-7: 32 | 8 times u16                       |
    # |      | [c0]...            | [4 x code's bits 8-10, s, a sign] |
    Layout(
        DTYPES["IQ1_S"],
        group=32,
        planes=(
            _D,
            _dense("code", 2, 8),
            Plane("code", 3, lambda k: 8 * 34 + k // 4 * 16 + k % 4 * 3, low=8),
            Plane("s", 3, lambda j: 8 * 34 + 16 * j + 12),
            Plane("signs", 1, lambda j: 8 * 34 + 16 * j + 15),
        ),
        s_range=(0, 7),
        codebook=Codebook(run=8, unit=1, signs="shift", signed_together=32),
    ),
)

_ONLY_READ = (
    # | d: 2 | q: 16            |
    # |      | [q0 q1 .. q7]... |
    Layout(
        DTYPES["Q1_0"], group=128, q_range=(0, 1), planes=(_D, _dense("q", 2, 1)), table=(-1, 1)
    ),
    # | d: 2 | q: 16            |
    # |      | [q0 q1 q2 q3]... |
    Layout(DTYPES["Q2_0"], group=64, q_range=(-1, 2), planes=(_D, _dense("q", 2, 2))),
    # | q: 64               | d: 2 |
    # | [q0 q32 q64 q96]... |      |
    Layout(
        DTYPES["TQ2_0"],
        group=256,
        q_range=(-1, 2),
        planes=(_striped("q", 0, 2, 32), _half("d", 64)),
    ),
)

LAYOUTS = {layout.dtype: layout for layout in _LAYOUTS}
"""Of the scalar types that we write."""
CODEBOOK_LAYOUTS = {layout.dtype: layout for layout in _CODEBOOK_LAYOUTS}
READABLE_LAYOUTS = LAYOUTS | CODEBOOK_LAYOUTS | {layout.dtype: layout for layout in _ONLY_READ}
