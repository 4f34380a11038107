"""Every public function with two labelled inputs gives one result for any order of either."""

import dataclasses
import functools
import inspect

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import jaxtensor as jt
from tests.support import reference, regression_reference

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
DIMS, SHAPE = ("subject", "time", "gene"), (40, 12, 12)


def add_labels(values, dims=DIMS):
    sizes = zip(dims, np.shape(values), strict=True)
    return xr.DataArray(values, {dim: 101 + np.arange(size) for dim, size in sizes}, dims)


TENSOR = add_labels(reference.sample_orthogonal_cp(SHAPE, [400, 200], 1)[0])
WEIGHTS, MASK = add_labels(RNG.normal(size=SHAPE)), add_labels(RNG.random(SHAPE) < 0.8)
DIRECTION = WEIGHTS.isel(subject=0, time=0, drop=True)
GROUPS = add_labels(np.arange(40) // 2, DIMS[:1])
SPIKE = RNG.normal(size=8)
SYMMETRIC = np.einsum("i,j,k", SPIKE, SPIKE, SPIKE) * 5 + RNG.normal(size=(8, 8, 8))
SYMMETRIC = add_labels(np.asarray(jt.symmetrize(SYMMETRIC)))
X, Y = regression_reference.sample_problem((4, 4, 4), (2, 2, 2), 200, strength=50.0)[:2]
X, Y = add_labels(X, ("sample", *DIMS)), add_labels(Y, ("sample",))
UNITS = jt.IndependentSlices("subject")

BUILDERS = {
    "tucker": lambda: jt.hooi(TENSOR, 2),
    "cp": lambda: jt.orthogonal_cp(TENSOR, 2),
    "symmetric": lambda: jt.symmetric_cp(SYMMETRIC, 1),
    "regression": lambda: jt.tucker_regression(X, Y, 2),
    "standardization": lambda: jt.standardize(TENSOR, center=0, scale=2)[1],
    "tucker inference": lambda: jt.infer_tucker(get("tucker"), TENSOR, noise="iid"),
    "cp inference": lambda: jt.infer_cp(get("cp"), TENSOR, noise="iid"),
    "tucker slices": lambda: jt.infer_tucker(get("tucker"), TENSOR, noise=UNITS),
    "cp slices": lambda: jt.infer_cp(get("cp"), TENSOR, noise=UNITS),
    "regression inference": lambda: jt.infer_regression(get("regression"), X, Y, noise="iid"),
}


@functools.cache
def get(name):
    return BUILDERS[name]()


def reorder(value, is_permuted, is_transposed):
    """Permute the labels of an array or a fit, or rotate its axes, without changing its meaning."""
    is_fit = isinstance(value, jt.Fit)
    sizes = value.model.shape if is_fit else value.shape
    axes = np.roll(range(len(sizes)), int(is_transposed)).tolist()
    rows = [np.random.default_rng(n).permutation(n) if is_permuted else range(n) for n in sizes]
    if not is_fit:
        return value[tuple(map(list, rows))].transpose(*(value.dims[axis] for axis in axes))
    leading, factors = jax.device_get(value.model)
    leading = leading.transpose(axes) if leading.ndim > 1 else leading
    return dataclasses.replace(
        value,
        model=type(value.model)(leading, [factors[axis][rows[axis]] for axis in axes]),
        mode_names=tuple(value.mode_names[axis] for axis in axes),
        coordinates=tuple(tuple(value.coordinates[k][row] for row in rows[k]) for k in axes),
    )


def get_factor(name, mode=2):
    factor = np.asarray(get(name).model.factors[mode])
    return add_labels(factor, (DIMS[mode], "component")).drop_vars("component")


def convert_to_frames(fit):
    """Return a model with one DataFrame per mode, as TLViz labels it."""
    parts = zip(fit.model.factors, fit.coordinates, fit.mode_names, strict=True)
    frames = [pd.DataFrame(np.asarray(f), pd.Index(rows, name=name)) for f, rows, name in parts]
    return np.asarray(fit.model[0]), frames


def restore_order(array):
    return array.sortby(list(DIMS)).transpose(*DIMS)


def create_axes():
    return Figure().subplots()


def build_start_case(estimator, name):
    return lambda f: estimator(TENSOR, 2, init=f(get(name)), n_iter_max=0).model


def build_mask_case(estimator):
    return lambda f: estimator(TENSOR, 2, mask=f(MASK), n_iter_max=2).rss


def build_target_case(name, method, *arguments):
    def compute_statistic(f):
        estimate = getattr(get(name), method)(*arguments)
        dims = {"entries": DIMS, "loadings": ("gene", "component"), "predict": ("sample",)}[method]
        target = add_labels(np.asarray(estimate.value), dims)
        target = f(target.drop_vars("component", errors="ignore"))
        return estimate.test(target), estimate.contains(target), estimate.discoveries(null=target)

    return compute_statistic


def build_region_case(name, method, fit_name):
    def compute_distance(f):
        region, factor = getattr(get(name), method)("gene"), get_factor(fit_name)
        factor = f(factor[:, :1] if method == "vector" else factor)
        return region.distance(factor), region.test(factor), region.contains(factor)

    return compute_distance


# Each case applies `f` to one labelled input. Its name starts with that of the function.
QUICK_CASES = {
    "align tucker": lambda f: jt.align(f(get("tucker")), get("tucker")),
    "align cp": lambda f: jt.align(f(get("cp")), get("cp")),
    "core_consistency": lambda f: jt.core_consistency(get("cp"), f(TENSOR + WEIGHTS)),
    "core_consistency mask": lambda f: jt.core_consistency(get("cp"), WEIGHTS, mask=f(MASK)),
    "core_consistency unlabelled tensor": lambda f: jt.core_consistency(
        get("cp"), WEIGHTS.values, mask=f(MASK)
    ),
    "factor_match_score": lambda f: jt.factor_match_score(f(get("cp")), get("cp")),
    "factor_match_score reference": lambda f: jt.factor_match_score(get("cp"), f(get("cp"))),
    "hooi init": build_start_case(jt.hooi, "tucker"),
    "score_slices": lambda f: np.sort(jt.score_slices(get("cp"), f(TENSOR), 0).residual_norm),
    "score_slices mask": lambda f: jt.score_slices(get("cp"), TENSOR, 0, mask=f(MASK)),
    "standardize": lambda f: jt.standardize(TENSOR, center=0, mask=f(MASK))[0],
    "subspace_distance": lambda f: jt.subspace_distance(get_factor("cp"), f(get_factor("tucker"))),
    "Standardization.apply": lambda f: restore_order(get("standardization").apply(f(TENSOR))),
    "Standardization.invert": lambda f: restore_order(get("standardization").invert(f(TENSOR))),
    "Standardization.invert tucker": lambda f: get("standardization").invert(f(get("tucker"))),
    "Standardization.invert cp": lambda f: get("standardization").invert(f(get("cp"))),
    "plot.scores": lambda f: (
        jt.plot.scores(get("cp"), "gene", color=f(DIRECTION), ax=create_axes())
        .collections[1]
        .get_array()
    ),
    "plot.zip_intervals": lambda f: (
        jt.plot.zip_intervals(X[0] - 1, X[0] + 1, f(X[1]), ax=create_axes())
        .collections[0]
        .get_segments()
    ),
}
SLOW_CASES = {
    "hooi mask": build_mask_case(jt.hooi),
    "orthogonal_cp init": build_start_case(jt.orthogonal_cp, "cp"),
    "orthogonal_cp mask": build_mask_case(jt.orthogonal_cp),
    "power_iteration init": build_start_case(jt.power_iteration, "cp"),
    "power_iteration mask": build_mask_case(jt.power_iteration),
    "fit_cp init": build_start_case(jt.fit_cp, "cp"),
    "fit_cp mask": build_mask_case(jt.fit_cp),
    "symmetric_cp": lambda f: (
        jt.symmetric_cp(SYMMETRIC, 1, init=f(get("symmetric")), n_iter_max=0).model
    ),
    "cross_validate_rank": lambda f: (
        jt.cross_validate_rank(TENSOR, [2], key=KEY, n_folds=2, mask=f(MASK)).error
    ),
    "tucker_regression X": lambda f: jt.tucker_regression(f(X), Y, 2).residual_norm,
    "tucker_regression y": lambda f: jt.tucker_regression(X, f(Y), 2).model,
    "tucker_regression init": lambda f: (
        jt.tucker_regression(X, Y, 2, init=f(get("regression")), n_iter_max=0).model
    ),
    "cross_validate_regression": lambda f: (
        jt.cross_validate_regression(
            X, f(Y), [2], key=KEY, n_folds=2, groups=f(Y["sample"] // 2)
        ).error
    ),
    "RegressionFit.predict": lambda f: np.sort(get("regression").predict(f(X))),
    "infer_tucker": lambda f: jt.infer_tucker(get("tucker"), f(TENSOR), noise="iid").sigma,
    "infer_tucker mask": lambda f: (
        jt.infer_tucker(get("tucker"), TENSOR, noise="iid", mask=f(MASK)).sigma
    ),
    "infer_tucker slices": lambda f: jt.infer_tucker(get("tucker"), f(TENSOR), noise=UNITS).model,
    "infer_cp": lambda f: jt.infer_cp(get("cp"), f(TENSOR), noise="iid").sigma,
    "infer_cp slices": lambda f: jt.infer_cp(get("cp"), f(TENSOR), noise=UNITS).model,
    "infer_regression": lambda f: (
        jt.infer_regression(get("regression"), f(X), Y, noise="iid").sigma
    ),
    "infer_spikes": lambda f: jt.infer_spikes(get("symmetric"), f(SYMMETRIC)).sigma,
    "IndependentSlices": lambda f: (
        1
        / jt.infer_tucker(get("tucker"), TENSOR, noise=jt.IndependentSlices(0, f(GROUPS)))
        .subspace(1)
        .expected_distance
    ),
    "TuckerInference.functional": lambda f: get("tucker inference").functional(f(WEIGHTS)),
    "CPInference.functional": lambda f: get("cp inference").functional(f(WEIGHTS)),
    "CPInference.linear_form": lambda f: get("cp inference").linear_form(2, f(DIRECTION)),
    "SliceCPInference.linear_form": lambda f: get("cp slices").linear_form(2, f(DIRECTION)),
    "RegressionInference.functional": lambda f: get("regression inference").functional(f(X[0])),
    "RegressionInference.predict": lambda f: get("regression inference").predict(f(X[0])),
    "Region tucker": build_region_case("tucker inference", "subspace", "tucker"),
    "Region tucker slices": build_region_case("tucker slices", "subspace", "tucker"),
    "Region cp": build_region_case("cp inference", "vector", "cp"),
    "Region cp slices": build_region_case("cp slices", "vector", "cp"),
    "JointRegion": lambda f: get("tucker inference").subspaces().test(f(get("tucker"))),
    "JointRegion slices": lambda f: get("tucker slices").subspaces().test(f(get("tucker"))),
    "Estimate regression predict": build_target_case("regression inference", "predict", X),
    **{
        f"Estimate {name} entries": build_target_case(name, "entries")
        for name in BUILDERS
        if name.endswith("inference")
    },
    **{
        f"Estimate {name} loadings": build_target_case(name, "loadings", "gene")
        for name in BUILDERS
        if name.endswith(("inference", "slices"))
    },
    "random.observe": lambda f: jt.random.observe(KEY, TENSOR, f(abs(WEIGHTS))),
    "random.regression": lambda f: jt.random.regression(KEY, X[0], 5, mean=f(X[1])),
    "spiked.flat": lambda f: jt.spiked.flat(f(SYMMETRIC), get("symmetric")),
    "spiked.flat_spectrum": lambda f: jt.spiked.flat_spectrum(f(SYMMETRIC), get("symmetric")),
    "spiked.outliers": lambda f: jt.spiked.outliers(f(SYMMETRIC), get("symmetric")),
    "plot.scree": lambda f: [
        line.get_ydata()
        for line in jt.plot.scree(get("tucker inference"), f(TENSOR), 1, ax=create_axes()).lines
    ],
}
CASES = QUICK_CASES | SLOW_CASES


def is_close(actual, expected):
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        return False
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    pairs = [(np.asarray(a, float), np.asarray(b, float)) for a, b in pairs]
    return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4) for a, b in pairs)


