"""Preposterior simulation: the designs to value, and a study of each design for every draw."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import check_arguments, is_many
from pmdecide.decisions.inputs.guards import explained
from pmdecide.decisions.inputs.labels import Layout, numbered
from pmdecide.decisions.inputs.predict import Outcomes, Predict
from pmdecide.decisions.inputs.sample import Sample
from pmdecide.decisions.losses.base import quantity
from pmdecide.draws import SAMPLE_DIMS, Guarded
from pmdecide.errors import InputError, LimitError
from pmdecide.stats.coupling import CoupledGenerator
from pmdecide.stats.shared_noise import CALLS, shares_noise
from pmdecide.stats.summary_statistics import LikelihoodStatistics, Part
from pmdecide.streams import fixed_stream, stream
from pmdecide.target import Array
from pmdecide.wording import listed

MAX_SIZES = 1000
"""Each takes a regression of its own, so this many take minutes."""

SIMULATED_ROWS, MOST_SIMULATIONS = 24_000, 6
"""Few draws each get several studies, which averages out their noise, up to these limits."""

TRIAL_DRAWS = 200
"""The checks of an experiment call it many times, so they use only this many draws."""

TWIN_DRAWS = 4000
"""Twin studies cost two more simulations of each draw, so draws are thinned to about this many."""

MANY_VALUES = 30
"""Where this many values differ between two calls, two others do not agree in all by chance."""

ANCHORS, ANCHORS_PER_PARAMETER, MOST_ANCHORS = 32, 6, 384
"""The draws at which each study's likelihood is evaluated."""

MOST_CATEGORIES = 12
"""The regression reads categories as numbers in no order, and can follow about this many."""

LIKELIHOOD_TERMS, MOST_LIKELIHOOD_TERMS = 1e8, 2e9
"""About a second's work, past which studies are repeated less, and the most that is ever done."""


def read_sizes(sizes: Any, max_sizes: int) -> list[Any]:
    """Each size or design, in the order given."""
    stop = int(max_sizes) + 1 if max_sizes < np.inf else None
    if isinstance(sizes, pd.DataFrame):
        sizes = sizes.iloc[:stop].to_dict("records")
    if isinstance(sizes, Mapping) and not all(isinstance(key, Real) for key in sizes):
        raise InputError(
            "sizes is a dict, which could be one design or the names of several. Pass a list: "
            "[sizes] for one design, list(sizes) for the names, or list(sizes.values())."
        )
    given = list(islice(sizes, stop)) if is_many(sizes) else [sizes]
    if len(given) > max_sizes:
        raise LimitError(
            f"There are more than max_sizes={max_sizes:,} sizes, and each needs a regression of "
            "its own. Value changes slowly with size, so try a few, as from np.geomspace, or "
            "raise max_sizes."
        )
    given = [_widened(size) for size in given]
    numbers: list[Any] = [size for size in given if isinstance(size, Real)]
    if not given or any(s is None for s in given) or not all(0 <= n < np.inf for n in numbers):
        raise InputError(
            f"sizes must be numbers, at least zero, or designs such as tuples, not {given[:8]!r}."
        )
    if len(numbers) == len(given):
        kind = int if all(number % 1 == 0 and number < 2**62 for number in numbers) else float
        return [kind(number) for number in numbers]
    return given


def _widened(design: Any) -> Any:
    """With whole numbers that can't wrap round, as NumPy's narrow ones do."""
    dtype = getattr(design, "dtype", None)
    if isinstance(dtype, np.dtype) and not design.ndim:
        return design.item()
    if getattr(dtype, "kind", "O") in "iu":
        return design.astype(np.int64)
    return _mapped(_widened, design)


def _mapped(function: Any, design: Any) -> Any:
    """A container of the same kind with the function applied to each item; else the design."""
    if type(design) is dict:
        return {name: function(item) for name, item in design.items()}
    if type(design) in (list, tuple):
        return type(design)(map(function, design))
    return design._make(map(function, design)) if hasattr(design, "_make") else design


