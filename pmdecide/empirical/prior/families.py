"""The families of priors, and the search for the member of greatest marginal likelihood.

A spike and one slab are those of Johnstone and Silverman, and the slab's scale is profiled. The
mixtures are those of adaptive shrinkage (Stephens 2017) and of Kiefer and Wolfowitz. Their grids
are not fixed, as they are in ashr: they are halved beside each component that takes weight.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.empirical.prior.components import Component, Integrals, Kind, Likelihoods, Mixture
from pmdecide.optimize.lines import least_of_smooth
from pmdecide.stats.mixture_weights import mixture_weights
from pmdecide.target import Array

KINDS: dict[str, Kind] = {
    "point_normal": "normal",
    "point_laplace": "laplace",
    "scale_mixture": "normal",
    "unimodal": "uniform",
    "nonparametric": "point",
}

# The first grid is ashr's: scales a root of 2 apart, down to a tenth of the least standard error.
GRID_RATIO, NARROWEST, MAX_SCALES = np.sqrt(2), 0.1, 64
# On a range with two ends the best slab may be flat, as one is that is this much wider.
FLAT = 64
# A grid is halved until two rounds in a row gain less than this, or than this for each element.
SETTLED, SETTLED_EACH, MAX_ROUNDS = 0.002, 1e-5, 16
# Components count as one within this share of their scale, or of the noise if they are points.
NEIGHBOURS = 0.15
# A component that accounts for this many elements is what the solver left of a weight of 0.
NO_ELEMENTS = 1e-3
# The nonparametric grid starts with up to this many points, and this many likelihoods in all.
MAX_ATOMS, MAX_TABLE, FEWEST_ATOMS = 1500, 6e7, 40
# The log of a likelihood beside its row's highest is cut here, so that its square is a float.
LOG_RANGE = 150.0
# A slab is integrated again if the coarser rule misses a marginal likelihood by this share.
PRECISE = 1e-3

# ashr's default: as if 9 more effects were known to be null.
CAUTIOUS_WEIGHT = 10.0
# A share of the effects that is too small to matter to a false discovery rate.
MINOR_SHARE = 0.05
# If 9 effects move the spike by this much, the data are too few for the maximum to be trusted.
MAJOR_SHARE = 0.2
# A mode other than 0 is taken if it is higher by this: a likelihood ratio test at about 1%.
MODE_EVIDENCE = 3.0


@dataclass(frozen=True)
class Found:
    """A prior, its log likelihood with any penalty, and what the last refinement gained."""

    prior: Mixture
    value: float
    last_gain: float = 0.0


class Search(ABC):
    """For the best member of one family about one mode. A member's first component is the spike."""

    def __init__(self, kind: Kind, likelihoods: Likelihoods, mode: float) -> None:
        self.kind, self.likelihoods, self.mode = kind, likelihoods, mode
        self.scales = _scales(likelihoods, mode)

    @cached_property
    def integrals(self) -> Integrals:
        return self.likelihoods.integrals(self.mode, self.scales[0], self.scales[-1])

    @abstractmethod
    def maximise(self, null_weight: float = 1.0, *, roughly: bool = False) -> Found:
        """`null_weight` is the spike's parameter in a Dirichlet penalty, so 1 is no penalty."""

    def component(self, position: float) -> Component:
        """`position` is a scale, or the signed length of a uniform. At 0 it is the spike."""
        lower, upper = self.likelihoods.lower, self.likelihoods.upper
        if self.kind == "point" or not position:
            return Component.point(float(np.clip(self.mode + position, lower, upper)))
        if self.kind == "uniform":
            lower, upper = np.sort([self.mode, self.mode + position]).clip(lower, upper)
        return Component(self.kind, self.mode, abs(position), lower, upper)

    def log_likelihood(self, position: float) -> Array:
        component = self.component(position)
        if component.kind == "point":
            return self.likelihoods.at(component.location)
        first, *others = map(self.integrals.log_mass, component.pieces)
        return np.logaddexp(first, others[0]) if others else first

    def _found(self, positions: Array, weights: Array, value: float, gain: float = 0.0) -> Found:
        used = np.flatnonzero(weights)
        used = used[np.argsort(positions[used])]
        prior = Mixture(self.mode, tuple(map(self.component, positions[used])), weights[used])
        return Found(prior, value, gain)


