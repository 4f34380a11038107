"""The study that the resume tests run, both in the test process and in subprocesses."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxtensor as jt

DESIGN = [{"shift": 0.0}, {"shift": 1.5}]

WEIGHTS = np.linspace(1, 2, 500, dtype=np.float32)


def replicate(key, shift, scale=2.0, rare=0.9999, weights=WEIGHTS):
    words = jax.random.key_data(key)
    draw = words[0] / 2.0**32
    value = scale * draw * jnp.mean(weights) + shift
    return {"key": words, "value": value, "rare": draw > rare, "high": draw > 0.95}


def run_study(output_directory, function=replicate, design=DESIGN, **options):
    return jt.simulate(
        function, design, out=output_directory, **{"n_replicates": 600, "seed": 4} | options
    )
