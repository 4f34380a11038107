"""Time whole studies beside a TensorLy loop: python -m benchmarks.end_to_end [COUNT:SHAPE ...]

Each study runs the headline replicate. The second call has another seed and replicate count than
the first, and includes tracing and any compilation.
"""

import argparse
import functools
import time

import pandas as pd

from benchmarks import headline, peers
from benchmarks.harness import describe_machine, in_processes, time_peer

STUDIES = (
    "4000:18x25x21",
    "600:44x63x52",
    "24:230x170x190",
    "3000:27x16x22",
    "500:71x39x48",
    "30:150x240x185",
)


def time_calls(shape: tuple[int, ...], n_replicates: int) -> dict[str, float]:
    """Return the seconds of a first and a second `simulate` call."""
    import jaxtensor as jt

    replicate = functools.partial(headline.replicate, size=shape, regions=False)
    seconds = {}
    for seed, (name, count) in enumerate(
        {"first": n_replicates - 3, "second": n_replicates}.items()
    ):
        started = time.perf_counter()
        result = jt.simulate(replicate, n_replicates=count, seed=seed, progress=False)
        seconds[f"{name} call"] = time.perf_counter() - started
    return seconds | {"outside the run": seconds["second call"] - result.run_seconds}


def time_study(study: str) -> dict[str, float]:
    """Return the seconds of each library, and the speed-up of the second call."""
    count, dimensions = study.split(":")
    shape = tuple(map(int, dimensions.split("x")))
    row = in_processes(time_calls, [(shape, int(count))])[0]
    peer = functools.partial(peers.replicate, peers.PEERS["TensorLy, randomized SVD"])
    row["TensorLy"] = time_peer(peer, shape, 0.5)["ms"] * int(count) / 1000
    return row | {"speed-up": row["TensorLy"] / row["second call"]}


def main() -> None:
    """Print the median of each figure over the rounds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=STUDIES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(in_processes(describe_machine, [()])[0])
    rows = {
        study: pd.DataFrame([time_study(study) for _ in range(options.rounds)]).median()
        for study in options.studies
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
