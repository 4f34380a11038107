"""Scheduling a program's calls on this process's devices."""

import functools
import math
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from jaxtensor.core.interpreter.cost import BudgetExceededError
from jaxtensor.montecarlo.design import Condition, derive_stream, split_condition
from jaxtensor.montecarlo.program import Program
from jaxtensor.montecarlo.table import Span, count_replicates

Block = tuple[Span, dict[str, np.ndarray]]

# Long enough to hide the cost of a call, short enough for the progress bar and Ctrl-C.
_SECONDS_PER_CALL = 1.0


class Runner:
    """Runs one program, which serves the conditions `condition_indices` of the design."""

    def __init__(
        self,
        program: Program,
        condition_indices: Sequence[int],
        design: Sequence[Condition],
        seed: int,
        common_random_numbers: bool = False,
    ) -> None:
        self.program, self.condition_indices = program, condition_indices
        self._steps_per_second = 0.0

        @functools.lru_cache(maxsize=1)
        def get_arguments(index: int) -> tuple[np.ndarray, dict[str, Any]]:
            words = derive_stream(seed, design[index], common_random_numbers)
            return words, split_condition(design[index])[1]

        self._get_arguments = get_arguments

    def prepare(self) -> None:
        """Trace the batched program and, unless NumPy will evaluate it, start its compilation."""
        self.program.choose_route(len(self.condition_indices))
        if not self.program.evaluator:
            self.program.start_compilation()

    def estimate_capacity(self, seconds: float) -> int:
        """Return about how many replicates run in that time, in whole steps for every worker."""
        self.program.compile()
        return self._count_steps(seconds) * self.program.step_size * self.program.n_workers

    def run(self, spans: Sequence[Span]) -> Iterator[Block]:
        """Yield the outputs of the spans, one block for each call, as they finish.

        One JAX CPU device runs the calls of one thread in turn, so each core gets a thread.
        """
        spans = yield from self._evaluate(spans)
        if not spans:
            return
        self.program.compile()
        pending: set[Future] = set()
        workers = ThreadPoolExecutor(self.program.n_workers)
        try:
            for span in self._split_into_calls(spans):
                pending.add(
                    workers.submit(self._run_call, span, *self._get_arguments(span.condition))
                )
                # One call is queued, so that no worker idles while outputs are being saved.
                if len(pending) > self.program.n_workers:
                    done, pending = wait(pending, return_when=FIRST_COMPLETED)
                    yield from (call.result() for call in done)
            while pending:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                yield from (call.result() for call in done)
        finally:
            workers.shutdown(cancel_futures=True)

    def _evaluate(self, spans: Sequence[Span]) -> Generator[Block, None, Sequence[Span]]:
        """Yield the chunks that NumPy evaluates within its budget, and return the other spans."""
        if not (evaluator := self.program.evaluator):
            return spans
        for index, (condition, start, stop) in enumerate(spans):
            for first in range(start, stop, evaluator.chunk_size):
                span = Span(condition, first, min(first + evaluator.chunk_size, stop))
                try:
                    outputs = self.program.run(*self._get_arguments(condition), first, span.size)
                except BudgetExceededError:
                    return [Span(condition, first, stop), *spans[index + 1 :]]
                yield span, outputs
        return []

    def _split_into_calls(self, spans: Sequence[Span]) -> Iterator[Span]:
        program, remaining = self.program, count_replicates(spans)
        for condition, first, stop in spans:
            while first < stop:
                # Calls shrink towards the end, so that the workers finish together.
                share = math.ceil(remaining / (2 * program.n_workers * program.step_size))
                n_steps = min(self._count_steps(_SECONDS_PER_CALL), share, program.max_steps)
                span = Span(condition, first, min(first + n_steps * program.step_size, stop))
                first, remaining = span.stop, remaining - span.size
                yield span

    def _run_call(self, span: Span, words: np.ndarray, traced: dict[str, Any]) -> Block:
        started = time.perf_counter()
        outputs = self.program.run(words, traced, span.first, span.size)
        n_steps = math.ceil(span.size / self.program.step_size)
        self._steps_per_second = n_steps / (time.perf_counter() - started)
        return span, outputs

    def _count_steps(self, seconds: float) -> int:
        return max(1, math.ceil(self._steps_per_second * seconds))
