"""The dose engine's inner loop as explicit SIMD instructions, since Numba does not vectorise it.

Attributes
----------
*plane* is a C-ordered float32 array (u, v, 4)
    three kernel components and a zero in each cell. A stencil covers 4 x 4 cells from (i, j), and weights
    them by the outer product of three contiguous float32 4-vectors: along u, along v, and over the
    components. Bounds are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # its declared type includes the context, which callers do not pass
_INT = ir.IntType(32)
_FASTMATH_FLAGS = ("contract",)


def _shuffle_lanes(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _unpack_arguments(
    context: Any, builder: Any, signature: Any, args: Any
) -> tuple[list[tuple[Any, Any]], Any]:
    """Return each stencil row's (pointer to 16 floats, weight), and the 16 weights within a row."""

    def get_array(n: int) -> Any:
        return context.make_array(signature.args[n])(context, builder, args[n])

    def cast_pointer(address: Any, count: int) -> Any:
        return builder.bitcast(address, ir.VectorType(ir.FloatType(), count).as_pointer())

    plane = get_array(0)
    i, j = (context.cast(builder, args[n], signature.args[n], types.intp) for n in (1, 2))
    along_u, along_v, components = (
        builder.load(cast_pointer(get_array(n).data, 4), align=4) for n in (3, 4, 5)
    )
    width = cgutils.unpack_tuple(builder, plane.shape)[1]
    rows = []
    for row in range(4):
        cell = builder.add(builder.mul(builder.add(i, i.type(row)), width), j)
        address = builder.gep(plane.data, [builder.mul(cell, cell.type(4))])
        rows.append((cast_pointer(address, 16), _shuffle_lanes(builder, along_u, [row] * 16)))
    lane_weights = builder.fmul(
        _shuffle_lanes(builder, along_v, [lane // 4 for lane in range(16)]),
        _shuffle_lanes(builder, components, [lane % 4 for lane in range(16)]),
    )
    return rows, lane_weights


@intrinsic
def gather(_: Any, plane: Any, i: Any, j: Any, along_u: Any, along_v: Any, components: Any) -> Any:
    """Return the weighted sum of the cells under the stencil."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, lane_weights = _unpack_arguments(context, builder, signature, args)
        total, *others = (
            builder.fmul(builder.load(row, align=4), weight, flags=_FASTMATH_FLAGS) for row, weight in rows
        )
        for other in others:
            total = builder.fadd(total, other, flags=_FASTMATH_FLAGS)
        total = builder.fmul(total, lane_weights, flags=_FASTMATH_FLAGS)
        for half in (8, 4, 2, 1):
            low, high = (
                _shuffle_lanes(builder, total, list(range(start, start + half))) for start in (0, half)
            )
            total = builder.fadd(low, high, flags=_FASTMATH_FLAGS)
        return builder.extract_element(total, _INT(0))

    return types.float32(plane, i, j, along_u, along_v, components), generate


@intrinsic
def scatter(
    _: Any, plane: Any, i: Any, j: Any, along_u: Any, along_v: Any, components: Any, value: Any
) -> Any:
    """Apply the transpose of `gather`: add `value` times the stencil's weights to the plane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, lane_weights = _unpack_arguments(context, builder, signature, args)
        lane = builder.insert_element(ir.Constant(lane_weights.type, None), args[6], _INT(0))
        lane_weights = builder.fmul(lane_weights, _shuffle_lanes(builder, lane, [0] * 16))
        for row, weight in rows:
            increment = builder.fmul(lane_weights, weight, flags=_FASTMATH_FLAGS)
            builder.store(
                builder.fadd(builder.load(row, align=4), increment, flags=_FASTMATH_FLAGS), row, align=4
            )
        return context.get_dummy_value()

    return types.none(plane, i, j, along_u, along_v, components, types.float32), generate
