"""Coverage of calibrated 95% intervals and regions: python -m benchmarks.intervals

Each row has one fixed truth, so that single entries have a coverage of their own. Figures are in
percent, among claims; "a-b" is the range over modes, components or functionals.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxtensor as jt

N_ENTRIES = 300
# Signal strengths, in units of the sum of the square roots of the dimensions.
LEVELS = [1.1, 1.5, 3.0]
TUCKER = [
    {"shape": (20, 20, 20), "rank": (1, 1, 1)},
    {"shape": (7, 6, 8), "rank": (2, 2, 2)},
    {"shape": (25, 18, 14), "rank": (1, 3, 3)},
    {"shape": (70, 8, 12), "rank": (4, 2, 3)},
    {"shape": (8, 9, 10, 7), "rank": (2, 1, 2, 2)},
    {"shape": (16, 16, 16), "rank": (3, 3, 3), "steps": (0, 0, 0)},
    {"shape": (40, 25), "rank": (2, 2)},
    {"shape": (13, 30, 11), "rank": (2, 2, 1)},
    {"shape": (17, 14, 19), "rank": (4, 4, 4), "steps": (0, 0, 0, 3)},
]
CP = [
    {"shape": (20, 20, 20), "ratios": (3, 2, 1)},
    {"shape": (15, 22, 18), "ratios": (1, 1, 1, 1)},
    {"shape": (60, 7, 11), "ratios": (50, 7, 1)},
    {"shape": (8, 9, 10, 7), "ratios": (1,)},
    {"shape": (6, 6, 6), "ratios": (1, 1)},
    {"shape": (14, 17, 20), "ratios": (1,), "df": 5},
    {"shape": (5, 9, 7), "ratios": (1.3, 1)},
]
WHITENED = [
    {"shape": (20, 20, 20), "rank": (1, 1, 1), "pattern": "ramp"},
    {"shape": (18, 22, 15), "rank": (3, 3, 3), "pattern": "few"},
    {"shape": (8, 8, 8), "rank": (2, 2, 2), "pattern": "ramp"},
    {"shape": (70, 8, 12), "rank": (4, 2, 3), "pattern": "ramp"},
    {"shape": (8, 9, 10, 7), "rank": (2, 1, 2, 2), "pattern": "all"},
    {"shape": (45, 7, 9), "rank": (2, 2, 2), "pattern": "few"},
]


def statements(inference: Any, truth: Any) -> dict[str, jax.Array]:
    """Return whether the statements that all models share hold."""
    rng, tensor = np.random.default_rng(0), truth.to_tensor()
    indices = rng.integers(truth.shape, size=(N_ENTRIES, tensor.ndim))
    fibre, block = np.zeros((2, *truth.shape))
    fibre[(slice(None), *indices[0, 1:])] = block[(slice(3),) * tensor.ndim] = 1
    functionals = jnp.stack([rng.normal(size=truth.shape), fibre, block, tensor])
    aligned = jt.align(truth, inference.model)
    return {
        "claim": inference.checks.passed,
        "entries": inference.entries(indices).contains(tensor[tuple(indices.T)]),
        "functionals": jax.vmap(lambda q: inference.functional(q).contains(jnp.sum(q * tensor)))(
            functionals
        ),
        "loadings": jnp.array(
            [inference.loadings(j).contains(f).mean() for j, f in enumerate(aligned.factors)]
        ),
    }


def strength(shape: tuple, level: float) -> float:
    """Return the weakest singular value at a signal level."""
    return level * sum(map(math.sqrt, shape))


def regions(inference: Any, truth: Any) -> jax.Array:
    """Return whether each mode's region covers."""
    return jnp.array([inference.subspace(j).contains(f) for j, f in enumerate(truth.factors)])


def tucker(key: jax.Array, shape: tuple, rank: tuple, level: float, steps: tuple = ()) -> dict:
    """Fit a Tucker model under iid noise. `steps` are singular values less the weakest."""
    truth = jt.random.tucker(jax.random.key(0), shape, rank, strength(shape, level))
    if steps:
        diagonal = jnp.zeros(rank).at[jnp.diag_indices(rank[0], len(rank))]
        truth = truth._replace(core=diagonal.set(strength(shape, level) + jnp.array(steps)))
    inference = jt.infer_tucker(
        jt.hooi(jt.random.observe(key, truth), rank), noise="iid", check_residual=False
    )
    values = [
        inference.singular_values(j).contains(v) for j, v in enumerate(truth.singular_values())
    ]
    return statements(inference, truth) | {"values": jnp.concatenate(values)}


