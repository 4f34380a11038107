"""Hashes of JAX traces, which identify the code of a stored study or of an executable."""

import functools
import hashlib
import importlib.metadata
import re
import weakref
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.extend.linear_util import WrappedFun
from jax.sharding import AbstractMesh, Mesh, Sharding

from jaxtensor.core.precision import SCOPE_NAME

# Parameters that label an operation without changing it.
_LABELS = ("name", "inline")
# Device layouts and derivative rules do not change the values that a trace computes.
_IGNORED_TYPES = Mesh, AbstractMesh, Sharding, WrappedFun
# JAX shares inner jaxprs between traces, so a second study hashes only the outermost ones.
_hashers: weakref.WeakKeyDictionary[Any, "_TraceHasher"] = weakref.WeakKeyDictionary()


class Fingerprint(NamedTuple):
    """A traced function, without its variable names, comments, line numbers and devices.

    `digest` covers the operations and the exact constants, but not the Python code of a callback.
    `is_opaque` is true if a callback returns values, so that `digest` does not identify the result.
    With `has_batching_rule`, the function calls a `custom_vmap` of the user's.
    """

    digest: str
    has_callback: bool
    is_opaque: bool
    has_batching_rule: bool


def get_versions() -> str:
    """Return the versions of the libraries that implement a trace's operations."""
    found = importlib.metadata.distributions(name="jaxtensor")
    return f"jax {jax.__version__}, jaxtensor {next((d.version for d in found), 'source')}"


def compute_fingerprint(*traces: jax.stages.Traced) -> Fingerprint:
    """Return the fingerprint of traced functions, including their input and output names."""
    hasher = _TraceHasher()
    structures = [str(jax.tree.structure((t.args_info, t.out_info))) for t in traces]
    operations = hasher.describe([traced.jaxpr for traced in traces])
    # This setting changes JAX's random bits, but not the trace.
    digest = _hash([jax.threefry_partitionable.value, structures, operations])
    callbacks = hasher.callbacks
    return Fingerprint(digest, bool(callbacks), any(callbacks), hasher.has_batching_rule)


def _hash(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _hash_constant(constant: Any) -> str:
    if isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
        return f"{constant.dtype} {_hash_constant(jax.random.key_data(constant))}"
    array = np.asarray(constant)
    return f"{array.dtype.name}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


class _TraceHasher:
    """Labels each variable by the hash of its computation, so that statement order is ignored."""

    def __init__(self) -> None:
        self.digest, self.has_batching_rule = "", False
        # For each callback, whether it returns values.
        self.callbacks: set[bool] = set()
        # The arrays that were read and their hashes, by id. They can change in place.
        self.arrays: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> Any:
        """Return the part of a jaxpr, or of an operation's parameter, that decides its result."""
        if value is None or isinstance(value, int | float | str | np.generic | np.dtype):
            return str(value)
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._describe_jaxpr(value)
        if isinstance(value, Set | Mapping):
            items = value.items() if isinstance(value, Mapping) else value
            return sorted(repr(self.describe(item)) for item in items)
        if isinstance(value, np.ndarray | jax.Array):
            return self._record_constant(value)
        if isinstance(value, _IGNORED_TYPES):
            return None
        return re.sub(r"0x[0-9a-f]+", "", repr(value))

    def _describe_jaxpr(self, trace: Any) -> str:
        inner = _hashers.get(trace)
        if not inner or any(_hash_constant(a) != digest for a, digest in inner.arrays.values()):
            inner = _TraceHasher()
            inner.digest, _hashers[trace] = inner._hash_jaxpr(trace), inner
        self.callbacks |= inner.callbacks
        self.has_batching_rule |= inner.has_batching_rule
        self.arrays |= inner.arrays
        return inner.digest

    def _record_constant(self, constant: Any) -> str:
        digest = _hash_constant(constant)
        if not np.isscalar(constant):
            self.arrays[id(constant)] = constant, digest
        return digest

    def _hash_jaxpr(self, trace: Any) -> str:
        jaxpr, constants = (trace.jaxpr, trace.consts) if hasattr(trace, "consts") else (trace, [])
        variables = [*jaxpr.constvars, *jaxpr.invars]
        arguments = enumerate(variables[len(constants) :])
        labels = {v: f"{index} {v.aval.dtype}{v.aval.shape}" for index, v in arguments}
        labels |= zip(variables, map(self._record_constant, constants), strict=False)

        def get_labels(operands: Sequence[Any]) -> list[str]:
            return [
                f"{v.aval.dtype} {self._record_constant(v.val)}" if hasattr(v, "val") else labels[v]
                for v in operands
            ]

        effects = []
        for equation in jaxpr.eqns:
            if "callback" in equation.params or equation.primitive.name == "debug_print":
                self.callbacks.add(bool(equation.outvars))
            if equation.primitive.name == "custom_vmap_call":
                self.has_batching_rule |= SCOPE_NAME not in str(equation.source_info.name_stack)
            parameters = {k: v for k, v in equation.params.items() if k not in _LABELS}
            if equation.primitive.name == "jaxtensor_kernel":
                parameters["operation"] = _trace_kernel_functions(equation)
            description = self.describe(sorted(parameters.items()))
            label = _hash([equation.primitive.name, description, get_labels(equation.invars)])
            updated = [*equation.outvars, *_select_references(equation.invars)]
            labels |= {v: f"{label} {index}" for index, v in enumerate(updated)}
            if equation.effects:
                effects.append(label)
        return _hash([get_labels([*jaxpr.outvars, *_select_references(variables)]), effects])


def _select_references(variables: Sequence[Any]) -> list[Any]:
    """Return the mutable arrays, whose value depends on the operations applied so far."""
    return [variable for variable in variables if hasattr(variable.aval, "inner_aval")]


def _trace_kernel_functions(equation: Any) -> Any:
    """Trace a kernel that takes functions, such as a stopping rule: its label omits them."""
    operation = original = equation.params["operation"]
    while hasattr(original, "inner"):
        original = original.inner
    if not any(map(callable, original.options)):
        return None
    avals = [variable.aval for variable in equation.invars]
    operands = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    with jax.enable_x64(operation.x64):
        return jax.make_jaxpr(functools.partial(operation.evaluate, "reference"))(operands)
