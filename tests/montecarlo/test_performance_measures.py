"""Tables of a simulation result, against closed-form values."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtensor.montecarlo import Result


def build_result(**outputs):
    values = {name: np.array([rows]) for name, rows in outputs.items()}
    return Result(values, [{"target": 2.0}], 0, 0.0, 0.0)


RESULT = build_result(
    estimate=[1.0, 2.0, 3.0, 6.0, math.nan],
    error=[1.0, 1.0, 2.0, 2.0, 1.0],
    other=[0.0, 2.0, 1.0, 1.0, 7.0],
    claim=[True, True, False, True, True],
    pair=[[1.0, 10.0], [2.0, 20.0], [3.0, 30.0], [4.0, 40.0], [5.0, 50.0]],
)


def compute_measures(result=RESULT, **options):
    table = result.compute_performance("estimate", **options)
    return table.set_index("measure")[["n", "value", "mc_error"]]


@pytest.mark.parametrize("truth", [2, "target"])
def test_performance_measures_match_the_definitions(truth):
    # The errors are -1, 0, 1, 4, with variance 14/3. Their squares have mean 9/2 and variance 59.
    # The squared standard errors have mean 5/2 and variance 3.
    expected = {
        "bias": (4, 1, math.sqrt(14 / 3 / 4)),
        "empirical_se": (4, math.sqrt(14 / 3), math.sqrt(14 / 3 / 6)),
        "rmse": (4, math.sqrt(4.5), math.sqrt(59 / 4) / (2 * math.sqrt(4.5))),
        "model_se": (4, math.sqrt(2.5), math.sqrt(3 / (4 * 4 * 2.5))),
        "coverage": (4, 3 / 4, math.sqrt(3 / 16 / 4)),
        "rejection_rate": (4, 2 / 4, 1 / 4),
    }
    table = compute_measures(truth=truth, standard_error="error")
    assert list(table.index) == list(expected)
    np.testing.assert_allclose(table, list(expected.values()))


def test_level_null_and_filter_apply():
    # At 50% the half-widths are 0.67 standard errors.
    options = {"confidence_level": 0.5, "null": 6.0, "where": {"error": "claim"}}
    table = compute_measures(truth=2, standard_error="error", **options)
    np.testing.assert_allclose(table.loc[["coverage", "rejection_rate"], "value"], [1 / 3, 2 / 3])


def test_truth_can_vary_by_replicate_condition_or_entry():
    assert compute_measures(truth="other").loc["bias", "value"] == 2
    table = RESULT.compute_performance("pair", truth=[1, 10]).query("measure == 'bias'")
    assert table[["output", "value", "n_failed"]].values.tolist() == [
        ["pair[0]", 2, 1],
        ["pair[1]", 20, 1],
    ]
    result = Result({"estimate": np.ones((2, 2))}, [{"target": 1}, {"target": 4}], 0, 0.0, 0.0)
    assert compute_measures(result, truth="target").loc["bias", "value"].tolist() == [0, -3]


def test_coverage_is_among_claims_and_empty_selections_are_reported():
    errors = [1.0, 1.0, math.inf, math.inf]
    result = build_result(estimate=[0.0, 9.0, 9.0, 2.0], error=errors, claim=[False] * 4)
    table = result.compute_performance("estimate", truth=0, standard_error="error")
    table = table.set_index("measure").loc[["bias", "model_se", "coverage", "rejection_rate"]]
    assert table[["n", "value"]].values.tolist() == [[4, 5], [2, 1], [2, 0.5], [2, 0.5]]
    assert (table["n_no_claim"] == 2).all()
    table = compute_measures(result, truth=0, standard_error="error", where="claim")
    assert (table["n"] == 0).all()
    assert table["value"].isna().all()


def test_list_of_estimates_gives_the_rows_of_each():
    table = RESULT.compute_performance(
        ["estimate", "other"], truth=2, standard_error=["error", None]
    )
    expected = [
        RESULT.compute_performance("estimate", truth=2, standard_error="error"),
        RESULT.compute_performance("other", truth=2),
    ]
    pd.testing.assert_frame_equal(table, pd.concat(expected, ignore_index=True))


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=20), st.floats(-1e3, 1e3))
def test_mean_squared_error_is_squared_bias_plus_variance(estimates, truth):
    bias, deviation, rmse = compute_measures(build_result(estimate=estimates), truth=truth)["value"]
    assert rmse**2 == pytest.approx(bias**2 + deviation**2 * (1 - 1 / len(estimates)))


def test_comparison_pairs_replicates():
    # The differences are 1, 0, 2, 5, and Student's t with 3 degrees of freedom gives 3.182446.
    (row,) = RESULT.compare_outputs("estimate", "other").to_dict("records")
    error = math.sqrt(14 / 3 / 4)
    assert (row["output"], row["n"], row["mean"]) == ("estimate - other", 4, 2)
    assert (row["mc_error"], row["high"]) == pytest.approx((error, 2 + 3.182446 * error))
    assert RESULT.compare_outputs("estimate", "other", where={"other": "claim"})["n"].item() == 3


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_comparison_of_flags_and_counts_is_signed(dtype):
    result = build_result(a=np.array([0, 0, 1, 0], dtype), b=np.array([1, 1, 1, 0], dtype))
    assert result.compare_outputs("a", "b")["mean"].item() == -0.5


def test_summary_filters_only_the_named_outputs():
    table = RESULT.summary(where={"pair": "claim"}).set_index("output")
    assert table.loc[["pair[1]", "other", "claim"], "n"].tolist() == [4, 5, 5]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RESULT.summary(where={"missing": "claim"}), KeyError, "'missing'"),
        (lambda: RESULT.summary(where={"other": "error"}), ValueError, "one boolean"),
        (lambda: RESULT.compare_outputs("pair", "other"), ValueError, "one shape"),
        (lambda: RESULT.compare_outputs(["pair"], "other"), TypeError, "name of one output"),
        (
            lambda: compute_measures(truth=0, standard_error=["error"] * 2),
            ValueError,
            "one for each",
        ),
        (lambda: compute_measures(truth="missing"), KeyError, "no factor"),
        (lambda: compute_measures(truth=None), ValueError, "truth must"),
        (lambda: compute_measures(truth=np.ones(5)), ValueError, "truth must"),
        (lambda: compute_measures(truth=0, standard_error="pair"), ValueError, "standard_error"),
    ],
)
def test_tables_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
