"""Rao-Blackwellisation: a rule averaged over the data sets that share a sufficient statistic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Labels, Values
from pmdecide.numerics.target import Array
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.rules.base import AnyRule, Choices, ModelRule, Rule, choices_of, lent
from pmdecide.rules.calling import RuleCaller
from pmdecide.rules.conditional_means import Conditioning, by_regression, by_summation
from pmdecide.rules.designs import Designs, updated
from pmdecide.rules.limits import MAX_VALUES, check_draws, check_work
from pmdecide.rules.rows import grid_names, read_grid
from pmdecide.streams import stream

PILOT_ROWS = 20_000


@dataclass(frozen=True)
class _Flat:
    """A function of labelled data, as one of plain rows with values shaped (rows, size)."""

    function: Callable[[xr.Dataset], Any]
    labels: Labels

    def __call__(self, data: Values) -> Array:
        count = len(next(iter(data.values())))
        found = lent(self.function, self.labels.dataset(data, {"draw": count}))
        found = list(found.values()) if isinstance(found, Mapping) else found
        parts = found if isinstance(found, list | tuple) else [found]
        if not all("draw" in getattr(p, "dims", ["draw"]) and np.ndim(p) for p in parts):
            raise InputError(
                "The statistic must keep 'draw': reduce over the data's own dimensions."
            )
        arrays = [p.transpose("draw", ...) if isinstance(p, xr.DataArray) else p for p in parts]
        return np.hstack([np.asarray(array, float).reshape(count, -1) for array in arrays])


class _AtDesign(Rule):
    """A rule that finds one design beside all its data."""

    def __init__(self, rule: AnyRule, design: xr.Dataset) -> None:
        self._rule, self._design = rule, design

    def choices(self, data: Any, rng: np.random.Generator | None = None) -> Choices:
        return choices_of(self._rule, data.assign_coords(self._design), rng)


class RaoBlackwell(ModelRule):
    """The mean of a rule's action given a sufficient statistic."""

    def __init__(
        self, simulator: Simulator, action: xr.DataArray, mean: Callable[[Values], Array]
    ) -> None:
        super().__init__(simulator, {dim: action[dim].values for dim in action.dims[1:]})
        self._mean, self._shape = mean, action.shape[1:]

    def choose(self, data: Values) -> tuple[Any, Any]:
        means = self._mean(data)
        return np.ones((1, len(means))), means.reshape(1, len(means), *self._shape)


def rao_blackwell(
    rule: AnyRule,
    statistic: Callable[[xr.Dataset], Any],
    *,
    at: Mapping[str, Any] | None = None,
    draws: int = 400_000,
    max_values: float = MAX_VALUES,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> RaoBlackwell:
    """Replace a rule by its mean given a sufficient statistic, which a convex loss never regrets.

    The mean is an exact sum where the data are few and discrete. Otherwise it is a regression on
    simulated data sets, and its error is checked.

    Parameters
    ----------
    rule
        A rule with numeric actions. It may be randomised.
    statistic
        A function of the observed data. It may return several arrays in a list, dict or Dataset.
    at
        As for `risk`: the parameter values over which the statistic must be sufficient and the
        rule is learnt. The others are drawn from their priors. One value makes a parameter known.
    draws
        The number of simulated data sets for the regression.
    max_values, model, random_seed, progressbar, backend
        As for `risk`.

    Returns
    -------
    RaoBlackwell
        A rule.

    Raises
    ------
    InputError
        If the statistic is not sufficient.
    """
    at, draws, seed = {} if at is None else at, check_draws(draws), resolve_seed(random_seed)
    simulator = Simulator(model, grid_names(at), backend)
    check_work(draws, simulator.width, max_values)
    grid = read_grid(at, simulator)
    simulator.check_transforms(grid.values)
    problem = Conditioning(
        simulator,
        Likelihood(simulator, backend),
        grid,
        RuleCaller("rule", rule, simulator.labels),
        _Flat(statistic, simulator.labels),
        stream(seed, "conditioning"),
    )
    pilot = problem.simulate(min(PILOT_ROWS, problem.step))
    if not any(np.ptp(pilot[name], axis=0).any() for name in problem.likelihood.parameters):
        raise InputError("at= leaves one distribution of the data. Give a range of values.")
    data = problem.data(pilot)
    problem = replace(problem, caller=problem.caller.vetted(data))
    action = problem.caller(data, problem.rng)[0][1]
    if action.dtype.kind not in "fiub":
        raise problem.caller.refusal(
            "returns labels, which have no mean. Return 0 and 1 for a test"
        )
    with progress("Rao-Blackwell", progressbar):
        mean, checks = by_summation(problem, pilot) or by_regression(problem, pilot, draws)
    conditioned = RaoBlackwell(simulator, action, mean)
    conditioned.checks = checks

    def rebuilt(copy: Any, design: Values) -> RaoBlackwell:
        known = _AtDesign(rule, conditioned.designs.labels.dataset(design, {}))
        return rao_blackwell(
            known,
            statistic,
            at=updated(at, design),
            draws=draws,
            max_values=max_values,
            model=copy,
            random_seed=seed,
            progressbar=False,
            backend=backend,
        )

    conditioned.designs = Designs(model, simulator, grid.values, rebuilt)
    return conditioned
