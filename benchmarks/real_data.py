"""Inference from independent slices: python -m benchmarks.real_data PART [CASE ...].

coverage  regions and intervals under AR(1) noise
halves    disagreement of random halves of real tensors, and coverage with them as the population
checks    how often the residual checks reject iid noise
speed     the bootstrap against a loop over TensorLy
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tensorly.datasets as datasets
from tensorly.decomposition import tucker

import jaxtensor as jt
from jaxtensor.core.executables import select_route

UNITS = jt.IndependentSlices(0)
POPULATION = 40_000
# Name: model, units, share missing, method, replicates.
SIMULATIONS = {
    "tucker": ("tucker", 100, 0.0, "calibrated", 500),
    "tucker-12": ("tucker", 12, 0.0, "calibrated", 500),
    "tucker-masked": ("tucker", 100, 0.2, "calibrated", 300),
    "cp": ("cp", 100, 0.0, "calibrated", 300),
    "bootstrap": ("tucker", 100, 0.0, "bootstrap", 200),
    "blocks": ("tucker", 240, 0.0, "calibrated", 500),
}
# In the case "blocks", neighbouring slices have this correlation, and units this many slices.
SERIAL_CORRELATION, BLOCK = 0.5, 12
# Name: data set, rank, pairs of halves, method.
HALVES = {
    "covid": ("covid", (2, 2, 2), 300, "calibrated"),
    "kinetic": ("kinetic", (3, 2, 2, 3), 80, "calibrated"),
    "pines-2": ("pines", (2, 2, 2), 80, "calibrated"),
    "pines-3": ("pines", (3, 3, 2), 80, "calibrated"),
}
IID_SHAPES = {
    "cube": ((30, 30, 30), (3, 3, 3)),
    "small": ((6, 5, 4), (2, 2, 2)),
    "long": ((2000, 4, 4), (2, 2, 2)),
    "matrix": ((40, 12), (2, 2)),
    "order-4": ((13, 4, 12, 8), (2, 2, 2, 2)),
}


def load(name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a real tensor and its mask."""
    if name == "kinetic":
        data = datasets.load_kinetic()
        return data.tensor, ~data.missing_values_position
    if name == "il2":
        tensor = datasets.load_IL2data().tensor
        return tensor, ~np.isnan(tensor)
    if name == "pines":
        return datasets.load_indian_pines().tensor[:, :, ::5].astype(float), None
    return datasets.load_covid19_serology().tensor, None


def smooth(size: int, rank: int) -> jax.Array:
    """Return the slowest cosines, on which correlated noise weighs most."""
    waves = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(rank)) / size)
    return jnp.asarray(waves / np.linalg.norm(waves, axis=0))


def sample(
    key: jax.Array, n_units: int, strength: float, missing: float, serial: float = 0.0
) -> tuple[Any, Any]:
    """Draw 20 x 16 slices with two smooth components, under AR(1) noise of 0.6 in both modes."""
    keys = jax.random.split(key, 3)
    scores = jax.random.normal(keys[0], (n_units, 2))
    if serial:
        scores = jt.random.observe(keys[0], 0 * scores, autocorrelation=(serial, 0))
    factors = [scores, smooth(20, 2), smooth(16, 2)]
    truth = jt.CP(strength * jnp.array([1.5, 1.0]), factors)
    tensor = jt.random.observe(keys[1], truth, autocorrelation=(serial, 0.6, 0.6))
    return tensor, jax.random.uniform(keys[2], tensor.shape) >= missing if missing else None


def coverage(name: str) -> Iterator[dict[str, Any]]:
    model, n_units, missing, method, n_replicates = SIMULATIONS[name]
    estimator, infer = (
        (jt.hooi, jt.infer_tucker) if model == "tucker" else (jt.orthogonal_cp, jt.infer_cp)
    )

    serial, block = (SERIAL_CORRELATION, BLOCK) if name == "blocks" else (0.0, None)
    units = jt.IndependentSlices(0, block=block)

    def replicate(key: jax.Array, strength: float, targets: list[jax.Array]) -> dict[str, Any]:
        data_key, draw_key = jax.random.split(key)
        tensor, mask = sample(data_key, n_units, strength, missing, serial)
        fit = estimator(tensor, 2, mask=mask)
        inference = infer(fit, tensor, noise=units, method=method, key=draw_key)
        fitted, outputs = inference.model.factors, {"claim": inference.checks.passed}
        target = jt.align(type(fit.model)(fit.model[0], [fitted[0], *targets]), fitted).factors
        outputs["loadings"] = jnp.mean(inference.loadings(1).contains(target[1]))
        outputs["dependent units"] = inference.checks.dependent_units
        if model == "cp":
            regions = [inference.vector(1, k).contains(target[1][:, k]) for k in range(2)]
            return outputs | {"region": jnp.mean(jnp.stack(regions))}
        outputs["region"] = inference.subspace(1).contains(target[1])
        outputs["joint"] = inference.subspaces().contains(target)
        outputs["signal"] = inference.subspace(1).contains(smooth(20, 2))
        if not missing:
            outputs["iid"] = (
                jt.infer_tucker(fit, noise="iid", check_residual=False)
                .subspace(1)
                .contains(target[1])
            )
        return outputs

    run = jax.jit(lambda keys, *given: jax.lax.map(lambda key: replicate(key, *given), keys))
    for strength in (2.0, 4.0, 20.0) if name == "tucker" else (4.0, 20.0):
        tensor, mask = sample(jax.random.key(0), POPULATION, strength, missing)
        start = [jnp.ones((POPULATION, 2)).at[::2, 0].set(0), smooth(20, 2), smooth(16, 2)]
        targets = estimator(tensor, 2, mask=mask, init=start, tol=1e-5).model.factors[1:]
        keys = jax.random.split(jax.random.key(1), n_replicates)
        outputs = pd.DataFrame(jax.device_get(run(keys, strength, targets)))
        among_claims = outputs[outputs.pop("claim")]
        row = {"case": name, "strength": strength, "claims": len(among_claims) / n_replicates}
        yield row | among_claims.mean().to_dict()


