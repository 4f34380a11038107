"""Memory and mappings of one process that fits many shapes: python -m benchmarks.shapes

Each shape is fitted, inferred on and summarised. Every tenth is a tensor whose residual is tested;
the others are matrices, which compile faster.
"""

import argparse
from pathlib import Path

import numpy as np
import psutil

import jaxtensor as jt


def count_mappings() -> int:
    """Return the number of memory mappings of this process, on Linux."""
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def main() -> None:
    """Print the peak resident memory and mapping count of each group of 50 shapes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    rng, process, peaks = np.random.default_rng(0), psutil.Process(), np.zeros(2)
    for index in range(parser.parse_args().count):
        is_tensor = index % 10 == 0
        shape = (8 + index // 20, 7 + index % 20, *([6] if is_tensor else []))
        tensor = rng.normal(size=shape) + 10
        fit = jt.hooi(tensor, 1)
        str(jt.infer_tucker(fit, noise="iid", check_residual=is_tensor).summary())
        if index % 5 == 4:
            usage = process.memory_info().rss / 2**20, count_mappings()
            peaks = np.maximum(peaks, usage)
        if index % 50 == 49:
            print(f"{index + 1} shapes: {peaks[0]:.0f} MB, {peaks[1]:.0f} mappings", flush=True)
            peaks = np.zeros(2)


if __name__ == "__main__":
    main()
