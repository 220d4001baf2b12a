"""What empirical Bayes knows of a model: the joint density of the data and the latent values.

It is a function of hyperparameters that are free of all bounds. Where the latent values are random
effects of independent groups, it is also a product with one factor for each group.

Searches, samplers and bridges nest several deep, and a limit on each loop leaves their product
unlimited. So the density counts its own evaluations, for whichever `limited` block it is called in.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from pmdecide import wording
from pmdecide.batches import batches_of
from pmdecide.caching import cached_property
from pmdecide.errors import LimitError, ModelError
from pmdecide.inference.block_arrow import BlockArrow, Gaussian
from pmdecide.inference.colouring import changed
from pmdecide.inference.elimination import Elimination
from pmdecide.inference.sparsity import halves
from pmdecide.inference.targets import Wrapper
from pmdecide.model.latent.conditioned import Conditioned, Elementwise
from pmdecide.model.latent.predictors import Predictors
from pmdecide.target import Array, Indices, Mask

# By default: about two minutes of one core, but no fewer evaluations than a large model needs, and
# no more than a small one can have any use for.
MAX_WORK, FEWEST_EVALUATIONS, MOST_EVALUATIONS = 4e10, 200_000, 20_000_000
# The limit on memory: 2.4 GB for a set of draws, or for a table of likelihoods.
MAX_VALUES = 300_000_000

# A range ends at an edge if there is no density just outside it, and some well inside it.
JUST_OUTSIDE, WELL_INSIDE = 1e-5, 0.1
# A log with this standard deviation, as under a shape of 0.02, has a tail that ends near the least
# float. Chains crawl along it, and PyMC's gradients can be NaN there.
WIDEST_LOG = 50.0


@dataclass
class _Account:
    task: str
    limit: float
    spent: int = 0


_account: ContextVar[_Account | None] = ContextVar("account", default=None)


def default_limit(work: int) -> int:
    """For a density of which one evaluation takes this much `work`."""
    return int(np.clip(MAX_WORK / max(work, 1), FEWEST_EVALUATIONS, MOST_EVALUATIONS))


@contextmanager
def limited(task: str, max_evaluations: float) -> Iterator[None]:
    """`task` completes the phrase "the limit on work was reached while"."""
    token = _account.set(_Account(task, max_evaluations))
    try:
        yield
    finally:
        _account.reset(token)


def spend(evaluations: int) -> None:
    if (account := _account.get()) is None:
        return
    account.spent += evaluations
    if account.spent > account.limit:
        raise LimitError(
            f"The limit on work, {account.limit:,.0f} evaluations of the model's density, was "
            f"reached while {account.task}. Very vague priors on the variables that are integrated "
            "out make that slow. Narrow them, or raise target_mcse or max_evaluations."
        )


@dataclass(frozen=True)
class Ranges:
    """Logs or logits for hyperparameters that have a range but came without a transform.

    Each coordinate is unbounded, bounded below, or bounded on both sides. `simplexes` has the
    coordinates of each simplex, whose faces do not lie along their axes. Those that are `stretched`
    by sinh have a transform that nears its bounds only as a power does.
    """

    lower: Array
    upper: Array
    simplexes: Sequence[Indices] = ()
    stretched: Mask | bool = False

    @classmethod
    def unbounded(cls, size: int) -> Self:
        return cls(np.full(size, -np.inf), np.full(size, np.inf))

    @classmethod
    def probed(cls, density: Conditioned, hyper: Array, candidates: Mask) -> Self:
        """Scales, probabilities and correlations are told by where the density ends."""

        def allows(j: int, value: float) -> bool:
            moved = np.where(np.arange(len(hyper)) == j, value, hyper)
            return bool(np.isfinite(density.log_density(moved, density.start[None])[0]))

        def ends_at(j: int, edge: float, outward: int) -> bool:
            outside, inside = edge + outward * JUST_OUTSIDE, edge - outward * WELL_INSIDE
            return not allows(j, outside) and allows(j, inside)

        lower, upper = np.full(len(hyper), -np.inf), np.full(len(hyper), np.inf)
        for j in np.flatnonzero(candidates).tolist():
            lower[j] = next((edge for edge in (0.0, -1.0) if ends_at(j, edge, -1)), -np.inf)
            upper[j] = 1.0 if np.isfinite(lower[j]) and ends_at(j, 1.0, 1) else np.inf
        return cls(lower, upper)

    @cached_property
    def bounded(self) -> Mask:
        return np.isfinite(self.lower)

    def constrain(self, free: Array) -> Array:
        if not (self.bounded | self.stretched).any():
            return free
        with np.errstate(all="ignore"):
            free = np.where(self.stretched, np.sinh(free), free)
            above = np.where(self._closed, self._width * expit(free), np.exp(free))
            return np.where(self.bounded, self.lower + above, free)

    def slopes(self, free: Array) -> Array:
        """Of `constrain`."""
        with np.errstate(all="ignore"):
            slopes = np.where(self._closed, self._width * expit(free) * expit(-free), np.exp(free))
            return np.where(self.bounded, slopes, np.where(self.stretched, np.cosh(free), 1.0))

    def unconstrain(self, inside: Array) -> Array:
        """A value out of range goes to the middle."""
        with np.errstate(all="ignore"):
            above = inside - self.lower
            free = np.where(self._closed, logit(above / self._width), np.log(above))
        inside = np.where(self.stretched, np.arcsinh(inside), inside)
        return np.where(self.bounded, np.where(np.isfinite(free), free, 0.0), inside)

    @property
    def _closed(self) -> Mask:
        return np.isfinite(self.upper)

    @property
    def _width(self) -> Array:
        return self.upper - self.lower


@dataclass(frozen=True)
class Joint(Wrapper):
    """A `ConditionalDensity` whose hyperparameters can't leave their ranges.

    Attributes
    ----------
    logarithmic
        The hyperparameters that have no units, such as logs, so that a step of 1 is a large one.
    labels
        The name of each hyperparameter, for messages.
    angles
        The hyperparameters along which the density repeats at every turn.
    latent_logs
        The latent values that are logs or log odds of the model's own.
    """

    whole: Conditioned  # type: ignore[assignment]
    ranges: Ranges
    logarithmic: Mask
    labels: Sequence[str]
    angles: Mask
    latent_logs: Mask | bool = field(default=False, kw_only=True)

    @property
    def start(self) -> Array:
        return self.whole.start

    @property
    def slope_cost(self) -> float:
        return self.whole.slope_cost

    def log_density(self, hyper: Array, latent: Array) -> Array:
        spend(len(latent))
        return self.whole.log_density(self.ranges.constrain(hyper), latent)

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        spend(len(latent))
        return self.whole.value_and_gradient(self.ranges.constrain(hyper), latent)

    def elements(self, hyper: Array, latent: Array) -> Array:
        spend(len(latent))
        return self.whole.elements(self.ranges.constrain(hyper), latent)

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        spend(len(latent))
        slopes = self.whole.slopes(self.ranges.constrain(hyper), latent, weights)
        return slopes * self.ranges.slopes(hyper)

    @cached_property
    def design(self) -> "JointDesign | None":
        whole, predictors = self.whole, self.whole.predictors
        if predictors is None or not isinstance(whole, Elementwise):
            return None
        return JointDesign(whole, self.ranges, predictors)

    def check_spreads(self, spreads: Array) -> None:
        """Refuse latent values with these standard deviations, if Monte Carlo can't follow them."""
        if (is_wide := self.latent_logs & (spreads > WIDEST_LOG)).any():
            raise ModelError(
                f"In the search for {self.listed()}, {self.names[self.blocks[is_wide][0]]!r} piles "
                "up at the edge of its range, too close for Monte Carlo to follow. A shape "
                "parameter near 0 does that, and its maximum may be 0 itself, as it is when all "
                "counts are 0. Use the compound distribution, such as pm.NegativeBinomial, "
                "pm.BetaBinomial or pm.DirichletMultinomial, or keep the shape above 0.1."
            )

    def listed(self, coordinates: Iterable[int] | None = None) -> str:
        """The names of some hyperparameters, or of all, for a message."""
        chosen = self.labels if coordinates is None else [self.labels[j] for j in coordinates]
        return wording.listed(dict.fromkeys(chosen))


