"""The `jaxtensor` command, which runs the ready-made studies."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxtensor.montecarlo.storage.directory import StudyMismatchError
from jaxtensor.studies import STUDIES, run

_MAX_CACHE_BYTES = 1 << 30
# Earlier releases report cached CPU code as that of another processor (jax-ml/jax 38445).
_MIN_CPU_CACHE_VERSION = 0, 11, 2


def add_study_arguments(command: argparse.ArgumentParser) -> None:
    """Add the arguments of `jaxtensor study`."""
    target = command.add_mutually_exclusive_group(required=True)
    target.add_argument("name", nargs="?", choices=STUDIES, help="the study to run")
    target.add_argument("--list", action="store_true", help="list the studies")
    size = command.add_mutually_exclusive_group()
    size.add_argument("--size", type=int, metavar="P", help="the dimension of each mode")
    size.add_argument("--paper", action="store_true", help="use the paper's size")
    command.add_argument("--replicates", type=int, metavar="N", help="replicates per condition")
    command.add_argument("--seed", type=int, default=0, metavar="S", help="the seed (default: 0)")
    command.add_argument(
        "--lazy", action="store_true", help="never form the tensor; fits start at the truth"
    )
    command.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="directory for the results, from which a later run resumes (default: ./NAME)",
    )
    command.add_argument(
        "--no-cache", action="store_true", help="neither read nor write compiled programs on disk"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="jaxtensor", description="Tensor estimation studies.")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "study", help="run a Monte Carlo study, print its table and save its figure"
    )
    add_study_arguments(command)
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser.parse_args(arguments)

    if options.list:
        for name, study in STUDIES.items():
            print(f"{name:18} {study.__doc__}")
        return 0
    try:
        _configure_compilation_cache(not options.no_cache)
        _run_study(options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"jaxtensor: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        command_line = shlex.join(["jaxtensor", *arguments])
        print(
            f"jaxtensor: interrupted. To resume, run it again:\n  {command_line}", file=sys.stderr
        )
        return 130
    return 0


def _configure_compilation_cache(is_enabled: bool) -> None:
    """Use JAX's persistent cache. A directory that the user has configured keeps its settings."""
    from platformdirs import user_cache_path

    is_sound = jax.default_backend() != "cpu" or jax.__version_info__ >= _MIN_CPU_CACHE_VERSION
    if not is_enabled:
        jax.config.update("jax_enable_compilation_cache", False)
    elif is_sound and jax.config.values["jax_compilation_cache_dir"] is None:
        directory = user_cache_path("jaxtensor", appauthor=False)
        _prune_cache(directory)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _prune_cache(directory: Path) -> None:
    """Delete the oldest entries beyond the limit. JAX's own limit fails after a killed write."""
    # Another process may be pruning too.
    with contextlib.suppress(FileNotFoundError):
        total_bytes = 0
        for path in sorted(directory.glob("*-cache"), key=os.path.getmtime, reverse=True):
            total_bytes += path.stat().st_size
            if total_bytes > _MAX_CACHE_BYTES:
                path.unlink()


def _run_study(options: argparse.Namespace) -> None:
    study = STUDIES[options.name]
    size = study.PAPER_SIZE if options.paper else options.size
    size = study.DEFAULT_SIZE if size is None else size
    n_replicates = study.N_REPLICATES if options.replicates is None else options.replicates
    output_directory = options.out or Path(options.name)
    _require_writable(output_directory)
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if not can_draw:
        print("No figure will be drawn: install matplotlib (the `plot` extra).", file=sys.stderr)

    # The settings name the files, so a run replaces only a run that gave the same numbers.
    prefix = f"{options.name}{'-lazy' if options.lazy else ''}-p{size}"
    settings = options.name, size, n_replicates, options.seed
    for version in itertools.count(1):
        suffix = f"seed{options.seed}{f'-v{version}' if version > 1 else ''}"
        study_directory = output_directory / f"{prefix}-{suffix}"
        try:
            result = run(*settings, lazy=options.lazy, out=study_directory)
            break
        except StudyMismatchError:
            print(f"Skipping {study_directory}: it was stored by other code.", file=sys.stderr)

    stem = output_directory / f"{prefix}-n{n_replicates}-{suffix}"
    report = study.report(result)
    print(report)
    timing = f"Compiled in {result.compile_seconds:.1f} s, ran in {result.run_seconds:.1f} s"
    print(f"{timing} on {result.device}.")

    stem.with_suffix(".txt").write_text(report + "\n", encoding="utf-8")
    result.to_frame().to_csv(stem.with_suffix(".csv"), index=False)
    print(f"Saved the table and the replicates to {stem}.txt and .csv")
    if can_draw:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        study.draw(result, figure)
        figure.savefig(stem.with_suffix(".png"), dpi=110)
        print(f"Saved the figure to {stem}.png")


def _require_writable(output_directory: Path) -> None:
    """Fail before a long run, not after it."""
    candidates = itertools.chain([output_directory], output_directory.absolute().parents)
    existing = next(path for path in candidates if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise OSError(
            f"cannot write to {output_directory}: {existing} is not a writable directory."
        )
