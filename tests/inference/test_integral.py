import numpy as np
import pytest
from scipy import special, stats

from pmdecide.errors import ConvergenceError, DrawsError
from pmdecide.inference.annealing import anneal
from pmdecide.inference.bridge import (
    Pair,
    bridge,
    bridge_until_precise,
    first_estimate,
    longer_chains,
)
from pmdecide.inference.budget import Budget, equal_share, minor_share, remaining_share
from pmdecide.inference.flow.linear import Diagonal
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.integral import _larger_sample, log_integral
from pmdecide.inference.sampler import sample
from tests.harness import assert_calibrated, assert_near
from tests.models.densities import (
    Costly,
    Hierarchy,
    Known,
    MixedLogGammas,
    Students,
    TwoModes,
    Walk,
)


def assert_right(found, target, cap=0.01):
    assert_near(found.log_value, found.mcse, target.log_integral, cap=cap)


@pytest.mark.parametrize(
    "target",
    [MixedLogGammas(1), MixedLogGammas(30), Hierarchy(400, 1.5), Walk(60), TwoModes(2, 3.0)],
    ids=["one", "dense", "hierarchy", "walk", "modes"],
)
def test_the_integral_is_right_to_the_precision_asked(target):
    rng = np.random.default_rng(0)
    assert_right(log_integral(target, target.chains(rng), rng=rng), target)


def test_the_same_seed_gives_the_same_value():
    target = Hierarchy(100, 1.5)
    draws = target.chains(np.random.default_rng(0), 300)
    first, second = (log_integral(target, draws, rng=np.random.default_rng(1)) for _ in range(2))
    assert first.log_value == second.log_value


def test_the_bridge_equals_the_iteration_of_meng_and_wong():
    rng = np.random.default_rng(0)
    posterior, proposal = rng.normal(0.7, 1, (1, 4)), rng.normal(-0.3, 1, 900)
    found = bridge(np.tile(posterior, 150)[:, rng.permutation(600)], proposal)
    share = np.exp(found.log_value - found.balance)
    value = 1.0
    for _ in range(200):
        above = np.mean(np.exp(proposal) / (share * np.exp(proposal) + value))
        value = above / np.mean(1 / (share * np.exp(posterior) + value))
    assert found.log_value == pytest.approx(np.log(value))


def test_the_error_of_the_bridge_holds_under_autocorrelation():
    rng, scores = np.random.default_rng(0), []
    for _ in range(300):
        index = np.maximum.accumulate(np.arange(2000) * (rng.random(2000) < 0.2))
        posterior = np.log(rng.gamma(3, size=2000))[index].reshape(4, -1)
        ratios = [
            stats.loggamma.logpdf(x, 3) - stats.norm.logpdf(x, 0.3)
            for x in (posterior, rng.normal(0.3, size=2000))
        ]
        found = bridge(*ratios)
        scores.append(found.log_value / found.mcse)
    assert 0.92 <= np.mean(np.abs(scores) < 2) <= 0.98


def test_draws_that_missed_the_neck_of_a_funnel_are_replaced():
    target, rng = Hierarchy(8, 0.5), np.random.default_rng(0)
    found = log_integral(target, target.draw(rng, 4000, above=-1.5).reshape(4, 1000, -1), rng=rng)
    assert found.resampled
    assert_right(found, target)


def test_few_draws_are_made_up_for():
    target, rng = MixedLogGammas(12, shape=1.0), np.random.default_rng(0)
    found = log_integral(target, target.chains(rng, 40), rng=rng)
    assert found.resampled
    assert_right(found, target)


@pytest.mark.parametrize(("scale", "is_stranded"), [(0.7, True), (3.0, False)])
def test_draws_that_continued_chains_could_not_move_are_replaced(scale, is_stranded):
    target, rng, budget = Students(2, 4), np.random.default_rng(0), Budget(0.005)
    proposal = Proposal(2, (Diagonal(np.zeros((2, 1)), np.full((2, 1), scale)),), "diagonal")
    pairs = [Pair.of(target, proposal, target.chains(rng, repeats=0.8)) for _ in range(2)]
    first = first_estimate(pairs, budget, rng)
    assert first.mcse > budget.target_mcse
    larger = _larger_sample(first, budget, rng)
    assert (larger is not None) == is_stranded
    if is_stranded:
        assert_right(larger, target, cap=budget.target_mcse)


