"""Explicit 16-lane vectors for Numba.

LLVM's auto-vectoriser keeps running sums in memory and cannot transpose. These types
map straight onto LLVM vectors, which it lowers to AVX-512, AVX2 or NEON alike. Scalars
mix freely with them. Memory is addressed by plain integers.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from ggtools.quant.layouts import LANES as LANES

Vector: TypeAlias = Any
"""Sixteen floats, integers or truth values inside a kernel."""
Vectors: TypeAlias = Any
"""A pointer to vectors, indexed like a list."""
Kernel: TypeAlias = Callable[..., Any]


class VectorType(types.Type):
    def __init__(self, scalar: Any, element: Any) -> None:
        self.scalar = scalar
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"lanes({scalar})")


I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
FLOATS = VectorType(types.float32, ir.FloatType())
INTS = VectorType(types.int32, I32)
MASK = VectorType(types.boolean, ir.IntType(1))
_HALVES = ir.VectorType(I16, LANES)

register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def inline(function: Kernel) -> Kernel:
    """Compile a helper into its callers."""
    compiled: Kernel = njit(
        forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function)
    return compiled


def constant(value: int) -> Any:
    return ir.Constant(INTS.llvm, [value] * LANES)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTS.llvm, order))


def _broadcast(context: Any, builder: Any, source: Any, target: VectorType, value: Any) -> Any:
    empty = ir.Constant(target.llvm, ir.Undefined)
    scalar = context.cast(builder, value, source, target.scalar)
    return _shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


lower_cast(types.Number, VectorType)(_broadcast)


def _register(op: Any, on_floats: Kernel | None, on_ints: Kernel, result: Any = None) -> None:
    """Teach Numba a binary operation on two vectors, or on a vector and a scalar."""

    def typer(left: Any, right: Any) -> Any:
        vectors = [side for side in (left, right) if isinstance(side, VectorType)]
        return (result or vectors[0]) if vectors else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = next(side for side in signature.args if isinstance(side, VectorType))
        pairs = zip(values, signature.args, strict=True)
        operands = [context.cast(builder, value, side, kind) for value, side in pairs]
        emit = on_floats if on_floats and kind == FLOATS else on_ints
        return emit(builder, *operands)

    type_callable(op)(lambda _: typer)
    lower_builtin(op, VectorType, VectorType)(lower)
    lower_builtin(op, VectorType, types.Number)(lower)
    lower_builtin(op, types.Number, VectorType)(lower)


def _arithmetic(name: str) -> Kernel:
    # "contract" allows fused multiply-add and nothing else: NaN and rounding stay IEEE.
    flags = {"flags": ("contract",)} if name.startswith("f") else {}
    return lambda builder, a, b: getattr(builder, name)(a, b, **flags)


def _comparison(symbol: str) -> tuple[Kernel, Kernel]:
    return (
        lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    )


def _choice(compare: Kernel) -> Kernel:
    return lambda builder, a, b: builder.select(compare(builder, a, b), a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    """Lane by lane, inside kernels."""


def maximum(a: Vector, b: Vector) -> Vector:
    """Lane by lane, inside kernels."""


for _name, _float, _int in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", "sdiv"),
    ("and_", None, "and_"),
    ("or_", None, "or_"),
    ("xor", None, "xor"),
    ("lshift", None, "shl"),
    ("rshift", None, "lshr"),
):
    for _spelling in (_name, "i" + _name.rstrip("_")):
        _emitters = _arithmetic(_float) if _float else None, _arithmetic(_int)
        _register(getattr(operator, _spelling), *_emitters)
for _op, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _register(_op, *_comparison(_symbol), result=MASK)
for _function, _symbol in ((minimum, "<"), (maximum, ">")):
    _on_floats, _on_ints = _comparison(_symbol)
    _register(_function, _choice(_on_floats), _choice(_on_ints))


def primitive(result: Any, arguments: tuple[Any, ...], emit: Kernel) -> Kernel:
    """A kernel function that emits `emit(builder, *arguments)` in place."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result is types.void else value

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(values, signature.args, arguments, strict=True)
        return codegen(context, builder, None, [context.cast(builder, *each) for each in triples])

    def function(*_: Any) -> None:
        """Stands for the primitive in a kernel's source."""

    typers: list[Kernel] = [
        lambda: result,
        lambda a: result,
        lambda a, b: result,
        lambda a, b, c: result,
        lambda a, b, c, d: result,
    ]
    type_callable(function)(lambda _: typers[len(arguments)])
    lower_builtin(function, *[types.Any] * len(arguments))(lower)
    return function


