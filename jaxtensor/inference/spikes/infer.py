"""Inference for the weights and correlations of symmetric spikes."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtensor.core.data.packed_symmetric import as_symmetric, pack, require_symmetric
from jaxtensor.core.data.symmetry import as_symmetric_model, count_distinct_entries, count_noise_df
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.iterate import get_default_tolerance
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.scaling import compute_scale, estimate_sigma
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.validation.labels import align_labels
from jaxtensor.estimators.symmetric.derivative import symmetrize_tangent
from jaxtensor.estimators.symmetric.solvers import Point, compute_kkt_residual
from jaxtensor.inference.common.arguments import as_check_residual, require_sigma, resolve_tensor
from jaxtensor.inference.common.assumptions import AssumptionTests, build_sigma_tests, disable_tests
from jaxtensor.inference.common.calibration import floor_sigma, is_exact
from jaxtensor.inference.common.checks import compute_rounding_ratio
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.spikes.diagnostics import (
    VARIANCE_TOLERANCE,
    SpikeChecks,
    build_spike_tests,
)
from jaxtensor.inference.spikes.result import SpikeInference
from jaxtensor.spiked.correction import Correction, invert
from jaxtensor.spiked.equations import Theory, Truth, as_theory, expand_triangle, solve_dyson


def infer_spikes(
    fit: Any,
    tensor: Any = None,
    *,
    method: str = "calibrated",
    check_residual: bool = True,
    sigma: ArrayLike | None = None,
) -> SpikeInference:
    """Correct a symmetric fit's weights and correlations for the bias that noise gives them.

    The model is a sum of exactly `rank` spikes plus symmetric Gaussian noise, in any units.

    Parameters
    ----------
    fit : Fit or CP
        A `Fit` from `symmetric_cp`, or a bare symmetric `CP` model.
    tensor : array_like of shape (N, ..., N) or PackedSymmetric, optional
        The data, as for `infer_tucker`. The default is the tensor that a `Fit` refers to.
    method : {"calibrated", "asymptotic"}
        "calibrated", or "asymptotic" for the published equations of Qi and Decurninge. The
        standard errors are not in the paper, and use the calibrated formula either way.
    check_residual : bool
        As for `infer_tucker`.
    sigma : float, optional
        The noise level, if it is known.

    Returns
    -------
    SpikeInference
        The corrected estimates and their checks.
    """
    require_sigma(sigma)
    own_fit = fit if isinstance(fit, Fit) else None
    check_residual = as_check_residual(check_residual, fit)
    if tensor is not None:
        tensor = as_symmetric(align_labels(tensor, fit, "tensor"))
    elif own_fit is None:
        raise TypeError("a bare model needs its data: infer_spikes(model, tensor).")
    weights, vectors, order = as_symmetric_model(fit, None if tensor is None else tensor.shape)
    if tensor is None:
        tensor = resolve_tensor(fit, None, None, check_residual)
        tensor = None if tensor is None else as_symmetric(tensor)
    plain_fit, theory = own_fit and own_fit.drop_labels(), as_theory(order, method)
    inference, asymmetry = _infer(
        plain_fit, weights, vectors, tensor, sigma, theory, check_residual
    )
    if tensor is not None:
        require_symmetric(tensor, asymmetry)
    return inference


@jit(static_argnames=("theory", "check_residual"))
def _infer(
    fit: Any,
    weights: Array,
    vectors: Array,
    tensor: Any,
    known_sigma: ArrayLike | None,
    theory: Theory,
    check_residual: bool,
) -> tuple[SpikeInference, Array]:
    (dimension, rank), order = vectors.shape, theory.order
    if tensor is None:
        residual_norm, kkt_residual, asymmetry = fit.residual_norm, fit.info.residual, jnp.zeros(())
    else:
        weights, vectors = weights.astype(tensor.dtype), vectors.astype(tensor.dtype)
        packed, asymmetry = pack(symmetrize_tangent(tensor))
        residual_norm = packed.compute_residual_norm(weights, vectors)
        point = Point(weights, vectors, packed.compute_mttkrp(vectors))
        kkt_residual = compute_kkt_residual(point, order)

    dtype, df = weights.dtype, count_noise_df(dimension, order, rank)
    sigma = estimate_sigma(residual_norm, df)
    has_tests = check_residual and tensor is not None and df > 0
    tests = build_spike_tests(packed, weights, vectors, sigma) if has_tests else AssumptionTests()
    sigma = sigma if known_sigma is None else jnp.asarray(known_sigma, dtype)
    # The derivative of a quotient squares the divisor, so that is first brought into range.
    scale = lax.stop_gradient(compute_scale(weights))
    signal_norm = jnp.linalg.norm(weights / scale) * scale
    count = count_distinct_entries(dimension, order)
    tests = disable_tests(tests, ~is_exact(estimate_sigma(residual_norm, df), signal_norm, count))
    floored_sigma = floor_sigma(sigma, lax.stop_gradient(signal_norm), count)
    # The precision of the fit and of the equations acts like noise too.
    precision = max(100 * float(jnp.finfo(weights.dtype).eps), 1e-7)
    unit = jnp.maximum(floored_sigma * math.sqrt(dimension), precision * scale)
    strengths = (weights / scale) / (unit / scale)
    overlaps = matmul(vectors.T, vectors)
    solve = functools.partial(correct_spikes, dimension=dimension, theory=theory)
    correction, is_informative = call_in_float64(solve, strengths, overlaps)

    if known_sigma is not None:
        tests |= build_sigma_tests(residual_norm, sigma, df, 3.0, VARIANCE_TOLERANCE)
    checks = SpikeChecks.evaluate(
        tests=tests,
        rounding_ratio=compute_rounding_ratio(signal_norm / scale, floored_sigma / scale),
        needs_data=check_residual and tensor is None,
        has_data=check_residual and tensor is not None,
        is_rank_one=rank == 1,
        finite=jnp.isfinite(residual_norm + asymmetry),
        noise_measurable=jnp.asarray(df > 0 or known_sigma is not None),
        converged=(kkt_residual <= get_default_tolerance(jnp.float32))
        & (asymmetry <= 1)
        & (fit is None or fit.info.converged),
        informative=is_informative,
        solvable=correction.exists,
    )
    # At a very high signal, the KKT residual matters as much as the noise.
    variance = 1 / dimension + jnp.sum(jnp.square(lax.stop_gradient(kkt_residual) * strengths))
    errors = jnp.sqrt(jnp.diag(correction.covariance) * variance).astype(dtype)

    # The published equations are reported wherever they have a solution.
    is_usable = checks.finite & checks.noise_measurable & checks.converged
    claim = is_usable & is_informative & checks.solvable if theory.published else checks.passed

    def mask_unclaimed(value: Array, fill_value: float = math.nan) -> Array:
        return jnp.where(claim, value.astype(dtype), fill_value)

    weight_errors = mask_unclaimed(errors[:rank] * unit, math.inf)
    correlation_errors = mask_unclaimed(expand_triangle(errors[rank:], rank, 1), math.inf)
    inference = SpikeInference(
        weights=Estimate(mask_unclaimed(correction.weights * unit), weight_errors),
        correlations=Estimate(mask_unclaimed(correction.correlations), correlation_errors),
        alignments=mask_unclaimed(correction.alignments),
        sigma=sigma,
        unit=unit,
        fitted=Truth(weights, overlaps),
        checks=checks,
        theory=theory,
    )
    return inference, asymmetry


def correct_spikes(
    weights: Array, overlaps: Array, dimension: int, theory: Theory
) -> tuple[Correction, Array]:
    """Return the correction, and whether `weights`, in noise units, are informative."""
    # Fits to pure noise end just beyond the edge of the noise spectrum.
    required_margin = 1 + 0.02 * (theory.order - 2) + 1.5 * dimension ** (-2 / 3)
    correction = invert(weights, overlaps, theory)
    exists = correction.exists & jnp.all(jnp.diag(correction.covariance) > 0)
    is_informative = solve_dyson(weights / required_margin, overlaps, theory)[1]
    return correction._replace(exists=exists), is_informative
