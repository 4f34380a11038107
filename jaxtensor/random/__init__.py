"""Random ground-truth models and noisy observations of them. The key is the first argument."""

from jaxtensor.random.lazy.fit import lazy_fit
from jaxtensor.random.models import cp, orthogonal_cp, spikes, tucker
from jaxtensor.random.noise import observe, regression

__all__ = ["cp", "lazy_fit", "observe", "orthogonal_cp", "regression", "spikes", "tucker"]
