"""The stopping rule of the iteration driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtensor.core.iterate import get_default_tolerance, iterate


@jax.jit
def run_contraction(start, rate):
    return iterate(
        lambda x: (rate * x, (1 - rate) * x),
        start,
        n_iter_max=10**5,
        tol=None,
        dtype=np.float32,
        may_be_slow=True,
    )


@pytest.mark.parametrize("start", [1.0, 0.02], ids=["far", "first step within tol"])
@pytest.mark.parametrize("rate", [0.5, 0.9, 0.99, 0.998])
def test_convergence_bounds_the_distance_at_any_contraction_rate(start, rate):
    distance, info = run_contraction(start, rate)
    assert info.converged and distance < 5.5 * get_default_tolerance(np.float32)


def test_fast_iteration_stops_at_its_first_small_step():
    steps = 0.7 * 0.3 ** np.arange(20)
    assert run_contraction(1.0, 0.3)[1].n_iter == 1 + np.argmax(steps < get_default_tolerance("f4"))


@pytest.mark.parametrize("changes", [[1e-6, 1e-6], [2e-5, 3e-5], [3e-5, 2e-5]])
def test_stagnation_at_rounding_level_counts_as_convergence(changes):
    def alternate(index):
        return 1 - index, jnp.array(changes)[index]

    info = iterate(alternate, jnp.int32(0), n_iter_max=5, tol=None, dtype=np.float32)[1]
    assert info.converged
