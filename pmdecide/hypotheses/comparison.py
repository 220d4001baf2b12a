"""The evidence on both sides of a test, for any pairing of points and regions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pmdecide.display.content import Check
from pmdecide.errors import InputError, ModelError
from pmdecide.evidence.marginal import Evidence
from pmdecide.hypotheses.atoms import Atom
from pmdecide.hypotheses.refitting import Refitting, Start, starting_points
from pmdecide.hypotheses.regions import Region
from pmdecide.hypotheses.shares import posterior_shares, prior_shares
from pmdecide.hypotheses.sides import Settings, Side, during
from pmdecide.hypotheses.tally import Shares
from pmdecide.model.audited import Audited
from pmdecide.numerics.target import Advance, Array

NAMES = ("H0", "H1")


@dataclass(frozen=True)
class Comparison:
    """H0 and H1, and the regions of the written model that they stand for, if any."""

    full: Audited
    sides: tuple[Side, Side]
    regions: tuple[Region | None, Region | None]

    @property
    def log_bf10(self) -> float:
        return self.sides[1].log_evidence - self.sides[0].log_evidence

    @property
    def mcse(self) -> float:
        return float(np.hypot(self.sides[0].mcse, self.sides[1].mcse))


class Hypotheses:
    """A null and an alternative about one model. Making them checks them, before any long work."""

    def __init__(self, full: Audited, null: Any, alternative: Any, settings: Settings) -> None:
        for name, given in (("null", null), ("alternative", alternative)):
            is_default = given is None and name == "alternative"
            if not (isinstance(given, Mapping) or callable(given) or is_default):
                raise InputError(
                    f"{name} is {given!r}. Pass a dict such as {{'delta': 0}} for an exact value, "
                    "or a function such as lambda d: d['delta'] < 0 for a region."
                )
        self.full, self._settings, self._given = full, settings, (null, alternative)
        self._atoms = {
            i: Atom(full, given, settings)
            for i, given in enumerate(self._given)
            if isinstance(given, Mapping)
        }
        models = [self._atoms[i].audited if i in self._atoms else full for i in range(2)]
        check_improper_cancel(models, [n for a in self._atoms.values() for n in a.fixed.values])

    def compare(
        self, points: Array, rng: np.random.Generator, advance: Advance, doubt: str
    ) -> Comparison:
        """From posterior draws of the written model."""
        sides, regions = dict[int, Side](), self._regions(points, rng)
        if written := [i for i in range(2) if i not in self._atoms]:
            report = during(advance, "the written model", 0.05, 0.5 if self._atoms else 1.0)
            fit = partial(self._settings.evidence, self.full, points, rng, advance=report)
            parts = [regions[i] for i in written]
            found = self._parts(parts, points, partial(fit, doubt=doubt), rng, report)
            sides.update(zip(written, found, strict=True))
        for i, atom in self._atoms.items():
            report = during(advance, atom.name, *((0.5, 1.0) if written or i else (0.05, 0.5)))
            sides[i] = atom.fit(Start.of(self.full, points, rng), rng, report)
        return Comparison(self.full, (sides[0], sides[1]), regions)

    def repeat(self, earlier: Sequence[Side | Start], rng: np.random.Generator) -> Comparison:
        """Each side is either known already, or is fitted from a start under another prior."""
        sides = {i: side for i, side in enumerate(earlier) if isinstance(side, Side)}
        starts = {i: start for i, start in enumerate(earlier) if isinstance(start, Start)}
        regions: tuple[Region | None, Region | None] = None, None
        if written := [i for i in starts if i not in self._atoms]:
            near = starts[written[0]]
            points = starting_points(self.full, near.values)
            regions = self._regions(points[None], rng)
            fit = partial(Refitting(self.full, points, self._settings, near.proposal).evidence, rng)
            parts = [regions[i] for i in written]
            found = self._parts(parts, points[None], fit, rng, lambda stage, done: None)
            sides.update(zip(written, found, strict=True))
        sides |= {i: atom.fit(starts[i], rng) for i, atom in self._atoms.items() if i in starts}
        return Comparison(self.full, (sides[0], sides[1]), regions)

    def _regions(
        self, points: Array, rng: np.random.Generator
    ) -> tuple[Region | None, Region | None]:
        null, other = (
            Region.of(self.full, given, points, rng) if callable(given) else None
            for given in self._given
        )
        if null is not None and self._given[1] is None:
            other = replace(null, name=f"the complement of {null.name}", is_complement=True)
        elif null and other and null.name == other.name:
            other = replace(other, name=other.name.replace("a region", "another region"))
        return null, other

    def _parts(
        self,
        regions: list[Region | None],
        points: Array,
        fit: Callable[[], Evidence],
        rng: np.random.Generator,
        advance: Advance,
    ) -> list[Side]:
        """Within a region the prior is the written one, cut down and scaled back up to 1."""
        full, settings = self.full, self._settings
        if any(regions):
            advance("the prior probability of the region", 0.0)
            at = np.median(np.concatenate(points), axis=0)
            prior = prior_shares(full, regions, at, settings, rng)
        # Between two regions the evidence of the whole cancels, unless one of them is integrated.
        evidence = fit()
        whole = Side.of("the model as written", full, evidence)
        if not any(regions):
            return [whole]
        advance("the posterior probability of the region", 0.6)
        posterior = posterior_shares(full, evidence, regions, settings, rng)
        errors = [prior.mcse, posterior.mcse, whole.mcse * (len(regions) == 1)]
        note = "Within a region the prior is the written one, cut down to it and scaled up to 1."
        return [
            replace(
                whole,
                name=region.name if region else whole.name,
                log_evidence=whole.log_evidence + posterior.log_values[i] - prior.log_values[i],
                mcse=float(np.linalg.norm(errors) / np.sqrt(len(regions))),
                points=posterior.points[i],
                log_prior_share=prior.log_values[i],
                log_posterior_share=posterior.log_values[i],
                notes=(note, *whole.notes),
                checks=(*whole.checks * (i == 0), _share_check(prior, posterior, i)),
            )
            for i, region in enumerate(regions)
        ]


def _share_check(prior: Shares, posterior: Shares, i: int) -> Check:
    def told(shares: Shares) -> str:
        value = shares.log_values[i]
        share = f"{np.exp(value):.3g}" if value > -700 else f"exp({value:.1f})"
        return f"{share} ({'integrated' if shares.integrated[i] else 'counted'})"

    return Check(
        "Region", True, f"holds {told(prior)} of the prior, {told(posterior)} after the data"
    )


def check_improper_cancel(models: Sequence[Audited], tested: Sequence[str]) -> None:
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
