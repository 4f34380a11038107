"""`simulate` reuses an executable only for an equal program."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.kernels import run_until_converged
from jaxtensor.montecarlo import cache, hardware

OFFSET = 1.0
pytestmark = pytest.mark.usefixtures("compiled_route")


@pytest.fixture
def compile_spy():
    original = jax.stages.Lowered.compile
    with mock.patch.object(jax.stages.Lowered, "compile", autospec=True) as spy:
        spy.side_effect = original
        yield spy


def simulate_value(function):
    """Return the value that a study computes for `function` of a key-dependent zero."""

    def replicate(key):
        return {"x": function(jnp.float32(jax.random.key_data(key)[0] < 0))}

    return jt.simulate(replicate, n_replicates=1, seed=0)["x"].item()


def test_seed_float_condition_and_count_reuse_the_executable(compile_spy):
    def replicate(key, shift):
        return {"x": jax.random.uniform(key) + shift}

    jt.simulate(replicate, {"shift": 1.0}, n_replicates=300, seed=0)
    result = jt.simulate(replicate, {"shift": 5.0}, n_replicates=5001, seed=1)
    assert compile_spy.call_count == 1
    np.testing.assert_allclose(result["x"][0, 5000], result.replay(replicate, 0, 5000)["x"])


def test_changed_global_takes_effect(monkeypatch):
    def add_offset(zero):
        return zero + OFFSET

    assert simulate_value(add_offset) == 1
    monkeypatch.setitem(globals(), "OFFSET", 1 + 2**-23)
    assert simulate_value(add_offset) == 1 + 2**-23


@pytest.mark.parametrize("offset", [0, 1])
def test_array_changed_in_place_takes_effect(offset):
    # JAX can use an array that is aligned to 64 bytes without copying it.
    buffer, size = np.zeros(2100, np.float32), 2000 + offset
    weights = buffer[-buffer.ctypes.data % 64 // 4 + offset :][:size]
    assert simulate_value(lambda zero: jnp.sum(zero + weights)) == 0
    weights[900] = 3
    assert simulate_value(lambda zero: jnp.sum(zero + weights)) == 3
    weights = np.zeros(size, np.float32)
    assert simulate_value(lambda zero: jnp.sum(zero + weights)) == 0


def add_in_callback(zero, value):
    return jax.pure_callback(lambda x: x + value, zero, zero, vmap_method="sequential")


def add_in_batching_rule(zero, value):
    function = jax.custom_batching.custom_vmap(lambda x: x)
    function.def_vmap(lambda size, is_batched, x: (x + value, True))
    return function(zero)


def add_in_stopping_rule(zero, value):
    return run_until_converged(lambda x: x < value, lambda constants, x: x + 1, [], zero)


def add_in_reference(zero, value):
    reference = jax.new_ref(zero)
    reference[...] += value
    return reference[...]


@pytest.mark.parametrize(
    "add", [add_in_callback, add_in_batching_rule, add_in_stopping_rule, add_in_reference]
)
def test_changed_closure_takes_effect(add):
    assert simulate_value(lambda zero: add(zero, 2.0)) == 2
    assert simulate_value(lambda zero: add(zero, 3.0)) == 3


def test_added_print_takes_effect(capsys):
    simulate_value(jnp.cos)
    simulate_value(lambda zero: jax.debug.print("marker {}", zero) or jnp.cos(zero))
    jax.effects_barrier()
    assert "marker" in capsys.readouterr().out


def test_stored_study_with_a_changed_batching_rule_raises(tmp_path):
    def simulate_stored(value, n_replicates):
        def replicate(key):
            return {"x": add_in_batching_rule(jax.random.key_data(key), value)}

        return jt.simulate(replicate, n_replicates=n_replicates, seed=0, out=tmp_path)

    simulate_stored(1, 2)
    assert simulate_stored(1, 3).n_replicates == 3
    with pytest.raises(ValueError, match="on_mismatch"):
        simulate_stored(2, 4)


def test_grown_study_reuses_its_executable(compile_spy):
    def replicate(key):
        return {"x": jax.random.key_data(key) + 7}

    for n_replicates in 100, 1000:
        jt.simulate(replicate, n_replicates=n_replicates, seed=0)
    assert compile_spy.call_count == 1


def test_changed_operation_takes_effect():
    assert simulate_value(jnp.cos) == 1
    assert simulate_value(jnp.sin) == 0


def test_changed_output_name_takes_effect():
    for name in "a", "b":
        result = jt.simulate(
            lambda key, name: {name: jax.random.key_data(key)},
            {"name": name},
            n_replicates=1,
            seed=0,
        )
        assert list(result) == [name]


@pytest.mark.integration
def test_cache_is_bounded_and_cleared_with_jax_caches(compile_spy):
    simulate_value(jnp.exp)
    for index in range(cache.MAX_EXECUTABLES):
        cache._get_cache_entry((index,))
    simulate_value(jnp.exp)
    jax.clear_caches()
    simulate_value(jnp.exp)
    assert compile_spy.call_count == 3


@given(st.integers(0, 10**6), st.integers(1, 10**7))
def test_chunk_size_bounds_the_padding_and_stops_growing(limit, n_replicates):
    size = hardware._select_chunk_size(limit, n_replicates, [None])
    assert 1 <= size <= min(max(limit, 1), 4 * n_replicates)
    if n_replicates >= 4 * limit:
        assert size == hardware._select_chunk_size(limit, 10**9, [None])
