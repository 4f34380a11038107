"""Conversion of arguments to float arrays and models, with validation."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker, build_unit_weights, require_matching_factors
from jaxtensor.core.kernels.sharding import may_be_sharded

_MASKED_FITS = (
    "Only hooi, fit_cp, orthogonal_cp, power_iteration and cross_validate_rank take a mask."
)
_NON_FINITE_ADVICE = {
    "tensor": f"If they are missing values, pass mask=np.isfinite(tensor). {_MASKED_FITS}",
    "slices": "If they are missing values, pass mask=np.isfinite(slices).",
}


def is_traced(value: Any) -> bool:
    """Whether `value` is a JAX tracer."""
    return isinstance(value, jax.core.Tracer)


def require_dense(values: Any, name: str) -> None:
    """Refuse the sparse arrays of SciPy, JAX and PyData."""
    if hasattr(values, "todense"):
        raise TypeError(
            f"{name} is sparse ({type(values).__name__}); convert it to a dense array with "
            f"{name}.todense(). If its zeros are missing values, also pass a mask."
        )


def require_unsharded(tensor: Array, subject: str) -> None:
    """Refuse a tensor that is split over Explicit mesh axes."""
    if any(jax.typeof(tensor).sharding.spec):
        raise ValueError(f"{subject} needs the whole tensor on one device; it is sharded.")


def as_real_array(values: Any, name: str) -> Any:
    """Convert to an array of floats, integers or booleans, leaving host data in NumPy."""
    if not isinstance(values, Array):
        require_dense(values, name)
        nested = jax.tree.leaves(values) if isinstance(values, list | tuple) else [values]
        parts = [part for part in nested if not isinstance(part, float | int)]
        if n_masked := sum(np.ma.count_masked(part) for part in parts if np.ma.is_masked(part)):
            raise ValueError(
                f"{name} has {n_masked} masked entries, but must be complete here. {_MASKED_FITS}"
            )
        traced = any(map(is_traced, parts))
        try:
            values = jnp.asarray(values) if traced else np.asarray(values)
        except ValueError as error:
            raise ValueError(f"{name} must be rectangular: its rows differ in length.") from error
        # pandas gives objects for a table whose columns differ in type, or could hold NA.
        if values.dtype == object and all(isinstance(x, numbers.Real) for x in values.flat):
            values = values.astype(float)

    if values.dtype in (np.float32, np.float64):
        return values
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is complex ({values.dtype}); jaxtensor handles real data only.")
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {values.dtype}.")
    return values


def as_jax_array(values: Any, dtype: Any) -> Array:
    """Return `jnp.asarray(values, dtype)`, which would compile a conversion of concrete values."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if any(map(is_traced, jax.tree.leaves(values))):
        return jnp.asarray(values, dtype)
    if not isinstance(values, Array):
        return jax.device_put(np.array(values, dtype))
    return values if values.dtype == dtype and not values.weak_type else _convert(values, dtype)


@jit(static_argnums=1)
def _convert(values: Array, dtype: np.dtype) -> Array:
    return jnp.asarray(values, dtype)


def as_float_array(values: Any, name: str, *, for_jit: bool = False) -> Array:
    """Convert to float32 or float64. Integers and booleans become JAX's default float.

    With `for_jit`, host data stays in NumPy, which a jitted function accepts several times faster.
    """
    values = as_real_array(values, name)
    narrow = values.dtype.itemsize <= 4 and jnp.issubdtype(values.dtype, jnp.floating)
    dtype = np.dtype(np.float32 if narrow else np.float64)
    available = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(values, np.ndarray):
        if available != dtype and values.dtype.kind == "f" and values.size:
            require_float32_range(values, name)
        values = values.astype(available, copy=False)
        if for_jit:
            return values
        if values.ndim:
            return jnp.asarray(values)
    return as_jax_array(values, available)


