"""`jax.jit` for the library's programs, with quick first calls and one bounded cache.

A plain call on a CPU is evaluated with NumPy until compiling it pays. JAX keeps every executable of
a jitted function. Each takes hundreds of memory mappings, and Linux aborts a process at 65,530. So
each signature gets a jitted function of its own, and the least recently used ones are dropped.
"""

import collections
import contextlib
import functools
import gc
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.backend import register_backend_cache
from jax.extend.core import take_current_trace

from jaxtensor.core.interpreter.program import Program
from jaxtensor.core.interpreter.values import UnsupportedProgramError

# In functions traced and kernels lowered. Each takes up to about 8 mappings.
MAX_CACHED_OPERATIONS = 5000
# What an evaluated call costs beside its operations: in all, and for each argument and result.
_CALL_SECONDS, _SECONDS_PER_ARRAY = 4e-4, 5e-5
ROUTES = ("automatic", "evaluated", "compiled")


class _Entry:
    """One function at one signature."""

    def __init__(self, function: Callable, options: dict[str, Any]) -> None:
        # JAX's caches refer weakly to this wrapper, so they release its executables with the entry.
        self.jitted = jax.jit(_prepare_for_tracing(function), **options)
        self.operation_count, self.is_compiled = 0, False
        self.jaxpr: Any = None
        self.program: Program | None = None
        self.lock = threading.Lock()


class _Cache:
    """The entries, from the least to the most recently used."""

    def __init__(self) -> None:
        self.entries: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()
        self.operation_count, self.lock, self.route = 0, threading.RLock(), "automatic"

    def cache_clear(self) -> None:
        with self.lock:
            self.entries.clear()
            self.operation_count = 0


_cache = _Cache()
_clear_callbacks: list[Callable[[], None]] = []
# So that `jax.clear_caches` releases the programs.
register_backend_cache(_cache, "jaxtensor")
with jax.core.eval_context(), take_current_trace() as _EAGER_TRACE:
    pass


def jit(
    function: Callable | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """Return a function that acts as `jax.jit(function)` does, or without one, a decorator."""
    if function is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames
        )
    parameters = list(inspect.signature(function).parameters)
    numbers = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    names = (*names, *(parameters[number] for number in numbers))
    positions = sorted(map(parameters.index, names), reverse=True)
    options = {"static_argnums": positions, "static_argnames": names}

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        dynamic, named = list(arguments), dict(keywords)
        static = [dynamic.pop(k) for k in positions if k < len(arguments)]
        static += [(name, named.pop(name)) for name in names if name in named]
        leaves, structure = jax.tree_util.tree_flatten((dynamic, named))
        types = [(x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in leaves]
        key = function, structure, jax.enable_x64.value, *static, *types
        with _cache.lock:
            entry = _cache.entries.pop(key, None) or _Entry(function, options)
            _cache.entries[key] = entry
        if entry.is_compiled or not _is_plain_cpu_call(leaves):
            return entry.jitted(*arguments, **keywords)
        return _run_plain_call(entry, leaves, arguments, keywords)

    return call


def _run_plain_call(entry: _Entry, leaves: list, arguments: tuple, keywords: dict) -> Any:
    # JAX's own cache knows every setting on which a trace depends.
    with pause_garbage_collection():
        traced = entry.jitted.trace(*arguments, **keywords)
    with entry.lock:
        if traced.jaxpr is not entry.jaxpr:
            entry.jaxpr, entry.program = traced.jaxpr, _build_program(traced.jaxpr)
        program = entry.program
        if program and not (program.should_compile and _cache.route == "automatic"):
            results = program.evaluate(leaves)
            program.charge(_CALL_SECONDS + _SECONDS_PER_ARRAY * (len(leaves) + len(results)))
            return jax.tree.unflatten(traced.out_tree, results)
    if program and program.has_compiled_loops:
        return jax.tree.unflatten(traced.out_tree, program.run_compiled(leaves))
    entry.is_compiled, entry.jaxpr, entry.program = True, None, None
    return entry.jitted(*arguments, **keywords)


def _build_program(jaxpr: Any) -> Program | None:
    try:
        with pause_garbage_collection():
            program = Program(jaxpr)
    except UnsupportedProgramError:
        return None
    return program if program.fits_memory else None


def can_evaluate() -> bool:
    """Whether NumPy may stand in for the default device under JAX's current settings."""
    settings = jax.default_device, jax.debug_nans, jax.debug_infs
    return (
        _cache.route != "compiled"
        and jax.default_backend() == "cpu"
        and not any(setting.value for setting in settings)
        and not jax.config.jax_disable_jit
    )


def _is_plain_cpu_call(leaves: list) -> bool:
    """Whether no transformation is active, and no argument was placed on another device."""
    with take_current_trace() as trace:
        if trace is not _EAGER_TRACE:
            return False
    if not can_evaluate() or not jax.sharding.get_abstract_mesh().empty:
        return False
    default = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return all(not isinstance(x, jax.core.Tracer) and x.sharding == default for x in arrays)


def _prepare_for_tracing(function: Callable) -> Callable:
    @functools.wraps(function)
    def trace(*arguments: Any, **keywords: Any) -> Any:
        record_operation()
        return allow_rank_promotion(function)(*arguments, **keywords)

    return trace


def allow_rank_promotion(function: Callable) -> Callable:
    """Let `function` broadcast as NumPy does, whatever the caller's `jax_numpy_rank_promotion`.

    A custom derivative or batching rule needs this itself, since JAX calls it after tracing.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*arguments, **keywords)

    return call


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Tracing creates many long-lived objects, which collections would traverse in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_route() -> str:
    """Return the route that `select_route` has set."""
    return _cache.route


@contextlib.contextmanager
def select_route(route: str) -> Iterator[None]:
    """Have NumPy evaluate every plain call that it can ("evaluated"), or none ("compiled").

    It is for tests and benchmarks. Slow loops are compiled on every route.
    """
    previous, _cache.route = _cache.route, route
    try:
        yield
    finally:
        _cache.route = previous


def register_cache(clear: Callable[[], None]) -> None:
    """Have `release_executables` also call `clear`, for executables that are held elsewhere."""
    _clear_callbacks.append(clear)


def record_operation() -> None:
    """Charge the latest entry for a new operation, and drop the oldest ones if the cache is full."""
    with _cache.lock:
        if _cache.entries:
            next(reversed(_cache.entries.values())).operation_count += 1
            _cache.operation_count += 1
        while _cache.operation_count > MAX_CACHED_OPERATIONS:
            _cache.operation_count -= _cache.entries.popitem(last=False)[1].operation_count


def release_executables() -> None:
    """Drop the library's traces and executables."""
    _cache.cache_clear()
    for clear in _clear_callbacks:
        clear()
