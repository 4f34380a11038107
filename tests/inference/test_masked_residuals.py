"""The tests of the residual keep their size and their power under a mask, for Tucker and CP."""

import jax
import numpy as np
import pytest

import jaxtensor as jt
from jaxtensor.core.executables import select_route
from tests.inference.test_general_cp import draw_factors

pytestmark = pytest.mark.integration

SHAPE, REPLICATE_COUNT = (15, 13, 11), 10
FACTORS = draw_factors(SHAPE, 4, 0.4)
MODELS = {"tucker": (jt.hooi, jt.infer_tucker), "cp": (jt.fit_cp, jt.infer_cp)}


@pytest.fixture(autouse=True)
def skip_compilation():
    with select_route("evaluated"):
        yield


def run_checks(model, tensor, mask, factors, **options):
    estimator, infer = MODELS[model]
    fit = estimator(np.float32(tensor), 3, mask=mask, init=factors, **options)
    return jax.device_get(infer(fit, np.float32(tensor), noise="iid").checks)


def run_replicates(model, missing_share, omitted_weight=0.0, offset=0.0):
    mean = np.einsum("r,ar,br,cr->abc", [400, 300, 200, omitted_weight], *FACTORS) + offset
    for rng in np.random.default_rng(0).spawn(REPLICATE_COUNT):
        tensor, mask = mean + rng.normal(size=SHAPE), rng.random(SHAPE) >= missing_share
        yield run_checks(model, tensor, mask, [factor[:, :3] for factor in FACTORS])


@pytest.mark.parametrize(
    ("model", "missing_share", "offset"), [("cp", 0.5, 0.2), ("cp", 0.85, 1), ("tucker", 0.8, 0.6)]
)
def test_offset_is_detected_on_observed_entries(model, missing_share, offset):
    shifted = run_replicates(model, missing_share, offset=offset)
    assert sum(checks.tests["mean"].rejected for checks in shifted) >= 0.9 * REPLICATE_COUNT
    assert not any(checks.rejections() for checks in run_replicates(model, missing_share))


@pytest.mark.parametrize("model", MODELS)
def test_omitted_component_is_detected_on_observed_entries(model):
    # Entries cover about 84% here, so at most 10% claim and miss if at most 60% claim.
    claims = [checks.passed for checks in run_replicates(model, 0.5, omitted_weight=15)]
    assert np.mean(claims) <= 0.6


def test_detection_limit_gives_no_claim():
    for rng in np.random.default_rng(0).spawn(REPLICATE_COUNT):
        factors = [rng.uniform(0.1, 1, (size, 3)) for size in (10, 9, 7, 6)]
        mean = np.einsum("r,ar,br,cr,dr->abcd", [30, 25, 20], *factors)
        tensor, other = mean + rng.normal(size=(2, *mean.shape))
        censored = run_checks("cp", tensor, tensor >= 3, factors, nonnegative=True)
        assert not censored.passed and "detection limit" in " ".join(censored.reasons())
        # Control: this mask depends on the signal in the same way, but not on the noise.
        assert run_checks("cp", tensor, other >= 3, factors, nonnegative=True).passed
