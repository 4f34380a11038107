"""Parts of a graph, compiled by XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxtensor.core.interpreter.graph import Graph, Operation
from jaxtensor.core.interpreter.values import convert_to_jax, convert_to_numpy, is_key, needs_x64


class CompiledPart:
    """Consecutive operations, which map the values `inputs` to the values `outputs`."""

    def __init__(
        self, graph: Graph, operations: Sequence[Operation], outputs: Sequence[int]
    ) -> None:
        self._graph, self._operations, self.outputs = graph, operations, outputs
        defined = {index for operation in operations for index in operation.outputs}
        read = {index for operation in operations for index in operation.inputs} | set(outputs)
        self.inputs = sorted(read - defined - graph.constants.keys())
        self._input_avals = [graph.avals[index] for index in self.inputs]
        self._output_avals = [graph.avals[index] for index in outputs]
        self._x64 = needs_x64(graph.avals[index] for index in defined | read)

    def __call__(self, *arrays: Any) -> Sequence[jax.Array]:
        """Return the outputs as JAX arrays. The first call compiles."""
        with jax.enable_x64(self._x64):
            return self._executable(*arrays)

    def run_on_numpy(self, values: dict[int, Any]) -> list[Any]:
        """Return the outputs as NumPy values."""
        with jax.enable_x64(self._x64):
            arrays = convert_to_jax([values[index] for index in self.inputs], self._input_avals)
            return list(map(convert_to_numpy, self(*arrays), self._output_avals))

    @functools.cached_property
    def _executable(self) -> Any:
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in self._input_avals]
        return jax.jit(lambda *arrays: self._bind(arrays)).lower(*types).compile()

    def _bind(self, arrays: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, arrays, strict=True))

        def get_value(index: int) -> Any:
            if index in values:
                return values[index]
            constant, aval = self._graph.constants[index], self._graph.avals[index]
            return convert_to_jax([constant], [aval])[0] if is_key(aval.dtype) else constant

        for equation, inputs, outputs in self._operations:
            primitive = equation.primitive
            parameters = primitive.get_bind_params(equation.params)
            results = primitive.bind(*map(get_value, inputs), **parameters)
            values.update(
                zip(outputs, results if primitive.multiple_results else [results], strict=True)
            )
        return [get_value(index) for index in self.outputs]


def compile_operation(graph: Graph, operation: Operation) -> tuple[CompiledPart, Any]:
    """Return one operation as a part, and as a function from NumPy operands to its results."""
    part = CompiledPart(graph, [operation], operation.outputs)
    return part, lambda *x: part.run_on_numpy(dict(zip(operation.inputs, x, strict=True)))
