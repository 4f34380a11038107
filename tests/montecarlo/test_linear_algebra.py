"""A replicate may call any factorisation of JAX's, also inside loops and branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtensor.montecarlo.serial_svd import serialize_svd
from tests.support.processes import run_processes


def test_nested_batched_svds_are_replaced_by_equal_loops():
    def compute_norms(matrices):
        def add_norm(_, total):
            return total + jnp.linalg.svd(total * matrices)[1].sum()

        total = jax.lax.fori_loop(0, 2, add_norm, jnp.linalg.norm(matrices[0], 2))
        return jax.lax.cond(total > 0, jnp.linalg.pinv, jnp.negative, total * matrices)

    batch = np.random.default_rng(0).normal(size=(4, 2, 3, 3)).astype(np.float32)
    function = jax.jit(jax.vmap(compute_norms))
    lowered = jax.jit(serialize_svd(function)).trace(batch).lower(lowering_platforms=("cpu",))
    calls = [line for line in lowered.as_text().splitlines() if "gesdd" in line]
    assert len(calls) == 3 and all("(tensor<3x3xf32>) ->" in line for line in calls)
    np.testing.assert_allclose(serialize_svd(function)(batch), function(batch), rtol=1e-4)


@pytest.mark.integration
def test_long_study_of_factorizations_finishes():
    script = """
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jaxtensor as jt
from jaxtensor.core.executables import select_route

def replicate(key):
    matrix = jax.random.normal(key, (16, 16))
    gram = matrix @ matrix.T + jnp.eye(16)
    parts = [
        jnp.linalg.svd(matrix)[1], jnp.linalg.pinv(gram), jnp.linalg.eigh(gram)[0],
        abs(jnp.linalg.eigvals(matrix)), jnp.linalg.qr(matrix)[1], jnp.linalg.inv(gram),
        jnp.linalg.cholesky(gram), jnp.linalg.lstsq(gram, matrix)[0],
    ]
    return {"total": sum(part.sum() for part in parts)}

with select_route("compiled"):
    assert not jt.simulate(replicate, n_replicates=5000, seed=0).failed.any()
"""
    run_processes(1, ["-c", script])
