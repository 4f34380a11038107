"""A symmetric tensor stored with each distinct fibre once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtensor.core.data.symmetry import (
    compute_packed_index,
    count_orderings,
    list_sorted_tuples,
    measure_asymmetry,
    require_cubical,
    symmetrize_leading,
    take_in_bounds,
)
from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import expand_first_mode, matmul, prevent_fusion, transpose
from jaxtensor.core.linalg.scaling import compute_distance, compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import as_tensor, is_traced, require_finite

NOT_SYMMETRIC_MESSAGE = (
    "tensor is not symmetric. jt.symmetrize(tensor) averages it over permutations of its modes."
)


@pytree_dataclass
class PackedSymmetric:
    """A symmetric tensor in about 1/(d-1)! of the space. `np.asarray` unpacks it.

    Attributes
    ----------
    rows : Array, shape (comb(dimension + d - 2, d - 1), dimension)
        One fibre for each sorted tuple of d-1 indices, times the square root of its multiplicity,
        so that sums of squares are those of the full tensor.
    order : int
        The number of modes, d.
    """

    rows: Array
    order: int = static_field()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor."""
        return self.rows.shape[-1:] * self.order

    @property
    def dtype(self) -> np.dtype:
        """The float type."""
        return self.rows.dtype

    @jit
    def to_tensor(self) -> Array:
        """Return the full tensor.

        Returns
        -------
        Array
            A symmetric array of shape `self.shape`.
        """
        return self.unpack_rows(self.rows)

    def compute_mttkrp(self, vectors: Array) -> Array:
        """Contract all modes but one with each column of `vectors` in turn."""
        return prevent_fusion(matmul(compute_packed_powers(vectors, self.order), self.rows)).T

    def project(self, basis: Array) -> Array:
        """Contract all modes but the last with `basis`."""
        factors, products = _gather_row_entries(basis, self.order)
        for entries in factors:
            products = products[..., None, :] * entries
        projected = matmul(products.reshape(-1, len(self.rows)), self.rows)
        return symmetrize_leading(projected.reshape(*products.shape[:-1], -1), self.order - 1)

    def compute_slices(self, vectors: Array) -> Array:
        """Contract one mode with each column of `vectors`; stack the results on the first axis."""
        packed = transpose(prevent_fusion(matmul(self.rows, vectors)))
        return jax.vmap(self.unpack_rows)(packed[..., None])[..., 0]

    def unpack_rows(self, rows: Array) -> Array:
        """Expand a matrix whose rows are indexed and scaled as `self.rows` are."""
        leading = self.shape[:-1]
        grid = [lax.broadcasted_iota(np.int32, leading, mode) for mode in range(len(leading))]
        root_counts = _list_row_indices(self.shape, self.dtype)[1]
        return take_in_bounds(rows / root_counts[:, None], compute_packed_index(grid))

    def compute_residual_norm(self, weights: Array, vectors: Array) -> Array:
        """Return the Frobenius distance to a symmetric CP model, from explicit residuals."""
        powers = compute_packed_powers(vectors, self.order).T
        scale = lax.stop_gradient(compute_scale(weights))
        return compute_distance(self.rows, powers, (vectors * weights).T, scale)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.to_tensor(), dtype)

    def __repr__(self) -> str:
        return f"PackedSymmetric(shape={self.shape}, dtype={self.dtype})"


def as_symmetric(values: Any) -> Array | PackedSymmetric:
    """Convert to a float array of a shape that the symmetric model allows, unless it is packed."""
    if isinstance(values, PackedSymmetric):
        if values.rows.ndim != 2:
            raise ValueError("this is a batch of tensors; map over it with jax.vmap.")
        return values
    tensor = as_tensor(values)
    require_cubical(tensor.shape)
    if tensor.ndim < 3:
        raise ValueError("the symmetric model needs order 3 or more; for a matrix, use eigh.")
    return tensor


def pack(tensor: Array | PackedSymmetric) -> tuple[PackedSymmetric, Array]:
    """Return the packed tensor, and its `asymmetry`: NaN for non-finite data."""
    if isinstance(tensor, PackedSymmetric):
        return tensor, jnp.zeros((), tensor.dtype)
    indices, root_counts = _list_row_indices(tensor.shape, tensor.dtype)
    rows = take_in_bounds(tensor, tuple(indices)) * root_counts[:, None]
    return PackedSymmetric(rows, tensor.ndim), measure_asymmetry(tensor)


def pack_model(weights: Array, vectors: Array, order: int) -> PackedSymmetric:
    """Return the tensor of a symmetric CP model."""
    rows = expand_first_mode(compute_packed_powers(vectors, order).T, (vectors * weights).T)
    return PackedSymmetric(rows, order)


def require_symmetric(tensor: Array | PackedSymmetric, asymmetry: Array) -> None:
    """Raise if `asymmetry`, from `pack`, is above 1 or NaN. A traced value is not checked."""
    if is_traced(asymmetry) or np.asarray(asymmetry) <= 1:
        return
    require_finite(jax.tree.leaves(tensor)[0], "tensor")
    raise ValueError(NOT_SYMMETRIC_MESSAGE)


def _list_row_indices(shape: tuple[int, ...], dtype: np.dtype) -> tuple[list[Array], Array]:
    """Return the indices of the distinct fibres, and the roots of their numbers of copies."""
    indices = list_sorted_tuples(shape[0], len(shape) - 1)
    return indices, jnp.sqrt(count_orderings(indices).astype(dtype))


def _gather_row_entries(vectors: Array, order: int) -> tuple[list[Array], Array]:
    indices, root_counts = _list_row_indices((len(vectors),) * order, vectors.dtype)
    entries = [take_in_bounds(transpose(vectors), (slice(None), index)) for index in indices]
    return entries, root_counts


def compute_packed_powers(vectors: Array, order: int) -> Array:
    """Return one row per vector: its outer power of order d-1, packed like the rows of a tensor."""
    return functools.reduce(jnp.multiply, *_gather_row_entries(vectors, order))
