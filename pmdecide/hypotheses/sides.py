"""What both sides of a test have in common, whether each is a point, a region or the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pmdecide.arguments import check_positive
from pmdecide.display.content import Check
from pmdecide.evidence.marginal import Evidence, log_evidence
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.integral import MAX_EVALUATIONS
from pmdecide.model.audited import Audited, audit
from pmdecide.model.resolve import pymc_model
from pmdecide.numerics.target import Advance, Array


@dataclass(frozen=True)
class Settings:
    """The user's options, which every model derived from theirs is treated with."""

    potentials: Mapping[str, str] | None
    backend: str | None
    target_mcse: float
    max_evaluations: int = MAX_EVALUATIONS

    def __post_init__(self) -> None:
        check_positive(target_mcse=self.target_mcse, max_evaluations=self.max_evaluations)

    def audit(self, model: Any, **options: Any) -> Audited:
        """Improper priors pass here. Whoever compares two models checks that they cancel."""
        options = {"potentials": self.potentials, "backend": self.backend} | options
        return audit(model, improper=[rv.name for rv in pymc_model(model).free_RVs], **options)

    @property
    def limits(self) -> dict[str, Any]:
        """For one of the two integrals of a Bayes factor, with its share of the error."""
        return {
            "target_mcse": self.target_mcse / np.sqrt(2),
            "max_evaluations": int(self.max_evaluations),
        }

    def evidence(
        self, audited: Audited, points: Array, rng: np.random.Generator, **options: Any
    ) -> Evidence:
        return log_evidence(audited, points, rng, **self.limits, **options)


@dataclass(frozen=True)
class Side:
    """A hypothesis, with its evidence and its posterior.

    Attributes
    ----------
    mcse
        This side's part of the error of the log Bayes factor. The parts add in squares.
    points
        Posterior draws in the coordinates of `audited`, shaped (chain, draw, size).
    atom
        The value of each fixed variable, masked where it is still free.
    log_prior_share, log_posterior_share
        How much of the written model's prior and posterior a region holds.
    proposal
        Fitted to the model's posterior, unless that had to be folded first.
    """

    name: str
    log_evidence: float
    mcse: float
    audited: Audited
    points: Array
    atom: Mapping[str, np.ma.MaskedArray] = field(default_factory=dict)
    log_prior_share: float = 0.0
    log_posterior_share: float = 0.0
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    proposal: Proposal | None = None

    @classmethod
    def of(cls, name: str, audited: Audited, evidence: Evidence, **fields: Any) -> "Side":
        checks = tuple(check for check in evidence.checks if check.name != "Precision")
        fields = {"notes": evidence.notes, "checks": checks} | fields
        if evidence.fit.target is audited.target:
            fields["proposal"] = evidence.integral.proposal
        points = evidence.integral.points
        return cls(name, evidence.log_value, evidence.mcse, audited, points, **fields)

    def checks_of(self, owner: str) -> list[Check]:
        return [replace(check, name=f"{check.name}, {owner}") for check in self.checks]


def reader(
    audited: Audited, names: Sequence[str]
) -> Callable[[Array, np.random.Generator | None, bool], dict[str, Any]]:
    """From points to the values of some variables, with no work spent on any other."""
    function = audited.space.values_of(names)

    def read(points: Array, rng: np.random.Generator | None, prior: bool) -> dict[str, Any]:
        return dict(zip(names, function(audited.in_space(points, rng, prior=prior)), strict=True))

    return read


def during(advance: Advance, what: str, start: float, end: float) -> Advance:
    """Progress within one part of a longer job."""
    return lambda stage, done: advance(f"{what}, {stage}", start + (end - start) * done)
