"""Whether draws can carry a bridge: their chains agree, and they miss no part of the target.

Besides R-hat, the draws are compared with the proposal's, reweighted by the bridge, which reach
places that a sampler may not. A check that fails raises `ConvergenceError` with a clause, such as
"chains disagree about 'tau'", which the caller completes or answers with a fallback.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, gammaln

from pmdecide.errors import ConvergenceError
from pmdecide.inference.bridge import LEAST_OVERLAP, Estimate, Pair
from pmdecide.inference.flow.averaged import Averaged
from pmdecide.inference.flow.fitting import MAX_DEFENDED
from pmdecide.inference.flow.proposal import Proposal, log_normal
from pmdecide.inference.flow.structure import Structure
from pmdecide.stats.mcse import mean_error, split_rhat
from pmdecide.stats.weights import effective_draws, log_sum
from pmdecide.target import Array, Indices, Mask, Target, scouting

# Looser than the 1.01 of Vehtari et al. (2021), since the bridge's error allows for slow mixing.
MAX_RHAT = 1.05
# The samples are compared on the shares below these quantiles.
TAIL_SHARES = (0.005, 0.05, 0.5, 0.95, 0.995)
# They may differ by this z-score, which chance passes once in about 150,000 of the comparisons.
MAX_DISCREPANCY = 4.5
# The most mass that may lie unseen in a funnel, while other draws can still be had.
MAX_UNSEEN = 0.004
# Past the last draw a proposal is an extrapolation, which is good to about a tenth in a funnel.
DISTRUST = 0.1
# The share that counts as error of the mass that only the proposal has reached or lost. All of it
# is too much for a beta-binomial hierarchy, and none is too little for a centred one of counts.
UNBRIDGED = 0.5
# The tails begin where the normalised target is this far above the proposal, on the log scale.
THIN = 2.5
# The scale of a probe along one axis, and the degrees of freedom of one in all directions.
FAR, FREEDOM = 3.0, 2.0


def _name(target: Target, coordinates: Indices, column: int) -> str:
    if column >= len(coordinates):
        return "the log density"
    return repr(target.names[target.blocks[coordinates[column]]])


def check_chains(target: Target, draws: Array, log_density: Array, watched: Indices) -> float:
    """R-hat of the hyperparameters, the log density and whatever else differs most by chain.

    The log density may be that of evenly thinned draws.
    """
    spread = draws[:, :: max(1, draws.shape[1] // 100)].std(axis=(0, 1))
    if not spread.all():
        name = _name(target, np.arange(len(spread)), int(spread.argmin()))
        raise ConvergenceError(f"{name} never moves")
    apart = np.argsort(-draws.mean(axis=1).std(axis=0) / spread)[:4]
    columns = np.union1d(watched, apart)
    rhat = np.r_[split_rhat(draws[..., columns]), split_rhat(log_density.reshape(len(draws), -1))]
    if not rhat.max() <= MAX_RHAT:
        name = _name(target, columns, int(rhat.argmax()))
        raise ConvergenceError(
            f"chains disagree about {name} (R-hat {rhat.max():.2f}, limit {MAX_RHAT})"
        )
    return float(rhat.max())


def check_coverage(estimate: Estimate) -> None:
    """The draws and the proposal's must agree on how much lies in each tail."""
    pairs, first = estimate.pairs, estimate.pairs[0]
    if min(pair.solved.effective_overlap for pair in pairs) < LEAST_OVERLAP:
        return
    differences, variances = zip(*map(_discrepancies, pairs), strict=True)
    z = np.abs(np.sum(differences, axis=0)) / np.sqrt(np.sum(variances, axis=0))
    # A proposal that is the target needs nothing from the draws, and its ratios are all ties.
    z[-1] *= first.at_posterior.std() > 1e-3
    if z.max() > MAX_DISCREPANCY:
        name = _name(first.target, first.watched, int(z.max(axis=1).argmax()))
        raise ConvergenceError(
            f"they miss part of the posterior of {name} (by {z.max():.1f} standard errors)"
        )


def _discrepancies(pair: Pair) -> tuple[Array, Array]:
    """How the samples differ on the shares of some tails, with the variance of that.

    Weighted by the bridge, both samples come from one distribution, and the weights are
    bounded. Rows are the watched coordinates, then log p, then log p - log q.
    """
    posterior = np.column_stack(
        [pair.points[:, pair.watched], pair.log_density, pair.at_posterior.ravel()]
    )
    proposal = np.column_stack([pair.marks, pair.at_proposal])[:40_000]
    cuts = np.quantile(posterior, TAIL_SHARES, axis=0).T
    weights = (
        expit(pair.solved.balance - posterior[:, -1]),
        expit(proposal[:, -1] - pair.solved.balance),
    )
    shares, influences = [], []
    for values, weight in zip((posterior, proposal), weights, strict=True):
        below, weight = (
            values[..., None] <= cuts,
            weight[:, None, None] / (weight.mean() + 1e-300),
        )
        shares.append((weight * below).mean(axis=0))
        influences.append(weight * (below - shares[-1]))
    variance = mean_error(influences[0].reshape(len(pair.at_posterior), -1, *cuts.shape)) ** 2
    # A tail that the draws barely reach looks more certain from them than it is.
    middle = (shares[0] + shares[1]) / 2
    floor = (middle * (1 - middle) + 1 / len(posterior)) / effective_draws(weights[0])
    variance = np.maximum(variance, floor) + influences[1].var(axis=0) / len(proposal)
    return shares[1] - shares[0], variance


