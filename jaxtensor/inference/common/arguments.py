"""The arguments that the inference functions share."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.data.masked import build_masked_source
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, get_referenced_data
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.validation.arrays import as_float_array, is_traced, require_finite
from jaxtensor.core.validation.labels import align_labels, align_with_mask, get_labels
from jaxtensor.core.validation.masks import require_entries, split_mask
from jaxtensor.core.validation.options import as_integer, as_key, require_choice, require_scale


def require_noise_model(noise: Any, choices: Sequence[str], function_name: str) -> None:
    """Raise unless `noise`, which is not an `IndependentSlices`, is one of `choices`."""
    if noise is None:
        options = " or ".join(f"noise={choice!r}" for choice in choices)
        raise TypeError(
            f"{function_name} needs a noise model: {options} or noise=jt.IndependentSlices(axis). "
            "'iid' is independent noise of one variance, as in most simulations. Measured data "
            "rarely has it, and iid regions are then far too small, so it is never assumed for "
            "you. For a sample of subjects or runs along one axis, use IndependentSlices."
        )
    require_choice(noise, choices, "unless it is a jt.IndependentSlices, noise")


def require_sigma(sigma: Any) -> None:
    """Raise unless `sigma` is None or a positive number."""
    if sigma is not None:
        require_scale(sigma, "sigma", allow_zero=False)


def as_singular_values(values: Any, rank: tuple[int, ...], method: str) -> list[Array]:
    """Return the true singular values of each unfolding, for the asymptotic method."""
    if method != "asymptotic":
        raise ValueError("singular_values applies only to method='asymptotic'.")
    arrays = [as_float_array(mode_values, "singular_values") for mode_values in values]
    if [array.shape for array in arrays] != [(r,) for r in rank]:
        raise ValueError(f"singular_values must list one vector per mode, of lengths {rank}.")
    return arrays


def as_bootstrap_options(method: str, key: Any, n_draws: Any) -> tuple[Any, int]:
    """Return the bootstrap's key and number of draws, or None and 0 for any other method."""
    if method != "bootstrap":
        return None, 0
    if key is None:
        raise ValueError("method='bootstrap' needs a key, such as key=jax.random.key(0).")
    return as_key(key), as_integer(n_draws, "n_draws", 19)


def as_check_residual(check_residual: Any, fit: Any) -> bool:
    """Return whether a claim needs the tests of the residual, which a lazy fit does not have."""
    if not isinstance(check_residual, bool | np.bool_):
        raise TypeError(f"check_residual must be True or False, not {check_residual!r}.")
    return bool(check_residual) and not (isinstance(fit, Fit) and fit.is_lazy)


def resolve_tensor(fit: Any, tensor: Any, mask: Any, is_needed: bool) -> Any:
    """Return `tensor` or, if it `is_needed` and None, any tensor that `fit` refers to."""
    if tensor is not None or not isinstance(fit, Fit):
        return tensor
    if mask is not None:
        raise ValueError("mask marks the missing entries of tensor: pass both, or neither.")
    arrays = get_referenced_data(fit) if is_needed else None
    return arrays[0] if arrays else None


def as_fit_data_and_mask(
    fit: Any, tensor: Any, shape: tuple[int, ...], function_name: str, mask: Any
) -> tuple[Fit | None, Array | None, Array | None]:
    """Return the `Fit`, the data and the observed entries, each None if there is none."""
    own_fit = fit if isinstance(fit, Fit) else None
    if tensor is not None:
        return own_fit, *as_observed(own_fit, tensor, mask, shape)
    if own_fit is None:
        raise TypeError(f"a bare model needs its data: {function_name}(model, tensor, noise=...).")
    return own_fit, None, own_fit.mask


def require_complete(mask: Array | None) -> None:
    """Raise if there is a mask, for a method that has no formulas for missing entries."""
    if mask is not None:
        raise ValueError(
            "the tensor has missing entries, and iid inference for orthogonal CP components needs "
            "complete data. Fit with jt.fit_cp, or use noise=jt.IndependentSlices(axis)."
        )


def as_observed(
    fit: Fit | None, tensor: Any, mask: Any, shape: tuple[int, ...]
) -> tuple[Array, Array | None]:
    """Return the data, and the intersection of `mask` with the masks of `fit` and `tensor`."""
    tensor, mask = align_with_mask(tensor, mask, fit, "tensor")
    if (data_shape := np.shape(tensor) if hasattr(tensor, "shape") else shape) == shape:
        fit_mask = fit.mask if fit else None
        data, observed = split_mask(tensor, fit_mask if mask is None else mask)
        data_shape = data.shape
    if data_shape != shape:
        raise ValueError(f"tensor has shape {data_shape}, but the fit has {shape}.")
    if fit_mask is not None:
        observed = fit_mask if observed is None else observed & fit_mask
    if any(jax.typeof(data).sharding.spec):
        # The diagnostics reshape the tensor, which Explicit mesh axes do not allow.
        data = _gather_shards(data)
    return data, None if observed is None else _broadcast(observed, shape)


_broadcast = jit(jnp.broadcast_to, static_argnums=1)


@jit
def _gather_shards(tensor: Array) -> Array:
    return jax.sharding.reshard(tensor, jax.typeof(tensor).sharding.update(spec=jax.P()))


def build_source(
    data: Array, observed: Array | None, model: Tucker | CP, mode_names: Sequence[str] | None
) -> Dense:
    """Return the source of `as_observed`'s results. Raise if a slice has too few entries."""
    if observed is None:
        return Dense(data)
    if not is_traced(observed):
        require_entries(observed, [factor.shape[1] for factor in model.factors], mode_names)
    return build_masked_source(data, observed)


def get_result_labels(fit: Fit | None, tensor: Any) -> dict[str, Any]:
    """Return the fields of an `Inference` that hold labels."""
    return get_labels(align_labels(tensor, fit, "tensor"), fit)


def require_finite_data(tensor: Array | None, finite: Array) -> None:
    """Raise for NaN or inf in `tensor`. It is scanned only if `finite` is False."""
    if tensor is not None and not is_traced(finite) and not finite:
        require_finite(tensor, "tensor")


def require_unbatched(scalar: Array) -> None:
    """Raise if `scalar`, a field of a result, has the batch axis of `jax.vmap`."""
    if np.ndim(scalar):
        raise ValueError(
            "this is a batch of results; map over it with jax.vmap, or select one with "
            "jax.tree.map(lambda x: x[i], batch)."
        )


def require_component(component: int, rank: int) -> None:
    """Raise unless `component` is a valid index for `rank` components."""
    if not -rank <= operator.index(component) < rank:
        raise ValueError(f"component {component} does not exist; there are {rank}.")
