"""Masks that are not binary, and CP models without weights."""

import jax
import numpy as np
import pytest

import jaxtensor as jt

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
FACTORS = [RNG.normal(size=(size, 2)).astype(np.float32) for size in (8, 7, 6)]
MODEL = jt.CP(np.ones(2, np.float32), FACTORS)
TENSOR = (np.einsum("ia,ja,ka->ijk", *FACTORS) + 0.01 * RNG.normal(size=(8, 7, 6))).astype("f4")
BINARY = (RNG.random(TENSOR.shape) < 0.9).astype(np.float32)


def mark_slow(cases, quick_names):
    return [
        n if n in quick_names else pytest.param(n, marks=pytest.mark.integration) for n in cases
    ]


SUCCEEDS_WITH_MASK = {
    "standardize": lambda m: jax.numpy.isfinite(jt.standardize(TENSOR, scale=1, mask=m)[0]).any(),
    "score_slices": lambda m: jax.numpy.isfinite(
        jt.score_slices(MODEL, TENSOR, 0, mask=m)[0]
    ).any(),
    "hooi": lambda m: jt.hooi(TENSOR, 2, mask=m).info.status != jt.Status.NON_FINITE.value,
    "fit_cp": lambda m: jt.fit_cp(TENSOR, 2, mask=m, init=MODEL).info.converged,
}


@pytest.mark.parametrize("name", mark_slow(SUCCEEDS_WITH_MASK, ["standardize"]))
def test_traced_mask_of_counts_or_fractions_fails_its_batch_member(name):
    masks = np.stack([BINARY, 3 * BINARY, BINARY / 2, np.where(BINARY, 1, np.nan)])
    succeeded = jax.jit(jax.vmap(SUCCEEDS_WITH_MASK[name]))(masks)
    assert succeeded.tolist() == [True, False, False, False]


def test_mask_error_names_an_invalid_value():
    with pytest.raises(ValueError, match=r"other values, such as 3\. .*mask=counts > 0"):
        jt.hooi(TENSOR, 2, mask=3 * BINARY.astype(int))


MODEL_FUNCTIONS = {
    "align": lambda model: jt.align(model, model),
    "factor_match_score": lambda model: jt.factor_match_score(model, MODEL),
    "invert": lambda model: jt.standardize(TENSOR, center=0)[1].invert(model),
    "to_tensor": lambda model: jt.CP(*model).to_tensor(),
    "core_consistency": lambda model: jt.core_consistency(model, TENSOR),
    "score_slices": lambda model: jt.score_slices(model, TENSOR, 0),
    "observe": lambda model: jt.random.observe(KEY, model),
    "fit_cp": lambda model: jt.fit_cp(TENSOR, 2, init=model).model,
    "infer_cp": lambda model: jt.infer_cp(model, TENSOR, noise="iid").sigma,
    "flat": lambda model: jt.spiked.flat(np.ones((8, 8, 8)), (model[0], [model[1][0]] * 3)),
}


@pytest.mark.parametrize("name", mark_slow(MODEL_FUNCTIONS, list(MODEL_FUNCTIONS)[:4]))
def test_weights_of_none_are_ones(name):
    expected = MODEL_FUNCTIONS[name](MODEL)
    for model in (None, FACTORS), jt.CP(None, FACTORS), tuple(MODEL):
        actual = MODEL_FUNCTIONS[name](model)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), actual, expected)


def test_cp_pair_is_refused_as_a_tucker_model():
    with pytest.raises(TypeError, match="must be a Tucker model, not a CP model"):
        jt.infer_tucker((None, FACTORS), TENSOR, noise="iid")
