"""The entry point of CP inference, which picks the method that suits the fit's objective."""

import dataclasses
import math
from typing import Any, cast, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, count_parameters
from jaxtensor.core.validation.arrays import as_cp, as_float_array, is_traced
from jaxtensor.core.validation.labels import align_model
from jaxtensor.core.validation.options import require_choice, require_scale
from jaxtensor.estimators.cp.metrics import compute_core_consistency
from jaxtensor.inference.common import arguments
from jaxtensor.inference.common.calibration import compute_required_margin
from jaxtensor.inference.common.cp_information import (
    MAX_MATRIX_SIZE,
    count_core_parameters,
    require_tractable_core,
    require_tractable_mask,
)
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF
from jaxtensor.inference.cp.diagnostics import diagnose_general_data, diagnose_general_fit
from jaxtensor.inference.cp.error_model import AsymptoticErrorModel, calibrate_cp_errors
from jaxtensor.inference.cp.general_error_model import build_general_error_model
from jaxtensor.inference.cp.result import CPInference, GeneralCPInference
from jaxtensor.inference.slices.infer import infer_from_slices
from jaxtensor.inference.slices.result import SliceCPInference
from jaxtensor.inference.slices.units import IndependentSlices
from jaxtensor.inference.tucker.diagnostics import (
    compute_explained_share,
    diagnose_cp_data,
    diagnose_fit,
    resolve_sigma,
)

_GENERAL_OBJECTIVE = Objective(orthogonal_start=False)


