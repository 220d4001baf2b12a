"""The user's model with some variables or data fixed: its marginal likelihood and its posterior.

An atom, a point of a likelihood, a point of a sensitivity curve and a sub-model are all members of
this family. A fixed variable loses its prior, and every other prior stays as it is written. That is
not conditioning, so the ratio of two members' evidence is not a Savage-Dickey ratio.

`ModelFamily.fit` integrates a member in a density that all members share, if there is one, since
that leaves nothing to compile. Otherwise it derives the member's own model. In either, it tries a
warm start from a similar fit, samples from scratch if that fails a check, and then searches for
other modes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from pmdecide.arguments import check_positive
from pmdecide.display import rounding
from pmdecide.display.content import Check
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.evidence.marginal import Evidence, check_computable, log_evidence, posterior_modes
from pmdecide.inference.budget import MAX_EVALUATIONS, SPARING_WORK, Budget, equal_share
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.inference.modes import Terrain
from pmdecide.inference.sampler import DRAWS, sample
from pmdecide.inference.strata import Stratified, integral_over_modes
from pmdecide.inference.targets import Pinned
from pmdecide.inference.warm_start import WarmStart
from pmdecide.model.audit.audited import Audited, audit
from pmdecide.model.derived.collapse import nudged
from pmdecide.model.derived.fixing import IN_G_PRIOR, Fixed, fix, typical_values
from pmdecide.model.discrete.summed import MAX_DISCRETE_TERMS
from pmdecide.model.elements import element_names
from pmdecide.model.resolve import pymc_model
from pmdecide.model.rough_prior import rough_prior_draws
from pmdecide.model.symmetry.folding import fitted
from pmdecide.model.variables import Labels
from pmdecide.stats.regression import adjusted_to_zero
from pmdecide.stats.weights import systematic_rows
from pmdecide.target import Advance, Array, Indices

# Enough draws to fit a first proposal to, which the gradients then correct.
STARTS = 1000
# An atom on more elements than this is named by their number.
MAX_NAMED = 4
# Where only a posterior is wanted, its integral serves to weigh its modes, to about 1%.
ROUGH_MCSE = 0.03
SUPPORTS = {
    "log": "it can't be negative",
    "logodds": "it lies between 0 and 1",
    "simplex": "its elements are shares that add up to exactly 1",
    "zerosum": "its elements add up to exactly 0",
    "ordered": "its elements increase",
}
"""In words, by the name of PyMC's transform."""

At = Mapping[str, Any]
"""Values of free variables, masked where an element stays free, and of `pm.Data`."""
Atom = Mapping[str, np.ma.MaskedArray]
Setting = dict[str, Array]
"""A value for each varied `pm.Data`, in its own shape."""


class ImpossibleError(ModelError):
    """The data have no probability under an atom."""


@dataclass(frozen=True)
class Settings:
    """The user's options, which every model derived from theirs is treated with."""

    potentials: Mapping[str, str] | None
    backend: str | None
    target_mcse: float
    max_evaluations: int = MAX_EVALUATIONS
    max_discrete_terms: int = MAX_DISCRETE_TERMS

    def __post_init__(self) -> None:
        check_positive(target_mcse=self.target_mcse, max_evaluations=self.max_evaluations)

    def audit(self, model: Any, **options: Any) -> Audited:
        """Improper priors pass here. Whoever compares two models checks that they cancel."""
        options = {
            "potentials": self.potentials,
            "backend": self.backend,
            "max_discrete_terms": self.max_discrete_terms,
            **options,
        }
        return audit(model, improper=[rv.name for rv in pymc_model(model).free_RVs], **options)

    @property
    def limits(self) -> dict[str, Any]:
        """For one of the two integrals of a Bayes factor, with its share of the error."""
        return {
            "target_mcse": equal_share(self.target_mcse, 2),
            "max_evaluations": int(self.max_evaluations),
        }


