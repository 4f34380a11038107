"""Figures that compare a CP model with another model, or with its data."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxtensor.core.canonical import compute_cosines, find_best_permutation, normalize_cp
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.contract import project
from jaxtensor.core.linalg.orthogonal import eigh
from jaxtensor.core.linalg.scaling import compute_scale, invert_resolved
from jaxtensor.core.validation.arrays import as_cp, as_tensor, require_finite, require_finite_parts
from jaxtensor.core.validation.labels import align_model, align_with_mask
from jaxtensor.estimators.driver import as_dense_source

_ROUNDING_EPSILONS = 4
_MAX_CG_STEPS = 1000


def factor_match_score(model: Any, reference: Any, *, consider_weights: bool = True) -> Array:
    """Return how well the components of two CP models match: 1 if they are equal, and at least 0.

    A pair of components scores the absolute product of its vectors' cosines, times the smaller
    weight over the larger. The result is the mean over the components of `reference`, under the
    best one-to-one match. A component without a partner scores 0.

    Parameters
    ----------
    model, reference
        Fits or CP models of one shape. Their ranks may differ. Modes and rows are matched by label
        if both have labels, and otherwise by position.
    consider_weights
        Whether to include the ratio of the weights.

    Returns
    -------
    Array
        One number.
    """
    model = align_model(model, reference, "model")
    model, reference = _as_finite_cp(model, "model"), _as_finite_cp(reference, "reference")
    if model.shape != reference.shape:
        raise ValueError(f"model has shape {model.shape}, but reference has {reference.shape}.")
    return _compute_match_score(model, reference, bool(consider_weights))


@jit(static_argnames="consider_weights")
def _compute_match_score(model: CP, reference: CP, consider_weights: bool) -> Array:
    cosines = map(compute_cosines, reference.factors, model.factors)
    scores = jnp.minimum(jnp.abs(functools.reduce(jnp.multiply, cosines)), 1)
    if consider_weights:
        own, other = (jnp.abs(normalize_cp(m).weights) for m in (model, reference))
        smaller, larger = jnp.minimum(own, other[:, None]), jnp.maximum(own, other[:, None])
        scores *= jnp.where(larger == 0, 1, smaller / jnp.where(larger == 0, 1, larger))
    size = max(scores.shape)
    scores = jnp.pad(scores, [(0, size - count) for count in scores.shape])
    return jnp.trace(scores[:, find_best_permutation(jnp.nan_to_num(scores))]) / reference.rank


def core_consistency(fit: Any, tensor: Any, *, mask: Any = None) -> Array:
    """Return the core consistency (CORCONDIA) of a CP model, as a percentage of at most 100.

    It is 100 (1 - ||G - I||^2 / rank). G is the Tucker core that best fits the observed entries
    with the model's factors, the first of which holds the weights. I is the diagonal core of ones.
    At a rank above a dimension G is not unique, and the one closest to I counts.

    Parameters
    ----------
    fit
        A fit or a CP model.
    tensor
        The data that was fitted.
    mask
        True or 1 where an entry is observed. The default is the mask of `fit`.

    Returns
    -------
    Array
        One number. It can be low for a correct model with collinear or weak components.
    """
    model = _as_finite_cp(fit, "fit")
    tensor, mask = align_with_mask(tensor, mask, fit, "tensor")
    shape = tensor.shape if hasattr(tensor, "shape") else as_tensor(tensor).shape
    if shape != model.shape:
        raise ValueError(f"tensor has shape {shape}, but fit has {model.shape}.")
    mask = getattr(fit, "mask", None) if mask is None else mask
    source = as_dense_source(tensor, mask, "core_consistency")
    require_finite(source.tensor, "tensor")
    return compute_core_consistency(source, model)


@jit
def compute_core_consistency(source: Dense, model: CP) -> Array:
    """Return `core_consistency` for checked arguments."""
    weights, vectors = normalize_cp(model)
    transforms = []
    for factor in vectors:
        values, rotation = eigh(compute_inner_products(factor, factor))
        inverses = invert_resolved(values)
        roots = jnp.sqrt(jnp.where(inverses > 0, inverses, 1))
        transforms.append(rotation * jnp.where(inverses > 0, roots, 0))
    # The least-squares core of the residual is G - I. Orthonormal bases give it directly.
    bases = list(map(matmul, vectors, transforms))
    core = project(source.compute_residual(model), bases)
    if source.observed is not None:
        core = _solve_observed_core(source.observed, bases, core)
    deviation = project(core, [transform.T for transform in transforms]).reshape(model.rank, -1)
    deviation *= invert_resolved(weights)[:, None]
    return 100 * (1 - jnp.sum(jnp.square(deviation)) / model.rank)


def _solve_observed_core(observed: Array, bases: list[Array], projection: Array) -> Array:
    """Solve the normal equations of a core over the observed entries, without their matrix."""
    # The eigenvalues lie in [0, 1], and the ridge removes those at the level of rounding error.
    ridge = _ROUNDING_EPSILONS * float(jnp.finfo(projection.dtype).eps)

    def apply_gram(core: Array) -> Array:
        return project(observed * Tucker(core, bases).to_tensor(), bases) + ridge * core

    scale = lax.stop_gradient(compute_scale(projection))
    max_steps = min(10 * projection.size, _MAX_CG_STEPS)
    return scale * cg(apply_gram, projection / scale, tol=ridge, maxiter=max_steps)[0]


def _as_finite_cp(model: Any, name: str) -> CP:
    model = as_cp(getattr(model, "model", model), name)
    require_finite_parts(model, name)
    return model
