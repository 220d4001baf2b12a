"""A change of scale or origin, in an action or a loss, changes neither answer nor error."""

from dataclasses import astuple, dataclass

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from tests.decisions.common import SAMPLES, dataset

UNITS = {"k": [0, 1, 2]}
DRAWS = dataset(UNITS, x=np.random.default_rng(0).normal(1, 0.1, (4, 250, 3)))
MEAN, ERROR = DRAWS["x"].mean(SAMPLES), 0.1 / np.sqrt(1000)
EVEN, MIXED = xr.DataArray(np.ones(3), UNITS), xr.DataArray([1e-5, 1, 1e5], UNITS)


@dataclass
class Frame:
    """One problem in other units, whose plain form is to estimate a mean."""

    size: xr.DataArray
    weight: xr.DataArray
    constant: float = 0.0
    origin: float = 0.0

    def plain(self, action):
        return (action - self.origin) / self.size

    def loss(self, draws, action):
        return self.weight * (draws["x"] - self.plain(action)) ** 2 + self.constant

    def check(self, found, best=MEAN, error=ERROR):
        np.testing.assert_allclose(self.plain(found.action), best, atol=ERROR / 2)
        np.testing.assert_allclose(found.action_mcse / self.size, error, rtol=0.35)


FRAMES = {
    "mixed actions": Frame(MIXED, EVEN),
    "mixed losses": Frame(EVEN, MIXED),
    "both mixed": Frame(MIXED, MIXED**2),
    "constant": Frame(EVEN, EVEN, constant=1e8),
    "small beside a constant": Frame(1e-6 * EVEN, EVEN, constant=1e8),
    "small": Frame(1e-6 * EVEN, EVEN),
    "narrow": Frame(1e-4 * EVEN, EVEN, origin=1),
    "offset": Frame(EVEN, EVEN, origin=1e9),
    "offset and constant": Frame(EVEN, EVEN, constant=1e6, origin=1e9),
}

pytestmark = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
generous = pytest.mark.parametrize("upper", [None, 1e12])


@generous
@pytest.mark.parametrize("has_total", [False, True])
def test_lines(frame, upper, has_total):
    total = float((frame.origin + 3 * frame.size).sum()) if has_total else None
    actions = dec.Continuous(frame.origin, upper, max_total=total)
    frame.check(dec.decide(DRAWS, frame.loss, actions, per="k"))


@generous
def test_a_constraint_for_each_unit(frame, upper):
    cap = dec.expected(lambda d, a: frame.plain(a) - d["x"], at_most=-0.2 * EVEN)
    actions = dec.Continuous(frame.origin, upper)
    frame.check(dec.decide(DRAWS, frame.loss, actions, per="k", subject_to=cap), MEAN - 0.2)


def test_a_constraint_that_all_share_and_none_feels(frame):
    cap = dec.expected(lambda d, a: frame.plain(a) + 0 * d["x"], at_most=6)
    actions = dec.Continuous(frame.origin, 1e12)
    frame.check(dec.decide(DRAWS, frame.loss, actions, per="k", subject_to=cap))


@generous
def test_a_total_that_binds(frame, upper):
    """The first unit's frame serves for all, since a total adds their actions."""
    even = Frame(frame.size[0].item() * EVEN, frame.weight[0].item() * EVEN, *astuple(frame)[2:])
    total = float((even.origin + 0.9 * even.size).sum())
    found = dec.decide(DRAWS, even.loss, dec.Continuous(even.origin, upper, total=total), per="k")
    even.check(found, MEAN - MEAN.mean() + 0.9, ERROR * np.sqrt(2 / 3))


@pytest.mark.parametrize(
    ("power", "bounds"), [(0, "open"), (0, "generous"), (1, "open"), (0.5, "one")]
)
def test_a_vector(frame, bounds, power):
    """The components interact, unless `power` is 0, but the means remain their optimum."""
    even = Frame(frame.size, frame.weight[0].item() * EVEN, *astuple(frame)[2:])

    def loss(draws, action):
        miss = (draws["x"] - even.plain(action)).sum("k", skipna=False)
        joint = float(even.weight[0]) * (1 + miss**2) ** power if power else 0
        return even.loss(draws, action).sum("k", skipna=False) + joint

    ends = {"open": (None, None), "one": (even.origin, None), "generous": (even.origin, 1e12)}
    found = dec.decide(DRAWS, loss, dec.Continuous(*ends[bounds], coords=UNITS))
    # Errors from 12 sections are widened by Student's t.
    even.check(found, error=ERROR * stats.t.ppf(0.975, 11) / 1.96)


def test_a_list(frame):
    def loss(draws, step):
        return frame.loss(draws, frame.origin + step * frame.size)

    found = dec.decide(DRAWS, loss, [0.9, 1, 1.1], per="k").table
    plain = dec.decide(DRAWS, lambda d, a: (d["x"] - a) ** 2, [0.9, 1, 1.1], per="k").table
    for column in ("regret", "regret_mcse", "mcse"):
        np.testing.assert_allclose(found[column] / frame.weight, plain[column], rtol=1e-3)


def test_a_flip_and_the_value_of_information(frame):
    weight, draws = float(frame.weight[0]), DRAWS.isel(k=0, drop=True)

    def loss(draws, go, cost=1.0):
        return weight * go * (cost - draws["x"]) + frame.constant

    decision = dec.decide(draws, loss, [0, 1])
    flip = decision.sweep(cost=[0.5, 1.5]).flips.iloc[0]
    assert flip["value"] == pytest.approx(float(MEAN[0]), abs=ERROR / 10)
    assert flip["mcse"] == pytest.approx(ERROR, rel=0.2)
    gains = draws["x"].values - 1
    worth = gains.clip(min=0).mean() - max(gains.mean(), 0)
    found = dec.value_of_information(decision)
    assert found.value / weight == pytest.approx(worth, abs=ERROR / 10)
    assert ERROR / 3 < found.mcse / weight < ERROR
