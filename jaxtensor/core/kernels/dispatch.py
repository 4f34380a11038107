"""A JAX primitive that selects an operation's implementation when a program is lowered.

`lax.platform_dependent` traces, batches and differentiates every branch, so each platform would pay
for the kernels of all. This primitive records those transformations, and applies them only to the
implementation of the target platform. A second primitive refuses float64 on a TPU, which lacks or
emulates it.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtensor.core.executables import jit, record_operation, use_default_promotion
from jaxtensor.core.interpreter.graph import register_expansion, register_identity
from jaxtensor.core.kernels import cpu, gpu, reference

# The names of `reference`, with one platform's overrides.
Backend = Any

_BACKENDS = {
    name: types.SimpleNamespace(**(vars(reference) | vars(module)))
    for name, module in {"reference": reference, "cpu": cpu, "gpu": gpu}.items()
}
# Keyed by whether the target is a CPU. All other platforms take the GPU kernels.
_selected = {True: "cpu", False: "gpu"}


@contextlib.contextmanager
def select_kernels(name: str) -> Iterator[None]:
    """Use the "reference", "cpu" or "gpu" kernels on every platform. For tests and benchmarks."""
    previous = dict(_selected)
    _selected.update(dict.fromkeys(_selected, name))
    jax.clear_caches()
    try:
        yield
    finally:
        _selected.update(previous)
        jax.clear_caches()


def specialize(array_count: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator for `function(backend, *arguments)` that supplies the target's `backend`.

    The first `array_count` arguments are arrays or pytrees of arrays; the others must be hashable.
    The function returns one array or a flat tuple of several. Its derivative recomputes its
    intermediate values, so a function that is linearised should be a single product.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            leaves, structure = jax.tree.flatten(arguments[:array_count])
            options = arguments[array_count:], tuple(keywords.items())
            operation = _Operation(function, structure, *options, jax.enable_x64.value)
            results = _bind(
                operation, [x if isinstance(x, Array) else jnp.asarray(x) for x in leaves]
            )
            return results[0] if len(results) == 1 else tuple(results)

        return call

    return decorate


def dispatch_by_name(default: Callable[..., Any], array_count: int) -> Callable[..., Any]:
    """Return an operation that runs the target's override of `default`, or else `default`."""

    @functools.wraps(default)
    def call(backend: Backend, *arguments: Any, **keywords: Any) -> Any:
        return getattr(backend, default.__name__)(*arguments, **keywords)

    return specialize(array_count)(call)


@dataclasses.dataclass(frozen=True)
class _Operation:
    function: Callable[..., Any]
    structure: Any
    options: tuple
    keywords: tuple
    # Lowering can happen outside the `jax.enable_x64` scope in which the call was traced.
    x64: bool

    def describe(self) -> str:
        options = [option for option in self.options if not callable(option)]
        return f"{self.function.__name__}{options}{dict(self.keywords)}"

    def evaluate(self, backend_name: str, arrays: Sequence[Array]) -> list[Array]:
        arguments = *jax.tree.unflatten(self.structure, arrays), *self.options
        results = self.function(_BACKENDS[backend_name], *arguments, **dict(self.keywords))
        return jax.tree.leaves(results)


@dataclasses.dataclass(frozen=True)
class _Transformation:
    """A transformed operation, with one `selector` entry for each operand of the original."""

    inner: Any
    selector: tuple

    @property
    def x64(self) -> bool:
        return self.inner.x64

    def describe(self) -> str:
        return f"{type(self).__name__}({self.inner.describe()}, {self.selector})"

    def _apply_inner(self, backend_name: str, fixed: Sequence[Array], *varying: Array) -> Any:
        """Take the operands from `varying` where `selector` is set, and otherwise from `fixed`."""
        sources = {False: iter(fixed), True: iter(varying)}
        operands = [next(sources[bool(entry)]) for entry in self.selector]
        return _evaluate(self.inner, backend_name, *operands)


class _Batched(_Transformation):
    """`selector` holds the batch axes."""

    def evaluate(self, backend_name: str, arrays: Sequence[Array]) -> list[Array]:
        inner = functools.partial(_evaluate, self.inner, backend_name)
        return jax.vmap(inner, self.selector)(*arrays)


class _Tangent(_Transformation):
    """Maps the primals, followed by the tangents that `selector` marks, to output tangents."""

    def evaluate(self, backend_name: str, arrays: Sequence[Array]) -> list[Array]:
        pairs = list(zip(arrays, self.selector, strict=False))
        fixed, varying = ([x for x, flag in pairs if flag == side] for side in (False, True))
        inner = functools.partial(self._apply_inner, backend_name, fixed)
        return jax.jvp(inner, varying, list(arrays[len(pairs) :]))[1]


