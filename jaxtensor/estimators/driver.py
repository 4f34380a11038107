"""Argument handling and result assembly that the estimators share."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxtensor.core.data.masked import build_masked_source
from jaxtensor.core.data.packed_symmetric import NOT_SYMMETRIC_MESSAGE
from jaxtensor.core.data.sharded import build_dense_source
from jaxtensor.core.data.source import Dense, Source
from jaxtensor.core.fit import Fit, attach_data
from jaxtensor.core.normal import draw_normal
from jaxtensor.core.status import Status
from jaxtensor.core.validation.arrays import (
    as_factors,
    is_traced,
    require_finite,
    require_unsharded,
)
from jaxtensor.core.validation.labels import align_model, get_labels
from jaxtensor.core.validation.masks import require_entries, split_mask
from jaxtensor.core.validation.options import as_key, require_choice

UPDATES = ("sequential", "parallel")


def as_source(data: Any, mask: Any = None) -> Source:
    """Wrap an array, which may have missing entries, as a `Source`."""
    if isinstance(data, Source):
        if mask is not None:
            raise TypeError(f"mask applies to an array, not to a {type(data).__name__}.")
        data.register_fit()
        return data
    tensor, mask = split_mask(data, mask)
    return build_dense_source(tensor) if mask is None else build_masked_source(tensor, mask)


def as_dense_source(data: Any, mask: Any, function_name: str) -> Dense:
    """Return `as_source`, refusing data whose residual cannot be formed on one device."""
    if isinstance(data, Source) and not data.is_differentiable:
        raise TypeError(
            f"{function_name} needs the whole tensor as an array, not a {type(data).__name__}. In "
            "a simulation, draw it with jt.random.observe."
        )
    source = cast(Dense, as_source(data, mask))
    require_unsharded(source.tensor, function_name)
    return Dense(source.tensor) if source.observed is None else source


def is_sequential(update: str, source: Source) -> bool:
    """Return whether each new factor is used at once, as it must be with missing entries."""
    require_choice(update, UPDATES, "update")
    if update == "parallel" and not source.has_shared_gram:
        raise ValueError("update='parallel' needs complete data; with a mask, leave it out.")
    return update == "sequential"


def require_named_start(init: str, key: Array | None) -> None:
    """Refuse an unknown name for `init`, and a random start without a key."""
    require_choice(init, ("svd", "random"), "init")
    if init == "random" and key is None:
        raise ValueError("init='random' needs a key, such as key=jax.random.key(0).")


def align_start(init: Any, data: Any) -> Any:
    """Order a labelled `init` as `data`, which may omit or repeat slices, as a resample does."""
    return align_model(init, data, "init", allow_selection=True)


def resolve_initial_factors(
    init: Any, key: Array | None, shape: Sequence[int], rank: Sequence[int], dtype: DTypeLike
) -> list[Array] | None:
    """Return the factors that `init` specifies, or None for the spectral start."""
    if not isinstance(init, str):
        return [factor.astype(dtype) for factor in as_factors(init, shape, rank, "init")]
    require_named_start(init, key)
    if init == "svd":
        return None
    keys = jax.random.split(as_key(key), len(rank))
    return [draw_normal(keys[j], (shape[j], rank[j]), dtype) for j in range(len(rank))]


def finalize_fit(fit: Fit, data: Any, tensor: Any) -> Fit:
    """Attach the caller's `tensor` and its labels. In an eager call, raise if `data` is invalid.

    NaN and inf always reach the core, so finite data needs no extra pass.
    """
    labels = get_labels(tensor)
    status = None if is_traced(fit.info.status) else np.asarray(fit.info.status)
    if status == Status.TOO_FEW_ENTRIES and fit.mask is not None:
        rank = [factor.shape[1] for factor in fit.model.factors]
        require_entries(fit.mask, rank, labels["mode_names"])
    if status == Status.NOT_SYMMETRIC:
        raise ValueError(NOT_SYMMETRIC_MESSAGE)
    if status == Status.NON_FINITE:
        for array in jax.tree.leaves(data):
            require_finite(array, "tensor")
        raise ValueError(f"the norm of the tensor overflows {fit.residual_norm.dtype}; rescale it.")
    return attach_data(fit, labels, tensor)
