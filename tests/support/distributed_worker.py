"""One of two processes that communicate over the loopback interface.

Usage: python -m tests.support.distributed_worker PORT INDEX DIRECTORY
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil
import pytest
from jaxlib import _jax

import jaxtensor as jt
from jaxtensor.montecarlo import hosts
from jaxtensor.montecarlo.program import Program
from jaxtensor.montecarlo.storage import directory
from tests.support.device_study import DESIGN, N_REPLICATES, replicate


def initialize_cluster(port, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # Gloo listens wherever the host's name resolves to, and JAX has no setting for that.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        assert jax.device_count() == 2 * jax.local_device_count()


def main(port, index, path):
    initialize_cluster(port, index)
    # The second process has no access to the study directory.
    output_directory = path / ("study" if index == 0 else "unused")
    study = functools.partial(
        jt.simulate, replicate, DESIGN, seed=1, out=output_directory, chunk_size=4
    )
    hosts._SECONDS_PER_ROUND = 0
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        result = study(n_replicates=N_REPLICATES)
    np.savez(path / f"{index}.npz", n_run=sum(c.args[-1] for c in run.mock_calls), **result.values)

    with pytest.raises(ValueError, match="its seed is 1, not 2"):
        study(n_replicates=5, seed=2)
    with pytest.raises(ValueError, match="the processes differ"):
        study(n_replicates=5 + index)
    simulate_keys = functools.partial(
        jt.simulate, lambda key: {"key": jax.random.key_data(key)}, seed=0
    )
    full_disk = mock.patch.object(directory.Writer, "save", side_effect=OSError("No space left"))
    with full_disk, pytest.raises(OSError, match="No space left"):
        simulate_keys(n_replicates=9, out=path / "full")
    local_result = simulate_keys(n_replicates=1 + index, devices=jax.local_devices())
    np.testing.assert_array_equal(simulate_keys(n_replicates=1)["key"], local_result["key"][:, :1])

    sockets = psutil.Process().net_connections()
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
