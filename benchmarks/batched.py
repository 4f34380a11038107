"""Time batched replicates and their peers on a GPU: python -m benchmarks.batched [JOB ...]

All jobs compile at once, each in a process of its own, and are then timed one at a time. A job
named old/NAME runs the jaxtensor package in the --baseline directory.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import headline, lazy, peers, spiked

# A function that runs some replicates and returns one output of each.
Run = Callable[[], np.ndarray]

_TORCH_BATCH_SIZES = {20: 2**17, 50: 2**14, 200: 2**8}
_STEPS_PER_RUN, _PROFILED_KERNEL_COUNT = 2, 10


def prepare_study(replicate: Callable, **condition: Any) -> Run:
    """Compile as `simulate` does, and return its run loop."""
    import jax

    from jaxtensor.montecarlo.program import Program
    from jaxtensor.montecarlo.schedule import Runner
    from jaxtensor.montecarlo.table import Span

    program = Program(replicate, condition, 2**30, None, jax.devices()[:1])
    program.compile()
    runner, spans = (
        Runner(program, [0], [condition], 0),
        [Span(0, 0, _STEPS_PER_RUN * program.step_size)],
    )
    return lambda: np.concatenate([next(iter(block.values())) for _, block in runner.run(spans)])


def prepare_torch(size: int, compiled: bool) -> Run:
    """Return the hand-batched PyTorch job, after its compilation."""
    import torch

    from benchmarks.torch_batched import build_job

    torch.compiler.config.recompile_limit = 32
    job = build_job(size, _TORCH_BATCH_SIZES[size] if torch.cuda.is_available() else 16, compiled)
    job()
    torch.cuda.empty_cache()
    return lambda: job().numpy()


def prepare_tensorly(size: int) -> Run:
    """Return one replicate of TensorLy on PyTorch."""
    peer, rng = peers.PEERS["TensorLy on PyTorch"], np.random.default_rng(0)
    peers.replicate(peer, rng, size)
    return lambda: np.array([peers.replicate(peer, rng, size)])


def build_jobs() -> dict[str, Callable[[], Run]]:
    """Return the jobs by name."""
    partial = functools.partial
    jobs = {
        "lazy": partial(prepare_study, lazy.replicate, size=200),
        "spiked": partial(prepare_study, spiked.replicate, size=150),
    }
    for size in _TORCH_BATCH_SIZES:
        study = partial(prepare_study, headline.replicate, size=size)
        jobs[f"headline-{size}"] = partial(study, regions=False)
        jobs[f"regions-{size}"] = partial(study, regions=True)
        jobs[f"torch-{size}"] = partial(prepare_torch, size, compiled=False)
        jobs[f"torch-compiled-{size}"] = partial(prepare_torch, size, compiled=True)
        jobs[f"tensorly-{size}"] = partial(prepare_tensorly, size)
    return jobs


def profile_kernels(run: Run) -> list[str]:
    """Describe the costliest device kernels of one run."""
    import jax

    seconds, counts = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.pb"))))
    lines = [line for plane in profile.planes if "/device:" in plane.name for line in plane.lines]
    for event in (event for line in lines for event in line.events):
        seconds[event.name] += event.duration_ns / 1e9
        counts[event.name] += 1
    total = seconds.total()
    return [f"{counts.total()} launches, device busy for {1000 * total:.1f} ms"] + [
        f"{100 * part / total:5.1f}% {counts[name]:5d} x {name[:70]}"
        for name, part in seconds.most_common(_PROFILED_KERNEL_COUNT)
    ]


def run_job(name: str, options: argparse.Namespace, barrier: Any, lock: Any) -> None:
    """Compile, wait for the other jobs' compilation, and print this job's timing."""
    if name.startswith("old/"):
        sys.path.insert(0, str(options.baseline))
    started = time.perf_counter()
    try:
        run = build_jobs()[name.removeprefix("old/")]()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        compile_seconds = time.perf_counter() - started
        barrier.wait()
    lock.acquire()
    outputs, times = run(), []
    while len(times) < 3 or sum(times) < options.seconds:
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    microseconds = 1e6 * statistics.median(times) / len(outputs)
    print(
        f"{name:24} {microseconds:10.4g} us a replicate; {len(outputs)} in a run, "
        f"median output {np.nanmedian(outputs):.3f}; compiled in {compile_seconds:.0f} s"
    )
    if options.profile and "torch" not in name and "tensorly" not in name:
        print("\n".join(f"    {line}" for line in profile_kernels(run)))


def main() -> None:
    """Print a line for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(build_jobs()), help=", ".join(build_jobs()))
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit")
    parser.add_argument("--seconds", type=float, default=0.5, help="timed length of a job")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(len(options.jobs))
    locks = [context.Semaphore(0) for _ in options.jobs]
    processes = [
        context.Process(target=run_job, args=(name, options, barrier, lock))
        for name, lock in zip(options.jobs, locks, strict=True)
    ]
    for process in processes:
        process.start()
    # A job starts once the previous process has exited, and so released its device memory.
    for process, lock in zip(processes, locks, strict=True):
        lock.release()
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
