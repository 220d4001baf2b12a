"""An ensemble of Hamiltonian Monte Carlo chains, all moved at once.

The chains live in the normal space of a proposal, which preconditions them (transport-map HMC).
The normal part of the motion is a rotation and is solved exactly, so only the mismatch between
target and proposal limits the step (split HMC; Shahbaba, Lan, Johnson and Neal 2014). A quarter
turn gives an independent draw, so trajectories have that length, and need no U-turn test.
Chains that coast use no gradient: that is the preconditioned Crank-Nicolson move.

An `Ensemble` is a value. Each method returns a new one, and an old one can be resumed::

    chains = Ensemble.start(target, proposal, points)
    chains, trace = chains.warmup(rng, 8)
    chains = chains.restarted(proposal=refitted_to(trace.points))
    chains, trace = chains.sample(rng, 32, thin=2)
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.batches import fitting
from pmdecide.errors import ConvergenceError
from pmdecide.inference.bridge import Pair
from pmdecide.inference.budget import GRADIENT_COST, Budget
from pmdecide.inference.flow.averaged import flow_of, with_tries
from pmdecide.inference.flow.fitting import LAPLACE
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.target import Array, Indices, Mask, Target

# A trajectory of this length takes a standard normal to an independent draw.
QUARTER_TURN = np.pi / 2
# The change in the log step size for each unit by which the acceptance misses its target. The
# mean over an ensemble has so little noise that the step settles within a few moves.
ADAPTATION_RATE = 2.0
# A trajectory may fall short by this part of a step, to save taking another.
STEP_SLACK = 0.2
# Many short chains are laid end to end as this many, which is what PyMC would return.
CHAINS_RETURNED = 4
# Continued chains are as many as a default sample has draws, and a few of them tune the step.
MAX_CONTINUED, TUNING_CHAINS = 4000, 128
# Of a trajectory, where a proposal fits so loosely that further draws are needed.
TYPICAL_STEPS = 4

Move = Callable[["Ensemble", np.random.Generator], "Ensemble"]
"""A further transition that leaves the chains' distribution invariant.

One that works on `chains.points` returns `chains.restarted(new_points)`.
"""


@dataclass(frozen=True)
class State:
    """A column for each chain: its place in both spaces, log p - log q, and that one's gradient."""

    normals: Array
    points: Array
    log_ratio: Array
    gradient: Array

    @classmethod
    def at(cls, target: Target, proposal: Proposal, normals: Array, coasts: bool) -> "State":
        if coasts:
            drawn, log_q = with_tries(proposal).from_normal(normals.T)
            points, gradient = drawn.T, np.zeros(normals.shape)
            with np.errstate(invalid="ignore"):
                log_ratio = target.log_density(drawn) - log_q
        else:
            points, log_ratio, gradient = proposal.mismatch(target, normals)
        # Any force keeps the move valid, so a chain with no usable gradient coasts.
        gradient[~np.isfinite(gradient)] = 0
        return cls(normals, points, np.where(np.isfinite(log_ratio), log_ratio, -np.inf), gradient)

    def take(self, chains: Indices) -> "State":
        return State(*(values[..., chains] for values in vars(self).values()))

    def where(self, keep: Mask, other: "State") -> "State":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return State(*(np.where(keep, mine, theirs) for mine, theirs in pairs))


@dataclass(frozen=True)
class Trace:
    """Draws shaped (chain, draw, size), log p - log q at each, and each chain's mean acceptance."""

    points: Array
    log_ratio: Array
    acceptance: Array

    @property
    def flat(self) -> Array:
        """The draws shaped (points, size), grouped by chain."""
        return self.points.reshape(-1, self.points.shape[2])

    @property
    def joined(self) -> Array:
        """The draws as `CHAINS_RETURNED` chains."""
        return self.points.reshape(CHAINS_RETURNED, -1, self.points.shape[2])


