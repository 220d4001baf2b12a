"""Bayes factor design analysis: how often a study of each size gives compelling evidence.

Each size is a `PlannedStudy`, with its model and its hypotheses. Data sets are simulated from the
supposed truth until the shares are precise (Schönbrodt and Wagenmakers 2018). `factors` gives their
Bayes factors, and those that may lie on the wrong side of a threshold count towards the error.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtr, ndtri

from pmdecide.arguments import (
    check_limit,
    check_positive,
    unrolled,
    whole_numbers,
)
from pmdecide.batches import batch_counts, fitting, map_jobs, serial_blas
from pmdecide.decisions.inputs.predict import Predict
from pmdecide.display.charts import Curve, Curves, Mark
from pmdecide.display.content import Cell, Check, Content, Estimate, Methods, Table
from pmdecide.display.progress import progress
from pmdecide.errors import ConvergenceError, InputError, LimitError, ModelError
from pmdecide.hypotheses.family import Settings
from pmdecide.inference.budget import AIM, remaining_share
from pmdecide.model.resolve import given_or_context
from pmdecide.model.specification import sampling_model
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.rules.factors import CHECKED, Z, disagree, least_work
from pmdecide.rules.grid import describe, grid_names
from pmdecide.rules.planned_study import MAX_ROWS, Plan, PlannedStudy
from pmdecide.streams import stream
from pmdecide.target import Advance, Array
from pmdecide.wording import plain

USUAL_POWER = 0.8
"""The convention in planning a study. It only chooses the size that is printed and marked."""
PILOT = 8
"""At each size, the data sets on which a method is chosen and checked."""
TOLERANCE, WIDEST_TOLERANCE = 3.0, 0.1
"""The error of a log Bayes factor at a threshold, in units of `target_mcse`, and at most."""
MINUTE, SETUP_WORK, JOB_WORK = 6e10, 1e9, 2e9
"""Work in a minute of one core, in deriving the models of one size, and in one job."""
ROW_WORK = 5
"""Of the log density of one normal observation."""
FIRST_SETS = 4
"""Over `target_mcse`, the data sets of the first round. They suffice for a power of 97%."""
ROUGH_SIZE = 0.2
"""A size whose error is a larger share of it is no number to plan a study by."""
STEPS = 50
"""Of the curve that is drawn between two sizes."""
MAX_ROUNDS = 4
"""Of more data sets at one size. The second is nearly always the last."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DesignAnalysis(Result):
    """The chance of each outcome of a planned test. Arrays run over ``"size"``, and lists in `at`.

    Attributes
    ----------
    power, misleading
        The chance of a Bayes factor of `threshold` or more for the true hypothesis, and for the
        other. Where neither is true, `power` is for H1.
    mcse, misleading_mcse
        The Monte Carlo error of `power` or of `misleading`, whichever is larger, and of the second.
    truth
        ``"H0"``, ``"H1"`` or ``"neither"``.
    data_sets
        How many were simulated.
    """

    power: xr.DataArray
    misleading: xr.DataArray
    mcse: xr.DataArray
    misleading_mcse: xr.DataArray
    truth: xr.DataArray
    data_sets: xr.DataArray
    threshold: float
    assumptions: tuple[str, ...]
    _names: tuple[str, ...]

    def size_for(self, power: float) -> float | xr.DataArray:
        """The least size with this power, interpolated between the two sizes about it.

        Parameters
        ----------
        power
            The wanted chance of compelling evidence, such as 0.8.

        Returns
        -------
        int, float or xarray.DataArray
            Whole if all of `sizes` were. One for each true value, if `at` has several.

        Raises
        ------
        InputError
            If the sizes that were simulated do not lie on both sides of it, or lie too far apart.
        """
        check_positive(power=power)
        if power >= 1:
            raise InputError(f"power is {power!r}. Pass a chance below 1, such as 0.8.")
        sizes, is_whole = list[float](), self.power["size"].dtype.kind != "f"
        for name, own in self._curves():
            where = f" at {name}" * bool(name)
            if (found := _size_for(own, power)) is None:
                raise InputError(
                    f"The power{where} goes from {float(own['power'][0]):.2f} to "
                    f"{float(own['power'][-1]):.2f} over these sizes, and does not rise through "
                    f"{power:g}. Add {'larger' if own['power'][-1] < power else 'smaller'} sizes."
                )
            if found.mcse > ROUGH_SIZE * found.value:
                raise InputError(
                    f"These sizes put that of a power of {power:g}{where} only at "
                    f"{found.value:,.1f} ± {found.mcse:,.1f}. Add sizes about that one and below "
                    "it, or lower target_mcse."
                )
            sizes.append(int(np.ceil(found.value)) if is_whole else found.value)
        frame = self.power.isel(size=0, drop=True).rename("size")
        return frame.copy(data=np.reshape(sizes, frame.shape)) if frame.ndim else sizes[0]

    def _curves(self) -> list[tuple[str, xr.Dataset]]:
        """The numbers over the sizes, for each true value."""
        numbers, dims = self.datasets()["design_analysis"], self.power.dims[1:]
        parts = (
            numbers.isel(dict(zip(dims, i, strict=True))) for i in np.ndindex(self.power.shape[1:])
        )
        return list(zip(self._names, parts, strict=True))

    def content(self) -> Content:
        tables, conclusion = [], list[Cell]()
        for name, own in self._curves():
            rows: list[list[Cell]] = [
                [plain(size), Estimate(power, mcse), Estimate(misleading, error), int(count)]
                for size, power, misleading, mcse, error, _, count in (
                    own.reset_coords(drop=True).to_dataframe().itertuples()
                )
            ]
            tables.append(Table(["Size", "Power", "Misleading", "Data sets"], rows, name))
            favoured = "H0" if own["truth"][0] == "H0" else "H1"
            start = f"At {name}, a" if name else "A"
            conclusion.append(f"{start} Bayes factor of {self.threshold:g} for {favoured} has ")
            if size := _size_for(own, USUAL_POWER):
                conclusion += [f"a chance of {USUAL_POWER:.0%} at a size of ", size, ". "]
            else:
                conclusion += ["a chance of ", rows[-1][1], f" at a size of {rows[-1][0]:,}. "]
        conclusion[-1] = str(conclusion[-1]).rstrip()
        return Content("Design analysis", conclusion, tables, self.assumptions, self.checks)

    def chart(self) -> Curves:
        curves, sizes = [], self.power["size"].to_numpy()
        for name, own in self._curves():
            if len(sizes) > 1:
                curves.append(Curve(name or "Power", *_between_sizes(own)))
            power, reach = own["power"].to_numpy(), 2 * own["mcse"].to_numpy()
            band = (power - reach).clip(0), (power + reach).clip(None, 1)
            curves.append(Curve(name or "Power", sizes, power, *band, style="points"))
            curves.append(
                Curve(name or "Misleading", sizes, own["misleading"].to_numpy(), style="dashed")
            )
        return Curves(
            curves,
            x_label="Size",
            y_label="Chance",
            title=f"Evidence of {self.threshold:g} to 1: right, or misleading (dashed)",
            y_marks=[Mark(f"{USUAL_POWER:.0%}", USUAL_POWER)],
        )

    def summary(self) -> pd.DataFrame:
        return self.datasets()["design_analysis"].to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        names = ["power", "misleading", "mcse", "misleading_mcse", "truth", "data_sets"]
        numbers = {name: getattr(self, name) for name in names}
        return {"design_analysis": xr.Dataset(numbers, attrs={"threshold": self.threshold})}


