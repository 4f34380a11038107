"""Conversion between JAX arrays and the NumPy values that the interpreter computes with.

A Threefry key is one uint64, so that every structural operation applies to keys unchanged.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

KEY_IMPLEMENTATION = "threefry2x32"
_KEY_DTYPE_NAME = "key<fry>"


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
    array = np.asarray(value, aval.dtype)
    return array if array.ndim else array[()]


def convert_to_jax(values: list[Any], avals: list[Any]) -> list[Any]:
    """Return JAX arrays that share no memory with `values`."""
    arrays = jax.device_put(list(map(_copy_for_jax, values, avals)))
    return [
        jax.random.wrap_key_data(array, impl=KEY_IMPLEMENTATION) if is_key(aval.dtype) else array
        for array, aval in zip(arrays, avals, strict=True)
    ]


def _copy_for_jax(value: Any, aval: Any) -> Any:
    if is_key(aval.dtype):
        return unpack_key(value).copy()
    # Only a Python number keeps a weak type.
    if aval.weak_type and not aval.shape:
        if jax.typeof(number := value.item()).dtype == aval.dtype:
            return number
    return np.array(value, order="C")
