"""Invalid inputs that the public functions reject before compilation."""

import functools

import numpy as np
import pytest
import xarray as xr
from jax.experimental import sparse
from scipy.sparse import coo_array

import jaxtensor as jt
from tests.support.input_cases import CASES, FITS, KEY, SHAPE, SIZE, sample_general, sample_mask

TENSOR, FACTORS = sample_general()
TUCKER, CP = jt.Tucker(np.ones((2, 2, 2)), FACTORS), jt.CP(np.ones(2), FACTORS)
X, Y = np.ones((120, *SHAPE), np.float32), np.ones(120)


@pytest.mark.parametrize("name", CASES)
def test_complex_tensor_raises(name):
    with pytest.raises(TypeError, match="is complex"):
        CASES[name].run_last_step(CASES[name].problem()[0] + 0j)


SPIKE_FUNCTIONS = [
    jt.spiked.predict,
    jt.spiked.one_signal_branches,
    jt.spiked.threshold,
    jt.spiked.edge,
]
SPIKE_FUNCTIONS += [jt.spiked.correct, jt.spiked.rank_two_solutions, jt.spiked.second_moment]
SPIKE_FUNCTIONS += [
    functools.partial(f, 0.1) for f in (jt.spiked.stieltjes, jt.spiked.limit_density)
]
SPIKE_FUNCTIONS += [functools.partial(jt.random.spikes, KEY, 5)]


@pytest.mark.parametrize("function", SPIKE_FUNCTIONS)
@pytest.mark.parametrize(
    ("weights", "correlations", "error", "message"),
    [
        (np.array([4, 2j]), 0.5, TypeError, "weights is complex"),
        ([4, 2], np.complex64(0.5), TypeError, "correlations is complex"),
        (["4", "2"], 0.5, TypeError, "real numbers"),
        (np.ma.array([4, 2], mask=[0, 1]), 0.5, ValueError, "1 masked"),
        ([4, np.nan], 0.5, ValueError, "finite"),
        ([4, 2], np.nan, ValueError, "positive definite"),
    ],
)
def test_invalid_spike_parameters_raise(function, weights, correlations, error, message):
    with pytest.raises(error, match=message):
        function(weights, correlations, 3)


ARRAY_FUNCTIONS = {
    "regression X": lambda corrupt: jt.tucker_regression(corrupt(X), Y, 2),
    "regression y": lambda corrupt: jt.tucker_regression(X, corrupt(Y), 2),
    "inference X": lambda corrupt: jt.infer_regression(TUCKER, corrupt(X), Y, noise="iid"),
    "inference y": lambda corrupt: jt.infer_regression(TUCKER, X, corrupt(Y), noise="iid"),
    "limit_density": lambda corrupt: jt.spiked.limit_density(corrupt(Y), [4, 2], 0.5, 3),
}
MODEL_FUNCTIONS = {
    "align": lambda model: jt.align(model, FACTORS),
    "align to": lambda model: jt.align(CP, model),
    "subspace_distance": lambda model: jt.subspace_distance(model.factors[0], FACTORS[0]),
    "init": lambda model: jt.orthogonal_cp(TENSOR, 2, init=model),
    "observe": lambda model: jt.random.observe(KEY, model),
    "regression": lambda model: jt.random.regression(KEY, model, 5),
    "lazy_fit": lambda model: jt.random.lazy_fit(KEY, model, print),
    "score_slices": lambda model: jt.score_slices(model, TENSOR, 1),
}


@pytest.mark.parametrize("name", ARRAY_FUNCTIONS)
def test_complex_array_argument_raises(name):
    with pytest.raises(TypeError, match="is complex"):
        ARRAY_FUNCTIONS[name](lambda array: array + 0j)


@pytest.mark.parametrize("name", MODEL_FUNCTIONS)
def test_complex_or_non_finite_model_raises(name):
    with pytest.raises(TypeError, match="is complex"):
        MODEL_FUNCTIONS[name](CP._replace(factors=[FACTORS[0] + 0j, *FACTORS[1:]]))
    with_nan = np.where(np.eye(20, 2, -3), np.nan, FACTORS[0])
    with pytest.raises(ValueError, match=r"2 NaN or infinite entries, the first at \(3, 0\)"):
        MODEL_FUNCTIONS[name](CP._replace(factors=[with_nan, *FACTORS[1:]]))


def test_score_slices_nan_error_suggests_mask():
    with pytest.raises(ValueError, match=r"mask=np.isfinite\(slices\)"):
        jt.score_slices(CP, np.where(sample_mask(SHAPE), TENSOR, np.nan), 1)


