"""The Monte Carlo driver."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxtensor.core.validation.options import as_integer, require_choice
from jaxtensor.montecarlo.design import (
    Condition,
    as_design,
    as_seed,
    compute_compilation_signature,
    hash_value,
)
from jaxtensor.montecarlo.fingerprint import get_versions
from jaxtensor.montecarlo.hardware import as_devices, describe_devices, is_cpu
from jaxtensor.montecarlo.hosts import Hosts
from jaxtensor.montecarlo.program import Program, Replicate, clear_mesh
from jaxtensor.montecarlo.result import Result
from jaxtensor.montecarlo.schedule import Runner
from jaxtensor.montecarlo.storage.directory import StudyDirectory, resume_study
from jaxtensor.montecarlo.storage.manifest import Manifest
from jaxtensor.montecarlo.table import Outputs, Span, count_replicates

_MAX_REPLICATES = 2**31 - 1


def simulate(
    replicate: Replicate,
    design: Sequence[Condition] | Condition | None = None,
    *,
    n_replicates: int,
    seed: int | Array,
    common_random_numbers: bool = False,
    out: str | os.PathLike | None = None,
    on_mismatch: str = "raise",
    chunk_size: int | None = None,
    devices: Sequence[Any] | np.ndarray | None = None,
    progress: bool | None = None,
) -> Result:
    """Run `replicate(key, **condition)` many times for each condition, batched on the devices.

    A replicate's key depends only on the seed, its condition's values and its index. Chunk size,
    devices and the other conditions change the results by rounding at most. A later call with an
    equal trace reuses the executable. A short study on a CPU runs with NumPy, without compiling.

    Parameters
    ----------
    replicate
        A JAX function that returns a dict of small arrays. A NaN in any of them, or a true output
        named "failed", marks the replicate as failed.
    design
        A list of dicts of keyword arguments. Floats and arrays are traced, so conditions that
        differ only in them share a compilation. Other values, integers too, are compiled in.
    n_replicates
        The number of replicates of each condition.
    seed
        A non-negative integer, or a typed JAX key.
    common_random_numbers
        Give all conditions the same keys, so that differences between them have less noise.
    out
        A directory that stores the replicates as they finish. Calling again resumes the study,
        or extends it to more replicates or other conditions.
    on_mismatch
        What to do if the code that filled `out` is not known to equal `replicate`: "raise" an
        error, "keep" the stored replicates, or archive them and "recompute". With another seed
        or other outputs, "keep" raises too.
    chunk_size
        Replicates that a device runs at once. The default fits the cache on CPU and the memory on
        an accelerator.
    devices
        A list or an array of devices. The default is all, under `jax.distributed` also the other
        processes': every process must then make the same call, and each gets the whole result.
    progress
        Whether to show a progress bar. The default shows one in a terminal or a notebook.

    Returns
    -------
    Result
        Every output of every replicate.
    """
    from tqdm import tqdm

    conditions = as_design(design)
    n_replicates, seed = as_integer(n_replicates, "n_replicates", 1), as_seed(seed)
    if n_replicates > _MAX_REPLICATES:
        raise ValueError(f"n_replicates is {n_replicates:,}; the limit is {_MAX_REPLICATES:,}.")
    if chunk_size is not None:
        chunk_size = as_integer(chunk_size, "chunk_size", 1)
    require_choice(on_mismatch, ("raise", "keep", "recompute"), "on_mismatch")
    if not isinstance(common_random_numbers, bool | np.bool_):
        raise TypeError(f"common_random_numbers must be a bool, not {common_random_numbers!r}.")
    devices, is_common = as_devices(devices), bool(common_random_numbers)
    hosts, x64 = Hosts(devices), jax.enable_x64.value

    started = time.perf_counter()
    with clear_mesh(), hosts.propagate_errors(), contextlib.ExitStack() as stack:
        _require_same_call(hosts, [seed, is_common, conditions, n_replicates, x64])
        groups: dict[str, list[int]] = {}
        for index, condition in enumerate(conditions):
            groups.setdefault(compute_compilation_signature(condition), []).append(index)
        layout = math.ceil(n_replicates / hosts.count), chunk_size, hosts.local_devices
        runners = []
        for indices in groups.values():
            program = Program(replicate, conditions[indices[0]], *layout)
            runners.append(Runner(program, indices, conditions, seed, is_common))
        outputs = _get_common_outputs(runners)
        study = Manifest(seed, conditions, outputs, x64, n_replicates, is_common)
        table, writer = study.build_table(n_replicates), None
        _require_key_use(runners)
        if out is not None and hosts.index == 0:
            directory = StudyDirectory(out)
            study = dataclasses.replace(study, code=_describe_code(runners, study.condition_ids))
            study, archive = resume_study(directory, study, table, on_mismatch)
            writer = stack.enter_context(directory.open_writer(study, table, archive))
        hosts.share_stored(table)

        missing, total = table.get_missing_spans(), len(conditions) * n_replicates
        is_hidden = hosts.index > 0 or (None if progress is None else not progress)
        bar = tqdm(
            initial=total - count_replicates(missing),
            total=total,
            unit=" replicates",
            disable=is_hidden,
        )
        stack.enter_context(bar)
        for runner, spans in _prepare_in_turn(runners, missing, is_cpu(devices)):
            for filled in hosts.fill(table, runner, spans):
                if writer:
                    writer.add(filled)
                bar.update(count_replicates(filled))
    compile_seconds = sum(runner.program.compile_seconds for runner in runners)
    run_seconds = time.perf_counter() - started - compile_seconds
    timings, device = (compile_seconds, run_seconds), describe_devices(devices)
    return Result(table.values, conditions, seed, *timings, x64, device, is_common)


def _prepare_in_turn(
    runners: Sequence[Runner], missing: Sequence[Span], should_overlap: bool
) -> Iterator[tuple[Runner, list[Span]]]:
    """Yield each runner that has work, with its spans, and then release its executable.

    With `should_overlap`, the next one compiles meanwhile. On an accelerator that would disturb the
    timings by which XLA selects its kernels.
    """
    jobs = []
    for runner in runners:
        condition_indices = set(runner.condition_indices)
        if spans := [span for span in missing if span.condition in condition_indices]:
            jobs.append((runner, spans))
    unprepared = (runner for runner, _ in jobs)
    for index, job in enumerate(jobs):
        for runner in itertools.islice(unprepared, 2 if should_overlap and index == 0 else 1):
            runner.prepare()
        yield job
        job[0].program.release()


def _describe_code(runners: Sequence[Runner], condition_ids: Sequence[str]) -> dict[str, Any]:
    code, versions = {}, get_versions()
    for runner in runners:
        fingerprint = runner.program.fingerprint
        digest = None if fingerprint.is_opaque else fingerprint.digest
        for index in runner.condition_indices:
            code[condition_ids[index]] = {"versions": versions, "fingerprint": digest}
    return code


def _require_same_call(hosts: Hosts, settings: list[Any]) -> None:
    if len(set(hosts.exchange(hash_value(settings).encode()))) > 1:
        raise ValueError(
            "the processes differ in their design, seed, n_replicates, common_random_numbers or "
            "jax_enable_x64. To give each a study of its own, pass devices=jax.local_devices()."
        )


def _require_key_use(runners: Sequence[Runner]) -> None:
    if not any(runner.program.uses_key for runner in runners):
        raise ValueError(
            "no output of replicate depends on its key, so all replicates are equal. Draw with "
            "jax.random or jt.random from the key: np.random draws only once, while JAX traces."
        )


def _get_common_outputs(runners: Sequence[Runner]) -> Outputs:
    shapes = {name: shape for name, (shape, _) in runners[0].program.outputs.items()}
    for runner in runners:
        other = {name: shape for name, (shape, _) in runner.program.outputs.items()}
        if other != shapes:
            raise ValueError(
                f"all conditions must return the same names and shapes, but condition 0 gives "
                f"{shapes} and condition {runner.condition_indices[0]} gives {other}."
            )
    return {
        name: (shape, np.result_type(*(runner.program.outputs[name][1] for runner in runners)))
        for name, shape in shapes.items()
    }
