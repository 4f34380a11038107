"""Coverage of 95% statements about general CP fits: python -m benchmarks.general_cp_coverage

iid      Gaussian noise, with the plain formulas as the control
checks   How often each check withholds the claims of a wrong model
slices   IndependentSlices, with correlated noise
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxtensor as jt
from jaxtensor.montecarlo import Result
from jaxtensor.studies.general_cp import measure_coverage, scale_to_margin


class Case(NamedTuple):
    """A model, and its conditions: the congruence, the signal margin and a key of `MASKS`."""

    shape: tuple[int, ...]
    ratios: tuple[float, ...]
    conditions: list[tuple[float, float, str]]
    nonnegative: tuple[int, ...] = ()


# The fraction of missing entries. `draw_mask` follows this order.
MASKS = {"random": 0.25, "sparse": 0.6, "fibres": 0.35, "corner": 0.35, "dropout": 0.45}
LEVELS = [(0.2, 1.2, ""), (0.6, 1.6, ""), (0.85, 4.0, "")]
IID_CASES = {
    "cube": Case((24, 17, 13), (3.0, 2.0, 1.0), [*LEVELS, (0.2, 1.0, ""), (0.95, 10.0, "")]),
    "long": Case((90, 9, 7), (1.0, 1.0), LEVELS),
    "order-4": Case((9, 12, 6, 8), (2.0, 1.0, 1.0), LEVELS),
    "rank-8": Case((7, 6, 7), (1.0,) * 8, [(0.0, 4.0, ""), (0.0, 12.0, "")]),
    "masks": Case(
        (19, 14, 11), (2.0, 1.5, 1.0), [(*x, m) for m in MASKS for x in ((0.3, 1.7), (0.7, 4.0))]
    ),
    "bounds": Case(
        (21, 16, 12), (2.0, 1.5, 1.0), [(0.0, 2.0, ""), (0.0, 8.0, ""), (0.4, 3.0, "")], (0, 1, 2)
    ),
    "one-bound": Case((17, 13, 9), (1.5, 1.0), [(0.0, 3.0, "fibres"), (0.4, 3.0, "random")], (1,)),
}


def draw_mask(key: jax.Array, shape: tuple[int, ...], index: int) -> jax.Array:
    """Remove random entries, whole fibres, a corner of two modes, or each slice's last columns."""
    uniform, missing = jax.random.uniform(key, shape), jnp.array(list(MASKS.values()))[index]
    rows, columns = ((jnp.arange(size) + 0.5) / size for size in shape[-2:])
    masks = [
        uniform >= missing,
        uniform >= missing,
        uniform[..., :1] >= missing,
        rows[:, None] + columns >= jnp.sqrt(2 * missing),
        columns <= 1 - 2 * missing * uniform[:, :1, :1],
    ]
    return jnp.stack([jnp.broadcast_to(mask, shape) for mask in masks])[index]


def replicate_iid(
    key: jax.Array, name: str, congruence: float, margin: float, mask_index: jax.Array
) -> dict[str, jax.Array]:
    """Return the coverage of both methods, on a fresh truth and mask."""
    case, keys = IID_CASES[name], jax.random.split(key, 4)
    rank, mask = len(case.ratios), None
    truth = jt.random.cp(
        keys[0], case.shape, rank, case.ratios, congruence=congruence, nonnegative=case.nonnegative
    )
    if case.conditions[0][2]:
        mask = draw_mask(keys[2], case.shape, mask_index.astype(int))
        margin /= jnp.sqrt(jnp.mean(mask))
    truth = scale_to_margin(truth, margin)
    tensor = jt.random.observe(keys[1], truth)
    fit = jt.fit_cp(tensor, rank, mask=mask, nonnegative=case.nonnegative)
    inference = jt.infer_cp(fit, tensor, noise="iid")
    plain = measure_coverage(
        jt.infer_cp(fit, noise="iid", check_residual=False, method="asymptotic"), truth
    )
    contrast = jax.random.normal(keys[3], case.shape)
    forms = inference.linear_form(0, contrast.ravel()[: case.shape[0]])
    true_forms = contrast.ravel()[: case.shape[0]] @ jt.align(truth, fit).factors[0]
    checks = inference.checks
    return measure_coverage(inference, truth) | {
        "forms": jnp.mean(forms.contains(true_forms)),
        "functional": inference.functional(contrast).contains(
            jnp.sum(contrast * truth.to_tensor())
        ),
        "plain regions": plain["regions"],
        "plain weights": plain["weights"],
        "claim": checks.passed,
        "rejected": jnp.stack([test.rejected for test in checks.tests.values()]).any(),
        "unconverged": ~checks.converged,
    }


