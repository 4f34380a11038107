"""Subprocesses with a given number of CPU devices."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path


def run_processes(n_devices, *commands):
    # Without proxy settings, so that loopback traffic stays on loopback.
    environment = {name: v for name, v in os.environ.items() if "_proxy" not in name.lower()}
    environment |= {"JAX_NUM_CPU_DEVICES": str(n_devices), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            arguments = [sys.executable, *map(str, command)]
            process = subprocess.Popen(arguments, env=environment, cwd=Path(__file__).parents[2])
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(timeout=600) for process in processes] == [0] * len(commands)
