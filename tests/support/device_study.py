"""Studies that the tests run on one device, on several devices and in several processes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt

DESIGN, N_REPLICATES = [{"shift": 0.0}, {"shift": 2.0}], 53


def replicate(key, shift):
    matrix = jax.random.normal(key, (4, 4)) + shift
    return {"key": jax.random.key_data(key), "values": jnp.linalg.eigvalsh(matrix @ matrix.T)}


def check_mesh_settings():
    """Assert that an active mesh and committed or sharded design values change no result."""

    def add_values(key, offset, model):
        return {"x": jax.random.uniform(key) + offset.sum() + model.to_tensor().sum() + constant[1]}

    def build_condition(convert):
        model = jt.CP(convert(np.ones(1)), [convert(np.ones((4, 1)))] * 2)
        return {"offset": convert(np.arange(4.0)), "model": model}

    constant, options = jnp.arange(4.0), {"n_replicates": 6, "seed": 0}
    expected = jt.simulate(add_values, build_condition(np.asarray), **options)["x"]
    mesh = jax.make_mesh((1, jax.device_count()), ("rows", "columns"))
    committed = build_condition(lambda array: jax.device_put(array, jax.devices()[-1]))
    results = [jt.simulate(add_values, committed, devices=mesh.devices[:, :2], **options)]
    with jax.set_mesh(mesh):
        sharded = build_condition(lambda array: jax.device_put(array, jax.P("rows")))
        results.append(jt.simulate(add_values, sharded, **options))
        np.testing.assert_allclose(results[1].replay(add_values, 0, 3)["x"], expected[0, 3], 1e-6)
        assert jax.sharding.get_mesh() == mesh
        model = build_condition(np.asarray)["model"]
        with pytest.raises(ValueError, match="Pass it as a design value"):
            jt.simulate(lambda key: add_values(key, sharded["offset"], model), **options)
    for result in results:
        np.testing.assert_allclose(result["x"], expected, rtol=1e-6)
