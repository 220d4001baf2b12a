"""What a decision reports is true of the action that it returns."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.decisions.solvers import lines
from pmdecide.optimize.allocation import knapsack
from pmdecide.stats.comparison import likelihood_score
from tests.decisions.calibration import KINDS
from tests.decisions.common import SAMPLES, SHAPE, dataset, normal, squared
from tests.decisions.random_problems import faults, random_case

CHANNELS = {"channel": list("abcde")}


@pytest.mark.parametrize("seed", range(60))
def test_random_problems_agree_with_brute_force(seed):
    """`python -m benchmarks.decisions brute_force` runs thousands."""
    assert not faults(random_case(seed))


def s_curves(d, a):
    half = xr.DataArray([40, 15, 30, 6, 90.0], CHANNELS)
    return d["top"] * a**3 / (a**3 + half**3)


def tops(seed, means=(300, 200, 260, 120, 500)):
    noise = np.random.default_rng(seed).lognormal(0, 0.2, (*SHAPE, len(means)))
    return dataset({"channel": list("abcde")[: len(means)]}, top=means * noise)


def test_a_budget_on_s_shaped_returns_reports_its_own_action():
    draws, actions = tops(0), dec.Continuous(0, None, total=100)
    found = dec.decide(draws, utility=s_curves, actions=actions, per="channel", baseline=20)
    own, even = (s_curves(draws, a).mean(SAMPLES) for a in (found.action, 20))
    xr.testing.assert_allclose(found.expected_utility, own)
    assert found.total.value == pytest.approx(530.8, abs=0.05)
    assert found.gain.value == pytest.approx((own - even).sum())
    assert found.action_mcse.max() < 0.15
    assert found.action[-1] == found.action_mcse[-1] == found.as_good[1, -1] == 0


@pytest.mark.parametrize("per", ["channel", None])
@pytest.mark.parametrize("total", [60, 80, 100])
def test_a_concave_budget_is_met_and_leaves_no_dust(total, per):
    def utility(d, a):
        returns = d["top"] * np.tanh(a / 40)
        return returns if per else returns.sum("channel")

    draws = tops(5, (90, 60, 80, 150))
    actions = dec.Continuous(0, None, coords={"channel": list("abcd")}, total=total)
    found = dec.decide(draws, utility=utility, actions=actions, per=per)
    assert found.action.sum() == pytest.approx(total, rel=1e-14)
    assert found.action[1] == 0 if total < 100 else found.action[1] > 5


def test_a_loss_that_grows_slowly_is_not_unbounded_under_a_total():
    actions = dec.Continuous(None, None, coords={"part": list("ab")}, total=9)
    draws = normal(sd=0.01, shape=(2, 100))
    found = dec.decide(draws, lambda d, a: np.log1p(squared(d, a)), actions, per="part")
    near = (9 - np.sqrt(77)) / 2  # Where a (9 - a) = 1.
    np.testing.assert_allclose(np.sort(found.action), [near, 9 - near], atol=0.01)


def test_two_open_sides_that_trade_without_end_are_unbounded():
    actions = dec.Continuous(None, None, coords={"part": list("ab")}, total=9)
    slope = xr.DataArray([1, 2], {"part": list("ab")})
    with pytest.raises(dec.ActionError, match="unbounded"):
        dec.decide(normal(shape=(2, 50)), lambda d, a: d["x"] + slope * a, actions, per="part")


def averse(d, a):
    return -np.exp(-a * d["x"])


@pytest.mark.parametrize("baseline", [10, 15, 20, 50])
def test_a_huge_error_on_a_ruinous_action_is_no_tie(baseline):
    """The expected utility is -exp(-0.05 a + 0.02 a^2), which is greatest at 1.25."""
    for seed in range(4):
        draws = normal(seed, 0.05, 0.2)
        found = dec.decide(draws, utility=averse, actions=dec.Continuous(0, 100), baseline=baseline)
        assert abs(found.action - 1.25) < 4 * found.action_mcse < 0.4
        assert 0.6 < found.as_good[0] < found.as_good[1] < 1.9
        assert not found.tied


@pytest.mark.parametrize(("ruin", "action"), [(8000, "gamble"), (1e12, "insure")])
def test_ruin_in_one_draw_is_a_tie_only_if_the_premium_is_of_its_size(ruin, action):
    draws = dataset(x=ruin * (np.arange(4000) == 1234).reshape(SHAPE))
    found = dec.decide(
        draws, lambda d, a: d["x"] if a == "gamble" else 1, ["insure", "gamble"], baseline="gamble"
    )
    assert found.action == action


def test_empirical_likelihood_agrees_with_the_t_score_of_normal_draws():
    gaps = np.random.default_rng(0).normal(0.05, 1, (*SHAPE, 20))
    scores = gaps.mean(axis=(0, 1)) * np.sqrt(4000)
    np.testing.assert_allclose(likelihood_score(gaps, np.ones(20)), scores, rtol=0.2)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_constant_loss_has_no_error_and_raises_no_alarm(weighted):
    draws = normal()
    for cost in np.linspace(10.1, 99.7, 20):
        found = dec.decide(
            draws,
            lambda d, a, cost=cost: cost + 0 * d["x"] if a == "insure" else 200 + 50 * d["x"],
            ["insure", "gamble"],
            weights=np.exp(draws["x"] / 3) if weighted else None,
        )
        assert all(check.passed for check in found.checks)
        assert found.mcse == 0


def test_a_baseline_that_is_kept_while_behind_has_a_negative_lead():
    noise = np.random.default_rng(0).normal(size=(4, 250, 2))
    draws = dataset({"unit": list("ab")}, x=noise - noise.mean(axis=(0, 1)) + [0.04, -0.04])
    found = dec.decide(
        draws, utility=lambda d, a: a * d["x"], actions=[0, 1], per="unit", baseline=0
    )
    np.testing.assert_allclose(found.summary()["lead"], [-0.04, 0.04])


def test_a_baseline_that_is_the_optimum_is_no_tie():
    found = dec.decide(normal(mean=-1), squared, dec.Continuous(0, 1), baseline=0)
    assert (found.action, found.tied, found.gain.value) == (0, False, 0)


def test_evaluate_repeats_a_headline_that_allows_for_selection():
    draws = dataset({"arm": range(50)}, x=np.random.default_rng(0).normal(size=(*SHAPE, 50)))
    found = dec.decide(draws, lambda d, a: d["x"].sel(arm=a), range(50))
    assert found.expected_loss > found.table["expected_loss"].min()
    assert found.evaluate(found.action).expected_loss == found.expected_loss


def test_two_equal_optima_of_a_vector_are_a_tie_with_a_wide_error():
    def loss(d, a):
        first, second = (a.isel(part=i, drop=True) for i in range(2))
        return (first**2 - 4) ** 2 + first * d["x"] + second**2

    found = dec.decide(normal(shape=(2, 200)), loss, dec.Continuous(-3, 3, coords={"part": [0, 1]}))
    assert found.tied
    assert found.as_good[0, 0] < -1.9 < 1.9 < found.as_good[1, 0]
    assert found.action_mcse[0] > 0.6


def test_the_range_of_a_least_worst_regret_reaches_both_sides_of_the_crossing():
    losses = {"low": lambda d, a: squared(d, a + 1), "high": lambda d, a: squared(d, a - 1)}
    found = dec.decide(normal(), losses, dec.Continuous(-9, 9))
    reach = (found.as_good - found.action) / found.action_mcse
    assert -5 < reach[0] < -1.5 < 1.5 < reach[1] < 5


@pytest.mark.parametrize("slack", [None, dec.expected(lambda d, a: a + d["x"], at_most=5)])
def test_the_error_of_a_least_worst_regret_is_right_on_each_set_of_draws(slack):
    """The regrets cross at the mean of the draws, whose error is known."""
    losses = {"low": lambda d, a: (d["x"] - a - 1) ** 2, "high": lambda d, a: (d["x"] - a + 1) ** 2}
    ratios = []
    for x in np.random.default_rng(0).normal(size=(12, *SHAPE)):
        draws = xr.Dataset({"x": (SAMPLES, x)})
        found = dec.decide(draws, losses, dec.Continuous(-9, 9), subject_to=slack)
        ratios.append(found.action_mcse * np.sqrt(x.size))
    assert np.sqrt(np.mean(np.log(ratios) ** 2)) < 0.1


def test_a_worst_regret_has_the_error_of_a_constraint_that_binds_only_one_candidate():
    """The regrets are a² and 2 (2 - a)² - 2 (2 - q)², where q is the 30% quantile of x."""
    losses = {
        "low": lambda d, a: (d["x"] - a - 1) ** 2,
        "high": lambda d, a: 2 * (d["x"] - a + 1) ** 2,
    }
    x = np.random.default_rng(0).normal(1, size=SHAPE)
    over = dec.chance(lambda d, a: a > d["x"], at_most=0.3)
    draws = xr.Dataset({"x": (SAMPLES, x)})
    found = dec.decide(draws, losses, dec.Continuous(0, 9), subject_to=over)
    q = stats.norm.ppf(0.3, 1)
    exact = 4 - np.sqrt(8 + 2 * (2 - q) ** 2)
    error_of_q = np.sqrt(0.3 * 0.7 / x.size) / stats.norm.pdf(q, 1)
    assert abs(found.action - exact) < 4 * found.action_mcse
    assert found.action_mcse == pytest.approx(error_of_q * 2 * (2 - q) / (4 - exact), rel=0.3)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("least", "band", "total"), [(0, 0, 6), (-2, 8, 0)])
def test_dynamic_programming_finds_what_listing_every_plan_does(exact, least, band, total):
    costs = np.random.default_rng(0).normal(size=(20, 4, 5))
    plans = np.indices([5] * 4).reshape(4, -1).T
    spent = (plans + least).sum(axis=1)
    plans = plans[spent == total if exact else spent <= total]
    best = plans[costs[:, np.arange(4), plans].sum(axis=2).argmin(axis=1)]
    np.testing.assert_array_equal(knapsack(costs, total, exact, least, band), best + least)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_two_errors_cover_the_truth(name):
    shares = KINDS[name].coverage(KINDS[name].runs)
    assert not ((shares < 0.92) | (shares > 0.98)).any(), shares


def test_the_errors_of_an_s_shaped_budget_are_not_cut_short(monkeypatch):
    """The delta method gives the spread. Here it is wider than the search's widest corridor."""
    monkeypatch.setattr(lines, "GRID_CELLS", 1)  # The coarse grid of a large problem.
    tops, half = np.array([300, 200, 260, 120.0]), np.array([40, 15, 30, 6.0])
    actions, errors = dec.Continuous(0, None, total=100), []
    for noise in np.random.default_rng(0).normal(1, 0.5, (8, 4, 1000, 5)):
        draws = dataset(CHANNELS, top=np.r_[tops, 500] * noise)
        found = dec.decide(draws, utility=s_curves, actions=actions, per="channel")
        errors.append(found.action_mcse.values[:4])
    spend = found.action.values[:4]
    reach = 1 / (6 * spend**2 / (spend**3 + half**3) - 2 / spend)
    moves = np.diag(reach) - np.outer(reach, reach) / reach.sum()
    spread = np.linalg.norm(moves, axis=1) * 0.5 / np.sqrt(4000)
    np.testing.assert_allclose(np.mean(errors, axis=0), spread, rtol=0.15)


