"""The sub-models of a spike-and-slab prior: which they are, and how they are averaged over.

A few are fitted one by one. More are visited by reversible jump, in one density that has a switch
for each element. Where no such density exists, or the chains don't mix, each is fitted after all.
So it is where sub-models have separate modes, of which a chain would count one. If they are then
too many, a sample of them is fitted.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp, softmax

from pmdecide.batches import map_jobs, serial_blas
from pmdecide.display.content import Check
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.evidence.prior import prior_points
from pmdecide.hypotheses.averaging import allot, mixture_values, probability_errors
from pmdecide.hypotheses.family import (
    At,
    Atom,
    Fit,
    ImpossibleError,
    ModelFamily,
    Neighbour,
    SharedDensity,
    as_points,
    check_atom,
    check_improper_cancel,
    labels_of,
    pooled,
    reader,
)
from pmdecide.hypotheses.reversible_jump import (
    TOP_MODELS,
    InclusionPrior,
    SubmodelPosterior,
    every_submodel,
    reversible_jump,
)
from pmdecide.hypotheses.submodel_sampling import sample_submodels
from pmdecide.hypotheses.whitening import Included, Spikes
from pmdecide.inference.sampler import DRAWS
from pmdecide.model.audit.audited import Audited
from pmdecide.model.derived import refuse_other_roles
from pmdecide.model.elements import element_names, read_values
from pmdecide.model.masking import Masked
from pmdecide.model.variables import Labels
from pmdecide.target import Advance, Array, Indices

BETA_BINOMIAL = "beta-binomial"
# Up to the first, sub-models are fitted one by one by choice. Up to the second, if need be.
FEW_SUBMODELS, MAX_ONE_BY_ONE = 8, 256
# Listing all sub-models is affordable while their number times the model's size is below this.
AFFORDABLE = 4_000_000
# After reversible jump, modes are sought in at most this many sub-models beside the best.
MAX_SEARCHED = 8


@dataclass(frozen=True)
class Elements:
    """The elements with a spike, in one flat order. `spikes` are masked where there is none."""

    spikes: dict[str, np.ma.MaskedArray]
    labels: Labels

    @classmethod
    def read(cls, full: Audited, var_names: str | Sequence[str], spike: Any) -> "Elements":
        names = [var_names] if isinstance(var_names, str) else var_names
        if not np.iterable(names) or not len(names) or not all(isinstance(n, str) for n in names):
            raise InputError(f"var_names is {var_names!r}. Pass the name of a variable, or a list.")
        refuse_other_roles(full.model, dict.fromkeys(names))
        labels = labels_of(full)
        chosen = cls(read_values(dict.fromkeys(names, 0.0), labels), labels)
        if improper := [name for name in chosen.spikes if name in full.findings.improper]:
            raise ModelError(
                f"The prior of {improper[0]!r} is improper, so as a slab it gives arbitrary "
                "inclusion probabilities. Give it a proper prior that states what sizes are "
                "plausible."
            )
        elements = cls(chosen.spread(chosen.flat("spike", spike)), labels)
        check_atom(full, elements.spikes)
        return elements

    @property
    def count(self) -> int:
        return sum(int(value.count()) for value in self.spikes.values())

    @property
    def values(self) -> Array:
        return np.concatenate([value.compressed() for value in self.spikes.values()])

    @property
    def names(self) -> list[str]:
        everything = {name: np.array(element_names(name, self.labels)) for name in self.spikes}
        return [str(x) for name, own in self._chosen.items() for x in everything[name][own.ravel()]]

    @property
    def _chosen(self) -> dict[str, Any]:
        return {name: ~np.ma.getmaskarray(value) for name, value in self.spikes.items()}

    def flat(self, option: str, given: Any) -> Array:
        """A value for each element: from one for all, or from some by variable or by label."""
        if isinstance(given, xr.Dataset):
            given = dict(given)
        keys = list(given.keys()) if isinstance(given, Mapping | pd.Series) else []
        by_name = bool(keys) and all(str(key).partition("[")[0] in self.labels.dims for key in keys)
        arrays = read_values(
            dict(given) if by_name else dict.fromkeys(self.spikes, given), self.labels
        )
        if stray := [name for name in arrays if name not in self.spikes]:
            raise InputError(f"{option} names {stray[0]!r}, which is not in var_names.")
        parts = [arrays.get(n, np.ma.masked_all(own.shape))[own] for n, own in self._chosen.items()]
        flat = np.ma.concatenate(parts)
        if (missing := np.ma.getmaskarray(flat)).any():
            raise InputError(
                f"{option} has no value for {self.names[missing.argmax()]}. Give one for every "
                "element in var_names, or one number for all."
            )
        return np.asarray(flat)

    def spread(self, flat: Any) -> dict[str, np.ma.MaskedArray]:
        """The inverse of `flat`. Masked values stay masked."""
        arrays, start = {}, 0
        for name, chosen in self._chosen.items():
            arrays[name] = np.ma.masked_all(chosen.shape)
            arrays[name][chosen] = flat[start : start + chosen.sum()]
            start += chosen.sum()
        return arrays

    def atom(self, included: Included) -> Atom:
        """The values that a sub-model fixes."""
        values = self.spread(np.ma.array(self.values, mask=included))
        return {name: value for name, value in values.items() if value.count()}

    def included(self, atom: Atom) -> Included:
        """The inverse of `atom`."""
        return np.concatenate(
            [
                np.ma.getmaskarray(atom.get(name, np.ma.masked_all(own.shape)))[own]
                for name, own in self._chosen.items()
            ]
        )

    def dataset(self, flat: Array) -> xr.Dataset:
        """Labelled as the variables are, with NaN for an element that has no spike."""
        arrays = {name: value.filled(np.nan) for name, value in self.spread(flat).items()}
        return self.labels.dataset(arrays, {}).copy(deep=True)

    def prior(self, given: Any) -> tuple[InclusionPrior, str]:
        """The prior over sub-models, and a sentence that states it."""
        if (shapes := _beta_shapes(given)) is not None:
            told = "Elements are included at one rate, with the prior Beta({:g}, {:g}).".format(
                *shapes
            )
            return InclusionPrior.beta_binomial(self.count, *shapes), told
        chances = self.flat("prior_inclusion", given)
        if (bad := ~((chances > 0) & (chances < 1))).any():
            raise InputError(
                f"prior_inclusion is {chances[bad][0]:g} for {self.names[bad.argmax()]}. Pass "
                "probabilities above 0 and below 1, or scipy.stats.beta(a, b) for a beta-binomial "
                "prior. To keep an element in every model, leave it out of var_names."
            )
        chance = f"{chances[0]:g}" if (chances == chances[0]).all() else "as given"
        told = f"Elements are included independently, with prior probability {chance}."
        return InclusionPrior.independent(chances), told


def _beta_shapes(given: Any) -> tuple[float, float] | None:
    if not isinstance(given, str) and not hasattr(given, "dist"):
        return None
    if isinstance(given, str) and given == BETA_BINOMIAL:
        return 1.0, 1.0
    if getattr(getattr(given, "dist", None), "name", "") == "beta":
        shapes = dict(zip("ab", given.args, strict=False)) | given.kwds
        if np.ndim(given.mean()) == 0 and given.support() == (0, 1):
            return float(shapes["a"]), float(shapes["b"])
    raise InputError(
        f"prior_inclusion is {given!r}. Pass probabilities, {BETA_BINOMIAL!r}, or "
        "scipy.stats.beta(a, b) with a and b above 0."
    )


@dataclass(frozen=True)
class Averaged:
    """The posterior over sub-models, and model-averaged values shaped (chains * draws, ...).

    `checks` are those of the full model.
    """

    submodels: SubmodelPosterior
    values: dict[str, Any]
    included: Included
    method: str
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Selection:
    """A spike-and-slab problem. `names` are the variables whose averaged draws are wanted."""

    family: ModelFamily
    elements: Elements
    prior: InclusionPrior
    names: list[str]


def average_submodels(
    selection: Selection,
    method: str,
    max_submodels: int,
    rng: np.random.Generator,
    advance: Advance,
    executor: Executor | None,
) -> Averaged:
    """By the cheapest route that is sound."""
    full, count = selection.family.full, 2**selection.elements.count
    masked = Masked(full, selection.elements.spikes, selection.family.settings.backend)
    most = min(MAX_ONE_BY_ONE, max_submodels)
    remedy = (
        f"Each sub-model then needs a fit of its own, and there are more than {most}. Name fewer "
        "elements, or reparameterise the model: non-centre its scales, and centre its predictors."
    )
    if masked.obstacle and count > most:
        raise ModelError(f"The sub-models can't share one density, as {masked.obstacle}. {remedy}")
    fits = _Fits(selection, masked, rng, advance, executor)
    is_few = count <= min(FEW_SUBMODELS, max_submodels) and method != "search"
    if not (is_few or masked.obstacle or fits.has_modes_that_count(fits.whole)):
        is_cheap = count <= min(
            max_submodels, AFFORDABLE // (full.observed.count + full.layout.size)
        )
        enumerate_all = method == "enumerate" or (method == "auto" and is_cheap)
        settled = replace(selection, family=replace(selection.family, points=fits.whole.points))
        try:
            found = _by_jumps(settled, masked, enumerate_all, rng, advance, executor)
        except ConvergenceError as error:
            if count > most:
                raise ConvergenceError(f"{error} {remedy}") from None
        else:
            if not any(map(fits.finds_modes_in, _telling(found.submodels))):
                return replace(found, checks=fits.whole.checks)
    if count <= most or method == "enumerate":
        return _one_by_one(selection, fits, rng)
    return _by_sampling(selection, fits, rng)


class _Fits:
    """Each sub-model sampled and integrated on its own, once, in `masked` if that can serve."""

    def __init__(
        self,
        selection: Selection,
        masked: Masked,
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> None:
        self._elements, self._rng = selection.elements, rng
        self._advance, self._executor = advance, executor
        # A probability moves by at most a quarter of the change in its log odds.
        settings = selection.family.settings
        family = replace(
            selection.family, settings=replace(settings, target_mcse=3 * settings.target_mcse)
        )
        self.whole = family.fit({}, rng)
        self._shared = None
        if not masked.obstacle and not _folds(self.whole):
            self._shared = _Switched(masked.audited, family.full, masked, self._elements)
        near = replace(self.whole.neighbour(rng), proposal=None)
        family = replace(family, shared=self._shared)
        self._job = partial(_fit_submodel, family, self._elements, near)
        self._known = {np.ones(self._elements.count, bool).tobytes(): self.whole}

    def of(self, models: Included) -> list[Fit]:
        new = {key: model for model in models if (key := model.tobytes()) not in self._known}
        jobs = zip(new.values(), self._rng.spawn(len(new)), strict=True)
        for key, fit in zip(new, map_jobs(self._job, jobs, self._executor), strict=True):
            # A worker returns a copy of the shared density, which would be compiled again.
            if self._shared and fit.audited.pinned:
                fit = replace(fit, audited=self._shared.audited)
            self._known[key] = fit
            expected = min(2**self._elements.count, len(self._known) + MAX_ONE_BY_ONE)
            self._advance("fitting sub-models", len(self._known) / expected)
        return [self._known[model.tobytes()] for model in models]

    def evidences(self, models: Included) -> tuple[Array, Array]:
        values, errors = np.array([(fit.log_evidence, fit.mcse) for fit in self.of(models)]).T
        return values, errors

    def finds_modes_in(self, model: Included) -> bool:
        try:
            return self.has_modes_that_count(*self.of(model[None]))
        except ImpossibleError:
            return False

    def has_modes_that_count(self, fit: Fit) -> bool:
        """Equal modes cancel, if every sub-model has the same and no tested element moves."""
        if fit.largest_mode is not None or (fit.has_moved and fit is not self.whole):
            return True
        own, shared = ([each.note for each in _folds(x)] for x in (fit, self.whole))
        is_tested = any(name in self._elements.spikes for s in _folds(fit) for name in s.names)
        return own != shared or is_tested or not all(each.exact for each in _folds(fit))


def _folds(fit: Fit) -> list[Any]:
    return [fold.symmetry for fold in fit.evidence.fit.folds] if fit.evidence else []


def _telling(found: SubmodelPosterior) -> Included:
    """The best sub-model, and that without each of its surest elements, to look for modes in."""
    best = found.models[0]
    surest = np.argsort(-found.probability * best, kind="stable")[: min(best.sum(), MAX_SEARCHED)]
    return np.vstack([best, best & ~np.eye(len(best), dtype=bool)[surest]])


def _one_by_one(selection: Selection, fits: _Fits, rng: np.random.Generator) -> Averaged:
    models = every_submodel(selection.elements.count)
    log_evidence, errors = fits.evidences(models)
    log_posterior = log_evidence + selection.prior.log_probability(models)
    chosen = allot(softmax(log_posterior), DRAWS, rng)
    values = mixture_values(fits.of(models), chosen, selection.names, rng)
    found = _summed(models, log_posterior, errors)
    return Averaged(found, values, models[chosen], "one by one", fits.whole.checks)


def _by_sampling(selection: Selection, fits: _Fits, rng: np.random.Generator) -> Averaged:
    elements, draws = selection.elements, fits.whole.neighbour(rng).values
    offsets = np.hstack(
        [draws[n][:, ~np.ma.getmaskarray(x)] - x.compressed() for n, x in elements.spikes.items()]
    )
    target_mcse = selection.family.settings.target_mcse
    found, models, weights = sample_submodels(
        fits.evidences, selection.prior, offsets, rng, target_mcse
    )
    models, which = np.unique(models, axis=0, return_inverse=True)
    chosen = allot(np.bincount(which.ravel(), weights), DRAWS, rng)
    values = mixture_values(fits.of(models), chosen, selection.names, rng)
    return Averaged(found, values, models[chosen], "sampled", fits.whole.checks)


@serial_blas()
def _fit_submodel(
    family: ModelFamily,
    elements: Elements,
    near: Neighbour,
    job: tuple[Included, np.random.Generator],
) -> Fit:
    included, rng = job
    fit = family.fit(elements.atom(included), rng, near)
    check_improper_cancel([family.full, fit.audited])
    return fit


@dataclass(frozen=True)
class _Switched(SharedDensity):
    """The full model with a switch for each element, as its last coordinates."""

    full: Audited
    masked: Masked
    elements: Elements

    def start(self, at: At, values: Mapping[str, Any]) -> Array:
        points, included = as_points(self.full, values), self.elements.included(at)
        return np.hstack([points, np.broadcast_to(included, (len(points), len(included)))])

    def held(self, at: At) -> Indices:
        is_idle = self.masked.is_ignored & ~self.elements.included(at)
        return np.append(self.masked.columns[is_idle], super().held(at))


def _summed(models: Included, log_posterior: Array, errors: Array) -> SubmodelPosterior:
    """From the log posterior of every sub-model, up to a constant, with independent errors."""
    sides = [np.where(own, log_posterior[:, None], -np.inf) for own in (models, ~models)]
    log_odds = logsumexp(sides[0], axis=0) - logsumexp(sides[1], axis=0)
    influence = softmax(sides[0], axis=0) - softmax(sides[1], axis=0)
    log_odds_mcse = np.linalg.norm(influence * errors[:, None], axis=0)
    shares = softmax(log_posterior)
    probability, rest = shares @ models, shares @ ~models
    top = np.argsort(-log_posterior, kind="stable")[:TOP_MODELS]
    return SubmodelPosterior(
        probability,
        probability * rest * log_odds_mcse,
        log_odds,
        log_odds_mcse,
        models[top],
        shares[top],
        probability_errors(shares, errors)[top],
    )


def _by_jumps(
    selection: Selection,
    masked: Masked,
    enumerate_all: bool,
    rng: np.random.Generator,
    advance: Advance,
    executor: Executor | None,
) -> Averaged:
    family, elements = selection.family, selection.elements
    found, points = reversible_jump(
        _spikes(selection, masked, rng),
        pooled(family.points),
        selection.prior,
        rng,
        enumerate_all=enumerate_all,
        target_mcse=family.settings.target_mcse,
        describe=elements.names.__getitem__,
        advance=advance,
        executor=executor,
    )
    points = pooled(points)
    values = reader(masked.audited, selection.names)(points, rng, False)
    method = "enumeration" if enumerate_all else "search"
    return Averaged(found, values, points[:, -elements.count :] > 0.5, method)


def _spikes(selection: Selection, masked: Masked, rng: np.random.Generator) -> Spikes:
    """Where the spikes are in the sampler's coordinates, and where an excluded element idles."""
    full, columns = selection.family.full, masked.columns
    middle = np.median(pooled(selection.family.points), axis=0)
    typical = {name: value[0] for name, value in full.constrain(middle[None]).items()}
    at = np.empty(0)
    for name, spike in selection.elements.spikes.items():
        chosen = ~np.ma.getmaskarray(spike)
        values = typical | {name: np.where(chosen, spike.filled(0.0), typical[name])}
        point = full.unconstrain({n: np.asarray(x)[None] for n, x in values.items()})
        own = point[0, full.columns([name])][chosen.ravel()]
        # A spike beyond the slab's bounds is approached as the nearer bound is.
        beyond = np.where((spike.filled(0.0) < typical[name])[chosen], -np.inf, np.inf)
        at = np.append(at, np.where(np.isnan(own), beyond, own))
    centre, scale = middle[columns], np.zeros(len(columns))
    if not masked.is_ignored.all():
        idle = prior_points(full, rng, 1000, middle, only=selection.elements.spikes)[..., columns]
        low, centre, high = np.quantile(idle, [0.16, 0.5, 0.84], axis=(0, 1))
        scale = np.where(masked.is_ignored, 0.0, (high - low) / 2)
    return Spikes(masked.audited.target, columns, at, centre, scale)