def test_chains_in_separate_modes_give_the_right_value_or_a_refusal():
    target, rng = TwoModes(6, 12.0), np.random.default_rng(0)
    draws = rng.normal(size=(4, 500, 6)) + 12.0 * np.array([0, 0, 0, 1])[:, None, None]
    try:
        assert_right(
            log_integral(target, draws, rng=rng, max_evaluations=300_000), target, cap=0.05
        )
    except ConvergenceError as error:
        assert "chains disagree" in str(error)  # noqa: PT017


def test_at_the_limit_on_work_the_error_is_wider_and_honest():
    target, rng = MixedLogGammas(12, shape=1.0), np.random.default_rng(0)
    found = log_integral(
        target, target.chains(rng), rng=rng, target_mcse=1e-4, max_evaluations=20_000
    )
    assert not found.met_target
    assert found.evaluations <= 20_000
    assert_right(found, target, cap=0.05)


def test_annealing_bridges_a_proposal_that_hardly_overlaps():
    target, rng = MixedLogGammas(10), np.random.default_rng(0)
    proposal = Proposal(10, (Diagonal(np.zeros((10, 1)), np.ones((10, 1))),), "diagonal")
    pairs = [Pair.of(target, proposal, target.chains(rng, 100)) for _ in range(2)]
    budget = Budget(0.02, 10**6)
    plain = first_estimate(pairs, budget, rng, spare=0)
    assert plain.mcse > 0.1
    assert_right(bridge_until_precise(plain, budget, rng, [anneal]), target, cap=0.02)


@pytest.mark.parametrize("most", [10**6, 20_000])
def test_longer_chains_reach_the_target_or_stop_at_the_limit_on_work(most):
    target, rng, budget = Students(2, 1), np.random.default_rng(0), Budget(0.005, most)

    def further_draws():
        budget.spend(2000, "sampling")
        return target.chains(rng, 500)

    pair = Pair.of(target, Proposal(2, (), ""), target.chains(rng, 50))
    first = first_estimate([pair], budget, rng, spare=0)
    found = bridge_until_precise(first, budget, rng, [longer_chains(further_draws)])
    assert budget.evaluations <= most + 2000
    assert_right(found, target, cap=0.005 if most == 10**6 else first.mcse / 2)


def test_the_shares_of_a_target_add_up_to_it_in_squares():
    assert np.linalg.norm([equal_share(0.01, 3)] * 3) == pytest.approx(0.01)
    minor = minor_share(0.01)
    assert np.hypot(minor, remaining_share(0.01, minor)) == pytest.approx(0.01)
    assert remaining_share(0.01, 0.5) == pytest.approx(equal_share(0.01, 2))


def test_the_sampler_reaches_a_funnel_from_one_distant_point():
    target, rng = Hierarchy(8, 0.5), np.random.default_rng(0)
    drawn = sample(target, np.full((1, 9), 6.0), rng).points[..., 0]
    for share, cut in zip(
        (0.02, 0.5), np.quantile(target.draw(rng, 10**5)[:, 0], [0.02, 0.5]), strict=True
    ):
        # The draws are promised to be worth at least a tenth of their number.
        assert abs(np.mean(drawn < cut) - share) < 4 * np.sqrt(share * (1 - share) / 400)


@pytest.mark.parametrize("target", [Students(1, 1), Students(1, 2), Students(3, 1)])
def test_the_sampler_reaches_heavy_tails(target):
    drawn = sample(target, np.zeros((1, len(target.blocks))), np.random.default_rng(0)).points
    share = np.mean(np.abs(drawn) > target.each.isf(0.025))
    assert abs(share - 0.05) < 4 * np.sqrt(0.05 * 0.95 / (drawn.size / 10))


