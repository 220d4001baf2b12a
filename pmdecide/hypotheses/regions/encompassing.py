"""Region hypotheses, by the encompassing prior.

The evidence of a region is that of the whole model, times its posterior probability over its prior
probability. Draws are counted where that reaches the precision. Where the usual method would divide
by a count of zero, the region is sampled on its own and integrated: see `truncated`, and
`states` for a region of discrete variables.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.batches import fitting, spaced
from pmdecide.display.content import Check
from pmdecide.draws import SAMPLE_DIMS, Guarded
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.evidence.marginal import Evidence, terrain_of
from pmdecide.evidence.prior import log_prior_mass, prior_points
from pmdecide.hypotheses.conditions import Condition, OfDraws
from pmdecide.hypotheses.display import MAX_LOG
from pmdecide.hypotheses.family import STARTS, Fit, Member, ModelFamily, Neighbour, Settings, pooled
from pmdecide.hypotheses.phrases import phrase_of
from pmdecide.hypotheses.regions.flat_walls import flat_walled_integral
from pmdecide.hypotheses.regions.search import ENOUGH, Inside, find_points
from pmdecide.hypotheses.regions.states import WithinStates
from pmdecide.hypotheses.regions.truncated import truncated_integral
from pmdecide.inference.budget import AIM, GRADIENT_COST, Budget, equal_share, minor_share
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.integral import Integral
from pmdecide.inference.modes import Terrain
from pmdecide.inference.sampler import DRAWS
from pmdecide.inference.strata import Restricted, integral_over_modes, warm_started
from pmdecide.inference.targets import Pinned
from pmdecide.model.audit.audited import Audited
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.stats.mcse import mean_error
from pmdecide.streams import fixed_stream
from pmdecide.target import Advance, Array, Indices, work_of
from pmdecide.wording import listed

# Below these probabilities, integrating a region costs less than counting. Prior draws are cheaper.
RARE_POSTERIOR, RARE_PRIOR = 0.1, 0.025
# A region of discrete variables alone has no walls, so integrating it is cheaper up to this one.
RARE_STATES = 0.8
# Where a region can only be counted, a costlier evaluation than this counts as several, so that the
# default `max_evaluations` ends within about half a minute.
USUAL_WORK = 10_000
# One batch of this many prior draws counts a half to the default precision.
PRIOR_BATCH = 64_000
# With fewer draws inside a region, the error of its count is itself in doubt.
FEWEST_HITS = 100
# Precision beyond the target is taken until this many numbers have been drawn from the prior.
CHEAP_NUMBERS = 12_500_000
# Two estimates that differ by this many errors show that one of them missed a part.
MAX_DISAGREEMENT = 5.0


@dataclass(frozen=True)
class Region(Condition):
    """A part of a model's parameter space."""

    is_complement: bool = False

    NOUN = "region"
    ADVICE = (
        "It is given many draws at once, so join conditions with &, | and ~, as in "
        "(d['x'] > -1) & (d['x'] < 1), and not with and, or, if or -1 < d['x'] < 1."
    )

    @staticmethod
    def answers(function: OfDraws, draws: xr.Dataset) -> Any:
        answer = Guarded(function)(draws)
        if isinstance(answer, xr.DataArray):
            if extra := [d for d in answer.dims if d not in SAMPLE_DIMS and answer.sizes[d] > 1]:
                raise InputError(
                    f"The region gives an answer for each {extra[0]!r}, and one for each draw is "
                    f"needed. Add .all({extra[0]!r}) or .any({extra[0]!r}), or select one element."
                )
            answer = answer.to_numpy()
        array = np.asarray(answer) if isinstance(answer, np.ndarray | np.generic) else None
        if array is None or array.dtype != bool or array.size != draws.sizes["draw"]:
            found = type(answer).__name__ if array is None else f"{array.size} {array.dtype} values"
            raise InputError(
                "A region must return True or False for each draw, as lambda d: d['delta'] > 0 "
                f"does. For {draws.sizes['draw']} draws it returned {found}. To test a function's "
                "exact value, pass Equal(function, value)."
            )
        return array.ravel()

    @classmethod
    def named(
        cls, audited: Audited, function: OfDraws, points: Array, rng: np.random.Generator
    ) -> "Region":
        region = cls.of(audited, function, points, rng)
        phrase = phrase_of(function)
        name = f"a region of {listed(region.reads, 3, str)}" if phrase is None else phrase.text
        return replace(region, name=name)

    def complement(self) -> "Region":
        phrase = phrase_of(self.function)
        name = "" if phrase is None else phrase.negation
        return replace(self, name=name or f"the complement of {self.name}", is_complement=True)

    def whole_space(self, name: str) -> "Region":
        """As a region beside this one, so that the evidence of the whole model cancels."""
        return replace(self, name=name, function=_everywhere)

    @property
    def can_reweight(self) -> bool:
        """Weights sum over all values of discrete variables, and a region may hold only some."""
        return not self.is_random

    def holds(
        self, points: Array, rng: np.random.Generator | None = None, *, prior: bool = False
    ) -> Any:
        """Which points, shaped (points, size), lie inside. `rng` draws any discrete variables."""
        if not len(points):
            return np.zeros(0, bool)
        return self.at(points, rng, prior) != self.is_complement

    def holds_states(self, states: Array) -> Any:
        """The same, for points of the whole space."""
        return self.at_states(states) != self.is_complement


