"""A graph as a sequence of NumPy calls, and the loops and branches that run such sequences."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtensor.core.interpreter import cost
from jaxtensor.core.interpreter.compiled import compile_operation
from jaxtensor.core.interpreter.cost import BudgetExceededError, Meter
from jaxtensor.core.interpreter.graph import Graph, Operation, remove_unused
from jaxtensor.core.interpreter.rules import elementwise, find_function
from jaxtensor.core.interpreter.rules.structure import get_aligned_shape
from jaxtensor.core.interpreter.values import get_storage_dtype

# A smaller value is kept to the end of its block: releasing it would cost as much as computing it.
_MIN_RELEASED_BYTES = 2**14
_UNARY, _GENERAL = -1, -2


class Size(NamedTuple):
    """What one run takes at least, in which each loop of unknown length iterates once."""

    operation_count: int = 0
    overhead_seconds: float = 0.0
    work_seconds: float = 0.0
    peak_bytes: int = 0


class Step(NamedTuple):
    """One NumPy call. With `returns_sequence`, its result holds one value for each output."""

    function: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    returns_sequence: bool = False
    is_view: bool = True
    # Loops and branches charge the meter themselves.
    is_control_flow: bool = False
    size: Size = Size()


class Block:
    """Runs a graph. Steps that need only the first `invariant_count` arguments run in `prepare`.

    `wrap_control_flow(operation, step)` may replace the function of a loop or a branch.
    """

    def __init__(
        self,
        graph: Graph,
        meter: Meter,
        invariant_count: int = 0,
        wrap_control_flow: Callable[[Operation, Step], Callable] | None = None,
    ) -> None:
        self._meter, self._avals = meter, list(graph.avals)
        self._arguments, self._outputs = slice(invariant_count, graph.input_count), graph.outputs
        steps = remove_unused(self._build_steps(graph, wrap_control_flow), graph.outputs)
        # Outside a loop, hoisting would only keep values alive for longer.
        invariant = {*range(invariant_count), *graph.constants} if not wrap_control_flow else None
        prologue, body = [], []
        for step in steps:
            if invariant is not None and invariant.issuperset(step.inputs):
                invariant.update(step.outputs)
                prologue.append(step)
            else:
                body.append(step)
        self._template = [graph.constants.get(index) for index in range(len(self._avals))]
        retained = {*graph.outputs, *(index for step in body for index in step.inputs)}
        self._prologue, prologue_bytes, retained_bytes = self._schedule(prologue, retained)
        self._body, body_bytes, _ = self._schedule(body, set(graph.outputs))
        self._prologue_seconds, self._body_seconds = map(_sum_own_seconds, (prologue, body))
        self.size = _add_sizes([step.size for step in steps])._replace(
            peak_bytes=max(prologue_bytes, retained_bytes + body_bytes)
        )

    def prepare(self, invariants: Sequence[Any] = ()) -> list[Any]:
        """Return the values that `run` starts from."""
        values = self._template.copy()
        values[: len(invariants)] = invariants
        self._meter.seconds += self._prologue_seconds
        _execute(self._prologue, values)
        return values

    def run(self, prepared: list[Any], arguments: Sequence[Any]) -> list[Any]:
        """Return the graph's outputs for the remaining arguments."""
        self._meter.seconds += self._body_seconds
        if self._meter.seconds > self._meter.limit:
            raise BudgetExceededError
        values = prepared.copy()
        values[self._arguments] = arguments
        _execute(self._body, values)
        return [values[index] for index in self._outputs]

    def _build_steps(self, graph: Graph, wrap_control_flow: Callable | None) -> list[Step]:
        steps: list[Step] = []
        # For each broadcast value, its operand and a shape that NumPy broadcasts in the same way.
        unexpanded: dict[int, tuple[int, tuple[int, ...]]] = {}
        for operation in graph.operations:
            step, name = (
                _build_step(graph, operation, self._meter),
                operation.equation.primitive.name,
            )
            if step.is_control_flow and wrap_control_flow:
                step = step._replace(function=wrap_control_flow(operation, step))
            elif name == "broadcast_in_dim" and step.is_view:
                unexpanded[step.outputs[0]] = self._align_operand(operation, steps)
            elif name in elementwise.RULES and not unexpanded.keys().isdisjoint(step.inputs):
                step = self._skip_broadcasts(step, unexpanded)
            steps.append(step)
        return steps

    def _align_operand(self, operation: Operation, steps: list[Step]) -> tuple[int, tuple]:
        index, shape = operation.inputs[0], get_aligned_shape(operation.equation)
        aval = self._avals[index]
        if shape[len(shape) - aval.ndim :] == aval.shape:
            return index, aval.shape
        self._avals.append(aval)
        reshape = operator.methodcaller("reshape", shape)
        steps.append(Step(reshape, (index,), (len(self._avals) - 1,), size=Size(1)))
        return len(self._avals) - 1, shape

    def _skip_broadcasts(self, step: Step, unexpanded: dict[int, tuple[int, tuple]]) -> Step:
        """Let NumPy broadcast each operand itself, as long as the result keeps its shape."""
        if step.returns_sequence:
            return step
        operands = [(index, self._avals[index].shape) for index in step.inputs]
        for position, index in enumerate(step.inputs):
            if index in unexpanded:
                trial = [*operands[:position], unexpanded[index], *operands[position + 1 :]]
                shape = np.broadcast_shapes(*(shape for _, shape in trial))
                operands = trial if shape == self._avals[step.outputs[0]].shape else operands
        return step._replace(inputs=tuple(index for index, _ in operands))

    def _schedule(self, steps: list[Step], retained: set[int]) -> tuple[list[tuple], int, int]:
        """Return instructions that release values after their last use; peak and final bytes."""
        last_uses = {index: k for k, step in enumerate(steps) for index in step.inputs}
        instructions, releases = [], collections.defaultdict(list)
        owned: dict[int, int] = {}
        live_bytes = peak_bytes = 0
        for position, step in enumerate(steps):
            instructions.append(_encode(step))
            for index in step.outputs:
                if (size := cost.count_bytes(self._avals[index])) < _MIN_RELEASED_BYTES:
                    continue
                # A view keeps its operand's memory, and a reshape may copy it.
                owned[index] = owned.get(step.inputs[0], 0) if step.is_view else size
                live_bytes += owned[index]
                if index not in retained:
                    releases[last_uses.get(index, position)].append(index)
            peak_bytes = max(peak_bytes, live_bytes + step.size.peak_bytes)
            for index in releases.pop(position, ()):
                instructions.append((_discard, index, _UNARY, index))
                live_bytes -= owned[index]
        return instructions, peak_bytes, live_bytes


