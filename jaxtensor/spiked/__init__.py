"""Large-dimension theory of symmetric tensors with correlated spikes.

Weights are in units where the noise is X / sqrt(N). The default "calibrated" method corrects the
published equations of Qi and Decurninge, which are `method="asymptotic"`.
"""

from jaxtensor.spiked.correction import Correction, correct, rank_two_solutions
from jaxtensor.spiked.flattening import Outliers, flat, flat_spectrum, outliers
from jaxtensor.spiked.prediction import Prediction, one_signal_branches, predict, threshold
from jaxtensor.spiked.spectrum import edge, limit_density, second_moment, stieltjes

__all__ = [
    "Correction",
    "Outliers",
    "Prediction",
    "correct",
    "edge",
    "flat",
    "flat_spectrum",
    "limit_density",
    "one_signal_branches",
    "outliers",
    "predict",
    "rank_two_solutions",
    "second_moment",
    "stieltjes",
    "threshold",
]
