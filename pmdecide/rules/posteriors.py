"""Bayes actions for many data sets, from weighted nodes in the place of an MCMC run for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values
from pmdecide.numerics.many_posteriors import Frames, find_frames, log_reference, standard_nodes
from pmdecide.numerics.target import Array, Indices
from pmdecide.rules.best_actions import BestActions

CHUNK_VALUES = 2**19
MIN_EFFECTIVE = 50
MAX_ERROR = 0.02


@dataclass(frozen=True)
class Solved:
    """The Bayes actions of some rows of data.

    `error` is the expected loss that the actions from half the nodes give away, as a share of the
    posterior standard deviation of the loss.
    """

    rows: Indices
    action: Any
    expected: Array
    error: Array

    def where(self, kept: Any) -> "Solved":
        return Solved(self.rows[kept], self.action[kept], self.expected[kept], self.error[kept])


def _take(data: Values, rows: Any) -> dict[str, Any]:
    return {name: value[rows] for name, value in data.items()}


def _chunks(rows: Indices, width: int) -> list[Indices]:
    step = max(1, CHUNK_VALUES // width)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _normalised(log_weights: Array) -> tuple[Array, Array]:
    """The weights, and their effective number, which is zero if all are impossible."""
    top = log_weights.max(axis=0)
    possible = np.isfinite(top)
    weights = np.exp(np.where(possible, log_weights, 0.0) - np.where(possible, top, 0.0))
    weights /= weights.sum(axis=0)
    return weights, possible / (weights**2).sum(axis=0)


def _solve(best: BestActions, rows: Indices, values: Values, log_weights: Array) -> Solved:
    """Decide on all the nodes, and again on the even and on the odd ones."""
    weights, _ = _normalised(log_weights)
    action = best(values, weights)
    losses = np.where(weights > 0, best.losses(values, action), 0.0)
    expected = (weights * losses).sum(axis=0)
    spread = np.sqrt((weights * (losses - expected) ** 2).sum(axis=0))
    excess = np.zeros(len(rows))
    for half in (slice(0, None, 2), slice(1, None, 2)):
        other = best(_take(values, half), _normalised(log_weights[half])[0])
        excess += (best.expected(values, weights, other) - expected) / 2
    excess = excess - 1e-12 * abs(expected)
    with np.errstate(divide="ignore", invalid="ignore"):
        return Solved(rows, action, expected, np.where(excess <= 0, 0.0, excess / spread))


@dataclass(frozen=True)
class Discrete:
    """A prior on finitely many points, for which nothing is approximate."""

    likelihood: Likelihood
    best: BestActions
    values: Values
    log_prior: Array
    method = "an exact sum over the parameter values"

    def solve(self, data: Values, rows: Indices) -> Iterator[Solved]:
        values = {name: value[:, None] for name, value in self.values.items()}
        for part in _chunks(rows, sum(value.size for value in values.values())):
            table = self.likelihood.table(values, _take(data, part))
            weights, effective = _normalised(table + self.log_prior[:, None])
            action = self.best(values, weights)
            expected = self.best.expected(values, weights, action)
            yield Solved(part, action, expected, np.zeros(len(part))).where(effective > 0)


@dataclass(frozen=True)
class Sampled:
    """Prior draws weighted by the likelihood: for any model whose data are not too informative."""

    likelihood: Likelihood
    best: BestActions
    values: Values
    tolerance: float
    method = "prior draws weighted by the likelihood"

    def solve(self, data: Values, rows: Indices) -> Iterator[Solved]:
        total = max(map(len, self.values.values()))
        for count in _ladder(min(1024, total), total):
            values = {name: value[:count, None] for name, value in self.values.items()}
            done = []
            for part in _chunks(rows, sum(value.size for value in values.values())):
                log_weights = self.likelihood.table(values, _take(data, part))
                enough = _normalised(log_weights)[1] >= (1 if count == total else 4) * MIN_EFFECTIVE
                if enough.any():
                    solved = _solve(self.best, part[enough], values, log_weights[:, enough])
                    solved = solved.where(
                        solved.error <= (MAX_ERROR if count == total else self.tolerance)
                    )
                    done.append(solved.rows)
                    yield solved
            rows = np.setdiff1d(rows, np.concatenate([rows[:0], *done]))


def _ladder(first: int, last: int) -> list[int]:
    return [*(n for n in (first * 4**i for i in range(12)) if n < last), last]


class Local:
    """Nodes about each data set's own posterior mode, in the sampler's unconstrained space."""

    def __init__(
        self,
        simulator: Simulator,
        likelihood: Likelihood,
        best: BestActions,
        names: Sequence[str],
        pool: Array,
        tolerance: float,
        backend: str | None,
    ) -> None:
        self._simulator, self._likelihood, self._best = simulator, likelihood, best
        self._names, self._pool, self._tolerance = names, pool, tolerance
        self._prior = Density(simulator.space, without=simulator.observed, backend=backend)
        self._size = pool.shape[1]
        self._counts = _ladder(48, 12_288) if self._size == 1 else _ladder(256, 65_536)
        kind = "quadrature" if self._size == 1 else "quasi-random importance sampling"
        self.method = f"{kind} about each posterior's mode"

    def _evaluate(self, points: Array, data: Values) -> tuple[dict[str, Any], Array]:
        """The parameters and log joint density at points shaped (nodes, data sets, size)."""
        flat, shape = points.reshape(-1, self._size), points.shape[:2]
        values = self._simulator.space.constrain(flat)
        values = {name: value.reshape(*shape, *value.shape[1:]) for name, value in values.items()}
        with np.errstate(invalid="ignore"):
            total = self._prior.log_density(flat).reshape(shape) + self._likelihood.table(
                values, data
            )
        return values, np.where(np.isfinite(total), total, -np.inf)

    def _frames(self, data: Values, rows: Indices) -> Frames:
        def log_joint(points: Array, which: Indices) -> Array:
            return self._evaluate(points, _take(data, rows[which]))[1]

        return find_frames(log_joint, len(rows), self._pool)

    def _for_loss(self, values: Values, log_weights: Array) -> dict[str, Any]:
        """Nodes of no weight may hold NaN or overflow, so they become copies of the best one."""
        shape, rng = log_weights.shape, np.random.default_rng(0)
        top = log_weights.argmax(axis=0), np.arange(shape[1])
        idle = np.nonzero(log_weights < log_weights[top] - 700)
        flat = {}
        for name, value in values.items():
            value = np.array(value)
            value[idle] = value[top][idle[1]]
            flat[name] = value.reshape(-1, *value.shape[2:])
        drawn = self._simulator.draw(flat, log_weights.size, rng, self._names)
        return {
            name: v.reshape(*(shape if len(v) > 1 else (1, 1)), *v.shape[1:])
            for name, v in drawn.items()
        }

    def solve(self, data: Values, rows: Indices) -> Iterator[Solved]:
        for part in _chunks(rows, self._size * max(len(self._pool), self._size**2)):
            frames, pending = self._frames(data, part), np.arange(len(part))
            width = sum(self._simulator.examples[name].size for name in self._names)
            for count in self._counts:
                done = []
                for which in _chunks(pending, count * max(width, self._size)):
                    for solved in self._round(data, part, frames, which, count):
                        done.append(solved.rows)
                        yield solved
                pending = pending[~np.isin(part[pending], np.concatenate([part[:0], *done]))]

    def _round(
        self, data: Values, part: Indices, frames: Frames, which: Indices, count: int
    ) -> Iterator[Solved]:
        """Try `count` nodes, and move the frames to fit better in case more are needed."""
        nodes, log_volume = standard_nodes(self._size, count)
        values, log_joint = self._evaluate(frames[which].place(nodes), _take(data, part[which]))
        log_weights = log_joint + log_volume[:, None]
        weights, effective = _normalised(log_weights)
        if self._size == 1:
            enough = (effective >= 6) & (weights[0] + weights[-1] < 1e-6)
        else:
            enough = effective >= max(MIN_EFFECTIVE, min(count / 8, 1000))
        moved = frames[which].matched(nodes, weights)
        frames.centre[which], frames.scale[which] = moved.centre, moved.scale
        if enough.any():
            log_weights = log_weights[:, enough]
            values = self._for_loss({name: v[:, enough] for name, v in values.items()}, log_weights)
            solved = _solve(self._best, part[which][enough], values, log_weights)
            yield solved.where(
                solved.error <= (MAX_ERROR if count == self._counts[-1] else self._tolerance)
            )

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where the nodes would not look.

        The truth is one exact draw from its data set's posterior, so it exposes a missed mode.
        """
        nodes, log_volume = standard_nodes(self._size, self._counts[0])
        surprises = []
        for rows in _chunks(np.arange(len(truth)), self._size * max(len(nodes), self._size**2)):
            frames, own = self._frames(data, rows), _take(data, rows)
            mass = logsumexp(
                self._evaluate(frames.place(nodes), own)[1] + log_volume[:, None], axis=0
            )
            height = self._evaluate(truth[rows][None], own)[1][0]
            with np.errstate(invalid="ignore"):
                surprises.append(height - mass - log_reference(frames.standardise(truth[rows])))
        return float(np.mean(~(np.concatenate(surprises) < np.log(100))))
