"""Reduce a study's raw observations to statistics that keep what they say about the draws.

The likelihood function is minimal sufficient, so it is used where it is known. Otherwise quantiles
and Neyman's smooth scores stand for the empirical distribution, which is sufficient for independent
observations of any family. Patterns and cross moments cover those that differ or come in pairs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pmdecide.numerics.splines import Ranks, leading_components
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

LIKELIHOOD, RAW = "likelihood", "values as they are"

ON_TRIAL = ("quantiles", "slopes", "autocorrelation", "histogram", RAW)
"""Few studies need these, so they are kept only where they explain more."""

FEW_INPUTS = 48
"""A regression on this many is quick and precise, so they need not show their worth first."""

FEWEST_OBSERVATIONS = 5
"""A shorter axis that does not grow with the study is not taken for observations."""

SCORE_DEGREE = 6
MOST_PATTERNS = 8
MOST_PAIRED = 12
MOST_LAGS = 2
BINS = 25
MOST_WHITENED = 300
PILOT_ROWS = 4000

Statistics = Iterator[tuple[str, Array]]
"""Groups of statistics by name, each shaped (rows, ...), with the most useful first."""


@dataclass(frozen=True)
class Summary:
    """Columns to regress on, with a row for each simulated study.

    Attributes
    ----------
    names
        The kinds of statistic among them.
    missed
        What the statistics for which there was no room would explain, as a share of the whole.
    """

    columns: Array
    names: tuple[str, ...]
    missed: float


def summarise(
    parts: Sequence[Array],
    growing: Sequence[tuple[int, ...]],
    sufficient: Array | None,
    regrets: Array,
    room: int,
) -> Summary:
    """Keep the first few groups of statistics, and any other that explains more of the regrets.

    `growing` has the axes of each part that grow with the study, and `sufficient` any statistics
    of the likelihood. `regrets` belong to the first rows. At most `room` columns are kept.
    """
    fixed = [part for part, axes in zip(parts, growing, strict=True) if not axes]
    observed = [
        _by_series(part, axes or (1 + int(np.argmax(part.shape[1:])),))
        for part, axes in zip(parts, growing, strict=True)
        if part.size and (axes or max(part.shape[1:], default=0) >= FEWEST_OBSERVATIONS)
    ]
    kept, names, missed = np.empty((len(parts[0]), 0)), [], 0.0
    if sufficient is not None:
        kept, names = sufficient, [LIKELIHOOD]
    elif fixed and (sum(part[0].size for part in fixed) <= room or not observed):
        kept, names = side_by_side(fixed), [RAW]
    free = 0 if sufficient is not None else max(FEW_INPUTS, 3 * sum(x.shape[1] for x in observed))
    targets = leading_components(regrets - regrets.mean(axis=0))
    for name, columns in _candidates(observed, parts):
        columns = columns[:, np.ptp(columns, axis=0) > 0]
        count = kept.shape[1] + columns.shape[1]
        is_free = name not in ON_TRIAL and count <= min(free, room)
        if not columns.size or not (is_free or (share := _gain(targets, kept, columns))):
            continue
        if count > room:
            missed = max(missed, share)
        else:
            kept, names = np.hstack([kept, columns]), [*names, name]
    return Summary(kept, tuple(dict.fromkeys(names)), missed)


def likelihood_statistics(log_likelihood: Array, anchors: Array) -> Array:
    """From each study's log likelihood at a few draws, whose parameters are `anchors`.

    Its principal components are the sufficient statistics of an exponential family, and
    approach them in any other. Posterior means add what bounds or several modes hide from those.
    """
    possible = np.isfinite(log_likelihood)
    least = np.where(possible, log_likelihood, np.inf).min(axis=1, keepdims=True)
    curves = np.where(possible, log_likelihood, np.where(np.isfinite(least), least, 0.0))
    means = special.softmax(np.where(possible, curves, curves - 50), axis=1) @ anchors
    curves = _standardised(curves - curves.mean(axis=1, keepdims=True))
    variances, axes = np.linalg.eigh(curves.T @ curves)
    leading = np.flatnonzero(variances > 1e-7 * variances[-1])[::-1][: 2 * anchors.shape[1] + 3]
    return np.hstack([means, curves @ axes[:, leading]])


def _by_series(values: Array, axes: tuple[int, ...]) -> Array:
    """Shaped (rows, series, observations), where the observations lay along `axes`."""
    count = int(np.prod([values.shape[axis] for axis in axes]))
    return np.moveaxis(values, axes, range(-len(axes), 0)).reshape(len(values), -1, count)


def side_by_side(arrays: Sequence[Array]) -> Array:
    return np.hstack([array.reshape(len(array), array[0].size) for array in arrays])


def _standardised(columns: Array) -> Array:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0).clip(min=1e-300)


def _candidates(observed: Sequence[Array], parts: Sequence[Array]) -> Statistics:
    series = [_Series.of(values[:, i]) for values in observed for i in range(values.shape[1])]
    groups: dict[str, list[Array]] = {name: [] for name in _ORDER}
    for name, columns in (pair for one in series for pair in one.statistics()):
        groups[name].append(columns)
    for count in {one.values.shape[1] for one in series} - {1}:
        alike = [one for one in series if one.values.shape[1] == count]
        for name, columns in _cross_moments(alike) if 1 < len(alike) <= MOST_PAIRED else ():
            groups[name].append(columns)
    groups[RAW] += parts
    yield from ((name, side_by_side(found)) for name, found in groups.items() if found)


_ORDER = (
    "mean",
    "spread",
    "median",
    "patterns",
    "covariances",
    "mean log",
    "rank scores",
    "extremes",
    "patterns of ranks",
    "joint ranks",
    *ON_TRIAL,
)


@dataclass(frozen=True)
class _Series:
    """Observations of one kind, shaped (rows, observations), and their ranks from -1 to 1."""

    values: Array
    ranks: Array
    levels: int

    @classmethod
    def of(cls, values: Array) -> "_Series":
        pilot = values[: PILOT_ROWS if values.shape[1] < 200 else PILOT_ROWS // 4]
        aligned, levels = values, len(np.unique(pilot[:, :50]))
        deciles = np.quantile(pilot, np.linspace(0.1, 0.9, 9), axis=0)
        centre, spread = deciles.mean(axis=0), deciles.std(axis=0)
        # Ranks compare observations, so those with offsets or scales of their own are aligned.
        if levels > 2 and spread.all() and max(centre.std(), spread.std()) > 0.2 * spread.mean():
            aligned = (values - centre) / spread
        ranks = Ranks.of(aligned[:PILOT_ROWS, :: -(-values.shape[1] // 50)])(aligned)
        return cls(values, (2 * ranks - 1).astype(np.float32), levels)

    def scores(self, degree: int) -> Iterator[Array]:
        """Legendre polynomials of the ranks. Between them they fit any family's score function."""
        before, now = np.ones_like(self.ranks), self.ranks
        for k in range(1, min(degree, self.levels - 1) + 1):
            yield now
            before, now = now, ((2 * k + 1) * self.ranks * now - k * before) / (k + 1)

    def statistics(self) -> Statistics:
        values, count = self.values, self.values.shape[1]
        yield "mean", values.mean(axis=1)
        if count == 1:
            return
        if (patterns := _patterns(self.ranks)).size:
            yield "patterns", values @ patterns
        for lag in range(1, min(count, MOST_LAGS + 1)):
            products = self.ranks[:, lag:] * self.ranks[:, :-lag]
            yield "autocorrelation", products.mean(axis=1)
        if self.levels <= 2:
            return
        yield "spread", values.std(axis=1)
        if (values > 0).all():
            yield "mean log", np.log(values).mean(axis=1)
        yield "extremes", np.column_stack([values.min(axis=1), values.max(axis=1)])
        ordered = np.sort(self.ranks, axis=1)
        middle, *others = dict.fromkeys(
            int(count * q) for q in (0.5, 0.1, 0.25, 0.4, 0.6, 0.75, 0.9)
        )
        yield "median", ordered[:, middle] + ordered[:, count - 1 - middle]
        yield "quantiles", ordered[:, others]
        yield "histogram", _histogram(self.ranks)
        for score in self.scores(SCORE_DEGREE):
            yield "rank scores", score.mean(axis=1)
            if patterns.size:
                yield "patterns of ranks", score @ patterns


