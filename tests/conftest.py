import contextlib
import gc
import os
from concurrent.futures import wait
from unittest import mock

import jax
import pytest
from hypothesis import settings

from jaxtensor.core.executables import ROUTES, release_executables, select_route
from jaxtensor.core.kernels import reference
from jaxtensor.core.kernels.dispatch import select_kernels
from jaxtensor.montecarlo.hardware import count_largest_array_bytes
from jaxtensor.montecarlo.program import Program

pytest.register_assert_rewrite("tests.support")

CONTRACT_MATRICES = reference.contract_matrices
SHORT_STUDY_BYTES = 3e7
# Compiles unoptimised code twice as fast. XLA ignores an extra option that it does not know.
QUICK_CODE_GENERATOR = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
# These modules compare results with subprocesses, which compile with optimisations.
BITWISE_COMPARISON_FILES = ("test_resume.py", "test_scaling.py")

# Each test worker has a core of its own, where idle BLAS threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--kernels", choices=("cpu", "gpu"), help="use these kernels on any platform")
    parser.addoption(
        "--route", choices=ROUTES, default="evaluated", help="how plain calls and studies run"
    )
    parser.addoption(
        "--optimized", action="store_true", help="compile every test with XLA's optimisations"
    )


def pytest_configure(config):
    # Tracing allocates many long-lived objects, which frequent collections traverse in vain.
    gc.set_threshold(100_000)
    if not config.getoption("--optimized"):
        os.environ.setdefault("XLA_FLAGS", QUICK_CODE_GENERATOR)


def contract_with_tf32(left, right, axis, precision=reference.FULL_PRECISION):
    """Round float32 operands to TF32 where a GPU would."""
    if precision != reference.FULL_PRECISION and left.dtype == "float32":
        left, right = (jax.lax.reduce_precision(x, 8, 10) for x in (left, right))
    return CONTRACT_MATRICES(left, right, axis, precision)


@pytest.fixture(autouse=True, scope="session")
def apply_kernels_option(request):
    with contextlib.ExitStack() as stack:
        stack.enter_context(select_route(request.config.getoption("--route")))
        if name := request.config.getoption("--kernels"):
            stack.enter_context(
                mock.patch.object(reference, "contract_matrices", contract_with_tf32)
            )
            stack.enter_context(select_kernels(name))
        yield


def skips_optimizations_in_fixtures(request):
    return not (
        request.config.getoption("--optimized") or request.path.name in BITWISE_COMPARISON_FILES
    )


@pytest.fixture(autouse=True, scope="module")
def reset_compilation(request):
    """Keep traces between modules, unless one must not see executables of other options."""
    if request.path.name in BITWISE_COMPARISON_FILES:
        release_executables()
    jax.config.update("jax_disable_most_optimizations", skips_optimizations_in_fixtures(request))


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Disable XLA's optimisations, except for long studies, since small tests mostly compile.

    The `optimized` marker and the `--optimized` option keep them enabled.
    """
    compile_program = Program.start_compilation
    skip_optimizations = not (
        request.config.getoption("--optimized") or "optimized" in request.keywords
    )

    def compile_optimized(program):
        total_bytes = (
            count_largest_array_bytes(program.trace.jaxpr) * program.max_steps * program.step_size
        )
        is_short_study = (
            skip_optimizations
            and total_bytes < SHORT_STUDY_BYTES
            and request.path.name not in BITWISE_COMPARISON_FILES
        )
        jax.config.update("jax_disable_most_optimizations", is_short_study)
        try:
            compile_program(program)
            wait([program._compilation])
        finally:
            jax.config.update("jax_disable_most_optimizations", skip_optimizations)

    monkeypatch.setattr(Program, "start_compilation", compile_optimized)
    jax.config.update("jax_disable_most_optimizations", skip_optimizations)
    yield
    jax.config.update("jax_disable_most_optimizations", skips_optimizations_in_fixtures(request))


@pytest.fixture
def compiled_route():
    with select_route("compiled"):
        yield


@pytest.fixture
def strict_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
