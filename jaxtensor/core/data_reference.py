"""A fit's reference to the caller's data, which inference reads if it is given no data."""

import copy
from typing import Any

import jax
import numpy as np

from jaxtensor.core.data.packed_symmetric import PackedSymmetric
from jaxtensor.core.thinning import find_coprime_stride

_SAMPLE_SIZE = 1024


class DataReference:
    """The caller's arrays, uncopied, and a sample of their entries that reveals a later change.

    A change of a few entries can escape the sample. Inference then still checks that the fit is an
    optimum of the changed data.
    """

    def __init__(self, *arrays: Any) -> None:
        self._arrays = tuple(map(_create_view, arrays))
        self._samples = list(map(_sample_entries, self._arrays))

    def get_arrays(self) -> tuple[Any, ...] | None:
        """Return the arrays, or None if one was changed in place, deleted or donated."""
        is_unchanged = list(map(_sample_entries, self._arrays)) == self._samples
        return self._arrays if is_unchanged else None


def _create_view(values: Any) -> Any:
    """Share the entries of `values`, but not its shape or labels, which the caller may reassign."""
    if hasattr(values, "dims"):
        return copy.copy(values)
    return values if _list_jax_arrays(values) else np.asarray(values).view()


def _list_jax_arrays(values: Any) -> list[jax.Array]:
    is_container = isinstance(values, list | tuple | PackedSymmetric)
    leaves = jax.tree.leaves(values) if is_container else [values]
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def _sample_entries(values: Any) -> Any:
    """Return the bytes of evenly spaced entries, or which immutable arrays are deleted."""
    if arrays := _list_jax_arrays(values):
        return [not isinstance(array, jax.core.Tracer) and array.is_deleted() for array in arrays]
    array = np.asarray(values)
    stride = find_coprime_stride(array.size // _SAMPLE_SIZE + 1, array.size)
    return array.flat[::stride].tobytes()