def permute_values_only(value):
    changed = reorder(value, True, False)
    if isinstance(value, jt.Fit):
        return dataclasses.replace(value, model=changed.model)
    return value.copy(data=changed.values)


@pytest.mark.parametrize(
    "name", [*QUICK_CASES, *(pytest.param(n, marks=pytest.mark.integration) for n in SLOW_CASES)]
)
def test_result_is_independent_of_label_and_dimension_order(name):
    expected = CASES[name](lambda value: value)
    for is_permuted, is_transposed in (True, False), (False, True), (True, True):
        f = functools.partial(reorder, is_permuted=is_permuted, is_transposed=is_transposed)
        assert is_close(CASES[name](f), expected), (is_permuted, is_transposed)
    # The control: a match by position would give this other result.
    assert not is_close(CASES[name](permute_values_only), expected)


def test_table_covers_every_top_level_function():
    at_most_one_labelled_input = {
        "detect_spikes",
        "hosvd",
        "select_rank",
        "simulate",
        "spike_null",
        "symmetrize",
    }
    functions = {name for name in jt.__all__ if inspect.isfunction(getattr(jt, name))}
    assert functions - {name.split()[0] for name in CASES} == at_most_one_labelled_input


def test_factors_as_data_frames_are_aligned():
    fit, changed = get("cp"), convert_to_frames(reorder(get("cp"), True, True))
    np.testing.assert_allclose(jt.factor_match_score(changed, fit), 1, rtol=1e-5)
    assert jt.core_consistency(changed, TENSOR) > 99
    actual, expected = (jt.hooi(TENSOR, 2, init=start, n_iter_max=0) for start in (changed[1], fit))
    assert actual.rss == expected.rss


