"""Finite-sample error of a Tucker regression. Heuristic, and checked by simulation.

Least squares on a whitened design behaves like a Tucker fit of the coefficients plus iid noise, so
the corrections for that model apply. The formulas are in docs/methods.md.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.samples import Samples
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import Tucker, compute_core_singular_values
from jaxtensor.core.kernels import compute_gram, matmul, mode_product
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.linalg.contract import project, unfold
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.estimators.regression.solvers import factor_normal_matrix
from jaxtensor.inference.common import calibration
from jaxtensor.inference.common.assumptions import AssumptionTests
from jaxtensor.inference.common.calibration import compute_required_margin, compute_widening
from jaxtensor.inference.common.checks import (
    MAX_ROUNDING_RATIO,
    MAX_SQUARED_STEP_RATIO,
    Failure,
    SignalChecks,
    compute_rounding_ratio,
)
from jaxtensor.inference.common.estimate import Estimate, build_estimate
from jaxtensor.inference.common.regions import Region, build_asymptotic_region
from jaxtensor.inference.common.variances import correct_shrinkage
from jaxtensor.inference.regression.diagnostics import RegressionDiagnostics, Tangent

_FEW_SAMPLES = (
    "There are too few samples ({checks.n_samples}, needs {checks.required_samples}) for this "
    "many parameters. {advice}."
)
_COLLINEAR = (
    "The covariates do not determine the coefficients. Drop slices of X that are constant, or "
    "that repeat or combine others."
)
_PENALIZED = (
    "The ridge biases the coefficients by an unknown amount. Fit with ridge=0, or judge the "
    "predictions with cross_validate_regression."
)
_N_PASSES = 3
_MIN_SAMPLES_PER_PARAMETER = {"iid": 2, "heteroskedastic": 5}


@pytree_dataclass
class RegressionChecks(SignalChecks):
    """The checks of a regression inference.

    Attributes
    ----------
    identified
        Whether the covariates vary in every direction in which the model can move.
    n_samples, required_samples
        The number of samples, and the number needed for a claim.
    is_penalized
        Whether the fit has a ridge.
    """

    identified: Array
    n_samples: int = static_field()
    required_samples: int = static_field()
    is_penalized: bool = static_field()

    @property
    def few_samples(self) -> Array:
        """Whether there are too few samples per parameter."""
        return jnp.full_like(self.finite, self.n_samples < self.required_samples)

    def reasons(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        """Explain each failed check, as `Checks.reasons` does. With a ridge, no other applies."""
        return [_PENALIZED] if self.is_penalized else super().reasons(mode_names)

    def _list_failures(self) -> Iterator[Failure]:
        yield self.is_penalized, _PENALIZED
        yield self.n_samples < self.required_samples, _FEW_SAMPLES
        yield ~self.identified, _COLLINEAR
        yield from super()._list_failures()


def calibrate_errors(
    diagnostics: RegressionDiagnostics,
    n_samples: int,
    noise: str,
    converged: Array,
    region_df: float,
    is_penalized: bool,
    check_residual: bool,
) -> tuple[RegressionChecks, list[Region], RegressionDiagnostics]:
    """Return the checks, the regions, and the diagnostics with its uncertainties corrected."""
    tangent, count = diagnostics.tangent, len(diagnostics.root)
    model, df = tangent.model, max(n_samples - count, 1)
    whitened_core, transforms = _whiten_core(diagnostics)
    unit = diagnostics.noise / math.sqrt(df)
    noise_correction, inflations = _estimate_absorbed_noise(whitened_core / unit, model.shape, df)
    whitened_core /= unit * noise_correction
    root = diagnostics.root * noise_correction

    strengths = calibration.compute_strengths(whitened_core)
    weakest = jnp.stack([values[-1] for values in strengths])
    margins = calibration.compute_signal_margins(whitened_core, model.shape)
    estimated = np.less(model.rank, model.shape)
    # The fit has absorbed part of any omitted component.
    leftover = diagnostics.leftover * (n_samples / df) / (unit * noise_correction)
    has_data = diagnostics.core_covariance is not None or is_penalized
    checks = RegressionChecks.evaluate(
        tests=diagnostics.tests if check_residual else AssumptionTests(),
        rounding_ratio=diagnostics.rounding_ratio,
        needs_data=check_residual and not has_data,
        has_data=check_residual and has_data,
        is_rank_one=max(model.rank) == 1,
        finite=jnp.isfinite(diagnostics.sigma) & jnp.isfinite(diagnostics.intercept),
        noise_measurable=jnp.asarray(n_samples > count),
        converged=converged & (diagnostics.squared_step_ratio <= MAX_SQUARED_STEP_RATIO),
        margin=jnp.min(margins),
        leftover=jnp.max(leftover / weakest, where=estimated & check_residual, initial=0),
        required_margin=compute_required_margin(model.shape, model.rank, df),
        identified=diagnostics.identified,
        n_samples=n_samples,
        required_samples=_MIN_SAMPLES_PER_PARAMETER[noise] * count,
        is_penalized=is_penalized,
    )

    # With few samples per parameter, the margin varies more than the estimate of sigma does.
    widenings = compute_widening(weakest, margins, checks.required_margin, df**2 / n_samples)
    regions = []
    for mode, center in enumerate(model.factors):
        mean, degrees = jnp.zeros_like(unit), jnp.ones_like(unit)
        if estimated[mode]:
            to_whitened, from_whitened = transforms[mode]
            inflation = inflations[mode] * strengths[mode] / strengths[mode][:, None]
            inflation = matmul(from_whitened, matmul(inflation, to_whitened))
            root, mean, degrees = _inflate_factor_error(root, tangent, mode, inflation)
        regions.append(Region(center, mean * widenings[mode], degrees, checks.passed, region_df))
    error_scale = jnp.sqrt(compute_scale(jnp.where(estimated, widenings, 1)))
    root, sigma = root * error_scale, diagnostics.sigma * error_scale
    return checks, regions, diagnostics._replace(root=root, sigma=sigma)


def build_asymptotic_regions(
    diagnostics: RegressionDiagnostics,
    sigma: Array,
    true_values: list[Array] | None,
    n_samples: int,
) -> list[Region]:
    """Return the regions of Theorem 4 of Xia, Zhang and Zhou, or without `true_values`, 5."""
    core, factors = diagnostics.tangent.model
    unit = diagnostics.y_unit / diagnostics.x_unit
    values = true_values or compute_core_singular_values(core * unit)
    variances = [(sigma / vector.astype(core.dtype)) ** 2 / n_samples for vector in values]
    return list(map(build_asymptotic_region, factors, variances))


def _inflate_factor_error(
    root: Array, tangent: Tangent, mode: int, inflation: Array
) -> tuple[Array, Array, Array]:
    """Multiply each row of a factor's error by `inflation`.

    Returns the new root, and the mean and chi-square degrees of the subspace's squared error.
    """
    block, count = tangent.get_mode_slice(mode), len(root)
    errors, values = _get_factor_errors(root, tangent, mode)
    errors = mode_product(errors, inflation, 1)
    covariance = compute_gram(errors.reshape(count, -1), transposed=True)
    mean = jnp.trace(covariance)
    root = root.at[:, block].set((errors * values).reshape(count, -1))
    return root, mean, 1 / jnp.sum(jnp.square(covariance / mean))


def _get_factor_errors(root: Array, tangent: Tangent, mode: int) -> tuple[Array, Array]:
    """Return the root for a factor, of shape (-1, rank, dimension - rank), and its divisors."""
    values = jnp.linalg.norm(unfold(tangent.model.core, mode), axis=1, keepdims=True)
    values = jnp.maximum(values, jnp.finfo(root.dtype).eps * compute_scale(values))
    errors = root[:, tangent.get_mode_slice(mode)].reshape(len(root), len(values), -1)
    return errors / values, values


def _estimate_absorbed_noise(
    core: Array, shape: tuple[int, ...], df: int
) -> tuple[Array, list[Array]]:
    """Return the factor by which the residuals understate the noise, and each mode's inflation.

    A curved model uses more degrees of freedom than it has parameters, the more the weaker it is.
    """

    def update_correction(_: int, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        scaled = core / state[0]
        roots = calibration.compute_error_roots(scaled, shape)[0]
        values = calibration.compute_strengths(scaled)
        inflations = jax.tree.map(jnp.multiply, roots, values)
        extra_df = sum(
            (size - len(inflation)) * (jnp.trace(inflation) - len(inflation))
            for size, inflation in zip(shape, inflations, strict=True)
        )
        return df / jnp.maximum(df - extra_df, df / 2), inflations

    identities = [jnp.eye(rank, dtype=core.dtype) for rank in core.shape]
    return lax.fori_loop(0, _N_PASSES, update_correction, (jnp.ones((), core.dtype), identities))


def _whiten_core(diagnostics: RegressionDiagnostics) -> tuple[Array, list[tuple[Array, Array]]]:
    """Return the canonical core for whitened covariates, taking their covariance as separable.

    For each mode, two matrices take a row of the factor's error to and from those coordinates.
    """
    core, covariance = diagnostics.tangent.model.core, diagnostics.core_covariance
    identities = [jnp.eye(rank, dtype=core.dtype) for rank in core.shape]
    if covariance is None:
        return core, [(identity, identity) for identity in identities]
    root = factor_normal_matrix(covariance).reshape(*core.shape, -1)
    roots = [factor_normal_matrix(compute_gram(unfold(root, mode))) for mode in range(core.ndim)]
    roots = [matrix / compute_scale(matrix) for matrix in roots]
    whitened_core, rotations = canonicalize_tucker(Tucker(project(core, roots), identities))
    fitted = jnp.linalg.norm(matmul(core.reshape(-1), root.reshape(core.size, -1)))
    size = jnp.linalg.norm(whitened_core)
    transforms = [
        (matmul(q.T, solve_triangular(matrix, identity, lower=True)), matmul(matrix, q))
        for matrix, q, identity in zip(roots, rotations, identities, strict=True)
    ]
    return whitened_core * (fitted / jnp.where(size == 0, 1, size)), transforms


@jit(static_argnames="df")
def estimate_coefficients(
    diagnostics: RegressionDiagnostics, indices: Array | None, claim: Array, df: float | None
) -> Estimate:
    """Return all coefficients, or those at `indices`. `df` is None for the asymptotic method."""
    tangent = diagnostics.tangent
    core, shape = tangent.model.core, tangent.model.shape
    if indices is None:
        indices = jnp.moveaxis(jnp.indices(shape, jnp.int32), 0, -1)

    def estimate_entry(index: Array) -> Array:
        coordinates = tangent.project_entry(index)
        value = matmul(core.reshape(-1), coordinates[: core.size])
        is_in_bounds = jnp.all((index >= 0) & (index < jnp.array(shape)))
        error = _compute_standard_errors(diagnostics.root, coordinates)
        return jnp.where(is_in_bounds, jnp.stack([value, error]), jnp.nan)

    pairs = lax.map(
        estimate_entry, indices.reshape(-1, len(shape)), batch_size=get_block_sizes().interval_count
    )
    pairs = pairs.T.reshape(2, *indices.shape[:-1]) * (diagnostics.y_unit / diagnostics.x_unit)
    return _build_precise_estimate(pairs[0], pairs[1], jnp.zeros_like(pairs[0]), claim, df)


@jit(static_argnames=("mode", "df"))
def estimate_loadings(
    diagnostics: RegressionDiagnostics, mode: int, claim: Array, df: float | None
) -> Estimate:
    """Return a mode's factor, as the basis of the true subspace that is closest to it."""
    tangent, factor = diagnostics.tangent, diagnostics.tangent.model.factors[mode]
    if mode not in tangent.complements:
        return build_estimate(factor, jnp.zeros_like(factor), claim, df)
    errors = _get_factor_errors(diagnostics.root, tangent, mode)[0]
    variances = jnp.sum(mode_product(errors, tangent.complements[mode], 2) ** 2, axis=0).T
    distances = jnp.sum(variances, axis=0)
    covariances = jax.vmap(lambda rows: compute_gram(rows, True), 1)(errors)
    degrees = 1 / jnp.sum(jnp.square(covariances / distances[:, None, None]), axis=(1, 2))
    values, variances = correct_shrinkage(factor, variances, distances, degrees)
    return build_estimate(values, jnp.sqrt(variances), claim, df)


