"""Figures that draw on a matplotlib Axes and return it. They need the `plot` extra."""

from jaxtensor.plot.inference import loadings, residual_checks, scree, slice_variances
from jaxtensor.plot.montecarlo import coverage, normal_histogram, normal_qq, zip_intervals
from jaxtensor.plot.scatter import scores

__all__ = [
    "coverage",
    "loadings",
    "normal_histogram",
    "normal_qq",
    "residual_checks",
    "scores",
    "scree",
    "slice_variances",
    "zip_intervals",
]
