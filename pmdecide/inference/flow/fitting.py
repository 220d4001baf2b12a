"""Fit a normalising flow to draws and gradients, one layer after another.

There is no stochastic optimisation: each layer is a closed form or a few regressions, fitted to
what the earlier ones left. Candidates are chosen by their divergence on a held-out fifth.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from pmdecide.batches import map_batches
from pmdecide.inference.flow import linear
from pmdecide.inference.flow.conditional import Conditional, Family, Predictor
from pmdecide.inference.flow.coordinates import cholesky_factors, fit_tails
from pmdecide.inference.flow.funnel import fit_funnel
from pmdecide.inference.flow.latent import LatentNormal
from pmdecide.inference.flow.latent_choice import fragile_ends
from pmdecide.inference.flow.proposal import Layer, Proposal, PullBack, log_normal
from pmdecide.inference.flow.regression import MAX_VALUES, fit_conditional
from pmdecide.inference.flow.shape import Shape
from pmdecide.inference.flow.structure import MAX_CHAIN, Structure
from pmdecide.target import SPARE_WORK, Array, Indices, Mask, Target

# Once log p - log q has less variance than this, a richer family would not repay its fitting.
GOOD_ENOUGH = 0.01
CONDITIONAL, FUNNEL, LAPLACE = "conditional", "funnel", "Laplace"
# A dense layer takes an eigendecomposition, whose cost is cubic.
MAX_DENSE = 1500
# Of coordinates that all interact, at most this many are modelled as parents of the rest.
MAX_HYPERPARAMETERS = 8
# Beside latent values that are not normal, up to this many hyperparameters get wide tails.
MAX_DEFENDED = 3
# With fewer training draws, a conditional layer fits their noise.
FEWEST_FOR_CONDITIONAL = 80
# A funnel that fits the gradients this many times worse than a regression narrows where the target
# does not. Chains that it steers would keep out of that tail, and so seem to confirm it.
FALSE_NECK = 2.0
# In standardised coordinates, all but a draw or two in a thousand have gradients below this.
WILD_GRADIENT = 10.0


@dataclass(frozen=True)
class Draws:
    """Points shaped (points, size), with the target's log density and gradient at each."""

    points: Array
    log_density: Array
    gradients: Array

    @classmethod
    def at(cls, target: Target, points: Array) -> "Draws":
        return cls(points, *target.value_and_gradient(points))

    def __getitem__(self, rows: slice | Indices) -> "Draws":
        return Draws(self.points[rows], self.log_density[rows], self.gradients[rows])


