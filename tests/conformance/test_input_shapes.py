"""Edge-case shapes, for every public function of a tensor."""

import math

import jax
import numpy as np
import pytest

from tests.support import reference
from tests.support.input_cases import CASES, FITS, INFERENCES, sample_general, sample_symmetric

pytestmark = pytest.mark.extended
GENERAL = [name for name, case in CASES.items() if case.problem is sample_general]
SYMMETRIC = [name for name in CASES if name not in GENERAL]


def assert_valid_outcome(name, shape, weights):
    case = CASES[name]
    tensor, truth = case.problem(weights, 1, shape)
    outcome = case(tensor, len(weights))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome[:2]))
    if name in FITS:
        assert reference.worst_distance(outcome.invariant, truth) < 0.01
    if name == "select_rank":
        assert outcome.invariant == (len(weights),) * len(shape)
    if name == "score_slices":
        assert reference.compute_distance(outcome.invariant, truth[0]) < 0.01
    if name == "observe":
        # The case uses sigma = 0.
        np.testing.assert_array_equal(outcome.scaled, tensor)
    if name in INFERENCES:
        assert "No claim" not in str(outcome.inference.summary())
        assert abs(outcome.inference.sigma - 1) < 0.2


@pytest.mark.parametrize(
    ("shape", "weights"),
    [
        ((40, 30, 1), [300]),
        ((40, 30), [300]),
        ((16, 4, 2, 4, 3), [300, 200]),
    ],
    ids=["dimension 1", "order 2", "order 5 with a full-rank mode"],
)
@pytest.mark.parametrize("name", GENERAL)
def test_any_dimension_and_order_is_supported(name, shape, weights):
    if name == "cross_validate_rank" and 1 in shape:
        with pytest.raises(ValueError, match="rank 2 of mode 2 exceeds its dimension, 1"):
            assert_valid_outcome(name, shape, weights)
    elif name.startswith("fit_cp") and len(shape) == 2:
        with pytest.raises(ValueError, match="three or more modes"):
            assert_valid_outcome(name, shape, weights)
    else:
        assert_valid_outcome(name, shape, weights)


@pytest.mark.parametrize("shape", [(6,) * 4, (5,) * 5], ids=["order 4", "order 5"])
@pytest.mark.parametrize("name", SYMMETRIC)
def test_symmetric_functions_support_any_order_and_negative_weights(name, shape):
    assert_valid_outcome(name, shape, [-500, 200])
    if name == "spikes" and len(shape) == 4:
        weights = CASES[name](sample_symmetric([-500, 200], 1, shape)[0]).inference.weights
        assert weights.contains(np.array([-500, 200]), 0.999).all()


@pytest.mark.parametrize("size", [1, 2])
def test_saturated_symmetric_model_has_no_noise_estimate(size):
    tensor = sample_symmetric([9, 6][:size], 1, (size,) * 3)[0]
    assert "noise cannot be measured" in str(CASES["spikes"](tensor, size).inference.summary())


def get_largest_array_size(jaxpr):
    sizes = [math.prod(getattr(v.aval, "shape", ())) for eqn in jaxpr.eqns for v in eqn.outvars]
    parts = jax.tree.leaves([list(eqn.params.values()) for eqn in jaxpr.eqns])
    inner = [get_largest_array_size(part) for part in parts if hasattr(part, "eqns")]
    return max(sizes + inner, default=0)


@pytest.mark.parametrize("shape", [(100_000, 4, 4), (4, 500, 500)], ids=["long", "flat"])
@pytest.mark.parametrize("name", GENERAL)
def test_intermediate_size_is_bounded_for_unbalanced_shapes(name, shape):
    traced = jax.make_jaxpr(CASES[name])(jax.ShapeDtypeStruct(shape, np.float32))
    assert get_largest_array_size(traced.jaxpr) <= 8 * math.prod(shape)
