"""Stored studies resume after interruption or corruption, and reject a mismatching study."""

import errno
import fcntl
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.montecarlo import load, run, schedule
from jaxtensor.montecarlo.program import Program
from jaxtensor.montecarlo.storage import directory, writer
from jaxtensor.montecarlo.storage.manifest import decode_value, encode_value
from jaxtensor.montecarlo.table import Span, Table, read_chunk
from tests.support.stored_study import DESIGN, WEIGHTS, replicate, run_study

FORMAT_1 = Path(__file__).parents[1] / "support" / "fixtures" / "format-1"


def assert_same_result(result, expected, n_replicates=600):
    assert list(result) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(result[name], expected[name][:, :n_replicates], strict=True)


def read_files(path):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.iterdir()}


@pytest.fixture(scope="module")
def expected():
    return run_study(None, n_replicates=900)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_MIN_CHUNK_BYTES", 4200)
        run_study(path := tmp_path_factory.mktemp("original"))
    return path


@pytest.fixture
def stored_directory(original, tmp_path):
    """A finished study, in four chunks of 300 replicates."""
    return shutil.copytree(original, tmp_path / "study")


@pytest.fixture
def computed_counts(monkeypatch):
    counts, run_program = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *call: counts.append(call[-1]) or run_program(*call))
    return counts


def test_changing_replicate_count_preserves_stored_chunks(
    stored_directory, expected, computed_counts
):
    (stored_directory / "manifest.json").write_text("the user's")
    before = read_files(stored_directory)
    assert_same_result(run_study(stored_directory, n_replicates=10), expected, 10)
    assert_same_result(load(stored_directory), expected)
    assert (read_files(stored_directory), computed_counts) == (before, [])
    assert_same_result(run_study(stored_directory, n_replicates=900, chunk_size=7), expected, 900)
    assert sum(computed_counts) == 2 * 300
    assert_same_result(load(stored_directory), expected, 900)
    del before[directory.MANIFEST]
    assert before.items() <= read_files(stored_directory).items()


def run_in_subprocess(path, setup):
    script = f"""
import os, resource, signal, sys
from jaxtensor.montecarlo import schedule
from jaxtensor.montecarlo.storage import writer
from tests.support.stored_study import run_study
writer._MAX_SAVE_INTERVAL, writer._MIN_CHUNK_BYTES, schedule._SECONDS_PER_CALL = 0, 2000, 0
{setup}
run_study(sys.argv[1], chunk_size=10)
"""
    command = [sys.executable, "-c", script, path]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize(
    "event_count", [120, *(pytest.param(n, marks=pytest.mark.extended) for n in (45, 83, 171))]
)
@pytest.mark.integration
def test_study_resumes_after_sigkill_during_extension(
    tmp_path, expected, computed_counts, event_count
):
    run_study(tmp_path, design=DESIGN[1:])
    # Before or after one of the built-in calls that write a file.
    setup = f"""
countdown = iter(range({event_count}))
def watch(frame, event, argument):
    if frame.f_code is writer.write_atomically.__code__ and next(countdown, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
sys.setprofile(watch)"""
    assert run_in_subprocess(tmp_path, setup).returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match=r"complete conditions \[1\] as `design`"):
        load(tmp_path)
    np.testing.assert_array_equal(
        load(tmp_path, design=DESIGN[1])["key"], expected["key"][1:, :600]
    )
    computed_counts.clear()
    assert_same_result(run_study(tmp_path), expected)
    assert 0 < sum(computed_counts) < 600
    assert not [*tmp_path.glob("*.partial"), *tmp_path.glob("*.damaged")]


@pytest.mark.integration
def test_write_failure_preserves_saved_chunks(tmp_path, expected, computed_counts):
    process = run_in_subprocess(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (2800, 2800))")
    assert "What was saved before is intact" in process.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("*.partial"))
    assert_same_result(run_study(tmp_path), expected)
    assert 0 < sum(computed_counts) < 1200