def doubled(design: Any) -> Any:
    """A design of twice the size, which shows what in a study's result are its observations."""
    is_whole = getattr(design, "dtype", np.dtype(float)).kind == "i" or type(design) is int
    if is_whole or (isinstance(design, float) and design >= 1):
        return 2 * design
    return _mapped(doubled, design)


def label(design: Any) -> Any:
    """What stands for a design in an index: a number, a tuple of them, or text."""
    design = _widened(design)
    if isinstance(design, pd.DataFrame):
        return f"{len(design):,} rows"
    if isinstance(design, Mapping | pd.Series):
        return ", ".join(f"{name}={label(item)}" for name, item in design.items())
    if isinstance(design, list | tuple) or np.ndim(design):
        return tuple(map(label, design))
    return design if isinstance(design, Real | str) else str(design)


def by_label(given: Sequence[Any]) -> tuple[pd.Index, list[Any]]:
    """Numbers are sorted and kept once. Designs keep their order, and no two share a label."""
    if all(isinstance(size, Real) for size in given):
        return pd.Index(sizes := sorted(set(given)), name="size"), sizes
    labels = numbered([label(design) for design in given])
    return pd.Index(labels, name="size", tupleize_cols=False), list(given)


def _arrays(found: Any, draws: xr.Dataset, what: str) -> list[Array]:
    """Each part of what a function returned, shaped (chain, draw, ...)."""
    if isinstance(found, Mapping | list | tuple):
        parts = found.values() if isinstance(found, Mapping) else found
        return [array for part in parts for array in _arrays(part, draws, what)]
    shape = tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
    if isinstance(found, xr.DataArray) and set(SAMPLE_DIMS) <= set(found.dims):
        found = found.transpose(*SAMPLE_DIMS, ...)
    values = np.asarray(found)
    if values.shape[:2] != shape and values.shape[:1] == (shape[0] * shape[1],):
        values = values.reshape(shape + values.shape[1:])
    if values.shape[:2] != shape or values.dtype.kind not in "biuf":
        raise InputError(
            f"{what} has shape {values.shape} and type {values.dtype}, when it is given "
            f"{shape[0]} by {shape[1]} of the draws. It must be numbers for each chain and draw, "
            f"shaped {shape} with any other dimensions after those."
        )
    if not np.isfinite(values).all():
        raise InputError(
            f"{what} is not finite in some draws. Where a value is missing or undefined, return 0, "
            "and return beside it an array that says where."
        )
    return [values.astype(float)]


def is_text(values: Any) -> bool:
    values = np.asarray(values)
    return values.dtype.kind in "OU" and all(isinstance(x, str) for x in values.flat)


def _numbered(found: Any, categories: dict[str, int]) -> Any:
    """With a number for each text, which joins the `categories` if it is new."""
    if isinstance(found, Mapping):
        return {name: _numbered(part, categories) for name, part in found.items()}
    if isinstance(found, list | tuple):
        return [_numbered(part, categories) for part in found]
    if not is_text(found):
        return found
    texts, places = np.unique(np.ravel(found), return_inverse=True)
    numbers = np.array([categories.setdefault(str(text), len(categories)) for text in texts], int)
    if len(categories) > MOST_CATEGORIES:
        raise InputError(
            f"The experiment's result has over {MOST_CATEGORIES} different texts, such as "
            f"{listed(categories, 3)}. Give numbers, or for each category whether it occurred."
        )
    numbers = numbers[places].reshape(np.shape(found))
    return found.copy(data=numbers) if isinstance(found, xr.DataArray) else numbers


def for_each_draw(
    draws: xr.Dataset, function: Callable[[xr.Dataset], Any], what: str
) -> list[Array]:
    """Each part for all the draws, shaped (sample, ...)."""
    return _over_blocks(Sample(draws).read_by(function, drawwise=True, scan=False), function, what)


