"""Low-rank formats, in the two-field form that TensorLy accepts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import expand_first_mode, matmul, mode_product
from jaxtensor.core.linalg.contract import compute_khatri_rao, project, unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize, reduce_to_square, singular_values


class Tucker(NamedTuple):
    """A core tensor multiplied by one (dimension, rank) factor per mode.

    Attributes
    ----------
    core : Array
        The core, whose shape is the rank of each mode.
    factors : list of Array
        One matrix of shape (dimension, rank) per mode.
    """

    core: Float[Array, "*rank"]
    factors: list[Float[Array, "dimension rank"]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor."""
        return tuple(factor.shape[-2] for factor in self.factors)

    @property
    def rank(self) -> tuple[int, ...]:
        """The rank of each mode."""
        return tuple(factor.shape[-1] for factor in self.factors)

    def to_tensor(self) -> Array:
        """Return the full tensor.

        Returns
        -------
        Array
            An array of shape `self.shape`.
        """
        return _expand_checked(self)

    def singular_values(self) -> list[Array]:
        """Return the leading singular values of each unfolding of the full tensor, decreasing.

        Returns
        -------
        list of Array
            For each mode, a vector of length `self.rank[mode]`.
        """
        require_matching_factors(self, "the model")
        return _compute_singular_values(self)

    def __repr__(self) -> str:
        return f"Tucker(shape={self.shape}, rank={self.rank}, {_format_suffix(self.factors[0])})"


class CP(NamedTuple):
    """A weighted sum of outer products of the factors' columns.

    Attributes
    ----------
    weights : Array
        One weight per component, of shape (rank,). As an input, None means weights of 1.
    factors : list of Array
        One matrix of shape (dimension, rank) per mode.
    """

    weights: Float[Array, " rank"]
    factors: list[Float[Array, "dimension rank"]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor."""
        return tuple(factor.shape[-2] for factor in self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return self.factors[0].shape[-1]

    def to_tensor(self) -> Array:
        """Return the full tensor.

        Returns
        -------
        Array
            An array of shape `self.shape`.
        """
        weights = build_unit_weights(self.factors) if self.weights is None else self.weights
        return _expand_checked(CP(weights, self.factors))

    def __repr__(self) -> str:
        return f"CP(shape={self.shape}, rank={self.rank}, {_format_suffix(self.factors[0])})"


def build_unit_weights(factors: Sequence[Array]) -> Any:
    """Return the weights of a CP model whose weights are None, as TensorLy allows."""
    return np.ones(factors[0].shape[-1:], factors[0].dtype)


def require_matching_factors(model: Tucker | CP, name: str) -> None:
    """Refuse factors whose shapes do not match the core or the weights, such as a batch's."""
    leading_shape, shapes = np.shape(model[0]), [np.shape(factor) for factor in model.factors]
    ranks = [shape[1:] for shape in shapes]
    if isinstance(model, Tucker):
        is_valid = ranks == [(rank,) for rank in leading_shape]
        leading, rule = "a core", "each mode needs"
    else:
        is_valid = len(leading_shape) == 1 and len(shapes) >= 2 and set(ranks) == {leading_shape}
        leading, rule = "weights", "two or more modes each need"
    if not is_valid:
        raise ValueError(
            f"{name} has {leading} of shape {leading_shape} and factors of shapes {shapes}; "
            f"{rule} one (dimension, rank) factor. For a batch of models, use jax.vmap."
        )


def count_tucker_parameters(
    shape: Sequence[int], rank: Sequence[int], intercept: bool = False
) -> int:
    """Return the number of free parameters of a Tucker model."""
    return math.prod(rank) + sum(r * (p - r) for p, r in zip(shape, rank, strict=True)) + intercept


def count_cp_parameters(shape: Sequence[int], rank: int) -> int:
    """Return the number of free parameters of a CP model."""
    return rank * count_tucker_parameters(shape, [1] * len(shape))


def as_tucker_format(model: Tucker | CP) -> Tucker:
    """Return the same tensor as a Tucker model. A CP model's core is diagonal."""
    if isinstance(model, Tucker):
        return model
    order = len(model.factors)
    core = jnp.zeros((model.rank,) * order, model.weights.dtype)
    return Tucker(core.at[jnp.diag_indices(model.rank, order)].set(model.weights), model.factors)


def orthonormalize_factors(model: Tucker) -> Tucker:
    """Return the same tensor with orthonormal factors."""
    bases = [orthonormalize(factor) for factor in model.factors]
    transforms = [matmul(f.T, basis) for f, basis in zip(model.factors, bases, strict=True)]
    return Tucker(project(model.core, transforms), bases)


def expand_trailing_modes(model: Tucker | CP) -> Array:
    """Return the tensor with its first factor left out."""
    if isinstance(model, CP):
        rows = compute_khatri_rao([model.weights[None], *model.factors[1:]])
        return rows.reshape(model.rank, *model.shape[1:])
    slices = model.core
    for mode in reversed(range(1, slices.ndim)):
        slices = mode_product(slices, model.factors[mode], mode)
    return slices


def compute_core_singular_values(core: Array) -> list[Array]:
    """Return the singular values of each unfolding of a core, decreasing."""
    return [singular_values(reduce_to_square(unfold(core, mode))) for mode in range(core.ndim)]


@jit
def _compute_singular_values(model: Tucker) -> list[Array]:
    return compute_core_singular_values(orthonormalize_factors(model).core)


@jit(static_argnums=1)
def _expand(model: Tucker | CP, fuse: bool) -> Array:
    """Return the tensor. A last product that fuses with its consumer is slower when it has none."""
    first, slices = model.factors[0], expand_trailing_modes(model)
    return expand_first_mode(first, slices) if fuse else mode_product(slices, first, 0)


def _expand_checked(model: Tucker | CP) -> Array:
    require_matching_factors(model, "the model")
    return _expand(model, any(isinstance(x, jax.core.Tracer) for x in (model[0], *model.factors)))


def _format_suffix(factor: Array) -> str:
    batch = f", batch={factor.shape[:-2]}" if factor.ndim > 2 else ""
    return f"dtype={factor.dtype}{batch}"


def count_parameters(model: Tucker | CP) -> int:
    """Return the dimension of the set of models of this shape and rank."""
    if isinstance(model, CP):
        return count_cp_parameters(model.shape, model.rank)
    return count_tucker_parameters(model.shape, model.rank)