def test_keyboard_interrupt_saves_completed_replicates(stored_directory, expected, monkeypatch):
    def interrupt(self, spans, add=writer.Writer.add):
        add(self, spans)
        signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.Writer, "add", interrupt)
        run_study(stored_directory, n_replicates=900, chunk_size=10)
    with pytest.raises(ValueError, match=r"unfinished: it holds 1,210 of 1,800.*n_replicates=600"):
        load(stored_directory)
    assert_same_result(load(stored_directory, n_replicates=600), expected)
    assert_same_result(run_study(stored_directory, n_replicates=900), expected, 900)


def test_corrupt_chunks_are_recomputed(stored_directory, expected, computed_counts, caplog):
    truncated, flipped, *_ = sorted(stored_directory.glob("*.npz"))
    os.truncate(truncated, 1000)
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    with pytest.raises(ValueError, match=f"600 of 1,200 .*{flipped.name} damaged"):
        load(stored_directory)
    assert_same_result(run_study(stored_directory), expected)
    assert (sum(computed_counts), caplog.text.count("is damaged")) == (600, 2)
    assert_same_result(load(stored_directory), expected)


def test_replicates_are_recovered_without_manifest(stored_directory, expected, computed_counts):
    os.truncate(stored_directory / directory.MANIFEST, 40)
    with pytest.raises(ValueError, match="Move it away"):
        run_study(stored_directory)
    (stored_directory / directory.MANIFEST).unlink()
    with pytest.raises(FileNotFoundError, match="holds no study"):
        load(stored_directory)
    with pytest.raises(ValueError, match="another seed, design or outputs"):
        run_study(stored_directory, seed=5, on_mismatch="keep")
    assert_same_result(
        run_study(stored_directory, design=DESIGN[::-1], on_mismatch="keep"), load(stored_directory)
    )
    assert_same_result(run_study(stored_directory), expected)
    assert not computed_counts


@pytest.mark.integration
def test_locked_directory_raises(stored_directory, expected, monkeypatch):
    def start_second_run(self, spans, add=writer.Writer.add):
        monkeypatch.setattr(writer.Writer, "add", add)
        with ThreadPoolExecutor(1) as pool, pytest.raises(BlockingIOError, match="in use"):
            pool.submit(run_study, stored_directory, n_replicates=700).result()
        add(self, spans)

    monkeypatch.setattr(directory, "_LEASE_SECONDS", 0.6)
    monkeypatch.setattr(writer.Writer, "add", start_second_run)
    run_study(stored_directory, n_replicates=900)
    assert_same_result(load(stored_directory), expected, 900)


