"""Coverage of 95% statements in Tucker regression: python -m benchmarks.regression_coverage"""

import argparse
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxtensor as jt
from jaxtensor.core.formats import count_tucker_parameters
from jaxtensor.inference.regression.result import RegressionInference

# Shape, rank, and samples per parameter.
GRID = [
    ((8, 8, 8), (1, 1, 1), 2),
    ((8, 8, 8), (1, 1, 1), 5),
    ((7, 6, 5), (2, 2, 2), 3),
    ((4, 3), (1, 1), 5),
    # These had no part in choosing the rules.
    ((12, 7), (2, 2), 5),
    ((3, 7, 6), (3, 2, 2), 6),
    ((5, 4, 3, 4), (2, 1, 2, 2), 10),
    ((16, 5, 9), (1, 1, 1), 12),
]
# Floats, so that all designs of a shape share one compilation.
IID = {"correlation": 0.0, "mean": 0.0, "binary": 0.0, "unequal": 0.0, "noise": "iid"}
DESIGNS = {
    "iid": IID,
    "uncentred": IID | {"mean": 2.0},
    "correlated": IID | {"correlation": 0.6},
    "strongly correlated": IID | {"correlation": 0.9, "mean": -1.0},
    "binary": IID | {"correlation": 0.3, "binary": 1.0},
    "unequal": IID | {"unequal": 0.8, "noise": "heteroskedastic"},
}
# The weakest singular value, in units of sigma * sum(sqrt(dimension)) / sqrt(samples - parameters).
LEVELS = [0.0, 1.3, 2.0, 4.0, 30.0]
N_NEW, MIN_CLAIMS = 8, 200
STATEMENTS = ["regions", "entries", "functionals", "intercept", "mean", "response"]


def replicate(
    key: jax.Array, shape: tuple, rank: tuple, ratio: int, level: float, noise: str, **design: float
) -> dict[str, jax.Array]:
    """Return whether each kind of statement covers."""
    truth_key, data_key, noise_key, weight_key = jax.random.split(key, 4)
    count = count_tucker_parameters(shape, rank, True)
    n = ratio * count
    strength = level * sum(map(math.sqrt, shape)) / math.sqrt(n - count)
    truth = jt.random.tucker(truth_key, shape, rank, strength)
    tensor = truth.to_tensor()
    options = {"correlation": design["correlation"], "mean": design["mean"]}
    X, _ = jt.random.regression(data_key, truth, n + N_NEW, **options)
    # A tenth of the entries are not zero, and the variance stays 1.
    X = jnp.where(design["binary"], (X > 1.28) / 0.3, X)
    signal = jnp.tensordot(X, tensor, len(shape))
    relative = signal**2 / jnp.maximum(jnp.mean(signal**2), 1e-9)
    sigma = jnp.sqrt(1 + design["unequal"] * (relative - 1))
    means = 3 + signal
    y = means + sigma * jax.random.normal(noise_key, means.shape)

    fit = jt.tucker_regression(X[:n], y[:n], rank)
    inference = jt.infer_regression(fit, X[:n], y[:n], noise=noise)
    Q = jnp.stack([jax.random.normal(weight_key, shape), jnp.ones(shape), tensor])
    modes = [mode for mode in range(len(shape)) if rank[mode] < shape[mode]]

    def covers(inference: RegressionInference) -> jax.Array:
        return jnp.array([inference.subspace(j).contains(truth.factors[j]) for j in modes])

    outputs = {
        "claim": inference.checks.passed,
        "regions": covers(inference),
        "entries": inference.entries().contains(tensor).mean(),
        "functionals": inference.functional(Q).contains(jnp.tensordot(Q, tensor, len(shape))),
        "intercept": inference.intercept.contains(3.0),
        "mean": inference.predict(X[n:]).contains(means[n:]).mean(),
    }
    if noise == "iid":
        gaussian = jt.infer_regression(
            dataclasses.replace(fit, standard_gaussian=True), noise="iid", check_residual=False
        )
        outputs["claim alone"] = gaussian.checks.passed
        outputs["regions alone"] = covers(gaussian)
        outputs["response"] = inference.predict(X[n:], new_response=True).contains(y[n:]).mean()
    return outputs


def coverage(covers: np.ndarray, claim: np.ndarray) -> str:
    """Return the percentage among claims; for several modes or functionals, its range."""
    if claim.sum() < MIN_CLAIMS:
        return ""
    rates = 100 * covers[claim].mean(axis=0)
    return "-".join(f"{end:.1f}" for end in sorted({rates.min(), rates.max()}))


def cells(noise: str, n_replicates: int, **setting: Any) -> Iterator[dict[str, Any]]:
    """Yield one row for each signal level, and each design with this noise model."""
    names = [name for name, design in DESIGNS.items() if design["noise"] == noise]
    labels = list(itertools.product(names, LEVELS))
    conditions = [setting | DESIGNS[name] | {"level": level} for name, level in labels]
    result = jt.simulate(replicate, conditions, n_replicates=n_replicates, seed=0)
    for index, (name, level) in enumerate(labels):
        draws = {output: result[output][index] for output in result}
        row = {"design": name, "level": level, "claims": draws["claim"].sum()}
        row |= {kind: coverage(draws[kind], draws["claim"]) for kind in STATEMENTS if kind in draws}
        if name == "iid":
            row["regions, fit alone"] = coverage(draws["regions alone"], draws["claim alone"])
        yield row


def main() -> None:
    """Print one table for each row of the grid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    n_replicates = parser.parse_args().replicates
    for shape, rank, ratio in GRID:
        setting = {"shape": shape, "rank": rank, "ratio": ratio}
        rows = list(cells("iid", n_replicates, **setting))
        # The sandwich makes no claim below 5 samples per parameter.
        rows += cells("heteroskedastic", n_replicates, **setting) if ratio >= 5 else []
        print(f"\n{shape}, rank {rank}, {ratio} samples per parameter")
        print(pd.DataFrame(rows).to_string(index=False, na_rep=""), flush=True)


if __name__ == "__main__":
    main()
