"""Bayes actions for many data sets, from weighted nodes in the place of an MCMC run for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pmdecide.model.likelihood import Likelihood
from pmdecide.model.variables import Values, take
from pmdecide.numerics.target import Array, Indices
from pmdecide.rules.best_actions import BestActions

CHUNK_VALUES = 2**19
MIN_EFFECTIVE, AMPLE_EFFECTIVE = 50, 2000
MAX_ERROR = 0.02
SPACE_NODES = (256, 1024, 4096, 16_384, 65_536)


@dataclass(frozen=True)
class BayesActions:
    """The Bayes actions of some rows of data.

    `error` is the expected loss given away by deciding on one set of nodes and judging on another,
    as a share of the posterior standard deviation of the loss.
    """

    rows: Indices
    action: Any
    expected: Array
    error: Array

    @classmethod
    def joined(cls, parts: Sequence["BayesActions"]) -> "BayesActions":
        whole = cls(*(np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0])))
        return whole.where(np.argsort(whole.rows))

    def where(self, kept: Any) -> "BayesActions":
        return BayesActions(
            self.rows[kept], self.action[kept], self.expected[kept], self.error[kept]
        )

    def good(self, tolerance: float, effective: Any, is_last: bool) -> Any:
        """Two halves can agree by luck, so nodes too few for the tolerance must agree closely."""
        if is_last:
            # A loss that hardly varies makes any error look large, so ample nodes count too.
            return (self.error <= MAX_ERROR) | (effective >= AMPLE_EFFECTIVE)
        return self.error <= tolerance * np.minimum(effective * tolerance, 1) ** 2


class Method(Protocol):
    """A way to find posteriors. It leaves out the rows that it cannot do well enough."""

    @property
    def name(self) -> str: ...

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]: ...


def chunks(rows: Indices, width: int) -> list[Indices]:
    step = max(1, CHUNK_VALUES // width)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def normalised(log_weights: Array) -> tuple[Array, Array]:
    """The weights, and their effective number, which is zero if all are impossible."""
    top = log_weights.max(axis=0)
    possible = np.isfinite(top)
    weights = np.exp(np.where(possible, log_weights, 0.0) - np.where(possible, top, 0.0))
    weights /= weights.sum(axis=0)
    return weights, possible / (weights**2).sum(axis=0)


def solve_on_nodes(
    best: BestActions, rows: Indices, values: Values, log_weights: Array
) -> BayesActions:
    """Decide on all the nodes, and again on the even and on the odd ones."""
    weights, _ = normalised(log_weights)
    action = best(values, weights)
    losses = np.where(weights > 0, best.losses(values, action), 0.0)
    expected = (weights * losses).sum(axis=0)
    spread = np.sqrt((weights * (losses - expected) ** 2).sum(axis=0))
    excess = -1e-12 * abs(expected)
    for half in (slice(0, None, 2), slice(1, None, 2)):
        own, _ = normalised(log_weights[half])
        other = best.losses(values, best(take(values, half), own))
        worse = np.where(weights > 0, other, 0.0) - losses
        excess += ((weights * worse).sum(axis=0) - (own * worse[half]).sum(axis=0)) / 4
    with np.errstate(divide="ignore", invalid="ignore"):
        return BayesActions(rows, action, expected, np.where(excess <= 0, 0.0, excess / spread))


@dataclass(frozen=True)
class Discrete:
    """A prior on finitely many points, for which nothing is approximate."""

    likelihood: Likelihood
    best: BestActions
    values: Values
    log_prior: Array
    name = "an exact sum over the parameter values"

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        values = {name: value[:, None] for name, value in self.values.items()}
        for part in chunks(rows, sum(value.size for value in values.values())):
            table = self.likelihood.table(values, take(data, part))
            weights, effective = normalised(table + self.log_prior[:, None])
            action = self.best(values, weights)
            expected = self.best.expected(values, weights, action)
            yield BayesActions(part, action, expected, np.zeros(len(part))).where(effective > 0)


class Sampled:
    """Prior draws weighted by the likelihood: for any model whose data are not too informative."""

    name = "prior draws weighted by the likelihood"

    def __init__(
        self, likelihood: Likelihood, best: BestActions, draws: Values, tolerance: float
    ) -> None:
        self._likelihood, self._best, self._tolerance = likelihood, best, tolerance
        self._total = max(map(len, draws.values()))
        # In order of the first parameter, every n-th draw is a stratified sample.
        first = next(value for value in draws.values() if len(value) == self._total)
        order = np.argsort(first.reshape(self._total, -1)[:, 0], kind="stable")
        self._draws = {name: v[order % len(v), None] for name, v in draws.items()}

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        strides = [4**i for i in range(12, 0, -1) if self._total // 4**i >= 1000]
        for stride in (*strides, 1):
            values, done = take(self._draws, slice(stride // 2, None, stride)), [rows[:0]]
            for part in chunks(rows, sum(value.size for value in values.values())):
                log_weights = self._likelihood.table(values, take(data, part))
                effective = normalised(log_weights)[1]
                if (enough := effective >= MIN_EFFECTIVE * (1 if stride == 1 else 4)).any():
                    solved = solve_on_nodes(
                        self._best, part[enough], values, log_weights[:, enough]
                    )
                    solved = solved.where(
                        solved.good(self._tolerance, effective[enough], stride == 1)
                    )
                    done.append(solved.rows)
                    yield solved
            rows = np.setdiff1d(rows, np.concatenate(done))
