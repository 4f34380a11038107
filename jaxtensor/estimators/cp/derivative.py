"""The implicit derivative of a general CP fit."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.autodiff import attach_implicit_derivative, compute_fit_tangents
from jaxtensor.core.data.source import Dense
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP
from jaxtensor.core.implicit import LinearMap
from jaxtensor.core.linalg.scaling import invert_resolved
from jaxtensor.estimators.cp.systems import build_system, flag_modes, stack_factors, unstack_factors


def attach_general_derivative(fit: Fit, source: Dense) -> Fit:
    """Give a fit the derivative of its optimum. Entries at a bound stay there."""
    create_preconditioner = functools.partial(
        build_general_preconditioner, fit.objective.nonnegative
    )
    rule = functools.partial(compute_fit_tangents, True, create_preconditioner)
    return attach_implicit_derivative(fit, (source, fit.regularized), rule)


def build_general_preconditioner(
    nonnegative: tuple[int, ...], model: CP, source: Dense
) -> LinearMap:
    """Invert the Gauss-Newton matrix, on the tangents that keep unit lengths and active bounds."""
    model, source = lax.stop_gradient((model, source))
    vectors, inverse_weights = stack_factors(model.factors), invert_resolved(model.weights)
    is_free = None
    if nonnegative:
        is_free = ~flag_modes(nonnegative, len(vectors)) | (vectors > 0)
    damping = jnp.full_like(model.weights, jnp.finfo(source.dtype).eps ** 0.5)
    apply_inverse = build_system(source, vectors, bool(nonnegative)).invert(damping, is_free)

    def rescale_tangent(columns: Array) -> Array:
        along = jnp.sum(vectors * columns, axis=1, keepdims=True)
        return (columns - vectors * along) * inverse_weights

    def precondition(gradient: CP) -> CP:
        right = rescale_tangent(stack_factors(gradient.factors)) + vectors * gradient.weights
        step = apply_inverse(right)
        factors = unstack_factors(rescale_tangent(step), source.shape)
        return CP(jnp.sum(vectors * step, axis=(0, 1)), factors)

    return precondition
