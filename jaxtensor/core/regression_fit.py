"""The result type of `tucker_regression`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.data.samples import Samples, as_samples, subtract_origin
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import Tucker
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import (
    as_float_array,
    as_real_array,
    is_traced,
    require_finite,
)
from jaxtensor.core.validation.labels import align_labels


class Origin(NamedTuple):
    """A covariate tensor and a response that were subtracted from the data. None means 0."""

    X: Any = None
    y: Any = None


@pytree_dataclass
class RegressionFit(Fit):
    """A fit whose model is the coefficient tensor, and whose residual is that of the responses.

    Attributes
    ----------
    intercept
        The constant term, or 0 if none was fitted.
    has_intercept
        Whether one was fitted.
    n_samples
        The number of samples.
    standard_gaussian
        Whether the covariates are known to be iid standard Gaussian, as lazily drawn ones are.
    origin
        If `X` was centred before its cast to float32: that centre, and the fitted mean there.
    ridge
        The penalty on the squared norm of the coefficients, or None without one.
    """

    _: dataclasses.KW_ONLY
    intercept: Array
    has_intercept: bool = static_field()
    n_samples: int = static_field()
    standard_gaussian: bool = static_field(default=False)
    origin: Origin | None = None
    ridge: Array | None = None

    def predict(self, X: Any) -> Array:
        """Return the fitted mean for a stack of covariate tensors, or for a single one.

        Parameters
        ----------
        X : array_like
            Covariates of shape (n_samples, *model.shape), or `model.shape`.

        Returns
        -------
        Array
            The fitted means, of shape (n_samples,), or a scalar for a single tensor.
        """
        if self.intercept.ndim:
            raise ValueError("this is a batch of fits; map over it with jax.vmap.")
        origin = self.origin or Origin(None, self.intercept)
        X = align_labels(X, self, "X")
        samples, single = as_new_samples(X, self.model.shape, "X", origin.X)
        predictions = predict(self.model, origin.y, samples)
        if not is_traced(predictions) and not np.isfinite(predictions).all():
            require_finite(X, "X")
        return predictions[0] if single else predictions


def restore_origin(fit: RegressionFit, origin: Origin) -> RegressionFit:
    """Return the fit to the original data, given that to the data less `origin`."""
    if origin.X is None and origin.y is None:
        return fit
    intercept, mean_at_origin = _shift_intercept(fit.model, fit.intercept, origin)
    stored = None if origin.X is None else Origin(jax.device_put(origin.X), mean_at_origin)
    return dataclasses.replace(fit, intercept=intercept, origin=stored)


@jit
def _shift_intercept(model: Tucker, intercept: Array, origin: Origin) -> tuple[Array, Array]:
    mean = intercept if origin.y is None else intercept + origin.y.reshape(())
    return mean if origin.X is None else mean - jnp.sum(model.to_tensor() * origin.X), mean


def as_new_samples(
    values: Any, shape: tuple[int, ...], name: str, origin: Any = None
) -> tuple[Samples, bool]:
    """Convert one tensor of this shape or a stack of them, minus `origin`; flag a single one."""
    if not hasattr(values, "shape"):
        values = as_real_array(values, name)
    if shape not in (values.shape, values.shape[1:]):
        raise ValueError(
            f"{name} has shape {values.shape}; expected {shape}, or a stack of such tensors."
        )
    values = subtract_origin(values, origin, name)
    single = np.ndim(values) == len(shape)
    return as_samples(
        as_float_array(values, name, for_jit=True)[None] if single else values, name
    ), single


@jit
def predict(model: Tucker, intercept: Array, samples: Samples) -> Array:
    """Return the intercept plus each sample's inner product with the model."""
    return intercept + samples.compute_inner_product(model.to_tensor())
