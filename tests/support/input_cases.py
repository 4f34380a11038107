"""A common signature and a suitable input for every public function of a tensor."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxtensor as jt
from jaxtensor.inference.spikes.detection import SpikeNull
from tests.support import reference

SHAPE, SIZE, KEY = (20, 18, 16), 12, jax.random.key(0)
UNITS = jt.IndependentSlices(0)
BOOTSTRAP = {"method": "bootstrap", "key": KEY, "n_draws": 39}


class Outcome(NamedTuple):
    """Scale-invariant outputs, outputs in the units of the tensor, and the inference, if any."""

    invariant: Any = ()
    scaled: Any = ()
    inference: Any = None


def sample_general(weights=(90, 60), sigma=1, shape=SHAPE):
    tensor, factors = reference.sample_orthogonal_cp(shape, weights, sigma)
    return tensor.astype(np.float32), factors


def sample_symmetric(weights=(90, 60), sigma=1, shape=(SIZE,) * 3):
    noise = sigma * np.sqrt(shape[0])
    tensor, vectors = reference.spiked(shape[0], weights, 0, len(shape), noise)
    return tensor.astype(np.float32), [vectors] * len(shape)


def sample_mask(shape):
    return np.random.default_rng(0).random(shape) > 0.2


def add_default_mask(estimator):
    def fit(tensor, rank, **options):
        return estimator(tensor, rank, **{"mask": sample_mask(np.shape(tensor))} | options)

    return fit


def extract_fit(fit, tensor):
    return Outcome(fit.model.factors, (fit.model[0], fit.residual_norm))


def run_tucker_inference(fit, tensor, **options):
    inference = jt.infer_tucker(fit, tensor, **options)
    errors = inference.subspaces().radius(0.8), inference.loadings(-1).standard_error
    return Outcome(errors, inference.sigma, inference)


def run_cp_inference(fit, tensor, **options):
    inference = jt.infer_cp(fit, tensor, **options)
    errors = inference.vector(-1).radius(), inference.loadings(-1).standard_error
    return Outcome(errors, (inference.sigma, inference.weights.standard_error), inference)


def run_spike_inference(fit, tensor):
    inference = jt.infer_spikes(fit, tensor)
    scaled = inference.sigma, inference.weights.standard_error
    return Outcome(inference.correlations.standard_error, scaled, inference)


def run_slice_scoring(fit, tensor, **options):
    result = jt.score_slices(fit, tensor, 0, **options)
    return Outcome(result.values, result.residual_norm)


def run_cross_validation(_, tensor, **options):
    result = jt.cross_validate_rank(tensor, [1, 2], key=KEY, **options)
    return Outcome(result.chosen, (result.error, result.standard_error))


def find_outliers(fit, tensor):
    result = jt.spiked.outliers(tensor, fit)
    return Outcome(result.is_outlier, result[:2])


def run_detection(_, tensor):
    null = SpikeNull(np.linspace(0.2, 0.4, 19), np.shape(tensor))
    return Outcome(jt.detect_spikes(tensor, null=null))


class Case(NamedTuple):
    """An optional estimator, a function of its fit and the tensor, and a data sampler."""

    estimator: Callable | None
    use: Callable = extract_fit
    problem: Callable = sample_general

    def __call__(self, tensor, rank=2):
        return self.use(self.estimator and self.estimator(tensor, rank), tensor)

    def run_last_step(self, tensor):
        """Pass `tensor` only to the function under test, with the true model as the fit."""
        if self.use is extract_fit:
            return self(tensor)
        model = jt.CP(np.array([90.0, 60.0]), self.problem()[1])
        if getattr(self.use, "func", None) is run_tucker_inference:
            model = jt.Tucker(np.eye(2)[:, None] * np.diag(model.weights), model.factors)
        return self.use(model, tensor)


def _build_tucker_case(estimator=jt.hooi, **options):
    return Case(estimator, functools.partial(run_tucker_inference, **options))


def _build_cp_case(estimator=jt.orthogonal_cp, **options):
    return Case(estimator, functools.partial(run_cp_inference, **options))


FITS = {
    "hosvd": Case(jt.hosvd),
    "hooi": Case(jt.hooi),
    "power_iteration": Case(jt.power_iteration),
    "orthogonal_cp": Case(jt.orthogonal_cp),
    "fit_cp": Case(jt.fit_cp),
    "symmetric_cp": Case(jt.symmetric_cp, problem=sample_symmetric),
    "hooi-masked": Case(add_default_mask(jt.hooi)),
    "power_iteration-masked": Case(add_default_mask(jt.power_iteration)),
    "orthogonal_cp-masked": Case(add_default_mask(jt.orthogonal_cp)),
    "fit_cp-masked": Case(add_default_mask(jt.fit_cp)),
}
INFERENCES = {
    "tucker-iid": _build_tucker_case(noise="iid"),
    "tucker-iid-bootstrap": _build_tucker_case(noise="iid", **BOOTSTRAP),
    "tucker-heteroskedastic": _build_tucker_case(noise="heteroskedastic"),
    "tucker-slices": _build_tucker_case(noise=UNITS),
    "tucker-slices-bootstrap": _build_tucker_case(noise=UNITS, **BOOTSTRAP),
    "tucker-slices-masked": _build_tucker_case(add_default_mask(jt.hooi), noise=UNITS),
    "cp-iid": _build_cp_case(noise="iid"),
    "cp-slices": _build_cp_case(noise=UNITS),
    "cp-slices-bootstrap": _build_cp_case(noise=UNITS, **BOOTSTRAP),
    "cp-slices-masked": _build_cp_case(add_default_mask(jt.orthogonal_cp), noise=UNITS),
    "spikes": Case(jt.symmetric_cp, run_spike_inference, sample_symmetric),
}
OTHERS = {
    "select_rank": Case(None, lambda _, tensor: Outcome(jt.select_rank(tensor))),
    "cross_validate_rank": Case(None, run_cross_validation),
    "score_slices": Case(jt.hooi, run_slice_scoring),
    "symmetrize": Case(
        None, lambda _, tensor: Outcome((), jt.symmetrize(tensor)), sample_symmetric
    ),
    "detect_spikes": Case(None, run_detection, sample_symmetric),
    "flat": Case(
        jt.symmetric_cp, lambda fit, t: Outcome((), jt.spiked.flat(t, fit)), sample_symmetric
    ),
    "outliers": Case(jt.symmetric_cp, find_outliers, sample_symmetric),
    "observe": Case(None, lambda _, tensor: Outcome((), jt.random.observe(KEY, tensor, 0))),
}
CASES = FITS | INFERENCES | OTHERS