@overload
def infer_cp(
    fit: Any, tensor: Any = None, *, noise: IndependentSlices, **options: Any
) -> SliceCPInference: ...
@overload
def infer_cp(
    fit: Any, tensor: Any = None, *, noise: str | None = None, **options: Any
) -> CPInference: ...
def infer_cp(  # type: ignore[misc]
    fit: Any,
    tensor: Any = None,
    *,
    noise: str | IndependentSlices | None = None,
    method: str = "calibrated",
    check_residual: bool = True,
    sigma: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    kurtosis: ArrayLike | str | None = None,
    mask: Any = None,
    key: Array | None = None,
    n_draws: int = 199,
) -> CPInference | SliceCPInference:
    """Give regions and intervals for the components of a CP model.

    A fit from `fit_cp` gets heuristic formulas that allow correlated components, missing entries
    and non-negativity. One from `orthogonal_cp` or `power_iteration` gets those for true vectors
    that are orthogonal in each mode. A bare model counts as an unconstrained `fit_cp` fit.
    Statements follow the fit's order and signs; `jt.align(truth, fit)` gives a truth the same.

    Parameters
    ----------
    fit : Fit or CP
        A `Fit`, or a bare (weights, factors) model such as TensorLy's.
    tensor : array_like, shape (p_1, ..., p_d), optional
        The data, as for `infer_tucker`. The default is the tensor that a `Fit` refers to.
    noise : "iid" or IndependentSlices
        Required. "iid" states that all entries have independent noise of one distribution.
        `IndependentSlices` allows any noise within the units along one axis, and for any fit,
        missing entries and components that are not orthogonal.
    method : {"calibrated", "asymptotic", "bootstrap"}
        As for `infer_tucker`, but "bootstrap" needs `IndependentSlices`. "asymptotic" is the
        inverse Gauss-Newton matrix for a `fit_cp` fit. For other fits, and for a bare model of
        complete data whose rank is at most each dimension, it is Theorems 3 and 6 to 8 of Xia,
        Zhang and Zhou, which assume orthogonality.
    weights : array_like, shape (rank,), optional
        The true weights, in the fit's order, in place of their plug-ins in those theorems.
    kurtosis : float or "estimate", optional
        The noise's fourth moment over its squared variance, or "estimate". The default estimates
        it under the calibrated method if it reads the data, and is otherwise 3, as for Gaussians.
    check_residual, sigma, mask, key, n_draws
        As for `infer_tucker`.

    Returns
    -------
    CPInference or SliceCPInference
        The second under `IndependentSlices`.
    """
    if noise == "heteroskedastic":
        raise ValueError(
            "infer_cp has no weighted fit, so it needs noise='iid' or "
            "jt.IndependentSlices(axis). For unequal variances, you can also use "
            "infer_tucker(jt.hooi(tensor, rank), tensor, noise='heteroskedastic')."
        )
    if not isinstance(noise, IndependentSlices):
        arguments.require_noise_model(noise, ("iid",), "infer_cp")
    model = as_cp(fit.model if isinstance(fit, Fit) else align_model(fit, tensor, "fit"), "fit")
    objective = fit.objective if isinstance(fit, Fit) else _get_bare_objective(model, method)
    if model.rank > min(model.shape) and objective.orthogonal_start:
        raise ValueError(f"{model.rank} components cannot be orthogonal in shape {model.shape}.")
    if model.rank > 1 and len(model.shape) == 2:
        raise ValueError("the components of a matrix can mix; use infer_tucker for their span.")
    if not objective.orthogonal_start:
        require_tractable_core(model.shape, model.rank)
    if isinstance(noise, IndependentSlices):
        unused = {"sigma": sigma, "weights": weights, "kurtosis": kurtosis}
        unused["check_residual"] = None if check_residual else False
        return infer_from_slices(
            fit, model, objective, tensor, noise, method, mask, key, n_draws, unused
        )
    require_choice(method, ("calibrated", "asymptotic"), "method")
    arguments.require_sigma(sigma)
    check_residual = arguments.as_check_residual(check_residual, fit)
    tensor = arguments.resolve_tensor(
        fit, tensor, mask, check_residual or isinstance(kurtosis, str)
    )
    own_fit, data, observed = arguments.as_fit_data_and_mask(
        fit, tensor, model.shape, "infer_cp", mask
    )
    if own_fit is None and observed is not None and len(model.shape) > 2:
        objective = _GENERAL_OBJECTIVE
        require_tractable_core(model.shape, model.rank)
    if weights is not None:
        weights = as_float_array(weights, "weights").reshape(-1)
        if method != "asymptotic" or len(weights) != model.rank or not objective.orthogonal_start:
            raise ValueError(
                f"weights needs method='asymptotic', an orthogonal fit and {model.rank} numbers."
            )
    known_kurtosis = _as_known_kurtosis(kurtosis, method, data is not None)
    plain_fit = own_fit and own_fit.drop_labels()
    labels = arguments.get_result_labels(own_fit, tensor)
    if objective.orthogonal_start:
        arguments.require_complete(observed)
        inference = _infer_orthogonal(
            plain_fit, model.factors, data, sigma, weights, known_kurtosis, method, check_residual
        )
    else:
        if observed is not None:
            require_tractable_mask(model.shape, model.rank)
        source = None
        if data is not None:
            source = arguments.build_source(data, observed, model, labels["mode_names"])
            data = source.tensor
        fitted = plain_fit or model
        inference = _infer_general(
            fitted, source, sigma, known_kurtosis, objective, method, check_residual
        )
    arguments.require_finite_data(data, inference.checks.finite)
    return dataclasses.replace(inference, **labels)


def _get_bare_objective(model: CP, method: str) -> Objective:
    """Assume orthogonality only at rank one, for the theorems, or above the general size limit."""
    is_too_large = count_core_parameters(model.shape, model.rank) > MAX_MATRIX_SIZE
    needs_orthogonality = model.rank == 1 or method == "asymptotic" or is_too_large
    can_be_orthogonal = model.rank <= min(model.shape)
    return Objective() if needs_orthogonality and can_be_orthogonal else _GENERAL_OBJECTIVE


