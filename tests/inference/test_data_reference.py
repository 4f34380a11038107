"""Inference without a data argument tests the residual on the fit's own data, or makes no claim."""

import dataclasses
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxtensor as jt
from tests.support import reference

SHAPE = (20, 15, 12)
infer_tucker = functools.partial(jt.infer_tucker, noise="iid")
infer_cp = functools.partial(jt.infer_cp, noise="iid")
infer_regression = functools.partial(jt.infer_regression, noise="iid")


def sample_tensor(omitted_weight=0.0):
    return np.float32(reference.sample_orthogonal_cp(SHAPE, [150, 100, omitted_weight], 1)[0])


def sample_tensor_data(omitted_weight):
    return (sample_tensor(omitted_weight),)


def sample_spike_data(omitted_weight):
    truth = jt.random.spikes(jax.random.key(0), 20, [200, 150, omitted_weight + 1e-3], 0.5)
    return (jt.random.observe(jax.random.key(1), truth, symmetric=True, packed=True),)


def sample_regression_data(omitted_weight):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5, 4))
    return X, np.einsum("nii,i->n", X[:, :3, :3], [8, 5, omitted_weight / 30]) + rng.normal(
        size=300
    )


def assert_needs_data(inference):
    assert not inference.checks.passed
    assert "pass the tensor" in inference.checks.reasons()[0]


@pytest.mark.parametrize(
    ("sample_data", "estimator", "infer"),
    [
        (sample_tensor_data, jt.hooi, infer_tucker),
        *(
            pytest.param(*case, marks=pytest.mark.integration)
            for case in [
                (sample_tensor_data, jt.orthogonal_cp, infer_cp),
                (sample_tensor_data, jt.fit_cp, infer_cp),
                (sample_spike_data, jt.symmetric_cp, jt.infer_spikes),
                (sample_regression_data, jt.tucker_regression, infer_regression),
            ]
        ),
    ],
    ids=["tucker", "orthogonal cp", "general cp", "spikes", "regression"],
)
def test_claim_requires_residual_tests(sample_data, estimator, infer):
    data = sample_data(40)
    fit = estimator(*data, 2)
    assert infer(fit).checks.tests["omitted_component"].rejected
    assert not infer(fit).checks.passed
    for arguments in (fit,), (fit, *data):
        unchecked = infer(*arguments, check_residual=False)
        assert unchecked.checks.passed and "Not run: " in str(unchecked.summary())

    data = sample_data(0)
    fit = estimator(*data, 2)
    assert infer(fit).checks.passed and "Not run: " not in str(infer(fit).summary())
    assert_needs_data(infer(jax.device_get(fit)))
    assert infer(jax.device_get(fit), *data).checks.passed


@pytest.mark.integration
@pytest.mark.parametrize(("estimator", "infer"), [(jt.hooi, infer_tucker), (jt.fit_cp, infer_cp)])
def test_masked_fit_refers_to_its_data(estimator, infer):
    is_missing = np.random.default_rng(2).random(SHAPE) < 0.2
    fit = estimator(np.ma.masked_invalid(np.where(is_missing, np.nan, sample_tensor())), 2)
    assert infer(fit).checks.passed
    assert_needs_data(infer(jax.device_get(fit)))


def test_reference_is_neither_stored_nor_part_of_the_pytree():
    fit = jt.hooi(sample_tensor(), 2)
    assert jax.tree.structure(fit) == jax.tree.structure(jt.hooi(sample_tensor(40), 2))
    assert len(pickle.dumps(fit)) < sample_tensor().nbytes
    assert infer_tucker(fit.drop_labels()).checks.passed
    for copy in (
        pickle.loads(pickle.dumps(fit)),
        jt.Fit.from_xarray(fit.to_xarray()),
        jax.jit(lambda fit: fit)(fit),
        dataclasses.replace(fit, model=fit.model),
    ):
        assert_needs_data(infer_tucker(copy))
    assert np.isinf(infer_tucker(copy).entries().standard_error).all()


@pytest.mark.parametrize("convert", [np.asarray, xr.DataArray])
def test_change_in_place_gives_no_claim(convert):
    tensor = sample_tensor()
    fit = jt.hooi(convert(tensor), 2)
    tensor *= 2
    assert_needs_data(infer_tucker(fit))
    tensor /= 2
    assert infer_tucker(fit).checks.passed
    tensor[0, 0, 1] += 100
    assert not infer_tucker(fit).checks.passed


def test_deleted_array_gives_no_claim():
    tensor = jnp.asarray(sample_tensor())
    fit = jax.block_until_ready(jt.hooi(tensor, 2))
    tensor.delete()
    assert_needs_data(infer_tucker(fit))


def test_data_is_released_with_the_fit():
    tensor = np.array(sample_tensor(), np.float64)
    fit, tensor_reference = jt.hooi(tensor, 2), weakref.ref(tensor)
    inference = infer_tucker(fit)
    del tensor, fit
    gc.collect()
    assert inference.checks.passed and tensor_reference() is None


@pytest.mark.integration
def test_reference_holds_inside_transformations_without_leaking():
    def compute_sigma(tensor):
        inference = infer_tucker(jt.hooi(tensor, 2))
        return inference.sigma, inference.checks

    transformed = jax.vmap(jax.grad(compute_sigma, has_aux=True))
    with jax.checking_leaks():
        _, checks = jax.eval_shape(transformed, np.ones((2, 6, 5), np.float32))
    assert checks.has_data and "omitted_component" in checks.tests


@pytest.mark.integration
def test_lazy_fit_needs_no_data():
    truth = jt.random.tucker(jax.random.key(0), SHAPE, 2, 100.0)
    estimator = functools.partial(jt.hooi, rank=2, init=truth, n_iter_max=6)
    fit = jt.random.lazy_fit(jax.random.key(1), truth, estimator)
    for copy in fit, jax.jit(lambda fit: fit)(fit), jt.Fit.from_xarray(fit.to_xarray()):
        assert infer_tucker(copy).checks.passed
