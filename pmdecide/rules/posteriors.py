"""Bayes actions for many data sets, from weighted nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy.special import logsumexp

from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.target import Array, Indices
from pmdecide.rules.bayes_actions import BestActions
from pmdecide.rules.laplace import (
    FINE,
    Frames,
    LogJoint,
    Slices,
    find_frames,
    find_slices,
    fit_slices,
    log_reference,
    recut,
    sliced_nodes,
    standard_nodes,
)
from pmdecide.streams import fixed_stream

CHUNK_VALUES = 2**19
MIN_EFFECTIVE, AMPLE_EFFECTIVE = 50, 2000
MAX_ERROR = 0.02
SPACE_NODES = (256, 1024, 4096, 16_384, 65_536)


SURPRISE = np.log(100)
TAIL = 0.15


LINE_NODES = (48, 192, 768, 3072, 12_288)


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


@dataclass(frozen=True)
class Joint:
    """`names` are the variables that the loss reads, and `pool` holds points to start from."""

    simulator: Simulator
    likelihood: Likelihood
    prior: Density
    names: Sequence[str]
    pool: Array

    @property
    def size(self) -> int:
        return self.pool.shape[1]

    @property
    def width(self) -> int:
        """The most values that one node needs."""
        return max(self.size, sum(self.simulator.examples[name].size for name in self.names))

    def given(self, data: Values) -> LogJoint:
        return lambda points, rows: self.evaluate(points, take(data, rows))[1]

    def evaluate(self, points: Array, data: Values) -> tuple[dict[str, Any], Array]:
        """The parameters and log joint density at points shaped (nodes, data sets, size)."""
        flat, shape = points.reshape(-1, self.size), points.shape[:2]
        values = self.simulator.space.constrain(flat)
        values = {name: value.reshape(*shape, *value.shape[1:]) for name, value in values.items()}
        log_prior = self.prior.log_density(flat).reshape(shape)
        with np.errstate(invalid="ignore", over="ignore"):
            total = log_prior + self.likelihood.table(values, data)
        return values, np.where(np.isfinite(total), total, -np.inf)

    def missed(self, data: Values, truth: Array, centre: Array, surprise: Array) -> float:
        """How many truths lie where the nodes about `centre` would hardly look.

        A truth is one exact draw from its data set's posterior, and `surprise` is its log density
        there less that of the nodes. Beyond a valley it shows a missed mode; else only a tail.
        """
        if not len(rows := np.flatnonzero(~(surprise <= SURPRISE))):
            return 0.0
        path = truth[rows] + np.multiply.outer(np.linspace(0, 1, 9), (centre - truth)[rows])
        heights = self.given(data)(path, rows)
        return float(np.where((heights >= heights[0]).all(axis=0), TAIL, 1.0).sum())

    def for_loss(self, values: Values, log_weights: Array) -> dict[str, Any]:
        """Nodes of no weight may hold NaN or overflow, so they become copies of the best one."""
        shape, top = log_weights.shape, log_weights.argmax(axis=0)
        nodes, rows = np.nonzero(log_weights < log_weights.max(axis=0) - 700)
        for value in values.values():
            value[nodes, rows] = value[top[rows], rows]
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
        drawn = self.simulator.draw(flat, log_weights.size, fixed_stream(), self.names)
        return {
            name: value.reshape(*(shape if len(value) > 1 else (1, 1)), *value.shape[1:])
            for name, value in drawn.items()
        }


@dataclass(frozen=True)
class _Found:
    """Solved rows, with the frames that solved them and the log of their marginal likelihoods."""

    solved: BayesActions
    frames: Frames
    log_mass: Array


@dataclass(frozen=True)
class Local:
    """For posteriors with one mode, and not far from normal unless they have one dimension."""

    joint: Joint
    best: BestActions
    tolerance: float

    @property
    def name(self) -> str:
        kind = "quadrature" if self.joint.size == 1 else "quasi-random importance sampling"
        return f"{kind} about each mode"

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        return (found.solved for found in self._adapt(data, rows))

    def misfit(self, data: Values, truth: Array) -> Array:
        """How far the log posterior at each truth is above its normal approximation."""
        log_joint, rows = self.joint.given(data), np.arange(len(truth))
        frames = find_frames(log_joint, len(truth), self.joint.pool)
        return frames.misfit(truth, *log_joint(np.stack([truth, frames.centre]), rows))

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where their nodes did not look."""
        missed = 0.0
        for found in replace(self, tolerance=np.inf)._adapt(data, np.arange(len(truth))):
            rows = found.solved.rows
            height = self.joint.given(data)(truth[rows][None], rows)[0] - found.log_mass
            surprise = height - log_reference(found.frames.standardise(truth[rows]))
            missed += self.joint.missed(
                take(data, rows), truth[rows], found.frames.centre, surprise
            )
        return missed / len(truth)

    def _adapt(self, data: Values, rows: Indices) -> Iterator[_Found]:
        joint = self.joint
        counts = LINE_NODES if joint.size == 1 else SPACE_NODES
        for part in chunks(rows, joint.size * max(len(joint.pool), joint.size**2)):
            frames = find_frames(joint.given(take(data, part)), len(part), joint.pool)
            pending = np.arange(len(part))
            for count in counts:
                done = [part[:0]]
                for some in chunks(pending, count * joint.width):
                    found, moved = self._round(data, part[some], frames[some], count, counts[-1])
                    frames.centre[some], frames.scale[some] = moved.centre, moved.scale
                    if found is not None and len(found.solved.rows):
                        done.append(found.solved.rows)
                        yield found
                pending = pending[~np.isin(part[pending], np.concatenate(done))]

    def _round(
        self, data: Values, rows: Indices, frames: Frames, count: int, most: int
    ) -> tuple[_Found | None, Frames]:
        """What `count` nodes solve, and frames that fit better in case more are needed."""
        on_line = self.joint.size == 1
        nodes, log_volume = standard_nodes(self.joint.size, count, quadrature=on_line)
        values, log_joint = self.joint.evaluate(frames.place(nodes), take(data, rows))
        log_weights = log_joint + log_volume[:, None]
        weights, effective = normalised(log_weights)
        if on_line:
            fits = np.flatnonzero((effective >= 6) & (weights[0] + weights[-1] < 1e-6))
        else:
            fits = np.flatnonzero(effective >= np.clip(count / 8, MIN_EFFECTIVE, 1000))
        found = None
        if len(fits):
            log_weights = log_weights[:, fits]
            values = self.joint.for_loss(take(values, np.s_[:, fits]), log_weights)
            solved = solve_on_nodes(self.best, rows[fits], values, log_weights)
            if on_line:
                # Half of a grid errs by four times as much, not twice as half of a sample does.
                good = solved.good(4 * self.tolerance, np.inf, count == most)
            else:
                good = solved.good(self.tolerance, effective[fits], count == most)
            log_mass = logsumexp(log_weights[:, good], axis=0)
            found = _Found(solved.where(good), frames[fits[good]], log_mass)
        return found, frames.matched(nodes, weights)


