"""Sixteen float32 lanes as one numba value, read from and written to float32 or bfloat16 memory.

LLVM lowers the lanes to whatever the CPU has (one AVX-512 register, two AVX2 or four NEON ones). numba's own
vectorizer cannot be relied on for loops as short as a layer's channels. NumPy has no bfloat16, so such
memory is passed as uint16. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

LANES = 16
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
INT16_VECTOR = ir.VectorType(ir.IntType(16), LANES)

Lanes = Any  # for annotations: the values exist only inside compiled code
intrinsic: Any = extending.intrinsic  # its stubs would have callers pass the typing context


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


lanes = LanesType()


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


def _splat_int(value: int) -> ir.Constant:
    return ir.Constant(INT32_VECTOR, [value] * LANES)


def _cast_to_lanes(context: Any, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type) -> ir.Value:
    if numba_type == lanes:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(ir.Constant(FLOAT_VECTOR, None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _splat_int(0))


def get_address(
    context: Any, builder: ir.IRBuilder, signature: Any, args: tuple, vector_type: ir.Type
) -> ir.Value:
    data = cgutils.create_struct_proxy(signature.args[0])(context, builder, value=args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), vector_type.as_pointer())


@intrinsic
def load(_typing: Any, array: Any, _index: Any) -> tuple:
    """Read the lanes that start at a flat index of a contiguous array."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> ir.Value:
        if array.dtype == types.float32:
            return builder.load(
                get_address(context, builder, signature, args, FLOAT_VECTOR), align=4, typ=FLOAT_VECTOR
            )
        bits = builder.load(
            get_address(context, builder, signature, args, INT16_VECTOR), align=2, typ=INT16_VECTOR
        )
        return builder.bitcast(builder.shl(builder.zext(bits, INT32_VECTOR), _splat_int(16)), FLOAT_VECTOR)

    return lanes(array, types.intp), generate


@intrinsic
def store(_typing: Any, array: Any, _index: Any, _value: Any) -> tuple:
    """Write lanes at a flat index of a contiguous array; bfloat16 rounds to nearest even, as torch does."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: tuple) -> None:
        value = args[2]
        if array.dtype != types.float32:
            bits = builder.bitcast(value, INT32_VECTOR)
            rounding_bias = builder.add(
                builder.and_(builder.lshr(bits, _splat_int(16)), _splat_int(1)), _splat_int(0x7FFF)
            )
            value = builder.trunc(
                builder.lshr(builder.add(bits, rounding_bias), _splat_int(16)), INT16_VECTOR
            )
        builder.store(value, get_address(context, builder, signature, args, value.type), align=2)

    return types.void(array, types.intp, lanes), generate


def _define_lanewise(emit: Callable[..., ir.Value]) -> Any:
    """Define an operation on lanes from the IR that `emit` builds. Scalar operands are broadcast."""

    @intrinsic
    def operation(_typing: Any, operands: Any) -> tuple:
        def generate(context: Any, builder: ir.IRBuilder, _signature: Any, args: tuple) -> ir.Value:
            values = zip(cgutils.unpack_tuple(builder, args[0]), operands, strict=True)
            return emit(builder, *(_cast_to_lanes(context, builder, *pair) for pair in values))

        return lanes(operands), generate

    return operation


def _overload_operator(python_operator: Callable, instruction: str) -> None:
    operation = _define_lanewise(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    @overload(python_operator, strict=False)
    def implement_for_lanes(a: Any, b: Any) -> Callable | None:
        return (lambda a, b: operation((a, b))) if lanes in (a, b) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")

_identity = _define_lanewise(lambda _builder, a: a)
_select = _define_lanewise(
    lambda builder, a, b, if_true, if_false: builder.select(
        builder.fcmp_ordered(">", a, b), if_true, if_false
    )
)
_low_bits_to_exponent = _define_lanewise(
    lambda builder, a: builder.bitcast(
        builder.shl(builder.bitcast(a, INT32_VECTOR), _splat_int(23)), FLOAT_VECTOR
    )
)


@njit
def broadcast(value: float) -> Lanes:
    return _identity((value,))


@njit
def select_greater(a: Lanes, b: Lanes, if_true: Lanes, if_false: Lanes) -> Lanes:
    return _select((a, b, if_true, if_false))


@njit
def clamp(x: Lanes, low: float, high: float) -> Lanes:
    """Clamp each lane to [low, high]. NaN is preserved."""
    x = select_greater(low, x, low, x)
    return select_greater(x, high, high, x)


@njit(forceinline=True)
def sigmoid(x: Lanes) -> Lanes:
    """Approximate the sigmoid of each lane, with an absolute error below 3e-7."""
    exponent = clamp(x * -1.4426950408889634, -60.0, 60.0)
    # Adding 1.5 * 2**23 rounds to an integer in the low mantissa bits; 127 is the exponent's bias.
    rounded = exponent + (12582912.0 + 127)
    fraction = exponent - (rounded - (12582912.0 + 127))
    square = fraction * fraction
    high_terms = (0.2402211972 + fraction * 0.0555071327) + square * (0.0096755413 + fraction * 0.0013276472)
    return 1.0 / (
        1.0 + _low_bits_to_exponent((rounded,)) * ((1.0 + fraction * 0.6931469671) + square * high_terms)
    )
