"""Tests of iid noise on the residual of a fit, and the singular value gaps of its subspaces."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.formats import Tucker
from jaxtensor.core.kernels import compute_gram, compute_inner_products, matmul
from jaxtensor.core.linalg.contract import project, unfold
from jaxtensor.core.linalg.orthogonal import build_generic_basis, eigh, project_onto_complement
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.core.thinning import find_coprime_stride
from jaxtensor.core.validation.labels import format_mode
from jaxtensor.inference.common.assumptions import (
    HARMLESS_SHIFT,
    NORMAL_QUANTILE,
    AssumptionTest,
    AssumptionTests,
    disable_tests,
)
from jaxtensor.inference.common.calibration import compute_strengths, reshape_for_mode
from jaxtensor.inference.common.regions import compute_distance_moments
from jaxtensor.inference.common.variances import compute_fibre_leverages
from jaxtensor.inference.residuals.moments import NoiseProfile

REJECTION_LEVEL = 0.001
MIN_GAP = 1.5
# Smaller departures hardly change an interval, however many entries make them significant.
_MIN_VARIANCE_RATIO = 1.4
# A studentised sum of squares has a light upper tail.
_STUDENTIZED_QUANTILE = 3.0
# Outliers that move a region's statistic by this many standard deviations decide its coverage.
_MAX_OUTLIER_SHIFT = 1.5
_USE_SLICES = "Use noise=jt.IndependentSlices(axis), with the mode of your samples."
_USE_SCALES = "Remove any outliers, or use infer_tucker with noise='heteroskedastic'."
# Smaller departures hardly change an interval, however many entries make them significant.
_MIN_EDGE_RATIO, _MIN_CORRELATION = 1.1, 0.1
# The 0.1% upper quantile of the Tracy-Widom distribution.
_EDGE_QUANTILE = 3.3
# A larger unfolding is thinned to about this many entries, which bounds the cost.
_MAX_ENTRIES, _MIN_FIBRES = 1 << 17, 16
_POWER_STEPS = 8


@pytree_dataclass
class ResidualChecks:
    """Tests of iid noise, with one value per mode.

    With a mask, `correlation` counts missing entries as 0, which lowers it as it does the effect
    of correlated noise.

    Attributes
    ----------
    tests
        The tests named "correlation", "slice_variances" and "edge".
    correlation_error
        The standard error of `correlation`.
    slice_variances, slice_df
        Each slice's noise variance over that of the whole tensor, and its degrees of freedom.
    variance_pvalue
        The p-value of the hypothesis that all slices have the same variance.
    gap
        The last singular value kept over the first one dropped, in the data projected on the other
        factors. It is infinite where that projection leaves none to drop.
    """

    tests: AssumptionTests
    correlation_error: Array
    slice_variances: list[Array]
    slice_df: list[Array]
    variance_pvalue: Array
    gap: Array

    @property
    def edge_ratio(self) -> Array:
        """Each unfolding's top singular value, over sigma (sqrt(rows) + sqrt(columns))."""
        return self.tests["edge"].statistic

    @property
    def correlation(self) -> Array:
        """The correlation of neighbouring slices, less what fitting causes."""
        return self.tests["correlation"].statistic

    @property
    def structured(self) -> Array:
        """Whether some unfolding of the residual has a singular value above the noise edge."""
        return self.tests["edge"].rejected

    @property
    def correlated(self) -> Array:
        """Whether neighbouring slices of some mode are correlated."""
        return self.tests["correlation"].rejected

    @property
    def unequal_variances(self) -> Array:
        """Whether the slices' variances differ significantly, and by enough to matter."""
        return self.tests["slice_variances"].rejected

    @property
    def rejects_iid(self) -> Array:
        """Whether any of the three tests rejects."""
        return self.structured | self.correlated | self.unequal_variances

    @property
    def stable(self) -> Array:
        """Whether every mode's gap is at least 1.5."""
        return (self.gap >= MIN_GAP).all(axis=-1)

    def cautions(self, names: tuple[str, ...] | None) -> list[str]:
        """Name the modes whose rank cuts between close singular values."""
        modes = np.flatnonzero(self.gap < MIN_GAP).tolist()
        gaps = ", ".join(f"{self.gap[mode]:.2f} in {format_mode(mode, names)}" for mode in modes)
        text = (
            f"The rank cuts between close singular values (kept over dropped: {gaps}; stable from "
            f"{MIN_GAP}), so other data may give other subspaces. Try a lower rank."
        )
        return [] if self.stable else [text]

    def __repr__(self) -> str:
        return f"ResidualChecks(rejects_iid={self.rejects_iid}, stable={self.stable})"