class SlabSearch(Search):
    """A scan of the slab's scale by octaves, and then Brent's method about the best."""

    def maximise(self, null_weight: float = 1.0, *, roughly: bool = False) -> Found:
        scales = self.scales[::-2][::-1]
        found = self._profile(np.log(scales), null_weight)
        if not roughly and (slab := found.prior.components[-1]).kind != "point":
            log_marginal = np.logaddexp(
                np.log(found.prior.spike) + self.log_likelihood(0),
                np.log(found.prior.weights[-1]) + self.log_likelihood(slab.scale),
            )
            if self.integrals.error(found.prior, log_marginal) > PRECISE:
                # A slab's light tails can pull a posterior far from where its likelihood peaks.
                self.integrals = self.likelihoods.integrals(
                    self.mode, self.scales[0], self.scales[-1], slab
                )
                return self._profile(np.log(slab.scale * GRID_RATIO ** np.r_[-1:2]), null_weight)
        return found

    def _profile(self, log_scales: Array, null_weight: float) -> Found:
        spike, counts = self.log_likelihood(0), self.likelihoods.counts
        tried: list[Found] = []

        def loss(log_scale: float) -> float:
            slab = self.log_likelihood(np.exp(log_scale))
            top = np.maximum(spike, slab)
            if not np.isfinite(top).all():
                return np.finfo(float).max ** 0.25
            share = np.clip(tried[-1].prior.spike, 0.01, 0.99) if tried else 0.5
            rows, start = [_scaled(spike, top), _scaled(slab, top)], np.array([share, 1 - share])
            weights, value = mixture_weights(rows, counts, start, null_weight - 1)
            tried.append(
                self._found(np.r_[0, np.exp(log_scale)], weights, float(value + counts @ top))
            )
            return -tried[-1].value

        # The standard error of the log scale is at least 1 / sqrt(2 n).
        least_of_smooth(loss, log_scales, min(0.01 / np.sqrt(counts.sum()), 1e-4))
        return max(tried, key=lambda found: found.value)


class GridSearch(Search):
    """Column generation: the weights of a grid of components, which is refined where they fall."""

    def __init__(self, kind: Kind, likelihoods: Likelihoods, mode: float) -> None:
        super().__init__(kind, likelihoods, mode)
        positions = _atoms(likelihoods) - mode if kind == "point" else self.scales
        if kind == "uniform":
            positions = np.r_[-positions, positions]
            positions = np.unique(
                positions.clip(likelihoods.lower - mode, likelihoods.upper - mode)
            )
        self._first = self._positions = np.r_[0.0, positions[positions != 0]]
        self._rows = [self.log_likelihood(position) for position in self._positions]
        self._top = np.full(len(likelihoods.counts), -np.inf)
        for row in self._rows:
            np.maximum(self._top, row, out=self._top)
        # Data that no component allows are refused once the prior is known.
        self._top[np.isneginf(self._top)] = 0.0
        for row in self._rows:
            row[:] = _scaled(row, self._top)
        self._weights = np.full(len(self._rows), 1 / len(self._rows))

    def maximise(self, null_weight: float = 1.0, *, roughly: bool = False) -> Found:
        counts, values = self.likelihoods.counts, [-np.inf, -np.inf]
        for _ in range(MAX_ROUNDS):
            self._weights, value = mixture_weights(
                self._rows, counts, self._weights, null_weight - 1
            )
            values.append(value)
            if roughly or value - values[-3] < settled(counts.sum()):
                break
            self._refine()
        gain, positions, weights = values[-1] - values[-2], self._positions, self._weights
        if not roughly and (merged := self._merged(null_weight))[2] > value - SETTLED / 10:
            positions, weights, value = merged
        kept = np.where(weights > NO_ELEMENTS / counts.sum(), weights, 0.0)
        return self._found(positions, kept / kept.sum(), float(value + counts @ self._top), gain)

    def _merged(self, null_weight: float) -> tuple[Array, Array, float]:
        """A component that lies between two of the grid is split between them. This joins them."""
        used = 1 + np.flatnonzero(self._weights[1:])
        used = used[np.argsort(self._positions[used])]
        positions, weights = self._positions[used], self._weights[used]
        unit = np.nanmedian(self.likelihoods.width) if self.kind == "point" else np.abs(positions)
        groups = np.cumsum(np.diff(positions, prepend=-np.inf) > NEIGHBOURS * unit)
        joined = np.bincount(groups, weights, 1).astype(float)
        positions = np.r_[0.0, np.bincount(groups, weights * positions, 1)[1:] / joined[1:]]
        joined[0] = self._weights[0]
        rows = [self._rows[0], *(_scaled(self.log_likelihood(p), self._top) for p in positions[1:])]
        return positions, *mixture_weights(rows, self.likelihoods.counts, joined, null_weight - 1)

    def _refine(self) -> None:
        """Halve the gaps beside the components in use, and drop the earlier halves that are not."""
        order = np.argsort(self._positions)
        is_used, ordered = self._weights[order] > 0, self._positions[order]
        gaps = np.flatnonzero(is_used[1:] | is_used[:-1])
        new = (ordered[gaps] + ordered[gaps + 1]) / 2
        if self.kind != "point":  # Scales below the grid's least are the spike by another name.
            new = new[np.abs(new) > self.scales[0]]
        is_kept = np.isin(self._positions, np.r_[self._first, ordered[gaps], ordered[gaps + 1]])
        self._rows = [row for row, keep in zip(self._rows, is_kept, strict=True) if keep]
        self._rows += [_scaled(self.log_likelihood(position), self._top) for position in new]
        self._positions = np.r_[self._positions[is_kept], new]
        # Too little to be kept, but enough for EM to raise at once where an outlier needs it.
        self._weights = np.r_[
            self._weights[is_kept], np.full(len(new), 1e-9 / self.likelihoods.counts.sum())
        ]


