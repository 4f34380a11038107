"""Ready-made studies.

Each module has its sizes, `replicate`, `design(size)`, `report(result)` and `draw(result, figure)`.
One that can run on lazy noise has a `lazy` argument in `replicate`.
"""

import inspect
from typing import Any

from jaxtensor.core.executables import use_default_promotion
from jaxtensor.core.validation.options import require_choice
from jaxtensor.montecarlo import Result, simulate
from jaxtensor.studies import (
    entry_coverage,
    entry_normality,
    fourth_order,
    general_cp,
    limits,
    orthogonal,
    regression_coverage,
    spiked_alignments,
    spiked_phase,
    spiked_spectrum,
    spiked_weights,
    tucker_pca,
)

STUDIES = {
    "tucker-pca": tucker_pca,
    "orthogonal-cp": orthogonal,
    "fourth-order": fourth_order,
    "entry-normality": entry_normality,
    "entry-coverage": entry_coverage,
    "regression-coverage": regression_coverage,
    "general-cp": general_cp,
    "limits": limits,
    "spiked-spectrum": spiked_spectrum,
    "spiked-alignments": spiked_alignments,
    "spiked-weights": spiked_weights,
    "spiked-phase": spiked_phase,
}

__all__ = ["STUDIES", "run"]


def run(
    name: str, size: int, n_replicates: int, seed: int, *, lazy: bool = False, **options: Any
) -> Result:
    """Simulate a ready-made study.

    Parameters
    ----------
    name : str
        A key of `STUDIES`.
    size : int
        The dimension of the tensors.
    n_replicates : int
        The number of replicates per condition.
    seed : int
        The seed of the random keys.
    lazy : bool
        Whether to use lazy noise: no tensor is formed, and fits start at the truth.
    **options
        Passed to `simulate`.

    Returns
    -------
    Result
        Each output as an array of shape (condition, replicate, ...).
    """
    require_choice(name, tuple(STUDIES), "name")
    study = STUDIES[name]
    design = study.design(size)
    if lazy:
        signatures = {key: inspect.signature(module.replicate) for key, module in STUDIES.items()}
        offered = [key for key, signature in signatures.items() if "lazy" in signature.parameters]
        if name not in offered:
            raise ValueError(f"{name} has no lazy form. These do: {', '.join(offered)}.")
        design = [condition | {"lazy": True} for condition in design]
    replicate = use_default_promotion(study.replicate)
    return simulate(replicate, design, n_replicates=n_replicates, seed=seed, **options)
