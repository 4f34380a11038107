"""Fits with the distribution of a fit to dense Gaussian data, without forming that data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.data.source import Design
from jaxtensor.core.data.symmetry import as_symmetric_model
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker, as_tucker_format, orthonormalize_factors
from jaxtensor.core.kernels import matmul
from jaxtensor.core.normal import draw_normal_arrays
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.core.validation.arrays import as_model, require_finite_parts
from jaxtensor.core.validation.options import as_integer, as_key, as_shape, require_scale
from jaxtensor.random.lazy import conditioning
from jaxtensor.random.lazy.conditioning import ReadState, read_block
from jaxtensor.random.lazy.tensor import (
    LazyTensor,
    SingleUse,
    reject_spectral_start,
    validate_state_size,
)

# Every sample is a Gaussian tensor of its own, and all are read along the same factors.
_SAMPLE_AXES: Any = ReadState(0, None, None)  # type: ignore[arg-type]
Result = TypeVar("Result")


@pytree_dataclass
class LazyDesign(SingleUse, Design):
    """The X of a lazy regression: standard Gaussian covariates, drawn only where they are read.

    Attributes
    ----------
    factors
        The truth's orthonormal factors.
    projections
        Each sample projected on them, which the responses were drawn from.
    """

    standard_gaussian: ClassVar[bool] = True

    key: Array
    factors: list[Array]
    projections: Array

    @property
    def n_samples(self) -> int:
        return len(self.projections)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(factor) for factor in self.factors)

    @property
    def dtype(self) -> np.dtype:
        return self.projections.dtype

    def compute_moments(self, y: Array, centred: bool) -> tuple[Array, Array]:
        reject_spectral_start()

    def create_state(self, rank: tuple[int, ...], n_sweeps: int) -> tuple[ReadState, list[Array]]:
        known = self.projections.shape[1:]
        capacity = conditioning.compute_capacity(
            self.shape,
            [r0 + r * n_sweeps for r0, r in zip(known, rank, strict=True)],
            [math.prod(rank) // r * n_sweeps for r in rank],
        )
        shapes = [capacity.n_vectors, *zip(capacity.n_queries, self.shape, strict=True)]
        shapes = [(self.n_samples, *shape) for shape in shapes]
        validate_state_size([*shapes, *capacity.get_query_shapes()], n_sweeps - 1)
        core, *pools = draw_normal_arrays(self.key, shapes, self.dtype)
        core = core.at[(slice(None), *map(slice, known))].set(self.projections)
        state = conditioning.create_empty_state(core, pools, capacity)
        bases = [
            b.at[: f.shape[1]].set(f.T) for b, f in zip(state.bases, self.factors, strict=True)
        ]
        return state._replace(bases=bases), pools

    def project(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        state, pools = state
        others = [mode for mode in range(len(factors)) if mode != skip]
        for mode in others:
            extend = functools.partial(
                conditioning.register_factor, mode=mode, factor=factors[mode]
            )
            state = jax.vmap(extend, (_SAMPLE_AXES, 0), _SAMPLE_AXES)(state, pools[mode])
        read = functools.partial(read_block, factors=factors, skip=skip, columnwise=False)
        rows, state = jax.vmap(read, (_SAMPLE_AXES, 0), (0, _SAMPLE_AXES))(state, pools[skip])
        rows = rows.reshape(len(rows), *(factors[mode].shape[1] for mode in others), -1)
        return jnp.moveaxis(rows, -1, skip + 1), (state, pools)


def lazy_fit(
    key: Array,
    truth: Any,
    estimator: Callable[..., Result],
    sigma: ArrayLike = 1.0,
    *,
    symmetric: bool = False,
    n_samples: int | None = None,
    **other_noise: Any,
) -> Result:
    """Fit `truth` plus Gaussian noise, drawing only the noise that the estimator reads.

    The fit has the distribution of `estimator(observe(key, truth, sigma))`, though not its values,
    and costs time and memory linear in the dimensions.

    Parameters
    ----------
    key
        A JAX random key, other than the one that drew `truth`.
    truth
        A `Tucker` or `CP` model, or a fit.
    estimator
        A function that passes its argument to one estimator, with a given or random start and few
        sweeps, such as `lambda tensor: jt.hooi(tensor, 3, init=truth, n_iter_max=6)`.
    sigma
        The standard deviation of the noise.
    symmetric
        Whether the noise is symmetric, as in `observe`. For `symmetric_cp`.
    n_samples
        For regression: `estimator(X, y)` gets this many standard Gaussian covariate tensors.
    **other_noise
        Other options of `observe` raise `ValueError`: lazy noise is iid Gaussian.

    Returns
    -------
    object
        The result of `estimator`.
    """
    if other_noise or np.ndim(sigma):
        raise ValueError(
            f"lazy noise is iid Gaussian with one sigma, so it cannot take "
            f"{', '.join(other_noise) or 'an array sigma'}. Use jt.random.observe for other noise."
        )
    require_scale(sigma, "sigma", allow_zero=True)
    model, key = as_model(truth, "truth"), as_key(key)
    require_finite_parts(model, "truth")
    size, dtype = math.prod(as_shape(model.shape)), model[0].dtype
    if size > jnp.finfo(dtype).max / 1000:
        raise ValueError(f"a sum of {size:.2g} squares overflows {dtype}; use float64.")
    if symmetric:
        if n_samples is not None:
            raise ValueError("regression has no symmetric noise; leave out symmetric or n_samples.")
        as_symmetric_model(model, None)
    sigma = jnp.asarray(sigma, dtype)
    if n_samples is None:
        return estimator(LazyTensor(key, as_tucker_format(model), sigma, bool(symmetric)))
    return estimator(*_draw_regression(key, model, sigma, as_integer(n_samples, "n_samples", 1)))


@jit(static_argnames="n_samples")
def _draw_regression(
    key: Array, truth: Tucker | CP, sigma: Array, n_samples: int
) -> tuple[Any, Array]:
    core, factors = orthonormalize_factors(as_tucker_format(truth))
    first_key, later_key = jax.random.split(key)
    projections, noise = draw_normal_arrays(
        first_key, [(n_samples, *core.shape), (n_samples,)], core.dtype
    )
    y = matmul(projections.reshape(n_samples, -1), core.ravel()) + sigma * noise
    return LazyDesign(later_key, factors, projections), y
