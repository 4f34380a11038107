"""Dimension names and slice labels in forms that NetCDF 3, NetCDF 4 and Zarr all store."""

import datetime
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

# NetCDF 3 has no 64-bit integers, and SciPy writes its names in Latin-1.
_INT32_LIMIT = 2**31
_UNSAFE_CHARACTERS = re.compile(r"[^ -~À-ÿ]|[/\\]|^[\W_]|[ .]$|^zarr\.json$")
_MISSING_VALUES = {"NA": pd.NA, "NaT": pd.NaT, "nan": np.nan}


def escape_name(name: str) -> str:
    """Return a name that every writer accepts. It is empty if no letter or digit is left."""
    if not _UNSAFE_CHARACTERS.search(name):
        return name
    return re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")


def is_plain(labels: Sequence[Any]) -> bool:
    """Whether every writer stores these labels as a coordinate, and reads back equal ones."""
    types = set(map(type, labels))
    if types == {str}:
        return all(label and label.isprintable() for label in labels)
    if types == {int}:
        return all(abs(label) < _INT32_LIMIT for label in labels)
    if types == {pd.Timestamp} and not any(label.tz for label in labels):
        return all(1700 < label.year < 2200 for label in labels) and _fit_in_seconds(
            pd.Index(labels) - min(labels).floor("s")
        )
    if types == {pd.Timedelta}:
        return _fit_in_seconds(pd.Index(labels))
    return types == {float}


def _fit_in_seconds(durations: Any) -> bool:
    """Whether the durations are whole seconds that a 32-bit integer can count."""
    is_whole = durations == durations.floor("s")
    return bool(np.all(is_whole & (np.abs(durations.total_seconds()) < _INT32_LIMIT)))


def format_labels(labels: Sequence[Any]) -> np.ndarray:
    """Return the values of a coordinate: the labels if they are plain, and otherwise their text."""
    if is_plain(labels):
        return pd.Index(labels).to_numpy()
    texts = map(str, labels)
    return np.array([text if text.isprintable() else repr(text) for text in texts], object)


def encode_labels(labels: Sequence[Any]) -> np.ndarray | None:
    """Return one JSON text per label, or None if the type of some label has no encoding."""
    try:
        return np.array([json.dumps(_encode_label(label)) for label in labels], object)
    except TypeError:
        return None


def decode_labels(texts: Sequence[str]) -> tuple[Any, ...]:
    """Invert `encode_labels`."""
    return tuple(_decode_label(json.loads(text)) for text in texts)


def _encode_label(label: Any) -> Any:
    """Return a JSON scalar, or a list that starts with the name of a type."""
    match label:
        case np.number() | np.bool_() if not isinstance(label, np.timedelta64):
            return _encode_label(label.item())
        case _ if (
            label is pd.NA or label is pd.NaT or (isinstance(label, float) and label != label)
        ):
            return ["missing", str(label).strip("<>")]
        case tuple():
            return ["tuple", *map(_encode_label, label)]
        case bytes():
            return ["bytes", label.hex()]
        case datetime.datetime() | np.datetime64():
            time = pd.Timestamp(label)
            zone = getattr(time.tz, "key", None) or getattr(time.tz, "zone", None)
            return ["timestamp", time.isoformat(), zone]
        case datetime.date():
            return ["date", label.isoformat()]
        case datetime.time():
            return ["time", label.isoformat()]
        case datetime.timedelta() | np.timedelta64():
            return ["timedelta", pd.Timedelta(label).value]
        case pd.Period():
            return ["period", label.ordinal, label.freqstr]
        case pd.Interval():
            return ["interval", _encode_label(label.left), _encode_label(label.right), label.closed]
    return label


def _decode_label(value: Any) -> Any:
    match value:
        case ["missing", name] if name in _MISSING_VALUES:
            return _MISSING_VALUES[name]
        case ["tuple", *items]:
            return tuple(map(_decode_label, items))
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["timestamp", text, zone]:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case ["date", text]:
            return datetime.date.fromisoformat(text)
        case ["time", text]:
            return datetime.time.fromisoformat(text)
        case ["timedelta", nanoseconds]:
            return pd.Timedelta(nanoseconds)
        case ["period", ordinal, frequency]:
            return pd.Period(ordinal=ordinal, freq=frequency)
        case ["interval", left, right, closed]:
            return pd.Interval(_decode_label(left), _decode_label(right), closed)
        case list() | dict():
            raise ValueError(f"{value!r} is not an encoded label.")
    return value