def tabulate_claims(result: Result, labels: Sequence[str], rates: tuple[str, ...]) -> pd.DataFrame:
    """Return the percentages of `rates` among all replicates, and of the rest among claims."""
    rows = []
    for index, claim in enumerate(result["claim"]):
        row = {}
        for name in result.values:
            values = result[name][index] if name in rates else result[name][index][claim]
            row[name] = round(100 * float(values.mean()), 1) if len(values) >= 30 else np.nan
        rows.append(row)
    return pd.DataFrame(rows, labels)


def run_conditions(replicate: Callable, design: list[dict], n_replicates: int) -> Result:
    """Simulate a design, and print how long that took."""
    result = jt.simulate(replicate, design, n_replicates=n_replicates, seed=1, progress=False)
    print(f"compiled in {result.compile_seconds:.0f} s, ran in {result.run_seconds:.0f} s")
    return result


def measure_iid(name: str, n_replicates: int) -> pd.DataFrame:
    """Return the table of one case under iid noise."""
    conditions = IID_CASES[name].conditions
    design = [
        {"name": name, "congruence": c, "margin": m, "mask_index": float([*MASKS, ""].index(mask))}
        for c, m, mask in conditions
    ]
    result = run_conditions(replicate_iid, design, n_replicates)
    labels = [f"{name} c={c} margin={margin} {mask}" for c, margin, mask in conditions]
    return tabulate_claims(result, labels, ("claim", "rejected", "unconverged"))


CHECK_SHAPE, CHECK_CASES = (15, 13, 11), {"complete": 0.0, "half-missing": 0.5}
DEPARTURES = (
    "none",
    "pure noise",
    "one too many",
    "one too many, signal x 30",
    "two equal vectors",
    "border rank",
    "one too few",
    "one too few, weak",
    "offset 0.3",
    "correlation 0.3",
    "sigma from 1 to 3",
    "t(5) noise",
)


def replicate_checks(key: jax.Array, name: str, departure: jax.Array) -> dict[str, jax.Array]:
    """Fit rank 3 to data with one of `DEPARTURES`. Coverage is of the three leading components."""
    keys, missing = jax.random.split(key, 3), CHECK_CASES[name]
    flags = dict(zip(DEPARTURES, departure == jnp.arange(len(DEPARTURES)), strict=True))
    weights, factors = jt.random.cp(keys[0], CHECK_SHAPE, 4, 1.0, congruence=0.4)
    is_excess = flags["one too many"] | flags["one too many, signal x 30"]
    omitted = 0.7 * flags["one too few"] + 0.2 * flags["one too few, weak"]
    weights = jnp.array([2.0, 1.5, 1.0 - is_excess, omitted]) * 50 / math.sqrt(1 - missing)
    weights *= ~flags["pure noise"] * (1 + 29 * flags["one too many, signal x 30"])
    repeated = factors[0][:, jnp.array([0, 0, 2, 3])]
    factors[0] = jnp.where(flags["two equal vectors"], repeated, factors[0])
    columns = [[0, 0, 1, 2], [0, 1, 0, 2], [1, 0, 0, 2]]
    border = jt.CP(
        jnp.full(4, weights[2]), [f[:, c] for f, c in zip(factors, columns, strict=True)]
    )
    signal = jnp.where(
        flags["border rank"], border.to_tensor(), jt.CP(weights, factors).to_tensor()
    )
    correlations = jnp.full(3, 0.3 * flags["correlation 0.3"])
    noise = jt.random.observe(keys[1], jnp.zeros(CHECK_SHAPE), autocorrelation=correlations)
    noise = jnp.where(flags["t(5) noise"], jt.random.observe(keys[1], 0 * noise, df=5), noise)
    noise *= 1 + flags["sigma from 1 to 3"] * jnp.linspace(0, 2, CHECK_SHAPE[-1])
    tensor = signal + noise + 0.3 * flags["offset 0.3"]
    mask = jax.random.uniform(keys[2], CHECK_SHAPE) >= missing if missing else None
    inference = jt.infer_cp(jt.fit_cp(tensor, 3, mask=mask), tensor, noise="iid")
    checks, truth = inference.checks, jt.CP(weights[:3], [factor[:, :3] for factor in factors])
    return measure_coverage(inference, truth) | {
        "claim": checks.passed,
        "degenerate": checks.degenerate,
        "weak": checks.weak_signal,
        "rejected": jnp.stack([test.rejected for test in checks.tests.values()]).any(),
    }


def measure_checks(name: str, n_replicates: int) -> pd.DataFrame:
    """Return the share of claims, and of each reason, under each departure."""
    design = [{"name": name, "departure": float(index)} for index in range(len(DEPARTURES))]
    result = run_conditions(replicate_checks, design, n_replicates)
    return tabulate_claims(result, DEPARTURES, ("claim", "degenerate", "weak", "rejected"))


class SliceCase(NamedTuple):
    """A sample of slices, and its (congruence, scale of the weakest scores) pairs."""

    n_units: int
    conditions: list[tuple[float, float]]
    nonnegative: bool = False
    mask_shape: tuple[int, ...] | None = None
    method: str = "calibrated"


