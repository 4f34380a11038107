"""Edge-case and invalid inputs to `hosvd`, `hooi` and `infer_tucker`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxtensor as jt
from jaxtensor.core.validation.arrays import as_float_array
from jaxtensor.core.validation.masks import split_mask
from tests.support import reference
from tests.support.assertions import assert_identical

pytestmark = pytest.mark.usefixtures("strict_rank_promotion")

SHAPE = (20, 18, 16)
TENSOR, TRUTH = reference.sample_tucker(SHAPE, (2, 2, 2), strength=40)
TENSOR = TENSOR.astype(np.float32)
EPS = np.finfo(np.float32).eps


@pytest.fixture(params=[jt.hosvd, jt.hooi], ids=["hosvd", "hooi"])
def estimator(request):
    return request.param


def assert_finite_and_orthonormal(fit):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))
    for factor in fit.model.factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64, bool, np.float16])
def test_narrow_dtypes_are_promoted_to_float32(estimator, dtype):
    narrow = TENSOR > 0 if dtype is bool else np.clip(20 * TENSOR + 128, 0, 255).astype(dtype)
    expected = estimator(narrow.astype(np.float32), 2)
    assert_identical(estimator(narrow, 2), expected)
    assert_identical(estimator(jnp.asarray(narrow), 2), expected)


def test_large_integers_do_not_overflow(estimator):
    large = (TENSOR * 1e12).astype(np.int64)
    assert_identical(estimator(large, 2), estimator(large.astype(np.float32), 2))


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        list,
        np.asfortranarray,
        lambda t: np.repeat(t, 2, axis=1)[:, ::2],
        lambda t: t.astype(">f4"),
        np.ma.masked_invalid,
        xr.DataArray,
    ],
)
def test_fit_is_independent_of_container(estimator, convert):
    assert_identical(estimator(convert(TENSOR), 2), estimator(TENSOR, 2))


def test_mixed_dtype_dataframe_is_converted():
    table = pd.DataFrame({"a": [True, False], "b": [0.5, 2], "c": pd.array([3, 4], "Int64")})
    np.testing.assert_array_equal(as_float_array(table, "tensor"), [[1, 0.5, 3], [0, 2, 4]])


def test_labelled_mask_is_aligned_to_tensor():
    tensor = xr.DataArray(np.ones((3, 2)), {"subject": list("abc"), "time": [0, 1]})
    mask = xr.DataArray([True, False, True, True], {"subject": list("dcab")})
    assert split_mask(tensor, mask)[1].tolist() == [[True], [True], [False]]
    with pytest.raises(ValueError, match="along 'subject'"):
        split_mask(tensor, mask[:3])


def test_xarray_dimension_names_propagate_to_inference():
    labelled = xr.DataArray(TENSOR, dims=["subject", "antigen", "receptor"])
    fit = jt.hooi(labelled, 2)
    for arguments in (fit,), (fit.model, labelled):
        inference = jt.infer_tucker(*arguments, noise="iid")
        assert inference.summary().to_frame()["mode"].tolist() == list(labelled.dims)
        assert inference.subspace("antigen").center is inference.subspace(1).center
    with pytest.raises(ValueError, match="no mode is named 'time'"):
        inference.subspace("time")


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (TENSOR + 0j, TypeError, "complex"),
        (np.array([["a", "b"]] * 2), TypeError, "real numbers"),
        ([[1.0, None], [2.0, 3.0]], TypeError, "real numbers"),
        ([[1.0, 2.0], [3.0]], ValueError, "rectangular"),
        (np.ones(4), ValueError, "at least two modes"),
        (np.ones((3, 0, 2)), ValueError, "none of them empty"),
        (np.full((3, 3), 1e60), ValueError, "jax_enable_x64"),
        (np.full((3, 3), 1e-60), ValueError, "jax_enable_x64"),
        (np.full((3, 3), 3e38, np.float32), ValueError, "overflows float32"),
    ],
)
def test_invalid_tensor_raises(estimator, tensor, error, message):
    with pytest.raises(error, match=message):
        estimator(tensor, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_error_reports_count_and_index(estimator, value):
    tensor = TENSOR.copy()
    tensor[3, 4, 5] = tensor[7, 0, 0] = value
    message = r"2 NaN or infinite entries, the first at \(3, 4, 5\).*mask"
    with pytest.raises(ValueError, match=message):
        estimator(tensor, 2)
    with pytest.raises(ValueError, match=message):
        jt.infer_tucker(jt.hooi(TENSOR, 2), tensor, noise="iid")


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e20, 1e30])
def test_result_is_scale_equivariant(estimator, scale):
    scaled = TENSOR * np.float32(scale)
    fit, expected = estimator(scaled, 2), estimator(TENSOR, 2)
    assert reference.worst_distance(fit.model.factors, expected.model.factors) < 1e-9
    np.testing.assert_allclose(fit.model.core / scale, expected.model.core, atol=1e-3)
    for method in "calibrated", "asymptotic":
        actual = jt.infer_tucker(fit, scaled, noise="iid", method=method)
        unscaled = jt.infer_tucker(expected, TENSOR, noise="iid", method=method)
        np.testing.assert_allclose(actual.sigma / scale, unscaled.sigma, rtol=1e-5)
        np.testing.assert_allclose(actual.subspaces().radius(), unscaled.subspaces().radius(), 1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [SHAPE, pytest.param((60, 50, 40), marks=pytest.mark.extended)])
@pytest.mark.parametrize("kind", ["offset", "condition"])
def test_weak_components_are_recovered_when_ill_conditioned_in_float32(estimator, kind, shape):
    if kind == "offset":
        tensor = reference.sample_orthogonal_cp(shape, [70, 50], sigma=1)[0] + 3000
    else:
        tensor = reference.sample_orthogonal_cp(shape, [5e5, 70, 50], sigma=1)[0]
    expected = reference.fit_hosvd(tensor, (3, 3, 3))
    if estimator is jt.hooi:
        expected = reference.run_hooi_sweeps(tensor, expected, 20, sequential=True)
    fit = estimator(tensor.astype(np.float32), 3)
    assert fit.info.converged
    assert reference.worst_distance(fit.model.factors, expected) < 1e-3
    np.testing.assert_allclose(
        fit.residual_norm, reference.compute_residual_norm(tensor, expected), 1e-4
    )
    inference = jt.infer_tucker(fit, tensor, noise="iid")
    assert abs(inference.sigma - 1) < 4 / np.sqrt(2 * tensor.size)
    assert inference.checks.passed == (estimator is jt.hooi)


@pytest.mark.parametrize("weights", [[3, 2, 1], [1e4, 3, 1], [1, 1, 1]])
def test_noiseless_data_has_residual_at_rounding_level(estimator, weights):
    tensor, truth = reference.sample_orthogonal_cp(SHAPE, weights)
    fit = estimator(tensor, 3)
    assert_finite_and_orthonormal(fit)
    assert fit.info.converged
    assert fit.residual_norm < 20 * EPS * np.linalg.norm(tensor)
    region = jt.infer_tucker(fit, tensor, noise="iid").subspaces()
    assert np.isfinite(region.radius()).all()
    assert region.contains(truth)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (reference.sample_orthogonal_cp(SHAPE, [50], sigma=1)[0], "too weak"),
        (reference.sample_orthogonal_cp(SHAPE, [50])[0], "too weak"),
        (np.ones(SHAPE), "too weak"),
        (np.zeros(SHAPE), "too weak"),
        (reference.sample_orthogonal_cp(SHAPE, [5, 3, 3])[0], "tied singular values"),
        (
            reference.sample_orthogonal_cp(SHAPE, [900, 300, 300], sigma=1)[0],
            "tied singular values",
        ),
        (np.eye(6)[:, :, None] * np.eye(6), "tied singular values"),
        (np.eye(30), "tied singular values"),
    ],
)
def test_unidentifiable_subspaces_fail_checks_with_reason(estimator, tensor, reason):
    fit = estimator(tensor, 2)
    assert_finite_and_orthonormal(fit)
    inference = jt.infer_tucker(fit, tensor, noise="iid")
    region = inference.subspace(0)
    assert not region.makes_claim
    assert region.radius() == np.inf
    assert region.test(np.eye(len(tensor), 2)).pvalue == 1
    if estimator is jt.hooi:
        assert reason in str(inference.summary()).split("Tucker model")[0]


@pytest.mark.parametrize(
    ("rank", "message"),
    [
        (0, "mode 0 must be an integer of at least 1, not 0"),
        ((2, -1, 2), "mode 1 must be an integer of at least 1, not -1"),
        (2.5, "mode 0 must be an integer of at least 1, not 2.5"),
        (True, "must be an integer"),
        ("2", "must be an integer"),
        (None, "must be an integer"),
        ((2, 2), "2 entries, but the tensor has 3 modes"),
        ((5, 5, 17), "rank 17 of mode 2 exceeds its dimension, 16"),
        ((3, 1, 1), "mode 0 can be at most the product of the other ranks, 1"),
    ],
)
def test_invalid_rank_error_reports_mode_and_limit(estimator, rank, message):
    with pytest.raises(ValueError, match=message):
        estimator(TENSOR, rank)


@pytest.mark.parametrize("rank", [2, np.int8(2), [2, 2, 2], np.full(3, 2), jnp.full(3, 2)])
def test_rank_accepts_scalars_sequences_and_arrays(estimator, rank):
    assert_identical(estimator(TENSOR, rank), estimator(TENSOR, (2, 2, 2)))


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((1, 9, 8), (1, 2, 2)),
        pytest.param((9, 8, 1), (2, 2, 1), marks=pytest.mark.extended),
        ((3, 9, 8), (3, 2, 2)),
        ((9, 1), (1, 1)),
    ],
)
def test_full_rank_mode_has_zero_radius(estimator, shape, rank):
    tensor, truth = reference.sample_tucker(shape, rank, strength=200)
    fit = estimator(tensor, rank)
    assert_finite_and_orthonormal(fit)
    assert reference.worst_distance(fit.model.factors, truth) < 2e-3
    if len(shape) == 3 and estimator is jt.hooi:
        full = int(np.argmax(np.equal(shape, rank)))
        region = jt.infer_tucker(fit, tensor, noise="iid").subspace(full)
        assert region.radius() == 0
        assert region.contains(truth[full])


@pytest.mark.integration
def test_saturated_model_has_no_noise_estimate():
    tensor = TENSOR[:2, :2, :2]
    inference = jt.infer_tucker(jt.hooi(tensor, 2), tensor, noise="iid")
    assert "noise cannot be measured" in inference.checks.reasons()[0]
    assert not inference.subspace(0).makes_claim
    assert np.isnan(inference.sigma)


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(100_000, 4, 4), (4, 4, 100_000), (4, 500, 500)])
def test_temporary_memory_is_bounded_for_unbalanced_shapes(estimator, shape):
    tensor, truth = reference.sample_tucker(shape, (2, 2, 2), strength=5000)
    tensor = tensor.astype(np.float32)
    compiled = jax.jit(lambda t: estimator(t, 2)).lower(tensor).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * tensor.nbytes
    assert reference.worst_distance(compiled(tensor).model.factors, truth) < 0.01


@pytest.mark.parametrize("level", [95, 0, 1, 1.0, -0.5, np.nan, "95%", None])
def test_regions_reject_invalid_confidence_level(level):
    inference = jt.infer_tucker(jt.hooi(TENSOR, 2), noise="iid")
    region, joint = inference.subspace(0), inference.subspaces()
    calls = [region.radius, joint.radius, inference.summary]
    calls += [lambda c: region.contains(TRUTH[0], c), lambda c: joint.contains(TRUTH, c)]
    for call in calls:
        with pytest.raises(ValueError, match="confidence_level"):
            call(level)


def test_subspace_distance_accepts_long_columns_of_unequal_scale():
    columns = np.random.default_rng(0).normal(size=(100_000, 2))
    assert jt.subspace_distance(columns * [1, 1e-4], columns) < 1e-9
    with pytest.raises(ValueError, match="linearly independent"):
        jt.subspace_distance(columns[:, :1] * [1, 3], columns)
