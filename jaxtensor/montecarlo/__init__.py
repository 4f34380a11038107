"""Batched Monte Carlo runs of any JAX function."""

from jaxtensor.montecarlo.design import build_design, replicate_key
from jaxtensor.montecarlo.result import Result
from jaxtensor.montecarlo.run import simulate
from jaxtensor.montecarlo.storage.directory import load

__all__ = ["Result", "build_design", "load", "replicate_key", "simulate"]
