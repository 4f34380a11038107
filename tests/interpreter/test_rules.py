"""Every NumPy rule gives XLA's results, on ordinary and on special values."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax, random
from jax.lax import linalg

from jaxtensor.core.interpreter import block
from jaxtensor.core.interpreter.graph import Graph
from jaxtensor.core.interpreter.program import Evaluator
from jaxtensor.core.interpreter.rules import RULES, find_function

SHAPE = 4, 5, 5
SPECIAL_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3e9, -3e9, np.inf, -np.inf, np.nan]
SPECIAL_INTEGERS = [0, -1, 31, 32, 2**31 - 1, -(2**31)]
UNARY = """abs neg acos acosh asin asinh atan atanh cbrt ceil cosh exp exp2 expm1 floor is_finite
log log1p logistic rsqrt sinh sqrt square tanh erf erfc erf_inv sign round"""
BINARY = "add sub mul div rem max min eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic"


def apply_all(names, *operands):
    return {name: getattr(lax, name)(*operands) for name in names.split()}


def compute_elementwise(x, y, i, j):
    number, bounded = lax.complex(x, y), jnp.clip(x, -9, 9)
    return [
        apply_all(UNARY, x),
        apply_all("sin cos tan", bounded),
        apply_all(BINARY + " atan2 pow", x, y),
        apply_all(f"{BINARY} {BITWISE}", i, j),
        apply_all(f"{BINARY} {BITWISE}", i.astype("uint32"), j.astype("uint32")),
        apply_all("abs neg sign bitwise_not", i),
        [x**k for k in (-3, 0, 1, 2, 5)],
        [x.astype(dtype) for dtype in ("int32", "uint8", "bool")],
        [i.astype(x.dtype), i.astype("uint8"), lax.bitcast_convert_type(i, jnp.uint32)],
        [jnp.rint(x), lax.clamp(-y, x, y), lax.nextafter(abs(x) + 1, y), lax.pow(x, j % 3)],
        [number.real, number.imag, ~(x > y), jax.grad(lambda x: (x + 2 * x).sum())(x)],
        [jnp.where(x > y, x, 0), jnp.where(i[0, 0, 0] > 0, x, y[0]), jnp.where(i[0] > 0, 1, x[0])],
        lax.select_n(j % 3, x, y, -x),
    ]


def compute_special_functions(x, y, i, j):
    a, b, fraction = abs(x) + 0.5, abs(y) + 0.5, jax.nn.sigmoid(x)
    return [
        [lax.lgamma(a), lax.igamma(a, b), lax.igammac(a, b), lax.betainc(a, b, fraction)],
        [jnp.polyval(y[0, 0], x), jax.scipy.special.ndtri(fraction / 2)],
        lax.custom_root(
            lambda root: root**2 - a, a, lambda *_: jnp.sqrt(a), lambda g, y: y / g(a / a)
        ),
    ]


def compute_structure(x, y, i, j):
    return [
        [x[1:, ::2, 3], x[::-1], x.T.reshape(-1), lax.reshape(x, (10, 10), (2, 0, 1))],
        [jnp.concatenate([x, y], 1), jnp.stack([x, y], 2), jnp.stack([x, y]), jnp.tile(x, (2, 1))],
        [jnp.split(x, [1, 3], 2), jnp.unstack(x, axis=1), jnp.unstack(x[0, 0])],
        lax.pad(x, y[0, 0, 0], [(1, -2, 0), (-1, 2, 1), (0, -3, 2)]),
        [jnp.broadcast_to(x[:, None], (4, 50, 5, 5)), x[:, :1] + y[0], jnp.eye(3, 4, 1)],
        [lax.optimization_barrier((x, i)), jax.device_put(x), lax.empty((0, 2), x.dtype)],
        lax.platform_dependent(x, tpu=jnp.sin, cpu=jnp.negative),
    ]


def compute_indexing(x, y, i, j):
    rows, columns, start = i[0, :, 0], j[0, :, 0], i[0, 0, 0]
    results = [
        [lax.dynamic_slice(x, (start, -start, j[0, 0, 0]), (2, 3, 1)), x[start]],
        lax.dynamic_update_slice(x, y[:2, :1], (start, -start, start)),
        jax.vmap(lambda x, k: lax.dynamic_slice(x, (k, -k), (2, 3)))(x, i[:, 0, 0]),
        jax.vmap(lambda x, k: lax.dynamic_update_slice(x, y[0, :2], (k, k)))(x, i[:, 0, 0]),
        [jnp.take_along_axis(x, j, 1), start % j[0, 0, 0], lax.rem(start, j[0, 0, 0])],
    ]
    for mode in "clip", "fill":
        results += [x.at[rows, :, columns].get(mode=mode), x.at[:, i[0]].get(mode=mode)]
        target = x.at[:, rows, columns]
        results += [getattr(target, name)(y[:, 0], mode=mode) for name in ("add", "max", "min")]
        results += [target.multiply(2.0, mode=mode), target.subtract(y[:, 0], mode=mode)]
        results += [target.set(7.0, mode=mode), x.at[start].set(y[0], mode=mode)]
    return results


def compute_reductions(x, y, i, j):
    axes = [None, 0, 2, (0, 2), (1, 2), ()]
    wide = jnp.tile(x, (2, 2, 2))
    return [
        [reduce(x, axis) for reduce in (jnp.sum, jnp.max, jnp.min) for axis in axes],
        [wide.sum(axis) for axis in (0, 1, 2, None)] + [wide[None].repeat(4, 0).sum((1, 3))],
        [x.prod(1), i.sum(0), (i > 0).all(1), (i > 0).any(0), lax.reduce_xor(i, (1,))],
        [x.argmax(1), x.argmin(2), i.argmax()],
        [f(x, 1, reverse) for f in (lax.cumsum, lax.cumprod) for reverse in (False, True)],
        [lax.cummax(i, 2), lax.cummin(i, 0, True)],
        [jnp.sort(x, 1), jnp.argsort(x), lax.sort((i, x, y), 0, num_keys=2)],
        [lax.top_k(x, 3), lax.top_k(i, 2)],
        [x @ y, x[0] @ y[1], x[0, 0] @ y[0, 0], jnp.einsum("abc,dba->dc", x, y[..., :4])],
        [jnp.einsum("abc,acb->b", x, y), jnp.tensordot(x[0], y[0, 0], 0), x[0] @ y[0, 1]],
    ]


def compute_factorizations(x, y, i, j):
    """The last member is indefinite."""
    gram = (x @ x.mT + jnp.eye(5)).at[-1, 2, 2].set(-1.0)
    # The signs of eigenvectors and singular vectors are arbitrary.
    vectors, values = linalg.eigh(x, symmetrize_input=False)
    results = [jnp.tril(linalg.cholesky(gram)), abs(vectors), values]
    for matrix in x, x[0], x[:, :3], x[:, :, :3]:
        results += [linalg.lu(matrix), linalg.svd(matrix, compute_uv=False)]
        for full in False, True:
            results += [
                linalg.qr(matrix, full_matrices=full),
                [abs(part) for part in linalg.svd(matrix, full_matrices=full)],
            ]
    for left, lower in (False, True), (True, False):
        options = {"left_side": left, "lower": lower, "transpose_a": lower, "unit_diagonal": left}
        results.append(linalg.triangular_solve(gram, y, **options))
    return [*results, jnp.linalg.solve(gram[0], y[0])]


def compute_random(x, y, i, j):
    key = random.fold_in(random.key(i[0, 0, 0]), j[0, 0, 0])
    keys = random.split(random.wrap_key_data(random.key_data(key)), (3, 2))
    selected = jnp.where(i[0, 0, 0] > 0, keys[i[0, 0, 1] % 3, 1], keys.T[0, 2])
    widths = ["uint8", "uint32", *["uint64"] * jax.enable_x64.value]
    return [
        [random.bits(selected, (2, 3), width) for width in widths],
        jax.vmap(lambda key: random.normal(key, (3,), x.dtype))(keys[:, 0]),
        random.key_data(jax.vmap(random.fold_in, (None, 0))(key, j[0, 0])),
        [random.permutation(key, 7), random.key_data(random.key(-5))],
    ]


def compute_control_flow(x, y, i, j):
    def count_halvings(value, step):
        return lax.while_loop(lambda s: s[0] > step, lambda s: (s[0] / 2, s[1] + y), (value, x))

    def accumulate(total, row):
        return total + row * y[0], (total, row[0])

    branches = [jnp.negative, lambda x: x + y, jnp.abs]
    return [
        count_halvings(abs(x[0, 0, 0]), 0.1),
        jax.vmap(count_halvings, (0, None))(abs(x[:, 0, 0]), 0.1),
        [lax.scan(accumulate, y[1], x, reverse=reverse) for reverse in (False, True)],
        lax.scan(accumulate, y[1], x[:0]),
        lax.switch(i[0, 0, 0], branches, x),
        jax.checkpoint(jax.nn.relu)(x),
    ]


# Each function, and whether it takes special values.
CASES = {
    compute_elementwise: True,
    compute_special_functions: False,
    compute_structure: True,
    compute_indexing: True,
    compute_reductions: True,
    compute_factorizations: False,
    compute_random: True,
    compute_control_flow: False,
}


def draw_operands(seed, dtype, special_fraction):
    rng = np.random.default_rng(seed)

    def mix(ordinary, special):
        return np.where(rng.random(SHAPE) < special_fraction, rng.choice(special, SHAPE), ordinary)

    floats = [mix(2 * rng.normal(size=SHAPE), SPECIAL_FLOATS).astype(dtype) for _ in range(2)]
    integers = [mix(rng.integers(-7, 8, SHAPE), SPECIAL_INTEGERS).astype("i4") for _ in range(2)]
    return *floats, *integers


@functools.cache
def trace_case(function, dtype):
    return jax.jit(function).trace(*draw_operands(0, dtype, 0))


@pytest.fixture
def forbid_fallback(monkeypatch):
    monkeypatch.setattr(block, "compile_operation", lambda _, o: pytest.fail(f"{o.equation}"))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.extended)])
@pytest.mark.parametrize("function", CASES)
def test_rules_match_xla(function, dtype, forbid_fallback):
    @settings(max_examples=12)
    @given(st.integers(0, 2**32), st.sampled_from([0, 0.03, 0.5] if CASES[function] else [0]))
    def compare(seed, special_fraction):
        operands = draw_operands(seed, dtype, special_fraction)
        for operand in operands:
            operand.flags.writeable = False
        with warnings.catch_warnings(action="error"):
            results = evaluator.run(operands)
        expected = jax.tree.leaves_with_path(compiled(*operands))
        for actual, (path, value) in zip(results, expected, strict=True):
            assert (actual.shape, actual.dtype) == (value.shape, value.dtype), path
            tolerance = 300 * np.finfo(dtype).eps * (value.dtype.kind == "f")
            # A sum of the special values 3e9 and -3e9 keeps no digits of its other terms.
            scale = 1e10 if function is compute_reductions and special_fraction else 1
            np.testing.assert_allclose(
                actual, value, tolerance, scale * tolerance, err_msg=str(path)
            )

    with jax.enable_x64(dtype == "float64"):
        traced = trace_case(function, dtype)
        evaluator, compiled = Evaluator(traced.jaxpr), traced.lower().compile()
        compare()


def test_every_rule_is_tested():
    graphs = [Graph(trace_case(function, "float32").jaxpr) for function in CASES]
    tested = {
        operation.equation.primitive.name for graph in graphs for operation in graph.operations
    }
    # Older JAX releases lack these three.
    assert RULES.keys() - tested <= {"polynomial", "stack", "unstack"}


def evaluate(function, *operands):
    return Evaluator(jax.make_jaxpr(function)(*operands)).run(operands)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_float32_sums_keep_their_accuracy(axis):
    values = np.moveaxis(np.full((1_000_000, 2), 0.1, np.float32), 0, axis)
    total, running = evaluate(lambda x: (x.sum(axis), x.cumsum(axis).max()), values)
    np.testing.assert_allclose([*total, running], 1e5, rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("function", [jnp.linalg.svdvals, jnp.linalg.eigvalsh, jnp.linalg.cholesky])
def test_failed_factorization_leaves_other_members_untouched(function, value, capfd):
    matrices = np.stack([np.eye(3, dtype=np.float32)] * 2)
    matrices[0, 1, 0] = value
    (result,) = evaluate(function, matrices)
    assert np.isnan(result[0]).any() and capfd.readouterr() == ("", "")
    np.testing.assert_array_equal(result[1], np.ones(3) if result.ndim == 2 else np.eye(3))


def test_unknown_primitive_or_parameter_is_left_to_jax():
    (equation,) = jax.make_jaxpr(lax.exp)(1.0).eqns
    assert find_function(equation.replace(params={"new_option": None}))
    assert find_function(equation.replace(params={"new_option": 1})) is None
    values = np.arange(4, dtype=np.float32)
    np.testing.assert_allclose(evaluate(jnp.fft.fft, values)[0], np.fft.fft(values), atol=1e-6)
