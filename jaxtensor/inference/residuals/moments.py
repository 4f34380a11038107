"""Moments of the noise, estimated from a residual: its kurtosis and slice variances."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.source import Dense
from jaxtensor.core.formats import CP, Tucker, count_tucker_parameters
from jaxtensor.core.kernels import contract_mode, materialize
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.scaling import compute_distance, compute_scale
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF, compute_f_survival
from jaxtensor.inference.common.variances import sum_leverages

# A slice that the fit reproduces exactly has no variance to measure.
_MIN_SLICE_DF = 0.5
# Residuals are clipped at this many standard deviations, so that heavy tails are not structure.
_CLIP_LIMIT = 3.0


class NoiseProfile(NamedTuple):
    """Moments of the noise.

    Attributes
    ----------
    slice_variances
        For each mode, the noise variance of each slice over that of the whole tensor.
    slice_df
        For each mode, the residual degrees of freedom of each slice.
    kurtosis
        The fourth moment over the squared variance: 3 for Gaussian noise.
    fibre_squares, fibre_df
        For each mode, the sum of squares of each fibre over the noise variance, and its mean.
    """

    slice_variances: list[Array]
    slice_df: list[Array]
    kurtosis: Array
    fibre_squares: Sequence[Array] = ()
    fibre_df: Sequence[Array] = ()

    @property
    def equal_variance_pvalue(self) -> Array:
        """The p-value of the hypothesis that all slices have one variance, over all modes."""
        tests = []
        for ratios, df in zip(self.slice_variances, self.slice_df, strict=True):
            if len(ratios) > 1:
                # Cube roots are nearly normal. Their variance grows with the kurtosis.
                variances = jnp.maximum(self.kurtosis - 1, 2) / (9 * jnp.maximum(df, 1))
                scores = (jnp.cbrt(ratios) - 1 + variances) ** 2 / variances
                tests.append(jnp.array([len(ratios) - 1, jnp.sum(scores)], scores.dtype))
        if not tests:
            return jnp.ones_like(self.kurtosis)
        degrees, statistics = lax.stop_gradient(jnp.stack(tests, axis=1))
        pvalues = jax.vmap(compute_f_survival, (0, 0, None))(
            statistics / degrees, degrees, KNOWN_SIGMA_DF
        )
        return jnp.minimum(jnp.min(pvalues) * len(tests), 1)


def standardize_residual(tensor: Array, model: Tucker | CP) -> tuple[Array, Array]:
    """Return the residual over its root mean square, and its norm."""
    residual_norm = Dense(tensor).compute_residual_norm(None, model)
    scale = compute_scale(residual_norm) / math.sqrt(tensor.size)
    return materialize(lambda scale: (tensor - model.to_tensor()) / scale, scale), residual_norm


def compute_noise_profile(
    residual: Array, model: Tucker, parameter_count: int, observed: Array | None = None
) -> NoiseProfile:
    """Measure a standardised residual, allowing for the noise that the fit absorbed."""
    squares = materialize(jnp.square, residual)
    counts: Sequence[Any] = list(residual.shape) if observed is None else sum_fibres(observed)
    # A CP model has fewer parameters than the Tucker model of its spans.
    leverage_scale = parameter_count / count_tucker_parameters(model.shape, model.rank)
    entry_df = [
        jnp.maximum(1 - leverage_scale * leverage / size, 0)
        for leverage, size in zip(sum_leverages(model), model.shape, strict=True)
    ]
    if observed is not None:
        # A mask multiplies the odds of each leverage by about one factor, so all stay below 1.
        df_ratio = (jnp.sum(observed) - parameter_count) / max(residual.size - parameter_count, 1)
        df_ratio = jnp.maximum(df_ratio, 1 / residual.size)
        entry_df = [df * df_ratio / (df * df_ratio + 1 - df) for df in entry_df]
    fibre_df = [count * df for count, df in zip(counts, entry_df, strict=True)]
    fibre_squares = sum_fibres(squares)
    sums, df = sum_slices(fibre_squares), sum_slices(fibre_df)
    variance = compute_scale(jnp.sum(sums[0])) / jnp.sum(df[0])
    is_measurable = (jnp.sum(sums[0]) > 0) & (jnp.sum(df[0]) > 0)
    ratios = [
        jnp.where(is_measurable & (count > _MIN_SLICE_DF), total / count / variance, 1)
        for total, count in zip(sums, df, strict=True)
    ]
    squared_df = jnp.sum(fibre_df[0] ** 2 / jnp.maximum(counts[0], 1))
    kurtosis = sum_squares(squares) / squared_df / variance**2
    fibre_squares = [total / variance for total in fibre_squares]
    return NoiseProfile(ratios, df, jnp.where(is_measurable, kurtosis, 3), fibre_squares, fibre_df)


def sum_squares(array: Array) -> Array:
    """Return the sum of the squared entries, without storing the squares."""
    zeros = [jnp.zeros(shape, array.dtype) for shape in ((len(array), 1), (1, *array.shape[1:]))]
    return compute_distance(array, *zeros, jnp.ones((), array.dtype)) ** 2


def sum_fibres(array: Array) -> list[Array]:
    """Return the sum along each mode, which keeps a dimension of 1."""
    return [
        contract_mode(array, jnp.ones((size, 1), array.dtype), mode)
        for mode, size in enumerate(array.shape)
    ]


def sum_slices(fibre_sums: Sequence[Array]) -> list[Array]:
    """Return the sum of each slice of each mode, from the result of `sum_fibres`."""
    return [unfold(fibre_sums[mode - 1], mode).sum(axis=1) for mode in range(len(fibre_sums))]


def clip_residual(residual: Array) -> Array:
    """Limit a standardised residual to three standard deviations."""
    return materialize(lambda values: jnp.clip(values, -_CLIP_LIMIT, _CLIP_LIMIT), residual)
