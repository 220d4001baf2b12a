"""The maximum of a Monte Carlo likelihood: draw, climb, and draw again.

The search goes in rounds, each anchored at the last one's result. Newton steps on fresh draws then
bring the error down to its target, and the spread of the draws' scores gives that error. Where
Laplace's approximation is a close guide, as in most generalised linear mixed models, those steps
start from its maximum and no rounds are needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.empirical.approximations import (
    WELL_DETERMINED,
    Approximation,
    LaplaceLikelihood,
    RegressionTransport,
    VariationalBound,
    draws_to_regress,
)
from pmdecide.empirical.bfgs import Optimum, Point, bfgs, with_diagonal_basis
from pmdecide.empirical.chains import LatentChains
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import (
    Evaluation,
    Likelihood,
)
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood, efficiency
from pmdecide.empirical.multistart import settle
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.stats.mcse import mean_error
from pmdecide.streams import stream
from pmdecide.target import Advance, Array

# The draws of one round, at least, and of one batch of the Newton steps, at most.
PILOT_DRAWS, BATCH_DRAWS = 768, 4000
# Enough to judge a scale or a variance.
FEW_DRAWS = 200
# The likelihood at the optimum also serves the profiles and the bridge, however few are returned.
MIN_FINAL_DRAWS = 2000
# Each is many times what a maximum that exists takes. The draws give 0.008 from a noise of 6.
MAX_ROUNDS, MAX_NEWTON_STEPS, MAX_DRAWS = 40, 5, 100_000
# A search that is stuck goes back to the round before and draws afresh, at most this often.
MAX_RETREATS = 2
# A round that gains more nats than this, or ends with less efficient weights, is not the last.
LAST_GAIN, LAST_EFFICIENCY = 0.3, 0.6
# In nats: a round's climb stops this near its top, and a failed search that gains less is stuck.
ROUND_PRECISION, STUCK = 2e-3, 0.02
# An error is itself estimated, so draws are planned for this share of its target, with a margin.
AIM, EXTRA = 0.9, 1.1
# The variance of a draw's score, per standard error, beyond which another transport is worth a try.
NOISY = 1.0
# In standard errors: a larger Monte Carlo error is refused, and a smaller Newton step is the last.
WORST_ERROR, LAST_STEP = 0.1, 0.12
# A close guide has scores of less variance than this, and its maximum is this near in each log.
GUIDED_NOISE, GUIDED_REACH = 0.5, 0.3
# In a close guide's units, chains settle within about five moves.
GUIDED_WARMUP = 10
# Along a boundary's direction: where the guide has fallen by about 0.002 and by about 0.1.
OFF_THE_BOUNDARY = (4.0, 8.0)
# The information is measured on enough draws for this relative error, and on no fewer than these.
INFORMATION_ERROR, FEWEST_FOR_INFORMATION = 0.02, 48
# Of draws that fall away exponentially from a wall, 13% have a mirror image beyond it. Overflow in
# a long tail takes far fewer than this share.
BEYOND_A_WALL = 0.05


@dataclass(frozen=True, eq=False)
class FinalDraws:
    """The draws at an optimum, made when they are first needed, and the likelihood about it.

    `fit` is the transport's there, and the chains move in the units of `gaussian`.
    """

    chains: LatentChains
    transport: Approximation | None
    fit: Evaluation
    gaussian: Gaussian | None
    count: int
    seed: int

    @cached_property
    def _points(self) -> Array:
        chains = self.chains.forked(stream(self.seed, "final draws"))
        return chains.draw(self.fit.hyper, self.gaussian, self.count)

    @cached_property
    def likelihood(self) -> MonteCarloLikelihood:
        joint = self.chains.joint
        return MonteCarloLikelihood.from_draws(joint, self.transport, self.fit, self._points)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self._points


@dataclass(frozen=True)
class MonteCarloMaximum:
    """`errors` are Monte Carlo errors as a root of their covariance."""

    optimum: Optimum
    errors: Array
    final: FinalDraws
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
    latest
        The hyperparameters at which it last drew, and those draws.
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
        self.latest: tuple[Array, Array] | None = None

    def from_guide(
        self, guide: Optimum, target_mcse: float, draws: int
    ) -> MonteCarloMaximum | None:
        """Newton steps from `guide`, the first candidate's maximum. None if it is not close."""
        if not guide.basis.size:
            # With all on a boundary, there are no scores by which to judge it.
            return None
        optimum, self.chains.warmup = guide, GUIDED_WARMUP
        # The information about a weak scale changes by several percent over even a short step.
        is_weak = self.candidates[0].reach(guide.basis).max() > WELL_DETERMINED
        for _ in range(MAX_NEWTON_STEPS):
            self.advance("correcting by Monte Carlo", 0.3)
            points = self._draw(optimum.here, FEW_DRAWS)
            likelihood = self._likelihood(self.transport, optimum.here, points)
            scores = likelihood.scores(optimum.basis)
            self.noise, slope = float(scores.var(axis=0).max()), scores.mean(axis=0)
            hyper = optimum.hyper + optimum.basis @ slope
            if not (
                self.noise < GUIDED_NOISE and likelihood.reach(hyper - guide.hyper) < GUIDED_REACH
            ):
                return None
            margin = 2 * np.sqrt(self.noise / len(scores))
            # More draws are made here only if they are likely to show that this step is the last.
            longest = LAST_STEP + margin if optimum is not guide else LAST_STEP - margin
            if np.abs(slope).max() < longest and not (is_weak and optimum is guide):
                break
            optimum = replace(optimum, here=Evaluation(hyper, np.nan))
        else:
            return None
        if _loses_draws(likelihood.thinned(FEWEST_FOR_INFORMATION), guide.basis):
            return None
        if not self._keeps_boundaries(likelihood, optimum):
            return None
        if (update := _to_standard_errors(likelihood, optimum.basis, self.noise)) is None:
            return None
        first = likelihood.controlled(scores, optimum.basis) @ update
        optimum = replace(optimum, basis=optimum.basis @ update)
        return self._newton_steps(optimum, target_mcse, draws, first.reshape(*points.shape[:2], -1))

    def _keeps_boundaries(self, likelihood: MonteCarloLikelihood, optimum: Optimum) -> bool:
        """Whether the likelihood falls away from each of them about as its guide's does."""
        guide, anchor = self.candidates[0], likelihood.anchor
        top = self._fit(guide, optimum.here)
        for way, length in product(optimum.limits.values(), OFF_THE_BOUNDARY):
            hyper = optimum.hyper - length * way
            expected = top.value - guide.at(hyper, top).value
            fall = anchor.value - likelihood.at(hyper, anchor).value
            if not 0 < expected / 2 < fall < 2 * expected:
                return False
        return True

    def in_rounds(
        self, start: Evaluation, basis: Array | None, target_mcse: float, draws: int
    ) -> MonteCarloMaximum:
        """`target_mcse` is in standard errors."""
        try:
            return self._climb(start, basis, target_mcse, draws)
        except ConvergenceError as error:
            # A wall shows in many ways: chains that stick, a transport that fails, a kink.
            if self.latest and _is_walled(self.joint, *self.latest):
                raise self._at_a_wall() from error
            raise

    def _climb(
        self, start: Evaluation, basis: Array | None, target_mcse: float, draws: int
    ) -> MonteCarloMaximum:
        fewest, anchors, retreats = PILOT_DRAWS, [start], 0
        needed = draws_to_regress(self.joint)
        if needed <= BATCH_DRAWS and not isinstance(self.transport, LaplaceLikelihood):
            fewest = max(fewest, needed)
        for round_ in range(MAX_ROUNDS):
            self.advance("climbing by Monte Carlo", 0.2 + 0.2 * round_ / (round_ + 2))
            count = int(np.clip(PILOT_DRAWS * self.noise * 2, fewest, 4 * BATCH_DRAWS))
            likelihood, top = self._round(start, basis, count, basis is None or round_ % 3 == 0)
            anchors.append(likelihood.anchor.as_warm_start())
            if top.value > LAST_GAIN or efficiency(top.here) < LAST_EFFICIENCY:
                start, basis = top.here, top.basis
                continue
            recorded = _Recorded(self.joint, likelihood, [top.here])
            try:
                optimum = settle(recorded, top.here, top.basis)
            except (ConvergenceError, ModelError) as error:
                start, basis = recorded.records[-1], None
                if start.value < top.value + STUCK and count >= PILOT_DRAWS * min(self.noise, 5):
                    if isinstance(error, ModelError) or retreats == MAX_RETREATS:
                        raise
                    if self.transport in self.candidates:
                        # One that jumps between modes puts kinks where the likelihood has none.
                        self.candidates.remove(self.transport)
                        self.transport = next(iter(self.candidates), None)
                    else:
                        # From far out on a plateau, the draws can't show where it falls away.
                        anchors.pop()
                        start, retreats = anchors[-1], retreats + 1
                continue
            start, basis = optimum.here, None
            is_weak = self.joint.logarithmic & (optimum.errors > 1)
            if is_weak.any() and not isinstance(self.transport, LaplaceLikelihood):
                # On a plateau, noise makes tops of its own, the more so away from the anchor.
                moved = np.abs(optimum.hyper - likelihood.anchor.hyper)[is_weak].max()
                if count < (fewest := 4 * BATCH_DRAWS) or moved > GUIDED_REACH:
                    continue
            if efficiency(likelihood.at(optimum.hyper, optimum.here)) > 0.5:
                return self._newton_steps(optimum, target_mcse, draws)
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
                if (noise := _noise(rival, basis)) < max(self.noise, NOISY):
                    self.transport, self.noise, likelihood = transport, noise, rival
                    basis = _axes(likelihood, basis)
        if np.isinf(self.noise):
            raise self._at_a_wall()
        return likelihood, bfgs(likelihood, Point(likelihood.anchor, basis), ROUND_PRECISION)

    def _rivals(self, hyper: Array, draws: Array) -> Iterator[Approximation | None]:
        """Other ways to move the draws, for as long as the best so far is noisy."""
        flat = draws.reshape(-1, draws.shape[2])
        for transport in [*self.candidates, None]:
            if self.noise > NOISY and transport is not self.transport:
                yield transport
        # A variational fit is slow, and fails where a kink is sharp. This replaces it, if quiet.
        is_poor = self.noise > NOISY or isinstance(self.transport, VariationalBound)
        if is_poor and len(flat) >= draws_to_regress(self.joint):
            yield RegressionTransport.from_draws(self.joint, hyper, flat)

    def _newton_steps(
        self, optimum: Optimum, target_mcse: float, draws: int, first: Array | None = None
    ) -> MonteCarloMaximum:
        """Newton steps, each from as many draws at one point as the target needs.

        `first` holds scores that are already known at the optimum, shaped (chain, draw, column).
        """
        here, basis, free = optimum.here, optimum.basis, optimum.errors > 0
        used, covariance = 0, np.zeros((basis.shape[1],) * 2)
        for steps_left in range(MAX_NEWTON_STEPS if free.any() else 0, 0, -1):
            slopes, covariances, error = list[Array](), list[Array](), np.inf
            counts: list[int] = []
            while not slopes or (error > AIM * target_mcse and used < MAX_DRAWS):
                self.advance("refining by Monte Carlo", 0.4 + 0.2 * used / (used + 2 * BATCH_DRAWS))
                if first is None:
                    wanted = 2 * self.noise / target_mcse**2
                    if slopes:
                        wanted = sum(counts) * (EXTRA * (error / (AIM * target_mcse)) ** 2 - 1)
                    points = self._draw(here, int(np.clip(wanted, FEW_DRAWS, BATCH_DRAWS)))
                    likelihood = self._likelihood(self.transport, here, points)
                    first = likelihood.controlled(likelihood.scores(basis), basis)
                    first = first.reshape(*points.shape[:2], -1)
                    if self.transport and len(likelihood.normals) > BATCH_DRAWS / 2:
                        # A regression on so many is quieter, for the batches that follow.
                        self.transport = self.transport.relearnt(here.hyper, points)
                scores, first = first, None
                counts.append(scores.shape[0] * scores.shape[1])
                used += counts[-1]
                slopes.append(scores.mean(axis=(0, 1)))
                covariances.append(_covariance_of_mean(scores))
                shares = np.array(counts) / sum(counts)
                covariance = np.tensordot(shares**2, covariances, 1)
                variances = np.diag(basis @ covariance @ basis.T)[free]
                error = np.sqrt((variances / optimum.errors[free] ** 2).max())
            slope = shares @ slopes
            if not error < max(WORST_ERROR, target_mcse):
                raise self._too_noisy(
                    f"{used:,} draws leave an error of {error:.2g} standard errors"
                )
            here = Evaluation(here.hyper + basis @ slope, np.nan)
            if np.abs(slope).max() < max(LAST_STEP, 3 * error):
                break
            if steps_left == 1:
                raise self._too_noisy("its last steps did not shrink")
        values, vectors = np.linalg.eigh(covariance)
        errors = basis @ (vectors * np.sqrt(np.maximum(values, 0)))
        fit, seed = self._fit(self.transport, here), int(self.chains.rng.integers(2**31))
        count = max(draws, MIN_FINAL_DRAWS)
        final = FinalDraws(self.chains, self.transport, fit, self._units(here), count, seed)
        return MonteCarloMaximum(
            replace(optimum, here=replace(fit, value=0.0)), errors, final, used
        )

    def _fit(self, transport: Approximation | None, where: Evaluation) -> Evaluation:
        if transport is None:
            return Evaluation(where.hyper, np.nan)
        last = self.fits.get(transport)
        if last is None or not np.array_equal(last.hyper, where.hyper):
            is_own = transport is self.transport and where.gaussian is not None
            self.fits[transport] = transport.at(where.hyper, where if is_own else last)
        return self.fits[transport]

    def _units(self, where: Evaluation) -> Gaussian | None:
        gaussians = (self._fit(candidate, where).gaussian for candidate in self.candidates)
        return next(filter(None, gaussians), None)

    def _draw(self, where: Evaluation, count: int) -> Array:
        were_trusted = self.chains.efficiency > 0
        draws = self.chains.draw(where.hyper, self._units(where), count, thin=False)
        self.latest = where.hyper, draws
        self.joint.check_spreads(draws.std(axis=(0, 1)))
        if self.transport and were_trusted and not self.chains.efficiency:
            # What it learnt from those chains may be wild in a neck that they never entered.
            self.transport = self.transport.relearnt(where.hyper, draws)
        return draws

    def _likelihood(
        self, transport: Approximation | None, where: Evaluation, draws: Array
    ) -> MonteCarloLikelihood:
        fit = self._fit(transport, where)
        return MonteCarloLikelihood.from_draws(self.joint, transport, fit, draws)

    def _at_a_wall(self) -> ModelError:
        return ModelError(
            f"The range of a latent variable depends on {self.joint.listed()} or on the data "
            "in a way that its transform does not follow, so its draws meet a wall. State the "
            "bounds in its distribution, and keep the default transform. If the data set the "
            "bound, as they do for the top of a Uniform, integrate that variable out by hand and "
            "give the result to pm.CustomDist."
        )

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