def _over_blocks(sample: Sample, function: Callable[[xr.Dataset], Any], what: str) -> list[Array]:
    blocks = [_arrays(function(block), block, what) for _, block in sample.blocks()]
    return [_flat(np.concatenate(part, axis=1)) for part in zip(*blocks, strict=True)]


def _flat(part: Array) -> Array:
    return part.reshape(part.shape[0] * part.shape[1], *part.shape[2:])


def known_values(
    draws: xr.Dataset, sources: list[Any], what: str, units: Layout
) -> tuple[Array, Array]:
    """Some variables or functions of the draws: (sample, input), and (sample, unit, variable).

    The second holds those that have a value for each unit.
    """

    def is_own(values: xr.DataArray) -> bool:
        labels = {dim: values.get_index(dim) for dim in units.dims if dim in values.dims}
        same = (dim in labels and labels[dim].equals(own) for dim, own in units.indexes.items())
        return bool(units.dims) and all(same)

    def read(some: xr.Dataset) -> list[xr.DataArray]:
        found = (quantity(some, source) for source in sources)
        return [x.transpose(*units.dims, ...) if is_own(x) else x for x in found]

    kinds = [is_own(values) for values in read(draws.isel(draw=slice(2)).compute())]
    parts = list(zip(for_each_draw(draws, read, what), kinds, strict=True))
    count = len(parts[0][0])
    shared = [part.reshape(count, -1) for part, is_own in parts if not is_own]
    own = [part.reshape(count, units.size, -1) for part, is_own in parts if is_own]
    none = np.empty((count, units.size, 0))
    return np.hstack([none[:, 0], *shared]), np.concatenate([none, *own], axis=2)


@dataclass(frozen=True)
class Likelihood:
    """The model's likelihood of a study at a few draws, and the statistics of that."""

    at_anchors: Any
    statistics: LikelihoodStatistics

    def __call__(self, parts: list[Array]) -> Array:
        return self.statistics(self.at_anchors.of(parts))


@dataclass(frozen=True)
class Studies:
    """Several runs of an experiment for every draw, one run after another along the first axis.

    Attributes
    ----------
    example, categories
        What the experiment returns for a few draws, and the number that stands for each text.
    sufficient, likelihood
        Statistics of each study's likelihood if that is known, and what gives them for others.
    """

    runs: int
    parts: list[Part]
    example: Any
    categories: Mapping[str, int]
    sufficient: Array | None = None
    likelihood: Likelihood | None = None


