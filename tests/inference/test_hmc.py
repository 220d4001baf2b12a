"""The ensemble leaves the stated distribution invariant, under each of its options."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats

from pmdecide.batches import batch_size
from pmdecide.errors import ConvergenceError
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.hmc import Ensemble, continued_chains, independence_move

CHAINS = 2000
STANDARD = Proposal(1, (), "")


@dataclass
class Normal:
    mean: np.ndarray | float
    sd: float

    def value_and_gradient(self, points):
        scores = (points - self.mean) / self.sd
        return -(scores**2).sum(axis=1) / 2, -scores / self.sd


class NormalOfEachChain(Normal):
    def for_rows(self, rows):
        return Normal(self.mean[rows], self.sd)


def last_points(target, **settings):
    rng = np.random.default_rng(0)
    chains = Ensemble.start(target, STANDARD, np.ones((CHAINS, 1)), **settings)
    return chains.warmup(rng, 10)[0].sample(rng, 10, thin=3)[1].points[:, -1, 0]


@pytest.mark.parametrize("moves", [(), (independence_move,)])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_the_chains_sample_the_tempered_target(temperature, moves):
    precision = 1 - temperature + temperature / 0.4**2
    exact = stats.norm(temperature * 2 / 0.4**2 / precision, precision**-0.5)
    drawn = last_points(Normal(2, 0.4), temperature=temperature, moves=moves)
    assert stats.kstest(drawn, exact.cdf).pvalue > 0.001


@pytest.mark.parametrize("moves", [(), (independence_move,)])
def test_a_factor_without_a_gradient_counts(moves):
    def tilted_wall(points):
        return np.where(points[:, 0] > 0, points[:, 0], -np.inf)

    drawn = last_points(Normal(-1, 1), log_factor=tilted_wall, moves=moves)
    assert stats.kstest(drawn, stats.halfnorm.cdf).pvalue > 0.001


def test_each_chain_may_have_a_target_of_its_own_across_batches():
    size, rng = 100, np.random.default_rng(0)
    means = rng.normal(size=(2 * batch_size(size) + 5, 1))
    target = NormalOfEachChain(means, 1.0)
    chains = Ensemble.start(target, Proposal(size, (), ""), np.zeros((len(means), size)))
    drawn = chains.warmup(rng, 30)[0].points
    assert stats.kstest((drawn - means).ravel(), stats.norm.cdf).pvalue > 0.001


def test_warmup_reaches_the_acceptance_asked_and_sampling_tunes_nothing():
    rng = np.random.default_rng(0)
    start = 0.1 * rng.normal(size=(500, 20))
    chains = Ensemble.start(Normal(0, 0.1), Proposal(20, (), ""), start, target_accept=0.7)
    tuned, _ = chains.warmup(rng, 15)
    after, trace = tuned.sample(rng, 10)
    assert trace.acceptance.mean() == pytest.approx(0.7, abs=0.05)
    assert after.step_size == tuned.step_size


def test_an_ensemble_can_be_resumed_and_counts_its_work():
    class Counted(Normal):
        calls = 0

        def value_and_gradient(self, points):
            self.calls += len(points)
            return super().value_and_gradient(points)

    target = Counted(1, 0.5)
    chains = Ensemble.start(target, STANDARD, np.ones((8, 1)), moves=(independence_move,))
    after, first = chains.restarted(np.zeros((8, 1))).sample(np.random.default_rng(0), 5)
    assert after.evaluations == target.calls
    _, second = chains.restarted(np.zeros((8, 1))).sample(np.random.default_rng(0), 5)
    np.testing.assert_array_equal(first.points, second.points)
    with pytest.raises(ConvergenceError, match="limit on work"):
        replace(chains, max_evaluations=100).sample(np.random.default_rng(0), 5)


def test_continued_chains_forget_their_start():
    rng = np.random.default_rng(0)
    batches = continued_chains(Normal(1, 0.5), STANDARD, np.zeros((4, 500, 1)), rng)
    drawn = [next(batches)[0] for _ in range(30)][-1]
    assert stats.kstest(drawn[:, 0], stats.norm(1, 0.5).cdf).pvalue > 0.001
