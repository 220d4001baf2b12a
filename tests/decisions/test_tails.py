import numpy as np
import pytest
from scipy import optimize

import pmdecide as dec
from tests.decisions.common import SHAPE, WAYS, assert_within_error, dataset
from tests.decisions.tails import WITH_MEAN, WITHOUT_MEAN, verdicts

ORDINARY = ["t(3)", "Pareto(3)", "Lognormal(1)", "Squared loss, normal", "Squared loss, gamma(2)"]


def cauchy(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_cauchy(shape)


@pytest.mark.parametrize(("loss", "actions"), WAYS)
def test_an_expectation_that_does_not_exist_is_refused(loss, actions):
    with pytest.raises(dec.LossError, match="does not exist"):
        dec.decide(dataset(x=cauchy(0, (4, 250))), loss, actions)


@pytest.mark.parametrize(
    ("loss", "actions"),
    [
        (lambda d, a: a * d["x"], [0, 1]),
        (lambda d, a: 1e9 + a * np.round(d["x"]), [0, 1]),
        (lambda d, a: abs(d["x"] - a), dec.Continuous(-9, 9)),
        (dec.losses.absolute("x"), None),
        (dec.losses.pinball("x", 0.9), None),
    ],
)
def test_a_mean_that_only_just_fails_to_exist_is_refused(loss, actions):
    for seed in range(5):
        with pytest.raises(dec.LossError, match="does not exist"):
            dec.decide(dataset(x=cauchy(seed)), loss, actions)


def test_the_worst_share_needs_a_mean_only_on_its_own_side():
    for seed in range(5):
        draws, careful = dataset(x=abs(cauchy(seed))), dec.cvar(0.99)
        with pytest.raises(dec.LossError, match="does not exist"):
            dec.decide(draws, lambda d, a: a + d["x"], [0, 1], criterion=careful)
        assert dec.decide(draws, lambda d, a: a - d["x"], [0, 1], criterion=careful).action == 0


def test_many_units_without_a_mean_are_refused():
    draws = dataset({"unit": range(200)}, x=cauchy(0, (4, 250, 200)))
    with pytest.raises(dec.LossError, match="does not exist"):
        dec.decide(draws, dec.losses.absolute("x"))


def test_the_worst_of_many_skewed_units_is_not_refused():
    draws = dataset({"unit": range(200)}, x=np.random.default_rng(0).gamma(2, 1, (4, 250, 200)))
    assert dec.decide(draws, dec.losses.squared("x")).action.mean() == pytest.approx(2, abs=0.02)


def test_a_cubic_loss_of_an_exponential_is_answered():
    best = optimize.brentq(lambda a: a**2 - 2 * a + 2 - 4 * np.exp(-a), 0, 9)  # Of its slope.
    for seed in range(10):
        draws = dataset(x=np.random.default_rng(seed).exponential(1, SHAPE))
        found = dec.decide(draws, dec.losses.power("x", 3))
        assert_within_error(found.action, found.action_mcse, best, cap=0.2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_very_skewed_lognormal_is_answered(sign):
    for seed in range(10):
        draws = dataset(x=np.random.default_rng(seed).lognormal(0, 2, SHAPE))
        found = dec.decide(draws, lambda d, a: sign * d["x"] + a, [100, 101])
        assert_within_error(found.expected_loss, found.mcse, 100 + sign * np.exp(2), cap=12)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=SHAPE) + 1e6 * (rng.random(SHAPE) < 0.01),
        lambda rng: rng.exponential(1e6, SHAPE) * (rng.random(SHAPE) < 0.03) + rng.random(SHAPE),
        lambda rng: rng.exponential(1e6, SHAPE) * (rng.random(SHAPE) < 0.01),
        lambda rng: rng.poisson(0.01, SHAPE),
        lambda rng: rng.negative_binomial(0.5, 0.02, SHAPE),
    ],
)
def test_rare_events_and_counts_are_not_refused(draw):
    for seed in range(10):
        draws = dataset(x=draw(np.random.default_rng(seed)))
        assert dec.decide(draws, lambda d, a: d["x"] + a, [0, 1]).action == 0


SLOW = [
    pytest.param(*case, 300, marks=pytest.mark.slow)
    for case in [(4000, 0), (4000, 0.9), (16_000, 0.9)]
]


@pytest.mark.parametrize(("draws", "rho", "runs"), [(4000, 0.5, 40), *SLOW])
@pytest.mark.parametrize("name", WITHOUT_MEAN)
def test_no_mean_is_practically_never_vouched_for(name, draws, rho, runs):
    refused, flagged, _ = verdicts(WITHOUT_MEAN[name], draws, rho, runs)
    assert refused >= 0.93
    assert refused + flagged >= 0.99


@pytest.mark.parametrize(("draws", "rho", "runs"), [(4000, 0.5, 40), *SLOW])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_losses_are_answered_within_their_errors(name, draws, rho, runs):
    loss, truth = WITH_MEAN[name]
    refused, _, misses = verdicts(loss, draws, rho, runs, truth)
    assert refused <= 0.02
    assert np.mean(misses > 4) <= 0.01
    assert np.mean(misses > 2) <= 0.05 + 3 * np.sqrt(0.05 / runs)


@pytest.mark.parametrize("seed", range(3))
def test_linex_without_an_exponential_moment_is_refused(seed):
    draws = dataset(x=np.random.default_rng(seed).lognormal(3, 0.8, SHAPE))
    with pytest.raises(dec.LossError, match="does not exist"):
        dec.decide(draws, dec.losses.linex("x", -0.1))


def test_a_loss_that_turns_on_one_draw_fails_the_check():
    x = np.random.default_rng(0).normal(size=SHAPE)
    x[0, 0] = 1000
    found = dec.decide(dataset(x=x), lambda d, a: a * d["x"], [0, 1])
    (check,) = [check for check in found.checks if not check.passed]
    assert "turns on a single draw" in check.detail


@pytest.mark.parametrize("seed", range(5))
def test_counts_do_not_pass_for_a_heavy_tail(seed):
    draws = dataset(x=np.random.default_rng(seed).poisson(70, SHAPE))
    assert all(check.passed for check in dec.decide(draws, dec.losses.pinball("x", 0.95)).checks)