TUCKER_RANK_FUNCTIONS = {
    "masked": lambda rank: FITS["hooi-masked"](TENSOR, rank),
    "regression": lambda rank: jt.tucker_regression(X, Y, rank),
    "random": lambda rank: jt.random.tucker(KEY, SHAPE, rank, 1),
    "cross_validate_rank": lambda rank: jt.cross_validate_rank(TENSOR, [rank], key=KEY),
}


@pytest.mark.parametrize("name", TUCKER_RANK_FUNCTIONS)
@pytest.mark.parametrize(
    ("rank", "message"),
    [
        ((2, 0, 2), "mode 1 must be an integer of at least 1, not 0"),
        ((2, 2, -1), "mode 2 must be an integer of at least 1, not -1"),
        (2.5, "must be an integer of at least 1, not 2.5"),
        ((2, 2), "2 entries, but the tensor has 3 modes"),
        ((5, 5, 17), "rank 17 of mode 2 exceeds its dimension, 16"),
        ((3, 1, 1), "mode 0 can be at most the product of the other ranks, 1"),
    ],
)
def test_invalid_rank_error_reports_mode_and_limit(name, rank, message):
    with pytest.raises(ValueError, match=message):
        TUCKER_RANK_FUNCTIONS[name](rank)


@pytest.mark.parametrize("name", [name for name in FITS if not name.startswith("ho")])
def test_invalid_component_count_error_reports_limit(name):
    tensor = FITS[name].problem()[0]
    for rank in 0, -1, 2.5, (2, 2):
        with pytest.raises(ValueError, match="must be an integer of at least 1"):
            FITS[name](tensor, rank)
    if name.startswith("fit_cp"):
        with pytest.raises(ValueError, match=r"rank 127 (has 6604 parameters|exceeds 100)"):
            FITS[name](tensor, np.int8(127))
        return
    with pytest.raises(ValueError, match=f"rank 17 exceeds the .* (mode 2, 16|each mode, {SIZE})"):
        FITS[name](tensor, np.int8(17))


@pytest.mark.parametrize("name", [name for name in FITS if name != "hosvd"])
def test_init_with_wrong_shape_raises(name):
    tensor, factors = FITS[name].problem()
    with pytest.raises(ValueError, match=r"init has shape \(\d+, 2\); expected"):
        FITS[name].estimator(tensor, 2, init=[factor[1:] for factor in factors])


@pytest.mark.parametrize(
    "function",
    [
        lambda X, y: jt.tucker_regression(X, y, 2),
        lambda X, y: jt.infer_regression(TUCKER, X, y, noise="iid"),
    ],
)
def test_invalid_response_shape_or_sample_count_raises(function):
    for y in np.ones((120, 3)), np.ones((1, 120)), Y[1:], Y[:1], 1.0:
        with pytest.raises(ValueError, match="y has shape"):
            function(X, y)
    with pytest.raises(ValueError, match="100 samples cannot determine the 105 parameters"):
        function(X[:100], Y[:100])


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_signal_outside_float32_range_raises(size):
    for draw in (
        functools.partial(jt.random.tucker, KEY, SHAPE, 2),
        functools.partial(jt.random.orthogonal_cp, KEY, SHAPE),
        functools.partial(jt.random.spikes, KEY, SIZE),
    ):
        with pytest.raises(ValueError, match="outside the range of float32"):
            draw(size)


def test_cross_validation_error_identifies_fully_masked_slice():
    tensor = xr.DataArray(TENSOR, dims=["subject", "antigen", "receptor"])
    with pytest.raises(ValueError, match=r"slice 7 of mode 2 \(receptor\) is fully masked"):
        jt.cross_validate_rank(tensor, [2], key=KEY, mask=np.arange(16) != 7)


def test_flat_rejects_zero_weight():
    with pytest.raises(ValueError, match="non-zero"):
        jt.spiked.flat(np.zeros((2, 2, 2)), jt.CP(np.zeros(1), [np.eye(2, 1)] * 3))


def test_symmetrize_rejects_nan():
    with pytest.raises(ValueError, match=r"1 NaN or infinite entries, the first at \(0, 1\)"):
        jt.symmetrize([[1, np.nan], [2, 3]])


@pytest.mark.parametrize("convert", [coo_array, sparse.BCOO.fromdense])
def test_sparse_input_error_suggests_todense(convert):
    matrix = convert(np.eye(4))
    for call in (
        lambda: jt.hooi(matrix, 1),
        lambda: jt.hooi(matrix, 1, mask=np.eye(4, dtype=bool)),
        lambda: jt.hooi(np.eye(4), 1, mask=matrix),
        lambda: jt.select_rank(matrix),
        lambda: jt.tucker_regression(matrix, np.ones(4), 1),
    ):
        with pytest.raises(TypeError, match=r"is sparse.*\.todense\(\)"):
            call()