def _everywhere(draws: xr.Dataset) -> Any:
    return np.ones(draws.sizes["draw"], bool)


@dataclass(frozen=True, kw_only=True)
class RegionFit(Fit):
    """The fit of a model whose prior is cut down to a region and scaled back up to 1.

    `log_prior` and `log_posterior` are the region's log probabilities in the whole model.
    `prior_mcse` is the part of `mcse` that comes from the first. If the region is of discrete
    variables, `states` are the pooled `points` with values of those that keep to it.
    """

    region: Region
    log_prior: float
    log_posterior: float
    prior_mcse: float
    states: Array | None = None


def states_of(fit: Fit, rows: Indices, rng: np.random.Generator) -> Array:
    """Some of a fit's pooled draws, as points of the whole space."""
    if isinstance(fit, RegionFit) and fit.states is not None:
        return fit.states[rows]
    return fit.audited.in_space(pooled(fit.points)[rows], rng)


@dataclass(frozen=True)
class _Probabilities:
    """The log probability of each region, the error of their difference, and draws inside each."""

    log_values: list[float]
    mcse: float
    points: list[Array]
    integrated: list[bool]
    states: list[Array | None]

    def describe(self, i: int) -> str:
        value = self.log_values[i]
        number = f"{np.exp(value):.3g}" if value > -MAX_LOG else f"exp({value:.1f})"
        return f"{number} ({'integrated' if self.integrated[i] else 'counted'})"


def fit_regions(
    family: ModelFamily,
    member: Member,
    regions: Sequence[Region],
    rng: np.random.Generator,
    near: Neighbour | None,
    advance: Advance,
) -> list[RegionFit]:
    """One or two regions of a member that has no atom."""
    audited, settings = member.audited, family.settings
    typical = member.start(near.values) if near else pooled(family.points)
    advance("the prior probability of the region", 0.0)
    prior = prior_probabilities(audited, regions, np.median(typical, axis=0), settings, rng)
    whole = family.fit(member, rng, near, advance)
    assert whole.evidence is not None
    advance("the posterior probability of the region", 0.6)
    posterior = _posterior_probabilities(audited, whole.evidence, regions, settings, rng)
    # Between two regions the evidence of the whole cancels, and each carries half of the variance.
    errors = [prior.mcse, posterior.mcse, whole.mcse * (len(regions) == 1)]
    note = "Within a region the prior is the written one, cut down to it and scaled up to 1."
    details = [
        f"holds {prior.describe(i)} of the prior, {posterior.describe(i)} after the data"
        for i in range(len(regions))
    ]
    return [
        RegionFit(
            audited,
            posterior.points[i],
            whole.log_evidence + posterior.log_values[i] - prior.log_values[i],
            float(np.linalg.norm(errors) / np.sqrt(len(regions))),
            proposal=whole.proposal,
            notes=(note, *whole.notes),
            checks=(*whole.checks * (i == 0), Check("Region", True, details[i])),
            region=region,
            log_prior=prior.log_values[i],
            log_posterior=posterior.log_values[i],
            prior_mcse=prior.mcse / np.sqrt(len(regions)),
            states=posterior.states[i],
        )
        for i, region in enumerate(regions)
    ]


