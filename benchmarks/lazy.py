"""Time the headline job on lazy noise, and check it at huge sizes: python -m benchmarks.lazy

The fit starts at the truth and runs at most four sweeps. Peers fit a dense tensor at p = 200.
"""

import argparse
import functools
import resource
import sys
import time
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.harness import in_processes, time_peer
from benchmarks.peers import EXPONENT, PEERS, RANK


def replicate(key: Any, size: int) -> dict[str, Any]:
    """Run the job, with the estimate of sigma that inference needs."""
    import jax

    import jaxtensor as jt

    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.tucker(truth_key, (size,) * 3, RANK, size**EXPONENT)
    fit = jt.random.lazy_fit(noise_key, truth, lambda t: jt.hooi(t, RANK, init=truth, n_iter_max=4))
    error = jt.subspace_distance(fit.model.factors[0], truth.factors[0])
    return {
        "statistic": peers.statistic(error, truth.singular_values()[0], size),
        "sigma": fit.residual_norm / size**1.5,
    }


def measure(size: int, dtype: str, n_replicates: int) -> dict[str, float]:
    """Return the time and memory of one replicate alone, and then of a study."""
    import jax
    from scipy import stats

    import jaxtensor as jt
    from jaxtensor.core.executables import select_route

    jax.config.update("jax_enable_x64", dtype == "float64")
    single = jax.jit(functools.partial(replicate, size=size))
    jax.block_until_ready(single(jax.random.key(0)))
    started = time.perf_counter()
    jax.block_until_ready(single(jax.random.key(1)))
    alone, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = select_route("compiled")(jt.simulate)(
        replicate, {"size": size}, n_replicates=n_replicates, seed=0, progress=False
    )
    statistics = result["statistic"][0]
    return {
        "ms alone": 1000 * alone,
        "peak MB alone": peak / (2**20 if sys.platform == "darwin" else 2**10),
        "ms in a study": 1000 * result.run_seconds / n_replicates,
        "replicates": n_replicates,
        "mean": statistics.mean(),
        "sd": statistics.std(),
        "KS p-value": stats.kstest(statistics, "norm").pvalue,
        "largest sigma error": np.abs(result["sigma"] - 1).max(),
    }


def main() -> None:
    """Print the peers' times, and one row per size and float type."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 10**4, 10**5, 10**6])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    options = parser.parse_args()
    for name, peer in PEERS.items() if 200 in options.sizes else ():
        if peer.installed and not peer.on_accelerator and "defaults" not in name:
            print(name, time_peer(functools.partial(peers.replicate, peer), 200, 1.0))
    rows = {
        (dtype, size): in_processes(measure, [(size, dtype, int(np.clip(1e7 / size, 100, 5000)))])[
            0
        ]
        for dtype in options.dtypes
        for size in options.sizes
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
