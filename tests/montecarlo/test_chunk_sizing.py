"""Chunk sizes on a mocked accelerator, and recovery from out-of-memory errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.montecarlo import hardware
from jaxtensor.montecarlo.program import Program

FREE_BYTES = 50_000_000
DESIGN_MATRIX = np.ones((100, 5000), np.float32)
pytestmark = pytest.mark.usefixtures("compiled_route")


def sample_mean(key):
    return {"mean": jnp.mean(jax.random.normal(key, (10,)))}


def keep_many_arrays(key):
    """Keep many arrays live, so that peak memory far exceeds the largest array."""
    draws = jax.random.uniform(key, (500,))
    arrays = [jnp.sort(jnp.sin(draws * k)) for k in range(24)]
    total = sum(array[3] for array in arrays)
    return {"value": sum(jnp.sort(array * total)[5] for array in arrays)}


def share_a_constant(key):
    """Read a large array that the whole chunk shares."""
    return {"value": jnp.sum(jnp.tanh(DESIGN_MATRIX @ jax.random.normal(key, (5000,))))}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "is_cpu", lambda devices: False)
    monkeypatch.setattr(hardware, "get_device_memory", lambda devices: FREE_BYTES)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("replicate", "grows"), [(keep_many_arrays, False), (share_a_constant, True)]
)
def test_chunk_size_follows_the_compiled_memory(replicate, grows, accelerator):
    program = Program(replicate, {}, 10**4, None, jax.devices()[:1])
    estimate = program.chunk_size
    program.compile()
    assert program.call_bytes < 0.5 * FREE_BYTES
    if grows:
        # Memory that the chunk shares counts against each replicate, so growth is conservative.
        assert program.chunk_size >= 4 * estimate
    else:
        assert program.chunk_size < estimate / 2
        assert program.call_bytes > 0.2 * FREE_BYTES


def test_accelerator_uses_two_workers_and_the_given_chunk_size(accelerator):
    program = Program(sample_mean, {}, 10**7, 17, jax.devices()[:1])
    program.compile()
    assert (program.chunk_size, program.n_workers) == (17, 2)


def test_missing_memory_analysis_is_accepted(accelerator, monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda compiled: None)
    assert jt.simulate(sample_mean, n_replicates=30, seed=0).n_replicates == 30


@pytest.fixture
def limit_chunk_size(monkeypatch):
    def set_limit(limit, message="RESOURCE_EXHAUSTED: cuSOLVER workspace"):
        call = jax.stages.Compiled.__call__

        def call_within_limit(compiled, *arguments):
            if compiled.out_info["mean"].shape[1] > limit:
                raise jax.errors.JaxRuntimeError(message)
            return call(compiled, *arguments)

        monkeypatch.setattr(jax.stages.Compiled, "__call__", call_within_limit)

    return set_limit


@pytest.mark.integration
@pytest.mark.parametrize("x64", [pytest.param(False, marks=pytest.mark.extended), True])
def test_exhausted_memory_halves_the_chunk_and_keeps_the_results(limit_chunk_size, x64):
    with jax.enable_x64(x64):
        expected = jt.simulate(sample_mean, n_replicates=333, seed=0)
        limit_chunk_size(13)
        actual = jt.simulate(sample_mean, n_replicates=333, seed=0, chunk_size=50)
    np.testing.assert_allclose(actual["mean"], expected["mean"], atol=1e-14 if x64 else 1e-6)


def test_out_of_memory_under_another_status_halves_the_chunk(limit_chunk_size):
    limit_chunk_size(2, "INTERNAL: autotuning failed: Out of memory while trying to allocate 2GiB")
    assert jt.simulate(sample_mean, n_replicates=8, seed=0, chunk_size=4).n_replicates == 8


@pytest.mark.parametrize("message", ["RESOURCE_EXHAUSTED: at any size", "INTERNAL: another fault"])
def test_unrecoverable_device_errors_propagate(limit_chunk_size, message):
    limit_chunk_size(0, message)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jt.simulate(sample_mean, n_replicates=8, seed=0, chunk_size=4)


def test_result_records_device_kind():
    device = jax.devices()[0]
    assert (
        jt.simulate(sample_mean, n_replicates=2, seed=0, devices=[device]).device
        == device.device_kind
    )
    assert hardware.describe_devices([device] * 2) == f"2 x {device.device_kind}"
