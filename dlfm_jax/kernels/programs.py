"""Element-wise programs that kernels run on vectors. `kernels.lowering` makes them from JAX functions.

A program is passed to a kernel as an argument, and is part of that argument's Numba type. So a kernel is compiled, and
cached, once for each program, with the program's instructions inlined.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from dlfm_jax.kernels.simd import ELEMENT_BYTES, FLOATS, INTEGERS, LANES, VECTOR, call_llvm, emit_pointer

_VECTOR_TYPES = {"float32": FLOATS, "int32": INTEGERS, "uint32": INTEGERS, "bool": ir.VectorType(ir.IntType(1), LANES)}
_FLOAT_FLAGS = ("contract",)
"""Allows fused multiply-add, but no other relaxation of IEEE arithmetic, so NaN and infinity propagate.

Only programs use it, because they have no branches. Across branches, fusion depends on how often LLVM has optimised a
function, so a kernel would round differently when it is loaded from the cache.
"""
_FLOAT_ARITHMETIC = {"add": "fadd", "add_any": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_FLOAT_FUNCTIONS = {"sqrt": "sqrt", "abs": "fabs", "floor": "floor"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_INTEGER_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", **_BITWISE, **_SHIFTS}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONVERSIONS = {
    ("int32", "float32"): "sitofp",
    ("uint32", "float32"): "uitofp",
    ("bool", "float32"): "uitofp",
    ("float32", "int32"): "fptosi",
    ("int32", "uint32"): "bitcast",
    ("uint32", "int32"): "bitcast",
}
_ANY_DTYPE = ("select_n", "bitcast_convert_type")
_PRIMITIVES = {
    "float32": {*_FLOAT_ARITHMETIC, *_FLOAT_FUNCTIONS, *_COMPARISONS, *_ANY_DTYPE, "rsqrt", "max", "min"},
    "int32": {*_INTEGER_ARITHMETIC, *_ANY_DTYPE},
    "uint32": {*_INTEGER_ARITHMETIC, *_ANY_DTYPE},
    "bool": {*_BITWISE},
}


class Instruction(NamedTuple):
    """One operation, whose result is the value with this instruction's index.

    Attributes:
        primitive: The name of a JAX primitive, or `argument` or `constant`.
        dtype: The name of the result's dtype.
        operands: The indices of earlier instructions.
        number: The position of an argument, or the value of a constant.
    """

    primitive: str
    dtype: str
    operands: tuple[int, ...] = ()
    number: float = 0


@dataclass(frozen=True)
class Program:
    """Straight-line code from a tuple of vectors to a tuple of vectors.

    Attributes:
        instructions: The operations, in order of execution.
        outputs: The indices of the instructions whose values are the results.
    """

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    @cached_property
    def _numba_type_(self) -> "_ProgramType":
        return _ProgramType(self.instructions, self.outputs)


class _ProgramType(types.Type):
    """The Numba type of one `Program`. Its name is a hash of `instructions` and `outputs`."""

    def __init__(self, instructions: tuple[Instruction, ...], outputs: tuple[int, ...]) -> None:
        self.instructions = instructions
        self.outputs = outputs
        super().__init__(f"Program{hashlib.sha256(repr((instructions, outputs)).encode()).hexdigest()[:24]}")


register_model(_ProgramType)(models.OpaqueModel)
unbox(_ProgramType)(lambda numba_type, program, context: NativeValue(context.context.get_dummy_value()))


def is_supported(primitive: str, operand_dtype: str, dtype: str) -> bool:
    """Check whether a program can hold a JAX primitive.

    Args:
        primitive: The primitive's name.
        operand_dtype: The name of the dtype of its last operand.
        dtype: The name of the dtype of its result.

    Returns:
        Whether `run_program` can emit it.
    """
    if primitive == "convert_element_type":
        return (operand_dtype, dtype) in _CONVERSIONS
    return primitive in _PRIMITIVES.get(operand_dtype, ())


@intrinsic
def count_outputs(_: Any, program: Any) -> Any:
    """Count a program's outputs at compile time.

    Args:
        program: A `Program`.

    Returns:
        The count, as a compile-time constant.
    """
    count = len(program.outputs)
    return types.literal(count)(program), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def run_program(_: Any, program: Any, vectors: Any, settings: Any, offset: Any) -> Any:
    """Inline a program into the calling kernel.

    Args:
        program: A `Program`.
        vectors: A tuple with its first arguments.
        settings: An array or an address with its remaining arguments, as consecutive vectors.
        offset: The offset of the first of those in `settings`, in elements.

    Returns:
        A tuple with a vector for each output.
    """
    result_type = types.UniTuple(VECTOR, len(program.outputs))

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs = cgutils.unpack_tuple(builder, arguments[1])
        values: list[Any] = []
        for instruction in program.instructions:
            vector_type = _VECTOR_TYPES[instruction.dtype]
            if instruction.primitive == "argument":
                if instruction.number >= len(inputs):
                    position = ir.Constant(arguments[3].type, LANES * (instruction.number - len(vectors)))
                    pointer = emit_pointer(
                        context, builder, settings, arguments[2], builder.add(arguments[3], position)
                    )
                    inputs.append(builder.load(pointer, align=ELEMENT_BYTES))
                values.append(builder.bitcast(inputs[instruction.number], vector_type))
            elif instruction.primitive == "constant":
                values.append(ir.Constant(vector_type, [instruction.number] * LANES))
            else:
                operand_dtype = program.instructions[instruction.operands[-1]].dtype
                operands = [values[index] for index in instruction.operands]
                values.append(_emit_instruction(builder, instruction, operand_dtype, operands))
        return context.make_tuple(builder, result_type, [values[index] for index in program.outputs])

    return result_type(program, vectors, settings, types.intp), emit_code


def _emit_instruction(builder: Any, instruction: Instruction, operand_dtype: str, operands: list[Any]) -> Any:
    """Emit `instruction` on the LLVM values `operands`, the last of which has `operand_dtype`."""
    primitive = instruction.primitive
    vector_type = _VECTOR_TYPES[instruction.dtype]
    if primitive == "select_n":
        return builder.select(operands[0], operands[2], operands[1])
    if primitive == "bitcast_convert_type":
        return builder.bitcast(operands[0], vector_type)
    if primitive == "convert_element_type":
        return getattr(builder, _CONVERSIONS[operand_dtype, instruction.dtype])(operands[0], vector_type)
    if operand_dtype != "float32":
        return getattr(builder, _INTEGER_ARITHMETIC[primitive])(*operands)
    if primitive in _COMPARISONS:
        compare = builder.fcmp_unordered if primitive == "ne" else builder.fcmp_ordered
        return compare(_COMPARISONS[primitive], *operands)
    if primitive in _FLOAT_FUNCTIONS:
        return call_llvm(builder, f"llvm.{_FLOAT_FUNCTIONS[primitive]}.v8f32", FLOATS, operands)
    if primitive == "rsqrt":
        # With these flags LLVM refines the processor's estimate, in place of a square root and a division.
        root = call_llvm(builder, "llvm.sqrt.v8f32", FLOATS, operands)
        root.fastmath.add("fast")
        return builder.fdiv(ir.Constant(FLOATS, [1.0] * LANES), root, flags=("fast",))
    if primitive in ("max", "min"):
        # One instruction, which propagates a NaN in the first operand.
        is_second = builder.fcmp_ordered(">" if primitive == "max" else "<", operands[1], operands[0])
        return builder.select(is_second, operands[1], operands[0])
    return getattr(builder, _FLOAT_ARITHMETIC[primitive])(*operands, flags=_FLOAT_FLAGS)
