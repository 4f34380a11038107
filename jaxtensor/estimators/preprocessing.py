"""Centring across modes and scaling within modes (Bro and Smilde, 2003).

Host data is processed by NumPy in float64, so that a large offset costs no digits, and JAX data by
the same functions under jit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.iterate import run_bounded_while
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import (
    as_model,
    as_real_array,
    is_cp_model,
    is_traced,
    require_finite,
)
from jaxtensor.core.validation.labels import (
    align_broadcast,
    align_model,
    find_alignment,
    format_mode,
    get_labels,
    have_same_labels,
    read_labels,
    resolve_mode,
)
from jaxtensor.core.validation.masks import split_mask

Modes = int | str | Sequence[int | str] | None

_MAX_SWEEPS = 200
# In machine epsilons: the change that ends the sweeps, and a slice that is only rounding error.
_ROUNDING_EPSILONS = 16


@pytree_dataclass
class Standardization:
    """The map `(tensor - sum(offsets)) / prod(scales)`.

    Attributes
    ----------
    offsets
        For each centred mode, an array with size 1 in that mode.
    scales
        For each scaled mode, an array with size 1 in all other modes.
    shape, mode_names, coordinates
        The shape and the labels of the data.
    """

    offsets: list[Any]
    scales: list[Any]
    shape: tuple[int, ...] = static_field()
    mode_names: tuple[str, ...] | None = static_field(default=None)
    coordinates: Any = static_field(default=None)

    def apply(self, tensor: Any) -> Any:
        """Standardise other data with these offsets and scales.

        Parameters
        ----------
        tensor : array_like
            Data of the original shape. A mode along which no offset or scale varies, such as the
            only centred one, may have other slices.

        Returns
        -------
        array_like
            An array of the same kind and shape.
        """
        return self._transform(tensor, _apply)

    def invert(self, tensor: Any) -> Any:
        """Return standardised values in the data's original units.

        Parameters
        ----------
        tensor : array_like, Fit, Tucker or CP
            An array as for `apply`, or a fit or a model, which is expanded.

        Returns
        -------
        array_like
            An array of the same kind and shape. A model's has the labels and the order of the
            original data, except in a mode where a fit has other slices.
        """
        if is_cp_model(model := getattr(tensor, "model", tensor)) or hasattr(model, "to_tensor"):
            tensor = self._expand_model(tensor)
        return self._transform(tensor, _invert)

    def _expand_model(self, model: Any) -> Any:
        """Return a model's tensor in the original order, and with labels if it has a match."""
        labels, actual = read_labels(self), read_labels(model)
        other_slices: dict[int, Any] = {}
        if labels and actual:
            named = dict(zip(*actual, strict=True))
            for mode in self._find_free_modes():
                given, original = named.get(labels.names[mode]), labels.coordinates[mode]
                if given and not (
                    original and len(given) == len(original) and have_same_labels(given, original)
                ):
                    other_slices[mode] = given
            model = align_model(model, labels.drop_coordinates(other_slices), "tensor")
        values = as_model(model, "tensor").to_tensor()
        shape = tuple(len(other_slices.get(k, range(size))) for k, size in enumerate(self.shape))
        if not labels or is_traced(values) or values.shape != shape:
            return values
        import pandas as pd
        import xarray as xr

        coordinates = dict(enumerate(labels.coordinates)) | other_slices
        indexes = {
            labels.names[mode]: pd.Index(slice_labels, tupleize_cols=False)
            for mode, slice_labels in coordinates.items()
            if slice_labels
        }
        return xr.DataArray(np.asarray(values, np.float64), indexes, labels.names)

    def _find_free_modes(self) -> list[int]:
        """Return the modes along which no offset or scale varies."""
        parts = self.offsets + self.scales
        if any(part.ndim != len(self.shape) for part in parts):
            raise ValueError("this is a batch of standardisations; map over it with jax.vmap.")
        return [mode for mode in range(len(self.shape)) if all(p.shape[mode] == 1 for p in parts)]

    def _transform(self, tensor: Any, function: Callable) -> Any:
        free, labels = self._find_free_modes(), read_labels(self)
        reference = labels.drop_coordinates(free) if labels and hasattr(tensor, "ndim") else None
        alignment = find_alignment(tensor, reference, "tensor")
        values = _as_values(tensor if alignment is None else alignment.apply(tensor))
        expected = [None if mode in free else size for mode, size in enumerate(self.shape)]
        if [None if mode in free else size for mode, size in enumerate(values.shape)] != expected:
            sizes = ", ".join(str(size or "any number") for size in expected)
            raise ValueError(f"tensor has shape {values.shape}; expected ({sizes}).")
        if isinstance(values, Array) or any(map(is_traced, self.offsets + self.scales)):
            result = _transform_jitted(function, values, self.offsets, self.scales)
        else:
            offsets, scales = ([*map(np.asarray, group)] for group in (self.offsets, self.scales))
            result = function(values, offsets, scales)
        result = result if alignment is None else alignment.invert().apply(result)
        return result if isinstance(result, Array) else _restore_kind(tensor, result)


