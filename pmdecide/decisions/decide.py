"""Choose the action of least posterior expected loss: the Bayes action, on the draws.

`decide` reads what was stated (`inputs/`) into a `Problem` (`formulation/`). `solving.solve` has
one of the `solvers/` propose an action, and `assessment/` judge it. `consequences` then says how
the outcome may turn out, and `display/` shows it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import Numbers, as_names, check_limit, is_many
from pmdecide.caching import cached_property
from pmdecide.decisions.assessment.assess import evaluate
from pmdecide.decisions.consequences import Consequences, read_metrics
from pmdecide.decisions.display import charts, frames, printout
from pmdecide.decisions.display.briefing import briefing
from pmdecide.decisions.display.frames import row_labels, score_name, score_sign
from pmdecide.decisions.display.phrases import MOST_ROWS
from pmdecide.decisions.formulation.problem import MAX_CELLS, Problem, is_uncertain
from pmdecide.decisions.inputs.constraints import Requirement, read_requirements
from pmdecide.decisions.inputs.criteria import Criterion
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.inputs.predict import Outcomes, Predict
from pmdecide.decisions.inputs.sample import read_draws
from pmdecide.decisions.inputs.tables import DrawOrder, normalised
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.solving import Solved, solve
from pmdecide.decisions.sweep import Sweep, sweep
from pmdecide.display.charts import Chart
from pmdecide.display.content import Cell, Content, Estimate, Rounded, Specification, Table
from pmdecide.display.document import Briefing
from pmdecide.display.progress import progress
from pmdecide.draws import group
from pmdecide.errors import InputError
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.target import Array
from pmdecide.wording import capitalised


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The score of one action. With ``per=``, each field has a value for each unit.

    Attributes
    ----------
    expected_loss, expected_utility, mcse
        As in `Decision`.
    regret, regret_mcse
        By how much it is worse than the chosen action, and the paired error of that.
    """

    expected_loss: Any
    expected_utility: Any
    mcse: Any
    regret: Any
    regret_mcse: Any
    _content: Content

    def __repr__(self) -> str:
        from pmdecide.display.text import render

        return render(self._content)

    def _repr_html_(self) -> str:
        from pmdecide.display.html import render

        return render(self._content)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Decision(Result):
    """The best action, how it may turn out, and how sure the draws are of it.

    With ``per=``, or a ready-made loss on a labelled variable, the numbers are DataArrays with a
    value for each unit.

    Attributes
    ----------
    action
        An item of the list, a number, or a DataArray.
    expected_loss, expected_utility
        What was optimised, at `action`; one is minus the other. Under `cvar` it is the mean of the
        worst draws, and for candidate losses the worst-case regret. Selection bias is taken out
        where it exceeds half an error.
    mcse
        Its Monte Carlo standard error.
    total
        Its sum over the units, with ``.value`` and ``.mcse``, as a loss or utility as was given.
    tied
        For a list: the actions that are too close to call, and nothing if one is clearly best.
        Otherwise whether the baseline or another distinct action is as good.
    action_mcse
        The Monte Carlo error of an action that is a number.
    as_good
        The range of actions that the draws cannot tell from the best, along ``bound``.
    gain
        What `action` gains over the baseline, with ``.value`` and ``.mcse``.
    optimum
        ``"exact"`` if no action can be better on these draws, and ``"local"`` if a search found
        it and nothing nearby is better.
    constraints
        For each constraint: whether it is ``binding``, its ``shadow_price`` (the gain from one
        more unit of slack) and the ``mcse`` of that. With ``subject_to`` also the action's
        ``level``, its ``level_mcse``, the ``bound``, and whether it is ``too_close`` to call.
    bound, gap
        Where a programme was solved: no action has a better total on these draws, and `action`
        falls short of that by `gap`. `total` is further off by any selection bias. Otherwise None.
    table
        For a list, each action's expected loss or utility, ``mcse``, ``regret``, ``regret_mcse``,
        ``prob_best`` and ``tied``; the 95% intervals of its outcome and its ``gain``; its
        ``prob_gain``; and each metric. For a number, the points that were ``tried``.
    """

    action: Any
    expected_loss: Any
    expected_utility: Any
    mcse: Any
    total: Estimate
    tied: Any
    action_mcse: Any
    as_good: xr.DataArray | None
    gain: Estimate | None
    optimum: Literal["exact", "local"]
    constraints: pd.DataFrame
    bound: float | None
    gap: float | None
    table: xr.Dataset
    solved: Solved = field(metadata={"doc": "The problem and its solution, for follow-up work."})
    consequences: Consequences = field(metadata={"doc": "The outcomes, for follow-up work."})

    @property
    def prob_gain(self) -> float | None:
        """The chance that `action` turns out better than the baseline, or None without one.

        With ``per=`` it is of the total, and for candidate losses the least of theirs.
        """
        return self._gain("above")

    @property
    def prob_gain_mcse(self) -> float | None:
        """Its Monte Carlo standard error."""
        return self._gain("above_mcse")

    def _gain(self, column: str) -> float | None:
        gains = None if self.gain is None else self.consequences.summaries.outcome.change
        return None if gains is None else float(gains[column].iloc[0])

    @property
    def metrics(self) -> pd.DataFrame:
        """Each metric's ``mean``, ``mcse`` and 95% interval, and its ``change`` from a baseline."""
        return frames.metrics(self.consequences)

    @property
    def is_utility(self) -> bool:
        """Whether a utility was given, and not a loss."""
        return self.solved.problem.is_utility

    @property
    def is_tied(self) -> bool:
        """Whether anything is too close to call."""
        return bool(self.tied.any() if isinstance(self.tied, xr.DataArray) else self.tied)

    @property
    def draws(self) -> xr.Dataset:
        """What the loss was given, but for predictions that depend on the action."""
        return self.solved.problem.draws

    def evaluate(self, action: Any) -> Evaluation:
        """Score any action on the same draws, beside the chosen one.

        Parameters
        ----------
        action
            In the form of `action`. A vector may also be a dict, a Series or one number for all.
        """
        return _evaluation_of(self.solved, action)

    def outcomes(self, action: Any = None, *, by_unit: bool = False) -> xr.Dataset:
        """Each draw's ``utility`` or ``loss``, its ``gain`` over any baseline, and each metric.

        Weighted draws have the coordinate ``weights``, and candidate losses the dimension
        ``candidate``. Under a criterion these are still the outcomes themselves.

        Parameters
        ----------
        action
            As in `evaluate`. By default, the chosen one.
        by_unit
            With ``per=``, keep each unit's utility or loss and its gain, in place of their totals.
        """
        return self.consequences.draws(action, by_unit)

    def repeat(
        self, idata: Any = None, *, weights: Numbers | str | None = None, model: Any = None
    ) -> "Decision":
        """The same problem on other draws, or on these draws reweighted.

        Parameters
        ----------
        idata
            The other draws.
        weights
            As in `decide`. Those of this decision are not carried over to other draws.
        model
            The model that predicts from the other draws, if it is not the same.
        """
        problem = replace(self.solved.problem, simulated=None)
        if idata is not None:
            problem = replace(
                problem, stored=read_draws(idata), order=DrawOrder.of(idata), weights=None
            )
        is_new = idata is not None or weights is not None
        if is_new and (new := problem.order.weights(weights)) is not None:
            old = 1 if problem.weights is None else problem.weights
            problem = replace(problem, weights=normalised(old * new))
        outcomes = problem.outcomes
        if outcomes is not None and model is not None:
            outcomes = Outcomes(outcomes.request, model, outcomes.backend)
        return decision_of(replace(problem, outcomes=outcomes), self.consequences.metrics, False)

    def sweep(self, *, progressbar: bool = True, **values: float | Iterable[float]) -> Sweep:
        """Decide again at each value of one input, or of two.

        Parameters
        ----------
        progressbar
            Show a bar during long work.
        **values
            One or two names and their values, as in ``sweep(willingness=np.linspace(0, 5e4, 51))``.
            A name is a keyword of the loss, one of ``parameters``, an argument of a ready-made
            loss, ``total``, ``max_total`` or a named constraint, whose bound it then is.
        """
        return sweep(self.consequences, values, self.random_seed, progressbar)

    @cached_property
    def briefing(self) -> Briefing:
        """What a report shows, with the inputs that the choice turns on."""
        return briefing(self.consequences)

    def plot(self, ax: Any = None, *, units: str = "", kind: str = "outcome") -> Any:
        """Draw how the actions may turn out, or the inputs that the choice turns on.

        Parameters
        ----------
        ax, units
            As for any result.
        kind
            ``"outcome"`` or ``"tornado"``.
        """
        from pmdecide.display.figures import draw

        if kind not in ("outcome", "tornado"):
            raise InputError(f"kind is {kind!r}. Use 'outcome' or 'tornado'.")
        if (chart := self.chart() if kind == "outcome" else self.briefing.tornado) is None:
            why = self.briefing.no_tornado or "No input changes how the actions compare."
            raise InputError(f"This decision has no tornado. {why}")
        return draw(chart, ax, units)

    def content(self) -> Content:
        return printout.content(self.consequences)

    def chart(self) -> Chart:
        return charts.chart(self.consequences)

    def summary(self) -> pd.DataFrame:
        """A row for each action of a list, best first, or else for each unit or component."""
        return frames.summary(self.consequences)

    def datasets(self) -> dict[str, xr.Dataset]:
        groups = {"decision": frames.numbers(self.solved), "actions": self.table}
        groups["constraints"] = self.constraints.to_xarray()
        groups |= frames.outcome_groups(self.consequences)
        return {
            name: group for name, group in groups.items() if all(group.sizes.values()) and group
        }


