"""Score tests on the residuals of a Tucker regression. The formulas are in docs/checks.md."""

import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.samples import Samples
from jaxtensor.core.kernels import combine_rows, matmul
from jaxtensor.core.linalg.contract import compute_outer_product, project
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.estimators.regression.initialization import compute_spectral_start
from jaxtensor.estimators.regression.solvers import Problem
from jaxtensor.inference.common.assumptions import (
    HARMLESS_BIAS_SHARE,
    HARMLESS_SHIFT,
    NORMAL_QUANTILE,
    AssumptionTest,
    AssumptionTests,
)
from jaxtensor.inference.residuals.omitted_structure import build_component_test

# One interval, such as the intercept's, tolerates this relative increase of its variance.
_INTERVAL_TOLERANCE = 0.25
_MAX_SQUARE = 6.0
# The size of each score test. All tests together reject under 1% of correct models.
_SCORE_TEST_SIZE = 8e-4
# The upper quantile of a sum of products of two squares, near the 0.1% level.
_SKEWED_QUANTILE = 4.2
_RAISE_RANK = "Raise the rank."


def compute_omitted_regressors(problem: Problem, residuals: Array, factors: list[Array]) -> Array:
    """Return one row of regressors for each direction in which the model could be extended.

    In order: a rank-one coefficient fitted to `residuals`, a constant coefficient, and for each
    mode the best one that is constant in the other modes, then the best one within their factors.
    """
    samples, residuals, factors = lax.stop_gradient(
        (cast(Samples, problem.design), residuals, factors)
    )
    problem, shape = Problem(samples, residuals, problem.centred), samples.shape
    starts = compute_spectral_start(problem, (1,) * len(shape))
    gradient = samples.compute_weighted_sum(residuals / compute_scale(residuals))
    gradient /= compute_scale(gradient)
    directions = [
        compute_outer_product([orthonormalize(start)[:, 0] for start in starts]),
        jnp.ones_like(gradient),
    ]
    for bases in [jnp.ones_like(factor[:, :1]) for factor in factors], factors:
        for mode in range(len(shape)):
            transposed = [basis.T for basis in bases]
            directions.append(project(project(gradient, bases, mode), transposed, mode))
    columns = jnp.stack([(tensor / compute_scale(tensor)).ravel() for tensor in directions], axis=1)
    regressors = samples.map(lambda block: matmul(block.reshape(len(block), -1), columns))
    regressors = problem.center_values(regressors.T)[0]
    return regressors / jax.vmap(compute_scale)(regressors)[:, None]