def _to_standard_errors(
    likelihood: MonteCarloLikelihood, basis: Array, noise: float
) -> Array | None:
    """What turns a guide's basis into a root of the covariance, unless they differ too much."""
    few = likelihood.thinned(max(FEWEST_FOR_INFORMATION, int(2 * (noise / INFORMATION_ERROR) ** 2)))
    information = few.one_sided_information(few.anchor, basis, few.steps(basis).min())
    if not np.isfinite(information).all():
        return None
    values, vectors = np.linalg.eigh(information)
    return vectors / np.sqrt(values) if (np.abs(values - 1) < 0.5).all() else None


def _axes(likelihood: MonteCarloLikelihood, guess: Array) -> Array:
    return with_diagonal_basis(likelihood.thinned(FEW_DRAWS), Point(likelihood.anchor, guess)).basis


def _noise(likelihood: MonteCarloLikelihood, basis: Array) -> float:
    scores = likelihood.thinned(FEW_DRAWS).scores(basis)
    is_finite = np.isfinite(scores).all() and not _loses_draws(likelihood, basis)
    return float(scores.var(axis=0).max()) if is_finite else np.inf


def _loses_draws(likelihood: MonteCarloLikelihood, basis: Array) -> bool:
    """Draws that move across a wall are lost, while none come back over it: a biased slope."""
    anchor, move = likelihood.anchor.hyper, basis.sum(axis=1) / np.sqrt(basis.shape[1])
    move = 0.5 * move / likelihood.reach(move, 1.0)
    return any(np.isneginf(likelihood.log_weights(anchor + m)).any() for m in (move, -move))


def _is_walled(joint: Joint, hyper: Array, draws: Array) -> bool:
    """Whether some of the draws, mirrored in their mean, land where there is no density."""
    flat = draws.reshape(-1, draws.shape[-1])
    mirrored = joint.log_density(hyper, 2 * flat.mean(axis=0) - flat)
    return bool(np.isneginf(mirrored).mean() > BEYOND_A_WALL)


def _covariance_of_mean(scores: Array) -> Array:
    flat = scores.reshape(-1, scores.shape[2])
    if not np.isfinite(flat).all():
        return np.full((flat.shape[1],) * 2, np.nan)
    inflation = mean_error(scores) / (flat.std(axis=0) + 1e-300)
    return np.atleast_2d(np.cov(flat.T)) * np.outer(inflation, inflation)
