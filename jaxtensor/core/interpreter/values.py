"""Conversion between JAX arrays and the NumPy values that the interpreter computes with.

A Threefry key is one uint64, so that every structural operation applies to keys unchanged.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

KEY_IMPLEMENTATION = "threefry2x32"
_KEY_DTYPE_NAME = "key<fry>"
_PYTHON_TYPES: dict[str, Any] = {"i": int, "f": float, "c": complex}


class UnsupportedProgramError(Exception):
    """The program has a value or an effect that NumPy cannot represent."""


@functools.cache
def get_storage_dtype(dtype: Any) -> np.dtype:
    """Return the NumPy type that holds values of a JAX type."""
    if dtype.name == _KEY_DTYPE_NAME:
        return np.dtype(np.uint64)
    # Half precision and extension types round differently in NumPy, or have no arithmetic.
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc" or dtype == np.float16:
        raise UnsupportedProgramError(f"type {dtype}")
    return dtype


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of random keys."""
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def needs_x64(avals: Iterable[Any]) -> bool:
    """Whether JAX's 64-bit setting is on, or these types need it: a program may have such parts."""
    dtypes = (aval.dtype for aval in avals if isinstance(getattr(aval, "dtype", None), np.dtype))
    return jax.enable_x64.value or any(jax.dtypes.canonicalize_dtype(d) != d for d in dtypes)


def pack_key(words: Any) -> Any:
    """Return the keys whose two words lie along the last axis."""
    return np.ascontiguousarray(words).view(np.uint64)[..., 0]


def unpack_key(key: Any) -> np.ndarray:
    """Undo `pack_key`."""
    return np.ascontiguousarray(np.asarray(key)[..., None]).view(np.uint32)


def convert_to_numpy(value: Any, aval: Any) -> Any:
    """Return a NumPy array or scalar of the type `aval`, without a copy if possible."""
    if is_key(aval.dtype):
        return pack_key(np.asarray(jax.random.key_data(value)))[()]
    # Another memory layout would change the order of sums, and so the last bits.
    array = np.asarray(value, aval.dtype, order="C")
    return array if array.ndim else array[()]


def convert_to_jax(values: list[Any], avals: list[Any]) -> list[Any]:
    """Return JAX arrays that share no memory with `values`."""
    return list(map(_restore_type, jax.device_put(list(map(_copy, values, avals))), avals))


def _copy(value: Any, aval: Any) -> Any:
    if is_key(aval.dtype):
        return unpack_key(value).copy()
    # A Python number has a weak type, without the compilation that a conversion takes.
    return value.item() if _is_weak(aval) and not aval.shape else np.array(value, order="C")


def _restore_type(array: jax.Array, aval: Any) -> jax.Array:
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(array, impl=KEY_IMPLEMENTATION)
    if aval.shape and _is_weak(aval):
        return convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=True, sharding=None
        )
    return array


def _is_weak(aval: Any) -> bool:
    """Whether `aval` is the weak type of a Python number."""
    python_type = _PYTHON_TYPES.get(aval.dtype.kind) if aval.weak_type else None
    return python_type is not None and jax.dtypes.canonicalize_dtype(python_type) == aval.dtype
