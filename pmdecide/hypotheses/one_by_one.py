"""Sample and integrate each sub-model on its own."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax

from pmdecide.errors import ConvergenceError
from pmdecide.evidence.marginal import check_computable
from pmdecide.hypotheses import mixing
from pmdecide.hypotheses.atoms import Atom
from pmdecide.hypotheses.averaging import probability_errors
from pmdecide.hypotheses.comparison import check_improper_cancel
from pmdecide.hypotheses.jumps.frames import Frames, Spikes, SubModels
from pmdecide.hypotheses.jumps.prior import Included, every_submodel
from pmdecide.hypotheses.jumps.survey import TOP_MODELS, Survey
from pmdecide.hypotheses.refitting import STARTS, Start, is_plain
from pmdecide.hypotheses.selection import Averaged, Selection
from pmdecide.hypotheses.sides import Settings, Side
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import structure_at
from pmdecide.inference.integral import log_integral
from pmdecide.inference.warm_start import WarmStart
from pmdecide.model.audited import Audited
from pmdecide.model.masking import Masked
from pmdecide.numerics.batches import serial_blas
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array


@dataclass(frozen=True)
class _Shared:
    """The full model's draws and proposal, in coordinates where every sub-model looks like it."""

    audited: Audited
    frames: Frames
    states: Array
    proposal: Proposal

    @classmethod
    def of(
        cls, audited: Audited, spikes: Spikes, points: Array, rng: np.random.Generator
    ) -> "_Shared":
        frames, states = Frames.begin(spikes, points)
        states = states[:: -(-len(states) // STARTS)]
        frames, states = frames.refitted(np.ones((len(states), len(spikes.columns)), bool), states)
        full = SubModels(frames, np.ones((1, len(spikes.columns)), bool))
        draws = Draws(states, *full.value_and_gradient(states))
        return cls(audited, frames, states, fit_to_draws(draws, structure_at(full, states, rng)))

    def fit(self, included: Included, settings: Settings, rng: np.random.Generator) -> Side | None:
        target = SubModels(self.frames, included[None])
        # A new fit does better in the sub-model's own coordinates, where its structure shows.
        warm, limits = WarmStart(self.states, self.proposal, refits=0), settings.limits
        try:
            found = log_integral(target, warm_start=warm, rng=rng, resample=False, **limits)
        except ConvergenceError:
            return None
        points = np.stack([target.points(chain) for chain in found.points])
        if not is_plain(self.audited, points):
            return None
        check_computable(self.audited, points)
        return Side("", found.log_value, found.mcse, self.audited, points)


def one_by_one(
    selection: Selection,
    masked: Masked | None,
    rng: np.random.Generator,
    advance: Advance,
    executor: Executor | None,
) -> Averaged:
    """Each sub-model is sampled and integrated on its own, in `masked` if that can serve."""
    # A probability moves by at most a quarter of the change in its log odds.
    full, settings = selection.full, selection.settings
    settings = replace(settings, target_mcse=3 * settings.target_mcse)
    whole = Side.of("", full, settings.evidence(full, selection.points, rng, doubt=selection.doubt))
    shared = None
    if masked and whole.proposal and not full.findings.weighted:
        flat = whole.points.reshape(-1, whole.points.shape[2])
        shared = _Shared.of(masked.audited, selection.spikes(masked, flat, rng), flat, rng)
    fit = partial(_fit, selection, settings, Start.of(full, whole.points, rng), shared)
    models, sides = every_submodel(selection.elements.count), []
    jobs = zip(models[:-1], rng.spawn(len(models) - 1), strict=True)
    for side in map_jobs(fit, jobs, executor):
        # A worker returns a copy of the density, which would be compiled again to read it.
        sides.append(side if side.atom or not shared else replace(side, audited=shared.audited))
        advance("fitting each sub-model", len(sides) / len(models))
    sides.append(whole)
    heights = np.array([s.log_evidence for s in sides]) + selection.prior.log_probability(models)
    errors = np.array([side.mcse for side in sides])
    chosen = mixing.allot(softmax(heights), mixing.FEWEST_DRAWS, rng)
    values = mixing.mixture_values(sides, [None] * len(sides), chosen, selection.names, rng)
    return Averaged(_summed(models, heights, errors), values, models[chosen], "one by one")


@serial_blas()
def _fit(
    selection: Selection,
    settings: Settings,
    start: Start,
    shared: _Shared | None,
    job: tuple[Included, np.random.Generator],
) -> Side:
    (included, rng), full = job, selection.full
    if shared and (side := shared.fit(included, settings, rng)):
        return side
    values = selection.elements.spread(np.ma.array(selection.elements.values, mask=included))
    atom = Atom(full, {name: x for name, x in values.items() if x.count()}, settings)
    check_improper_cancel([full, atom.audited], [])
    return atom.fit(start, rng)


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
