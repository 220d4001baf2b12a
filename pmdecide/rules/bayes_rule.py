"""The rule that minimises posterior expected loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.display.content import Check
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values
from pmdecide.numerics.outcomes import list_outcomes
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.base import ModelRule
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.posteriors import MAX_ERROR, Discrete, Local, Sampled, Solved
from pmdecide.rules.rows import describe
from pmdecide.rules.sample_space import layout_of
from pmdecide.rules.scoring import Scoring

TRIAL_ROWS = 400
MAX_MISSED = 0.006
MAX_LOCAL_SIZE = 100
MAX_PRIOR_VALUES = 2**23
POOL = 16


class BayesRule(ModelRule):
    """Takes the action of least posterior expected loss. Each method passes on what it can't do."""

    def __init__(
        self, simulator: Simulator, best: BestActions, methods: Sequence[Discrete | Local | Sampled]
    ) -> None:
        super().__init__(simulator, best.coords)
        self._methods = methods

    def choose(self, data: Values) -> tuple[Any, Any]:
        action = self.solve(data).action
        return np.ones((1, len(action))), action[None]

    def expected_loss(self, data: Any) -> xr.DataArray:
        """The posterior expected loss of the action taken, for each data set."""
        rows = self._read(data)
        return rows.label(self.solve(rows.values).expected)

    def solve(self, data: Values) -> Solved:
        """Each distinct data set is solved once."""
        _, pending, copies = np.unique(layout_of(data).join(data), True, True, axis=0)
        firsts, parts = pending[copies], []
        for method in self._methods:
            parts += method.solve(data, pending)
            pending = np.setdiff1d(pending, np.concatenate([pending[:0], *(p.rows for p in parts)]))
        if len(pending):
            raise ConvergenceError(
                "The Bayes rule could not find the posterior, within an error of "
                f"{MAX_ERROR:.0%}, for the data {describe({n: v[pending[0]] for n, v in data.items()})}. "
                "They may be impossible under the prior, or the posterior too hard for it. Raise "
                "max_draws, use non-centred or fewer parameters, or write the rule yourself."
            )
        columns = (np.concatenate([getattr(p, name) for p in parts]) for name in vars(parts[0]))
        solved = Solved(*columns)
        order = np.argsort(solved.rows)
        return solved.where(order[np.searchsorted(solved.rows[order], firsts)])


