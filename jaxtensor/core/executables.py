"""`jax.jit` for the library's programs, with quick first calls and one bounded cache.

A plain call on a CPU is evaluated with NumPy until compiling it pays. JAX keeps every executable of
a jitted function. Each takes hundreds of memory mappings, and Linux aborts a process at 65,530. So
each signature gets a jitted function of its own, and the least recently used ones are dropped.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.backend import register_backend_cache
from jax.extend.core import take_current_trace
from jax.sharding import get_abstract_mesh

from jaxtensor.core.interpreter.program import Program
from jaxtensor.core.interpreter.values import UnsupportedProgramError
from jaxtensor.core.manual_axes import call_on_shard, is_varying

# In functions traced and kernels lowered. Each takes up to about 8 mappings.
MAX_CACHED_OPERATIONS = 5000
# Eviction sorts the entries, so it leaves room for more than one operation.
_RETAINED_FRACTION = 0.9
# What an evaluated call costs beside its operations: in all, and for each argument and result.
_CALL_SECONDS, _SECONDS_PER_ARRAY = 4e-4, 5e-5
ROUTES = ("automatic", "evaluated", "compiled")


class _Entry:
    """One function at one signature."""

    def __init__(self, function: Callable, static: tuple) -> None:
        def trace(*arguments: Any, **keywords: Any) -> Any:
            record_operation()
            values = list(arguments)
            for position, value in reversed(static):
                if isinstance(position, str):
                    keywords[position] = value
                else:
                    values.insert(position, value)
            results = use_default_promotion(function)(*values, **keywords)
            # The lowering that follows belongs to the outermost function, which returns last.
            _cache.latest = get_entry()
            return results

        # A cycle would keep an evicted entry's executables until the next garbage collection.
        get_entry = weakref.ref(self)
        trace.__name__ = trace.__qualname__ = function.__name__
        # JAX's caches refer weakly to `trace`, so they release its executables with the entry.
        self.jitted = jax.jit(trace)
        self.operation_count, self.last_use, self.is_compiled = 0, 0, False
        self.jaxpr: Any = None
        self.program: Program | None = None
        self.lock = threading.Lock()


class _Cache:
    """The entries by signature. Reading takes no lock, since every call does it."""

    def __init__(self) -> None:
        self.entries: dict[Any, _Entry] = {}
        self.latest: _Entry | None = None
        self.clock, self.route = itertools.count(), "automatic"
        self._operation_count, self._lock = 0, threading.RLock()

    def add(self, key: Any, entry: _Entry) -> _Entry:
        with self._lock:
            return self.entries.setdefault(key, entry)

    def record_operation(self) -> None:
        with self._lock:
            if self.latest is None:
                return
            self.latest.operation_count += 1
            self._operation_count += 1
            if self._operation_count <= MAX_CACHED_OPERATIONS:
                return
            self._operation_count = sum(entry.operation_count for entry in self.entries.values())
            for key in sorted(self.entries, key=lambda key: self.entries[key].last_use):
                if self._operation_count <= _RETAINED_FRACTION * MAX_CACHED_OPERATIONS:
                    break
                self._operation_count -= self.entries.pop(key).operation_count

    def cache_clear(self) -> None:
        with self._lock:
            self.entries, self.latest, self._operation_count = {}, None, 0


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

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        dynamic, named, static = arguments, keywords, ()
        if names:
            dynamic, named, static = _split_static(arguments, keywords, positions, names)
        leaves, structure = jax.tree_util.tree_flatten((dynamic, named))
        types = [(x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in leaves]
        key = function, static, structure, jax.enable_x64.value, *types
        entry = _cache.entries.get(key) or _cache.add(key, _Entry(function, static))
        entry.last_use, _cache.latest = next(_cache.clock), entry
        is_traced = any(issubclass(kind, Tracer) for kind in set(map(type, leaves)))
        if is_traced and get_abstract_mesh().manual_axes and any(map(is_varying, leaves)):
            return call_on_shard(entry.jitted, dynamic, named)
        if entry.is_compiled or is_traced or not _is_plain_cpu_call(leaves):
            return entry.jitted(*dynamic, **named)
        return _run_plain_call(entry, leaves, dynamic, named)

    return call


def _split_static(
    arguments: tuple, keywords: dict, positions: list[int], names: Sequence[str]
) -> tuple[tuple, dict, tuple]:
    """Return the dynamic arguments and keywords, and (position or name, value) for the others."""
    dynamic, named = list(arguments), dict(keywords)
    static: list[tuple] = [(k, dynamic.pop(k)) for k in positions if k < len(arguments)]
    if named:
        static += [(name, named.pop(name)) for name in names if name in named]
    return tuple(dynamic), named, tuple(static)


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
        and not jax.config.values["jax_disable_jit"]
    )


def _is_plain_cpu_call(leaves: list) -> bool:
    """Whether no transformation is active, and no concrete argument is on another device."""
    with take_current_trace() as trace:
        if trace is not _EAGER_TRACE:
            return False
    if not can_evaluate() or not get_abstract_mesh().empty:
        return False
    default = {jax.local_devices()[0]}
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array))
    return all(x.devices() == default and jax.typeof(x).sharding.mesh.empty for x in arrays)


def use_default_promotion(function: Callable) -> Callable:
    """Let `function` promote ranks and types by JAX's defaults, whatever the caller's settings.

    A custom derivative or batching rule needs this itself, since JAX calls it after tracing.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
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
    """Charge the latest call for a new operation, and evict entries if the cache is full."""
    _cache.record_operation()


def release_executables() -> None:
    """Drop the library's traces and executables."""
    _cache.cache_clear()
    for clear in _clear_callbacks:
        clear()
