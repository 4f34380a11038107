"""Checks of static arguments, made before any work."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxtensor.core.validation.arrays import as_real_array, is_traced
from jaxtensor.core.validation.labels import list_by_mode, resolve_mode

Rank = int | np.integer | Sequence[int] | np.ndarray | Mapping[Any, int]


def as_integer(value: Any, name: str, minimum: int) -> int:
    """Return a Python integer of at least `minimum`."""
    _require_static(value, name)
    try:
        integer = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        integer = None
    if integer is None or integer < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return integer


def as_tolerance(tol: Any) -> float | None:
    """Return None or a non-negative Python float."""
    _require_static(tol, "tol")
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= float(tol) < math.inf):
        raise ValueError(f"tol must be None or a finite number of at least 0, not {tol!r}.")
    return None if tol is None else float(tol)


def as_shape(shape: Any) -> tuple[int, ...]:
    """Return the dimensions of a tensor with at least two modes."""
    if not np.iterable(shape) or len(list(shape)) < 2:
        raise ValueError(f"shape must list at least two dimensions, not {shape!r}.")
    return tuple(as_integer(size, f"dimension {mode}", 1) for mode, size in enumerate(shape))


def as_tucker_rank(
    rank: Any, shape: Sequence[int], names: tuple[str, ...] | None = None
) -> tuple[int, ...]:
    """Return one possible rank per mode. A single integer applies to every mode."""
    rank = list_by_mode(rank, len(shape), names, "rank")
    is_per_mode = np.iterable(rank) and not isinstance(rank, str)
    given = list(rank) if is_per_mode else [rank] * len(shape)
    if len(given) != len(shape):
        raise ValueError(
            f"rank {rank!r} has {len(given)} entries, but the tensor has {len(shape)} modes."
        )
    ranks = tuple(as_integer(value, f"the rank of mode {j}", 1) for j, value in enumerate(given))
    for mode, (mode_rank, size) in enumerate(zip(ranks, shape, strict=True)):
        if mode_rank > size:
            raise ValueError(f"rank {mode_rank} of mode {mode} exceeds its dimension, {size}.")
    for mode, mode_rank in enumerate(ranks):
        others = math.prod(ranks) // mode_rank
        if mode_rank > others:
            raise ValueError(
                f"no tensor has rank {ranks}: the rank of mode {mode} can be at most the product "
                f"of the other ranks, {others}."
            )
    return ranks


def as_modes(value: Any, order: int, names: tuple[str, ...] | None, name: str) -> tuple[int, ...]:
    """Return sorted mode indices, from a boolean for all modes, or from indices and names."""
    _require_static(value, name)
    if isinstance(value, bool | np.bool_):
        return tuple(range(order)) if value else ()
    given = [value] if isinstance(value, str) else value
    modes: list[Any] = list(given) if np.iterable(given) else [None]
    # A bare 0 or 1, or a list of booleans, could mean either flags or indices.
    if not all(isinstance(m, str | numbers.Integral) and not isinstance(m, bool) for m in modes):
        raise ValueError(
            f"{name} must be True, False or a list of mode indices or names, such as [0, 2], not "
            f"{value!r}."
        )
    return tuple(sorted({resolve_mode(mode, order, names) for mode in modes}))


def require_choice(value: Any, choices: Sequence[str], name: str) -> None:
    """Refuse anything but one of the named options."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def require_scale(value: Any, name: str, *, allow_zero: bool) -> None:
    """Refuse anything but one finite, positive number. Traced values are checked for shape."""
    if np.ndim(value) != 0 or not isinstance(value, numbers.Real | np.ndarray | Array):
        raise ValueError(f"{name} must be a single number, not {value!r}.")
    if not is_traced(value) and not (0 < float(value) < math.inf or (allow_zero and value == 0)):
        bound = "at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} must be finite and {bound}, not {value}.")


def as_probability(value: Any, name: str, example: float) -> Any:
    """Return an array of numbers inside (0, 1)."""
    if is_traced(value):
        return value
    array = np.asarray(value)
    if array.dtype.kind != "f" or not np.all((array > 0) & (array < 1)):
        raise ValueError(
            f"{name} must lie strictly between 0 and 1, such as {example}; got {value!r}."
        )
    return array


def as_significance(confidence_level: Any, dtype: DTypeLike) -> Any:
    """Return 1 - confidence_level, refusing a level outside (0, 1)."""
    return (1 - as_probability(confidence_level, "confidence_level", 0.95)).astype(dtype)


def as_weights(values: Any, allow_zero: bool) -> Any:
    """Return a vector of weights, in NumPy float64 unless they are traced."""
    weights = as_numbers(values, "weights")
    if weights.ndim > 1 or weights.size == 0:
        raise ValueError(f"weights has shape {weights.shape}; expected one weight per component.")
    if not is_traced(weights) and not np.all(np.isfinite(weights) & (allow_zero | (weights != 0))):
        raise ValueError(
            f"weights must be finite{'' if allow_zero else ' and non-zero'}: {weights}."
        )
    return weights.reshape(-1)


def as_numbers(values: Any, name: str) -> Any:
    """Return an array of floats, in NumPy float64 unless they are traced."""
    array = as_real_array(values, name)
    return array * 1.0 if is_traced(array) else np.asarray(array, float)


def as_spikes(
    weights: Any, correlations: Any, order: Any, *, allow_zero: bool = False
) -> tuple[Any, Any, int]:
    """Return a vector of weights, their correlation matrix and the order.

    Concrete values stay in NumPy float64, so nothing is rounded before the caller chooses a type.
    """
    weights = as_weights(weights, allow_zero)
    rank, correlations = len(weights), as_numbers(correlations, "correlations")
    if correlations.ndim == 0:
        identity = np.eye(rank, dtype=correlations.dtype)
        correlations = identity + correlations * (1 - identity)
    if correlations.shape != (rank, rank):
        raise ValueError(
            f"correlations has shape {correlations.shape}; expected one number or {(rank, rank)}."
        )
    if not is_traced(correlations) and not (
        np.allclose(correlations, correlations.T, atol=1e-5)
        and np.allclose(np.diag(correlations), 1, atol=1e-5)
        and np.linalg.eigvalsh(correlations)[0] > 1e-12
    ):
        raise ValueError(
            "correlations must be symmetric and positive definite, with ones on the diagonal; "
            f"got {correlations.tolist()}."
        )
    return weights, correlations, as_integer(order, "order", 3)


def as_key(key: Any) -> Array:
    """Return one typed JAX random key."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if key.ndim != 0:
        raise ValueError(f"key holds a batch of shape {key.shape}; map over it with jax.vmap.")
    return key


def _require_static(value: Any, name: str) -> None:
    if is_traced(value):
        raise TypeError(
            f"{name} must be known when tracing: close over it, or list it in jax.jit's "
            "static_argnames. simulate traces the floats of a design, so write sizes as integers."
        )
