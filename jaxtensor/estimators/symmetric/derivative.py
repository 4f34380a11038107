"""The derivative of a symmetric fit with respect to its data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.autodiff import build_preconditioner, convert_step_to_tangent, normalize_model
from jaxtensor.core.data.packed_symmetric import PackedSymmetric, pack, pack_model
from jaxtensor.core.data.source import Dense, Source
from jaxtensor.core.data.symmetry import symmetrize_leading
from jaxtensor.core.formats import CP
from jaxtensor.core.implicit import DataJvp, Solver, attach_tangent
from jaxtensor.core.linalg.scaling import compute_norm
from jaxtensor.estimators.symmetric.solvers import Point, compute_kkt_error


def compute_symmetric_tangents(
    fitted: tuple, tensor: Any, data_jvp: DataJvp, solve: Solver
) -> tuple[CP, Array]:
    """Return the tangents of the model and the residual norm; see `attach_implicit_derivative`.

    A dense tensor counts through its symmetric part, so that its gradient is symmetric.
    """
    model = fitted[0]
    (normalized, scale), order = normalize_model(model), len(model.factors)
    packed, single = pack(tensor)[0], CP(normalized.weights, normalized.factors[:1])

    def compute_gradient(single: CP, packed: PackedSymmetric) -> CP:
        weights, (vectors,) = single
        point = Point(weights, vectors, packed.compute_mttkrp(vectors) / scale)
        error = compute_kkt_error(point, order)
        return CP(-jnp.sum(error * vectors, axis=0), [-order * weights * error])

    def repeat_factor(single: CP) -> CP:
        return CP(single.weights, single.factors * order)

    def compute_data_gradient(tensor: Any) -> CP:
        if isinstance(tensor, PackedSymmetric):
            return compute_gradient(single, tensor)
        inner_product = Dense(tensor).compute_inner_product
        return jax.grad(lambda single: -inner_product(repeat_factor(single)) / scale)(single)

    def compute_norm_at_fit(tensor: Any) -> Array:
        if isinstance(tensor, PackedSymmetric):
            rows = pack_model(model.weights, model.factors[0], order).rows
            return compute_norm(tensor.rows - rows, scale)
        return Dense(tensor).compute_residual_norm(None, model)

    def precondition(gradient: CP) -> CP:
        weights, (vectors,) = build_preconditioner(single, [1.0])(gradient)
        return CP(weights, [vectors / order])

    hessian = jax.linearize(lambda single: compute_gradient(single, packed), single)[1]
    step = solve(hessian, data_jvp(compute_data_gradient), precondition)
    return convert_step_to_tangent(normalized, repeat_factor(step), scale), data_jvp(
        compute_norm_at_fit
    )


def symmetrize_tangent(tensor: Any) -> Any:
    """Return a symmetric tensor unchanged, with derivatives that see only symmetric changes."""
    if isinstance(tensor, PackedSymmetric | Source):
        return tensor
    return attach_tangent(_symmetrize_jvp, jax.lax.stop_gradient(tensor), tensor)


def _symmetrize_jvp(value: Array, tensor: Array, data_jvp: DataJvp) -> Array:
    return data_jvp(lambda tensor: symmetrize_leading(tensor, tensor.ndim))