def test_an_action_far_from_zero_keeps_its_error():
    """Seconds since 1970, known to an hour."""
    found = dec.decide(normal(0, 1.8e9, 3600), squared, dec.Continuous(1.7e9, 1.9e9))
    assert found.action_mcse == pytest.approx(3600 / np.sqrt(np.prod(SHAPE)), rel=0.25)


@pytest.mark.parametrize(("count", "spread"), [(100, 0), (1000, 0), (500, 0.1)])
def test_the_luck_of_units_that_leave_the_baseline_is_within_the_error(count, spread):
    rng = np.random.default_rng(0)
    for _ in range(5):
        means = rng.normal(0, spread, count)
        draws = xr.Dataset({"x": ((*SAMPLES, "unit"), rng.normal(means, 1, (2, 200, count)))})
        found = dec.decide(
            draws, utility=lambda d, a: a * d["x"], actions=[0, 1], per="unit", baseline=0
        )
        assert abs(found.gain.value - means @ found.action.values) <= 3 * found.gain.mcse


def test_a_steady_action_is_not_charged_for_the_luck_of_a_noisy_rival():
    noise = np.random.default_rng(0).normal(0, [1, 6], (1000, 2))
    table = {"x": noise - noise.mean(axis=0) + [0, 0.01]}
    found = dec.decide(table, lambda d, a: d["x"][..., a], [0, 1])
    assert found.tied
    assert abs(found.expected_loss) < found.mcse


