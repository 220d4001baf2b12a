import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from pmdecide.stats.mcse import effective_size, mean_error, split_rhat

AXES = {"chain_axis": 0, "draw_axis": 1}


def autoregressive(rng, shape, rho):
    """Stationary chains of unit variance, along the second axis."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1.0], [1.0, -rho], noise, axis=1)


@pytest.mark.parametrize("shape", [(4, 500), (1, 301), (2, 41)])
@pytest.mark.parametrize("rho", [-0.5, 0.0, 0.6, 0.97])
def test_agrees_with_arviz(shape, rho):
    values = autoregressive(np.random.default_rng(0), (*shape, 4, 5), rho)
    expected = array_stats.ess(values, method="mean", **AXES)
    # ArviZ may count one negative lag when a short chain runs out; we never do.
    np.testing.assert_allclose(
        effective_size(values), expected, rtol=1e-9 if shape[1] > 50 else 0.1
    )
    np.testing.assert_allclose(
        mean_error(values), values.std(axis=(0, 1), ddof=1) / np.sqrt(effective_size(values))
    )


@pytest.mark.parametrize("shape", [(256, 16), (1000, 1), (64, 4)])
def test_many_short_chains_have_the_right_error(shape):
    values = autoregressive(np.random.default_rng(1), (*shape, 400), 0.95)
    actual = values.mean(axis=(0, 1)).std()
    assert mean_error(values).mean() == pytest.approx(actual, rel=0.12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_units_do_not_matter(scale):
    values = autoregressive(np.random.default_rng(2), (4, 200), 0.5)
    assert mean_error(values * scale) / scale == pytest.approx(mean_error(values))


def test_a_constant_has_no_error():
    values = np.full((4, 100), 0.1)
    assert (mean_error(values), effective_size(values), split_rhat(values)) == (0, 400, 1)


def test_one_drifting_chain_has_a_high_rhat():
    assert split_rhat(np.linspace(0, 1, 200)[None]) > 1.5