def standardize(
    tensor: Any, *, center: Modes = None, scale: Modes = None, mask: Any = None
) -> tuple[Any, Standardization]:
    """Centre a tensor across some modes, and then scale it within others.

    Both steps keep a low-rank model low-rank, unlike scaling each fibre. They use the observed
    entries alone. Where modes interact, as several scaled ones do, they alternate for up to 200
    sweeps.

    Parameters
    ----------
    tensor
        A real array with two or more modes.
    center
        A mode or a list of modes, by index or name. Every fibre along each gets the mean 0.
    scale
        A mode or a list of modes that are not centred. Every slice of each gets the root mean
        square 1, unless it is zero; that one keeps the scale 1.
    mask
        True or 1 where an entry is observed, as in `hooi`. Other entries may be NaN.

    Returns
    -------
    array_like
        The standardised tensor, of the same kind as `tensor`, with its labels. NaN stays NaN.
    Standardization
        The offsets and the scales, with the methods `invert` and `apply`.
    """
    values, labels = _as_values(tensor), get_labels(tensor)
    # A constant stand-in, so that only the mask is converted.
    zeros = _restore_kind(tensor, np.broadcast_to(np.float32(0), values.shape), np.float32)
    zeros, observed = split_mask(zeros, align_broadcast(mask, tensor, "mask"))
    if is_traced(zeros):
        # An invalid traced mask has made the stand-in NaN.
        values = zeros + values
    centered, scaled = (_as_modes(m, values.ndim, labels["mode_names"]) for m in (center, scale))
    if not centered + scaled:
        raise ValueError("give center, scale or both, such as center=0, scale=1.")
    if shared := set(centered) & set(scaled):
        raise ValueError(
            f"{format_mode(min(shared), labels['mode_names'])} is in both center and scale, and "
            "scaling within a mode undoes centring across it. Centre across the samples, and scale "
            "within the variables."
        )
    if isinstance(values, Array) or is_traced(observed):
        offsets, scales, is_finite = _estimate_jitted(jnp, values, observed, centered, scaled)
    else:
        observed = observed if observed is None else np.asarray(observed)  # type: ignore[assignment]
        with np.errstate(invalid="ignore"):
            offsets, scales, is_finite = _estimate(np, values, observed, centered, scaled)
    if not is_traced(is_finite) and not is_finite:
        known: Any = values if observed is None else np.where(observed, values, 0)
        require_finite(known, "tensor")
    standardization = Standardization(offsets, scales, values.shape, **labels)
    return standardization.apply(tensor), standardization


def _as_modes(modes: Any, order: int, names: tuple[str, ...] | None) -> tuple[int, ...]:
    if isinstance(modes, bool | np.bool_):
        raise TypeError(f"center and scale take modes, such as 0 or 'subject', not {modes!r}.")
    listed = [] if modes is None else [modes] if np.ndim(modes) == 0 else modes
    return tuple(sorted({resolve_mode(mode, order, names) for mode in listed}))


def _as_values(tensor: Any) -> Any:
    """Return a float array: in JAX if `tensor` is, and otherwise in NumPy float64."""
    values = as_real_array(tensor.data if np.ma.isMaskedArray(tensor) else tensor, "tensor")
    if isinstance(values, Array):
        return values.astype(jnp.result_type(values * 1.0, np.float32))
    return values.astype(np.float64, copy=False)


def _restore_kind(original: Any, values: np.ndarray, dtype: Any = None) -> Any:
    """Give host values the labels or the mask of `original`, and its precision."""
    is_single = getattr(original, "dtype", None) == np.float32
    values = values.astype(dtype or (np.float32 if is_single else np.float64), copy=False)
    if np.ma.isMaskedArray(original):
        return np.ma.masked_array(values, np.ma.getmaskarray(original).copy())
    return original.copy(data=values) if hasattr(original, "dims") else values


