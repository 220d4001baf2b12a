"""The rule that minimises posterior expected loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.display.content import Check
from pmdecide.display.progress import progress
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.base import ModelRule, in_order
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.designs import Designs
from pmdecide.rules.limits import MAX_VALUES, check_draws, check_work
from pmdecide.rules.posterior_choice import choose_methods
from pmdecide.rules.posteriors import MAX_ERROR, BayesActions, Method
from pmdecide.rules.rows import describe
from pmdecide.rules.sample_space import layout_of
from pmdecide.rules.scoring import Scoring
from pmdecide.streams import stream

TRIAL_ROWS, TRIAL_VALUES = 400, 1600
TYPICAL_NODES = 1000


class BayesRule(ModelRule):
    """Takes the action of least posterior expected loss. Each method passes on what it can't do."""

    def __init__(self, simulator: Simulator, best: BestActions, methods: Sequence[Method]) -> None:
        super().__init__(simulator, best.coords)
        self._best, self._methods = best, methods

    def choose(self, data: Values) -> tuple[Any, Any]:
        action = self._solve(data).action
        return np.ones((1, len(action))), action[None]

    def expected_loss(self, data: Any) -> xr.DataArray:
        """The posterior expected loss of the action taken, for each data set."""
        rows = self._read(data)
        found = [(where, rule._solve(own).expected) for where, rule, own in self._by_design(rows)]
        return rows.label(in_order(*zip(*found, strict=True)))

    def _solve(self, data: Values, least: float = 1.0) -> BayesActions:
        """Solve each distinct data set once, and refuse if less than a share `least` can be."""
        _, pending, copies = np.unique(layout_of(data).join(data), True, True, axis=0)
        firsts = pending[copies]
        parts: list[BayesActions] = []
        for method in self._methods:
            parts += method.solve(data, pending)
            pending = np.setdiff1d(pending, np.concatenate([pending[:0], *(p.rows for p in parts)]))
        rows = np.flatnonzero(~np.isin(firsts, pending))
        if len(rows) < least * len(firsts):
            raise ConvergenceError(
                f"The Bayes rule found no posterior for {describe(take(data, pending[0]))}. "
                "These data may be impossible under the prior, or the posterior too hard for "
                "it. Raise max_draws, give the priors lighter tails, or write the rule yourself."
            )
        solved = BayesActions.joined(parts)
        solved = solved.where(np.searchsorted(solved.rows, firsts[rows]))
        return BayesActions(rows, solved.action, solved.expected, solved.error)

    def try_out(self, data: Values, truth: Values) -> Check:
        """Over data from the prior, the losses met must average the losses expected."""
        solved = self._solve(data, least=0.5)
        met = self._best.losses({n: v[None, solved.rows] for n, v in truth.items()}, solved.action)
        # Weights that depend on the data alone keep the mean at zero, and tame heavy-tailed priors.
        scale = abs(solved.expected) + np.median(abs(solved.expected)) + 1e-300
        surprise = (met[0] - solved.expected) / scale
        score = abs(surprise.mean()) / np.sqrt((surprise.var() + 0.25) / len(surprise))
        detail = (
            f"by {self._methods[0].name}; on {len(surprise)} data sets from the prior its error is "
            f"{np.median(solved.error):.1g}, and the losses met are {score:.1f} standard errors "
            "from those expected"
        )
        if not score < 6:
            raise ConvergenceError(
                f"The Bayes rule failed its own check: posteriors {detail}. Check that each "
                "CustomDist draws from the distribution that its logp states."
            )
        if unsolved := len(next(iter(data.values()))) - len(surprise):
            return Check("posterior", False, f"{detail}; it would refuse {unsolved} others")
        return Check("posterior", True, detail)


def bayes(
    loss: Any,
    actions: Any = None,
    *,
    tolerance: float | None = None,
    max_draws: int = 2**18,
    max_values: float = MAX_VALUES,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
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
    max_values, model, random_seed, progressbar, backend
        As for `risk`.

    Returns
    -------
    BayesRule
        A rule, with `expected_loss(data)` and `checks`.
    """
    if tolerance is not None and not 0 < tolerance <= MAX_ERROR:
        raise InputError(f"tolerance must be above 0 and at most {MAX_ERROR}, not {tolerance}.")
    simulator = Simulator(model, (), backend)
    max_draws = check_draws(max_draws, "max_draws", TYPICAL_NODES)
    check_work(TRIAL_ROWS * TYPICAL_NODES, simulator.width, max_values)
    if not simulator.free:
        raise ModelError("The model has no free variable, so it has no prior to be Bayes for.")
    simulator.require(simulator.free)
    simulator.check_transforms({})
    seed = resolve_seed(random_seed)
    rng = stream(seed, "Bayes rule")
    names = [*simulator.parameters, *simulator.free, *simulator.observed]
    trial = simulator.draw({}, TRIAL_ROWS, rng, names)
    trial = {name: np.broadcast_to(v, (TRIAL_ROWS, *v.shape[1:])) for name, v in trial.items()}
    truth = {name: trial[name] for name in simulator.parameters}
    best = BestActions(Scoring(loss, actions, simulator.labels, take(truth, None)))
    with progress("Bayes rule", progressbar) as advance:
        methods = choose_methods(simulator, best, trial, tolerance, max_draws, rng, backend)
        rule = BayesRule(simulator, best, methods)
        advance("trying it on known truths", 0.3)
        rows = slice(max(TRIAL_ROWS // 4, TRIAL_VALUES // simulator.space.layout.size))
        data = {name: trial[name][rows] for name in simulator.observed}
        rule.checks = (rule.try_out(data, take(truth, rows)),)

    def rebuilt(copy: Any, design: Values) -> BayesRule:
        return bayes(
            loss,
            actions,
            tolerance=tolerance,
            max_draws=max_draws,
            max_values=max_values,
            model=copy,
            random_seed=seed,
            progressbar=False,
            backend=backend,
        )

    rule.designs = Designs(model, simulator, {}, rebuilt)
    return rule