def _probits(curve: xr.Dataset, wanted: float = USUAL_POWER) -> Array:
    """Of the power. They are near linear in the root of the size, for a fixed effect."""
    edge = np.minimum(0.5 / curve["data_sets"].to_numpy(), min(wanted, 1 - wanted) / 2)
    return ndtri(curve["power"].to_numpy().clip(edge, 1 - edge))


def _between_sizes(curve: xr.Dataset) -> tuple[Array, Array]:
    """Sizes and their power, interpolated as in `_size_for`."""
    roots = np.sqrt(curve["size"].to_numpy())
    fine = np.unique(np.linspace(roots[:-1], roots[1:], STEPS))
    return fine**2, ndtr(np.interp(fine, roots, _probits(curve)))


def _size_for(curve: xr.Dataset, wanted: float) -> Estimate | None:
    """At the last rise through `wanted`.

    Under H0, or an effect from the prior, the probit of power is nearer linear in the log of the
    size than in its root. The share by which the two differ midway counts as error.
    """
    short = np.flatnonzero(curve["power"] < wanted)
    if not len(short) or short[-1] == curve.sizes["size"] - 1:
        return None
    ends = curve.isel(size=slice(short[-1], short[-1] + 2))
    probits, roots = _probits(ends, wanted), np.sqrt(ends["size"].to_numpy())
    share = (ndtri(wanted) - probits[0]) / np.ptp(probits)
    errors = ends["mcse"].to_numpy() * np.sqrt(2 * np.pi) * np.exp(probits**2 / 2)
    root, error = roots[0] + share * np.ptp(roots), np.hypot(*errors * [1 - share, share])
    noise = 2 * root * error * np.ptp(roots) / np.ptp(probits)
    bend = (root * np.ptp(roots) / roots.sum()) ** 2
    return Estimate(float(root**2), float(np.hypot(noise, bend)))


