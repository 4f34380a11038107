"""Statements about general CP fits have nominal coverage, unlike the plain formulas."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxtensor as jt
from jaxtensor.studies import general_cp


@pytest.mark.integration
def test_calibrated_statements_reach_nominal_coverage_unlike_plain_regions():
    design = [{"size": 11, "congruence": c, "margin": 1.8} for c in general_cp.CONGRUENCES]
    result = jt.simulate(general_cp.replicate, design, n_replicates=300, seed=0)
    claim = result["claim"]
    assert claim.mean() > 0.8

    def compute_z_score(name):
        covered = result[name][claim]
        return (covered.mean() - 0.95) / (covered.std() / np.sqrt(covered.size))

    # The entries' mean is so precise that the target band, not the Monte Carlo error, bounds it.
    for name in "regions", "weights", "loadings", "entries":
        assert abs(compute_z_score(name)) < 3.5 or abs(result[name][claim].mean() - 0.95) < 0.01
    assert compute_z_score("plain_regions") < -5
    assert "regions, plain" in general_cp.report(result)
    general_cp.draw(result, figure := Figure())
    assert all(ax.lines for ax in figure.axes)
