"""The stored form of a fit: an xarray Dataset, whose layout docs/saving.md specifies."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.regression_fit import Origin, RegressionFit
from jaxtensor.core.status import Info, Status
from jaxtensor.core.stored_labels import (
    decode_labels,
    encode_labels,
    escape_name,
    format_labels,
    is_plain,
)
from jaxtensor.core.validation.arrays import as_float_array, is_traced

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 2
_VERSION_ATTRIBUTE = "jaxtensor_fit_format"
_INFO_FIELDS = "status", "n_iter", "residual", "n_failed_solves"
# The names of the variables and of the components' dimensions. A mode cannot share one.
_RESERVED_NAME = re.compile(
    r"(weights|core|factor_\d+|component(_\d+)?|labels_\d+_\d+|mask|regularized|residual_norm"
    r"|data_norm|intercept|ridge|origin_[Xy]|info_\w+?|encoded_labels_\d+)_*"
)


def convert_to_dataset(fit: Fit) -> "xr.Dataset":
    """Return the Dataset of one concrete fit."""
    import xarray as xr

    if any(map(is_traced, jax.tree.leaves(fit))) or np.ndim(fit.residual_norm):
        raise ValueError(
            "to_xarray stores one fit, outside any JAX transformation. Select one from a batch "
            "with jax.tree.map(lambda x: x[i], batch)."
        )
    fit, order = jax.device_get(fit), len(fit.model.factors)
    names = fit.mode_names or [f"mode_{mode}" for mode in range(order)]
    modes = _choose_dimension_names(names)
    coordinates, encodings = _build_coordinates(fit, modes)
    is_cp = isinstance(fit.model, CP)
    components = _list_component_dimensions(order, is_cp)
    variables: dict[str, tuple] = {
        fit.model._fields[0]: (components[:1] if is_cp else components, fit.model[0]),
        **{f"factor_{j}": ((modes[j], components[j]), f) for j, f in enumerate(fit.model.factors)},
        **{f"info_{name}": ((), getattr(fit.info, name)) for name in _INFO_FIELDS},
        "residual_norm": ((), fit.residual_norm),
        "data_norm": ((), fit.data_norm),
        "mask": (modes, fit.mask),
        "regularized": ((), fit.regularized),
    }
    attributes: dict[str, Any] = {
        _VERSION_ATTRIBUTE: FORMAT_VERSION,
        "model": "cp" if is_cp else "tucker",
        "order": order,
        "has_mode_names": int(fit.mode_names is not None),
        "escaped_names": json.dumps({m: n for m, n in zip(modes, names, strict=True) if m != n}),
        "label_encodings": " ".join(encodings),
        "least_squares": int(fit.objective.least_squares),
        "orthogonal_start": int(fit.objective.orthogonal_start),
        "nonnegative": " ".join(map(str, fit.objective.nonnegative)),
        "is_lazy": int(fit.is_lazy),
    }
    if isinstance(fit, RegressionFit):
        origin = fit.origin or Origin()
        variables |= {"intercept": ((), fit.intercept), "ridge": ((), fit.ridge)}
        variables |= {"origin_X": (modes, origin.X), "origin_y": ((), origin.y)}
        attributes |= {"model": "regression", "has_intercept": int(fit.has_intercept)}
        attributes |= {"n_samples": fit.n_samples, "standard_gaussian": int(fit.standard_gaussian)}
    # Copies, since the arrays of JAX are read-only.
    variables = {k: (dims, np.array(v)) for k, (dims, v) in variables.items() if v is not None}
    attributes["stored_variables"] = " ".join(variables)
    return xr.Dataset(variables, coordinates, attributes)


def _list_component_dimensions(order: int, is_cp: bool) -> list[str]:
    return ["component" if is_cp else f"component_{mode}" for mode in range(order)]


def _choose_dimension_names(names: Sequence[str]) -> list[str]:
    """Return a distinct name for each mode, which is its own wherever a file can hold that."""
    dimensions: list[str] = []
    for mode, name in enumerate(names):
        dimension = escape_name(name) or f"mode_{mode}"
        dimension += "_" * bool(_RESERVED_NAME.fullmatch(dimension))
        while dimension in dimensions or (dimension != name and dimension in names):
            dimension += "_"
        dimensions.append(dimension)
    return dimensions


def _build_coordinates(fit: Fit, modes: Sequence[str]) -> tuple[dict[str, tuple], list[str]]:
    """Return the coordinates, and each mode's entry of the attribute `label_encodings`."""
    coordinates, encodings = {}, ["none"] * len(modes)
    for mode, labels in enumerate(fit.coordinates or ()):
        if not labels:
            continue
        dimension, texts = modes[mode], None if is_plain(labels) else encode_labels(labels)
        encodings[mode] = "plain" if texts is None else "json"
        if texts is None:
            # A type without an encoding, such as a cftime date, is left to the writer.
            coordinates[dimension] = dimension, pd.Index(labels, tupleize_cols=False).to_numpy()
            continue
        coordinates[f"encoded_labels_{mode}"] = dimension, texts
        # No file format stores a MultiIndex, so each of its levels becomes a coordinate.
        if all(isinstance(label, tuple) and len(label) == len(labels[0]) for label in labels):
            for level, values in enumerate(zip(*labels, strict=True)):
                coordinates[f"labels_{mode}_{level}"] = dimension, format_labels(values)
        else:
            coordinates[dimension] = dimension, format_labels(labels)
    return coordinates, encodings


