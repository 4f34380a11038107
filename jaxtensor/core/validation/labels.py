"""The dimension names and coordinate labels of xarray input, and alignment by them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtensor.core.validation.arrays import is_traced

# The labels along each dimension, or None for a dimension that has none.
Coordinates = tuple[tuple[Any, ...] | None, ...]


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


def find_label_order(
    labels: Sequence[Any], expected: Sequence[Any], dimension: Any, name: str
) -> np.ndarray | None:
    """Return the index in `labels` of each `expected` label, or None if the two are equal."""
    import pandas as pd

    given, target = (pd.Index(list(side), tupleize_cols=False) for side in (labels, expected))
    if given.equals(target):
        return None
    problems = {
        "duplicate labels": given[given.duplicated()].append(target[target.duplicated()]),
        "missing labels": target[~target.isin(given)],
        "unknown labels": given[~given.isin(target)],
    }
    for problem, found in problems.items():
        if len(found):
            raise ValueError(
                f"{name} cannot be aligned along {dimension!r}: it has {problem} "
                f"{found.unique()[:5].tolist()}. Select the labels with .sel(), or pass .values "
                "to match by position."
            )
    return given.get_indexer(target)


def align_dimension(values: Any, dimension: Any, expected: Sequence[Any] | None, name: str) -> Any:
    """Reorder one dimension of a labelled array to the `expected` labels, if both have labels."""
    if expected is None or dimension not in getattr(values, "indexes", ()):
        return values
    order = find_label_order(values.indexes[dimension], expected, dimension, name)
    return values if order is None else values.isel({dimension: order})


def align_labels(values: Any, reference: Any, name: str, free_mode: int | None = None) -> Any:
    """Order the dimensions and labels of `values` as in `reference`, a fit or an inference.

    Dimensions with other names fill the remaining positions in order, starting with any extra
    leading ones. The labels of `free_mode` are not compared.
    """
    names = getattr(reference, "mode_names", None)
    if not names or len(get_mode_names(values) or ()) < len(names):
        return values
    dimensions = {str(dimension): dimension for dimension in values.dims}
    unmatched = iter(dimension for key, dimension in dimensions.items() if key not in names)
    target_names = [None] * (len(dimensions) - len(names)) + list(names)
    values = values.transpose(
        *(dimensions[s] if s in dimensions else next(unmatched) for s in target_names)
    )
    for mode, expected in enumerate(reference.coordinates or ()):
        if mode != free_mode and names[mode] in dimensions:
            values = align_dimension(values, dimensions[names[mode]], expected, name)
    return values


def align_with_mask(
    values: Any, mask: Any, reference: Any, name: str, free_mode: int | None = None
) -> tuple[Any, Any]:
    """Return `align_labels` of `values`, and a mask that still refers to the same entries."""
    aligned = align_labels(values, reference, name, free_mode)
    if mask is None or hasattr(mask, "dims") or not hasattr(values, "dims"):
        return aligned, mask
    if aligned.dims == values.dims and get_coordinates(aligned) == get_coordinates(values):
        return aligned, mask
    if is_traced(mask):
        raise ValueError(
            f"mask is traced, so {name} must have the fit's dimension and label order."
        )
    labelled = values.copy(data=np.broadcast_to(np.ma.filled(mask, 0), values.shape))
    return aligned, align_labels(labelled, reference, "mask", free_mode)


def align_vector(values: Any, reference: Any, mode: int, name: str) -> Any:
    """Order a labelled vector or factor by the labels of one mode of `reference`."""
    expected = reference.coordinates and reference.coordinates[mode]
    dimension = reference.mode_names and reference.mode_names[mode]
    return align_dimension(values, dimension, expected, name)


def get_sample_labels(values: Any) -> tuple[Any, Any] | None:
    """Return the name and the labels of the first axis of a DataArray or a pandas object."""
    if hasattr(values, "dims") and values.dims:
        return values.dims[0], values.indexes.get(values.dims[0])
    # A pandas object without labels of its own has a range for an index.
    if hasattr(values, "iloc") and not hasattr(values.index, "step"):
        return values.index.name, values.index
    return None


def find_sample_order(
    actual: tuple[Any, Any] | None, dimension: Any, expected: Sequence[Any] | None, name: str
) -> np.ndarray | None:
    """Return `find_label_order` for a result of `get_sample_labels`, or None to match by position.

    An axis of another name is aligned only if it has the same set of labels.
    """
    if actual is None or actual[1] is None or expected is None:
        return None
    if actual[0] != dimension and set(actual[1]) != set(expected):
        return None
    return find_label_order(actual[1], expected, dimension, name)


def align_samples(X: Any, y: Any) -> tuple[Any, Any]:
    """Return `X` with the dimension of `y` first, and `y` in the order of its samples."""
    if not get_mode_names(X) or (actual := get_sample_labels(y)) is None:
        return X, y
    X = X.transpose(actual[0], ...) if actual[0] in X.dims else X
    order = find_sample_order(actual, X.dims[0], X.indexes.get(X.dims[0]), "y")
    return X, y if order is None else np.asarray(y)[order]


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
