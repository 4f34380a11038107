"""Small computations in float64, whatever the user's JAX setting."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.flatten_util import ravel_pytree

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels.dispatch import require_float64
from jaxtensor.core.validation.arrays import as_jax_array, is_traced

# Marks the library's own batching rules in a trace. The version number covers their code.
SCOPE_NAME = "jaxtensor_float64"


def call_in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a jitted function of arrays in float64, and round its results to the default type.

    The function must avoid argmax and argmin, which JAX lowers under the outer setting. A TPU
    raises `ValueError`.
    """

    def call(*arguments: Any) -> Any:
        return use_default_promotion(function)(*jax.tree.map(require_float64, arguments))

    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return call(*_convert(arguments, 64))
    if any(map(is_traced, jax.tree.leaves(arguments))):
        return _make_differentiable(call)(*jax.tree.map(jnp.asarray, arguments))
    return _wrap_in_float64(call)(*arguments)


def _convert(tree: Any, bits: int) -> Any:
    types = {"f": np.dtype(f"float{bits}"), "c": np.dtype(f"complex{2 * bits}")}

    def convert(leaf: Any) -> Any:
        dtype = jnp.result_type(leaf)
        return as_jax_array(leaf, types.get(dtype.kind, dtype))

    return jax.tree.map(convert, tree)


def _wrap_in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return _convert(function(*_convert(arguments, 64)), 32)

    return call


# A transformation applied from outside would rebuild the float64 code with 32-bit types. These two
# wrappers intercept vmap and differentiation, and apply them inside the float64 scope instead.


def _make_batchable(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = custom_vmap(_wrap_in_float64(function))

    @wrapped.def_vmap
    @use_default_promotion
    def batch(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        results = _make_batchable(jax.vmap(function, axes, axis_size=size))(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return jax.named_scope(SCOPE_NAME)(wrapped)


def _make_differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = jax.custom_jvp(lambda *arguments: _make_batchable(function)(*arguments))

    @wrapped.defjvp
    @use_default_promotion
    def differentiate(primals: Any, tangents: Any) -> tuple[Any, Any]:
        # Full Jacobians are cheap here, and leave only float32 operations to transpose.
        def compute_jacobians(*arguments: Any) -> list[Any]:
            point, unravel = ravel_pytree(arguments)
            return jax.jacfwd(lambda point: _select_floats(function(*unravel(point))))(point)

        direction = ravel_pytree(tangents)[0]
        jacobians = _make_differentiable(compute_jacobians)(*primals)
        products = (jnp.sum(jacobian * direction, axis=-1) for jacobian in jacobians)

        def get_tangent(leaf: Any) -> Any:
            return next(products) if _select_floats(leaf) else np.zeros(leaf.shape, jax.float0)

        results = wrapped(*primals)
        return results, jax.tree.map(get_tangent, results)

    return wrapped


def _select_floats(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype.kind in "fc"]
