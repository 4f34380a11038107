"""A fit's stored form, its explained variance, and ranks by name."""

import dataclasses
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
    dataset = xr.load_dataset(Path(__file__).parents[1] / "support" / "fixtures" / f"fit-{name}.nc")
    xr.testing.assert_equal(jt.Fit.from_xarray(dataset).to_xarray()[list(dataset)], dataset)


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
    with pytest.raises(ValueError, match="is 2, and this release reads format 1"):
        jt.Fit.from_xarray(dataset.assign_attrs(jaxtensor_fit_format=2))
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
