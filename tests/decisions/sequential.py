"""Sequential problems whose exact answers come from dynamic programming."""

from dataclasses import dataclass

import numpy as np
from scipy import signal, special, stats

import pmdecide as dec
from pmdecide.decisions.information.reading import pulled_in
from tests.decisions.common import SHAPE, autoregressive, dataset


class Sequential:
    """`draws` gives the parameters, and `exact` the gain from going on, net of costs."""

    def decision(self, seed=0, shape=SHAPE, rho=0.0, **options):
        draws = self.draws(np.random.default_rng(seed), shape, rho)
        return dec.decide(draws, utility=self.utility, actions=self.actions, **options)

    def plan(self, decision=None, **options):
        given = {"experiment": self.experiment, "sizes": self.sizes, "cost": self.cost}
        given |= {"random_seed": 1, "progressbar": False}
        return dec.optimal_stopping(decision or self.decision(), **given | options)

    def cost(self, size):
        return self.price * size


@dataclass
class Normal(Sequential):
    """θ is N(mean, 1), and a batch is the mean of `size` observations with this noise.

    Acting gains θ, or with `sign` only its sign.
    """

    mean: float
    noise: float
    sizes: tuple
    price: float
    sign: bool = False
    actions = (0, 1)

    def draws(self, rng, shape, rho):
        return dataset(theta=self.mean + autoregressive(rng, shape, rho))

    def utility(self, draws, action):
        return action * (np.sign(draws["theta"]) if self.sign else draws["theta"])

    def experiment(self, draws, size, rng):
        return rng.normal(draws["theta"], self.noise / size**0.5)

    def expected_cost(self, size, mean, sd):
        return self.price * size

    def solved(self, plan=None):
        """The gain from going on, and each look's range of posterior means in which to go on.

        Given a plan for equal batches, it is the exact gain of following that.
        """
        step = 0.001
        means = self.mean + step * np.arange(-8000, 8001)
        variances = 1 / (1 + np.r_[0, np.cumsum(self.sizes)] / self.noise**2)

        def choose(t, on):
            act = 2 * special.ndtr(means / variances[t] ** 0.5) - 1 if self.sign else means
            sums = (means / variances[t] - self.mean) * self.noise**2 / self.sizes[0]
            return choices(plan, t, sums[:, None], np.column_stack([0 * act, act]), on)

        value, ranges = choose(len(self.sizes), -np.inf), []
        for t in reversed(range(len(self.sizes))):
            sd = (variances[t] - variances[t + 1]) ** 0.5
            reach = int(7 * sd / step) + 1
            kernel = stats.norm.pdf(step * np.arange(-reach, reach + 1), 0, sd)
            padded = np.pad(value, reach, "reflect", reflect_type="odd")
            on = signal.fftconvolve(padded, kernel / kernel.sum(), "valid")
            on -= self.expected_cost(self.sizes[t], means, variances[t] ** 0.5)
            inside = means[(value := choose(t, on)) == on]
            ranges.append((inside.min(), inside.max()) if len(inside) else (0, 0))
        return (on - choose(0, -np.inf))[8000], np.array(ranges[::-1][1:])

    def exact(self, plan=None):
        return self.solved(plan)[0]


class LostRevenue(Normal):
    """Half of each batch goes to the worse arm, so its cost is in proportion to |θ|."""

    def cost(self, draws, size):
        return self.price * size * abs(draws["theta"])

    def expected_cost(self, size, mean, sd):
        z = mean / sd
        return self.price * size * sd * (2 * stats.norm.pdf(z) + z * (2 * special.ndtr(z) - 1))


@dataclass
class Binomial(Sequential):
    """Each arm's rate has a beta prior, and each batch gives it `size` trials.

    One arm is set against the known rate `standard`, and two against one another.
    """

    priors: tuple
    sizes: tuple
    price: float
    standard: float = 0.5

    @property
    def actions(self):
        return tuple(range(max(len(self.priors), 2)))

    def draws(self, rng, shape, rho):
        levels = special.ndtr(autoregressive(rng, (*shape, len(self.priors)), rho))
        rates = special.betaincinv(*np.transpose(self.priors), levels)
        return dataset({"arm": list("ABCDEFGH"[: len(self.priors)])}, rate=rates)

    def utility(self, draws, action):
        if len(self.priors) == 1:
            return action * (draws["rate"].isel(arm=0, drop=True) - self.standard)
        return draws["rate"].isel(arm=action, drop=True)

    def experiment(self, draws, size, rng):
        return rng.binomial(size, draws["rate"])

    def exact(self, plan=None):
        totals, arms = np.r_[0, np.cumsum(self.sizes)], len(self.priors)

        def choose(t, on):
            counts = np.indices([totals[t] + 1] * arms).reshape(arms, -1).T
            a, b = np.transpose(self.priors)
            means = (a + counts) / (a + b + totals[t])
            means = means if arms == 2 else np.hstack([0 * means + self.standard, means])
            return choices(plan, t, counts, means, np.ravel(on)).reshape([totals[t] + 1] * arms)

        value = choose(len(self.sizes), -np.inf)
        for t, size in reversed(list(enumerate(self.sizes))):
            on, n = value, totals[t]
            seen = np.arange(n + 1)[:, None]
            for a, b in self.priors:
                more = np.arange(n + size + 1) - seen
                on = (stats.betabinom.pmf(more, size, a + seen, b + n - seen) @ on).T
            value = choose(t, on := on - self.price * size)
        return (on - choose(0, -np.inf)).item()


def choices(plan, t, sums, utilities, on):
    """The value after `t` batches with these sums: at best, or under a plan."""
    if plan is None or not t:
        return np.maximum(utilities.max(axis=1), on)
    look, (batch,) = plan.policy.looks[t - 1], plan.policy.statistic.batches
    states = pulled_in(sums - t * batch.centre, *plan.policy.limits[t - 1])
    outlook = look.outlook(states)
    stop = utilities[np.arange(len(sums)), outlook.best[:, 0]]
    return np.where(look.goes_on(states, outlook), on, stop)


EXACT = {
    "normal, a tie": Normal(0, 3, (1,) * 20, 0.01),
    "normal, ahead by 0.5": Normal(0.5, 3, (1,) * 20, 0.012),
    "normal, ahead by 0.8": Normal(0.8, 3, (1,) * 28, 0.006),
    "normal, ahead by 0.3": Normal(0.3, 2, (1,) * 10, 0.03),
    "binomial": Binomial(((2, 3),), (5,) * 20, 0.0003),
    "two arms": Binomial(((3, 7), (3, 7)), (10,) * 15, 0.0002),
    "normal, 100 looks": Normal(0.5, 6, (1,) * 100, 0.003),
    "normal, only the sign counts": Normal(0.3, 3, (1,) * 15, 0.01, sign=True),
    "normal, lost revenue": LostRevenue(0.3, 4, (1,) * 20, 0.02),
    "binomial, rare events": Binomial(((1, 60),), (20,) * 20, 2e-6, 0.02),
    "two arms, low rates": Binomial(((6, 194), (8, 192)), (40,) * 14, 1e-6),
    "two arms, single trials": Binomial(((0.5, 0.5), (1, 1)), (1,) * 30, 0.003),
}