def convert_from_dataset(dataset: Any) -> Fit:
    """Return the fit that a Dataset stores."""
    if not hasattr(dataset, "data_vars"):
        raise TypeError(
            f"dataset must be an xarray Dataset, not {type(dataset).__name__}. Read a file with "
            "xarray.load_dataset(path)."
        )
    reader = _DatasetReader(dataset)
    if (version := reader.get_attribute(_VERSION_ATTRIBUTE)) not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{_VERSION_ATTRIBUTE} is {version}, and this release reads formats 1 to "
            f"{FORMAT_VERSION}. Upgrade jaxtensor."
        )
    if (kind := reader.get_attribute("model")) not in ("cp", "tucker", "regression"):
        raise ValueError(f"the attribute 'model' is {kind!r}, not 'cp', 'tucker' or 'regression'.")
    components = _list_component_dimensions(int(reader.get_attribute("order")), kind == "cp")
    modes = [reader.find_mode_dimension(*pair) for pair in enumerate(components)]
    if version == 1:
        reader = _DatasetReader(_migrate_format_1(dataset, modes))
    factors = [reader.read(f"factor_{j}", modes[j], components[j]) for j in range(len(modes))]
    model: Tucker | CP
    if kind == "cp":
        model = CP(reader.read("weights", components[0]), factors)
    else:
        model = Tucker(reader.read("core", *components), factors)
    info = Info(*(reader.read(f"info_{name}") for name in _INFO_FIELDS))
    if int(info.status) not in list(Status):
        raise ValueError(f"the variable 'info_status' is {info.status}, which is no Status code.")
    flags = (bool(reader.get_attribute(name)) for name in ("least_squares", "orthogonal_start"))
    nonnegative = tuple(map(int, reader.get_attribute("nonnegative").split()))
    escaped_names = json.loads(reader.get_attribute("escaped_names"))
    names = tuple(escaped_names.get(dimension, dimension) for dimension in modes)
    coordinates = tuple(reader.read_labels(*pair) for pair in enumerate(modes))
    fields: dict[str, Any] = {
        "model": model,
        "residual_norm": reader.read("residual_norm"),
        "info": info,
        "objective": Objective(next(flags), next(flags), nonnegative),
        "mode_names": names if reader.get_attribute("has_mode_names") else None,
        "coordinates": coordinates if any(coordinates) else None,
        "mask": reader.read_optional("mask", *modes),
        "regularized": reader.read_optional("regularized"),
        "data_norm": reader.read_optional("data_norm"),
        "is_lazy": bool(dataset.attrs.get("is_lazy", dataset.attrs.get("standard_gaussian"))),
    }
    if kind != "regression":
        return Fit(**fields)
    origin = Origin(reader.read_optional("origin_X", *modes), reader.read_optional("origin_y"))
    return RegressionFit(
        **fields,
        intercept=reader.read("intercept"),
        has_intercept=bool(reader.get_attribute("has_intercept")),
        n_samples=int(reader.get_attribute("n_samples")),
        standard_gaussian=bool(reader.get_attribute("standard_gaussian")),
        origin=None if origin.X is None else origin,
        ridge=reader.read_optional("ridge"),
    )


