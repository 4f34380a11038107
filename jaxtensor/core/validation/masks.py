"""Conversion and validation of masks."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.validation.arrays import as_tensor, is_traced, require_dense
from jaxtensor.core.validation.labels import align_dimension


def split_mask(values: Any, mask: Any) -> tuple[Array, Array | None]:
    """Return a tensor, and a boolean mask of its observed entries or None if all are known to be.

    The mask broadcasts to the tensor. It joins `mask` with that of a NumPy masked array.
    """
    require_dense(values, "tensor")
    require_dense(mask, "mask")
    mask, missing = _align_mask(mask, values), None
    parts = jax.tree.leaves(values) if isinstance(values, list | tuple) else [values]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        values, missing = _split_masked_array(values)
    if mask is None and missing is None:
        return as_tensor(values, for_jit=True), None

    if not any(isinstance(part, Array) for part in parts):
        values = np.asarray(values)
    shape = np.shape(values) if hasattr(values, "shape") else as_tensor(values).shape
    observed: Any = True if mask is None else _as_boolean_mask(mask, shape)
    observed = observed if missing is None else observed & ~missing
    if not is_traced(observed) and np.all(np.asarray(observed)):
        return as_tensor(values), None
    if isinstance(values, np.ndarray) and values.itemsize > 4 and not is_traced(observed):
        # Values at missing entries must not fail the float32 range check.
        values = np.where(observed, values, 0)
    return as_tensor(values), jnp.asarray(observed)


def _split_masked_array(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the data and the missing-entry flags of a masked array, or of nested lists of them."""
    if not isinstance(values, list | tuple):
        return np.ma.getdata(values), np.ma.getmaskarray(values)
    data, missing = zip(*map(_split_masked_array, values), strict=True)
    return np.stack(data), np.stack(missing)


def _align_mask(mask: Any, tensor: Any) -> Any:
    """Align a labelled mask with the dimensions and the labels of a labelled tensor."""
    if not hasattr(tensor, "dims") or not hasattr(mask, "dims"):
        return mask
    names = tensor.dims
    if not set(mask.dims) <= set(names):
        raise ValueError(f"mask has dimensions {mask.dims}, but the tensor has {tuple(names)}.")
    for name in mask.dims:
        if name in mask.indexes and name in tensor.indexes:
            # One mask can serve several selections from a data set.
            mask = mask.isel({name: mask.indexes[name].isin(tensor.indexes[name])})
            mask = align_dimension(mask, name, tensor.indexes[name], "mask")
    return mask.expand_dims([name for name in names if name not in mask.dims]).transpose(*names)


def _as_boolean_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    traced = any(map(is_traced, jax.tree.leaves(mask)))
    flags = jnp.asarray(mask) if traced else np.asarray(np.ma.filled(mask, 0))
    sizes = zip(flags.shape[::-1], shape[::-1], strict=False)
    if flags.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"mask has shape {flags.shape}, which does not broadcast to {shape}.")
    if flags.dtype == bool:
        return flags
    if flags.dtype.kind not in "iuf" or not (traced or np.all((flags == 0) | (flags == 1))):
        raise ValueError("mask must hold true or 1 where observed, and false or 0 where missing.")
    return flags != 0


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
