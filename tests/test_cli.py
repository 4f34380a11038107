"""The `jaxtensor study` command."""

import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import jaxtensor as jt
from jaxtensor import cli
from jaxtensor.cli import main
from jaxtensor.montecarlo.storage.writer import Writer
from jaxtensor.studies import STUDIES, run, spiked_weights


@pytest.fixture(autouse=True)
def disable_persistent_cache(monkeypatch):
    """The command changes JAX's global settings, which would outlive the test."""
    monkeypatch.setattr(cli, "_configure_compilation_cache", lambda is_enabled: None)


@pytest.mark.integration
def test_study_prints_table_and_saves_matching_files(tmp_path, capsys):
    arguments = ["--size", "20", "--replicates", "400", "--seed", "3", "--out", str(tmp_path / "a")]
    assert main(["study", "tucker-pca", *arguments]) == 0
    stem = tmp_path / "a" / "tucker-pca-p20-n400-seed3"
    table = stem.with_suffix(".txt").read_text()
    output = capsys.readouterr().out
    assert table in output
    assert f" s on {jax.devices()[0].device_kind}." in output
    assert matplotlib.image.imread(stem.with_suffix(".png")).std() > 0.05

    replicates = pd.read_csv(stem.with_suffix(".csv")).query("exponent == 0.85")
    claims = replicates.query("claim")
    row = next(line for line in table.splitlines() if line.strip().startswith("0.85")).split()
    assert len(claims) < len(replicates) == 400
    assert row[4] == f"{100 * replicates['plug_in_covers'].mean():.1f}"
    assert row[7] == f"{100 * claims['calibrated_covers'].mean():.1f}"
    assert row[10] == f"{1 - len(claims) / 400:.1%}"


@pytest.fixture
def toy_study(monkeypatch, tmp_path):
    def replicate(key, size, lazy=False):
        return {"draw": jax.random.uniform(key) + lazy}

    study = types.SimpleNamespace(
        replicate=replicate,
        design=lambda size: [{"size": size}],
        report=repr,
        draw=lambda result, figure: None,
        DEFAULT_SIZE=5,
    )
    monkeypatch.setitem(STUDIES, "toy", study)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "toy"


@pytest.mark.usefixtures("compiled_route")
def test_interrupted_study_prints_resume_command_and_resumes(toy_study, monkeypatch, capsys):
    def interrupt(writer, spans, add=Writer.add):
        add(writer, spans)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "add", interrupt)
        assert main(["study", "toy", "--replicates", "5000"]) == 130
    assert "run it again:\n  jaxtensor study toy --replicates 5000" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"holds [1-9]"):
        jt.montecarlo.load(toy_study / "toy-p5-seed0")
    assert main(["study", "toy", "--replicates", "6000"]) == 0
    saved = pd.read_csv(toy_study / "toy-p5-n6000-seed0.csv", dtype=np.float32)["draw"]
    np.testing.assert_array_equal(saved, jt.montecarlo.load(toy_study / "toy-p5-seed0")["draw"][0])


def test_edited_study_starts_a_new_directory(toy_study, capsys):
    assert main(["study", "toy", "--replicates=9"]) == 0
    STUDIES["toy"].replicate = lambda key, size: {"draw": jax.random.uniform(key) + 5}
    for count in 9, 12:
        assert main(["study", "toy", f"--replicates={count}"]) == 0
    assert "toy-p5-seed0: it was stored by other code" in capsys.readouterr().err
    assert jt.montecarlo.load(toy_study / "toy-p5-seed0")["draw"].max() < 1
    assert jt.montecarlo.load(toy_study / "toy-p5-seed0-v2").n_replicates == 12
    assert pd.read_csv(toy_study / "toy-p5-n9-seed0.csv")["draw"].max() < 1
    assert pd.read_csv(toy_study / "toy-p5-n9-seed0-v2.csv")["draw"].min() >= 5


@pytest.mark.integration
@pytest.mark.skipif(sys.platform == "win32", reason="the cache directory ignores HOME")
def test_persistent_cache_is_silent_and_used_only_where_it_is_sound(tmp_path):
    def run_command(*arguments):
        script = """
import sys
import jax
import jaxtensor as jt
from jaxtensor import cli
from jaxtensor.core.executables import select_route

cli._configure_compilation_cache("--no-cache" not in sys.argv)
with select_route("compiled"):
    jt.simulate(lambda key: {"x": jax.random.normal(key)}, n_replicates=9, seed=len(sys.argv))
"""
        command = [sys.executable, "-c", script, *arguments]
        settings = {"env": environment, "cwd": Path(__file__).parents[1], "check": True}
        errors = subprocess.run(command, stderr=subprocess.PIPE, text=True, **settings).stderr
        assert not errors or jax.default_backend() != "cpu"
        return sorted(tmp_path.glob("home/**/jaxtensor/*run_steps*"))

    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["HOME"] = str(tmp_path / "home")
    is_sound = jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 11, 2)
    if is_sound:
        assert not run_command("--no-cache")
    entries = run_command()
    assert len(entries) == is_sound and run_command("another seed") == entries


