"""The finite-sample errors of a Tucker fit: its checks, regions and standard errors."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import Tucker, count_parameters
from jaxtensor.core.iterate import map_in_batches
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.linalg.scaling import estimate_sigma
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.estimators.tucker.fit import hooi
from jaxtensor.inference.common import calibration
from jaxtensor.inference.common.assumptions import AssumptionTests, build_sigma_tests
from jaxtensor.inference.common.calibration import (
    compute_entry_widening,
    compute_outlier_discount,
    compute_required_margin,
    compute_widening,
)
from jaxtensor.inference.common.checks import (
    MAX_SQUARED_STEP_RATIO,
    Failure,
    SignalChecks,
    compute_rounding_ratio,
)
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF
from jaxtensor.inference.common.regions import Region, compute_distance_moments
from jaxtensor.inference.residuals.noise_tests import (
    REJECTION_LEVEL,
    ResidualChecks,
    compute_variance_tolerances,
)
from jaxtensor.inference.tucker import whitening
from jaxtensor.inference.tucker.diagnostics import (
    FitDiagnostics,
    compute_explained_share,
    diagnose_fit,
)
from jaxtensor.inference.tucker.intervals import TuckerErrors
from jaxtensor.inference.tucker.whitening import FactorCovariance
from jaxtensor.random.lazy.fit import lazy_fit

# A slice's variance needs this many residual degrees of freedom.
_MIN_SLICE_DF = 20

_SMALL_SLICES = (
    "A slice has only {checks.slice_df:.0f} degrees of freedom to measure its variance, "
    f"and needs {_MIN_SLICE_DF}. If the noise levels are known, divide by them instead."
)
_UNEQUAL_AFTER_SCALING = (
    "No slice scales make the noise equal (p = {checks.variance_pvalue:.2g}, limit "
    f"{REJECTION_LEVEL}). Drop any slice that has no noise."
)
# Started at the truth, a fit that passes the checks converges to within its error in these sweeps.
_N_SWEEPS = 6
# Rounding affects only functionals along the strongest component, whose coverage is 94% here.
ROUNDING_ALLOWANCE = 1.5


@pytree_dataclass
class TuckerChecks(SignalChecks):
    """The checks of a Tucker inference.

    Attributes
    ----------
    residuals
        The tests of iid noise, and the gaps, or None if the tests did not run.
    """

    residuals: ResidualChecks | None

    @classmethod
    def from_diagnostics(
        cls,
        diagnostics: FitDiagnostics,
        sigma: Array,
        df: Array | float,
        tolerance: Any,
        observed_count: Array | None = None,
        **fields: Any,
    ) -> Self:
        """Evaluate the checks. A known `sigma` may understate the variance by `tolerance`."""
        model, residual = diagnostics.model, diagnostics.residual
        tests = residual.tests or AssumptionTests()
        if not isinstance(df, Array) and df == KNOWN_SIGMA_DF:
            count = math.prod(model.shape) if observed_count is None else observed_count
            residual_df = count - count_parameters(model)
            tests = tests | build_sigma_tests(
                diagnostics.residual_norm, sigma, residual_df, residual.kurtosis, tolerance
            )
        return cls.evaluate(
            residuals=residual.checks,
            tests=tests,
            needs_data=residual.needs_data,
            has_data=residual.checks is not None,
            finite=jnp.all(jnp.isfinite(model[0])) & jnp.isfinite(diagnostics.residual_norm),
            noise_measurable=jnp.asarray(df > 0),
            is_rank_one=model[0].size == 1,
            **fields,
        )

    @property
    def variance_pvalue(self) -> Array:
        """The p-value of equal noise variance in all slices. It is 1 if no test ran."""
        return self.residuals.variance_pvalue if self.residuals else jnp.ones_like(self.margin)

    @property
    def unequal_variances(self) -> Array:
        """Whether the residuals reject one variance for all slices."""
        return self.residuals.unequal_variances if self.residuals else jnp.zeros_like(self.finite)

    def cautions(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        # If the noise is as assumed, the calibrated regions already allow for a small gap.
        is_rejected = self.residuals is not None and self.residuals.rejects_iid
        return self.residuals.cautions(mode_names) if self.residuals and is_rejected else []


@pytree_dataclass
class WhitenedChecks(TuckerChecks):
    """The checks of a Tucker inference, made on the data divided by its estimated noise scales.

    Attributes
    ----------
    slice_df
        The residual degrees of freedom of a slice of the longest mode.
    """

    slice_df: float = static_field()

    def _list_failures(self) -> Iterator[Failure]:
        yield self.slice_df < _MIN_SLICE_DF, _SMALL_SLICES
        yield self.variance_pvalue < REJECTION_LEVEL, _UNEQUAL_AFTER_SCALING
        yield from super()._list_failures()


class TuckerErrorModel(NamedTuple):
    """The fields of a `TuckerInference` that `calibrate_errors` computes."""

    model: Tucker
    explained: Array
    checks: TuckerChecks
    regions: list[Region]
    errors: TuckerErrors
    factor_covariances: list[FactorCovariance]


@jit(static_argnames="df")
def calibrate_errors(
    diagnostics: FitDiagnostics, sigma: Array, scales: list[Array] | None, df: float
) -> TuckerErrorModel:
    """Calibrate a fit to data with iid noise, once divided by the outer product of any `scales`."""
    model, shape, rank = diagnostics.model, diagnostics.model.shape, diagnostics.model.rank
    unit = calibration.compute_noise_unit(model.core, sigma, shape)
    if scales is not None:
        cost, region_shares = whitening.compute_estimation_cost(shape, df)
        unit *= cost
    core = model.core / unit
    roots, corrected = calibration.compute_error_roots(core, shape)
    whitened = Tucker(core, model.factors)
    if scales is None:
        covariances = list(map(whitening.build_iid_covariance, model.factors, roots))
    else:
        model, covariances = whitening.unwhiten_model(model, roots, scales)

    moments = [compute_distance_moments(c.n_rows, c.covariance, c.row_df) for c in covariances]
    means, degrees = map(jnp.stack, zip(*moments, strict=True))
    weakest = compute_weakest(core)
    leftover = diagnostics.residual.leftover / unit / weakest
    if scales is not None:
        means *= np.array(region_shares, means.dtype)
        unweighted = diagnostics.unweighted_leftover / unit / compute_weakest(model.core / unit)
        leftover = jnp.maximum(leftover, unweighted)
    margins = calibration.compute_signal_margins(core, shape)
    margins *= compute_outlier_discount(whitened.factors, diagnostics.residual.kurtosis)
    is_estimated = np.less(rank, shape)
    is_converged = diagnostics.step_norms**2 <= MAX_SQUARED_STEP_RATIO * means
    checks = (TuckerChecks if scales is None else WhitenedChecks).from_diagnostics(
        diagnostics._replace(model=model),
        sigma,
        df,
        tolerance=jnp.min(compute_variance_tolerances(whitened)),
        converged=jnp.all(is_converged, where=is_estimated),
        margin=jnp.min(margins),
        leftover=jnp.max(leftover, where=is_estimated, initial=0),
        required_margin=compute_required_margin(shape, rank),
        rounding_ratio=compute_rounding_ratio(jnp.linalg.norm(core), ROUNDING_ALLOWANCE),
        **({} if scales is None else {"slice_df": max(df, 0) / max(shape)}),
    )

    widenings = compute_widening(weakest, margins, checks.required_margin, df)
    pairs = zip(covariances, widenings, strict=True)
    covariances = [c._replace(covariance=c.covariance * widening) for c, widening in pairs]
    entry_widening = compute_entry_widening(widenings)
    errors = TuckerErrors(whitened, unit, roots, corrected, entry_widening, scales)
    regions = [
        Region(center, means[mode] * widenings[mode], degrees[mode], checks.passed, max(df, 1.0))
        for mode, center in enumerate(model.factors)
    ]
    explained = compute_explained_share(diagnostics.model, diagnostics.residual_norm)
    return TuckerErrorModel(model, explained, checks, regions, errors, covariances)


def compute_weakest(core: Array) -> Array:
    """Return the smallest singular value of each unfolding."""
    return jnp.stack([values[-1] for values in calibration.compute_strengths(core)])


@jit(static_argnames=("df", "n_draws"))
def bootstrap_regions(
    regions: list[Region], model: Tucker, unit: Array, df: float, key: Array, n_draws: int
) -> list[Region]:
    """Return `regions` with draws of their statistics, from refits of `model` plus lazy noise."""
    estimator = functools.partial(hooi, rank=model.rank, init=model, n_iter_max=_N_SWEEPS)
    keys = jax.random.split(key, n_draws)

    def draw_ratios(index: Array) -> Array:
        fit = lazy_fit(keys[index], model, estimator, unit)
        sigma = unit if df == KNOWN_SIGMA_DF else estimate_sigma(fit.residual_norm, df)
        refitted = calibrate_errors(diagnose_fit(fit), sigma, None, df).regions
        pairs = zip(refitted, model.factors, strict=True)
        return jnp.stack([region.distance(u) / region.expected_distance for region, u in pairs])

    sizes = [min(p, r * (_N_SWEEPS + 2)) for p, r in zip(model.shape, model.rank, strict=True)]
    state_entries = math.prod(sizes) * max(model.rank) + sum(model.shape) * 4
    batch_size = get_block_sizes().bootstrap_entries // state_entries + 1
    draws = map_in_batches(draw_ratios, n_draws, batch_size)
    return [
        dataclasses.replace(region, draws=jnp.where(jnp.isnan(column), jnp.inf, column))
        for region, column in zip(regions, draws.T, strict=True)
    ]
