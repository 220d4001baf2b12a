"""A hypothesis that is stated by a function of the draws, as a function of a model's points."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from pmdecide.arguments import check_arguments
from pmdecide.caching import cached_property
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import InputError, PmdecideError
from pmdecide.hypotheses.family import pooled, reader
from pmdecide.model import bambi
from pmdecide.model.audit.audited import Audited
from pmdecide.model.space import SpaceFunction
from pmdecide.stats.shared_noise import CALLS
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Mask

OfDraws = Callable[[xr.Dataset], Any]

# The user's function is tried on this many draws, to learn what it reads.
TRIAL_DRAWS = 64
# The range of the moves that show whether a variable matters, in its own size.
MOVES = (0.01, 10.0)


class _Hidden:
    """Takes the place of a number, and fails in whatever is computed from it."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


@dataclass(frozen=True)
class Condition:
    """The base of a region and of an equality.

    Attributes
    ----------
    reads, needed
        The variables that the user's function reads, and all that have to be computed for those.
    compute, inputs
        From points of the whole space to the `needed` values, and the free variables that it reads.
    written
        The user's own model, which says how draws are labelled.
    """

    name: str
    audited: Audited
    function: OfDraws
    reads: tuple[str, ...]
    needed: tuple[str, ...]
    compute: SpaceFunction
    inputs: set[str]
    written: Audited
    _frame: list[xr.Dataset] = field(default_factory=list)

    NOUN = "condition"
    ADVICE = ""

    @staticmethod
    def answers(function: OfDraws, draws: xr.Dataset) -> Any:
        """The function's answers, checked, with the draws along the first axis."""
        raise NotImplementedError

    @classmethod
    def of(
        cls, audited: Audited, function: OfDraws, points: Array, rng: np.random.Generator
    ) -> Self:
        """`points` are draws shaped (chain, draw, size), on which the function is tried."""
        check_arguments(function, cls.NOUN, "draws")
        flat = pooled(points)
        reads = cls._variables_read(
            function, audited, flat[rng.integers(len(flat), size=TRIAL_DRAWS)], rng
        )
        # Bambi's stored intercept depends on the slopes.
        means = bambi.Storage.of(audited.bambi).predictor_means if audited.bambi else {}
        needed = tuple(dict.fromkeys([*reads, *(t for n in reads for t in means.get(n, ()))]))
        compute, inputs = audited.space.values_of(needed), audited.space.read_by(needed)
        return cls("", audited, function, reads, needed, compute, inputs, audited)

    def on(self, audited: Audited) -> Self:
        """The same condition in another audit of the same variables."""
        return replace(self, audited=audited, compute=audited.space.values_of(self.needed))

    @cached_property
    def sources(self) -> frozenset[str]:
        """The free variables behind what it reads."""
        free = [rv.name for rv in self.audited.model.free_RVs]
        return frozenset(self.audited.findings.above(self.needed).intersection(free))

    def deciding(self, points: Array) -> set[str]:
        """The `sources` that the answer turns on, with those that their priors depend on.

        A variable may cancel, as an intercept does in a difference of two means. `points` are
        draws in which the condition holds, so that a move which matters can take them out of it.
        """
        if self.is_random or len(self.sources) == 1:
            return set(self.sources)
        rng, flat = fixed_stream(), pooled(points)
        inside = flat[rng.integers(len(flat), size=TRIAL_DRAWS)]
        moves = (1 + abs(inside)) * rng.standard_normal((2, *inside.shape))
        # A factor has no effect where the rest is zero, so every other point steps aside first.
        inside[::2] += MOVES[0] * moves[0, ::2]
        before, steps = 1.0 * self.at(inside), np.geomspace(*MOVES, TRIAL_DRAWS)[:, None] * moves[1]

        def cancels(name: str) -> bool:
            moved, columns = inside.copy(), self.audited.columns([name])
            moved[:, columns] += steps[:, columns]
            # Whatever a move makes fail has had an effect.
            with suppress(Exception):
                return _same(1.0 * self.at(moved), before)
            return False

        names = [name for name in self.sources if not cancels(name)]
        return self.audited.findings.above(names) & self.sources

    @property
    def is_random(self) -> bool:
        """Whether it reads variables that are summed out, which no point determines."""
        return bool(self.inputs.intersection(self.audited.discrete))

    @property
    def drawn_from_prior(self) -> set[str]:
        """The `sources`, and all that bears on a discrete one, which is drawn given the rest."""
        findings, discrete = self.audited.findings, {*self.audited.discrete}
        free = [rv.name for rv in self.audited.model.free_RVs] if self.is_random else []
        return {*self.sources, *(name for name in free if findings.above([name]) & discrete)}

    @property
    def can_reweight(self) -> bool:
        """Whether importance weights can carry its fit to another prior."""
        return False

    def at(self, points: Array, rng: np.random.Generator | None = None, prior: bool = False) -> Any:
        """At points shaped (points, size). `rng` draws any discrete variables."""
        drawing = rng if self.is_random else None
        return self.at_states(self.audited.in_space(points, drawing, prior=prior))

    def read(self, points: Array, rng: np.random.Generator | None, prior: bool) -> dict[str, Any]:
        states = self.audited.in_space(points, rng, prior=prior)
        return dict(zip(self.needed, self.compute(states), strict=True))

    def at_states(self, states: Array) -> Any:
        """At points of the whole space, which have values for the discrete variables."""
        values = dict(zip(self.needed, self.compute(states), strict=True))
        with np.errstate(all="ignore"):
            return self.answers(self.function, self._labelled(values))

    def needs(self, states: Array, hidden: Mask) -> Mask:
        """For each row of `hidden`, whether those discrete coordinates of the `states` are used.

        Trying other values would miss an element that matters only rarely, so they are taken away
        instead. A Deterministic is taken to use every element of the variables behind it.
        """
        space = self.audited.space
        values = dict(zip(self.needed, self.compute(states), strict=True))
        direct = [name for name in self.needed if name in self.audited.discrete]
        behind = space.read_by(name for name in self.needed if name not in direct)
        whole, masks = self.at_states(states), space.layout.split(hidden)

        def fails(row: int) -> bool:
            if any(masks[name][row].any() for name in behind):
                return True
            own = {name: masks[name][row] for name in direct if masks[name][row].any()}
            rest = {name: np.where(own[name], np.array(_Hidden()), values[name]) for name in own}
            with np.errstate(all="ignore"):
                return not _same(self._tried(self.function, self._labelled(values | rest)), whole)

        return np.array([fails(row) for row in range(len(hidden))])

    def _labelled(self, values: dict[str, Any]) -> xr.Dataset:
        """Chains ask thousands of times, so the labels are made once, and the draws get none."""
        if not self._frame:
            first = self.written.labelled({name: x[:1] for name, x in values.items()}, 1)
            self._frame.append(first.drop_vars(SAMPLE_DIMS))
        frame = self._frame[0]
        stored = bambi.as_stored(self.written.bambi, values) if self.written.bambi else values
        arrays = {n: xr.Variable(frame.variables[n].dims, x[None]) for n, x in stored.items()}
        return xr.Dataset(arrays, frame.coords)

    @classmethod
    def _variables_read(
        cls, function: OfDraws, audited: Audited, points: Array, rng: np.random.Generator
    ) -> tuple[str, ...]:
        values = audited.constrain(points, rng, deterministics=True)
        draws = audited.labelled(values, 1)
        if audited.bambi and cls._tried(function, draws) is None:
            # Bambi leaves these out of its draws, since they are as long as the data.
            long = sorted(bambi.per_observation(audited.bambi) & {*audited.model.named_vars})
            draws = audited.labelled(values | reader(audited, long)(points, rng, False), 1)
        whole = cls._first_answers(function, draws)
        every = np.arange(len(whole))
        is_high = whole.reshape(len(whole), -1)[:, 0] > whole.reshape(len(whole), -1)[:, 0].mean()
        for part in (every[is_high], every[~is_high], every[:1], *[every] * CALLS):
            if len(part) and not _same(cls.answers(function, draws.isel(draw=part)), whole[part]):
                raise InputError(
                    f"The {cls.NOUN}'s answer for one draw depends on the other draws, or on "
                    "chance. State it with fixed numbers, and with no mean or quantile over "
                    "'chain' or 'draw'."
                )
        names = [str(name) for name in draws]
        reads = [name for name in names if cls._tried(function, draws.drop_vars(name)) is None]
        return tuple(reads if reads and _same(cls._tried(function, draws[reads]), whole) else names)

    @classmethod
    def _first_answers(cls, function: OfDraws, draws: xr.Dataset) -> Any:
        try:
            return cls.answers(function, draws)
        except PmdecideError:
            raise
        except (KeyError, AttributeError, ValueError, TypeError, IndexError) as error:
            advice = cls.ADVICE
            if isinstance(error, KeyError | AttributeError):
                advice = (
                    "It may read the model's free variables and Deterministics, which are "
                    f"{list(draws)}. Compute anything else inside it."
                )
            raise InputError(
                f"The {cls.NOUN} could not be evaluated ({type(error).__name__}: {error}). {advice}"
            ) from error

    @classmethod
    def _tried(cls, function: OfDraws, draws: xr.Dataset) -> Any:
        """None if the function misses a variable, whatever it raises then."""
        try:
            return cls.answers(function, draws)
        except Exception:
            return None


def _same(found: Any, expected: Any) -> bool:
    """Sums over other numbers of draws may round differently."""
    if found is None or found.shape != expected.shape:
        return False
    size = np.abs(np.nan_to_num(1.0 * expected)).max()
    return bool(np.allclose(found, expected, 1e-5, 1e-9 * size, equal_nan=True))
