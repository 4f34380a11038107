"""A replicate function compiled to run many replicates on every device in one call."""

import collections
import functools
import math
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.backend import register_backend_cache
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, PartitionSpec

from jaxtensor.core.executables import register_cache
from jaxtensor.montecarlo import hardware
from jaxtensor.montecarlo.design import Condition, derive_key, split_condition
from jaxtensor.montecarlo.fingerprint import Fingerprint, compute_fingerprint
from jaxtensor.montecarlo.table import count_row_bytes

Replicate = Callable[..., Mapping[str, Any]]

_MAX_OUTPUT_BYTES = 1 << 20
# An executable takes up to 2,000 of the 65,530 memory mappings that Linux allows a process.
_MAX_EXECUTABLES = 12
_repeatable_fingerprints: collections.deque[Fingerprint] = collections.deque(maxlen=256)


def clear_mesh() -> Any:
    """Return a context without the caller's `jax.set_mesh`: a program has a mesh of its own."""
    return jax.set_mesh(Mesh(np.empty((), object), ()))


def evaluate_replicate(replicate: Replicate, key: Array, condition: Condition) -> dict[str, Array]:
    """Run one replicate, and return its outputs as real arrays."""
    outputs = replicate(key, **condition)
    if not isinstance(outputs, Mapping) or not outputs:
        raise TypeError(f"replicate must return a non-empty dict of arrays, not {outputs!r}.")
    arrays = {}
    for name, value in outputs.items():
        try:
            arrays[name] = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"output {name!r} must be one array, not {value!r}.") from error
        if not isinstance(name, str) or jnp.iscomplexobj(arrays[name]):
            raise TypeError(f"output {name!r} must be a real array with a string for a name.")
    return arrays


@functools.lru_cache(maxsize=_MAX_EXECUTABLES)
def _get_cache_entry(key: tuple) -> list[Any]:
    """Return a list that holds the trace and the executable for `key`, once it is compiled."""
    return []


# So that `jax.clear_caches` releases the executables.
register_backend_cache(_get_cache_entry, "jaxtensor.simulate")
register_cache(_get_cache_entry.cache_clear)


def _compile_cached(
    traced: jax.stages.Traced, options: dict[str, Any], devices: Sequence[Any]
) -> jax.stages.Compiled:
    """Reuse the executable of an equal trace, unless it would call an earlier trace's callback."""
    fingerprint = compute_fingerprint(traced)
    key = fingerprint, repr([traced.args_info, options, jax.config.values]), *devices
    entry = [] if fingerprint.has_callback else _get_cache_entry(key)
    # An executable can share the memory of a NumPy constant, which may have changed in place.
    if not entry or compute_fingerprint(entry[0]) != fingerprint:
        entry[:] = traced, traced.lower().compile(options)
    return entry[1]


def _get_global_random_state() -> tuple:
    state: Any = np.random.get_state(legacy=False)
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(state)], random.getstate()


