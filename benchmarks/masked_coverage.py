"""Coverage of 95% Tucker statements with missing entries: python -m benchmarks.masked_coverage"""

import argparse
import dataclasses
import math

import jax
import jax.numpy as jnp
import pandas as pd

import jaxtensor as jt
from jaxtensor.inference.tucker.result import TuckerInference

# The limits of the mask's checks were chosen on another shape.
GRID = [
    ((18, 14, 11), (3, 2, 3)),
    ((45, 32), (2, 2)),
    ((50, 9, 8), (1, 1, 1)),
    ((9, 8, 7, 6), (2, 2, 1, 2)),
]
MASKS = ("uniform", "fibres", "block", "uneven", "disconnected", "sparse slice")
MISSING_SHARES = (0.1, 0.3, 0.5)
# Signal strengths, in units of the sum of the dimensions' roots over the observed share's root.
LEVELS = (2.0, 5.0)
STATEMENTS = ["regions", "joint", "observed", "unobserved", "loadings", "values", "functional"]
STATEMENTS += ["control regions", "control unobserved"]


def draw_mask(key: jax.Array, shape: tuple, kind: jax.Array, missing: jax.Array) -> jax.Array:
    """Return the mask `MASKS[kind]`. The first four lack about the share `missing`."""
    uniform = jax.random.uniform(key, shape)
    grid = jnp.meshgrid(*((jnp.arange(size) + 0.5) / size for size in shape), indexing="ij")
    first, second = grid[:2]
    # A matrix cannot lack a whole fibre, so it lacks half fibres.
    fibres = uniform[:1] if len(shape) > 2 else jnp.where(first < 0.5, uniform[:1], uniform[-1:])
    masks = [
        uniform > missing,
        jnp.broadcast_to(fibres > missing, shape),
        jnp.maximum(first, second) > jnp.sqrt(missing),
        uniform > missing * (0.4 + 1.2 * first),
        jnp.all(jnp.stack([(axis < 0.5) == (first < 0.5) for axis in grid]), axis=0),
        uniform > jnp.where(first < 1 / shape[0], 1 - 4 * shape[0] / math.prod(shape), missing),
    ]
    return jnp.stack(masks)[kind]


def measure_coverage(
    inference: TuckerInference, truth: jt.Tucker, mask: jax.Array, weights: jax.Array
) -> dict[str, jax.Array]:
    """Return the fraction of each kind of statement that covers."""
    modes, signal = range(mask.ndim), truth.to_tensor()
    entries = inference.entries().contains(signal)
    aligned, values = jt.align(truth, inference.model).factors, truth.singular_values()
    covers = {
        "regions": [inference.subspace(j).contains(truth.factors[j]) for j in modes],
        "joint": [inference.subspaces().contains(truth)],
        "loadings": [inference.loadings(j).contains(aligned[j]) for j in modes],
        "values": [inference.singular_values(j).contains(values[j]) for j in modes],
        "functional": [inference.functional(weights).contains(jnp.sum(weights * signal))],
    }
    shares = {name: jnp.hstack([c.ravel() for c in parts]).mean() for name, parts in covers.items()}
    return shares | {"observed": entries.mean(where=mask), "unobserved": entries.mean(where=~mask)}


def replicate(
    key: jax.Array, shape: tuple, rank: tuple, kind: float, missing: float, level: float
) -> dict[str, jax.Array]:
    """Return the coverage of one fit, and that of a control which ignores the mask's pattern."""
    truth_key, noise_key, mask_key = jax.random.split(key, 3)
    mask = draw_mask(mask_key, shape, jnp.asarray(kind, int), missing)
    share = mask.mean()
    strength = level * sum(map(math.sqrt, shape)) / jnp.sqrt(share)
    truth = jt.random.tucker(truth_key, shape, rank, strength)
    tensor = jt.random.observe(noise_key, truth)
    fit = jt.hooi(tensor, rank, mask=mask)
    inference = jt.infer_tucker(fit, tensor, noise="iid")
    # The functional is the total of the missing entries.
    outputs = measure_coverage(inference, truth, mask, 1.0 - mask)

    unmasked = dataclasses.replace(fit, mask=None, regularized=None)
    control = jt.infer_tucker(
        unmasked, noise="iid", check_residual=False, sigma=inference.sigma / jnp.sqrt(share)
    )
    control_outputs = measure_coverage(control, truth, mask, 1.0 - mask)
    outputs |= {f"control {name}": control_outputs[name] for name in ("regions", "unobserved")}
    checks = inference.checks
    rejected = jnp.stack([test.rejected for test in checks.tests.values()]).any()
    return outputs | {"claim": checks.passed, "rejected": rejected}


def print_coverage(frame: pd.DataFrame, keys: list[str]) -> None:
    """Print each group's percentages of claims and rejections, and its coverage among claims."""
    groups = frame.groupby(keys, sort=False)
    rates = groups[["claim", "rejected"]].mean()
    coverage = frame[frame["claim"]].groupby(keys)[STATEMENTS].mean()
    table = rates.join(coverage).astype(float)
    table.loc[groups["claim"].sum() < 50, STATEMENTS] = math.nan
    print((100 * table).to_string(float_format="{:.1f}".format), end="\n\n", flush=True)


def main() -> None:
    """Print the coverage by shape and mask, and then by mask and missing share over all shapes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=120)
    n_replicates, frames = parser.parse_args().replicates, []
    for seed, (shape, rank) in enumerate(GRID):
        design = [
            {"shape": shape, "rank": rank, "kind": float(kind), "missing": missing, "level": level}
            for kind in range(len(MASKS))
            for missing in (MISSING_SHARES if kind < 4 else MISSING_SHARES[:1])
            for level in LEVELS
        ]
        frame = jt.simulate(replicate, design, n_replicates=n_replicates, seed=seed).to_frame()
        masks = [MASKS[int(kind)] for kind in frame["kind"]]
        frames.append(frame.assign(model=f"{shape} {rank}", mask=masks))
        print_coverage(frames[-1], ["model", "mask"])
    print_coverage(pd.concat(frames), ["mask", "missing"])


if __name__ == "__main__":
    main()
