"""A fit's stored form, its explained variance, and ranks by name."""

import dataclasses
import datetime
import functools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from tests.support import regression_reference

RNG = np.random.default_rng(0)
SHAPE, RANKS = (12, 7, 5), {"time": 2, "subject": 3, "gene": 2}
FACTORS = [RNG.normal(size=shape) for shape in zip(SHAPE, (3, 2, 2), strict=True)]
SIGNAL = np.einsum("abc,ia,jb,kc", RNG.normal(size=(3, 2, 2)), *FACTORS)
DATA = xr.DataArray(
    SIGNAL + 0.05 * RNG.normal(size=SHAPE),
    {
        "subject": [f"Zoë {index}" for index in range(12)],
        "time": pd.date_range("2024-01-01", periods=7),
        "gene": np.arange(5),
    },
)
MASK = RNG.random(SHAPE) < 0.8
SYMMETRIC = np.asarray(jt.symmetrize(DATA.values[:5, :5]))
X, Y = regression_reference.sample_problem((4, 3), (2, 2), 60)[:2]
FITS = {
    "hooi": lambda: jt.hooi(DATA, RANKS),
    "masked hooi": lambda: jt.hooi(DATA, RANKS, mask=MASK),
    "hosvd": lambda: jt.hosvd(DATA.values, 2),
    "power iteration": lambda: jt.power_iteration(DATA, 2, tol=0, update="parallel"),
    "no sweep": lambda: jt.orthogonal_cp(DATA, 2, n_iter_max=0),
    "non-negative": lambda: jt.fit_cp(DATA, 2, nonnegative=["time", 2], n_iter_max=1),
    "symmetric": lambda: jt.symmetric_cp(SYMMETRIC, 2, n_iter_max=1),
    "regression": lambda: jt.tucker_regression(X + 1e6, Y, 2, ridge=0.5),
}
FIXTURES = Path(__file__).parents[1] / "support" / "fixtures"
KINDS = ["hooi", *(pytest.param(name, marks=pytest.mark.integration) for name in list(FITS)[1:])]


@functools.cache
def get_fit(kind):
    return FITS[kind]()


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_fit_round_trips_through_netcdf(kind, tmp_path):
    get_fit(kind).to_xarray().to_netcdf(tmp_path / "fit.nc", engine="scipy")
    assert_identical(jt.Fit.from_xarray(xr.load_dataset(tmp_path / "fit.nc")), get_fit(kind))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_explained_variance_ratio_matches_its_definition(kind):
    data = {"masked hooi": DATA.values * MASK, "symmetric": SYMMETRIC}.get(kind, DATA.values)
    fit = get_fit(kind)
    expected = 1 - fit.rss / np.sum(data**2)
    np.testing.assert_allclose(fit.explained_variance_ratio, expected, atol=1e-5)
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), fit)
    np.testing.assert_allclose(batch.explained_variance_ratio, [expected] * 2, atol=1e-5)


@given(
    names=st.permutations(["core", "core_", "component_1", "mask", "mode_0", "info_status", "é"]),
    labels=st.sampled_from([None, tuple("abcde"), tuple(zip("aabbc", range(5), strict=True))]),
)
def test_any_mode_names_and_labels_round_trip(names, labels):
    coordinates = labels and (None, None, labels)
    fit = dataclasses.replace(get_fit("hooi"), mode_names=tuple(names[:3]), coordinates=coordinates)
    assert_identical(jt.Fit.from_xarray(fit.to_xarray().transpose()), fit)


@pytest.mark.parametrize("name", ["tucker", "cp", "regression"])
def test_format_1_files_open_whole(name):
    dataset = xr.load_dataset(FIXTURES / f"fit-{name}.nc")
    xr.testing.assert_equal(jt.Fit.from_xarray(dataset).to_xarray()[list(dataset)], dataset)


def test_format_1_names_labels_and_values_load_unchanged():
    fit = jt.Fit.from_xarray(xr.load_dataset(FIXTURES / "fit-labelled.nc"))
    assert fit.mode_names == ("sample", "core", "m/z", "plain")
    samples = ("a", 1), ("a", 2), ("é", 1), ("é", 2)
    days = tuple(pd.date_range("2024-01-01", periods=3))
    assert fit.coordinates == (samples, days, (0.5, 1.5), None)
    indices = np.arange(48).reshape(4, 3, 2, 2)
    np.testing.assert_array_equal(fit.mask, indices % 7 > 0)
    residuals = (indices**1.5 - fit.model.to_tensor())[indices % 7 > 0]
    np.testing.assert_allclose(fit.residual_norm, np.linalg.norm(residuals), rtol=1e-4)
    assert fit.info.converged
    assert_identical(jt.Fit.from_xarray(fit.to_xarray()), fit)


