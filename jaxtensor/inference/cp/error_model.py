"""The errors of orthogonal components: at finite size, or in the large-dimension limit."""

import abc
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.inference.common.assumptions import HARMLESS_SHIFT
from jaxtensor.inference.common.calibration import (
    compute_entry_widening,
    compute_error_roots,
    compute_noise_unit,
    compute_outlier_discount,
    compute_signal_margins,
    compute_widening,
)
from jaxtensor.inference.common.checks import (
    MAX_SQUARED_STEP_RATIO,
    Failure,
    compute_rounding_ratio,
)
from jaxtensor.inference.common.estimate import Estimate, build_estimate
from jaxtensor.inference.common.regions import Region
from jaxtensor.inference.common.variances import sum_leave_one_out_products
from jaxtensor.inference.tucker.diagnostics import FitDiagnostics
from jaxtensor.inference.tucker.error_model import TuckerChecks
from jaxtensor.inference.tucker.intervals import (
    TuckerErrors,
    estimate_linear_form,
    map_over_indices,
    select_rows,
)
from jaxtensor.inference.tucker.whitening import FactorCovariance

_NOT_ORTHOGONAL = (
    "The components are not orthogonal, as this inference assumes. Use fit_cp, or hooi and "
    "infer_tucker for their span."
)
# Two vectors count as orthogonal up to this cosine, plus this many of its standard errors.
_HARMLESS_COSINE, _COSINE_ERRORS = 0.2, 4.0


@pytree_dataclass
class CPChecks(TuckerChecks):
    """The checks of an inference for orthogonal components.

    Attributes
    ----------
    orthogonal
        Whether the fitted vectors are as close to orthogonal as their errors allow.
    """

    orthogonal: Array

    def _list_failures(self) -> Iterator[Failure]:
        yield from super()._list_failures()
        yield ~self.orthogonal, _NOT_ORTHOGONAL


@pytree_dataclass
class CPErrorModel(abc.ABC):
    """The distribution of a CP fit's error under one method.

    Attributes
    ----------
    row_variances
        By mode and component, the variance of the vector's error in any orthogonal direction.
    """

    model: CP
    kurtosis: Array
    row_variances: Array

    @jit(static_argnames="mode")
    def estimate_linear_forms(self, mode: int, direction: Array | None) -> Estimate:
        """Estimate the true vectors' inner products with `direction` or, if None, their entries."""
        factor = self.model.factors[mode]
        if direction is None:
            return self._correct_products(mode, factor, jnp.maximum(1 - factor**2, 0))
        scale = compute_scale(direction)
        products = matmul(direction[None] / scale, factor)[0]
        complement = jnp.maximum(jnp.sum((direction / scale) ** 2) - products**2, 0)
        estimate = self._correct_products(mode, products, complement)
        return jax.tree.map(lambda leaf: leaf * scale, estimate)

    @abc.abstractmethod
    def _correct_products(self, mode: int, products: Array, complement: Array) -> Estimate:
        """`complement` is each direction's squared norm orthogonal to the fitted vector."""


def compute_tail_factor(model: CP, kurtosis: Array, mode: int, component: int) -> Array:
    """Return the variance of a vector's squared error over that under Gaussian noise."""
    others = [f[:, component] for j, f in enumerate(model.factors) if j != mode]
    concentration = math.prod(jnp.sum(vector**4) for vector in others)
    return jnp.maximum(1 + (kurtosis - 3) / 2 * concentration, 0.1)


@pytree_dataclass
class CalibratedErrorModel(CPErrorModel):
    """Finite-sample errors. `components` is a batch, with one rank-one model per component."""

    components: TuckerErrors
    widenings: Array
    claim: Array
    df: float = static_field()

    @jit(static_argnums=(1, 2))
    def build_region(self, mode: int, component: int) -> Region:
        """Return the region for one vector."""
        n_rows = self.model.shape[mode] - 1
        mean = n_rows * self.row_variances[mode, component] * self.widenings[component]
        degrees = max(n_rows, 1) / compute_tail_factor(self.model, self.kurtosis, mode, component)
        center = self.model.factors[mode][:, component, None]
        return Region(center, mean, degrees, self.claim, self.df)

    @jit
    def estimate_weights(self) -> Estimate:
        """Return the weights, corrected for their upward bias."""
        fitted, corrected = self.model.weights, self.components.corrected_values[0][..., 0]
        value = jnp.sign(fitted) * corrected * self.components.unit
        return build_estimate(value, jnp.abs(fitted) / corrected, self.claim[..., None], self.df)

    @jit
    def estimate_entries(self, indices: Array | None) -> Estimate:
        """Return all entries of the noiseless tensor, or those at `indices`."""
        if indices is None:
            return self._sum_entries(self.components)
        select = jax.vmap(TuckerErrors.select_entry, (0, None))
        return map_over_indices(lambda i: self._sum_entries(select(self.components, i)), indices)

    @jit
    def estimate_functional(self, weights: Array) -> Estimate:
        """Return the inner product of the noiseless tensor with `weights`."""
        scale, components = compute_scale(weights), self.components
        moments = lax.map(lambda one: one.compute_functional_moments(weights / scale), components)
        unit, widening = components.unit[0] * scale, compute_scale(components.widening)
        return jax.tree.map(jnp.sum, moments).build_estimate(unit, widening, self.claim, self.df)

    def _sum_entries(self, components: TuckerErrors) -> Estimate:
        def add_moments(sums: Any, component: TuckerErrors) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, component.compute_entry_moments()), None

        first = jax.tree.map(lambda leaf: leaf[0], components)
        others = jax.tree.map(lambda leaf: leaf[1:], components)
        moments = lax.scan(add_moments, first.compute_entry_moments(), others, unroll=8)[0]
        return moments.build_estimate(
            first.unit, compute_scale(components.widening), self.claim, self.df
        )

    def _correct_products(self, mode: int, products: Array, complement: Array) -> Estimate:
        n_rows, diagonal = self.model.shape[mode] - 1, self.row_variances[mode] * self.widenings
        covariance = FactorCovariance(complement, n_rows, n_rows, jnp.diag(diagonal))
        values, variances = estimate_linear_form(products, complement, covariance)
        return build_estimate(values, jnp.sqrt(variances), self.claim, self.df)


