"""The public features, each as a function of the rank and its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jaxtensor as jt
from benchmarks import rivals, workloads
from benchmarks.rivals import Rival, one_fit, pyttb, tensorly


class Feature(NamedTuple):
    """What to time, on what, and beside what.

    Attributes
    ----------
    estimator
        If given, its fit of the data comes before the data in the arguments, and is not timed.
    """

    call: Callable[..., Any]
    draw: Callable[..., tuple[Any, ...]]
    rivals: tuple[Rival, ...]
    estimator: Callable[..., Any] | None = None
    differentiable: bool = True

    def arguments(self, key: jax.Array, case: workloads.Input) -> tuple[Any, ...]:
        """Draw the arguments that follow the rank."""
        data = self.draw(key, case)
        return data if self.estimator is None else (self.estimator(*data, case.rank), *data)


def _fit(estimator: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda rank, *data: estimator(*data, rank, **options).model


def _masked_fit(estimator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rank, tensor, mask: estimator(tensor, rank, mask=mask).model


def _radius(infer: Callable[..., Any], noise: Any) -> Callable[..., Any]:
    return lambda _, *fit_and_data: infer(*fit_and_data, noise=noise).subspace(1).radius()


def _held_out_error(rank: int, tensor: Any) -> Any:
    return jt.cross_validate_rank(tensor, [rank], key=jax.random.key(0)).error


def _lazy_fit(rank: int, words: Any, truth: Any) -> Any:
    return jt.random.lazy_fit(words, truth, lambda t: jt.hooi(t, rank, init=truth, n_iter_max=4))


def _detect(_: int, tensor: Any) -> Any:
    null = jt.spike_null(jax.random.key(0), len(tensor), tensor.ndim, n_simulations=19)
    return jt.detect_spikes(tensor, null=null)


_RANDOMIZED = {"svd": "randomized_svd", "random_state": 0}
_TUCKER = tensorly("tucker"), tensorly("tucker", **_RANDOMIZED)
_CP = tensorly("parafac"), tensorly("parafac", **_RANDOMIZED)
_RANK_ONE = tensorly("parafac", 1, **_RANDOMIZED), tensorly("parafac_power_iteration", 1)
_SYMMETRIC = tensorly("symmetric_parafac_power_iteration")
_ONE_TUCKER = (one_fit(_TUCKER[1]),)

FEATURES = {
    "hosvd": Feature(
        _fit(jt.hosvd), workloads.tucker, (tensorly("tucker", n_iter_max=0), pyttb("hosvd"))
    ),
    "hooi": Feature(_fit(jt.hooi), workloads.tucker, (*_TUCKER, pyttb("tucker_als"))),
    "hooi-masked": Feature(_masked_fit(jt.hooi), workloads.masked, _TUCKER),
    "power_iteration": Feature(
        lambda _, tensor: jt.power_iteration(tensor).model,
        workloads.components,
        (*_RANK_ONE, pyttb("cp_als", 1)),
    ),
    "orthogonal_cp": Feature(_fit(jt.orthogonal_cp), workloads.components, (*_CP, pyttb("cp_als"))),
    "orthogonal_cp-masked": Feature(_masked_fit(jt.orthogonal_cp), workloads.masked, _CP),
    "fit_cp": Feature(_fit(jt.fit_cp), workloads.components, (*_CP, pyttb("cp_als"))),
    "symmetric_cp": Feature(_fit(jt.symmetric_cp), workloads.symmetric, (_SYMMETRIC,)),
    "tucker_regression": Feature(
        _fit(jt.tucker_regression), workloads.samples, (rivals.REGRESSOR,)
    ),
    "tucker_regression-ridge": Feature(
        _fit(jt.tucker_regression, ridge=10.0), workloads.samples, (rivals.REGRESSOR,)
    ),
    "select_rank": Feature(
        lambda _, tensor: jt.select_rank(tensor), workloads.tucker, (rivals.SPECTRA,), None, False
    ),
    "cross_validate_rank": Feature(_held_out_error, workloads.tucker, _ONE_TUCKER, None, False),
    "infer_tucker": Feature(
        _radius(jt.infer_tucker, "iid"), workloads.tucker, (rivals.RESIDUALS,), jt.hooi
    ),
    "infer_tucker-whitened": Feature(
        _radius(jt.infer_tucker, "heteroskedastic"), workloads.tucker, _ONE_TUCKER, jt.hooi
    ),
    "infer_tucker-slices": Feature(
        _radius(jt.infer_tucker, jt.IndependentSlices(0)),
        workloads.tucker,
        _ONE_TUCKER,
        jt.hooi,
        False,
    ),
    "entries": Feature(
        lambda _, fit, tensor: jt.infer_tucker(fit, noise="iid", check_residual=False).entries(),
        workloads.tucker,
        (rivals.RECONSTRUCTION,),
        jt.hooi,
    ),
    "infer_cp": Feature(
        lambda _, fit, tensor: jt.infer_cp(fit, tensor, noise="iid").weights,
        workloads.components,
        (rivals.RESIDUALS,),
        jt.orthogonal_cp,
    ),
    "infer_cp-general": Feature(
        lambda _, fit, tensor: jt.infer_cp(fit, tensor, noise="iid").weights,
        workloads.components,
        (rivals.RESIDUALS,),
        jt.fit_cp,
    ),
    "infer_regression": Feature(
        _radius(jt.infer_regression, "iid"),
        workloads.samples,
        (rivals.PREDICTION,),
        jt.tucker_regression,
    ),
    "infer_spikes": Feature(
        lambda _, fit, tensor: jt.infer_spikes(fit, tensor).weights,
        workloads.symmetric,
        (rivals.RESIDUALS,),
        jt.symmetric_cp,
    ),
    "detect_spikes": Feature(_detect, workloads.symmetric, (one_fit(_SYMMETRIC),), None, False),
    "score_slices": Feature(
        lambda _, fit, tensor: jt.score_slices(fit, tensor, 0).values,
        workloads.tucker,
        (rivals.RESIDUALS,),
        jt.hooi,
    ),
    "predict": Feature(
        lambda _, weights: jt.spiked.predict(weights, 0.4, 3).alignments,
        workloads.spike_weights,
        (rivals.ONE_EIGH,),
    ),
    "observe": Feature(
        lambda _, *drawn: jt.random.observe(*drawn), workloads.key_and_truth, (rivals.OBSERVE,)
    ),
    "lazy_fit": Feature(
        _lazy_fit, workloads.key_and_truth, (rivals.OBSERVE._replace(is_peer=False),), None, False
    ),
    "Tucker.to_tensor": Feature(
        lambda _, model: model.to_tensor(), workloads.tucker_truth, (rivals.EXPAND,)
    ),
    "CP.to_tensor": Feature(
        lambda _, model: model.to_tensor(), workloads.cp_truth, (rivals.EXPAND,)
    ),
    "symmetrize": Feature(
        lambda _, tensor: jt.symmetrize(tensor), workloads.symmetric, (rivals.SYMMETRIZE,)
    ),
    "align": Feature(lambda _, *models: jt.align(*models), workloads.two_models, (rivals.ALIGN,)),
    "subspace_distance": Feature(
        lambda _, model, other: jt.subspace_distance(model.factors[0], other.factors[0]),
        workloads.two_models,
        (rivals.ANGLES,),
    ),
}
