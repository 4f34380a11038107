"""Plots of loadings, singular values and residual checks."""

import jax
import jax.numpy as jnp
import numpy as np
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
