"""What it is worth to learn more before deciding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.decide import Decision
from pmdecide.decisions.display import BARS, WIDTH
from pmdecide.decisions.information.regression import EVERYTHING, value_each
from pmdecide.decisions.information.studies import (
    MAX_SIZES,
    Experiment,
    by_label,
    is_many,
    read_sizes,
)
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.mistakes import check_arguments
from pmdecide.decisions.problem import Problem
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.stats.summary_statistics import LIKELIHOOD, RAW
from pmdecide.wording import listed

MAX_CELLS = 5 * 10**7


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
        The size or design of greatest net value, or 0 if no study pays. It is None without sizes
        and costs.
    tied
        The sizes, 0 among them, that are too close to call, and nothing if one is clearly best.
    perfect
        The value of learning everything, which nothing can exceed, with ``.value`` and ``.mcse``.
    statistics
        What a study's raw observations were reduced to: "likelihood", "mean", "quantiles" and so
        on. It is empty if the result was used as it is.
    """

    value: Any
    mcse: Any
    cost: Any
    net_value: Any
    best_size: Any
    tied: tuple[Any, ...]
    perfect: Estimate
    statistics: tuple[str, ...]
    table: pd.DataFrame
    _tied_labels: tuple[Any, ...]

    def summary(self) -> pd.DataFrame:
        """A row for each size, or for each set of variables."""
        return self.table.copy()

    def datasets(self) -> dict[str, xr.Dataset]:
        perfect = {"value": self.perfect.value, "mcse": self.perfect.mcse}
        value = self.table.to_xarray().assign_attrs(statistics=", ".join(self.statistics) or None)
        return {"value": value, "perfect": xr.Dataset(perfect)}

    @property
    def _is_sized(self) -> bool:
        return self.table.index.name == "size"

    @property
    def _is_numbered(self) -> bool:
        """Whether the sizes lie along a line, which designs do not."""
        return self._is_sized and self.table.index.dtype.kind in "iuf"

    def _estimate(self, row: int, column: str = "value") -> Estimate:
        return Estimate(self.table[column].iloc[row], self.table["mcse"].iloc[row], True)

    def _name(self, label: Any) -> str:
        if not self._is_sized:
            return f"learning {label}"
        return f"size {label:,g}" if self._is_numbered else f"design {label}"

    def content(self) -> Content:
        table, has_cost = self.table, self.cost is not None
        order = range(len(table)) if self._is_sized else np.argsort(-table["value"].to_numpy())
        labels = list(table.index if self._is_numbered else map(str, table.index))
        rows: list[list[Cell]] = [[labels[i], self._estimate(i)] for i in order]
        for row, i in zip(rows, order if has_cost else (), strict=False):
            row += [Estimate(table["cost"].iloc[i], 0, True), self._estimate(i, "net_value")]
        subject = "Size" if self._is_numbered else "Design" if self._is_sized else "Learning"
        columns = [subject, "Value", *["Cost", "Net value"] * has_cost]
        return Content(
            title="Value of information",
            conclusion=self._conclusion(),
            tables=[Table(columns, rows if len(rows) > 1 or has_cost else [])],
            assumptions=[
                "The decision waits for the information, and is then made once.",
                *self._reduction(),
            ],
            checks=self.checks,
            would_change=self._would_change(),
            is_recommendation=has_cost,
        )

    def _reduction(self) -> list[str]:
        others = ", ".join(name for name in self.statistics if name != LIKELIHOOD)
        if LIKELIHOOD in self.statistics:
            also = f", helped by summaries ({others})" if others else ""
            return [f"The observations are read through the model's likelihood{also}."]
        return [f"The observations are read through summaries: {others}."] if others else []

    def _conclusion(self) -> list[Cell]:
        table = self.table
        top = int(table["value" if self.cost is None else "net_value"].argmax())
        subject = "a study of " * self._is_sized + self._name(table.index[top])
        words: list[Cell] = [f"{subject[0].upper()}{subject[1:]} is worth ", self._estimate(top)]
        if self.cost is not None:
            words += [", or ", self._estimate(top, "net_value"), " after its cost"]
            pays = table["net_value"].iloc[top] > 0
            verdict = "It pays to learn more. " if pays else "Decide now. "
            if self._is_sized and pays:
                verdict = f"Run {subject}. "
                words[0] = words[0] if self.tied else "It is worth "
            if self.tied:
                names = ("deciding now" if x == 0 else self._name(x) for x in self._tied_labels)
                verdict = f"Too close to call between {listed(names, 4, str)}. "
            words.insert(0, verdict)
        bound = [" Learning everything is worth ", self.perfect, "."] * bool(
            table.index[top] != EVERYTHING
        )
        return [*words, ".", *bound]  # type: ignore[list-item]

    def _would_change(self) -> list[Any]:
        if not self._is_numbered or self.best_size != self.table.index.max():
            return []
        return ["The best size is the largest that was tried, so a larger one may be better."]

    def _size_marks(self) -> list[Mark]:
        if self.tied:
            return [Mark("Tied sizes", max(min(self.tied), self.table.index[0]), max(self.tied))]
        return [Mark("Best size", self.best_size)] if self.best_size else []

    def chart(self) -> Chart:
        table = self.table
        value, reach = table["value"], WIDTH * table["mcse"]
        ceiling = [Mark("Perfect information", self.perfect.value)]
        if not self._is_numbered or len(table) == 1:
            table = table.sort_values("value", ascending=False)
            value, reach = table["value"], WIDTH * table["mcse"]
            series = [Series("Value", value, value - reach, value + reach)]
            series += [Series("Cost", table["cost"])] if self.cost is not None else []
            marks = [Mark("", 0.0), *ceiling]
            return Intervals(
                list(map(str, table.index)),
                series,
                f"Value{BARS}",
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
            x_marks=self._size_marks(),
            y_marks=ceiling,
            log_x=bool(x[0] > 0 and x[-1] > 30 * x[0] and np.diff(x)[-1] > 3 * np.diff(x)[0]),
            in_units=True,
        )


