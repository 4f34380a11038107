"""The result types of the estimators: `Fit` and its `Objective`."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.contract import multiply_grams
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.status import Info

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True)
class Objective:
    """The problem that an estimator solved, which inference and refits must match.

    Attributes
    ----------
    least_squares
        Whether the estimator minimises the residual norm.
    orthogonal_start
        Whether it assumes orthogonal components for its start. False for `fit_cp`.
    nonnegative
        The modes whose factors are constrained to be non-negative, in increasing order.
    """

    least_squares: bool = True
    orthogonal_start: bool = True
    nonnegative: tuple[int, ...] = ()


@pytree_dataclass
class Fit:
    """An estimate with its diagnostics.

    Attributes
    ----------
    model
        The estimate, a `Tucker` or a `CP`, in canonical form.
    residual_norm
        The Frobenius norm of the data minus the estimate, over the observed entries.
    info
        How the iteration ended.
    objective
        The `Objective` of the estimator.
    mode_names, coordinates
        The dimension names of the data and the labels along each, if it had any.
    mask
        A boolean array that is true at the observed entries, or None for complete data.
    regularized
        With a mask, whether a poorly observed slice activated the ridge. None for complete data.
    data_norm
        The norm of the observed data, or None where the model and `residual_norm` determine it.
    """

    model: Any
    residual_norm: Array
    info: Info
    objective: Objective = static_field(default=Objective())
    mode_names: tuple[str, ...] | None = static_field(default=None)
    mask: Array | None = None
    coordinates: Any = static_field(default=None)
    regularized: Array | None = None
    data_norm: Array | None = None

    @property
    def least_squares(self) -> bool:
        """Whether the estimator minimises `residual_norm`, as inference assumes."""
        return self.objective.least_squares

    @property
    def rss(self) -> Array:
        """The residual sum of squares. At extreme scales only `residual_norm` stays in range."""
        return self.residual_norm**2

    @property
    def explained_variance_ratio(self) -> Array:
        """1 - `rss` over the observed data's sum of squares: about 0, or a regression's mean."""
        parts = self.model, self.residual_norm, self.data_norm
        return compute_explained_ratio(*parts, self.least_squares)

    def to_xarray(self) -> "xr.Dataset":
        """Return the whole fit with its labels, for xarray's `to_netcdf` or `to_zarr`.

        Returns
        -------
        xarray.Dataset
            A variable for each factor, and for the core or the weights, in a versioned layout.
        """
        from jaxtensor.core.dataset import convert_to_dataset

        return convert_to_dataset(self)

    @staticmethod
    def from_xarray(dataset: "xr.Dataset") -> "Fit":
        """Return the fit that `to_xarray` stored.

        Parameters
        ----------
        dataset : xarray.Dataset
            A result of `to_xarray`, in memory or read from a file.

        Returns
        -------
        Fit
            A `RegressionFit` if one was stored. Float64 needs `jax_enable_x64` to stay float64.
        """
        from jaxtensor.core.dataset import convert_from_dataset

        return convert_from_dataset(dataset)

    def drop_labels(self) -> Self:
        """Return the fit without its labels. `jax.jit` compiles again for each set of them."""
        return dataclasses.replace(self, mode_names=None, coordinates=None)

    def __iter__(self) -> NoReturn:
        raise TypeError("a Fit does not unpack. Its model does, as in core, factors = fit.model.")

    def __repr__(self) -> str:
        return f"Fit({self.model!r}, {self.info!r})"


@jit(static_argnames="least_squares")
def compute_explained_ratio(
    model: Tucker | CP,
    residual_norm: Array,
    data_norm: Array | None = None,
    least_squares: bool = True,
) -> Array:
    """Return 1 - rss / the data's sum of squares. Without `data_norm`, the model is canonical."""
    if residual_norm.ndim:
        batched = jax.vmap(compute_explained_ratio, (0, 0, 0, None))
        return batched(model, residual_norm, data_norm, least_squares)
    if data_norm is not None:
        return (1 - (residual_norm / compute_scale(data_norm)) ** 2) * (data_norm != 0)
    scale = jax.lax.stop_gradient(jnp.maximum(compute_scale(model[0]), residual_norm))
    scaled = model[0] / scale
    explained = jnp.sum(scaled**2)
    if isinstance(model, CP):
        squared_norm = matmul(scaled, matmul(multiply_grams(model.factors), scaled))
        # Other weights are the data's inner products with their components.
        explained = squared_norm if least_squares else 2 * explained - squared_norm
    return explained / compute_scale(explained + (residual_norm / scale) ** 2)
