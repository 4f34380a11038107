"""All tests of iid noise about a Tucker or CP model, on one residual."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.linalg.gauss_newton import split_spans
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.inference.common.assumptions import AssumptionTests, disable_tests
from jaxtensor.inference.common.calibration import is_exact
from jaxtensor.inference.residuals import missingness, noise_tests, omitted_structure
from jaxtensor.inference.residuals.moments import (
    clip_residual,
    compute_noise_profile,
    sum_squares,
)
from jaxtensor.inference.residuals.noise_tests import ResidualChecks


class ResidualDiagnostics(NamedTuple):
    """The statistics and tests of a residual. The defaults apply when there is no data.

    Attributes
    ----------
    leftover
        The weight of the strongest rank-one component found in the residual, divided by 1.2 if
        the order is 3 or more, noise alone could give it, and no test rejects.
    is_noise
        Whether the residual exceeds rounding error, so that the tests apply.
    needs_data
        Whether the tests were required, but had no data to run on.
    """

    leftover: Array | float = 0.0
    kurtosis: Array | float = 3.0
    checks: ResidualChecks | None = None
    tests: AssumptionTests | None = None
    is_noise: Array | bool = True
    needs_data: Array | bool = False

    def select_tests(self, check_residual: bool) -> "ResidualDiagnostics":
        """Require the tests if `check_residual`, and otherwise discard them."""
        if check_residual:
            return self._replace(needs_data=self.checks is None)
        return ResidualDiagnostics(kurtosis=self.kurtosis)


def diagnose_residual(
    residual: Array,
    residual_norm: Array,
    model: Tucker,
    parameter_count: int,
    scales: Sequence[Array] | None = None,
    observed: Array | None = None,
    fit_tangent: Callable[[Array], Array] | None = None,
) -> ResidualDiagnostics:
    """Test the result of `standardize_residual`, for data divided by any slice `scales`.

    `model` is canonical: for a CP fit, it holds the spans of the vectors. With a mask, `residual`
    is 0 at the missing entries, and has a mean square of 1 at the others.

    The tests assume plain least squares. So a masked or constrained fit also gives `fit_tangent`,
    the least-squares fit of its tangent space to a tensor's observed entries.
    """
    count: Any = residual.size if observed is None else jnp.sum(observed)
    profile = compute_noise_profile(residual, model, parameter_count, observed)
    kurtosis, scale = profile.kurtosis, compute_scale(residual_norm) / count**0.5
    residual, scale, profile, scales = lax.stop_gradient((residual, scale, profile, scales))
    model = lax.stop_gradient(Tucker(model.core / scale, model.factors))
    is_noise = residual_norm > 0
    if fit_tangent is not None:
        tensors = [residual]
        if observed is not None:
            tensors += missingness.build_selection_directions(model.to_tensor(), observed)
        stack = _remove_fits(jnp.stack(tensors), fit_tangent, observed)
        size = jnp.sqrt(sum_squares(stack[0]) / count)
        is_noise, size = is_noise & (size > 0), compute_scale(size)
        residual, scale = stack[0] / size, scale * size
        model = model._replace(core=model.core / size)
    clipped = clip_residual(residual)
    is_noise &= ~is_exact(1, jnp.linalg.norm(model.core), residual.size)
    checks = noise_tests.check_residual(residual, clipped, model, profile, is_noise, observed)

    factors = model.factors
    scales = scales or [jnp.ones_like(factor[:, 0]) for factor in factors]
    offsets = [normalize_columns(1 / vector[:, None])[0] for vector in scales]
    vectors, weight = omitted_structure.find_strongest_component(clipped, observed)
    df = jnp.maximum(count - float(parameter_count), 1)
    variance = compute_scale(sum_squares(clipped)) / df
    tests, sample_df = AssumptionTests(), math.inf
    if observed is not None:
        # Fitted to simulations. It is infinite for complete data, which the plain limit suits.
        sample_df = 2 * df / (1 - count / residual.size)
        tests["missingness"] = missingness.build_missingness_test(residual, stack[1:], count / df)
        # Through the mask, the fit absorbs part of the noise in directions outside its span.
        variance *= jnp.maximum(1 - parameter_count * (1 / count - 1 / residual.size), 1 / count)
    tests |= omitted_structure.build_projection_tests(
        clipped, variance, factors, offsets, parameter_count, observed
    )
    tests["omitted_component"] = omitted_structure.build_component_test(
        weight / jnp.sqrt(variance), residual.shape, parameter_count, sample_df
    )
    tests |= checks.tests
    tests["pooled_correlation"] = noise_tests.build_pooled_correlation_test(checks, model)
    tests["leverage_variance"] = noise_tests.build_leverage_test(model, profile)
    leftover = omitted_structure.sweep_rank_one(residual, vectors, observed)[1][0]
    # Above order 2, noise can give a rank-one weight above a singular value that is well estimated.
    is_in_range = leftover < (sum(map(math.sqrt, residual.shape)) if residual.ndim > 2 else 0)
    is_rejected = jnp.stack([test.rejected for test in tests.values()]).any()
    leftover *= scale / jnp.where(is_in_range & ~is_rejected, 1.2, 1)
    tests = disable_tests(tests, is_noise)
    return ResidualDiagnostics(leftover, jnp.where(is_noise, kurtosis, 3), checks, tests, is_noise)


def _remove_fits(
    tensors: Array, fit_tangent: Callable[[Array], Array], observed: Array | None
) -> Array:
    """Subtract each tensor's fit, unless a singular model, which has its own check, inflates it."""
    fits = lax.stop_gradient(jax.vmap(fit_tangent)(tensors))
    remainders = tensors - (fits if observed is None else observed * fits)
    changes = jnp.sum(remainders**2 - tensors**2, tuple(range(1, tensors.ndim)), keepdims=True)
    return jnp.where(changes <= 0, remainders, tensors)


def as_canonical_tucker(model: Tucker | CP) -> Tucker:
    """Return a canonical Tucker model as it is, and the spans of a CP model's vectors."""
    if isinstance(model, Tucker):
        return model
    bases, coordinates = split_spans(model.factors)
    return canonicalize_tucker(Tucker(CP(model.weights, coordinates).to_tensor(), bases))