@pytest.mark.integration
def test_inference_aligns_a_model_of_data_frames():
    for name, infer in ("tucker", jt.infer_tucker), ("cp", jt.infer_cp):
        inference = infer(convert_to_frames(reorder(get(name), True, True)), TENSOR, noise="iid")
        np.testing.assert_allclose(inference.sigma, get(f"{name} inference").sigma, rtol=1e-3)


def test_data_frame_mask_is_aligned_to_a_data_frame():
    table, mask = TENSOR[0].to_pandas(), MASK[0].to_pandas()
    expected = jt.standardize(table.values, center=0, mask=mask.values)[0]
    for changed in mask.iloc[::-1, ::-1], mask.iloc[::-1].T:
        np.testing.assert_array_equal(jt.standardize(table, center=0, mask=changed)[0], expected)


def test_start_may_be_a_fit_of_more_slices():
    resample = TENSOR.isel(subject=RNG.integers(40, size=40))
    rows = resample["subject"].values - 101
    factors = [np.asarray(factor) for factor in get("tucker").model.factors]
    expected = jt.hooi(resample, 2, init=[factors[0][rows], *factors[1:]], n_iter_max=0)
    assert jt.hooi(resample, 2, init=get("tucker"), n_iter_max=0).rss == expected.rss


def test_fits_of_other_slices_are_refused():
    fit = get("cp")
    other = dataclasses.replace(fit, coordinates=(tuple(range(40)), *fit.coordinates[1:]))
    for function in jt.align, jt.factor_match_score:
        with pytest.raises(ValueError, match=r"along 'subject': it has missing labels.*\.model"):
            function(other, fit)


@pytest.mark.parametrize("count", [40, 25])
def test_inverted_fit_keeps_its_own_slices_in_a_free_mode(count):
    fit, subjects = get("cp"), tuple(range(count))
    model = jt.CP(fit.model.weights, [fit.model.factors[0][:count], *fit.model.factors[1:]])
    other = dataclasses.replace(fit, model=model, coordinates=(subjects, *fit.coordinates[1:]))
    expected = get("standardization").invert(fit)[:count].assign_coords(subject=list(subjects))
    actual = get("standardization").invert(reorder(other, True, True))
    xr.testing.assert_allclose(actual.sortby("subject"), expected, atol=1e-4)
