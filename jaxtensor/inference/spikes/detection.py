"""A test of whether a symmetric tensor holds any spike, calibrated on simulated noise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxtensor.core.data.packed_symmetric import as_symmetric
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.status import Status
from jaxtensor.core.validation.options import as_integer, as_key
from jaxtensor.estimators.symmetric.fit import symmetric_cp
from jaxtensor.inference.common.regions import TestResult
from jaxtensor.random.noise import draw_symmetric_normal

# The test is exact for any fixed procedure, so the fit need not converge.
_N_STEPS = 20


@pytree_dataclass
class SpikeNull:
    """The statistic of `detect_spikes` on pure-noise tensors of one shape."""

    statistics: Array
    shape: tuple[int, ...] = static_field()

    def __repr__(self) -> str:
        return f"SpikeNull(shape={self.shape}, n_simulations={self.statistics.shape[-1]})"


def spike_null(key: Array, dimension: int, order: int = 3, n_simulations: int = 199) -> SpikeNull:
    """Simulate the null distribution of `detect_spikes` once, to test many tensors of one shape.

    Parameters
    ----------
    key : Array
        A JAX random key.
    dimension, order : int
        The tensors have `order` modes of size `dimension`.
    n_simulations : int
        The number of pure-noise tensors.

    Returns
    -------
    SpikeNull
        The `null` argument of `detect_spikes`.
    """
    shape = (as_integer(dimension, "dimension", 2),) * as_integer(order, "order", 3)
    count = as_integer(n_simulations, "n_simulations", 1)
    return SpikeNull(_simulate_statistics(as_key(key), shape, count), shape)


def detect_spikes(
    tensor: Any, *, key: Array | None = None, null: SpikeNull | None = None
) -> TestResult:
    """Test the hypothesis that a symmetric tensor is pure Gaussian noise, of any scale.

    The statistic is the weight of a rank-one fit over the norm of its residual. Its rank among
    simulated ones gives an exact p-value, which is at least 1 / (simulations + 1).

    Parameters
    ----------
    tensor : array_like of shape (N, ..., N) or PackedSymmetric
        A symmetric array.
    key : Array, optional
        A JAX random key, to simulate 199 pure-noise tensors now.
    null : SpikeNull, optional
        The result of `spike_null`. Give exactly one of `key` and `null`.

    Returns
    -------
    TestResult
        The scalar `statistic` and `pvalue`.
    """
    tensor = as_symmetric(tensor)
    if (key is None) == (null is None):
        raise ValueError("pass either key=, to simulate pure noise, or null=jt.spike_null(...).")
    if null is not None and null.shape != tensor.shape:
        raise ValueError(f"null was simulated for shape {null.shape}, not {tensor.shape}.")
    fit = _fit_rank_one(tensor)
    simulated = (null or spike_null(as_key(key), tensor.shape[0], len(tensor.shape))).statistics
    return _compute_pvalue(fit, simulated)


def _fit_rank_one(tensor: Any) -> Fit:
    return symmetric_cp(tensor, 1, n_iter_max=_N_STEPS, tol=0)


def _compute_statistic(fit: Fit) -> Array:
    weight = jnp.abs(fit.model.weights[0])
    ratio = jnp.where(weight == 0, 0, weight / fit.residual_norm)
    return jnp.where(fit.info.status <= Status.MAX_ITERATIONS.value, ratio, jnp.nan)


@jit
def _compute_pvalue(fit: Fit, simulated: Array) -> TestResult:
    statistic = _compute_statistic(fit)
    pvalue = (1 + jnp.sum(simulated >= statistic)) / (1 + len(simulated))
    return TestResult(statistic, jnp.where(jnp.isnan(statistic), jnp.nan, pvalue))


@jit(static_argnames=("shape", "count"))
def _simulate_statistics(key: Array, shape: tuple[int, ...], count: int) -> Array:
    def simulate_statistic(key: Array) -> Array:
        noise = draw_symmetric_normal(key, shape[0], len(shape), jnp.result_type(float))
        return _compute_statistic(_fit_rank_one(noise))

    return lax.map(simulate_statistic, jax.random.split(key, count))
