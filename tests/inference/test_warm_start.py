"""Integrals from rough draws or a neighbour's proposal: right, or declined."""

import numpy as np
import pytest
from scipy import stats

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.regions.flat_walls import flat_walled_integral
from pmdecide.inference.diagnostics import TailMass
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.integral import log_integral
from pmdecide.inference.warm_start import WarmStart
from tests.harness import assert_near
from tests.models.densities import Hierarchy, Known, MixedLogGammas, Students, TwoModes

LIMITS = {"target_mcse": 0.007, "max_evaluations": 10**6}


class Normal(Known):
    def __init__(self, size):
        self.blocks = np.zeros(size, int)
        self.law = stats.multivariate_normal(np.zeros(size), 0.5 + 0.5 * np.eye(size))

    def value_and_gradient(self, points):
        return np.atleast_1d(self.law.logpdf(points)), -np.linalg.solve(self.law.cov, points.T).T


def assert_right(found, exact):
    assert_near(found.log_value, found.mcse, exact, cap=0.007)


def warm_integral(target, start, rng, resample=False, **known):
    warm = WarmStart(start, **known)
    return log_integral(target, warm_start=warm, rng=rng, resample=resample, **LIMITS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "target", [MixedLogGammas(3, 0.7), Students(2, 3), Students(2, 8), Hierarchy(8, 2.0)]
)
def test_starts_that_show_nothing_of_the_tails(target, seed):
    rng = np.random.default_rng(seed)
    start = rng.normal(0.7, 0.6, (1000, len(target.blocks)))
    found = warm_integral(target, start, rng)
    assert_right(found, target.log_integral)
    ours, exact = found.points[:, ::4, 0].ravel(), target.draw(rng, 20_000)[:, 0]
    assert stats.ks_2samp(ours, exact).statistic < 0.07


@pytest.mark.parametrize("size", [5, 100])
def test_a_neighbours_proposal_is_corrected_with_no_new_fit(size):
    rng, before, after = np.random.default_rng(0), *(MixedLogGammas(size, a) for a in (2e3, 2.2e3))
    start = before.draw(rng, 1000)
    proposal = warm_integral(before, start, rng).proposal
    found = warm_integral(after, start, rng, proposal=proposal, refits=0)
    assert_right(found, after.log_integral)


def test_a_second_peak_among_the_witnesses_is_never_left_out():
    rng, target = np.random.default_rng(0), TwoModes(6, 30.0)
    start = rng.normal(size=(1000, 6))
    assert warm_integral(target, start, rng).log_value < target.log_integral - 1
    with pytest.raises(ConvergenceError, match="miss a peak"):
        warm_integral(target, start, rng, witnesses=target.draw(rng, 100))


def test_a_warm_start_that_fails_gives_way_to_sampling():
    rng, target = np.random.default_rng(0), Hierarchy(8, 0.5)
    with pytest.raises(ConvergenceError, match="too few distinct points"):
        warm_integral(target, np.ones((1, 9)), rng)
    found = warm_integral(target, np.ones((1, 9)), rng, resample=True)
    assert_right(found, target.log_integral)
    assert not found.resampled


@pytest.mark.parametrize("size", [1, 3])
def test_the_mass_in_tails_that_a_proposal_misses(size):
    rng, target, plain = np.random.default_rng(0), Students(size, 3), Proposal(size, (), "")
    draws = target.draw(rng, 200_000)
    exact = np.mean(target.log_density(draws) - plain.log_density(draws) > 2.5)
    masses = [TailMass.probed(target, plain, 0.0, np.arange(1), 1024, rng).mass for _ in range(30)]
    assert abs(np.mean(masses) - exact) <= 4 * stats.sem(masses) <= 0.25 * exact


def walled(target, inside, walls):
    rng = np.random.default_rng(0)
    draws = target.law.rvs(2000, rng)
    cloud = 6 * target.law.rvs(200_000, rng)
    found = cloud[inside(cloud)][:200]
    return flat_walled_integral(target, inside, found, np.array(walls), draws, rng, **LIMITS)


@pytest.mark.parametrize(
    ("normal", "low", "high"),
    [([1, 0, 0], 8, np.inf), ([0, -1, 0], 0.5, 0.51), ([1, -2, 0], 9, np.inf), ([1, 1, 3], -9, -8)],
)
def test_a_region_between_flat_walls(normal, low, high):
    def inside(points):
        return (low < points @ normal) & (points @ normal < high)

    target = Normal(3)
    found = walled(target, inside, np.flatnonzero(normal))
    spread = np.sqrt(normal @ target.law.cov @ normal)
    assert_right(found, np.log(stats.norm.sf(low / spread) - stats.norm.sf(high / spread)))
    assert inside(found.points).all()
    # The search for other modes asks this proposal what the integral accounts for.
    points, log_density = found.proposal.draw(np.random.default_rng(1), 4000)
    np.testing.assert_allclose(found.proposal.log_density(points), log_density, atol=1e-5)
    log_ratio = target.log_density(points) - log_density
    assert np.log(np.exp(log_ratio).mean()) == pytest.approx(found.log_value, abs=0.03)


def test_a_box():
    target = Normal(3)
    found = walled(target, lambda x: (x[:, 0] > 3) & (x[:, 1] > 3), [0, 1])
    (own, shared), (_, other) = target.law.cov[:2, :2]
    first = 3 + np.arange(0.0005, 6, 0.001)
    second = stats.norm.sf(3, shared / own * first, np.sqrt(other - shared**2 / own))
    assert_right(found, np.log(0.001 * stats.norm.pdf(first, 0, np.sqrt(own)) @ second))


@pytest.mark.parametrize(
    "inside",
    [
        lambda x: abs(x[:, 0]) > 5,
        lambda x: (x[:, 0] > 3) | (x[:, 1] > 3),
        lambda x: x[:, 0] > 4 + 0.001 * x[:, 1] ** 2,
        lambda x: (x[:, 0] > 4) & ~((x[:, 0] > 4.2) & (x[:, 0] < 4.3)),
    ],
)
def test_other_regions_are_declined(inside):
    assert walled(Normal(3), inside, [0, 1]) is None
