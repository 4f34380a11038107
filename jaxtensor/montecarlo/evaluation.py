"""Short studies, which NumPy evaluates in less time than XLA would take to compile them."""

import math
from typing import Any

import jax
import numpy as np

from jaxtensor.core.executables import get_route
from jaxtensor.core.interpreter.cost import estimate_compile_seconds
from jaxtensor.core.interpreter.program import MAX_PEAK_BYTES, Evaluator
from jaxtensor.core.interpreter.values import UnsupportedProgramError
from jaxtensor.montecarlo.cache import History

# A study's length is known, so it may take nearly as long as its compilation would.
_BUDGET_FRACTION = 0.7
# The first chunks may run ahead of their share of the budget by this fraction of it.
_SLACK_FRACTION = 0.2
# The work of a replicate, relative to one in which each loop of unknown length iterates once.
_TYPICAL_ITERATION_FACTOR = 1.5
# NumPy's overhead is amortised at this size of a chunk's largest array, which still fits the cache.
_CHUNK_BYTES = 2**21


class StudyEvaluator:
    """Evaluates the chunks of a study, and raises `BudgetExceededError` if they prove too slow."""

    def __init__(self, chunk: Any, replicate_count: int, budget: float, history: History) -> None:
        self._evaluator, self._output_tree = Evaluator(chunk.jaxpr), chunk.out_tree
        self.chunk_size = chunk.jaxpr.out_avals[0].shape[0]
        self._evaluator.meter.limit = _SLACK_FRACTION * budget
        self._seconds_per_replicate, self._history = budget / replicate_count, history

    def run_chunk(
        self, words: np.ndarray, traced: dict[str, Any], first: int, count: int
    ) -> dict[str, np.ndarray]:
        """Return the outputs of at most `chunk_size` consecutive replicates."""
        meter, indices = self._evaluator.meter, np.arange(self.chunk_size, dtype=np.uint32)
        started = meter.seconds
        meter.limit += count * self._seconds_per_replicate
        outputs = self._evaluator.run(jax.tree.leaves((words, indices + np.uint32(first), traced)))
        self._history.evaluated_seconds += meter.seconds - started
        return jax.tree.unflatten(self._output_tree, [values[:count] for values in outputs])


def estimate_budget(trace: Any, replicate_count: int, history: History) -> tuple[float, int]:
    """Return the seconds for which NumPy may run a study of this replicate, and the largest chunk.

    The chunk size is 0 if the study should be compiled.
    """
    if history.chunk_size and get_route() == "automatic":
        return 0.0, 0
    try:
        size = Evaluator(trace).size
    except UnsupportedProgramError:
        return 0.0, 0
    budget = _BUDGET_FRACTION * estimate_compile_seconds(size.operation_count)
    budget -= history.evaluated_seconds
    if _TYPICAL_ITERATION_FACTOR * size.work_seconds * replicate_count > budget:
        return 0.0, 0
    return budget, MAX_PEAK_BYTES // max(size.peak_bytes, 1)


def choose_chunk_size(array_bytes: int, n_replicates: int) -> int:
    """Return the size of equal chunks that cover a condition with the least padding."""
    return math.ceil(n_replicates / math.ceil(n_replicates / max(_CHUNK_BYTES // array_bytes, 1)))
