"""Count the draws in regions, and integrate a region that holds too few."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.hypotheses.flat_walls import flat_walled_integral
from pmdecide.hypotheses.reach import find_points
from pmdecide.hypotheses.regions import Region
from pmdecide.hypotheses.sides import Settings
from pmdecide.hypotheses.truncated import truncated_integral
from pmdecide.inference.integral import Integral
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.inference.targets import Pinned
from pmdecide.model.audited import Audited
from pmdecide.numerics.means import mean_error
from pmdecide.numerics.target import Array

KEPT_DRAWS = 4000
FEWEST_HITS = 100
MAX_DISAGREEMENT = 5.0

Regions = Sequence[Region | None]
"""None stands for the whole space."""


@dataclass(frozen=True)
class Shares:
    """The log share of each region, the error of their difference, and draws inside each."""

    log_values: list[float]
    mcse: float
    points: list[Array]
    integrated: list[bool]


class Tally:
    """The draws that fell in each region, counted for each of many chains."""

    def __init__(
        self, regions: Regions, rng: np.random.Generator, relabelled: set[str], *, prior: bool
    ) -> None:
        # A point of the integrated density fixes neither discrete variables nor mixture labels.
        self._only_counts = np.array(
            [bool(r and (r.is_random or relabelled & r.sources)) for r in regions]
        )
        self._regions, self._rng, self._prior = regions, rng, prior
        self._kept: list[list[Array]] = [[] for _ in regions]
        self._hits, self._batches = np.zeros((len(regions), 1)), 0

    def count(
        self,
        batches: Iterator[tuple[Array, int]],
        wanted: float,
        needed: float,
        cheap: float,
        most: float,
        rare: float,
    ) -> None:
        """Until the error is `wanted`, or `needed` once the work is no longer `cheap`."""
        spent = 0
        for points, evaluations in batches:
            self._add(points)
            spent += evaluations
            self.counted = (self._shares >= rare) | self._only_counts
            error = self._error()
            has_draws = self._prior or (self._hits.sum(axis=1) >= KEPT_DRAWS)[self.counted].all()
            if spent >= most or (has_draws and error <= (wanted if spent < cheap else needed)):
                return

    def _add(self, points: Array) -> None:
        if not self._batches:
            self.first = points[:KEPT_DRAWS]
        verdicts: dict[int, Array] = {}
        inside = np.ones((len(self._regions), len(points)), bool)
        for row, region, kept in zip(inside, self._regions, self._kept, strict=True):
            if region is not None:
                # A region and its complement must see the same discrete draws.
                key = id(region.function)
                if key not in verdicts:
                    plain = replace(region, is_complement=False)
                    verdicts[key] = plain.holds(points, self._rng, prior=self._prior)
                row[:] = verdicts[key] != region.is_complement
            if sum(map(len, kept)) < KEPT_DRAWS:
                kept.append(points[row])
        self._hits, self._batches = self._hits + inside, self._batches + 1

    @property
    def _shares(self) -> Array:
        return self._hits.mean(axis=1) / self._batches

    def _error(self, chosen: Any = None) -> float:
        """Of the difference of the log shares, from the regions that are counted."""
        chosen = self.counted if chosen is None else chosen
        if (self._hits.sum(axis=1)[chosen] < FEWEST_HITS).any():
            return np.inf
        signs = np.array([1.0, -1.0])[: len(chosen)][chosen]
        influence = signs @ (self._hits[chosen] / self._hits[chosen].mean(axis=1, keepdims=True))
        # Neighbouring chains started from neighbouring draws.
        return float(mean_error(influence[None, :]))

    def finish(
        self,
        target: Pinned,
        typical: Array,
        log_total: Callable[[], tuple[float, float]],
        settings: Settings,
        share_of_error: float,
    ) -> Shares:
        with np.errstate(divide="ignore"):
            values = np.log(self._shares)
        points, errors = [_as_chains(np.vstack(kept)) for kept in self._kept], []
        for i, region in enumerate(self._regions):
            alone = self._error(np.arange(len(values)) == i)
            if region is None or (self.counted[i] and np.isfinite(alone)):
                continue
            self.counted[i] = False
            found = self._integrate(i, region, target, typical, settings, share_of_error)
            total, total_error = log_total()
            value, error = found.log_value - total, np.hypot(found.mcse, total_error)
            if abs(value - values[i]) > MAX_DISAGREEMENT * np.hypot(error, alone):
                raise ConvergenceError(
                    f"Counting draws gives {region.name} a {self._kind} probability of "
                    f"{np.exp(values[i]):.3g}, but integrating gives {np.exp(value):.3g}. If it "
                    "has separate parts, test each of them as a region of its own."
                )
            values[i], points[i] = min(value, 0.0), target.filled(found.points)
            errors.append(error)
        mcse = float(np.hypot(self._error(), np.linalg.norm(errors)))
        return Shares(values.tolist(), mcse, points, (~self.counted).tolist())

    @property
    def _kind(self) -> str:
        return "prior" if self._prior else "posterior"

    def _integrate(
        self,
        i: int,
        region: Region,
        target: Pinned,
        typical: Array,
        settings: Settings,
        share_of_error: float,
    ) -> Integral:
        if self._only_counts[i]:
            raise ConvergenceError(
                f"Fewer than {FEWEST_HITS} {self._kind} draws fell in {region.name}, and one that "
                "involves a discrete variable or a mixture's labels can only be counted. Raise "
                "max_evaluations, or test a single value as an atom: {'name': value}."
            )

        def inside(points: Array) -> Array:
            return region.holds(target.filled(points))

        columns = np.flatnonzero(np.isin(target.free, region.audited.columns(region.sources)))
        kept = np.vstack(self._kept[i])[:, target.free]
        kept = kept[np.isfinite(target.log_density(kept))] if len(kept) else kept
        draws, rng = typical[:KEPT_DRAWS, target.free], self._rng
        start, walls = find_points(target, inside, draws, columns, rng, kept)
        if not len(start) or _is_rounding(region.audited, target.filled(start)):
            raise ModelError(
                f"No point of {region.name} was found where the {self._kind} has any density, so "
                "it is empty, or has probability zero. Check its bounds against the support of "
                "the prior. To test an exact value, pass it as an atom: {'name': value}."
            )
        limits = settings.limits
        limits["target_mcse"] = share_of_error * settings.target_mcse
        try:
            return flat_walled_integral(
                target, inside, start, walls, draws, rng, **limits
            ) or truncated_integral(target, inside, start, walls, rng, **limits)
        except ConvergenceError as error:
            raise ConvergenceError(
                f"The {self._kind} probability of {region.name} could not be estimated. {error}"
            ) from None


def _is_rounding(audited: Audited, points: Array) -> bool:
    """``tau == 0`` holds only where a positive number has been rounded to the edge."""
    return not np.isfinite(audited.unconstrain(audited.constrain(points))).all(axis=1).any()


def _as_chains(points: Array) -> Array:
    length = min(len(points), KEPT_DRAWS) // CHAINS_RETURNED
    return points[: CHAINS_RETURNED * length].reshape(CHAINS_RETURNED, length, points.shape[1])
