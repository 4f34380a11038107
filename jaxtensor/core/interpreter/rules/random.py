"""The primitives behind `jax.random`, for its default generator."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtensor.core.interpreter.values import pack_key, unpack_key
from jaxtensor.core.threefry import encrypt_counters


def _encrypt(key: Any, counters: Any) -> np.ndarray:
    """Return the keys that encrypt uint32 `counters` under `key`, broadcasting the two."""
    words = encrypt_counters(np.moveaxis(unpack_key(key), -1, 0), np.uint32(0), counters)
    return np.stack(words, -1)


def _build_encryption(shape: tuple[int, ...], finish: Callable) -> Callable[..., Any] | None:
    """Return a function that encrypts the flat indices of `shape` under each key."""
    if not jax.threefry_partitionable.value:
        return None

    def encrypt_indices(key: Any) -> Any:
        counters = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
        return finish(_encrypt(key.reshape(key.shape + (1,) * len(shape)), counters))

    return encrypt_indices


def _build_split(equation: Any, *, shape: tuple[int, ...]) -> Callable[..., Any] | None:
    return _build_encryption(shape, pack_key)


def _build_bits(
    equation: Any, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1
) -> Callable[..., Any] | None:
    def combine_words(words: np.ndarray) -> Any:
        first, second = words[..., 0], words[..., 1]
        bits = first.astype(np.uint64) << 32 | second if bit_width == 64 else first ^ second
        bits = bits.astype(f"uint{bit_width}", copy=False)
        return [bits] if equation.primitive.multiple_results else bits

    return _build_encryption(shape, combine_words) if num_streams == 1 else None


def _build_fold_in(equation: Any) -> Callable[..., Any]:
    return lambda key, data: pack_key(_encrypt(key, data))


def _build_seed(equation: Any, *, impl: Any) -> Callable[..., Any]:
    def split_seed(seed: Any) -> Any:
        high = seed >> 32 if seed.itemsize == 8 else np.zeros_like(seed)
        return pack_key(np.stack([high, seed], -1).astype(np.uint32))

    return split_seed


def _build_wrap(equation: Any, *, impl: Any) -> Callable[..., Any]:
    return pack_key


RULES = {
    "random_bits": _build_bits,
    "random_fold_in": _build_fold_in,
    "random_seed": _build_seed,
    "random_split": _build_split,
    "random_unwrap": lambda equation: unpack_key,
    "random_wrap": _build_wrap,
}
