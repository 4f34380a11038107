"""The dimension names and coordinate labels of xarray and pandas input, and alignment by them.

Every `align_*` function applies `find_alignment` to the results of `read_labels`.
"""

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxtensor.core.formats import Tucker
from jaxtensor.core.validation.arrays import as_mask_array, as_model, get_factors, is_traced

# The labels along each dimension, or None for a dimension that has none.
Coordinates = tuple[tuple[Any, ...] | None, ...]


class Labels(NamedTuple):
    """The name and the slice labels of each axis. Either is None where the axis has none."""

    names: tuple[str | None, ...]
    coordinates: Coordinates

    @staticmethod
    def from_fields(mode_names: Any, coordinates: Coordinates | None) -> "Labels | None":
        """Return the labels that these fields of a result hold, if any."""
        return mode_names and Labels(mode_names, coordinates or (None,) * len(mode_names))

    def select_axes(self, axes: Iterable[int | None]) -> "Labels":
        """Return the labels of these axes. None stands for a new, unlabelled axis."""
        pairs = [(None, None) if k is None else (self.names[k], self.coordinates[k]) for k in axes]
        return Labels(*zip(*pairs, strict=True))

    def drop_coordinates(self, axes: Container[int | None]) -> "Labels":
        """Return the labels without the slice labels of these axes."""
        kept = (None if axis in axes else labels for axis, labels in enumerate(self.coordinates))
        return Labels(self.names, tuple(kept))


class Alignment(NamedTuple):
    """A transposition, and then the indices to take along each axis, or None for all in order."""

    axes: tuple[int, ...]
    indices: tuple[np.ndarray | None, ...]

    def apply(self, array: Any) -> Any:
        """Return the aligned array. An xarray or pandas object keeps its labels."""
        if hasattr(array, "dims"):
            array = array.transpose(*(array.dims[axis] for axis in self.axes))
            return array[tuple(slice(None) if rows is None else rows for rows in self.indices)]
        if self.axes != tuple(range(array.ndim)):
            array = array.T if array.ndim == 2 else array.transpose(self.axes)
        for axis, rows in enumerate(self.indices):
            array = array if rows is None else array.take(rows, axis=axis)
        return array

    def invert(self) -> "Alignment":
        """Return the alignment that undoes this one."""
        axes = tuple(np.argsort(self.axes).tolist())
        indices = (self.indices[axis] for axis in axes)
        return Alignment(axes, tuple(rows if rows is None else rows.argsort() for rows in indices))


def get_mode_names(values: Any) -> tuple[str, ...] | None:
    """Return the dimension names of a labelled array."""
    return tuple(map(str, values.dims)) if hasattr(values, "dims") else None


def get_coordinates(values: Any) -> Coordinates | None:
    """Return the labels along each dimension of a labelled array."""
    if not hasattr(values, "dims") or not (indexes := getattr(values, "indexes", None)):
        return None
    return tuple(tuple(indexes[name]) if name in indexes else None for name in values.dims)


def get_labels(values: Any, reference: Any = None, first_mode: int = 0) -> dict[str, Any]:
    """Return the `mode_names` and `coordinates` of a result, from `first_mode` of `values` on.

    `values` is aligned with `reference`, a fit, which supplies whatever it lacks.
    """
    names, coordinates = get_mode_names(values), get_coordinates(values)
    names, coordinates = names and names[first_mode:], coordinates and coordinates[first_mode:]
    if known := getattr(reference, "coordinates", None):
        pairs = zip(coordinates or known, known, strict=True)
        coordinates = tuple(actual or other for actual, other in pairs)
    return {
        "mode_names": names or getattr(reference, "mode_names", None),
        "coordinates": coordinates,
    }


def read_labels(values: Any) -> Labels | None:
    """Return the labels of an array, of a result such as a fit, or of the rows of factors."""
    if isinstance(values, Labels):
        return values
    if hasattr(values, "iloc"):
        names = tuple(None if index.name is None else str(index.name) for index in values.axes)
        return Labels(names, tuple(map(_read_pandas_index, values.axes)))
    if hasattr(values, "dims"):
        return Labels.from_fields(get_mode_names(values) or None, get_coordinates(values))
    if getattr(values, "mode_names", None):
        return Labels.from_fields(values.mode_names, values.coordinates)
    if not isinstance(factors := get_factors(values), list | tuple):
        return None
    rows = [get_sample_labels(factor) if hasattr(factor, "ndim") else None for factor in factors]
    return Labels(*zip(*(row or (None, None) for row in rows), strict=True)) if any(rows) else None