class Experiment:
    """A user's function or a `Predict`, which simulates one study for each draw."""

    def __init__(self, given: Any, model: Any, backend: str | None) -> None:
        self._given, self._outcomes, self._categories = given, None, dict[str, int]()
        if isinstance(given, Predict):
            self._outcomes = Outcomes(given, model, backend)
        elif callable(given):
            check_arguments(given, "experiment", "draws", "size", "rng")
            self._given = Guarded(lambda draws, design, rng: given(draws, deepcopy(design), rng))
        else:
            raise InputError(
                "experiment must be a dec.Predict, or a function experiment(draws, size, rng) "
                "that uses the NumPy generator to simulate the study's data, or a summary, for "
                "each draw."
            )

    def __call__(self, draws: xr.Dataset, design: Any, rng: np.random.Generator) -> Any:
        return _numbered(self._result(draws, design, rng), self._categories)

    def _result(self, draws: xr.Dataset, design: Any, rng: np.random.Generator) -> Any:
        if self._outcomes is not None:
            return self._outcomes.predicted(draws, int(rng.integers(2**31)), deepcopy(design))[0]
        with explained("experiment", draws):
            return self._given(draws, design, rng)

    def width(self, draws: xr.Dataset, design: Any) -> int:
        """The number of values in one study."""
        shapes = self._shapes(draws.isel(draw=slice(2)).compute(), design)
        return sum(int(np.prod(shape)) for shape in shapes)

    def simulator(
        self, draws: xr.Dataset, rng: np.random.Generator
    ) -> Callable[[Any], list[Array]]:
        """From a design, each array of one more study for every draw, shaped (sample, ...)."""
        samples: dict[int, Sample] = {}

        def simulate(design: Any) -> list[Array]:
            if id(design) not in samples:
                samples[id(design)] = Sample(draws).read_by(
                    lambda d: self(d, design, rng), drawwise=True, scan=False
                )
            sample = samples[id(design)]
            return _over_blocks(sample, lambda d: self(d, design, rng), result_of(design))

        return simulate

    def studies(
        self, draws: xr.Dataset, design: Any, seed: int, max_cells: float, most: int
    ) -> Studies:
        """Run it up to `most` times for every draw."""
        what, count = result_of(design), draws.sizes["chain"] * draws.sizes["draw"]
        few = draws.isel(draw=slice(2)).compute()
        example, categories = self._result(few, design, fixed_stream()), self._categories
        shapes = [part.shape[2:] for part in _arrays(_numbered(example, categories), few, what)]
        width = sum(int(np.prod(shape)) for shape in shapes)
        if (cells := count * width) > max_cells:
            raise LimitError(
                f"{what} has {cells:.3g} values, and the limit is {max_cells:.3g}. Simulate a "
                "summary of the data, such as their mean or count, or raise max_cells."
            )
        if self._outcomes is None:
            self._refuse_shared_noise(draws, design)
        likelihood = self._likelihood(draws, design, width)
        runs = min(SIMULATED_ROWS // count, max_cells / 4 // max(cells, 1), most)
        if likelihood is not None:
            runs = min(runs, LIKELIHOOD_TERMS // (cells * len(likelihood.anchors)))
        runs = int(np.clip(runs, 1, MOST_SIMULATIONS))
        simulate = self.simulator(draws, stream(seed, "experiment"))
        found = [simulate(design) for _ in range(runs)]
        values = [np.concatenate(part) for part in zip(*found, strict=True)]
        parts = list(map(Part, values, self._growing(few, design, shapes)))
        if likelihood is not None:
            table = likelihood.of(values)
            statistics = LikelihoodStatistics.of(table, likelihood.anchors)
            return Studies(
                runs,
                parts,
                example,
                categories,
                statistics(table),
                Likelihood(likelihood, statistics),
            )
        if any(part.observation_axes for part in parts):
            twins = zip(parts, self._twins(draws, design, seed), strict=True)
            parts = [replace(part, twins=pair) for part, pair in twins]
        return Studies(runs, parts, example, categories)

    def _twins(self, draws: xr.Dataset, design: Any, seed: int) -> list[tuple[Array, Array]]:
        """For each part, pairs of studies that have the same random numbers and different draws."""
        step = max(1, draws.sizes["chain"] * draws.sizes["draw"] // TWIN_DRAWS)
        some = draws.isel(draw=slice(None, None, step))
        others = _reversed(some)

        def run(own: xr.Dataset, kind: type[np.random.Generator]) -> list[Array]:
            rng = kind(stream(seed, "twin studies").bit_generator)
            return for_each_draw(own, lambda d: self(d, design, rng), result_of(design))

        def pairs(kind: type[np.random.Generator]) -> list[tuple[Array, Array]]:
            return list(zip(run(some, kind), run(others, kind), strict=True))

        with suppress(ValueError, TypeError):  # NumPy takes a little more, such as a shape of 0.
            return pairs(CoupledGenerator)
        return pairs(np.random.Generator)

    def _refuse_shared_noise(self, draws: xr.Dataset, design: Any) -> None:
        some, rng = draws.isel(chain=[0], draw=slice(TRIAL_DRAWS)).compute(), fixed_stream()
        if some.sizes["draw"] < TRIAL_DRAWS / 10:
            some = _spaced(draws, TRIAL_DRAWS)
        calls = (_arrays(self(some, design, rng), some, result_of(design)) for _ in range(CALLS))
        if any(shares_noise(np.stack([*map(_flat, part)])) for part in zip(*calls, strict=True)):
            raise InputError(
                "The experiment uses one random number for all the draws, so it simulates one "
                "study and not one for each. Give each draw numbers of its own, as "
                "rng.normal(draws[name], sd) and rng.normal(0, sd, draws[name].shape) do."
            )

    def refuse_repeated_noise(self, draws: xr.Dataset, design: Any) -> None:
        """Noise that repeats stays in its place when the draws are reversed. A signal does not."""
        if self._outcomes is not None:
            return
        some, rng = _spaced(draws, TRIAL_DRAWS), fixed_stream()
        calls = (
            _arrays(self(own, design, rng), own, result_of(design))
            for own in (some, some, _reversed(some))
        )
        for first, again, turned in zip(*calls, strict=True):
            moved = ~np.isclose(first, turned[::-1, ::-1], atol=0)
            if np.array_equal(first, again) and moved.sum() >= MANY_VALUES:
                raise InputError(
                    "The experiment uses the same random numbers in every call, so each batch "
                    "would repeat the first. Draw them from the rng that it is given, and seed no "
                    "generator inside it."
                )

    def _shapes(self, few: xr.Dataset, design: Any) -> list[tuple[int, ...]]:
        found = self(few, design, fixed_stream())
        return [part.shape[2:] for part in _arrays(found, few, result_of(design))]

    def _growing(
        self, few: xr.Dataset, design: Any, shapes: list[tuple[int, ...]]
    ) -> list[tuple[int, ...]]:
        try:
            pairs = list(zip(shapes, self._shapes(few, doubled(design)), strict=True))
        except Exception:  # It may know only the designs that were asked for.
            pairs = list(zip(shapes, shapes, strict=True))
        return [
            tuple(i for i, (a, b) in enumerate(zip(ours, other, strict=False), 1) if 1 < a != b)
            for ours, other in pairs
        ]

    def _likelihood(self, draws: xr.Dataset, design: Any, width: int) -> Any:
        """None unless the model gives it, and the result has more values than parameters."""
        if (outcomes := self._outcomes) is None or width <= 1:
            return None
        from pmdecide.model.prediction.study_likelihood import study_likelihood

        data, coords = outcomes.design(deepcopy(design))
        anchors = _spaced(draws, MOST_ANCHORS)
        study = self._result(anchors.isel(chain=[0], draw=slice(8)), design, fixed_stream())
        likelihood = study_likelihood(
            outcomes.model, anchors, study, data, coords, outcomes.backend
        )
        if likelihood is None or width <= (size := likelihood.anchors.shape[1]):
            return None
        likelihood = likelihood.thinned(max(ANCHORS, ANCHORS_PER_PARAMETER * size))
        terms = draws.sizes["chain"] * draws.sizes["draw"] * width * len(likelihood.anchors)
        return likelihood if terms <= MOST_LIKELIHOOD_TERMS else None


def result_of(design: Any) -> str:
    return "The experiment's result" + ("" if design is None else f" for size {label(design)}")


def _reversed(draws: xr.Dataset) -> xr.Dataset:
    turned = draws.isel(dict.fromkeys(SAMPLE_DIMS, slice(None, None, -1)))
    return turned.assign_coords({dim: draws.get_index(dim) for dim in SAMPLE_DIMS})


def _spaced(draws: xr.Dataset, count: int) -> xr.Dataset:
    """About this many, from all along the chains."""
    draws = draws.isel(chain=slice(count))
    step = max(1, draws.sizes["chain"] * draws.sizes["draw"] // count)
    return draws.isel(draw=slice(None, None, step)).compute()