class _Transposed(_Transformation):
    """Maps fixed operands, then cotangents, to cotangents. `selector` holds the linear types."""

    def evaluate(self, backend_name: str, arrays: Sequence[Array]) -> list[Array]:
        linear_types = [entry[0] for entry in self.selector if entry]
        fixed_count = len(self.selector) - len(linear_types)
        inner = functools.partial(self._apply_inner, backend_name, arrays[:fixed_count])
        return list(jax.linear_transpose(inner, *linear_types)(list(arrays[fixed_count:])))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
@use_default_promotion
def _evaluate(operation: Any, backend_name: str, *arrays: Array) -> list[Array]:
    return operation.evaluate(backend_name, arrays)


_evaluate_eagerly = jit(_evaluate, static_argnums=(0, 1))


def _bind(operation: Any, arrays: Sequence[Array]) -> list[Array]:
    # The label distinguishes operations in a study's fingerprint.
    return _primitive.bind(*arrays, operation=operation, label=operation.describe())


def _get_default_backend_name() -> str:
    return _selected[jax.default_backend() == "cpu"]


def _run_eagerly(*arrays: Array, operation: Any, label: str) -> list[Array]:
    return _evaluate_eagerly(operation, _get_default_backend_name(), *arrays)


def _trace(operand_types: Sequence[Any], operation: Any) -> Any:
    # Traced for the default platform, so that lowering usually finds this trace in the cache.
    # Lowering sets the mesh explicitly, even an empty one, and the cache key includes it.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.enable_x64(operation.x64), jax.sharding.use_abstract_mesh(mesh):
        traced = _evaluate.trace(operation, _get_default_backend_name(), *operand_types)
    return traced.jaxpr


def _infer_types(*operand_types: Any, operation: Any, label: str) -> list[Any]:
    return _trace(operand_types, operation).out_avals


def _expand(equation: Any) -> Any:
    return _trace([variable.aval for variable in equation.invars], equation.params["operation"])


def _lower(is_cpu: bool, context: Any, *operands: Any, operation: Any, label: str) -> Any:
    # A transformation can lower a new program without tracing any function again.
    record_operation()

    def evaluate(*arrays: Array) -> list[Array]:
        with jax.enable_x64(operation.x64):
            return _evaluate(operation, _selected[is_cpu], *arrays)

    return mlir.lower_fun(evaluate, multiple_results=True)(context, *operands)


def _batch(arrays: Sequence, axes: Sequence, operation: Any, label: str) -> tuple:
    results = _bind(_Batched(operation, tuple(axes)), arrays)
    return results, [0] * len(results)


def _differentiate(primals: Sequence, tangents: Sequence, operation: Any, label: str) -> tuple:
    is_nonzero = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    nonzero = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    return _bind(operation, primals), _bind(_Tangent(operation, is_nonzero), [*primals, *nonzero])


def _transpose(cotangents: Sequence, *operands: Any, operation: Any, label: str) -> list:
    selector = tuple((x.aval,) if ad.is_undefined_primal(x) else () for x in operands)
    fixed = [operand for operand in operands if not ad.is_undefined_primal(operand)]
    arrays = [*fixed, *map(ad.instantiate_zeros, cotangents)]
    results = iter(_bind(_Transposed(operation, selector), arrays))
    return [next(results) if entry else None for entry in selector]


_primitive = Primitive("jaxtensor_kernel")
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_infer_types)
mlir.register_lowering(_primitive, functools.partial(_lower, False))
mlir.register_lowering(_primitive, functools.partial(_lower, True), platform="cpu")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
register_expansion(_primitive, _expand)


def require_float64(array: Any) -> Array:
    """Return `array`. An eager call on a TPU raises, as does lowering its program for one."""
    return _float64_guard.bind(array if isinstance(array, Array) else jnp.asarray(array))


def _raise_unsupported(*_: Any) -> NoReturn:
    raise ValueError(
        "select_rank, infer_spikes, the theory in jt.spiked and lazy fits of a dimension above 512 "
        "compute in float64, which the platform 'tpu' does not support. Pass NumPy or CPU arrays, "
        "and run the call or its enclosing jit under `with jax.default_device('cpu'):`."
    )


def _check_eagerly(array: Array) -> Array:
    device = jax.default_device.value or jax.default_backend()
    if getattr(device, "platform", device) == "tpu":
        _raise_unsupported()
    return array


_float64_guard = Primitive("jaxtensor_require_float64")
_float64_guard.def_impl(_check_eagerly)
_float64_guard.def_abstract_eval(lambda operand_type: operand_type)
mlir.register_lowering(_float64_guard, lambda _, operand: [operand])
mlir.register_lowering(_float64_guard, _raise_unsupported, platform="tpu")
batching.defvectorized(_float64_guard)
ad.defjvp(_float64_guard, lambda tangent, _: tangent)
register_identity(_float64_guard)
