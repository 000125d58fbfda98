"""Gives Numba code a vector type of sixteen floats, which LLVM maps onto the processor's SIMD registers.

The compiler does not vectorise these loops by itself, and explicit vectors make resampling several times as
fast.
"""

import operator
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dali_mm.util.compiled import CACHE_LINE, cgutils, has_half_conversion, kernel_part

LANES = 16
"""The number of floats in a vector."""
CARRIERS = {"float32": np.float32, "uint8": np.uint8, "float16": np.uint16, "bfloat16": np.int16}
"""The NumPy dtype for each pixel type. Numba has no 16-bit floats, so integers carry their bits."""

_INT = ir.IntType(32)
_FLOATS, _INTS, _BYTES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _INT, ir.IntType(8)))
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_QUAD = ir.VectorType(ir.FloatType(), 4)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, ir_type: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), ir_type.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """Returns a vector with ``value`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), args[0], _INT(0))
        return _shuffle(builder, single, single, [0] * LANES)

    return _vector(types.float32), emit


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Returns a vector of values from a contiguous array of integers or float32, from a flat ``index`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ir_type = ir.VectorType(context.get_data_type(array.dtype), LANES)
        values = builder.load(_address(context, builder, array, args[0], args[1], ir_type), align=1)
        if ir_type == _FLOATS:
            return values
        return builder.sitofp((builder.sext if array.dtype.signed else builder.zext)(values, _INTS), _FLOATS)

    return _vector(array, types.intp), emit


@intrinsic
def load_inside(typing: Any, array: Any, index: Any) -> Any:
    """Works like ``load`` on a uint8 array, but gives zeros for the lanes beyond the array's end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = builder.sub(context.make_array(array)(context, builder, args[0]).nitems, args[1])
        address = _address(context, builder, array, args[0], args[1], _BYTES)
        values = cgutils.alloca_once(builder, _BYTES)
        is_inside = builder.icmp_signed(">=", left, left.type(LANES))
        with builder.if_else(is_inside, likely=True) as (inside, at_end):
            with inside:
                builder.store(builder.load(address, align=1), values)
            with at_end:
                builder.store(ir.Constant(_BYTES, None), values)
                cgutils.raw_memcpy(builder, values, address, left, 1)
        return builder.sitofp(builder.zext(builder.load(values), _INTS), _FLOATS)

    return _vector(array, types.intp), emit


@intrinsic
def load_word(typing: Any, array: Any, index: Any) -> Any:
    """Returns the eight bytes from ``index`` on as one number, with the first byte as its highest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[0], args[1], ir.IntType(64))
        return builder.bswap(builder.load(address, align=1))

    return types.uint64(array, types.intp), emit


@intrinsic
def count_ones(typing: Any, number: Any) -> Any:
    """Returns how many of a number's 64 bits are set."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Prefetches the cache line at the flat ``index``, which may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, array, args[0], args[1], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])
        return context.get_dummy_value()

    return types.void(array, types.intp), emit


def _converted(context: Any, builder: Any, values: Any, dtype: Any) -> Any:
    """Emits the conversion of floats to what an array of ``dtype`` holds, rounding to the nearest value."""

    def constant(ir_type: Any, value: float) -> Any:
        return ir.Constant(ir_type, [value] * LANES)

    if dtype == types.uint8:
        values = builder.fadd(values, constant(_FLOATS, 0.5))
        for comparison, bound in ((">", constant(_FLOATS, 0.0)), ("<", constant(_FLOATS, 255.0))):
            values = builder.select(builder.fcmp_ordered(comparison, values, bound), values, bound)
        return builder.trunc(builder.fptosi(values, _INTS), _BYTES)
    if dtype == numba.from_dtype(CARRIERS["float16"]):
        if not has_half_conversion(context):  # LLVM would call a helper that Numba does not link.
            return _half_bits(builder, values)
        return builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), _SHORTS)
    if dtype == numba.from_dtype(CARRIERS["bfloat16"]):
        bits = builder.bitcast(values, _INTS)
        is_odd = builder.and_(builder.lshr(bits, constant(_INTS, 16)), constant(_INTS, 1))
        rounded = builder.add(builder.add(bits, constant(_INTS, 0x7FFF)), is_odd)
        return builder.trunc(builder.lshr(rounded, constant(_INTS, 16)), _SHORTS)
    return values