def _histogram(ranks: Array) -> Array:
    """With each observation shared between its two nearest bins, for features that are narrow."""
    place = (ranks + 1) * ((BINS - 1) / 2)
    below = place.astype(int)
    share, cells = (place - below).ravel(), (below + BINS * np.arange(len(ranks))[:, None]).ravel()
    size = BINS * len(ranks)
    return (np.bincount(cells, 1 - share, size) + np.bincount(cells + 1, share, size)).reshape(
        -1, BINS
    )


def _patterns(ranks: Array) -> Array:
    """Contrasts among the observations that vary more than noise, such as a slope."""
    rows = ranks - ranks.mean(axis=1, keepdims=True)
    spread = rows.std(axis=0).clip(min=1e-30)
    rows, count = (rows - rows.mean(axis=0)) / spread, rows.shape[1]
    axes = fixed_stream().standard_normal((count, min(MOST_PATTERNS, count)), np.float32)
    for _ in range(4):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    scores = rows @ axes
    variances, turn = np.linalg.eigh(scores.T @ scores / len(rows))
    # The edge of Marchenko and Pastur's law, with a margin.
    noise = (1 + np.sqrt(count / len(rows))) ** 2 * (1.03 + 1 / (count - 1))
    return axes @ turn[:, variances > noise]


