"""Measure `fit_cp`: python -m benchmarks.general_cp PART [CASE ...]

`reliability` counts the draws that reach the best known error, and `real` does so on TensorLy's
data sets. `speed` and `batch` time it beside TensorLy and pyttb, on the same float64 arrays.
`memory` gives the size of the working arrays, and `gradient` the error against finite differences.
A CASE is a row's index.
"""

import argparse
import contextlib
import functools
import io
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tensorly.decomposition import non_negative_parafac_hals, parafac

import jaxtensor as jt
from benchmarks.cp_problems import (
    BEST_KNOWN_ERRORS,
    SOLVER_PROBLEMS,
    Problem,
    compute_relative_error,
    load_data,
)
from benchmarks.harness import describe_machine
from benchmarks.timing import seconds, timed
from jaxtensor.core.executables import select_route

DTYPES = np.float32, np.float64
SUCCESS_TOLERANCE, N_DRAWS, N_KEYS, N_TIMED_DRAWS, BATCH_SIZE = 1e-5, 20, 5, 3, 64
SPEED_PROBLEMS = {
    "collinear 20^3, rank 3": SOLVER_PROBLEMS["20^3, rank 3, congruence 0.9"],
    "collinear 35x28x17, rank 4": Problem((35, 28, 17), (2, 1.5, 1, 1), 0.85, 0.01),
    "collinear 90x70x50, rank 6": Problem((90, 70, 50), (1,) * 6, 0.9, 0.01),
    "collinear 14x12x16x9, rank 3": Problem((14, 12, 16, 9), (1,) * 3, 0.9, 0.02),
    "easy 20^3, rank 3": SOLVER_PROBLEMS["20^3, rank 3, congruence 0.3"],
    "easy 45x30x25, rank 5": Problem((45, 30, 25), (3, 2.5, 2, 1.5, 1), 0.2, 0.1),
    "easy 150x120x80, rank 4": Problem((150, 120, 80), (2, 1.5, 1, 1), 0.3, 0.3),
    "non-negative sparse 40x30x20, rank 4": Problem((40, 30, 20), (1,) * 4, 0, 0.1, kind="sparse"),
    "non-negative sparse 110x90x70, rank 5": Problem(
        (110, 90, 70), (1,) * 5, 0, 0.1, kind="sparse"
    ),
    "non-negative peaks 50x40x30, rank 3": Problem((50, 40, 30), (1,) * 3, 0, 0.01, kind="peaks"),
    "100^3, rank 20": Problem((100,) * 3, (1,) * 20, 0.3, 0.1),
    "2000x50x30, rank 5, 30% missing": Problem((2000, 50, 30), (1,) * 5, 0.3, 0.1, 0.3),
}
GRADIENT_PROBLEMS = {
    "congruence 0.9": Problem((12, 10, 8), (1,) * 3, 0.9, 0.01),
    "order 4, 30% missing": Problem((7, 6, 5, 8), (2, 1), 0.5, 0.1, 0.3),
    "active bounds": Problem((12, 10, 8), (1,) * 3, 0, 0.1, kind="sparse"),
    "active bounds, 30% missing": Problem((12, 10, 8), (1,) * 3, 0, 0.1, 0.3, "sparse"),
    "conjugate gradients, 30% missing": Problem((300, 10, 8), (1,) * 3, 0, 0.1, 0.3, "sparse"),
}


def fit_problem(problem: Problem, tensor: Any, mask: Any, **options: Any) -> jt.Fit:
    """Return `fit_cp` at the problem's rank and constraint."""
    return jt.fit_cp(tensor, problem.rank, nonnegative=problem.nonnegative, mask=mask, **options)


def measure_reliability(problem: Problem) -> str:
    """Count the default fits whose rss is the best of theirs, and of one from the truth."""
    squares = []
    for seed in range(N_DRAWS):
        tensor, mask, truth = problem.draw(seed)
        fits = [fit_problem(problem, tensor.astype(dtype), mask) for dtype in DTYPES]
        fits.append(fit_problem(problem, tensor, mask, init=truth))
        squares.append([compute_relative_error(fit.model, tensor, mask) ** 2 for fit in fits])
    excess = np.array(squares)[:, :2] / np.min(squares, axis=1, keepdims=True) - 1
    single, double = np.sum(excess <= SUCCESS_TOLERANCE, axis=0)
    return f"float32 {single}, float64 {double} of {N_DRAWS}; largest excess {excess.max():.1e}"


