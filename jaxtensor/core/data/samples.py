"""Regression data in memory: centred before any cast to float32, and read in blocks."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.data.source import Design
from jaxtensor.core.kernels import compute_inner_products, contract_mode, matmul, mode_product
from jaxtensor.core.kernels.thresholds import (
    HOST_BUFFER_ALIGNMENT,
    MAX_SAMPLE_KRONECKER_COLUMNS,
    get_block_sizes,
)
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.core.validation.arrays import (
    as_float_array,
    as_real_array,
    is_traced,
    require_dense,
    require_float32_range,
)

_FIBRES_PER_DIMENSION, _MIN_SUBSAMPLE = 128, 16
# An offset below this many half-ranges of the first samples costs under three digits.
_PROBED_SAMPLES, _MIN_RELATIVE_OFFSET = 32, 100


class Samples(Design):
    """Covariates in memory. No temporary is larger than a block, or than the result."""

    is_differentiable = True
    # A stack of all or some of the samples.
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def create_state(self, rank: tuple[int, ...], n_sweeps: int) -> None:
        return None

    def project(self, state: None, factors: Sequence[Array], skip: int) -> tuple[Array, None]:
        return self.map(lambda block: project_samples(block, factors, skip)), state

    def compute_moments(self, y: Array, centred: bool) -> tuple[Array, Array]:
        cross, mean = self._compute_weighted_sums(jnp.stack([y, jnp.ones_like(y)], axis=1) / len(y))
        target_count = _FIBRES_PER_DIMENSION * max(self.shape) ** 2 // math.prod(self.shape)
        limit = self.n_samples // (1 if self.n_samples <= self._block_size else 16)
        subsample = self._read_subsample(min(max(target_count, _MIN_SUBSAMPLE), max(limit, 2)))
        if centred:
            cross, subsample = cross - jnp.mean(y) * mean, subsample - mean
        return cross, subsample

    def map(self, function: Callable[[Array], Any]) -> Any:
        """Apply a function of a stack of samples to all of them, a block at a time."""
        return self._scan(lambda block, _: (function(block), None), None)[0]

    def compute_inner_product(self, tensor: Array) -> Array:
        """Return each sample's inner product with a tensor."""
        return self.map(lambda block: matmul(block.reshape(len(block), -1), tensor.ravel()))

    def compute_weighted_sum(self, weights: Array) -> Array:
        """Return the sum of the samples, each times its weight."""
        return self._compute_weighted_sums(jnp.stack([weights, weights], axis=1))[0]

    def _compute_weighted_sums(self, weights: Array) -> Array:
        def sum_block(block: Array, weights: Array) -> tuple[None, Array]:
            return None, compute_inner_products(weights, block.reshape(len(block), -1))

        return self._scan(sum_block, weights)[1].reshape(-1, *self.shape)

    def _scan(self, function: Callable[[Array, Any], tuple[Any, Any]], extra: Any) -> Any:
        """Join the first results of `function(block, its rows of extra)`, and sum the second."""
        size, (first, stop) = self._block_size, self._blocked_range
        remainder = jax.tree.map(lambda rows: jnp.concatenate([rows[:first], rows[stop:]]), extra)
        results, total = function(self._read_remainder(), remainder)
        if first == stop:
            return results, total

        def add_block(k: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            start = first + k * size
            rows = jax.tree.map(lambda rows: lax.dynamic_slice_in_dim(rows, start, size), extra)
            parts, term = function(self._read(start, size), rows)
            write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(write, carry[0], parts), jax.tree.map(jnp.add, carry[1], term)

        def insert_zero_rows(part: Array) -> Array:
            zeros = jnp.zeros((stop - first, *part.shape[1:]), part.dtype)
            return jnp.concatenate([part[:first], zeros, part[first:]])

        carry = jax.tree.map(insert_zero_rows, results), total
        return lax.fori_loop(0, (stop - first) // size, add_block, carry)

    def _read_subsample(self, count: int) -> Array:
        first, stop = self._blocked_range
        if first == stop:
            return self._read_remainder()[:: self.n_samples // count][:count]
        starts = np.linspace(first, stop - 1, count).astype(np.int32)
        return lax.map(lambda start: self._read(start, 1)[0], starts)

    @property
    def _block_size(self) -> int:
        return _compute_block_size(self.shape)

    @property
    @abc.abstractmethod
    def _blocked_range(self) -> tuple[int, int]:
        """The range of the samples that are read in whole blocks."""

    @abc.abstractmethod
    def _read(self, start: Array, count: int) -> Array:
        """Return consecutive samples within that range."""

    @abc.abstractmethod
    def _read_remainder(self) -> Array:
        """Return the samples outside that range, of which there is at least one."""


@pytree_dataclass
class _DeviceSamples(Samples):
    """A JAX array with the samples along its first axis."""

    array: Array

    @property
    def n_samples(self) -> int:
        return len(self.array)

    @property
    def _blocked_range(self) -> tuple[int, int]:
        return 0, (self.n_samples - 1) // self._block_size * self._block_size

    def _read(self, start: Array, count: int) -> Array:
        return lax.dynamic_slice_in_dim(self.array, start, count)

    def _read_remainder(self) -> Array:
        return self.array[self._blocked_range[1] :]

    # These two are differentiated in X, where each block would cost a gradient as large as X.

    def compute_inner_product(self, tensor: Array) -> Array:
        return mode_product(self.array.reshape(self.n_samples, -1), tensor.reshape(1, -1), 1)[:, 0]

    def compute_weighted_sum(self, weights: Array) -> Array:
        return mode_product(self.array, weights[None], 0)[0]


@pytree_dataclass
class _ZeroCopySamples(Samples):
    """A zero-copy view of a C-contiguous NumPy array.

    JAX copies unaligned buffers, and most NumPy buffers are unaligned. So `rows` views the buffer
    from its first aligned entry, `shift` entries before the second sample, and `array` is a copy of
    only the remaining samples.
    """

    rows: Array
    shift: Array
    array: Array

    @property
    def n_samples(self) -> int:
        return len(self.rows) + len(self.array) - 1

    @property
    def _blocked_range(self) -> tuple[int, int]:
        return 1, len(self.rows)

    def _read(self, start: Array, count: int) -> Array:
        window = lax.dynamic_slice_in_dim(self.rows, start - 1, count + 1).reshape(-1)
        entries = lax.dynamic_slice_in_dim(window, self.shift, count * self.rows.shape[1])
        return entries.reshape(count, *self.shape).astype(self.dtype)

    def _read_remainder(self) -> Array:
        return self.array


def as_samples(values: Any, name: str = "X") -> Samples:
    """Wrap an array of shape (samples, *shape) as `Samples`, if possible without a copy."""
    if isinstance(values, Design):
        raise TypeError(f"{name} must be an array here, not a {type(values).__name__}.")
    require_dense(values, name)
    if isinstance(values, Array | list | tuple) or np.ma.is_masked(values):
        values = as_float_array(values, name)
    else:
        values = np.asarray(values)
    if values.ndim < 3 or values.size == 0:
        raise ValueError(
            f"{name} has shape {values.shape}; it needs a sample axis and then at least two modes, "
            "none of them empty."
        )
    width = math.prod(values.shape[1:])
    is_short = len(values) < _compute_block_size(values.shape[1:]) + 2
    if isinstance(values, Array) or is_short or width * values.itemsize < HOST_BUFFER_ALIGNMENT:
        return _DeviceSamples(as_float_array(values, name))
    return _wrap_host_array(values, name)


def _wrap_host_array(values: np.ndarray, name: str) -> Samples:
    size = _compute_block_size(values.shape[1:])
    n_rows = 1 + (len(values) - 2) // size * size
    # These two calls only check: the type, and the range of values that must be narrowed.
    dtype = as_float_array(values.flat[:1], name).dtype
    is_supported = jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")) == values.dtype
    if not is_supported:
        as_float_array(np.array([values.min(), values.max()]), name)
    values = np.require(values, values.dtype if is_supported else dtype, ["C", "A"])
    width, skipped = values[0].size, -values.ctypes.data % HOST_BUFFER_ALIGNMENT // values.itemsize
    rows = values.reshape(-1)[skipped : skipped + n_rows * width].reshape(n_rows, width)
    remainder = np.concatenate([values[:1], values[n_rows:]], dtype=dtype)
    shift = np.int32(width - skipped)
    return _ZeroCopySamples(*jax.device_put((rows, shift, remainder), may_alias=True))


def _compute_block_size(shape: Sequence[int]) -> int:
    return max(get_block_sizes().sample_entries // math.prod(shape), 1)


def project_samples(block: Array, factors: Sequence[Array], skip: int) -> Array:
    """Contract every mode but `skip` of a stack of samples with the transpose of its factor."""
    order = len(factors)
    sizes = [len(f) if mode == skip else f.shape[1] for mode, f in enumerate(factors)]
    # Trailing modes merge into one long product, the fastest kind, while it has few columns.
    first = 1 if order > 2 else 0
    while first < order and (
        first == skip or math.prod(sizes[first:]) > MAX_SAMPLE_KRONECKER_COLUMNS
    ):
        first += 1
    modes = [mode for mode in range(first) if mode != skip]
    if skip > 0 and first > 0:
        block = contract_mode(block, factors[modes.pop(0)], 1)
    if first < order:
        matrices = [
            jnp.eye(sizes[mode], dtype=block.dtype) if mode == skip else factors[mode]
            for mode in range(first, order)
        ]
        merged = functools.reduce(jnp.kron, matrices)
        product = matmul(block.reshape(-1, len(merged)), merged)
        block = product.reshape(*block.shape[: first + 1], *sizes[first:])
    for mode in modes:
        block = contract_mode(block, factors[mode], mode + 1)
    return block


def center_before_cast(values: Any, name: str, dtype: Any = None) -> tuple[Any, np.ndarray | None]:
    """Return host data less its first sample, and that origin, if `dtype` would round its offset.

    The origin is None for any other data. `dtype` defaults to JAX's widest float.
    """
    is_narrowed = (dtype or jax.dtypes.canonicalize_dtype(np.float64)) == np.float32
    if not is_narrowed or isinstance(values, Array | Design):
        return values, None
    array = as_real_array(values, name)
    is_exact = isinstance(array, Array) or np.can_cast(array.dtype, np.float32)
    if is_exact or not (array.size and array.ndim):
        return array, None
    leading = array[:_PROBED_SAMPLES].astype(np.float64)
    half_range = np.ptp(np.nan_to_num(leading) / 2, axis=0)
    if not np.any(np.abs(leading[0]) / _MIN_RELATIVE_OFFSET > half_range):
        return array, None
    require_float32_range(array, name)
    # Rounded first, so that the origin that is stored is the one that was subtracted.
    origin = np.nan_to_num(array[0], posinf=0, neginf=0).astype(np.float32)
    return subtract_origin(array, origin, name), origin


def subtract_origin(values: Any, origin: Any, name: str) -> Any:
    """Return `values - origin`, rounded to float32 only after the subtraction."""
    if origin is None:
        return values
    array = as_real_array(values, name)
    if isinstance(array, Array) or is_traced(origin):
        return as_float_array(array, name) - origin
    difference = np.empty(array.shape, np.float32)
    return np.subtract(array, np.asarray(origin, np.float64), out=difference, casting="same_kind")
