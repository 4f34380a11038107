"""Time a spiked replicate beside TensorLy and tuned NumPy: python -m benchmarks.spiked

One replicate draws an order-3 tensor with weights (8, 4) and correlation 0.7, fits it, and corrects
the weights. TensorLy only fits. The error is the root mean square error of the weights.
"""

import argparse
import functools
from typing import Any

import numpy as np

from benchmarks import spiked_numpy
from benchmarks.harness import in_processes, take_turns, time_jaxtensor, time_peer
from benchmarks.spiked_numpy import CORRELATION, RANK, WEIGHTS, draw, unpack


def tensorly_weights(fibres: np.ndarray) -> np.ndarray:
    """Fit with TensorLy's defaults."""
    from tensorly.decomposition import symmetric_parafac_power_iteration

    return symmetric_parafac_power_iteration(unpack(fibres), RANK)[0]


def numpy_weights(fibres: np.ndarray) -> np.ndarray:
    """Fit and correct in NumPy."""
    return spiked_numpy.corrected_weights(*spiked_numpy.fit(fibres))


def jaxtensor_inference(tensor: Any) -> Any:
    """Fit and infer in jaxtensor."""
    import jaxtensor as jt

    return jt.infer_spikes(jt.symmetric_cp(tensor, RANK), check_residual=False)


def tensorly_replicate(rng: np.random.Generator, size: int) -> np.ndarray:
    """Run the job with TensorLy."""
    return tensorly_weights(draw(rng, size))


def numpy_replicate(rng: np.random.Generator, size: int) -> np.ndarray:
    """Run the job in NumPy."""
    return numpy_weights(draw(rng, size))


def replicate(key: Any, size: int, packed: bool = True) -> dict[str, Any]:
    """Run the job in jaxtensor."""
    import jax

    import jaxtensor as jt

    truth_key, noise_key = jax.random.split(key)
    truth = jt.random.spikes(truth_key, size, WEIGHTS, CORRELATION)
    tensor = jt.random.observe(noise_key, truth, size**-0.5, symmetric=True, packed=packed)
    weights = jaxtensor_inference(tensor).weights
    return {"value": weights.value, "standard_error": weights.standard_error}


def errors(size: int) -> list[float]:
    """Return each library's error on the same tensors."""
    rng = np.random.default_rng(0)

    def ours(fibres: np.ndarray) -> np.ndarray:
        return jaxtensor_inference(unpack(fibres)).weights.value

    fits, tensors = (
        (tensorly_weights, numpy_weights, ours, ours),
        [draw(rng, size) for _ in range(20)],
    )
    found = np.abs([[fit(fibres.copy()) for fit in fits] for fibres in tensors])
    return np.sqrt(np.mean((np.sort(found)[..., ::-1] - WEIGHTS) ** 2, axis=(0, 2))).tolist()


def main() -> None:
    """Print a table for each size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[50, 150])
    parser.add_argument("--seconds", type=float, default=1.5, help="length of a timed round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for size in options.sizes:
        jobs = {
            "TensorLy": (time_peer, tensorly_replicate),
            "tuned NumPy": (time_peer, numpy_replicate),
            "jaxtensor": (time_jaxtensor, replicate),
            "jaxtensor, not packed": (time_jaxtensor, functools.partial(replicate, packed=False)),
        }
        timers = {
            name: functools.partial(*job, size, options.seconds) for name, job in jobs.items()
        }
        table = take_turns(timers, options.rounds)
        table.insert(1, "x jaxtensor", table["ms"] / table["ms"]["jaxtensor"])
        table.insert(2, "error", in_processes(errors, [(size,)])[0])
        print(f"\nN = {size}\n{table.to_string(float_format='{:.3g}'.format, na_rep='')}")


if __name__ == "__main__":
    main()