NAMES = "m/z", "m_z", "λ", "", "..", "a\\b", "__x", "größe (µm) ", "zarr.json", "encoded_labels_0"
LABELS = [
    pd.Index(["a", None, "", "nan", " b\0"]),
    ["a", None, 1, 2.5, pd.NA],
    [datetime.date(1500, 1, day) for day in range(1, 6)],
    [datetime.time(hour) for hour in range(5)],
    pd.date_range("2024-03-29", periods=5, tz="Europe/Paris"),
    pd.date_range("2024-03-29", periods=5, tz="UTC"),
    pd.date_range("1950-01-01", periods=5, freq="1000D1ms"),
    pd.date_range("1950-01-01", periods=5, freq="h"),
    pd.to_datetime(["2024-01-01", None, "2024-01-03", "2024-01-04", "2024-01-05"]),
    pd.period_range("2024Q1", periods=5, freq="Q"),
    pd.to_timedelta([1, 2, 3, 4, 5], "h"),
    pd.to_timedelta([1, 2, 3, 4, 10**15], "ns"),
    pd.interval_range(0.0, 2.5, 5),
    pd.Index(2**62 + np.arange(5)),
    pd.Index(np.arange(5, dtype=np.uint64) + np.uint64(2**63)),
    [0.1, np.inf, 0.3, 0.4, 0.5],
    [b"a", True, (1, "x"), "é", -1],
    pd.MultiIndex.from_arrays([list("aab") + [None] * 2, pd.period_range("2024", periods=5)]),
]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "engine", ["scipy", "h5netcdf", pytest.param("zarr", marks=pytest.mark.integration)]
)
def test_every_writer_keeps_names_and_labels(engine, tmp_path):
    order = len(LABELS)
    model = jt.CP(np.ones(1, np.float32), [RNG.random((5, 1), np.float32) for _ in LABELS])
    names = *NAMES, *(f"name {mode}" for mode in range(len(NAMES), order))
    coordinates = tuple(map(tuple, LABELS))
    fit = dataclasses.replace(
        get_fit("hooi"), model=model, mode_names=names, coordinates=coordinates
    )
    dataset, path = fit.to_xarray(), tmp_path / "fit"
    dataset.to_zarr(path) if engine == "zarr" else dataset.to_netcdf(path, engine=engine)
    loaded = jt.Fit.from_xarray(xr.load_dataset(path, engine=engine))
    assert loaded.mode_names == names
    for actual, expected in zip(loaded.coordinates, coordinates, strict=True):
        assert list(map(str, actual)) == list(map(str, expected))
        assert list(map(type, actual)) == list(map(type, expected))
    np.testing.assert_array_equal(loaded.model.factors, model.factors)


def test_labels_follow_reordered_rows_and_a_missing_coordinate_raises():
    periods = tuple(pd.period_range("2024-01", periods=7, freq="M"))
    fit = get_fit("hooi")
    fit = dataclasses.replace(fit, coordinates=(fit.coordinates[0], periods, None))
    dataset = fit.to_xarray()
    reversed_fit = jt.Fit.from_xarray(dataset.isel(time=slice(None, None, -1)))
    assert reversed_fit.coordinates == (fit.coordinates[0], periods[::-1], None)
    for name in "subject", "encoded_labels_1":
        with pytest.raises(ValueError, match=f"lacks the variable '{name}'"):
            jt.Fit.from_xarray(dataset.drop_vars(name))


@pytest.mark.integration
def test_new_process_gives_identical_inference_tables(tmp_path):
    get_fit("hooi").to_xarray().to_netcdf(tmp_path / "fit.nc")
    DATA.to_netcdf(tmp_path / "data.nc")
    script = """
import jax, jaxtensor as jt, xarray as xr
jax.config.update("jax_disable_most_optimizations", {})
fit, data = jt.Fit.from_xarray(xr.load_dataset("fit.nc")), xr.load_dataarray("data.nc")
jt.infer_tucker(fit, data, noise="iid").summary().to_frame().to_csv("table.csv")
""".format(jax.config.read("jax_disable_most_optimizations"))
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    table = jt.infer_tucker(get_fit("hooi"), DATA, noise="iid").summary().to_frame()
    assert np.isfinite(table["radius"]).all()
    assert (tmp_path / "table.csv").read_text() == table.to_csv(lineterminator="\n")


def test_missing_or_misshapen_part_is_named():
    dataset = dataclasses.replace(get_fit("hooi"), mask=MASK).to_xarray()
    for name, variable in dataset.data_vars.items():
        with pytest.raises(ValueError, match=f"lacks the variable '{name}'"):
            jt.Fit.from_xarray(dataset.drop_vars(name))
        for invalid in variable.expand_dims("extra"), variable.astype(str):
            with pytest.raises(ValueError, match=f"variable '{name}'"):
                jt.Fit.from_xarray(dataset.assign({name: invalid}))
    with pytest.raises(ValueError, match="is 3, and this release reads formats 1 to 2"):
        jt.Fit.from_xarray(dataset.assign_attrs(jaxtensor_fit_format=3))
    with pytest.raises(ValueError, match="lacks the attribute 'jaxtensor_fit_format'"):
        jt.Fit.from_xarray(xr.Dataset())
    with pytest.raises(ValueError, match="stores one fit"):
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), get_fit("hooi")).to_xarray()


def test_ranks_by_name_follow_the_dimensions():
    assert get_fit("hooi").model.rank == (3, 2, 2)
    for rank, message in (
        ({"time": 2, "subject": 3}, "0 entries for gene"),
        (RANKS | {0: 3}, "2 entries for subject"),
        (RANKS | {"day": 1}, "no mode is named 'day'"),
    ):
        with pytest.raises(ValueError, match=message):
            jt.hooi(DATA, rank)
        with pytest.raises(ValueError, match=message):
            jt.cross_validate_rank(DATA, [rank], key=jax.random.key(0))
