"""Inference for Tucker regression."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.data.samples import Samples
from jaxtensor.core.data.source import Design
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, get_referenced_data
from jaxtensor.core.formats import Tucker, count_tucker_parameters
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale
from jaxtensor.core.regression_fit import Origin, RegressionFit
from jaxtensor.core.validation.arrays import as_tucker, is_traced
from jaxtensor.core.validation.labels import align_labels, align_samples, get_labels
from jaxtensor.core.validation.options import as_tucker_rank, require_choice
from jaxtensor.estimators.regression.fit import (
    as_regression_data,
    require_finite_data,
    require_samples,
    tucker_regression,
)
from jaxtensor.inference.common.arguments import (
    as_check_residual,
    as_singular_values,
    require_sigma,
)
from jaxtensor.inference.regression.diagnostics import diagnose_data, diagnose_fit
from jaxtensor.inference.regression.error_model import build_asymptotic_regions, calibrate_errors
from jaxtensor.inference.regression.result import RegressionInference


def infer_regression(
    fit: Any,
    X: Any = None,
    y: Any = None,
    *,
    noise: str | None = None,
    method: str = "calibrated",
    check_residual: bool = True,
    intercept: bool | None = None,
    sigma: ArrayLike | str | None = None,
    singular_values: Sequence[ArrayLike] | None = None,
) -> RegressionInference:
    """Give regions for a Tucker regression's subspaces, and intervals for what is linear in it.

    Parameters
    ----------
    fit : RegressionFit or Tucker
        The result of `tucker_regression`, or a bare (core, factors) model such as TensorLy's.
        A fit with a ridge is biased, and gets no claim.
    X, y : array_like, shapes (n, p_1, ..., p_d) and (n,), optional
        The data that was fitted. The default is the data that a fit refers to. A claim needs none
        only if the design was drawn lazily; the asymptotic method can assume such a design.
    noise : {"iid", "heteroskedastic"}
        Required. Both choices need independent samples. "iid" states that they share one noise
        variance; "heteroskedastic" lets it vary, and uses the sandwich covariance.
    method : {"calibrated", "asymptotic"}
        "calibrated" holds for any design at finite size, and makes no claim where it cannot.
        "asymptotic" is Theorems 4 and 5 of Xia, Zhang and Zhou, as published.
    check_residual : bool
        As for `infer_tucker`.
    intercept : bool, optional
        Whether the model has a constant term. By default a fit says, and a bare model has one.
    sigma : float or "split", optional
        The known noise standard deviation, or "split" to estimate it from held-out samples as in
        the paper's Remark 3. Asymptotic method only.
    singular_values : sequence of d arrays, shapes (r_j,), optional
        The true singular values of each unfolding (`truth.singular_values()`), for Theorem 4.
        Asymptotic method only.

    Returns
    -------
    RegressionInference
        The regions, intervals and checks.
    """
    if noise is None:
        raise TypeError(
            "infer_regression needs a noise model. Pass noise='iid' if all responses have "
            "independent noise of one variance, or noise='heteroskedastic' if the variance may "
            "differ between samples. The wrong one gives intervals that are too short."
        )
    require_choice(noise, ("iid", "heteroskedastic"), "noise")
    require_choice(method, ("calibrated", "asymptotic"), "method")
    if method == "asymptotic" and noise != "iid":
        raise ValueError("method='asymptotic' holds only for noise='iid'; use the default method.")
    if sigma is not None and method != "asymptotic":
        raise ValueError("sigma applies only to method='asymptotic'.")
    if isinstance(sigma, str):
        require_choice(sigma, ("split",), "sigma, if it is not a number,")
    else:
        require_sigma(sigma)
    model = as_tucker(fit.model if isinstance(fit, Fit) else fit, "fit")
    as_tucker_rank(model.rank, model.shape)
    if singular_values is not None:
        singular_values = as_singular_values(singular_values, model.rank, method)
    own_fit = fit if isinstance(fit, RegressionFit) else None
    if intercept is None:
        intercept = own_fit.has_intercept if own_fit else True
    elif own_fit and intercept != own_fit.has_intercept:
        raise ValueError(f"intercept={intercept!r} contradicts the fit; leave it out.")

    check_residual = as_check_residual(check_residual, fit)
    option = _find_option_requiring_data(own_fit, noise, method, sigma, check_residual)
    if X is None and y is None and (check_residual or option):
        X, y = get_referenced_data(own_fit) or (None, None)
    X, y = align_samples(align_labels(X, fit, "X"), y)
    data, origin = None, Origin()
    if own_fit and own_fit.ridge is not None:
        # The data would refit the core without the penalty, and no claim needs it.
        if method == "asymptotic":
            raise ValueError("method='asymptotic' holds only for a fit with ridge=0.")
    elif X is None and y is None:
        if option:
            raise TypeError(f"{option} needs the data: infer_regression(fit, X, y, noise=...).")
    else:
        data, origin = _as_data(X, y, model, intercept)
        if own_fit and own_fit.n_samples != len(data[1]):
            raise ValueError(f"X has {len(data[1])} samples, but the fit had {own_fit.n_samples}.")
        if isinstance(sigma, str):
            sigma = _estimate_sigma_by_splitting(X, data[1], model, intercept)

    plain_fit, options = (
        own_fit and own_fit.drop_labels(),
        (bool(intercept), noise, method, check_residual),
    )
    inference = _infer(plain_fit, model.factors, data, origin.y, sigma, singular_values, *options)
    if data and not is_traced(inference.checks.finite) and not inference.checks.finite:
        require_finite_data(X, data[1])
    return dataclasses.replace(inference, origin=origin.X, **get_labels(X, own_fit, first_mode=1))


def _as_data(X: Any, y: Any, model: Tucker, intercept: bool) -> tuple[Any, Origin]:
    if X is None or y is None or isinstance(X, Design):
        raise TypeError("infer_regression needs both X and y, as arrays.")
    samples, responses, origin = as_regression_data(X, y, intercept)
    if samples.shape != model.shape:
        raise ValueError(f"X has samples of shape {samples.shape}, but the fit has {model.shape}.")
    require_samples(samples.n_samples, samples.shape, model.rank, intercept)
    return (samples, responses), origin


def _find_option_requiring_data(
    fit: RegressionFit | None, noise: str, method: str, sigma: Any, check_residual: bool
) -> str | None:
    """Name any option that is an error without `X` and `y`. `check_residual` gives no claim."""
    if fit is None:
        return "a bare model"
    if noise != "iid":
        return f"noise={noise!r}"
    if isinstance(sigma, str):
        return "sigma='split'"
    if method == "calibrated" and not (check_residual or fit.standard_gaussian):
        return "the calibrated method, unless the design was drawn lazily,"
    return None


def _estimate_sigma_by_splitting(X: Any, y: Array, model: Tucker, intercept: bool) -> Array:
    """Return the root mean square error on the first ceil(p^1.5) samples of a fit without them."""
    test_count = math.ceil(max(model.shape) ** 1.5)
    parameter_count = count_tucker_parameters(model.shape, model.rank, intercept)
    if len(y) - test_count < parameter_count:
        raise ValueError(
            f"sigma='split' holds out {test_count} of the {len(y)} samples, which leaves "
            f"fewer than the {parameter_count} parameters. Leave sigma out."
        )
    require_finite_data(X[:test_count], y)
    refit = tucker_regression(
        X[test_count:], y[test_count:], model.rank, intercept=intercept, init=model
    )
    errors = y[:test_count] - refit.predict(X[:test_count])
    return compute_norm(errors, compute_scale(errors)) / math.sqrt(test_count)


@jit(static_argnames=("intercept", "noise", "method", "check_residual"))
def _infer(
    fit: RegressionFit | None,
    factors: list[Array],
    data: tuple[Samples, Array] | None,
    y_origin: Array | None,
    known_sigma: ArrayLike | None,
    true_values: list[Array] | None,
    intercept: bool,
    noise: str,
    method: str,
    check_residual: bool,
) -> RegressionInference:
    if data is None:
        fit = cast(RegressionFit, fit)
        diagnostics, n_samples = diagnose_fit(fit), fit.n_samples
    else:
        diagnostics = diagnose_data(factors, *data, intercept, noise != "iid")
        n_samples = len(data[1])
    if y_origin is not None:
        diagnostics = diagnostics._replace(intercept=diagnostics.intercept + y_origin.reshape(()))
    df = n_samples - len(diagnostics.root)
    sigma = diagnostics.sigma * diagnostics.y_unit * (1 if df > 0 else math.nan)
    # Without data, the unknown sample covariance is random too, like the estimate of sigma.
    region_df = max(df / (1 if data else 2), 1.0)
    converged = fit.info.converged if fit else jnp.asarray(True)
    is_penalized = bool(fit and fit.ridge is not None)
    checks, regions, corrected = calibrate_errors(
        diagnostics, n_samples, noise, converged, region_df, is_penalized, check_residual
    )
    # A sandwich averages products of two squared Gaussians, of four times the variance.
    interval_df = region_df if noise == "iid" else max(df / 4, 1.0)

    if method == "asymptotic":
        root = diagnostics.root
        if known_sigma is not None:
            sigma = jnp.asarray(known_sigma, root.dtype)
            root *= sigma / diagnostics.y_unit / diagnostics.noise
        corrected = diagnostics._replace(root=root, sigma=sigma / diagnostics.y_unit)
        regions = build_asymptotic_regions(diagnostics, sigma, true_values, n_samples)
    return RegressionInference(
        sigma=sigma,
        checks=checks,
        regions=regions,
        method=method,
        diagnostics=corrected,
        noise=noise,
        df=interval_df if method == "calibrated" else None,
    )