def test_stale_lock_of_another_host_expires_without_flock(stored_directory, expected, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def record_lock(self, spans, add=writer.Writer.add):
        markers.append((stored_directory / directory.LOCK).read_text())
        add(self, spans)

    markers = []
    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(directory, "_LEASE_SECONDS", 0.4)
    monkeypatch.setattr(writer.Writer, "add", record_lock)
    run_study(stored_directory, n_replicates=700)
    assert socket.gethostname() in markers[0]
    (stored_directory / directory.LOCK).write_text(
        markers[0].replace(socket.gethostname(), "another-host")
    )
    assert_same_result(run_study(stored_directory, n_replicates=900), expected, 900)


def test_run_stops_saving_after_another_replaces_the_manifest(stored_directory, monkeypatch):
    def replace_manifest(self, spans, add=writer.Writer.add):
        (stored_directory / directory.MANIFEST).write_text("{}")
        add(self, spans)

    chunks = sorted(stored_directory.glob("*.npz"))
    monkeypatch.setattr(writer.Writer, "add", replace_manifest)
    with pytest.raises(BlockingIOError, match="in use"):
        run_study(stored_directory, n_replicates=900)
    assert sorted(stored_directory.glob("*.npz")) == chunks


def test_added_removed_and_reordered_conditions_reuse_replicates(
    stored_directory, expected, computed_counts
):
    chunks = {
        name: value for name, value in read_files(stored_directory).items() if name.endswith(".npz")
    }
    design = [{"shift": 7.0}, DESIGN[1]]
    result = run_study(stored_directory, design=design)
    assert sum(computed_counts) == 600
    assert_same_result(load(stored_directory), result)
    np.testing.assert_array_equal(result["value"][1], expected["value"][1, :600])
    assert result["value"][0].min() >= 7
    assert load(stored_directory, design="all").design == [*design, DESIGN[0]]
    assert_same_result(load(stored_directory, design=DESIGN), expected)
    np.testing.assert_array_equal(
        run_study(stored_directory, design=DESIGN[::-1])["value"], expected["value"][::-1, :600]
    )
    assert sum(computed_counts) == 600
    assert chunks.items() <= read_files(stored_directory).items()
    with pytest.raises(ValueError, match="holds no condition"):
        load(stored_directory, design={"shift": 9})


def test_removed_condition_keeps_its_fingerprint(stored_directory):
    function = edit_replicate(scale=3.0)
    run_study(stored_directory, function, [{"shift": 7.0}])
    with pytest.raises(ValueError, match="condition 1 whose code"):
        run_study(stored_directory, function, [{"shift": 7.0}, DESIGN[0]])


@settings(max_examples=5)
@given(st.lists(st.tuples(st.permutations(range(3)), st.integers(1, 3), st.integers(1, 9))))
def test_any_sequence_of_designs_computes_each_replicate_once(tmp_path_factory, calls):
    path, counts = tmp_path_factory.mktemp("growth"), np.zeros(3, int)
    design = [{"shift": float(index)} for index in range(3)]
    reference = run_study(None, design=design, n_replicates=9, chunk_size=1)["value"]
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as spy:
        for order, condition_count, n_replicates in calls[:5]:
            indices = order[:condition_count]
            subset = [design[index] for index in indices]
            result = run_study(path, design=subset, n_replicates=n_replicates, chunk_size=1)
            np.testing.assert_array_equal(result["value"], reference[indices, :n_replicates])
            counts[indices] = np.maximum(counts[indices], n_replicates)
    assert sum(call.args[-1] for call in spy.mock_calls) == counts.sum()


def test_small_saves_are_merged_into_one_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_SAVE_INTERVAL", 0)
    monkeypatch.setattr(schedule, "_SECONDS_PER_CALL", 0)
    run_study(
        tmp_path, design=[{"shift": 0.5 + k} for k in range(30)], n_replicates=2, chunk_size=1
    )
    assert len(list(tmp_path.glob("*.npz"))) == 1


def edit_replicate(**constants):
    return lambda key, shift: replicate(key, shift, **constants)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 5}, "its seed is 4, not 5"),
        ({"seed": 5, "on_mismatch": "keep"}, "its seed is 4, not 5"),
        ({"common_random_numbers": True}, "its common_random_numbers is False"),
        ({"design": [{"shift": 0}, {"shift": 1.5}]}, "a value another type"),
        ({"function": lambda key, shift: {"value": jax.random.uniform(key)}}, "its outputs are"),
        ({"function": lambda key, shift: replicate(key, -shift)}, "other code or constants"),
        ({"function": edit_replicate(scale=2.001)}, "other code or constants"),
        ({"function": edit_replicate(scale=-2.0)}, "other code or constants"),
        ({"function": edit_replicate(rare=0.9998)}, "other code or constants"),
        (
            {"function": edit_replicate(weights=np.r_[WEIGHTS[:-1], np.nextafter(WEIGHTS[-1], 3)])},
            "other code or constants",
        ),
    ],
)
def test_mismatching_study_raises_without_modifying_files(stored_directory, changes, message):
    before = read_files(stored_directory)
    with pytest.raises(ValueError, match=message):
        run_study(stored_directory, n_replicates=700, **changes)
    assert read_files(stored_directory) == before


