"""The loops that estimators run in, and their stopping rule."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.typing import DTypeLike

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels import run_until_converged
from jaxtensor.core.kernels.thresholds import MIN_COMPACTED_ITERATIONS
from jaxtensor.core.status import Info, Status

State = TypeVar("State")

# Unrolled, the sweeps' gradients in the tensor add up in one kernel instead of one each.
_MAX_UNROLLED = 2
# Changes this large are outside the linear regime, so their ratio is not a contraction rate.
_COARSE_TOLERANCE = 0.01
# Up to this time constant, a rate of 0.82 a sweep, the last change is taken as the distance.
_FAST_TIME_CONSTANT = 5.0
_MAX_TIME_CONSTANT = 1e6


def get_default_tolerance(dtype: DTypeLike) -> float:
    """Return sqrt(eps): a subspace error of that size changes the loss by one rounding error."""
    return float(jnp.finfo(dtype).eps) ** 0.5


def estimate_rounding(dtype: DTypeLike, length: int, min_epsilons: int) -> float:
    """Return the change that rounding alone causes in a unit vector of this `length`."""
    return max(min_epsilons, math.sqrt(length)) * float(jnp.finfo(dtype).eps)


def iterate(
    sweep: Callable[[State], tuple[State, Array]],
    state: State,
    *,
    n_iter_max: int,
    tol: float | None,
    dtype: DTypeLike,
    default_tol: float | None = None,
    may_be_slow: Array | bool = False,
    rounding_epsilons: int = 16,
) -> tuple[State, Info]:
    """Repeat `sweep`, which returns the next state and the size of its change.

    The loop stops once that change, extrapolated by the contraction rate, is within `tol`.
    `tol=0` runs exactly `n_iter_max` sweeps, and judges convergence by the default afterwards.
    If the start `may_be_slow`, the first change is not trusted: a rate takes two sweeps to measure.
    A change within `rounding_epsilons` machine epsilons, or the rounding error of a sum over the
    state's longest axis, is not extrapolated.
    """
    threshold = tol or default_tol or get_default_tolerance(dtype)
    is_coarse = threshold >= _COARSE_TOLERANCE
    length = max(size for leaf in jax.tree.leaves(state) for size in (1, *jnp.shape(leaf)))
    rounding_level = math.inf if is_coarse else estimate_rounding(dtype, length, rounding_epsilons)

    def advance(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, change = sweep(carry[0])
        progress = _update_progress(carry[1], lax.stop_gradient(change), threshold, rounding_level)
        return state, progress, carry[2] + 1

    def should_continue(carry: tuple[State, Array, Array]) -> Array:
        # A NaN change compares false, so it ends the loop too.
        return (tol == 0 or carry[1][0] > threshold) & (carry[2] < n_iter_max)

    carry = state, _create_progress(dtype, may_be_slow), jnp.zeros((), jnp.int32)
    unroll = n_iter_max <= _MAX_UNROLLED
    if tol == 0 and not unroll:
        carry = lax.fori_loop(0, n_iter_max, lambda _, carry: _checkpoint(advance)(carry), carry)
    else:
        compact = n_iter_max >= MIN_COMPACTED_ITERATIONS
        carry = run_bounded_while(should_continue, advance, carry, n_iter_max, unroll, compact)
    state, distance, n_iter = carry[0], carry[1][0], carry[2]
    status = jnp.where(distance <= threshold, Status.CONVERGED.value, Status.MAX_ITERATIONS.value)
    return state, Info(status.astype(jnp.int32), n_iter, distance)


def run_bounded_while(
    should_continue: Callable[[State], Array],
    step: Callable[[State], State],
    state: State,
    bound: int,
    unroll: bool = False,
    compact: bool = False,
) -> State:
    """Return `lax.while_loop` of at most `bound` steps, with a reverse-mode derivative.

    `should_continue` must depend on its argument alone. With `unroll`, a derivative computes all
    `bound` steps and discards the extra ones, so those must stay finite. With `compact`, an
    accelerator finishes a batch's slowest members separately, which compiles `step` twice.
    """
    # A custom derivative sees only arguments, so whatever `step` closes over must become one.
    traced, (leaves, structure) = jax.make_jaxpr(jax.jit(step))(state), jax.tree.flatten(state)
    # The derivative rule outlives this trace, so it needs a jaxpr that holds none of its tracers.
    evaluate = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
    opened = jax.make_jaxpr(evaluate)(list(traced.consts), *leaves)

    def advance(constants: list, state: State) -> State:
        leaves = jaxpr_as_fun(opened)(*constants, *jax.tree.leaves(state))
        return jax.tree.unflatten(structure, leaves)

    @jax.custom_jvp
    def run_loop(constants: list, state: State) -> State:
        if compact:
            return run_until_converged(should_continue, advance, constants, state)
        return lax.while_loop(should_continue, functools.partial(advance, constants), state)

    def run_padded(constants: list, state: State) -> State:
        @_checkpoint
        def advance_if_unfinished(state: State) -> State:
            return lax.cond(should_continue(state), advance, lambda _, same: same, constants, state)

        return lax.fori_loop(0, bound, lambda _, state: advance_if_unfinished(state), state)

    def run_unrolled(constants: list, state: State) -> State:
        for _ in range(bound):
            select = functools.partial(jnp.where, should_continue(state))
            state = jax.tree.map(select, advance(constants, state), state)
        return state

    run_loop.defjvp(functools.partial(jax.jvp, run_unrolled if unroll else run_padded))
    return run_loop(list(traced.consts), state)


def _checkpoint(step: Callable[[State], State]) -> Callable[[State], State]:
    """Have reverse mode keep only the state between steps."""
    return jax.checkpoint(step, prevent_cse=False)


def flag_non_finite(info: Info, estimate: Array) -> Info:
    """Return `info` with the status NON_FINITE if `estimate` holds NaN or inf."""
    finite = jnp.all(jnp.isfinite(estimate))
    return dataclasses.replace(info, status=jnp.where(finite, info.status, Status.NON_FINITE.value))


@jax.custom_jvp
def forbid_derivative(inputs: Any) -> Any:
    """Raise under differentiation: the derivative of a loop that stops early is incorrect."""
    return inputs


@forbid_derivative.defjvp
@use_default_promotion
def _raise_not_differentiable(primals: Any, tangents: Any) -> Any:
    raise TypeError("this call cannot be differentiated; apply jax.lax.stop_gradient to its input.")


def _create_progress(dtype: DTypeLike, may_be_slow: Array | bool) -> Array:
    """Return the distance, the reference change, its age in sweeps and the last time constant.

    They share one array, so that they compile to one kernel. If the iteration `may_be_slow`, its
    first change has no reference, and counts as slow.
    """
    return jnp.array([jnp.inf, jnp.where(may_be_slow, 0, jnp.inf), 0, 0], dtype)


def _update_progress(progress: Array, change: Array, tol: float, rounding_level: float) -> Array:
    """Record a sweep's change. At or below `rounding_level`, changes have no meaningful rate.

    Changes that shrink by a factor e every `time_constant` sweeps sum to that many times the last.
    The rate is measured over a halving of the change: rounding and momentum distort single steps.
    """
    reference, age, previous = progress[1], progress[2] + 1, progress[3]
    is_contracting, is_halved = change < reference, 2 * change <= reference
    measured = jnp.where(is_contracting, age / jnp.log(reference / change), _MAX_TIME_CONSTANT)
    time_constant = jnp.clip(jnp.maximum(measured, previous), max=_MAX_TIME_CONSTANT)
    gain = jnp.maximum(time_constant / _FAST_TIME_CONSTANT, 1)
    # Without a rate, a change above `tol` is reported as it is.
    is_extrapolated = (change > rounding_level) & (is_contracting | (change <= tol))
    is_reset = is_halved | ~is_contracting
    return jnp.stack(
        [
            jnp.where(is_extrapolated, change * gain, change),
            jnp.where(is_reset, change, reference),
            jnp.where(is_reset, 0, age),
            jnp.where(is_halved, measured, previous),
        ]
    )


def map_in_batches(function: Callable[[Array], Any], count: int, max_batch_size: int) -> Any:
    """Map over `range(count)`, padded to equal batches: a remainder would be compiled separately.

    `function` must accept the padding indices, which are `count` or larger.
    """
    batch_count = math.ceil(count / max(max_batch_size, 1))
    if batch_count == 1:
        return jax.vmap(function)(jnp.arange(count))
    indices = jnp.arange(batch_count * math.ceil(count / batch_count)).reshape(batch_count, -1)
    results = lax.map(jax.vmap(function), indices)
    return jax.tree.map(lambda leaf: leaf.reshape(indices.size, *leaf.shape[2:])[:count], results)