def design_analysis(
    null: Any,
    *,
    experiment: Predict,
    sizes: Sequence[float],
    at: Mapping[str, Any] | None = None,
    threshold: float = 10,
    alternative: Any = None,
    target_mcse: float = 0.01,
    max_minutes: float = 60,
    max_rows: int = MAX_ROWS,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    executor: Executor | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> DesignAnalysis:
    """The chance that a study of each size gives compelling evidence, or misleading evidence.

    Parameters
    ----------
    null, alternative, potentials
        As in `bayes_factor`. No draws are needed.
    experiment
        A `Predict` of the observed variables, whose `data` or `coords` is a function of the size.
        Their simulated values replace those that the model holds.
    sizes
        The sizes to simulate. One that counts nothing, such as an exposure, need not be whole.
    at
        True values, as in `risk`: a list gives a curve for each. Elements may be given by label,
        as in an atom. All else is drawn from its prior under H1.
    threshold
        The Bayes factor, for either hypothesis, that counts as compelling.
    target_mcse
        The Monte Carlo error of each chance to work towards. Half of it takes four times as long.
    max_minutes, max_rows
        The most work to accept, in estimated minutes of one core, and values in one data set.
    model
        A PyMC or Bambi model, or a function that builds one for a size.
    executor
        A `concurrent.futures.Executor` to spread the data sets over. It does not change the result.
    random_seed, progressbar, backend
        As in `marginal_likelihood`.

    Returns
    -------
    DesignAnalysis

    Raises
    ------
    LimitError
        If the work is past `max_minutes`, or a data set past `max_rows`.
    ModelError
        If the model can't be resized or simulated, or the answer depends on the true value of a
        variable that has an improper prior and is not in `at`.
    ConvergenceError
        If too many simulated data sets have no Bayes factor that passes its checks.
    """
    check_positive(threshold=threshold, target_mcse=target_mcse)
    check_limit(max_minutes=max_minutes, max_rows=max_rows)
    if threshold <= 1:
        raise InputError(f"threshold is {threshold!r}. Pass a Bayes factor above 1, such as 10.")
    at = {name: at[name] for name in grid_names(at or {})}  # type: ignore[index]
    model = model if callable(model) else given_or_context(model)
    _check_experiment(experiment, model)
    sizes = _read_sizes(sizes, experiment)
    tolerance = min(TOLERANCE * target_mcse, WIDEST_TOLERANCE)
    settings, seed = Settings(deepcopy(potentials), backend, tolerance), resolve_seed(random_seed)
    plan = Plan(null, alternative, experiment, at, model, settings, max_rows)
    cuts = np.log(threshold) * np.array([-1, 1])
    with progress("Design analysis", progressbar) as advance, serial_blas():
        studies, check = _prepare(plan, sizes, cuts, target_mcse, max_minutes, seed, advance)
        tallies, shares = [], np.cumsum([0, *(study.factors.work for study in studies)])
        for study, before in zip(studies, shares, strict=False):

            def report(done: float, study: PlannedStudy = study, before: float = before) -> None:
                advance(f"size {study.size:,}", (before + done * study.factors.work) / shares[-1])

            tallies.append(_simulate(study, cuts, target_mcse, seed, report, executor))
    return _result(studies, tallies, float(threshold), target_mcse, check, seed)


def _check_experiment(experiment: Any, model: Any) -> None:
    is_predict = isinstance(experiment, Predict)
    if not is_predict or not any(map(callable, (experiment.data, experiment.coords, model))):
        raise InputError(
            "experiment must be a Predict whose data or coords is a function of the size, such as "
            "dec.Predict('y', coords=lambda n: {'obs': range(n)})."
        )


def _read_sizes(sizes: Any, experiment: Predict) -> Sequence[float]:
    """In order. Those that count the labels of a dimension must be whole."""
    given = np.atleast_1d(sizes := unrolled("sizes", sizes))
    is_real = given.ndim == 1 and given.dtype.kind == "f" and np.isfinite(given).all()
    if callable(experiment.coords) or not is_real or not (given % 1).any():
        return whole_numbers("sizes", sizes)
    check_positive(**{"The least of sizes": float(given.min())})
    return np.unique(given).tolist()


def _prepare(
    plan: Plan,
    sizes: Sequence[float],
    cuts: Array,
    target_mcse: float,
    max_minutes: float,
    seed: int,
    advance: Advance,
) -> tuple[list[PlannedStudy], Check]:
    """A study of each size with its method chosen and checked. Each step may show too much work."""
    studies, differences, data_sets = list[PlannedStudy](), [], _most_data_sets(target_mcse)
    # Until a size has its study, it is taken to cost what the simplest model of as many rows does.
    least = [least_work(1, ROW_WORK * plan.rows(size)) for size in sizes]

    def check_work() -> None:
        works = [study.factors.work for study in studies]
        works += [max(work, *works, 0) for work in least[len(works) :]]
        count = data_sets * (len(studies[0].grid) if studies else 1)
        if (minutes := (sum(works) * count + SETUP_WORK * len(sizes)) / MINUTE) > max_minutes:
            raise LimitError(
                f"Up to {count * len(sizes):,.0f} Bayes factors would take about {minutes:,.0f} "
                f"minutes of one core, or more. That is past max_minutes={max_minutes:g}. Use "
                "fewer or smaller sizes, or double target_mcse for a quarter of the work. "
                "Otherwise raise max_minutes, and pass executor=."
            )

    check_work()
    plan.check_rows(sizes[-1], plan.rows(sizes[-1]))
    improper = plan.settings.audit(plan.model_for(sizes[0])).findings.improper
    for size in sizes:
        advance(f"preparing size {size:,}", 0.0)
        studies.append(study := PlannedStudy(plan, size, improper))
        check_work()
        rng = stream(seed, "design analysis", "pilot", study.key)
        points = np.resize(rng.permutation(len(study.grid)), PILOT)
        drawn = [study.simulate(int(point), 1, rng) for point in points]
        pilot = {name: np.concatenate([each[name] for each in drawn]) for name in drawn[0]}
        study.factors.prepare(pilot, rng)
        study.check_possible(pilot)
        check_work()
        differences.append(study.factors.check(pilot, cuts, rng))
        check_work()
    _check_held(studies[0], cuts, seed)
    methods = dict.fromkeys(method for study in studies for method in study.factors.methods)
    detail = f"by {', and '.join(methods)}"
    if len(gaps := np.concatenate(differences)):
        detail += (
            f"; on {len(gaps)} data sets, bridge sampling differs by at most "
            f"{abs(gaps).max():.2g} in log BF10"
        )
    return studies, Check("Bayes factors", True, detail)


def _most_data_sets(mcse: float) -> float:
    """What a chance of one half takes."""
    return 0.25 / mcse**2


def _check_held(study: PlannedStudy, cuts: Array, seed: int) -> None:
    """The same noise about other true values must give the same Bayes factors."""

    def matter(point: int, names: list[str]) -> bool:
        found = []
        for held in (study.held, study.moved(names)):
            rng = stream(seed, "design analysis", "invariance", point)
            found.append(study.factors(study.simulate(point, 2 * CHECKED, rng, held), None, rng))
        return disagree(found[0], found[1], cuts)

    for point in range(len(study.grid) if study.unstated else 0):
        if matter(point, study.unstated):
            needed = [name for name in study.unstated if matter(point, [name])] or study.unstated
            raise ModelError(
                f"The answer depends on the true value of {needed}, whose prior is "
                "improper and can't be drawn from. Give that value in at=."
            )


@dataclass(frozen=True)
class _Tally:
    """Of data sets: how many, and for H0 and H1 how many pass the threshold or may be misjudged."""

    count: int
    passed: Array
    doubtful: Array
    failed: int

    @classmethod
    def of(cls, bounds: Array, cuts: Array) -> "_Tally":
        lower, value, upper = bounds
        margin = value - cuts[:, None]
        with np.errstate(all="ignore"):
            errors = np.where(margin > 0, value - lower, upper - value) / Z
            doubt = np.nan_to_num(ndtr(-abs(margin) / errors), nan=1.0)
        doubt[:, lower == upper] = 0.0
        passed = np.array([margin[0] <= 0, margin[1] >= 0]).sum(axis=1)
        return cls(len(value), passed, doubt.sum(axis=1), int(np.isnan(value).sum()))

    def __add__(self, other: "_Tally") -> "_Tally":
        return _Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def _variances(self) -> Array:
        """Of one data set, after Agresti and Coull, so that a count of zero has an error too."""
        shares = (self.passed + 2) / (self.count + 4)
        return shares * (1 - shares)

    @property
    def errors(self) -> Array:
        return np.hypot(np.sqrt(self._variances / self.count), self.doubtful / self.count)

    def wanted(self, target_mcse: float) -> int:
        """How many more would reach the target. No number of them removes the doubt."""
        allowed = np.array([remaining_share(target_mcse, x / self.count) for x in self.doubtful])
        more = np.ceil((self._variances / allowed**2).max()) - self.count
        return int(more + 0.02 * self.count + 1) if more > 0 else 0


Job = tuple[int, int, int]
"""A row of the grid, how many data sets came before, and how many to simulate."""


@serial_blas()
def _run(study: PlannedStudy, cuts: Array, seed: int, job: Job) -> _Tally:
    point, before, count = job
    rng = stream(seed, "design analysis", study.key, point, before)
    return _Tally.of(study.factors(study.simulate(point, count, rng), cuts, rng), cuts)


def _simulate(
    study: PlannedStudy,
    cuts: Array,
    target_mcse: float,
    seed: int,
    report: Any,
    executor: Executor | None,
) -> list[_Tally]:
    """For each row of the grid, in rounds that no executor changes."""
    tallies = [_Tally(0, np.zeros(2), np.zeros(2), 0)] * len(study.grid)
    # Precision beyond the target is taken where it costs no more than a job or two.
    is_cheap = _most_data_sets(AIM * target_mcse) * len(tallies) * study.factors.work < 2 * JOB_WORK
    aim = AIM * target_mcse if is_cheap else target_mcse
    wanted, most = [int(np.ceil(FIRST_SETS / aim))] * len(tallies), _most_data_sets(aim)
    batch = min(fitting(int(study.factors.work), int(JOB_WORK)), fitting(study.width))
    for _ in range(MAX_ROUNDS):
        jobs = [
            (point, tally.count + i * batch, count)
            for point, (tally, more) in enumerate(zip(tallies, wanted, strict=True))
            for i, count in enumerate(batch_counts(more, batch))
        ]
        outcomes = map_jobs(partial(_run, study, cuts, seed), jobs, executor)
        for (point, _, _), found in zip(jobs, outcomes, strict=True):
            tallies[point] += found
            report(min(np.mean([tally.count for tally in tallies]) / most, 1.0))
            if (tally := tallies[point]).failed > target_mcse * max(tally.count, 1 / target_mcse):
                raise ConvergenceError(
                    f"At a size of {study.size:,}, {tally.failed} of {tally.count:,} data "
                    "sets have no Bayes factor that passes its checks. Start at a larger size, "
                    "fix plausible true values with at=, or non-centre the model's funnels."
                )
        if not any(wanted := [tally.wanted(aim) for tally in tallies]):
            break
    return tallies


def _result(
    studies: list[PlannedStudy],
    tallies: list[list[_Tally]],
    threshold: float,
    target_mcse: float,
    check: Check,
    seed: int,
) -> DesignAnalysis:
    first, rows = studies[0], []
    for study, own in zip(studies, tallies, strict=True):
        true, points = (np.array(study.truths) != "H0").astype(int), np.arange(len(own))
        shares = np.array([tally.passed / tally.count for tally in own])
        errors = np.array([tally.errors for tally in own])
        numbers = {
            "power": shares[points, true],
            "misleading": shares[points, 1 - true],
            "mcse": errors.max(axis=1),
            "misleading_mcse": errors[points, 1 - true],
            "truth": study.truths,
            "data_sets": [tally.count for tally in own],
        }
        rows.append(xr.Dataset({name: study.grid.label(x) for name, x in numbers.items()}))
    stacked = xr.concat(rows, pd.Index([study.size for study in studies], name="size"))
    (null, other), grid = first.hypotheses, first.grid
    fixed = f"are {describe(first.at)}. Any others are" if first.at else "are"
    notes = [
        f"H0 is {null.name}. H1 is {other.name}.",
        f"The true values {fixed} drawn from the prior, afresh for each data set.",
        *(f"The true value of {n!r} does not change the Bayes factor." for n in first.unstated),
    ]
    if "neither" in first.truths:
        notes.append("Where neither hypothesis is true, the power is that for H1.")
    worst = float(stacked["mcse"].max())
    detail = f"largest error {worst:.2g}, target {target_mcse:g}"
    if failed := sum(tally.failed for own in tallies for tally in own):
        detail += f"; it counts {failed} data sets that had no Bayes factor"
    return DesignAnalysis(
        **{str(name): array for name, array in stacked.items()},
        threshold=threshold,
        assumptions=tuple(notes),
        _names=tuple(map(grid.describe, range(len(grid)))) if grid.frame.ndim else ("",),
        methods=Methods(
            "Data sets of each size were simulated, and the shares whose Bayes factor passed the "
            "threshold were counted (Schönbrodt and Wagenmakers 2018). The Bayes factors were "
            f"found {check.detail}. The model is shown at a size of {first.size}.",
            sampling_model(first.hypotheses[0].family.full.model),
        ),
        checks=(Check("Precision", worst <= target_mcse, detail), check),
        random_seed=seed,
    )
