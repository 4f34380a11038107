"""Plots of simulation results."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxtensor as jt


def sample_flag(key, **condition):
    return {"covers": jax.random.uniform(key) < 0.9}


def plot_coverage(design):
    summary = jt.simulate(sample_flag, design, n_replicates=20, seed=0).summary()
    ax = jt.plot.coverage(summary, "level", ax=Figure().subplots())
    return {bars.get_label(): bars.lines[0].get_xdata().tolist() for bars in ax.containers}


def test_coverage_plot_draws_a_line_for_each_level_of_other_factors():
    design = [{"level": x, "scale": 2 * x, "df": df} for x in (3.0, 1.0, 2.0) for df in (5.0, 9.0)]
    assert plot_coverage(design) == {"covers, df = 5.0": [1, 2, 3], "covers, df = 9.0": [1, 2, 3]}
    assert plot_coverage(design[::2]) == {"covers": [1, 2, 3]}


def test_histogram_counts_out_of_range_values():
    ax = jt.plot.normal_histogram([0.1, 0.2, 50, np.inf], ax=Figure().subplots())
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.5)
    assert ax.texts[0].get_text() == "2 off the axis"


def test_zip_and_qq_plots_handle_non_finite_values(ax):
    jt.plot.zip_intervals([-1, 2, -np.inf, -3, 0], [3, 4, np.inf, 2, 5], 1, ax=ax)
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.texts] == ["75.0% cover", "25.0% miss"]
    assert legend.get_title().get_text() == "1 not finite"
    assert ax.collections[1].get_segments()[0].tolist() == [[1, 100], [3, 100]]
    values = np.append(2 * np.random.default_rng(0).standard_normal(500), np.nan)
    points = jt.plot.normal_qq(values, ax=ax.figure.add_subplot()).lines[1]
    assert np.polyfit(*points.get_data(), 1)[0] == pytest.approx(2, abs=0.2)


def test_coverage_plot_accepts_performance_rows_and_no_nominal_level(ax):
    estimates = np.array([[0.0, 1, 3, 0], [0, 3, 3, 3]])
    values = {"estimate": estimates, "error": np.ones((2, 4)), "covers": estimates < 2}
    result = jt.montecarlo.Result(values, [{"rank": (2, 2)}, {"rank": (3, 2)}], 0, 0, 0)
    rows = result.compute_performance("estimate", truth=0, standard_error="error")
    (bars,) = jt.plot.coverage(rows, "rank", nominal=None, ax=ax).containers
    assert bars.lines[0].get_ydata().tolist() == [0.75, 0.25]
    expected = result.summary().query("output == 'covers'")[["low", "high"]]
    np.testing.assert_allclose(np.array(bars.lines[2][0].get_segments())[..., 1], expected)
    assert "--" not in [line.get_linestyle() for line in ax.lines]
    with pytest.raises(ValueError, match="x='size' is not a column"):
        jt.plot.coverage(rows, "size", ax=ax)
    with pytest.raises(ValueError, match='no row whose measure is "coverage"'):
        jt.plot.coverage(result.compute_performance("estimate", truth=0), "rank", ax=ax)
    with pytest.raises(TypeError, match="summary must hold rows"):
        jt.plot.coverage(result, "rank", ax=ax)
