"""Finishing the slowest members of a vmapped loop in a smaller batch.

A vmapped `while_loop` runs every member until the slowest has converged. Here the full batch stops
once few members are unfinished, and those are gathered into a batch of their own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels.sharding import may_be_sharded

_SHRINK_FACTOR = 8
# A smaller batch is bound by kernel launches, so a second copy of the loop gains nothing.
_MIN_BATCH_BYTES = 2**26


def _compute_capacity(batch_size: int, is_batched: Any, operands: Any) -> int:
    """Return how many unfinished members the full batch may leave."""
    leaves = jax.tree.leaves(operands)
    batched = itertools.compress(leaves, jax.tree.leaves(is_batched))
    is_small = sum(leaf.size * leaf.dtype.itemsize for leaf in batched) < _MIN_BATCH_BYTES
    return 0 if is_small or any(map(may_be_sharded, leaves)) else batch_size // _SHRINK_FACTOR


def should_continue(constants: list, state: Any, condition: Callable) -> Array:
    """Take the same operands as `finish_loop`, so that both compute the same capacity."""
    evaluate = custom_vmap(lambda constants, state: condition(state))

    @evaluate.def_vmap
    @use_default_promotion
    def _stop_early(batch_size: int, is_batched: Any, constants: list, state: Any) -> Any:
        flags = jax.vmap(condition)(_broadcast_state(batch_size, is_batched[1], state))
        capacity = _compute_capacity(batch_size, is_batched, (constants, state))
        return flags & (jnp.sum(flags) > capacity) if capacity else flags, True

    return evaluate(constants, state)


def finish_loop(constants: list, state: Any, condition: Callable, body: Callable) -> Any:
    finish = custom_vmap(lambda constants, state: state)

    def run_loop(constants: list, state: Any) -> Any:
        return lax.while_loop(condition, functools.partial(body, constants), state)

    @finish.def_vmap
    @use_default_promotion
    def _run_compacted(batch_size: int, is_batched: Any, constants: list, state: Any) -> Any:
        capacity = _compute_capacity(batch_size, is_batched, (constants, state))
        if not capacity:
            return state, is_batched[1]

        def finish_members(state: Any) -> Any:
            # Unused slots repeat the last member, and write equal results.
            is_unfinished = jax.vmap(condition)(state)
            indices = jnp.flatnonzero(is_unfinished, size=capacity, fill_value=batch_size - 1)
            subset = [c[indices] if b else c for c, b in zip(constants, is_batched[0], strict=True)]
            run_members = jax.vmap(run_loop, ([0 if b else None for b in is_batched[0]], 0))
            finished = run_members(subset, jax.tree.map(lambda leaf: leaf[indices], state))
            return jax.tree.map(lambda leaf, part: leaf.at[indices].set(part), state, finished)

        # At most one iteration. Unlike a branch, a loop is also skipped under an outer vmap.
        state = _broadcast_state(batch_size, is_batched[1], state)
        state = lax.while_loop(lambda s: jnp.any(jax.vmap(condition)(s)), finish_members, state)
        return state, jax.tree.map(lambda _: True, state)

    return finish(constants, state)


def _broadcast_state(batch_size: int, is_batched: Any, state: Any) -> Any:
    return jax.tree.map(
        lambda flag, leaf: leaf if flag else lax.broadcast(leaf, (batch_size,)), is_batched, state
    )