def _half_bits(builder: Any, values: Any) -> Any:
    """Emits the bits of the nearest float16 to each finite value, with ties to even, from integers."""

    def constant(value: int) -> Any:
        return ir.Constant(_INTS, [value] * LANES)

    def where_below(limit: int, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.icmp_signed("<", magnitude, constant(limit)), then, otherwise)

    bits = builder.bitcast(values, _INTS)
    magnitude = builder.and_(bits, constant(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(magnitude, constant(13)), constant(1))
    rebiased = builder.add(builder.add(magnitude, constant(0xFFF - (112 << 23))), is_odd)
    # Adding 0.5 leaves the bits of a subnormal float16, correctly rounded, at the end of the mantissa.
    shifted = builder.fadd(builder.bitcast(magnitude, _FLOATS), ir.Constant(_FLOATS, [0.5] * LANES))
    subnormal = builder.sub(builder.bitcast(shifted, _INTS), constant(0x3F000000))
    finite = where_below(0x38800000, subnormal, builder.lshr(rebiased, constant(13)))
    sign = builder.and_(builder.lshr(bits, constant(16)), constant(0x8000))
    return builder.trunc(builder.or_(where_below(0x47800000, finite, constant(0x7C00)), sign), _SHORTS)


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Stores a vector at the flat ``index`` of an array whose dtype is one of ``CARRIERS``.

    Values that are stored as uint8 are clamped.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _converted(context, builder, args[2], array.dtype)
        builder.store(values, _address(context, builder, array, args[0], args[1], values.type), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector), emit


@intrinsic
def copy_bytes(typing: Any, source: Any, index: Any, target: Any, target_index: Any) -> Any:
    """Copies sixteen bytes from a flat index of one array to a flat index of another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, source, args[0], args[1], _BYTES), align=1)
        builder.store(values, _address(context, builder, target, args[2], args[3], _BYTES), align=1)
        return context.get_dummy_value()

    return types.void(source, types.intp, target, types.intp), emit


@intrinsic
def store_first(typing: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Stores only the first ``count`` lanes of a vector, and otherwise works like ``store``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _converted(context, builder, args[2], array.dtype)
        scratch = cgutils.alloca_once_value(builder, values)
        first = builder.bitcast(scratch, values.type.element.as_pointer())
        target = _address(context, builder, array, args[0], args[1], values.type.element)
        cgutils.raw_memcpy(builder, target, first, args[3], array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector, types.intp), emit


def _define_operator(function: Any, instruction: str) -> None:
    """Makes a Python operator work on two vectors, lane by lane, with the given LLVM instruction."""

    @type_callable(function)
    def result_type(context: Any) -> Any:
        return lambda first, second: _vector if first == second == _vector else None

    @lower_builtin(function, _VectorType, _VectorType)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=["contract"])  # a * b + c may be fused.


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def where_less(typing: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
    """Returns ``then`` in the lanes where ``first < second``, and ``otherwise`` in the other lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return _vector(_vector, _vector, _vector, _vector), emit


@intrinsic
def absolute(typing: Any, vector: Any) -> Any:
    """Returns the absolute value of each lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.fabs.v16f32"), args
        )

    return _vector(_vector), emit


@kernel_part
def lesser(first: Any, second: Any) -> Any:
    """Returns the minimum of two vectors, lane by lane."""
    return where_less(first, second, first, second)


@kernel_part
def greater(first: Any, second: Any) -> Any:
    """Returns the maximum of two vectors, lane by lane."""
    return where_less(second, first, first, second)


@intrinsic
def stream(typing: Any, source: Any, count: Any, out: Any, out_start: Any) -> Any:
    """Copies the first ``count`` values of ``source`` to ``out``, without reading ``out`` into the caches.

    The arrays must have one dtype. Call ``fence`` after the last copy.
    """
    if source.dtype != out.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte, number = ir.IntType(8), args[1].type
        origin = _address(context, builder, source, args[0], number(0), byte)
        target = _address(context, builder, out, args[2], args[3], byte)
        size = builder.mul(args[1], number(out.dtype.bitwidth // 8))
        head = builder.and_(builder.neg(builder.ptrtoint(target, number)), number(CACHE_LINE - 1))
        head = builder.select(builder.icmp_signed("<", head, size), head, size)
        tail = builder.sub(size, builder.and_(builder.sub(size, head), number(CACHE_LINE - 1)))
        cgutils.raw_memcpy(builder, target, origin, head, 1)
        with cgutils.for_range_slice(builder, head, tail, number(CACHE_LINE)) as (at, _):
            read, written = (
                builder.bitcast(builder.gep(one, [at]), _INTS.as_pointer()) for one in (origin, target)
            )
            stored = builder.store(builder.load(read, align=1), written, align=CACHE_LINE)
            stored.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))
        rest = builder.sub(size, tail)
        cgutils.raw_memcpy(builder, builder.gep(target, [tail]), builder.gep(origin, [tail]), rest, 1)
        return context.get_dummy_value()

    return types.void(source, types.intp, out, types.intp), emit


@intrinsic
def fence(typing: Any) -> Any:
    """Makes what ``stream`` wrote visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), emit


