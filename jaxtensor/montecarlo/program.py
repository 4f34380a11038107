"""A replicate function compiled to run many replicates on every device in one call."""

import contextlib
import functools
import math
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, PartitionSpec

from jaxtensor.core.executables import can_evaluate, pause_garbage_collection
from jaxtensor.core.interpreter.values import UnsupportedProgramError
from jaxtensor.montecarlo import evaluation, hardware
from jaxtensor.montecarlo.cache import get_history, start_compilation
from jaxtensor.montecarlo.design import Condition, derive_key, split_condition
from jaxtensor.montecarlo.fingerprint import Fingerprint, compute_fingerprint
from jaxtensor.montecarlo.serial_svd import serialize_svd
from jaxtensor.montecarlo.table import count_row_bytes

Replicate = Callable[..., Mapping[str, Any]]

_MAX_OUTPUT_BYTES = 1 << 20
# Allocators and libraries report it under several status codes.
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED", re.IGNORECASE)
# A chunk of an earlier study is reused down to this fraction of the preferred size.
_MIN_REUSED_CHUNK_FRACTION = 1 / 8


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
        is_first_device = list(devices) == jax.local_devices()[:1]
        self._uses_default_device = is_first_device and not jax.default_device.value
        self._example = np.zeros(2, np.uint32), np.uint32(0), np.int32(0), traced

        self.compile_seconds, self._lock = 0.0, threading.Lock()
        self.evaluator: evaluation.StudyEvaluator | None = None
        self._compilation: Future | None = None
        self._compiled: Any = None

        with self._measure_compile_time():
            self.fingerprint = self._trace_replicate(replicate, static)
            self._history = get_history(self.fingerprint)
            if not self._history.is_repeatable:
                self._require_repeatable_trace(replicate, static)

        self._array_bytes = hardware.count_largest_array_bytes(self.trace.jaxpr)
        hardware.require_memory(self._array_bytes, devices, f"one replicate of {dict(condition)}")
        self._n_replicates, self._has_default_size = n_replicates, chunk_size is None
        if chunk_size is None:
            self.chunk_size = hardware.choose_chunk_size(self.trace.jaxpr, n_replicates, devices)
            ratio = self._history.chunk_size / self.chunk_size
            if _MIN_REUSED_CHUNK_FRACTION <= ratio <= 1:
                self.chunk_size = self._history.chunk_size
        else:
            self.chunk_size = min(chunk_size, n_replicates)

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

    def choose_route(self, condition_count: int) -> None:
        """Set `evaluator`, if NumPy is expected to finish before XLA would have compiled."""
        if not can_evaluate() or not self._uses_default_device or jax.process_count() > 1:
            return
        count = condition_count * self._n_replicates
        with self._measure_compile_time():
            budget, max_size = evaluation.estimate_budget(self.trace, count, self._history)
            size = self.chunk_size
            if self._has_default_size:
                size = evaluation.choose_chunk_size(self._array_bytes, self._n_replicates)
            if size <= max_size:
                with contextlib.suppress(UnsupportedProgramError):
                    chunk = self._trace_chunk(size)
                    self.evaluator = evaluation.StudyEvaluator(chunk, count, budget, self._history)

    def start_compilation(self) -> None:
        """Trace and lower the program, and have another thread compile it."""
        if self._compilation is not None:
            return
        self.evaluator = None
        chunk_count = math.ceil(self._n_replicates / self.step_size) * len(self._devices)
        options = hardware.choose_compiler_options(
            chunk_count, self.chunk_size * self._array_bytes, self._devices
        )
        with self._measure_compile_time(), jax.enable_x64(self._x64):
            self._compilation = start_compilation(self._trace_steps(), options, self._devices)

    def compile(self) -> None:
        """Compile once, and set `n_workers`: how many calls may run at the same time."""
        if self._compiled:
            return
        self._finish_compilation()
        if self._has_default_size:
            layout = self.chunk_size, self.call_bytes, self._n_replicates, self._devices
            if (revised := hardware.revise_chunk_size(*layout)) != self.chunk_size:
                self._recompile(revised)
        hardware.require_memory(
            self.call_bytes, self._devices, f"a chunk of {self.chunk_size} replicates"
        )
        self.n_workers = hardware.choose_n_workers(self.call_bytes, self._devices)

    def release(self) -> None:
        """Drop the executable, so that a study of many shapes does not hold them all."""
        self._compiled = self._compilation = self.evaluator = None

    def run(
        self, words: np.ndarray, traced: dict[str, Array], first: int, n_replicates: int
    ) -> dict[str, np.ndarray]:
        """Return the outputs of consecutive replicates. Several threads may call this at once."""
        if self.evaluator:
            return self.evaluator.run_chunk(words, traced, first, n_replicates)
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

        words, index, _, traced = self._example
        tracing = run_replicate.trace(words, index, traced)
        if any(jax.typeof(c).sharding.mesh.explicit_axes for c in tracing.jaxpr.consts):
            raise ValueError(
                "replicate closes over an array on a mesh with Explicit axes, which jax.shard_map "
                "does not support. Pass it as a design value, or convert it with np.asarray."
            )
        self._run_chunk = jax.jit(jax.vmap(run_replicate, (None, 0, None)))
        self.trace = tracing.jaxpr
        self.outputs = {name: (out.shape, out.dtype) for name, out in tracing.out_info.items()}
        fingerprint = compute_fingerprint(tracing)
        # Only a batched trace shows the code of a `custom_vmap` rule.
        if fingerprint.has_batching_rule:
            return compute_fingerprint(tracing, self._trace_chunk(2))
        return fingerprint

    def _trace_chunk(self, chunk_size: int) -> jax.stages.Traced:
        words, _, _, traced = self._example
        return self._run_chunk.trace(words, np.zeros(chunk_size, np.uint32), traced)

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
        self._history.is_repeatable = True

    @contextlib.contextmanager
    def _measure_compile_time(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with pause_garbage_collection():
                yield
        finally:
            self.compile_seconds += time.perf_counter() - started

    def _finish_compilation(self) -> None:
        self.start_compilation()
        try:
            with self._measure_compile_time():
                self._compiled = cast(Future, self._compilation).result()
        except jax.errors.JaxRuntimeError as error:
            self._halve_chunk(error)
            return
        self._history.chunk_size = self.chunk_size
        # Not every backend reports its memory.
        memory = self._compiled.memory_analysis()
        self.call_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0

    def _recompile(self, chunk_size: int) -> None:
        self.chunk_size, self._compilation = chunk_size, None
        self._finish_compilation()

    def _halve_chunk(self, error: Exception) -> None:
        """Recover from exhausted memory: libraries allocate workspaces that XLA does not report."""
        if not _OUT_OF_MEMORY.search(str(error)) or self.chunk_size == 1:
            raise error
        self._recompile(math.ceil(self.chunk_size / 2))

    def _trace_steps(self) -> jax.stages.Traced:
        # A new function, so that JAX does not reuse the trace of another chunk size.
        run_steps = functools.partial(self._run_steps)
        if self._uses_default_device:
            # Without a mesh, the traces of the replicate and of plain calls are reused.
            return jax.jit(run_steps).trace(*self._example)
        mesh = Mesh(np.array(self._devices), ("device",))
        specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(None, "device")}
        sharded = jax.shard_map(run_steps, mesh=mesh, check_vma=False, **specs)
        return jax.jit(sharded).trace(*self._example)

    def _run_steps(
        self, words: Array, first: Array, n_steps: Array, traced: dict[str, Array]
    ) -> dict[str, Array]:
        device_index = lax.axis_index("device") if len(self._devices) > 1 else 0
        offsets = device_index * self.chunk_size + jnp.arange(self.chunk_size)
        is_cpu = hardware.is_cpu(self._devices)
        run_chunk = serialize_svd(self._run_chunk) if is_cpu else self._run_chunk

        def run_step(step: Array, outputs: dict[str, Array]) -> dict[str, Array]:
            indices = first + (step * self.step_size + offsets).astype(np.uint32)
            chunk = run_chunk(words, indices, traced)
            return {name: outputs[name].at[step].set(chunk[name]) for name in outputs}

        empty = {
            name: jnp.zeros((self._buffer_steps, self.chunk_size, *shape), dtype)
            for name, (shape, dtype) in self.outputs.items()
        }
        return lax.fori_loop(0, n_steps, run_step, empty)
