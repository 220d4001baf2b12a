"""Laplace approximations of many posteriors at once, and the nodes that they place.

Newton's method finds each mode and curvature, by finite differences at the current scale. Where a
posterior is near normal only given one coordinate, that gets a grid, and each slice an
approximation of its own, as in nested Laplace approximations. They serve only as proposals:
importance weights correct what is left.

Nodes come with the log of the volume that each stands for. The even and the odd ones each form a
rule of their own, so that the two can be compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from scipy import special, stats

from pmdecide.target import Array, Indices

OfPoints = Callable[[Array, Indices], Array]
"""A function of points shaped (nodes, rows, size), and of the rows' data sets."""

NEWTON_STEPS, PATIENCE, LEAST_RISE = 50, 8, 0.05
"""The most steps, and the most in a row that raise the log density by less than matters."""
STENCIL = 0.5
"""Differences over this many standard deviations see the bulk's curvature, even at a kink."""
FEWEST_FOR_SLOPES, SLOPE_STEP = 8, 0.1
"""From this size, one-sided differences of the gradient cost less than those of the density."""
STEP_LENGTHS = np.array([0, 0.2, 1, 4])
"""The multiples of a step that are tried, all in one call."""
FIRST_SLICES, SLICES, MAX_RECUTS = 9, 24, 8
"""A coarse grid finds the mass, and a finer one is cut again until it resolves it."""
DEPTH = 9.0
"""Slices whose log mass is this far below the largest are left out."""


@dataclass(frozen=True)
class LogJoint:
    """A log density shaped (nodes, rows). With `slopes`, a Hessian costs `size` evaluations."""

    values: OfPoints
    slopes: OfPoints | None = None

    def __call__(self, points: Array, rows: Indices) -> Array:
        return self.values(points, rows)

    def of_rows(self, rows: Indices) -> "LogJoint":
        slopes = self.slopes
        return LogJoint(
            lambda points, some: self(points, rows[some]),
            slopes and (lambda points, some: slopes(points, rows[some])),
        )

    def sliced(self, axis: int, at: Array) -> "LogJoint":
        """With a row for each element of `at`, shaped (data sets, slices), which holds `axis`."""
        slopes, flat = self.slopes, at.ravel()

        def whole(points: Array, rows: Indices) -> tuple[Array, Indices]:
            return np.insert(points, axis, flat[rows], axis=-1), rows // at.shape[1]

        return LogJoint(
            lambda points, rows: self(*whole(points, rows)),
            slopes and (lambda points, rows: np.delete(slopes(*whole(points, rows)), axis, -1)),
        )


@dataclass(frozen=True)
class ByDataSet:
    """A record whose fields all run over data sets along their first axis."""

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(field[rows] for field in vars(self).values()))

    def __setitem__(self, rows: Any, other: Self) -> None:
        for name, field in vars(self).items():
            field[rows] = getattr(other, name)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        def join(fields: Sequence[Any]) -> Any:
            is_record = isinstance(fields[0], ByDataSet)
            return fields[0].joined(fields) if is_record else np.concatenate(fields)

        return cls(*(join([getattr(part, name) for part in parts]) for name in vars(parts[0])))


@dataclass(frozen=True)
class Gaussians(ByDataSet):
    """For each data set, the map `centre + scale @ z` from standard nodes to parameters."""

    centre: Array
    scale: Array

    @property
    def log_volume(self) -> Array:
        return np.linalg.slogdet(self.scale)[1]

    def place(self, nodes: Array) -> Array:
        moved = nodes @ self.scale.reshape(-1, nodes.shape[1]).T
        return self.centre + moved.reshape(len(nodes), *self.centre.shape)

    def standardise(self, points: Array) -> Array:
        """The inverse of `place`, for one point a data set."""
        # In the neck of a funnel the scale is singular.
        return np.einsum("rij,rj->ri", np.linalg.pinv(self.scale), points - self.centre)

    def misfit(self, points: Array, at_points: Array, at_modes: Array) -> Array:
        """Log densities at one point a data set, less those of normals of the same height."""
        return at_points - at_modes + (self.standardise(points) ** 2).sum(axis=1) / 2

    def matched(self, nodes: Array, weights: Array) -> "Gaussians":
        """Move towards the weighted moments, as far as the effective number of nodes supports."""
        size = nodes.shape[1]
        mean = weights.T @ nodes
        spread = np.stack([(weights * nodes[:, [i]]).T @ nodes for i in range(size)], axis=1)
        spread -= mean[:, :, None] * mean[:, None, :]
        trust = (1 / (1 + 2 * size * (weights**2).sum(axis=0)))[:, None, None]
        factor = np.linalg.cholesky(trust * spread + (1 - trust) * np.eye(size))
        return Gaussians(self.centre + (self.scale @ mean[..., None])[..., 0], self.scale @ factor)