def check_residual(
    residual: Array,
    clipped: Array,
    model: Tucker,
    profile: NoiseProfile,
    is_noise: Array,
    observed: Array | None = None,
) -> ResidualChecks:
    """Test a standardised residual. The canonical `model` is in the same units."""
    observed_share = 1 if observed is None else jnp.mean(observed)
    tolerances = compute_variance_tolerances(model)
    statistics, gaps = [], []
    for mode, basis in enumerate(model.factors):
        fibres = sample_fibres(clipped, mode)
        # This mode's correlation changes the other factors' errors, jointly with the other modes'.
        tolerance = jnp.min(jnp.delete(tolerances, mode)) / (residual.ndim - 1)
        if observed is None:
            statistics.append(compute_dependence(fibres, basis, tolerance))
        else:
            df_share = jnp.sum(profile.slice_df[0]) / jnp.sum(observed)
            other_share = 1 - len(basis) / sum(model.shape)
            flags = sample_fibres(observed, mode)
            statistics.append(
                _compute_masked_dependence(fibres, flags, basis, tolerance, df_share, other_share)
            )
        gaps.append(_compute_gap(residual, model.core * observed_share, model.factors, mode))
    return build_residual_checks(statistics, profile, jnp.stack(gaps), is_noise)


def build_residual_checks(
    statistics: list, profile: NoiseProfile, gap: Array, is_noise: Array | bool = True
) -> ResidualChecks:
    """Combine each mode's result of `compute_dependence` with the test of equal variances."""
    pvalue = jnp.where(is_noise, profile.equal_variance_pvalue, 1)
    # The largest of several estimates is about two standard errors too large.
    variances, df = jnp.concatenate(profile.slice_variances), jnp.concatenate(profile.slice_df)
    limits = _MIN_VARIANCE_RATIO * (1 + 2 * jnp.sqrt(2 / jnp.maximum(df, 1)))
    largest = jnp.argmax(variances / limits)
    dependence = map(jnp.stack, zip(*statistics, strict=True))
    edge, edge_limit, correlation, correlation_limit, error = dependence
    tests = AssumptionTests(
        correlation=AssumptionTest(
            correlation,
            correlation_limit,
            "The correlation of neighbouring residual slices",
            _USE_SLICES,
        ),
        slice_variances=AssumptionTest(
            variances[largest][None],
            jnp.where(pvalue < REJECTION_LEVEL, limits[largest], jnp.inf)[None],
            "The noise variance of one slice, over that of all entries,",
            _USE_SCALES,
        ),
        edge=AssumptionTest(
            edge,
            edge_limit,
            "The top singular value of the residual, over the edge of iid noise,",
            f"Raise the rank, or the noise is correlated or unequal. {_USE_SLICES}",
        ),
    )
    tests = disable_tests(tests, is_noise)
    return ResidualChecks(tests, error, profile.slice_variances, profile.slice_df, pvalue, gap)


def compute_variance_tolerances(model: Tucker) -> Array:
    """Return, for each mode, the relative increase of its error variance that is harmless."""
    tolerances = []
    strengths = compute_strengths(model.core / compute_scale(model.core))
    for factor, values in zip(model.factors, strengths, strict=True):
        degrees = compute_distance_moments(len(factor) - len(values), jnp.diag(values**-2))[1]
        tolerances.append(HARMLESS_SHIFT * jnp.sqrt(2 / degrees))
    return jnp.stack(tolerances)


