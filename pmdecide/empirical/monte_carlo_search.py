"""Monte Carlo maximum likelihood: draw, climb while the weights hold good, and draw again.

Each round maximises a Monte Carlo likelihood that is anchored at the last round's result (Geyer and
Thompson 1992). Newton steps on fresh draws then bring the error down to its target, and the spread
of the draws' scores gives that error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.empirical.approximations import (
    Approximation,
    RegressionTransport,
    VariationalBound,
    can_regress,
)
from pmdecide.empirical.ascent import Optimum, Point, bfgs, with_axes
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.empirical.maximum import settle
from pmdecide.empirical.monte_carlo import LatentChains, MonteCarloLikelihood, efficiency
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.stats.mcse import mean_error
from pmdecide.target import Advance, Array

# The draws of one round, at least, and of one batch of the Newton steps, at most.
PILOT_DRAWS, BATCH_DRAWS = 768, 4000
# Enough to judge a scale or a variance.
FEW_DRAWS = 200
# The likelihood at the optimum also serves the profiles and the bridge, however few are returned.
MIN_FINAL_DRAWS = 2000
MAX_ROUNDS, MAX_NEWTON_STEPS, MAX_DRAWS = 40, 5, 100_000
# A round that gains more nats than this, or ends with less efficient weights, is not the last.
LAST_GAIN, LAST_EFFICIENCY = 0.3, 0.6
# The variance of a draw's score, per standard error, beyond which another transport is worth a try.
NOISY = 1.0
# In standard errors: a larger Monte Carlo error is refused, and a smaller Newton step is the last.
WORST_ERROR, LAST_STEP = 0.1, 0.12


@dataclass(frozen=True)
class MonteCarloMaximum:
    """`errors` are Monte Carlo errors as a root of their covariance. `draws` are at the optimum."""

    optimum: Optimum
    errors: Array
    likelihood: MonteCarloLikelihood
    draws: Array
    used: int


class MonteCarloSearch:
    """One search, and what it has learnt so far.

    Attributes
    ----------
    candidates
        Transports in order of preference. Later ones are fitted only if the earlier are poor.
    transport, noise
        The one in use, and the variance of a draw's score under it.
    fits
        The last fit of each transport, from which its next one starts.
    """

    def __init__(
        self,
        joint: Joint,
        candidates: Sequence[Approximation],
        rng: np.random.Generator,
        advance: Advance,
    ) -> None:
        self.joint, self.candidates, self.advance = joint, list(candidates), advance
        self.chains = LatentChains(joint, rng)
        self.transport: Approximation | None = candidates[0]
        self.noise = 0.0
        self.fits: dict[Approximation, Evaluation] = {}

    def run(
        self, start: Evaluation, basis: Array | None, target_mcse: float, draws: int
    ) -> MonteCarloMaximum:
        """`target_mcse` is in standard errors."""
        for round_ in range(MAX_ROUNDS):
            self.advance("climbing by Monte Carlo", 0.2 + 0.2 * round_ / (round_ + 2))
            count = int(np.clip(PILOT_DRAWS * self.noise * 2, PILOT_DRAWS, 4 * BATCH_DRAWS))
            likelihood, top = self._round(start, basis, count, basis is None or round_ % 3 == 0)
            if top.value > LAST_GAIN or efficiency(top.here) < LAST_EFFICIENCY:
                start, basis = top.here, top.basis
                continue
            recorded = _Recorded(self.joint, likelihood, [top.here])
            try:
                optimum = settle(recorded, top.here, top.basis)
            except (ConvergenceError, ModelError) as error:
                start, basis = recorded.records[-1], None
                if start.value < top.value + 0.02 and count >= PILOT_DRAWS * min(self.noise, 5):
                    # A transport that jumps between modes puts kinks where the likelihood has none.
                    if isinstance(error, ModelError) or self.transport not in self.candidates:
                        raise
                    self.candidates.remove(self.transport)
                    self.transport = next(iter(self.candidates), None)
                continue
            start, basis = optimum.here, None
            if efficiency(likelihood.at(optimum.hyper, optimum.here)) > 0.5:
                return self._finish(optimum, target_mcse, draws)
        raise self._too_noisy(f"the search was still moving after {MAX_ROUNDS} rounds")

    def _round(
        self, start: Evaluation, basis: Array | None, count: int, may_switch: bool
    ) -> tuple[MonteCarloLikelihood, Point]:
        """A likelihood from new draws, with the transport of least noise, and its maximum."""
        draws, size = self._draw(start, count), len(start.hyper)
        self.transport = self.transport and self.transport.relearnt(start.hyper, draws)
        likelihood = self._likelihood(self.transport, start, draws)
        if basis is None or basis.shape[1] < size:
            basis = _axes(likelihood, np.eye(size) if basis is None else basis)
        self.noise = _noise(likelihood, basis)
        if may_switch or np.isinf(self.noise):
            for transport in self._rivals(start.hyper, draws):
                rival = self._likelihood(transport, start, draws)
                if (noise := _noise(rival, basis)) < self.noise:
                    self.transport, self.noise, likelihood = transport, noise, rival
                    basis = _axes(likelihood, basis)
        if np.isinf(self.noise):
            raise ModelError(
                f"The range of a latent variable depends on {self.joint.listed()} "
                "in a way that its transform does not follow. State the bounds in its "
                "distribution, and keep the default transform."
            )
        return likelihood, bfgs(likelihood, Point(likelihood.anchor, basis), 2e-3)

    def _rivals(self, hyper: Array, draws: Array) -> Iterator[Approximation | None]:
        """Other ways to move the draws, for as long as the best so far is noisy."""
        flat = draws.reshape(-1, draws.shape[2])
        for transport in [*self.candidates, None]:
            if self.noise > NOISY and transport is not self.transport:
                yield transport
        # A variational fit is slow, and fails where a kink is sharp, so it always gets this rival.
        is_poor = self.noise > NOISY or isinstance(self.transport, VariationalBound)
        if is_poor and can_regress(flat):
            yield RegressionTransport.from_draws(self.joint, hyper, flat)

    def _finish(self, optimum: Optimum, target_mcse: float, draws: int) -> MonteCarloMaximum:
        """Newton steps, each from as many draws at one point as the target needs."""
        here, basis, free = optimum.here, optimum.basis, optimum.free
        used, covariance = 0, np.zeros((len(free),) * 2)
        for steps_left in range(MAX_NEWTON_STEPS if len(free) else 0, 0, -1):
            slopes, covariances, error = list[Array](), list[Array](), np.inf
            while not slopes or (error > 0.9 * target_mcse and used < MAX_DRAWS):
                self.advance("refining by Monte Carlo", 0.4 + 0.2 * used / (used + 2 * BATCH_DRAWS))
                wanted = 2 * self.noise / target_mcse**2
                points = self._draw(here, int(np.clip(wanted, PILOT_DRAWS, BATCH_DRAWS)))
                scores = self._likelihood(self.transport, here, points).controlled_scores(basis)
                used += len(scores)
                slopes.append(scores.mean(axis=0))
                covariances.append(_covariance_of_mean(scores.reshape(*points.shape[:2], -1)))
                covariance = np.mean(covariances, axis=0) / len(slopes)
                variances = np.diag(basis @ covariance @ basis.T)[free]
                error = np.sqrt((variances / optimum.errors[free] ** 2).max())
            slope = np.mean(slopes, axis=0)
            if not error < max(WORST_ERROR, target_mcse):
                raise self._too_noisy(
                    f"{used:,} draws leave an error of {error:.2g} standard errors"
                )
            here = Evaluation(here.hyper + basis @ slope, np.nan)
            if np.abs(slope).max() < max(LAST_STEP, 3 * error):
                break
            if steps_left == 1:
                raise self._too_noisy("its last steps did not shrink")
        self.advance("drawing the pseudo-posterior", 0.6)
        points = self._draw(here, max(draws, MIN_FINAL_DRAWS), thin=True)
        values, vectors = np.linalg.eigh(covariance)
        errors = basis @ (vectors * np.sqrt(np.maximum(values, 0)))
        likelihood = self._likelihood(self.transport, here, points)
        optimum = replace(optimum, here=likelihood.anchor)
        return MonteCarloMaximum(optimum, errors, likelihood, points, used)

    def _fit(self, transport: Approximation | None, where: Evaluation) -> Evaluation:
        if transport is None:
            return Evaluation(where.hyper, np.nan)
        last = self.fits.get(transport)
        if last is None or not np.array_equal(last.hyper, where.hyper):
            is_own = transport is self.transport and where.gaussian is not None
            self.fits[transport] = transport.at(where.hyper, where if is_own else last)
        return self.fits[transport]

    def _draw(self, where: Evaluation, count: int, thin: bool = False) -> Array:
        gaussians = (self._fit(candidate, where).gaussian for candidate in self.candidates)
        return self.chains.draw(where.hyper, next(filter(None, gaussians), None), count, thin=thin)

    def _likelihood(
        self, transport: Approximation | None, where: Evaluation, draws: Array
    ) -> MonteCarloLikelihood:
        fit = self._fit(transport, where)
        return MonteCarloLikelihood.from_draws(self.joint, transport, fit, draws)

    def _too_noisy(self, symptom: str) -> ConvergenceError:
        return ConvergenceError(
            f"The maximum in {self.joint.listed()} could not be located by "
            f"Monte Carlo: {symptom}. The marginal likelihood may be nearly flat. Name fewer "
            "variables, or also name any scale that is now integrated out."
        )


@dataclass(frozen=True, eq=False)
class _Recorded(Likelihood):
    """Adds each new highest value to `records`, so that a search that fails can go on from it."""

    likelihood: Likelihood
    records: list[Evaluation]

    tolerance = MonteCarloLikelihood.tolerance
    difference = MonteCarloLikelihood.difference

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        here = self.likelihood.at(hyper, near)
        if here.value > self.records[-1].value:
            self.records.append(here.as_warm_start())
        return here

    def gradient(self, here: Evaluation) -> Array | None:
        return self.likelihood.gradient(here)


def _axes(likelihood: MonteCarloLikelihood, guess: Array) -> Array:
    return with_axes(likelihood.thinned(FEW_DRAWS), Point(likelihood.anchor, guess)).basis


def _noise(likelihood: MonteCarloLikelihood, basis: Array) -> float:
    scores = likelihood.thinned(FEW_DRAWS).scores(basis)
    is_finite = np.isfinite(scores).all() and not _loses_draws(likelihood, basis)
    return float(scores.var(axis=0).max()) if is_finite else np.inf


def _loses_draws(likelihood: MonteCarloLikelihood, basis: Array) -> bool:
    """Draws that move across a wall are lost, while none come back over it: a biased slope."""
    anchor, move = likelihood.anchor.hyper, basis.sum(axis=1) / np.sqrt(basis.shape[1])
    move = 0.5 * move / likelihood.reach(move, 1.0)
    return any(np.isneginf(likelihood.log_weights(anchor + m)).any() for m in (move, -move))


def _covariance_of_mean(scores: Array) -> Array:
    flat = scores.reshape(-1, scores.shape[2])
    if not np.isfinite(flat).all():
        return np.full((flat.shape[1],) * 2, np.nan)
    inflation = mean_error(scores) / (flat.std(axis=0) + 1e-300)
    return np.atleast_2d(np.cov(flat.T)) * np.outer(inflation, inflation)
