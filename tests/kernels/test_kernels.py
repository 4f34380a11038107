"""Each platform's kernels against the reference, on both sides of each size threshold."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core import kernels
from jaxtensor.core.iterate import iterate
from jaxtensor.core.kernels import compaction, cpu, gpu, reference
from jaxtensor.core.kernels.dispatch import select_kernels
from jaxtensor.core.linalg.solve import invert_matrix
from tests.support import reference as numpy_reference

seeds = st.integers(0, 2**32 - 1)
MODULES = {"cpu": cpu, "gpu": gpu}


def project_columns(basis):
    """Remove the signs, which are arbitrary."""
    return basis[:, None] * basis[None]


def call_svd(function, matrix):
    left, values, right = function(matrix)
    return values, left[:, None] * right.T[None]


def call_eigh(function, matrix):
    values, vectors = function(jnp.tril(matrix) + jnp.tril(matrix, -1).T)
    return values, project_columns(vectors)


def call_extend_basis(function, basis, rows):
    basis = jnp.pad(jnp.linalg.qr(basis.T)[0].T, ((0, 2), (0, 0)))
    return function(basis, rows / jnp.linalg.norm(rows, axis=1, keepdims=True), 1e-9)


def call_plainly(function, *arrays):
    return function(*arrays)


def bind_options(*options):
    return lambda function, *arrays: function(*arrays, *options)


# A kernel's name, how to call it, and the shapes of its arrays.
CASES = [
    *[
        ("matmul", call_plainly, shapes)
        for shapes in [
            ((7,), (7,)),
            ((7,), (2, 7, 3)),
            ((2, 5, 7), (7,)),
            ((20, 12), (2, 12, 30)),
            ((8, 13), (13, 30)),
            ((9, 13), (13, 30)),
            ((3, 8), (8, 600)),
            ((3, 16), (16, 300)),
            ((3, 20), (20, 300)),
            ((1, 600), (600, 500)),
            ((500, 600), (600, 1)),
            ((3, 600), (600, 500)),
            ((3, 70_000), (70_000, 2)),
        ]
    ],
    ("combine_rows", call_plainly, ((5,), (5, 40))),
    ("transpose", call_plainly, ((9, 3),)),
    ("prevent_fusion", call_plainly, ((9, 3),)),
    *[
        ("mode_product", bind_options(mode), (shape, (rank, shape[mode])))
        for shape, mode, rank in [
            ((6, 20, 17), 0, 3),
            ((6, 20, 17), 1, 3),
            ((6, 20, 17), 2, 3),
            ((6, 20, 15), 1, 14),
            ((90, 80, 75), 1, 8),
        ]
    ],
    ("compute_gram", bind_options(1, False), ((12, 30),)),
    ("compute_gram", bind_options(0, False), ((30, 12),)),
    ("compute_gram", bind_options(1, True), ((41, 400),)),
    ("compute_gram", bind_options(0, False), ((10_003, 45),)),
    ("sum_entries", call_plainly, ((300, 16),)),
    ("sum_squared_residuals", call_plainly, ((7, 6, 5), (7, 9), (9, 6, 5), ())),
    ("sum_squared_residuals", call_plainly, ((71, 60, 50), (71, 2), (2, 60, 50), ())),
    *[
        ("compute_qr_basis", lambda function, matrix: project_columns(function(matrix)), (shape,))
        for shape in [(9, 1), (3, 3), (30, 4), (30, 11)]
    ],
    ("extend_basis", call_extend_basis, ((5, 30), (4, 30))),
    ("extend_basis", call_extend_basis, ((5, 30), (17, 30))),
    *[("compute_eigh", call_eigh, ((size, size),)) for size in (1, 3, 6)],
]
# The CPU's batching wrapper has no derivative; `core.linalg.svd` supplies one for every platform.
GPU_CASES = [
    *[("compute_svd", call_svd, ((size, size),)) for size in (2, 3, 6)],
    *[("compute_singular_values", call_plainly, ((size, size),)) for size in (2, 6)],
]


@pytest.mark.parametrize(
    ("platform", "name", "call", "shapes"),
    [
        pytest.param(
            platform,
            *case,
            id=f"{platform}-{case[0]}-{case[2]}".replace(" ", ""),
            # Unrolled factorisations take seconds to compile.
            marks=[pytest.mark.integration] * (platform == "gpu" and call_plainly is not case[1]),
        )
        for platform, cases in {"cpu": CASES, "gpu": CASES + GPU_CASES}.items()
        for case in cases
        if hasattr(MODULES[platform], case[0])
    ],
)
def test_kernel_matches_reference_in_value_jvp_and_vmap(platform, name, call, shapes, float64):
    rng = np.random.default_rng(0)
    primals, tangents = ([rng.normal(size=(2, *shape)) for shape in shapes] for _ in range(2))

    def differentiate(module):
        function = functools.partial(call, getattr(module, name))
        return jax.jit(jax.vmap(functools.partial(jax.jvp, function)))(primals, tangents)

    actual, expected = map(jax.tree.leaves, map(differentiate, (MODULES[platform], reference)))
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, atol=1e-12 * max(np.abs(right).max(), 1))


def test_every_gpu_override_has_a_test():
    tested_elsewhere = {
        "run_short_loop",
        "count_power_steps",
        "order_contractions",
        "should_continue",
        "finish_loop",
    }
    overrides = {name for name, _ in inspect.getmembers(gpu, inspect.isfunction)} & {
        *vars(reference)
    }
    assert overrides == {case[0] for case in CASES + GPU_CASES} & overrides | tested_elsewhere


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_dispatched_operation_supports_nested_transformations(name, float64):
    rng = np.random.default_rng(0)
    tensors, factor = rng.normal(size=(5, 2, 4, 3)), rng.normal(size=(4, 2))

    def differentiate(contract):
        def compute_loss(tensor, factor):
            return jnp.sum(jnp.sin(contract(tensor, factor)))

        return jax.jit(jax.vmap(jax.hessian(compute_loss, (0, 1)), (1, None)))(tensors, factor)

    with select_kernels(name):
        actual = differentiate(lambda tensor, factor: kernels.contract_mode(tensor, factor, 1))
    expected = differentiate(functools.partial(jnp.einsum, "ijk,jr->irk"))
    for left, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-12)


@pytest.mark.integration
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_jacobi_sweeps_converge_on_graded_tied_and_singular_spectra(size, dtype, float64):
    rng, count, eps = np.random.default_rng(size), 4000, np.finfo(dtype).eps
    spectra = 10 ** (-rng.uniform(size=(count, size)) * rng.choice([0, 1e-4, 1, 8, 30], (count, 1)))
    spectra *= rng.choice([0, 1, 1, 1, 1, 1, -1], spectra.shape)
    left, right = np.linalg.qr(rng.normal(size=(2, count, size, size)))[0]
    scales = 10.0 ** rng.integers(-20, 21, (count, 1, 1))
    general, symmetric = (left * spectra[:, None] @ other.mT for other in (right, left))
    identity = np.broadcast_to(np.eye(size), general.shape)
    units = np.maximum(np.abs(spectra).max(axis=1), 1e-10)[:, None, None]
    general, symmetric = general / units, symmetric / units

    u, values, vt = map(np.asarray, jax.jit(jax.vmap(gpu.compute_svd))(dtype(general * scales)))
    values = values / scales[:, 0]
    np.testing.assert_allclose(values, np.linalg.svdvals(general), atol=20 * eps)
    np.testing.assert_allclose(u * values[:, None] @ vt, general, atol=30 * eps)
    np.testing.assert_allclose([u.mT @ u, vt @ vt.mT], [identity] * 2, atol=30 * eps)

    values, u = map(np.asarray, jax.jit(jax.vmap(gpu.compute_eigh))(dtype(symmetric * scales)))
    values = values / scales[:, 0]
    np.testing.assert_allclose(values, np.linalg.eigvalsh(symmetric), atol=20 * eps)
    np.testing.assert_allclose(u * values[:, None] @ u.mT, symmetric, atol=30 * eps)
    np.testing.assert_allclose(u.mT @ u, identity, atol=30 * eps)


@pytest.mark.parametrize("name", ["compute_qr_basis", "compute_singular_values", "compute_eigh"])
def test_decompositions_propagate_nan(name):
    matrix = jnp.eye(3).at[1, 0].set(jnp.nan)
    assert np.isnan(jax.tree.leaves(jax.jit(getattr(gpu, name))(matrix))[0]).any()


extend_basis = jax.jit(gpu.extend_basis, static_argnums=2)


@given(st.integers(0, 4), st.floats(0, 4), seeds)
@settings(max_examples=60)
def test_basis_extension_zeroes_dependent_rows(new_count, log_condition, seed):
    rng, eps = np.random.default_rng(seed), float(np.finfo(np.float32).eps)
    basis, new = np.split(np.linalg.qr(rng.normal(size=(40, 5 + new_count)))[0].T, [5])
    mixing = np.eye(4, new_count)[rng.permutation(4)] * 10 ** -rng.uniform(
        0, log_condition, new_count
    )
    rows = rng.normal(size=(4, 5)) @ basis + mixing @ new
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    found = np.asarray(extend_basis(np.float32(basis), np.float32(rows), 32 * eps))
    whole = np.vstack([basis, found[found.any(axis=1)]])
    assert len(whole) == 5 + new_count
    np.testing.assert_allclose(whole @ whole.T, np.eye(len(whole)), atol=10 * eps)
    np.testing.assert_allclose(rows @ whole.T @ whole, rows, atol=40 * eps)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(5, 5), (20, 3), (3, 5)])
@pytest.mark.parametrize(
    "mode", ["unoptimized", pytest.param("default", marks=pytest.mark.optimized)]
)
def test_unrolled_qr_is_orthonormal_after_cancellation(shape, mode):
    """Without optimisation, XLA's CPU kernels differ in which products they contract."""
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(2000, shape[0], 2)) @ rng.normal(size=(2000, 2, shape[1]))
    basis = np.asarray(jax.jit(jax.vmap(lambda c: gpu.compute_qr_basis(c)))(np.float32(columns)))
    assert np.abs(basis.mT @ basis - np.eye(min(shape))).max() < 3e-6
    np.testing.assert_allclose(basis @ basis.mT @ columns, columns, atol=5e-5)