@jit(static_argnames=("target", "df"))
def estimate_inner_products(
    diagnostics: RegressionDiagnostics,
    samples: Samples,
    target: str,
    claim: Array,
    df: float | None,
) -> Estimate:
    """Return each sample's `target`: a "functional", or a predicted "mean" or "response"."""
    core = diagnostics.tangent.model.core.reshape(-1)

    def estimate_block(block: Array) -> tuple[Array, Array]:
        coordinates = diagnostics.tangent.project_tensors(block.astype(core.dtype))
        value = matmul(core, coordinates[: core.size])
        if target != "functional" and diagnostics.has_intercept:
            centred = coordinates - (diagnostics.mean * diagnostics.x_unit)[:, None]
            coordinates = jnp.concatenate([centred, jnp.full((1, len(block)), diagnostics.x_unit)])
        return value, _compute_standard_errors(diagnostics.root, coordinates)

    unit = diagnostics.y_unit / diagnostics.x_unit
    value, error = (part * unit for part in samples.map(estimate_block))
    magnitude = jnp.zeros_like(value)
    if target != "functional":
        magnitude = jnp.abs(value) + jnp.abs(diagnostics.intercept)
        value += diagnostics.intercept
    if target == "response":
        error = jnp.hypot(error, diagnostics.sigma * diagnostics.y_unit)
    return _build_precise_estimate(value, error, magnitude, claim, df)


def _compute_standard_errors(root: Array, coordinates: Array) -> Array:
    """Return the length of `root @ coordinates`, for each column and at any scale."""
    errors = matmul(root[:, : len(coordinates)], coordinates)
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(errors)), axis=0)
    return largest * jnp.linalg.norm(errors / jnp.where(largest == 0, 1, largest), axis=0)


def _build_precise_estimate(
    value: Array, error: Array, magnitude: Array, claim: Array, df: float | None
) -> Estimate:
    """Withhold a calibrated claim unless rounding at `magnitude` is small against `error`."""
    if df is not None:
        claim &= compute_rounding_ratio(magnitude, error) <= MAX_ROUNDING_RATIO
    return build_estimate(value, error, claim, df)
