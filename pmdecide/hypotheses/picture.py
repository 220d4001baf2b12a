"""The figure of a Bayes factor: the tested elements before and after the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from pmdecide.batches import MEMORY_ELEMENTS
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Series
from pmdecide.errors import ConvergenceError
from pmdecide.evidence.prior import prior_points
from pmdecide.hypotheses.conditions import Condition
from pmdecide.hypotheses.equalities.equal import Equality
from pmdecide.hypotheses.family import Atom, Fit, pooled, reader
from pmdecide.hypotheses.hypothesis import Hypothesis
from pmdecide.hypotheses.regions.encompassing import states_of
from pmdecide.inference.sampler import DRAWS
from pmdecide.model.audit.audited import Audited
from pmdecide.model.elements import element_names
from pmdecide.model.variables import Labels
from pmdecide.target import Array, Indices

# A figure shows only the middle of a wide prior, and gives no curve to a region that few draws hit.
PLOTTED_PRIOR_DRAWS, FEWEST_PLOTTED = 20_000, 50
# Of a figure's density. They are finer than its smoothing, and no estimate depends on them.
BINS = 300
NAMES = ("H0", "H1")


@dataclass(frozen=True)
class Picture:
    """For each side, draws of the tested elements shaped (draws, elements). An atom has one.

    `priors` has None where they could not be drawn, or would not be shown.
    """

    labels: list[str]
    posteriors: list[Array]
    priors: list[Array | None]

    def chart(self, prior_null: float, posterior_null: float) -> Chart:
        if len(self.labels) > 1:
            series = [_series(name, x) for name, x in zip(NAMES, self.posteriors, strict=True)]
            title = f"P(H0) goes from {prior_null:.2g} to {posterior_null:.2g}"
            return Intervals(self.labels, series[::-1], "Posterior median and 94% interval", title)
        edges = self._edges()
        curves = [
            *_curves("Posterior", self.posteriors, posterior_null, edges, "filled"),
            *_curves("Prior", self.priors, prior_null, edges, "dashed"),
        ]
        return Curves(curves, self.labels[0], "Density", "Prior and posterior")

    def _edges(self) -> Array:
        """Wide enough for every posterior and atom, and for the prior's middle if it is near."""
        ends = np.concatenate([np.quantile(x, [0.002, 0.995]) for x in self.posteriors])
        margin = np.ptp(ends) or 1.0
        low, high = ends.min() - 0.15 * margin, ends.max() + 0.15 * margin
        for x in self.priors:
            if x is not None:
                first, last = np.quantile(x, [0.1, 0.9])
                low = min(low, max(first, ends.min() - margin))
                high = max(high, min(last, ends.max() + margin))
        return np.linspace(low, high, BINS + 1)


def _series(name: str, draws: Array) -> Series:
    lower, middle, upper = np.quantile(draws, [0.03, 0.5, 0.97], axis=0)
    return Series(f"Under {name}", middle, lower, upper)


def _curves(name: str, samples: Any, null_share: float, edges: Array, style: Any) -> list[Curve]:
    curves, density = [], np.zeros(BINS)
    for draws, share in zip(samples, (null_share, 1 - null_share), strict=True):
        if draws is not None and (len(draws) == 1 or not (draws % 1).any()):
            values, counts = np.unique(draws, return_counts=True)
            shown = (edges[0] <= values) & (values <= edges[-1])
            curves.append(
                Curve(name, values[shown], share * counts[shown] / len(draws), style="mass")
            )
        elif draws is not None:
            density += share * _density(draws.ravel(), edges)
    if density.any():
        curves.insert(0, Curve(name, (edges[1:] + edges[:-1]) / 2, density, style=style))
    return curves


