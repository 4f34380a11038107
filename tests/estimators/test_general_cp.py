"""General and non-negative CP: optima against SciPy, solvers, derivatives and related figures."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

import jaxtensor as jt
from jaxtensor.core import executables
from jaxtensor.core.data.compressed import Compressed
from jaxtensor.core.data.masked import Masked
from jaxtensor.core.data.source import Dense
from jaxtensor.core.fit import Objective
from jaxtensor.core.kernels import thresholds
from jaxtensor.core.linalg.contract import compute_mttkrp, unfold
from jaxtensor.estimators.cp import systems
from jaxtensor.estimators.cp.general import refit_cp
from tests.support import cp_reference, reference
from tests.support.cp_reference import expand, sample_problem
from tests.support.derivative_cases import STEP, reduce_to_scalar

pytestmark = pytest.mark.usefixtures("strict_rank_promotion")

SHAPE, RANK, DIMS = (9, 8, 7), 3, ("sample", "emission", "excitation")
TENSOR, FACTORS = sample_problem(SHAPE, RANK, seed=0)
MASK = np.random.default_rng(0).random(SHAPE) > 0.25
seeds = st.integers(0, 2**32 - 1)


def assert_reaches_reference(fit, tensor, start, mask=None, nonnegative=()):
    fitted, rss = cp_reference.fit_from_start(tensor, start, mask, nonnegative)
    actual = expand(fit.model.factors, fit.model.weights)
    actual_rss = np.sum((tensor - actual) ** 2, where=True if mask is None else mask)
    assert fit.info.converged
    assert actual_rss <= rss * (1 + 1e-5)
    np.testing.assert_allclose(fit.rss, actual_rss, rtol=1e-4)
    assert np.linalg.norm(actual - fitted) < 0.01 * np.sqrt(rss)
    assert fit.objective == Objective(orthogonal_start=False, nonnegative=nonnegative)
    assert (np.diff(fit.model.weights) <= 0).all() and fit.model.weights[-1] > 0
    for mode, factor in enumerate(map(np.asarray, fit.model.factors)):
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1, rtol=1e-5)
        assert mode not in nonnegative or factor.min() >= 0


@settings(max_examples=10)
@given(seeds, st.floats(0, 1.5))
@pytest.mark.integration
def test_fit_reaches_the_optimum_of_collinear_problems(seed, offset):
    tensor, factors = sample_problem(SHAPE, RANK, seed, offset, sigma=0.003)
    assert_reaches_reference(jt.fit_cp(tensor, RANK), tensor, factors)


@settings(max_examples=5)
@given(seeds)
def test_masked_fit_meets_the_bounds_of_named_modes(seed):
    tensor, factors = sample_problem(SHAPE, RANK, seed)
    labelled = xr.DataArray(np.where(MASK, -tensor, np.nan), dims=DIMS)
    fit = jt.fit_cp(labelled, RANK, mask=MASK, nonnegative=["excitation", 1])
    assert_reaches_reference(fit, -tensor, [-factors[0], *factors[1:]], MASK, (1, 2))
    assert fit.mode_names == DIMS and not fit.regularized
    np.testing.assert_array_equal(fit.mask, MASK)


@pytest.mark.integration
def test_nonnegative_fit_has_exact_zeros_and_scores_its_own_slices():
    fit = jt.fit_cp(TENSOR, RANK, nonnegative=True)
    assert_reaches_reference(fit, TENSOR, FACTORS, nonnegative=(0, 1, 2))
    assert (fit.model.factors[0] == 0).any()
    np.testing.assert_allclose(
        jt.score_slices(fit, TENSOR, 0).values, fit.model.factors[0], atol=1e-4
    )
    assert jt.score_slices(fit.model, TENSOR, 0).values.min() < -1e-4
    # No non-negative component reduces the residual of negative data.
    empty = jt.fit_cp(-np.abs(TENSOR), RANK, nonnegative=True)
    assert empty.info.converged and not empty.model.weights.any()


@pytest.mark.extended
def test_rank_may_exceed_every_dimension_at_order_four():
    tensor, factors = sample_problem((4, 4, 3, 4), 5, seed=0, sigma=0.003)
    assert_reaches_reference(jt.fit_cp(tensor, 5), tensor, factors)


@pytest.mark.extended
def test_large_nonnegative_fit_meets_the_optimality_conditions():
    """This size selects compressed starts and conjugate gradients."""
    tensor, factors = sample_problem((40, 30, 25), RANK, seed=0)
    fit = jt.fit_cp(tensor, RANK, nonnegative=True)
    assert jt.factor_match_score(fit, (np.ones(RANK), factors)) > 0.99
    weights, vectors = jax.tree.map(lambda leaf: np.asarray(leaf, float), tuple(fit.model))
    residual = tensor - expand(vectors, weights)
    descent = cp_reference.compute_jacobian(vectors).T @ residual.ravel() / residual.std()
    is_active = np.concatenate(vectors).ravel() == 0
    assert is_active.any() and descent[is_active].max() < 0.02
    assert np.abs(descent[~is_active]).max() < 0.02


def test_refit_continues_a_model_of_any_scale_and_sign():
    start = jt.CP(np.array([-1e-3, 1, 1]), [FACTORS[0] * [[-1e3, 1, 1]], *FACTORS[1:]])
    source, objective = Dense(TENSOR.astype(np.float32)), Objective(orthogonal_start=False)
    assert_reaches_reference(refit_cp(source, start, objective, 200, None), TENSOR, FACTORS)


def test_default_fit_is_deterministic():
    first, second = (jt.fit_cp(TENSOR, RANK).model for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(
    ("limit", "mask", "has_bounds", "is_exact"),
    [
        (256, None, False, True),
        (256, None, True, True),
        (0, None, True, False),
        (256, MASK, True, True),
        (0, MASK, True, False),
    ],
    ids=["split", "dense", "operator", "masked dense", "masked operator"],
)
def test_each_system_solves_the_damped_normal_equations(limit, mask, has_bounds, is_exact, float64):
    vectors = [factor / np.linalg.norm(factor, axis=0, keepdims=True) for factor in FACTORS]
    source = Dense(TENSOR) if mask is None else Masked(TENSOR * mask, mask * 1.0)
    jacobian = cp_reference.compute_jacobian(vectors)[slice(None) if mask is None else mask.ravel()]
    right, damping = np.random.default_rng(1).normal(size=(sum(SHAPE), RANK)), np.r_[0.1, 0.2, 0.3]
    is_free = (right < 1) | (not has_bounds)

    @jax.jit
    def solve(vectors):
        stacked, flags = (
            systems.stack_factors(np.split(rows, np.cumsum(SHAPE)[:-1]))
            for rows in (right, is_free)
        )
        with jax.numpy_rank_promotion("allow"):
            system = systems.build_system(source, systems.stack_factors(vectors), has_bounds)
            step = system.solve(stacked, damping, flags if has_bounds else None)
            assert system.is_exact == is_exact
            return [systems.unstack_factors(x, SHAPE) for x in (step, system.multiply(step))]

    limits = {"MAX_GAUSS_NEWTON_SIZE": limit, "MAX_MASKED_GAUSS_NEWTON_SIZE": limit}
    with (
        mock.patch.multiple(thresholds, **limits),
        mock.patch.object(systems, "_CG_TOLERANCE", 1e-9),
    ):
        step, product = (np.concatenate(parts).ravel() for parts in solve(vectors))
    matrix, free = jacobian.T @ jacobian, is_free.ravel()
    damped = (matrix + np.diag(np.tile(damping, sum(SHAPE))))[free][:, free]
    np.testing.assert_allclose(step[free], np.linalg.solve(damped, right.ravel()[free]), atol=1e-6)
    np.testing.assert_allclose(product, matrix @ step, atol=1e-10)
    assert not step[~free].any()


def test_compressed_reader_matches_its_full_tensor(float64):
    rng = np.random.default_rng(0)
    bases, core = reference.random_factors(rng, SHAPE, (4, 3, 5)), rng.normal(size=(4, 3, 5))
    model, tensor = jt.CP(np.r_[3.0, 2, 1], FACTORS), reference.expand(core, bases)

    @jax.jit
    def read(reader):
        with jax.numpy_rank_promotion("allow"):
            return reader.compute_residual_norm(None, model), reader.compute_mttkrp(
                None, FACTORS, 1
            )

    norm, (mttkrp, _) = read(Compressed(jt.Tucker(core, bases)))
    np.testing.assert_allclose(norm, np.linalg.norm(tensor - expand(FACTORS, model.weights)))
    np.testing.assert_allclose(mttkrp, np.einsum("ijk,ir,kr->jr", tensor, *FACTORS[::2]))


@pytest.mark.integration
@pytest.mark.parametrize(
    "options", [{}, {"mask": MASK, "nonnegative": True}], ids=["complete", "masked with bounds"]
)
def test_first_and_second_derivatives_match_finite_differences(options, float64):
    direction = np.random.default_rng(1).normal(size=SHAPE)

    def compute_loss(tensor):
        fit = jt.fit_cp(tensor, RANK, init=FACTORS, tol=1e-22, **options)
        return sum(map(reduce_to_scalar, jax.tree.leaves(fit.model))) + fit.rss, fit

    @jax.jit
    def differentiate(tensor):
        return jax.jvp(jax.value_and_grad(compute_loss, has_aux=True), (tensor,), (direction,))

    ((_, fit), gradient), ((slope, _), curvature) = differentiate(TENSOR)
    ((high, _), high_gradient), ((low, _), low_gradient) = (
        differentiate(TENSOR + step * direction)[0] for step in (STEP, -STEP)
    )
    assert fit.info.has_exact_derivative
    assert (fit.model.factors[0] == 0).any() == bool(options)
    np.testing.assert_allclose([slope, np.vdot(gradient, direction)], (high - low) / 2 / STEP, 1e-6)
    np.testing.assert_allclose(curvature, (high_gradient - low_gradient) / 2 / STEP, atol=1e-6)


@pytest.mark.integration
def test_cross_validation_finds_the_rank():
    tensor = sample_problem(SHAPE, 2, seed=0)[0]
    estimator = functools.partial(jt.fit_cp, nonnegative=True)
    scores = jt.cross_validate_rank(tensor, [1, 2], key=jax.random.key(0), estimator=estimator)
    assert scores.rank == 2 and scores.error[1] < 0.03 * tensor.std() < scores.error[0]


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (TENSOR[0], {}, "three or more modes"),
        (TENSOR, {"rank": 57}, "exceeds 56, which suffices for an exact fit"),
        (np.ones((60, 60, 60)), {"rank": 560}, "exceeds 100, the limit of the default search"),
        (TENSOR, {"n_starts": 10**12}, "the limit is 10000"),
        (TENSOR, {"rank": 18, "mask": MASK}, f"only {MASK.sum()} entries"),
        (TENSOR, {"nonnegative": [3]}, "mode 3 does not exist"),
        (TENSOR, {"nonnegative": "time"}, "no mode is named 'time'"),
        (TENSOR, {"nonnegative": 1}, "True, False or a list"),
        (TENSOR, {"nonnegative": [True, False, True]}, "True, False or a list"),
        (TENSOR, {"n_starts": 0}, "n_starts must be an integer"),
        (TENSOR, {"n_starts": 2, "init": FACTORS}, "init gives the only start"),
        (TENSOR, {"init": "random"}, "needs a key"),
    ],
)
def test_invalid_arguments_raise(tensor, options, message):
    with pytest.raises(ValueError, match=message):
        jt.fit_cp(tensor, **{"rank": RANK} | options)


def test_lazy_tensor_raises():
    truth = jt.random.tucker(jax.random.key(0), (30, 30, 30), 2, 50.0)
    with pytest.raises(TypeError, match="whole tensor as an array"):
        jt.random.lazy_fit(jax.random.key(1), truth, functools.partial(jt.fit_cp, rank=2))


@given(seeds)
def test_nonnegative_scores_match_scipy(seed):
    model = jt.CP(np.ones(RANK), FACTORS)
    fit = jt.Fit(model, 0.0, None, Objective(orthogonal_start=False, nonnegative=(0,)))
    slices = np.random.default_rng(seed).normal(size=SHAPE)
    mask = MASK & (np.arange(SHAPE[0]) > 0)[:, None, None]
    scores = jt.score_slices(fit, slices, 0, mask=mask)
    regressors = np.einsum("jr,kr->jkr", *FACTORS[1:])
    assert np.isnan(scores.values[0]).all()
    for index in range(1, SHAPE[0]):
        values, norm = nnls(regressors[mask[index]], slices[index][mask[index]])
        np.testing.assert_allclose(scores.values[index], values, atol=1e-5)
        np.testing.assert_allclose(scores.residual_norm[index], norm, rtol=1e-5)


@given(seeds, st.permutations(range(RANK)))
def test_match_score_and_alignment_undo_any_order_sign_and_scale(seed, order):
    model = jt.CP(np.r_[3.0, 2, 1], sample_problem(SHAPE, RANK, seed, offset=2)[1])
    rng = np.random.default_rng(seed)
    scales = rng.choice([-1, 1], (3, RANK)) * rng.uniform(0.5, 2, (3, RANK))
    factors = [
        factor[:, order] * scale for factor, scale in zip(model.factors, scales, strict=True)
    ]
    changed = jt.CP(model.weights[order] / scales.prod(axis=0), factors)
    np.testing.assert_allclose(jt.factor_match_score(changed, model), 1, rtol=1e-5)
    for aligned, factor in zip(jt.align(changed, model).factors, model.factors, strict=True):
        aligned = np.asarray(aligned)
        np.testing.assert_allclose(aligned / aligned[0], factor / factor[0], rtol=1e-5)
        assert aligned.min() > 0


def test_match_score_counts_missing_components_as_zero():
    model, fewer = jt.CP(np.ones(3), FACTORS), jt.CP(np.ones(2), [f[:, 1:] for f in FACTORS])
    np.testing.assert_allclose(jt.factor_match_score(fewer, model), 2 / 3, rtol=1e-5)
    with pytest.raises(ValueError, match="model has shape"):
        jt.factor_match_score(jt.CP(np.ones(3), FACTORS[::-1]), model)


def test_figures_match_tlviz():
    tlviz = pytest.importorskip("tlviz")
    model = jt.CP(np.r_[1.2, 0.7, 1], [factor + 0.2 for factor in FACTORS])
    truth = jt.CP(np.ones(RANK), FACTORS)
    for flag in True, False:
        expected = tlviz.factor_tools.factor_match_score(model, truth, consider_weights=flag)
        actual = jt.factor_match_score(model, truth, consider_weights=flag)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    norms = [np.linalg.norm(factor, axis=0) for factor in model.factors]
    unit = model.weights * np.prod(norms, axis=0), list(map(np.divide, model.factors, norms))
    expected = tlviz.model_evaluation.core_consistency(unit, TENSOR)
    np.testing.assert_allclose(jt.core_consistency(model, TENSOR), expected, 1e-4)
    with pytest.raises(ValueError, match="tensor has shape"):
        jt.core_consistency(model, TENSOR[1:])


def test_contractions_at_a_high_order_transpose_few_axes():
    """XLA exhausts the memory while it compiles a transposition of 12 axes."""
    tensor, factors = sample_problem((3,) * 8, 2, seed=0)
    khatri_rao = np.stack([expand([f[:, [k]] for f in factors[1:]]).ravel() for k in range(2)], 1)

    @executables.jit
    def contract(tensor, factors):
        return compute_mttkrp(tensor, factors, 0), unfold(tensor, 5)

    mttkrp, unfolding = contract(tensor, factors)
    np.testing.assert_allclose(mttkrp, tensor.reshape(3, -1) @ khatri_rao, rtol=1e-4)
    np.testing.assert_allclose(unfolding, np.moveaxis(tensor, 5, 0).reshape(3, -1), rtol=1e-6)
    text = str(jax.make_jaxpr(contract)(tensor, factors))
    permutations = re.findall(r"permutation=\(([^)]*)\)", text)
    assert max(len(axes.split(",")) for axes in permutations) <= 3
