"""A model of the seconds that evaluation and compilation take.

The model, and never a clock, decides when to compile, so a script gives the same bits on every run.
Only the ratios of its constants matter. They were fitted on one x86-64 machine.
"""

import math
from typing import Any

_CALL_SECONDS, _VIEW_SECONDS, _INDEXING_SECONDS, _LAPACK_SECONDS = 3e-6, 1.2e-6, 30e-6, 8e-6
_SECONDS_PER_BYTE, _SECONDS_PER_MULTIPLY_ADD = 0.17e-9, 0.06e-9
_SECONDS_PER_PRODUCT_IN_BATCH = 0.1e-6
_FIXED_COMPILE_SECONDS, _COMPILE_SECONDS_PER_OPERATION = 0.05, 5e-3
# Primitives whose NumPy result shares its operand's memory.
VIEWS = {"broadcast_in_dim", "optimization_barrier", "reshape", "slice", "squeeze", "transpose"}
# The cost for each byte, relative to an addition.
_RELATIVE_COSTS = {
    **dict.fromkeys(["select_n", "reduce_sum", "reduce_max", "reduce_min", "exp", "log"], 3),
    **dict.fromkeys(["gather", "scatter", "cumsum", "pow", "log1p", "argmax", "argmin"], 10),
    **dict.fromkeys(["scatter-add", "sort", "top_k", "erf", "erfc", "erf_inv", "lgamma"], 50),
    **dict.fromkeys(["random_bits", "random_split", "random_fold_in"], 100),
    **dict.fromkeys(["igamma", "igammac", "regularized_incomplete_beta"], 400),
}
# Multiply-adds of a factorisation, relative to a matrix product of the same size.
_FACTORIZATIONS = {
    "cholesky": 0.3,
    "lu": 0.7,
    "triangular_solve": 2,
    "qr": 8,
    "eigh": 30,
    "svd": 60,
}


class BudgetExceededError(Exception):
    """A loop has run for longer than its `Meter` allows."""


class Meter:
    """The modelled seconds that evaluation has taken, and those after which a loop gives up."""

    def __init__(self) -> None:
        self.seconds, self.limit = 0.0, math.inf


def count_bytes(aval: Any) -> int:
    """Return the size of an array of this type."""
    return math.prod(aval.shape) * aval.dtype.itemsize


def estimate_compile_seconds(operation_count: int) -> float:
    """Return the time to lower and compile a program of this many operations."""
    return _FIXED_COMPILE_SECONDS + _COMPILE_SECONDS_PER_OPERATION * operation_count


def estimate_run_seconds(equation: Any) -> tuple[float, float]:
    """Return NumPy's time for an equation: the overhead of its call, and its work."""
    name = equation.primitive.name
    if name in VIEWS:
        return _VIEW_SECONDS, 0.0
    operands, result = [v.aval for v in equation.invars], equation.outvars[0].aval
    if name in _FACTORIZATIONS:
        *batch, rows, columns = operands[-1].shape
        size = rows * columns * min(operands[0].shape[-2:]) * _FACTORIZATIONS[name]
        entry_count = math.prod(operands[0].shape[-2:])
        seconds = _LAPACK_SECONDS + (size + 30 * entry_count) * _SECONDS_PER_MULTIPLY_ADD
        return _CALL_SECONDS, math.prod(batch) * seconds
    is_lookup = name in ("gather", "dynamic_slice")
    byte_count = sum(map(count_bytes, [result, *operands[is_lookup:]]))
    work = _RELATIVE_COSTS.get(name, 1) * byte_count * _SECONDS_PER_BYTE
    if name == "dot_general":
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        length = math.prod(operands[0].shape[axis] for axis in summed)
        work += length * math.prod(result.shape) * _SECONDS_PER_MULTIPLY_ADD
        work += math.prod(result.shape[: len(batch)]) * _SECONDS_PER_PRODUCT_IN_BATCH
    is_indexing = name == "gather" or name.startswith("scatter")
    return _INDEXING_SECONDS if is_indexing else _CALL_SECONDS, work
