"""Centring and scaling, with masks and labels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import jaxtensor as jt

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(9, 6, 5)) * RNG.uniform(1, 30, (1, 6, 1)) + RNG.normal(0, 50, (1, 6, 5))
MASK = RNG.random(DATA.shape) < 0.75
INCOMPLETE = np.where(MASK, DATA, np.nan)
LABELLED = xr.DataArray(
    INCOMPLETE, {"subject": range(9), "gene": list("abcdef"), "time": np.arange(5.0)}
)


@given(
    roles=st.lists(st.sampled_from(["center", "scale", None]), min_size=3, max_size=3).filter(any),
    exponent=st.sampled_from([-200, 0, 200]),
    has_mask=st.booleans(),
)
def test_fibres_are_centred_slices_are_scaled_and_the_inverse_restores(roles, exponent, has_mask):
    center, scale = ([m for m in range(3) if roles[m] == role] for role in ("center", "scale"))
    data, mask = (INCOMPLETE, MASK) if has_mask else (DATA, None)
    data = data * 10.0**exponent
    result, transform = jt.standardize(data, center=center, scale=scale, mask=mask)
    np.testing.assert_allclose(transform.invert(result), data, rtol=1e-9)
    result = result if scale else result / 10.0**exponent
    for mode in center:
        np.testing.assert_allclose(np.nanmean(result, mode), 0, atol=1e-9)
    for mode in scale:
        others = tuple(m for m in range(3) if m != mode)
        np.testing.assert_allclose(np.nanmean(result**2, others), 1, rtol=1e-9)


def test_values_match_the_definition():
    centred = INCOMPLETE - np.nanmean(INCOMPLETE, 0)
    expected = centred / np.sqrt(np.nanmean(centred**2, (0, 2), keepdims=True))
    result = jt.standardize(INCOMPLETE, center=0, scale=1, mask=MASK)[0]
    np.testing.assert_allclose(result, expected)
    masked = jt.standardize(np.ma.masked_invalid(INCOMPLETE), center=0, scale=1)[0]
    np.testing.assert_allclose(masked.filled(np.nan), expected)
    np.testing.assert_array_equal(masked.mask, ~MASK)


def test_large_offset_costs_no_digits_and_constant_slice_stays_zero():
    data = DATA + 1e9
    data[:, 2] = 0.1
    result = jt.standardize(data, center=0, scale=1)[0]
    expected = jt.standardize(DATA, center=0, scale=1)[0]
    np.testing.assert_allclose(np.delete(result, 2, 1), np.delete(expected, 2, 1), atol=1e-6)
    np.testing.assert_allclose(result[:, 2], 0, atol=1e-12)
    assert jt.standardize(DATA.astype(np.float32), center=0)[0].dtype == np.float32


def test_labels_are_kept_and_new_slices_are_aligned():
    result, transform = jt.standardize(
        LABELLED, center="subject", scale="gene", mask=LABELLED.notnull()
    )
    assert result.coords.equals(LABELLED.coords)

    def select_new(data):
        new = data.isel(subject=[3, 1], gene=[5, 0, 1, 2, 4, 3]).assign_coords(subject=[20, 21])
        return new.transpose("time", "gene", "subject")

    xr.testing.assert_allclose(transform.apply(select_new(LABELLED)), select_new(result))
    with pytest.raises(ValueError, match=r"'gene'.*missing labels"):
        transform.apply(LABELLED[:, 1:])


def test_model_is_inverted_to_a_labelled_array():
    transform = jt.standardize(LABELLED.copy(data=DATA), center="subject")[1]
    restored = transform.invert(jt.CP(np.ones(1), [np.ones((size, 1)) for size in DATA.shape]))
    expected = LABELLED.copy(data=np.broadcast_to(DATA.mean(0) + 1, DATA.shape))
    xr.testing.assert_allclose(restored, expected)


@pytest.mark.parametrize("modes", [(0, 1), ((0, 2), 1), (0, (1, 2))], ids=str)
def test_transformations_agree_with_the_host(modes, float64):
    def compute_loss(data, mask):
        result, transform = jt.standardize(data, center=modes[0], scale=modes[1], mask=mask)
        return ((np.arange(5) * result**3).sum(where=mask) + transform.scales[0].sum()) / 100

    direction = np.random.default_rng(1).normal(size=DATA.shape)
    batch = jnp.stack([INCOMPLETE, 2 * INCOMPLETE]), jnp.stack([MASK, MASK])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_loss)))(
        jnp.nan_to_num(batch[0]), batch[1]
    )
    high, low = (compute_loss(INCOMPLETE + step * direction, MASK) for step in (1e-4, -1e-4))
    np.testing.assert_allclose(values[0], compute_loss(INCOMPLETE, MASK), rtol=1e-9)
    np.testing.assert_allclose(np.sum(gradients[0] * direction), (high - low) / 2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {}, "give center, scale or both"),
        (LABELLED, {"center": "gene", "scale": 1}, "gene is in both center and scale"),
        (INCOMPLETE, {"center": 0}, "pass mask="),
        (DATA, {"center": "subject"}, "no mode is named 'subject'"),
        (DATA, {"center": True}, "take modes"),
        (DATA, {"center": 0, "mask": MASK[1:]}, "does not broadcast"),
    ],
)
def test_invalid_arguments_name_the_cause(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jt.standardize(data, **options)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_scale_of_a_slice_is_independent_of_the_others(convert):
    data = np.random.default_rng(1).normal(size=(3000, 2, 4)) * [0, 1e6, 1e-18, 0] + [0.1, 0, 0, 0]
    result, transform = jt.standardize(convert(data), center=0, scale=2)
    scales = np.ravel(transform.scales[0])
    assert scales[[0, 3]].tolist() == [1, 1]
    np.testing.assert_allclose(scales[1:3], [1e6, 1e-18], rtol=0.05)
    np.testing.assert_allclose(result[..., 0], 0, atol=1e-7)