def _as_known_kurtosis(kurtosis: Any, method: str, has_data: bool) -> ArrayLike | None:
    if kurtosis is None:
        return 3.0 if method == "asymptotic" else None
    if isinstance(kurtosis, str):
        require_choice(kurtosis, ("estimate",), "a kurtosis that is not a number")
        if not has_data:
            raise ValueError("kurtosis='estimate' needs the tensor.")
        return None
    require_scale(kurtosis, "kurtosis", allow_zero=True)
    if not is_traced(kurtosis) and kurtosis < 1:
        raise ValueError(f"kurtosis is at least 1, and 3 for Gaussian noise; got {kurtosis}.")
    return kurtosis


@jit(static_argnames=("method", "check_residual"))
def _infer_orthogonal(
    fit: Fit | None,
    factors: list[Array],
    tensor: Array | None,
    known_sigma: ArrayLike | None,
    true_weights: Array | None,
    known_kurtosis: ArrayLike | None,
    method: str,
    check_residual: bool,
) -> CPInference:
    diagnostics = (
        diagnose_fit(cast(Fit, fit)) if tensor is None else diagnose_cp_data(factors, tensor)
    ).select_tests(check_residual)
    model, residual_norm = diagnostics.model, diagnostics.residual_norm
    size, dtype = math.prod(model.shape), residual_norm.dtype
    df = size - count_parameters(model)
    sigma = resolve_sigma(residual_norm, known_sigma, df)
    kurtosis = diagnostics.residual.kurtosis if known_kurtosis is None else known_kurtosis
    kurtosis = jnp.asarray(kurtosis, dtype)
    min_margin = compute_required_margin(model.shape, (1,) * len(model.shape), df)
    sigma_df = float(df if known_sigma is None else KNOWN_SIGMA_DF)
    checks, error_model = calibrate_cp_errors(diagnostics, sigma, kurtosis, min_margin, sigma_df)
    if method == "asymptotic":
        sigma = resolve_sigma(residual_norm, known_sigma, size)
        values = diagnostics.projected_values
        values = values if true_weights is None else jnp.broadcast_to(true_weights, values.shape)
        variances = (sigma / values.astype(dtype)) ** 2
        error_model = AsymptoticErrorModel(model, kurtosis, variances, sigma)
    return CPInference(
        model=model,
        sigma=sigma,
        kurtosis=kurtosis,
        explained=compute_explained_share(model, residual_norm),
        checks=checks,
        error_model=error_model,
        method=method,
    )


@jit(static_argnames=("objective", "method", "check_residual"))
def _infer_general(
    fit_or_model: Any,
    source: Dense | None,
    known_sigma: ArrayLike | None,
    known_kurtosis: ArrayLike | None,
    objective: Objective,
    method: str,
    check_residual: bool,
) -> GeneralCPInference:
    """Infer from a `Fit` alone, or from a `Fit` or a model and its `source`."""
    nonnegative = objective.nonnegative
    if source is None:
        diagnostics, consistency = diagnose_general_fit(fit_or_model), None
    else:
        model = getattr(fit_or_model, "model", fit_or_model)
        regularized = getattr(fit_or_model, "regularized", None)
        diagnostics = diagnose_general_data(model, source, nonnegative, regularized)
        consistency = compute_core_consistency(source, diagnostics.model)
    diagnostics = diagnostics._replace(residual=diagnostics.residual.select_tests(check_residual))
    sigma = resolve_sigma(diagnostics.residual_norm, known_sigma, diagnostics.df)
    kurtosis = diagnostics.residual.kurtosis if known_kurtosis is None else known_kurtosis
    kurtosis = jnp.asarray(kurtosis, sigma.dtype)
    checks, error_model = build_general_error_model(
        diagnostics, sigma, known_sigma is not None, kurtosis, nonnegative, method == "calibrated"
    )
    is_masked = diagnostics.covariance.roots is not None
    return GeneralCPInference(
        model=diagnostics.model,
        sigma=sigma,
        kurtosis=kurtosis,
        explained=diagnostics.explained,
        checks=checks,
        error_model=error_model,
        method=method,
        observed_share=jnp.asarray(diagnostics.observed_share) if is_masked else None,
        core_consistency=consistency,
        objective=objective,
    )
