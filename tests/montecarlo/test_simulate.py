"""`simulate`: keys, designs, summaries and argument validation."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxtensor as jt
from jaxtensor.montecarlo import build_design, hardware, replicate_key
from jaxtensor.montecarlo.summary_statistics import summarize_sample
from tests.support.device_study import check_mesh_settings

DESIGN = [{"size": 4, "shift": 0.0}, {"size": 6, "shift": 1.5}, {"size": 4, "shift": -1.0}]


def replicate(key, size, shift):
    draws = jax.random.normal(key, (size,)) + shift
    return {"mean": draws.mean(), "positive": draws[:2] > 0, "key": jax.random.key_data(key)}


@pytest.fixture(scope="module")
def result():
    return jt.simulate(replicate, DESIGN, n_replicates=101, seed=7)


def test_replicate_keys_are_unique(result):
    assert result["positive"].shape == (3, 101, 2)
    assert len(np.unique(result["key"].reshape(-1, 2), axis=0)) == 303
    other = jt.simulate(replicate, DESIGN[0], n_replicates=101, seed=8)
    assert not np.isin(other["key"], result["key"]).any()


@pytest.mark.parametrize(
    "chunk_size", [7, *(pytest.param(size, marks=pytest.mark.extended) for size in (1, 1000))]
)
def test_results_are_independent_of_chunk_size_count_and_other_conditions(result, chunk_size):
    design = [{"size": 5, "shift": 0.0}, {"shift": 1.5, "size": 6}]
    other = jt.simulate(replicate, design, n_replicates=130, seed=7, chunk_size=chunk_size)
    np.testing.assert_array_equal(other["key"][1, :101], result["key"][1])
    np.testing.assert_allclose(other["mean"][1, :101], result["mean"][1], atol=1e-6)


def test_any_replicate_can_be_replayed(result):
    replayed = result.replay(replicate, condition=2, index=57)
    np.testing.assert_array_equal(replayed["key"], result["key"][2, 57])
    np.testing.assert_allclose(replayed["mean"], result["mean"][2, 57], atol=1e-6)


def test_keys_depend_on_values_not_types():
    def get_key_data(**condition):
        return jax.random.key_data(replicate_key(0, condition, 3)).tolist()

    assert get_key_data(a=2, b=(1, 0.5)) == get_key_data(b=np.array([1.0, 0.5]), a=np.float32(2))
    assert get_key_data(a=2) not in (
        get_key_data(a="2"),
        get_key_data(b=2),
        get_key_data(a=2.0000001),
        get_key_data(a=[2]),
    )


def test_conditions_that_differ_in_floats_share_a_trace(result):
    traced = []

    def record_trace(key, size, shift):
        traced.append(size)
        return replicate(key, size, shift)

    jt.simulate(record_trace, DESIGN, n_replicates=101, seed=0)
    assert traced == [4, 6]


def test_common_random_numbers_give_all_conditions_the_same_keys(tmp_path):
    jt.simulate(
        replicate, DESIGN[::2], n_replicates=101, seed=7, common_random_numbers=True, out=tmp_path
    )
    result = jt.montecarlo.load(tmp_path)
    assert len(np.unique(result["key"].reshape(-1, 2), axis=0)) == 101
    np.testing.assert_allclose(result["mean"][0] - result["mean"][1], 1, atol=1e-6)
    np.testing.assert_array_equal(result.replay(replicate, 1, 57)["key"], result["key"][0, 57])


def test_build_design_lists_every_combination_with_its_types():
    design = build_design(size=range(2, 4), shape=[(1, 2)], shift=[0.0, 1.5])
    assert repr(design) == repr(
        [{"size": size, "shape": (1, 2), "shift": shift} for size in (2, 3) for shift in (0.0, 1.5)]
    )
    assert isinstance(build_design(size=jnp.array([2, 3]))[0]["size"], np.integer)


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        ("svd", TypeError, r"init=\['svd'\]"),
        (3, TypeError, "list of levels"),
        ([], ValueError, "at least one level"),
        ([1, 1], ValueError, "conditions 0 and 1"),
    ],
)
def test_build_design_rejects_invalid_levels(levels, error, message):
    with pytest.raises(error, match=message):
        build_design(init=levels)


def test_seed_accepts_prng_key(result):
    other = jt.simulate(replicate, DESIGN[0], n_replicates=101, seed=jax.random.key(7))
    np.testing.assert_array_equal(other["key"][0], result["key"][0])


@pytest.mark.parametrize("implementation", ["rbg", "philox2x32"])
def test_draws_are_independent_of_default_prng_implementation(result, implementation):
    if implementation == "philox2x32" and jax.__version_info__ < (0, 12):
        pytest.skip("this version of JAX may lack Philox")
    with jax.default_prng_impl(implementation), jax.numpy_rank_promotion("raise"):
        other = jt.simulate(replicate, DESIGN[0], n_replicates=101, seed=7)
        keys = [replicate_key(jax.random.key(seed), {}, 0) for seed in (1, 2)]
    np.testing.assert_array_equal(other["key"][0], result["key"][0])
    assert keys[0] != keys[1]


def test_meshes_and_committed_design_values_are_accepted():
    check_mesh_settings()


@pytest.mark.parametrize(
    "draw",
    [np.random.normal, np.random.default_rng(0).normal, lambda: 17 * (random.random() < 2)],
    ids=["global", "generator", "equal-draws"],
)
def test_unseeded_host_draws_raise(draw):
    with pytest.raises(ValueError, match="all replicates would share one draw"):
        jt.simulate(add_random_output(lambda: {"x": draw()}), n_replicates=2, seed=0)


def test_seeded_host_draws_are_accepted():
    def draw_fixed_value():
        return {"x": np.random.default_rng(3).integers(1000)}

    result = jt.simulate(add_random_output(draw_fixed_value), n_replicates=2, seed=0)
    np.testing.assert_array_equal(result["x"], draw_fixed_value()["x"])


def add_random_output(function):
    return lambda key, **condition: function(**condition) | {"u": jax.random.uniform(key)}


def test_conditions_that_differ_inside_a_static_array_get_separate_traces():
    design = [{"pair": (np.where(np.arange(2000) == 900, k, 0), "label")} for k in (1, 2)]
    result = jt.simulate(
        add_random_output(lambda pair: {"x": pair[0][900]}), design, n_replicates=1, seed=0
    )
    assert result["x"].tolist() == [[1], [2]]


def test_x64_setting_propagates_to_worker_threads(float64):
    design = {"shift": 0.1, "offsets": np.array([1e-12])}
    result = jt.simulate(
        add_random_output(lambda shift, offsets: {"x": shift + offsets[0]}),
        design,
        n_replicates=4,
        seed=0,
    )
    np.testing.assert_array_equal(result["x"], 0.1 + 1e-12)


def test_summary_reports_monte_carlo_errors(result):
    rows = result.summary(0.9).query("shift == 1.5").set_index("output")
    sample = result["mean"][1].astype(float)
    interval = stats.t.interval(0.9, 100, sample.mean(), stats.sem(sample))
    actual = rows.loc["mean", ["mean", "mc_error", "low", "high"]].astype(float)
    np.testing.assert_allclose(actual, [sample.mean(), stats.sem(sample), *interval])
    assert rows.loc["positive[1]", "mean"] == result["positive"][1, :, 1].mean()


@given(st.integers(1, 5000), st.floats(0, 1), st.floats(0.5, 0.999))
def test_proportions_use_wilson_intervals(n, proportion, level):
    successes = round(n * proportion)
    row = summarize_sample(np.arange(n) < successes, level)
    expected = stats.binomtest(successes, n).proportion_ci(level, "wilson")
    np.testing.assert_allclose([row["low"], row["high"]], expected, atol=1e-12)


def test_failures_are_counted_and_kept():
    def replicate_with_failures(key):
        draw = jax.random.uniform(key)
        root = jnp.sqrt(draw - 0.2)
        return {"draw": draw, "root": root, "failed": draw > 0.9, "high": draw > 0.5}

    result = jt.simulate(replicate_with_failures, n_replicates=500, seed=0)
    draws = result["draw"][0]
    np.testing.assert_array_equal(result.failed[0], (draws < 0.2) | (draws > 0.9))
    rows = result.summary().set_index("output")
    assert (rows["n_failed"] == result.failed.sum()).all()
    assert rows.loc[["draw", "root"], "n"].tolist() == [500, np.sum(draws >= 0.2)]
    filtered = result.summary(where="high").set_index("output")
    np.testing.assert_allclose(filtered.loc["draw", "mean"], draws[draws > 0.5].mean(), rtol=1e-6)


def test_frame_and_dataset_contain_every_value(result):
    frame, dataset = result.to_frame(), result.to_xarray()
    row = frame.query("size == 6 and replicate == 9").iloc[0]
    assert (row["mean"], row["positive[1]"]) == (result["mean"][1, 9], result["positive"][1, 9, 1])
    assert dataset.coords["shift"].values.tolist() == [0, 1.5, -1]
    np.testing.assert_array_equal(dataset["positive"], result["positive"])


def test_design_name_never_overwrites_a_column():
    design = {"n": 3, "sigma": 2.0, "shape": (4, 5)}
    result = jt.simulate(
        add_random_output(lambda **c: {"sigma": c["sigma"] + 1}), design, n_replicates=5, seed=0
    )
    assert result.summary().loc[0, ["n_", "n", "shape"]].tolist() == [3, 5, (4, 5)]
    assert result.to_frame().loc[0, ["sigma_", "sigma"]].tolist() == [2, 3]
    assert result.to_xarray()["sigma_"] == 2


def test_progress_bar_counts_replicates(capsys):
    jt.simulate(replicate, DESIGN, n_replicates=101, seed=0, progress=True)
    assert "303/303" in capsys.readouterr().err


def test_oversized_replicate_raises_before_computation():
    def fit_dense(key, size):
        truth = jt.random.tucker(key, (size,) * 3, 1, 1.0)
        return {"rss": jt.hooi(jt.random.observe(key, truth), 1).rss}

    with pytest.raises(ValueError, match=r"100000} needs at least 4,000,000.0 GB.*lazy_fit"):
        jt.simulate(fit_dense, [{"size": 5}, {"size": 100_000}], n_replicates=10**7, seed=0)


def test_host_memory_respects_cgroup_limit(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for group, limit in ("job", "5000\n"), ("job/step", "max\n"):
        (tmp_path / group / "memory.max").write_text(limit)
        (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3900\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    assert hardware.get_host_memory() == 4000


@pytest.mark.parametrize(
    ("function", "design", "options", "error", "message"),
    [
        (replicate, [], {}, TypeError, "non-empty list of dicts"),
        (replicate, [1, 2], {}, TypeError, "list of dicts"),
        (replicate, DESIGN[:1] * 2, {}, ValueError, "conditions 0 and 1"),
        (replicate, [{"size": len}], {}, TypeError, "by name"),
        (replicate, DESIGN, {"n_replicates": 0}, ValueError, "n_replicates must"),
        (replicate, DESIGN, {"n_replicates": 2**40}, ValueError, "the limit is"),
        (replicate, DESIGN, {"seed": -1}, ValueError, "seed must"),
        (replicate, DESIGN, {"chunk_size": 0}, ValueError, "chunk_size must"),
        (replicate, DESIGN, {"on_mismatch": "ignore"}, ValueError, "on_mismatch must"),
        (replicate, DESIGN, {"common_random_numbers": "no"}, TypeError, "must be a bool"),
        (replicate, DESIGN, {"devices": [0]}, ValueError, "devices must"),
        (lambda key: 1.0, None, {}, TypeError, "dict of arrays"),
        (lambda key: {"x": "text"}, None, {}, TypeError, "output 'x'"),
        (lambda key, n: {"x": jnp.ones(n)}, [{"n": 1}, {"n": 2}], {}, ValueError, "same names"),
        (lambda key: {"x": jnp.ones(10**6)}, None, {"n_replicates": 10**9}, ValueError, "outputs"),
    ],
)
def test_simulate_rejects_invalid_arguments(function, design, options, error, message):
    with pytest.raises(error, match=message):
        jt.simulate(function, design, **{"n_replicates": 2, "seed": 0} | options)


def sample_flag(key, **condition):
    return {"covers": jax.random.uniform(key) < 0.9}


@pytest.mark.parametrize("draws_unused_value", [False, True])
def test_replicate_that_ignores_its_key_raises(draws_unused_value, tmp_path):
    def replicate(key, shift):
        if draws_unused_value:
            jax.random.normal(key)
        return {"x": shift + np.random.default_rng(0).normal()}

    with pytest.raises(ValueError, match=r"depends on its key.*np\.random"):
        jt.simulate(replicate, {"shift": 1.0}, n_replicates=5, seed=0, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_design_can_mix_deterministic_and_random_conditions():
    def replicate(key, noisy):
        return {"x": jax.random.normal(key) if noisy else 0.0}

    result = jt.simulate(replicate, [{"noisy": False}, {"noisy": True}], n_replicates=5, seed=0)
    assert (result["x"].std(axis=1) > 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([1, 2**33 + 5]), "int32"),
        (np.array([2**32], np.uint64), "uint32"),
        (1e60, "float32"),
        (np.array([1e-60]), "float32"),
    ],
)
def test_design_value_outside_dtype_range_raises(value, dtype):
    with pytest.raises(ValueError, match=f"'value' holds .* does not fit in {dtype}"):
        jt.simulate(sample_flag, {"value": value}, n_replicates=2, seed=0)


def test_design_values_may_round_or_be_non_finite():
    design = {"values": np.array([0.1, 0, np.inf, np.nan]), "counts": np.array([2**31 - 1])}
    assert jt.simulate(sample_flag, design, n_replicates=2, seed=0).n_replicates == 2


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_key_dependence_is_detected_with_captured_arrays(convert):
    arrays = [convert(np.arange(5.0 + k)) for k in range(3)]

    def replicate(key, is_random, shift):
        total = sum(jnp.sum(jnp.sin(array * shift)) for array in arrays)
        return {"x": total + jax.random.normal(key) if is_random else total}

    options = {"n_replicates": 4, "seed": 0}
    assert jt.simulate(replicate, {"is_random": True, "shift": 1.0}, **options)["x"].std() > 0
    with pytest.raises(ValueError, match="depends on its key"):
        jt.simulate(replicate, {"is_random": False, "shift": 1.0}, **options)
