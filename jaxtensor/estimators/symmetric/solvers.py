"""Steps towards a critical point of the symmetric CP loss."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.scaling import compute_scale, normalize_columns
from jaxtensor.core.linalg.solve import solve, solve_gram

# The loss is taken as quadratic once no vector moves by more than this fraction of its weight.
_MAX_RELATIVE_STEP = 0.05
# The limit of a correction, in lengths of the plain step.
_MAX_CORRECTION = 10.0
# The older move counts only with this fraction of its curvature outside the newer one.
_MIN_INDEPENDENCE = 1e-3
_ORDER = 3
# A batch runs as many steps as its slowest member, and two passes of four suffice for most fits.
_MAX_STEP_COUNT = 4
# The surrogate's error grows as |d|^2, so a step below this multiple of it is the last.
_MIN_STEP_RATIO = 2.0


class Point(NamedTuple):
    """Weights and unit vectors, with the tensor contracted on all modes but one with each."""

    weights: Array
    vectors: Array
    mttkrp: Array

    @property
    def overlaps(self) -> Array:
        """The inner products of the vectors."""
        return compute_inner_products(self.vectors, self.vectors)


def fit_weights(vectors: Array, mttkrp: Array, order: int) -> Point:
    """Return the point with the least-squares weights for these vectors."""
    overlaps = matmul(vectors.T, vectors)
    return Point(solve_gram(overlaps**order, jnp.sum(mttkrp * vectors, axis=0)), vectors, mttkrp)


def compute_loss(point: Point, order: int) -> Array:
    """Return the residual sum of squares less the squared norm of the tensor."""
    fitted = matmul(point.overlaps**order, point.weights)
    return jnp.sum(point.weights * (fitted - 2 * jnp.sum(point.mttkrp * point.vectors, axis=0)))


def compute_kkt_error(point: Point, order: int) -> Array:
    """Return the matrix that vanishes at a critical point."""
    return point.mttkrp - matmul(point.vectors * point.weights, point.overlaps ** (order - 1))


def compute_kkt_residual(point: Point, order: int) -> Array:
    """Return the norm of the KKT error over the norm of the weights."""
    scale = compute_scale(point.weights)
    size = jnp.maximum(jnp.linalg.norm(point.weights / scale), 1)
    return jnp.linalg.norm(compute_kkt_error(point, order) / scale) / size


def compute_fixed_point_step(point: Point, order: int) -> Array:
    """Return the change of the weighted vectors in one application of flat(T)."""
    return solve_gram(point.overlaps ** (order - 1), compute_kkt_error(point, order).T).T


def compute_gauss_newton_step(point: Point, order: int) -> Array:
    """Correct the fixed-point step within the span of the vectors, where it is slow.

    No vector moves by more than half its weight.
    """
    weights, vectors, _ = point
    overlaps, rank = point.overlaps, len(weights)
    # A weight at rounding level has no direction to correct.
    is_resolved = jnp.abs(weights) > 100 * jnp.finfo(weights.dtype).eps
    reciprocals = is_resolved / jnp.where(is_resolved, weights, 1)
    inverse = solve_gram(overlaps ** (order - 1), jnp.eye(rank, dtype=weights.dtype))

    def map_to_overlaps(products: Array) -> Array:
        """Map inner products of the vectors with a step to changes of their overlaps."""
        radial = jnp.diagonal(products, axis1=-2, axis2=-1)[..., None] * overlaps
        return reciprocals[:, None] * (products.mT - radial)

    def compute_correction(changes: Array) -> Array:
        return (order - 1) * weights[:, None] * matmul(overlaps ** (order - 2) * changes, inverse)

    plain_step = matmul(compute_kkt_error(point, order), inverse)
    units = jnp.eye(rank * rank, dtype=weights.dtype).reshape(-1, rank, rank)
    system = (
        (units + map_to_overlaps(matmul(overlaps, compute_correction(units))))
        .reshape(rank * rank, -1)
        .T
    )
    changes = solve(system, map_to_overlaps(compute_inner_products(vectors, plain_step)).ravel())
    in_span = compute_correction(changes.reshape(rank, rank))
    step = plain_step - matmul(vectors, jnp.where(jnp.all(jnp.isfinite(in_span)), in_span, 0))
    return step / jnp.maximum(2 * jnp.max(normalize_columns(step)[1] * jnp.abs(reciprocals)), 1)


def apply_step(point: Point, step: Array) -> tuple[Array, Array]:
    """Return the weights and unit vectors after a step. No vector flips; its weight does."""
    vectors, lengths = normalize_columns(point.vectors * point.weights + step)
    signs = jnp.where(jnp.sum(vectors * point.vectors, axis=0) < 0, -1, 1)
    is_nonzero = lengths > jnp.finfo(lengths.dtype).tiny ** 0.25
    return lengths * signs, jnp.where(is_nonzero, vectors * signs, point.vectors)


def apply_slices(slices: Array, columns: Array) -> Array:
    """Multiply each column by its own symmetric matrix."""
    return matmul(columns.T[:, None], slices)[:, 0].T


class History(NamedTuple):
    """The last two iterates, newest first.

    Attributes
    ----------
    iterates
        Shape (2, 3, dimension, rank): the weighted vectors, plain step and descent direction.
    size
        How many of them are filled.
    """

    iterates: Array
    size: Array


def create_history(point: Point) -> History:
    """Return an empty history."""
    iterates = jnp.zeros((2, 3, *point.vectors.shape), point.vectors.dtype)
    return History(iterates, jnp.zeros((), jnp.int32))


def accelerate_step(
    history: History, point: Point, step: Array, order: int
) -> tuple[Array, History]:
    """Return `step` from the minimum of the loss's model along the last two moves.

    This is Anderson acceleration. Gauss-Newton ignores the noise's curvature, so it converges
    linearly, at one pass over the tensor a step. The last two steps measure that curvature. Only
    positive curvature is used, so the iteration still leaves a saddle point.
    """
    error, weights = compute_kkt_error(point, order), point.weights[None]
    radial = point.vectors * jnp.sum(error * point.vectors, axis=0, keepdims=True)
    descent = order * error - (order - 1) * radial
    current = jnp.stack([point.vectors * weights, step, descent])
    iterates = jnp.concatenate([current[None], history.iterates])
    is_filled = (jnp.arange(2) < history.size)[:, None, None, None]
    changes = jnp.where(is_filled, iterates[:2] - iterates[1:], 0)

    moves = changes[:, 0]
    directions = jnp.concatenate([-changes[:, 2], descent[None]])
    products = jnp.sum(moves[:, None] * directions[None], axis=(2, 3))
    lengths = _minimize_quadratic((products[:, :2] + products[:, :2].T) / 2, products[:, 2])
    correction = jnp.sum(lengths[:, None, None] * (moves + changes[:, 1]), axis=0)

    squares = jnp.sum(step**2, axis=0)
    is_local = jnp.all(squares <= (_MAX_RELATIVE_STEP * point.weights) ** 2)
    is_bounded = jnp.sum(correction**2) <= _MAX_CORRECTION**2 * jnp.sum(squares)
    accelerated = step + jnp.where(is_local & is_bounded, correction, 0)
    return accelerated, History(iterates[:2], history.size + 1)


def _minimize_quadratic(curvature: Array, gradient: Array) -> Array:
    """Solve a 2 x 2 system by elimination, or return zeros unless it is positive semidefinite."""
    (first, cross), second = curvature[0], curvature[1, 1]
    pivot = jnp.where(first > 0, first, 1)
    remainder = second - cross * (cross / pivot)
    is_independent = remainder > _MIN_INDEPENDENCE * second
    older = (gradient[1] - cross / pivot * gradient[0]) / jnp.where(
        is_independent, remainder, jnp.inf
    )
    lengths = jnp.stack([(gradient[0] - cross * older) / pivot, older])
    return jnp.where((first > 0) & (remainder >= 0), lengths, 0)


def run_surrogate_steps(
    point: Point, history: History, slices: Array, scale: Array, fraction: Array, tol: float
) -> tuple[Array, Array, History]:
    """Return the next weights, vectors and history. A `fraction` below 1 shortens a single step.

    The MTTKRP at v + d is T(v, v, .) + 2 T(v, d, .) + T(d, d, .). The slice T(v, ., .) gives the
    first two terms, and the fitted model the third, up to the residual's second-order term. So one
    pass over a tensor of order 3 serves several Gauss-Newton steps. They only propose a move: the
    next pass evaluates its exact loss and KKT residual.

    `slices / scale` must be the slices along `point.vectors`, unless `fraction` is below 1.
    """

    def run_step(carry: tuple[Point, History, Array, Array]) -> tuple[Point, History, Array, Array]:
        current, history, step_count, _ = carry
        step = compute_gauss_newton_step(current, _ORDER)
        step, history = accelerate_step(history, current, step, _ORDER)
        weights, vectors = apply_step(current, fraction * step)
        shifts = vectors - point.vectors
        quadratic = matmul(vectors * weights, compute_inner_products(vectors, shifts) ** 2)
        mttkrp = point.mttkrp + 2 * apply_slices(slices, shifts) / scale + quadratic
        error = _MIN_STEP_RATIO * jnp.max(jnp.sum(shifts**2, axis=0))
        is_large = jnp.sum(step**2, axis=0) > (jnp.maximum(error, tol) * weights) ** 2
        should_continue = jnp.any(is_large) & (fraction == 1) & (step_count + 1 < _MAX_STEP_COUNT)
        return Point(weights, vectors, mttkrp), history, step_count + 1, should_continue

    start = point, history, jnp.zeros((), jnp.int32), jnp.asarray(True)
    (weights, vectors, _), history, *_ = lax.while_loop(lambda carry: carry[-1], run_step, start)
    return weights, vectors, history
