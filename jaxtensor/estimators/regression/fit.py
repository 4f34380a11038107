"""Regression of a number on a tensor, with a coefficient tensor of low Tucker rank."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxtensor.core.autodiff import solve_with_derivative
from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.samples import as_samples, center_before_cast
from jaxtensor.core.data.source import Design
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Objective, attach_data
from jaxtensor.core.formats import Tucker, count_tucker_parameters
from jaxtensor.core.iterate import flag_non_finite, iterate
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale
from jaxtensor.core.regression_fit import Origin, RegressionFit, restore_origin
from jaxtensor.core.status import Status
from jaxtensor.core.validation.arrays import as_float_array, is_traced, require_finite
from jaxtensor.core.validation.labels import Labels, align_samples, get_labels
from jaxtensor.core.validation.options import (
    Rank,
    as_integer,
    as_tolerance,
    as_tucker_rank,
    require_choice,
    require_scale,
)
from jaxtensor.estimators.driver import UPDATES, align_start, resolve_initial_factors
from jaxtensor.estimators.regression.continuation import needs_continuation, run_continuation
from jaxtensor.estimators.regression.derivative import attach_derivative
from jaxtensor.estimators.regression.gradient import as_optimizer, run_gradient_descent
from jaxtensor.estimators.regression.initialization import compute_spectral_start
from jaxtensor.estimators.regression.solvers import (
    Problem,
    fit_core,
    standardize_responses,
    sweep_als,
)

MAX_ITERATIONS = {"als": 200, "gradient": 10_000}


def tucker_regression(
    X: Any,
    y: Any,
    rank: Rank,
    *,
    ridge: ArrayLike = 0.0,
    solver: str = "als",
    intercept: bool = True,
    init: Any = "svd",
    n_iter_max: int | None = None,
    tol: float | None = None,
    update: str = "sequential",
    key: Array | None = None,
    optimizer: Any = None,
) -> RegressionFit:
    """Fit y_i = intercept + <X_i, T> + noise by least squares, where T has the given Tucker rank.

    Parameters
    ----------
    X
        A real array with the samples along its first axis, and two or more modes after it.
    y
        One response per sample, as a vector or a single column.
    rank
        One rank for all modes, or one per mode, as a list or by name in a dict.
    ridge
        The penalty: the loss is `rss + ridge * sum(T**2)`. Above 0 it allows fewer samples than
        parameters, and biases T towards zero. `cross_validate_regression` chooses it.
    solver
        "als" alternates least-squares fits of the core and of each factor. "gradient" is
        Algorithm 6 of Xia, Zhang and Zhou. Neither needs tuning to the scale of X or y.
    intercept
        Whether to fit a constant term.
    init
        "svd" (HOOI of the whitened sum of y_i X_i), "random" (needs `key`), a fit, a model, or a
        list of factors. Both solvers start from the best core for those factors.
    n_iter_max
        The most sweeps to run: by default 200, or 10,000 gradient steps.
    tol
        Stop once a least-squares sweep moves no subspace further than this (Frobenius sin-theta),
        and lowers the residual's norm by no larger a fraction. The default is the square root of
        the float type's epsilon. 0 runs exactly `n_iter_max` sweeps.
    update
        For "als". "sequential" uses each new factor at once. "parallel" updates all modes from the
        previous sweep, as in Algorithm 2.
    key
        A JAX random key, for `init="random"`.
    optimizer
        For "gradient": any optax optimiser, by default `optax.sgd(0.1)`. Each new optimiser object
        compiles anew.

    Returns
    -------
    RegressionFit
        A `Fit` of T in canonical form, with `.intercept` and `.predict(X)`.
    """
    X, y = align_samples(X, y)
    design, responses, origin = as_regression_data(X, y, intercept)
    design.register_fit()
    labels = get_labels(X, first_mode=1)
    ranks = as_tucker_rank(rank, design.shape, labels["mode_names"])
    require_scale(ridge, "ridge", allow_zero=True)
    penalty = jnp.asarray(ridge, design.dtype) if is_traced(ridge) or ridge else None
    require_choice(solver, tuple(MAX_ITERATIONS), "solver")
    require_choice(update, UPDATES, "update")
    require_samples(design.n_samples, design.shape, ranks, intercept, penalty is not None)
    if solver == "gradient":
        if penalty is not None:
            raise ValueError("ridge applies only to solver='als'.")
        optimizer = as_optimizer(optimizer)
    elif optimizer is not None:
        raise ValueError("optimizer applies only to solver='gradient'.")
    n_iter_max = MAX_ITERATIONS[solver] if n_iter_max is None else n_iter_max
    limits = as_integer(n_iter_max, "n_iter_max", 0), as_tolerance(tol)
    init = align_start(init, Labels.from_fields(**labels))
    start = resolve_initial_factors(init, key, design.shape, ranks, design.dtype)
    options = Options(ranks, *limits, bool(intercept), update == "sequential", optimizer)
    fit = _fit(design, responses, penalty, start, options)

    if not is_traced(fit.info.status) and np.asarray(fit.info.status) == Status.NON_FINITE:
        require_finite_data(X, responses)
        if solver == "gradient":
            raise ValueError("gradient descent diverged; lower the optimizer's learning rate.")
        raise ValueError(f"the coefficients overflow {design.dtype}; rescale X or y.")
    return attach_data(restore_origin(fit, origin), labels, X, y)


def as_regression_data(X: Any, y: Any, intercept: Any) -> tuple[Design, Array, Origin]:
    """Convert the data. With an `intercept`, whatever float32 would round is centred first."""
    has_intercept = np.array_equal(intercept, True)
    X, x_origin = center_before_cast(X, "X") if has_intercept else (X, None)
    design = X if isinstance(X, Design) else as_samples(X)
    y, y_origin = center_before_cast(y, "y", design.dtype) if has_intercept else (y, None)
    return design, _as_responses(y, design), Origin(x_origin, y_origin)


def _as_responses(y: Any, design: Design) -> Array:
    """Convert to a vector with one response per sample, of the design's float type."""
    y, count = as_float_array(y, "y"), design.n_samples
    if y.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"y has shape {y.shape}, but X has {count} samples along its first axis; expected "
            f"({count},) or ({count}, 1)."
        )
    return y.reshape(count).astype(design.dtype)


def require_samples(
    count: int,
    shape: tuple[int, ...],
    rank: Sequence[int],
    intercept: Any,
    is_penalized: bool = False,
) -> None:
    """Refuse a model without a penalty that has more parameters than there are samples."""
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, not {intercept!r}.")
    needed = count_tucker_parameters(shape, rank, bool(intercept))
    if count < needed and not is_penalized:
        raise ValueError(
            f"{count} samples cannot determine the {needed} parameters of a model of shape {shape} "
            f"and rank {tuple(rank)}. Lower the rank, add samples, or use a ridge above 0."
        )


def require_finite_data(X: Any, y: Array) -> None:
    """Refuse NaN and inf in the data of an eager call."""
    require_finite(y, "y")
    if not isinstance(X, Design):
        require_finite(X, "X")


class Options(NamedTuple):
    """The static options of a fit."""

    rank: tuple[int, ...]
    n_iter_max: int
    tol: float | None
    intercept: bool
    sequential: bool
    optimizer: Any


@jit(static_argnames="options")
def _fit(
    design: Design, y: Array, ridge: Array | None, start: list[Array] | None, options: Options
) -> RegressionFit:
    solve = functools.partial(solve_regression, options=options)
    is_truncated = options.tol == 0 or options.n_iter_max == 0
    fit = solve_with_derivative(solve, (design, y, ridge), start, is_truncated, attach_derivative)
    deviations = Problem(design, y, options.intercept).center_values(y)[0]
    data_norm = compute_norm(deviations, lax.stop_gradient(compute_scale(deviations)))
    return dataclasses.replace(fit, ridge=ridge, data_norm=data_norm)


def solve_regression(
    design: Design,
    y: Array,
    ridge: Array | None,
    start: list[Array] | None,
    options: Options,
    is_used: Array | None = None,
) -> RegressionFit:
    """Fit the samples where `is_used` holds, or all. A start of None is the spectral one."""
    rank, n_iter_max, tol, intercept, sequential, optimizer = options
    problem, mean, scale = standardize_responses(Problem(design, y, intercept, ridge, is_used))
    factors = [orthonormalize(f) for f in start or compute_spectral_start(problem, rank)]

    if optimizer is None:
        state = design.create_state(rank, n_iter_max + 1)
        if sequential and tol != 0 and n_iter_max > 0 and needs_continuation(problem, rank):
            factors, info = run_continuation(problem, factors, start is not None, n_iter_max, tol)
        else:
            sweep = functools.partial(sweep_als, problem, sequential=sequential)
            first = factors, jnp.full((), jnp.inf, y.dtype), state
            (factors, _, state), info = iterate(
                sweep, first, n_iter_max=n_iter_max, tol=tol, dtype=y.dtype
            )
        projected = design.project(state, factors, 0)[0]
        core, x_scale, residuals, offset = fit_core(problem, projected, factors, n_steps=3)
    else:
        factors, (core, x_scale, residuals, offset), info = run_gradient_descent(
            problem, factors, optimizer, n_iter_max, tol
        )

    core, factors = canonicalize_tucker(Tucker(core, factors))
    core, constant = core * (scale / x_scale), mean - scale * offset
    residual_norm = scale * compute_norm(residuals, compute_scale(residuals))
    return RegressionFit(
        Tucker(core, factors),
        residual_norm,
        flag_non_finite(info, jnp.append(core, jnp.stack([constant, residual_norm]))),
        Objective(least_squares=ridge is None),
        intercept=constant,
        has_intercept=intercept,
        n_samples=design.n_samples,
        standard_gaussian=design.standard_gaussian,
    )
