"""The JSON description of a stored study. docs/resuming.md specifies the format."""

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.formats import CP, Tucker
from jaxtensor.montecarlo.design import hash_value
from jaxtensor.montecarlo.table import Outputs, Table

FORMAT = 2

_MODELS = {(model.__name__, model._fields): model for model in (Tucker, CP)}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A study's settings, without its replicates.

    Attributes
    ----------
    design, n_replicates
        The request of the latest call.
    other_conditions
        Conditions of earlier calls that are not in `design`.
    code
        The library versions and the fingerprint that produced each condition, by condition ID.
    format_1
        The study ID of the chunks of format 1, and the condition IDs that their spans index.
    """

    seed: int
    design: list[dict[str, Any]]
    outputs: Outputs
    x64: bool
    n_replicates: int
    common_random_numbers: bool = False
    other_conditions: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    code: dict[str, Any] = dataclasses.field(default_factory=dict)
    format_1: dict[str, Any] | None = None

    @functools.cached_property
    def condition_ids(self) -> list[str]:
        """The ID of each condition of the design."""
        return [hash_value(condition) for condition in self.design]

    def get_conditions(self) -> dict[str, dict[str, Any]]:
        """Return every stored condition, by ID."""
        others = {hash_value(condition): condition for condition in self.other_conditions}
        return dict(zip(self.condition_ids, self.design, strict=True)) | others

    def build_table(self, n_replicates: int) -> Table:
        """Return an empty table for the design."""
        settings = [self.seed, self.common_random_numbers, self._list_outputs(), self.x64]
        return Table(hash_value(settings), self.outputs, self.condition_ids, n_replicates)

    def index_format_1(self) -> "Manifest":
        """Return a manifest that also reads the chunks that format 1 has for this design."""
        study_id = hash_value([self.seed, self.design, self._list_outputs(), self.x64])
        index = {"study": study_id, "conditions": self.condition_ids}
        # Format 1 has no common random numbers.
        return dataclasses.replace(self, format_1=None if self.common_random_numbers else index)

    def merge_stored(self, stored: "Manifest") -> "Manifest":
        """Return a manifest that also records the conditions that only `stored` has."""
        current = set(self.condition_ids)
        others = [value for key, value in stored.get_conditions().items() if key not in current]
        return dataclasses.replace(
            self, other_conditions=others, code=stored.code | self.code, format_1=stored.format_1
        )

    def describe_difference(self, other: "Manifest") -> str | None:
        """Return why this study's replicates cannot be combined with those of `other`, or None."""
        for name in "seed", "common_random_numbers":
            if getattr(self, name) != getattr(other, name):
                return f"its {name} is {getattr(self, name)}, not {getattr(other, name)}"
        if self.x64 != other.x64:
            return f"it has another dtype, since it ran with jax_enable_x64={self.x64}"
        if self._list_outputs() != other._list_outputs():
            stored, requested = _format_outputs(self.outputs), _format_outputs(other.outputs)
            return f"its outputs are {stored}, not {requested}"
        return None

    def to_json(self) -> str:
        """Return the content of the manifest file."""
        content = {
            "format": FORMAT,
            "seed": self.seed,
            "common_random_numbers": self.common_random_numbers,
            "n_replicates": self.n_replicates,
            "x64": self.x64,
            "outputs": [
                {"name": name, "shape": shape, "dtype": dtype}
                for name, shape, dtype in self._list_outputs()
            ],
            "design": [encode_value(condition)["dict"] for condition in self.design],
            "other_conditions": [encode_value(other)["dict"] for other in self.other_conditions],
            "code": self.code,
            "format_1": self.format_1,
        }
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    def _list_outputs(self) -> list[tuple[str, tuple[int, ...], str]]:
        return [(name, shape, str(dtype)) for name, (shape, dtype) in self.outputs.items()]


def parse_manifest(content: bytes, source: object) -> Manifest:
    """Return the manifest that a file of any format holds. `source` names the file in errors."""
    try:
        fields = json.loads(content)
        if fields["format"] <= FORMAT:
            return _build_manifest(fields)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{source} is damaged, or is not a study's manifest ({error!r}). Move it away and run "
            'the study again with on_mismatch="keep", which reuses the stored replicates.'
        ) from error
    raise ValueError(
        f"{source} has format version {fields['format']}, but this release of jaxtensor reads "
        f"only up to {FORMAT}. Upgrade jaxtensor."
    )


def _build_manifest(fields: dict[str, Any]) -> Manifest:
    manifest = Manifest(
        seed=int(fields["seed"]),
        design=[decode_value({"dict": condition}) for condition in fields["design"]],
        outputs={
            output["name"]: (tuple(output["shape"]), jnp.dtype(output["dtype"]))
            for output in fields["outputs"]
        },
        x64=bool(fields["x64"]),
        n_replicates=int(fields["n_replicates"]),
    )
    if fields["format"] == 1:
        # Its fingerprints are inexact, so they are dropped.
        return manifest.index_format_1()
    return dataclasses.replace(
        manifest,
        common_random_numbers=bool(fields["common_random_numbers"]),
        other_conditions=[decode_value({"dict": other}) for other in fields["other_conditions"]],
        code=dict(fields["code"]),
        format_1=fields["format_1"],
    )


def encode_value(value: Any) -> Any:
    """Return a value of a condition as plain JSON, tagged where JSON would lose its type."""
    if isinstance(value, np.generic):
        return {"scalar": encode_value(value.item()), "dtype": str(value.dtype)}
    if isinstance(value, np.ndarray | Array):
        entries = encode_value(np.ravel(value).tolist())
        return {"array": entries, "dtype": str(value.dtype), "shape": value.shape}
    if isinstance(value, Mapping):
        return {"dict": {name: encode_value(item) for name, item in value.items()}}
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        named = {"name": type(value).__name__, "fields": fields} if fields else {}
        return {"tuple": encode_value(list(value)), **named}
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def decode_value(value: Any) -> Any:
    """Invert `encode_value`."""
    match value:
        case list():
            return [decode_value(item) for item in value]
        case {"scalar": entry, "dtype": dtype}:
            return np.array(decode_value(entry), jnp.dtype(dtype))[()]
        case {"array": entries, "dtype": dtype, "shape": shape}:
            return np.array(decode_value(entries), jnp.dtype(dtype)).reshape(shape)
        case {"dict": items}:
            return {name: decode_value(item) for name, item in items.items()}
        case {"tuple": items, "name": name, "fields": fields}:
            model: Any = _MODELS.get((name, tuple(fields)))
            return (model or collections.namedtuple(name, fields, rename=True))(
                *decode_value(items)
            )
        case {"tuple": items}:
            return tuple(decode_value(items))
        case {"float": text}:
            return float(text)
    return value


def _format_outputs(outputs: Outputs) -> str:
    return ", ".join(f"{name}: {dtype}{list(shape)}" for name, (shape, dtype) in outputs.items())
