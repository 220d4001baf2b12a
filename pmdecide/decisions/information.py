"""What it is worth to learn more before deciding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions import signals
from pmdecide.decisions.calling import same_numbers
from pmdecide.decisions.charting import WIDTH
from pmdecide.decisions.checks import judge_tails
from pmdecide.decisions.decide import Decision
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.learning import Learnt, learn
from pmdecide.decisions.options import Options
from pmdecide.decisions.problem import Problem
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.numerics.batch_means import Batches, average, error
from pmdecide.numerics.comparison import margin
from pmdecide.results import RandomSeed, Result, resolve_seed

MAX_CELLS = 5 * 10**7
EVERYTHING = "everything"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ValueOfInformation(Result):
    """The expected gain from deciding after learning more, in the units of the loss or utility.

    Attributes
    ----------
    value, mcse
        The gain before any cost, and its Monte Carlo error. They are DataArrays along ``size``
        for several sizes, and along ``learning`` for a dict of sets of variables.
    cost, net_value
        The cost, and the gain less that. Both are None if no cost was given.
    best_size
        The size of greatest net value, or 0 if no study pays. It is None without sizes and costs.
    tied
        The sizes, 0 among them, that are too close to call, and nothing if one is clearly best.
    perfect
        The value of learning everything, which nothing can exceed, with ``.value`` and ``.mcse``.
    """

    value: Any
    mcse: Any
    cost: Any
    net_value: Any
    best_size: Any
    tied: tuple[Any, ...]
    perfect: Estimate
    table: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """A row for each size, or for each set of variables."""
        return self.table.copy()

    def datasets(self) -> dict[str, xr.Dataset]:
        perfect = {"value": self.perfect.value, "mcse": self.perfect.mcse}
        return {"value": self.table.to_xarray(), "perfect": xr.Dataset(perfect)}

    @property
    def _is_sized(self) -> bool:
        return self.table.index.name == "size"

    def _estimate(self, label: Any, column: str = "value") -> Estimate:
        return Estimate(self.table.loc[label, column], self.table.loc[label, "mcse"], True)

    def content(self) -> Content:
        table, has_cost = self.table, self.cost is not None
        order = table.index if self._is_sized else table.sort_values("value", ascending=False).index
        rows: list[list[Cell]] = [[label, self._estimate(label)] for label in order]
        for row, label in zip(rows, order if has_cost else (), strict=False):
            row += [Estimate(table.loc[label, "cost"], 0, True), self._estimate(label, "net_value")]
        columns = [str(table.index.name).capitalize(), "Value", *["Cost", "Net value"] * has_cost]
        return Content(
            title="Value of information",
            conclusion=self._conclusion(),
            tables=[Table(columns, rows if len(rows) > 1 or has_cost else [])],
            assumptions=["The decision waits for the information, and is then made once."],
            checks=self.checks,
            would_change=self._would_change(),
            is_recommendation=has_cost,
        )

    def _conclusion(self) -> list[Cell]:
        table = self.table
        top = table["value" if self.cost is None else "net_value"].idxmax()
        subject = f"a study of size {top:,g}" if self._is_sized else f"learning {top}"
        words: list[Cell] = [f"{subject[0].upper()}{subject[1:]} is worth ", self._estimate(top)]
        if self.cost is not None:
            words += [", or ", self._estimate(top, "net_value"), " after its cost"]
            verdict = (
                "It pays to learn more. " if table.loc[top, "net_value"] > 0 else "Decide now. "
            )
            if self._is_sized and self.best_size:
                verdict = f"Run a study of size {top:,g}. "
                words[0] = words[0] if self.tied else "It is worth "
            if self.tied:
                names = (
                    "deciding now"
                    if x == 0
                    else f"size {x:,g}"
                    if self._is_sized
                    else f"learning {x}"
                    for x in self.tied
                )
                verdict = f"Too close to call between {', '.join(list(names)[:6])}. "
            words.insert(0, verdict)
        bound = [" Learning everything is worth ", self.perfect, "."] * bool(top != EVERYTHING)
        return [*words, ".", *bound]  # type: ignore[list-item]

    def _would_change(self) -> list[Any]:
        if self.best_size is None or self.best_size != self.table.index.max():
            return []
        return ["The best size is the largest that was tried, so a larger one may be better."]

    def chart(self) -> Chart:
        table = self.table
        value, reach = table["value"], WIDTH * table["mcse"]
        ceiling = [Mark("Perfect information", self.perfect.value)]
        if not self._is_sized or len(table) == 1:
            table = table.sort_values("value", ascending=False)
            value, reach = table["value"], WIDTH * table["mcse"]
            series = [Series("Value", value, value - reach, value + reach)]
            series += [Series("Cost", table["cost"])] if self.cost is not None else []
            marks = [Mark("", 0.0), *ceiling]
            return Intervals(
                list(map(str, table.index)),
                series,
                "Value",
                "Value of information",
                marks,
                in_units=True,
            )
        x = table.index.to_numpy()
        curves = [Curve("Value", x, value, value - reach, value + reach)]
        if self.cost is not None:
            net = table["net_value"]
            curves += [
                Curve("Net value", x, net, net - reach, net + reach),
                Curve("Cost", x, table["cost"], style="dashed"),
            ]
        return Curves(
            curves,
            "Sample size",
            "Value",
            "Value of a study",
            x_marks=[Mark("Best size", self.best_size)] if self.best_size else [],
            y_marks=ceiling,
            log_x=bool(x[0] > 0 and x[-1] > 30 * x[0] and np.diff(x)[-1] > 3 * np.diff(x)[0]),
            in_units=True,
        )


def value_of_information(
    decision: Decision,
    var_names: Any = None,
    *,
    experiment: Any = None,
    sizes: Iterable[float] | float | None = None,
    cost: Callable[[Any], float] | Sequence[float] | Mapping[Any, float] | float | None = None,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
    max_cells: float = MAX_CELLS,
) -> ValueOfInformation:
    """The expected gain from learning everything, some variables, or the result of a study.

    Nothing is refitted: the losses are regressed on what would be learnt.

    Parameters
    ----------
    decision
        A result of `decide` under expected loss or utility.
    var_names
        The variables to learn exactly and together: names, or functions of the draws. A dict of
        such sets values each one. With neither this nor `experiment`, everything is learnt.
    experiment
        A function ``experiment(draws, size, rng)`` that simulates a study's data, or better a
        summary of them, for each draw. Or a `Predict`, whose ``data`` is a function of the size.
    sizes
        The sizes of study to value.
    cost
        In the units of the loss: a function of the size, or one number for each size or set.
    model, backend
        For an `experiment` that is a `Predict`. By default, those of the decision or the context.
    random_seed
        The seed of the simulated studies.
    progressbar
        Show a bar during long work.
    max_cells
        The most losses or simulated values to hold in memory.

    Returns
    -------
    ValueOfInformation

    Examples
    --------
    >>> def trial(draws, size, rng):
    ...     return rng.normal(draws["effect"], 1 / size**0.5)
    >>> value_of_information(launch, experiment=trial, sizes=[10, 100], cost=lambda n: n / 1e3)
    ... # doctest: +SKIP
    """
    problem = _problem(decision)
    index, sets = _questions(var_names, experiment, sizes)
    if (
        sizes is not None
        and np.ndim(cost) == 1
        and not isinstance(cost, pd.Series)
        and np.shape(cost) == np.shape(sizes)
    ):
        cost = dict(zip(sizes, cost, strict=True))  # type: ignore[arg-type]
    costs, seed = _costs(cost, index), resolve_seed(random_seed)
    batches = Batches.of(
        *(problem.stored.sizes[d] for d in ("chain", "draw")), len(index), problem.weights
    )
    with progress("Valuing information", progressbar) as advance:
        is_exact = problem.ready_made is not None and list(index) == [EVERYTHING] and not sets
        options = None if is_exact else Options.of(decision.solved, max_cells)
        perfect, series, doubts, checks = decision.total, [], [], list(decision.checks)
        if options is not None:
            everything = Learnt(*options.perfect())
            gains = everything.gains.reshape(batches.chains, batches.draws)
            (widening,), tails = judge_tails(
                gains[..., None], problem.weights, 1, lambda _: "gain from information"
            )
            checks += [tails] * (not tails.passed)
            whole = batches.series(gains)
            perfect = Estimate(
                float(average(whole)),
                float(np.hypot(error(whole) * widening, everything.doubt)),
                True,
            )
            if experiment is not None:
                known = problem.outcomes.model if model is None and problem.outcomes else model
                experiment = signals.as_experiment(experiment, known, backend)
            for i, label in enumerate(index):
                advance(str(label), i / len(index))
                found = everything
                if experiment is not None:
                    size = label if index.name == "size" else None
                    found = _from_study(options, problem, experiment, size, seed)
                elif sets and not _determines_loss(options, problem, sets[label]):
                    what = f"What is learnt ({label})"
                    found = learn(
                        options, [signals.known_values(problem.draws, sets[label], what)], what
                    )
                series.append(batches.series(found.gains.reshape(gains.shape)))
                doubts.append(
                    found.doubt if found is everything else found.doubt + perfect.value / gains.size
                )
    table = pd.DataFrame({"value": perfect.value, "mcse": perfect.mcse}, index)
    stacked = np.stack(series, axis=-1) if series else np.full((1, 2, 1), perfect.value)
    if series:
        table["value"] = average(stacked).clip(0, max(perfect.value, 0))
        table["mcse"] = np.hypot(error(stacked) * widening, doubts)
    best, tied = None, ()
    if costs is not None:
        table["cost"], table["net_value"] = costs, table["value"] - costs
        best, tied = _best(table, stacked, np.array(doubts or [perfect.mcse]))
    is_many = isinstance(var_names, Mapping) or np.ndim(sizes) > 0 or isinstance(sizes, Iterable)
    shape = Layout({str(index.name): index} if is_many else {})
    fields = {
        k: shape.wrap(table[k]) if k in table else None
        for k in ("value", "mcse", "cost", "net_value")
    }
    return ValueOfInformation(
        **fields,
        best_size=best if index.name == "size" else None,
        tied=tied,
        perfect=perfect,
        table=table,
        checks=tuple(checks),
        random_seed=None if experiment is None else seed,
    )


def _problem(decision: Any) -> Problem:
    if not isinstance(decision, Decision):
        raise InputError(f"Pass the result of dec.decide, not a {type(decision).__name__}.")
    problem = decision.solved.problem
    if problem.criterion is not None or len(problem.candidates) > 1:
        raise InputError(
            "The value of information is defined for an expected loss, not for CVaR or a "
            "worst-case regret. Decide with one loss and no criterion; a concave utility can "
            "express risk aversion."
        )
    return problem


def _questions(
    var_names: Any, experiment: Any, sizes: Any
) -> tuple[pd.Index, dict[str, list[Any]]]:
    """The rows of the result, and the variables that each would learn."""
    if (var_names is not None and experiment is not None) or (
        sizes is not None and experiment is None
    ):
        raise InputError("Give var_names, or an experiment with its sizes, but not a mixture.")
    if sizes is not None:
        values = np.unique(list(sizes) if isinstance(sizes, Iterable) else sizes)
        if (
            not values.size
            or values.dtype.kind not in "iuf"
            or not ((values >= 0) & (values < np.inf)).all()
        ):
            raise InputError(f"sizes must be numbers, at least zero, not {sizes!r}.")
        return pd.Index(values.astype(int) if (values % 1 == 0).all() else values, name="size"), {}
    if var_names is None:
        return pd.Index(
            [EVERYTHING if experiment is None else "the study's result"], name="learning"
        ), {}

    def listed(given: Any) -> list[Any]:
        return [given] if isinstance(given, str) or callable(given) else list(given)

    if not isinstance(var_names, Mapping):
        names = (x if isinstance(x, str) else "a function of the draws" for x in listed(var_names))
        var_names = {" and ".join(names): var_names}
    sets = {str(label): listed(given) for label, given in var_names.items()}
    if not sets or not all(sets.values()):
        raise InputError(
            "var_names is empty. Name a variable, or leave it out to learn everything."
        )
    return pd.Index(list(sets), name="learning"), sets


def _costs(cost: Any, index: pd.Index) -> np.ndarray | None:
    if cost is None:
        return None
    if callable(cost):
        cost = [cost(label) for label in index]
    elif isinstance(cost, Mapping | pd.Series):
        cost = [cost.get(label, np.nan) for label in index]
    values = np.atleast_1d(np.asarray(cost, float))
    if values.shape != (len(index),) or not np.isfinite(values).all():
        raise InputError(
            f"cost must give a finite number for each of {list(index[:6])}. For a cost for each "
            "observation, pass a function such as lambda size: 200 + 5 * size."
        )
    return values


def _from_study(
    options: Options, problem: Problem, experiment: signals.Experiment, size: Any, seed: int
) -> Learnt:
    if size == 0:
        return Learnt(np.zeros(options.objective.sample.size), 0.0)
    most = int(options.max_cells // 4 // options.table.size)
    runs = signals.simulations(problem.draws, experiment, size, seed, options.max_cells, most)
    return learn(options, runs, f"The experiment's result for size {size}")


def _determines_loss(options: Options, problem: Problem, sources: list[Any]) -> bool:
    """Whether holding these variables still leaves nothing that moves any action's loss."""
    goal = options.objective
    draws = goal.sample.first()
    names = [s for s in sources if isinstance(s, str) and s in draws]
    if goal.sample.streamed or len(names) < len(sources) or options.table.size > 2**24:
        return False
    first = draws[names].isel(chain=0, draw=0, drop=True, missing_dims="ignore")
    held = draws.assign({name: first[name].broadcast_like(draws[name]) for name in names})
    losses = goal.caller(held, options.points)
    return same_numbers(losses, np.broadcast_to(losses[:1], losses.shape))


def _best(
    table: pd.DataFrame, series: np.ndarray, doubts: np.ndarray
) -> tuple[Any, tuple[Any, ...]]:
    """The row of greatest net value, where deciding now is 0, and those that tie with it."""
    labels, net = [0, *table.index.tolist()], np.r_[0.0, table["net_value"]]
    series, doubts = np.concatenate([0 * series[..., :1], series], axis=-1), np.r_[0.0, doubts]
    best = int(net.argmax())
    errors = np.sqrt(error(series - series[..., [best]]) ** 2 + doubts**2 + doubts[best] ** 2)
    close = net[best] - net <= margin(np.empty((1, 1000, 0)), len(table)) * errors
    tied = tuple(
        dict.fromkeys(label for label, is_close in zip(labels, close, strict=True) if is_close)
    )
    return labels[best], tied if len(tied) > 1 else ()