def settled(size: float) -> float:
    """The gain in the log likelihood below which a grid is fine enough."""
    return max(SETTLED, SETTLED_EACH * size)


def _scaled(logs: Array, top: Array) -> Array:
    return np.exp((logs - top).clip(-LOG_RANGE, LOG_RANGE))


def _scales(likelihoods: Likelihoods, mode: float) -> Array:
    """Ascending, up to twice the largest effect that the data suggest."""
    narrowest = NARROWEST * np.nanmin(likelihoods.width)
    excess = np.nanmax((likelihoods.peak - mode) ** 2 - likelihoods.width**2)
    widest = max(2 * np.sqrt(max(excess, 0)), 8 * narrowest)
    steps = np.ceil(np.log(widest / narrowest) / np.log(GRID_RATIO))
    scales = widest * GRID_RATIO ** np.linspace(-steps, 0, min(int(steps), MAX_SCALES) + 1)
    if np.isfinite(likelihoods.upper - likelihoods.lower):
        return np.r_[scales, widest * 2 ** np.arange(1, np.log2(FLAT) + 1)]
    return scales


def _atoms(likelihoods: Likelihoods) -> Array:
    """Points about each peak, on a lattice as fine as that likelihood is narrow."""
    known = ~np.isnan(likelihoods.width)
    centre, width, peak = (
        x[known] for x in (likelihoods.centre, likelihoods.width, likelihoods.peak)
    )
    most = np.clip(MAX_TABLE // len(known), FEWEST_ATOMS, MAX_ATOMS)
    spacing = 2 ** np.floor(np.log2(width / 2))
    while True:
        places = np.round(centre / spacing)
        atoms = np.unique(np.concatenate([np.unique((places + k) * spacing) for k in range(-2, 3)]))
        if len(atoms) <= most:
            return np.unique(np.r_[atoms.clip(peak.min(), peak.max()), peak.min(), peak.max()])
        spacing = np.maximum(spacing, 2 * spacing.min())


def search_of(family: str, likelihoods: Likelihoods, mode: float) -> Search:
    kind = SlabSearch if family.startswith("point_") else GridSearch
    return kind(KINDS[family], likelihoods, mode)


def best_mode(family: str, likelihoods: Likelihoods, *, prefer_zero: bool) -> float:
    """By a scan of the estimates' deciles, and Brent's method between the best one's neighbours."""
    values: dict[float, float] = {}

    def loss(mode: float) -> float:
        values[mode] = search_of(family, likelihoods, mode).maximise(roughly=True).value
        return -values[mode]

    centres = likelihoods.centre[likelihoods.rows]
    modes = np.unique(np.r_[np.nanquantile(centres, np.r_[0:1:11j]), np.nanmean(centres)])
    # A tenth of the standard error that the mode would have if every effect were null.
    tolerance = 0.1 / np.sqrt(np.nansum(likelihoods.counts / likelihoods.width**2))
    least_of_smooth(loss, modes, tolerance)
    mode = max(values, key=values.__getitem__)
    return 0.0 if prefer_zero and -loss(0.0) > values[mode] - MODE_EVIDENCE else float(mode)


def with_caution(search: Search, best: Found) -> Found:
    """The best prior, unless it may have passed null effects off as real ones.

    The likelihood can hardly tell a spike from a component that lies within the noise of it, nor,
    with few elements, from a wider one. The maximum often takes the latter. No effect would then
    be null, and all would be discoveries.
    """
    prior, likelihoods = best.prior, search.likelihoods
    noise = np.nanmedian(likelihoods.width[likelihoods.rows])
    distances = [
        abs(c.location - prior.mode) + c.scale / (np.sqrt(3) if c.kind == "uniform" else 1)
        for c in prior.components
    ]
    has_near_spike = prior.weights @ [0 < distance < noise for distance in distances] > MINOR_SHARE
    needed = prior.spike + (MINOR_SHARE if has_near_spike else MAJOR_SHARE)
    if needed >= 1:
        return best
    cautious = search.maximise(CAUTIOUS_WEIGHT, roughly=True)
    return replace(cautious, last_gain=best.last_gain) if cautious.prior.spike > needed else best
