"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

_Class = TypeVar("_Class", bound=type)


def static_field(**options: Any) -> Any:
    """Return a dataclass field that JAX treats as static."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass and register it with JAX. An inherited repr is kept."""
    has_repr = cls.__repr__ is not object.__repr__
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, repr=not has_repr)(cls))
    return cls
