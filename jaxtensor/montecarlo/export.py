"""The outputs and the design of a study as columns, and as a Dataset that files can store."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxtensor.montecarlo.design import Condition, serialize_value

if TYPE_CHECKING:
    import xarray as xr

# NetCDF 3 has no 64-bit integers, and the seed of a key can exceed even those.
_INT32_LIMIT = 2**31


def join_columns(labels: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Put labels before data. A label that shares a name with data gets a trailing underscore."""
    joined: dict[str, Any] = {}
    for name, value in labels.items():
        while name in data or name in joined:
            name += "_"
        joined[name] = value
    return joined | data


def convert_to_dataset(
    values: dict[str, np.ndarray], design: Sequence[Condition], seed: int
) -> "xr.Dataset":
    """Return `Result.to_xarray`."""
    import xarray as xr

    outputs = _replace_slashes({name: _widen_floats(array) for name, array in values.items()})
    names = dict.fromkeys(name for condition in design for name in condition)
    factors = {name: _convert_levels([c.get(name) for c in design]) for name in names}
    variables: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for name, array in join_columns(_replace_slashes(factors), outputs).items():
        leading = ("condition", "replicate") if name in outputs else ("condition",)
        trailing = (f"{name}_dim_{k}" for k in range(array.ndim - len(leading)))
        (variables if name in outputs else coordinates)[name] = (*leading, *trailing), array
    return xr.Dataset(variables, coordinates, {"seed": seed if seed < _INT32_LIMIT else str(seed)})


def _replace_slashes(columns: dict[str, Any]) -> dict[str, Any]:
    """Rename the columns whose names a file would read as paths."""
    renamed: dict[str, Any] = {}
    for name, column in columns.items():
        safe_name = name.replace("/", "_")
        while safe_name != name and (safe_name in columns or safe_name in renamed):
            safe_name += "_"
        renamed[safe_name] = column
    return renamed


def _widen_floats(array: np.ndarray) -> np.ndarray:
    """NetCDF has no floats of fewer than 32 bits."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def _convert_levels(levels: list[Any]) -> np.ndarray:
    """Return a factor's value in each condition as numbers, as strings or else as JSON text."""
    if all(isinstance(level, str) for level in levels):
        return np.array(levels, object)
    try:
        array = _widen_floats(np.array([np.nan if level is None else level for level in levels]))
        if array.dtype.kind in "bf" or (
            array.dtype.kind in "iu" and np.all(abs(array) < _INT32_LIMIT)
        ):
            return array
    except ValueError:
        pass  # The levels differ in shape.
    return np.array(list(map(serialize_value, levels)), object)
