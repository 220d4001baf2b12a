"""Climbing, and the cells about modes."""

import numpy as np
import pytest
from scipy import optimize

from pmdecide.inference.climbing import climb
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.modes import Mode
from pmdecide.inference.strata import Cells, _are_apart


class Rosenbrock:
    def value_and_gradient(self, points):
        return -optimize.rosen(points.T), -optimize.rosen_der(points.T).T


@pytest.mark.parametrize("height", [np.inf, -0.5])
def test_climbs_follow_a_curved_ridge_to_its_summit_or_to_the_height(height):
    rng = np.random.default_rng(0)
    ends = climb(Rosenbrock(), rng.normal(0, 2, (50, 2)), rng.normal(0, 0.1, (99, 2)), height)
    heights = -optimize.rosen(ends.T)
    assert np.quantile(heights, 0.1) > min(height, -0.02)
    assert (np.median(heights) > -0.02) == (height == np.inf)


def test_a_small_mode_keeps_its_own_cell_beside_a_large_one():
    rng, log_masses = np.random.default_rng(0), np.log([1, 3e-4])
    draws = [rng.normal(centre, 1, (500, 1)) for centre in (0, 9)]
    cells = Cells.about([Mode(x, Proposal(1, (), ""), 0, 0) for x in draws], log_masses)
    assert (cells.of(draws[0]) == 0).all()
    assert (cells.of(draws[1]) == 1).mean() >= 0.99


def test_an_excursion_into_a_heavy_tail_is_no_second_mode():
    rng = np.random.default_rng(0)
    draws = np.abs(rng.standard_cauchy((4, 1000, 1)))
    way_out = np.linspace(0, 8, 100)
    draws[1, 300:500, 0] = np.exp(np.r_[way_out, way_out[::-1]] + rng.normal(0, 0.2, 200))
    assert not _are_apart(draws)


@pytest.mark.parametrize("distance", [12, 1e3, 1e9])
@pytest.mark.parametrize("moved", [np.s_[0], np.s_[:2], np.s_[:, :100]])
def test_draws_in_two_modes_are_apart(distance, moved):
    draws = np.random.default_rng(0).normal(size=(4, 1000, 2))
    assert not _are_apart(draws)
    draws[..., 1][moved] += distance
    assert _are_apart(draws)
