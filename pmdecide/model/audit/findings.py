"""Go through a model's variables and Potentials, and collect what is wrong with its density."""

from collections.abc import Collection, Iterable, Mapping
from math import lgamma, prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pmdecide.errors import ModelError
from pmdecide.model.audit import constants, refusals, transforms, validity
from pmdecide.model.audit.distribution import IMPROPER, Distribution, kinds
from pmdecide.model.audit.propriety import unbounded
from pmdecide.model.audit.refusals import likelihood_note
from pmdecide.model.snapshot import FrozenSpace
from pmdecide.model.variables import parents

IMPROPER_NOTE = "The prior of {!r} is improper, and is taken as it is written."


class Findings:
    """The terms of a model's log density, corrected where a closed form allows it.

    Attributes
    ----------
    terms, prior_terms
        Tensors by the name of their variable or Potential: all of them, and those of the prior.
    log_masses
        For each variable, the closed form that was divided out of its terms.
    cut
        The variables whose transform may reach only part of their support.
    restricted, unnormalised, invalid
        What makes the rest of the prior's mass unknown, with the prior Potentials: variables that a
        transform cuts down, those whose density has no known constant, and failing checks.
    weighted
        The variables that this unknown mass is an integral over, parents first.
    improper
        The variables whose improper prior was allowed.
    """

    def __init__(
        self,
        space: FrozenSpace,
        roles: Mapping[str, str],
        allowed: Collection[str],
        pinned: set[str],
    ) -> None:
        self.space, self.model, self._pinned = space, space.model, pinned
        model = space.model
        self._free = [rv for rv in model.free_RVs if rv.name not in pinned]
        self._named = {*model.basic_RVs, *(model[name] for name in pinned)}
        self.notes: list[str] = []
        self.log_masses: dict[str, Any] = {}
        self.cut: list[str] = []
        self.restricted: list[str] = []
        self.unnormalised: list[str] = []
        self.circular: list[str] = []
        self.potentials = [name for name, role in roles.items() if role == "prior"]
        raw = {name: term for name, term in space.log_terms.items() if name not in pinned}
        refusals.check_deterministic(raw)
        self.terms = {name: [term] for name, term in raw.items()}
        self._drop_constant_potentials()
        distributions = [Distribution(model, rv) for rv in self._free]
        for distribution in distributions:
            self._audit_free(distribution)
        self._audit_likelihood(roles)
        self.prior_terms = {d.name: self._prior_terms(d) for d in distributions}
        self.prior_terms |= {name: self.terms[name] for name in self.potentials}
        self.improper = self._find_improper(allowed)
        self.invalid = self._find_invalid(raw)
        self.weighted, self.mass_depends_on = self._find_weighted()

    @property
    def validity_terms(self) -> list[Any]:
        return [pt.switch(test, -np.inf, 0.0) for test in self.invalid.values()]

    def above(self, names: Iterable[str]) -> set[str]:
        """The names, with the free and pinned variables that their prior depends on."""
        found, waiting = set(), list(names)
        while waiting:
            found.add(name := waiting.pop())
            if name not in self._pinned:
                waiting += self._parents(name) - found
        return found

    def _parents(self, name: str) -> set[str]:
        variable = self.model[name]
        return {v.name for v in parents(variable, self._named) if v not in self.model.observed_RVs}

    def _drop_constant_potentials(self) -> None:
        """One that involves pinned variables alone is their own prior, which is left out."""
        for name in [name for name in self.potentials if self._parents(name) <= self._pinned]:
            self.potentials.remove(name)
            del self.terms[name]

    def _divide(self, name: str, log_mass: Any, note: str) -> None:
        (tensor,) = self.space.symbolic([pt.as_tensor(log_mass)])
        (value,) = self.space.function([tensor])(self.space.start)
        if np.abs(value) < 1e-12 and not self._parents(name) & self._pinned:
            return
        self.terms[name].append(-tensor)
        if self.model[name] in self._free:
            self.log_masses[name] = self.log_masses.get(name, 0.0) + tensor
        self.notes.append(note)

    def _correct_constant(self, distribution: Distribution) -> None:
        if distribution.has_default_start:
            self.notes.append(
                f"{distribution.name!r} starts from Normal(0, 100), which is PyMC's default "
                "init_dist. That scale enters the answer."
            )
        excess = constants.log_excess(distribution, set(self._free))
        if excess is not None:
            name = distribution.name
            (count,) = self.space.function([self.terms[name][0].size])(self.space.start)
            note = f"The constant that PyMC's density of {name!r} lacks or has wrong is put right."
            self._divide(name, excess * int(count[0]), note)

    def _audit_free(self, distribution: Distribution) -> None:
        name = distribution.name
        refusals.check_free(distribution)
        if distribution.is_discrete:
            restriction = transforms.Restriction()
        else:
            restriction = transforms.restriction_of(distribution)
        if transforms.image(restriction.base) == "circle":
            self.circular.append(name)
        self._correct_constant(distribution)
        is_unknown = distribution.has_own_logp or constants.lacks_jacobian(distribution)
        if distribution.has(IMPROPER) or is_unknown or restriction.unknown:
            self.unnormalised.append(name)
        elif restriction.narrows or restriction.ordered:
            self._renormalise(distribution, restriction)

    def _renormalise(self, distribution: Distribution, cut: transforms.Restriction) -> None:
        name = distribution.name
        log_mass: Any = 0.0
        self.cut.append(name)
        if cut.narrows:
            log_mass = transforms.log_mass_between_bounds(distribution, cut.base, set(self._free))
        if log_mass is not None and cut.ordered:
            *rows, length = self.space.layout.shapes[name]
            exchangeable = transforms.is_exchangeable(distribution, cut.base, self.space)
            log_mass = log_mass - prod(rows) * lgamma(length + 1) if exchangeable else None
        if log_mass is None:
            self.restricted.append(name)
        else:
            note = (
                f"A transform restricts the prior of {name!r}, so it is divided by its exact mass."
            )
            self._divide(name, log_mass, note)

    def _audit_likelihood(self, roles: Mapping[str, str]) -> None:
        for rv in self.model.observed_RVs:
            distribution = Distribution(self.model, rv)
            self._correct_constant(distribution)
            if distribution.has(IMPROPER):
                raise _improper_error(rv.name, "observed variable")
            if distribution.has_own_logp:
                self.notes.append(f"The logp of {rv.name!r} is taken to have all its constants.")
        likelihoods = [p for p in self.model.potentials if roles[p.name] == "likelihood"]
        self.notes += map(likelihood_note, likelihoods)

    def _prior_terms(self, distribution: Distribution) -> list[Any]:
        """The missing part of a vector is scored with its observed part, and has no prior."""
        if "PartialObservedRV" not in kinds(distribution.node.op) or distribution.is_discrete:
            return self.terms[distribution.name]
        return [-0.5 * (self.space.inputs[distribution.name] ** 2 + np.log(2 * np.pi))]

    def _find_improper(self, allowed: Collection[str]) -> list[str]:
        touched = set().union(*map(self._parents, self.potentials))
        flat = [
            n for n in self.unnormalised if Distribution(self.model, self.model[n]).has(IMPROPER)
        ]
        found = set(flat) - touched
        doubtful = [n for n in self.unnormalised if n not in {*found, *self.space.discrete_names}]
        if doubtful:
            terms = [t for name in (*doubtful, *self.potentials) for t in self.terms[name]]
            found |= unbounded(self.space, terms, doubtful)
        improper = [name for name in self.unnormalised if name in found]
        for name in improper:
            refusals.check_flat_kind(Distribution(self.model, self.model[name]))
            if name not in allowed:
                raise _improper_error(name, "prior of")
            self.unnormalised.remove(name)
            self.notes.append(IMPROPER_NOTE.format(name))
        held = found | self._pinned
        self.potentials = [name for name in self.potentials if not self._parents(name) <= held]
        return improper

    def _reads(self, tensor: Any) -> set[str]:
        used = set(ancestors([tensor]))
        return {name for name, x in self.space.inputs.items() if x in used}

    def _find_invalid(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        held = {*self.improper, *self._pinned}
        found = validity.violations(self.space, {n: t for n, t in raw.items() if n in self.terms})
        return {name: test for name, test in found.items() if not self._reads(test) <= held}

    def _find_weighted(self) -> tuple[list[str], frozenset[str]]:
        checked = set().union(*map(self._reads, self.invalid.values()))
        involved = self.above([*self.restricted, *self.unnormalised, *self.potentials, *checked])
        if shared := [name for name in self.improper if name in involved]:
            raise ModelError(
                f"The prior of {shared[0]!r} is improper, and the mass of another prior may depend "
                "on it, through a transform, a Potential or a parameter that can be invalid. Give "
                f"{shared[0]!r} a proper prior."
            )
        weighted = [rv.name for rv in self._free if rv.name in involved]
        return weighted, frozenset(involved & self._pinned)


def _improper_error(name: str, kind: str) -> ModelError:
    return ModelError(
        f"The {kind} {name!r} is improper (flat, or with a flat part, or it does not fall off), so "
        "the marginal likelihood has an arbitrary constant. Give it a proper distribution. Only a "
        "nuisance variable that both sides of a bayes_factor share may have an improper prior."
    )
