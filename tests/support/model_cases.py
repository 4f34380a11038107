"""Random Tucker and CP models with noisy observations."""

import numpy as np

import jaxtensor as jt


def sample_model_and_data(model_type, shape, rank=2):
    rng = np.random.default_rng(0)
    core_or_weights = rng.normal(size=(rank,) * (len(shape) if model_type is jt.Tucker else 1))
    model = model_type(core_or_weights, [rng.normal(size=(size, rank)) for size in shape])
    return model, np.asarray(model.to_tensor()) + rng.normal(size=shape)
