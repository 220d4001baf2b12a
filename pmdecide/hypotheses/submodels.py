"""Two ways through the sub-models: all of them in one switched model, or each as its own."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.evidence.prior import prior_points
from pmdecide.evidence.underflow import check_computable
from pmdecide.hypotheses import mixing
from pmdecide.hypotheses.atoms import Atom
from pmdecide.hypotheses.averaging import probability_errors
from pmdecide.hypotheses.comparison import check_improper_cancel
from pmdecide.hypotheses.inclusion import Elements
from pmdecide.hypotheses.refitting import STARTS, Start, is_plain
from pmdecide.hypotheses.sides import Settings, Side, reader
from pmdecide.model.audited import Audited
from pmdecide.model.masking import Masked
from pmdecide.numerics.nearby import nearby_integral
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.proposal import Draws, fit_to_draws, structure_at
from pmdecide.numerics.selection.frames import Frames, Spikes, SubModels
from pmdecide.numerics.selection.prior import Included, InclusionPrior, every_submodel
from pmdecide.numerics.selection.survey import TOP_MODELS, Survey, survey
from pmdecide.numerics.target import Advance, Array
from pmdecide.numerics.transport.stack import Proposal

# Up to the first, sub-models are fitted one by one by choice. Up to the second, if need be.
FEW_SUBMODELS, MAX_ONE_BY_ONE = 8, 256
# Listing all sub-models is affordable while their number times the model's size is below this.
AFFORDABLE = 4_000_000


@dataclass(frozen=True)
class Averaged:
    """The posterior over sub-models, and model-averaged values shaped (chains * draws, ...)."""

    survey: Survey
    values: dict[str, Any]
    included: Included
    method: str


@dataclass(frozen=True)
class Selection:
    """A spike-and-slab problem. `points` are posterior draws of the full model."""

    full: Audited
    points: Array
    elements: Elements
    prior: InclusionPrior
    settings: Settings
    names: list[str]
    doubt: str

    def switched(
        self,
        masked: Masked,
        enumerate_all: bool,
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> Averaged:
        flat, count = self.points.reshape(-1, self.points.shape[2]), self.elements.count
        found, points = survey(
            self._spikes(masked, flat, rng),
            flat,
            self.prior,
            rng,
            enumerate_all=enumerate_all,
            target_mcse=self.settings.target_mcse,
            describe=self.elements.names.__getitem__,
            advance=advance,
            executor=executor,
        )
        points = points.reshape(-1, points.shape[2])
        values = reader(masked.audited, self.names)(points, rng, False)
        method = "enumeration" if enumerate_all else "search"
        return Averaged(found, values, points[:, -count:] > 0.5, method)

    def _spikes(self, masked: Masked, flat: Array, rng: np.random.Generator) -> Spikes:
        full, columns = self.full, masked.columns
        middle = np.median(flat, axis=0)
        typical = {name: value[0] for name, value in full.constrain(middle[None]).items()}
        at = np.empty(0)
        for name, spike in self.elements.spikes.items():
            chosen = ~np.ma.getmaskarray(spike)
            values = typical | {name: np.where(chosen, spike.filled(0.0), typical[name])}
            point = full.unconstrain({n: np.asarray(x)[None] for n, x in values.items()})
            own = point[0, full.columns([name])][chosen.ravel()]
            # A spike beyond the slab's bounds is approached as the nearer bound is.
            beyond = np.where((spike.filled(0.0) < typical[name])[chosen], -np.inf, np.inf)
            at = np.append(at, np.where(np.isnan(own), beyond, own))
        centre, scale = middle[columns], np.zeros(len(columns))
        if not masked.is_ignored.all():
            idle = prior_points(full, rng, 1000, middle, only=self.elements.spikes)[..., columns]
            low, centre, high = np.quantile(idle, [0.16, 0.5, 0.84], axis=(0, 1))
            scale = np.where(masked.is_ignored, 0.0, (high - low) / 2)
        return Spikes(masked.audited.target, columns, at, centre, scale)

    def one_by_one(
        self,
        masked: Masked | None,
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> Averaged:
        """Each sub-model is sampled and integrated on its own, in `masked` if that can serve."""
        # A probability moves by at most a quarter of the change in its log odds.
        full, settings = self.full, self.settings
        settings = replace(settings, target_mcse=3 * settings.target_mcse)
        whole = Side.of("", full, settings.evidence(full, self.points, rng, doubt=self.doubt))
        shared = None
        if masked and whole.proposal and not full.findings.weighted:
            flat = whole.points.reshape(-1, whole.points.shape[2])
            shared = SharedFrames.of(masked.audited, self._spikes(masked, flat, rng), flat, rng)
        fit = partial(self._fit, settings, Start.of(full, whole.points, rng), shared)
        models, sides = every_submodel(self.elements.count), []
        jobs = zip(models[:-1], rng.spawn(len(models) - 1), strict=True)
        for side in map_jobs(fit, jobs, executor):
            # A worker returns a copy of the density, which would be compiled again to read it.
            sides.append(side if side.atom or not shared else replace(side, audited=shared.audited))
            advance("fitting each sub-model", len(sides) / len(models))
        sides.append(whole)
        heights = np.array([s.log_evidence for s in sides]) + self.prior.log_probability(models)
        errors = np.array([side.mcse for side in sides])
        chosen = mixing.allot(softmax(heights), mixing.FEWEST_DRAWS, rng)
        values = mixing.mixture_values(sides, [None] * len(sides), chosen, self.names, rng)
        return Averaged(_summed(models, heights, errors), values, models[chosen], "one by one")

    def _fit(
        self,
        settings: Settings,
        start: Start,
        shared: "SharedFrames | None",
        job: tuple[Included, np.random.Generator],
    ) -> Side:
        (included, rng), full = job, self.full
        if shared and (side := shared.fit(included, settings, rng)):
            return side
        values = self.elements.spread(np.ma.array(self.elements.values, mask=included))
        atom = Atom(full, {name: x for name, x in values.items() if x.count()}, settings)
        check_improper_cancel([full, atom.audited], [])
        return atom.fit(start, rng)


@dataclass(frozen=True)
class SharedFrames:
    """The full model's draws and proposal, in coordinates where every sub-model looks like it."""

    audited: Audited
    frames: Frames
    states: Array
    proposal: Proposal

    @classmethod
    def of(
        cls, audited: Audited, spikes: Spikes, points: Array, rng: np.random.Generator
    ) -> "SharedFrames":
        frames, states = Frames.begin(spikes, points)
        states = states[:: -(-len(states) // STARTS)]
        frames, states = frames.refitted(np.ones((len(states), len(spikes.columns)), bool), states)
        full = SubModels(frames, np.ones((1, len(spikes.columns)), bool))
        draws = Draws(states, *full.value_and_gradient(states))
        return cls(audited, frames, states, fit_to_draws(draws, structure_at(full, states, rng)))

    def fit(self, included: Included, settings: Settings, rng: np.random.Generator) -> Side | None:
        target = SubModels(self.frames, included[None])
        # A new fit does better in the sub-model's own coordinates, where its structure shows.
        options = {"proposal": self.proposal, "refits": 0, **settings.limits}
        found = nearby_integral(target, self.states, rng, **options)
        if not found:
            return None
        points = np.stack([target.points(chain) for chain in found.points])
        if not is_plain(self.audited, points):
            return None
        check_computable(self.audited, points)
        return Side("", found.log_value, found.mcse, self.audited, points)


def averaged(
    selection: Selection,
    method: str,
    max_submodels: int,
    rng: np.random.Generator,
    advance: Advance,
    executor: Executor | None,
) -> Averaged:
    """By the cheapest route that is sound."""
    full, count = selection.full, 2**selection.elements.count
    masked = Masked(full, selection.elements.spikes, selection.settings.backend)
    usable = None if masked.obstacle else masked
    if count <= min(FEW_SUBMODELS, max_submodels) and method != "search":
        return selection.one_by_one(usable, rng, advance, executor)
    most = min(MAX_ONE_BY_ONE, max_submodels)
    remedy = (
        f"Each sub-model then needs a fit of its own, and there are more than {most}. Name fewer "
        "elements, or reparameterise the model: non-centre its scales, and centre its predictors."
    )
    if masked.obstacle and count > most:
        raise ModelError(f"The sub-models can't share one density, as {masked.obstacle}. {remedy}")
    if not masked.obstacle:
        is_cheap = count <= min(
            max_submodels, AFFORDABLE // (full.observed.count + full.layout.size)
        )
        enumerate_all = method == "enumerate" or (method == "auto" and is_cheap)
        try:
            return selection.switched(masked, enumerate_all, rng, advance, executor)
        except ConvergenceError as error:
            if count > most:
                raise ConvergenceError(f"{error} {remedy}") from None
    return selection.one_by_one(usable, rng, advance, executor)


def _summed(models: Included, heights: Array, errors: Array) -> Survey:
    """From the log posterior of every sub-model, up to a constant, with independent errors."""
    sides = [np.where(own, heights[:, None], -np.inf) for own in (models, ~models)]
    log_odds = logsumexp(sides[0], axis=0) - logsumexp(sides[1], axis=0)
    influence = softmax(sides[0], axis=0) - softmax(sides[1], axis=0)
    log_odds_mcse = np.linalg.norm(influence * errors[:, None], axis=0)
    shares = softmax(heights)
    probability, rest = shares @ models, shares @ ~models
    top = np.argsort(-heights, kind="stable")[:TOP_MODELS]
    return Survey(
        probability,
        probability * rest * log_odds_mcse,
        log_odds,
        log_odds_mcse,
        models[top],
        shares[top],
        probability_errors(shares, errors)[top],
    )
