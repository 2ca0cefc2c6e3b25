"""A float32 vector type for kernels, which keeps accumulators in SIMD registers.

Numba vectorises only innermost loops over memory. LLVM maps this type to any processor's registers.
The functions work only inside kernels, on flat C-contiguous float32 arrays, and check no bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `lane_count` float32 values."""

    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"float32x{lane_count}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lane_count))


def _define_intrinsic(function: Any) -> Any:
    """Decorate `function`, which returns the signature and the code generator for its types."""
    return intrinsic(prefer_literal=True)(function)


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector: Any) -> Any:
    """Return the address of `array[index]`, the first two arguments, as a pointer to `vector`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    pointer_type = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointer_type)


def _is_float32_buffer(array: Any) -> bool:
    return bool(array.dtype == types.float32 and array.layout == "C")


@_define_intrinsic
def create_zero_vector(_: Any, lane_count: Any) -> Any:
    """Return a vector of zeros. `lane_count` must be a constant."""
    vector = VectorType(lane_count.literal_value)
    return vector(lane_count), lambda context, *_: context.get_value_type(vector)(None)


@_define_intrinsic
def load_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Return `array.flat[index : index + lane_count]`. `lane_count` must be a constant."""
    vector = VectorType(lane_count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments, vector), align=4)

    return (vector(array, types.intp, lane_count), generate) if _is_float32_buffer(array) else None


@_define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to `array.flat`, from `index` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, signature, arguments, vector)
        builder.store(arguments[2], pointer, align=4)

    return (types.void(array, types.intp, vector), generate) if _is_float32_buffer(array) else None


@_define_intrinsic
def add_scaled_vector(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Return `total + factor * vector` for a scalar `factor`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = arguments[0].type
        first_lane = builder.insert_element(vector_type(None), arguments[1], cgutils.int32_t(0))
        zero_indices = ir.VectorType(cgutils.int32_t, vector.lane_count)(None)
        factors = builder.shuffle_vector(first_lane, first_lane, zero_indices)
        product = builder.fmul(factors, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return vector(vector, types.float32, vector), generate