def value_of_information(
    decision: Decision,
    var_names: Any = None,
    *,
    experiment: Any = None,
    sizes: Iterable[Any] | float | None = None,
    cost: Callable[[Any], float] | Sequence[float] | Mapping[Any, float] | float | None = None,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
    max_cells: float = MAX_CELLS,
    max_sizes: int = MAX_SIZES,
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
        A function ``experiment(draws, size, rng)`` that simulates a study's data, or a
        summary of them, for each draw. Or a `Predict`, whose ``data`` is a function of the size.
    sizes
        The sizes of study to value: numbers, or designs such as tuples and dicts. The experiment
        and the cost get each as it is.
    cost
        In the units of the loss: a function of the size, or one number for each size or set.
    model, backend
        For an `experiment` that is a `Predict`. By default, those of the decision or the context.
    random_seed
        The seed of the simulated studies.
    progressbar
        Show a bar during long work.
    max_cells, max_sizes
        The most losses or simulated values to hold in memory, and the most sizes to value.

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
    if (sizes if experiment is None else var_names) is not None:
        raise InputError("Give var_names, or an experiment with its sizes, but not a mixture.")
    sets = {} if var_names is None else read_sets(var_names)
    if sizes is None:
        labels = list(sets) or [EVERYTHING if experiment is None else "the study's result"]
        index, studies = pd.Index(labels, name="learning"), [None]
        costs = read_costs(cost, index, labels, labels)
    else:
        given = read_sizes(sizes, max_sizes)
        index, studies = by_label(given)
        costs = read_costs(_in_row_order(cost, sizes), index, studies, given)
    seed = resolve_seed(random_seed)
    if experiment is not None:
        model = problem.outcomes.model if model is None and problem.outcomes else model
        experiment = Experiment(experiment, model, backend)
    with progress("Valuing information", progressbar) as advance:
        values = value_each(
            decision.solved, index, sets, experiment, studies, seed, max_cells, advance
        )
    table = values.table(index)
    if costs is not None:
        table["cost"], table["net_value"] = costs, table["value"] - costs
    best, tied = (None, ()) if costs is None else values.best(table["net_value"])
    design_of = {} if sizes is None else dict(zip(index, studies, strict=True))
    is_labelled = isinstance(var_names, Mapping) or is_many(sizes)
    layout = Layout({str(index.name): index} if is_labelled else {})
    columns = ("value", "mcse", "cost", "net_value")
    fields: dict[str, Any] = {k: layout.wrap(table[k]) if k in table else None for k in columns}
    return ValueOfInformation(
        **fields,
        best_size=design_of.get(best, best) if index.name == "size" else None,
        tied=tuple(design_of.get(label, label) for label in tied),
        _tied_labels=tied,
        perfect=values.perfect,
        statistics=() if values.statistics == (RAW,) else values.statistics,
        table=table,
        checks=decision.checks + values.checks,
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


def read_sets(var_names: Any) -> dict[str, list[Any]]:
    """The sets of variables to learn, by their labels."""

    def sources(given: Any) -> list[Any]:
        return [given] if isinstance(given, str) or callable(given) else list(given)

    if not isinstance(var_names, Mapping):
        names = (x if isinstance(x, str) else "a function of the draws" for x in sources(var_names))
        var_names = {" and ".join(names): var_names}
    sets = {str(label): sources(given) for label, given in var_names.items()}
    if not sets or not all(sets.values()):
        raise InputError(
            "var_names is empty. Name a variable, or leave it out to learn everything."
        )
    return sets


def _in_row_order(cost: Any, sizes: Any) -> Any:
    """Costs that are a column of the same table as the sizes belong to its rows."""
    cost, sizes = (
        x.to_pandas() if isinstance(x, xr.DataArray) and x.ndim in (1, 2) else x
        for x in (cost, sizes)
    )
    if isinstance(cost, pd.Series) and isinstance(sizes, pd.Series | pd.DataFrame):
        if cost.index.equals(sizes.index):
            return list(cost)
        if cost.index.is_unique and set(cost.index) == set(sizes.index):
            return list(cost.loc[sizes.index])
    return cost


def read_costs(
    cost: Any, index: pd.Index, designs: Sequence[Any], given: Sequence[Any]
) -> np.ndarray | None:
    """One for each of `designs`. A list follows the order in which those were `given`."""
    if cost is None:
        return None
    if callable(cost):
        check_arguments(cost, "cost", str(index.name))
        costs = [cost(deepcopy(design)) for design in designs]
    else:
        if isinstance(cost, xr.DataArray) and cost.ndim == 1:
            cost = cost.to_series()
        if isinstance(cost, pd.Series):
            labelled = dict(cost.items())
            has_no_labels = cost.index.equals(pd.RangeIndex(len(cost)))
            cost = list(cost) if has_no_labels and set(index) - set(labelled) else labelled
        if not isinstance(cost, Mapping):
            each = list(cost) if is_many(cost) else [cost]
            keys = given if index.dtype.kind in "iuf" else index
            cost = dict(zip(keys, each, strict=True)) if len(each) == len(keys) else {}
        costs = [cost.get(key, np.nan) for key in index]
    if any(np.size(one) != 1 or not np.isfinite(np.asarray(one, float)).all() for one in costs):
        raise InputError(
            f"cost must give one finite number for each of {listed(index)}. For a cost for each "
            "observation, pass a function such as lambda size: 200 + 5 * size."
        )
    return np.array([np.asarray(one, float).item() for one in costs])
