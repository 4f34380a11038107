"""Time every public feature through each way of calling it: python -m benchmarks [FEATURE ...]

Times are milliseconds for one problem, except the first call's. Each row has a fresh process.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile

import pandas as pd

from benchmarks.features import FEATURES
from benchmarks.harness import describe_machine, in_processes
from benchmarks.measure import BATCH, WAYS, draw, measure
from benchmarks.timing import interleaved, seconds
from benchmarks.workloads import INPUTS
from jaxtensor.studies import STUDIES

DTYPES = ("float32", "float64")
NUMBERS = ("first s", "plain", *WAYS, "MB", "x floor", "x peer", "x baseline")


def python(code: str, *arguments: str) -> None:
    """Run code in a new interpreter."""
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def time_import() -> None:
    """Print what importing jaxtensor adds to importing JAX."""
    alone, both = interleaved([lambda: python("import jax"), lambda: python("import jaxtensor")], 3)
    print(f"import jax: {alone / 1000:.2f} s; jaxtensor adds {(both - alone) / 1000:.2f} s")


def time_command_line() -> None:
    """Print how long each study takes with its defaults, from start to exit."""
    command = "import sys, jaxtensor.cli; sys.exit(jaxtensor.cli.main())"
    with tempfile.TemporaryDirectory() as folder:
        for name in STUDIES:
            taken = seconds(
                lambda name=name: python(command, "study", "--no-cache", name, "--out", folder)
            )
            print(f"jaxtensor study {name}: {taken:.0f} s", flush=True)


def time_features(options: argparse.Namespace) -> pd.DataFrame:
    """Print each row as it is measured, and return them all."""
    print(f"{'':40}" + "".join(f"{column:>11}" for column in NUMBERS) + "  rival")
    names, rows = [name for name in options.features if name in FEATURES], []
    for name, case, dtype in itertools.product(names, options.inputs, options.dtypes):
        ways = [way for way in options.ways if case != "tenfold" or way == "jit"]
        job = name, case, dtype == "float64"
        row = in_processes(measure, [(*job, draw(*job, BATCH if "vmap" in ways else 1), ways)])[0]
        cells = "".join(f"{row[n]:11.3g}" if n in row else " " * 11 for n in NUMBERS)
        print(f"{f'{name} {case} {dtype}':40}{cells}  {row.get('rival', '')}", flush=True)
        rows.append({"feature": name, "input": case, "dtype": dtype} | row)
    return pd.DataFrame(rows)


def main() -> None:
    """Run the chosen part of the benchmark, by default all of it."""
    others = {"import": time_import, "command-line": time_command_line}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=", ".join([*FEATURES, *others]))
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS, help="beside a plain call")
    parser.add_argument("--csv", help="a file for the table")
    options = parser.parse_args()
    options.features = options.features or [*FEATURES, *others]
    if unknown := set(options.features) - {*FEATURES, *others}:
        parser.error(f"no such feature: {', '.join(sorted(unknown))}")
    # This process draws the data, and must leave room on a GPU for the one that is timed.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(describe_machine())
    table = time_features(options)
    if options.csv:
        table.to_csv(options.csv, index=False)
    for name in filter(others.__contains__, options.features):
        others[name]()


if __name__ == "__main__":
    main()