@dataclass(frozen=True, eq=False)
class JointDesign:
    """The `Design` of a `Joint`, in its own hyperparameters."""

    whole: Elementwise
    ranges: Ranges
    predictors: Predictors

    @property
    def rows(self) -> Indices:
        return self.predictors.rows

    @property
    def columns(self) -> Indices:
        return self.predictors.columns

    @cached_property
    def elimination(self) -> Elimination | None:
        """None if the factor would be too large, or some value is in no predictor."""
        if np.count_nonzero(self.rows == self.columns) < len(self.whole.start):
            return None
        return Elimination.if_it_fits(self.rows, self.columns, self.whole.blocks)

    def precision(self, hyper: Array, latent: Array, scale: Array) -> Array:
        return self.predictors.precision(self._values(hyper, latent), scale, self.whole.power[0])

    def pull_back(
        self, hyper: Array, latent: Array, scale: Array, slopes: Array
    ) -> tuple[Array, Array]:
        values, power = self._values(hyper, latent), self.whole.power[0]
        by_hyper, by_latent = self.predictors.pull_back(values, scale, power, slopes)
        return by_hyper * self.ranges.slopes(hyper), by_latent

    def is_concave(self, hyper: Array, gaussian: Gaussian) -> bool:
        values = self._values(hyper, gaussian.mean)
        return self.predictors.is_concave(values, gaussian.conditional_scale)

    def gauss_newton(self, hyper: Array, gaussian: Gaussian, steps: Array) -> Array:
        """In the hyperparameters, with the latent values following as in variable projection."""
        values, moved = (self._values(h, gaussian.mean) for h in (hyper, hyper + np.diag(steps)))
        scale = gaussian.conditional_scale
        own, mixed = self.predictors.gauss_newton(values, moved, gaussian.mean, scale)
        pulled = gaussian.factor.pulled(mixed)
        return (own - pulled.T @ pulled) / np.outer(steps, steps)

    def _values(self, hyper: Array, latent: Array) -> list[Array]:
        return self.whole.values(self.ranges.constrain(hyper), latent[None])


