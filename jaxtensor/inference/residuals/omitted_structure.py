"""Tests for signal that a fit left in its residual: offsets, and further components.

Each takes a residual from `clip_residual`. The formulas are in docs/checks.md.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.kernels import compute_gram, contract_mode, matmul
from jaxtensor.core.linalg.contract import contract_modes, project, unfold, unfold_or_transpose
from jaxtensor.core.linalg.orthogonal import build_generic_basis
from jaxtensor.core.linalg.scaling import add_diagonal, compute_scale, normalize_columns
from jaxtensor.inference.common.assumptions import (
    HARMLESS_BIAS_SHARE,
    TEST_SIZE,
    AssumptionTest,
    AssumptionTests,
)
from jaxtensor.inference.residuals.moments import sum_squares

_POWER_STEPS, _REFINEMENT_SWEEPS = 32, 2
_CENTRE_REMEDY = "Centre the tensor{}, or raise the rank."
RAISE_RANK = "Raise the rank; if that does not help, the noise is not iid."


def find_strongest_component(tensor: Array) -> tuple[list[Array], Array]:
    """Return the unit vectors and the weight of a rank-one fit: a lower bound on the best one.

    The spectral start finds a weight above about N^(1/4) noise standard deviations, for N entries.
    """
    vectors, remainder = {}, tensor
    # A Gram matrix costs in proportion to its dimension, and the first mode's is fastest.
    costs = [size * (1 + (mode > 0)) for mode, size in enumerate(tensor.shape)]
    *leading_modes, last_mode = np.argsort(costs).tolist()
    for mode in leading_modes:
        gram = compute_gram(*unfold_or_transpose(remainder, mode))
        vectors[mode] = find_top_eigenvector(gram)
        remainder = contract_mode(remainder, vectors[mode], mode)
    vectors[last_mode] = normalize_columns(unfold(remainder, last_mode))[0]

    start = [vectors[mode] for mode in range(tensor.ndim)]
    refined, weights = lax.scan(
        lambda vectors, _: sweep_rank_one(tensor, vectors), start, length=_REFINEMENT_SWEEPS
    )
    return refined, weights[-1]


def measure_leftover(residual: Array) -> Array:
    """Return the weight of the strongest component found in a residual of any scale."""
    residual = lax.stop_gradient(residual)
    return compute_scale(residual) * find_strongest_component(residual / compute_scale(residual))[1]


def sweep_rank_one(tensor: Array, vectors: Sequence[Array]) -> tuple[list[Array], Array]:
    """Return the vectors and the weight after one sweep of power iteration."""
    vectors = list(vectors)
    for mode in range(tensor.ndim):
        vectors[mode], weight = normalize_columns(unfold(project(tensor, vectors, mode), mode))
    return vectors, weight[0]


def find_top_eigenvector(gram: Array) -> Array:
    """Return the top eigenvector as a column. It is accurate once it separates from the others."""
    gram /= compute_scale(gram)
    # Noise gives eigenvalues close to their mean, which would slow the iteration.
    mean = jnp.trace(gram) / len(gram)
    eigenvalue_std = jnp.sqrt(jnp.sum(add_diagonal(gram, -mean) ** 2) / len(gram))
    shifted = add_diagonal(gram, -jnp.maximum(mean - 1.5 * eigenvalue_std, 0))
    start = build_generic_basis(len(gram), 1, gram.dtype)
    return lax.fori_loop(
        0, _POWER_STEPS, lambda _, v: normalize_columns(matmul(shifted, v))[0], start
    )


def build_component_test(
    weight: Array, shape: Sequence[int], parameter_count: int, sample_df: float = math.inf
) -> AssumptionTest:
    """Compare an omitted component's weight, in units of sigma, with the largest in noise.

    In a regression, `sample_df` residual degrees of freedom bound the squared weight.
    """
    roots = [math.sqrt(size - 1) for size in shape if size > 1]
    # Fitted to the 99.9% quantiles of simulated noise.
    limit = sum(roots) + 1.1 - 0.7 * max(len(roots) - 2, 0)
    limit /= math.sqrt(1 + 0.6 * limit**2 / sample_df)
    limit = max(limit, math.sqrt(HARMLESS_BIAS_SHARE * parameter_count))
    description = "The weight of a component left in the residual, in units of sigma,"
    return AssumptionTest(weight[None], jnp.full(1, limit, weight.dtype), description, RAISE_RANK)


def build_projection_tests(
    residual: Array, factors: Sequence[Array], offsets: Sequence[Array], parameter_count: int
) -> AssumptionTests:
    """Compare the variance of projections of the residual with its overall variance.

    `offsets` holds, for each mode, the unit column along which a constant offset lies.
    """
    shape, modes = residual.shape, range(residual.ndim)
    df = max(residual.size - parameter_count, 1)
    variance = compute_scale(sum_squares(residual)) / df
    bases = [jnp.hstack(pair) for pair in zip(factors, offsets, strict=True)]
    first_products = [contract_mode(residual, bases[mode], mode) for mode in modes]

    def compare_variance(contracted: Sequence[int], is_offset: bool) -> tuple[Array, float]:
        first, *others = contracted
        projected = contract_modes(first_products[first], {j: bases[j] for j in others})
        columns = slice(-1, None) if is_offset else slice(-1)
        projected = projected[tuple(columns if j in contracted else slice(None) for j in modes)]
        projected_df = projected.size
        if not is_offset:
            # The fit removed all of its parameters but those of the contracted factors.
            ranks = [(shape[mode], factors[mode].shape[1]) for mode in contracted]
            projected_df -= parameter_count - sum(rank * (size - rank) for size, rank in ranks)
        ratio = jnp.sum(projected**2) / (max(projected_df, 1) * variance)
        return ratio, compute_variance_limit(projected_df, df, parameter_count)

    def build_test(mode_sets: list, is_offset: bool, subject: str, remedy: str) -> AssumptionTest:
        compare = functools.partial(compare_variance, is_offset=is_offset)
        ratios, limits = zip(*map(compare, mode_sets), strict=True)
        description = f"The variance ratio of {subject}"
        return AssumptionTest(
            jnp.stack(ratios), jnp.array(limits, variance.dtype), description, remedy
        )

    single, others = [[j] for j in modes], [[k for k in modes if k != j] for j in modes]
    tests = AssumptionTests(
        mean=build_test([list(modes)], True, "the residual's mean", _CENTRE_REMEDY.format("")),
        slice_means=build_test(
            others,
            True,
            "the residual's slice means",
            _CENTRE_REMEDY.format("'s slices in that mode"),
        ),
        mode_rank=build_test(
            others, False, "the residual projected on all other factors", RAISE_RANK
        ),
    )
    if residual.ndim > 2:
        tests["fibre_means"] = build_test(
            single, True, "the residual's fibre means", _CENTRE_REMEDY.format(" across that mode")
        )
        tests["factor_variance"] = build_test(
            single, False, "the residual projected on one factor", RAISE_RANK
        )
    return tests


def compute_variance_limit(projected_df: int, df: int, parameter_count: int) -> float:
    """Return the variance ratio above which a projection is both significant and harmful."""
    from scipy.special import betainccinv

    if not 0 < projected_df < df:
        return math.inf
    share = betainccinv(projected_df / 2, (df - projected_df) / 2, TEST_SIZE)
    return max(share * df / projected_df, 1 + HARMLESS_BIAS_SHARE * parameter_count / projected_df)
