"""The checks of symmetric spikes, and the tests of symmetric Gaussian noise on their residual."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.data.packed_symmetric import PackedSymmetric, compute_packed_powers
from jaxtensor.core.data.symmetry import count_distinct_entries, count_noise_df, take_in_bounds
from jaxtensor.core.kernels import (
    compute_gram,
    compute_inner_products,
    contract_mode,
    expand_first_mode,
    matmul,
)
from jaxtensor.core.linalg.contract import contract_modes
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.inference.common.assumptions import AssumptionTest, AssumptionTests
from jaxtensor.inference.common.checks import Checks, Failure
from jaxtensor.inference.residuals import noise_tests
from jaxtensor.inference.residuals.moments import NoiseProfile, clip_residual
from jaxtensor.inference.residuals.noise_tests import compute_dependence
from jaxtensor.inference.residuals.omitted_structure import (
    RAISE_RANK,
    compute_variance_limit,
    find_top_eigenvector,
)

_UNINFORMATIVE = "The fit is uninformative: its weakest spike could be noise. {advice}."
_UNSOLVABLE = "No true spikes would give this fit. Refit with n_restarts, or at another rank."
# The intervals of a spike tolerate this relative increase of the noise variance.
VARIANCE_TOLERANCE = 0.25
# Enough to detect every departure that exceeds that tolerance.
_SAMPLED_ENTRIES, _MIN_SAMPLED_FIBRES = 1 << 14, 256
# In units of sigma sqrt(N). Fits to pure noise reach about 1.7.
_MAX_WEAK_WEIGHT = 2.5
_NOISE_REMEDY = "Raise the rank, or rescale the tensor: this inference needs noise of one variance."


@pytree_dataclass
class SpikeChecks(Checks):
    """The checks of an inference for symmetric spikes.

    Attributes
    ----------
    informative
        Whether the weakest spike is separated from the edge of the noise spectrum.
    solvable
        Whether the alignment equations have a valid solution.
    """

    informative: Array
    solvable: Array

    def _list_failures(self) -> Iterator[Failure]:
        yield ~self.informative, _UNINFORMATIVE
        yield self.informative & ~self.solvable, _UNSOLVABLE


def build_spike_tests(
    tensor: PackedSymmetric, weights: Array, vectors: Array, sigma: Array
) -> AssumptionTests:
    """Return the tests of the residual, for unit `vectors` and the estimated `sigma`."""
    tensor, weights, vectors, sigma = lax.stop_gradient((tensor, weights, vectors, sigma))
    basis, unit = orthonormalize(vectors), compute_scale(sigma)
    powers = compute_packed_powers(vectors, tensor.order)
    spikes = (vectors * weights).T
    # The residual with its last mode contracted: one pass over the tensor serves two tests.
    contracted = matmul(tensor.rows, basis) - expand_first_mode(powers.T, matmul(spikes, basis))
    contracted = tensor.unpack_rows(contracted / unit)
    tests = AssumptionTests(
        omitted_component=_build_omitted_spike_test(contracted, basis, vectors),
        mode_rank=_build_span_test(contracted, basis),
    )

    fibre_count = len(tensor.rows)
    sample_count = min(max(_SAMPLED_ENTRIES // len(vectors), _MIN_SAMPLED_FIBRES), fibre_count)
    indices = np.sort(np.random.default_rng(0).choice(fibre_count, sample_count, replace=False))
    fitted_rows = expand_first_mode(take_in_bounds(powers.T, indices), spikes)
    rows = take_in_bounds(tensor.rows, indices) - fitted_rows
    checks = _check_fibres(rows.T / unit, basis, VARIANCE_TOLERANCE / tensor.order)
    # Near the noise edge, even slightly unequal variances can pass for a spike.
    is_weak = jnp.min(jnp.abs(weights)) / unit < _MAX_WEAK_WEIGHT * math.sqrt(len(vectors))
    is_significant = checks.variance_pvalue < noise_tests.REJECTION_LEVEL
    variance_test = checks.tests["slice_variances"]
    limit = jnp.where(is_weak & is_significant, 1, variance_test.limit)
    checks.tests["slice_variances"] = dataclasses.replace(variance_test, limit=limit)
    for name, test in checks.tests.items():
        tests[name] = dataclasses.replace(test, remedy=_NOISE_REMEDY)
    return tests


def _check_fibres(fibres: Array, basis: Array, tolerance: float) -> noise_tests.ResidualChecks:
    """Distinct fibres share few entries, so the tests of an iid matrix apply."""
    fibres /= jnp.sqrt(compute_scale(jnp.mean(fibres**2)))
    variances, count = jnp.mean(fibres**2, axis=1), jnp.asarray(fibres.shape[1], fibres.dtype)
    profile = NoiseProfile([variances], [jnp.full_like(variances, count)], jnp.mean(fibres**4))
    statistics = compute_dependence(clip_residual(fibres), basis, tolerance)
    return noise_tests.build_residual_checks([statistics], profile, jnp.ones(1))


def _build_span_test(contracted: Array, basis: Array) -> AssumptionTest:
    """Test the variance of the residual projected on the spikes' span in all modes but one."""
    (dimension, rank), order = basis.shape, contracted.ndim
    contracted = contract_modes(contracted, dict.fromkeys(range(1, order - 1), basis))
    inside = jnp.sum(contract_mode(contracted, basis, 0) ** 2)
    # The part outside the span occurs once in each mode.
    squared_norm = inside + order * (jnp.sum(contracted**2) - inside)
    projected_df = count_noise_df(rank, order, rank)
    projected_df += (dimension - rank) * (count_distinct_entries(rank, order - 1) - rank)
    df = count_noise_df(dimension, order, rank)
    limit = compute_variance_limit(projected_df, df, rank * dimension)
    ratio = squared_norm[None] / max(projected_df, 1)
    description = "The variance ratio of the residual projected on the spikes"
    return AssumptionTest(ratio, jnp.full_like(ratio, limit), description, RAISE_RANK)


def _build_omitted_spike_test(contracted: Array, basis: Array, vectors: Array) -> AssumptionTest:
    """An omitted spike biases the estimates only if it correlates with a fitted one.

    The residual contracted with that vector is then a Wigner matrix with an outlier.
    """
    dimension, order = len(vectors), contracted.ndim
    matrices = contract_mode(contracted, compute_inner_products(basis, vectors), order - 1)
    for _ in range(order - 3):
        matrices = jnp.sum(matrices * vectors, axis=-2)

    def compute_spectral_norm(matrix: Array) -> Array:
        return jnp.linalg.norm(matmul(matrix, find_top_eigenvector(compute_gram(matrix))))

    norms = jax.vmap(compute_spectral_norm, 2)(matrices)
    edge = 2 * math.sqrt(dimension / order / (order - 1))
    limit = jnp.full(1, 1 + 1.5 * dimension ** (-2 / 3), norms.dtype)
    description = "The top eigenvalue of the residual along a spike, over the edge of the noise,"
    return AssumptionTest(jnp.max(norms)[None] / edge, limit, description, RAISE_RANK)