def renormalised(
    fits: Sequence[RegionFit], settings: Settings, rng: np.random.Generator
) -> list[RegionFit]:
    """Fits that were reweighted to another prior, under which their regions hold another share."""
    typical = np.median(pooled(fits[0].points), axis=0)
    regions = [fit.region for fit in fits]
    prior = prior_probabilities(fits[0].audited, regions, typical, settings, rng)
    # The old share cancels, and its error with it.
    error = prior.mcse / np.sqrt(len(fits))
    return [
        replace(
            fit,
            log_evidence=fit.log_evidence + fit.log_prior - log_prior,
            mcse=float(np.sqrt(max(fit.mcse**2 - fit.prior_mcse**2, 0.0) + error**2)),
            log_prior=log_prior,
            prior_mcse=error,
        )
        for fit, log_prior in zip(fits, prior.log_values, strict=True)
    ]


def _posterior_probabilities(
    audited: Audited,
    evidence: Evidence,
    regions: Sequence[Region],
    settings: Settings,
    rng: np.random.Generator,
) -> _Probabilities:
    fit, whole = evidence.fit, evidence.integral

    def batches() -> Iterator[tuple[Array, int]]:
        while not audited.layout.size:
            yield np.empty((DRAWS, 0)), DRAWS
        for points, evaluations in evidence.modes.continued(rng):
            yield fit.restored(points, rng), evaluations

    relabelled = {name for fold in fit.folds for name in fold.symmetry.names}
    target = Pinned(fit.target, audited.start[0], np.arange(audited.layout.size))
    budget = Budget(equal_share(settings.target_mcse, 2), settings.max_evaluations)
    tally = _Tally(regions, target, budget, rng, relabelled, prior=False)
    tally.count(batches(), cheap=budget.spare_work / GRADIENT_COST / work_of(fit.target))
    typical = pooled(fit.points)
    terrain = terrain_of(audited, fit)
    found = tally.finish(typical, lambda: (whole.log_value, whole.mcse), terrain)
    pairs = zip(found.points, found.integrated, strict=True)
    points = [fit.restored(x, rng) if folded else x for x, folded in pairs]
    mcse = float(np.hypot(found.mcse, _error_from_modes(evidence, points)))
    return replace(found, points=points, mcse=mcse)


def _error_from_modes(evidence: Evidence, inside: Sequence[Array]) -> float:
    """A mode's mass matters as far as it makes up more of one region than of the other."""
    if len(strata := evidence.modes.strata) == 1:
        return 0.0
    folded = [evidence.fit.folded(pooled(points)) for points in inside]
    shares = [[np.isfinite(s.target.log_density(x)).mean() for s in strata] for x in folded]
    first, second = np.vstack([shares, [each.share for each in strata]])[:2]
    return float(np.linalg.norm((first - second) * [each.integral.mcse for each in strata]))