@dataclass(frozen=True)
class Fit:
    """A member's log marginal likelihood and its posterior.

    Attributes
    ----------
    points
        Posterior draws in the coordinates of `audited`, shaped (chain, draw, size).
    log_weights
        Shaped (chain, draw), if the draws were carried here from another member.
    proposal
        Fitted to the posterior, unless that had to be folded first or has several modes.
    largest_mode
        Draws of that alone, if there are several.
    has_moved
        Whether the search found mass in other modes than those that the fit began in.
    evidence
        How the number was reached, if the member was integrated in a model of its own.
    """

    audited: Audited
    points: Array
    log_evidence: float = np.nan
    mcse: float = 0.0
    log_weights: Array | None = None
    proposal: Proposal | None = None
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    evidence: Evidence | None = None
    largest_mode: Array | None = None
    has_moved: bool = False

    def resampled(self, rng: np.random.Generator) -> "Fit":
        """With unweighted draws, in their old order."""
        if self.log_weights is None:
            return self
        edges = np.cumsum(softmax(self.log_weights.ravel()))
        points = pooled(self.points)[systematic_rows(edges, len(edges), rng)]
        return replace(self, points=points.reshape(self.points.shape), log_weights=None)

    def neighbour(self, rng: np.random.Generator) -> "Neighbour":
        """A warm start takes one mode, and leaves the others to the search."""
        points = self.points if self.largest_mode is None else self.largest_mode
        return Neighbour.of(self.audited, points, rng, self.proposal)

    def checks_of(self, owner: str) -> list[Check]:
        return [replace(check, name=f"{check.name}, {owner}") for check in self.checks]