def _cross_moments(series: Sequence[_Series]) -> Statistics:
    """For observations that come together, such as an outcome with its dose or its arm."""
    values = np.stack([x.values - x.values.mean(axis=1, keepdims=True) for x in series], axis=1)
    products, others = values @ values.mT, ~np.eye(len(series), dtype=bool)
    yield "covariances", products[:, np.triu(others)]
    # Each series is regressed on the rest, with a ridge worth one observation.
    typical = np.median(np.diagonal(products, axis1=1, axis2=2), axis=0) / values.shape[2]
    scale = np.sqrt(np.where(typical > 0, typical, 1.0))
    precision = np.linalg.pinv(products / np.outer(scale, scale) + ~others, hermitian=True)
    diagonal = np.diagonal(precision, axis1=1, axis2=2).clip(min=1e-300)
    yield "slopes", (precision / diagonal[..., None])[:, others]
    ranks = np.stack([x.ranks - x.ranks.mean(axis=1, keepdims=True) for x in series], axis=1)
    for one, rest in zip(series, others, strict=True):
        for score in one.scores(SCORE_DEGREE - 1):
            yield "joint ranks", (ranks @ score[..., None])[:, rest]


def _gain(targets: Array, kept: Array, columns: Array) -> float:
    """The share that `columns` add to the variance that is explained, or 0 if it may be chance."""
    rows = len(targets)
    basis = _orthonormal(np.column_stack([np.ones(rows), _tamed(kept[:rows])]))
    explained = basis @ (basis.T @ targets)
    left, new = targets - explained, _tamed(columns[:rows])
    new -= basis @ (basis.T @ new)
    new = new[:, new.std(axis=0) > 1e-3]
    # So many columns are raw observations, whose noise is nearly orthogonal as it is.
    is_many = new.shape[1] > MOST_WHITENED
    new = new / np.linalg.norm(new, axis=0) if is_many else _orthonormal(new)
    chance = (new**2).T @ (left**2).sum(axis=1)
    added = ((new.T @ left) ** 2).sum() - chance.sum()
    if added <= 5 * np.sqrt(2 * (chance**2).sum()):
        return 0.0
    return float(added / (added + (explained**2).sum()))


def _tamed(columns: Array) -> Array:
    """Standardised, after pulling in the outliers that would decide a linear fit alone."""
    pilot = columns[:: -(-len(columns) // 500)]
    return _standardised(columns.clip(pilot.min(axis=0), pilot.max(axis=0)).astype(float))


def _orthonormal(columns: Array) -> Array:
    variances, axes = np.linalg.eigh(columns.T @ columns)
    kept = variances > 1e-9 * variances.max(initial=0)
    return columns @ (axes[:, kept] / np.sqrt(variances[kept]))
