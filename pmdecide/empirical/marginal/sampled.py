"""Maximise by Monte Carlo: draw, climb while the moved draws hold good, and draw again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.empirical.marginal.chains import LatentChains
from pmdecide.empirical.marginal.climb import climb, with_axes
from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint, listed
from pmdecide.empirical.marginal.maximum import settle
from pmdecide.empirical.marginal.moved import Moved
from pmdecide.empirical.marginal.peak import Peak, Point
from pmdecide.empirical.marginal.regressed import DRAWS_PER_COORDINATE, Regressed
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.numerics.means import mean_error
from pmdecide.numerics.target import Advance, Array

PILOT = 768
BATCH = 4000
MAX_ROUNDS = 40
MAX_DRAWS = 100_000
# The variance of a draw's score, per standard error, beyond which another guide is worth a try.
NOISY = 1.0
WORST_ERROR = 0.1


@dataclass(frozen=True)
class Sampled:
    """`errors` are Monte Carlo errors as a root of their covariance. `draws` are at the peak."""

    peak: Peak
    errors: Array
    surface: Moved
    draws: Array
    used: int


class SampledSearch:
    """`guides` are in order of preference. Later ones are fitted only if the earlier are poor."""

    def __init__(
        self,
        joint: Joint,
        guides: Sequence[Guide],
        rng: np.random.Generator,
        advance: Advance,
    ) -> None:
        self.joint, self.guides, self.advance = joint, list(guides), advance
        self.chains = LatentChains(joint, rng)
        self.guide = next(iter(guides), None)
        self.noise = 0.0

    def run(self, hyper: Array, basis: Array | None, target: float, draws: int) -> Sampled:
        """`target` is the Monte Carlo error to reach, in standard errors."""
        for round_ in range(MAX_ROUNDS):
            self.advance("climbing by Monte Carlo", 0.2 + 0.2 * round_ / (round_ + 2))
            count = int(np.clip(PILOT * self.noise * 2, PILOT, 4 * BATCH))
            surface, top = self._pilot(hyper, basis, count, choose=basis is None or round_ % 3 == 0)
            if top.value > 0.3 or surface.efficiency(top.hyper) < 0.6:
                hyper, basis = top.hyper, top.basis
                continue
            try:
                peak = settle(surface, top.hyper, top.basis)
            except (ConvergenceError, ModelError) as error:
                if surface.best[0] < top.value + 0.02 and count >= PILOT * min(self.noise, 5):
                    # A guide that jumps between modes puts kinks where the surface has none.
                    if isinstance(error, ModelError) or self.guide not in self.guides:
                        raise
                    self.guides.remove(self.guide)
                    self.guide = next(iter(self.guides), None)
                hyper, basis = surface.best[1], None
                continue
            hyper, basis = peak.hyper, None
            if surface.efficiency(hyper) > 0.5:
                return self._finish(peak, target, draws)
        raise self._too_noisy(f"the search was still moving after {MAX_ROUNDS} rounds")

    def _draw(self, hyper: Array, count: int, thin: bool = False) -> Array:
        gaussian = next((g for guide in self.guides if (g := guide.fit(hyper).gaussian)), None)
        return self.chains.draw(hyper, gaussian, count, thin=thin)

    def _moved(self, hyper: Array, draws: Array, guide: Guide | None) -> Moved:
        usable = guide if guide and guide.fit(hyper).gaussian else None
        return Moved(self.joint, usable, hyper, draws.reshape(-1, draws.shape[2]))

    def _pilot(
        self, hyper: Array, basis: Array | None, count: int, choose: bool
    ) -> tuple[Moved, Point]:
        draws, everything = self._draw(hyper, count), np.arange(len(hyper))
        surface = self._moved(hyper, draws, self.guide)
        start = Point(hyper, 0.0, np.eye(len(hyper)) if basis is None else basis)
        if basis is None or basis.shape[1] < len(hyper):
            start = with_axes(surface.thinned(200), start, everything)
        self.noise = _noise(surface, start.basis)
        for guide in self._rivals(hyper, draws) if choose or np.isinf(self.noise) else []:
            if guide is not self.guide:
                rival = self._moved(hyper, draws, guide)
                if (noise := _noise(rival, start.basis)) < self.noise:
                    self.guide, self.noise, surface = guide, noise, rival
                    start = with_axes(surface.thinned(200), start, everything)
        if np.isinf(self.noise):
            raise ModelError(
                f"The range of a latent variable depends on {listed(self.joint)} "
                "in a way that its transform does not follow. State the bounds in its "
                "distribution, and keep the default transform."
            )
        return surface, climb(surface, start, 2e-3)

    def _rivals(self, hyper: Array, draws: Array) -> Iterator[Guide | None]:
        """Other ways to move the draws, for as long as the best so far is noisy."""
        flat = draws.reshape(-1, draws.shape[2])
        for guide in [*self.guides, None]:
            if self.noise > NOISY:
                yield guide
        if self.noise > NOISY and len(flat) > DRAWS_PER_COORDINATE * flat.shape[1]:
            yield Regressed(self.joint, hyper, flat)

    def _finish(self, peak: Peak, target: float, draws: int) -> Sampled:
        """Newton steps, each from as many draws at one point as the target needs."""
        used, covariance = 0, np.zeros((len(peak.free),) * 2)
        for _ in range(5 if len(peak.free) else 0):
            slopes, covariances, error = list[Array](), list[Array](), np.inf
            while not slopes or (error > 0.9 * target and used < MAX_DRAWS):
                self.advance("refining by Monte Carlo", 0.4 + 0.2 * used / (used + 2 * BATCH))
                wanted = 2 * self.noise / target**2
                points = self._draw(peak.hyper, int(np.clip(wanted, PILOT, BATCH)))
                scores = self._moved(peak.hyper, points, self.guide).controlled_scores(peak.basis)
                used += len(scores)
                slopes.append(scores.mean(axis=0))
                covariances.append(_covariance_of_mean(scores.reshape(*points.shape[:2], -1)))
                covariance = np.mean(covariances, axis=0) / len(slopes)
                shifts = np.diag(peak.basis @ covariance @ peak.basis.T)[peak.free]
                error = np.sqrt((shifts / (peak.basis[peak.free] ** 2).sum(axis=1)).max())
            slope = np.mean(slopes, axis=0)
            if not error < max(WORST_ERROR, target):
                raise self._too_noisy(
                    f"{used:,} draws leave an error of {error:.2g} standard errors"
                )
            peak = replace(peak, hyper=peak.hyper + peak.basis @ slope)
            if np.abs(slope).max() < max(0.12, 3 * error):
                break
        else:
            if len(peak.free):
                raise self._too_noisy("its last steps did not shrink")
        self.advance("drawing the pseudo-posterior", 0.6)
        points = self._draw(peak.hyper, max(draws, 2000), thin=True)
        values, vectors = np.linalg.eigh(covariance)
        errors = peak.basis @ (vectors * np.sqrt(np.maximum(values, 0)))
        surface = self._moved(peak.hyper, points, self.guide)
        return Sampled(replace(peak, value=0.0), errors, surface, points, used)

    def _too_noisy(self, symptom: str) -> ConvergenceError:
        return ConvergenceError(
            f"The maximum in {listed(self.joint)} could not be located by "
            f"Monte Carlo: {symptom}. The marginal likelihood may be nearly flat. Name fewer "
            "variables, or also name any scale that is now integrated out."
        )


def _noise(surface: Moved, basis: Array) -> float:
    scores = surface.thinned(250).scores(basis)
    is_finite = np.isfinite(scores).all() and not _loses_draws(surface, basis)
    return float(scores.var(axis=0).max()) if is_finite else np.inf


def _loses_draws(surface: Moved, basis: Array) -> bool:
    """Draws that move across a wall are lost, while none come back over it: a biased slope."""
    move = basis.sum(axis=1) / np.sqrt(basis.shape[1])
    move = 0.5 * move / surface.reach(move, 1.0)
    return any(np.isneginf(surface.log_weights(surface.anchor + m)).any() for m in (move, -move))


def _covariance_of_mean(scores: Array) -> Array:
    flat = scores.reshape(-1, scores.shape[2])
    if not np.isfinite(flat).all():
        return np.full((flat.shape[1],) * 2, np.nan)
    inflation = mean_error(scores) / (flat.std(axis=0) + 1e-300)
    return np.atleast_2d(np.cov(flat.T)) * np.outer(inflation, inflation)