def build_pooled_correlation_test(checks: ResidualChecks, model: Tucker) -> AssumptionTest:
    """Pool the modes' correlations: each raises the noise variance along smooth factors."""
    smoothness = jnp.stack(list(map(_measure_smoothness, model.factors)))
    gains = jnp.where(jnp.isfinite(checks.tests["correlation"].limit), 2 * smoothness, 0)
    error = jnp.linalg.norm(gains * checks.correlation_error)
    limit = jnp.maximum(NORMAL_QUANTILE * error, 1.5 * jnp.min(compute_variance_tolerances(model)))
    ratio = jnp.maximum(1 + jnp.sum(gains * checks.correlation), 0)
    description = "The factor by which correlation raises the noise variance along the factors"
    return AssumptionTest(ratio[None], 1 + limit[None], description, _USE_SLICES)


def build_leverage_test(model: Tucker, profile: NoiseProfile) -> AssumptionTest:
    """Compare the noise variance of the fibres that determine each factor with that of all."""
    (core, factors), ratios, limits = model, [], []
    for mode, tolerance in enumerate(compute_variance_tolerances(model)):
        strengths = compute_strengths(core / compute_scale(core))[mode]
        variances = reshape_for_mode(strengths**-2, mode, core.ndim)
        weights = jnp.sum(variances * compute_fibre_leverages(model, mode), mode, keepdims=True)
        df = profile.fibre_df[mode]
        contrasts = weights / compute_scale(jnp.sum(weights * df)) - 1 / compute_scale(jnp.sum(df))
        terms = contrasts * (profile.fibre_squares[mode] - df)
        # For squares of variance 1.
        standard_error = jnp.sqrt(jnp.sum(contrasts**2 * df))
        empirical_error = jnp.maximum(jnp.sqrt(jnp.sum(terms**2)), 1.2 * standard_error)
        limit = 1 + jnp.maximum(_STUDENTIZED_QUANTILE * empirical_error, tolerance)
        # One outlier is never significant, but can dominate a factor's error.
        tail_error = standard_error * jnp.sqrt(jnp.clip(profile.kurtosis - 1, 2, 8))
        outlier_limit = jnp.maximum(tolerance * _MAX_OUTLIER_SHIFT / HARMLESS_SHIFT, 5 * tail_error)
        is_estimated = len(factors[mode]) > core.shape[mode]
        ratios.append(1 + jnp.sum(terms))
        limits.append(jnp.where(is_estimated, jnp.minimum(limit, 1 + outlier_limit), jnp.inf))
    description = "The noise variance of the entries that determine a factor, over that of all,"
    return AssumptionTest(jnp.stack(ratios), jnp.stack(limits), description, _USE_SCALES)


def _compute_gap(residual: Array, core: Array, factors: Sequence[Array], mode: int) -> Array:
    rows = unfold(core, mode)
    if len(rows) >= min(len(factors[mode]), rows.shape[1]):
        return jnp.full((), jnp.inf, core.dtype)
    dropped = unfold(project(residual, factors, mode), mode)
    top = eigh(compute_gram(dropped, len(dropped) > dropped.shape[1]))[0][-1]
    return jnp.linalg.norm(rows[-1]) / jnp.sqrt(jnp.maximum(top, jnp.finfo(top.dtype).tiny))