@pytree_dataclass
class AsymptoticErrorModel(CPErrorModel):
    """The large-dimension limits of Xia, Zhang and Zhou."""

    sigma: Array

    def build_region(self, mode: int, component: int) -> Region:
        """Return the region for one vector."""
        size, center = self.model.shape[mode], self.model.factors[mode][:, component, None]
        mean = size * self.row_variances[mode, component]
        degrees = size / compute_tail_factor(self.model, self.kurtosis, mode, component)
        return Region(center, mean, degrees, jnp.isfinite(mean) & (mean > 0), None)

    def estimate_weights(self) -> Estimate:
        """Return the fitted weights, with their limiting standard error."""
        weights = self.model.weights
        return Estimate(weights, jnp.broadcast_to(self.sigma[..., None], weights.shape))

    @jit(static_argnames="thresholded")
    def estimate_entries(self, indices: Array | None, thresholded: bool) -> Estimate:
        """Return interval (5.5) or, without `thresholded`, (5.4)."""
        weights, factors = self.model
        floor = thresholded * math.log(max(self.model.shape)) * (self.sigma / weights) ** 2

        def estimate_rows(rows: list[Array]) -> Estimate:
            variance = sum_leave_one_out_products([jnp.maximum(row**2, floor) for row in rows])
            return Estimate(CP(weights, rows).to_tensor(), self.sigma * jnp.sqrt(variance))

        if indices is None:
            return estimate_rows(factors)
        return map_over_indices(lambda index: estimate_rows(select_rows(factors, index)), indices)

    def _correct_products(self, mode: int, products: Array, complement: Array) -> Estimate:
        size, variances = self.model.shape[mode], self.row_variances[mode]
        error = jnp.sqrt(size * (products * variances) ** 2 / 2 + complement * variances)
        return Estimate(products * (1 + size * variances / 2), error)


@jit(static_argnames=("required_margin", "df"))
def calibrate_cp_errors(
    diagnostics: FitDiagnostics, sigma: Array, kurtosis: Array, required_margin: float, df: float
) -> tuple[CPChecks, CalibratedErrorModel]:
    """Treat each component as a rank-one tensor: orthogonality makes their errors independent."""
    model, shape = diagnostics.model, diagnostics.model.shape
    unit = compute_noise_unit(model.weights, sigma, shape)

    def calibrate_component(core: Array, vectors: list[Array]) -> tuple:
        core = core / unit
        roots, corrected = compute_error_roots(core, shape)
        margin = jnp.min(compute_signal_margins(core, shape))
        margin *= compute_outlier_discount(vectors, kurtosis)
        widening = compute_widening(jnp.abs(core).squeeze(), margin, required_margin, df)
        entry_widening = compute_entry_widening(widening)
        errors = TuckerErrors(Tucker(core, vectors), unit, roots, corrected, entry_widening)
        return errors, jnp.stack(roots).ravel() ** 2, margin, widening

    cores = model.weights.reshape(-1, *[1] * len(shape))
    vectors = [factor.T[:, :, None] for factor in model.factors]
    calibrate = jax.vmap(calibrate_component, out_axes=(0, 1, 0, 0))
    errors, variances, margins, widenings = calibrate(cores, vectors)
    excess_cosines = [
        jnp.abs(compute_inner_products(factor, factor))
        - _COSINE_ERRORS * jnp.sqrt(rows + rows[:, None])
        for factor, rows in zip(model.factors, variances, strict=True)
    ]
    distances = (np.array(shape) - 1.0).astype(unit.dtype) * jnp.sum(variances, axis=1)
    is_converged = diagnostics.step_norms**2 <= MAX_SQUARED_STEP_RATIO * distances
    signal_norm = jnp.linalg.norm(model.weights / unit)
    checks = CPChecks.from_diagnostics(
        diagnostics,
        sigma,
        df,
        tolerance=HARMLESS_SHIFT * math.sqrt(2 / max(shape)),
        converged=jnp.all(is_converged, where=np.greater(shape, 1)),
        margin=jnp.min(margins),
        leftover=diagnostics.residual.leftover / jnp.min(jnp.abs(model.weights)),
        required_margin=required_margin,
        rounding_ratio=compute_rounding_ratio(signal_norm, 1.0),
        orthogonal=~jnp.any(jnp.triu(jnp.stack(excess_cosines), 1) > _HARMLESS_COSINE),
    )
    return checks, CalibratedErrorModel(
        model, kurtosis, variances, errors, widenings, checks.passed, max(df, 1.0)
    )
