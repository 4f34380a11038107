"""NumPy implementations of JAX's primitives, with XLA's semantics.

A rule takes an equation and its parameters as explicit keywords. It returns the function of the
operands, or None for a case that it does not implement. No function writes to an operand.
"""

from collections.abc import Callable
from typing import Any

from jaxtensor.core.interpreter.rules import (
    elementwise,
    indexing,
    linalg,
    random,
    reductions,
    structure,
)

_MODULES = elementwise, indexing, linalg, random, reductions, structure
RULES: dict[str, Any] = {name: rule for m in _MODULES for name, rule in m.RULES.items()}
# These parameters do not change a result on one CPU.
_IGNORED_PARAMETERS = {
    "indices_are_sorted",
    "is_stable",
    "out_sharding",
    "precision",
    "sharding",
    "unique_indices",
    "weak_type",
}


def find_function(equation: Any) -> Callable[..., Any] | None:
    """Return the NumPy function of an equation, or None for an unknown primitive or option."""
    rule = RULES.get(equation.primitive.name)
    if rule is None:
        return None
    code = rule.__code__
    names = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    keywords = {}
    for name, value in equation.params.items():
        if name in names:
            keywords[name] = value
        elif value is not None and name not in _IGNORED_PARAMETERS:
            return None
    is_complete = len(keywords | (rule.__kwdefaults__ or {})) == len(names)
    return rule(equation, **keywords) if is_complete else None
