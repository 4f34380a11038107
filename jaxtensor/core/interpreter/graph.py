"""A jaxpr as one flat list of operations, without calls, duplicates or unused results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxtensor.core.interpreter.values import (
    UnsupportedProgramError,
    convert_to_numpy,
    get_storage_dtype,
    needs_x64,
)

# Primitives that only call the jaxpr in this parameter.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_identities = {"stop_gradient", "copy", "name"}
_expansions: dict[str, Callable[[Any], Any]] = {}


class Operation(NamedTuple):
    """An equation, with the indices of its operands and results among a graph's values."""

    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def register_identity(primitive: Any) -> None:
    """Declare that on a CPU the primitive returns its operands."""
    _identities.add(primitive.name)


def register_expansion(primitive: Any, expand: Callable[[Any], Any]) -> None:
    """Declare that an equation of the primitive equals the closed jaxpr `expand(equation)`."""
    _expansions[primitive.name] = expand


class Graph:
    """Values are indices into `avals`. The first `input_count` are the arguments."""

    def __init__(self, jaxpr: Any) -> None:
        self.avals: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._operations: list[Operation] = []
        self._known: dict[Any, tuple[int, ...]] = {}
        self._sources: list[Any] = []
        inputs = self._add_values(getattr(jaxpr, "jaxpr", jaxpr).invars)
        self.input_count = len(inputs)
        self.outputs = self._inline(jaxpr, inputs)
        self.operations = remove_unused(self._operations, self.outputs)
        del self._operations, self._known, self._sources

    def _add_values(self, variables: Sequence[Any]) -> tuple[int, ...]:
        first = len(self.avals)
        for variable in variables:
            if not hasattr(variable.aval, "dtype"):
                raise UnsupportedProgramError(f"type {variable.aval}")
            get_storage_dtype(variable.aval.dtype)
            self.avals.append(variable.aval)
        return tuple(range(first, len(self.avals)))

    def _add_constant(self, variable: Any, value: Any) -> int:
        get_storage_dtype(variable.aval.dtype)
        array = convert_to_numpy(value, variable.aval)
        key = variable.aval.dtype, id(value) if array.ndim else array.tobytes()
        if key not in self._known:
            self._known[key] = self._add_values([variable])
            self.constants[self._known[key][0]] = array
            # An id is unique only while its object lives.
            self._sources.append(value)
        return self._known[key][0]

    def _inline(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        if jaxpr.effects:
            raise UnsupportedProgramError(f"effects {jaxpr.effects}")
        indices = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, constants, strict=True):
            indices[variable] = self._add_constant(variable, value)

        def get_indices(variables: Sequence[Any]) -> list[int]:
            return [
                self._add_constant(v, v.val) if isinstance(v, Literal) else indices[v]
                for v in variables
            ]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, tuple(get_indices(equation.invars)))
            indices.update(zip(equation.outvars, outputs, strict=True))
        return get_indices(jaxpr.outvars)

    def _add_equation(self, equation: Any, inputs: tuple[int, ...]) -> Sequence[int]:
        name, parameters = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._inline(parameters[_CALLS[name]], inputs)
        if name in _expansions:
            return self._inline(_expansions[name](equation), inputs)
        if name == "call_hi_primitive":
            return self._inline(_expand_composite(equation), inputs)
        if name == "custom_linear_solve":
            lengths = parameters["const_lengths"]
            first = lengths.matvec + lengths.vecmat
            operands = inputs[first : first + lengths.solve] + inputs[sum(lengths) :]
            return self._inline(parameters["jaxprs"].solve, operands)
        if name in _identities or self._changes_only_weak_type(equation, inputs):
            return inputs
        key = name, inputs, *parameters.items()
        try:
            outputs = self._known.get(key)
        except TypeError:
            key, outputs = (id(equation), inputs), None
        if outputs is None:
            outputs = self._known[key] = self._add_values(equation.outvars)
            self._operations.append(Operation(equation, inputs, outputs))
        return outputs

    def _changes_only_weak_type(self, equation: Any, inputs: tuple[int, ...]) -> bool:
        if equation.primitive.name != "convert_element_type":
            return False
        return np.dtype(equation.params["new_dtype"]) == self.avals[inputs[0]].dtype


def _expand_composite(equation: Any) -> Any:
    """Trace the definition of an operation that JAX writes in terms of primitives."""
    avals = [variable.aval for variable in equation.invars]
    with jax.enable_x64(needs_x64([*avals, *(variable.aval for variable in equation.outvars)])):
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        return jax.make_jaxpr(expand)(*avals)


def remove_unused(operations: Sequence[Any], outputs: Sequence[int]) -> list[Any]:
    """Return the operations on which `outputs` depend."""
    needed, kept = set(outputs), []
    for operation in reversed(operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]
