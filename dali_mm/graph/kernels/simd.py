"""Sixteen floats as one value in Numba code. LLVM maps them onto whatever vectors the processor has.

The compiler does not find these forms by itself, and with them resampling is several times as fast.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_INT = ir.IntType(32)
_FLOATS, _INTS, _BYTES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _INT, ir.IntType(8)))


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INTS, lanes))


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    """``value`` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        single = builder.insert_element(ir.Constant(_FLOATS, ir.Undefined), args[0], _INT(0))
        return _shuffle(builder, single, single, [0] * LANES)

    return _vector(types.float32), emit


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Sixteen values of a contiguous uint8 or float32 array, from the flat ``index`` on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = _BYTES if array.dtype == types.uint8 else _FLOATS
        values = builder.load(_address(context, builder, array, *args, kind), align=1)
        return builder.sitofp(builder.zext(values, _INTS), _FLOATS) if kind is _BYTES else values

    return _vector(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """The reverse of ``load``. Into uint8, values are clamped and rounded."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values, kind = args[2], _FLOATS
        if array.dtype == types.uint8:
            values, kind = builder.fadd(values, ir.Constant(_FLOATS, [0.5] * LANES)), _BYTES
            for comparison, bound in ((">", 0.0), ("<", 255.0)):
                bounds = ir.Constant(_FLOATS, [bound] * LANES)
                values = builder.select(builder.fcmp_ordered(comparison, values, bounds), values, bounds)
            values = builder.trunc(builder.fptosi(values, _INTS), _BYTES)
        builder.store(values, _address(context, builder, array, args[0], args[1], kind), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, _vector), emit


@intrinsic
def multiply_add(typing: Any, first: Any, second: Any, total: Any) -> Any:
    """``first * second + total``"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v16f32"), args)

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def transpose(typing: Any, source: Any, start: Any, stride: Any, target: Any, at: Any) -> Any:
    """Transposes the 16x16 floats whose rows lie ``stride`` apart into 256 consecutive ones from ``at``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def address(array_type: Any, array: Any, first: Any, step: Any, row: int) -> Any:
            index = builder.add(first, builder.mul(step, first.type(row)))
            return _address(context, builder, array_type, array, index, _FLOATS)

        rows = [builder.load(address(source, *args[:3], row), align=1) for row in range(LANES)]
        low = [lane // 2 + LANES * (lane % 2) for lane in range(LANES)]
        high = [lane + LANES // 2 for lane in low]
        for _ in range(4):  # Interleaving the two halves log2(16) times is a transposition.
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [_shuffle(builder, upper, lower, half) for upper, lower in pairs for half in (low, high)]
        for row, values in enumerate(rows):
            builder.store(values, address(target, args[3], args[4], args[4].type(LANES), row), align=1)
        return context.get_dummy_value()

    return types.void(source, types.intp, types.intp, target, types.intp), emit
