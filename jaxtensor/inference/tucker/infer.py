"""Inference for a Tucker model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxtensor.core.data.masked import Masked
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import Tucker
from jaxtensor.core.linalg.contract import compute_outer_product
from jaxtensor.core.linalg.scaling import estimate_sigma
from jaxtensor.core.regression_fit import RegressionFit
from jaxtensor.core.validation.arrays import as_tucker
from jaxtensor.core.validation.labels import align_model
from jaxtensor.core.validation.options import as_tucker_rank, require_choice
from jaxtensor.inference.common import arguments
from jaxtensor.inference.common.calibration import count_residual_df
from jaxtensor.inference.common.f_distribution import KNOWN_SIGMA_DF
from jaxtensor.inference.common.regions import build_asymptotic_region
from jaxtensor.inference.residuals.omitted_structure import measure_leftover
from jaxtensor.inference.slices.infer import infer_from_slices
from jaxtensor.inference.slices.result import SliceTuckerInference
from jaxtensor.inference.slices.units import IndependentSlices
from jaxtensor.inference.tucker.diagnostics import diagnose_data, diagnose_fit, resolve_sigma
from jaxtensor.inference.tucker.error_model import bootstrap_regions, calibrate_errors
from jaxtensor.inference.tucker.masked.covariance import require_tractable_size
from jaxtensor.inference.tucker.masked.diagnostics import diagnose_masked_data, diagnose_masked_fit
from jaxtensor.inference.tucker.masked.error_model import calibrate_masked_errors
from jaxtensor.inference.tucker.result import TuckerInference
from jaxtensor.inference.tucker.whitening import fit_whitened

# A residual holds signal if its strongest component exceeds the noise edge by this factor.
_MIN_LEFTOVER_RATIO = 1.2


@overload
def infer_tucker(
    fit: Any, tensor: Any = None, *, noise: IndependentSlices, **options: Any
) -> SliceTuckerInference: ...
@overload
def infer_tucker(
    fit: Any, tensor: Any = None, *, noise: str | None = None, **options: Any
) -> TuckerInference: ...
def infer_tucker(  # type: ignore[misc]
    fit: Any,
    tensor: Any = None,
    *,
    noise: str | IndependentSlices | None = None,
    method: str = "calibrated",
    check_residual: bool = True,
    sigma: ArrayLike | None = None,
    singular_values: Sequence[ArrayLike] | None = None,
    mask: Any = None,
    key: Array | None = None,
    n_draws: int = 199,
) -> TuckerInference | SliceTuckerInference:
    """Estimate the noise, and give regions and intervals for the parts of a Tucker model.

    Parameters
    ----------
    fit : Fit or Tucker
        A `Fit`, or a bare (core, factors) model such as TensorLy's.
    tensor : array_like, shape (p_1, ..., p_d), optional
        The data. The default is the tensor that a `Fit` refers to. A bare model needs it, and so
        does a fit that was loaded or has passed through a JAX transformation.
    noise : {"iid", "heteroskedastic"} or IndependentSlices
        Required. "iid": all entries have independent noise of one variance; with missing
        entries, it needs the calibrated method. "heteroskedastic": independent noise whose standard
        deviation is a product of one scale per slice of each mode. That needs complete data, refits
        it with weights, and takes only the rank from `fit`.
        `IndependentSlices`: any noise within the units along one axis, and any missing entries.
    method : {"calibrated", "asymptotic", "bootstrap"}
        "calibrated" has the right coverage at finite size, and makes no claim where it cannot.
        "asymptotic" is Theorems 1 and 2 of Xia, Zhang and Zhou, as published. "bootstrap" takes
        the calibrated regions' quantiles from refits of the estimate plus simulated noise.
        Under `IndependentSlices`, "calibrated" is a sandwich and "bootstrap" resamples the units.
    check_residual : bool
        Whether a claim needs the tests of the residual (rank, offsets, noise model). False skips
        them, which is safe only in a simulation of a known model. They never apply to a lazy fit.
    sigma : float, optional
        The noise standard deviation, if it is known.
    singular_values : sequence of d arrays, shapes (r_j,), optional
        The true singular values of each unfolding (`truth.singular_values()`), for Theorem 1.
        Asymptotic method only.
    mask : boolean array_like, shape (p_1, ..., p_d), optional
        True where an entry is observed, for a bare model. A `Fit` remembers its own.
    key : Array, optional
        A JAX random key, which the bootstrap requires.
    n_draws : int
        The number of bootstrap refits, at least 19.

    Returns
    -------
    TuckerInference or SliceTuckerInference
        The second under `IndependentSlices`.
    """
    if not isinstance(noise, IndependentSlices):
        arguments.require_noise_model(noise, ("iid", "heteroskedastic"), "infer_tucker")
    if isinstance(fit, RegressionFit):
        raise TypeError("this is a regression fit; use infer_regression(fit, X, y, noise=...).")
    model = as_tucker(fit.model if isinstance(fit, Fit) else align_model(fit, tensor, "fit"), "fit")
    rank = as_tucker_rank(model.rank, model.shape)
    if isinstance(noise, IndependentSlices):
        unused = {"sigma": sigma, "singular_values": singular_values}
        unused["check_residual"] = None if check_residual else False
        return infer_from_slices(
            fit, model, Objective(), tensor, noise, method, mask, key, n_draws, unused
        )
    require_choice(method, ("calibrated", "asymptotic", "bootstrap"), "method")
    key, n_draws = arguments.as_bootstrap_options(method, key, n_draws)
    arguments.require_sigma(sigma)
    if singular_values is not None:
        singular_values = arguments.as_singular_values(singular_values, rank, method)
    check_residual = arguments.as_check_residual(check_residual, fit)
    tensor = arguments.resolve_tensor(fit, tensor, mask, check_residual or noise != "iid")
    own_fit, data, observed = arguments.as_fit_data_and_mask(
        fit, tensor, model.shape, "infer_tucker", mask
    )
    plain_fit, labels = (
        own_fit and own_fit.drop_labels(),
        arguments.get_result_labels(own_fit, tensor),
    )

    if observed is not None:
        _require_masked_options(noise, method)
        require_tractable_size(model.shape, rank)
        source = None
        if data is not None:
            source = arguments.build_source(data, observed, model, labels["mode_names"])
            data = source.tensor
        inference = _infer_masked(plain_fit, model, source, sigma, check_residual)
    elif noise == "iid":
        # The bootstrap starts from the calibrated inference, and shares its executable.
        base_method = "calibrated" if method == "bootstrap" else method
        inference = _infer(
            plain_fit, model.factors, data, sigma, singular_values, base_method, check_residual
        )
    elif data is None or sigma is not None or method != "calibrated":
        raise ValueError(
            "noise='heteroskedastic' measures the noise on the data: pass the tensor, and leave "
            "out sigma and method."
        )
    else:
        inference = _infer_whitened(data, rank, check_residual)
    arguments.require_finite_data(data, inference.checks.finite)
    if method == "bootstrap":
        unit, df = inference.errors.unit, inference.df
        regions = bootstrap_regions(inference.regions, inference.model, unit, df, key, n_draws)
        inference = dataclasses.replace(inference, regions=regions, method=method)
    return dataclasses.replace(inference, **labels)


def _require_masked_options(noise: str | None, method: str) -> None:
    if noise != "iid" or method != "calibrated":
        option = f"method={method!r}" if noise == "iid" else f"noise={noise!r}"
        raise ValueError(
            f"the tensor has missing entries, and {option} needs complete data. Use noise='iid' "
            "with the default method, or noise=jt.IndependentSlices(axis)."
        )


@jit(static_argnames=("method", "check_residual"))
def _infer(
    fit: Fit | None,
    factors: list[Array],
    tensor: Array | None,
    known_sigma: ArrayLike | None,
    true_values: list[Array] | None,
    method: str,
    check_residual: bool,
) -> TuckerInference:
    diagnostics = diagnose_fit(cast(Fit, fit)) if tensor is None else diagnose_data(factors, tensor)
    diagnostics = diagnostics.select_tests(check_residual)
    if fit:
        step_norms = jnp.where(fit.info.converged, diagnostics.step_norms, jnp.inf)
        diagnostics = diagnostics._replace(step_norms=step_norms)
    model, residual_norm = diagnostics.model, diagnostics.residual_norm
    residual_df = float(count_residual_df(model.shape, model.rank))
    df = residual_df if known_sigma is None else KNOWN_SIGMA_DF
    sigma = resolve_sigma(residual_norm, known_sigma, df)
    error_model = calibrate_errors(diagnostics, sigma, None, df)
    if method == "asymptotic":
        sigma = resolve_sigma(residual_norm, known_sigma, math.prod(model.shape))
        values = true_values or diagnostics.projected_values
        variances = [(sigma / vector.astype(model.core.dtype)) ** 2 for vector in values]
        regions = list(map(build_asymptotic_region, model.factors, variances))
        error_model = error_model._replace(regions=regions)
    return TuckerInference(**error_model._asdict(), sigma=sigma, method=method, df=max(df, 1.0))


@jit(static_argnames="check_residual")
def _infer_masked(
    fit: Fit | None,
    model: Tucker,
    source: Masked | None,
    known_sigma: ArrayLike | None,
    check_residual: bool,
) -> TuckerInference:
    if source is None:
        diagnostics = diagnose_masked_fit(cast(Fit, fit))
    else:
        diagnostics = diagnose_masked_data(model, source, fit.info.converged if fit else True)
    diagnostics = diagnostics._replace(fit=diagnostics.fit.select_tests(check_residual))
    sigma = resolve_sigma(diagnostics.fit.residual_norm, known_sigma, diagnostics.df)
    # `Estimate.df` is static, so the standard errors allow for the missing degrees of freedom.
    complete_df = max(float(count_residual_df(model.shape, model.rank)), 1.0)
    df = complete_df if known_sigma is None else KNOWN_SIGMA_DF
    return TuckerInference(
        **calibrate_masked_errors(diagnostics, sigma, df)._asdict(),
        sigma=sigma,
        method="calibrated",
        df=df,
        observed_share=diagnostics.observed_share,
    )


@jit(static_argnames=("rank", "check_residual"))
def _infer_whitened(tensor: Array, rank: tuple[int, ...], check_residual: bool) -> TuckerInference:
    scales, diagnostics = fit_whitened(tensor, rank)
    diagnostics = diagnostics.select_tests(check_residual)
    df = float(count_residual_df(tensor.shape, rank))
    sigma = estimate_sigma(diagnostics.residual_norm, df)
    # The scales can absorb an omitted component, so ties are also tested in the original units.
    edge = _MIN_LEFTOVER_RATIO * sigma * sum(map(math.sqrt, tensor.shape))
    leftover = jax.lax.cond(
        diagnostics.residual.leftover > edge,
        lambda: measure_leftover(
            tensor - diagnostics.model.to_tensor() * compute_outer_product(scales)
        ),
        lambda: jnp.zeros_like(sigma),
    )
    diagnostics = diagnostics._replace(unweighted_leftover=leftover)
    error_model = calibrate_errors(diagnostics, sigma, scales, df)
    return TuckerInference(
        **error_model._asdict(), sigma=sigma, method="calibrated", df=max(df, 1.0)
    )