@dataclass(frozen=True)
class Nested:
    """`axis` is the coordinate of the variable `outer`, given which the rest is near normal."""

    joint: Joint
    best: BestActions
    tolerance: float
    outer: str
    axis: int

    @property
    def name(self) -> str:
        return f"importance sampling on slices along {self.outer}"

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        joint = self.joint
        for part in chunks(rows, FINE * joint.size**3 // 8 + FINE * joint.pool.size):
            slices = find_slices(joint.given(take(data, part)), len(part), self.axis, joint.pool)
            pending = slices.is_resolved
            for level, count in enumerate(SPACE_NODES[1:]):
                part, slices = part[pending], slices[pending]
                if level == 1 and len(part):
                    slices = recut(joint.given(take(data, part)), self.axis, slices, 2 * FINE)
                pending = np.ones(len(part), bool)
                for some in chunks(np.arange(len(part)), count * joint.width):
                    if (solved := self._round(data, part[some], slices[some], count)) is not None:
                        pending &= ~np.isin(part, solved.rows)
                        yield solved

    def _round(
        self, data: Values, rows: Indices, slices: Slices, count: int
    ) -> BayesActions | None:
        points, log_volume = sliced_nodes(slices, self.axis, count)
        values, log_joint = self.joint.evaluate(points, take(data, rows))
        effective = normalised(log_joint + log_volume)[1]
        fits = np.flatnonzero(effective >= np.clip(count / 16, MIN_EFFECTIVE, 1000))
        if not len(fits):
            return None
        log_weights = (log_joint + log_volume)[:, fits]
        values = self.joint.for_loss(take(values, np.s_[:, fits]), log_weights)
        solved = solve_on_nodes(self.best, rows[fits], values, log_weights)
        return solved.where(solved.good(self.tolerance, effective[fits], count == SPACE_NODES[-1]))

    def misfit(self, data: Values, truth: Array) -> Array:
        """How far the log posterior at each truth is above the normal fitted to its slice."""
        return self._at_truth(data, truth)[0]

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where their slice would not look."""
        misfit, frames = self._at_truth(data, truth)
        z = frames.standardise(np.delete(truth, self.axis, axis=1))
        log_normal = -((z**2).sum(axis=1) + z.shape[1] * np.log(2 * np.pi)) / 2
        centre = np.insert(frames.centre, self.axis, truth[:, self.axis], axis=1)
        surprise = misfit + log_normal - log_reference(z)
        return self.joint.missed(data, truth, centre, surprise) / len(truth)

    def _at_truth(self, data: Values, truth: Array) -> tuple[Array, Frames]:
        log_joint = self.joint.given(data)
        found = fit_slices(log_joint, self.axis, truth[:, [self.axis]], self.joint.pool)
        frames = found.frames[:, 0]
        heights = log_joint(truth[None], np.arange(len(truth)))[0]
        peaks = found.log_mass[:, 0] - frames.log_volume
        return frames.misfit(np.delete(truth, self.axis, axis=1), heights, peaks), frames
