"""A point hypothesis: derive its model from the user's, sample it and integrate it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmdecide.display import rounding
from pmdecide.errors import ConvergenceError, InputError, ModelError
from pmdecide.hypotheses.dragging import regressed_to_zero
from pmdecide.hypotheses.refitting import Refitting, Start, starting_points
from pmdecide.hypotheses.sides import Settings, Side
from pmdecide.model.audited import Audited
from pmdecide.model.collapse import nudged
from pmdecide.model.elements import element_names
from pmdecide.model.fixing import Fixed, fix, typical_values
from pmdecide.model.variables import Labels
from pmdecide.numerics.target import Advance, Array

MAX_NAMED = 4


class ImpossibleError(ModelError):
    """The data have no probability under an atom."""


class Atom:
    """The user's model with some values fixed. Making one checks it, and costs no sampling."""

    def __init__(self, full: Audited, values: Mapping[str, Any], settings: Settings) -> None:
        if not values:
            raise InputError("The hypothesis is an empty dict. Name a variable: {'delta': 0}.")
        if data := [v.name for v in full.model.data_vars if v.name in values]:
            raise InputError(
                f"{data[0]!r} is pm.Data, not a free variable, so it has no prior to put an atom "
                "in. To see how an answer moves with it, use prior_sensitivity."
            )
        self._settings = settings
        self.fixed: Fixed = fix(full.model, values, full.potentials)
        self.name = describe(full, self.fixed.values)
        check_not_recentred(full, self.fixed.values)
        self._notes = [*self._effects(), *check_support(full, self.fixed.values)]
        self.audited = settings.audit(self.fixed.model, potentials=self.fixed.potentials)

    def _effects(self) -> list[str]:
        names = ", ".join(map(repr, self.fixed.values))
        notes = [
            f"The atom replaces the prior of {names}. Every other prior stays as it is written, "
            "and is not conditioned on the atom."
        ]
        if self.fixed.collapsed:
            names = ", ".join(map(repr, self.fixed.collapsed))
            notes.append(f"With {self.name}, the prior of {names} shrinks to its centre.")
        return notes

    def fit(self, near: Start, rng: np.random.Generator, advance: Advance | None = None) -> Side:
        """From the written model's draws, or from those of this atom under another prior."""
        audited = self.audited
        start = self._moved(starting_points(audited, self.fixed.free_values(near.values)), near)
        self._check_improper_are_used(start)
        try:
            refitting = Refitting(audited, start, self._settings, near.proposal)
            evidence = refitting.evidence(rng, advance)
        except ConvergenceError as error:
            if np.isfinite(audited.target.log_density(np.vstack([start, audited.start]))).any():
                raise ConvergenceError(f"The model with {self.name} failed. {error}") from None
            raise self._impossible() from None
        if not np.isfinite(evidence.log_value):
            raise self._impossible()
        notes = (*self._notes, *evidence.notes)
        return Side.of(self.name, audited, evidence, atom=self.fixed.values, notes=notes)

    def _moved(self, start: Array, near: Start) -> Array:
        """Along their regression on the fixed values as far as the atom, if that suits them."""
        offsets = [
            near.values[name][:, ~np.ma.getmaskarray(atom)] - atom.compressed()
            for name, atom in self.fixed.values.items()
            if name in near.values
        ]
        if not offsets or not start.size or near.proposal:
            return start
        moved = regressed_to_zero(start, np.hstack(offsets))
        heights = [self.audited.periodic.log_density(x[::8]) for x in (start, moved)]
        return moved if np.mean(heights[1] > heights[0]) > 0.5 else start

    def _impossible(self) -> ModelError:
        return ImpossibleError(
            f"With {self.name} the data are impossible, or a distribution has an invalid "
            "parameter, so there is no finite Bayes factor. Choose a value under which the data "
            "could have been observed."
        )

    def _check_improper_are_used(self, start: Array) -> None:
        audited = self.audited
        for name in audited.findings.improper:
            moved = np.vstack([start[:8], audited.start])
            before = audited.target.log_density(moved)
            moved[:, audited.columns([name])[0]] += 1.0
            if np.isfinite(before).any() and (audited.target.log_density(moved) == before).all():
                raise ModelError(
                    f"With {self.name} the data say nothing about {name!r}, whose prior is "
                    f"improper, so the model has no posterior. Give {name!r} a proper prior."
                )


def labels_of(audited: Audited) -> Labels:
    return Labels.of(audited.model, audited.space.constrained_start)


def describe(full: Audited, atom: Mapping[str, np.ma.MaskedArray]) -> str:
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
            names = np.array(element_names(name, labels_of(full)))[
                ~np.ma.getmaskarray(value).ravel()
            ]
            parts += [f"{n} = {rounding.exact(x)}" for n, x in zip(names, given, strict=True)]
    return " and ".join(parts)


def check_not_recentred(full: Audited, names: Mapping[str, Any]) -> None:
    """Bambi reports another intercept than the one that has a prior."""
    if not full.bambi:
        return
    values = {name: value[None] for name, value in typical_values(full.model).items()}
    stored = full.labelled(values, 1)
    for name in names:
        if not np.allclose(stored[name].to_numpy()[0], values[name]):
            raise ModelError(
                f"Bambi puts the prior of {name!r} on its value at the mean of the predictors, "
                "and reports its value at zero. To test it, build the model with "
                "center_predictors=False."
            )


def check_support(full: Audited, atom: Mapping[str, np.ma.MaskedArray]) -> list[str]:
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
            raise InputError(
                f"{describe(full, {name: atom[name]})} is outside the values that {name!r} can "
                f"take (its transform is {transform.name!r}). Choose a value inside its support "
                "or on the boundary."
            )
        notes.append(f"The atom lies outside the bounds that the model gives {name!r}.")
    return notes