def decide(
    idata: Any,
    loss: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    actions: Any = None,
    *,
    utility: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    per: str | Sequence[str] | None = None,
    predict: Predict | None = None,
    criterion: Criterion | None = None,
    subject_to: Mapping[str, Requirement] | Sequence[Requirement] | Requirement | None = None,
    baseline: Any = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    parameters: Mapping[str, Any] | None = None,
    weights: Numbers | str | None = None,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
    max_cells: float = MAX_CELLS,
) -> Decision:
    """Choose the action of least posterior expected loss, or of greatest expected utility.

    Parameters
    ----------
    idata
        A DataTree, InferenceData or Dataset of draws. Draws backed by Dask are streamed. Or a
        table with a row for each draw: a DataFrame or a dict of arrays.
    loss, utility
        One of them: a function ``loss(draws, action)`` on xarray objects that returns a value for
        each draw, or one of `losses`. An infinite loss rules its action out. A dict of candidate
        functions gives the action of least worst-case regret.
    actions
        A list, `Continuous` or `Integer`. A ready-made loss needs none.
    per
        The dimensions along which each unit gets its own action. The loss keeps them.
    predict
        The posterior predictive variables to put in the draws: a `Predict`.
    criterion
        What to minimise in place of the mean, such as ``cvar(0.95)`` or ``quantile(0.5)``.
    subject_to
        Constraints on what happens, by name: each a `chance` or an `expected`.
    baseline
        The action that is kept unless another is clearly better.
    metrics
        Other outcomes to report, by name: functions like the loss, which do not sway the choice.
        With ``per=``, one that keeps that dimension is summed over the units.
    parameters
        Values for the loss, as keywords if it takes them and in the draws. One that is uncertain
        is averaged over: a SciPy or PyMC distribution, a list of equally likely values, or a dict
        of values and their probabilities.
    weights
        Importance weights: a DataArray with the draws' labels, or an array shaped (chain, draw).
    model, backend
        The PyMC or Bambi model for `predict`, by default the context's, and how to evaluate it.
        A model that is passed is also described in the methods section of a report.
    random_seed
        The seed of predictions and of uncertain parameters.
    progressbar
        Show a bar during long work.
    max_cells
        Refuse a table of draws x units x actions with this many cells or more.

    Returns
    -------
    Decision

    Raises
    ------
    LossError
        If the loss is NaN, has labels or dimensions that do not fit, or has no expectation.
    ActionError
        If no action is feasible, or the optimum is unbounded.
    DrawsError
        If the chains disagree about the decision.

    Examples
    --------
    >>> draws = xr.Dataset({"lift": (("chain", "draw"), np.linspace(-1, 3, 400).reshape(100, 4).T)})
    >>> decide(draws, utility=lambda d, ship: ship * d["lift"], actions=[0, 1]).action
    1
    """
    check_limit(max_cells=max_cells)
    stored, parameters = read_draws(idata), dict(parameters or {})
    if criterion is not None and not isinstance(criterion, Criterion):
        raise InputError(
            f"criterion must be dec.cvar(...) or dec.quantile(...), not {criterion!r}."
        )
    if is_many(actions) and iter(actions) is actions:
        actions = list(actions)
    problem = Problem(
        stored=stored,
        order=(order := DrawOrder.of(idata)),
        weights=order.weights(weights),
        candidates=_candidates(loss, utility),
        is_utility=utility is not None,
        actions=actions,
        per=None if per is None else tuple(as_names("per", per)),
        outcomes=None if predict is None else Outcomes(predict, model, backend),
        criterion=criterion,
        subject_to=read_requirements(subject_to),
        baseline=baseline,
        parameters=parameters,
        seed=resolve_seed(random_seed),
        max_cells=max_cells,
    )
    found = decision_of(problem, read_metrics(metrics), progressbar)
    return replace(found, methods=printout.methods(found.solved, _specification(idata, model)))


