"""Hamiltonian moves for many chains at once, in the normal space of a proposal.

The normal part of the motion is a rotation and is solved exactly, so only the mismatch between
target and proposal limits the step (split HMC; Shahbaba, Lan, Johnson and Neal 2014).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmdecide.inference.flow.proposal import Proposal
from pmdecide.numerics.target import Array, Target

QUARTER_TURN = np.pi / 2


@dataclass(frozen=True)
class Chains:
    """One column for each chain: where it is, in both spaces, and the mismatch there."""

    normals: Array
    points: Array
    log_ratio: Array
    gradient: Array

    @classmethod
    def at(cls, target: Target, proposal: Proposal, normals: Array) -> "Chains":
        points, log_ratio, gradient = proposal.mismatch(target, normals)
        # Any force keeps the move valid, so a chain with no usable gradient coasts.
        gradient[~np.isfinite(gradient)] = 0
        return cls(normals, points, np.where(np.isfinite(log_ratio), log_ratio, -np.inf), gradient)

    def where(self, keep: NDArray[np.bool_], other: "Chains") -> "Chains":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Chains(*(np.where(keep, mine, theirs) for mine, theirs in pairs))


def move(
    target: Target,
    proposal: Proposal,
    chains: Chains,
    rng: np.random.Generator,
    *,
    step: Array | float,
    count: int,
    heat: Array | float = 1.0,
) -> tuple[Chains, Array]:
    """One move of `count` steps that leaves p^heat q^(1 - heat) invariant, and its acceptance."""
    momentum = rng.standard_normal(chains.normals.shape)
    cos, sin, kick = np.cos(step), np.sin(step), heat * step / 2

    def energy(state: Chains) -> Array:
        return 0.5 * (state.normals**2 + momentum**2).sum(axis=0) - heat * state.log_ratio

    with np.errstate(all="ignore"):
        before, moved = energy(chains), chains
        for _ in range(count):
            momentum += kick * moved.gradient
            normals = cos * moved.normals + sin * momentum
            momentum = cos * momentum - sin * moved.normals
            moved = Chains.at(target, proposal, normals)
            momentum += kick * moved.gradient
        acceptance = np.nan_to_num(np.exp(np.minimum(before - energy(moved), 0)))
    return moved.where(rng.random(len(acceptance)) < acceptance, chains), acceptance


def jump(target: Target, proposal: Proposal, chains: Chains, rng: np.random.Generator) -> Chains:
    """An independence move: it crosses in one step to wherever the proposal fits the target."""
    fresh = Chains.at(target, proposal, rng.standard_normal(chains.normals.shape))
    with np.errstate(invalid="ignore"):
        accepted = rng.exponential(size=len(fresh.log_ratio)) > chains.log_ratio - fresh.log_ratio
    return fresh.where(accepted, chains)


def jittered(step: Array | float, count: int, rng: np.random.Generator) -> Array:
    """A step for each chain. One in ten is much shorter, to get into and out of narrow places."""
    short = np.where(rng.random(count) < 0.1, 0.2, 1.0)
    return step * short * rng.uniform(0.7, 1.3, count)


def adapted(step: Array | float, acceptance: Array | float, rate: float = 1.0) -> Array:
    return np.minimum(step * np.exp(rate * (acceptance - 0.8)), QUARTER_TURN)
