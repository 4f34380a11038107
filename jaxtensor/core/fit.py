"""The result types of the estimators: `Fit` and its `Objective`."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.data.source import Data
from jaxtensor.core.data_reference import DataReference
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import matmul
from jaxtensor.core.linalg.contract import multiply_grams
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.status import Info

if TYPE_CHECKING:
    import xarray as xr

FitType = TypeVar("FitType", bound="Fit")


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

    An estimator's result also refers to the caller's data, so that inference can test the residual.
    That reference is outside the pytree: a fit that was saved, pickled, or passed into or out of a
    JAX transformation has none.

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
    is_lazy
        Whether the data was drawn by `lazy_fit`, so that it has no residual to test.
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
    is_lazy: bool = static_field(default=False)
    # `attach_data` sets this on an instance. As a field it would be a leaf, or part of jit's key.
    _data_reference: ClassVar[DataReference | None] = None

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
        unlabelled = dataclasses.replace(self, mode_names=None, coordinates=None)
        vars(unlabelled)["_data_reference"] = self._data_reference
        return unlabelled

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_data_reference"}

    def __iter__(self) -> NoReturn:
        raise TypeError("a Fit does not unpack. Its model does, as in core, factors = fit.model.")

    def __repr__(self) -> str:
        return f"Fit({self.model!r}, {self.info!r})"


def attach_data(fit: FitType, labels: dict[str, Any], *arrays: Any) -> FitType:
    """Return `fit` with `labels`, and a reference to the `arrays` that its estimator was given."""
    if isinstance(arrays[0], Data):
        return dataclasses.replace(fit, **labels, is_lazy=arrays[0].is_lazy)
    fit = dataclasses.replace(fit, **labels)
    vars(fit)["_data_reference"] = DataReference(*arrays)
    return fit


def get_referenced_data(fit: Fit | None) -> tuple[Any, ...] | None:
    """Return the arrays of `attach_data`, or None if there are none or they have changed."""
    return fit._data_reference.get_arrays() if fit and fit._data_reference else None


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