def _specification(idata: Any, model: Any) -> Specification | None:
    """The draws know how many values they were fitted to. The model's data may have changed."""
    found = None
    if model is not None:
        from pmdecide.model.specification import specification

        found = specification(model)
    if (observed := group(idata, "observed_data")) is None:
        return found
    count = sum(int(values.count()) for values in observed.values())
    return replace(found or Specification((), (), (), 0), observations=count)


def _candidates(loss: Any, utility: Any) -> dict[str, Callable[..., Any]]:
    if (loss is None) == (utility is None):
        raise InputError("Give either loss (less is better) or utility (more is better).")
    given = loss if utility is None else utility
    candidates = dict(given) if isinstance(given, Mapping) else {"": given}
    if not candidates or not all(map(callable, candidates.values())):
        raise InputError(
            f"The loss or utility must be a function of the draws and the action, or a dict of "
            f"such functions, not {given!r}."
        )
    if utility is not None and any(isinstance(f, Loss) for f in candidates.values()):
        raise InputError("A ready-made loss was given as a utility. Pass it as loss.")
    return candidates


def decision_of(problem: Problem, metrics: Mapping[str, Any], progressbar: bool) -> Decision:
    with progress("Deciding", progressbar) as advance:
        solved = solve(problem, advance)
        consequences = Consequences(solved, metrics)
        # A user's function may read variables that change later. A ready-made loss can wait.
        if solved.goal is not None or metrics:
            _ = consequences.summaries
    solution = solved.solution
    units: Layout = solution.units
    is_random = problem.outcomes is not None or any(map(is_uncertain, problem.parameters.values()))
    fields = {"constraint": "name", "binding": "binding", "shadow_price": "value", "mcse": "mcse"}
    if problem.subject_to:
        fields |= {name: name for name in ("level", "level_mcse", "bound", "too_close")}
    prices = [[getattr(price, name) for name in fields.values()] for price in solution.prices]
    return Decision(
        action=solution.action,
        expected_loss=units.wrap(solution.value),
        expected_utility=units.wrap(np.negative(solution.value)),
        mcse=units.wrap(solution.mcse),
        total=frames.total(solved),
        tied=solution.tied,
        action_mcse=solution.action_mcse,
        as_good=solution.as_good,
        gain=solution.gain,
        optimum=solution.optimum,
        constraints=pd.DataFrame(prices, columns=list(fields)).set_index("constraint"),
        bound=None if solution.bound is None else problem.sign * solution.bound,
        gap=solution.gap,
        table=frames.actions(consequences),
        solved=solved,
        consequences=consequences,
        checks=tuple(solution.checks),
        methods=printout.methods(solved),
        random_seed=problem.seed if is_random else None,
    )


