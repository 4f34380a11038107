"""A result's own copy of its design, and its stored forms."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxtensor as jt
from jaxtensor.montecarlo import Result
from jaxtensor.montecarlo.design import as_seed


def shift_normal(key, offsets, options):
    return {"value": jax.random.normal(key) + offsets.sum() + options["shifts"][0]}


def test_result_is_unaffected_by_later_changes_to_the_design(tmp_path):
    condition = {"offsets": np.zeros(2), "options": {"shifts": [1]}}
    result = jt.simulate(shift_normal, [condition], n_replicates=2, seed=0, out=tmp_path)
    condition["offsets"] += 5
    condition["options"]["shifts"][0] = 7
    for study in result, jt.montecarlo.load(directory=tmp_path):
        assert study.design[0]["offsets"].tolist() == [0, 0]
        assert study.design[0]["options"] == {"shifts": [1]}
        replayed = study.replay(shift_normal, 0, 1)["value"]
        np.testing.assert_allclose(replayed, result["value"][0, 1], rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "engine", ["scipy", "h5netcdf", pytest.param("zarr", marks=pytest.mark.integration)]
)
def test_dataset_round_trips_through_every_writer(engine, tmp_path):
    design = [
        {"rank": (3, 2, 2), "shape": (4, 5), "p/n": 0.5, "solver": "als", "options": {"a": 1}},
        {"rank": (2, 2, 2), "shape": 4, "p/n": None, "solver": "gradient", "count": 2**70},
    ]
    values = {"rank": np.ones((2, 3, 2), jnp.bfloat16), "train/covers": np.ones((2, 3), bool)}
    seed = as_seed(jax.random.wrap_key_data(np.array([2**32 - 1, 5], np.uint32)))
    dataset, path = Result(values, design, seed, 0, 0).to_xarray(), tmp_path / "study"
    dataset.to_zarr(path) if engine == "zarr" else dataset.to_netcdf(path, engine=engine)
    loaded = xr.load_dataset(path, engine=engine)
    xr.testing.assert_identical(loaded, dataset)
    assert int(loaded.attrs["seed"]) == seed
    assert sorted(loaded.data_vars) == ["rank", "train_covers"]
    assert loaded["rank_"].values.tolist() == [[3, 2, 2], [2, 2, 2]]
    assert loaded["solver"].values.tolist() == ["als", "gradient"]
    np.testing.assert_array_equal(loaded["p_n"], [0.5, np.nan])
    for name, expected in ("shape", [[4, 5], 4]), ("count", [None, 2**70]):
        assert list(map(json.loads, loaded[name].values)) == expected
