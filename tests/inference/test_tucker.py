"""Subspace regions of Tucker fits under iid noise."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxtensor as jt
from jaxtensor.inference.common import calibration
from tests.support import reference

SHAPE, RANK = (14, 11, 12), (3, 2, 2)
TENSOR, TRUTH = reference.sample_tucker(SHAPE, RANK, strength=25, sigma=1.5)

TWO_BY_TWO = np.array([[[30.0, 0], [0, 10]], [[0, 15], [8, 0]]])
KNOWN_VALUES = [
    ((20,) * 3, np.full((1, 1, 1), 16.0), [[0.005828]] * 3, [0.17582] * 3, [0.11876] * 3, 1.21305),
    (
        (30, 12, 8),
        TWO_BY_TWO,
        [[0.001052, 0.003807], [0.000994, 0.007277], [0.001147, 0.003905]],
        [0.18865, 0.14337, 0.05670],
        [0.17970, 0.13349, 0.05428],
        1.38759,
    ),
]


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.extended)])
@pytest.mark.parametrize(("shape", "core", "rows", "radii", "published", "margin"), KNOWN_VALUES)
def test_variances_radii_and_margin_match_tabulated_values(
    shape, core, rows, radii, published, margin, x64
):
    factors = [np.eye(size, rank) for size, rank in zip(shape, core.shape, strict=True)]
    with jax.enable_x64(x64):
        exact = jt.hooi(reference.expand(core, factors), core.shape)
        unit_noise = np.sqrt(calibration.count_residual_df(shape, core.shape))
        fit = jt.Fit(exact.model, jax.numpy.asarray(unit_noise), exact.info)
        calibrated = jt.infer_tucker(fit, noise="iid", check_residual=False)
        asymptotic = jt.infer_tucker(
            fit, noise="iid", check_residual=False, method="asymptotic", sigma=1
        )
        variances = [np.sum(root**2, axis=0) for root in calibrated.errors.roots]
        np.testing.assert_allclose(variances, rows, atol=5e-7)
        np.testing.assert_allclose([r.radius() for r in calibrated.regions], radii, atol=5e-6)
        np.testing.assert_allclose([r.radius() for r in asymptotic.regions], published, atol=5e-6)
        np.testing.assert_allclose(calibrated.checks.margin, margin, atol=5e-6)


@pytest.mark.parametrize(
    ("shape", "rank"),
    [(SHAPE, RANK), pytest.param((7, 8, 6, 9), (2, 3, 2, 1), marks=pytest.mark.extended)],
)
def test_calibrated_regions_match_the_reference(shape, rank, float64):
    tensor = reference.sample_tucker(shape, rank, strength=25, sigma=1.5)[0]
    fit = jt.hooi(tensor, rank)
    df = tensor.size - np.prod(rank) - np.dot(rank, np.subtract(shape, rank))
    sigma = np.sqrt(float(fit.rss) / df)
    _, radii, margin = reference.compute_calibration(np.asarray(fit.model.core) / sigma, shape, 0.9)
    for arguments in (fit,), (fit, tensor), (fit.model, tensor):
        inference = jt.infer_tucker(*arguments, noise="iid", check_residual=len(arguments) > 1)
        np.testing.assert_allclose(inference.sigma, sigma, rtol=1e-12)
        np.testing.assert_allclose(inference.checks.margin, margin, rtol=1e-10)
        np.testing.assert_allclose([r.radius(0.9) for r in inference.regions], radii, rtol=1e-9)


@pytest.mark.parametrize("known", [False, True], ids=["theorem-2", "theorem-1"])
def test_asymptotic_statistics_match_published_formulas(known, float64):
    fit = jt.hooi(TENSOR, RANK, init=TRUTH, n_iter_max=2, tol=0, update="parallel")
    factors = [np.asarray(factor) for factor in fit.model.factors]
    sigma = reference.compute_residual_norm(TENSOR, factors) / np.sqrt(TENSOR.size)
    projected = [reference.unfold(reference.project(TENSOR, factors, j), j) for j in range(3)]
    values = [np.linalg.svdvals(projected[j])[: RANK[j]] for j in range(3)]
    options = {}
    if known:
        sigma, values = 1.5, [np.linspace(60, 25, rank) for rank in RANK]
        options = {"sigma": sigma, "singular_values": values}
    inference = jt.infer_tucker(fit, TENSOR, noise="iid", method="asymptotic", **options)
    np.testing.assert_allclose(inference.sigma, sigma, rtol=1e-12)
    for mode, size in enumerate(SHAPE):
        weights = (sigma / values[mode]) ** 2
        distribution = stats.norm(size * weights.sum(), np.sqrt(2 * size * np.sum(weights**2)))
        distance, region = (
            reference.compute_distance(factors[mode], TRUTH[mode]),
            inference.subspace(mode),
        )
        expected = (distance - distribution.mean()) / distribution.std(), distribution.sf(distance)
        np.testing.assert_allclose(region.test(TRUTH[mode]), expected, rtol=1e-10)
        np.testing.assert_allclose(region.radius(), distribution.ppf(0.95), rtol=1e-10)


@pytest.mark.parametrize("method", ["calibrated", "asymptotic"])
def test_radius_test_and_membership_agree(method):
    inference = jt.infer_tucker(jt.hooi(TENSOR, RANK), noise="iid", method=method)
    region, joint = inference.subspace(-1), inference.subspaces()
    level = 1 - float(region.test(TRUTH[2]).pvalue)
    np.testing.assert_allclose(region.radius(level), region.distance(TRUTH[2]), rtol=1e-4)
    assert region.contains(TRUTH[2], [level - 1e-3, level + 1e-3]).tolist() == [False, True]
    marginal_radii = [region.radius(0.9 ** (1 / 3)) for region in inference.regions]
    np.testing.assert_allclose(joint.radius(0.9), marginal_radii, rtol=1e-5)
    smallest = min(float(r.test(u).pvalue) for r, u in zip(inference.regions, TRUTH, strict=True))
    np.testing.assert_allclose(joint.test(TRUTH).pvalue, 1 - (1 - smallest) ** 3, rtol=1e-5)
    assert not joint.contains([TRUTH[0], TRUTH[1], np.eye(12, 2)])


def test_subspace_test_is_invariant_to_basis():
    region = jt.infer_tucker(jt.hooi(TENSOR, RANK), noise="iid").subspace(1)
    mixed = TRUTH[1] @ np.array([[30.0, 1], [-2, 5]])
    np.testing.assert_allclose(region.test(mixed), region.test(TRUTH[1]), rtol=1e-4)
    with pytest.raises(ValueError, match="linearly independent"):
        region.contains(np.ones((11, 2)))
    with pytest.raises(ValueError, match=r"expected \(dimension, rank\) = \(11, 2\)"):
        region.contains(TRUTH[0])


@pytest.mark.integration
def test_tensorly_fit_gives_identical_regions():
    model = pytest.importorskip("tensorly.decomposition").tucker(TENSOR, list(RANK), tol=1e-10)
    tensorly_radii = jt.infer_tucker(model, TENSOR, noise="iid").subspaces().radius()
    radii_from_hooi = (
        jt.infer_tucker(jt.hooi(TENSOR, RANK), TENSOR, noise="iid").subspaces().radius()
    )
    assert np.isfinite(radii_from_hooi).all()
    np.testing.assert_allclose(tensorly_radii, radii_from_hooi, rtol=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (jt.hooi(TENSOR, RANK, n_iter_max=1),),
        lambda: (jt.hooi(TENSOR, RANK, init=TRUTH, tol=0.5),),
        lambda: (jt.hosvd(TENSOR, RANK),),
        lambda: (jt.hosvd(TENSOR, RANK).model, TENSOR),
        lambda: (jt.hooi(TENSOR, RANK), TENSOR + np.random.default_rng(1).normal(size=SHAPE)),
    ],
    ids=["iteration limit", "loose tolerance", "hosvd", "bare hosvd", "another tensor"],
)
def test_unconverged_fit_fails_checks(arguments):
    inference = jt.infer_tucker(*arguments(), noise="iid", check_residual=False)
    assert inference.subspace(0).radius() == np.inf
    assert "has not converged" in inference.checks.reasons()[-1]


@pytest.mark.integration
@pytest.mark.parametrize(
    "method", ["calibrated", pytest.param("asymptotic", marks=pytest.mark.extended)]
)
def test_non_finite_batch_member_fails_checks(method):
    def run_inference(tensor):
        return jt.infer_tucker(jt.hooi(tensor, RANK), tensor, noise="iid", method=method)

    batch = jax.jit(jax.vmap(run_inference))(np.stack([TENSOR, TENSOR * np.nan]))
    radii = jax.vmap(lambda inference: inference.subspace(0).radius())(batch)
    np.testing.assert_allclose(
        radii, [run_inference(TENSOR).subspace(0).radius(), np.inf], rtol=1e-4
    )
    assert "not finite" in jax.tree.map(lambda leaf: leaf[1], batch.checks).reasons()[0]
    assert "1 of 2 passed" in repr(batch)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        batch.subspace(0).contains(TRUTH[0])


def test_summary_reports_radius_and_angle():
    inference = jt.infer_tucker(jt.hooi(TENSOR, RANK), noise="iid")
    table = inference.summary(0.9).to_frame()
    np.testing.assert_allclose(table["radius"], [r.radius(0.9) for r in inference.regions])
    np.testing.assert_allclose(np.sin(np.radians(table["max_angle_degrees"])) ** 2, table["radius"])
    assert f"sigma = {inference.sigma:.4g}" in str(inference.summary())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: jt.infer_tucker(fit, TENSOR), TypeError, "needs a noise model"),
        (lambda fit: jt.infer_tucker(fit, noise="white"), ValueError, "noise must be 'iid'"),
        (lambda fit: jt.infer_tucker(fit, noise="iid", method="x"), ValueError, "method must"),
        (lambda fit: jt.infer_tucker(fit.model, noise="iid"), TypeError, "needs its data"),
        (lambda fit: jt.infer_tucker(TENSOR, fit, noise="iid"), TypeError, "Tucker model"),
        (lambda fit: jt.infer_tucker(fit, TENSOR.T, noise="iid"), ValueError, "the fit has"),
        (lambda fit: jt.infer_tucker(fit, noise="iid", sigma=0), ValueError, "sigma must"),
        (lambda fit: jt.infer_tucker(fit, noise="iid").subspace(3), ValueError, "0 to 2"),
        (lambda fit: jt.infer_tucker(fit, noise="iid", singular_values=[]), ValueError, "only to"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(jt.hooi(TENSOR, RANK))
