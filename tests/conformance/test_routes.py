"""NumPy's evaluation of each public function agrees with the program that XLA compiles."""

import functools

import jax
import numpy as np
import pytest

from benchmarks.features import FEATURES
from benchmarks.workloads import INPUTS
from jaxtensor.core.executables import select_route
from jaxtensor.core.interpreter import block

pytestmark = [pytest.mark.integration, pytest.mark.optimized]
CASE = INPUTS["small"]


def list_variants(arguments):
    """Return a single tensor in other layouts, at other scales and with an offset."""
    tensor = arguments[0]
    if len(arguments) > 1 or getattr(tensor, "ndim", 0) < 3:
        return [arguments]
    read_only = np.asfortranarray(tensor)
    read_only.flags.writeable = False
    return [(values,) for values in (tensor, read_only, 1e-20 * tensor, 1e20 * tensor, tensor + 30)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FEATURES)
def test_routes_agree(name, dtype, monkeypatch):
    # Fits stop at this distance from their limit, and rounding can change the number of sweeps.
    feature, tolerance = FEATURES[name], np.finfo(dtype).eps ** 0.5
    call = functools.partial(feature.call, CASE.rank)
    compiled = jax.jit(call)
    monkeypatch.setattr(block, "compile_operation", lambda _, o: pytest.fail(f"{o.equation}"))
    with jax.enable_x64(dtype == "float64"), select_route("evaluated"):
        drawn = jax.tree.map(np.array, feature.arguments(jax.random.key(0), CASE))
        for arguments in list_variants(drawn):
            results = (jax.tree.leaves(function(*arguments)) for function in (call, compiled))
            for actual, expected in zip(*results, strict=True):
                assert np.shape(actual) == expected.shape and np.isfinite(actual).all()
                assert isinstance(actual, int) or actual.dtype == expected.dtype
                expected = np.asarray(expected, np.float64)
                np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())
