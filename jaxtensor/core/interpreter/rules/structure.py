"""Primitives that create, reshape, join or slice arrays at static positions."""

import itertools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from jaxtensor.core.interpreter.values import get_storage_dtype

# Up to this size a copy is faster than `np.broadcast_to`.
_MAX_COPIED_SIZE = 4096


def get_aligned_shape(equation: Any) -> tuple[int, ...]:
    """Return the shape of a `broadcast_in_dim` operand, with axes of length 1 inserted."""
    shape = [1] * len(equation.params["shape"])
    axes, lengths = equation.params["broadcast_dimensions"], equation.invars[0].aval.shape
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = length
    return tuple(shape)


def _build_broadcast(
    equation: Any, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int]
) -> Callable[..., Any] | None:
    aligned, dtype = get_aligned_shape(equation), get_storage_dtype(equation.outvars[0].aval.dtype)
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        return None
    if aligned == shape:
        return methodcaller("reshape", shape)
    if math.prod(shape) > _MAX_COPIED_SIZE:
        return lambda x: np.broadcast_to(x.reshape(aligned), shape)

    def broadcast(x: Any) -> np.ndarray:
        result = np.empty(shape, dtype)
        result[...] = x.reshape(aligned) if x.ndim else x
        return result

    return broadcast


def _build_reshape(
    equation: Any, *, new_sizes: tuple[int, ...], dimensions: Sequence[int] | None
) -> Callable[..., Any]:
    if dimensions is not None:
        return lambda x: x.transpose(dimensions).reshape(new_sizes)
    return methodcaller("reshape", new_sizes) if new_sizes else lambda x: x.reshape(())[()]


def _build_squeeze(equation: Any, *, dimensions: Sequence[int]) -> Callable[..., Any]:
    axes = range(equation.invars[0].aval.ndim)
    return itemgetter(tuple(0 if axis in dimensions else slice(None) for axis in axes))


def _build_transpose(equation: Any, *, permutation: Sequence[int]) -> Callable[..., Any]:
    return methodcaller("transpose", permutation)


def _build_reverse(equation: Any, *, dimensions: Sequence[int]) -> Callable[..., Any]:
    axes = range(equation.invars[0].aval.ndim)
    return itemgetter(tuple(slice(None, None, -1 if axis in dimensions else 1) for axis in axes))


def _build_slice(
    equation: Any,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> Callable[..., Any]:
    steps = strides or [1] * len(start_indices)
    return itemgetter(tuple(map(slice, start_indices, limit_indices, steps)))


def _build_concatenate(equation: Any, *, dimension: int) -> Callable[..., Any]:
    return lambda *parts: np.concatenate(parts, dimension)


def _build_stack(equation: Any, *, axis: int) -> Callable[..., Any]:
    return lambda *parts: np.stack(parts, axis) if axis else np.array(parts)


def _build_unstack(equation: Any, *, axis: int) -> Callable[..., Any]:
    return lambda x: list(np.moveaxis(x, axis, 0) if axis else x)


def _build_split(equation: Any, *, sizes: Sequence[int], axis: int) -> Callable[..., Any]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    indices = [(*[slice(None)] * axis, slice(start, stop)) for start, stop in bounds]
    return lambda x: [x[index] for index in indices]


def _build_tile(equation: Any, *, reps: Sequence[int]) -> Callable[..., Any]:
    return lambda x: np.tile(x, reps)


def _build_pad(equation: Any, *, padding_config: Sequence[Sequence[int]]) -> Callable[..., Any]:
    """Pad by the positive amounts, and then crop by the negative ones."""
    shape, targets, crops = [], [], []
    lengths = equation.invars[0].aval.shape
    for length, (low, high, interior) in zip(lengths, padding_config, strict=True):
        first = max(low, 0)
        stop = first + max(length * (interior + 1) - interior, 0)
        shape.append(stop + max(high, 0))
        targets.append(slice(first, stop, interior + 1))
        crops.append(slice(max(-low, 0), max(stop + high, 0)))

    def pad(x: Any, value: Any) -> np.ndarray:
        result = np.full(shape, value)
        result[tuple(targets)] = x
        return result[tuple(crops)]

    return pad


def _build_iota(
    equation: Any, *, dtype: Any, shape: tuple[int, ...], dimension: int
) -> Callable[..., Any]:
    aligned = [length if axis == dimension else 1 for axis, length in enumerate(shape)]
    return lambda: np.broadcast_to(np.arange(shape[dimension], dtype=dtype).reshape(aligned), shape)


def _build_empty(equation: Any, *, shape: tuple[int, ...], dtype: Any) -> Callable[..., Any]:
    return lambda: np.zeros(shape, get_storage_dtype(dtype))


def _build_platform_index(equation: Any, *, platforms: Sequence[Any]) -> Callable[..., Any]:
    index = next(k for k, names in enumerate(platforms) if names is None or "cpu" in names)
    return lambda: np.int32(index)


def _build_device_put(
    equation: Any, *, devices: Sequence[Any], srcs: Any, copy_semantics: Any
) -> Callable[..., Any] | None:
    return (lambda *values: values) if all(device is None for device in devices) else None


RULES = {
    "broadcast_in_dim": _build_broadcast,
    "concatenate": _build_concatenate,
    "device_put": _build_device_put,
    "empty": _build_empty,
    "iota": _build_iota,
    "optimization_barrier": lambda equation: lambda *values: values,
    "pad": _build_pad,
    "platform_index": _build_platform_index,
    "reshape": _build_reshape,
    "rev": _build_reverse,
    "slice": _build_slice,
    "split": _build_split,
    "squeeze": _build_squeeze,
    "stack": _build_stack,
    "tile": _build_tile,
    "transpose": _build_transpose,
    "unstack": _build_unstack,
}