class IndependentGroups:
    """A joint density as a product over groups, each of which can be weighted by itself.

    `owners` gives the group of each element of the density. Rows of results are groups.
    """

    def __init__(self, joint: Joint, pattern: BlockArrow, owners: Indices) -> None:
        self._joint, self._pattern, self._owners = joint, pattern, owners
        count = len(owners)
        self._sum = sparse.csr_array(
            (np.ones(count), (owners, np.arange(count))), (len(pattern.members), count)
        )

    @classmethod
    def probed(
        cls, joint: Joint, pattern: BlockArrow, hyper: Array, point: Array, step: Array
    ) -> Self | None:
        """None if any element depends on several groups. Probes spell out their binary numbers."""
        if len(pattern.border):
            return None
        bits = halves(len(pattern.members))
        moved = pattern.scatter(np.vstack([bits, ~bits]).T[:, None, :].astype(float)).T
        elements = joint.elements(hyper, np.vstack([point, point + moved * step]))
        ones, zeros = np.split(changed(elements, 1e-14), 2)
        if (ones & zeros).any() or not np.isfinite(elements).all():
            return None
        return cls(joint, pattern, (ones << np.arange(len(bits))[:, None]).sum(axis=0))

    def batches(self, count: int) -> list[slice]:
        """Of points, so few that all their elements fit in memory."""
        return batches_of(count, len(self._owners))

    def log_densities(self, hyper: Array, points: Array) -> Array:
        parts = self.batches(len(points))
        return np.hstack([self._sum @ self._joint.elements(hyper, points[p]).T for p in parts])

    def slope(self, hyper: Array, points: Array, weights: Array) -> Array:
        """The gradient in the hyperparameters of the weighted sum of `log_densities`."""
        slopes = [
            self._joint.slopes(hyper, points[part], weights[:, part][self._owners].T)
            for part in self.batches(len(points))
        ]
        return np.vstack(slopes).sum(axis=0)

    def by_value(self, by_group: Any) -> Any:
        """From a row for each group to a row for each latent value."""
        return self._pattern.scatter(by_group[:, None]).astype(by_group.dtype, copy=False)