def _discard(value: Any) -> None:
    return None


def _encode(step: Step) -> tuple:
    function, inputs, outputs = step[:3]
    if not step.returns_sequence and len(inputs) in (1, 2):
        return function, inputs[0], inputs[1] if len(inputs) == 2 else _UNARY, outputs[0]

    def store_sequence(values: list[Any]) -> None:
        results = function(*[values[index] for index in inputs])
        for index, result in zip(outputs, results, strict=True):
            values[index] = result

    def store(values: list[Any]) -> None:
        values[outputs[0]] = function(*[values[index] for index in inputs])

    return store_sequence if step.returns_sequence else store, 0, _GENERAL, 0


def _execute(instructions: list[tuple], values: list[Any]) -> None:
    for function, first, second, target in instructions:
        if second >= 0:
            values[target] = function(values[first], values[second])
        elif second == _UNARY:
            values[target] = function(values[first])
        else:
            function(values)


def _sum_own_seconds(steps: Sequence[Step]) -> float:
    sizes = (step.size for step in steps if not step.is_control_flow)
    return sum(size.overhead_seconds + size.work_seconds for size in sizes)


def _add_sizes(sizes: Sequence[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def _build_step(graph: Graph, operation: Operation, meter: Meter) -> Step:
    equation, inputs, outputs = operation
    name = equation.primitive.name
    if name in _CONTROL_FLOW and (built := _CONTROL_FLOW[name](equation, meter)):
        return Step(built[0], inputs, outputs, True, False, True, built[1])
    size = Size(1, *cost.estimate_run_seconds(equation))
    if function := find_function(equation):
        is_sequence = equation.primitive.multiple_results
        return Step(function, inputs, outputs, is_sequence, name in cost.VIEWS, False, size)
    # Its compilation is charged to every run, so a program that repeats it is soon compiled whole.
    size = size._replace(overhead_seconds=cost.estimate_compile_seconds(1))
    return Step(compile_operation(graph, operation)[1], inputs, outputs, True, False, False, size)


def _build_while(equation: Any, meter: Meter) -> tuple[Callable, Size]:
    parameters = equation.params
    first, second = parameters["cond_nconsts"], parameters["body_nconsts"]
    condition = Block(Graph(parameters["cond_jaxpr"]), meter, first)
    body = Block(Graph(parameters["body_jaxpr"]), meter, second)

    def run_loop(*operands: Any) -> Sequence[Any]:
        state: Sequence[Any] = operands[first + second :]
        condition_values, body_values = condition.prepare(operands[:first]), None
        # Under vmap there is a flag for each member, and finished members keep their state.
        while (flags := condition.run(condition_values, state)[0]).any():
            body_values = body_values or body.prepare(operands[first : first + second])
            updated = body.run(body_values, state)
            if flags.ndim and not flags.all():
                updated = [
                    _select_members(flags, *pair) for pair in zip(updated, state, strict=True)
                ]
            state = updated
        return state

    return run_loop, _add_sizes([condition.size, body.size])


def _select_members(flags: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim)), new, old)