def _apply(values: Any, offsets: list[Any], scales: list[Any]) -> Any:
    for offset in offsets:
        values = values - offset
    for scale in scales:
        values = values / scale
    return values


def _invert(values: Any, offsets: list[Any], scales: list[Any]) -> Any:
    for scale in scales:
        values = values * scale
    return sum(offsets, values)


@jit(static_argnums=0)
def _transform_jitted(function: Callable, values: Array, offsets: list, scales: list) -> Array:
    return function(values, offsets, scales).astype(values.dtype)


def _estimate(
    xp: Any, values: Any, observed: Any, centered: tuple[int, ...], scaled: tuple[int, ...]
) -> tuple[list[Any], list[Any], Any]:
    """Return the offsets, the scales, and whether the data is finite. `xp` is NumPy or JAX's."""
    if observed is not None:
        values = xp.where(observed, values, 0)
    # Squares stay in range in units of the largest entry.
    unit = xp.max(xp.abs(values))
    unit = xp.where(unit > 0, unit, 1)
    values, tolerance = values / unit, _ROUNDING_EPSILONS * xp.finfo(values.dtype).eps

    def compute_mean(array: Any, axes: tuple[int, ...]) -> Any:
        if observed is None:
            return xp.mean(array, axes, keepdims=True)
        counts = xp.sum(xp.broadcast_to(observed, values.shape), axes, keepdims=True)
        return xp.sum(array * observed, axes, keepdims=True) / xp.maximum(counts, 1)

    def compute_rms(array: Any, mode: int) -> Any:
        axes = tuple(k for k in range(values.ndim) if k != mode)
        array = array if observed is None else array * observed
        # The squares of a slice far below the largest entry would underflow.
        largest = xp.max(xp.abs(array), axes, keepdims=True)
        squares = compute_mean((array / xp.where(largest == 0, 1, largest)) ** 2, axes)
        return largest * xp.sqrt(xp.where(squares == 0, 1, squares))

    def update_offset(offsets: list[Any], index: int) -> tuple[Any, Any]:
        step = compute_mean(_apply(values, offsets, []), (centered[index],))
        return offsets[index] + step, xp.max(xp.abs(step))

    zeros = [xp.zeros_like(values[(slice(None),) * mode + (slice(1),)]) for mode in centered]
    offsets = _alternate(xp, update_offset, zeros, tolerance)
    if offsets and scaled:
        # A second pass removes the rounding error of a long sum, which would count as variation.
        offsets[0] = update_offset(offsets, 0)[0]
    residuals = _apply(values, offsets, [])
    # The rounding errors of a constant slice must not be scaled up.
    is_constant = [compute_rms(residuals, m) <= tolerance * compute_rms(values, m) for m in scaled]

    def update_scale(scales: list[Any], index: int) -> tuple[Any, Any]:
        rms = compute_rms(_apply(residuals, [], scales), scaled[index])
        step = xp.where(is_constant[index], 1, rms)
        return scales[index] * step, xp.max(xp.abs(step - 1))

    ones = [xp.ones(flags.shape, values.dtype) for flags in is_constant]
    scales = _alternate(xp, update_scale, ones, tolerance)
    scales = [xp.where(is_constant[0], 1, scale * unit) for scale in scales[:1]] + scales[1:]
    return [offset * unit for offset in offsets], scales, xp.isfinite(xp.sum(values))


_estimate_jitted = jit(_estimate, static_argnums=(0, 3, 4))


def _alternate(xp: Any, update: Callable, parts: list[Any], tolerance: float) -> list[Any]:
    """Replace each part by `update(parts, index)[0]` until all changes are within `tolerance`."""

    def sweep(state: tuple[list[Any], Any, Any]) -> tuple[list[Any], Any, Any]:
        parts, changes = list(state[0]), []
        for index in range(len(parts)):
            parts[index], change = update(parts, index)
            changes.append(change)
        return parts, functools.reduce(xp.maximum, changes), state[2] + 1

    def should_continue(state: tuple[list[Any], Any, Any]) -> Any:
        return (state[1] > tolerance) & (state[2] < _MAX_SWEEPS)

    if not parts:
        return parts
    state = sweep((parts, None, np.int32(0)))
    if len(parts) > 1 and xp is jnp:
        state = run_bounded_while(should_continue, sweep, state, _MAX_SWEEPS)
    while len(parts) > 1 and xp is np and should_continue(state):
        state = sweep(state)
    return state[0]