def stride_for_fitting(count: int, structure: Structure) -> int:
    """Each child is a small regression, which a few hundred draws with gradients settle."""
    if structure.latent:
        # A draw costs three expansions here, and a marginal needs more for each hyperparameter.
        # Where the layer is rough, so are the gradients, and it needs some for each pair of them.
        size = len(structure.latent.hyper)
        fewest = max(350 + 25 * size, 5 * size**2 * structure.is_costly)
        wanted = np.clip(SPARE_WORK / 16 / structure.latent.work, fewest, 500 * size)
        return max(1, round(count / max(wanted, 500)))
    size = len(structure.rank)
    wanted = max(500, 8 * len(structure.core), min(4000, MAX_VALUES // size))
    return max(1, count // wanted)


def fit_to_draws(draws: Draws, structure: Structure | None) -> Proposal:
    """The best of the families. With no structure, only the linear ones are tried."""
    everything = np.arange(draws.points.shape[1])
    if structure:
        draws = draws[:: stride_for_fitting(len(draws.points), structure)]
    raw = _Progress.begin(draws)
    if structure is None or raw.training < FEWEST_FOR_CONDITIONAL:
        return raw.standardised(everything).whitened(everything).proposal()
    if structure.latent:
        return _given_latent(raw, structure.latent, structure.blocks).proposal()
    factors = cholesky_factors(*raw.seen, structure.core, structure.blocks)
    start = raw.then_all([layer for _, layer in factors]).standardised(everything)
    # A dense fit of many coordinates is slow, so it is tried first only when there are few.
    tried = [start.whitened(everything)] if len(everything) <= 100 or not structure.families else []
    if not tried or tried[0].misfit > GOOD_ENOUGH:
        tried.append(_conditional(start, structure))
        if tried[-1].misfit > GOOD_ENOUGH and (tails := fit_tails(start.seen[0], everything)):
            tried.append(_conditional(start.then_all(tails).standardised(everything), structure))
    if len(everything) > 100 and structure.families and tried[0].misfit > 1:
        tried.append(start.whitened(everything))
    return _best(*tried).proposal()


def possible_necks(proposals: Sequence[Proposal], structure: Structure, points: Array) -> Mask:
    """Shaped (2, size): the low and high ends of the draws, past which a proposal may not fit."""
    if structure.latent and not structure.latent.is_exact:
        return fragile_ends(structure.latent, points)
    has_funnel = not structure.latent and any(FUNNEL in each.family for each in proposals)
    return np.full((2, points.shape[1]), has_funnel)


@dataclass(frozen=True)
class _Progress:
    """A stack being built: the draws as its next layer would see them.

    The first `training` columns are fitted to, and have gradients. The rest only judge.
    """

    layers: tuple[Layer, ...]
    kinds: frozenset[str]
    state: Array
    gradient: Array
    log_density: Array

    @classmethod
    def begin(cls, draws: Draws) -> "_Progress":
        # A chain that is stuck would teach a spike.
        moving = np.r_[[True] * 3, draws.log_density[3:] != draws.log_density[:-3]]
        if 0.3 < moving.mean() < 1:
            draws = draws[np.flatnonzero(moving)]
        usable = np.isfinite(draws.gradients).all(axis=1)
        count = len(usable)
        # Runs of draws, since neighbours in a chain would flatter an overfitted layer.
        judging = ~usable | ((np.arange(count) * 20 // count) % 5 == 4)
        order = np.argsort(judging, kind="stable")
        state = np.ascontiguousarray(draws.points[order].T)
        gradient = np.ascontiguousarray(draws.gradients[~judging].T)
        return cls((), frozenset(), state, gradient, draws.log_density[order])

    def standardised(self, rows: Indices) -> "_Progress":
        found = linear.fit_diagonal((self.seen[0] if self.training else self.state)[rows])
        shift, scale = np.zeros((len(self.state), 1)), np.ones((len(self.state), 1))
        shift[rows], scale[rows] = found.shift, found.scale
        return self.then(linear.Diagonal(shift, scale))

    @property
    def training(self) -> int:
        return self.gradient.shape[1]

    @property
    def seen(self) -> tuple[Array, Array]:
        return self.state[:, : self.training], self.gradient

    @property
    def log_ratio(self) -> Array:
        ratio = self.log_density[self.training :] - log_normal(self.state[:, self.training :])
        ratio = np.where(np.isfinite(ratio), ratio, 1e30)
        # A few draws that the proposal misses cost a bridge little, however far they are missed.
        return np.minimum(ratio, np.quantile(ratio, 0.9) + 5)

    @property
    def misfit(self) -> float:
        return float(self.log_ratio.var())

    def score_error(self, rows: Indices) -> float:
        """The mean square of the gradient of log p - log q in these rows, with outliers capped."""
        state, gradient = self.seen
        return float(np.mean(np.clip(state[rows] + gradient[rows], -5, 5) ** 2))

    def then(self, layer: Layer, *kind: str) -> "_Progress":
        state, gradient = np.empty_like(self.state), np.empty_like(self.gradient)
        log_density = self.log_density.copy()

        def fitted_to(part: slice) -> None:
            moved, slopes = self.state[:, part].copy(), self.gradient[:, part].copy()
            with np.errstate(all="ignore"):
                log_volume, pull_back = _inverse_with_pull_back(layer, moved)
                log_density[part] += log_volume
                pull_back(slopes)
            state[:, part], gradient[:, part] = moved, slopes

        def judging(part: slice) -> None:
            part = slice(self.training + part.start, self.training + part.stop)
            moved = self.state[:, part].copy()
            with np.errstate(all="ignore"):
                log_density[part] += layer.inverse(moved)
            state[:, part] = moved

        batch = max(64, Proposal(len(state), (layer,), "").batch)
        map_batches(fitted_to, self.training, batch)
        map_batches(judging, state.shape[1] - self.training, batch)
        return _Progress(
            (*self.layers, layer), self.kinds.union(kind), state, gradient, log_density
        )

    def without_wild_gradients(self, rows: Indices) -> "_Progress":
        """Those mark far draws at which a layer fails, and a regression would bend to them."""
        is_tame = np.abs(self.gradient[rows]).max(axis=0) < WILD_GRADIENT
        kept = np.r_[is_tame, np.ones(self.state.shape[1] - self.training, bool)]
        if is_tame.mean() < 0.9:
            return self
        state, gradient = self.state[:, kept], self.gradient[:, is_tame]
        return replace(self, state=state, gradient=gradient, log_density=self.log_density[kept])

    def then_all(self, layers: Sequence[Layer]) -> "_Progress":
        return reduce(_Progress.then, layers, self)

    def conditional(self, family: Family) -> "_Progress":
        """With one more conditional layer, unless its fit broke down."""
        try:
            layer = fit_conditional(family, *self.seen)
        except np.linalg.LinAlgError:
            return self
        after = self.then(layer, CONDITIONAL)
        return after if np.isfinite(after.gradient).all() else self

    def modelled(self, family: Family) -> "_Progress":
        """With a conditional layer for the family, after one for its funnel if it has one."""
        try:
            layer = fit_funnel(family, *self.seen)
        except np.linalg.LinAlgError:
            layer = None
        plain = self.conditional(family)
        if not layer or not np.isfinite((after := self.then(layer, FUNNEL)).gradient).all():
            return plain
        after, children = after.conditional(family), family.children
        if after.score_error(children) > FALSE_NECK * plain.score_error(children):
            return plain
        # Held-out draws don't reach the neck, which is what the layer is for, so it wins a tie,
        # unless it has so many parents that it may go far wrong beyond the draws.
        margin = 0.03 if family.parents <= 3 else -0.1
        return after if after.log_ratio.mean() < plain.log_ratio.mean() + margin else plain

    def then_chain(self, chain: Indices, *, funnels: bool = True) -> "_Progress":
        """With each of these coordinates modelled given those before it."""
        progress = self
        for last in reversed(range(len(chain))):
            family = _family(chain[last : last + 1], chain[:last])
            progress = progress.modelled(family) if funnels else progress.conditional(family)
        return progress

    def low_rank(self, rows: Indices) -> "_Progress":
        return _best(self, self.then(linear.fit_low_rank(rows, *self.seen), "low-rank"))

    def whitened(self, rows: Indices) -> "_Progress":
        if len(rows) > min(MAX_DENSE, 0.9 * self.training):
            state, gradient = self.seen
            scale = np.ones((len(state), 1))
            scale[rows, 0] = np.sqrt(state[rows].std(axis=1) / (gradient[rows].std(axis=1) + 1e-3))
            shift = state.mean(axis=1, keepdims=True) + scale**2 * gradient.mean(
                axis=1, keepdims=True
            )
            shift[np.setdiff1d(np.arange(len(state)), rows)] = 0
            return _best(self, self.then(linear.Diagonal(shift, scale + 1e-12))).low_rank(rows)
        return _best(self, self.then(linear.fit_stretch(rows, *self.seen), "dense"))

    def proposal(self) -> Proposal:
        return Proposal(len(self.state), self.layers, " + ".join(sorted(self.kinds)) or "diagonal")


def _inverse_with_pull_back(layer: Layer, state: Array) -> tuple[Array | float, PullBack]:
    if isinstance(layer, LatentNormal):
        return layer.inverse_with_pull_back(state)
    return layer.inverse(state), layer.forward(state.copy())[1]


def _best(*candidates: _Progress) -> _Progress:
    """The mean log ratio on held-out draws is the divergence from the target, plus a constant.

    Among good fits the variance, which is twice the divergence, counts for more. It is far less
    noisy, and it does not punish a tail for reaching further than the draws have got.
    """
    return min(candidates, key=lambda each: each.log_ratio.mean() + 3 * min(each.misfit, 1))


def _family(children: Indices, shared: Indices, local: list[Indices] | None = None) -> Family:
    return Family(children, shared, np.array(local or [], np.intp).reshape(-1, len(children)))


def _given_latent(raw: _Progress, layer: LatentNormal, blocks: Indices) -> _Progress:
    """The hyperparameters' marginal, and whatever the latent values have beyond their normal."""
    progress = (raw.then(layer.rotation) if layer.rotation else raw).then(layer, LAPLACE)
    progress = replace(progress, gradient=np.nan_to_num(progress.gradient, posinf=0, neginf=0))
    factors = [each for _, each in cholesky_factors(*progress.seen, layer.hyper, blocks)]
    # Scales go before their correlations, which the data pin down only where those are large.
    is_correlation = np.isin(layer.hyper, [entry for each in factors for entry, _ in each.pairs])
    hyper = layer.hyper[np.argsort(is_correlation, kind="stable")]
    progress = progress.then_all(factors)
    progress = progress.then_all(fit_tails(progress.seen[0], hyper)).standardised(hyper)
    if not layer.is_exact:
        progress = _best(progress, progress.conditional(_family(layer.latent, hyper)))
    if layer.is_costly:
        progress = progress.without_wild_gradients(hyper)
    if len(hyper) <= MAX_CHAIN or not layer.is_exact:
        # An inexact layer's noise passes for a funnel, which would lead the neck's mean astray.
        # It spoils a dense fit too, which takes the gradients on trust.
        is_noisy = not layer.is_exact and not MAX_DEFENDED < len(hyper) <= MAX_CHAIN
        progress = progress.then_chain(hyper, funnels=not is_noisy)
    else:
        progress = progress.conditional(_family(hyper, hyper[:0])).whitened(hyper)
        if progress.misfit > 10 * GOOD_ENOUGH:
            progress = _best(progress, progress.then_chain(hyper))
    if len(hyper) > 1 and (layer.is_exact or len(hyper) <= MAX_DEFENDED):
        # The tails that matter are now those of a few coordinates, which can afford wide ones.
        nothing, wide = Predictor({}), Shape.defensive(len(hyper))
        progress = progress.then(
            Conditional(_family(hyper, hyper[:0]), None, nothing, nothing, wide)
        )
    return progress


def _conditional(progress: _Progress, structure: Structure) -> _Progress:
    for family in structure.families:
        progress = progress.modelled(family)
    chain = structure.core
    if len(chain) > MAX_CHAIN:
        # The hyperparameters are taken to be the smallest variables, each of them whole.
        blocks = structure.blocks[chain[: MAX_HYPERPARAMETERS + 1]]
        count = np.count_nonzero(blocks != blocks[-1])
        chain, latent = chain[:count], chain[count:]
        progress = _entangled(progress, latent, chain, structure.blocks)
    progress = progress.then_chain(chain)
    if progress.misfit > 10 * GOOD_ENOUGH:
        progress = progress.low_rank(np.arange(len(progress.state)))
    return progress


def _entangled(start: _Progress, latent: Indices, hyper: Indices, blocks: Indices) -> _Progress:
    """Latent values that all interact, as in a Gaussian process or a regression."""
    all_given_hyper = _family(latent, hyper)

    def whitened_given_hyper(progress: _Progress) -> _Progress:
        progress = progress.whitened(latent)
        return _best(progress, progress.conditional(all_given_hyper))

    best = whitened_given_hyper(start)
    if best.then_chain(hyper).misfit < 20 * GOOD_ENOUGH:
        return best
    variables = [latent[blocks[latent] == b] for b in dict.fromkeys(blocks[latent].tolist())]
    # Variables of one size usually pair up element by element, as local scales do with effects.
    by_element = start
    for i in reversed(range(len(variables))):
        partners = [rows for rows in variables[:i] if len(rows) == len(variables[i])][-2:]
        family = _family(variables[i], hyper, partners)
        by_element = by_element.modelled(family) if partners else by_element.conditional(family)
    return _best(best, whitened_given_hyper(by_element))
