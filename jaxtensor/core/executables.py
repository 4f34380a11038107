"""`jax.jit` with one bounded cache for all of the library's programs.

JAX keeps every executable of a jitted function. Each takes hundreds of memory mappings, and Linux
aborts a process at 65,530. Other functions' caches are never cleared.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

# In operations traced or lowered. Each takes up to about 8 mappings.
MAX_CACHED_OPERATIONS = 5000

_functions: weakref.WeakSet = weakref.WeakSet()
_clear_callbacks: list[Callable[[], None]] = []
_operation_count = 0


def jit(function: Callable | None = None, /, **options: Any) -> Any:
    """Return `jax.jit(function, **options)`, or without `function`, a decorator that does."""
    if function is None:
        return functools.partial(jit, **options)

    @functools.wraps(function)
    def trace(*arguments: Any, **keywords: Any) -> Any:
        record_operation()
        return allow_rank_promotion(function)(*arguments, **keywords)

    jitted = jax.jit(trace, **options)
    _functions.add(jitted)
    return jitted


def allow_rank_promotion(function: Callable) -> Callable:
    """Let `function` broadcast as NumPy does, whatever the caller's `jax_numpy_rank_promotion`.

    A custom derivative or batching rule needs this itself, since JAX calls it after tracing.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*arguments, **keywords)

    return call


def register_cache(clear: Callable[[], None]) -> None:
    """Have `release_executables` also call `clear`, for executables that are held elsewhere."""
    _clear_callbacks.append(clear)


def record_operation() -> None:
    """Count one new operation, and release all executables once the cache is full."""
    global _operation_count
    _operation_count += 1
    if _operation_count > MAX_CACHED_OPERATIONS:
        release_executables()


def release_executables() -> None:
    """Drop the library's traces and executables. The next call of each compiles again."""
    global _operation_count
    _operation_count = 0
    for function in list(_functions):
        function.clear_cache()
    for clear in _clear_callbacks:
        clear()