def unseen_mass(estimate: Estimate, necks: Mask, most: float, distrust: float = DISTRUST) -> float:
    """About how much of a funnel neither sample has reached. Losing more than `most` fails.

    `necks` says which ends of each coordinate to look at, and is shaped (2, size).
    `distrust` is the share that counts as unseen of the mass that the proposal alone has reached.
    """
    first = estimate.pairs[0]
    if not necks[:, first.watched].any():
        return 0.0
    reached, lost = _past_the_draws(estimate, necks)
    if lost.max() > most:
        name = _name(first.target, first.watched, int(lost.argmax()))
        raise ConvergenceError(f"they stop short in the funnel of {name}")
    # The mass past the last of n independent draws is exponential, with a mean square of 2 / n**2.
    past_the_last = np.sqrt(2) / estimate.draws[..., 0].size
    return float(max(lost.max(), distrust * reached.max(), past_the_last))


def unbridged_mass(estimate: Estimate, structure: Structure) -> float:
    """An inexact Laplace layer reaches a neck, but a bridge with no draws there is biased."""
    layer = structure.latent
    if not layer or layer.is_exact or len(layer.hyper) > MAX_DEFENDED:
        return 0.0
    ends = np.tile(np.isin(np.arange(estimate.draws.shape[2]), layer.hyper), (2, 1))
    reached, _ = _past_the_draws(estimate, ends)
    return UNBRIDGED * float(reached.max())


def stranded_error(estimate: Estimate) -> float:
    """The error in the share of the draws that lie in tails which the proposal misses.

    Continued chains move through the proposal, so they stay there and leave this error as it is.
    """
    are_out = (pair.at_posterior > pair.solved.log_value + THIN for pair in estimate.pairs)
    errors = [mean_error(is_out.astype(float)) for is_out in are_out]
    return float(np.linalg.norm(errors)) / len(errors)


def _past_the_draws(estimate: Estimate, necks: Mask) -> Array:
    """`_beyond` the ends of the draws that `necks` marks, by the pair that finds less there."""
    watched = estimate.pairs[0].watched
    draws = estimate.draws[..., watched]
    extremes = draws.min(axis=(0, 1)), draws.max(axis=(0, 1))
    ends = np.where(necks[:, watched], extremes, [[-np.inf], [np.inf]])
    return np.array([_beyond(pair, ends) for pair in estimate.pairs]).min(axis=0)


def _beyond(pair: Pair, ends: Array) -> tuple[Array, Array]:
    """By watched coordinate, the mass past its `ends` that the proposal reaches, and loses.

    Mass is lost where the proposal's marginal, which follows the target's gradients, goes on, but
    the rest of the proposal has ceased to fit.
    """
    drawn = pair.marks[:, :-1]
    is_beyond = (drawn < ends[0]) | (drawn > ends[1])
    weight = np.exp(np.minimum(pair.at_proposal - pair.solved.log_value, 1.5))
    weight /= weight.mean() + 1e-300
    shortfall = np.where(np.isfinite(pair.at_proposal), 1 - weight, 0)
    # The largest of many noisy shares is taken, so each counts only beyond its standard error.
    lost = shortfall @ is_beyond - np.sqrt(shortfall**2 @ is_beyond)
    return weight @ is_beyond / len(drawn), lost / len(drawn)


@dataclass(frozen=True)
class TailMass:
    """Points that a proposal seldom reaches, each with its share of the target's mass."""

    points: Array
    shares: Array
    log_ratio: Array

    @property
    def mass(self) -> float:
        return float(self.shares.sum())

    def beyond(self, log_ratio: float) -> float:
        """The mass where log p - log q is higher still."""
        return float(self.shares[self.log_ratio > log_ratio].sum())

    @classmethod
    def probed(
        cls,
        target: Target,
        proposal: Proposal | Averaged,
        log_integral: float,
        watched: Indices,
        count: int,
        rng: np.random.Generator,
    ) -> "TailMass":
        """By importance sampling, with heavy tails in place of the proposal's normal ones."""
        size, half = proposal.size, count // 2
        chances = np.full(size, 0.5 / size)
        chances[watched] += 0.5 / len(watched)
        normals = rng.standard_normal((2 * half, size))
        axes = rng.choice(size, half, p=chances)
        normals[np.arange(half), axes] = FAR * rng.standard_cauchy(half)
        normals[half:] /= np.sqrt(rng.chisquare(FREEDOM, (half, 1)) / FREEDOM)
        log_plain = log_normal(normals.T)
        along = normals**2 / 2 - np.log((FAR + normals**2 / FAR) * np.sqrt(np.pi / 2))
        log_spread = np.logaddexp(
            log_sum(along + np.log(chances), axis=1), _log_student(normals) - log_plain
        )
        with scouting():
            points, log_q = proposal.from_normal(normals)
            log_ratio = target.log_density(points) - log_q - log_integral
        is_out = (log_ratio > THIN) & np.isfinite(log_ratio)
        shares = np.exp(log_ratio - log_spread) / half
        return cls(points[is_out], shares[is_out], log_ratio[is_out] + log_integral)


def _log_student(normals: Array) -> Array:
    size, squares = normals.shape[1], (normals**2).sum(axis=1)
    constant = gammaln((FREEDOM + size) / 2) - gammaln(FREEDOM / 2)
    constant -= size / 2 * np.log(FREEDOM * np.pi)
    return constant - (FREEDOM + size) / 2 * np.log1p(squares / FREEDOM)