def require_float32_range(values: np.ndarray, name: str) -> None:
    """Refuse floats that float32 would turn into inf, or into zeros."""
    largest = np.float64(max(float(values.max()), -float(values.min())))
    limits = np.finfo(np.float32)
    if 0 < largest < limits.tiny / limits.eps or limits.max < largest < np.inf:
        raise ValueError(
            f"{name} has values of size {largest:.3g}, outside the range of float32, in which JAX "
            "computes by default. Rescale it, or call jax.config.update('jax_enable_x64', True)."
        )


def as_tensor(values: Any, *, for_jit: bool = False) -> Array:
    """Convert to a float array with at least two modes, none of them empty."""
    tensor = as_float_array(values, "tensor", for_jit=for_jit)
    if tensor.ndim < 2 or tensor.size == 0:
        raise ValueError(
            f"tensor has shape {tensor.shape}; it needs at least two modes, none of them empty."
        )
    return tensor


def require_finite(array: Array, name: str) -> None:
    """Refuse NaN and inf, unless the array is traced."""
    if is_traced(array):
        return
    is_invalid = ~(jnp.isfinite(array) if may_be_sharded(array) else np.isfinite(np.asarray(array)))
    if is_invalid.any():
        raise ValueError(
            f"{name} has {is_invalid.sum()} NaN or infinite entries, the first at "
            f"{_find_first_index(is_invalid)}. "
            + _NON_FINITE_ADVICE.get(name, "Drop or replace them.")
        )


def require_finite_parts(model: Any, name: str) -> None:
    """Refuse NaN and inf in any array of a model."""
    for part in jax.tree.leaves(model):
        require_finite(part, name)


def _find_first_index(flags: Any) -> tuple[int, ...]:
    """Return the index of the first true flag, by reductions that gather no shards."""
    if not flags.ndim:
        return ()
    index = int(flags.any(axis=tuple(range(1, flags.ndim))).argmax())
    row = (np.arange(len(flags)) == index).reshape(-1, *[1] * (flags.ndim - 1))
    return index, *_find_first_index((flags & row).any(axis=0))


def require_directions(factor: Array, name: str) -> None:
    """Refuse a column of zeros, unless the array is traced."""
    if not is_traced(factor) and not np.asarray(factor).any(axis=0).all():
        raise ValueError(f"{name} has a column of zeros, which gives no direction.")


def as_indices(values: Any, shape: Sequence[int]) -> Array:
    """Convert to integers of shape (..., order), each row the position of one entry.

    Negative indices count from the end. Traced indices are not checked for range.
    """
    traced = any(map(is_traced, jax.tree.leaves(values)))
    indices = jnp.asarray(values) if traced else np.asarray(values)
    if indices.dtype.kind not in "iu" or indices.shape[-1:] != (len(shape),):
        raise ValueError(
            f"indices must be integers of shape (..., {len(shape)}), one row per entry, not "
            f"{indices.dtype} of shape {indices.shape}. For a boolean mask, pass np.argwhere(mask)."
        )
    sizes = np.array(shape)
    if not traced and (outside := ((indices < -sizes) | (indices >= sizes)).any(axis=-1)).any():
        raise ValueError(f"index {indices[outside][0].tolist()} is outside shape {tuple(shape)}.")
    offsets = np.broadcast_to(sizes, indices.shape).astype(np.int32)
    indices = indices.astype(np.int32)
    return as_jax_array(
        (jnp if traced else np).where(indices < 0, indices + offsets, indices), np.int32
    )


def as_mask_array(mask: Any, shape: tuple[int, ...]) -> Any:
    """Convert to an array that broadcasts to `shape`, leaving host data in NumPy."""
    require_dense(mask, "mask")
    traced = any(map(is_traced, jax.tree.leaves(mask)))
    flags = jnp.asarray(mask) if traced else np.asarray(np.ma.filled(mask, 0))
    sizes = zip(flags.shape[::-1], shape[::-1], strict=False)
    if flags.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"mask has shape {flags.shape}, which does not broadcast to {shape}.")
    return flags


