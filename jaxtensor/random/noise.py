"""Noisy observations of a tensor, and random samples for regression on it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxtensor.core.data.packed_symmetric import PackedSymmetric, compute_packed_powers
from jaxtensor.core.data.symmetry import (
    as_symmetric_model,
    compute_index_offset,
    count_distinct_entries,
    list_sorted_tuples,
    require_cubical,
    take_in_bounds,
)
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import expand_first_mode, map_rows, materialize, matmul, mode_product
from jaxtensor.core.normal import draw_normal
from jaxtensor.core.validation.arrays import (
    as_float_array,
    as_model,
    as_number_or_array,
    as_tensor,
    is_cp_model,
    is_traced,
    require_finite_parts,
)
from jaxtensor.core.validation.labels import align_broadcast, align_labels
from jaxtensor.core.validation.options import as_integer, as_key, require_scale


def observe(
    key: Array,
    truth: Any,
    sigma: ArrayLike = 1.0,
    *,
    df: ArrayLike | None = None,
    autocorrelation: Any = None,
    symmetric: bool = False,
    packed: bool = False,
) -> Any:
    """Return the full tensor of `truth` plus noise, by default iid and Gaussian.

    Parameters
    ----------
    key
        A JAX random key, other than the one that drew `truth`.
    truth
        A `Tucker` or `CP` model, a fit, or a full tensor.
    sigma
        The standard deviation of the noise: one number or, for unequal variances, an array with
        as many modes as the tensor that broadcasts to it.
    df
        For heavy tails: the degrees of freedom, above 2, of Student's t scaled to variance 1.
    autocorrelation
        For dependent noise: one AR(1) coefficient per mode, the correlation of neighbouring slices.
    symmetric
        Whether to average the noise over all permutations of the modes. An entry then has variance
        sigma^2 over the number of distinct orderings of its indices.
    packed
        For a symmetric CP truth with symmetric noise: return the same draw as a `PackedSymmetric`,
        which the symmetric functions read faster and which takes 1/(d-1)! of the memory.

    Returns
    -------
    Array or PackedSymmetric
        The observation, with the shape and float type of `truth`.
    """
    if symmetric and (np.ndim(sigma) or df is not None or autocorrelation is not None):
        raise ValueError("symmetric noise is Gaussian, with one sigma and no autocorrelation.")
    truth, sigma = getattr(truth, "model", truth), align_broadcast(sigma, truth, "sigma")
    if packed:
        if not symmetric:
            raise ValueError("packed=True needs symmetric=True.")
        require_scale(sigma, "sigma", allow_zero=True)
        weights, vectors, order = as_symmetric_model(truth, None)
        require_finite_parts((weights, vectors), "truth")
        return draw_noisy_spikes(as_key(key), weights, vectors, order, sigma)
    is_model = hasattr(truth, "core") or is_cp_model(truth)
    truth = as_model(truth, "truth") if is_model else as_tensor(truth)
    require_finite_parts(truth, "truth")
    sigma, autocorrelation = _as_noise_options(sigma, df, autocorrelation, truth.shape)
    return _observe(as_key(key), truth, sigma, df, autocorrelation, bool(symmetric))


@jit(static_argnames="symmetric")
def _observe(
    key: Array, truth: Any, sigma: ArrayLike, df: Any, autocorrelation: Any, symmetric: bool
) -> Array:
    def add_noise(key: Array) -> Array:
        signal = as_tensor(truth.to_tensor() if isinstance(truth, Tucker | CP) else truth)
        if symmetric:
            require_cubical(signal.shape)
            noise = draw_symmetric_normal(key, len(signal), signal.ndim, signal.dtype).to_tensor()
        else:
            noise = _draw_unit_noise(key, df, signal.shape, signal.dtype)
        for mode, coefficient in enumerate(() if autocorrelation is None else autocorrelation):
            slices = _apply_autoregression(jnp.moveaxis(noise, mode, 0), coefficient)
            noise = jnp.moveaxis(slices, 0, mode)
        return signal + jnp.asarray(sigma, signal.dtype) * noise

    # Materialised, or each unfolding that a fit reads would compute the normals again.
    return materialize(add_noise, key)


def _draw_unit_noise(key: Array, df: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Draw independent entries of variance 1."""
    if df is None:
        return draw_normal(key, shape, dtype)
    # The polar form of Student's t: a Gaussian pair's angle, with a stretched radius.
    df, (first, second) = jnp.asarray(df, dtype), draw_normal(key, (2, *shape), dtype)
    squared = jnp.maximum(first**2 + second**2, jnp.finfo(dtype).eps)
    return first * jnp.sqrt((df - 2) * jnp.expm1(squared / df) / squared)