def _read_pandas_index(index: Any) -> tuple[Any, ...] | None:
    """Return the labels, or None for the unnamed range from 0 that pandas supplies by default."""
    is_range = hasattr(index, "step") and (index.start, index.step) == (0, 1)
    return None if is_range and index.name is None else tuple(index)


def get_sample_labels(values: Any) -> tuple[Any, Any] | None:
    """Return the name and the labels of the first axis of a DataArray or a pandas object."""
    labels = read_labels(values)
    return labels and (labels.names[0], labels.coordinates[0])


def find_label_order(
    labels: Sequence[Any],
    expected: Sequence[Any],
    dimension: Any,
    name: str,
    allow_selection: bool = False,
) -> np.ndarray | None:
    """Return the index in `labels` of each `expected` label, or None if the two are equal.

    With `allow_selection`, `expected` may omit or repeat labels.
    """
    given, target = _as_index(labels), _as_index(expected)
    if given.equals(target):
        return None
    duplicates, unknown = given[given.duplicated()], given[:0]
    if not allow_selection:
        duplicates = duplicates.append(target[target.duplicated()])
        unknown = given[~given.isin(target)]
    problems = {"duplicate": duplicates, "missing": target[~target.isin(given)], "unknown": unknown}
    for problem, found in problems.items():
        if len(found):
            raise ValueError(
                f"{name} cannot be aligned along {dimension or 'an unnamed axis'!r}: it has "
                f"{problem} labels {found.unique()[:5].tolist()}. Select the labels with .sel(), "
                "or match by position: pass an array's .values, or a fit's .model."
            )
    return given.get_indexer(target)


def _as_index(labels: Sequence[Any]) -> Any:
    import pandas as pd

    return pd.Index(list(labels), tupleize_cols=False)


