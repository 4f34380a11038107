"""Calling the library's programs under `jax.shard_map`.

There each value's type says over which mesh axes it varies, and a loop's state may not change its
type. The programs use no collective, so they run on types that omit this, and their results then
vary as their arguments do.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def is_varying(value: Any) -> bool:
    """Whether `value` can differ between the shards of an enclosing `jax.shard_map`."""
    return jax.typeof(value) != _remove_varying_axes(jax.typeof(value))


def call_on_shard(function: Callable[..., Any], arguments: tuple, keywords: dict) -> Any:
    """Return `function(*arguments, **keywords)`, some of whose arguments `is_varying`."""

    # Values kept for a derivative would leave `shard_map` typed as equal on all shards.
    @jax.checkpoint
    def call(flag: jax.Array, inputs: Any) -> Any:
        # Selection gives each input all varying axes, so JAX sums its gradient over the shards.
        inputs = jax.tree.map(lambda leaf: jnp.where(flag, leaf, leaf), inputs)
        invariant_type = _remove_varying_axes(jax.typeof(flag))
        arguments, keywords = jax.tree.map(functools.partial(_retype, invariant_type), inputs)
        results = function(*arguments, **keywords)
        return jax.tree.map(functools.partial(_retype, jax.typeof(flag)), results)

    leaves = filter(is_varying, jax.tree.leaves((arguments, keywords)))
    flag = functools.reduce(jnp.logical_or, (jnp.zeros_like(leaf, bool, ()) for leaf in leaves))
    return call(flag, (arguments, keywords))


def _remove_varying_axes(aval: Any) -> ShapedArray:
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type, sharding=aval.sharding)


def _retype(template: Any, value: Any) -> jax.Array:
    """Return `value` with the varying axes of the type `template`."""
    return _primitive.bind(value, template=template)


def _infer_type(aval: Any, template: Any) -> Any:
    # A constant's type may have no mesh.
    sharding = template.sharding if aval.sharding.mesh.empty else aval.sharding
    return template.update(
        shape=aval.shape, dtype=aval.dtype, weak_type=aval.weak_type, sharding=sharding
    )


_primitive = Primitive("jaxtensor_retype")
_primitive.def_abstract_eval(_infer_type)
_primitive.def_impl(lambda value, template: jax.jit(functools.partial(_retype, template))(value))
mlir.register_lowering(_primitive, lambda _, value, template: [value])
batching.defvectorized(_primitive)
ad.deflinear2(_primitive, lambda cotangent, value, template: [_retype(value.aval, cotangent)])