def test_different_dtype_or_newer_format_raises(stored_directory):
    with jax.enable_x64(True), pytest.raises(ValueError, match="another dtype"):
        run_study(stored_directory)
    (stored_directory / directory.MANIFEST).write_text('{"format": 3}')
    before = read_files(stored_directory)
    for call in run_study, load:
        with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
            call(stored_directory)
    assert read_files(stored_directory) == before


def test_renamed_and_reordered_statements_resume(stored_directory, expected, computed_counts):
    def replicate_rewritten(key, shift):
        bits = jax.random.key_data(key)
        mean, uniform = jnp.mean(WEIGHTS), bits[0] / 2.0**32
        flags = {"high": uniform > 0.95, "rare": uniform > 0.9999}
        return flags | {"value": 2.0 * uniform * mean + shift, "key": bits}

    assert_same_result(run_study(stored_directory, replicate_rewritten), expected)
    assert not computed_counts


@pytest.mark.parametrize("cause", ["version", "manifest"])
def test_unverifiable_code_requires_on_mismatch_keep(
    stored_directory, expected, computed_counts, monkeypatch, cause
):
    if cause == "version":
        monkeypatch.setattr(run, "get_versions", lambda: "a later version")
    else:
        (stored_directory / directory.MANIFEST).unlink()
    before = read_files(stored_directory)
    with pytest.raises(ValueError, match=f'{cause}.*on_mismatch="keep".*on_mismatch="recompute"'):
        run_study(stored_directory, edit_replicate(rare=0.9998))
    assert read_files(stored_directory) == before
    assert_same_result(
        run_study(stored_directory, n_replicates=700, on_mismatch="keep"), expected, 700
    )
    assert_same_result(run_study(stored_directory, n_replicates=900), expected, 900)
    assert sum(computed_counts) == 2 * 300


def test_changed_callback_raises_or_is_recomputed(tmp_path):
    def build_replicate(threshold):
        def function(key, shift):
            draw = jax.random.uniform(key)
            clip = functools.partial(np.minimum, np.float32(threshold))
            return {"x": jax.pure_callback(clip, draw, draw, vmap_method="expand_dims")}

        return function

    first = run_study(tmp_path, build_replicate(1.0))
    with pytest.raises(ValueError, match="Python callback"):
        run_study(tmp_path, build_replicate(0.9))
    second = run_study(tmp_path, build_replicate(0.9), on_mismatch="recompute")
    np.testing.assert_array_equal(second["x"], np.minimum(first["x"], np.float32(0.9)))
    assert_same_result(load(tmp_path), second)
    assert_same_result(load(tmp_path / "jaxtensor-archive-1"), first)


def test_recompute_archives_only_a_mismatching_study(stored_directory, expected, computed_counts):
    run_study(stored_directory, on_mismatch="recompute")
    assert not computed_counts
    results = [run_study(stored_directory, seed=seed, on_mismatch="recompute") for seed in (5, 6)]
    assert_same_result(load(stored_directory / "jaxtensor-archive-1"), expected)
    assert_same_result(load(stored_directory / "jaxtensor-archive-2"), results[0])
    assert_same_result(load(stored_directory), results[1])


@pytest.mark.parametrize("method", ["replace", "unlink"])
def test_interrupted_archiving_preserves_replicates(
    stored_directory, expected, monkeypatch, method
):
    def interrupt(path, *arguments, **options):
        if (method == "replace" or path.suffix == ".npz") and next(countdown, None) is None:
            raise KeyboardInterrupt
        return original(path, *arguments, **options)

    countdown, original = iter(range(2)), getattr(Path, method)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, method, interrupt)
        run_study(stored_directory, seed=5, on_mismatch="recompute")
    assert_same_result(
        load(stored_directory if method == "replace" else stored_directory / "jaxtensor-archive-1"),
        expected,
    )


