"""A traced program that NumPy evaluates until its compilation, or that of one loop, pays."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtensor.core.interpreter import cost
from jaxtensor.core.interpreter.block import Block, Step
from jaxtensor.core.interpreter.compiled import CompiledPart, compile_operation
from jaxtensor.core.interpreter.cost import BudgetExceededError, Meter
from jaxtensor.core.interpreter.graph import Graph, Operation
from jaxtensor.core.interpreter.values import convert_to_jax, convert_to_numpy

# Evaluation may take these fractions of the compile time, which bound the time that is lost if the
# code is compiled after all: for all calls of a program, and for a loop within one call.
_PROGRAM_BUDGET_FRACTION, _LOOP_BUDGET_FRACTION = 0.25, 0.45
# A loop that is compiled alone adds a dispatch to every later call, so it must be this slow.
_MIN_LOOP_BUDGET_SECONDS = 0.2
# NumPy stores the intermediate values that XLA fuses. Compiling takes about this much memory.
MAX_PEAK_BYTES = 2**28


class Evaluator:
    """Runs a closed jaxpr on NumPy values and meters it, or raises `UnsupportedProgramError`."""

    def __init__(self, jaxpr: Any, wrap_control_flow: Callable | None = None) -> None:
        self.meter, self.graph = Meter(), Graph(jaxpr)
        wrap_control_flow = wrap_control_flow or (lambda _, step: step.function)
        self._block = Block(self.graph, self.meter, 0, wrap_control_flow)
        self.size = self._block.size

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the outputs, which may share memory with the arguments."""
        with np.errstate(all="ignore"):
            values = list(map(convert_to_numpy, arguments, self.graph.avals))
            return self._block.run(self._block.prepare(), values)


class Program:
    """Runs a closed jaxpr on JAX arrays. A loop over its budget is compiled and restarted."""

    def __init__(self, jaxpr: Any) -> None:
        self._evaluator = Evaluator(jaxpr, self._compile_when_slow)
        self._output_avals = jaxpr.out_avals
        # Keyed by the loop's outputs.
        self._compiled_loops: dict[tuple[int, ...], CompiledPart] = {}
        self._parts: list[CompiledPart] = []
        self._uncompiled_count = self._evaluator.size.operation_count

    @property
    def fits_memory(self) -> bool:
        """Whether NumPy's intermediate values are small enough."""
        return self._evaluator.size.peak_bytes <= MAX_PEAK_BYTES

    @property
    def has_compiled_loops(self) -> bool:
        """Whether `run_compiled` would reuse an executable."""
        return bool(self._compiled_loops)

    @property
    def should_compile(self) -> bool:
        """Whether one more evaluation would exceed the budget."""
        size = self._evaluator.size
        seconds = self._evaluator.meter.seconds + size.overhead_seconds + size.work_seconds
        budget = _PROGRAM_BUDGET_FRACTION * cost.estimate_compile_seconds(self._uncompiled_count)
        return seconds > budget or not self.fits_memory

    def charge(self, seconds: float) -> None:
        """Count time that evaluation costs outside this program."""
        self._evaluator.meter.seconds += seconds

    def evaluate(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the outputs, computed by NumPy apart from slow loops."""
        return convert_to_jax(self._evaluator.run(arguments), self._output_avals)

    def run_compiled(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the outputs from the compiled loops, and compiled code between them."""
        self._parts = self._parts or self._split_at_compiled_loops()
        values = dict(enumerate(arguments))
        for part in self._parts:
            results = part(*[values[index] for index in part.inputs])
            values.update(zip(part.outputs, results, strict=True))
        return list(results)

    def _split_at_compiled_loops(self) -> list[CompiledPart]:
        """The last part returns the program's outputs."""
        graph, parts = self._evaluator.graph, []
        groups = itertools.groupby(graph.operations, lambda o: self._compiled_loops.get(o.outputs))
        runs = [(loop, list(operations)) for loop, operations in groups]
        parts.append(CompiledPart(graph, [] if runs[-1][0] else runs.pop()[1], graph.outputs))
        for loop, operations in reversed(runs):
            needed = {index for part in parts for index in part.inputs}
            outputs = [index for o in operations for index in o.outputs if index in needed]
            parts.append(loop or CompiledPart(graph, operations, outputs))
        return parts[::-1]

    def _compile_when_slow(self, operation: Operation, step: Step) -> Callable[..., Any]:
        compile_seconds = cost.estimate_compile_seconds(step.size.operation_count)
        budget = max(_LOOP_BUDGET_FRACTION * compile_seconds, _MIN_LOOP_BUDGET_SECONDS)
        run_compiled = None

        def run_loop(*operands: Any) -> Any:
            nonlocal run_compiled
            if run_compiled is None:
                meter = self._evaluator.meter
                started, meter.limit = meter.seconds, meter.seconds + budget
                try:
                    return step.function(*operands)
                except BudgetExceededError:
                    part, run_compiled = compile_operation(self._evaluator.graph, operation)
                    self._compiled_loops[operation.outputs] = part
                    # The loop has paid for itself, and the rest keeps its own budget.
                    meter.seconds = started
                    self._uncompiled_count -= step.size.operation_count
                finally:
                    meter.limit = math.inf
            return run_compiled(*operands)

        return run_loop
