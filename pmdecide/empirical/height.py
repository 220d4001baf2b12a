"""The log marginal likelihood at a maximum, with all of its constants.

A Monte Carlo likelihood knows only ratios, so its value comes from bridge sampling. So does that of
a model with label switching, or with other modes of the latent values.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.improper import check_proper
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import Evaluation
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.quadrature import MAX_WIDTH
from pmdecide.empirical.solution import GivenDraws, Solution
from pmdecide.errors import ModelError
from pmdecide.evidence.marginal import terrain_of
from pmdecide.inference.budget import Budget
from pmdecide.inference.integral import log_integral
from pmdecide.inference.laplace import Given
from pmdecide.inference.modes import Search
from pmdecide.inference.strata import integral_over_modes
from pmdecide.inference.targets import Pinned
from pmdecide.model.audit.audited import Audited
from pmdecide.model.symmetry.folding import Fitted, fitted, pulled_variable
from pmdecide.stats.mcse import mean_error
from pmdecide.streams import stream
from pmdecide.target import Array


@dataclass(frozen=True)
class Height:
    """The log maximum with all of its constants, its error, and notes on how they were found.

    If the solution's draws miss some modes, `of_all_modes` takes its place for drawing. Where that
    can't be done, `missed_share` is the part of the posterior that they leave out.
    """

    log_value: float
    mcse: float
    notes: tuple[str, ...] = ()
    of_all_modes: Solution | None = None
    missed_share: float = 0.0


@dataclass(frozen=True, eq=False)
class Maximum:
    """A solution of `joint`, whose height may take a bridge and so waits until it is asked for.

    `log_mass` of the prior is still to be divided out. `count` draws go into any bridge.
    """

    hyperparameters: Hyperparameters
    joint: Joint
    solution: Solution
    count: int
    seed: int
    target_mcse: float
    log_mass: float = 0.0
    mass_error: float = 0.0

    def height(self) -> Height:
        own = self._own_height(stream(self.seed, "height"))
        error = float(np.hypot(own.mcse, self.mass_error))
        return replace(own, log_value=own.log_value - self.log_mass, mcse=error)

    def _own_height(self, rng: np.random.Generator) -> Height:
        """By the bridge, unless the integral is exact and has no other modes to miss."""
        hyperparameters, joint, found = self.hyperparameters, self.joint, self.solution
        size, hyper = len(joint.start), found.optimum.hyper
        is_sampled = found.method == "Monte Carlo"
        if not is_sampled and not (found.method == "quadrature" and 1 < size <= MAX_WIDTH):
            return Height(found.log_value, found.value_error)
        chains = found.draw(self.count, rng)
        latent, free = chains.reshape(-1, size), hyperparameters.conditioned.free
        check_proper(hyperparameters, hyper, latent)
        points = hyperparameters.points(hyper, latent)
        fit = fitted(hyperparameters.audited, points.reshape(*chains.shape[:2], -1))
        whole = Pinned(fit.target, points[0], free) if fit.folds else Given(joint, hyper)
        draws = fit.points[..., free] if fit.folds else chains
        integrate = partial(
            log_integral, whole, draws, rng=rng, target_mcse=self.target_mcse, doubt=fit.doubt
        )
        terrain = terrain_of(hyperparameters.audited, fit).pinned(points[0], free)
        budget, is_exact = Budget(self.target_mcse), not is_sampled and not fit.folds
        if is_exact and not Search(whole, terrain, budget, rng).share_beyond(latent, None):
            return Height(found.log_value, found.value_error)
        modes = integral_over_modes(whole, integrate, draws, terrain, budget, rng)
        log_value = modes.whole.log_value
        if fit.folds:
            # The audited density lacks any mass that `joint` divides out.
            log_value += joint.log_density(hyper, latent[:1])[0]
            log_value -= hyperparameters.joint.log_density(hyper, latent[:1])[0]
        own = Height(float(log_value), modes.whole.mcse, (*fit.notes,))
        if not modes.is_missed:
            return own
        everywhere = Pinned(fit.target, points[0], free).filled(modes.whole.points)
        _check_same_slope(hyperparameters.audited, fit, everywhere)
        better = self._drawing_from(fit.restored(everywhere, rng, every=False)[..., free])
        note = "Given the estimates, the other variables have separate modes, and all are counted."
        missed = 0.0 if better else modes.missed_share
        return replace(own, notes=(*own.notes, note), of_all_modes=better, missed_share=missed)

    def _drawing_from(self, latent: Array) -> Solution | None:
        """If weights can carry these draws two standard errors along each direction.

        The draws of a guided solution may be asked for before the bridge, so they can't rest on it.
        """
        optimum = self.solution.optimum
        if self.solution.is_guided or optimum.approach:
            return None
        anchor = Evaluation(optimum.hyper, np.nan)
        given = MonteCarloLikelihood.from_draws(self.joint, None, anchor, latent)
        holds = np.isfinite([given.beside(given.anchor, 2 * move) for move in optimum.basis.T])
        return replace(self.solution, latent=GivenDraws(given)) if holds.all() else None


def _check_same_slope(audited: Audited, fit: Fitted, of_all_modes: Array) -> None:
    """The estimates come from the modes of `fit.points`, so the others must not move them."""
    slopes = [
        fit.target.value_and_gradient(points.reshape(-1, points.shape[2]))[1].reshape(points.shape)
        for points in (fit.points, of_all_modes)
    ]
    own, whole = (each.mean(axis=(0, 1)) for each in slopes)
    if name := pulled_variable(audited, whole - own, np.hypot(*map(mean_error, slopes))):
        raise ModelError(
            "Given the hyperparameters, the other variables have separate modes, whose shares "
            f"change with {name!r}, so it can't be estimated from one of them. Leave it to be "
            "integrated out, or make the model identifiable with an ordered or a tighter prior."
        )
