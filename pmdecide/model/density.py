"""A model's log density and its gradient, in the sampler's coordinates, for batches of points.

A part that PyTensor can't differentiate gets finite differences. An angle's density repeats along
the whole real line, and so is counted over one period.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.special import log_ndtr

from pmdecide.batches import batches_of
from pmdecide.caching import cached_property
from pmdecide.errors import ModelError
from pmdecide.inference.targets import Wrapper
from pmdecide.model.graph.compiled import MODES
from pmdecide.model.graph.function import check_backend
from pmdecide.model.graph.rewriting import BEFORE_EVALUATION, BEFORE_GRADIENT, gradients, rewritten
from pmdecide.model.space import Space, SpaceFunction
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask, Target, is_scouting

# Rewriting a gradient's graph takes 0.1 to 0.4 s, and saves about a third of the time of the ten or
# so batches of an integral. This is the work of a batch's values at which the two are even. Only a
# Laplace layer asks for batches that are longer than the usual.
WORTH_REWRITING, USUAL_BATCH = 45_000_000, 3000
# About how many batches of a search hold points at which the plain gradient is lost.
_SEARCH_BATCHES = 10
_TRIED_SPREADS = np.repeat([0.0, 0.3, 1.0], [1, 3, 3])[:, None]
# Below this log density, a gradient that overflows is not worth a second graph.
_OVERFLOWING = -1e150
# Of a finite difference, relative to the value. It balances truncation against rounding.
_STEP = 1e-6
Method = Callable[[Any, Array], tuple[Array, Array]]
# In radians: the blur of the window on an angle. Any gives the same integral, and has no wall.
_SOFTNESS = 0.5
_GRID = np.linspace(-np.pi, np.pi, 16, endpoint=False)


class Density:
    """The sum of a model's log density terms, as a `Target`.

    Parameters
    ----------
    space
        The coordinates.
    without
        Names of terms to leave out. A free variable loses its prior and Jacobian and stays a
        coordinate.
    terms
        Tensors to add up in place of the model's own terms.
    """

    def __init__(
        self,
        space: Space,
        *,
        without: Collection[str] = (),
        terms: Sequence[Any] | None = None,
        backend: str | None = None,
    ) -> None:
        check_backend(backend)
        self.space, self._backend = space, backend
        if terms is None:
            terms = [term for name, term in space.log_terms.items() if name not in without]
        total = pt.add(pt.zeros((), "float64"), *(term.sum() for term in terms))
        self._written, (self._total,) = total, rewritten([total], BEFORE_EVALUATION)

    @property
    def blocks(self) -> Indices:
        return self.space.layout.blocks

    @property
    def names(self) -> list[str]:
        return list(self.space.layout.shapes)

    @property
    def work(self) -> int:
        return self._value.work

    def log_density(self, points: Array) -> Array:
        return self._value(points)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        """The gradient in a discrete variable is zero."""
        # A long batch of probes comes only once, so it does not repay a graph.
        batch = USUAL_BATCH if is_scouting.get() else max(len(points), USUAL_BATCH)
        plain = self._plain_gradient if self.work * batch <= WORTH_REWRITING else None
        value, gradient = (plain or self._stable_gradient)(points)
        if plain and (is_lost := _is_lost(value, gradient)).any():
            gradient = gradient.copy()
            gradient[is_lost] = self._recovered(points[is_lost])
        return value, gradient

    def _recovered(self, points: Array) -> Array:
        """Gradients that the plain graph lost. A search's few wild points get no graph built."""
        if is_scouting.get() and points.size * self.work <= WORTH_REWRITING / _SEARCH_BATCHES:
            return _by_differences(self, points)[1]
        return self._stable_gradient(points)[1]

    @cached_property
    def _value(self) -> SpaceFunction:
        return self.space.function([self._total], self._backend, rewrite=False)

    @cached_property
    def _plain_gradient(self) -> SpaceFunction | None:
        """As PyTensor derives it, for a graph so small that rewriting would not repay itself.

        Without the stabilising rewrites it may be NaN, and is of use only if that is rare.
        """
        if self._backend in MODES or self.space.discrete_names:
            return None
        noise = fixed_stream().standard_normal((len(_TRIED_SPREADS), self.space.layout.size))
        try:
            function = self.space.function(self._with_gradient(self._total), rewrite=False)
            is_stable = not _is_lost(*function(self.space.start + _TRIED_SPREADS * noise)).any()
        except (NotImplementedError, ModelError):
            # Some of PyTensor's gradients can be evaluated only once they are rewritten.
            return None
        return function if is_stable else None

    @cached_property
    def _stable_gradient(self) -> SpaceFunction:
        (total,) = rewritten([self._written], BEFORE_GRADIENT)
        return self.space.function(self._with_gradient(total), self._backend)

    def _with_gradient(self, total: Any) -> list[Any]:
        inputs = self.space.inputs
        discrete = self.space.discrete_names
        smooth = [name for name in inputs if name not in discrete]
        slopes = gradients(total, [inputs[name] for name in smooth])
        by_name = dict(zip(smooth, slopes, strict=True))
        parts = [by_name.get(name, pt.zeros(x.type.shape)).ravel() for name, x in inputs.items()]
        return [total, pt.concatenate(parts)]