def test_cache_pruning_deletes_the_oldest_entries(tmp_path, monkeypatch):
    for age, name in enumerate(["c-cache", "a-cache", "b-cache", "notes.txt"]):
        (tmp_path / name).write_bytes(b"1234")
        os.utime(tmp_path / name, (0, 1000 - age))
    monkeypatch.setattr(cli, "_MAX_CACHE_BYTES", 9)
    cli._prune_cache(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes.txt"]


@pytest.mark.integration
def test_spike_replicates_without_a_claim_are_not_failures():
    setting = {"size": 12, "weights": np.array([1.0, 0.5]), "correlation": 0.7}
    result = jt.simulate(spiked_weights.replicate, setting, n_replicates=16, seed=0)
    assert np.mean(~result["claim"] & ~result.failed) > 0.5
    np.testing.assert_array_equal(result.failed, result["failed"])


def test_lazy_outputs_use_distinct_filenames(toy_study):
    assert main(["study", "toy", "--replicates=9"]) == 0
    assert main(["study", "toy", "--replicates=9", "--lazy"]) == 0
    assert (pd.read_csv(toy_study / "toy-p5-n9-seed0.csv")["draw"] < 1).all()
    assert (pd.read_csv(toy_study / "toy-lazy-p5-n9-seed0.csv")["draw"] >= 1).all()
    assert jt.montecarlo.load(toy_study / "toy-lazy-p5-seed0").design == [{"size": 5, "lazy": True}]


def test_unsupported_lazy_option_exits_with_error(tmp_path, capsys):
    assert main(["study", "spiked-spectrum", "--lazy", f"--out={tmp_path}"]) == 1
    assert "no lazy form" in capsys.readouterr().err


@pytest.mark.integration
def test_study_without_claims_prints_report(tmp_path, capsys):
    assert main(["study", "tucker-pca", "--size=4", "--replicates=3", f"--out={tmp_path}"]) == 0
    assert "100.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        pytest.param("spiked-spectrum", "0.996      0.937", marks=pytest.mark.extended),
        pytest.param("spiked-alignments", "saddle", marks=pytest.mark.extended),
        pytest.param("spiked-weights", "corrected bias", marks=pytest.mark.extended),
        pytest.param("spiked-phase", "2.061         1.541", marks=pytest.mark.extended),
    ],
)
def test_spiked_studies_report_theory_and_simulation(study, expected, tmp_path, capsys):
    assert main(["study", study, "--size=12", "--replicates=4", f"--out={tmp_path}"]) == 0
    assert expected in capsys.readouterr().out
    assert matplotlib.image.imread(next(tmp_path.glob("*.png"))).std() > 0.05


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        pytest.param("fourth-order", "Theorem 6 (plug-in)", marks=pytest.mark.integration),
        pytest.param("entry-coverage", "interval (5.5)", marks=pytest.mark.extended),
        pytest.param("limits", "calibrated entry", marks=pytest.mark.extended),
        pytest.param("orthogonal-cp", "Theorem 6 (true)", marks=pytest.mark.extended),
        pytest.param("entry-normality", "interval (5.4)", marks=pytest.mark.extended),
        pytest.param("tucker-pca", "Theorem 1 (true)", marks=pytest.mark.extended),
        pytest.param("spiked-weights", "corrected bias", marks=pytest.mark.extended),
    ],
)
def test_lazy_study_reports_its_initialization(study, expected, tmp_path, capsys):
    arguments = ["--lazy", "--size=12", "--replicates=8", f"--out={tmp_path}"]
    assert main(["study", study, *arguments]) == 0
    printed = capsys.readouterr().out
    assert expected in printed
    assert "each fit starts at the truth" in printed
    assert matplotlib.image.imread(next(tmp_path.glob("*.png"))).std() > 0.05


def test_unknown_study_error_lists_valid_names():
    with pytest.raises(ValueError, match=r"'tucker-pca' or .* not 'tucker'"):
        run("tucker", 10, 1, 0)


def test_git_ignores_the_default_directory_of_every_study():
    lines = (Path(__file__).parents[1] / ".gitignore").read_text().splitlines()
    assert {f"/{name}/" for name in STUDIES} <= set(lines)


def test_list_option_prints_study_names(capsys):
    assert main(["study", "--list"]) == 0
    assert capsys.readouterr().out.startswith("tucker-pca         Tucker tensor PCA")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "2"], "size must be an integer of at least 4"),
        pytest.param(["--size", "1000000"], "GB free", marks=pytest.mark.extended),
        (["--replicates", "0"], "n_replicates must"),
        (["--out", "file/results"], "not a writable directory"),
    ],
)
def test_invalid_arguments_exit_without_creating_files(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["study", "tucker-pca", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