def test_an_evaluation_prints_in_words():
    draws = {"x": np.full(100, 3.0)}
    one = dec.decide(draws, utility=lambda d, a: a * d["x"], actions=[1, 2])
    assert "utility is 3, which is 3 worse than the chosen" in str(one.evaluate(1))
    assert "as for the chosen action" in one.evaluate(2)._repr_html_()
    draws = {"x": np.tile([1.0, 5.0], (100, 1))}
    each = dec.decide(draws, dec.losses.squared("x"))
    assert "loss is 10 in total, which is 10 worse" in str(each.evaluate(2))


def test_a_vector_has_an_honest_error_where_the_loss_is_made_of_steps():
    """The chance of a hit has no slope on the draws, so no descent moves a section's optimum."""
    parts, centre, scores = {"part": ["a", "b"]}, np.array([1, 3]), []
    for seed in range(4):
        x = np.random.default_rng(seed).normal(centre, 0.5, (4, 1000, 2))
        found = dec.decide(
            dataset(parts, x=x),
            utility=lambda d, a: 1.0 * (abs(d["x"] - a) < 0.5).all("part"),
            actions=dec.Continuous(-3, 8, coords=parts),
        )
        scores.append((found.action - centre) / found.action_mcse)
        assert (found.action_mcse < 0.1).all()
    assert np.abs(scores).max() < 4


def test_a_long_vector_has_an_error_where_the_loss_is_made_of_steps():
    parts, centre = {"part": list("abcdefghijklmn")}, np.linspace(1, 3, 14)
    found = dec.decide(
        dataset(parts, x=np.random.default_rng(0).normal(centre, 0.5, (4, 500, 14))),
        utility=lambda d, a: np.sqrt((abs(d["x"] - a) < 0.5).sum("part")),
        actions=dec.Continuous(-3, 8, coords=parts),
    )
    assert (found.action_mcse < 0.1).all()
    assert (((found.action - centre) / found.action_mcse) ** 2).mean() < 2**2
