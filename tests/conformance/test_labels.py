"""Labelled input is matched by dimension name and coordinate label, never by position."""

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt
from jaxtensor.core.validation.labels import align_labels, align_samples
from tests.support import reference, regression_reference

pytestmark = pytest.mark.usefixtures("strict_rank_promotion")

DIMS = ("subject", "time", "gene")
SHAPE = (20, 15, 12)


def add_labels(values, dims=DIMS):
    sizes = zip(dims, np.shape(values), strict=True)
    return xr.DataArray(values, {dim: [f"{dim}{i}" for i in range(n)] for dim, n in sizes}, dims)


def shuffle_coordinates(array, dims=None):
    rng = np.random.default_rng(0)
    return array.isel({dim: rng.permutation(array.sizes[dim]) for dim in dims or array.dims}).T


TENSOR = add_labels(reference.sample_orthogonal_cp(SHAPE, [150, 100], 1)[0])
WEIGHTS = add_labels(np.random.default_rng(1).normal(size=SHAPE))
X, Y = regression_reference.sample_problem((7, 5, 6), (2, 2, 2), 300, strength=50.0)[:2]
X, Y = add_labels(X, ("sample", *DIMS)), add_labels(Y, ("sample",))


@pytest.fixture(scope="module")
def fit():
    return jt.hooi(TENSOR, 2)


@pytest.fixture(scope="module")
def regression_fit():
    return jt.tucker_regression(X, Y, 2)


@given(st.permutations(DIMS), st.permutations(range(12)), st.sampled_from(DIMS[:2]))
def test_alignment_inverts_any_permutation_and_one_renaming(fit, dims, order, renamed):
    changed = TENSOR.isel(gene=order).transpose(*dims).rename({renamed: "other"})
    np.testing.assert_array_equal(align_labels(changed, fit, "tensor"), TENSOR)


def test_inference_aligns_the_tensor_and_functionals(fit):
    inference = jt.infer_tucker(fit, shuffle_coordinates(TENSOR), noise="iid")
    assert inference.checks.passed and inference.coordinates == fit.coordinates
    expected = np.sum(fit.model.to_tensor() * WEIGHTS.values)
    np.testing.assert_allclose(
        inference.functional(shuffle_coordinates(WEIGHTS)).value, expected, rtol=1e-3
    )
    assert jt.infer_tucker(fit, noise="iid").loadings_table("gene").index[1] == (0, "gene1")


@pytest.mark.integration
def test_cp_inference_aligns_functionals_and_directions():
    inference = jt.infer_cp(jt.orthogonal_cp(TENSOR, 2), TENSOR, noise="iid")
    direction = WEIGHTS[0, 0]
    assert (
        inference.functional(shuffle_coordinates(WEIGHTS)).value
        == inference.functional(WEIGHTS).value
    )
    np.testing.assert_array_equal(
        inference.linear_form("gene", shuffle_coordinates(direction)).value,
        inference.linear_form("gene", direction.values).value,
    )


def test_score_slices_aligns_slices_and_their_positional_mask(fit):
    slices, mask = TENSOR[:3], WEIGHTS[:3] > -1
    expected = jt.score_slices(fit, slices.values, 0, mask=mask.values).values
    changed, changed_mask = (
        shuffle_coordinates(slices, DIMS[1:]),
        shuffle_coordinates(mask, DIMS[1:]),
    )
    for given_mask in mask, changed_mask.values:
        scores = jt.score_slices(fit, changed, "subject", mask=given_mask)
        np.testing.assert_array_equal(scores.values, expected)


def test_groups_are_aligned_to_slices(fit):
    groups = add_labels(np.arange(20) // 2, DIMS[:1])
    labels = {"mode_names": fit.mode_names, "coordinates": fit.coordinates}
    for tensor, given_groups in [
        (TENSOR, shuffle_coordinates(groups)),
        (shuffle_coordinates(TENSOR), shuffle_coordinates(groups).values),
        (shuffle_coordinates(TENSOR), groups.to_series()),
    ]:
        codes = jt.IndependentSlices("subject", given_groups).units(tensor, SHAPE, labels).codes
        np.testing.assert_array_equal(pd.factorize(codes)[0], groups)


@pytest.mark.integration
def test_regression_aligns_responses_and_new_samples(regression_fit):
    for responses in shuffle_coordinates(Y), shuffle_coordinates(Y).to_series().rename_axis(None):
        assert jt.tucker_regression(X, responses, 2).rss == regression_fit.rss
    assert jt.tucker_regression(X.transpose(..., "sample"), Y, 2).rss == regression_fit.rss
    inference = jt.infer_regression(regression_fit, shuffle_coordinates(X), Y, noise="iid")
    assert inference.checks.passed
    expected, new = regression_fit.predict(X.values[:4]), shuffle_coordinates(X[:4], DIMS)
    np.testing.assert_array_equal(regression_fit.predict(new), expected)
    np.testing.assert_allclose(inference.predict(new).value, expected, atol=1e-2)
    assert inference.functional(new).value[0] == inference.functional(X.values[:4]).value[0]


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0, 1, 2, 3], "missing labels"), ([0, 1, 2, 3, 3], "duplicate labels")],
)
def test_missing_and_duplicate_labels_name_the_dimension(regression_fit, indices, message):
    with pytest.raises(ValueError, match=f"'time': it has {message}"):
        regression_fit.predict(X.isel(time=indices))
    with pytest.raises(ValueError, match=f"'sample': it has {message}"):
        jt.tucker_regression(X, Y[indices], 2)


def test_labelled_fit_passes_through_jit(fit):
    assert jax.jit(lambda fit: fit)(fit).coordinates == fit.coordinates


@pytest.mark.parametrize(
    ("index", "is_aligned"),
    [
        (pd.RangeIndex(101, 106, name="subject"), True),
        (pd.RangeIndex(5, name="subject"), True),
        (pd.RangeIndex(101, 106), True),
        (pd.RangeIndex(4, -1, -1), True),
        (pd.RangeIndex(5), False),
    ],
)
def test_range_index_has_labels_unless_it_is_the_default(index, is_aligned):
    order, y = [3, 0, 4, 1, 2], pd.Series(np.arange(5.0), index)
    X = xr.DataArray(np.zeros((5, 2, 2)), {"subject": index.to_numpy()[order]}, DIMS)
    for responses in y, y.to_frame():
        aligned = np.ravel(align_samples(X, responses)[1])
        np.testing.assert_array_equal(aligned, order if is_aligned else y)
