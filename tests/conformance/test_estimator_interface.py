"""Behaviour common to the dense estimators: transformations, dtypes and result types."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.kernels.dispatch import select_kernels
from tests.support import reference

pytestmark = pytest.mark.usefixtures("strict_rank_promotion")

RANK = 2
GENERAL = reference.sample_tucker((9, 7, 8), (2, 2, 2))[0].astype(np.float32)
ORTHOGONAL = reference.sample_orthogonal_cp((9, 7, 8), [60, 40], sigma=1)[0].astype(np.float32)
SYMMETRIC = reference.spiked(9, [20, 10], 0.3)[0].astype(np.float32)
TUCKER_ESTIMATORS = {
    "hosvd": jt.hosvd,
    "hosvd-sequential": functools.partial(jt.hosvd, update="sequential"),
    "hooi": jt.hooi,
    "hooi-parallel": functools.partial(jt.hooi, update="parallel"),
}
CP_ESTIMATORS = {
    "power": functools.partial(jt.power_iteration, n_iter_max=50),
    "orthogonal": jt.orthogonal_cp,
    "general": jt.fit_cp,
}
ESTIMATORS = (
    TUCKER_ESTIMATORS
    | CP_ESTIMATORS
    | {
        "symmetric": jt.symmetric_cp,
        "symmetric-fixed-point": functools.partial(jt.symmetric_cp, solver="fixed-point"),
    }
)


VARIANTS = ("hosvd-sequential", "hooi-parallel", "symmetric-fixed-point")


@pytest.fixture(
    params=[pytest.param(n, marks=[pytest.mark.extended] * (n in VARIANTS)) for n in ESTIMATORS]
)
def name(request):
    return request.param


@pytest.fixture
def estimator(name):
    return ESTIMATORS[name]


@pytest.fixture
def data(name):
    return SYMMETRIC if "symmetric" in name else ORTHOGONAL if name in CP_ESTIMATORS else GENERAL


def assert_same_fit(actual, expected):
    for left, right in zip(actual.model.factors, expected.model.factors, strict=True):
        np.testing.assert_allclose(left, right, atol=2e-5)
    np.testing.assert_allclose(actual.model[0], expected.model[0], atol=2e-3)
    np.testing.assert_allclose(actual.rss, expected.rss, rtol=1e-5)


def get_batch_member(batch, index):
    return jax.tree.map(lambda leaf: leaf[index], batch)


@pytest.mark.integration
def test_jit_matches_eager_call(estimator, data):
    assert_same_fit(jax.jit(lambda t: estimator(t, RANK))(data), estimator(data, RANK))


@pytest.mark.integration
def test_vmap_flags_only_non_finite_batch_members(estimator, data):
    if estimator is jt.fit_cp:
        # Its default stops about 3e-4 from a flat optimum, where rounding in the start still shows.
        estimator = functools.partial(jt.fit_cp, tol=1e-11)
    batch = np.stack([data, data, np.tanh(data), data])
    batch[1, 4, 3, 2], batch[3, 0, 0, 0] = np.nan, np.inf
    fits = jax.vmap(lambda t: estimator(t, RANK))(batch)
    ok, bad = jt.Status.CONVERGED, jt.Status.NON_FINITE
    assert fits.info.status.tolist() == [ok, bad, ok, bad]
    assert fits.info.converged.tolist() == [True, False, True, False]
    for index in 0, 2:
        assert_same_fit(get_batch_member(fits, index), estimator(batch[index], RANK))
    assert "batch=(4,)" in repr(fits)
    assert "2 CONVERGED, 2 NON_FINITE" in repr(fits)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((12, 7), (2, 2)),
        ((5, 6, 4, 7), (2, 3, 1, 2)),
        pytest.param((3, 4, 3, 5, 4), (2, 2, 1, 2, 2), marks=pytest.mark.extended),
    ],
)
@pytest.mark.parametrize("name", TUCKER_ESTIMATORS)
def test_tucker_fit_is_canonical_at_any_order(estimator, shape, rank, float64):
    tensor, truth = reference.sample_tucker(shape, rank, strength=100)
    fit = estimator(tensor, rank)
    core, factors = np.asarray(fit.model.core), [np.asarray(f) for f in fit.model.factors]
    assert isinstance(fit.model.factors, list)
    assert {leaf.dtype for leaf in jax.tree.leaves((fit.model, fit.rss))} == {np.dtype(float)}
    assert reference.worst_distance(factors, truth) < 0.01
    np.testing.assert_allclose(core, reference.project(tensor, factors), atol=1e-10)
    np.testing.assert_allclose(
        fit.rss, reference.compute_residual_norm(tensor, factors) ** 2, rtol=1e-12
    )
    for mode, factor in enumerate(factors):
        np.testing.assert_allclose(factor.T @ factor, np.eye(rank[mode]), atol=1e-13)
        rows = reference.unfold(core, mode)
        np.testing.assert_allclose(rows @ rows.T, np.diag(np.linalg.svdvals(rows) ** 2), atol=1e-7)
        assert (factor.max(axis=0) >= 0.999 * -factor.min(axis=0)).all()


@pytest.mark.integration
def test_float32_is_preserved_with_x64_enabled(estimator, data, float64):
    fit = estimator(data, RANK)
    leaves = jax.tree.leaves((fit.model, fit.rss, fit.info.residual))
    assert {leaf.dtype for leaf in leaves} == {np.dtype(np.float32)}


def test_second_call_does_not_retrace(estimator, data):
    estimator(data, RANK)
    with jax.no_tracing(True):
        fit = estimator(data + 1, np.int64(RANK))
    assert fit.info.converged


def test_tensorly_accepts_the_model(estimator, data):
    tensorly = pytest.importorskip("tensorly")
    model = estimator(data, RANK).model
    rebuild = tensorly.cp_to_tensor if isinstance(model, jt.CP) else tensorly.tucker_to_tensor
    rebuilt = rebuild(jax.tree.map(np.asarray, model))
    np.testing.assert_allclose(rebuilt, model.to_tensor(), atol=1e-4)


def test_repr_shows_shapes_and_status(estimator, data):
    model = r"(Tucker\(shape=\(9, 7, 8\), rank=\(2, 2, 2\)|CP\(shape=\(9, [79], [89]\), rank=2)"
    pattern = rf"Fit\({model}, dtype=float32\), Info\(CONVERGED, n_iter=\d+\)\)"
    assert re.fullmatch(pattern, repr(estimator(data, RANK)))


def test_unpacking_fit_raises_and_suggests_model_attribute():
    with pytest.raises(TypeError, match=r"fit\.model"):
        _core, _factors = jt.hooi(GENERAL, RANK)


def test_traced_rank_error_suggests_static_argnames(estimator, data):
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(estimator)(data, 2)


def test_cpu_vmap_avoids_batched_svd():
    """Two concurrent batched SVDs deadlock on the CPU thread pool."""
    fits = jax.jit(jax.vmap(lambda t: jt.hosvd(t, 2).model.singular_values()))
    with select_kernels("cpu"):
        text = fits.trace(np.stack([GENERAL] * 5)).lower(lowering_platforms=("cpu",)).as_text()
    svd_lines = [line for line in text.splitlines() if "gesdd" in line]
    assert svd_lines
    assert all("(tensor<2x2xf32>)" in line for line in svd_lines)


@pytest.mark.optimized
def test_large_batch_agrees_with_numpy():
    """JAX 0.10.2 returns incorrect sums of small products in batches above 16,384."""
    tensors = np.random.default_rng(0).normal(size=(40_000, 3, 3)).astype(np.float32)
    rss = jax.vmap(lambda t: jt.hosvd(t, 1, update="sequential").rss)(jnp.asarray(tensors))
    expected = np.sum(np.linalg.svdvals(tensors.astype(float))[:, 1:] ** 2, axis=1)
    np.testing.assert_allclose(rss, expected, rtol=1e-4)


def test_import_preserves_config_and_defers_heavy_dependencies():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxtensor
assert before == (dict(jax.config.values), dict(os.environ))
assert not {"pandas", "matplotlib", "xarray", "scipy.stats", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Raises once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