def test_unrolled_elimination_pivots(float64):
    matrices = np.random.default_rng(0).normal(size=(20, 4, 4)) * (1 - np.eye(4))
    with select_kernels("gpu"):
        np.testing.assert_allclose(
            jax.vmap(invert_matrix)(matrices), np.linalg.inv(matrices), rtol=1e-9
        )


@pytest.mark.integration
@pytest.mark.parametrize("batch_shape", [(64,), (3, 32), (32, 3)])
def test_compaction_changes_no_result_and_saves_sweeps(batch_shape, monkeypatch):
    monkeypatch.setattr(compaction, "_MIN_BATCH_BYTES", 0)
    rates = np.random.default_rng(0).uniform(0.1, 0.2, batch_shape).astype(np.float32)
    rates.flat[[5, 40, -1]], rates.flat[9] = (0.8, 0.999, 0.7), np.nan
    calls = []

    def decay(rate):
        def sweep(value):
            jax.debug.callback(calls.append, value)
            return value * rate, value * rate

        return iterate(sweep, jnp.ones(()), n_iter_max=50, tol=1e-3, dtype=np.float32)

    def run(name):
        calls.clear()
        with select_kernels(name):
            batched = functools.reduce(lambda function, _: jax.vmap(function), batch_shape, decay)
            results = jax.tree.leaves(jax.device_get(jax.jit(batched)(rates)))
            jax.effects_barrier()
        return results, len(calls)

    (actual, actual_count), (expected, expected_count) = run("gpu"), run("reference")
    np.testing.assert_equal(actual, expected)
    assert expected_count == 50 * rates.size
    # Only the innermost batch is compacted, and it needs eight members.
    assert (actual_count < expected_count / 3) == (batch_shape[-1] >= 8)


