"""The public functions work under `jax.shard_map` and under JAX's strict settings."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from benchmarks.features import FEATURES
from benchmarks.workloads import INPUTS
from tests.support.processes import run_processes

CASE = INPUTS["small"]


@pytest.mark.parametrize(
    "name", [n if n == "hooi" else pytest.param(n, marks=pytest.mark.extended) for n in FEATURES]
)
def test_feature_traces_under_shard_map_and_strict_promotion(name):
    feature = FEATURES[name]
    arguments = feature.arguments(jax.random.key(0), CASE)
    batch = jax.tree.map(lambda leaf: np.asarray(leaf)[None], arguments)

    def call(*batch):
        results = feature.call(CASE.rank, *jax.tree.map(lambda leaf: leaf[0], batch))
        return jax.tree.map(lambda leaf: leaf[None], results)

    specs = {"in_specs": jax.P("batch"), "out_specs": jax.P("batch")}
    sharded = jax.shard_map(
        call, mesh=jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,)), **specs
    )
    with jax.numpy_dtype_promotion("strict"):
        results = jax.tree.leaves(jax.eval_shape(sharded, *batch))
    assert results and all(result.shape[0] == 1 for result in results)


@pytest.mark.integration
def test_loops_leak_no_tracer():
    with jax.checking_leaks():
        fit = jax.eval_shape(lambda matrix: jt.hooi(matrix, 2), np.ones((70, 80), np.float32))
    assert fit.model.core.shape == (2, 2)


@pytest.mark.integration
def test_fits_and_gradients_under_shard_map_match_vmap():
    script = """
import jax
import numpy as np
import jaxtensor as jt

truth = jt.random.tucker(jax.random.key(0), (6, 5), 2, 30.0)
tensors = np.stack([jt.random.observe(jax.random.key(k), truth) for k in range(2)])

def compute_losses(tensors, weights):
    def compute_loss(tensor):
        model = jt.hooi(tensor, 2).model
        return jt.subspace_distance(model.factors[0], weights) + model.core[0, 0] ** 2
    return jax.vmap(compute_loss)(tensors)

def differentiate(function):
    total = lambda *arguments: function(*arguments).sum()
    return jax.jit(jax.value_and_grad(total, (0, 1)))(tensors, truth.factors[0])

mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
specs = {"in_specs": (jax.P("batch"), jax.P()), "out_specs": jax.P("batch")}
sharded = jax.shard_map(compute_losses, mesh=mesh, **specs)
pairs = zip(*map(jax.tree.leaves, map(differentiate, (sharded, compute_losses))), strict=True)
for actual, expected in pairs:
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())

specs["in_specs"] = jax.P("batch")
fit = jax.shard_map(lambda x: jt.hooi(x[0], 2).rss[None], mesh=mesh, **specs)
np.testing.assert_allclose(fit(tensors), [jt.hooi(x, 2).rss for x in tensors], rtol=1e-4)
"""
    run_processes(2, ["-c", script])