def approximate(log_joint: LogJoint, count: int, pool: Array) -> Gaussians:
    """The Laplace approximations of `count` posteriors, each from its best point in `pool`."""
    size = pool.shape[1]
    starts = log_joint(np.broadcast_to(pool[:, None], (len(pool), count, size)), np.arange(count))
    spread = np.subtract(*np.quantile(pool, [0.75, 0.25], axis=0))
    scale = np.tile(np.diag(0.1 * np.clip(spread, 1e-8, None)), (count, 1, 1))
    return _newton(log_joint, Gaussians(pool[starts.argmax(axis=0)], scale))


def _newton(log_joint: LogJoint, start: Gaussians) -> Gaussians:
    """Newton's method, with derivatives by differences at the current scale."""
    centre, scale = start.centre.copy(), start.scale.copy()
    rows, idle = np.arange(len(centre)), np.zeros(len(centre))
    for _ in range(NEWTON_STEPS):
        fit = Gaussians(centre[rows], scale[rows])
        gradient, hessian, usable = _derivatives(log_joint, fit, rows)
        curvature, axes = np.linalg.eigh(-hessian)
        curvature = np.clip(abs(curvature), 1 / 16, 1e8)
        gradient, turned = np.einsum("ri,rij->rj", gradient, axes), fit.scale @ axes
        step = np.einsum("rij,rj->ri", turned, gradient / curvature)
        tried = fit.centre + np.multiply.outer(STEP_LENGTHS, step)
        values = log_joint(tried, rows)
        centre[rows] = tried[values.argmax(axis=0), np.arange(len(rows))]
        with np.errstate(invalid="ignore", over="ignore"):
            gain = values.max(axis=0) - values[0]
            promised = (gradient**2 / curvature).sum(axis=1) / 2
            idle[rows] = np.where(gain < LEAST_RISE, idle[rows] + 1, 0)
        # A step that promised much and gave nothing overshot, so the scale is halved.
        misled = (idle[rows] > 0) & (promised > 2)
        curvature[misled] = curvature[misled].clip(4)
        # The symmetric root keeps the nodes' orientation, so that actions vary smoothly with data.
        scale[rows] = turned / np.sqrt(curvature)[:, None, :] @ axes.mT
        settled = (idle[rows] > 0) & usable & (abs(np.log(curvature)) < 1).all(axis=1)
        # At a kink or an edge of the support the curvature never settles.
        rows = rows[~settled & (idle[rows] < PATIENCE) & np.isfinite(values[0])]
        if not len(rows):
            break
    return Gaussians(centre, scale)


def _derivatives(log_joint: LogJoint, fit: Gaussians, rows: Indices) -> tuple[Array, Array, Any]:
    """In the fit's standard coordinates, as `_differences` gives them."""
    size = fit.centre.shape[1]
    if log_joint.slopes is None or size < FEWEST_FOR_SLOPES:
        return _differences(log_joint(fit.place(_stencil(size)), rows), size)
    steps = SLOPE_STEP * np.eye(size + 1, size, -1)
    slopes = log_joint.slopes(fit.place(steps), rows).swapaxes(0, 1) @ fit.scale
    usable = (abs(slopes) < 1e150).all(axis=(1, 2))
    slopes = np.where(usable[:, None, None], slopes, -16 * steps)
    hessian = (slopes[:, 1:] - slopes[:, :1]) / SLOPE_STEP
    return slopes[:, 0], (hessian + hessian.mT) / 2, usable


def _stencil(size: int) -> Array:
    first, second = np.triu_indices(size, 1)
    unit = np.eye(size)
    steps = np.vstack([unit, unit[first] + unit[second]])
    return STENCIL * np.vstack([np.zeros(size), steps, -steps])


def _differences(values: Array, size: int) -> tuple[Array, Array, Any]:
    """The gradient and Hessian. Where the stencil leaves the support, they say to shrink it."""
    usable = np.isfinite(values).all(axis=0)
    values = np.where(usable, values, 0.0).clip(-1e150)
    ahead, behind = np.split(values[1:] - values[0], 2)
    second = ((ahead + behind) / STENCIL**2).T
    i, j = np.triu_indices(size, 1)
    hessian = np.zeros((values.shape[1], size, size))
    hessian[:, i, j] = hessian[:, j, i] = (second[:, size:] - second[:, i] - second[:, j]) / 2
    hessian[:, range(size), range(size)] = np.where(usable[:, None], second[:, :size], -16.0)
    return (ahead - behind)[:size].T / (2 * STENCIL), hessian, usable


def sinh_nodes(count: int) -> tuple[Array, Array]:
    """The trapezoid rule in t for z = 1.5 sinh(t). More nodes are both finer and reach further."""
    steps, spacing = np.linspace(-1, 1, count, retstep=True)
    reach = 0.75 * np.log2(count) - 0.25
    volume = 1.5 * np.cosh(reach * steps) * reach * spacing
    return 1.5 * np.sinh(reach * steps)[:, None], np.log(volume)