def build_regression_tests(
    problem: Problem,
    residuals: Array,
    basis: Array,
    omitted_regressors: Array,
    rank: tuple[int, ...],
    is_sandwich: bool,
) -> AssumptionTests:
    """Return the tests. The rows of `basis` are orthonormal, and span the model's regressors."""
    y, residuals, basis = lax.stop_gradient((problem.y, residuals, basis))
    shape, (parameter_count, sample_count) = problem.design.shape, basis.shape
    residuals /= compute_scale(residuals)
    residual_df = max(sample_count - parameter_count, 1)
    residuals /= compute_scale(jnp.linalg.norm(residuals)) / math.sqrt(residual_df)
    leverages = jnp.sum(basis**2, axis=0)
    df = jnp.maximum(1 - leverages, jnp.finfo(y.dtype).eps ** 0.5)

    regressors = jnp.vstack([omitted_regressors, jnp.ones_like(y)])
    remainders = regressors - matmul(matmul(basis, regressors.T).T, basis)
    products = matmul(remainders, residuals)
    # A regressor that the model already contains leaves only rounding error.
    variances = jnp.sum(remainders**2 + 1e-4 * regressors**2, axis=1)
    variances = jnp.where(variances > 0, variances, 1)
    if is_sandwich:
        # From the extended model's residuals, since an omitted term would inflate its own variance.
        squares = (residuals - (products / variances)[:, None] * remainders) ** 2 / df
        squares /= jax.vmap(compute_scale)(jnp.mean(squares, axis=1))[:, None]
        variances = jnp.maximum(variances, jnp.sum(remainders**2 * squares, axis=1))
    scores = jnp.abs(products) / jnp.sqrt(variances)

    def build_score_test(
        start: int, degrees: list[int], subject: str, remedy: str
    ) -> AssumptionTest:
        limits = [_compute_score_limit(count, parameter_count) for count in degrees]
        statistic, description = scores[start:][: len(degrees)], f"The score of {subject}"
        return AssumptionTest(statistic, jnp.array(limits, y.dtype), description, remedy)

    tests = AssumptionTests()
    if not problem.centred:
        tests["intercept"] = build_score_test(-1, [1], "an intercept", "Fit with intercept=True.")
    tests["omitted_component"] = build_component_test(
        scores[0], shape, parameter_count, residual_df
    )
    tests["mean"] = build_score_test(1, [1], "a constant in all coefficients", _RAISE_RANK)
    tests["slice_means"] = build_score_test(2, list(shape), "a constant in each slice", _RAISE_RANK)
    extension_df = [(p - r) * (math.prod(rank) // r - r) for p, r in zip(shape, rank, strict=True)]
    tests["mode_rank"] = build_score_test(
        2 + len(shape), extension_df, "a higher rank", _RAISE_RANK
    )
    degrees = max(r * (p - r) for p, r in zip(shape, rank, strict=True))
    tolerance = HARMLESS_SHIFT * math.sqrt(2 / max(degrees, 1))
    if not is_sandwich:
        fitted = combine_rows(matmul(basis, y), basis)
        tests["leverage_variance"] = _build_variance_test(residuals, df, fitted, tolerance)
    tests["correlation"] = _build_serial_test(residuals, y, basis, df, tolerance)
    return tests


def _compute_score_limit(degrees: int, parameter_count: int) -> float:
    """Return the score above which an extension is both significant and harmful."""
    from scipy.special import chdtri

    if degrees <= 0:
        return math.inf
    harmful_square = degrees + HARMLESS_BIAS_SHARE * parameter_count
    return math.sqrt(max(chdtri(degrees, _SCORE_TEST_SIZE), harmful_square))


def _build_variance_test(
    residuals: Array, df: Array, fitted: Array, tolerance: float
) -> AssumptionTest:
    """Weight the squared residuals as the regions do, and as the signal's own direction does."""
    # Clipped, so that the sums are nearly normal under heavy tails too.
    squares = jnp.minimum(residuals**2 / df, _MAX_SQUARE)
    squares /= compute_scale(jnp.mean(squares))
    weights = jnp.stack([1 - df, (fitted - jnp.mean(fitted)) ** 2])
    contrasts = weights / jax.vmap(compute_scale)(weights.sum(1))[:, None] - 1 / len(df)
    ratios = 1 + matmul(contrasts, squares)
    errors = jnp.std(squares) * jnp.linalg.norm(contrasts, axis=1)
    tolerances = jnp.array([tolerance, _INTERVAL_TOLERANCE], df.dtype)
    limits = 1 + jnp.maximum(_SKEWED_QUANTILE * errors, tolerances)
    worst = jnp.argmax(ratios / limits, keepdims=True)
    ratio, limit = ratios[worst], limits[worst]
    description = "The noise variance of the influential samples, over that of all,"
    return AssumptionTest(ratio, limit, description, "Use noise='heteroskedastic'.")


def _build_serial_test(
    residuals: Array, y: Array, basis: Array, df: Array, tolerance: float
) -> AssumptionTest:
    """Serial correlation harms the intercept and, if the covariates share it, the regions."""
    products, total_df = residuals[1:] * residuals[:-1], jnp.sum(df)
    neighbour_leverage = jnp.sum(basis[:, 1:] * basis[:, :-1])
    correlation = (jnp.sum(products) + neighbour_leverage) / total_df
    min_limit = jnp.minimum(
        _INTERVAL_TOLERANCE, tolerance * len(basis) / jnp.abs(neighbour_leverage)
    )
    limit = jnp.maximum(NORMAL_QUANTILE * jnp.linalg.norm(products) / total_df, min_limit / 2)
    # Sorting independent samples by their response correlates the residuals.
    is_sorted = jnp.all(jnp.diff(y) >= 0) | jnp.all(jnp.diff(y) <= 0)
    return AssumptionTest(
        jnp.maximum(correlation, 0)[None],
        jnp.where(is_sorted, jnp.inf, limit)[None],
        "The correlation of neighbouring residuals",
        "The samples must be independent: average or drop repeats. If they are independent and "
        "were sorted, shuffle them.",
    )
