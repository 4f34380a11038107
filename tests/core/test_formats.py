"""The Tucker and CP model types."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from tests.support import reference


def test_singular_values_support_non_orthonormal_factors():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=size) for size in [(6, 2), (5, 3), (4, 2)]]
    model = jt.Tucker(rng.normal(size=(2, 3, 2)), factors)
    for mode, values in enumerate(model.singular_values()):
        expected = np.linalg.svdvals(reference.unfold(reference.expand(*model), mode))
        np.testing.assert_allclose(values, expected[: len(values)], rtol=1e-5)


def test_cp_to_tensor_matches_tensorly():
    tensorly = pytest.importorskip("tensorly")
    rng = np.random.default_rng(0)
    model = jt.CP(rng.normal(size=3), [rng.normal(size=(size, 3)) for size in (4, 5, 2, 6)])
    np.testing.assert_allclose(model.to_tensor(), tensorly.cp_to_tensor(model), atol=1e-5)
    assert repr(model) == "CP(shape=(4, 5, 2, 6), rank=3, dtype=float64)"


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
@pytest.mark.parametrize(
    "model",
    [
        jt.Tucker(np.ones((2, 2, 2)), [np.ones((4, 3)), np.ones((4, 2)), np.ones((4, 2))]),
        jt.Tucker(np.ones((2, 2)), [np.ones((4, 2))] * 3),
        jt.CP(np.ones(2), [np.ones((4, 1)), np.ones((4, 2)), np.ones((4, 2))]),
        jt.CP(np.ones(1), [np.ones((4, 2))] * 3),
    ],
)
def test_mismatched_factor_shapes_raise(model, transform):
    with pytest.raises(ValueError, match="factors of shapes"):
        transform(lambda model: model.to_tensor())(model)