def measure_real_data(case: tuple[str, int, bool]) -> str:
    """Count the keys whose fit reaches the best known error. Key 0 is the default."""
    (name, rank, nonnegative), cells = case, []
    tensor, mask = load_data(name)
    for dtype in DTYPES:
        fit = functools.partial(jt.fit_cp, tensor.astype(dtype), rank, nonnegative=nonnegative)
        models = [fit(mask=mask, key=jax.random.key(seed)).model for seed in range(N_KEYS)]
        errors = np.array([compute_relative_error(model, tensor, mask) for model in models])
        count = np.sum(errors <= BEST_KNOWN_ERRORS[case] * (1 + SUCCESS_TOLERANCE))
        cells.append(f"{dtype.__name__} {errors[0]:.8f}, {count} of {N_KEYS}")
    return f"best known {BEST_KNOWN_ERRORS[case]}; " + "; ".join(cells)


def run_pyttb(tensor: np.ndarray, rank: int, **options: Any) -> tuple:
    """Run `cp_als` on the transposed tensor, which has pyttb's order without a copy."""
    import pyttb

    np.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        model = pyttb.cp_als(pyttb.tensor(tensor.T, copy=False), rank, printitn=0, **options)[0]
    return model.weights, model.factor_matrices[::-1]


def list_peers(problem: Problem, mask: Any) -> dict[str, list[Callable[[np.ndarray, float], Any]]]:
    """Return each peer's settings, as functions of the tensor and a stopping tolerance."""

    def configure(function: Callable, **options: Any) -> Callable[[np.ndarray, float], Any]:
        options |= {"n_iter_max": 1000, "random_state": 0}
        return lambda tensor, tol: tuple(function(tensor, problem.rank, tol=tol, **options))

    def configure_pyttb(init: str) -> Callable[[np.ndarray, float], Any]:
        return lambda tensor, tol: run_pyttb(tensor, problem.rank, init=init, stoptol=tol)

    starts = [{"init": "random"}, {"init": "svd", "svd": "randomized_svd"}]
    if problem.nonnegative:
        return {"TensorLy": [configure(non_negative_parafac_hals, **start) for start in starts]}
    if mask is not None:
        return {"TensorLy": [configure(parafac, mask=mask * 1.0, **starts[0])]}
    return {
        "TensorLy": [
            configure(parafac, linesearch=on, **s) for on in (True, False) for s in starts
        ],
        "pyttb": [configure_pyttb("random"), configure_pyttb("nvecs")],
    }


def tune_peer(settings: list[Callable], tensor: np.ndarray, mask: Any, error: float) -> tuple:
    """Return the milliseconds of the fastest run that reaches `error`, and whether one does.

    Each setting stops at the loosest tolerance that suffices. If none does, the most accurate run
    counts.
    """
    runs = []
    for setting in settings:
        for tol in 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12:
            started = time.perf_counter()
            model = setting(tensor, tol)
            milliseconds = 1000 * (time.perf_counter() - started)
            excess = (compute_relative_error(model, tensor, mask) / error) ** 2 - 1
            runs.append((max(excess, SUCCESS_TOLERANCE), milliseconds, len(runs), setting, tol))
            if excess <= SUCCESS_TOLERANCE or (SUCCESS_TOLERANCE, milliseconds) > min(runs)[:2]:
                break
    excess, milliseconds, _, setting, tol = min(runs)
    if milliseconds < 200:
        milliseconds = timed(functools.partial(setting, tensor, tol), budget=0.1)[0]
    return milliseconds, excess == SUCCESS_TOLERANCE


def time_peers(problem: Problem, n_draws: int) -> dict[str, list[tuple[float, bool]]]:
    """Return `tune_peer` for each peer and draw."""
    results: dict[str, list] = {}
    for seed in range(n_draws):
        tensor, mask, _ = problem.draw(seed)
        error = compute_relative_error(fit_problem(problem, tensor, mask).model, tensor, mask)
        for name, settings in list_peers(problem, mask).items():
            results.setdefault(name, []).append(tune_peer(settings, tensor, mask, error))
    return results


