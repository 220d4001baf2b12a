"""A region that the user states as a function of labelled draws, as a test of points."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.mistakes import check_arguments
from pmdecide.draws import SAMPLE_DIMS, Guarded
from pmdecide.errors import InputError, PmdecideError
from pmdecide.hypotheses.sides import reader
from pmdecide.model.audited import Audited
from pmdecide.numerics.shared_noise import CALLS
from pmdecide.numerics.target import Array
from pmdecide.wording import listed

RegionFunction = Callable[[xr.Dataset], Any]
PROBES = 64
# Chains ask about this few points thousands of times, so their labels are worth keeping.
FEW_POINTS = 1024


@dataclass(frozen=True)
class Region:
    """A part of a model's parameter space.

    Attributes
    ----------
    reads, sources
        The variables that the user's function reads, and the free variables behind those.
    """

    name: str
    audited: Audited
    function: RegionFunction
    reads: tuple[str, ...]
    sources: frozenset[str]
    read: Callable[..., dict[str, Any]]
    is_complement: bool = False
    _frames: dict[int, xr.Dataset] = field(default_factory=dict)

    @classmethod
    def of(
        cls, audited: Audited, function: RegionFunction, points: Array, rng: np.random.Generator
    ) -> "Region":
        """`points` are draws shaped (chain, draw, size), on which the function is tried."""
        check_arguments(function, "region", "draws")
        flat = points.reshape(points.shape[0] * points.shape[1], -1)
        draws = audited.dataset(flat[None, rng.integers(len(flat), size=PROBES)], rng)
        reads = _variables_read(function, draws)
        free = [rv.name for rv in audited.model.free_RVs]
        # Bambi's stored intercept depends on the slopes.
        needed = list(dict.fromkeys([*reads, *free])) if audited.bambi else list(reads)
        sources = frozenset(audited.findings.above(needed).intersection(free))
        name = getattr(function, "__name__", "<lambda>")
        if name == "<lambda>":
            name = f"a region of {listed(reads, 3, str)}"
        return cls(name, audited, function, reads, sources, reader(audited, needed))

    def on(self, audited: Audited) -> "Region":
        """The same region in another audit of the same variables."""
        return replace(self, audited=audited, read=reader(audited, self.reads))

    def holds(
        self, points: Array, rng: np.random.Generator | None = None, *, prior: bool = False
    ) -> Any:
        """Which points, shaped (points, size), lie inside. `rng` draws any discrete variables."""
        if not len(points):
            return np.zeros(0, bool)
        values = self.read(points, rng if self.is_random else None, prior)
        with np.errstate(all="ignore"):
            return _verdicts(self.function, self._labelled(values)) != self.is_complement

    def _labelled(self, values: dict[str, Any]) -> xr.Dataset:
        count = max(map(len, values.values()))
        if count in self._frames:
            return self._frames[count].copy(data={name: x[None] for name, x in values.items()})
        draws = self.audited.labelled(values, 1)
        if count <= FEW_POINTS and not self.audited.bambi:
            self._frames[count] = draws
        return draws

    @property
    def is_random(self) -> bool:
        """Whether it involves variables that are summed out, which no point determines."""
        return bool(self.sources.intersection(self.audited.discrete))


def _variables_read(function: RegionFunction, draws: xr.Dataset) -> tuple[str, ...]:
    try:
        whole = _verdicts(function, draws)
    except (KeyError, AttributeError) as error:
        raise InputError(
            f"The region could not be evaluated ({type(error).__name__}: {error}). It may read "
            f"the model's free variables and Deterministics, which are {list(draws)}. Compute "
            "anything else inside it."
        ) from error
    except PmdecideError:
        raise
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"The region could not be evaluated ({type(error).__name__}: {error}). It is given "
            "many draws at once, so join conditions with &, | and ~, as in "
            "(d['x'] > -1) & (d['x'] < 1), and not with and, or, if or -1 < d['x'] < 1."
        ) from error
    repeats = [np.arange(len(whole))] * CALLS
    for part in (np.flatnonzero(whole), np.flatnonzero(~whole), np.arange(1), *repeats):
        if len(part) and (_verdicts(function, draws.isel(draw=part)) != whole[part]).any():
            raise InputError(
                "The region's answer for one draw depends on the other draws, or on chance. State "
                "it with fixed numbers, and with no mean or quantile over 'chain' or 'draw'."
            )
    gives_the_same = partial(_agrees, function, whole)
    names = [str(name) for name in draws]
    reads = [name for name in names if gives_the_same(draws.drop_vars(name)) is None]
    return tuple(reads if reads and gives_the_same(draws[reads]) else names)


def _agrees(function: RegionFunction, expected: Any, draws: xr.Dataset) -> bool | None:
    """None if the function misses a variable, whatever it raises then."""
    try:
        return bool((_verdicts(function, draws) == expected).all())
    except Exception:
        return None


def _verdicts(function: RegionFunction, draws: xr.Dataset) -> Any:
    answer = Guarded(function)(draws)
    if isinstance(answer, xr.DataArray):
        if extra := [d for d in answer.dims if d not in SAMPLE_DIMS and answer.sizes[d] > 1]:
            raise InputError(
                f"The region gives an answer for each {extra[0]!r}, and one for each draw is "
                f"needed. Add .all({extra[0]!r}) or .any({extra[0]!r}), or select one element."
            )
        answer = answer.to_numpy()
    array = np.asarray(answer) if isinstance(answer, np.ndarray | np.generic) else None
    if array is None or array.dtype != bool or array.size != draws.sizes["draw"]:
        found = type(answer).__name__ if array is None else f"{array.size} {array.dtype} values"
        raise InputError(
            f"A region must return True or False for each draw, as lambda d: d['delta'] > 0 does. "
            f"For {draws.sizes['draw']} draws it returned {found}."
        )
    return array.ravel()