SLICE_SHAPE, POPULATION_SIZE = (11, 9), 20_000
SLICE_CASES = {
    "complete": SliceCase(80, [(0.4, 5.0), (0.4, 15.0), (0.85, 30.0)]),
    "bounds-mask": SliceCase(40, [(0.0, 8.0), (0.5, 12.0)], True, SLICE_SHAPE),
    "bounds-fibres": SliceCase(80, [(0.0, 5.0), (0.0, 20.0), (0.5, 12.0)], True, (11, 1)),
    "bounds-bootstrap": SliceCase(80, [(0.0, 8.0), (0.5, 12.0)], True, method="bootstrap"),
}


def fit_slices(
    key: jax.Array, case: SliceCase, n_units: int, factors: list[jax.Array], strength: float
) -> tuple[jt.Fit, jax.Array]:
    """Draw units with AR(1) noise, a fifth missing if masked, and fit them from the truth."""
    keys = jax.random.split(key, 3)
    scores = jax.random.normal(keys[0], (n_units, 3))
    # A third of the non-negative scores is zero.
    scores = jnp.maximum(scores + 0.43, 0) if case.nonnegative else scores
    truth = jt.CP(strength * jnp.array([2.0, 1.5, 1.0]), [scores, *factors])
    tensor = jt.random.observe(keys[1], truth, autocorrelation=[0.0, 0.6, 0.6])
    mask = case.mask_shape and jax.random.uniform(keys[2], (n_units, *case.mask_shape)) >= 0.2
    return jt.fit_cp(tensor, 3, nonnegative=case.nonnegative, mask=mask, init=truth), tensor


def replicate_slices(
    key: jax.Array, name: str, strength: float, truth: jax.Array, target: jax.Array
) -> dict[str, jax.Array]:
    """Compare with `target`: the population's weights, above its two stacked factors."""
    case, (data_key, bootstrap_key) = SLICE_CASES[name], jax.random.split(key)
    factors = jnp.split(truth, SLICE_SHAPE[:1])
    fit, tensor = fit_slices(data_key, case, case.n_units, factors, strength)
    options = {"method": case.method, "key": bootstrap_key, "n_draws": 39}
    inference = jt.infer_cp(fit, tensor, noise=jt.IndependentSlices(0), **options)
    population = jt.CP(target[0], jnp.split(target[1:], SLICE_SHAPE[:1]))
    weights, vectors = jt.align(population, inference.model.factors[1:])
    regions, loadings = [], []
    for mode, factor in enumerate(vectors, 1):
        regions += [inference.vector(mode, k).contains(factor[:, k]) for k in range(3)]
        loadings.append(inference.loadings(mode).contains(factor))
    covered, is_zero = jnp.concatenate(loadings), jnp.concatenate(vectors) == 0
    return {
        "claim": inference.checks.passed,
        "zeros": jnp.mean(is_zero),
        "regions": jnp.mean(jnp.stack(regions)),
        "weights": jnp.mean(inference.weights.contains(jnp.abs(weights))),
        "weight claims": jnp.isfinite(inference.weights.standard_error).all(),
        "nonzero loadings": jnp.mean(covered, where=~is_zero),
        "loadings": jnp.mean(covered),
    }


def measure_slices(name: str, n_replicates: int) -> pd.DataFrame:
    """Return the table of one case, whose target is the fit to a large sample."""
    case, design, keys = SLICE_CASES[name], [], jax.random.split(jax.random.key(0))
    for congruence, strength in case.conditions:
        options = {"congruence": congruence, "nonnegative": case.nonnegative}
        factors = jt.random.cp(keys[0], SLICE_SHAPE, 3, 1.0, **options).factors
        model = fit_slices(keys[1], case, POPULATION_SIZE, factors, strength)[0].model
        weights = model.weights * math.sqrt(case.n_units / POPULATION_SIZE)
        arrays = {"truth": np.vstack(factors), "target": np.vstack([weights, *model.factors[1:]])}
        design.append({"name": name, "strength": strength} | arrays)
    labels = [f"{name} c={congruence} score={score}" for congruence, score in case.conditions]
    result = run_conditions(replicate_slices, design, n_replicates)
    return tabulate_claims(result, labels, ("claim", "zeros"))


SECTIONS = {
    "iid": (measure_iid, IID_CASES),
    "checks": (measure_checks, CHECK_CASES),
    "slices": (measure_slices, SLICE_CASES),
}


def main() -> None:
    """Print one table for each chosen case."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("cases", nargs="*", help="by default, all of the section's")
    parser.add_argument("--replicates", type=int, default=400)
    options = parser.parse_args()
    measure, cases = SECTIONS[options.section]
    for name in options.cases or cases:
        print(measure(name, options.replicates).to_string(), flush=True)


if __name__ == "__main__":
    main()