@dataclass(frozen=True)
class Ensemble:
    """Chains, and all that decides how they move. Change a setting with `dataclasses.replace`.

    Attributes
    ----------
    target
        One that differs from chain to chain has a method `for_rows(rows: slice)`, which returns
        the target of those chains alone.
    step_size
        An angle. An array gives each chain a step of its own, tuned by its own acceptance.
    max_steps
        Trajectories that would take more steps than this are cut short.
    coasts
        Whether to do without gradients, which suits a proposal that is close and costly. A
        trajectory is then one turn by the step (preconditioned Crank-Nicolson).
    temperature
        With t for this, p for the target and q for the proposal, the chains sample p^t q^(1 - t).
    log_factor
        Of points shaped (points, size): a further factor of the density that has no useful
        gradient, such as a wall. It counts in accepting a trajectory, but not in tuning the step.
    moves
        Made in order, before each trajectory.
    iteration, evaluations
        The trajectories made so far, and the points at which the target was evaluated.
    max_evaluations
        Going past it raises `ConvergenceError`.
    """

    target: Target
    proposal: Proposal
    state: State
    step_size: Array | float = 0.5
    target_accept: float = 0.8
    max_steps: int = 16
    coasts: bool = False
    temperature: float = 1.0
    log_factor: Callable[[Array], Array] | None = None
    moves: tuple[Move, ...] = ()
    iteration: int = 0
    evaluations: int = 0
    max_evaluations: float = np.inf

    @classmethod
    def start(
        cls, target: Target, proposal: Proposal, points: Array, **settings: Any
    ) -> "Ensemble":
        """A chain at each of `points`, shaped (chain, size). `settings` are other attributes."""
        return cls.from_normals(target, proposal, proposal.to_normal(points)[0], **settings)

    @classmethod
    def from_normals(
        cls, target: Target, proposal: Proposal, normals: Array, **settings: Any
    ) -> "Ensemble":
        """The same from points of the proposal's normal space, such as another's `normals`."""
        state = State.at(target, proposal, normals.T, settings.get("coasts", False))
        return cls(target, proposal, state, evaluations=len(normals), **settings)

    @property
    def count(self) -> int:
        return len(self.state.log_ratio)

    @property
    def points(self) -> Array:
        """Where the chains are, shaped (chain, size)."""
        return self.state.points.T

    @property
    def normals(self) -> Array:
        return self.state.normals.T

    @property
    def steps(self) -> int:
        """Of the next trajectory."""
        wanted = np.ceil(QUARTER_TURN / np.median(self.step_size) - STEP_SLACK)
        return 1 if self.coasts else int(np.clip(wanted, 1, self.max_steps))

    @property
    def cost(self) -> float:
        """Of the next trajectory of one chain, in evaluations of log p - log q."""
        return 1.0 if self.coasts else GRADIENT_COST * self.steps

    def restarted(
        self, points: Array | None = None, *, proposal: Proposal | None = None
    ) -> "Ensemble":
        """With the same tuning, but at other points, or with another proposal."""
        proposal = proposal or self.proposal
        normals = proposal.to_normal(self.points if points is None else points)[0]
        state = State.at(self.target, proposal, normals.T, self.coasts)
        evaluations = self.evaluations + len(normals)
        return replace(self, proposal=proposal, state=state, evaluations=evaluations)

    def take(self, chains: Indices) -> "Ensemble":
        """These chains, which may repeat."""
        step_size = self.step_size
        if isinstance(step_size, np.ndarray):
            step_size = step_size[chains]
        return replace(self, state=self.state.take(chains), step_size=step_size)

    def warmup(self, rng: np.random.Generator, draws: int) -> tuple["Ensemble", Trace]:
        """Move while tuning the step size. The draws are fit only to tune other things to."""
        return self._run(rng, draws, 1, tune=True)

    def sample(
        self, rng: np.random.Generator, draws: int, *, thin: int = 1
    ) -> tuple["Ensemble", Trace]:
        """`draws` from each chain, with `thin` trajectories for each."""
        return self._run(rng, draws, thin, tune=False)

    def _run(
        self, rng: np.random.Generator, draws: int, thin: int, *, tune: bool
    ) -> tuple["Ensemble", Trace]:
        points = np.empty((self.count, draws, self.proposal.size))
        log_ratio, accepted = np.empty((self.count, draws)), np.zeros(self.count)
        chains = self
        for draw in range(draws):
            for _ in range(thin):
                chains, acceptance = chains.step(rng, tune=tune)
                accepted += acceptance / (draws * thin)
            points[:, draw], log_ratio[:, draw] = chains.points, chains.state.log_ratio
        return chains, Trace(points, log_ratio, accepted)

    def step(self, rng: np.random.Generator, *, tune: bool = False) -> tuple["Ensemble", Array]:
        """The further moves and then one trajectory, with each chain's chance of accepting that."""
        chains = self
        for move in self.moves:
            chains = move(chains, rng)
        return chains._hamiltonian_move(rng, tune)

    def _hamiltonian_move(self, rng: np.random.Generator, tune: bool) -> tuple["Ensemble", Array]:
        steps = self.steps
        evaluations = self.evaluations + steps * self.count
        if evaluations > self.max_evaluations:
            raise ConvergenceError(
                "Further sampling reached the limit on work. Raise max_evaluations, or "
                "reparameterise the model and sample it again."
            )
        angles = _jittered(np.minimum(self.step_size, QUARTER_TURN / steps), self.count, rng)
        end, log_accept = self._trajectory(angles, steps, rng)
        acceptance = np.nan_to_num(np.exp(np.minimum(log_accept, 0)))
        state = self._accepted(end, log_accept, rng)
        step_size = self.step_size
        if tune:
            step_size = _adapted(step_size, acceptance, self.target_accept)
        moved = replace(self, state=state, step_size=step_size, evaluations=evaluations)
        return replace(moved, iteration=self.iteration + 1), acceptance

    def _trajectory(
        self, angles: Array, steps: int, rng: np.random.Generator
    ) -> tuple[State, Array]:
        """Where each chain would end, and the fall in its energy."""
        momentum = rng.standard_normal(self.state.normals.shape)
        cos, sin, kick = np.cos(angles), np.sin(angles), self.temperature * angles / 2

        def energy(state: State) -> Array:
            normal = 0.5 * (state.normals**2 + momentum**2).sum(axis=0)
            return normal - self.temperature * state.log_ratio

        with np.errstate(all="ignore"):
            before, state = energy(self.state), self.state
            for _ in range(steps):
                momentum += kick * state.gradient
                normals = cos * state.normals + sin * momentum
                momentum = cos * momentum - sin * state.normals
                state = State.at(self.target, self.proposal, normals, self.coasts)
                momentum += kick * state.gradient
            return state, before - energy(state)

    def _accepted(self, tried: State, log_accept: Array, rng: np.random.Generator) -> State:
        """The Metropolis test. A ratio that is undefined rejects."""
        with np.errstate(all="ignore"):
            if self.log_factor:
                gain = self.log_factor(tried.points.T) - self.log_factor(self.points)
                log_accept = log_accept + gain
            return tried.where(log_accept > -rng.exponential(size=self.count), self.state)