@lru_cache(maxsize=16)
def student_nodes(size: int, count: int) -> tuple[Array, Array]:
    """Antithetic Student-t points from two scrambled Sobol sequences, one for each half."""
    nodes = np.empty((count, size))
    for half in (0, 1):
        cube = stats.qmc.Sobol(size + 1, rng=half).random(count // 4)
        radius = np.sqrt(_freedom(size) / stats.chi2.ppf(cube[:, :1], _freedom(size)))
        points = radius * special.ndtri(cube[:, 1:])
        nodes[half::2] = np.vstack([points, -points])
    return nodes, -log_student(nodes) - np.log(count)


def log_student(nodes: Array) -> Array:
    """The log density that `student_nodes` follow."""
    size = nodes.shape[1]
    return stats.multivariate_t(np.zeros(size), df=_freedom(size)).logpdf(nodes).reshape(-1)


def _freedom(size: int) -> int:
    return size + 4


@dataclass(frozen=True)
class Slices(ByDataSet):
    """Arrays shaped (data sets, slices, ...).

    `given` approximates the other coordinates where one is `at`, and `log_mass` is Laplace's
    estimate of its log marginal density there, up to a constant.
    """

    at: Array
    given: Gaussians
    log_mass: Array

    @property
    def is_resolved(self) -> Any:
        """Whether the mass is spread over several slices, and dies out before either end."""
        depth = self.log_mass.max(axis=1, keepdims=True) - self.log_mass
        return (depth[:, [0, -1]].min(axis=1) > DEPTH - 2) & ((depth < 3).sum(axis=1) >= 5)


def fit_slices(log_joint: LogJoint, axis: int, at: Array, start: Slices | Array) -> Slices:
    """Each slice starts from the nearest of earlier slices, or from the best of some points."""
    (count, number), sliced = at.shape, log_joint.sliced(axis, at)
    if isinstance(start, Slices):
        nearest = abs(at[:, :, None] - start.at[:, None]).argmin(axis=2).ravel()
        fit = _newton(sliced, start.given[np.repeat(np.arange(count), number), nearest])
    else:
        fit = approximate(sliced, at.size, np.delete(start, axis, axis=1))
    log_mass = sliced(fit.centre[None], np.arange(at.size))[0] + fit.log_volume
    centre, scale = (x.reshape(*at.shape, *x.shape[1:]) for x in (fit.centre, fit.scale))
    return Slices(at, Gaussians(centre, scale), log_mass.reshape(at.shape).clip(-1e300))


def find_slices(log_joint: LogJoint, count: int, axis: int, pool: Array) -> Slices:
    """Start from the range of `pool`, then close in on the mass, or reach further for it."""
    span = np.linspace(pool[:, axis].min(), pool[:, axis].max(), FIRST_SLICES)
    found = recut(
        log_joint, axis, fit_slices(log_joint, axis, np.tile(span, (count, 1)), pool), SLICES
    )
    for _ in range(MAX_RECUTS):
        if not len(rows := np.flatnonzero(~found.is_resolved)):
            break
        found[rows] = recut(log_joint.of_rows(rows), axis, found[rows], SLICES)
    return found


def recut(log_joint: LogJoint, axis: int, slices: Slices, number: int) -> Slices:
    """An even grid from just below to just above the slices that hold mass."""
    at, last = slices.at, slices.at.shape[1] - 1
    held = slices.log_mass > slices.log_mass.max(axis=1, keepdims=True) - DEPTH
    low, high, rows = held.argmax(axis=1), last - held[:, ::-1].argmax(axis=1), np.arange(len(at))
    step = at[:, 1] - at[:, 0]
    below = at[rows, low] - step * np.where(low > 0, 1, last / 2)
    above = at[rows, high] + step * np.where(high < last, 1, last / 2)
    return fit_slices(log_joint, axis, np.linspace(below, above, number, axis=1), slices)


def sliced_nodes(slices: Slices, axis: int, count: int) -> tuple[Array, Array]:
    """Points shaped (nodes, data sets, size), and the log of the volume that each stands for.

    Slices get nodes by their mass. Even nodes lie on even slices and odd on odd, so that the two
    halves also differ by the error of the grid.
    """
    (sets, number), size = slices.at.shape, slices.given.centre.shape[-1]
    nodes, log_volume = student_nodes(size, count)
    points, log_volumes = np.empty((count, sets, size + 1)), np.empty((count, sets))
    # A node and its mirror image share a slice.
    places = np.tile((np.arange(count // 4) + 0.5) / (count // 4), 2)
    for half in (0, 1):
        own = slices.log_mass[:, half::2]
        shares = np.exp(own - own.max(axis=1, keepdims=True)).cumsum(axis=1)
        chosen = half + 2 * (places[:, None, None] > shares / shares[:, -1:]).sum(axis=2)
        for index in range(half, number, 2):
            node, row = np.nonzero(chosen == index)
            fit, z = slices.given[:, index], nodes[half::2][node]
            inner = fit.centre[row] + np.einsum("nij,nj->ni", fit.scale[row], z)
            points[half::2][node, row] = np.insert(inner, axis, slices.at[row, index], axis=1)
            crowding = np.log(np.bincount(row, minlength=sets)[row])
            log_volumes[half::2][node, row] = fit.log_volume[row] - crowding
    spacing = slices.at[:, 1] - slices.at[:, 0]
    return points, log_volumes + log_volume[:, None] + np.log(count * spacing)