def _density(draws: Array, edges: Array) -> Array:
    """Smoothed only within the range of the draws, so that a bound stays a sharp edge."""
    width = edges[1] - edges[0]
    heights = np.histogram(draws, edges)[0] / (len(draws) * width)
    first, last = np.clip(np.searchsorted(edges, [draws.min(), draws.max()]) - 1, 0, BINS - 1)
    spread = min(np.subtract(*np.quantile(draws, [0.75, 0.25])), BINS * width)
    bandwidth = max(0.8 * spread * len(draws) ** -0.2 / width, 0.5)
    heights[first : last + 1] = gaussian_filter1d(heights[first : last + 1], bandwidth)
    return heights


def picture_of(
    hypotheses: Sequence[Hypothesis], fits: Sequence[Fit], rng: np.random.Generator
) -> Picture:
    """Draws of the tested elements under each hypothesis, before and after the data."""
    full, atoms = hypotheses[0].family.full, [each.member.atom for each in hypotheses]
    conditions = [each.region for each in hypotheses if each.region]
    equality = next((each for each in conditions if isinstance(each, Equality)), None)
    if equality:
        names, labels = list(equality.reads), list(equality.labels)
    else:
        names = list(dict.fromkeys(name for atom in atoms for name in atom))
        names = names or list(dict.fromkeys(name for each in conditions for name in each.reads))
        examples = {n: x[0] for n, x in reader(full, names)(full.start, None, False).items()}
        tested = np.concatenate([_tested(atoms, name, examples[name]) for name in names])
        every = [each for n in names for each in element_names(n, Labels.of(full.model, examples))]
        labels = [str(label) for label in np.array(every)[tested]]

    def elements(own: Hypothesis, count: int, states_at: Callable[[Indices], Array]) -> Array:
        """`states_at` gives some of `count` points of the whole space."""
        if equality and own.region is equality:
            return equality.value[None]
        audited = own.member.audited
        if equality:
            return equality.on(audited).values(audited.from_space(states_at(np.arange(count))))
        states = states_at(np.arange(0, count, 1 + count * len(tested) // MEMORY_ELEMENTS))
        values = audited.space.values_of(names)(states)
        return np.hstack([value.reshape(len(states), -1) for value in values])[:, tested]

    posteriors = [
        elements(own, len(pooled(fit.points)), partial(states_of, fit, rng=rng))
        for own, fit in zip(hypotheses, fits, strict=True)
    ]
    posteriors = [x[:1] if (x == x[0]).all() else x for x in posteriors]
    priors: list[Array | None] = [x if len(x) == 1 else None for x in posteriors]
    if len(labels) == 1 and (drawn := _prior_draws(full, conditions, names, rng)) is not None:
        for i, own in enumerate(hypotheses):
            if atoms[i] or isinstance(region := own.region, Equality):
                continue
            states = full.in_space(drawn, rng, prior=True)
            inside = states[region.holds_states(states)] if region else states
            if len(inside) >= FEWEST_PLOTTED:
                priors[i] = elements(own, len(inside), inside.__getitem__)
    return Picture(labels, posteriors, priors)


def _tested(atoms: Sequence[Atom], name: str, example: Any) -> Any:
    masks = [~np.ma.getmaskarray(atom[name]) for atom in atoms if name in atom]
    return np.any(masks, axis=0).ravel() if masks else np.ones(example.size, bool)


def _prior_draws(
    full: Audited, regions: Sequence[Condition], names: list[str], rng: np.random.Generator
) -> Array | None:
    if full.findings.above(names).intersection(full.findings.improper):
        return None
    most = DRAWS if full.findings.weighted else PLOTTED_PRIOR_DRAWS
    count = min(most, max(400, MEMORY_ELEMENTS // full.space.layout.size))
    needed = set(names).union(*(region.drawn_from_prior for region in regions))
    try:
        return pooled(prior_points(full, rng, count, full.start[0], only=needed))
    except (ConvergenceError, ValueError, NotImplementedError):
        # A prior that can't be drawn from costs the figure a curve, and the answer nothing.
        return None
