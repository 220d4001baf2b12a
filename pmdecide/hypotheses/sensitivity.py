"""Prior sensitivity analysis: how a Bayes factor or a decision moves with the prior's parameters.

`curve` supplies the fits at each value. A subject turns them into the numbers that are reported.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pmdecide.arguments import check_positive, log_odds_of
from pmdecide.batches import serial_blas
from pmdecide.decisions.decide import Decision
from pmdecide.display.charts import Curves
from pmdecide.display.content import Check, Content, Methods
from pmdecide.display.progress import progress
from pmdecide.errors import DrawsError, InputError, PmdecideError
from pmdecide.evidence.points import model_of, posterior_points
from pmdecide.hypotheses import display
from pmdecide.hypotheses.averaging import MIXTURE_ATTRIBUTE, allot, mixture_values
from pmdecide.hypotheses.curve import Grid, Point, Study, find_flips
from pmdecide.hypotheses.factor import BayesFactor, Hypothesis, log_bayes_factor
from pmdecide.hypotheses.family import (
    Fit,
    Member,
    ModelFamily,
    Setting,
    Settings,
    pooled,
    reader,
)
from pmdecide.hypotheses.likelihood import IntegratedLikelihood
from pmdecide.hypotheses.sensitivity_display import SensitivityDisplay
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.sampler import DRAWS
from pmdecide.model.derived import fix
from pmdecide.model.specification import specification
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

MAX_POINTS = 1000
# A decision's own error allows for weights. They may leave it this share of its draws' ESS.
LEAST_RELATIVE_ESS = 0.5
# The bound has an error of its own, so a curve may pass it by this much, in logs.
BOUND_SLACK = 0.02


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PriorSensitivity(Result):
    """An answer at each of many priors.

    Attributes
    ----------
    curve
        A Dataset with a dimension for each varied `pm.Data`. For a Bayes factor it holds
        ``log_bf10``, ``mcse``, ``bf10``, ``bf01`` and ``posterior_null``. For a decision it holds
        ``action``, ``expected_loss`` or ``expected_utility``, ``mcse`` and ``tied``. ``method``
        says whether a point was ``"reweighted"`` or ``"refitted"``.
    flips
        Where the conclusion changes along the first dimension: `at` about this value, between
        `lower` and `upper`, from `before` to `after`. For a Bayes factor the conclusion is the more
        probable hypothesis. An action that varies continuously has no flips.
    log_bf10_bound
        The greatest log BF10 that any prior on the tested number gives, or None if no single
        bound applies.
    refits
        How many new fits it took.
    """

    curve: xr.Dataset
    flips: pd.DataFrame
    log_bf10_bound: float | None
    refits: int
    shown: SensitivityDisplay = field(repr=False)

    def content(self) -> Content:
        return self.shown.content(self.checks)

    def chart(self) -> Curves:
        return self.shown.chart()

    def summary(self) -> pd.DataFrame:
        return self.curve.to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        bound = {} if self.log_bf10_bound is None else {"log_bf10_bound": self.log_bf10_bound}
        flips = {"flips": self.flips.rename_axis("flip").to_xarray()} if len(self.flips) else {}
        return {"curve": self.curve.assign_attrs(bound), **flips}


def prior_sensitivity(
    result: BayesFactor | Decision,
    values: Mapping[str, Sequence[Any]],
    *,
    averaged_over: BayesFactor | None = None,
    bound: bool = True,
    target_mcse: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    max_points: int = MAX_POINTS,
    executor: Executor | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> PriorSensitivity:
    """Repeat a Bayes factor or a decision at other values of the prior's `pm.Data`.

    Draws are reweighted where their diagnostics allow it, and the model is refitted where not.

    Parameters
    ----------
    result
        A result of `bayes_factor` or `decide`.
    values
        For each `pm.Data` to vary, the values to try. Several names give every combination.
    averaged_over
        For a decision that was made on the `idata` of a Bayes factor: that Bayes factor.
    bound
        Whether to find the greatest BF10 under any prior too, which takes a few small fits.
    target_mcse
        The Monte Carlo error of each log Bayes factor to work towards.
    potentials, model, backend
        For a decision, as in `bayes_factor`. A Bayes factor brings its own.
    max_points
        The most combinations of values to accept.
    executor
        A `concurrent.futures.Executor` to spread new fits over. It does not change the result.
    random_seed
        The same seed gives the same result.
    progressbar
        Whether to show progress during long work.

    Returns
    -------
    PriorSensitivity

    Raises
    ------
    InputError
        If a name is not a `pm.Data` that the prior reads.
    DrawsError
        If the model has changed since the result was computed.
    """
    check_positive(max_points=max_points)
    options, seed = Settings(potentials, backend, target_mcse), resolve_seed(random_seed)
    rng = stream(seed, "sensitivity")
    with progress("Prior sensitivity", progressbar) as advance, serial_blas():
        subject = _subject(result, averaged_over, model, options)
        grid = Grid.read(subject.full, values, max_points)
        study, settings = subject.study(grid, target_mcse), grid.settings
        found, log_nulls = dict[int, tuple[Point, str]](), []
        for position, fits, method in study.fits(settings, rng, advance, executor):
            found[position] = subject.point(settings[position], fits, rng), method
            log_nulls.append(fits[0].log_evidence)
        ordered = [found[position] for position in sorted(found)]
        points = [point for point, _ in ordered]
        curve = grid.stacked([point.numbers.assign(method=method) for point, method in ordered])

        def evaluate(setting: Setting) -> Point:
            advance("finding where the conclusion flips", 0.9)
            ((_, fits, _),) = study.fits([setting], rng, lambda stage, done: None, None)
            return subject.point(setting, fits, rng)

        flips, log_bound = find_flips(grid, points, evaluate), None
        if bound and isinstance(subject, _FactorSubject):
            advance("the bound over all priors", 0.95)
            log_bound = subject.log_bound(curve, log_nulls, rng, executor)
    prior_null = result.prior_null if isinstance(result, BayesFactor) else None
    return PriorSensitivity(
        curve=curve,
        flips=flips,
        log_bf10_bound=log_bound,
        refits=study.refits,
        methods=Methods(
            "The answer under each prior was found by importance sampling from the nearest fits "
            f"where that passed its checks, and otherwise by a refit ({study.refits:,} in all).",
            specification(subject.full.bambi or subject.full.model),
        ),
        shown=SensitivityDisplay(grid, curve, points, flips, log_bound, prior_null),
        checks=(*_checks(curve, study.refits, target_mcse), *_carried(result, points)),
        random_seed=seed,
    )


def _subject(
    result: Any, test: Any, model: Any, settings: Settings
) -> "_FactorSubject | _DecisionSubject":
    if isinstance(result, BayesFactor) and test is None:
        return _FactorSubject(result)
    if isinstance(result, Decision) and isinstance(test, BayesFactor | None):
        return _DecisionSubject(result, model, settings, test)
    raise InputError(
        f"result is a {type(result).__name__}. Pass the result of bayes_factor or of decide. "
        "averaged_over= takes a Bayes factor, and only beside a decision."
    )


def _checks(curve: xr.Dataset, refits: int, target_mcse: float) -> list[Check]:
    count = int((curve["method"] == "reweighted").sum())
    detail = f"safe at {count} of {curve['method'].size} points; refits: {refits}"
    checks = [Check("Reweighting", True, detail)]
    if "log_bf10" in curve:
        worst = float(curve["mcse"].max())
        detail = f"largest error {worst:.2g} in log BF10, target {target_mcse:g}"
        checks.append(Check("Precision along the curve", worst <= 1.5 * target_mcse, detail))
    return checks


def _carried(result: Result, points: list[Point]) -> list[Check]:
    """The checks of the result itself, and one of each kind that failed at some point."""
    return [*result.checks, *{c.name: c for point in points for c in point.failed}.values()]


class _FactorSubject:
    """A Bayes factor. Its verdict is the more probable hypothesis."""

    def __init__(self, result: BayesFactor) -> None:
        self.result, origin = result, result.origin
        old, settings = origin.hypotheses[0].family.full, origin.hypotheses[0].family.settings
        self.full = settings.audit(old.bambi or old.model)
        then, now = old.space.data, self.full.space.data
        if changed := [
            n for n in then if not np.array_equal(then[n], now.get(n, []), equal_nan=True)
        ]:
            raise DrawsError(
                f"The data {changed[0]!r} have changed since this Bayes factor was computed. "
                "Restore them with pm.set_data, or compute it again."
            )
        points = posterior_points(self.full, origin.idata, check=False)
        self._family = ModelFamily(self.full, points, settings)

    def study(self, grid: Grid, target_mcse: float) -> Study:
        origin = self.result.origin
        settings = replace(self._family.settings, target_mcse=target_mcse)
        family = replace(self._family, settings=settings)
        hypotheses = [replace(own, family=family) for own in origin.hypotheses]
        return Study(hypotheses, origin.fits, grid, settings.limits["target_mcse"])

    def point(self, setting: Setting, fits: list[Fit], rng: np.random.Generator) -> Point:
        log_bf10, mcse = log_bayes_factor(fits)
        log_odds = log_odds_of("prior_null", self.result.prior_null) - log_bf10
        numbers = {
            "log_bf10": log_bf10,
            "mcse": mcse,
            "bf10": display.exp(log_bf10),
            "bf01": display.exp(-log_bf10),
            "posterior_null": display.probability(log_odds, mcse).value,
        }
        is_tied = abs(log_odds) <= display.TIE * mcse
        return Point(xr.Dataset(numbers), "H0" if log_odds > 0 else "H1", is_tied)

    def log_bound(
        self,
        curve: xr.Dataset,
        log_nulls: list[float],
        rng: np.random.Generator,
        executor: Executor | None,
    ) -> float | None:
        """The greatest log BF10 under any prior, if one number holds for the whole curve.

        `log_nulls` has the evidence of H0 at each point.
        """
        origin = self.result.origin
        null, other = (own.member for own in origin.hypotheses)
        if not null.atom or other.atom or np.ptp([origin.fits[0].log_evidence, *log_nulls]) > 1e-6:
            return None
        try:
            likelihood = IntegratedLikelihood(self._family, null)
            likelihood.explore(rng, lambda stage, done: None, executor, whole=False)
        except PmdecideError:
            # The null is not one number, or its likelihood has no peak: there is no bound to show.
            return None
        _, log_ratio, _ = likelihood.curves(log_nulls[0])[0]
        log_bound = max(float(log_ratio.max()), 0.0)
        # A curve that passes it shows that the data reach more than the tested number's own prior.
        passes = curve["log_bf10"] - 4 * curve["mcse"] > log_bound + BOUND_SLACK
        return None if passes.any() else log_bound


class _DecisionSubject:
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
        if (MIXTURE_ATTRIBUTE in self._stored.attrs) != (test is not None):
            raise InputError(
                "averaged_over= goes with a decision on the idata of a Bayes factor, and only with "
                "that. Pass the result of bayes_factor there. Other averaged draws can't be "
                "refitted."
            )
        self._test = None if test is None else _FactorSubject(test)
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
        family = ModelFamily(self.full, points, self.settings, needs_evidence=False)
        tolerance = np.sqrt((1 / LEAST_RELATIVE_ESS - 1) / np.prod(points.shape[:2]))
        hypothesis = Hypothesis(family, Member(self.full))
        return Study([hypothesis], [Fit(self.full, points)], grid, tolerance)

    def point(self, setting: Setting, fits: list[Fit], rng: np.random.Generator) -> Point:
        values, weights, chains = self._values(setting, fits, rng)
        draws = self.full.labelled(values, chains)
        constants = [n for n, x in self._stored.items() if "draw" not in x.dims and n not in draws]
        predicts = self.result.solved.problem.outcomes is not None and not self.full.bambi
        model = fix(self.full.model, setting).model if predicts else None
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

    def _values(
        self, setting: Setting, fits: list[Fit], rng: np.random.Generator
    ) -> tuple[dict[str, Any], Any, int]:
        """The draws, their weights, and the number of chains."""
        if self._test:
            share = float(self._test.point(setting, fits, rng).numbers["posterior_null"])
            chosen = allot(np.array([share, 1 - share]), DRAWS, rng)
            return mixture_values(fits, chosen, self._names, rng), None, CHAINS_RETURNED
        (fit,) = fits
        values = reader(fit.audited, self._names)(pooled(fit.points), rng, False)
        weights = None if fit.log_weights is None else softmax(fit.log_weights)
        return values, weights, len(fit.points)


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
