"""`jax.jit` with one bounded cache for all of the library's programs.

JAX keeps every executable of a jitted function. Each takes hundreds of memory mappings, and Linux
aborts a process at 65,530. Other functions' caches are never cleared.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# In operations traced or lowered. Each takes up to about 8 mappings.
MAX_CACHED_OPERATIONS = 5000

_functions: weakref.WeakSet = weakref.WeakSet()
_clear_callbacks: list[Callable[[], None]] = []
_operation_count = 0
MAX_SMALL_ENTRIES = 2**14
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}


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


def is_small(*arguments: Any, limit: int = MAX_SMALL_ENTRIES) -> bool:
    """Whether no array among the arguments has more than `limit` entries."""
    return all(getattr(leaf, "size", 0) <= limit for leaf in jax.tree.leaves(arguments))


def quick_jit(
    static: str | Sequence[str] = (), is_worthwhile: Callable[..., bool] = is_small
) -> Callable[[Callable], Callable]:
    """Return a `jit` whose eager CPU calls skip LLVM's optimiser if `is_worthwhile(*arguments)`.

    It is for long programs, whose compilation outweighs hundreds of calls on small data. It saves a
    third of the compile time, and can double the run time. Inside another jit or a study, or with
    traced arguments, the program is optimised as usual.
    """

    def decorate(function: Callable) -> Callable:
        optimized = jit(function, static_argnames=static)
        unoptimized = jit(function, static_argnames=static, compiler_options=_UNOPTIMIZED)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            use_unoptimized = is_worthwhile(*arguments) and _is_eager_cpu_call(arguments)
            return (unoptimized if use_unoptimized else optimized)(*arguments)

        return call

    return decorate


def _is_eager_cpu_call(arguments: Any) -> bool:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
    if is_traced or jax.default_backend() != "cpu":
        return False
    # An enclosing jit refuses compiler options, and may pass only constants.
    return not isinstance(_return_zero(), jax.core.Tracer)


@jit
def _return_zero() -> np.int32:
    return np.int32(0)
