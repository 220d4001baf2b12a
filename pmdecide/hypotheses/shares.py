"""How much of a prior or a posterior lies in each of two regions.

Draws are counted where that reaches the precision. A region that holds too few of them is sampled
on its own, and integrated by the bridge.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.evidence.marginal import Evidence
from pmdecide.evidence.prior import log_prior_mass, prior_points
from pmdecide.hypotheses.regions import Region
from pmdecide.hypotheses.sides import Settings
from pmdecide.hypotheses.tally import KEPT_DRAWS, Regions, Shares, Tally
from pmdecide.inference.hmc import continued_chains
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.inference.targets import Pinned
from pmdecide.model.audited import Audited
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

# Below this share, integrating a posterior's region costs less than counting.
RARE = 0.1
# Precision beyond the target is taken until this many numbers have been worked through.
CHEAP_WORK = 50_000_000


def posterior_shares(
    audited: Audited,
    evidence: Evidence,
    regions: Regions,
    settings: Settings,
    rng: np.random.Generator,
) -> Shares:
    fit, whole = evidence.fit, evidence.integral

    def batches() -> Iterator[tuple[Array, int]]:
        while not audited.layout.size:
            yield np.empty((KEPT_DRAWS, 0)), KEPT_DRAWS
        for points, evaluations in continued_chains(fit.target, whole.proposal, fit.points, rng):
            yield fit.restored(points, rng), evaluations

    relabelled = {name for fold in fit.folds for name in fold.symmetry.names}
    tally, target_mcse = Tally(regions, rng, relabelled, prior=False), settings.target_mcse
    cheap, most = (
        CHEAP_WORK / (audited.observed.count + audited.layout.size + 1),
        settings.max_evaluations,
    )
    tally.count(batches(), 0.4 * target_mcse, 0.7 * target_mcse, cheap, most, RARE)
    target = Pinned(fit.target, audited.start[0], np.arange(audited.layout.size))
    typical = fit.points.reshape(fit.points.shape[0] * fit.points.shape[1], -1)
    found = tally.finish(target, typical, lambda: (whole.log_value, whole.mcse), settings, 0.5)
    pairs = zip(found.points, found.integrated, strict=True)
    return replace(found, points=[fit.restored(x, rng) if folded else x for x, folded in pairs])


def prior_shares(
    audited: Audited, regions: Regions, at: Array, settings: Settings, rng: np.random.Generator
) -> Shares:
    """`at` is a point that gives values to variables with an improper prior."""
    findings, size = audited.findings, max(1, audited.space.layout.size)
    for region in filter(None, regions):
        _check_proper(audited, region, at)
    involved = findings.above(findings.weighted).union(*(r.sources for r in regions if r))
    count = CHAINS_RETURNED * max(KEPT_DRAWS // 4, min(16_000, MEMORY_ELEMENTS // size // 4))

    def batches() -> Iterator[tuple[Array, int]]:
        while True:
            yield prior_points(audited, rng, count, at, only=involved).reshape(count, -1), count

    tally, target_mcse = Tally(regions, rng, set(), prior=True), settings.target_mcse
    # Draws of a prior that has to be weighted are never cheap.
    cheap = 0 if findings.weighted else CHEAP_WORK / 4 / size
    most = settings.max_evaluations
    tally.count(batches(), 0.25 * target_mcse, 0.5 * target_mcse, cheap, most, RARE / 4)
    names = [name for name in findings.prior_terms if name in involved - {*findings.improper}]
    target = Pinned(audited.prior_of([*names, *findings.potentials]), at, audited.columns(names))

    def log_total() -> tuple[float, float]:
        mass = log_prior_mass(audited, rng, 0.25 * target_mcse)
        return mass.log_value, mass.mcse

    return tally.finish(target, tally.first, log_total, settings, 0.4)


def _check_proper(audited: Audited, region: Region, at: Array) -> None:
    """A region may involve an improper variable that can't move a draw across its edge."""
    for name in sorted(region.sources.intersection(audited.findings.improper)):
        columns, verdicts = audited.columns([name]), []
        for shift in (0.0, 3.0, -3.0, 30.0, -30.0, 1e12, -1e12):
            point, rng = np.array(at), fixed_stream()
            point[columns] += shift * np.linspace(1, 2, len(columns))
            # So far out, a scale overflows or vanishes.
            if not shift or np.isfinite(audited.periodic.log_density(point[None]))[0]:
                points = prior_points(audited, rng, 400, point, only=region.sources).reshape(
                    400, -1
                )
                verdicts.append(region.holds(points, rng, prior=True))
        if name in region.reads or (np.array(verdicts) != verdicts[0]).any():
            raise ModelError(
                f"The region depends on {name!r}, whose prior is improper, so it has no prior "
                f"probability and no Bayes factor. Give {name!r} a proper prior, or test on the "
                "posterior alone, with decide and losses.hypothesis."
            )