def have_same_labels(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two sequences hold the same set of labels."""
    left, right = _as_index(first), _as_index(second)
    return bool(left.isin(right).all() and right.isin(left).all())


def find_sample_order(
    actual: tuple[Any, Any] | None,
    dimension: Any,
    expected: Sequence[Any] | None,
    name: str,
    allow_selection: bool = False,
) -> np.ndarray | None:
    """Return `find_label_order` for a result of `get_sample_labels`, or None to match by position.

    An axis of another name is aligned only if it has the same set of labels.
    """
    if actual is None or actual[1] is None or expected is None:
        return None
    if actual[0] != dimension and not have_same_labels(actual[1], expected):
        return None
    return find_label_order(actual[1], expected, dimension, name, allow_selection)


def find_alignment(
    values: Any, reference: Any, name: str, allow_selection: bool = False
) -> Alignment | None:
    """Return what orders the axes and labels of `values` as in `reference`, or None if nothing.

    Axes with other names fill the remaining positions in order, starting with any extra leading
    ones.
    """
    if not (actual := read_labels(values)) or not (expected := read_labels(reference)):
        return None
    if (extra_count := len(actual.names) - len(expected.names)) < 0:
        return None
    expected = expected.select_axes([*[None] * extra_count, *range(len(expected.names))])
    unmatched, matches = list(range(len(actual.names))), {}
    for position, dimension in enumerate(expected.names):
        if named := [axis for axis in unmatched if dimension and actual.names[axis] == dimension]:
            matches[position] = unmatched.pop(unmatched.index(named[0]))
    axes = tuple(matches[k] if k in matches else unmatched.pop(0) for k in range(len(actual.names)))
    given = zip(*actual.select_axes(axes), strict=True)
    indices = tuple(
        find_sample_order(axis_labels, dimension, labels, name, allow_selection)
        for axis_labels, dimension, labels in zip(given, *expected, strict=True)
    )
    is_identity = axes == tuple(sorted(axes)) and all(rows is None for rows in indices)
    return None if is_identity else Alignment(axes, indices)


def align_labels(values: Any, reference: Any, name: str, allow_selection: bool = False) -> Any:
    """Order the axes and labels of an array as in `reference`."""
    is_array = hasattr(values, "ndim")
    alignment = find_alignment(values, reference, name, allow_selection) if is_array else None
    return values if alignment is None else alignment.apply(values)


def align_model(model: Any, reference: Any, name: str, allow_selection: bool = False) -> Any:
    """Order the modes and rows of a fit, a model or a list of factors as in `reference`.

    If that changes anything, the result is a model or a list without labels.
    """
    alignment = find_alignment(model, reference, name, allow_selection)
    if alignment is None or hasattr(model, "ndim"):
        return model
    converted = None if get_factors(model) is model else as_model(model, name)
    given = model if converted is None else converted.factors
    factors = [
        _to_host(given[axis])[slice(None) if rows is None else rows]
        for axis, rows in zip(*alignment, strict=True)
    ]
    if converted is None:
        return factors
    if isinstance(converted, Tucker):
        return Tucker(_to_host(converted.core).transpose(alignment.axes), factors)
    return converted._replace(factors=factors)


def _to_host(array: Any) -> Any:
    """Return a concrete array in NumPy, where indexing it compiles nothing."""
    return array if is_traced(array) else np.asarray(array)


def align_vector(values: Any, reference: Any, mode: int, name: str) -> Any:
    """Order the rows of a labelled vector or factor by the labels of one mode of `reference`."""
    if not hasattr(values, "ndim") or not (labels := read_labels(reference)):
        return values
    return align_labels(values, labels.select_axes([mode, *[None] * (values.ndim - 1)]), name)


def align_broadcast(values: Any, reference: Any, name: str) -> Any:
    """Align an array that may lack dimensions of `reference`, and may have further labels."""
    actual = read_labels(values) if hasattr(values, "ndim") else None
    if not actual or not (expected := read_labels(reference)):
        return values
    if all(actual.names) and set(actual.names) <= set(expected.names):
        axes = [axis for axis, dimension in enumerate(expected.names) if dimension in actual.names]
        aligned = align_labels(values, expected.select_axes(axes), name, allow_selection=True)
        absent = tuple(axis for axis in range(len(expected.names)) if axis not in axes)
        return np.expand_dims(np.asarray(aligned), absent)
    if hasattr(values, "dims") and hasattr(reference, "dims"):
        raise ValueError(
            f"{name} has dimensions {values.dims}, but the tensor has {reference.dims}."
        )
    trailing_axes = range(len(expected.names))[-values.ndim :]
    return align_labels(values, expected.select_axes(trailing_axes), name, allow_selection=True)


def align_with_mask(
    values: Any, mask: Any, reference: Any, name: str, free_mode: int | None = None
) -> tuple[Any, Any]:
    """Return `align_labels` of `values`, and a mask that still refers to the same entries.

    The labels of `free_mode` are not compared.
    """
    if not (labels := read_labels(reference)):
        return values, mask
    labels = labels.drop_coordinates([free_mode])
    if not hasattr(values, "ndim") or not read_labels(values):
        return values, align_broadcast(mask, labels, "mask")
    if (alignment := find_alignment(values, labels, name)) is None:
        return values, mask
    if mask is not None:
        flags = as_mask_array(align_broadcast(mask, values, "mask"), values.shape)
        mask = alignment.apply((jnp if is_traced(flags) else np).broadcast_to(flags, values.shape))
    return alignment.apply(values), mask


def align_samples(X: Any, y: Any) -> tuple[Any, Any]:
    """Return `X` with the dimension of `y` first, and `y` in the order of its samples."""
    if not get_mode_names(X) or not hasattr(y, "ndim") or not (labels := read_labels(y)):
        return X, y
    shared = [dimension for dimension in X.dims if str(dimension) in labels.names]
    X = X.transpose(shared[0], ...) if shared else X
    return X, align_vector(y, X, 0, "y")


def resolve_mode(mode: int | str, order: int, names: tuple[str, ...] | None) -> int:
    """Return the position of a mode given by its index or its name."""
    if isinstance(mode, str):
        if mode not in (names or ()):
            raise ValueError(f"no mode is named {mode!r}; the names are {names or ()}.")
        return (names or ()).index(mode)
    if not -order <= operator.index(mode) < order:
        raise ValueError(f"mode {mode} does not exist; the modes are 0 to {order - 1}.")
    return operator.index(mode) % order


def list_by_mode(values: Any, order: int, names: tuple[str, ...] | None, name: str) -> Any:
    """Return a mapping from every mode's name or index as a list, and anything else unchanged."""
    if not isinstance(values, Mapping):
        return values
    modes = [resolve_mode(key, order, names) for key in values]
    for mode in range(order):
        if modes.count(mode) != 1:
            raise ValueError(
                f"{name} {dict(values)} has {modes.count(mode)} entries for "
                f"{format_mode(mode, names)}; every mode needs one."
            )
    return [list(values.values())[modes.index(mode)] for mode in range(order)]


def format_mode(mode: int, names: tuple[str, ...] | None) -> str:
    """Return how a sentence or a figure refers to a mode."""
    return names[mode] if names else f"mode {mode}"


def get_slice_labels(coordinates: Coordinates | None, mode: int, size: int) -> tuple[Any, ...]:
    """Return the labels of a mode's slices, or their indices if they have none."""
    return (coordinates and coordinates[mode]) or tuple(range(size))