def _call(name: str, result: Any) -> Kernel:
    def emit(builder: Any, *values: Any) -> Any:
        signature = ir.FunctionType(result, [value.type for value in values])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)

    return emit


def _on_floats_only(name: str) -> Kernel:
    return primitive(FLOATS, (FLOATS,), _call(f"llvm.{name}.v{LANES}f32", FLOATS.llvm))


floats = primitive(FLOATS, (FLOATS,), lambda _, value: value)
ints = primitive(INTS, (INTS,), lambda _, value: value)
rint, floor, absolute = map(_on_floats_only, ("rint", "floor", "fabs"))
square_root = _on_floats_only("sqrt")
to_ints = primitive(INTS, (FLOATS,), lambda builder, v: builder.fptosi(v, INTS.llvm))
to_floats = primitive(FLOATS, (INTS,), lambda builder, v: builder.sitofp(v, FLOATS.llvm))
bits_of = primitive(INTS, (FLOATS,), lambda builder, v: builder.bitcast(v, INTS.llvm))
from_bits = primitive(FLOATS, (INTS,), lambda builder, v: builder.bitcast(v, FLOATS.llvm))
largest = primitive(types.int32, (INTS,), _call(f"llvm.vector.reduce.smax.v{LANES}i32", I32))


def _total(builder: Any, vector: Any) -> Any:
    for distance in (8, 4, 2, 1):
        turned = _shuffle(builder, vector, vector, [i ^ distance for i in range(LANES)])
        vector = builder.fadd(vector, turned)
    return builder.extract_element(vector, I32(0))


total = primitive(types.float32, (FLOATS,), _total)
where = primitive(FLOATS, (MASK, FLOATS, FLOATS), lambda builder, *v: builder.select(*v))
where_ints = primitive(INTS, (MASK, INTS, INTS), lambda builder, *v: builder.select(*v))


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, example: Any) -> Any:
    """Room for a constant number of vectors of the same type as `example`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(example.llvm, I32(count.literal_value))

    return types.CPointer(example)(count, example), codegen


def load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


ADDRESS = types.int64
load_float = primitive(types.float32, (ADDRESS,), lambda b, at: load(b, at, ir.FloatType()))
load_floats = primitive(FLOATS, (ADDRESS,), lambda b, at: load(b, at, FLOATS.llvm))
store_float = primitive(types.void, (ADDRESS, types.float32), store)
load_words = primitive(INTS, (ADDRESS,), lambda b, at: load(b, at, INTS.llvm))
load_halves = primitive(INTS, (ADDRESS,), lambda b, at: b.zext(load(b, at, _HALVES), INTS.llvm))
store_words = primitive(types.void, (ADDRESS, INTS), store)
store_halves = primitive(
    types.void, (ADDRESS, INTS), lambda b, at, value: store(b, at, b.trunc(value, _HALVES))
)
_BYTES = ir.VectorType(I8, LANES)
store_bytes = primitive(
    types.void, (ADDRESS, INTS), lambda b, at, value: store(b, at, b.trunc(value, _BYTES))
)


def embedded(name: str, data: bytes) -> Kernel:
    """A kernel function that gives the address of `data`, which is kept in the machine code."""

    def emit(builder: Any) -> Any:
        unique = builder.module.get_unique_name(name)
        variable = cgutils.global_constant(builder.module, unique, cgutils.make_bytearray(data))
        variable.align = 4 * LANES
        return builder.ptrtoint(variable, ir.IntType(64))

    return primitive(ADDRESS, (), emit)


def _lane_addresses(builder: Any, address: Any, offsets: Any) -> list[Any]:
    lanes = (builder.extract_element(offsets, I32(lane)) for lane in range(LANES))
    return [builder.add(address, builder.zext(offset, address.type)) for offset in lanes]


def _gather(builder: Any, address: Any, offsets: Any) -> Any:
    words = constant(0)
    for lane, at in enumerate(_lane_addresses(builder, address, offsets)):
        words = builder.insert_element(words, load(builder, at, I32), I32(lane))
    return words


gather = primitive(INTS, (ADDRESS, INTS), _gather)
"""The word at each lane's offset, in bytes, from an address."""


def transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose 16 vectors of 16 words, with shuffles that are single x86 instructions."""

    def stage(vectors: list[Any], distance: int, unit: int, reach: int) -> list[Any]:
        # Interleaves vectors `distance` apart, `unit` words at a time, within `reach` words.
        def order(half: int) -> list[int]:
            return [
                i // reach * reach
                + half * reach // 2
                + i % reach // (2 * unit) * unit
                + i % unit
                + (LANES if i // unit % 2 else 0)
                for i in range(LANES)
            ]

        result = list(vectors)
        for a in (a for a in range(LANES) if not a & distance):
            for half in (0, 1):
                pair = vectors[a], vectors[a + distance]
                result[a + half * distance] = _shuffle(builder, *pair, order(half))
        return result

    for distance, unit, reach in ((1, 1, 4), (2, 2, 4), (4, 4, 8), (8, 8, 16)):
        rows = stage(rows, distance, unit, reach)
    # The first two stages leave each four columns in the order 0, 2, 1, 3.
    return [rows[i & ~3 | (i & 1) << 1 | (i & 2) >> 1] for i in range(LANES)]


def row_addresses(builder: Any, address: Any, stride: Any, last: Any) -> list[Any]:
    """The address of each lane's row. Lanes past row `last` repeat it, so any height works."""
    lanes = [last.type(lane) for lane in range(LANES)]
    rows = [builder.select(builder.icmp_signed("<", lane, last), lane, last) for lane in lanes]
    return [builder.add(address, builder.mul(row, stride)) for row in rows]


def _load_transposed(builder: Any, out: Any, addresses: list[Any]) -> None:
    rows = [load(builder, at, INTS.llvm) for at in addresses]
    for index, column in enumerate(transpose(builder, rows)):
        builder.store(column, builder.gep(out, [I32(index)]))


def _load_columns(builder: Any, out: Any, *tile: Any) -> None:
    _load_transposed(builder, out, row_addresses(builder, *tile))


def _gather_lists(builder: Any, out: Any, address: Any, offsets: Any) -> None:
    _load_transposed(builder, out, _lane_addresses(builder, address, offsets))


def _store_columns(builder: Any, source: Any, *tile: Any) -> None:
    columns = [builder.load(builder.gep(source, [I32(index)])) for index in range(LANES)]
    for at, row in zip(row_addresses(builder, *tile), transpose(builder, columns), strict=True):
        store(builder, at, row)


TILE = (types.CPointer(INTS), ADDRESS, types.int64, types.int64)
"""Arguments of a move between vectors and rows: (vectors, address, row stride, last row)."""
load_columns = primitive(types.void, TILE, _load_columns)
store_columns = primitive(types.void, TILE, _store_columns)
gather_lists = primitive(types.void, (types.CPointer(INTS), ADDRESS, INTS), _gather_lists)
"""Like `gather`, for 16 successive words: vector k gets word k of each lane's list."""
