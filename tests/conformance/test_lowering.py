"""The operations to which the public functions lower for CUDA and TPU, checked on a CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxtensor as jt
from benchmarks import workloads
from benchmarks.features import FEATURES

pytestmark = pytest.mark.integration

# Beyond the sizes at which JAX's GPU routines for QR and the SVD loop over a batch on the host.
CASE = workloads.Input((150, 40, 45), 3, (700, 150, 40))
SMALL_CASE = workloads.INPUTS["small"]
MAX_BATCHED_SVD = 32
WITH_APPROXIMATE_START = {
    "hooi",
    "power_iteration",
    "orthogonal_cp",
    "fit_cp",
    "symmetric_cp",
    "infer_tucker-whitened",
    "detect_spikes",
}
IN_FLOAT64 = {"select_rank", "infer_spikes", "predict"}
KEYS = jax.random.split(jax.random.key(0), 2)


def is_start_gram_matrix(line):
    """Whether a line computes a Gram matrix at TF32, which only initialisation may do."""
    return bool(re.search(r"dot_general (%\w+), \1,.*precision = \[HIGH, HIGH\]", line))


def find_violations(function, *batch, platforms=("cuda", "tpu")):
    traced, violations = jax.jit(jax.vmap(function)).trace(*batch), set()
    for line in traced.lower(lowering_platforms=platforms).as_text().splitlines():
        if "stablehlo.dot_general" in line and "precision = [HIGHEST, HIGHEST]" not in line:
            violations.add("TF32 start" if is_start_gram_matrix(line) else "unpinned product")
        violations.update(re.findall("geqrf|geev|callback|optimization_barrier", line))
        if "gesvd" in line:
            sides = re.search(r"\(tensor<(?:\d+x)*(\d+)x(\d+)xf\d+>", line).groups()
            violations.update({"large SVD"} if max(map(int, sides)) > MAX_BATCHED_SVD else ())
    return violations


@pytest.mark.parametrize("name", FEATURES)
def test_features_lower_without_barriers_or_host_calls(name):
    feature = FEATURES[name]
    batch = jax.eval_shape(jax.vmap(lambda key: feature.arguments(key, CASE)), KEYS)
    allowed = {"TF32 start"} if name in WITH_APPROXIMATE_START else set()
    platforms = ("cuda",) if name in IN_FLOAT64 else ("cuda", "tpu")
    call = functools.partial(feature.call, CASE.rank)
    assert find_violations(call, *batch, platforms=platforms) == allowed


def test_samplers_lower_without_barriers_or_host_calls():
    def draw(key):
        truth = jt.random.orthogonal_cp(key, CASE.shape, CASE.weights)
        non_gaussian = jt.random.observe(key, truth, df=5, autocorrelation=(0.5, 0, 0))
        return non_gaussian, workloads.symmetric(key, CASE), workloads.samples(key, CASE)

    assert find_violations(draw, KEYS) == set()


def test_other_solvers_and_gradients_lower_without_barriers_or_host_calls():
    def fit(key):
        (X, y), (tensor,) = workloads.samples(key, CASE), workloads.symmetric(key, CASE)
        gradient_fit = jt.tucker_regression(X, y, 3, solver="gradient")
        inference = jt.infer_regression(gradient_fit, X, y, noise="heteroskedastic")
        return (
            inference.predict(X),
            jt.cross_validate_regression(X[:20], y[:20], [1], [1.0, 2.0], key=key),
            jt.standardize(X, center=0, scale=(1, 2)),
            jt.symmetric_cp(tensor, 3, solver="fixed-point"),
            jax.grad(lambda t: jt.hooi(t, 3, update="parallel").model.core.sum())(tensor),
        )

    assert find_violations(fit, KEYS) <= {"TF32 start"}


def test_constrained_cp_and_its_gradient_lower_without_barriers_or_host_calls():
    def call_all(key):
        truth = jt.random.cp(key, CASE.shape, 3, 1.0, congruence=0.5, nonnegative=True)
        tensor = truth.to_tensor()
        fit = jt.fit_cp(tensor, 3, nonnegative=[0], mask=tensor > 0, key=key)
        return (
            jax.grad(lambda t: jt.fit_cp(t, 3, nonnegative=True, init=truth).model.weights[0])(
                tensor
            ),
            jt.core_consistency(fit, tensor),
            jt.factor_match_score(fit, truth),
            jt.score_slices(fit, tensor, 0),
        )

    assert find_violations(call_all, KEYS) <= {"TF32 start"}


def test_remaining_public_functions_lower_without_barriers_or_host_calls():
    def call_all(key):
        (tensor,) = workloads.tucker(key, SMALL_CASE)
        (symmetric,), (X, y) = (
            workloads.symmetric(key, SMALL_CASE),
            workloads.samples(key, SMALL_CASE),
        )
        fit, spikes = jt.hooi(tensor, 2), jt.symmetric_cp(symmetric, 2)
        inference = jt.infer_tucker(fit, noise="iid", method="bootstrap", key=key, n_draws=20)
        slices = jt.IndependentSlices(0)
        return (
            inference.subspaces().contains(fit.model),
            inference.loadings(0),
            inference.singular_values(0),
            inference.functional(tensor),
            jt.infer_cp(
                jt.orthogonal_cp(tensor, 2), tensor, noise=slices, method="bootstrap", key=key
            ).weights,
            jt.infer_regression(jt.tucker_regression(X, y, 2), X, y, noise="iid").entries(),
            jt.random.observe(key, spikes.model, symmetric=True, packed=True),
            jt.spiked.flat(symmetric, spikes),
            jt.spiked.flat_spectrum(symmetric, spikes),
        )

    assert find_violations(call_all, KEYS) <= {"TF32 start"}


def test_spiked_theory_lowers_without_barriers_or_host_calls():
    def call_all(weights):
        overlaps = jnp.eye(2)
        return (
            jt.spiked.correct(weights, overlaps, 3),
            jt.spiked.threshold(weights, 0.3, 3),
            jt.spiked.edge(weights, overlaps, 3),
            jt.spiked.limit_density(weights, weights, overlaps, 3),
        )

    assert find_violations(call_all, jnp.ones((2, 2)), platforms=("cuda",)) == set()


@pytest.mark.parametrize(
    "function",
    [
        lambda weights: jt.select_rank(jnp.outer(weights, weights)),
        lambda weights: jt.spiked.limit_density(weights, weights, jnp.eye(2), 3),
        jax.grad(lambda weights: jt.spiked.predict(weights, jnp.eye(2), 3).weights[0]),
    ],
    ids=["float64", "complex128", "gradient"],
)
def test_float64_computations_raise_on_tpu(function):
    with pytest.raises(ValueError, match=r"platform 'tpu'.*default_device"):
        find_violations(function, jnp.ones((2, 2)), platforms=("tpu",))


def test_eager_call_raises_on_tpu_unless_default_device_is_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    for function in jt.spiked.edge, jt.spiked.rank_two_solutions:
        with pytest.raises(ValueError, match="platform 'tpu'"):
            function([9.0, 8.0], jnp.eye(2), 3)
    with jax.default_device("cpu"):
        assert jt.spiked.edge([9.0, 8.0], jnp.eye(2), 3) > 0


def test_lowering_check_detects_violations():
    def call_slow_operations(matrix):
        matrix = jax.lax.optimization_barrier(matrix)
        return matrix @ matrix.T, jnp.linalg.qr(matrix), jnp.linalg.svdvals(matrix)

    def call_host(matrix):
        return jax.pure_callback(abs, matrix, matrix, vmap_method="sequential")

    batch, expected = jnp.ones((2, 150, 3)), {"unpinned product", "geqrf", "large SVD"}
    assert find_violations(call_slow_operations, batch) == expected | {"optimization_barrier"}
    # JAX lowers a callback only for the current platform, and raises for the others.
    assert find_violations(call_host, batch, platforms=None) == {"callback"}