def as_weight_tensor(values: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> Array:
    """Convert to a finite array of exactly this shape."""
    weights = as_float_array(values, name)
    if weights.shape != shape:
        raise ValueError(f"{name} has shape {weights.shape}; expected {shape}.")
    require_finite(weights, name)
    return weights.astype(dtype)


def as_number_or_array(values: Any, name: str, shape: tuple[int, ...]) -> Array:
    """Convert to one finite number, or to a finite array of this shape."""
    array = as_float_array(values, name)
    if array.shape not in ((), shape):
        alternative = f" or {shape}" if shape else ""
        raise ValueError(f"{name} has shape {array.shape}; expected one number{alternative}.")
    require_finite(array, name)
    return array


def as_factor(values: Any, shape: tuple[int, int], name: str) -> Array:
    """Convert to a (dimension, rank) matrix. A vector is one column."""
    factor = as_float_array(values, name, for_jit=True)
    if factor.shape != shape and (factor.shape, shape[1]) != (shape[:1], 1):
        raise ValueError(f"{name} has shape {factor.shape}; expected (dimension, rank) = {shape}.")
    require_finite(factor, name)
    return factor if factor.ndim == 2 else factor.reshape(shape)


def get_factors(values: Any) -> Any:
    """Return the factors of a fit, a model or a (core or weights, factors) pair, else `values`."""
    values = getattr(values, "model", values)
    is_pair = isinstance(values, tuple | list) and len(values) == 2
    if is_pair and isinstance(values[1], tuple | list) and all(np.ndim(f) == 2 for f in values[1]):
        return values[1]
    return getattr(values, "factors", values)


def as_factors(values: Any, shape: Sequence[int], rank: Sequence[int], name: str) -> list[Array]:
    """Convert a model, or a list of factors, to one (dimension, rank) matrix per mode."""
    factors = get_factors(values)
    if not isinstance(factors, Sequence) or len(factors) != len(shape):
        raise ValueError(f"{name} must be a model or a list of {len(shape)} factors, one per mode.")
    return [
        as_factor(factor, (shape[mode], rank[mode]), f"factor {mode} of {name}")
        for mode, factor in enumerate(factors)
    ]


def is_cp_model(model: Any) -> bool:
    """Whether `model` has weights, or is a pair (weights, factors) whose weights may be None."""
    if isinstance(model, tuple | list) and not hasattr(model, "factors"):
        return get_factors(model) is not model and (model[0] is None or np.ndim(model[0]) == 1)
    return hasattr(model, "weights")


def as_tucker(model: Any, name: str) -> Tucker:
    """Convert anything that unpacks as (core, factors) to one unbatched Tucker model."""
    if is_cp_model(model):
        raise TypeError(f"{name} must be a Tucker model, not a CP model.")
    return _convert_model(model, name, Tucker)


def as_cp(model: Any, name: str) -> CP:
    """Convert anything that unpacks as (weights, factors) to one unbatched CP model."""
    if hasattr(model, "core"):
        raise TypeError(f"{name} must be a CP model, not a Tucker model.")
    return _convert_model(model, name, CP)


def as_model(model: Any, name: str) -> Tucker | CP:
    """Convert a fit or a model of either format."""
    model = getattr(model, "model", model)
    return as_cp(model, name) if is_cp_model(model) else as_tucker(model, name)


def _convert_model(model: Any, name: str, model_type: Any) -> Any:
    """Unpack `model` into a `model_type` whose arrays have one float type and matching shapes."""
    kind, first = model_type.__name__, model_type._fields[0]
    try:
        leading, factors = model
        factors = list(factors)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a {kind} model or a pair ({first}, factors), not "
            f"{type(model).__name__}."
        ) from error
    parts = [as_float_array(factor, f"a factor of {name}", for_jit=True) for factor in factors]
    if model_type is CP and leading is None and parts:
        leading = build_unit_weights(parts)
    parts.insert(0, as_float_array(leading, f"the {first} of {name}", for_jit=True))
    dtype = np.result_type(*(part.dtype for part in parts))
    leading, *factors = (part if part.dtype == dtype else part.astype(dtype) for part in parts)
    converted = model_type(leading, factors)
    require_matching_factors(converted, name)
    return converted
