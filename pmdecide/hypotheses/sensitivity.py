"""How a Bayes factor or a decision moves with the parameters of the prior."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from pmdecide.arguments import check_positive
from pmdecide.decisions.decide import Decision
from pmdecide.display.charts import Curves
from pmdecide.display.content import Check, Content
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.hypotheses import sensitivity_display
from pmdecide.hypotheses.factor import BayesFactor
from pmdecide.hypotheses.flips import find_flips
from pmdecide.hypotheses.grid import Grid, Setting
from pmdecide.hypotheses.sides import Settings
from pmdecide.hypotheses.subjects import DecisionSubject, FactorSubject, Point
from pmdecide.numerics.batches import serial_blas
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

MAX_POINTS = 1000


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
    shown: sensitivity_display.Shown = field(repr=False)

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
    settings, seed = Settings(potentials, backend, target_mcse), resolve_seed(random_seed)
    rng = stream(seed, "sensitivity")
    with progress("Prior sensitivity", progressbar) as advance, serial_blas():
        subject = _subject(result, averaged_over, model, settings)
        grid = Grid.read(subject.full, values, max_points)
        study = subject.study(grid, target_mcse)
        found, rows = dict[int, Point](), dict[int, xr.Dataset]()
        for position, answer in study.answers(grid.settings, rng, advance, executor):
            found[position] = subject.point(answer, rng)
            rows[position] = found[position].numbers.assign(method=answer.method)
        points, curve = (
            [found[i] for i in sorted(found)],
            grid.stacked([rows[i] for i in sorted(rows)]),
        )

        def evaluate(setting: Setting) -> Point:
            advance("finding where the conclusion flips", 0.9)
            ((_, answer),) = study.answers([setting], rng, lambda stage, done: None, None)
            return subject.point(answer, rng)

        flips, log_bound = find_flips(grid, points, evaluate), None
        if bound and isinstance(subject, FactorSubject):
            advance("the bound over all priors", 0.95)
            log_bound = subject.log_bound(rng, executor)
    if log_bound is not None and (curve["log_bf10"] - 4 * curve["mcse"] > log_bound + 0.02).any():
        # The varied data reach more than the tested number's own prior.
        log_bound = None
    prior_null = result.prior_null if isinstance(result, BayesFactor) else None
    return PriorSensitivity(
        curve=curve,
        flips=flips,
        log_bf10_bound=log_bound,
        refits=study.refits,
        shown=sensitivity_display.Shown(grid, curve, points, flips, log_bound, prior_null),
        checks=(*_checks(curve, study.refits, target_mcse), *_carried(result, points)),
        random_seed=seed,
    )


def _subject(
    result: Any, test: Any, model: Any, settings: Settings
) -> FactorSubject | DecisionSubject:
    if isinstance(result, BayesFactor) and test is None:
        return FactorSubject(result)
    if isinstance(result, Decision) and isinstance(test, BayesFactor | None):
        return DecisionSubject(result, model, settings, test)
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