def _as_noise_options(sigma: Any, df: Any, autocorrelation: Any, shape: tuple[int, ...]) -> tuple:
    """Check the noise options for this `shape`; return `sigma` and `autocorrelation` converted."""
    if np.ndim(sigma) == 0:
        require_scale(sigma, "sigma", allow_zero=True)
    else:
        sigma = as_float_array(sigma, "sigma")
        sizes = zip(sigma.shape, shape, strict=False)
        if sigma.ndim != len(shape) or any(size not in (1, full) for size, full in sizes):
            example = (shape[0], *[1] * (len(shape) - 1))
            raise ValueError(
                f"sigma has shape {sigma.shape}; it must be a single number, or an array whose "
                f"dimensions each equal 1 or those of {shape}, such as {example}."
            )
        _require_all(
            sigma, lambda x: (x >= 0) & np.isfinite(x), "sigma must be finite and at least 0"
        )
    if df is not None:
        require_scale(df, "df", allow_zero=False)
        _require_all(df, lambda x: x > 2, "df must be above 2, for the variance to be finite")
    if autocorrelation is not None:
        autocorrelation = as_float_array(autocorrelation, "autocorrelation")
        if autocorrelation.shape != (len(shape),):
            raise ValueError(f"autocorrelation must list {len(shape)} numbers, one per mode.")
        _require_all(autocorrelation, lambda x: abs(x) < 1, "autocorrelation must be in (-1, 1)")
    return sigma, autocorrelation


def _require_all(values: Any, is_valid: Callable[[np.ndarray], Any], rule: str) -> None:
    if not is_traced(values) and not np.all(flags := is_valid(array := np.asarray(values))):
        raise ValueError(f"{rule}, but holds {array[~flags].flat[0]}.")


def _apply_autoregression(slices: Array, coefficient: Array) -> Array:
    """Return a stationary AR(1) process along the first mode."""
    coefficient = coefficient.astype(slices.dtype)

    def step(previous: Array, innovation: Array) -> tuple[Array, Array]:
        current = coefficient * previous + jnp.sqrt(1 - coefficient**2) * innovation
        return current, current

    return jnp.concatenate([slices[:1], lax.scan(step, slices[0], slices[1:])[1]])


def regression(
    key: Array,
    truth: Any,
    n_samples: int,
    sigma: ArrayLike = 1.0,
    *,
    intercept: ArrayLike = 0.0,
    correlation: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
) -> tuple[Array, Array]:
    """Draw Gaussian covariates X of variance 1, and y = intercept + <X_i, truth> + Gaussian noise.

    Parameters
    ----------
    key
        A JAX random key, other than the one that drew `truth`.
    truth
        The coefficients: a `Tucker` or `CP` model, a fit, or a full tensor.
    n_samples
        The number of samples.
    sigma
        The standard deviation of the noise: one number, or one per sample.
    intercept
        The constant term.
    correlation
        The correlation of neighbouring entries, for all modes or one per mode. Entries k apart
        along a mode have its k-th power. By default the entries are independent.
    mean
        The mean of the covariates: one number, or a tensor of the truth's shape.

    Returns
    -------
    X : Array
        The covariates, of shape (n_samples, *truth.shape).
    y : Array
        The responses, of shape (n_samples,).
    """
    key, n_samples = as_key(key), as_integer(n_samples, "n_samples", 1)
    tensor = observe(key, truth, sigma=0.0)
    sigma = as_number_or_array(sigma, "sigma", (n_samples,))
    if not is_traced(sigma):
        require_scale(np.asarray(sigma).min(), "sigma", allow_zero=True)
    if correlation is not None:
        correlation = as_number_or_array(correlation, "correlation", (tensor.ndim,))
        if not is_traced(correlation) and np.any(np.abs(correlation) >= 1):
            raise ValueError(f"correlation must lie strictly between -1 and 1, not {correlation}.")
    offsets = (
        as_number_or_array(intercept, "intercept", ()),
        as_number_or_array(align_labels(mean, truth, "mean"), "mean", tensor.shape),
    )
    return _draw_samples(key, tensor, n_samples, (sigma, *offsets, correlation))


