"""The variance of linear functions of a fitted Tucker tensor, in units of the noise variance.

The estimate's error is its core's error, plus one term for each factor's error and, at second
order, one for each pair. The curvature is half the second derivative along the gradient, in errors
of unit variance. `roots` are from `compute_error_roots`; the core is in noise units.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_gram, contract_mode, matmul, mode_product
from jaxtensor.core.linalg.contract import contract_modes, unfold
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.inference.common.calibration import compute_strengths, reshape_for_mode

# The weight of the second-order terms. At 1, some entries of a rank-one tensor have 89% coverage.
_PAIR_WEIGHT = 2.0
# The shift of an interval for a product is z^2 times its curvature; this z is that of 95%.
_SKEW_QUANTILE = 1.96
_MAX_SKEW = 0.65

# The floor on the squared cosine of a fitted and a true column, in the shrinkage correction.
MIN_SQUARED_COSINE = 0.25


def correct_shrinkage(
    products: Array, variances: Array, distances: Array, df: Array | float
) -> tuple[Array, Array]:
    """Return the estimates and variances of linear forms of true columns, from the fitted ones'.

    A fitted column has unit norm, so its error shrinks it. That error's squared norm has the mean
    `distances`, and `df` chi-square degrees of freedom.
    """
    squared_cosines = jnp.maximum(1 - distances, MIN_SQUARED_COSINE)
    values = products / jnp.sqrt(squared_cosines)
    shrinkage = (values * distances / squared_cosines) ** 2 / (2 * jnp.maximum(df, 1))
    return values, variances / squared_cosines + shrinkage


def compute_entry_variances(
    model: Tucker, roots: Sequence[Array]
) -> tuple[Array, Array, Array | None]:
    """Return all entries' first- and second-order variances, and curvatures over their values.

    The arrays broadcast, and the factors may be any rows of orthonormal ones. The curvature counts
    only pairs that hold a mode of rank one, if any: the others' is small, and slow to compute.
    """
    core, factors = model
    modes = range(core.ndim)
    leverages = _compute_row_leverages(factors)

    def compute_term(perturbed_modes: tuple[int, ...]) -> Array:
        projected = core
        for j in sorted(modes, key=lambda j: j not in perturbed_modes):
            projected = mode_product(projected, roots[j] if j in perturbed_modes else factors[j], j)
        squares = jnp.sum(projected**2, axis=perturbed_modes, keepdims=True)
        complements = [jnp.maximum(1 - leverages[j], 0) for j in perturbed_modes]
        return functools.reduce(jnp.multiply, complements, squares)

    first = sum(
        (compute_term((j,)) for j in modes), start=functools.reduce(jnp.multiply, leverages)
    )
    pairs = {pair: compute_term(pair) for pair in itertools.combinations(modes, 2)}
    rank_one_terms = [pairs[j, k] for j, k in pairs if 1 in (core.shape[j], core.shape[k])]
    second = _PAIR_WEIGHT * functools.reduce(jnp.add, pairs.values())
    return first, second, functools.reduce(jnp.add, rank_one_terms) if rank_one_terms else None


def compute_fibre_leverages(model: Tucker, mode: int) -> Array:
    """Return the squared right singular vectors of an unfolding, indexed along `mode`."""
    core = model.core / compute_scale(model.core) / jnp.finfo(model.core.dtype).eps
    vectors = core / reshape_for_mode(compute_strengths(core)[mode], mode, core.ndim)
    for other, factor in enumerate(model.factors):
        vectors = vectors if other == mode else mode_product(vectors, factor, other)
    return vectors**2


def sum_leverages(model: Tucker) -> list[Array]:
    """Return, for each mode, the degrees of freedom that the fit takes from each fibre."""
    modes = range(model.core.ndim)
    leverages = _compute_row_leverages(model.factors)
    by_fibre = [compute_fibre_leverages(model, j).sum(j, keepdims=True) for j in modes]
    return [
        rank * math.prod(leverages[j] for j in modes if j != mode)
        + (size - rank) * by_fibre[mode]
        + sum((1 - leverages[j]) * by_fibre[j].sum(mode, keepdims=True) for j in modes if j != mode)
        for mode, (size, rank) in enumerate(zip(model.shape, model.rank, strict=True))
    ]


def sum_leave_one_out_products(squares: Sequence[Array]) -> Array:
    """Sum, over components and modes, the outer product of the other modes' columns."""
    ones = jnp.ones_like(squares[0][:1])
    terms = [
        CP(ones[0], [ones if j == mode else factor for j, factor in enumerate(squares)]).to_tensor()
        for mode in range(len(squares))
    ]
    return functools.reduce(jnp.add, terms)


def compute_functional_moments(
    model: Tucker, roots: Sequence[Array], weights: Array
) -> tuple[Array, Array, Array]:
    """Return an inner product's first- and second-order variances, and its curvature."""
    core, factors = model
    modes = range(core.ndim)

    def compute_bilinear_factors(perturbed_modes: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the two tensors that the factor errors of `perturbed_modes` contract."""
        fixed = {j: factors[j] for j in modes if j not in perturbed_modes}
        projected, response = contract_modes(weights, fixed), core
        for j in perturbed_modes:
            projected -= mode_product(contract_mode(projected, factors[j], j), factors[j], j)
            response = mode_product(response, roots[j], j)
        return projected, response

    first_order = [compute_bilinear_factors((j,)) for j in modes]
    gradients = [matmul(unfold(a, j), unfold(b, j).T) for j, (a, b) in enumerate(first_order)]
    core_gradient = compute_bilinear_factors(())[0]
    first = jnp.stack([jnp.sum(array**2) for array in [core_gradient, *gradients]]).sum()
    second, curvature = [], []
    for pair in itertools.combinations(modes, 2):
        projected, response = compute_bilinear_factors(pair)
        grams = [compute_gram(_unfold_modes(array, pair), True) for array in (projected, response)]
        second.append(jnp.abs(jnp.sum(jnp.multiply(*grams))))
        projected = contract_modes(projected, {j: gradients[j] for j in pair})
        curvature.append(jnp.sum(projected * response))
    return first, _PAIR_WEIGHT * jnp.stack(second).sum(), jnp.stack(curvature).sum()


def compute_skew(curvature: Array, variance: Array) -> Array:
    """Return `Estimate.skew`: the interval of a product extends further from zero."""
    safe = jnp.where(variance > 0, variance, 1)
    ratio = _SKEW_QUANTILE * curvature / safe / jnp.sqrt(safe)
    return jnp.clip(jnp.nan_to_num(ratio), -_MAX_SKEW, _MAX_SKEW)


def _compute_row_leverages(factors: Sequence[Array]) -> list[Array]:
    """Return each factor's squared row norms, shaped to broadcast along its mode."""
    return [reshape_for_mode(jnp.sum(f**2, axis=1), j, len(factors)) for j, f in enumerate(factors)]


def _unfold_modes(array: Array, modes: tuple[int, ...]) -> Array:
    moved = jnp.moveaxis(array, modes, range(len(modes)))
    return moved.reshape(math.prod(moved.shape[: len(modes)]), -1)