def format_peers(results: dict[str, list[tuple[float, bool]]], milliseconds: float) -> str:
    """Describe each peer's mean time, its ratio to `milliseconds`, and its successes."""
    cells = []
    for name, runs in results.items():
        mean, share = np.mean(runs, axis=0)
        cells.append(f"{name} {mean:.3g} ms ({mean / milliseconds:.1f}x, reaches {share:.0%})")
    return "; ".join(cells)


def measure_speed(problem: Problem) -> str:
    """Time the first call, and warm default calls beside the peers."""
    n_draws = N_TIMED_DRAWS if np.prod(problem.shape) < 10**5 else 1
    calls = [functools.partial(fit_problem, problem, *problem.draw(k)[:2]) for k in range(n_draws)]
    first = seconds(calls[0])
    warm = np.mean([timed(call, budget=0.15)[0] for call in calls])
    peers = format_peers(time_peers(problem, n_draws), warm)
    return f"first call {first:.1f} s, warm {warm:.3g} ms; {peers}"


def measure_batch(problem: Problem) -> str:
    """Time one replicate of a study, which includes its draw, beside the peers' fits alone."""
    truth = jt.CP(np.array(problem.weights, float), problem.draw(0)[2])
    sigma = problem.noise * float(np.sqrt(np.mean(np.square(truth.to_tensor()))))

    def replicate(key: jax.Array) -> dict[str, Any]:
        fit = fit_problem(problem, jt.random.observe(key, truth, sigma), None)
        return {"rss": fit.rss, "converged": fit.info.converged}

    with select_route("compiled"):
        study = jt.simulate(replicate, {}, n_replicates=8 * BATCH_SIZE, seed=0, progress=False)
    milliseconds = 1000 * study.run_seconds / (8 * BATCH_SIZE)
    peers = format_peers(time_peers(problem, N_TIMED_DRAWS), milliseconds)
    return f"{milliseconds:.3g} ms, {study['converged'].mean():.0%} converged; {peers}"


def measure_memory(problem: Problem) -> str:
    """Compare the compiled fit's buffers with the peak of TensorLy's NumPy allocations."""
    tensor, mask, _ = problem.draw(0)
    compiled = jax.jit(functools.partial(fit_problem, problem)).lower(tensor, mask).compile()
    tracemalloc.start()
    list_peers(problem, mask)["TensorLy"][0](tensor, 1e-6)
    peer = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sizes = np.array([tensor.nbytes, compiled.memory_analysis().temp_size_in_bytes, peer]) / 2**20
    return "tensor {:.0f} MB, fit_cp {:.0f} MB, TensorLy {:.0f} MB".format(*sizes)


def measure_gradient(problem: Problem) -> str:
    """Compare a reverse-mode directional derivative with central differences."""
    (tensor, mask, _), rng = problem.draw(0), np.random.default_rng(0)
    direction, step = rng.normal(size=tensor.shape), 1e-6

    def compute_loss(tensor: Any) -> tuple[Any, Any]:
        model = fit_problem(problem, tensor, mask, tol=1e-18).model
        leaves = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(model)])
        return jnp.sum(leaves * jnp.cos(jnp.arange(leaves.size))), jnp.sum(leaves == 0)

    evaluate = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (_, active_count), gradient = evaluate(tensor)
    high, low = (evaluate(tensor + sign * step * direction)[0][0] for sign in (1, -1))
    error = abs(np.sum(gradient * direction) * 2 * step / (high - low) - 1)
    return f"relative error {error:.1e}, {active_count} active bounds"


PARTS: dict[str, tuple[Callable[[Any], str], dict]] = {
    "reliability": (measure_reliability, SOLVER_PROBLEMS),
    "real": (measure_real_data, {case: case for case in BEST_KNOWN_ERRORS}),
    "speed": (measure_speed, SPEED_PROBLEMS),
    "batch": (measure_batch, dict(list(SPEED_PROBLEMS.items())[:6])),
    "memory": (measure_memory, dict(list(SPEED_PROBLEMS.items())[-2:])),
    "gradient": (measure_gradient, GRADIENT_PROBLEMS),
}


def main() -> None:
    """Print one line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("cases", nargs="*", type=int)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(describe_machine())
    measure, cases = PARTS[options.part]
    for index, (name, case) in enumerate(cases.items()):
        if index in options.cases or not options.cases:
            print(f"{index} {name}: {measure(case)}", flush=True)


if __name__ == "__main__":
    main()
