"""A SIMD vector type for kernels, with its loads, stores and arithmetic.

Explicit vectors fix the order of every sum, so results do not depend on what LLVM chooses to vectorise. LLVM splits
a vector on processors with narrower registers. Memory is addressed by a `base`, which is a contiguous array or an
address, and an `offset` in 4-byte elements. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
ELEMENT_BYTES = 4

type Vector = Any
"""`LANES` float32 numbers, or the bits of as many int32 numbers."""

INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(INT32, LANES)

_HALF_STAGE = (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
_QUARTER_STAGES = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
)
_TRANSPOSED_ORDER = (0, 2, 1, 3, 4, 6, 5, 7)
"""The stages use the shuffles that x86 has single instructions for, which leave the columns in this order."""


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def call_llvm(builder: Any, name: str, result_type: Any, arguments: list[Any]) -> Any:
    """Emit a call of an LLVM intrinsic.

    Args:
        builder: The llvmlite IR builder.
        name: The intrinsic's name.
        result_type: The LLVM type of its result.
        arguments: The LLVM values of its arguments.

    Returns:
        The call instruction.
    """
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_shuffle(builder: Any, pair: Iterable[Any], indices: list[int]) -> Any:
    """Emit a vector of the lanes `indices` of the concatenation of the two vectors in `pair`."""
    return builder.shuffle_vector(*pair, ir.Constant(INTEGERS, indices))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = LANES) -> Any:
    """Emit a vector that repeats a scalar.

    Args:
        builder: The llvmlite IR builder.
        scalar: An LLVM value of any scalar type.
        lane_count: The length of the vector.

    Returns:
        The LLVM vector.
    """
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lane_count), None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(INT32, lane_count), None))


def emit_pointer(context: Any, builder: Any, base_type: Any, base: Any, offset: Any) -> Any:
    """Emit the address computation for a vector load or store.

    Args:
        context: Numba's target context.
        builder: The llvmlite IR builder.
        base_type: The Numba type of `base`.
        base: A contiguous array or an address.
        offset: The offset from `base`, in elements.

    Returns:
        An LLVM pointer to a vector.
    """
    if isinstance(base_type, types.Array):
        pointer = builder.bitcast(context.make_array(base_type)(context, builder, base).data, INT32.as_pointer())
    else:
        pointer = builder.inttoptr(base, INT32.as_pointer())
    return builder.bitcast(builder.gep(pointer, [offset]), FLOATS.as_pointer())


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    """Emit a mask that is true in the first `count` lanes."""
    counts = emit_broadcast(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", ir.Constant(INTEGERS, list(range(LANES))), counts)


def _register_operator(function: Callable[..., object], instruction: str) -> None:
    """Implement the Python operator `function` for two vectors as the LLVM `instruction`."""
    type_callable(function)(lambda _: lambda left, right: VECTOR if left == right == VECTOR else None)
    lower_builtin(function, _VectorType, _VectorType)(
        lambda context, builder, signature, operands: getattr(builder, instruction)(*operands)
    )


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul")):
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def multiply_unfused(_: Any, left: Any, right: Any) -> Any:
    """Multiply two vectors, and prevent LLVM from fusing the product with a following addition.

    Args:
        left: A vector.
        right: A vector.

    Returns:
        The rounded product.
    """
    return VECTOR(VECTOR, VECTOR), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """Repeat a scalar in every lane.

    Args:
        number: An integer, which is stored as its 32 bits, or any other number, which is stored as float32.

    Returns:
        The vector.
    """
    scalar_type = types.int32 if isinstance(number, types.Integer) else types.float32

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        scalar = context.cast(builder, arguments[0], number, scalar_type)
        return builder.bitcast(emit_broadcast(builder, scalar), FLOATS)

    return VECTOR(number), emit_code


@intrinsic
def broadcast_lanes(_: Any, vector: Any) -> Any:
    """Broadcast each lane of a vector.

    Args:
        vector: A vector.

    Returns:
        A tuple of `LANES` vectors, of which the i-th repeats lane i.
    """
    result_type = types.UniTuple(VECTOR, LANES)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        repeated = [_emit_shuffle(builder, [arguments[0]] * 2, [lane] * LANES) for lane in range(LANES)]
        return context.make_tuple(builder, result_type, repeated)

    return result_type(VECTOR), emit_code


@intrinsic
def load_vector(_: Any, base: Any, offset: Any) -> Any:
    """Load a vector, which need not be aligned.

    Args:
        base: A contiguous array or an address.
        offset: The offset from `base`, in elements.

    Returns:
        The `LANES` elements that start at `offset`.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(emit_pointer(context, builder, base, *arguments), align=ELEMENT_BYTES)

    return VECTOR(base, types.intp), emit_code


