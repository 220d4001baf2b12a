"""What a sensitivity analysis follows: a Bayes factor, or a decision."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import softmax

from pmdecide.arguments import log_odds_of
from pmdecide.decisions.decide import Decision
from pmdecide.display.content import Check
from pmdecide.errors import DrawsError, InputError, PmdecideError
from pmdecide.evidence.points import model_of, posterior_points
from pmdecide.hypotheses import mixing, wording
from pmdecide.hypotheses.factor import BayesFactor
from pmdecide.hypotheses.grid import Grid
from pmdecide.hypotheses.likelihood import Likelihood
from pmdecide.hypotheses.nodes import Nodes
from pmdecide.hypotheses.sides import Settings, Side, reader
from pmdecide.hypotheses.studies import Answer, Refit, Study
from pmdecide.model.fixing import fix

# A decision's own error allows for weights. They may leave it this much of its draws' worth.
LEAST_WORTH = 0.5


@dataclass(frozen=True)
class Point:
    """The numbers at one setting. `verdict` is None where the action varies continuously."""

    numbers: xr.Dataset
    verdict: str | None
    is_tied: bool
    failed: tuple[Check, ...] = ()


class FactorSubject:
    """A Bayes factor. Its verdict is the more probable hypothesis."""

    def __init__(self, result: BayesFactor) -> None:
        self.result, origin = result, result.origin
        old = origin.comparison.full
        self.settings, self.full = origin.settings, origin.settings.audit(old.bambi or old.model)
        then, now = old.space.data, self.full.space.data
        if changed := [
            n for n in then if not np.array_equal(then[n], now.get(n, []), equal_nan=True)
        ]:
            raise DrawsError(
                f"The data {changed[0]!r} have changed since this Bayes factor was computed. "
                "Restore them with pm.set_data, or compute it again."
            )
        self._points = posterior_points(self.full, origin.idata, check=False)
        self._null_evidence: list[float] = []

    def study(self, grid: Grid, target_mcse: float) -> Study:
        origin, found = self.result.origin, self.result.origin.comparison
        first = Answer(grid.current, found.sides, found.regions, (None, None), "")
        settings = replace(self.settings, target_mcse=target_mcse)
        refit = Refit(self.full.model, settings, (origin.null, origin.alternative))
        return Study(first, refit, grid, 0.7 * target_mcse)

    def point(self, answer: Answer, rng: np.random.Generator) -> Point:
        null, other = answer.sides
        self._null_evidence.append(null.log_evidence)
        log_bf10, mcse = (
            other.log_evidence - null.log_evidence,
            float(np.hypot(null.mcse, other.mcse)),
        )
        log_odds = log_odds_of("prior_null", self.result.prior_null) - log_bf10
        numbers = {
            "log_bf10": log_bf10,
            "mcse": mcse,
            "bf10": wording.exp(log_bf10),
            "bf01": wording.exp(-log_bf10),
            "posterior_null": wording.probability(log_odds, mcse).value,
        }
        return Point(
            xr.Dataset(numbers), "H0" if log_odds > 0 else "H1", abs(log_odds) <= wording.TIE * mcse
        )

    def log_bound(self, rng: np.random.Generator, executor: Any) -> float | None:
        """The greatest log BF10 under any prior, if one number holds for the whole curve."""
        origin = self.result.origin
        if not isinstance(origin.null, Mapping) or isinstance(origin.alternative, Mapping):
            return None
        if np.ptp([origin.comparison.sides[0].log_evidence, *self._null_evidence]) > 1e-6:
            return None
        try:
            likelihood = Likelihood(Nodes(self.full, origin.null, self._points, self.settings))
            likelihood.explore(rng, lambda stage, done: None, executor, whole=False)
        except PmdecideError:
            # The null is not one number, or its likelihood has no peak: there is no bound to show.
            return None
        return max(float(likelihood.curves(self._null_evidence[0])[0][0].log_ratio.max()), 0.0)


class DecisionSubject:
    """A decision on a model's posterior, or on the mixture of a test's two posteriors."""

    def __init__(
        self, result: Decision, model: Any, settings: Settings, test: BayesFactor | None
    ) -> None:
        self.result, self._stored = result, result.solved.problem.stored
        if result.solved.problem.weights is not None:
            raise InputError(
                "This decision has weights, which new draws would not have. Put what they stand "
                "for in the model, and decide on its draws."
            )
        if (mixing.MIXTURE_ATTRIBUTE in self._stored.attrs) != (test is not None):
            raise InputError(
                "averaged_over= goes with a decision on the idata of a Bayes factor, and only with "
                "that. Pass the result of bayes_factor there. Other averaged draws can't be "
                "refitted."
            )
        self._test = None if test is None else FactorSubject(test)
        self.settings = settings
        if model is None and (outcomes := result.solved.problem.outcomes) is not None:
            model = outcomes.model
        self.full = self._test.full if self._test else settings.audit(model_of(self._stored, model))
        model = self.full.model
        self._names = [
            v.name for v in (*model.free_RVs, *model.deterministics) if v.name in self._stored
        ]

    def study(self, grid: Grid, target_mcse: float) -> Study:
        if self._test:
            return self._test.study(grid, target_mcse)
        points = posterior_points(self.full, self._stored)
        first = Answer(grid.current, (Side("", 0.0, 0.0, self.full, points),), (None,), (None,), "")
        tolerance = np.sqrt((1 / LEAST_WORTH - 1) / np.prod(points.shape[:2]))
        return Study(first, Refit(self.full.model, self.settings, ()), grid, tolerance)

    def point(self, answer: Answer, rng: np.random.Generator) -> Point:
        values, weights, chains = self._values(answer, rng)
        draws = self.full.labelled(values, chains)
        constants = [n for n, x in self._stored.items() if "draw" not in x.dims and n not in draws]
        predicts = self.result.solved.problem.outcomes is not None and not self.full.bambi
        model = fix(self.full.model, answer.setting).model if predicts else None
        decision = self.result.repeat(
            draws.assign(self._stored[constants]), weights=weights, model=model
        )
        action, total = decision.action, decision.total
        numbers = {
            "action": action if isinstance(action, xr.DataArray) else _cell(action),
            "expected_utility" if decision.is_utility else "expected_loss": total.value,
            "mcse": total.mcse,
            "tied": decision.is_tied,
        }
        if decision.action_mcse is not None:
            numbers["action_mcse"] = decision.action_mcse
        verdict = None if decision.action_mcse is not None else _verdict(action)
        is_tied = decision.is_tied and not isinstance(action, xr.DataArray)
        return Point(
            xr.Dataset(numbers), verdict, is_tied, tuple(c for c in decision.checks if not c.passed)
        )

    def _values(self, answer: Answer, rng: np.random.Generator) -> tuple[dict[str, Any], Any, int]:
        if self._test:
            found = answer.comparison(rng)
            share = float(self._test.point(answer, rng).numbers["posterior_null"])
            chosen = mixing.allot(np.array([share, 1 - share]), mixing.FEWEST_DRAWS, rng)
            return (
                mixing.mixture_values(found.sides, found.regions, chosen, self._names, rng),
                None,
                4,
            )
        (side,), (moved,) = answer.sides, answer.reweighted
        flat = side.points.reshape(side.points.shape[0] * side.points.shape[1], -1)
        weights = None if moved is None else softmax(moved.log_weights)
        return reader(side.audited, self._names)(flat, rng, False), weights, len(side.points)


def _cell(action: Any) -> Any:
    """Any item of a list of actions, as one element of an array."""
    if np.isscalar(action):
        return action
    cell = np.empty((), object)
    cell[()] = action
    return xr.DataArray(cell)


def _verdict(action: Any) -> str:
    if not isinstance(action, xr.DataArray):
        return str(action)
    return ", ".join(map(str, action.values.ravel()))