@pytest.mark.parametrize("target", [Students(3, 1), Students(3, 3)])
def test_mass_in_heavy_tails_that_the_draws_missed_is_counted(target):
    rng = np.random.default_rng(0)
    drawn = target.draw(rng, 5000)
    drawn = drawn[(np.abs(drawn) < target.each.isf(0.002)).all(axis=1)][:4000]
    assert_right(log_integral(target, drawn.reshape(4, 1000, -1), rng=rng), target, cap=0.002)


def test_too_few_draws_and_impossible_ones_are_refused():
    target, rng = MixedLogGammas(2), np.random.default_rng(0)
    with pytest.raises(DrawsError, match="At least 40"):
        log_integral(target, target.chains(rng, 5), rng=rng)
    draws = target.chains(rng, 50)
    draws[0, 0] = 1e4
    with pytest.raises(DrawsError, match="at 1 of the 200 draws"):
        log_integral(target, draws, rng=rng)


@pytest.mark.slow
@pytest.mark.parametrize("target", [MixedLogGammas(12), Hierarchy(50, 1.5), Walk(30)])
def test_reported_errors_cover_the_truth(target):
    scores = []
    for rng in np.random.default_rng(0).spawn(100):
        found = log_integral(target, target.chains(rng, repeats=0.6), rng=rng)
        scores.append(abs(found.log_value - target.log_integral) / found.mcse)
    assert np.mean(np.array(scores) < 2) >= 0.9
    assert max(scores) < 5


@pytest.mark.parametrize(("target", "most"), [(Walk(20), 3000), (MixedLogGammas(12, 1.0), 10**6)])
def test_a_costly_target_gets_the_evaluations_that_the_precision_needs(target, most):
    rng = np.random.default_rng(0)
    draws = target.chains(rng)
    found = log_integral(Costly(target), draws, rng=rng)
    assert found.evaluations <= most
    assert found.points.shape == draws.shape
    assert_right(found, target)


class MetaAnalysis(Known):
    """The mean of five studies, and the log of their spread. The mean narrows, but has no neck."""

    blocks, y = np.arange(2), np.array([0.5, -0.1, 0.4, 0.2, 0.7])
    errors = np.array([0.2, 0.25, 0.3, 0.15, 0.3])

    @np.errstate(all="ignore")
    def value_and_gradient(self, points):
        mean, spread = points[:, 0], np.exp(2 * points[:, 1])
        variances, residuals = self.errors**2 + spread[:, None], self.y - mean[:, None]
        value = -0.5 * (residuals**2 / variances + np.log(variances)).sum(axis=1)
        by_mean = (residuals / variances).sum(axis=1) - mean
        by_spread = spread * ((residuals**2 / variances**2 - 1 / variances).sum(axis=1) - 4) + 1
        return value - mean**2 / 2 - 2 * spread + points[:, 1], np.c_[by_mean, by_spread]


def test_draws_that_stop_short_in_the_tail_of_a_log_scale_give_the_right_integral():
    target, rng = MetaAnalysis(), np.random.default_rng(0)
    grid = np.mgrid[-4:4:0.02, -16:2:0.02].reshape(2, -1).T
    log_mass = target.log_density(grid) + 2 * np.log(0.02)
    # This leaves out 0.4% of the mass, which is too little for a check to be sure of.
    chances = special.softmax(np.where(grid[:, 1] > -6.5, log_mass, -np.inf))
    for _ in range(4):
        draws = rng.choice(grid, 4000, p=chances) + rng.uniform(-0.01, 0.01, (4000, 2))
        found = log_integral(target, draws.reshape(4, 1000, 2), rng=rng)
        assert_near(found.log_value, found.mcse, special.logsumexp(log_mass), cap=0.002)


@pytest.mark.calibration
def test_our_own_draws_do_not_confirm_a_funnel_that_the_target_lacks():
    target, start = MetaAnalysis(), np.array([[0, -0.7]])
    grid = np.mgrid[-4:4:0.02, -16:2:0.02].reshape(2, -1).T
    exact = np.log(np.exp(target.log_density(grid)).sum() * 0.02**2)
    streams = map(np.random.default_rng, range(16))
    found = [log_integral(target, sample(target, start, rng).points, rng=rng) for rng in streams]
    assert_calibrated([f.log_value for f in found], [f.mcse for f in found], exact)
