"""Diagnostics of a regression fit, computed from the data or from the fit alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.samples import Samples, project_samples
from jaxtensor.core.formats import Tucker, count_tucker_parameters
from jaxtensor.core.kernels import compute_gram, contract_mode, matmul
from jaxtensor.core.linalg.contract import compute_outer_product, unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.regression_fit import RegressionFit
from jaxtensor.estimators.regression.solvers import (
    Problem,
    build_core_regressors,
    build_factor_regressors,
    factor_normal_matrix,
    fit_core,
    standardize_responses,
)
from jaxtensor.inference.common.assumptions import AssumptionTests, disable_tests
from jaxtensor.inference.common.calibration import floor_sigma, is_exact, list_estimated_modes
from jaxtensor.inference.common.checks import compute_rounding_ratio
from jaxtensor.inference.regression.score_tests import (
    build_regression_tests,
    compute_omitted_regressors,
)

# A fit's rounding error, in machine epsilons: the floor on the noise level.
_ROUNDING_EPSILONS = 30
# A step below this fraction of that floor is rounding error, which no further sweep removes.
_ROUNDING_STEP_FRACTION = 0.2


class Tangent(NamedTuple):
    """Orthonormal coordinates on the tangent space of the Tucker models at a canonical one.

    The coordinates are those of the core, and then for each mode a (rank, dimension - rank) matrix:
    a component's movement out of the subspace, times its singular value.
    """

    model: Tucker
    complements: dict[int, Array]
    core_bases: dict[int, Array]

    @classmethod
    def from_model(cls, model: Tucker) -> "Tangent":
        """Return the tangent space at a canonical model."""
        complements, core_bases = {}, {}
        for mode in list_estimated_modes(model.shape, model.rank):
            size, rank = model.factors[mode].shape
            padded = jnp.pad(model.factors[mode], ((0, 0), (0, size - rank)))
            complements[mode] = orthonormalize(padded)[:, rank:]
            rows = unfold(model.core, mode)
            basis = orthonormalize(rows.T)
            core_bases[mode] = basis * jnp.where(jnp.sum(basis * rows.T, axis=0) < 0, -1, 1)
        return cls(model, complements, core_bases)

    def get_mode_slice(self, mode: int) -> slice:
        """Return the index range of one mode's coordinates."""
        sizes = [r * (p - r) for p, r in zip(self.model.shape, self.model.rank, strict=True)]
        start = math.prod(self.model.rank) + sum(sizes[:mode])
        return slice(start, start + sizes[mode])

    def project_tensors(self, stack: Array) -> Array:
        """Return the coordinates of a stack of tensors, one column for each."""
        factors = self.model.factors
        projections = [project_samples(stack, factors, j) for j in range(len(factors))]
        return self._assemble_coordinates(projections)

    def project_entry(self, index: Array) -> Array:
        """Return the coordinates of the tensor that is 1 at `index` and 0 elsewhere."""
        factors, projections = self.model.factors, []
        rows = [factor[i] for factor, i in zip(factors, index, strict=True)]
        for mode, factor in enumerate(factors):
            indicator = jax.nn.one_hot(index[mode], len(factor), dtype=factor.dtype)
            vectors = [*rows[:mode], indicator, *rows[mode + 1 :]]
            projections.append(compute_outer_product(vectors)[None])
        return self._assemble_coordinates(projections)[:, 0]

    def _assemble_coordinates(self, projections: Sequence[Array]) -> Array:
        count = len(projections[0])
        parts = [build_core_regressors(projections[0], self.model.factors[0], 0)]
        for mode, complement in self.complements.items():
            regressors = build_factor_regressors(projections[mode], self.core_bases[mode], mode)
            regressors = regressors.reshape(-1, len(complement), count)
            parts.append(contract_mode(regressors, complement, 1).reshape(-1, count))
        return jnp.concatenate(parts)


class RegressionDiagnostics(NamedTuple):
    """The linearised problem, with X divided by `x_unit` and y by `y_unit`.

    Attributes
    ----------
    mean
        The tangent coordinates of the mean sample, or zeros without an intercept.
    root
        The coordinates have covariance root' root, to first order. A last coordinate is the fitted
        mean at the mean sample, if there is an intercept.
    core_covariance
        The covariance of the core's regressors, or None if it is known to be the identity.
    sigma
        The residual standard deviation.
    noise
        The standard deviation of iid noise that would give the same uncertainty overall.
    squared_step_ratio
        The squared length of a Gauss-Newton step, less rounding, over that of the fit's error.
    leftover
        The root mean square of a rank-one fit to the residuals.
    identified
        Whether the regressors are independent, beyond rounding.
    rounding_ratio, tests
        See `Checks`.
    """

    tangent: Tangent
    intercept: Array
    x_unit: Array
    y_unit: Array
    mean: Array
    root: Array
    core_covariance: Array | None
    sigma: Array
    noise: Array
    squared_step_ratio: Array
    leftover: Array
    identified: Array
    rounding_ratio: Array
    tests: AssumptionTests

    @property
    def has_intercept(self) -> bool:
        """Whether the last coordinate is that of an intercept."""
        return self.root.shape[-1] > self.mean.shape[-1]


