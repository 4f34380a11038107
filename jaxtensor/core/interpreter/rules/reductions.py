"""Reductions, cumulative operations, sorting and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_REDUCTIONS: dict[str, Any] = {
    "reduce_and": np.bitwise_and,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_or": np.bitwise_or,
    "reduce_prod": np.multiply,
    "reduce_xor": np.bitwise_xor,
}
_ACCUMULATIONS: dict[str, Any] = {
    "cummax": np.maximum,
    "cummin": np.minimum,
    "cumprod": np.multiply,
    "cumsum": np.add,
}
# NumPy adds along a strided axis one term at a time, where XLA adds in a tree.
_MAX_FLOAT32_SUM_LENGTH = 256
# NumPy starts an inner loop for each result, which costs as much as adding 30 terms.
_MIN_PRODUCT_SUM_COUNT = 32


def _get_accumulator(dtype: np.dtype, length: int) -> np.dtype:
    is_long = dtype == np.float32 and length > _MAX_FLOAT32_SUM_LENGTH
    return np.dtype(np.float64) if is_long else dtype


def _build_reduction(equation: Any, *, axes: Sequence[int]) -> Callable[..., Any] | None:
    ufunc, operand, axes = _REDUCTIONS[equation.primitive.name], equation.invars[0].aval, (*axes,)
    return (lambda x: ufunc.reduce(x, axes, operand.dtype)) if operand.size else None


def _build_sum(equation: Any, *, axes: Sequence[int]) -> Callable[..., Any]:
    operand, result, axes = equation.invars[0].aval, equation.outvars[0].aval, tuple(sorted(axes))
    length = math.prod(operand.shape[axis] for axis in axes)
    accumulator = _get_accumulator(result.dtype, length)
    if accumulator != result.dtype:
        return lambda x: np.add.reduce(x, axes, accumulator).astype(result.dtype)
    if result.dtype.kind != "f" or result.size < _MIN_PRODUCT_SUM_COUNT or length < 2:
        return lambda x: np.add.reduce(x, axes, accumulator)
    if axes[-1] - axes[0] >= len(axes):
        labels = list(range(operand.ndim))
        return lambda x: np.einsum(x, labels, [axis for axis in labels if axis not in axes])
    ones, trailing = np.ones(length, result.dtype), math.prod(operand.shape[axes[-1] + 1 :])
    if trailing == 1:
        return lambda x: (x.reshape(-1, length) @ ones).reshape(result.shape)
    return lambda x: (ones @ x.reshape(-1, length, trailing)).reshape(result.shape)


def _build_accumulation(equation: Any, *, axis: int, reverse: bool) -> Callable[..., Any]:
    ufunc, operand = _ACCUMULATIONS[equation.primitive.name], equation.invars[0].aval
    accumulator = _get_accumulator(operand.dtype, operand.shape[axis])
    index = *[slice(None)] * axis, slice(None, None, -1 if reverse else 1)
    return lambda x: ufunc.accumulate(x[index], axis, accumulator)[index].astype(operand.dtype)


def _build_argmax(equation: Any, *, axes: Sequence[int], index_dtype: Any) -> Callable[..., Any]:
    return lambda x: x.argmax(axes[0]).astype(index_dtype)


def _build_argmin(equation: Any, *, axes: Sequence[int], index_dtype: Any) -> Callable[..., Any]:
    return lambda x: x.argmin(axes[0]).astype(index_dtype)


def _build_sort(equation: Any, *, dimension: int, num_keys: int) -> Callable[..., Any]:
    def sort(*operands: np.ndarray) -> list[np.ndarray]:
        order = np.lexsort(operands[:num_keys][::-1], dimension)
        return [np.take_along_axis(x, order, dimension) for x in operands]

    return sort if len(equation.invars) > 1 else lambda x: [np.sort(x, dimension, "stable")]


def _build_top_k(equation: Any, *, k: int, axis: int) -> Callable[..., Any]:
    def select_largest(x: np.ndarray) -> list[np.ndarray]:
        keys = x
        if x.dtype.kind == "f":
            # The total order of floats: -NaN < -inf < -0 < 0 < inf < NaN.
            bits = x.view(f"i{x.itemsize}")
            keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
        order = np.argsort(~keys, axis, "stable").take(np.arange(k), axis)
        return [np.take_along_axis(x, order, axis), order.astype(np.int32)]

    return select_largest


def _build_dot(
    equation: Any, *, dimension_numbers: Any, preferred_element_type: Any
) -> Callable[..., Any] | None:
    (left, right), result = (v.aval for v in equation.invars), equation.outvars[0].aval
    if not left.dtype == right.dtype == result.dtype:
        return None
    (left_sum, right_sum), (left_batch, right_batch) = dimension_numbers
    left_free = [axis for axis in range(left.ndim) if axis not in (*left_sum, *left_batch)]
    right_free = [axis for axis in range(right.ndim) if axis not in (*right_sum, *right_batch)]
    batch, length = result.shape[: len(left_batch)], math.prod(left.shape[a] for a in left_sum)
    left_shape = *batch, math.prod(left.shape[axis] for axis in left_free), length
    right_shape = *batch, length, math.prod(right.shape[axis] for axis in right_free)
    arrange_left = _build_arrangement(left, (*left_batch, *left_free, *left_sum), left_shape)
    arrange_right = _build_arrangement(right, (*right_batch, *right_sum, *right_free), right_shape)
    multiply: Any = np.multiply if length == 1 else np.matmul
    if arrange_left is arrange_right is np.asarray and result.ndim == len(left_shape):
        return multiply
    return lambda x, y: multiply(arrange_left(x), arrange_right(y)).reshape(result.shape)


def _build_arrangement(aval: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Callable:
    if order != tuple(range(aval.ndim)):
        return lambda x: x.transpose(order).reshape(shape)
    return np.asarray if shape == aval.shape else lambda x: x.reshape(shape)


RULES = {
    **dict.fromkeys(_REDUCTIONS, _build_reduction),
    **dict.fromkeys(_ACCUMULATIONS, _build_accumulation),
    "argmax": _build_argmax,
    "argmin": _build_argmin,
    "dot_general": _build_dot,
    "reduce_sum": _build_sum,
    "sort": _build_sort,
    "top_k": _build_top_k,
}
