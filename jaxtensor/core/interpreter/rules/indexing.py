"""Primitives that read or write at computed indices, which XLA clamps, fills or drops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxtensor.core.interpreter.values import is_key

_SCATTER_UFUNCS: dict[str, Any] = {
    "scatter": None,
    "scatter-add": np.add,
    "scatter-max": np.maximum,
    "scatter-min": np.minimum,
    "scatter-mul": np.multiply,
    "scatter-sub": np.subtract,
}


def _build_window_index(equation: Any, sizes: Sequence[int]) -> Callable[[Sequence[Any]], tuple]:
    """Return a function from a start for each axis to the index of the clamped window."""
    pairs = enumerate(zip(equation.invars[0].aval.shape, sizes, strict=True))
    partial_axes = [(axis, size, length - size) for axis, (length, size) in pairs if size < length]
    whole = [slice(None)] * len(sizes)

    def get_index(starts: Sequence[Any]) -> tuple:
        index = whole.copy()
        for axis, size, limit in partial_axes:
            start = int(starts[axis])
            start = 0 if start < 0 else limit if start > limit else start
            index[axis] = slice(start, start + size)
        return tuple(index)

    return get_index


def _build_dynamic_slice(equation: Any, *, slice_sizes: Sequence[int]) -> Callable[..., Any]:
    get_index = _build_window_index(equation, slice_sizes)
    return lambda x, *starts: x[get_index(starts)]


def _build_dynamic_update(equation: Any) -> Callable[..., Any]:
    get_index = _build_window_index(equation, equation.invars[1].aval.shape)

    def update_window(x: Any, update: Any, *starts: Any) -> np.ndarray:
        result = np.array(x)
        result[get_index(starts)] = update
        return result

    return update_window


class _Windows:
    """The windows of an operand that a gather reads or a scatter writes.

    `get_view(x)[get_index(indices)[0]]` has the batch axes of `indices`, then a window's axes.
    """

    def __init__(
        self,
        equation: Any,
        sizes: Sequence[int],
        indexed_axes: Sequence[int],
        operand_batch_axes: Sequence[int],
        index_batch_axes: Sequence[int],
    ) -> None:
        shape, self.batch_shape = equation.invars[0].aval.shape, equation.invars[1].aval.shape[:-1]
        self._axes = [*indexed_axes, *operand_batch_axes]
        self._limits = np.array([shape[axis] - sizes[axis] for axis in indexed_axes], np.intp)
        self._view_shape = *(shape[axis] - sizes[axis] + 1 for axis in self._axes), *sizes
        grids = np.indices(self.batch_shape, sparse=True)
        self._batch_indices = [grids[axis] for axis in index_batch_axes]

    def get_view(self, x: np.ndarray) -> np.ndarray:
        strides = *(x.strides[axis] for axis in self._axes), *x.strides
        return as_strided(x, self._view_shape, strides)

    def get_index(self, indices: np.ndarray) -> tuple[tuple, np.ndarray]:
        """Return the index of the clamped windows, and which of them needed no clamping."""
        clamped = np.minimum(np.maximum(indices.astype(np.intp), 0), self._limits)
        columns = [clamped[..., k] for k in range(len(self._limits))]
        return (*columns, *self._batch_indices), (clamped == indices).all(-1)


def _build_gather(
    equation: Any, *, dimension_numbers: Any, slice_sizes: Sequence[int], mode: Any, fill_value: Any
) -> Callable[..., Any] | None:
    numbers, result = dimension_numbers, equation.outvars[0].aval
    is_filled = mode.name == "FILL_OR_DROP"
    if not numbers.start_index_map or not result.size or (is_filled and is_key(result.dtype)):
        return None
    batch_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    windows = _Windows(equation, slice_sizes, numbers.start_index_map, *batch_axes)
    order = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    order += numbers.offset_dims
    shape, permutation = [result.shape[axis] for axis in order], np.argsort(order).tolist()

    def gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        index, is_valid = windows.get_index(indices)
        values = windows.get_view(x)[index]
        if is_filled and not is_valid.all():
            is_valid = is_valid.reshape(is_valid.shape + (1,) * x.ndim)
            values = np.where(is_valid, values, np.array(fill_value, result.dtype))
        return values.reshape(shape).transpose(permutation)

    # Whole slices along one axis are the common case, which `take` reads twenty times faster.
    operand, axis = equation.invars[0].aval, numbers.start_index_map[0]
    is_whole = tuple(slice_sizes) == (*operand.shape[:axis], 1, *operand.shape[axis + 1 :])
    batch = range(axis, axis + len(windows.batch_shape))
    keeps_order = numbers.offset_dims == tuple(k for k in range(result.ndim) if k not in batch)
    is_take = numbers.collapsed_slice_dims == numbers.start_index_map == (axis,)
    if is_take and is_whole and keeps_order and not is_filled and not batch_axes[0]:
        return lambda x, indices: x.take(indices[..., 0], axis, mode="clip")
    return gather


def _build_scatter(
    equation: Any, *, dimension_numbers: Any, mode: Any, update_jaxpr: Any, update_consts: Any
) -> Callable[..., Any] | None:
    numbers, ufunc = dimension_numbers, _SCATTER_UFUNCS[equation.primitive.name]
    operand, _, updates = (variable.aval for variable in equation.invars)
    has_custom_update = ufunc is None and update_jaxpr is not None
    if has_custom_update or not numbers.scatter_dims_to_operand_dims or not operand.size:
        return None
    unit_axes = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    lengths = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in unit_axes else next(lengths) for axis in range(operand.ndim)]
    batch_axes = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    windows = _Windows(equation, sizes, numbers.scatter_dims_to_operand_dims, *batch_axes)
    order = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    order += numbers.update_window_dims

    def scatter(x: np.ndarray, indices: np.ndarray, values: Any) -> np.ndarray:
        # Windows may overlap, so they select flat positions and are not written through a view.
        index, is_valid = windows.get_index(indices)
        positions = windows.get_view(np.arange(x.size).reshape(x.shape))[index]
        positions = positions.reshape(is_valid.size, math.prod(sizes))
        values, result = values.transpose(order).reshape(positions.shape), x.flatten()
        if mode.name != "CLIP" and not is_valid.all():
            positions, values = positions[is_valid.ravel()], values[is_valid.ravel()]
        if ufunc is None:
            result[positions] = values
        else:
            ufunc.at(result, positions.ravel(), values.ravel())
        return result.reshape(x.shape)

    return scatter


RULES = {
    **dict.fromkeys(_SCATTER_UFUNCS, _build_scatter),
    "dynamic_slice": _build_dynamic_slice,
    "dynamic_update_slice": _build_dynamic_update,
    "gather": _build_gather,
}
