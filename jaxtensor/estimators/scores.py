"""Least-squares scores of new slices under a fitted model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.data.masked import multiply_column_pairs, unpack_pairs
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Objective
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import eigh, orthonormalize
from jaxtensor.core.linalg.scaling import invert_resolved, normalize_with_fallback
from jaxtensor.core.linalg.solve import solve, solve_nonnegative
from jaxtensor.core.validation.arrays import (
    as_model,
    is_traced,
    require_finite,
    require_finite_parts,
)
from jaxtensor.core.validation.labels import align_with_mask, get_mode_names, resolve_mode
from jaxtensor.core.validation.masks import split_mask


class Scores(NamedTuple):
    """The least-squares fit of new slices.

    Attributes
    ----------
    values
        Shape (n_slices, rank): one row per slice, on the scale of the rows of the fitted factor.
    residual_norm
        Shape (n_slices,): each slice's distance from its fit, over its observed entries.
    model
        The model with these rows as its factor. Its `to_tensor()` predicts any missing entries.
    """

    values: Array
    residual_norm: Array
    model: Tucker | CP


def score_slices(fit: Any, slices: Any, axis: int | str, *, mask: Any = None) -> Scores:
    """Fit new slices along one mode, holding the rest of a model fixed.

    A slice whose observed entries do not determine its scores gets NaN. If the fit constrained
    this mode to be non-negative, the scores are too.

    Parameters
    ----------
    fit
        A fit, an inference, or a Tucker or CP model.
    slices
        A tensor that matches the model in all other modes. Keep `axis`, even for one slice.
    axis
        The mode that runs over the slices, by its index or its name.
    mask
        True or 1 where an entry is observed, in any shape that broadcasts to that of `slices`.

    Returns
    -------
    Scores
        The scores, of shape (n_slices, rank), with their residual norms and model.
    """
    model, names = as_model(fit, "fit"), getattr(fit, "mode_names", None)
    axis = resolve_mode(axis, len(model.shape), names or get_mode_names(slices))
    slices, mask = align_with_mask(slices, mask, fit, "slices", free_mode=axis)
    tensor, observed = split_mask(slices, mask)
    expected = [None if mode == axis else size for mode, size in enumerate(model.shape)]
    if [None if mode == axis else size for mode, size in enumerate(tensor.shape)] != expected:
        sizes = ", ".join(str(size or "any number") for size in expected)
        raise ValueError(f"slices has shape {tensor.shape}; expected ({sizes}).")
    is_nonnegative = axis in getattr(fit, "objective", Objective()).nonnegative
    scores = _compute_scores(model, tensor, observed, axis, is_nonnegative)
    if not is_traced(scores.values) and not np.isfinite(scores.values).all():
        require_finite_parts(model, "fit")
        require_finite(tensor if observed is None else jnp.where(observed, tensor, 0), "slices")
    return scores


@jit(static_argnames=("axis", "is_nonnegative"))
def _compute_scores(
    model: Tucker | CP,
    tensor: Array,
    observed: Array | None,
    axis: int,
    is_nonnegative: bool = False,
) -> Scores:
    core_or_weights, factors = jax.tree.map(lambda leaf: leaf.astype(tensor.dtype), tuple(model))
    rank = factors[axis].shape[1]

    def replace_factor(rows: Array) -> Any:
        return type(model)(core_or_weights, [*factors[:axis], rows, *factors[axis + 1 :]])

    regressors = unfold(replace_factor(jnp.eye(rank, dtype=tensor.dtype)).to_tensor(), axis).T
    regressors, norms = normalize_with_fallback(regressors, regressors)
    # Regressing on an orthonormal basis costs weak components no accuracy.
    basis = orthonormalize(regressors)
    if observed is None:
        rows, flags = unfold(tensor, axis), jnp.ones((), tensor.dtype)
        coefficients = matmul(rows, basis)
        grams = jnp.eye(basis.shape[1], dtype=tensor.dtype)[:, :, None]
    else:
        flags = unfold(jnp.broadcast_to(observed, tensor.shape), axis).astype(tensor.dtype)
        rows = jnp.where(flags > 0, unfold(tensor, axis), 0)
        grams = unpack_pairs(matmul(flags, multiply_column_pairs(basis)).T, (rank,))
        coefficients = jax.vmap(_solve_or_nan, (2, 0))(grams, matmul(rows, basis))
    triangle = compute_inner_products(basis, regressors)
    if is_nonnegative:
        values = _constrain_scores(triangle, grams, coefficients)
        coefficients = matmul(values, triangle.T)
    else:
        values = solve(triangle, coefficients.T).T
    values, errors = values / norms, (rows - flags * matmul(coefficients, basis.T)).T
    return Scores(values, normalize_with_fallback(errors, errors)[1], replace_factor(values))


def _constrain_scores(triangle: Array, grams: Array, coefficients: Array) -> Array:
    """Return the non-negative x that bring `triangle @ x` closest to each row of `coefficients`.

    `grams` has each slice's metric along its last axis, or one for all.
    """

    def constrain_slice(gram: Array, target: Array) -> Array:
        weighted = compute_inner_products(triangle, gram)
        values = solve_nonnegative(matmul(weighted, triangle), matmul(weighted, target))
        return jnp.where(jnp.all(jnp.isfinite(target)), values, jnp.nan)

    grams = jnp.broadcast_to(grams, (*grams.shape[:2], len(coefficients)))
    return jax.vmap(constrain_slice, (2, 0))(grams, coefficients)


def _solve_or_nan(gram: Array, right: Array) -> Array:
    values, vectors = eigh(gram)
    inverses = invert_resolved(values)
    solution = matmul(vectors, inverses * matmul(right, vectors))
    return jnp.where(jnp.all(inverses > 0), solution, jnp.nan)
