"""Low-rank tensor estimation with error bars, and fast Monte Carlo studies of it, on JAX."""

from jaxtensor import montecarlo, plot, random, spiked
from jaxtensor.core.canonical import align
from jaxtensor.core.data.packed_symmetric import PackedSymmetric
from jaxtensor.core.data.symmetry import symmetrize
from jaxtensor.core.fit import Fit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.status import Status
from jaxtensor.estimators.cp.fit import orthogonal_cp, power_iteration
from jaxtensor.estimators.cp.general import fit_cp
from jaxtensor.estimators.cp.metrics import core_consistency, factor_match_score
from jaxtensor.estimators.preprocessing import standardize
from jaxtensor.estimators.rank.cross_validation import cross_validate_rank
from jaxtensor.estimators.rank.select import select_rank
from jaxtensor.estimators.regression.cross_validation import cross_validate_regression
from jaxtensor.estimators.regression.fit import tucker_regression
from jaxtensor.estimators.scores import score_slices
from jaxtensor.estimators.symmetric.fit import symmetric_cp
from jaxtensor.estimators.tucker.fit import hooi, hosvd
from jaxtensor.inference.common.regions import subspace_distance
from jaxtensor.inference.cp.infer import infer_cp
from jaxtensor.inference.regression.infer import infer_regression
from jaxtensor.inference.slices.units import IndependentSlices
from jaxtensor.inference.spikes.detection import detect_spikes, spike_null
from jaxtensor.inference.spikes.infer import infer_spikes
from jaxtensor.inference.tucker.infer import infer_tucker
from jaxtensor.montecarlo.run import simulate

__all__ = [
    "CP",
    "Fit",
    "IndependentSlices",
    "PackedSymmetric",
    "Status",
    "Tucker",
    "align",
    "core_consistency",
    "cross_validate_rank",
    "cross_validate_regression",
    "detect_spikes",
    "factor_match_score",
    "fit_cp",
    "hooi",
    "hosvd",
    "infer_cp",
    "infer_regression",
    "infer_spikes",
    "infer_tucker",
    "montecarlo",
    "orthogonal_cp",
    "plot",
    "power_iteration",
    "random",
    "score_slices",
    "select_rank",
    "simulate",
    "spike_null",
    "spiked",
    "standardize",
    "subspace_distance",
    "symmetric_cp",
    "symmetrize",
    "tucker_regression",
]
