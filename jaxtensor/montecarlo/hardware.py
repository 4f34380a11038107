"""Chunk sizes, concurrent calls and compiler options for each kind of device."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.extend.core import ClosedJaxpr, Jaxpr

# On CPU a chunk's largest array should stay in one core's cache.
_CPU_CHUNK_BYTES = 2 << 20
# Beyond this many replicates a kernel's overhead is amortised, so a chunk fills less of the cache.
_AMORTIZING_CPU_CHUNK, _MAX_CPU_CHUNK = 8, 1024
# A replicate holds a few arrays of its largest size at once, and two calls are in flight.
_CPU_HEADROOM = 16
# Few sizes, so that studies with different replicate counts share an executable.
_CHUNK_SIZES = 1, 16, 128, 1024, 2**13, 2**17
# A chunk is at most this multiple of a device's replicates.
_MAX_PADDING_RATIO = 4
# The share of an accelerator's free memory for one call. Two calls are in flight.
_ACCELERATOR_MEMORY_SHARE = 0.4
_OWN_CGROUP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count_largest_array_bytes(jaxpr: Jaxpr) -> int:
    """Return the size of the largest array that a traced function computes."""
    outputs = (variable for equation in _walk_equations(jaxpr) for variable in equation.outvars)
    return max([1, *map(_count_bytes, outputs)])


def estimate_live_bytes(jaxpr: Jaxpr) -> int:
    """Return the largest total size of one operation's operands and results."""
    variables = ([*equation.invars, *equation.outvars] for equation in _walk_equations(jaxpr))
    return max([1, *(sum(map(_count_bytes, group)) for group in variables)])


def _count_bytes(variable: Any) -> int:
    value = variable.aval
    return math.prod(value.shape) * value.dtype.itemsize if hasattr(value, "shape") else 0


def _walk_equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, Jaxpr):
                yield from _walk_equations(parameter)
            elif isinstance(parameter, ClosedJaxpr):
                yield from _walk_equations(parameter.jaxpr)


def as_devices(devices: Any) -> list[Any]:
    """Return a flat list of distinct devices. None stands for all devices."""
    flat = jax.devices() if devices is None else np.ravel(devices).tolist()
    if not flat or not all(isinstance(d, jax.Device) for d in flat) or len({*flat}) < len(flat):
        raise ValueError(
            "devices must hold distinct JAX devices, such as jax.devices()[:2] or mesh.devices, "
            f"not {devices!r}."
        )
    return flat


def describe_devices(devices: Sequence[Any]) -> str:
    """Return the number and kind of the devices, such as "2 x NVIDIA H100"."""
    counts = collections.Counter(device.device_kind for device in devices)
    return ", ".join(f"{count} x {kind}" if count > 1 else kind for kind, count in counts.items())


def is_cpu(devices: Sequence[Any]) -> bool:
    """Whether the devices are CPUs rather than accelerators."""
    return devices[0].platform == "cpu"


def get_host_memory() -> int:
    """Return the free bytes of the machine, within a container's or a job's limit (cgroup v2)."""
    free = [psutil.virtual_memory().available]
    membership = _OWN_CGROUP.read_text() if _OWN_CGROUP.exists() else ""
    own = Path(membership.partition("0::/")[2].partition("\n")[0])
    for group in own, *own.parents:
        # A group without a limit lacks the file, or says "max".
        with contextlib.suppress(OSError, ValueError):
            limit = int((_CGROUPS / group / "memory.max").read_text())
            usage = (_CGROUPS / group / "memory.stat").read_text().split()
            free.append(limit - int(usage[usage.index("anon") + 1]))
    return min(free)


