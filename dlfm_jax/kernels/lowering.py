"""Translating a JAX function of scalars to a `Program`, so that kernels run the JAX definition itself."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import factorial, log
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal
from jax.typing import DTypeLike

from dlfm_jax.kernels.programs import Instruction, Program, is_supported

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_LN2_HIGH = 0.693359375
"""ln 2 in nine bits, so that its product with an exponent is exact."""
_SQRT_HALF_BITS = 0x3F3504F3
_IDENTITIES = ("copy", "copy_p", "stop_gradient", "broadcast_in_dim", "reshape", "squeeze")
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call")


class LoweringError(ValueError):
    """A JAX function has an operation that no `Program` can hold."""


def lower_function(function: Callable[..., Any], dtypes: Sequence[DTypeLike]) -> Program:
    """Trace a function of scalars, and translate it to a program.

    Args:
        function: Maps scalars to a pytree of float32 scalars, whose leaves are the program's outputs.
        dtypes: The dtype of each argument: float32, int32 or uint32.

    Returns:
        The program that computes `function` in every lane.

    Raises:
        LoweringError: If `function` uses an array, an unsupported primitive or another dtype.
    """
    instructions = [Instruction("argument", np.dtype(dtype).name, (), index) for index, dtype in enumerate(dtypes)]
    outputs = _inline_function(instructions, function, range(len(dtypes)))
    if other_dtypes := {instructions[index].dtype for index in outputs} - {"float32"}:
        raise LoweringError(f"a result has the dtype {min(other_dtypes)}; expected float32")
    return Program(tuple(instructions), tuple(outputs))


def _inline_function(instructions: list[Instruction], function: Callable[..., Any], inputs: Sequence[int]) -> list[int]:
    """Append `function` of the values at the indices `inputs` to `instructions`, and return its outputs' indices."""
    traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), instructions[index].dtype) for index in inputs))
    return _inline_jaxpr(instructions, traced, inputs)


def _inline_jaxpr(instructions: list[Instruction], closed: Any, inputs: Sequence[int]) -> list[int]:
    """Append the closed jaxpr `closed`, applied to `inputs`, to `instructions`, and return its outputs' indices."""

    def append_instruction(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(instructions) - 1

    def append_constant(value: Any, variable: Any) -> int:
        dtype = _get_scalar_dtype(variable)
        return append_instruction(Instruction("constant", dtype, (), np.asarray(value, dtype).item()))

    def get_index(variable: Any) -> int:
        return append_constant(variable.val, variable) if isinstance(variable, Literal) else indices[variable]

    jaxpr = closed.jaxpr
    indices = dict(zip(jaxpr.invars, inputs, strict=True))
    indices |= zip(jaxpr.constvars, map(append_constant, closed.consts, jaxpr.constvars), strict=True)
    for equation in jaxpr.eqns:
        primitive = equation.primitive.name
        operands = list(map(get_index, equation.invars))
        dtype = _get_scalar_dtype(equation.outvars[0])
        operand_dtype = instructions[operands[-1]].dtype if operands else dtype
        if primitive in _CALLS:
            callee = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _inline_jaxpr(instructions, callee, operands)
        elif primitive in _IDENTITIES or (primitive == "convert_element_type" and operand_dtype == dtype):
            results = operands
        elif primitive == "integer_pow" and equation.params["y"] > 0:
            results = _inline_function(instructions, _multiply_all, operands * equation.params["y"])
        elif primitive in _DECOMPOSITIONS and operand_dtype == "float32":
            results = _inline_function(instructions, _DECOMPOSITIONS[primitive], operands)
        elif is_supported(primitive, operand_dtype, dtype) and len(operands) <= 3:
            results = [append_instruction(Instruction(primitive, dtype, tuple(operands)))]
        else:
            raise LoweringError(f"the primitive '{primitive}' on {operand_dtype} is not supported")
        indices |= zip(equation.outvars, results, strict=True)
    return list(map(get_index, jaxpr.outvars))


def _get_scalar_dtype(variable: Any) -> str:
    """Return the name of the dtype of a jaxpr's `variable`, which must be a scalar."""
    if variable.aval.shape:
        raise LoweringError(f"an operand has the shape {variable.aval.shape}; expected a scalar")
    name = variable.aval.dtype.name
    return name.replace("64", "32") if variable.aval.weak_type else name  # Python numbers, under `jax_enable_x64`.


def _multiply_all(*factors: Array) -> Array:
    """Return the product of `factors`."""
    return reduce(lax.mul, factors)


def evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule.

    Args:
        coefficients: The coefficients cᵢ, from the constant term up.
        x: The argument, of any shape.

    Returns:
        Σ cᵢ·xⁱ.
    """
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _compute_exp(x: Array) -> Array:
    """Compute exp(`x`) as 2ⁿ·eʳ, where |r| ≤ ½·ln 2. The result saturates outside the normal float32 range."""
    x = lax.min(lax.max(x, np.float32(-87)), np.float32(88))
    exponent = lax.floor(x * (1 / log(2)) + 0.5)
    remainder = x - exponent * _LN2_HIGH - exponent * (log(2) - _LN2_HIGH)
    power = (exponent.astype(np.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS
    series = evaluate_polynomial([1 / factorial(order) for order in range(8)], remainder)
    return series * lax.bitcast_convert_type(power, np.float32)


def _compute_log(x: Array) -> Array:
    """Compute ln(`x`) as n·ln 2 + 2·artanh((m − 1) / (m + 1)), where x = 2ⁿ·m and √½ ≤ m < √2."""
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), np.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * evaluate_polynomial([2 / order for order in (1, 3, 5, 7, 9)], ratio * ratio)
    special = lax.select(x == 0, np.float32(-np.inf), lax.sqrt(x))  # NaN below 0, and infinity at infinity.
    return lax.select((x > 0) & (x < np.inf), exponent.astype(np.float32) * log(2) + series, special)


_DECOMPOSITIONS: dict[str, Callable[..., Array]] = {
    "exp": _compute_exp,
    "log": _compute_log,
    "pow": lambda base, exponent: lax.exp(exponent * lax.log(base)),
    "square": lambda x: x * x,
    "sign": lambda x: lax.select(x > 0, np.float32(1), lax.select(x < 0, np.float32(-1), x)),
}
"""Primitives that are expanded inline, since a call of libm would split a vector into scalars."""