@jit(static_argnames="n_samples")
def _draw_samples(
    key: Array, tensor: Array, n_samples: int, parameters: Any
) -> tuple[Array, Array]:
    sigma, intercept, mean, correlation = jax.tree.map(lambda x: x.astype(tensor.dtype), parameters)
    design_key, noise_key = jax.random.split(key)
    X = draw_normal(design_key, (n_samples, *tensor.shape), tensor.dtype)
    if correlation is not None:
        for mode, value in enumerate(jnp.broadcast_to(correlation, tensor.ndim)):
            X = mode_product(X, _build_autoregression_factor(value, tensor.shape[mode]), mode + 1)
    X = X + mean
    signal = matmul(X.reshape(n_samples, -1), tensor.reshape(-1))
    return X, intercept + signal + sigma * draw_normal(noise_key, (n_samples,), tensor.dtype)


def _build_autoregression_factor(correlation: Array, size: int) -> Array:
    """Return the Cholesky factor of the matrix with entries correlation^|i - j|."""
    index = jnp.arange(size)
    powers = jnp.tril(correlation ** jnp.abs(index[:, None] - index))
    return powers * jnp.where(index == 0, 1, jnp.sqrt(1 - correlation**2))


def draw_symmetric_normal(
    key: Array, dimension: int, order: int, dtype: DTypeLike
) -> PackedSymmetric:
    """Draw Gaussian noise averaged over all permutations of its modes."""
    return draw_noisy_spikes(key, jnp.zeros(1, dtype), jnp.zeros((dimension, 1), dtype), order, 1.0)


@jit(static_argnames="order")
def draw_noisy_spikes(
    key: Array, weights: Array, vectors: Array, order: int, sigma: ArrayLike
) -> PackedSymmetric:
    """Draw the distinct entries, gather them into packed rows, and add a CP model."""
    dimension, dtype = len(vectors), vectors.dtype
    count = count_distinct_entries(dimension, order)
    if order * count >= 2**31:
        raise ValueError(
            f"a symmetric tensor of shape {(dimension,) * order} takes at least "
            f"{order * count * 4 / 1e9:,.1f} GB even when packed; the limit is "
            f"{2**31 // order:,} distinct entries. Use a smaller dimension."
        )
    draws = materialize(lambda key: draw_normal(key, (2, math.ceil(count / 2)), dtype), key).ravel()
    scales = [jnp.asarray(sigma, dtype) * math.sqrt((1 + k) / order) for k in range(order)]
    last = jnp.arange(dimension, dtype=np.int32)
    last_offsets = materialize(
        lambda last: jnp.stack([compute_index_offset(last, k) for k in range(order)]), last
    )

    def compute_indices(tables: Array) -> Array:
        """Insert the last index into each sorted tuple, shifting the larger indices by one."""
        own, others = last_offsets[0], jnp.zeros_like(last)
        for position in range(order - 1):
            index, unshifted, shifted = (tables[:, 3 * position + k, None] for k in range(3))
            own = jnp.where(index < last, last_offsets[position + 1], own)
            others += jnp.where(index < last, unshifted, shifted)
        return own + others

    def build_rows(tables: Array, powers: Array) -> Array:
        indices = materialize(compute_indices, tables)
        noise = materialize(functools.partial(take_in_bounds, draws), indices)
        # An entry's variance times its fibre's multiplicity is (1 + repeats) / order.
        repeats = sum((tables[:, 3 * k, None] == last).astype(np.int32) for k in range(order - 1))
        scale = scales[0]
        for k in range(1, order):
            scale = jnp.where(repeats == k, scales[k], scale)
        return noise * scale + expand_first_mode(powers, (vectors * weights).T)

    columns = []
    for position, index in enumerate(list_sorted_tuples(dimension, order - 1)):
        columns += [index, *(compute_index_offset(index, k) for k in (position, position + 1))]
    row_inputs = jnp.stack(columns, 1), compute_packed_powers(vectors, order).T
    return PackedSymmetric(map_rows(build_rows, row_inputs, dimension), order)