def _build_scan(equation: Any, meter: Meter) -> tuple[Callable, Size] | None:
    parameters, graph = equation.params, Graph(equation.params["jaxpr"])
    if (graph.input_count, len(graph.outputs)) != (len(equation.invars), len(equation.outvars)):
        return None
    # JAX's releases encode these counts differently. Scanned values have one more axis outside.
    inputs = zip(equation.invars, graph.avals, strict=False)
    outputs = zip(equation.outvars, graph.outputs, strict=True)
    first_scanned = sum(variable.aval.ndim == aval.ndim for variable, aval in inputs)
    carry_count = sum(variable.aval.ndim == graph.avals[k].ndim for variable, k in outputs)
    first_carry, length = first_scanned - carry_count, parameters["length"]
    body = Block(graph, meter, first_carry)
    stacked_avals = [variable.aval for variable in equation.outvars[carry_count:]]

    def run_loop(*operands: Any) -> Sequence[Any]:
        state, scanned = operands[first_carry:first_scanned], operands[first_scanned:]
        stacks = [np.empty(aval.shape, get_storage_dtype(aval.dtype)) for aval in stacked_avals]
        values = body.prepare(operands[:first_carry])
        for index in range(length)[:: -1 if parameters["reverse"] else 1]:
            results = body.run(values, [*state, *[x[index] for x in scanned]])
            state = tuple(results[:carry_count])
            for stack, result in zip(stacks, results[carry_count:], strict=True):
                stack[index] = result
        return [*state, *stacks]

    count, overhead, work, peak_bytes = body.size
    return run_loop, Size(count, length * overhead, length * work, peak_bytes)


def _build_branch(equation: Any, meter: Meter) -> tuple[Callable, Size]:
    branches = [Block(Graph(jaxpr), meter) for jaxpr in equation.params["branches"]]

    def run_branch(index: Any, *operands: Any) -> Sequence[Any]:
        branch = branches[int(index) if 0 <= index < len(branches) else -1]
        return branch.run(branch.prepare(), operands)

    counts, overheads, works, peaks = zip(*(branch.size for branch in branches), strict=True)
    return run_branch, Size(sum(counts), min(overheads), min(works), max(peaks))


_CONTROL_FLOW = {"while": _build_while, "scan": _build_scan, "cond": _build_branch}
