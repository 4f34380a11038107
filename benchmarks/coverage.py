"""Coverage of 95% regions over a grid of shapes and ranks: python -m benchmarks.coverage"""

import argparse
import math

import jax
import jax.numpy as jnp
import pandas as pd

import jaxtensor as jt

GRID = [
    ((6, 6, 6), (1, 1, 1)),
    ((6, 6, 6), (4, 4, 4)),
    ((20, 20, 20), (1, 1, 1)),
    ((20, 20, 20), (3, 3, 3)),
    ((50, 50, 50), (2, 2, 2)),
    ((30, 15, 9), (2, 3, 5)),
    ((100, 8, 12), (4, 2, 3)),
    ((438, 6, 11), (4, 3, 4)),
    ((3, 25, 30), (3, 2, 2)),
    ((8, 9, 10, 11), (2, 2, 2, 2)),
    ((16, 7, 12, 5), (3, 1, 2, 2)),
    ((6, 5, 7, 6, 5), (2, 1, 2, 2, 1)),
    ((40, 25), (2, 2)),
    # These had no part in fitting the constants of the weak-signal rule.
    ((5, 4, 7), (1, 1, 1)),
    ((35, 28, 14), (1, 1, 1)),
    ((13, 40, 22), (5, 4, 2)),
    ((9, 14, 6, 12), (1, 1, 1, 1)),
    ((18, 60), (1, 1)),
]
# Signal strengths, in units of the sum of the square roots of the dimensions. 0 is pure noise.
LEVELS = [0.0, 0.8, 1.0, 1.25, 1.5, 2.0, 4.0]


def replicate(key: jax.Array, shape: tuple, rank: tuple, level: float) -> dict[str, jax.Array]:
    """Return whether each mode's region covers, by both methods."""
    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.tucker(truth_key, shape, rank, level * sum(map(math.sqrt, shape)))
    tensor = jt.random.observe(noise_key, truth)
    fit = jt.hooi(tensor, rank)
    outputs = {}
    for method in "calibrated", "asymptotic":
        inference = jt.infer_tucker(fit, tensor, noise="iid", method=method)
        modes = [mode for mode in range(len(shape)) if rank[mode] < shape[mode]]
        outputs[method] = jnp.array(
            [inference.subspace(j).contains(truth.factors[j]) for j in modes]
        )
    checks = inference.checks
    is_eligible = checks.converged & ~checks.weak_signal & ~checks.structure_left
    return outputs | {"claim": checks.passed, "eligible": is_eligible}


def main() -> None:
    """Print the share of claims, and the range over modes of the coverage among them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=4000)
    n_replicates = parser.parse_args().replicates

    def cell(covers: jax.Array, claim: jax.Array) -> str:
        if claim.sum() < 100:
            return f"{claim.sum()} claims"
        low, high = (100 * extreme(covers[claim].mean(axis=0)) for extreme in (min, max))
        return f"{low:.1f}-{high:.1f}" + ("" if claim.mean() > 0.995 else f" ({claim.mean():.0%})")

    tables: dict[str, dict] = {"calibrated": {}, "asymptotic": {}}
    for shape, rank in GRID:
        design = [{"shape": shape, "rank": rank, "level": level} for level in LEVELS]
        result = jt.simulate(replicate, design, n_replicates=n_replicates, seed=0)
        lost = 1 - result["claim"].sum() / result["eligible"].sum()
        print(f"{shape} {rank}: the tests of the residual withhold {lost:.2%} of the claims")
        for method, table in tables.items():
            table[f"{shape} {rank}"] = list(map(cell, result[method], result["claim"]))
    for method, table in tables.items():
        print(f"\n{method}, among calibrated claims (their share in brackets)")
        print(pd.DataFrame(table, index=LEVELS).T.to_string())


if __name__ == "__main__":
    main()
