import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlfm_jax.core import log_loss
from dlfm_jax.core.kernel_programs import compute_loss_derivatives, lower_loss
from dlfm_jax.kernels.compilation import compile_kernel
from dlfm_jax.kernels.lowering import LoweringError, lower_function
from dlfm_jax.kernels.programs import run_program
from dlfm_jax.kernels.simd import LANES, load_vector, store_vector


@compile_kernel
def apply_program(program, left, right, results):
    for start in range(0, len(left), LANES):
        outputs = run_program(program, (load_vector(left, start), load_vector(right, start)), 0, 0)
        for index in range(len(outputs)):
            store_vector(results, index * len(left) + start, outputs[index])


def evaluate_program(program, left, right):
    results = np.empty((len(program.outputs), len(left)), np.float32)
    apply_program(program, np.asarray(left, np.float32), np.asarray(right, np.float32), results)
    return results


def test_lowered_primitives_equal_jax():
    def compute_all(x, y):
        size = jnp.abs(x)
        smooth = [jnp.exp(y), jnp.log(size), size**0.6, jnp.sqrt(size), jax.lax.rsqrt(size + 1e-20), x**2, y**3, x / y]
        return [*smooth, jnp.sign(x), x.clip(-1, y), jnp.maximum(x, y), jnp.where((x > y) | (x == 0), -x, y)]

    rng = np.random.default_rng(0)
    x = np.r_[0, 1, -1, rng.choice([-1, 1], 4093) * 10 ** rng.uniform(-15, 15, 4093)].astype(np.float32)
    y = rng.uniform(-80, 80, len(x)).astype(np.float32)
    actual = evaluate_program(lower_function(compute_all, [np.float32] * 2), x, y)
    np.testing.assert_allclose(actual, compute_all(x, y), rtol=3e-6, atol=1e-37)


def test_lowered_loss_equals_jax_and_propagates_nan():
    logits = np.r_[np.nan, 0, np.linspace(-100, 100, 1022)].astype(np.float32)
    labels = np.resize(np.float32([0, 1, 0.3]), len(logits))
    expected = jax.vmap(jax.value_and_grad(log_loss))(logits, labels)
    np.testing.assert_allclose(evaluate_program(lower_loss()[0], logits, labels), expected, rtol=1e-6, atol=2e-7)


def test_loss_derivatives_equal_automatic_ones():
    derivative = lambda logit: jnp.logaddexp(0, logit) - 0.3 * logit  # noqa: E731
    for actual in compute_loss_derivatives(jnp.float32(0.7), jnp.float32(0.3)):
        derivative = jax.grad(derivative)
        assert float(actual) == pytest.approx(float(derivative(0.7)), abs=2e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sin, "primitive 'sin'"),
        (lambda x: (x * jnp.ones(3)).sum(), r"shape \(3,\)"),
        (lambda x: x > 0, "dtype bool"),
    ],
)
def test_unsupported_function_is_rejected(function, message):
    with pytest.raises(LoweringError, match=message):
        lower_function(function, [np.float32])