def cp(key: jax.Array, shape: tuple, ratios: tuple, level: float, df: int | None = None) -> dict:
    """Fit orthogonal components. Under heavy tails, two vectors are concentrated on one entry."""
    weights = jnp.array(ratios) * strength(shape, level)
    truth = jt.random.orthogonal_cp(jax.random.key(0), shape, weights)
    if df:
        peaks = [0.3 * f.at[0].set(0) + 0.95 * jnp.eye(len(f), 1) for f in truth.factors[1:]]
        truth = jt.CP(weights, [truth.factors[0], *(f / jnp.linalg.norm(f) for f in peaks)])
    tensor = jt.random.observe(key, truth, df=df)
    fit = jt.orthogonal_cp(tensor, len(ratios))
    fit = dataclasses.replace(fit, model=jt.align(fit, truth))
    inference = jt.infer_cp(fit, tensor if df else None, noise="iid", check_residual=bool(df))
    vectors = [
        inference.vector(j, k).contains(f[:, k])
        for j, f in enumerate(truth.factors)
        for k in range(truth.rank)
    ]
    return statements(inference, truth) | {
        "regions": jnp.array(vectors),
        "values": inference.weights.contains(truth.weights),
        "linear forms": inference.linear_form(0, np.ones(shape[0])).contains(
            truth.factors[0].sum(0)
        ),
    }


def whitened(key: jax.Array, shape: tuple, rank: tuple, pattern: str, level: float) -> dict:
    """Fit under noise whose sd varies threefold along the first mode, or along all of them."""
    ramps = [np.linspace(1, 3, size) for size in shape]
    scales = ramps if pattern == "all" else [ramps[0], *map(np.ones_like, ramps[1:])]
    if pattern == "few":
        scales[0] = np.where(np.arange(shape[0]) < 3, 3.0, 1.0)
    sigma = math.prod(np.ix_(*scales))
    truth = jt.random.tucker(jax.random.key(0), shape, rank, strength(shape, level))
    tensor = jt.random.observe(key, truth, sigma / np.sqrt(np.mean(sigma**2)))
    inference = jt.infer_tucker(truth, tensor, noise="heteroskedastic")
    return statements(inference, truth) | {"regions": regions(inference, truth)}


def bootstrap(key: jax.Array, shape: tuple, rank: tuple, level: float) -> dict:
    """Compare calibrated regions with their parametric bootstrap, of 39 draws."""
    truth = jt.random.tucker(jax.random.key(0), shape, rank, strength(shape, level))
    noise_key, draw_key = jax.random.split(key)
    fit = jt.hooi(jt.random.observe(noise_key, truth), rank)
    inference = jt.infer_tucker(
        fit, noise="iid", check_residual=False, method="bootstrap", key=draw_key, n_draws=39
    )
    return {
        "claim": inference.checks.passed,
        "calibrated": regions(jt.infer_tucker(fit, noise="iid", check_residual=False), truth),
        "bootstrap": regions(inference, truth),
    }


def table(replicate: Callable, settings: list[dict], n_replicates: int) -> pd.DataFrame:
    """Return one row per setting and level."""
    rows = []
    for setting in settings:
        design = [setting | {"level": level} for level in LEVELS]
        result = jt.simulate(replicate, design, n_replicates=n_replicates, seed=1)
        for index, claim in enumerate(result["claim"]):
            row = {"setting": " ".join(map(str, setting.values())), "level": LEVELS[index]}
            row["claims"] = f"{claim.mean():.0%}"
            for name in result if claim.sum() >= 300 else ():
                rates = 100 * result[name][index, claim].mean(axis=0)
                if name == "entries":
                    row[name] = f"{rates.mean():.1f} (worst {rates.min():.1f})"
                elif name != "claim":
                    row[name] = f"{rates.min():.1f}-{rates.max():.1f}"
            rows.append(row)
    return pd.DataFrame(rows)


def main() -> None:
    """Print a table for each model."""
    grids = {"tucker": (tucker, TUCKER), "cp": (cp, CP), "whitened": (whitened, WHITENED)}
    grids["bootstrap"] = bootstrap, TUCKER[:2]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=3000)
    parser.add_argument("--models", nargs="+", choices=grids, default=list(grids))
    parser.add_argument("--rows", type=int, nargs="+", help="only the settings at these positions")
    options = parser.parse_args()
    for name in options.models:
        replicate, settings = grids[name]
        settings = [settings[row] for row in options.rows or range(len(settings))]
        print(f"\n{name}\n{table(replicate, settings, options.replicates).to_string(index=False)}")


if __name__ == "__main__":
    main()
