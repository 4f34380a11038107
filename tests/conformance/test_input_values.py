"""Edge-case values and containers, for every public function of a tensor."""

import jax
import numpy as np
import pytest
import xarray as xr

from tests.support import reference
from tests.support.assertions import assert_identical
from tests.support.input_cases import (
    CASES,
    FITS,
    INFERENCES,
    KEY,
    SHAPE,
    run_cross_validation,
    sample_general,
    sample_mask,
)

pytestmark = pytest.mark.extended
EPS = np.finfo(np.float32).eps
DIMS = "subject", "antigen", "receptor"
# For tests that test_tucker_inputs.py already runs on these two estimators.
CASES_WITHOUT_DENSE_TUCKER = [name for name in CASES if name not in ("hosvd", "hooi")]


def get_leaves(outcome):
    return jax.tree.leaves(outcome[:2])


def assert_close(actual, expected, tolerance):
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        left, right = np.asarray(left, float), np.asarray(right, float)
        assert np.isfinite(right).all()
        np.testing.assert_allclose(left, right, rtol=0, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize("name", CASES)
def test_result_is_independent_of_dtype_and_container(name):
    case = CASES[name]
    tensor = case.problem()[0]
    counts = np.round(100 * tensor / np.abs(tensor).max()) + 128
    for narrow in tensor > 0, *(counts.astype(dtype) for dtype in (np.uint8, np.uint16, int)):
        assert_identical(get_leaves(case(narrow)), get_leaves(case(narrow.astype(np.float32))))
    strided = np.repeat(tensor, 2, axis=1)[:, ::2]
    for container in tensor.tolist(), np.asfortranarray(tensor), strided, xr.DataArray(tensor):
        assert_identical(get_leaves(case(container)), get_leaves(case(tensor)))


@pytest.mark.parametrize("name", CASES_WITHOUT_DENSE_TUCKER)
def test_result_is_scale_equivariant(name):
    case = CASES[name]
    tensor = case.problem()[0]
    expected = case(tensor)
    for scale in np.float32([1e-20, 1e20]):
        invariant, scaled, _ = case(tensor * scale)
        assert_close(invariant, expected.invariant, 0.01)
        assert_close(jax.tree.map(lambda x, scale=scale: x / scale, scaled), expected.scaled, 0.01)


@pytest.mark.parametrize("kind", ["offset", "condition"])
@pytest.mark.parametrize("name", FITS | INFERENCES)
def test_weak_component_is_recovered_when_ill_conditioned(name, kind):
    case = CASES[name]
    tensor, truth = case.problem([6e5, 60])
    if kind == "offset":
        weak = [factor[:, 1] - factor[:, 1].mean() for factor in truth]
        truth = [np.c_[np.ones_like(vector), vector] for vector in weak]
        tensor = case.problem([0])[0] + np.float32(3000 + 70 * np.einsum("i,j,k", *weak))
    fit = case.estimator(tensor, 2)
    assert reference.worst_distance(fit.model.factors, truth) < 0.03
    if name in INFERENCES:
        outcome, well_conditioned = case.use(fit, tensor), case(case.problem([600, 60])[0])
        assert outcome.inference.checks.passed
        np.testing.assert_allclose(
            outcome.inference.sigma, well_conditioned.inference.sigma, rtol=0.03
        )
        if kind == "condition" and name.startswith("tucker"):
            assert_close(outcome.invariant[0], well_conditioned.invariant[0], 0.05)
            assert_close(outcome.invariant[1][:, 1], well_conditioned.invariant[1][:, 1], 0.05)


@pytest.mark.parametrize("name", CASES_WITHOUT_DENSE_TUCKER)
def test_noiseless_data_has_residual_at_rounding_level(name):
    case = CASES[name]
    tensor = case.problem(sigma=0)[0]
    outcome = case(tensor)
    assert all(np.isfinite(leaf).all() for leaf in get_leaves(outcome))
    if name in FITS:
        assert outcome.scaled[1] < 100 * EPS * np.linalg.norm(tensor)


@pytest.mark.parametrize(
    ("weights", "sigma"),
    [([90], 1), ([90], 0), ([0], 0), ([90, 60, 60], 0)],
    ids=["too high", "too high and exact", "zeros", "tied"],
)
@pytest.mark.parametrize("name", FITS | INFERENCES)
def test_unidentifiable_components_are_finite_and_fail_checks(name, weights, sigma):
    case = CASES[name]
    outcome = case(case.problem(weights, sigma)[0])
    if name in FITS:
        assert all(np.isfinite(leaf).all() for leaf in get_leaves(outcome))
        np.testing.assert_allclose([np.linalg.norm(f, axis=0) for f in outcome.invariant], 1, 1e-5)
    elif len(weights) == 3 and name == "spikes":
        # Spikes remain identifiable when their weights are tied.
        assert "not finite" not in str(outcome.inference.summary())
    else:
        assert all(np.isinf(leaf).all() for leaf in jax.tree.leaves(outcome.invariant))
        assert "No claim: " in str(outcome.inference.summary())
        assert "not finite" not in str(outcome.inference.summary())


@pytest.mark.parametrize("name", CASES_WITHOUT_DENSE_TUCKER)
def test_non_finite_error_reports_count_and_index(name):
    case = CASES[name]
    for value in np.nan, np.inf:
        tensor = case.problem()[0]
        tensor[3, 4, 5] = tensor[7, 0, 0] = value
        advice = "Drop" if name == "observe" else "mask="
        with pytest.raises(ValueError, match=rf"2 NaN or inf.* first at \(3, 4, 5\).*{advice}"):
            case.run_last_step(tensor)


@pytest.mark.parametrize("name", CASES)
def test_vmap_isolates_non_finite_batch_member(name):
    case = CASES[name]
    tensor = case.problem()[0]
    batch = np.stack([tensor, tensor])
    batch[1, 3, 4, 5] = np.nan
    outcome = jax.vmap(case)(batch)
    assert_close([leaf[0] for leaf in get_leaves(outcome)], get_leaves(case(tensor)), 0.01)
    if name in INFERENCES:
        assert outcome.inference.checks.finite.tolist() == [True, False]


def build_masked_function(name):
    if name in FITS:
        return lambda tensor, mask: CASES[name].estimator(tensor, 2, mask=mask).model
    if name == "cross_validate_rank":
        return lambda tensor, mask: get_leaves(run_cross_validation(None, tensor, mask=mask))
    case = CASES[name]
    model = case.estimator(sample_general()[0], 2).model
    return lambda tensor, mask: get_leaves(case.use(model, tensor, mask=mask))


MASKED = [name for name in CASES if "masked" in name] + ["cross_validate_rank"]


@pytest.mark.parametrize("name", [*MASKED, "score_slices"])
def test_masked_values_are_ignored(name):
    function, tensor, mask = build_masked_function(name), sample_general()[0], sample_mask(SHAPE)
    expected = function(tensor, mask)
    for fill_value in 0, -9999, np.nan:
        filled = np.where(mask, tensor, fill_value)
        assert_identical(function(filled, mask), expected)
        assert_identical(function(np.ma.array(filled, mask=~mask), None), expected)


@pytest.mark.parametrize("name", MASKED)
def test_error_identifies_fully_masked_slice(name):
    mask = sample_mask(SHAPE) & (np.arange(SHAPE[1]) != 7)[:, None]
    with pytest.raises(ValueError, match=r"slice 7 of mode 1 \(antigen\) is fully masked"):
        build_masked_function(name)(xr.DataArray(sample_general()[0], dims=DIMS), mask)


@pytest.mark.parametrize("name", [name for name in FITS if name != "hosvd"])
def test_converged_init_stops_early_and_random_init_is_deterministic(name):
    estimator, tensor = CASES[name].estimator, CASES[name].problem()[0]
    options = {"n_iter_max": 100}
    start = [np.array(factor) for factor in estimator(tensor, 2, **options).model.factors]
    original = [factor.copy() for factor in start]
    assert estimator(tensor, 2, init=start, **options).info.n_iter <= 2
    assert_identical(start, original)
    assert_identical(*(estimator(tensor, 2, init="random", key=KEY, **options) for _ in range(2)))


@pytest.mark.parametrize("name", [name for name in INFERENCES if name != "spikes"])
def test_labels_propagate_to_summaries_in_any_dimension_order(name):
    case, labels = CASES[name], list("abcdefghijklmnop")
    tensor = xr.DataArray(sample_general()[0], dims=DIMS, coords={"receptor": labels})
    outcome = case.use(case.estimator(tensor, 2), tensor.transpose(*DIMS[::-1]))
    assert_identical(get_leaves(outcome), get_leaves(case(tensor.values)))
    assert "receptor" in str(outcome.inference.summary())
    assert outcome.inference.loadings_table("receptor").loc[0].index.tolist() == labels
    if "slices" not in name:
        functional = outcome.inference.functional
        assert_identical(functional(tensor.transpose(*DIMS[::-1])), functional(tensor.values))


@pytest.mark.parametrize("level", [95, 0, 1, "95%", None])
@pytest.mark.parametrize("name", INFERENCES)
def test_invalid_confidence_level_raises(name, level):
    inference = CASES[name](CASES[name].problem()[0]).inference
    estimate = inference.weights if name == "spikes" else inference.loadings(1)
    for call in inference.summary, estimate.confidence_interval, lambda c: estimate.contains(0, c):
        with pytest.raises(ValueError, match="confidence_level"):
            call(level)