def halves(name: str) -> Iterator[dict[str, Any]]:
    data, rank, n_pairs, method = HALVES[name]
    (tensor, mask), rng = load(data), np.random.default_rng(0)
    size, modes, whole = len(tensor) // 2, range(1, tensor.ndim), jt.hooi(tensor, rank, mask=mask)

    def infer(rows: np.ndarray) -> Any:
        # A traced mask keeps one program, whether or not these rows have holes.
        return run(tensor[rows], None if mask is None else mask[rows], rng.integers(2**31))

    @jax.jit
    def run(part: jax.Array, observed: jax.Array | None, seed: int) -> Any:
        fit = jt.hooi(part, rank, mask=observed)
        return jt.infer_tucker(fit, part, noise=UNITS, method=method, key=jax.random.key(seed))

    rows = []
    for _ in range(n_pairs):
        order = rng.permutation(len(tensor))
        first, second = infer(order[:size]), infer(order[size : 2 * size])
        resampled = infer(rng.integers(len(tensor), size=size))
        for mode in modes:
            one, other = first.subspace(mode), second.subspace(mode)
            covered = resampled.subspace(mode).contains(whole.model.factors[mode])
            rows.append(
                {
                    "mode": mode,
                    "observed": float(one.distance(other.center)),
                    "predicted": float(one.expected_distance + other.expected_distance),
                    "claims": bool(resampled.checks.passed),
                    "covered": float(covered) if resampled.checks.passed else np.nan,
                    "gap": float(first.checks.residuals.gap.min()),
                }
            )
    for mode, means in pd.DataFrame(rows).groupby("mode").mean().iterrows():
        ratio = means.pop("observed") / means.pop("predicted")
        yield {"case": name, "mode": mode, "observed / predicted": ratio, **means}


def checks(name: str) -> Iterator[dict[str, Any]]:
    if name not in IID_SHAPES:
        tensor, mask = load(name)
        rank = {"kinetic": (3, 2, 2, 3), "il2": (1, 2, 2, 2), "pines": (3, 3, 2)}.get(name, 2)
        inference = jt.infer_tucker(jt.hooi(tensor, rank, mask=mask), tensor, noise=UNITS)
        print(inference.summary())
        yield {"case": name, **_verdicts(inference.checks.residuals)}
        return
    shape, rank = IID_SHAPES[name]

    def replicate(key: jax.Array, df: float) -> dict[str, Any]:
        core = 3 * np.prod(shape) ** 0.5 * jt.random.tucker(key, rank, rank, 1.0).to_tensor()
        truth = jt.Tucker(core, list(map(smooth, shape, rank)))
        tensor = jt.random.observe(jax.random.fold_in(key, 1), truth, df=df)
        fit = jt.hooi(tensor, rank, init=truth)
        return _verdicts(jt.infer_tucker(fit, tensor, noise="iid").checks.residuals)

    result = jt.simulate(
        replicate, [{"df": 1e4}, {"df": 5.0}], n_replicates=500, seed=0, progress=False
    )
    for index, noise in enumerate(["Gaussian", "t(5)"]):
        yield {"case": name, "noise": noise} | {k: result[k][index].mean() for k in result}


def _verdicts(residuals: Any) -> dict[str, Any]:
    return {
        "any": residuals.rejects_iid,
        "edge": residuals.structured,
        "neighbours": residuals.correlated,
        "variances": residuals.variance_pvalue < 0.01,
    }


def speed(name: str, n_draws: int = 1000) -> Iterator[dict[str, Any]]:
    tensor, rng = load(name)[0], np.random.default_rng(0)
    fit, row = jt.hooi(tensor, 2), {"case": name}
    for method in "bootstrap", "calibrated":
        options = {"noise": UNITS, "method": method, "key": jax.random.key(0), "n_draws": n_draws}
        seconds = []
        for _ in range(6):
            started = time.perf_counter()
            with select_route("compiled"):
                jax.block_until_ready(jt.infer_tucker(fit, tensor, **options))
            seconds.append(time.perf_counter() - started)
        row |= {f"{method} first s": seconds[0], f"{method} s": np.median(seconds[1:])}

    core, factors = tucker(tensor, [2, 2, 2])
    for label in "default", "warm":
        started = time.perf_counter()
        for _ in range(n_draws):
            rows = rng.integers(len(tensor), size=len(tensor))
            start = (core, [factors[0][rows], *factors[1:]]) if label == "warm" else "svd"
            tucker(tensor[rows], [2, 2, 2], init=start)
        row[f"TensorLy {label} s"] = time.perf_counter() - started
    yield row


PARTS = {
    "coverage": (coverage, SIMULATIONS),
    "halves": (halves, HALVES),
    "checks": (checks, [*IID_SHAPES, "covid", "il2", "kinetic", "pines"]),
    "speed": (speed, ["covid"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("cases", nargs="*")
    arguments = parser.parse_args()
    measure, cases = PARTS[arguments.part]
    for case in arguments.cases or cases:
        table = pd.DataFrame(measure(case))
        print(table.to_string(index=False, float_format="{:.3g}".format), flush=True)