def _is_lost(value: Array, gradient: Array) -> Mask:
    return np.isfinite(value) & (value > _OVERFLOWING) & ~np.isfinite(gradient).all(axis=1)


def or_by_differences(exact: Method) -> Method:
    """Gradients only shape proposals and moves, so an error in them biases no estimate."""

    @wraps(exact)
    def value_and_gradient(target: Any, points: Array) -> tuple[Array, Array]:
        if not vars(target).get("_lacks_gradient"):
            try:
                value, gradient = exact(target, points)
            except (NotImplementedError, ModelError):
                # If the fault is the density's own, the differences meet it again.
                target._lacks_gradient = True
            else:
                # PyTensor differentiates the body of a loop as written, which may give only NaN.
                is_possible = np.isfinite(value)
                if not is_possible.any() or not np.isnan(gradient.sum(axis=1)[is_possible]).all():
                    return value, gradient
        return _by_differences(target, points)

    return value_and_gradient


def _by_differences(target: Target, points: Array) -> tuple[Array, Array]:
    (count, size), value = points.shape, target.log_density(points)
    steps, gradient = (points + _STEP * (0.1 + np.abs(points))) - points, np.empty(points.shape)
    for part in batches_of(size, count * size):
        axes = np.arange(size)[part, None] == np.arange(size)
        moved = target.log_density((points + steps * axes[:, None]).reshape(-1, size))
        with np.errstate(invalid="ignore"):
            gradient[:, part] = (moved.reshape(-1, count) - value).T / steps[:, part]
    return value, np.nan_to_num(gradient, posinf=0.0, neginf=0.0)


class AnyDensity(Density):
    """A `Density` that may hold a black box, such as a likelihood written in NumPy."""

    value_and_gradient = or_by_differences(Density.value_and_gradient)  # type: ignore[assignment]


@dataclass(frozen=True)
class OnePeriod(Wrapper):
    """A periodic target times a smooth window, whose shifts by whole periods add up to 1.

    The integral is then that over one period, and the density has no walls.
    """

    columns: Indices
    centre: Array

    @classmethod
    def about_peak(cls, periodic: Target, columns: Indices, start: Array) -> "OnePeriod":
        """Centre each angle where the density is highest along it."""
        centre = np.empty(len(columns))
        for i, column in enumerate(columns):
            points = np.tile(start, (len(_GRID), 1))
            points[:, column] = _GRID
            height = np.nan_to_num(periodic.log_density(points), nan=-np.inf)
            centre[i] = _GRID[np.argmax(height - 1e-6 * _GRID**2)]
        return cls(periodic, columns, centre)

    @classmethod
    def about(cls, periodic: Target, columns: Indices, points: Array) -> "OnePeriod":
        """Centre each angle on the circular mean of the points."""
        angles = points[..., columns].reshape(-1, len(columns))
        return cls(periodic, columns, np.angle(np.exp(1j * angles).mean(axis=0)))

    def lift(self, points: Array) -> Array:
        """Shift draws of angles by whole periods, so that they are draws of this target."""
        angles = points[..., self.columns]
        blurred = angles + _SOFTNESS * fixed_stream().standard_normal(angles.shape)
        lifted = points.copy()
        lifted[..., self.columns] -= 2 * np.pi * np.round((blurred - self.centre) / (2 * np.pi))
        return lifted

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(points) + self._window(points)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.whole.value_and_gradient(points)
        log_window, slope = self._window(points)
        gradient = gradient.copy()
        gradient[:, self.columns] += slope
        return value + log_window, gradient

    def _window(self, points: Array) -> tuple[Array, Array]:
        """The chance that an angle, blurred by normal noise, is within half a turn of centre."""
        offset = points[:, self.columns] - self.centre
        ends = (np.array([np.pi, -np.pi])[:, None, None] - np.abs(offset)) / _SOFTNESS
        with np.errstate(all="ignore"):
            near, far = log_ndtr(ends)
            log_window = near + np.log1p(-np.exp(far - near))
            near, far = np.exp(-(ends**2) / 2 - log_window) / (_SOFTNESS * np.sqrt(2 * np.pi))
        return log_window.sum(axis=1), np.sign(offset) * (far - near)
