"""When a plain call or a study is evaluated with NumPy, and when it is compiled."""

import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxtensor as jt
from jaxtensor.core import executables
from jaxtensor.core.executables import jit, select_route
from jaxtensor.core.interpreter import program

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="accelerators always compile"
)
VALUES = np.arange(6, dtype=np.float32)


@pytest.fixture(autouse=True)
def automatic_route():
    with select_route("automatic"):
        yield


@pytest.fixture
def compilations():
    """A list with an item for each compilation by XLA."""
    events = []

    def record(name, duration, **_):
        if name.endswith("backend_compile_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield events
    jax.monitoring.unregister_event_duration_listener(record)


def create_polynomial():
    return jit(lambda x: (x * x + 1) * x)


def test_first_calls_compile_nothing_and_repeated_calls_compile_once(compilations):
    function, counts = create_polynomial(), []
    for _ in range(300):
        np.testing.assert_array_equal(function(VALUES), VALUES**3 + VALUES)
        counts.append(len(compilations))
    assert counts[:5] == [0] * 5 and counts[-100:] == [1] * 100


def test_switch_happens_at_the_same_call_in_every_run(compilations):
    def count_evaluated_calls():
        function, first = create_polynomial(), len(compilations)
        return next(k for k in range(300) if function(VALUES).size and compilations[first:])

    assert count_evaluated_calls() == count_evaluated_calls()


@pytest.mark.parametrize(
    "call",
    [
        lambda f: jax.jit(f)(VALUES),
        lambda f: jax.jit(lambda: f(VALUES))(),
        lambda f: jax.vmap(f)(VALUES),
        lambda f: jax.jvp(f, (VALUES,), (VALUES,))[0],
        lambda f: jax.debug_nans(True)(f)(VALUES),
        lambda f: f(VALUES.astype(jnp.bfloat16)),
    ],
    ids=["jit", "jit of a constant", "vmap", "jvp", "debug_nans", "bfloat16"],
)
def test_transformations_and_other_settings_are_left_to_jax(call):
    with mock.patch.object(program.Program, "evaluate", side_effect=AssertionError):
        np.testing.assert_array_equal(call(create_polynomial()), VALUES**3 + VALUES)


def test_results_are_independent_jax_arrays_of_the_traced_types():
    # JAX can adopt a buffer that is aligned to 64 bytes without copying it.
    buffer = np.zeros(2100, np.float32)
    values = buffer[-buffer.ctypes.data % 64 // 4 :][:2000]

    def function(x, key, number):
        return x, x.reshape(2, -1), jax.random.split(key), 2 * number, jnp.full(3, number)

    arguments = values, jax.random.key(1), 1.5
    results, expected = jit(function)(*arguments), jax.eval_shape(function, *arguments)
    values[:] = 1
    assert all(isinstance(result, jax.Array) for result in results)
    assert [*map(jax.typeof, results)] == [*map(jax.typeof, expected)]
    assert not np.any(results[0]) and not np.any(results[1])
    assert (results[2] == jax.random.split(arguments[1])).all()


def test_changed_setting_takes_effect():
    function, key = jit(lambda key: jax.random.bits(key, (3,))), jax.random.key(0)
    for is_partitionable in True, False:
        with jax.threefry_partitionable(is_partitionable):
            np.testing.assert_array_equal(function(key), jax.random.bits(key, (3,)))


def test_slow_loop_is_compiled_alone_and_only_once(compilations):
    @jit
    def function(x, count):
        total = lax.fori_loop(0, count, lambda _, total: total + x, 2 * x)
        return total + x, x

    assert function(VALUES, 10)[0].tolist() == (13 * VALUES).tolist() and not compilations
    assert function(VALUES, 10**6)[0].tolist() == ((10**6 + 3) * VALUES).tolist()
    assert len(compilations) == 1
    for _ in range(300):
        results = function(VALUES, 10)
    np.testing.assert_array_equal(results, [13 * VALUES, VALUES])
    # The code before the loop, and the code after it.
    assert len(compilations) == 3


def test_slow_loop_in_float64_keeps_its_type():
    @jit
    def function(x):
        with jax.enable_x64(True):
            step = x.astype(jnp.float64)
            total = lax.fori_loop(0, x.astype(jnp.int32) * 10**6, lambda _, s: s + step / 10, step)
            return (total - 100_000).astype(jnp.float32)

    for _ in range(300):
        np.testing.assert_allclose(function(np.float32(1)), 1, rtol=1e-5)


def test_large_intermediate_values_are_compiled(compilations, monkeypatch):
    monkeypatch.setattr(program, "MAX_PEAK_BYTES", 2**18)
    function = jit(lambda x: jnp.sum(x[:, None] * x))
    assert function(np.ones(100, np.float32)).item() == 100**2 and not compilations
    assert function(np.ones(300, np.float32)).item() == 300**2 and compilations


def test_values_are_released_after_their_last_use():
    def function(x):
        for _ in range(30):
            x = x + 1
        return x

    values = np.zeros(10**5, np.float32)
    evaluator = program.Evaluator(jax.make_jaxpr(function)(values))
    tracemalloc.start()
    (result,) = evaluator.run([values])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result[0] == 30 and peak_bytes < 3 * values.nbytes
    assert evaluator.size.peak_bytes == 2 * values.nbytes


def test_least_recently_used_signature_is_evicted(monkeypatch):
    executables.release_executables()
    monkeypatch.setattr(executables, "MAX_CACHED_OPERATIONS", 3)
    monkeypatch.setattr(executables, "_RETAINED_FRACTION", 1)
    sizes = []
    function = jit(lambda x: sizes.append(x.size) or x)
    for size in 1, 2, 3, 1, 4, 1, 3, 2:
        function(VALUES[:size])
    assert sizes == [1, 2, 3, 4, 2]


def count_halvings(key, limit):
    draw = jax.random.uniform(key)
    count = lax.while_loop(lambda count: count < limit, lambda count: count + 1, 0.0)
    return {"value": draw + count}


def test_short_study_is_evaluated_and_a_long_one_is_compiled(compilations):
    executables.release_executables()
    short = jt.simulate(count_halvings, {"limit": 3.0}, n_replicates=50, seed=0)
    assert not compilations
    long = jt.simulate(count_halvings, {"limit": 3.0}, n_replicates=3 * 10**6, seed=0)
    assert len(compilations) == 1
    np.testing.assert_allclose(short["value"], long["value"][:, :50], rtol=1e-6)


def test_study_that_proves_slow_continues_compiled(compilations):
    executables.release_executables()
    result = jt.simulate(count_halvings, [{"limit": 0.0}, {"limit": 1e6}], n_replicates=5, seed=0)
    assert len(compilations) == 1
    np.testing.assert_allclose(result["value"] - [[0], [1e6]], 0.5, atol=0.5)
