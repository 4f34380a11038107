"""All tests of iid noise about a Tucker or CP model, on one residual."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.linalg.gauss_newton import split_spans
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.inference.common.assumptions import AssumptionTests, disable_tests
from jaxtensor.inference.common.calibration import is_exact
from jaxtensor.inference.residuals import noise_tests, omitted_structure
from jaxtensor.inference.residuals.moments import (
    NoiseProfile,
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
    profile: NoiseProfile | None = None,
) -> ResidualDiagnostics:
    """Test the result of `standardize_residual`, for data divided by any slice `scales`.

    `model` is canonical: for a CP fit, it holds the spans of the vectors. If some entries of
    `residual` are imputed, `profile` is that of the others.
    """
    profile = profile or compute_noise_profile(residual, model, parameter_count)
    kurtosis, scale = profile.kurtosis, compute_scale(residual_norm) / math.sqrt(residual.size)
    residual, scale, profile, scales = lax.stop_gradient((residual, scale, profile, scales))
    model = lax.stop_gradient(Tucker(model.core / scale, model.factors))
    clipped = clip_residual(residual)
    is_noise = (residual_norm > 0) & ~is_exact(1, jnp.linalg.norm(model.core), residual.size)
    checks = noise_tests.check_residual(residual, clipped, model, profile, is_noise)

    factors = model.factors
    scales = scales or [jnp.ones_like(factor[:, 0]) for factor in factors]
    offsets = [normalize_columns(1 / vector[:, None])[0] for vector in scales]
    vectors, weight = omitted_structure.find_strongest_component(clipped)
    variance = compute_scale(sum_squares(clipped)) / max(residual.size - parameter_count, 1)
    tests = omitted_structure.build_projection_tests(clipped, factors, offsets, parameter_count)
    tests["omitted_component"] = omitted_structure.build_component_test(
        weight / jnp.sqrt(variance), residual.shape, parameter_count
    )
    tests |= checks.tests
    tests["pooled_correlation"] = noise_tests.build_pooled_correlation_test(checks, model)
    tests["leverage_variance"] = noise_tests.build_leverage_test(model, profile)
    leftover = omitted_structure.sweep_rank_one(residual, vectors)[1]
    # Above order 2, noise can give a rank-one weight above a singular value that is well estimated.
    is_in_range = leftover < (sum(map(math.sqrt, residual.shape)) if residual.ndim > 2 else 0)
    is_rejected = jnp.stack([test.rejected for test in tests.values()]).any()
    leftover *= scale / jnp.where(is_in_range & ~is_rejected, 1.2, 1)
    tests = disable_tests(tests, is_noise)
    return ResidualDiagnostics(leftover, jnp.where(is_noise, kurtosis, 3), checks, tests, is_noise)


def as_canonical_tucker(model: Tucker | CP) -> Tucker:
    """Return a canonical Tucker model as it is, and the spans of a CP model's vectors."""
    if isinstance(model, Tucker):
        return model
    bases, coordinates = split_spans(model.factors)
    return canonicalize_tucker(Tucker(CP(model.weights, coordinates).to_tensor(), bases))
