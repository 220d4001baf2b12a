"""Many chains that move within their sub-models and jump between them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from pmdecide.hypotheses.jumps.frames import Frames, SubModels
from pmdecide.hypotheses.jumps.prior import Included, InclusionPrior
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.linear import fit_diagonal
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import Structure, structure_at
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.numerics.batches import MEMORY_ELEMENTS, batch_size
from pmdecide.numerics.means import drift
from pmdecide.numerics.target import Array

MAX_STEPS = 16
MAX_ROUNDS = 25
FITTED_DRAWS = 1000
# Coordinates that are further from normal than this step implies get a conditional proposal.
SHORT_STEP = 0.6


@dataclass(frozen=True)
class Sweep:
    """The chains after a sweep. `chances` are of inclusion and of exclusion, given the rest."""

    included: Included
    states: Array
    log_density: Array
    chances: Array


@dataclass
class Walk:
    """The chains, and what has been tuned to them. The elements in `held` never switch."""

    frames: Frames
    prior: InclusionPrior
    included: Included
    states: Array
    held: tuple[int, ...] = ()
    step: float = 0.5
    proposal: Proposal = field(default=Proposal(0, (), "none"))
    structure: Structure | None = None

    def copy(self, chains: slice = slice(None)) -> "Walk":
        included, states = self.included[chains].copy(), self.states[chains].copy()
        return replace(self, included=included, states=states)

    def log_density(self, included: Included, states: Array) -> Array:
        inside = SubModels(self.frames, included).log_density(states)
        return inside + self.prior.log_probability(included)

    def warm_up(self, rng: np.random.Generator, listed: Included | None = None) -> bool:
        """Refit the frames and the proposal until the chains stop drifting, if they ever do."""
        calm, sweeps = 0, 2 if self.included.shape[1] > 20 else 3
        for round_ in range(MAX_ROUNDS):
            self.frames, self.states = self.frames.refitted(self.included, self.states)
            if not round_:
                self.proposal = Proposal(self.states.shape[1], (fit_diagonal(self.states.T),), "")
            before, seen = self._marks(), []
            moves = max(2, FITTED_DRAWS // (sweeps * len(self.states)))
            for _ in range(sweeps):
                for _ in range(moves):
                    self._move(rng, adapt=True)
                    seen.append((self.included.copy(), self.states.copy()))
                self._jump(rng)
            if listed is not None and round_ == 1:
                self.choose_among(listed, rng)
            included, states = map(np.vstack, zip(*seen[len(seen) // 4 :], strict=True))
            self._refit(included, states, rng, round_)
            rose = np.sign(self._marks() - before)
            surprise, chance = drift(rose)
            is_calm = surprise < 1 + chance
            calm = calm + 1 if is_calm and round_ else 0
            if calm == 2:
                return True
        return False

    def _marks(self) -> Array:
        """What would show a drift: the density, the size, the switches and the coordinates."""
        heights, sizes = self.log_density(self.included, self.states), self.included.sum(axis=1)
        points = SubModels(self.frames, self.included).points(self.states)
        return np.nan_to_num(np.column_stack([heights, sizes, points]))

    def _refit(
        self, included: Included, states: Array, rng: np.random.Generator, round_: int
    ) -> None:
        draws = Draws(states, *SubModels(self.frames, included).value_and_gradient(states))
        usable = np.flatnonzero(np.isfinite(draws.log_density))
        if self.structure is None and round_ and self.step < SHORT_STEP:
            everything = SubModels(self.frames, included[[included.sum(axis=1).argmax()]])
            self.structure = structure_at(everything, states[usable], rng)
        self.proposal = fit_to_draws(draws[usable], self.structure)

    def sweep(self, rng: np.random.Generator) -> Sweep:
        self._move(rng)
        heights, chances = self._jump(rng)
        return Sweep(self.included.copy(), self.states.copy(), heights, chances)

    def _move(self, rng: np.random.Generator, adapt: bool = False) -> None:
        """In groups that `move` evaluates whole, since each row has a sub-model of its own."""
        size, accepted = batch_size(self.states.shape[1]), []
        count = int(min(np.ceil(QUARTER_TURN / self.step - 0.1), MAX_STEPS))
        for start in range(0, len(self.states), size):
            rows = slice(start, start + size)
            target = SubModels(self.frames, self.included[rows])
            chains = Chains.at(
                target, self.proposal, self.proposal.to_normal(self.states[rows])[0].T
            )
            step = jittered(min(self.step, QUARTER_TURN / count), len(chains.log_ratio), rng)
            chains, acceptance = move(target, self.proposal, chains, rng, step=step, count=count)
            self.states[rows] = chains.points.T
            accepted.append(acceptance)
        if adapt:
            self.step = float(adapted(self.step, np.concatenate(accepted).mean(), rate=1.5))

    def _jump(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """A Gibbs step for each switch, and then some for pairs that stand in for each other."""
        chains, count = self.included.shape
        heights, rows = self.log_density(self.included, self.states), np.arange(chains)
        chances = np.stack([self.included, ~self.included]).astype(float)
        free = np.setdiff1d(np.arange(count), self.held)

        def attempt(*columns: Array | int) -> Array:
            tried = self.included.copy()
            for column in columns:
                tried[rows, column] ^= True
            after = self.log_density(tried, self.states)
            with np.errstate(invalid="ignore"):
                gain = np.nan_to_num(after - heights)
            taken = gain > rng.logistic(size=chains)
            self.included[taken], heights[taken] = tried[taken], after[taken]
            return gain

        for column in rng.permutation(free):
            sign = np.where(self.included[:, column], -1.0, 1.0)
            log_odds = sign * attempt(column)
            chances[:, :, column] = expit(log_odds), expit(-log_odds)
        if len(free) > 1:
            precision = self.frames.precision[np.ix_(free, free)]
            kinship = precision**2 / np.outer(*[np.diag(precision)] * 2)
            weights = np.triu(kinship**2 + 1e-4, 1).ravel()
            pairs = rng.choice(
                len(weights), (1 + len(free) // 3, chains), p=weights / weights.sum()
            )
            for pair in pairs:
                attempt(*(free[each] for each in np.divmod(pair, len(free))))
        return heights, chances

    def choose_among(self, listed: Included, rng: np.random.Generator) -> tuple[Any, Array]:
        """A Gibbs step over a list of sub-models, for the chains that are in one of them.

        Returns which chains those are, and the chance of each sub-model for each of them.
        """
        rows = np.isin(keys(self.included), keys(listed))
        states = self.states[rows, None]
        if not len(states):
            return rows, np.empty((0, len(listed)))
        size = max(1, MEMORY_ELEMENTS // 8 // states.size)
        parts = [listed[start : start + size] for start in range(0, len(listed), size)]
        heights = np.hstack([self.log_density(part, states) for part in parts])
        self.included[rows] = listed[np.argmax(heights + rng.gumbel(size=heights.shape), axis=1)]
        return rows, softmax(np.maximum(heights, -1e300), axis=1)


def keys(included: Included) -> Array:
    """One comparable item for each sub-model."""
    packed = np.ascontiguousarray(np.packbits(included, axis=-1))
    return packed.view(f"V{packed.shape[-1]}")[..., 0]
