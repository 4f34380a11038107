"""Rewriting a trace so that a CPU decomposes one matrix of a batch at a time.

JAX's batched SVD waits on the thread pool that it runs in, so two at once can deadlock.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun


def serialize_svd(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the jitted `function`, with a loop in place of each batched SVD."""

    def call(*arguments: Any) -> Any:
        traced = function.trace(*arguments)  # type: ignore[attr-defined]
        if (rewritten := _rewrite(traced.jaxpr)) is traced.jaxpr:
            return function(*arguments)
        results = jaxpr_as_fun(rewritten)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(traced.out_tree, results)

    return call


def _rewrite(value: Any) -> Any:
    """Return a jaxpr or another parameter with its SVDs rewritten, or itself if it has none."""
    if isinstance(value, Jaxpr):
        equations = [_rewrite_equation(equation) for equation in value.eqns]
        is_same = all(new is old for new, old in zip(equations, value.eqns, strict=True))
        return value if is_same else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        jaxpr = _rewrite(value.jaxpr)
        return value if jaxpr is value.jaxpr else ClosedJaxpr(jaxpr, value.consts)
    if isinstance(value, tuple):
        items = [_rewrite(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", tuple)(items)
    return value


def _rewrite_equation(equation: Any) -> Any:
    if equation.primitive.name == "svd" and equation.invars[0].aval.ndim > 2:
        loop = jax.jit(functools.partial(_decompose_each, equation))
        (call,) = jax.make_jaxpr(loop)(equation.invars[0].aval).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    parameters = {name: _rewrite(value) for name, value in equation.params.items()}
    is_same = all(parameters[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=parameters)


def _decompose_each(equation: Any, matrices: Array) -> list[Array]:
    if matrices.ndim == 2:
        return equation.primitive.bind(matrices, **equation.params)
    return lax.map(functools.partial(_decompose_each, equation), matrices)