def test_loaded_study_replays_in_stored_precision(tmp_path):
    def function(key, truth, shape):
        noise = jax.random.uniform(key, shape)
        return {"x": truth.to_tensor() + noise, "half": noise[0, 0].astype(jnp.bfloat16)}

    design = {"truth": jt.Tucker(np.ones((1, 1)), [np.full((2, 1), 0.1)] * 2), "shape": (2, 2)}
    with jax.enable_x64(True):
        result = run_study(tmp_path, function, design, n_replicates=3)
    assert_same_result(loaded := load(tmp_path), result)
    np.testing.assert_allclose(loaded.replay(function, 0, 2)["x"], result["x"][0, 2], rtol=1e-14)


def replicate_format_1(key, shape, shift, weights, label):
    words = jax.random.key_data(key)
    return {"key": words, "odd": words[0] % 2 == 1, "x": jnp.full(shape, shift) * weights}


def test_format_1_loads_and_migrates(tmp_path, computed_counts, monkeypatch):
    result = load(FORMAT_1)
    assert repr(result.design[1]) == (
        "{'shape': (2,), 'shift': inf, 'weights': array([ 0.5, -1. ], dtype=float32), "
        "'label': {'n': np.int16(3), 'tags': ['a', None]}}"
    )
    np.testing.assert_array_equal(result["x"][0], [[1, -2]] * 3)
    np.testing.assert_array_equal(
        result.replay(replicate_format_1, 1, 2)["key"], result["key"][1, 2]
    )
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (path / "jaxtensor-study.lock").touch()
    with pytest.raises(ValueError, match="format 1"):
        run_study(path, replicate_format_1, result.design)

    design = [result.design[1], result.design[0] | {"label": "added"}]
    extend = functools.partial(run_study, path, replicate_format_1, design, n_replicates=5)
    for owner, name in (Path, "replace"), (Program, "run"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, mock.Mock(side_effect=KeyboardInterrupt))
            extend(on_mismatch="keep")
        assert_same_result(load(path, design=result.design), result)
    np.testing.assert_array_equal(extend()["key"][0, :3], result["key"][1])
    assert sum(computed_counts) == 2 + 5
    assert_same_result(load(path, design=result.design), result)


def test_format_2_loads():
    result = load(FORMAT_1.with_name("format-2"), design="all")
    assert [condition["label"] for condition in result.design] == ["added", "plain", mock.ANY]
    for index in range(3):
        np.testing.assert_array_equal(
            result.replay(replicate_format_1, index, 2)["key"], result["key"][index, 2]
        )


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
arrays = st.lists(st.floats(width=32)).map(np.float32) | st.integers(0, 9).map(np.uint8)
names = st.sampled_from(["tuple", "dict", "float", "x"])


@given(
    st.recursive(
        leaves | arrays, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(names, x)
    )
)
def test_design_value_serialization_preserves_types(value):
    assert repr(decode_value(json.loads(json.dumps(encode_value(value), allow_nan=False)))) == repr(
        value
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 12), st.integers(1, 6))))
def test_span_serialization_round_trip(spans):
    source, target = (
        Table("id", {"x": ((), np.dtype(int))}, ["a", "b", "c"], 10) for _ in range(2)
    )
    expected_values = np.full((3, 10), -1)
    for condition, first, size in spans:
        rows = 100 * condition + np.arange(first, first + size)
        source.put(Span(condition, first, first + size), {"x": rows})
        expected_values[condition, first : first + size] = rows[: max(10 - first, 0)]
    target.values["x"][:] = 999
    for chunk in source.pack_filled(max_bytes=32):
        target.unpack(read_chunk(chunk))
    for condition, first, stop in target.get_missing_spans():
        target.values["x"][condition, first:stop] = -1
    np.testing.assert_array_equal(target.values["x"], expected_values)