@intrinsic
def store_vector(_: Any, base: Any, offset: Any, vector: Any) -> Any:
    """Store a vector, which need not be aligned.

    Args:
        base: A contiguous array or an address.
        offset: The offset from `base`, in elements.
        vector: The `LANES` elements to write.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_pointer(context, builder, base, *arguments[:2]), align=ELEMENT_BYTES)

    return types.void(base, types.intp, VECTOR), emit_code


def _emit_masked_loads(builder: Any, pointers: list[Any], count: Any) -> list[Any]:
    """Emit a load of the first `count` lanes from each of `pointers`. The other lanes are 0."""
    options = [INT32(ELEMENT_BYTES), _emit_lane_mask(builder, count), ir.Constant(FLOATS, None)]
    return [call_llvm(builder, "llvm.masked.load.v8f32.p0", FLOATS, [pointer, *options]) for pointer in pointers]


def _emit_bounded_loads(builder: Any, pointers: list[Any], count: Any) -> list[Any]:
    """Emit `_emit_masked_loads`, with a branch to plain loads from `pointers` when `count` covers all lanes."""
    slots = [cgutils.alloca_once(builder, FLOATS) for _ in pointers]
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            for pointer, slot in zip(pointers, slots, strict=True):
                builder.store(builder.load(pointer, align=ELEMENT_BYTES), slot)
        with if_partial:
            for vector, slot in zip(_emit_masked_loads(builder, pointers, count), slots, strict=True):
                builder.store(vector, slot)
    return [builder.load(slot) for slot in slots]


@intrinsic
def load_bounded(_: Any, addresses: Any, offset: Any, length: Any) -> Any:
    """Load a vector from each of several rows, without reading past their ends.

    Args:
        addresses: A tuple with the address of each row.
        offset: The offset in each row, in elements.
        length: The length of the rows. Elements at or after it are read as 0.

    Returns:
        A tuple with a vector for each row.
    """
    result_type = types.UniTuple(VECTOR, len(addresses))

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bases = cgutils.unpack_tuple(builder, arguments[0])
        pointers = [emit_pointer(context, builder, types.intp, base, arguments[1]) for base in bases]
        vectors = _emit_bounded_loads(builder, pointers, builder.sub(arguments[2], arguments[1]))
        return context.make_tuple(builder, result_type, vectors)

    return result_type(addresses, types.intp, types.intp), emit_code


@intrinsic
def store_bounded(_: Any, addresses: Any, offset: Any, length: Any, vectors: Any) -> Any:
    """Store a vector in each of several rows, without writing past their ends.

    Args:
        addresses: A tuple with the address of each row.
        offset: The offset in each row, in elements.
        length: The length of the rows. Elements at or after it are not written.
        vectors: A tuple with a vector for each row.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bases = cgutils.unpack_tuple(builder, arguments[0])
        pointers = [emit_pointer(context, builder, types.intp, base, arguments[1]) for base in bases]
        pairs = list(zip(cgutils.unpack_tuple(builder, arguments[3]), pointers, strict=True))
        count = builder.sub(arguments[2], arguments[1])
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (if_full, if_partial):
            with if_full:
                for vector, pointer in pairs:
                    builder.store(vector, pointer, align=ELEMENT_BYTES)
            with if_partial:
                options = [INT32(ELEMENT_BYTES), _emit_lane_mask(builder, count)]
                for pair in pairs:
                    call_llvm(builder, "llvm.masked.store.v8f32.p0", ir.VoidType(), [*pair, *options])

    return types.void(addresses, types.intp, types.intp, vectors), emit_code


