"""The scatter plot of a mode's scores."""

import numpy as np
import pytest
import xarray as xr

import jaxtensor as jt

RNG = np.random.default_rng(0)
NAMES = [f"$x_{index}^$" for index in range(12)]
SIGNAL = np.einsum("ir,jr,kr", *(RNG.normal(size=(size, 2)) for size in (12, 7, 5)))
DATA = xr.DataArray(
    10 * SIGNAL + RNG.normal(size=SIGNAL.shape),
    {"subject": NAMES, "group": ("subject", ["$b^$"] * 4 + ["_a"] * 8)},
    ["subject", "time", "gene"],
)


@pytest.fixture(scope="module")
def fit():
    return jt.hooi(DATA, 2)


def test_points_labels_and_categories_follow_the_slices(fit, ax):
    jt.plot.scores(fit, "subject", (1, 0), color=DATA["group"][::-1], ax=ax)
    points = np.asarray(fit.model.factors[0])[:, ::-1]
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), points[:4])
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), points[4:])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$b^$", "_a"]
    assert [text.get_text() for text in ax.texts] == NAMES
    assert ax.get_xlabel() == "component 1"


@pytest.mark.parametrize("values", [np.linspace(0, 1, 12), np.arange(12)], ids=["float", "int"])
def test_numbers_get_a_colour_bar(fit, ax, values):
    jt.plot.scores(fit, 0, color=values, labels=False, ax=ax)
    np.testing.assert_array_equal(ax.collections[-1].get_array(), values)
    assert (len(ax.figure.axes), len(ax.texts)) == (2, 0)


@pytest.mark.integration
def test_inference_adds_its_intervals(fit, ax):
    inference = jt.infer_tucker(fit, DATA, noise="iid")
    jt.plot.scores(inference, "time", ax=ax)
    bounds = np.stack(inference.loadings("time").confidence_interval(), axis=1)
    for axis in 0, 1:
        segments = np.array(ax.collections[axis].get_segments())
        np.testing.assert_allclose(segments[..., axis], bounds[..., axis], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": (0, 2)}, "component 2 does not exist"),
        ({"components": 0}, "must be a pair"),
        ({"color": "group"}, "one value per slice"),
        ({"color": [1, 2]}, "2 values, but the mode has 12"),
        ({"color": DATA["group"][1:]}, "missing labels"),
    ],
)
def test_invalid_arguments_name_the_cause(fit, ax, options, message):
    with pytest.raises(ValueError, match=message):
        jt.plot.scores(fit, "subject", ax=ax, **options)