def sample_fibres(tensor: Array, mode: int) -> Array:
    """Return an unfolding, thinned to about 130,000 entries."""
    count = tensor.size // tensor.shape[mode]
    stride = find_coprime_stride(min(tensor.size // _MAX_ENTRIES, count // _MIN_FIBRES), count)
    if stride == 1:
        return unfold(tensor, mode)
    # A gather reads only the chosen fibres; a strided slice would first copy the unfolding.
    trailing_size = math.prod(tensor.shape[mode + 1 :])
    leading, trailing = np.divmod(np.arange(0, count, stride), trailing_size)
    return tensor.reshape(-1, tensor.shape[mode], trailing_size)[leading, :, trailing].T


def compute_dependence(fibres: Array, basis: Array, tolerance: Array | float) -> tuple[Array, ...]:
    """Return the edge ratio and its limit, then the correlation, its limit and standard error.

    The matrix holds fibres of one mode. Under iid noise, it is a smaller iid matrix once `basis` is
    projected out, and each statistic is compared with its distribution for that matrix.

    `tolerance` is the harmless relative increase of the noise variance along `basis`.
    """
    size, rank = basis.shape
    rows, columns = size - rank, fibres.shape[1] - rank
    if rows < 2 or columns < 1:
        return _skip_dependence(basis.dtype)
    matrix = project_onto_complement(basis, fibres)
    squares, lag_product = _sum_lag_products(matrix)
    # Projecting out a smooth factor makes the neighbours of iid noise differ.
    induced = -_measure_smoothness(basis) * rank / rows
    correlation = (lag_product / compute_scale(squares) - induced) * size / (size - 1)
    error = jnp.full_like(squares, size / math.sqrt((size - 1) * columns) / rows)
    roots = math.sqrt(rows), math.sqrt(columns)
    variance = squares / (rows * columns)
    return _build_dependence(matrix, variance, roots, correlation, error, basis, tolerance)


def _compute_masked_dependence(
    fibres: Array,
    observed: Array,
    basis: Array,
    tolerance: Array,
    df_share: Array,
    other_share: float,
) -> tuple[Array, ...]:
    """Return `compute_dependence` of fibres that are 0 at the missing entries.

    `df_share` is the residual degrees of freedom of an observed entry, and `other_share` the
    fraction of the parameters that belong to other modes.
    """
    if len(basis) - basis.shape[1] < 2:
        return _skip_dependence(basis.dtype)
    squares, lag_product = _sum_lag_products(fibres)
    count, pair_count = jnp.maximum(jnp.stack(_sum_lag_products(observed)), 1)
    df = jnp.maximum(count * df_share, 1)
    # Fitting the other modes' factors removes noise along this mode's.
    induced = -_measure_smoothness(basis) * other_share * (1 - df_share) * pair_count / df
    correlation = lag_product / compute_scale(squares) - induced
    error = jnp.sqrt(pair_count / count / df)
    # The fullest column and row bound the edge of independent noise, whatever the mask.
    roots = tuple(jnp.sqrt(compute_scale(observed.sum(axis))) for axis in (0, 1))
    return _build_dependence(fibres, squares / df, roots, correlation, error, basis, tolerance)


def _build_dependence(
    matrix: Array,
    variance: Array,
    roots: tuple,
    correlation: Array,
    error: Array,
    basis: Array,
    tolerance: Array | float,
) -> tuple[Array, ...]:
    edge = sum(roots) * jnp.sqrt(compute_scale(variance))
    tracy_widom_scale = (1 / roots[0] + 1 / roots[1]) ** (1 / 3) / sum(roots)
    edge_limit = jnp.maximum((1 + _EDGE_QUANTILE * tracy_widom_scale) ** 0.5, _MIN_EDGE_RATIO)
    min_limit = jnp.minimum(tolerance / (2 * jnp.abs(_measure_smoothness(basis))), _MIN_CORRELATION)
    limit = jnp.maximum(NORMAL_QUANTILE * error, min_limit)
    is_testable = variance > 0
    return (
        _estimate_top_singular_value(matrix) / edge,
        jnp.where(is_testable, edge_limit, jnp.inf).astype(edge.dtype),
        jnp.where(is_testable, correlation, 0),
        jnp.where(is_testable, limit, jnp.inf),
        error,
    )


def _skip_dependence(dtype: np.dtype) -> tuple[Array, ...]:
    zero = jnp.zeros((), dtype)
    return zero, zero + jnp.inf, zero, zero + jnp.inf, zero


def _sum_lag_products(matrix: Array) -> tuple[Array, Array]:
    """Return the sum of squares, and that of the products of neighbouring rows."""
    return matmul(matrix.ravel(), matrix.ravel()), matmul(matrix[1:].ravel(), matrix[:-1].ravel())


def _measure_smoothness(basis: Array) -> Array:
    """Return the mean inner product of a column with itself, shifted by one row."""
    return jnp.sum(basis[1:] * basis[:-1]) / basis.shape[1]


def _estimate_top_singular_value(matrix: Array) -> Array:
    """Return a lower bound, which is close if the value is separated from the others."""

    def apply_power_step(left: Array, _: None) -> tuple[Array, Array]:
        left, squares = normalize_columns(matmul(matrix, compute_inner_products(left, matrix).T))
        return left, jnp.max(squares)

    start = build_generic_basis(len(matrix), 2, matrix.dtype)
    return jnp.sqrt(lax.scan(apply_power_step, start, length=_POWER_STEPS)[1][-1])