@dataclass(frozen=True)
class Neighbour:
    """What a fit takes from a similar one: draws of its variables by name, and its proposal."""

    values: Mapping[str, Any]
    proposal: Proposal | None = None

    @classmethod
    def of(
        cls,
        audited: Audited,
        points: Array,
        rng: np.random.Generator,
        proposal: Proposal | None = None,
    ) -> "Neighbour":
        """From points shaped (chain, draw, size)."""
        flat = pooled(points)
        return cls(audited.constrain(flat[:: -(-len(flat) // STARTS)], rng), proposal)


@dataclass(frozen=True)
class Member:
    """A model of the family. Making one checks it, and costs no sampling."""

    audited: Audited
    name: str = "the model as written"
    fixed: Fixed | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, full: Audited, at: At, settings: Settings) -> "Member":
        if not at:
            return cls(full)
        fixed = fix(full.model, at, full.potentials)
        if not fixed.values:
            return cls(settings.audit(fixed.model, potentials=fixed.potentials), fixed=fixed)
        name = describe(full, fixed.values)
        others = "Every other prior stays as it is written, and is not conditioned on the atom."
        if any(IN_G_PRIOR.format(each) in full.model.named_vars for each in fixed.values):
            others = "The other slopes have the default prior of the model without it."
        notes = [f"The atom replaces the prior of {', '.join(map(repr, fixed.values))}. {others}"]
        if fixed.collapsed:
            collapsed = ", ".join(map(repr, fixed.collapsed))
            notes.append(f"With {name}, the prior of {collapsed} shrinks to its centre.")
        notes += check_atom(full, fixed.values)
        return cls(settings.audit(fixed.model, potentials=fixed.potentials), name, fixed, (*notes,))

    @classmethod
    def of_atom(cls, full: Audited, given: At, settings: Settings) -> "Member":
        """From a point hypothesis, as the user states it."""
        if not given:
            raise InputError("The hypothesis is an empty dict. Name a variable: {'delta': 0}.")
        if data := [v.name for v in full.model.data_vars if v.name in given]:
            raise InputError(
                f"{data[0]!r} is pm.Data, not a free variable, so it has no prior to put an atom "
                "in. To see how an answer moves with it, use prior_sensitivity."
            )
        member = cls.of(full, deepcopy(given), settings)
        member.audited.borrow_density(full, member.atom)
        return member

    @property
    def atom(self) -> Atom:
        return self.fixed.values if self.fixed else {}

    def start(self, values: Mapping[str, Any]) -> Array:
        """Another member's draws as points of this one."""
        return as_points(self.audited, self.fixed.free_values(values) if self.fixed else values)


@dataclass(frozen=True)
class SharedDensity:
    """One density for many members, whose last coordinates are `pm.Data` that tell them apart."""

    audited: Audited
    draws: int = field(default=DRAWS, kw_only=True)

    def start(self, at: At, values: Mapping[str, Any]) -> Array:
        """Another member's draws as points of this density, with the data of `at` beside them."""
        data = {name: at[name][None] for name in self.audited.pinned}
        return as_points(self.audited, {**values, **data})

    def held(self, at: At) -> Indices:
        """The coordinates that are not integrated over."""
        return self.audited.columns(self.audited.pinned)


@dataclass(frozen=True)
class ModelFamily:
    """The models that are derived from `full`, whose posterior draws are `points`.

    Attributes
    ----------
    doubt
        Why `points` only serve to start further sampling, or "" if they can be used as they are.
    needs_evidence
        False if only the posterior is wanted, which need not have a marginal likelihood.
    """

    full: Audited
    points: Array
    settings: Settings
    doubt: str = ""
    shared: SharedDensity | None = None
    needs_evidence: bool = True

    def fit(
        self,
        at: At | Member,
        rng: np.random.Generator,
        near: Neighbour | None = None,
        advance: Advance | None = None,
    ) -> Fit:
        """Fit the member at these values, from `near` or else from the user's draws.

        A `Member` that has been derived already is fitted in its own model.
        """
        if not (at.fixed if isinstance(at, Member) else at):
            return self._integrated(self.full, self.points, rng, advance, doubt=self.doubt)
        near = near or Neighbour.of(self.full, self.points, rng)
        if not isinstance(at, Member):
            if self.shared and (found := self._fit_shared(self.shared, at, near, rng)):
                return found
            at = Member.of(self.full, at, self.settings)
        return self._fit_own(at, near, rng, advance)

    def _fit_shared(
        self, shared: SharedDensity, at: At, near: Neighbour, rng: np.random.Generator
    ) -> Fit | None:
        """None if the prior's mass has to be estimated, or the posterior has to be folded.

        Any failure gives None too, which leaves the refusal to the member's own model.
        """
        audited = shared.audited
        if audited.findings.weighted:
            return None
        start = _adjusted(audited, shared.start(at, near.values), at, near)
        start = start[np.isfinite(audited.target.log_density(start))]
        if not len(start) or _unused_improper(audited, start[:8]) or _needs_folding(audited, start):
            return None
        free = np.setdiff1d(np.arange(audited.layout.size), shared.held(at))
        target = Pinned(audited.target, start[0], free)
        warm = WarmStart(start[:, free], near.proposal, shared.draws)
        limits = self.settings.limits
        integrate = partial(log_integral, target, warm_start=warm, rng=rng, **limits)
        terrain = Terrain(audited.target, partial(rough_prior_draws, audited))
        terrain, budget = terrain.pinned(start[0], free), Budget(**limits)
        try:
            modes = integral_over_modes(target, integrate, warm.points[None], terrain, budget, rng)
        except ConvergenceError:
            return None
        found = modes.whole
        if _needs_folding(audited, target.filled(modes.strata[0].integral.points)):
            return None
        check_computable(audited, points := target.filled(found.points))
        fit = Fit(audited, points, found.log_value, found.mcse, proposal=found.proposal)
        return _with_modes(fit, modes, target.filled)

    def _fit_own(
        self, member: Member, near: Neighbour, rng: np.random.Generator, advance: Advance | None
    ) -> Fit:
        audited = member.audited
        start = _adjusted(audited, member.start(near.values), member.atom, near)
        if not member.atom:
            return self._sampled(audited, start, near.proposal, rng, advance)
        if name := _unused_improper(audited, np.vstack([start[:8], audited.start])):
            raise ModelError(
                f"With {member.name} the data say nothing about {name!r}, whose prior is "
                f"improper, so the model has no posterior. Give {name!r} a proper prior."
            )
        try:
            found = self._sampled(audited, start, near.proposal, rng, advance)
        except ConvergenceError as error:
            if np.isfinite(audited.target.log_density(np.vstack([start, audited.start]))).any():
                raise ConvergenceError(f"The model with {member.name} failed. {error}") from None
            raise _impossible(member) from None
        if not np.isfinite(found.log_evidence):
            raise _impossible(member)
        return replace(found, notes=(*member.notes, *found.notes))

    def _sampled(
        self,
        audited: Audited,
        start: Array,
        proposal: Proposal | None,
        rng: np.random.Generator,
        advance: Advance | None,
    ) -> Fit:
        """Symmetries are sought in the start, and then again in the model's own draws."""
        start = start[np.isfinite(audited.periodic.log_density(start))]
        folded, limits = (
            fitted(audited, start if len(start) else audited.start),
            self.settings.limits,
        )
        found: Integral | ConvergenceError | None = None
        if folded.target is audited.target:
            warm = WarmStart(folded.points, proposal)
            with suppress(ConvergenceError):
                found = log_integral(folded.target, None, warm, rng=rng, resample=False, **limits)
        if isinstance(found, Integral):
            points = found.points
        else:
            try:
                points = sample(folded.target, folded.points, rng, advance=advance).points
            except ConvergenceError as error:
                # The chains may have gone to separate modes, which the search sorts out.
                points, found = folded.points[None], error
            points = folded.restored(points, rng, every=False)
        if self.needs_evidence:
            return self._integrated(audited, points, rng, advance, known=found, is_users=False)
        budget = Budget(ROUGH_MCSE, self.settings.max_evaluations, advance)
        folded, modes = posterior_modes(audited, points, budget, rng, known=found)
        restored = partial(folded.restored, rng=rng, every=False)
        proposal = modes.whole.proposal if folded.target is audited.target else None
        return _with_modes(
            Fit(audited, restored(folded.points), proposal=proposal), modes, restored
        )

    def _integrated(
        self,
        audited: Audited,
        points: Array,
        rng: np.random.Generator,
        advance: Advance | None,
        **options: Any,
    ) -> Fit:
        options |= self.settings.limits
        evidence = log_evidence(
            audited, points, rng, advance=advance, spare_work=SPARING_WORK, **options
        )
        fit = Fit(
            audited,
            evidence.integral.points,
            evidence.log_value,
            evidence.mcse,
            proposal=evidence.integral.proposal if evidence.fit.target is audited.target else None,
            notes=evidence.notes,
            checks=tuple(check for check in evidence.checks if check.name != "Precision"),
            evidence=evidence,
        )
        restored = partial(evidence.fit.restored, rng=rng, every=False)
        return _with_modes(fit, evidence.modes, restored)


def _with_modes(fit: Fit, modes: Stratified, restored: Callable[[Array], Array]) -> Fit:
    """`restored` takes draws of the target that was integrated to points of the fit."""
    if len(modes.strata) > 1:
        fit = replace(fit, proposal=None, largest_mode=restored(modes.strata[0].integral.points))
    return replace(fit, has_moved=modes.is_missed)


def pooled(points: Array) -> Array:
    """From (chain, draw, size) to (draws, size), even if the size is zero."""
    return points.reshape(points.shape[0] * points.shape[1], points.shape[2])


def as_points(audited: Audited, values: Mapping[str, Any]) -> Array:
    """A value outside this model's support is replaced by the initial one."""
    points = audited.unconstrain(values)
    return np.where(np.isfinite(points), points, audited.start)


def reader(
    audited: Audited, names: Sequence[str]
) -> Callable[[Array, np.random.Generator | None, bool], dict[str, Any]]:
    """From points to the values of some variables, with no work spent on any other."""
    function = audited.space.values_of(names)

    def read(points: Array, rng: np.random.Generator | None, prior: bool) -> dict[str, Any]:
        return dict(zip(names, function(audited.in_space(points, rng, prior=prior)), strict=True))

    return read


def _adjusted(audited: Audited, start: Array, at: At, near: Neighbour) -> Array:
    """The start, moved along its regression on the fixed values if that raises its density."""
    offsets = [
        near.values[name][:, ~np.ma.getmaskarray(value)] - value.compressed()
        for name, value in at.items()
        if name in near.values and np.ma.isMaskedArray(value)
    ]
    # A model with nothing left free has a single point, and a proposal is corrected instead.
    if not offsets or not start.size or len(start) == 1 or near.proposal:
        return start
    moved = adjusted_to_zero(start, np.hstack(offsets))
    before, after = (audited.periodic.log_density(x[::8]) for x in (start, moved))
    return moved if np.mean(after > before) > 0.5 else start


def _needs_folding(audited: Audited, points: Array) -> bool:
    """Whether label switching or an angle keeps one bridge from spanning the density as it is."""
    try:
        return fitted(audited, points).target is not audited.target
    except ModelError:
        # A model of its own, with nothing pinned, may yet be folded.
        return True


def _impossible(member: Member) -> ModelError:
    return ImpossibleError(
        f"With {member.name} the data are impossible, or a distribution has an invalid "
        "parameter, so there is no finite Bayes factor. Choose a value under which the data "
        "could have been observed."
    )


def _unused_improper(audited: Audited, points: Array) -> str | None:
    """A variable with an improper prior that the density ignores, so that it has no integral."""
    for name in audited.findings.improper:
        moved = np.array(points)
        before = audited.target.log_density(moved)
        moved[:, audited.columns([name])[0]] += 1.0
        if np.isfinite(before).any() and (audited.target.log_density(moved) == before).all():
            return name
    return None


def check_improper_cancel(models: Sequence[Audited], tested: Sequence[str] = ()) -> None:
    """An improper prior's arbitrary constant cancels only if every model has that very prior."""
    found = [
        {(name, model.space.layout.shapes[name]) for name in model.findings.improper}
        for model in models
    ]
    if unshared := sorted(set.union(*found) - set.intersection(*found)):
        name = next((name for name, _ in unshared if name in tested), unshared[0][0])
        raise ModelError(
            f"The prior of {name!r} is improper, and is not shared by both hypotheses, so the "
            f"Bayes factor would be an arbitrary number. Give {name!r} a proper prior that states "
            "what sizes are plausible. Only a nuisance variable may keep an improper one."
        )


def labels_of(audited: Audited) -> Labels:
    return Labels.of(audited.model, audited.space.constrained_start)


def describe(full: Audited, atom: Atom, labels: Labels | None = None) -> str:
    """``tau = 0``, or ``beta[age] = 0 and beta[dose] = 1``."""
    parts = []
    for name, value in atom.items():
        given = value.compressed()
        if len(given) == value.size and (given == given[0]).all():
            parts.append(f"{name} = {rounding.exact(given[0])}")
        elif len(given) > MAX_NAMED:
            same = f"= {rounding.exact(given[0])}" if (given == given[0]).all() else "as given"
            parts.append(f"{len(given)} elements of {name} {same}")
        else:
            names = np.array(element_names(name, labels or labels_of(full)))[
                ~np.ma.getmaskarray(value).ravel()
            ]
            parts += [f"{n} = {rounding.exact(x)}" for n, x in zip(names, given, strict=True)]
    return " and ".join(parts)


def check_atom(full: Audited, atom: Atom) -> list[str]:
    """Refuse values that can't be tested, and return notes on those that can."""
    _check_not_recentred(full, atom)
    return _check_support(full, atom)


def _check_not_recentred(full: Audited, atom: Atom) -> None:
    """Bambi reports another intercept than the one that has a prior."""
    if not full.bambi:
        return
    values = {name: value[None] for name, value in typical_values(full.model).items()}
    stored = full.labelled(values, 1)
    for name in atom:
        if not np.allclose(stored[name].to_numpy()[0], values[name]):
            raise ModelError(
                f"Bambi puts the prior of {name!r} on its value at the mean of the predictors, "
                "and reports its value at zero. To test it, build the model with "
                "center_predictors=False."
            )


def _check_support(full: Audited, atom: Atom) -> list[str]:
    """Refuse a value that the variable can't take. One beyond the user's own bounds gets a note."""
    typical = typical_values(full.model)
    near = typical | {name: nudged(value, typical[name], 1e-7) for name, value in atom.items()}
    back = full.space.constrain(full.space.unconstrain({n: x[None] for n, x in near.items()}))
    notes = []
    for name in atom:
        transform = full.model.rvs_to_transforms[full.model[name]]
        if transform is None or name in full.findings.circular:
            continue
        if np.allclose(back[name][0], near[name], rtol=1e-4, atol=1e-5):
            continue
        if transform.name != "interval":
            rule = SUPPORTS.get(transform.name, f"its transform is {transform.name!r}")
            raise InputError(
                f"{describe(full, {name: atom[name]})} is outside the values that {name!r} can "
                f"take ({rule}). Choose a value inside its support or on the boundary."
            )
        notes.append(f"The atom lies outside the bounds that the model gives {name!r}.")
    return notes
