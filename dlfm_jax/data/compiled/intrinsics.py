"""Machine operations on byte arrays that Numba lacks. `NUMBA_BOUNDSCHECK=1` checks their memory accesses too.

Numba supplies each `typing_context`. The docstrings describe the call that a kernel makes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dlfm_jax.kernels.simd import call_llvm, emit_broadcast

VECTOR_BYTES = 32
"""The widest access. An array that is read or written here needs this many bytes of padding after its content."""

_BYTE = ir.IntType(8)
_WORD = ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, VECTOR_BYTES)


@intrinsic
def load_word(typing_context: Any, data: Any, position: Any) -> Any:
    """Load 8 bytes.

    Args:
        data: A padded uint8 array.
        position: The first byte, which need not be aligned.

    Returns:
        `data[position : position + 8]` as a little-endian int64.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature, arguments, _WORD), align=1)

    return types.int64(data, types.int64), generate_code


@intrinsic
def store_word(typing_context: Any, data: Any, position: Any, word: Any) -> Any:
    """Store 8 bytes.

    Args:
        data: A padded uint8 array.
        position: The first byte, which need not be aligned.
        word: The int64 to write, in little-endian order.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_pointer(context, builder, signature, arguments, _WORD), align=1)

    return types.void(data, types.int64, types.int64), generate_code


@intrinsic
def match_range(typing_context: Any, data: Any, position: Any, low: Any, high: Any) -> Any:
    """Compare `VECTOR_BYTES` bytes with a range.

    Args:
        data: A padded uint8 array.
        position: The first byte.
        low: The smallest matching byte.
        high: The largest matching byte.

    Returns:
        A mask in which bit i is set if `low <= data[position + i] <= high`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_get_pointer(context, builder, signature, arguments, _VECTOR), align=1)
        lows = emit_broadcast(builder, arguments[2], VECTOR_BYTES)
        spans = emit_broadcast(builder, builder.sub(arguments[3], arguments[2]), VECTOR_BYTES)
        matches = builder.icmp_unsigned("<=", builder.sub(vector, lows), spans)
        return builder.zext(builder.bitcast(matches, ir.IntType(VECTOR_BYTES)), _WORD)

    return types.int64(data, types.int64, types.uint8, types.uint8), generate_code


@intrinsic
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of an element.

    Args:
        array: A contiguous array.
        index: The element's index.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        for_reading, into_all_levels, of_data = map(cgutils.int32_t, (0, 3, 1))
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, for_reading, into_all_levels, of_data])

    return types.void(array, types.int64), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, mask: Any) -> Any:
    """Find the lowest set bit.

    Args:
        mask: An int64.

    Returns:
        The bit's index, or 64 if there is none.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def count_set_bits(typing_context: Any, mask: Any) -> Any:
    """Count the set bits.

    Args:
        mask: An int64.

    Returns:
        Its population count.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate_code


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee: ir.Type) -> Any:
    """Return a pointer to a `pointee` at the byte offset `arguments[1]` of the uint8 array `arguments[0]`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    position = arguments[1]
    if context.enable_boundscheck:
        last_position = builder.add(position, _WORD(context.get_abi_sizeof(pointee) - 1))
        cgutils.do_boundscheck(context, builder, position, array.nitems)
        cgutils.do_boundscheck(context, builder, last_position, array.nitems)
    return builder.bitcast(builder.gep(array.data, [position]), pointee.as_pointer())
