"""Solver success and coverage for symmetric spikes: python -m benchmarks.spiked_accuracy"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxtensor as jt
from jaxtensor.studies.sampling import draw_spikes
from jaxtensor.studies.spiked_weights import replicate as coverage_replicate

SOLVER_SETTINGS = [
    {"order": order, "size": size, "weights": weights, "correlation": correlation}
    for order, size in ((3, 60), (4, 24))
    for weights, correlation in (
        ((4,), 0.0),
        ((5, 4), 0.0),
        ((6, 5, 4), 0.0),
        ((8, 4), 0.7),
        ((6, -4), 0.7),
        ((8, 6, 5), 0.7),
    )
]
COVERAGE_SETTINGS = [
    {"order": order, "size": size, "weights": weights, "correlation": correlation}
    for order, size, weights, correlation in (
        (3, 100, (6, 3), 0.7),
        (3, 100, (5, 2.5), 0.7),
        (3, 100, (12, 6), 0.7),
        (3, 100, (5, -3), 0.7),
        (3, 100, (2,), 0.0),
        (3, 40, (9, 6, 4), 0.4),
        (4, 30, (8, -4), 0.5),
    )
]
MEASURES = ["raw_error", "error", "weight_covers", "correlation_covers"]


def solver_replicate(key: jax.Array, **setting: object) -> dict[str, jax.Array]:
    """Return whether each solver reaches the point that Gauss-Newton finds from the truth."""
    truth, tensor = draw_spikes(key, **setting)
    optimum = jt.symmetric_cp(tensor, truth.rank, init=truth).model.weights
    outputs = {}
    for name, options in ("default", {}), ("fixed point", {"solver": "fixed-point"}):
        fit = jt.symmetric_cp(tensor, truth.rank, **options)
        outputs[name] = fit.info.converged & jnp.allclose(fit.model.weights, optimum, rtol=0.01)
        outputs[f"{name} steps"] = fit.info.n_iter
    return outputs


def main() -> None:
    """Print the share of successes and median steps, then bias and coverage among claims."""
    result = jt.simulate(solver_replicate, SOLVER_SETTINGS, n_replicates=200, seed=0)
    columns = {n: (np.median if "steps" in n else np.mean)(result[n], axis=1) for n in result}
    print(pd.DataFrame(SOLVER_SETTINGS).assign(**columns).to_string(index=False), end="\n\n")

    rows = []
    for setting in COVERAGE_SETTINGS:
        result = jt.simulate(coverage_replicate, setting, n_replicates=2000, seed=0)
        claim = result["claim"]
        means = {name: result[name][claim].mean(axis=0, dtype=float).round(3) for name in MEASURES}
        rows.append(setting | means | {"claim": claim.mean()})
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
