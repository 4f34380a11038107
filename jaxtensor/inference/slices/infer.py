"""Inference from independent units, for Tucker and CP models. Heuristic, checked by simulation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.validation.options import require_choice
from jaxtensor.inference.common import arguments
from jaxtensor.inference.common.assumptions import HARMLESS_BIAS_SHARE
from jaxtensor.inference.common.checks import MAX_ROUNDING_RATIO, compute_rounding_ratio
from jaxtensor.inference.common.estimate import build_estimate
from jaxtensor.inference.slices import error_model
from jaxtensor.inference.slices.bootstrap import bootstrap_units
from jaxtensor.inference.slices.checks import check_slices
from jaxtensor.inference.slices.diagnostics import SliceDiagnostics, diagnose_slices, get_strengths
from jaxtensor.inference.slices.error_model import Deviations, build_sandwich_region
from jaxtensor.inference.slices.result import SliceCPInference, SliceTuckerInference
from jaxtensor.inference.slices.units import IndependentSlices, Units

# Below this, rare units that miss a component get arbitrarily large scores. They dominate the
# population's weights, which a sample without one cannot show.
_MIN_SCORE_INFORMATION = 0.3


def infer_from_slices(
    fit: Any,
    model: Tucker | CP,
    objective: Objective,
    tensor: Any,
    noise: IndependentSlices,
    method: str,
    mask: Any,
    key: Array | None,
    n_draws: int,
    unused: dict[str, Any],
) -> Any:
    """Check the arguments of `infer_tucker` or `infer_cp`, and run it under this noise model."""
    require_choice(method, ("calibrated", "bootstrap"), "with IndependentSlices, method")
    if names := [name for name, value in unused.items() if value is not None]:
        raise ValueError(f"{names[0]} does not apply to IndependentSlices; leave it out.")
    tensor = arguments.resolve_tensor(fit, tensor, mask, True)
    if tensor is None:
        raise TypeError("IndependentSlices measures errors on the data: pass the tensor as well.")
    key, n_draws = arguments.as_bootstrap_options(method, key, n_draws)
    own_fit = fit if isinstance(fit, Fit) else None
    data, observed = arguments.as_observed(own_fit, tensor, mask, model.shape)
    labels = arguments.get_result_labels(own_fit, tensor)
    units = noise.units(tensor, model.shape, labels)
    source = arguments.build_source(data, observed, model, labels["mode_names"])
    inference = _infer(source, model, objective, units, key, n_draws)
    arguments.require_finite_data(source.tensor, inference.checks.finite)
    return dataclasses.replace(inference, **labels)


def _infer(
    source: Dense,
    initial_model: Tucker | CP,
    objective: Objective,
    units: Units,
    key: Array | None,
    n_draws: int,
) -> Any:
    """Run separately compiled stages, so that other groups or methods reuse most of them."""
    source, fit, scale = error_model.refit_to_convergence(source, initial_model, objective)
    sandwich = error_model.compute_sandwich(source, fit, units)
    if key is None:
        errors = sandwich, None, np.zeros(1, bool)
    else:
        errors = bootstrap_units(source, fit.model, objective, units, key, n_draws)
    diagnostics = diagnose_slices(source, fit, units.axis)
    return _build_result(
        fit.model, initial_model, objective, scale, units, diagnostics, sandwich, *errors
    )


@jit(static_argnames="objective")
def _build_result(
    model: Tucker | CP,
    initial_model: Tucker | CP,
    objective: Objective,
    scale: Array,
    units: Units,
    diagnostics: SliceDiagnostics,
    sandwich: Deviations,
    deviations: Deviations,
    distances: list[Any] | None,
    failed: Array,
) -> SliceTuckerInference | SliceCPInference:
    regions, displacements = {}, []
    for mode, across in enumerate(deviations.across):
        if across is None:
            continue
        center, start = model.factors[mode], initial_model.factors[mode].astype(scale.dtype)
        build_regions: Callable = functools.partial(build_sandwich_region, units.count)
        parts = [center, start, across]
        if isinstance(model, CP):
            parts = [part[..., None, :] for part in parts]
            build_regions = jax.vmap(build_regions, -1)
        regions[mode], moved = build_regions(*parts, distances and distances[mode])
        displacements.append(jnp.max(moved))

    # Bootstrap samples reuse the observed noise and understate a spurious component's variance,
    # so `distance` includes the sandwich estimate.
    summed_axes = (0, 1) if isinstance(model, CP) else None
    means = [jnp.sum(sandwich.across[mode] ** 2, summed_axes) for mode in regions]
    distance = jnp.max(jnp.stack(means + [region.expected_distance for region in regions.values()]))
    ranks = [factor.shape[1] for factor in model.factors]
    degrees = jnp.max(jnp.stack([region.degrees for region in regions.values()]))
    max_displacement = jnp.max(jnp.stack(displacements))
    strengths, errors = get_strengths(model), jnp.linalg.norm(deviations.strengths, axis=0)
    if not objective.orthogonal_start:
        # Bootstrap errors alone cover 91% of the weights: they have no correction for leverage.
        errors = jnp.maximum(errors, jnp.linalg.norm(sandwich.strengths, axis=0))
    checks = check_slices(
        diagnostics, units, ranks, degrees, distance, max_displacement, failed, errors
    )
    # An entry at its bound stays there in most bootstrap draws, so it keeps its sandwich error.
    loading_errors = [
        (sandwich if mode in objective.nonnegative else deviations).across[mode]
        for mode in range(len(ranks))
    ]
    for mode, region in regions.items():
        claim = jnp.broadcast_to(checks.passed, region.degrees.shape)
        regions[mode] = dataclasses.replace(region, makes_claim=claim)
    is_precise = compute_rounding_ratio(jnp.abs(strengths), errors) <= MAX_ROUNDING_RATIO
    is_precise &= diagnostics.shrinkage <= math.sqrt(2 * HARMLESS_BIAS_SHARE) * errors
    is_precise &= jnp.all(diagnostics.score_information >= _MIN_SCORE_INFORMATION)
    result: Any = SliceCPInference if isinstance(model, CP) else SliceTuckerInference
    return result(
        model=type(model)(model[0] * scale, model.factors),
        sigma=diagnostics.sigma * scale,
        explained=diagnostics.explained,
        observed_share=diagnostics.observed_share,
        checks=checks,
        regions=[regions.get(mode) for mode in range(len(model.factors))],
        strengths=build_estimate(
            strengths * scale, errors * scale, checks.passed & is_precise, units.count - 1
        ),
        deviations=deviations._replace(across=loading_errors),
        objective=objective,
        axis=units.axis,
        n_units=units.count,
        method="calibrated" if distances is None else "bootstrap",
    )