def prior_probabilities(
    audited: Audited,
    regions: Sequence[Region],
    at: Array,
    settings: Settings,
    rng: np.random.Generator,
) -> _Probabilities:
    """`at` is a point that gives values to variables with an improper prior."""
    findings, size = audited.findings, max(1, audited.space.layout.size)
    for region in regions:
        _check_proper(audited, region, at)
    involved = findings.above(findings.weighted).union(*(r.sources for r in regions))
    drawn = involved.union(*(region.drawn_from_prior for region in regions))
    count = CHAINS_RETURNED * (int(np.clip(fitting(size), DRAWS, PRIOR_BATCH)) // CHAINS_RETURNED)

    def batches() -> Iterator[tuple[Array, int]]:
        while True:
            yield prior_points(audited, rng, count, at, only=drawn).reshape(count, -1), count

    names = [name for name in findings.prior_terms if name in involved - {*findings.improper}]
    target = Pinned(audited.prior_of([*names, *findings.potentials]), at, audited.columns(names))
    # The prior is cheap to draw from, so it takes only a quarter of the variance.
    budget = Budget(equal_share(settings.target_mcse, 4), settings.max_evaluations)
    tally = _Tally(regions, target, budget, rng, set(), prior=True)
    # Draws of a prior that has to be weighted are never cheap.
    tally.count(batches(), cheap=0 if findings.weighted else CHEAP_NUMBERS / size)

    def log_total() -> tuple[float, float]:
        mass = log_prior_mass(audited, rng, minor_share(budget.target_mcse))
        return mass.log_value, mass.mcse

    return tally.finish(tally.first, log_total)


def _check_proper(audited: Audited, region: Region, at: Array) -> None:
    """A region may involve an improper variable that can't move a draw across its edge."""
    for name in sorted(region.sources.intersection(audited.findings.improper)):
        columns, verdicts = audited.columns([name]), []
        for shift in (0.0, 3.0, -3.0, 30.0, -30.0, 1e12, -1e12):
            point, rng = np.array(at), fixed_stream()
            point[columns] += shift * np.linspace(1, 2, len(columns))
            # So far out, a scale overflows or vanishes.
            if not shift or np.isfinite(audited.periodic.log_density(point[None]))[0]:
                points = pooled(
                    prior_points(audited, rng, 400, point, only=region.drawn_from_prior)
                )
                verdicts.append(region.holds(points, rng, prior=True))
        if name in region.reads or (np.array(verdicts) != verdicts[0]).any():
            raise ModelError(
                f"The region depends on {name!r}, whose prior is improper, so it has no prior "
                f"probability and no Bayes factor. Give {name!r} a proper prior, or test on the "
                "posterior alone, with decide and losses.hypothesis."
            )


class _Tally:
    """The draws that fell in each region, counted for each of many chains.

    `count` takes draws until the common regions are precise. `finish` integrates the rare ones.
    """

    def __init__(
        self,
        regions: Sequence[Region],
        target: Pinned,
        budget: Budget,
        rng: np.random.Generator,
        relabelled: set[str],
        *,
        prior: bool,
    ) -> None:
        # A point of the integrated density does not fix a mixture's labels.
        self._only_counts = np.array([bool(relabelled & r.sources) for r in regions])
        self._target, self._states = target, list[WithinStates | None]([None] * len(regions))
        self._regions, self._budget, self._rng, self._prior = regions, budget, rng, prior
        self._kept: list[list[Array]] = [[] for _ in regions]
        self._hits, self._batches = np.zeros((len(regions), 1)), 0
        self.counted, self.first = self._only_counts.copy(), np.empty((0, 0))

    def count(self, batches: Iterator[tuple[Array, int]], cheap: float) -> None:
        """Until the error meets its target, with room to spare while the work is `cheap`."""
        budget, rare = self._budget, np.full(len(self._regions), RARE_PRIOR)
        if not self._prior:
            is_bare = [r.inputs <= {*r.audited.discrete} for r in self._regions]
            rare = np.where(is_bare, RARE_STATES, RARE_POSTERIOR)
        cost = max(work_of(self._target) / USUAL_WORK, 1.0)
        for points, evaluations in batches:
            self._add(points)
            for i in np.flatnonzero(self._shares < rare).tolist():
                self._restrict(i)
            is_long = (self._only_counts & (self._shares < rare)).any()
            budget.spend(int(evaluations * cost) if is_long else evaluations, "counting")
            self.counted = (self._shares >= rare) | self._only_counts
            aim = budget.target_mcse * (AIM if budget.evaluations < cheap else 1.0)
            has_draws = self._prior or (self._hits.sum(axis=1) >= DRAWS)[self.counted].all()
            if budget.left <= 0 or self._is_hopeless or (has_draws and self._error() <= aim):
                return

    @property
    def _is_hopeless(self) -> bool:
        """Whether a region that can only be counted will have too few draws, even with luck."""
        hits, budget = self._hits.sum(axis=1)[self._only_counts], self._budget
        most = (np.sqrt(hits) + 2) ** 2 * budget.max_evaluations
        return bool((most < FEWEST_HITS * budget.evaluations).any())

    def _restrict(self, i: int) -> None:
        """Prepare to integrate a region of discrete variables, or find that it can't be."""
        region, summed = self._regions[i], self._target.whole
        if not region.is_random or self._states[i] or self._only_counts[i]:
            return
        if isinstance(summed, SummedOut):
            drawn = region.audited.in_space(self.first, self._rng, prior=self._prior)
            self._states[i] = WithinStates.of(region, region.holds_states, summed, drawn)
        self._only_counts[i] = self._states[i] is None

    def _add(self, points: Array) -> None:
        if not self._batches:
            self.first = points[:DRAWS]
        tried: dict[int, tuple[Array, Array]] = {}
        inside = np.ones((len(self._regions), len(points)), bool)
        for row, region, kept in zip(inside, self._regions, self._kept, strict=True):
            # A region and its complement must see the same discrete draws.
            key = id(region.function)
            if key not in tried:
                drawing = self._rng if region.is_random else None
                states = region.audited.in_space(points, drawing, prior=self._prior)
                tried[key] = states, region.at_states(states)
            states, verdicts = tried[key]
            row[:] = verdicts != region.is_complement
            if sum(map(len, kept)) < DRAWS:
                kept.append(states[row])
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
        typical: Array,
        log_total: Callable[[], tuple[float, float]],
        terrain: Terrain | None = None,
    ) -> _Probabilities:
        """With a `terrain`, a region that is integrated is searched for modes of its own."""
        with np.errstate(divide="ignore"):
            values = np.log(self._shares)
        points, errors, states = [], [], list[Array | None]([None] * len(values))
        target, total_of = self._target, cache(log_total)
        for i, region in enumerate(self._regions):
            kept = np.vstack(self._kept[i])
            points.append(_as_chains(region.audited.from_space(kept)))
            states[i] = pooled(_as_chains(kept)) if region.is_random else None
            alone = self._error(np.arange(len(values)) == i)
            if self.counted[i] and np.isfinite(alone):
                continue
            self.counted[i] = False
            found = self._integral(i, typical, terrain)
            total, total_error = total_of()
            value, error = found.log_value - total, np.hypot(found.mcse, total_error)
            if abs(value - values[i]) > MAX_DISAGREEMENT * np.hypot(error, alone):
                raise ConvergenceError(
                    f"Counting draws gives {region.name} a {self._kind} probability of "
                    f"{np.exp(values[i]):.3g}, but integrating gives {np.exp(value):.3g}. If it "
                    "has separate parts, test each of them as a region of its own."
                )
            values[i], points[i] = min(value, 0.0), target.filled(found.points)
            errors.append(found.mcse)
            if (within := self._states[i]) and not self._prior:
                states[i] = within.draw(pooled(points[i]), self._rng)
        # The integral of the whole cancels between two that it divides.
        errors += [total_of()[1]] if len(errors) == 1 else []
        mcse = float(np.hypot(self._error(), np.linalg.norm(errors)))
        return _Probabilities(values.tolist(), mcse, points, (~self.counted).tolist(), states)

    @property
    def _kind(self) -> str:
        return "prior" if self._prior else "posterior"

    def _without_density(self, region: Region) -> ModelError:
        """The prior is tallied first, so what the posterior alone lacks is due to the data."""
        if self._prior:
            return ModelError(
                f"No point of {region.name} was found where the prior has any density, so it is "
                "empty, or has probability zero. Check its bounds against the support of the "
                "prior. To test an exact value, pass it as an atom, {'name': value}, or as "
                "Equal(function, value)."
            )
        return ModelError(
            f"The prior allows {region.name}, but no point of it was found where the likelihood is "
            "above zero. The data appear to rule it out, which makes its Bayes factor 0. If they "
            "should not, check the data and the range of their distribution."
        )

    def _integral(self, i: int, typical: Array, terrain: Terrain | None) -> Integral:
        """The sum over a count with no upper end is widened until it holds the whole region."""
        region, whole = self._regions[i], self._target
        self._restrict(i)
        if not region.is_random and not self._only_counts[i]:
            return self._integrate(i, whole, region.holds, typical, terrain)
        while states := self._states[i]:
            own = terrain and replace(terrain, target=states)
            found = self._integrate(i, replace(whole, whole=states), states.holds, typical, own)
            if not states.is_cut_short(spaced(whole.filled(pooled(found.points)), ENOUGH)):
                return found
            self._states[i] = states.widened()
        raise ConvergenceError(
            f"Too few {self._kind} draws fall in {region.name}, and it can only be counted: it "
            "involves labels that can switch, or too many discrete states to sum. Order a "
            "mixture's components, test fewer discrete elements or a narrower range of them, or "
            "raise max_evaluations. Select elements from the free variable before computing with "
            "it, as in d['z'][..., 0] == 1."
        )

    def _integrate(
        self, i: int, target: Pinned, holds: Inside, typical: Array, terrain: Terrain | None
    ) -> Integral:
        region = self._regions[i]

        def inside(points: Array) -> Any:
            return holds(target.filled(points))

        columns = np.flatnonzero(np.isin(target.free, region.audited.columns(region.sources)))
        kept = region.audited.from_space(np.vstack(self._kept[i]))[:, target.free]
        draws, rng = typical[:DRAWS, target.free], self._rng
        # Where a discrete variable can bring any draw inside, no wall is in the way.
        has_walls = not region.is_random or not inside(draws).all()
        if not has_walls:
            kept = spaced(kept if len(kept) >= ENOUGH else np.vstack([kept, draws]), STARTS)
            columns = np.arange(len(target.free))
        start = kept[np.isfinite(target.log_density(kept))] if len(kept) else kept
        if len(columns) and (has_walls or not len(start)):
            start, columns = find_points(target, inside, draws, columns, rng, start)
        if not len(start) or _is_rounding(region.audited, target.filled(start)):
            raise self._without_density(region)
        # The integral of the whole, which divides this one, has an error too.
        limits: dict[str, Any] = {
            "target_mcse": equal_share(self._budget.target_mcse, 2),
            "max_evaluations": int(self._budget.max_evaluations),
        }

        def against_walls(part: Restricted, points: Array, *rest: Any, **own: Any) -> Integral:
            return truncated_integral(
                target, lambda x: inside(x) & part.holds(x), points, columns, draws, *rest, **own
            )

        try:
            cut, budget = Restricted(target, inside), Budget(**limits)
            if not has_walls:
                whole = partial(warm_started, cut, start, rng, **limits)
                if terrain is None:
                    return whole()
                return integral_over_modes(cut, whole, start[None], terrain, budget, rng).whole
            smooth = flat_walled_integral(target, inside, start, columns, draws, rng, **limits)
            found = smooth or truncated_integral(
                target, inside, start, columns, draws, rng, **limits
            )
            if terrain is None:
                return found
            each = warm_started if smooth else against_walls
            return integral_over_modes(
                cut, lambda: found, found.points, terrain, budget, rng, each
            ).whole
        except ConvergenceError as error:
            raise ConvergenceError(
                f"The {self._kind} probability of {region.name} could not be estimated. {error}"
            ) from None


def _is_rounding(audited: Audited, points: Array) -> bool:
    """``tau == 0`` holds only where a positive number has been rounded to the edge."""
    return not np.isfinite(audited.unconstrain(audited.constrain(points))).all(axis=1).any()


def _as_chains(points: Array) -> Array:
    length = min(len(points), DRAWS) // CHAINS_RETURNED
    return points[: CHAINS_RETURNED * length].reshape(CHAINS_RETURNED, length, points.shape[1])