def get_device_memory(devices: Sequence[Any]) -> int:
    """Return the bytes that each device can still allocate."""
    statistics = devices[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return get_host_memory() // len(devices)


def require_memory(required_bytes: int, devices: Sequence[Any], subject: str) -> None:
    """Refuse work that cannot fit, before the system kills the process for it."""
    available = get_device_memory(devices)
    if required_bytes > available:
        raise ValueError(
            f"{subject} needs at least {required_bytes / 1e9:,.1f} GB, but each device has "
            f"{available / 1e9:,.1f} GB free. Use smaller dimensions, or lazy sampling, which "
            "never forms the tensor: jt.random.lazy_fit, or --lazy on the command line."
        )


def require_output_memory(required_bytes: int) -> None:
    """Refuse a study whose results would not fit on the host."""
    if required_bytes > (available := get_host_memory()):
        raise ValueError(
            f"the outputs would take {required_bytes / 1e9:,.1f} GB, but "
            f"{available / 1e9:,.1f} GB are free. Return smaller arrays from each replicate, or "
            "run fewer replicates."
        )


def choose_chunk_size(jaxpr: Jaxpr, n_replicates: int, devices: Sequence[Any]) -> int:
    """Return how many replicates each device should vectorise over, judging by their trace."""
    if not is_cpu(devices):
        return _fill_accelerator(estimate_live_bytes(jaxpr), n_replicates, devices)
    capacity = _CPU_CHUNK_BYTES // count_largest_array_bytes(jaxpr)
    limit = min(capacity, max(capacity // 4, _AMORTIZING_CPU_CHUNK), _MAX_CPU_CHUNK)
    return _select_chunk_size(limit, n_replicates, devices)


def revise_chunk_size(
    chunk_size: int, call_bytes: int, n_replicates: int, devices: Sequence[Any]
) -> int:
    """Return the chunk size that a compiled call's memory allows, if worth a second compilation."""
    if is_cpu(devices) or not call_bytes:
        return chunk_size
    revised = _fill_accelerator(math.ceil(call_bytes / chunk_size), n_replicates, devices)
    is_too_large = call_bytes > 2 * _ACCELERATOR_MEMORY_SHARE * get_device_memory(devices)
    return revised if is_too_large or revised >= 4 * chunk_size else chunk_size


def _fill_accelerator(replicate_bytes: int, n_replicates: int, devices: Sequence[Any]) -> int:
    budget = int(_ACCELERATOR_MEMORY_SHARE * get_device_memory(devices))
    limit = budget // replicate_bytes
    # Two significant bits, so that a small change of free memory keeps the executable.
    shift = max(limit.bit_length() - 2, 0)
    return _select_chunk_size(limit >> shift << shift, n_replicates, devices)


def _select_chunk_size(limit: int, n_replicates: int, devices: Sequence[Any]) -> int:
    share = math.ceil(n_replicates / len(devices))
    size = max(size for size in _CHUNK_SIZES if size <= _MAX_PADDING_RATIO * share)
    return max(1, min(size, limit))


def choose_compiler_options(
    chunk_count: int, array_bytes: int, devices: Sequence[Any]
) -> dict[str, Any]:
    """Return XLA's options for a study of `chunk_count` chunks with this largest array."""
    if not is_cpu(devices):
        return {}
    # XLA stops at 256-bit vectors by default; wider ones double the sampler's speed.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    concurrent_count = min(chunk_count, get_host_memory() // (_CPU_HEADROOM * array_bytes))
    if array_bytes <= _CPU_CHUNK_BYTES or concurrent_count >= _count_cores():
        # Splitting loops over threads pays only for a large chunk while cores are idle.
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options["xla_cpu_multi_thread_eigen"] = False
    return options


def choose_n_workers(call_bytes: int, devices: Sequence[Any]) -> int:
    """Return how many calls to keep in flight: on CPU, one for each core that a device lacks."""
    requested = max(1, _count_cores() // len(devices)) if is_cpu(devices) else 2
    return max(1, min(requested, get_device_memory(devices) // (2 * max(call_bytes, 1))))


def _count_cores() -> int:
    process = psutil.Process()
    # macOS has no affinity masks.
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
