"""Array operations whose fastest form depends on the hardware.

Each operation is lowered through `cpu` for a CPU and through `gpu` for every other platform, and
falls back on `reference`, which documents it. All keep full precision unless a parameter says
otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.kernels import cpu, reference
from jaxtensor.core.kernels.dispatch import Backend, dispatch_by_name, specialize

State = TypeVar("State")

matmul = dispatch_by_name(reference.matmul, array_count=2)
combine_rows = dispatch_by_name(reference.combine_rows, array_count=2)
mode_product = dispatch_by_name(reference.mode_product, array_count=2)
transpose = dispatch_by_name(reference.transpose, array_count=1)
prevent_fusion = dispatch_by_name(reference.prevent_fusion, array_count=1)
sum_entries = dispatch_by_name(reference.sum_entries, array_count=1)
sum_squared_residuals = dispatch_by_name(reference.sum_squared_residuals, array_count=4)
compute_qr_basis = dispatch_by_name(reference.compute_qr_basis, array_count=1)
extend_basis = dispatch_by_name(reference.extend_basis, array_count=2)
compute_svd = dispatch_by_name(reference.compute_svd, array_count=1)
compute_singular_values = dispatch_by_name(reference.compute_singular_values, array_count=1)
compute_eigh = dispatch_by_name(reference.compute_eigh, array_count=1)
sample_normal = dispatch_by_name(reference.sample_normal, array_count=1)
# `mode_product` without reshaping, which would gather a sharded tensor.
unmerged_mode_product = reference.mode_product
_compute_gram = dispatch_by_name(reference.compute_gram, array_count=1)
_should_continue = dispatch_by_name(reference.should_continue, array_count=2)
_finish_loop = dispatch_by_name(reference.finish_loop, array_count=2)


@specialize(array_count=2)
def compute_inner_products(backend: Backend, left: Array, right: Array) -> Array:
    """Return `left.T @ right`, for a thin matrix `left`."""
    return backend.matmul(backend.transpose(left), right)


@specialize(array_count=2)
def contract_mode(backend: Backend, tensor: Array, factor: Array, mode: int) -> Array:
    """Contract `mode` with a factor of shape (dimension, rank)."""
    return backend.mode_product(tensor, backend.transpose(factor), mode)


def expand_first_mode(columns: Array, tensor: Array) -> Array:
    """Multiply the short first mode of `tensor` by `columns`, fused with the consumer."""
    return reference.expand_first_mode(columns, tensor, mode_product)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def compute_gram(matrix: Array, transposed: bool = False, approximate: bool = False) -> Array:
    """Return `matrix @ matrix.T`, or with `transposed`, `matrix.T @ matrix`.

    With `approximate`, which is for starts, an accelerator may round the input to TF32.
    """
    return _compute_gram(matrix, 0 if transposed else 1, approximate)


@compute_gram.defjvp
@use_default_promotion
def _gram_jvp(transposed: bool, approximate: bool, primals: tuple, tangents: tuple) -> tuple:
    half = reference.contract_matrices(tangents[0], primals[0], 0 if transposed else 1)
    return compute_gram(primals[0], transposed, approximate), half + half.T


def materialize(function: Callable[[Any], Array], argument: Any) -> Array:
    """Return `function(argument)`, which a CPU would otherwise recompute in each consumer."""
    on_cpu = functools.partial(cpu.materialize, function)
    return lax.platform_dependent(argument, cpu=on_cpu, default=function)


def map_rows(function: Callable[..., Array], matrices: Sequence[Array], row_size: int) -> Array:
    """Return `function(*matrices)`, which computes each row of `row_size` entries independently."""
    if len(matrices[0]) <= cpu.count_block_rows(row_size):
        return function(*matrices)
    on_cpu = functools.partial(cpu.map_rows, function, matrices, row_size)
    return lax.platform_dependent(cpu=on_cpu, default=lambda: function(*matrices))


def run_until_converged(
    condition: Callable[[State], Array],
    body: Callable[[list, State], State],
    constants: list,
    state: State,
) -> State:
    """Return `lax.while_loop` of `body(constants, state)`. Neither function may close over arrays.

    Under vmap on an accelerator, the slowest members finish in a smaller batch.
    """
    state = lax.while_loop(
        lambda state: _should_continue(constants, state, condition),
        functools.partial(body, constants),
        state,
    )
    leaves = jax.tree.leaves(_finish_loop(constants, state, condition, body))
    return jax.tree.unflatten(jax.tree.structure(state), leaves)