@pytest.mark.parametrize("shape", [(1,), (5, 3, 2), (4, 7)])
def test_cpu_sampler_draws_the_reference_values(shape):
    key = jnp.array([1, 2], jnp.uint32)
    actual, expected = (jax.jit(m.sample_normal, static_argnums=(1, 2)) for m in (cpu, reference))
    np.testing.assert_allclose(actual(key, shape, "float32"), expected(key, shape, "float32"), 1e-6)


@pytest.mark.integration
@pytest.mark.parametrize("rank", [20, 50])
def test_gpu_program_size_does_not_grow_with_the_rank(rank):
    def count_lines(rank):
        tensor = jax.ShapeDtypeStruct((2, 200, 190, 180), np.float32)
        traced = jax.jit(jax.vmap(lambda t: jt.hooi(t, rank).model)).trace(tensor)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("\n")

    assert count_lines(rank) < count_lines(3)


@pytest.mark.integration
def test_gpu_kernels_keep_a_weak_component_at_extreme_scales():
    factors = numpy_reference.random_factors(np.random.default_rng(0), (30, 25, 20), (2, 2, 2))
    tensor = np.einsum("r,ir,jr,kr->ijk", [1e4, 1], *factors)
    with select_kernels("gpu"):
        for scale in 1e-20, 1, 1e20:
            fit = jt.hooi(np.float32(tensor * scale), 2)
            assert fit.info.converged
            assert numpy_reference.worst_distance(fit.model.factors, factors) < 1e-5
