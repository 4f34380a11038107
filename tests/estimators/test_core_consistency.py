"""Core consistency with missing entries, against a dense least-squares fit of the core."""

import numpy as np
import pytest

import jaxtensor as jt

RNG, SHAPE = np.random.default_rng(0), (20, 9, 4)
FACTORS = [RNG.normal(size=(size, 3)) + 1 for size in SHAPE]
FACTORS = [factor / np.linalg.norm(factor, axis=0) for factor in FACTORS]
WEIGHTS = np.array([30.0, 20.0, 10.0])
TENSOR = np.einsum("a,ia,ja,ka->ijk", WEIGHTS, *FACTORS) + RNG.normal(size=SHAPE)
MASKS = {"entries": RNG.random(SHAPE) < 0.2, "fibres": RNG.random((20, 1, 4)) < 0.5}


@pytest.mark.parametrize("scale", [1, 1e20])
@pytest.mark.parametrize("name", MASKS)
def test_core_is_fitted_to_the_observed_entries(name, scale):
    mask = np.broadcast_to(MASKS[name], SHAPE)
    design = np.einsum("a,ia,jb,kc->ijkabc", WEIGHTS, *FACTORS)[mask].reshape(-1, 27)
    deviation = np.linalg.lstsq(design, TENSOR[mask])[0].reshape(3, 3, 3)
    deviation[np.diag_indices(3, 3)] -= 1
    model, tensor = jt.CP(scale * WEIGHTS, FACTORS), np.where(mask, scale * TENSOR, np.nan)
    shortfall = 100 - jt.core_consistency(model, tensor, mask=mask)
    np.testing.assert_allclose(shortfall, 100 * np.sum(deviation**2) / 3, rtol=1e-3)


def test_exact_model_above_a_dimension_scores_100():
    factors = [np.hstack([factor, RNG.normal(size=(len(factor), 2))]) for factor in FACTORS]
    model = jt.CP(np.ones(5), factors)
    consistency = jt.core_consistency(model, model.to_tensor(), mask=MASKS["fibres"])
    np.testing.assert_allclose(consistency, 100, rtol=1e-5)