def diagnose_fit(fit: RegressionFit) -> RegressionDiagnostics:
    """Use `fit` alone, and the expected covariance under a standard Gaussian design."""
    core, factors = fit.model
    count = count_tucker_parameters(fit.model.shape, fit.model.rank, fit.has_intercept)
    y_unit, df = compute_scale(jnp.append(core, fit.residual_norm)), max(fit.n_samples - count, 1)
    sigma, zero = fit.residual_norm / y_unit / math.sqrt(df), jnp.zeros((), core.dtype)
    signal = jnp.linalg.norm(core / y_unit) * math.sqrt(fit.n_samples)
    noise = floor_sigma(sigma, signal, fit.n_samples)
    return RegressionDiagnostics(
        tangent=Tangent.from_model(Tucker(core / y_unit, factors)),
        intercept=fit.intercept,
        x_unit=zero + 1,
        y_unit=y_unit,
        mean=jnp.zeros(count - fit.has_intercept, core.dtype),
        root=jnp.eye(count, dtype=core.dtype) * (noise / math.sqrt(df)),
        core_covariance=None,
        sigma=sigma,
        noise=noise,
        squared_step_ratio=zero,
        leftover=zero,
        identified=jnp.asarray(True),
        rounding_ratio=compute_rounding_ratio(signal, noise),
        tests=AssumptionTests(),
    )


def diagnose_data(
    factors: list[Array], samples: Samples, y: Array, intercept: bool, is_sandwich: bool
) -> RegressionDiagnostics:
    """Compute the diagnostics on the data, from only the column spaces of `factors`."""
    problem, y_mean, y_unit = standardize_responses(Problem(samples, y, intercept))
    bases = [orthonormalize(factor.astype(y.dtype)) for factor in factors]
    projected = samples.project(None, bases, 0)[0]
    core, x_unit, residuals, offset = fit_core(problem, projected, bases, n_steps=3)
    tangent = Tangent.from_model(canonicalize_tucker(Tucker(core, bases)))
    coordinates = samples.map(lambda x: tangent.project_tensors(x).T).T
    regressors, mean = problem.center_values(coordinates / x_unit)
    if intercept:
        regressors = jnp.concatenate([regressors, jnp.ones_like(y)[None]])
    count, n_samples = regressors.shape
    whitener, whitened, identified = _whiten_regressors(regressors)

    sigma = jnp.linalg.norm(residuals) / math.sqrt(max(n_samples - count, 1))
    # A large mean of X rounds each prediction, independently between samples.
    offset_norm = jnp.linalg.norm(mean) * jnp.linalg.norm(core)
    signal_norm = lax.stop_gradient(jnp.hypot(jnp.linalg.norm(problem.y), offset_norm))
    is_noise = ~is_exact(sigma, signal_norm, n_samples)
    floored_sigma = floor_sigma(sigma, signal_norm, n_samples)
    floor = jnp.where(is_noise, _compute_noise_floor(signal_norm, count), floored_sigma)
    if is_sandwich:
        sample_df = jnp.maximum(1 - jnp.sum(whitened**2, axis=0), jnp.finfo(y.dtype).eps ** 0.5)
        noise_levels = jnp.maximum(jnp.abs(residuals) / jnp.sqrt(sample_df), floor)
        score_covariance = compute_gram(whitened * noise_levels)
        root = matmul(factor_normal_matrix(score_covariance).T, whitener)
        noise = jnp.sqrt(jnp.trace(score_covariance) / count)
    else:
        noise = jnp.maximum(sigma, floor)
        root = noise * whitener
    step = jnp.sqrt(jnp.mean(jnp.square(matmul(whitened, residuals))))
    omitted = compute_omitted_regressors(problem, residuals, bases)
    leftover = jnp.abs(matmul(omitted[0], residuals)) / compute_scale(jnp.linalg.norm(omitted[0]))
    tests = build_regression_tests(problem, residuals, whitened, omitted, core.shape, is_sandwich)
    return RegressionDiagnostics(
        tangent=tangent,
        intercept=y_mean - y_unit * offset,
        x_unit=x_unit,
        y_unit=y_unit,
        mean=mean,
        root=root,
        core_covariance=compute_gram(regressors[: core.size]) / n_samples,
        sigma=sigma,
        noise=noise,
        squared_step_ratio=jnp.square(
            jnp.maximum(lax.stop_gradient(step) - _ROUNDING_STEP_FRACTION * floor, 0) / noise
        ),
        leftover=leftover / math.sqrt(n_samples),
        identified=identified,
        rounding_ratio=compute_rounding_ratio(signal_norm, floored_sigma),
        tests=disable_tests(tests, is_noise),
    )


def _compute_noise_floor(signal_norm: Array, n_parameters: int) -> Array:
    limits = jnp.finfo(signal_norm.dtype)
    coordinate_scale = jnp.maximum(signal_norm / math.sqrt(n_parameters), limits.eps)
    return _ROUNDING_EPSILONS * limits.eps * coordinate_scale


def _whiten_regressors(regressors: Array) -> tuple[Array, Array, Array]:
    """Return W such that W @ regressors has orthonormal rows, those rows, and whether it does.

    The second pass removes the bias of the first one's ridge. Its own ridge bounds the
    amplification of rounding errors.
    """
    whitener = identity = jnp.eye(len(regressors), dtype=regressors.dtype)
    for ridge in 0, len(regressors) * jnp.finfo(regressors.dtype).eps:
        factor = factor_normal_matrix(compute_gram(regressors) + ridge * identity)
        step = solve_triangular(factor, identity, lower=True)
        whitener, regressors = matmul(step, whitener), matmul(step, regressors)
    return whitener, regressors, jnp.min(jnp.sum(regressors**2, axis=1)) > 0.9