def _evaluation_of(solved: Solved, action: Any) -> Evaluation:
    loss, mcse, regret, error = found = evaluate(solved.scorer, action, solved.solution)
    wrap = solved.solution.units.wrap
    return Evaluation(
        wrap(loss),
        wrap(-loss),
        wrap(mcse),
        wrap(regret),
        wrap(error),
        _evaluation_content(solved, *found),
    )


def _evaluation_content(
    solved: Solved, loss: Array, mcse: Array, regret: Array, error: Array
) -> Content:
    units, name, scores = solved.solution.units, score_name(solved), score_sign(solved) * loss

    def summed(values: Array, errors: Array) -> Cell:
        # The units' errors don't tell that of their total, but they do for its digits.
        kind = Rounded if units.dims else Estimate
        return kind(float(values.sum()), float(np.linalg.norm(errors)), True)

    words: list[Cell] = [f"The {name} is ", summed(scores, mcse), " in total" * bool(units.dims)]
    if way := np.sign(regret.sum()):
        side = "worse" if way > 0 else "better"
        words += [", which is ", summed(way * regret, error), f" {side} than the chosen action's."]
    else:
        words.append(", as for the chosen action.")
    if not units.dims:
        return Content("Evaluation", words)
    worst = np.argsort(-regret, kind="stable")[:MOST_ROWS]
    labels = row_labels(units.array(loss).to_series().iloc[worst].to_frame())
    rows: list[list[Cell]] = [
        [label, Estimate(scores[i], mcse[i], True), Estimate(regret[i], error[i], True)]
        for label, i in zip(labels, worst, strict=True)
    ]
    columns = [", ".join(units.dims), capitalised(name), "Regret"]
    return Content("Evaluation", words, [Table(columns, rows, omitted=units.size - len(rows))])