def independence_move(chains: Ensemble, rng: np.random.Generator) -> Ensemble:
    """A `Move` to a draw of the proposal: it crosses at once to wherever that fits the target."""
    normals = rng.standard_normal(chains.normals.T.shape)
    fresh = State.at(chains.target, chains.proposal, normals, chains.coasts)
    with np.errstate(invalid="ignore"):
        log_accept = chains.temperature * (fresh.log_ratio - chains.state.log_ratio)
    state = chains._accepted(fresh, log_accept, rng)
    return replace(chains, state=state, evaluations=chains.evaluations + chains.count)


@dataclass
class ContinuedChains:
    """The `Chains` of a bridge's pair: those of `chains`, or else one from each of its draws.

    Through a Laplace layer, whose gradient costs three expansions, new chains coast.
    """

    chains: Ensemble | None = None

    def cost(self, pair: Pair) -> float:
        if self.chains:
            return self.chains.cost
        return 1.0 if LAPLACE in flow_of(pair.proposal).family else GRADIENT_COST * TYPICAL_STEPS

    def __call__(self, pair: Pair, draws: int, budget: Budget, rng: np.random.Generator) -> Pair:
        if not self.chains and budget.left > 4 * TYPICAL_STEPS * len(pair.points):
            flow = flow_of(pair.proposal)
            coasts = LAPLACE in flow.family
            chains = Ensemble.start(pair.target, flow, pair.points, coasts=coasts)
            self.chains = replace(chains, step_size=QUARTER_TURN) if coasts else _tuned(chains, rng)
            budget.spend(self.chains.evaluations, "sampling")
        found: list[Array] = []
        while self.chains and len(found) * self.chains.count < draws:
            if (evaluations := self.chains.steps * self.chains.count) > budget.left:
                break
            self.chains, _ = self.chains.step(rng)
            budget.spend(evaluations, "sampling")
            is_own = self.chains.coasts or pair.proposal is self.chains.proposal
            found.append(self.chains.state.log_ratio if is_own else pair.at(self.chains.points))
        return pair.continued(np.column_stack(found)) if found else pair


def _tuned(chains: Ensemble, rng: np.random.Generator) -> Ensemble:
    """Where they are, with a step that was tuned on copies of a few."""
    few = chains.take(np.arange(0, chains.count, -(-chains.count // TUNING_CHAINS)))
    tuned, _ = replace(few, step_size=1.0).warmup(rng, 6)
    return replace(chains, step_size=tuned.step_size, evaluations=tuned.evaluations)


def continued_chains(
    target: Target, proposal: Proposal, draws: Array, rng: np.random.Generator
) -> Iterator[tuple[Array, int]]:
    """Endless batches shaped (chains, size), each with the evaluations that it took.

    Many chains carry on from `draws`, which are shaped (chain, draw, size), and keep their order.
    """
    flat = draws.reshape(-1, draws.shape[2])
    count = min(len(flat), MAX_CONTINUED, max(TUNING_CHAINS, fitting(flat.shape[1])))
    chains = Ensemble.start(target, proposal, flat[np.arange(count) * len(flat) // count])
    chains = _tuned(chains, rng)
    while True:
        before, (chains, _) = chains.evaluations, chains.step(rng)
        yield chains.points, chains.evaluations - before


def _jittered(step_size: Array | float, count: int, rng: np.random.Generator) -> Array:
    """A step for each chain. One in ten is much shorter, to get into and out of narrow places."""
    short = np.where(rng.random(count) < 0.1, 0.2, 1.0)
    return step_size * short * rng.uniform(0.7, 1.3, count)


def _adapted(step_size: Array | float, acceptance: Array, target_accept: float) -> Array | float:
    excess = (acceptance if np.ndim(step_size) else acceptance.mean()) - target_accept
    return np.minimum(step_size * np.exp(ADAPTATION_RATE * excess), QUARTER_TURN)
