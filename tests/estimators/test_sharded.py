"""Fits of tensors that are sharded over several devices."""

import pytest

from tests.support.processes import run_processes

pytestmark = pytest.mark.integration


def test_sharded_fit_avoids_all_gather():
    run_processes(8, ["-m", "tests.support.sharded_worker"])
