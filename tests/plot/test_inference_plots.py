"""Plots of loadings, singular values and residual checks."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxtensor as jt
from tests.support.slice_cases import (
    AXIS,
    DIMS,
    SHAPE,
    add_labels,
    infer_from_slices,
    sample_slices,
)

TENSOR = sample_slices(0)


@pytest.mark.integration
def test_loadings_plot_draws_intervals_and_labels(ax):
    inference = infer_from_slices(add_labels(TENSOR))
    assert jt.plot.loadings(inference, DIMS[2], 1, ax=ax) is ax
    bars = np.array(ax.collections[0].get_segments())[:, :, 1]
    ends = np.stack(inference.loadings(2).confidence_interval())[:, :, 1]
    np.testing.assert_allclose(bars, ends.T, atol=1e-6)
    assert ax.get_xticklabels()[2].get_text() == "$c_^$"


def test_scree_edge_separates_signal_from_iid_noise(ax):
    tensor = sample_slices(0, correlation=0)
    kept, dropped, edge = jt.plot.scree(infer_from_slices(tensor), tensor, AXIS, ax=ax).lines
    assert 0.8 < dropped.get_ydata()[0] / edge.get_ydata()[0] < 1.05
    assert kept.get_ydata()[-1] > 2 * edge.get_ydata()[0]


def test_check_plots_show_rejected_test_and_slice(ax):
    tensor = TENSOR + 3 * np.random.default_rng(0).standard_normal(SHAPE) * (np.arange(6) == 4)
    inference = infer_from_slices(add_labels(tensor))
    jt.plot.residual_checks(inference, ax=ax)
    assert ax.patches[-1].get_width() > 1
    other = jt.plot.slice_variances(inference, DIMS[2], ax=ax.figure.add_subplot())
    assert np.argmax(other.lines[0].get_ydata()) == 4


@pytest.mark.usefixtures("strict_rank_promotion")
def test_loadings_plot_accepts_a_fit():
    truth = jt.random.orthogonal_cp(jax.random.key(0), (20, 15, 12), np.array([150.0, 100.0]))
    fit = jt.hooi(np.asarray(jt.random.observe(jax.random.key(1), truth, 1.0)), 2)
    ax = jt.plot.loadings(fit, 1, ax=Figure().subplots())
    values = [bars.lines[0].get_ydata().astype(float) for bars in ax.containers]
    np.testing.assert_array_equal(jnp.stack(values).T, fit.model.factors[1])
    assert ax.get_ylabel() == "loading"


def build_labelled_fit(labels, size, rank=3):
    factor = np.random.default_rng(0).uniform(-1, 1, (size, rank)).astype(np.float32)
    model, coordinates = jt.CP(np.ones(rank), [factor] * 2), (labels and tuple(labels), None)
    return jt.Fit(model, None, None, mode_names=("x", "y"), coordinates=coordinates)


@pytest.mark.parametrize(
    "labels",
    [
        [8, 0, 24, 1],
        [250.5, 300.0, 270.0, 400.0],
        list(pd.to_datetime(["2024-03", "2024-01", "2024-02", "2025-01"], utc=True)),
        [datetime.date(2024, month, 1) for month in (3, 1, 2, 9)],
        list(pd.period_range("2024-01", periods=4, freq="M")),
        list(pd.to_timedelta([8, 0, 24, 1], "h")),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_numeric_and_time_labels_give_a_sorted_line(labels, ax):
    fit = build_labelled_fit(labels, 4)
    line = jt.plot.loadings(fit, "x", 0, ax=ax).lines[0]
    assert line.get_linestyle() == "-" and np.all(np.diff(line.get_xdata()) > 0)
    np.testing.assert_array_equal(line.get_ydata(), fit.model.factors[0][np.argsort(labels), 0])


@pytest.mark.parametrize("labels", [None, [f"r{i}" for i in range(332)], [1, 2] * 166])
def test_categories_give_points(labels, ax):
    (bars,) = jt.plot.loadings(build_labelled_fit(labels, 332), "x", 0, ax=ax).containers
    assert bars.lines[0].get_linestyle() == "None"


@pytest.mark.parametrize(("size", "rank"), [((6, 4), 3), ((3, 2.5), 4), ((3, 2.5), 12)])
def test_legend_covers_no_data(size, rank):
    fit, figure = build_labelled_fit(range(200), 200, rank), Figure(size, layout="constrained")
    ax = jt.plot.loadings(fit, "x", ax=figure.subplots())
    figure.draw_without_rendering()
    points = ax.transData.transform(np.vstack([line.get_xydata() for line in ax.lines[:rank]]))
    assert ax.get_legend().get_window_extent().count_contains(points) == 0
