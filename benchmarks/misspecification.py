"""Claims and misses under wrong assumptions: python -m benchmarks.misspecification [MODEL ...]

Each cell applies one departure at one strength. It shows the percentage of replicates with a claim
and, after the slash, the percentage of 95% statements that claim and miss, for the worst kind of
statement (regions, loadings, entries or weights). Further columns give each kind's largest
percentage in the row. The noise has standard deviation 1.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

import jaxtensor as jt
from jaxtensor.core.formats import count_tucker_parameters
from jaxtensor.core.linalg.contract import compute_outer_product

# Floats, so that all cells of a model share one compilation.
CORRECT = {
    "omitted": 0.0,
    "omitted_in_one_mode": 0.0,
    "last_weight": 1.0,
    "offset": 0.0,
    "slice_offset": 0.0,
    "variance_ratio": 1.0,
    "correlation": 0.0,
    "tail_df": 1e4,
    "outlier": 0.0,
    "signal": 1.0,
    "scale": 1.0,
    "smooth": 0.0,
    "positive": 0.0,
    "pattern": 0.0,
    "censored": 0.0,
    "slice_limits": 0.0,
}
# Norms of omitted signal, in units of the root of the parameter count: the fit's own error.
NORMS = [0.3, 0.6, 0.9, 1.3, 4.0]
# Each row has the parameter that it varies, its strengths, and any fixed parameters.
DEPARTURES: dict[str, tuple[str, list[float], dict[str, float]]] = {
    "rank too low": ("omitted", NORMS, {}),
    "rank too low in one mode": ("omitted_in_one_mode", NORMS, {}),
    "rank too high": ("last_weight", [1.0, 0.1, 0.05, 0.02, 0.0], {}),
    "constant offset": ("offset", NORMS, {}),
    "slice offsets": ("slice_offset", NORMS, {}),
    "unequal variances": ("variance_ratio", [1.2, 1.5, 2.0, 4.0, 25.0], {}),
    "unequal variances, smooth": ("variance_ratio", [1.2, 1.5, 2.0, 4.0, 25.0], {"smooth": 1.0}),
    "correlated noise": ("correlation", [0.02, 0.04, 0.07, 0.15, 0.5], {}),
    "correlated noise, smooth": ("correlation", [0.02, 0.04, 0.07, 0.15, 0.5], {"smooth": 1.0}),
    "heavy tails": ("tail_df", [10.0, 5.0, 4.0, 3.0, 2.2], {}),
    "one outlier": ("outlier", [6.0, 12.0, 25.0, 60.0, 1000.0], {}),
    "strong signal": ("signal", [100.0, 1e3, 3e3, 1e4, 1e5], {}),
    "extreme scale": ("scale", [1e-20, 1e-10, 1e5, 1e10, 1e20], {}),
}
CENSORED_SHARES, PATTERNS = [0.01, 0.03, 0.1, 0.2, 0.4], [1.0, 2.0, 3.0, 4.0, 5.0]
# Further rows for the models with a mask. The patterns are those of `sample_mask`.
MASK_DEPARTURES: dict[str, tuple[str, list[float], dict[str, float]]] = {
    "mask patterns": ("pattern", PATTERNS, {}),
    "mask patterns, smooth": ("pattern", PATTERNS, {"smooth": 1.0}),
    "censoring": ("censored", CENSORED_SHARES, {}),
    "censoring alone": ("censored", CENSORED_SHARES, {"missing": 0.0}),
    "censoring alone, positive": ("censored", CENSORED_SHARES, {"missing": 0.0, "positive": 1.0}),
    "censoring alone, by slice": (
        "censored",
        CENSORED_SHARES,
        {"missing": 0.0, "slice_limits": 1.0},
    ),
}
STATEMENTS = ("regions", "loadings", "entries", "weights", "correlations", "intercept")
RANK, UNIT_COUNT, POPULATION_SIZE = 2, 100, 20_000


def sample_factors(key: Array, shape: tuple, smooth: float) -> list[Array]:
    """Return RANK + 1 orthonormal columns a mode. Smooth ones are largest in the first slices."""
    factors = []
    for mode, size in enumerate(shape):
        columns = jax.random.normal(jax.random.fold_in(key, mode), (size, RANK + 1))
        positions = jnp.linspace(0, 1, size)[:, None]
        waves = jnp.exp(-2 * positions) * jnp.cos(jnp.pi * positions * jnp.arange(RANK + 1))
        factors.append(jnp.linalg.qr(jnp.where(smooth, waves + 0.05 * columns, columns))[0])
    return factors


def build_truth(
    key: Array, shape: tuple, weight: float, unit: float, departure: dict
) -> tuple[jt.CP, Array]:
    """Return the leading components, and the whole mean, with the omitted signal in `unit`s."""
    factors = sample_factors(key, shape, departure["smooth"])
    weights = departure["signal"] * weight * jnp.array([1.5, departure["last_weight"]])
    leading = [factor[:, :RANK] for factor in factors]
    truth = jt.CP(weights, [jnp.where(departure["positive"], abs(f), f) for f in leading])
    flat = [jnp.full(size, size**-0.5) for size in shape]
    last = [factor[:, RANK] for factor in factors]
    terms = {
        "omitted": last,
        "omitted_in_one_mode": [last[0], factors[1][:, 0], *(f[:, 1] for f in factors[2:])],
        "offset": flat,
        "slice_offset": [flat[0], last[1], *flat[2:]],
    }
    omitted = sum(
        departure[name] * compute_outer_product(vectors) for name, vectors in terms.items()
    )
    return truth, truth.to_tensor() + unit * omitted


def sample_noise(key: Array, shape: tuple, departure: dict, noisy_mode: int = 1) -> Array:
    """Draw noise. The first quarter of the slices of `noisy_mode` has the larger variance."""
    noise_key, index_key = jax.random.split(key)
    size = shape[noisy_mode]
    variances = jnp.where(jnp.arange(size) < size / 4, departure["variance_ratio"], 1)
    sigma = jnp.sqrt(variances / variances.mean()).reshape(
        [-1 if j == noisy_mode else 1 for j in range(len(shape))]
    )
    correlations = jnp.full(len(shape), departure["correlation"])
    options = {"df": departure["tail_df"], "autocorrelation": correlations}
    noise = jt.random.observe(noise_key, jnp.zeros(shape), sigma, **options)
    index = jax.random.randint(index_key, (), 0, noise.size)
    return noise.ravel().at[index].add(departure["outlier"]).reshape(shape)


def check_subspaces(inference: Any, truth: Any, modes: range) -> dict[str, Array]:
    """Return the coverage of the regions and loadings of a Tucker or a CP inference."""
    if isinstance(inference.model, jt.CP):
        factors = jt.align(truth, inference.model).factors
        regions = [
            inference.vector(j, k).contains(factors[j][:, k]) for j in modes for k in range(RANK)
        ]
    else:
        tucker = jt.Tucker(jnp.ones(inference.model.rank), truth.factors)
        factors = jt.align(tucker, inference.model).factors
        regions = [inference.subspace(j).contains(factors[j]) for j in modes]
    loadings = [inference.loadings(j).contains(factors[j]).mean() for j in modes]
    means = {"regions": jnp.array(regions).mean(), "loadings": jnp.array(loadings).mean()}
    return means | summarize_checks(inference.checks)


def summarize_checks(checks: Any) -> dict[str, Array]:
    """Return whether there is a claim, and whether any test of an assumption rejects."""
    rejections = [test.rejected for test in checks.tests.values()]
    return {"claim": checks.passed, "rejected": jnp.stack(rejections).any()}


def fit_and_infer(tensor: Array, is_cp: bool, noise: Any) -> Any:
    """Return the inference for a fit of rank RANK."""
    if is_cp:
        return jt.infer_cp(jt.orthogonal_cp(tensor, RANK), tensor, noise=noise)
    return jt.infer_tucker(jt.hooi(tensor, RANK), tensor, noise=noise)


def replicate_entries(
    key: Array, shape: tuple, is_cp: bool, noise: str, **departure: float
) -> dict:
    """Fit a model whose noise is assumed independent between entries."""
    truth_key, noise_key = jax.random.split(key)
    unit = math.sqrt(count_tucker_parameters(shape, (RANK,) * len(shape)))
    truth, mean = build_truth(truth_key, shape, 8 * sum(map(math.sqrt, shape)), unit, departure)
    scale = departure["scale"]
    inference = fit_and_infer(
        scale * (mean + sample_noise(noise_key, shape, departure)), is_cp, noise
    )
    outputs = check_subspaces(inference, truth, range(len(shape)))
    return outputs | {"entries": inference.entries().contains(scale * mean).mean()}


def sample_mask(key: Array, tensor: Array, departure: dict) -> Array:
    """Hide the `censored` share of the lowest values, and the `missing` share by a `pattern`.

    The patterns hide: 0, random entries; 1, fibres of the last mode; 2, more entries of later
    slices; 3, a corner of two modes, and random entries; 4, runs of three; 5, fibres of mode 0.
    """
    missing, draws = departure["missing"], jax.random.uniform(key, tensor.shape)
    first, second, *_ = jnp.ix_(*(jnp.linspace(0, 1, size) for size in tensor.shape))
    run_starts = np.arange(len(tensor)) // 3 * 3
    patterns = [
        draws >= missing,
        draws[..., :1] >= missing,
        draws >= missing + (1 - missing) * (first - 0.5),
        (draws >= 1 - (1 - missing) / 0.75) & ((first < 0.5) | (second < 0.5)),
        draws[run_starts] >= missing,
        draws[:1] >= missing,
    ]
    mask = jnp.stack(jnp.broadcast_arrays(*patterns))[jnp.int32(departure["pattern"])]
    other_modes = (0, *range(2, tensor.ndim))
    slice_limits = jnp.quantile(tensor, departure["censored"], other_modes, keepdims=True)
    limit = jnp.quantile(tensor, departure["censored"])
    return mask & (tensor >= jnp.where(departure["slice_limits"], slice_limits, limit))


def replicate_masked(key: Array, shape: tuple, is_cp: bool, **departure: float) -> dict:
    """Fit `hooi` or `fit_cp` from the truth. Signals grow so that their observed norms stay."""
    truth_key, noise_key, mask_key = jax.random.split(key, 3)
    gain, scale = (1 - departure["missing"]) ** -0.5, departure["scale"]
    unit = gain * math.sqrt(count_tucker_parameters(shape, (RANK,) * len(shape)))
    weight = gain * 8 * sum(map(math.sqrt, shape))
    truth, mean = build_truth(truth_key, shape, weight, unit, departure)
    tensor = mean + sample_noise(noise_key, shape, departure)
    estimator, infer = (jt.fit_cp, jt.infer_cp) if is_cp else (jt.hooi, jt.infer_tucker)
    mask = sample_mask(mask_key, tensor, departure)
    inference = infer(estimator(scale * tensor, RANK, mask=mask, init=truth.factors), noise="iid")
    outputs = check_subspaces(inference, truth, range(len(shape)))
    return outputs | {"entries": inference.entries().contains(scale * mean).mean()}


def sample_units(key: Array, count: int, shape: tuple, departure: dict) -> Array:
    """Draw units along mode 0. The scores and the noise of neighbours have the `correlation`."""
    score_key, noise_key = jax.random.split(key)
    factors = sample_factors(jax.random.key(0), shape[1:], departure["smooth"])
    unit = math.sqrt(count_tucker_parameters(shape, (RANK,) * len(shape)) / UNIT_COUNT)
    serial = jnp.array([departure["correlation"], 0])
    scores = jt.random.observe(score_key, jnp.zeros((count, RANK + 2)), autocorrelation=serial)
    weights = 10 * departure["signal"] * jnp.array([1.5, departure["last_weight"]])
    weights = jnp.append(weights, unit * departure["omitted"])
    tensor = jt.CP(weights, [scores[:, :-1], *factors]).to_tensor()
    tensor += (
        unit
        * departure["omitted_in_one_mode"]
        * compute_outer_product([scores[:, -1], factors[0][:, 0], factors[1][:, 1]])
    )
    offsets = (
        departure["offset"] * shape[1] ** -0.5 + departure["slice_offset"] * factors[0][:, -1:]
    )
    noise = sample_noise(noise_key, (count, *shape[1:]), departure)
    return tensor + unit * offsets * shape[2] ** -0.5 + noise


@functools.partial(jax.jit, static_argnames=("shape", "is_cp"))
def fit_population(shape: tuple, is_cp: bool, departure: dict) -> Array:
    """Return the stacked factors of the fit to a large sample: the target of the statements."""
    tensor = sample_units(jax.random.key(1), POPULATION_SIZE, shape, departure | {"outlier": 0.0})
    fit = (jt.orthogonal_cp if is_cp else jt.hooi)(tensor, RANK)
    return jnp.vstack(fit.model.factors[1:])


def replicate_units(
    key: Array, shape: tuple, is_cp: bool, target: Array, **departure: float
) -> dict:
    """Fit a model whose units along mode 0 are assumed independent."""
    tensor = departure["scale"] * sample_units(key, shape[0], shape, departure)
    inference = fit_and_infer(tensor, is_cp, jt.IndependentSlices(0))
    factors = jnp.split(target, [shape[1]])
    # Only the other modes' factors are compared, so the fit supplies the scores.
    truth = jt.CP(jnp.ones(RANK), [inference.model.factors[0], *factors])
    return check_subspaces(inference, truth, range(1, len(shape)))


def replicate_regression(key: Array, shape: tuple, noise: str, **departure: float) -> dict:
    """Fit a regression. The variance grows with the signal, and `smooth` correlates X serially."""
    truth_key, design_key, noise_key = jax.random.split(key, 3)
    parameter_count = count_tucker_parameters(shape, (RANK,) * len(shape), True)
    count = 10 * parameter_count
    unit = math.sqrt(parameter_count / (count - parameter_count))
    weight = 8 * sum(map(math.sqrt, shape)) / math.sqrt(count - parameter_count)
    truth, mean = build_truth(truth_key, shape, weight, unit, departure)
    serial = jnp.zeros(len(shape) + 1).at[0].set(0.7 * departure["smooth"])
    X = jt.random.observe(design_key, jnp.zeros((count, *shape)), autocorrelation=serial)
    signal = jnp.tensordot(X, mean, len(shape), precision="highest")
    is_noisy = jnp.abs(signal) > 1.15 * jnp.linalg.norm(mean)
    variances = jnp.where(is_noisy, departure["variance_ratio"], 1)
    errors = sample_noise(noise_key, (count, 1), departure | {"variance_ratio": 1.0})[:, 0]
    y = departure["scale"] * (signal + errors * jnp.sqrt(variances / variances.mean()))
    inference = jt.infer_regression(jt.tucker_regression(X, y, RANK), X, y, noise=noise)
    regions = [inference.subspace(j).contains(factor) for j, factor in enumerate(truth.factors)]
    return summarize_checks(inference.checks) | {
        "regions": jnp.array(regions).mean(),
        "entries": inference.entries().contains(departure["scale"] * mean).mean(),
        "intercept": inference.intercept.contains(0.0),
    }


def replicate_spikes(key: Array, shape: tuple, **departure: float) -> dict:
    """Fit symmetric spikes of correlation 0.5. An omitted one has that correlation with both."""
    truth_key, noise_key = jax.random.split(key)
    size, order = shape[0], len(shape)
    unit, gram = math.sqrt(RANK * size), (1 + jnp.eye(RANK + 1)) / 2
    basis = sample_factors(truth_key, shape[:1], departure["smooth"])[0]
    vectors = jnp.matmul(basis, jnp.linalg.cholesky(gram).T, precision="highest")
    weights = 8 * math.sqrt(size) * departure["signal"] * jnp.array([1.5, departure["last_weight"]])
    truth = jt.CP(weights, [vectors[:, :RANK]] * order)
    flat = [jnp.full(size, size**-0.5)] * order
    omitted = departure["omitted"] * compute_outer_product([vectors[:, RANK]] * order)
    omitted += departure["offset"] * compute_outer_product(flat)
    omitted += departure["slice_offset"] * compute_outer_product([basis[:, RANK], *flat[1:]])
    omitted += departure["omitted_in_one_mode"] * compute_outer_product(
        [basis[:, RANK], *(basis[:, k % RANK] for k in range(order - 1))]
    )
    tensor = truth.to_tensor() + unit * omitted + sample_noise(noise_key, shape, departure)
    tensor = departure["scale"] * jt.symmetrize(tensor)
    fit = jt.symmetric_cp(tensor, RANK)
    inference = jt.infer_spikes(fit, tensor)
    return summarize_checks(inference.checks) | {
        "weights": inference.weights.contains(departure["scale"] * weights).mean(),
        "correlations": inference.correlations.contains(gram[:RANK, :RANK])[0, 1],
    }


SHAPE, UNIT_SHAPE, COVARIATE_SHAPE = (20, 15, 12), (UNIT_COUNT, 10, 8), (7, 6, 5)
MODELS: dict[str, tuple[Callable, dict[str, Any]]] = {
    "tucker": (replicate_entries, {"shape": SHAPE, "is_cp": False, "noise": "iid"}),
    "heteroskedastic": (
        replicate_entries,
        {"shape": SHAPE, "is_cp": False, "noise": "heteroskedastic"},
    ),
    "cp": (replicate_entries, {"shape": SHAPE, "is_cp": True, "noise": "iid"}),
    "tucker-missing-50": (replicate_masked, {"shape": SHAPE, "is_cp": False, "missing": 0.5}),
    "tucker-missing-80": (replicate_masked, {"shape": SHAPE, "is_cp": False, "missing": 0.8}),
    "cp-missing-50": (replicate_masked, {"shape": SHAPE, "is_cp": True, "missing": 0.5}),
    "cp-missing-80": (replicate_masked, {"shape": SHAPE, "is_cp": True, "missing": 0.8}),
    "tucker-slices": (replicate_units, {"shape": UNIT_SHAPE, "is_cp": False}),
    "cp-slices": (replicate_units, {"shape": UNIT_SHAPE, "is_cp": True}),
    "regression": (replicate_regression, {"shape": COVARIATE_SHAPE, "noise": "iid"}),
    "regression-sandwich": (
        replicate_regression,
        {"shape": COVARIATE_SHAPE, "noise": "heteroskedastic"},
    ),
    "spikes": (replicate_spikes, {"shape": (20, 20, 20)}),
}


def run_model(name: str, replicate_count: int, shape: tuple | None) -> Iterator[dict[str, Any]]:
    """Yield one record for each cell."""
    replicate, settings = MODELS[name]
    settings = settings | {"shape": shape or settings["shape"]}
    labels, design = [], []
    rows = DEPARTURES | (MASK_DEPARTURES if replicate is replicate_masked else {})
    for row, (parameter, strengths, fixed) in rows.items():
        for column, strength in enumerate(strengths):
            departure = CORRECT | fixed | {parameter: strength}
            if replicate is replicate_units:
                departure["target"] = np.asarray(fit_population(**settings, departure=departure))
            labels.append({"model": name, "departure": row, "column": column, "strength": strength})
            design.append(settings | departure)
    result = jt.simulate(replicate, design, n_replicates=replicate_count, seed=0, progress=False)
    for index, label in enumerate(labels):
        means = {name: 100 * float(result[name][index].mean()) for name in result}
        shares = {"claims": means.pop("claim"), "rejections": means.pop("rejected")}
        misses = {kind: 100 - coverage for kind, coverage in means.items()}
        worst = max(misses, key=misses.__getitem__)
        yield label | shares | misses | {"misses": misses[worst], "statement": worst}


def format_report(cells: pd.DataFrame) -> str:
    """Return one model's table, its rejections of correct models, and its cells above 10%."""
    texts = [f"{c.strength:g}: {c.claims:.0f}/{c.misses:.1f}" for c in cells.itertuples()]
    table = cells.assign(text=texts).pivot(index="departure", columns="column", values="text")
    kinds = [kind for kind in STATEMENTS if kind in cells]
    maxima = cells.groupby("departure", sort=False)[kinds].max().round(1)
    is_correct = cells.departure.str.startswith(("mask patterns", "extreme scale"))
    lines = [
        f"{cells.model[0]} (strength: claims/misses)",
        table.loc[maxima.index].join(maxima).to_string(index_names=False),
        f"The tests reject {cells.rejections[is_correct].mean():.1f}% of correct models.",
    ]
    for cell in cells[cells.misses > 10].itertuples():
        lines.append(f"Above 10%: {cell.departure}, {texts[cell.Index]}, {cell.statement}")
    return "\n".join(lines)


def main() -> None:
    """Print one table for each model, and the cells whose misses exceed 10%."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--shape", type=int, nargs="+", help="in place of each model's default")
    options = parser.parse_args()
    for name in options.models:
        shape = options.shape and tuple(options.shape)
        cells = pd.DataFrame(run_model(name, options.replicates, shape))
        print(format_report(cells), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
