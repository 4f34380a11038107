"""Inference from independent slices. All cases share one shape, to share compiled programs."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.fit import Objective
from jaxtensor.core.status import Info
from tests.support import reference
from tests.support.slice_cases import (
    AXIS,
    DIMS,
    FACTORS,
    SHAPE,
    UNITS,
    N,
    add_labels,
    infer_from_slices,
    sample_slices,
)

TENSOR = sample_slices(0)
MASK = np.random.default_rng(1).random(SHAPE) > 0.2
CONVERGED = Info(np.int32(0), np.int32(1), np.float32(0))


def compute_weighted_projector(tensor, weights):
    """Return the projector of mode 0 in a weighted fit, by plain HOOI in float64."""
    tensor, factors = tensor * np.sqrt(weights)[:, None], [FACTORS[0], None, FACTORS[1]]
    for mode in itertools.islice(itertools.cycle([1, 2, 0]), 60):
        others = [factor for j, factor in enumerate(factors) if j != mode]
        image = np.einsum("ijk,ja,kb->iab", np.moveaxis(tensor, mode, 0), *others, optimize=True)
        factors[mode] = np.linalg.svd(image.reshape(-1, 4), full_matrices=False)[0][:, :2]
    return factors[0] @ factors[0].T


def test_sandwich_matches_derivative_of_weighted_fit():
    inference = infer_from_slices(TENSOR)
    center, scores = inference.model.factors[:2]
    for unit in 0, 17:
        step = 1e-4 * np.eye(N)[unit]
        change = compute_weighted_projector(TENSOR, 1 + step) - compute_weighted_projector(
            TENSOR, 1 - step
        )
        expected = change @ center / 2e-4 / np.sqrt(1 - np.sum(scores[unit] ** 2))
        error = np.abs(inference.deviations.across[0][unit] - expected).max()
        assert error < 0.01 * np.abs(expected).max()


@pytest.fixture(scope="module")
def population():
    return np.linalg.eigh(compute_weighted_projector(sample_slices(99, 20_000), np.ones(20_000)))[
        1
    ][:, -2:]


@pytest.mark.integration
def test_regions_and_loadings_reach_nominal_coverage_unlike_iid(population):
    covered = []
    for seed in range(200):
        tensor = sample_slices(seed)
        inference = infer_from_slices(tensor)
        left, _, right = np.linalg.svd(population.T @ inference.model.factors[0])
        naive = jt.infer_tucker(inference.model, tensor, noise="iid")
        assert inference.checks.passed
        assert naive.checks.residuals.correlated and not naive.checks.passed
        unchecked = dataclasses.replace(naive.subspace(0), makes_claim=np.True_)
        loadings = inference.loadings(0).contains(population @ left @ right)
        regions = [region.contains(population) for region in (inference.subspace(0), unchecked)]
        covered.append([*regions, np.mean(loadings)])
    region, iid, loadings = np.mean(covered, axis=0)
    assert 0.95 - 3 * 0.0154 < region < 0.995
    assert 0.92 < loadings < 0.98
    assert iid < 0.7


@pytest.mark.integration
def test_iid_checks_accept_iid_noise_and_reject_correlated_noise():
    start, rejected = infer_from_slices(TENSOR).model, []
    for seed in range(200):
        tensor = sample_slices(seed, correlation=0)
        checks = jt.infer_tucker(infer_from_slices(tensor).model, tensor, noise="iid").checks
        rejected.append(bool(checks.rejections()))
        # Smooth factors alone would make neighbouring residuals correlate by about -0.3.
        assert np.abs(checks.residuals.correlation).max() < 0.2
    assert np.mean(rejected) <= 0.05
    naive = jt.infer_tucker(start, add_labels(TENSOR), noise="iid")
    assert not naive.checks.passed and naive.checks.residuals.structured
    (line,) = [text for text in naive.summary().heading if "of neighbouring" in text]
    assert line.startswith("No claim: ") and DIMS[0] in line and "IndependentSlices" in line


@pytest.mark.integration
def test_bootstrap_matches_sandwich():
    options = {"method": "bootstrap", "key": jax.random.key(0), "n_draws": 400}
    sandwich, bootstrap = infer_from_slices(TENSOR), infer_from_slices(TENSOR, **options)
    assert bootstrap.checks.failed_share == 0
    np.testing.assert_allclose(
        bootstrap.subspaces().radius(), sandwich.subspaces().radius(), rtol=0.3
    )
    for get in (
        lambda result: result.loadings(2),
        lambda result: result.loadings(0, target="singular"),
        lambda result: result.singular_values(0),
    ):
        np.testing.assert_allclose(
            get(bootstrap).standard_error, get(sandwich).standard_error, rtol=0.25
        )


@pytest.mark.integration
def test_repeated_slices_are_detected_and_handled_by_groups_or_blocks():
    repeated = np.repeat(TENSOR[:, : N // 4], 4, axis=AXIS)
    subjects = np.repeat([f"s{k}" for k in range(N // 4)], 4)
    ungrouped, blocks = (
        infer_from_slices(repeated),
        infer_from_slices(repeated, jt.IndependentSlices(AXIS, block=4)),
    )
    assert "groups=" in ungrouped.checks.reasons()[0] and not ungrouped.checks.passed
    assert not blocks.checks.dependent_units and "only 15 units" in str(blocks.summary())
    assert 4 < blocks.subspace(0).expected_distance / ungrouped.subspace(0).expected_distance < 8

    order = np.random.default_rng(0).permutation(N)
    data = xr.DataArray(repeated, dims=DIMS, coords={"who": (DIMS[AXIS], subjects)})[:, order]
    for groups in "who", subjects[order]:
        grouped = infer_from_slices(data, jt.IndependentSlices(DIMS[AXIS], groups))
        np.testing.assert_allclose(grouped.subspace(0).radius(), blocks.subspace(0).radius(), 5e-3)


@given(st.integers(-20, 20), st.permutations(range(N)))
@pytest.mark.integration
def test_radius_is_invariant_to_scale_and_unit_order(exponent, order):
    changed, plain = infer_from_slices(TENSOR[:, order] * 10.0**exponent), infer_from_slices(TENSOR)
    np.testing.assert_allclose(changed.subspaces().radius(), plain.subspaces().radius(), rtol=5e-3)
    np.testing.assert_allclose(changed.sigma / 10.0**exponent, plain.sigma, rtol=1e-4)


def test_float32_radius_is_independent_of_dominant_weight():
    well_conditioned, ill_conditioned = (
        jt.infer_tucker(jt.Tucker(np.ones((2, 2, 2)), truth), tensor, noise=UNITS)
        for tensor, truth in (reference.sample_orthogonal_cp(SHAPE, [w, 60], 1) for w in (6e3, 6e5))
    )
    np.testing.assert_allclose(
        ill_conditioned.subspaces().radius(), well_conditioned.subspaces().radius(), rtol=0.02
    )


@pytest.mark.integration
def test_bootstrap_fails_checks_for_spurious_component():
    options = {"method": "bootstrap", "key": jax.random.key(0), "n_draws": 400}
    inference = infer_from_slices(reference.sample_orthogonal_cp(SHAPE, [90], 1)[0], **options)
    assert inference.subspace(0).expected_distance < 0.25 < inference.checks.distance
    assert not inference.checks.passed


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (np.random.default_rng(0).standard_normal(SHAPE), "do not determine"),
        (np.zeros(SHAPE), "lost in rounding"),
        (np.ones(SHAPE), "lost in rounding"),
        (reference.sample_orthogonal_cp(SHAPE, [9, 6, 6])[0], "fit about as well"),
    ],
)
def test_unidentifiable_subspaces_fail_checks(tensor, reason):
    inference = infer_from_slices(tensor)
    assert inference.subspace(0).radius() == np.inf
    assert np.all(inference.loadings(0).standard_error == np.inf)
    assert reason in str(inference.summary())


def test_gap_matches_singular_values_of_projected_unfolding():
    inference = infer_from_slices(TENSOR)
    projected = np.einsum("ijk,ja,kb->iab", TENSOR, *inference.model.factors[1:])
    values = np.linalg.svdvals(projected.reshape(-1, 4))
    np.testing.assert_allclose(inference.checks.residuals.gap[0], values[1] / values[2], rtol=1e-3)


@pytest.mark.extended
def test_masked_cp_has_nominal_coverage_and_ignores_masked_values():
    truth = jt.CP(np.ones(2), [FACTORS[0], np.eye(N, 2) + 1, FACTORS[1]])

    def infer_cp(tensor, **options):
        return jt.infer_cp(truth, tensor, noise=UNITS, **options)

    covered = []
    for seed in range(100):
        # Strong components make the population's best vectors the true ones.
        inference = infer_cp(np.where(MASK, sample_slices(seed, strength=30), np.nan), mask=MASK)
        assert inference.checks.passed
        covered.append([inference.vector(0, k).contains(FACTORS[0][:, k]) for k in range(2)])
    assert 0.9 < np.mean(covered) < 0.995

    plain = [infer_cp(sample_slices(seed, correlation=0), mask=MASK) for seed in range(100)]
    assert np.mean([result.checks.residuals.rejects_iid for result in plain]) <= 0.05

    with_sentinel = infer_cp(np.where(MASK, TENSOR, -9999), mask=MASK)
    from_masked_array = infer_cp(np.ma.array(TENSOR, mask=~MASK))
    assert str(with_sentinel.summary()) == str(from_masked_array.summary())
    fit = jt.Fit(truth, np.float32(1), CONVERGED, Objective(orthogonal_start=False), mask=MASK)
    from_fit_mask = jt.infer_cp(fit, np.where(MASK, TENSOR, 0), noise=UNITS)
    assert str(from_fit_mask.summary()) == str(from_masked_array.summary())
    assert "% missing" in str(with_sentinel.summary())
    np.testing.assert_allclose(
        with_sentinel.linear_form(0, np.eye(SHAPE[0])[3]).standard_error,
        with_sentinel.loadings(0).standard_error[3],
        rtol=1e-4,
    )
    sparse_mask = MASK.copy()
    sparse_mask[0, 5:] = False
    assert "too few independent units (5;" in infer_cp(TENSOR, mask=sparse_mask).checks.reasons()[0]


def test_masked_fit_refuses_heteroskedastic_noise():
    fit = jt.Fit(infer_from_slices(TENSOR).model, np.float32(1), CONVERGED, mask=MASK)
    for arguments in [(fit,), (fit, TENSOR), (fit.model, np.ma.array(TENSOR, mask=~MASK))]:
        with pytest.raises(ValueError, match=r"missing entries.*IndependentSlices"):
            jt.infer_tucker(*arguments, noise="heteroskedastic")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: infer_from_slices(TENSOR).subspace(AXIS), "runs over the units.*heteroskedastic"),
        (lambda: infer_from_slices(TENSOR).loadings(-2), "runs over the units"),
        (lambda: infer_from_slices(TENSOR).entries(), "entries.*heteroskedastic"),
        (lambda: infer_from_slices(None), "pass the tensor"),
        (lambda: infer_from_slices(TENSOR, sigma=1.0), "sigma does not apply"),
        (lambda: infer_from_slices(TENSOR, method="asymptotic"), "method must be"),
        (lambda: infer_from_slices(TENSOR, method="bootstrap"), "needs a key"),
        (lambda: infer_from_slices(np.where(MASK, TENSOR, np.nan)), "NaN"),
        (
            lambda: infer_from_slices(TENSOR, mask=np.arange(SHAPE[2]) > 0),
            "slice 0 of mode 2 is fully masked",
        ),
        (lambda: infer_from_slices(TENSOR, jt.IndependentSlices(3)), "does not exist"),
        (lambda: infer_from_slices(TENSOR, jt.IndependentSlices("time")), "no mode is named"),
        (lambda: infer_from_slices(TENSOR, jt.IndependentSlices(1, "who")), "no coordinate 'who'"),
        (lambda: infer_from_slices(TENSOR, jt.IndependentSlices(1, [0, 1])), "2 labels"),
        (lambda: infer_from_slices(TENSOR, jt.IndependentSlices(1, block=N + 1)), "one unit"),
        (lambda: jt.IndependentSlices(1, [0, np.nan]), "no label for slice 1"),
        (lambda: jt.IndependentSlices(1, [0, 1], 2), "only one"),
        (lambda: jt.IndependentSlices((0, 1)), "one mode"),
        (
            lambda: jt.score_slices(infer_from_slices(TENSOR), TENSOR[:, 0], 1),
            r"expected \(8, any number, 6\)",
        ),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_scores_are_least_squares_on_the_observed_entries():
    inference = infer_from_slices(TENSOR)
    own = jt.score_slices(inference, TENSOR, AXIS)
    np.testing.assert_allclose(own.values, inference.model.factors[AXIS], atol=1e-4)

    new, mask = sample_slices(5), MASK.copy()
    mask[:, 1] = np.arange(48).reshape(8, 6) == 0
    scores = jt.score_slices(inference, np.where(mask, new, np.nan), AXIS, mask=mask)
    core, (first, _, last) = inference.model
    design = np.einsum("abc,ia,kc->ikb", core, first, last)[mask[:, 0]]
    expected, rss = np.linalg.lstsq(design, new[:, 0][mask[:, 0]])[:2]
    np.testing.assert_allclose(scores.values[0], expected, atol=1e-5)
    np.testing.assert_allclose(scores.residual_norm[0] ** 2, rss[0], rtol=1e-4)
    assert np.isnan(scores.values).any(axis=1).tolist() == [k == 1 for k in range(N)]


def test_labels_propagate_to_tables_and_are_escaped_in_html():
    data = add_labels(TENSOR)
    inference = infer_from_slices(data, jt.IndependentSlices("subject"))
    assert inference.summary().to_frame()["mode"].tolist() == [DIMS[0], DIMS[2]]
    page = inference.summary()._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;" in page
    table, estimate = inference.loadings_table(DIMS[2], 0.9), inference.loadings(2)
    assert table.loc[(1, "$c_^$"), "high"] == estimate.confidence_interval(0.9).high[2, 1]
    swapped = jt.score_slices(inference, data.transpose(*DIMS[::-1]), "subject")
    np.testing.assert_array_equal(swapped.values, jt.score_slices(inference, TENSOR, 1).values)
    reordered = jt.score_slices(inference, data[::-1], "subject")
    np.testing.assert_array_equal(reordered.values, swapped.values)


@pytest.mark.integration
def test_models_round_trip_through_tensorly_and_tlviz():
    tl, tlviz = pytest.importorskip("tensorly"), pytest.importorskip("tlviz")
    from tensorly.decomposition import parafac, tucker

    expected = infer_from_slices(TENSOR)
    model = expected.model
    np.testing.assert_allclose(tl.tucker_to_tensor(model), model.to_tensor(), atol=1e-4)
    tensorly_model = tucker(TENSOR, [2, 2, 2], init=model)
    from_tensorly = jt.infer_tucker(tensorly_model, TENSOR, noise=UNITS)
    np.testing.assert_allclose(
        from_tensorly.subspaces().radius(), expected.subspaces().radius(), rtol=5e-3
    )

    zero_filled = np.where(MASK, TENSOR, 0)
    tensorly_model = parafac(zero_filled, 2, mask=MASK.astype(float), random_state=0)
    inference = jt.infer_cp(tensorly_model, zero_filled, noise=UNITS, mask=MASK)
    assert inference.checks.passed
    model = jax.device_get(inference.model)
    np.testing.assert_allclose(tl.cp_to_tensor(model), model.to_tensor(), atol=1e-4)
    assert tlviz.factor_tools.factor_match_score(model, tensorly_model) > 0.98
    assert tlviz.model_evaluation.core_consistency(model, TENSOR) > 90
    postprocessed = tlviz.postprocessing.postprocess(
        model, add_labels(TENSOR).assign_coords(subject=range(N))
    )
    from_tlviz = jt.infer_cp(postprocessed, zero_filled, noise=UNITS, mask=MASK)
    np.testing.assert_allclose(from_tlviz.model.to_tensor(), model.to_tensor(), atol=1e-2)