def _migrate_format_1(dataset: "xr.Dataset", modes: Sequence[str]) -> "xr.Dataset":
    """Return the Dataset in format 2, which records what format 1 leaves to be inferred."""
    encodings = []
    for mode, dimension in enumerate(modes):
        levels: list[Any] = []
        while (name := f"labels_{mode}_{len(levels)}") in dataset.coords:
            levels.append(pd.Index(dataset[name].to_numpy()))
        if levels:
            labels = pd.Index(list(zip(*levels, strict=True)), tupleize_cols=False)
            dataset = dataset.assign_coords({dimension: (dimension, labels.to_numpy())})
        encodings.append("plain" if dimension in dataset.indexes else "none")
    escaped = {name: name.removesuffix("_") for name in modes if _RESERVED_NAME.fullmatch(name)}
    return dataset.assign_attrs(
        escaped_names=json.dumps(escaped), label_encodings=" ".join(encodings)
    )


class _DatasetReader:
    """Reads the parts of a Dataset, and names any that is missing or has the wrong form."""

    def __init__(self, dataset: "xr.Dataset") -> None:
        self._dataset = dataset

    def get_attribute(self, name: str) -> Any:
        if name not in self._dataset.attrs:
            raise ValueError(f"the Dataset lacks the attribute {name!r}, which to_xarray writes.")
        return self._dataset.attrs[name]

    def find_mode_dimension(self, mode: int, component: str) -> str:
        dimensions = self._get_variable(f"factor_{mode}").dims
        if len(dimensions) != 2 or component not in dimensions:
            raise ValueError(
                f"the variable 'factor_{mode}' has dimensions {dimensions}; expected the "
                f"dimension of mode {mode} and {component!r}."
            )
        return str(dimensions[dimensions[0] == component])

    def read(self, name: str, *dimensions: str) -> Any:
        variable = self._get_variable(name)
        if sorted(map(str, variable.dims)) != sorted(dimensions):
            raise ValueError(
                f"the variable {name!r} has dimensions {variable.dims}; expected {dimensions}."
            )
        values = variable.transpose(*dimensions).to_numpy()
        is_flag = name in ("mask", "regularized")
        if is_flag and np.isin(values, (0, 1)).all():
            return jnp.asarray(values, bool)
        if is_flag or values.dtype.kind not in "iuf":
            expected = "booleans" if is_flag else "real numbers"
            raise ValueError(f"the variable {name!r} must hold {expected}, not {values.dtype}.")
        if name.startswith("info_") and name != "info_residual":
            return jnp.asarray(values, np.int32)
        return as_float_array(values, f"the variable {name!r}")

    def read_optional(self, name: str, *dimensions: str) -> Any:
        """A variable that was written must be present: without its mask, a fit is another one."""
        is_written = name in self.get_attribute("stored_variables").split()
        return self.read(name, *dimensions) if is_written else None

    def read_labels(self, mode: int, dimension: str) -> tuple[Any, ...] | None:
        """Labels that were written must be present: without them, data is matched by position."""
        encodings = self.get_attribute("label_encodings").split()
        if len(encodings) <= mode or encodings[mode] not in ("none", "plain", "json"):
            raise ValueError(f"the attribute 'label_encodings' has no valid entry for mode {mode}.")
        name = f"encoded_labels_{mode}" if encodings[mode] == "json" else dimension
        if encodings[mode] == "none" and name not in self._dataset.variables:
            return None
        values = self._get_variable(name).to_index()
        return decode_labels(values) if encodings[mode] == "json" else tuple(values)

    def _get_variable(self, name: str) -> "xr.Variable":
        if name not in self._dataset.variables:
            raise ValueError(f"the Dataset lacks the variable {name!r}.")
        return self._dataset.variables[name]