@intrinsic(prefer_literal=True)
def load_integers(_: Any, array: Any, start: Any, count: Any, scale: Any, displacement: Any) -> Any:
    """Load consecutive integers and apply an affine map, typically from row indices to addresses.

    Args:
        array: A contiguous integer array, which is indexed as if flattened.
        start: The index of the first integer.
        count: The number of integers, as a compile-time constant.
        scale: The factor on each integer.
        displacement: The number added to each product.

    Returns:
        `array[start : start + count] * scale + displacement`, as a tuple.
    """
    result_type = types.UniTuple(types.intp, count.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        loaded = (builder.load(builder.gep(first, [INT32(index)])) for index in range(len(result_type)))
        scaled = (builder.mul(context.cast(builder, value, array.dtype, types.intp), arguments[3]) for value in loaded)
        return context.make_tuple(builder, result_type, [builder.add(value, arguments[4]) for value in scaled])

    return result_type(array, types.intp, count, types.intp, types.intp), emit_code


@intrinsic
def load_transposed(_: Any, addresses: Any, offset: Any, length: Any) -> Any:
    """Load a square of `LANES` rows by `LANES` columns, and transpose it.

    Args:
        addresses: A tuple with the addresses of `LANES` rows, or an array, whose `LANES` consecutive vectors from
            `offset` are the rows.
        offset: The offset of the first column, in elements.
        length: Columns at or after this offset are read as 0.

    Returns:
        A tuple with a vector for each column, which has a lane for each row.
    """
    result_type = types.UniTuple(VECTOR, LANES)
    half = LANES // 2
    half_pointer = ir.VectorType(ir.FloatType(), half).as_pointer()

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if isinstance(addresses, types.Array):
            first = emit_pointer(context, builder, addresses, *arguments[:2])
            pointers = [builder.gep(first, [INT32(index)]) for index in range(LANES)]
        else:
            bases = cgutils.unpack_tuple(builder, arguments[0])
            pointers = [emit_pointer(context, builder, types.intp, base, arguments[1]) for base in bases]
        count = builder.sub(arguments[2], arguments[1])
        slots = [cgutils.alloca_once(builder, FLOATS) for _ in pointers]
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (if_full, if_partial):
            with if_full:  # Loading half vectors does the first of the three stages without a shuffle.
                for index, slot in enumerate(slots):
                    pair = (builder.bitcast(row, half_pointer) for row in pointers[index % half :: half])
                    halves = (
                        builder.load(builder.gep(row, [INT32(index // half)]), align=ELEMENT_BYTES) for row in pair
                    )
                    builder.store(_emit_shuffle(builder, halves, list(range(LANES))), slot)
            with if_partial:
                rows = _emit_masked_loads(builder, pointers, count)
                for vector, slot in zip(_emit_stage(builder, rows, *_HALF_STAGE), slots, strict=True):
                    builder.store(vector, slot)
        rows = [builder.load(slot) for slot in slots]
        for stage in _QUARTER_STAGES:
            rows = _emit_stage(builder, rows, *stage)
        return context.make_tuple(builder, result_type, [rows[index] for index in _TRANSPOSED_ORDER])

    return result_type(addresses, types.intp, types.intp), emit_code


def _emit_stage(builder: Any, rows: list[Any], distance: int, low: list[int], high: list[int]) -> list[Any]:
    """Emit one transposition stage, which shuffles the `rows` that are `distance` apart by `low` and `high`."""
    return [
        _emit_shuffle(builder, (rows[index & ~distance], rows[index | distance]), high if index & distance else low)
        for index in range(LANES)
    ]


@intrinsic
def add_halves(_: Any, left: Any, right: Any) -> Any:
    """Perform the first step of two horizontal sums at once.

    Args:
        left: A vector.
        right: A vector.

    Returns:
        A vector whose first half has the same sum as `left`, and whose second half has the same sum as `right`.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        blended = _emit_shuffle(builder, arguments, [0, 1, 2, 3, 12, 13, 14, 15])
        return builder.fadd(blended, _emit_shuffle(builder, arguments, [4, 5, 6, 7, 8, 9, 10, 11]))

    return VECTOR(VECTOR, VECTOR), emit_code


@intrinsic
def select_at_least(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Select lane by lane on an integer comparison.

    Args:
        left: A vector of int32.
        right: A vector of int32.
        if_true: A vector, or a tuple of vectors.
        if_false: A value of the same type as `if_true`.

    Returns:
        `if_true` in the lanes where `left` ≥ `right`, and `if_false` in the others.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.icmp_signed(">=", *(builder.bitcast(vector, INTEGERS) for vector in arguments[:2]))
        if if_true == VECTOR:
            return builder.select(mask, *arguments[2:])
        pairs = zip(*(cgutils.unpack_tuple(builder, option) for option in arguments[2:]), strict=True)
        return context.make_tuple(builder, if_true, [builder.select(mask, *pair) for pair in pairs])

    return if_true(VECTOR, VECTOR, if_true, if_true), emit_code


@intrinsic
def is_any_greater(_: Any, left: Any, right: Any) -> Any:
    """Compare two vectors, and reduce over the lanes.

    Args:
        left: A vector of float32.
        right: A vector of float32.

    Returns:
        Whether `left` > `right` in any lane.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(VECTOR, VECTOR), emit_code


@intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start loading a cache line into the second-level cache.

    Args:
        address: An address in the line. An invalid one is harmless.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, INT32(0), INT32(2), INT32(1)])

    return types.void(types.intp), emit_code


@intrinsic
def as_int32_pointer(_: Any, address: Any) -> Any:
    """Cast an address to a pointer.

    Args:
        address: The address of an int32 array.

    Returns:
        A pointer that a kernel can index.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], INT32.as_pointer())

    return types.CPointer(types.int32)(types.intp), emit_code
