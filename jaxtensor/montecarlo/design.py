"""Conditions: which of their values are compiled in, and the random keys they lead to."""

import copy
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.threefry import encrypt_counters
from jaxtensor.core.validation.options import as_integer, as_key

Condition = Mapping[str, Any]


def build_design(**factors: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the full factorial design: one condition for each combination of levels.

    Parameters
    ----------
    **factors
        The levels of each factor, as a list, a tuple, a range or an array.

    Returns
    -------
    list of dict
        Conditions for `simulate`. The last factor varies fastest.

    Examples
    --------
    >>> build_design(size=[20, 50], strength=[10.0])
    [{'size': 20, 'strength': 10.0}, {'size': 50, 'strength': 10.0}]
    """
    levels = []
    for name, values in factors.items():
        if isinstance(values, str | Mapping) or not np.iterable(values):
            raise TypeError(f"{name} must be a list of levels, such as {name}=[{values!r}].")
        # Iterating over a JAX array would turn integer levels into traced values.
        levels.append(list(np.asarray(values) if isinstance(values, Array) else values))
        if not levels[-1]:
            raise ValueError(f"{name} must have at least one level, not {values!r}.")
    return as_design(dict(zip(factors, row, strict=True)) for row in itertools.product(*levels))


def as_seed(seed: Any) -> int:
    """Return a non-negative integer. A typed JAX key stands for the integer of its words."""
    if isinstance(seed, Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return int.from_bytes(np.asarray(jax.random.key_data(as_key(seed)), ">u4").tobytes())
    return as_integer(seed, "seed", 0)


def as_design(design: Any) -> list[dict[str, Any]]:
    """Return a deep copy of a list of distinct conditions. None is one condition without values."""
    if design is None or isinstance(design, Mapping):
        design = [design or {}]
    conditions = list(design) if np.iterable(design) else []
    if not conditions or not all(isinstance(condition, Mapping) for condition in conditions):
        raise TypeError(
            "design must be a non-empty list of dicts, such as [{'p': 20}, {'p': 50}]. "
            "For a data frame, use .to_dict('records')."
        )
    first_indices: dict[str, int] = {}
    for index, condition in enumerate(conditions):
        earlier = first_indices.setdefault(serialize_value(condition), index)
        if earlier != index:
            raise ValueError(
                f"conditions {earlier} and {index} are both {condition}, so they would draw the "
                "same replicates. Raise n_replicates instead."
            )
    copies = [dict(condition) for condition in conditions]
    # JAX arrays are immutable, and the memo keeps them from being copied.
    memo = {id(leaf): leaf for leaf in jax.tree.leaves(copies) if isinstance(leaf, Array)}
    return copy.deepcopy(copies, memo)


def split_condition(condition: Condition) -> tuple[dict[str, Any], dict[str, Array]]:
    """Separate the values to compile in from the floats and arrays, which are traced."""
    traced = {
        name: _as_traced_value(name, value)
        for name, value in condition.items()
        if isinstance(value, float | np.floating | np.ndarray | Array)
    }
    static = {name: value for name, value in condition.items() if name not in traced}
    return {name: _uncommit_arrays(value) for name, value in static.items()}, traced


def _uncommit_arrays(value: Any) -> Any:
    """Release a value's JAX arrays from their devices, which may differ from the study's."""

    def is_committed(leaf: Any) -> bool:
        return isinstance(leaf, Array) and leaf.committed

    def uncommit(leaf: Any) -> Any:
        return jnp.asarray(np.asarray(leaf)) if is_committed(leaf) else leaf

    # Mapping sorts a dict's keys, so other values are returned as they are.
    return (
        jax.tree.map(uncommit, value) if any(map(is_committed, jax.tree.leaves(value))) else value
    )


def _as_traced_value(name: str, value: Any) -> Array:
    """Convert to JAX's type, refusing values that it would wrap, or round to 0 or inf."""
    if not isinstance(value, Array):
        given = np.asarray(value)
        with np.errstate(over="ignore"):
            cast = given.astype(jax.dtypes.canonicalize_dtype(given.dtype))
        is_lost = cast != given
        if given.dtype.kind in "fc":
            is_lost &= np.isinf(cast) | (cast == 0)
        if is_lost.any():
            raise ValueError(
                f"design value {name!r} holds {given[is_lost].flat[0]}, which does not fit in "
                f"{cast.dtype}. Call jax.config.update('jax_enable_x64', True)."
            )
    return jax.device_put(_uncommit_arrays(value))


def compute_compilation_signature(condition: Condition) -> str:
    """Return a text that is equal for conditions that can share a compilation."""
    static, traced = split_condition(condition)
    types = {name: jax.typeof(value) for name, value in traced.items()}
    # A repr shows types, but abbreviates the arrays inside a tuple or a model.
    return repr(sorted({**static, **types}.items())) + serialize_value(static)


def derive_stream(seed: int, condition: Condition, common_random_numbers: bool) -> np.ndarray:
    """Return the two key words that all replicates of a condition derive their keys from."""
    text = serialize_value({} if common_random_numbers else condition)
    digest = hashlib.sha256(f"{seed}:{text}".encode()).digest()
    return np.frombuffer(digest[:8], dtype="<u4").astype(np.uint32)


@jit
def derive_key(words: Array, index: Array) -> Array:
    """Return `jax.random.fold_in` of a stream and a uint32 index, as one fused kernel."""
    data = jnp.stack(encrypt_counters(words, jnp.zeros_like(index), index))
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def replicate_key(
    seed: int | Array, condition: Condition, index: int, *, common_random_numbers: bool = False
) -> Array:
    """Return the key that `simulate` gives to one replicate of a condition.

    Parameters
    ----------
    seed, common_random_numbers
        As given to `simulate`.
    condition
        The order of its names does not matter, nor whether a value is written as 2 or 2.0, or as
        a list, a tuple or an array.
    index
        The replicate's index, from 0.
    """
    words = jnp.asarray(derive_stream(as_seed(seed), condition, common_random_numbers))
    return derive_key(words, np.uint32(as_integer(index, "index", 0)))


def hash_value(value: Any) -> str:
    """Return the SHA-256 hash of `serialize_value(value)`, in hexadecimal."""
    return hashlib.sha256(serialize_value(value).encode()).hexdigest()


def serialize_value(value: Any) -> str:
    """Return a text that is equal for equal values, whatever their types."""
    return json.dumps(_normalize_value(value), sort_keys=True)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | Array):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _normalize_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"a condition holds {value!r}. Keys are derived from its values, so they must be numbers, "
        "strings, None, or arrays, lists and string-keyed dicts of those. Refer to a function or a "
        "dtype by name."
    )
