"""What this process remembers of earlier studies: their executables, and how they ran."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.backend import register_backend_cache

from jaxtensor.core.executables import register_cache
from jaxtensor.montecarlo.fingerprint import Fingerprint, compute_fingerprint

# An executable takes up to 2,000 of the 65,530 memory mappings that Linux allows a process.
MAX_EXECUTABLES = 12


@dataclasses.dataclass
class History:
    """Earlier runs of one replicate. `chunk_size` is 0 until it has been compiled."""

    is_repeatable: bool = False
    evaluated_seconds: float = 0.0
    chunk_size: int = 0


@functools.lru_cache(maxsize=256)
def get_history(fingerprint: Fingerprint) -> History:
    """Return the mutable history of the replicate with this fingerprint."""
    return History()


@functools.lru_cache(maxsize=MAX_EXECUTABLES)
def _get_cache_entry(key: tuple) -> list[Any]:
    """Return a list that holds the trace and the executable for `key`, once it is compiled."""
    return []


for _cache in get_history, _get_cache_entry:
    # So that `jax.clear_caches` releases the executables.
    register_backend_cache(_cache, "jaxtensor.simulate")
    register_cache(_cache.cache_clear)


def start_compilation(
    traced: jax.stages.Traced, options: dict[str, Any], devices: Sequence[Any]
) -> Future:
    """Lower a trace, and compile it in another thread.

    An equal trace's executable is reused, unless it would call that trace's callback.
    """
    fingerprint = compute_fingerprint(traced)
    key = fingerprint, repr([traced.args_info, options, jax.config.values]), *devices
    entry = [] if fingerprint.has_callback else _get_cache_entry(key)
    # An executable can share the memory of a NumPy constant, which may have changed in place.
    if not entry or compute_fingerprint(entry[0]) != fingerprint or entry[1].exception():
        compiler = ThreadPoolExecutor(1)
        entry[:] = traced, compiler.submit(traced.lower().compile, options)
        compiler.shutdown(wait=False)
    return entry[1]