def _transposed_floats(builder: Any, address: Any) -> list[Any]:
    """Emits the columns of a block of floats, from 4x4 squares that each stay in 128 bits of a register.

    Shuffles that cross that border are several times as slow, so the loads do that part of the work.
    """
    quads = range(0, LANES, 4)
    low = [quad + lane for quad in quads for lane in (0, LANES, 1, LANES + 1)]
    columns = []
    for column in quads:
        rows = []
        for row in range(4):
            parts = [builder.load(address(row + quad, column, _QUAD), align=1) for quad in quads]
            left, right = (_shuffle(builder, parts[at], parts[at + 1], list(range(8))) for at in (0, 2))
            rows.append(_shuffle(builder, left, right, list(range(LANES))))
        columns += _interleaved(builder, rows, low, [lane + 2 for lane in low])
    return columns


def _transposed_bytes(builder: Any, address: Any) -> list[Any]:
    rows = [builder.load(address(row, 0, _BYTES), align=1) for row in range(LANES)]
    low = [lane // 2 + LANES * (lane % 2) for lane in range(LANES)]
    return _interleaved(builder, rows, low, [lane + LANES // 2 for lane in low])


def _interleaved(builder: Any, rows: list[Any], low: list[int], high: list[int]) -> list[Any]:
    """Interleaves the upper half of the rows with the lower half log2(rows) times, which transposes them."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [_shuffle(builder, upper, lower, lanes) for upper, lower in pairs for lanes in (low, high)]
    return rows


@intrinsic
def transpose(
    typing: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    """Transposes a 16x16 block from one array into another. Both hold float32, or both hold uint8.

    Each block begins at a flat index of its array, and its rows lie a stride apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def address(array_type: Any, block: Any, row: int, column: int, ir_type: Any) -> Any:
            array, first, step = block
            offset = builder.add(builder.mul(step, first.type(row)), first.type(column))
            return _address(context, builder, array_type, array, builder.add(first, offset), ir_type)

        transposed = _transposed_bytes if source.dtype == types.uint8 else _transposed_floats
        for row, values in enumerate(transposed(builder, partial(address, source, args[:3]))):
            builder.store(values, address(target, args[3:], row, 0, values.type), align=1)
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit
