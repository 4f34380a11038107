"""The executable cache is bounded, and only small eager calls skip XLA's optimisations."""

import gc
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core import executables


def count_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_executables_are_bounded_and_user_caches_are_kept(monkeypatch):
    monkeypatch.setattr(executables, "MAX_CACHED_OPERATIONS", 150)
    traces = []
    user_function = jax.jit(lambda value: traces.append(1) or value + 1)
    user_function(1.0)
    executables.release_executables()
    counts = [count_mappings()]
    for size in range(5, 13):
        with executables.select_route("compiled"):
            jt.hosvd(np.random.default_rng(0).normal(size=(size, 4)), 2)
        counts.append(count_mappings())
    steps = np.diff(counts)
    assert steps[:3].min() > 50 and steps[-2:].sum() < 20
    user_function(1.0)
    assert len(traces) == 1


def test_library_uses_no_unbounded_jit():
    root = Path(jt.__file__).parent
    users = sorted(
        p.name for p in root.rglob("*.py") if re.search(r"@(\S*\()?jax\.jit", p.read_text())
    )
    assert users == ["dispatch.py", "program.py"]
