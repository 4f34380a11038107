"""Equivalent forms of a model: the canonical one, and the one closest to a reference."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.executables import jit, use_default_promotion
from jaxtensor.core.formats import CP, Tucker, orthonormalize_factors
from jaxtensor.core.kernels import compute_inner_products, matmul, mode_product
from jaxtensor.core.kernels.thresholds import MAX_ENUMERATED_RANK
from jaxtensor.core.linalg.contract import project, unfold
from jaxtensor.core.linalg.orthogonal import compute_rotation_tangent, reduce_to_square, svd
from jaxtensor.core.linalg.scaling import compute_scale, normalize_with_fallback
from jaxtensor.core.validation.arrays import as_factors, as_model, require_finite_parts
from jaxtensor.core.validation.labels import align_model


@jit
def canonicalize_tucker(model: Tucker) -> Tucker:
    """Rotate orthonormal factors onto the singular vectors of the unfoldings, strongest first.

    Each column is signed so that its largest entry in absolute value is positive.
    """
    return _rotate(model)


@jax.custom_jvp
def _rotate(model: Tucker) -> Tucker:
    rotations, factors = [], []
    for mode, factor in enumerate(model.factors):
        rotation = svd(reduce_to_square(unfold(model.core, mode)))[0]
        rotated = matmul(factor, rotation)
        signs = _compute_column_signs(rotated)
        rotations.append(rotation * signs)
        factors.append(rotated * signs)
    return Tucker(project(model.core, rotations), factors)


@_rotate.defjvp
@use_default_promotion
def _rotate_jvp(primals: tuple[Tucker], tangents: tuple[Tucker]) -> tuple[Tucker, Tucker]:
    (model,), (tangent,) = primals, tangents
    rotated = canonicalize_tucker(model)
    rotations = [matmul(a.T, b) for a, b in zip(model.factors, rotated.factors, strict=True)]
    core, factors = project(tangent.core, rotations), list(map(matmul, tangent.factors, rotations))
    return rotated, compute_canonical_tangent(rotated, Tucker(core, factors))


def compute_canonical_tangent(model: Tucker | CP, tangent: Any) -> Any:
    """Return the tangent that preserves the canonical form and changes the tensor equally."""
    pairs = list(zip(model.factors, tangent.factors, strict=True))
    if isinstance(model, CP):
        norm_tangents = [jnp.sum(f * df, axis=0) for f, df in pairs]
        factors = [df - f * dn for (f, df), dn in zip(pairs, norm_tangents, strict=True)]
        return CP(tangent.weights + model.weights * sum(norm_tangents), factors)

    def absorb_into_core(core: Array, matrices: list[Array]) -> Array:
        return core + sum(mode_product(model.core, m, mode) for mode, m in enumerate(matrices))

    in_span = [compute_inner_products(f, df) for f, df in pairs]
    core = absorb_into_core(tangent.core, in_span)
    scale = lax.stop_gradient(compute_scale(model.core))
    rotations = [
        compute_rotation_tangent(unfold(model.core / scale, k), unfold(core / scale, k))
        for k in range(core.ndim)
    ]
    factors = [df + matmul(f, rotations[k] - in_span[k]) for k, (f, df) in enumerate(pairs)]
    return Tucker(absorb_into_core(core, [-rotation for rotation in rotations]), factors)


def canonicalize_cp(model: CP, nonnegative: tuple[int, ...] = ()) -> CP:
    """Sort by weight, made positive. All modes but one follow the Tucker sign rule.

    That one takes the remaining signs. It is the last mode outside `nonnegative`, if there is any.
    """
    permutation = jnp.argsort(-jnp.abs(model.weights))
    weights, factors = model.weights[permutation], [f[:, permutation] for f in model.factors]
    signed = max(set(range(len(factors))) - set(nonnegative), default=len(factors) - 1)
    signs = [_compute_column_signs(f) for mode, f in enumerate(factors) if mode != signed]
    signs.insert(signed, functools.reduce(jnp.multiply, signs, jnp.where(weights < 0, -1, 1)))
    return CP(jnp.abs(weights), list(map(jnp.multiply, factors, signs)))


def normalize_cp(model: CP) -> CP:
    """Return the same tensor with unit vectors. A column of zeros stays, and gets weight 0."""
    vectors, norms = zip(*(normalize_with_fallback(f, f) for f in model.factors), strict=True)
    return CP(functools.reduce(jnp.multiply, norms, model.weights), list(vectors))


def canonicalize_symmetric(weights: Array, vectors: Array, order: int) -> CP:
    """Sort by absolute weight. Odd orders get positive weights; even ones the Tucker sign rule."""
    permutation = jnp.argsort(-jnp.abs(weights))
    weights, vectors = weights[permutation], vectors[:, permutation]
    signs = jnp.where(weights < 0, -1, 1) if order % 2 else _compute_column_signs(vectors)
    return CP(weights * signs**order, [vectors * signs] * order)


def _compute_column_signs(factor: Array) -> Array:
    magnitudes, rows = jnp.abs(factor), lax.broadcasted_iota(jnp.uint32, factor.shape, 0)
    # The first of the nearly largest entries decides, so that rounding cannot break a tie. Its sign
    # is encoded in the lowest bit, below its row index.
    is_near_max = magnitudes >= 0.999 * jnp.max(magnitudes, axis=0)
    first = jnp.min(jnp.where(is_near_max, 2 * rows + (factor < 0), 2 * len(factor)), axis=0)
    return 1 - 2 * (first & 1).astype(factor.dtype)


def align(model: Any, reference: Any) -> Any:
    """Rewrite `model`, without changing its tensor, so that its factors resemble `reference`'s.

    A CP model's components are reordered by the best one-to-one match, and each vector takes the
    sign of its partner; the weight absorbs the flips. A Tucker model's factors are made orthonormal
    and rotated within their spans (orthogonal Procrustes); the core absorbs the rotations.

    Parameters
    ----------
    model
        A `CP` or `Tucker` model, or a fit.
    reference
        A model, a fit or a list of factors, of the same shape and rank.

    Returns
    -------
    Tucker or CP
        A model of the same format, shape and rank as `model`, with the same tensor. If both
        arguments have labels, its modes and rows are in the order of `reference`.
    """
    model = as_model(align_model(model, reference, "model"), "model")
    require_finite_parts(model, "model")
    ranks = [factor.shape[1] for factor in model.factors]
    targets = as_factors(reference, model.shape, ranks, "reference")
    return (_match_components if isinstance(model, CP) else _rotate_to_targets)(model, targets)


@jit
def _match_components(model: CP, targets: list[Array]) -> CP:
    cosines = list(map(compute_cosines, targets, model.factors))
    similarity = jnp.nan_to_num(jnp.abs(functools.reduce(jnp.multiply, cosines)))
    order = find_best_permutation(similarity)
    signs = [jnp.where(jnp.diagonal(cosine[:, order]) < 0, -1, 1) for cosine in cosines]
    factors = [factor[:, order] * sign for factor, sign in zip(model.factors, signs, strict=True)]
    return CP(functools.reduce(jnp.multiply, signs, model.weights[order]), factors)


def compute_cosines(left: Array, right: Array) -> Array:
    """Return the cosine of each column of `left` with each column of `right`."""
    return compute_inner_products(*(normalize_with_fallback(f, f)[0] for f in (left, right)))


def find_best_permutation(similarity: Array) -> Array:
    """Return the permutation of the columns that has the largest trace."""
    rank = len(similarity)
    if rank <= MAX_ENUMERATED_RANK:
        orders = np.array(list(itertools.permutations(range(rank))), np.int32)
        return jnp.asarray(orders)[jnp.argmax(similarity[np.arange(rank), orders].sum(axis=1))]
    from optax.assignment import hungarian_algorithm

    rows, columns = hungarian_algorithm(-similarity)
    return columns[jnp.argsort(rows)]


@jit
def _rotate_to_targets(model: Tucker, targets: list[Array]) -> Tucker:
    core, bases = orthonormalize_factors(model)
    rotations = []
    for basis, target in zip(bases, targets, strict=True):
        left, _, right = svd(compute_inner_products(basis, target.astype(basis.dtype)))
        rotations.append(matmul(left, right))
    return Tucker(project(core, rotations), list(map(matmul, bases, rotations)))
