"""The mean of a rule's action given a statistic: by an exact sum, or by regression."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from pmdecide.display.content import Check
from pmdecide.errors import ConvergenceError, InputError
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.surface import fit_surface
from pmdecide.numerics.target import Array
from pmdecide.rules import sample_space, sufficiency
from pmdecide.rules.calling import RuleCaller
from pmdecide.rules.rows import Rows

Mean = tuple[Callable[[Values], Array], tuple[Check, ...]]

MAX_ERROR = 0.02
# How far past the simulated statistics a fit is trusted, as a share of their range.
REACH, LINEAR_REACH = 0.2, 2.0


@dataclass(frozen=True)
class Conditioning:
    """A rule and a statistic, and the model and parameter values that they are judged on."""

    simulator: Simulator
    likelihood: Likelihood
    grid: Rows
    caller: RuleCaller
    statistic: sufficiency.Statistic
    rng: np.random.Generator

    @property
    def step(self) -> int:
        return max(sufficiency.PAIRS, MEMORY_ELEMENTS // self.simulator.width)

    def simulate(self, count: int) -> dict[str, Any]:
        """Parameters and data, a row for each data set."""
        given = self.grid.take(self.rng.integers(len(self.grid), size=count))
        names = [*self.likelihood.parameters, *self.simulator.observed]
        return self.simulator.draw(given, count, self.rng, names)

    def data(self, values: Values, rows: Any = slice(None)) -> dict[str, Any]:
        return {name: values[name][rows] for name in self.simulator.observed}

    def action(self, data: Values) -> Array:
        """Flat, and averaged over any choices that the rule lists."""
        choices = self.caller(data, self.rng)
        return np.sum([p[:, None] * a.values.reshape(len(p), -1) for p, a in choices], axis=0)


def by_summation(problem: Conditioning, pilot: Values) -> Mean | None:
    """None unless the data are few and discrete, and the rule draws nothing itself."""
    simulator, likelihood = problem.simulator, problem.likelihood
    if not sample_space.is_discrete(simulator) or problem.caller.is_random(problem.data(pilot)):
        return None
    states = {name: pilot[name] for name in likelihood.parameters}
    columns = sample_space.layout_of(states).join(states)[:, :8]
    rows = np.unique([*range(24), *columns.argmin(axis=0), *columns.argmax(axis=0)])
    states = {name: value[rows] for name, value in states.items()}
    space = sample_space.finite_space(simulator, likelihood, states)
    if space is None:
        return None
    values = problem.statistic(space.data)
    unit = np.where(np.ptp(values, axis=0) > 0, np.ptp(values, axis=0), 1.0)
    _, first, group = np.unique((values / unit).round(9), True, True, axis=0)
    twins = problem.data(space.data, first[group])
    sufficiency.check_twins(likelihood, states, None, space.data, twins)
    weights = sparse.csr_array((space.probability.sum(axis=0), (group, np.arange(len(space)))))
    mass = weights.sum(axis=1)
    means = weights @ problem.action(space.data) / mass[:, None]
    # Where the list of outcomes was cut short, the rarest groups lack some of their members.
    on_cut = weights @ _on_cut(space, likelihood, states)
    whole = (on_cut <= 1e-8 * mass) & (mass > (1e-30 if on_cut.any() else 0))
    tree, means, statistic = KDTree(values[first][whole] / unit), means[whole], problem.statistic

    def mean(data: Values) -> Array:
        found = statistic(data)
        distance, nearest = tree.query(found / unit)
        _refuse_outside(found, distance > 1e-8)
        return means[nearest]

    detail = f"holds on all {len(space):,} outcomes, and the mean is an exact sum"
    return mean, (Check("sufficiency", True, detail),)


def _on_cut(space: sample_space.SampleSpace, likelihood: Likelihood, states: Values) -> Any:
    """The outcomes that have the largest listed value of a count that could be larger still."""
    layout = sample_space.layout_of(space.data)
    points = layout.join(space.data)
    beyond = layout.split(points[points.argmax(axis=0)] + np.eye(layout.size))
    is_cut = np.isfinite(likelihood.table(take(states, np.s_[:, None]), beyond)).any(axis=0)
    return (points == points.max(axis=0))[:, is_cut].any(axis=1)


def by_regression(problem: Conditioning, pilot: Values, draws: int) -> Mean:
    """Sufficiency makes the mean the same for every parameter value, so all can be pooled."""
    statistic, names = problem.statistic, problem.likelihood.parameters
    rows, twins = sufficiency.make_twins(statistic, problem.data(pilot), problem.rng)
    first, own = problem.data(pilot, rows), {name: pilot[name][rows] for name in names}
    pairs = len(rows) and sufficiency.check_twins(problem.likelihood, pilot, own, first, twins)
    if pairs < sufficiency.MIN_PAIRS:
        raise ConvergenceError(
            f"Only {pairs} pairs of data sets with the same statistic were found, too few to check "
            "that it is sufficient. Use a statistic with fewer values, or a narrower at=."
        )
    checks = (Check("sufficiency", True, f"holds on {pairs} pairs of data sets"),)
    before = problem.action(first)
    # A rule that takes many values, and the same on all twins, is already its own mean.
    if len(np.unique(before)) > len(before) / 2 and np.allclose(
        before, problem.action(twins), 1e-8, 0
    ):
        return problem.action, checks
    counts = (min(problem.step, draws - start) for start in range(0, draws, problem.step))
    batches = (problem.data(problem.simulate(count)) for count in counts)
    pieces = [(statistic(data), problem.action(data)) for data in batches]
    values, actions = (np.concatenate(piece) for piece in zip(*pieces, strict=True))
    surface = fit_surface(values, actions)
    detail = (
        f"error {surface.error:.1g} of the variance removed ({surface.form}, {draws:,} data sets)"
    )
    if surface.error > MAX_ERROR:
        raise ConvergenceError(
            f"The rule's mean given the statistic was not learnt well enough: {detail}, past "
            f"{MAX_ERROR}. Narrow the parameters with at=, raise draws, or use a smaller statistic."
        )
    reach = np.ptp(values, axis=0) * (LINEAR_REACH if surface.form == "linear" else REACH)
    low, high = values.min(axis=0) - reach, values.max(axis=0) + reach

    def mean(data: Values) -> Array:
        found = statistic(data)
        _refuse_outside(found, ((found < low) | (found > high)).any(axis=1))
        return surface(found)

    return mean, (*checks, Check("conditional mean", True, detail))


def _refuse_outside(values: Array, outside: Any) -> None:
    if outside.any():
        raise InputError(
            f"The statistic is {values[outside][0].round(4).tolist()}, far from those that "
            "rao_blackwell learnt from. Give it at= with a range of parameters that covers this."
        )
