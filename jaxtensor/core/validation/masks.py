"""Conversion and validation of masks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.validation.arrays import as_mask_array, as_tensor, is_traced, require_dense
from jaxtensor.core.validation.labels import align_broadcast


def split_mask(values: Any, mask: Any) -> tuple[Array, Array | None]:
    """Return a tensor, and a boolean mask of its observed entries or None if all are known to be.

    The mask broadcasts to the tensor. It joins `mask` with that of a NumPy masked array.
    A traced mask with values other than 0 and 1 cannot raise, and makes the tensor NaN.
    """
    require_dense(values, "tensor")
    mask, missing = align_broadcast(mask, values, "mask"), None
    parts = jax.tree.leaves(values) if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        values, missing = _split_masked_array(values)
    if mask is None and missing is None:
        return as_tensor(values, for_jit=True), None

    if not any(isinstance(part, Array) for part in parts):
        values = np.asarray(values)
    shape = np.shape(values) if hasattr(values, "shape") else as_tensor(values).shape
    flags = as_mask_array(True if mask is None else mask, shape)
    observed = _as_boolean_mask(flags)
    observed = observed if missing is None else observed & ~missing
    if not is_traced(observed) and np.all(np.asarray(observed)):
        return as_tensor(values), None
    if isinstance(values, np.ndarray) and values.itemsize > 4 and not is_traced(observed):
        # Values at missing entries must not fail the float32 range check.
        values = np.where(observed, values, 0)
    tensor = as_tensor(values)
    if is_traced(flags) and flags.dtype != bool:
        tensor = _invalidate_unless_binary(tensor, flags)
    return tensor, jnp.asarray(observed)


def _split_masked_array(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and the missing-entry flags of a masked array, or of nested lists of them."""
    if not isinstance(values, list | tuple):
        return np.ma.getdata(values), np.ma.getmaskarray(values)
    data, missing = zip(*map(_split_masked_array, values), strict=True)
    return np.stack(data), np.stack(missing)


def _as_boolean_mask(flags: Any) -> Any:
    """Return `flags != 0`, refusing concrete values other than 0 and 1."""
    if flags.dtype == bool:
        return flags
    rule = "mask must hold true or 1 where observed, and false or 0 where missing"
    if flags.dtype.kind not in "iuf":
        raise ValueError(f"{rule}, but its dtype is {flags.dtype}.")
    if not is_traced(flags) and (invalid := flags[(flags != 0) & (flags != 1)]).size:
        raise ValueError(
            f"{rule}, but it has {invalid.size} other values, such as {invalid[0]:g}. For counts "
            "of observations, pass mask=counts > 0."
        )
    return flags != 0


@jit
def _invalidate_unless_binary(tensor: Array, flags: Array) -> Array:
    """Return NaN if a flag is neither 0 nor 1, so that every result reports a failure."""
    return jnp.where(jnp.all((flags == 0) | (flags == 1)), tensor, jnp.nan)


def require_entries(mask: Any, rank: Sequence[int], names: Sequence[str] | None) -> None:
    """Refuse a slice with fewer observed entries than its row of the factor has unknowns."""
    flags = np.asarray(mask)
    for mode, mode_rank in enumerate(rank):
        counts = flags.sum(axis=tuple(k for k in range(flags.ndim) if k != mode))
        if not (indices := np.flatnonzero(counts < mode_rank)).size:
            continue
        label, count = f"mode {mode}" + (f" ({names[mode]})" if names else ""), counts[indices[0]]
        state = f"has only {count} observed entries" if count else "is fully masked"
        others = f" That mode has {len(indices)} such slices, starting {indices[:6].tolist()}."
        raise ValueError(
            f"slice {indices[0]} of {label} {state}; rank {mode_rank} needs at least {mode_rank} "
            f"entries in every slice.{others * (len(indices) > 1)} Drop such slices. In `mask`, "
            "true means observed."
        )