def bayes(
    loss: Any,
    actions: Any = None,
    *,
    tolerance: float | None = None,
    max_draws: int = 2**18,
    model: Any = None,
    random_seed: RandomSeed = None,
    backend: str | None = None,
) -> BayesRule:
    """The rule that minimises posterior expected loss under the model's prior, with no MCMC.

    Each data set gets more nodes until two halves of them lead to nearly the same expected loss.
    The rule is also tried on data simulated from the prior, where the truth is known.

    Parameters
    ----------
    loss, actions
        As for `decide`. A ready-made loss needs no actions, and is the only kind that can have a
        vector of them.
    tolerance
        The expected loss that the approximation may give away, as a share of the posterior
        standard deviation of the loss. By default 0.0001 for one parameter, and otherwise 0.002.
    max_draws
        The most prior draws to weight, for posteriors that have several modes or discrete parts.
    model, random_seed, backend
        As for `risk`.

    Returns
    -------
    BayesRule
        A rule, with `expected_loss(data)` and `checks`.
    """
    if tolerance is not None and not 0 < tolerance <= MAX_ERROR:
        raise InputError(f"tolerance must be above 0 and at most {MAX_ERROR}, not {tolerance}.")
    simulator = Simulator(model, (), backend)
    free = list(simulator.space.layout.shapes)
    if not free:
        raise ModelError("The model has no free variable, so it has no prior to be Bayes for.")
    simulator.require(free)
    simulator.check_transforms({})
    rng, likelihood = (
        np.random.default_rng(resolve_seed(random_seed)),
        Likelihood(simulator, backend),
    )
    trial = simulator.draw({}, TRIAL_ROWS, rng, [*simulator.parameters, *simulator.observed, *free])
    truth = {name: trial[name][None] for name in simulator.parameters}
    best = BestActions(
        Scoring(loss, actions, simulator.labels, {n: v[:, :1] for n, v in truth.items()})
    )
    names = _names_read(best, {name: trial[name][:8, None] for name in truth}, simulator)
    drawn = dict.fromkeys([*names, *likelihood.parameters])
    count = min(
        max_draws,
        MAX_PRIOR_VALUES
        * max(1, max_draws // 2**18)
        // sum(simulator.examples[n].size for n in drawn),
    )
    prior = simulator.draw({}, count, rng, drawn)
    data = {name: trial[name] for name in simulator.observed}
    methods: list[Any] = [Sampled(likelihood, best, prior, tolerance or 0.002)]
    if exact := _enumerated(simulator, names, trial, backend):
        methods = [Discrete(likelihood, best, *exact)]
    elif (points := _unconstrained(simulator, names, trial)) is not None:
        tolerance = tolerance or (1e-4 if points.shape[1] == 1 else 0.002)
        local = Local(simulator, likelihood, best, names, points[:POOL], tolerance, backend)
        if local.missed(data, points) <= MAX_MISSED:
            methods.insert(0, local)
    rule = BayesRule(simulator, best, methods)
    rule.checks = (_try_out(rule.solve(data), best, truth, methods[0].method),)
    return rule


def _names_read(best: BestActions, values: Values, simulator: Simulator) -> list[str]:
    """The free variables, and only those Deterministics without which the loss fails."""
    weights, values = np.full((8, 1), 1 / 8), dict(values)
    best(values, weights)
    for name in set(values) - set(simulator.space.layout.shapes):
        fewer = {other: value for other, value in values.items() if other != name}
        try:
            best.losses(fewer, best(fewer, weights))
        except (ValueError, KeyError, AttributeError):
            continue
        values = fewer
    return list(values)


def _is_plain(simulator: Simulator, names: Sequence[str]) -> bool:
    """Whether the free variables settle everything that the loss reads."""
    return set(simulator.sources(names)) == set(simulator.space.layout.shapes)


def _enumerated(
    simulator: Simulator, names: Sequence[str], trial: Values, backend: str | None
) -> tuple[Values, Any] | None:
    space = simulator.space
    if len(space.discrete_names) < len(space.layout.shapes) or not _is_plain(simulator, names):
        return None
    prior = Density(space, without=simulator.observed, backend=backend)
    seen = space.layout.join({name: trial[name] for name in space.layout.shapes})
    found = list_outcomes(
        lambda points: np.nan_to_num(prior.log_density(points * 1.0), nan=-np.inf)[None],
        seen,
        20_000,
    )
    if found is None:
        return None
    values = simulator.draw(
        space.layout.split(found[0]), len(found[0]), np.random.default_rng(0), names
    )
    return values, np.log(found[1][0])


def _unconstrained(simulator: Simulator, names: Sequence[str], trial: Values) -> Any:
    """The trial's parameters in the sampler's space, if they have a density there."""
    space = simulator.space
    if (
        space.discrete_names
        or space.layout.size > MAX_LOCAL_SIZE
        or not _is_plain(simulator, names)
    ):
        return None
    points = space.unconstrain({name: trial[name] for name in space.layout.shapes})
    has_atoms = (np.diff(np.sort(points, axis=0), axis=0) == 0).any()
    return None if has_atoms or not np.isfinite(points).all() else points


def _try_out(solved: Solved, best: BestActions, truth: Values, method: str) -> Check:
    """Over data from the prior, the losses met must average the losses expected."""
    surprise = best.losses(truth, solved.action)[0] - solved.expected
    # Weights that depend on the data alone keep the mean at zero, and tame a heavy-tailed prior.
    surprise /= abs(solved.expected) + np.median(abs(solved.expected)) + 1e-300
    score = surprise.mean() / np.sqrt((surprise.var() + 0.25) / len(surprise))
    detail = (
        f"by {method}; on {len(surprise)} data sets from the prior, half the nodes give away "
        f"{solved.error.mean():.1g} of the loss's sd, and losses met and expected differ by "
        f"{abs(score):.1f} standard errors"
    )
    if not abs(score) < 6:
        raise ConvergenceError(
            f"The Bayes rule failed its own check: posteriors {detail}. Check that each "
            "CustomDist draws from the distribution that its logp states."
        )
    return Check("posterior", True, detail)
