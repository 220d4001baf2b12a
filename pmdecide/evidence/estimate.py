"""The evidence of an audited model, from points of its posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.display.content import Check
from pmdecide.evidence.prior import Mass, log_prior_mass
from pmdecide.evidence.underflow import check_computable
from pmdecide.inference.bridge import LEAST_OVERLAP
from pmdecide.inference.budget import MAX_EVALUATIONS, minor_share, remaining_share
from pmdecide.inference.diagnostics import MAX_RHAT
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.model.audited import Audited
from pmdecide.model.fitted import Fitted, fitted
from pmdecide.numerics.target import Advance, Array


@dataclass(frozen=True)
class Evidence:
    """A log marginal likelihood: the log integral less the prior's estimated log mass.

    `integral.points` are posterior draws. `fit` is what `integral.proposal` was fitted to.
    """

    log_value: float
    mcse: float
    integral: Integral
    mass: Mass
    notes: tuple[str, ...]
    checks: tuple[Check, ...]
    fit: Fitted


def log_evidence(
    audited: Audited,
    points: Array,
    rng: np.random.Generator,
    *,
    target_mcse: float = 0.01,
    max_evaluations: int = MAX_EVALUATIONS,
    advance: Advance | None = None,
    doubt: str = "",
    integrate: Callable[..., Integral] = log_integral,
) -> Evidence:
    """Integrate from points shaped (chain, draw, size). `doubt` is a reason to sample afresh."""
    notes = list(audited.notes)
    if advance and audited.findings.weighted:
        advance("normalising the prior", 0.05)
    mass = log_prior_mass(audited, rng, minor_share(target_mcse))
    if abs(mass.log_value) > 1e-9:
        notes.append(_mass_note(audited, mass))
    check_computable(audited, points)
    fit = fitted(audited, points)
    notes += fit.notes
    integral = integrate(
        fit.target,
        fit.points,
        rng=rng,
        target_mcse=remaining_share(target_mcse, mass.mcse),
        max_evaluations=max_evaluations,
        advance=advance,
        doubt=doubt or fit.doubt,
    )
    if integral.resampled:
        check_computable(audited, integral.points)
    fit = replace(fit, points=integral.points, doubt="")
    integral = replace(integral, points=fit.restored(fit.points, rng, every=False))
    mcse = float(np.hypot(integral.mcse, mass.mcse))
    checks = _checks(integral, mcse, target_mcse)
    return Evidence(
        integral.log_value - mass.log_value, mcse, integral, mass, (*notes,), checks, fit
    )


def _mass_note(audited: Audited, mass: Mass) -> str:
    findings = audited.findings
    causes = [
        *(f"the transform of {name!r}" for name in findings.restricted),
        *(f"the density of {name!r}" for name in findings.unnormalised),
        *(f"the Potential {name!r}" for name in findings.potentials),
        *(f"values that are invalid for {name!r}" for name in findings.invalid),
    ]
    return (
        f"The prior is not normalised, through {' and '.join(causes)}. It is divided as a whole by "
        f"its estimated mass (log mass {mass.log_value:.3f} ± {mass.mcse:.3f})."
    )


def _checks(integral: Integral, mcse: float, target_mcse: float) -> tuple[Check, ...]:
    precision = Check("Precision", mcse <= target_mcse, f"error {mcse:.2g}, target {target_mcse:g}")
    if not integral.points.shape[2]:
        return (precision,)
    overlap = (
        f"{integral.overlap:.0%} between proposal and posterior, worth "
        f"{integral.effective_overlap:,.0f} draws ({LEAST_OVERLAP} needed)"
    )
    chains = f"R-hat {integral.rhat:.3f} (limit {MAX_RHAT})"
    if integral.resampled:
        chains += f", after further sampling, because {integral.resampled}"
    return precision, Check("Overlap", True, overlap), Check("Chains", True, chains)