class Program:
    """Traces at construction, so that errors are raised before anything is compiled or run.

    One call runs a loop of steps; in a step, each device vectorises over one chunk of replicates.
    The loop reuses its buffers, and its length is an argument, so it compiles once.
    """

    def __init__(
        self,
        replicate: Replicate,
        condition: Condition,
        n_replicates: int,
        chunk_size: int | None,
        devices: Sequence[Any],
    ) -> None:
        static, traced = split_condition(condition)
        self._devices, self._x64 = devices, jax.enable_x64.value
        self._example = np.zeros(2, np.uint32), np.uint32(0), np.int32(0), traced

        self.fingerprint = self._trace_replicate(replicate, static)
        if self.fingerprint not in _repeatable_fingerprints:
            self._require_repeatable_trace(replicate, static)

        self._array_bytes = hardware.count_largest_array_bytes(self.trace.jaxpr)
        hardware.require_memory(self._array_bytes, devices, f"one replicate of {dict(condition)}")
        self._n_replicates, self._has_default_size = n_replicates, chunk_size is None
        if chunk_size is None:
            self.chunk_size = hardware.choose_chunk_size(self.trace.jaxpr, n_replicates, devices)
        else:
            self.chunk_size = min(chunk_size, n_replicates)
        self.compile_seconds, self._lock = 0.0, threading.Lock()

    @property
    def uses_key(self) -> bool:
        """Whether any output depends on the replicate's key."""
        jaxpr = self.trace.jaxpr
        # The first two arguments are the key's words and the replicate's index.
        return any(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][:2])

    @property
    def step_size(self) -> int:
        """The number of replicates that all devices run at once."""
        return self.chunk_size * len(self._devices)

    @property
    def max_steps(self) -> int:
        """The most steps in one call."""
        return min(math.ceil(self._n_replicates / self.step_size), self._buffer_steps)

    @property
    def _buffer_steps(self) -> int:
        # Independent of the replicate count, which therefore does not change the executable.
        return max(1, _MAX_OUTPUT_BYTES // max(count_row_bytes(self.outputs) * self.chunk_size, 1))

    def compile(self) -> None:
        """Compile once, and set `n_workers`: how many calls may run at the same time."""
        if self.compile_seconds:
            return
        self._compile_chunk(self.chunk_size)
        if self._has_default_size:
            layout = self.chunk_size, self.call_bytes, self._n_replicates, self._devices
            if (revised := hardware.revise_chunk_size(*layout)) != self.chunk_size:
                self._compile_chunk(revised)
        hardware.require_memory(
            self.call_bytes, self._devices, f"a chunk of {self.chunk_size} replicates"
        )
        self.n_workers = hardware.choose_n_workers(self.call_bytes, self._devices)

    def run(
        self, words: np.ndarray, traced: dict[str, Array], first: int, n_replicates: int
    ) -> dict[str, np.ndarray]:
        """Return the outputs of consecutive replicates. Several threads may call this at once."""
        blocks: dict[str, list[np.ndarray]] = {name: [] for name in self.outputs}
        stop = first + n_replicates
        while first < stop:
            with self._lock:
                compiled, step_size, max_steps = self._compiled, self.step_size, self.max_steps
            count = min(stop - first, max_steps * step_size)
            arguments = words, np.uint32(first), np.int32(math.ceil(count / step_size)), traced
            try:
                outputs = jax.device_get(compiled(*arguments))
            except jax.errors.JaxRuntimeError as error:
                with self._lock:
                    if compiled is self._compiled:
                        self._halve_chunk(error)
                continue
            for name, values in outputs.items():
                rows = values.reshape(len(values) * step_size, *values.shape[2:])
                blocks[name].append(rows[:count])
            first += count
        return {name: np.concatenate(parts) for name, parts in blocks.items()}

    def _trace_replicate(self, replicate: Replicate, static: Condition) -> Fingerprint:
        # A new function, so that JAX reads the replicate's globals and closure again.
        @jax.jit
        def run_replicate(words: Array, index: Array, traced: dict[str, Array]) -> dict[str, Array]:
            return evaluate_replicate(replicate, derive_key(words, index), {**static, **traced})

        # Traced on the mesh, as it will run, so that `compile` reuses the trace.
        words, index, _, traced = self._example
        try:
            tracing = self._jit_on_mesh(run_replicate, PartitionSpec()).trace(words, index, traced)
        except NotImplementedError as error:
            if "Closing over inputs to shard_map" not in str(error):
                raise
            raise ValueError(
                "replicate closes over an array on a mesh with Explicit axes, which jax.shard_map "
                "does not support. Pass it as a design value, or convert it with np.asarray."
            ) from error
        self._run_replicate, self.trace = run_replicate, tracing.jaxpr
        self.outputs = {name: (out.shape, out.dtype) for name, out in tracing.out_info.items()}
        return compute_fingerprint(tracing)

    def _require_repeatable_trace(self, replicate: Replicate, static: Condition) -> None:
        """Trace again: a draw from NumPy or Python is a constant that differs between traces."""
        random_state = _get_global_random_state()
        fingerprint = self._trace_replicate(replicate, static)
        if fingerprint != self.fingerprint or random_state != _get_global_random_state():
            raise ValueError(
                "replicate draws from np.random or random, or has other state: two traces of it "
                "differ. JAX traces once, so all replicates would share one draw. Draw from the "
                "key with jax.random or jt.random, and create fixed arrays outside replicate."
            )
        _repeatable_fingerprints.append(fingerprint)

    def _compile_chunk(self, chunk_size: int) -> None:
        started, self.chunk_size = time.perf_counter(), chunk_size
        chunk_count = math.ceil(self._n_replicates / self.step_size) * len(self._devices)
        options = hardware.choose_compiler_options(
            chunk_count, chunk_size * self._array_bytes, self._devices
        )
        # A new function, so that JAX does not reuse the trace of another chunk size.
        sharded = self._jit_on_mesh(
            functools.partial(self._run_steps), PartitionSpec(None, "device")
        )
        try:
            with jax.enable_x64(self._x64):
                traced = sharded.trace(*self._example)
                self._compiled = _compile_cached(traced, options, self._devices)
        except jax.errors.JaxRuntimeError as error:
            self.compile_seconds += time.perf_counter() - started
            self._halve_chunk(error)
            return
        self.compile_seconds += time.perf_counter() - started
        # Not every backend reports its memory.
        memory: Any = self._compiled.memory_analysis()
        self.call_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0

    def _halve_chunk(self, error: Exception) -> None:
        """Recover from exhausted memory: libraries allocate workspaces that XLA does not report."""
        if "RESOURCE_EXHAUSTED" not in str(error) or self.chunk_size == 1:
            raise error
        self._compile_chunk(math.ceil(self.chunk_size / 2))

    def _jit_on_mesh(self, function: Callable, out_specs: PartitionSpec) -> Any:
        mesh = Mesh(np.array(self._devices), ("device",))
        specs: dict[str, Any] = {"in_specs": PartitionSpec(), "out_specs": out_specs}
        return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))

    def _run_steps(
        self, words: Array, first: Array, n_steps: Array, traced: dict[str, Array]
    ) -> dict[str, Array]:
        offsets = lax.axis_index("device") * self.chunk_size + jnp.arange(self.chunk_size)

        def run_step(step: Array, outputs: dict[str, Array]) -> dict[str, Array]:
            indices = first + (step * self.step_size + offsets).astype(np.uint32)
            chunk = jax.vmap(self._run_replicate, (None, 0, None))(words, indices, traced)
            return {name: outputs[name].at[step].set(chunk[name]) for name in outputs}

        empty = {
            name: jnp.zeros((self._buffer_steps, self.chunk_size, *shape), dtype)
            for name, (shape, dtype) in self.outputs.items()
        }
        return lax.fori_loop(0, n_steps, run_step, empty)
