"""Repeat an analysis at other values of `pm.Data`: by reweighting a nearby fit, or by a new one."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.errors import PmdecideError
from pmdecide.hypotheses.comparison import Comparison, Hypotheses, check_improper_cancel
from pmdecide.hypotheses.grid import Grid, Setting, describe
from pmdecide.hypotheses.refitting import Refitting, Start, pinned_integral, starting_points
from pmdecide.hypotheses.regions import Region
from pmdecide.hypotheses.reweighting import Reweighted, Reweighter
from pmdecide.hypotheses.shares import prior_shares
from pmdecide.hypotheses.sides import Settings, Side
from pmdecide.model.audited import Audited
from pmdecide.model.fixing import fix
from pmdecide.numerics.batches import serial_blas
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance

# One new fit is expected to reach about this many neighbouring settings.
REACH = 5
# Weights with up to this error still show a sampler where to start.
ROUGH = 0.1

Job = tuple[Setting, list[Side | Start], np.random.Generator]
"""For each side: its answer if reweighting gave one, or else where its new fit starts."""


@dataclass(frozen=True)
class Answer:
    """Each side at one setting. A side with `log_weights` needs them for its draws."""

    setting: Setting
    sides: tuple[Side, ...]
    regions: tuple[Region | None, ...]
    reweighted: tuple[Reweighted | None, ...]
    method: str

    def comparison(self, rng: np.random.Generator) -> Comparison:
        """With unweighted draws."""
        pairs = zip(self.sides, self.reweighted, strict=True)
        null, other = (side if moved is None else moved.resampled(rng) for side, moved in pairs)
        return Comparison(other.audited, (null, other), (self.regions[0], self.regions[1]))


@dataclass(frozen=True)
class Refit:
    """What a new fit needs, in a form that can be sent to a worker.

    `hypotheses` are the null and the alternative, or empty if only the posterior is wanted.
    `pinned` has each side's density with the data as coordinates, where there is one.
    """

    model: Any
    settings: Settings
    hypotheses: tuple[Any, ...]
    pinned: tuple[Audited | None, ...] = ()

    @serial_blas()
    def __call__(self, job: Job) -> Answer:
        setting, earlier, rng = job
        try:
            earlier = [self._in_pinned(i, each, setting, rng) for i, each in enumerate(earlier)]
            sides = tuple(each for each in earlier if isinstance(each, Side))
            if len(sides) == len(earlier):
                nothing = (None,) * len(sides)
                return Answer(setting, sides, nothing, nothing, "refitted")
            full = self.settings.audit(fix(self.model, setting).model)
            if not self.hypotheses:
                (near,) = earlier
                assert isinstance(near, Start)
                start = starting_points(full, near.values)
                points, proposal = Refitting(full, start, self.settings, near.proposal).draws(rng)
                side = Side("", 0.0, 0.0, full, points, proposal=proposal)
                return Answer(setting, (side,), (None,), (None,), "refitted")
            null, alternative = self.hypotheses
            found = Hypotheses(full, null, alternative, self.settings).repeat(earlier, rng)
        except PmdecideError as error:
            raise type(error)(f"At {describe(setting)}: {error}") from None
        return Answer(setting, found.sides, found.regions, (None, None), "refitted")

    def _in_pinned(
        self, i: int, near: Side | Start, setting: Setting, rng: np.random.Generator
    ) -> Side | Start:
        if not self.pinned or isinstance(near, Side) or (audited := self.pinned[i]) is None:
            return near
        if not (found := pinned_integral(audited, near, setting, self.settings, rng)):
            return near
        return Side("", found.log_value, found.mcse, audited, found.points, proposal=found.proposal)


class Study:
    """The fits so far, from which other settings are reached. `tolerance` is the error allowed."""

    def __init__(self, first: Answer, refit: Refit, grid: Grid, tolerance: float) -> None:
        self._first, self._refit = first, refit
        self._grid, self._tolerance = grid, tolerance
        self._anchors: list[list[tuple[Setting, Side]]] = [
            [(first.setting, s)] for s in first.sides
        ]
        self.refits = 0

    @cached_property
    def _reweighters(self) -> list[Reweighter | None]:
        """None for a side whose data hold only whole numbers, or that can't be reweighted."""
        # Weights sum over all values of discrete variables, and a region of them holds only some.
        if any(region and region.is_random for region in self._first.regions):
            return [None] * len(self._first.sides)
        built: dict[int, Reweighter | None] = {}
        for side in self._first.sides:
            if id(side.audited.space) not in built:
                built[id(side.audited.space)] = self._reweighter(side.audited)
        return [built[id(side.audited.space)] for side in self._first.sides]

    def _reweighter(self, audited: Audited) -> Reweighter | None:
        model, names = audited.model, list(self._grid.values)
        if any(map(self._grid.is_whole, names)) or audited.bambi:
            return None
        fractions = {
            n: x for n in self._grid.integers for x in self._grid.values[n] if (x % 1).any()
        }
        model = fix(model, fractions).model if fractions else model
        pinned = self._refit.settings.audit(model, potentials=audited.potentials, data_names=names)
        check_improper_cancel([audited, pinned], [])
        reweighter = Reweighter(pinned, names)
        return reweighter if reweighter.is_possible else None

    @cached_property
    def _regions(self) -> tuple[Region | None, ...]:
        """The regions, as tests of points that have the data beside them."""
        pairs = zip(self._first.regions, self._reweighters, strict=True)
        return tuple(region.on(own.audited) if region and own else None for region, own in pairs)

    @cached_property
    def _pinned_refit(self) -> Refit:
        """A region's share needs a model of its own."""
        pinned = [each.audited if each else None for each in self._reweighters]
        return replace(self._refit, pinned=() if any(self._first.regions) else tuple(pinned))

    def answers(
        self,
        settings: Sequence[Setting],
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> Iterable[tuple[int, Answer]]:
        """Each setting's position and answer. New fits go in waves that no executor changes."""
        waiting, tried = list(range(len(settings))), dict[tuple[int, int, int], Reweighted]()
        while waiting:
            failed = {}
            for position in waiting:
                advance("reweighting", 1 - len(waiting) / len(settings))
                moved = [
                    self._best(i, position, settings[position], tried, rng)
                    for i in range(len(self._anchors))
                ]
                if all(each and each.error <= self._tolerance for each in moved):
                    yield position, self._reweighted(settings[position], moved, rng)
                    tried = {key: value for key, value in tried.items() if key[0] != position}
                else:
                    failed[position] = moved
            chosen = _spaced(list(failed), 1 if None in self._reweighters else REACH)
            seeds = zip(chosen, rng.spawn(len(chosen)), strict=True)
            jobs = [
                self._job(settings[position], failed[position], seed) for position, seed in seeds
            ]
            waiting = list(failed)
            for position, job, answer in zip(
                chosen, jobs, map_jobs(self._pinned_refit, jobs, executor), strict=True
            ):
                waiting.remove(position)
                advance("refitting", 1 - len(waiting) / len(settings))
                self.refits += 1
                for i, side in enumerate(answer.sides):
                    self._anchors[i] += [(answer.setting, side)] * isinstance(job[1][i], Start)
                yield position, answer

    def _nearest(self, side: int, setting: Setting) -> list[int]:
        distances = [self._grid.distance(setting, old) for old, _ in self._anchors[side]]
        return np.argsort(distances, kind="stable")[:2].tolist()

    def _best(
        self,
        side: int,
        position: int,
        setting: Setting,
        tried: dict[tuple[int, int, int], Reweighted],
        rng: np.random.Generator,
    ) -> Reweighted | None:
        """From the nearest fit that reaches the setting, or else the one that comes closest."""
        reweighter, found = self._reweighters[side], []
        if reweighter is None:
            return None
        for anchor in self._nearest(side, setting):
            if (position, side, anchor) not in tried:
                old, fit = self._anchors[side][anchor]
                moved = reweighter.reweighted(fit, old, setting, self._regions[side], rng)
                tried[position, side, anchor] = moved
            found.append(tried[position, side, anchor])
            if found[-1].error <= self._tolerance:
                break
        return min(found, key=lambda moved: moved.error)

    def _reweighted(self, setting: Setting, moved: list[Any], rng: np.random.Generator) -> Answer:
        sides = [
            replace(each.side, mcse=float(np.hypot(each.side.mcse, each.error))) for each in moved
        ]
        if any(self._regions):
            own = [i for i, side in enumerate(sides) if not side.atom]
            audited = sides[own[0]].audited
            at = np.median(np.concatenate(sides[own[0]].points), axis=0)
            regions = [self._regions[i] for i in own]
            prior = prior_shares(audited, regions, at, self._refit.settings, rng)
            for i, log_share in zip(own, prior.log_values, strict=True):
                log_evidence = sides[i].log_evidence + sides[i].log_prior_share - log_share
                mcse = float(np.hypot(sides[i].mcse, prior.mcse / np.sqrt(len(own))))
                sides[i] = replace(sides[i], log_evidence=log_evidence, mcse=mcse)
        return Answer(setting, tuple(sides), self._regions, tuple(moved), "reweighted")

    def _job(
        self, setting: Setting, moved: list[Reweighted | None], rng: np.random.Generator
    ) -> Job:
        """A side that was reached is kept, unless it is a region, whose share needs the new fit."""
        earlier: list[Side | Start] = []
        for i, each in enumerate(moved):
            if each and each.error <= self._tolerance and not self._first.regions[i]:
                mcse = float(np.hypot(each.side.mcse, each.error))
                earlier.append(replace(each.resampled(rng), mcse=mcse))
            else:
                earlier.append(self._start(i, setting, moved, rng))
        return setting, earlier, rng

    def _start(
        self, i: int, setting: Setting, moved: list[Reweighted | None], rng: np.random.Generator
    ) -> Start:
        """The side's nearest draws, with any peak that the new prior raises."""
        sides = self._first.sides
        if not sides[i].atom:
            # The whole of the written model is fitted, and the larger region is more like it.
            own = [j for j, side in enumerate(sides) if not side.atom]
            i = max(own, key=lambda j: sides[j].log_posterior_share)
        side = nearest = self._anchors[i][self._nearest(i, setting)[0]][1]
        if (each := moved[i]) is not None and each.error < ROUGH:
            side = each.resampled(rng)
        return Start.of(side.audited, side.points, rng, nearest.proposal)


def _spaced(positions: list[int], reach: int) -> list[int]:
    """The middle of every stretch of up to `reach` neighbouring positions."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if positions else []
    parts = [part for run in runs for part in np.array_split(run, -(-len(run) // reach))]
    return [int(part[len(part) // 2]) for part in parts]
