"""Tests for signal that a fit left in its residual: offsets, and further components.

Each takes a residual from `clip_residual`. The formulas are in docs/checks.md.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.kernels import compute_gram, contract_mode, matmul
from jaxtensor.core.linalg.contract import compute_mttkrp, unfold, unfold_or_transpose
from jaxtensor.core.linalg.orthogonal import build_generic_basis
from jaxtensor.core.linalg.scaling import (
    add_diagonal,
    compute_scale,
    get_diagonal,
    normalize_columns,
)
from jaxtensor.inference.common.assumptions import (
    HARMLESS_BIAS_SHARE,
    TEST_SIZE,
    AssumptionTest,
    AssumptionTests,
)

_POWER_STEPS, _REFINEMENT_SWEEPS = 32, 2
# Random starts find a weaker component than the spectral one, but only in a small tensor.
_MAX_STARTS, _SEARCH_SWEEPS, _MAX_SEARCH_ENTRIES = 32, 8, 1 << 17
# The ridge of a masked sweep, over the information of an average slice.
_SWEEP_RIDGE = 0.3
_CENTRE_REMEDY = "Centre the tensor{}, or raise the rank."
RAISE_RANK = "Raise the rank; if that does not help, the noise is not iid."


def find_strongest_component(
    tensor: Array, observed: Array | None = None, max_starts: int = _MAX_STARTS
) -> tuple[list[Array], Array]:
    """Return the vectors of a rough rank-one fit, and the largest weight that any start reached.

    That weight is a lower bound on the best one. The rough fit has the spectral start, which finds
    a weight above about N^(1/4) noise standard deviations, for N entries.
    """
    starts = _compute_spectral_start(tensor, observed is not None)
    random_count = min(_MAX_SEARCH_ENTRIES // tensor.size, max_starts) - 1
    if random_count > 0:
        rng = np.random.default_rng(0)
        draws = [rng.standard_normal((size, random_count)) for size in tensor.shape]
        draws = [(draw / np.linalg.norm(draw, axis=0)).astype(tensor.dtype) for draw in draws]
        starts = [jnp.hstack(pair) for pair in zip(starts, draws, strict=True)]

    def run_sweep(vectors: list[Array], _: None) -> tuple[list[Array], tuple]:
        vectors, weights = sweep_rank_one(tensor, vectors, observed)
        return vectors, ([columns[:, :1] for columns in vectors], weights)

    sweep_count = _SEARCH_SWEEPS if random_count > 0 else _REFINEMENT_SWEEPS
    iterates, weights = lax.scan(run_sweep, starts, length=sweep_count)[1]
    return [vectors[_REFINEMENT_SWEEPS - 1] for vectors in iterates], jnp.max(weights)


def _compute_spectral_start(tensor: Array, is_masked: bool) -> list[Array]:
    vectors, remainder = {}, tensor
    # A Gram matrix costs in proportion to its dimension, and the first mode's is fastest.
    costs = [size * (1 + (mode > 0)) for mode, size in enumerate(tensor.shape)]
    *leading_modes, last_mode = np.argsort(costs).tolist()
    for mode in leading_modes:
        gram = compute_gram(*unfold_or_transpose(remainder, mode))
        if is_masked:
            # The diagonal mostly counts each slice's observed entries.
            gram = add_diagonal(gram, jnp.mean(get_diagonal(gram)) - get_diagonal(gram))
        vectors[mode] = find_top_eigenvector(gram)
        remainder = contract_mode(remainder, vectors[mode], mode)
    vectors[last_mode] = normalize_columns(unfold(remainder, last_mode))[0]
    return [vectors[mode] for mode in range(tensor.ndim)]


def measure_leftover(residual: Array) -> Array:
    """Return the weight of the strongest component found in a residual of any scale."""
    residual = lax.stop_gradient(residual)
    scale = compute_scale(residual)
    return scale * find_strongest_component(residual / scale, max_starts=1)[1]


def sweep_rank_one(
    tensor: Array, vectors: Sequence[Array], observed: Array | None = None
) -> tuple[list[Array], Array]:
    """Return the vectors and the weights after one sweep of a rank-one fit from each column.

    With a mask, a weight is the norm of the component's observed entries.
    """
    vectors = list(vectors)
    for mode in range(tensor.ndim):
        products = compute_mttkrp(tensor, vectors, mode)
        if observed is None:
            vectors[mode], weights = normalize_columns(products)
            continue
        information = compute_mttkrp(observed, [columns**2 for columns in vectors], mode)
        ridge = _SWEEP_RIDGE * jnp.mean(information, axis=0) + jnp.finfo(tensor.dtype).eps
        vectors[mode] = normalize_columns(products / (information + ridge))[0]
    if observed is not None:
        norms = jnp.sqrt(jnp.sum(information * vectors[-1] ** 2, axis=0))
        weights = jnp.sum(products * vectors[-1], axis=0) / jnp.where(norms == 0, 1, norms)
    return vectors, weights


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
    weight: Array, shape: Sequence[int], parameter_count: int, sample_df: Any = math.inf
) -> AssumptionTest:
    """Compare an omitted component's weight, in units of sigma, with the largest in noise.

    With fewer observations than entries, `sample_df` degrees of freedom bound the squared weight.
    """
    roots = [math.sqrt(size - 1) for size in shape if size > 1]
    # Fitted to the 99.8% quantiles of simulated noise.
    limit = sum(roots) + 0.35 + 4 / max(sum(roots), 5) - 0.68 * max(len(roots) - 2, 0)
    limit /= (1 + 0.6 * limit**2 / sample_df) ** 0.5
    limits = jnp.full(1, limit, weight.dtype).clip(math.sqrt(HARMLESS_BIAS_SHARE * parameter_count))
    description = "The weight of a component left in the residual, in units of sigma,"
    return AssumptionTest(weight[None], limits, description, RAISE_RANK)


def build_projection_tests(
    residual: Array,
    variance: Array,
    factors: Sequence[Array],
    offsets: Sequence[Array],
    parameter_count: int,
    observed: Array | None = None,
) -> AssumptionTests:
    """Compare the variance of projections of the residual with its overall `variance`.

    `offsets` holds, for each mode, the unit column along which a constant offset lies.
    """
    shape, modes = residual.shape, range(residual.ndim)
    df = max(residual.size - parameter_count, 1)
    project_residual = _prepare_projections(residual, factors, offsets)
    if observed is not None:
        leverages = [jnp.mean(factor**2, axis=1, keepdims=True) for factor in factors]
        project_mask = _prepare_projections(observed, leverages, [v**2 for v in offsets])
        concentrations = [
            factor.shape[1] * jnp.sum(leverage**2)
            for factor, leverage in zip(factors, leverages, strict=True)
        ]

    def compare_variance(contracted: tuple[int, ...], is_offset: bool) -> tuple[Array, Any]:
        projected = project_residual(contracted, is_offset)
        projected_df = projected.size
        if not is_offset:
            # The fit removed all of its parameters but those of the contracted factors.
            ranks = [(shape[mode], factors[mode].shape[1]) for mode in contracted]
            projected_df -= parameter_count - sum(rank * (size - rank) for size, rank in ranks)
        squares = projected**2 / (max(projected_df, 1) * variance)
        limit: Any = compute_variance_limit(projected_df, df, parameter_count)
        if observed is None:
            return jnp.sum(squares), limit
        # A slice's variance is in proportion to its observed share of the leverage.
        shares = project_mask(contracted, is_offset)
        is_empty, inverses = shares == 0, 1 / jnp.where(shares == 0, 1, shares)
        if not is_offset:
            # Few observed entries correlate a slice's coordinates, so their squares vary more.
            excess = (inverses - 1) * math.prod(concentrations[mode] for mode in contracted)
            inflation = jnp.mean(jnp.minimum(1 + excess, projected.size // shares.size))
            limit = 1 + (limit - 1) * jnp.sqrt(inflation)
        return jnp.sum(squares * inverses) + jnp.mean(is_empty, dtype=shares.dtype), limit

    def build_test(mode_sets: list, is_offset: bool, subject: str, remedy: str) -> AssumptionTest:
        compare = functools.partial(compare_variance, is_offset=is_offset)
        ratios, limits = zip(*map(compare, mode_sets), strict=True)
        description = f"The variance ratio of {subject}"
        return AssumptionTest(
            jnp.stack(ratios), jnp.array(limits, variance.dtype), description, remedy
        )

    single, others = [(j,) for j in modes], [(*modes[:j], *modes[j + 1 :]) for j in modes]
    tests = AssumptionTests(
        mean=build_test([tuple(modes)], True, "the residual's mean", _CENTRE_REMEDY.format("")),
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


def _prepare_projections(
    tensor: Array, factors: Sequence[Array], offsets: Sequence[Array]
) -> Callable[[tuple[int, ...], bool], Array]:
    """Return a function that contracts the given modes with their offsets, or else factors."""
    bases = [jnp.hstack(pair) for pair in zip(factors, offsets, strict=True)]
    products: dict[tuple[int, ...], Array] = {(): tensor}

    def project(modes: tuple[int, ...], is_offset: bool) -> Array:
        for count, mode in enumerate(modes):
            if modes[: count + 1] not in products:
                product = contract_mode(products[modes[:count]], bases[mode], mode)
                products[modes[: count + 1]] = product
        columns = slice(-1, None) if is_offset else slice(-1)
        index = tuple(columns if mode in modes else slice(None) for mode in range(tensor.ndim))
        return products[modes][index]

    return project


def compute_variance_limit(projected_df: int, df: int, parameter_count: int) -> float:
    """Return the variance ratio above which a projection is both significant and harmful."""
    from scipy.special import betainccinv

    if not 0 < projected_df < df:
        return math.inf
    share = betainccinv(projected_df / 2, (df - projected_df) / 2, TEST_SIZE)
    return max(share * df / projected_df, 1 + HARMLESS_BIAS_SHARE * parameter_count / projected_df)
