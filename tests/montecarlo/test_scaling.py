"""Results are independent of the device and process counts. Each layout runs in a subprocess."""

import socket

import jax
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.executables import select_route
from jaxtensor.montecarlo.program import Program
from tests.support.device_study import DESIGN, N_REPLICATES, replicate
from tests.support.processes import run_processes

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def expected():
    with select_route("compiled"):
        return jt.simulate(replicate, DESIGN, n_replicates=N_REPLICATES, seed=1)


@pytest.fixture
def partial_study(tmp_path, compiled_route):
    """A study directory that holds the first ten replicates, run on one device."""
    jt.simulate(replicate, DESIGN, n_replicates=10, seed=1, out=tmp_path / "study")
    return tmp_path / "study"


def assert_same_result(result, expected):
    np.testing.assert_array_equal(result["key"], expected["key"])
    np.testing.assert_allclose(result["values"], expected["values"], rtol=1e-5, atol=1e-5)


def test_single_device_study_resumes_on_four_devices(partial_study, expected):
    script = """
import sys
import jax
import jaxtensor as jt
from tests.support.device_study import DESIGN, N_REPLICATES, check_mesh_settings, replicate
assert jax.device_count() == 4
jt.simulate(replicate, DESIGN, n_replicates=N_REPLICATES, seed=1, out=sys.argv[1], chunk_size=3)
check_mesh_settings()
"""
    run_processes(4, ["-c", script, partial_study])
    assert_same_result(jt.montecarlo.load(partial_study), expected)


def test_two_processes_split_work_and_propagate_results_and_errors(
    partial_study, expected, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    run_processes(
        2, *(["-m", "tests.support.distributed_worker", port, k, tmp_path] for k in range(2))
    )
    results = [dict(np.load(tmp_path / f"{k}.npz")) for k in range(2)]
    for result in *results, jt.montecarlo.load(partial_study):
        assert_same_result(result, expected)
    counts = [result["n_run"] for result in results]
    assert sum(counts) == 2 * (N_REPLICATES - 10)
    assert min(counts) > 20
    assert not (tmp_path / "unused").exists()


def test_device_memory_does_not_grow_with_the_replicates():
    def get_device_bytes(n_replicates):
        program = Program(replicate, DESIGN[0], n_replicates, 500, jax.devices())
        program.compile()
        return program.call_bytes

    assert get_device_bytes(10**9) == get_device_bytes(10**6) < 2e6
