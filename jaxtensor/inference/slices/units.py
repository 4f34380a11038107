"""The noise model that assumes nothing but independent units."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.labels import (
    find_label_order,
    find_sample_order,
    get_sample_labels,
    resolve_mode,
)
from jaxtensor.core.validation.options import as_integer


@pytree_dataclass
class Units:
    """Which of `count` units each slice along `axis` belongs to."""

    codes: Any
    axis: int = static_field()
    count: int = static_field()

    def sum_by_unit(self, by_slice: Array) -> Array:
        """Sum an array's rows over each unit."""
        return jax.ops.segment_sum(by_slice, self.codes, self.count)

    def compute_scales(self, weights: Array) -> Array:
        """Return the factor of each slice that gives its unit this weight, at one sample size."""
        by_slice = weights[self.codes]
        return jnp.sqrt(by_slice / jnp.mean(by_slice))


@dataclasses.dataclass(frozen=True, repr=False)
class IndependentSlices:
    """The slices along one axis are a random sample, with any noise inside each.

    Statements are about the population that they were drawn from: the factors, in the other modes,
    of the model of this rank that fits the population best.

    Parameters
    ----------
    axis : int or str
        The mode that runs over the slices, by its index or its name.
    groups : array_like of shape (n_slices,) or str, optional
        One label per slice, or the name of an xarray coordinate that holds them. Slices that share
        a label, such as the visits of one subject, form one unit and may depend on each other.
    block : int, optional
        Instead of `groups`, the number of neighbouring slices in a unit, as along time. Slices
        that are left over are distributed among the blocks.
    """

    axis: int | str
    groups: Any = None
    block: int | None = None
    _group_labels: Any = dataclasses.field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.axis, bool) or not isinstance(self.axis, int | np.integer | str):
            raise TypeError(f"axis must be the index or the name of one mode, not {self.axis!r}.")
        if self.groups is not None and self.block is not None:
            raise ValueError("units are either groups or blocks: give only one of the two.")
        if self.block is not None:
            object.__setattr__(self, "block", as_integer(self.block, "block", 1))
        if self.groups is not None and not isinstance(self.groups, str):
            object.__setattr__(self, "_group_labels", get_sample_labels(self.groups))
            object.__setattr__(self, "groups", _as_codes(self.groups))

    def units(self, tensor: Any, shape: tuple[int, ...], labels: dict[str, Any]) -> Units:
        """Return the units of `tensor`, in the order of `labels`, to which it is then aligned."""
        names = labels["mode_names"]
        axis = resolve_mode(self.axis, len(shape), names)
        size, codes = shape[axis], self.groups
        if isinstance(codes, str):
            coordinate = getattr(tensor, "coords", {}).get(codes)
            if (
                coordinate is None
                or not names
                or tuple(map(str, coordinate.dims)) != (names[axis],)
            ):
                raise ValueError(
                    f"the tensor has no coordinate {codes!r} along mode {self.axis!r}."
                )
            codes = _as_codes(coordinate)
        if codes is None:
            codes = np.arange(size) * (size // (self.block or 1)) // size
        if len(codes) != size:
            raise ValueError(
                f"groups has {len(codes)} labels, but mode {self.axis!r} has {size} slices."
            )
        if names and (given := getattr(tensor, "indexes", {}).get(names[axis])) is not None:
            # First from the order of the groups to the tensor's, then from that to the fit's.
            for order in (
                find_sample_order(self._group_labels, names[axis], given, "groups"),
                find_label_order(given, labels["coordinates"][axis], names[axis], "tensor"),
            ):
                codes = codes if order is None else np.asarray(codes)[order]
        if max(codes) < 1:
            raise ValueError(
                f"the {size} slices of mode {self.axis!r} form one unit, and errors are measured "
                "between units. Choose another axis, more groups or a shorter block."
            )
        return Units(np.asarray(codes, np.int32), axis, int(np.max(codes)) + 1)

    def __repr__(self) -> str:
        groups = self.groups
        if groups is not None:
            groups = repr(groups) if isinstance(groups, str) else f"<{max(groups) + 1} groups>"
        given = {"groups": groups, "block": self.block}
        options = "".join(f", {name}={value}" for name, value in given.items() if value)
        return f"IndependentSlices({self.axis!r}{options})"


def _as_codes(labels: Any) -> tuple[int, ...]:
    """Number the groups in the order in which they first appear."""
    import pandas as pd

    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"groups needs one label per slice, but has shape {np.shape(labels)}.")
    codes = pd.factorize(np.asarray(labels, object))[0]
    if codes.min() < 0:
        raise ValueError(f"groups has no label for slice {codes.argmin()}.")
    return tuple(codes.tolist())


def scale_rows(factors: Sequence[Array], scales: Array, axis: int) -> list[Array]:
    """Return the factors, with the rows of one of them scaled."""
    return [f * scales[:, None] if j == axis else f for j, f in enumerate(factors)]
