"""NumPy's evaluation of each public function agrees with the program that XLA compiles."""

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
    """Return the arguments with other values in the last tensor, which need no compilation."""
    *others, tensor = arguments
    if not isinstance(tensor, np.ndarray) or tensor.ndim < 3 or tensor.dtype == bool or others:
        return [arguments]
    read_only = np.asfortranarray(tensor)
    read_only.flags.writeable = False
    return [(values,) for values in (tensor, read_only, 1e-20 * tensor, 1e20 * tensor, tensor + 30)]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", FEATURES)
def test_routes_agree(name, dtype, monkeypatch):
    # Fits stop at this distance from their limit, and rounding can change the number of sweeps.
    feature, tolerance = FEATURES[name], np.finfo(dtype).eps ** 0.5
    monkeypatch.setattr(block, "compile_operation", lambda _, o: pytest.fail(f"{o.equation}"))
    with jax.enable_x64(dtype == "float64"):
        drawn = jax.tree.map(np.array, feature.arguments(jax.random.key(0), CASE))
        for arguments in list_variants(drawn):
            results = []
            for route in "evaluated", "compiled":
                with select_route(route):
                    results.append(jax.tree.leaves(feature.call(CASE.rank, *arguments)))
            for actual, expected in zip(*results, strict=True):
                assert jax.typeof(actual) == jax.typeof(expected)
                expected = np.asarray(expected, np.float64)
                scale = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
                np.testing.assert_allclose(actual, expected, atol=tolerance * scale)
