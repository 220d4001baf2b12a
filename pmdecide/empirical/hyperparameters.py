"""The named variables: between the optimiser's coordinates and the values that the user knows.

All others are integrated out. `check_proper` refuses those that have an improper prior, as REML's
fixed effects do, if the data do not identify them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from pmdecide import wording
from pmdecide.empirical.approximations import ROUNDING
from pmdecide.empirical.joint import Joint, Ranges, default_limit
from pmdecide.empirical.likelihood import TOLERANCE
from pmdecide.empirical.solution import choose_method
from pmdecide.errors import ModelError
from pmdecide.inference.laplace import Given
from pmdecide.model import bambi
from pmdecide.model.audit.audited import Audited
from pmdecide.model.audit.validity import refuse_invalid_parameters
from pmdecide.model.elements import element_names
from pmdecide.model.latent.conditioned import Elementwise, are_logs, conditioned, derived_from
from pmdecide.model.variables import Labels, Layout
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask, affordable

# A larger Deterministic than a 4 by 4 matrix would swamp the table.
MAX_DERIVED_SIZE = 16
# A start further out than this on a log scale comes from a vague prior, and says little.
FAR_START = 3
# With scales that are wrong by more than this in the log, rounding can hide the latent mode.
FAR_UNITS = 9
# Where the model's own start is impossible: the spreads of clouds about it, and the points in each.
START_SPREADS, CLOUD = np.logspace(-1, 12, 27), 32
# Each is a thousandth of the last, down to where a jitter would be lost in rounding.
JITTER_SHARES = np.logspace(0, -12, 5)
# The ranges whose transforms are logs or log odds.
LOG_IMAGES = {"positive", "unit", "interval", "simplex"}
# Above this `slope_cost`, the hyperparameters make something large, such as a covariance matrix.
LARGE_MATRIX = 20

# A larger variable with a flat prior holds groups' own effects, and not a regression's.
MAX_FIXED_EFFECTS = 200
# The check of so many takes a gradient for each, and a decomposition of about a second.
MOST_CHECKED = 1200
# Moves of such effects: one too small to saturate a link, and one that any data would feel.
NUDGE, FAR = 0.01, 1e4


class Hyperparameters:
    """Elements are those of the named variables, then those of Deterministics of them.

    A packed Cholesky factor comes last, and its standard deviations and correlations in its place.

    Attributes
    ----------
    joint
        The model, in coordinates that are free of all bounds.
    layout, labels, element_names
        Of the elements.
    max_evaluations
        The limit on the work of each stage of a fit.
    """

    def __init__(
        self,
        audited: Audited,
        names: Sequence[str],
        backend: str | None,
        max_evaluations: float | None = None,
    ) -> None:
        self.audited, self.names = audited, list(names)
        self.conditioned = conditioned(audited, names, backend)
        self.max_evaluations = max_evaluations or default_limit(self.conditioned.work)
        self._factors = [name for name in names if audited.images(name) == ["packed factor"]]
        space, self.notes = audited.space, list[str]()
        wanted = [*names, *derived_from(space.model, names)]
        function = space.values_of(wanted)
        self._function, self._wanted = function, wanted
        start = audited.start[0, self.conditioned.held]
        examples = {n: x[0] for n, x in self._own_values(start[None]).items()}
        parts = {name: [f"{name}_stds", f"{name}_corr"] for name in self._factors}
        order = [part for name in names for part in parts.get(name, [name])]
        order += [n for n, x in examples.items() if n not in names and x.size <= MAX_DERIVED_SIZE]
        kept = {name: examples[name] for name in [*order, *self._factors]}
        self.layout = Layout({name: x.shape for name, x in kept.items()})
        self.labels = Labels.of(space.model, kept)
        self.element_names = [e for name in kept for e in element_names(name, self.labels)]
        self._uncentre = self._can_uncentre(examples)

        is_linear = self._are_linear(start)
        outer = self.conditioned.outer
        owners = [outer.name_of(j) for j in range(outer.size)]
        logarithmic = ~is_linear | np.isin(owners, list(are_logs(space.model, names)))
        labels = [label for name in names for label in self._labels_of(name)]
        self._start = self._valid_start(start, is_linear)
        angles = np.array([audited.images(name) == ["circle"] for name in owners])
        plain = Joint(self.conditioned, Ranges.unbounded(outer.size), logarithmic, labels, angles)
        ranges = replace(
            self._ranges(plain, is_linear),
            simplexes=self._simplexes(is_linear),
            stretched=np.array([audited.images(name) == ["correlation factor"] for name in owners]),
        )
        is_log = [not LOG_IMAGES.isdisjoint(audited.images(name)) for name in plain.names]
        self.joint = replace(
            plain,
            ranges=ranges,
            logarithmic=logarithmic | ranges.bounded,
            latent_logs=np.array(is_log, bool)[plain.blocks],
        )

    def starts(self, draws: Array | None) -> list[Array]:
        """The median of any draws, the model's own start, a neutral one and the data's spread.

        All are jittered, since PyMC's gradients can be wrong at round values.
        """
        given = [] if draws is None else [np.median(draws[..., self.conditioned.held], axis=(0, 1))]
        starts = [self.joint.ranges.unconstrain(start) for start in (*given, self._start)]
        if np.abs(starts[-1][self.joint.logarithmic]).max(initial=0.0) > FAR_START:
            starts.append(np.where(self.joint.logarithmic, 0.0, starts[-1]))
        starts += [np.where(self.joint.logarithmic, log, starts[-1]) for log in self._log_spreads()]
        return [self._jittered(start) for start in starts]

    def _jittered(self, start: Array) -> Array:
        """By less, if that would cross a wall beside the start."""
        jitter = fixed_stream().uniform(0.01, 0.03, len(start)) * self._sizes_at(start)
        for moved in start + np.outer(JITTER_SHARES, jitter):
            if np.isfinite(self.joint.log_density(moved, self.joint.start[None])[0]):
                return moved
        return start + jitter

    def _log_spreads(self) -> list[float]:
        """As a scale and as a precision, of continuous data in units that are far from 1."""
        observed = self.audited.space.observed.values()
        spread = max((np.std(x) for x in observed if x.dtype.kind == "f" and x.size), default=0.0)
        log = np.log(spread) if 0 < spread < np.inf else 0.0
        return [log, -2 * log] if abs(log) > FAR_UNITS else []

    def _sizes_at(self, hyper: Array) -> Array:
        """A Cholesky factor that starts diagonal would hide which latent values go together."""
        logarithmic, sizes = self.joint.logarithmic, 0.1 * np.abs(hyper) + 1e-9
        for part in (self.conditioned.outer.slices[name] for name in self._factors):
            sizes[part] = np.exp(hyper[part][logarithmic[part]].min())
        return np.where(logarithmic, 1.0, sizes)

    def points(self, hypers: Array, latent: Array) -> Array:
        """Points of the audited model."""
        return self.conditioned.filled(self.joint.ranges.constrain(hypers), latent)

    def values(self, hypers: Array, latent: Array, rng: np.random.Generator) -> dict[str, Any]:
        """Of every variable and Deterministic, from a row of hyperparameters for each draw."""
        points = self.points(hypers, latent)
        # Neighbouring draws share their hyperparameters, and with them any large matrix.
        cuts = 1 + np.flatnonzero(np.diff(hypers, axis=0).any(axis=1))
        is_worth_it = self.joint.slope_cost > LARGE_MATRIX and len(cuts) < len(points) / 2
        runs = np.split(points, cuts) if is_worth_it else [points]
        parts = [self.audited.constrain(run, rng, deterministics=True) for run in runs]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def elements(self, hypers: Array) -> Array:
        """From (points, coordinates) to (points, elements)."""
        values = self._own_values(self.joint.ranges.constrain(hypers))
        return self.layout.join(
            bambi.as_stored(self.audited.bambi, values) if self._uncentre else values
        )

    def dataset(self, elements: Any) -> xr.Dataset:
        """The named variables, labelled, from one row of elements."""
        values = self.layout.split(elements[None])
        named = {name: values[name][0] for name in self.names}
        return self.labels.dataset(named, {}).copy(deep=True)

    def for_model(self, elements: Array) -> dict[str, Any]:
        """The values of the named variables in the PyMC model, from one row of elements."""
        values = self.layout.split(elements[None])
        values = bambi.centred(self.audited.bambi, values) if self._uncentre else values
        return {name: values[name][0] for name in self.names}

    def _labels_of(self, name: str) -> list[str]:
        """Coordinates are named for their elements, unless a transform changes the shape."""
        shape = self.conditioned.outer.shapes[name]
        is_elementwise = shape == self.layout.shapes[name]
        return element_names(name, self.labels) if is_elementwise else [name] * prod(shape)

    def _own_values(self, held: Array) -> dict[str, Any]:
        latent = np.broadcast_to(self.conditioned.start, (len(held), len(self.conditioned.start)))
        points = self.audited.in_space(self.conditioned.filled(held, latent))
        values = dict(zip(self._wanted, self._function(points), strict=True))
        for name in self._factors:
            stds, correlations = _unpacked(values[name])
            values = {f"{name}_stds": stds, f"{name}_corr": correlations} | values
        return values

    def _can_uncentre(self, examples: dict[str, Any]) -> bool:
        """Bambi's intercept is that of centred predictors, until the slopes turn it back."""
        if not self.audited.bambi:
            return False
        try:
            bambi.as_stored(self.audited.bambi, {name: x[None] for name, x in examples.items()})
        except KeyError:
            self.notes.append(
                "The intercept that is estimated is that at the predictors' means, since not all "
                "of their slopes are named."
            )
            return False
        return True

    def _are_linear(self, start: Array) -> Mask:
        """The coordinates that no transform bends."""
        moves = np.eye(len(start))
        named = Layout({name: self.layout.shapes[name] for name in self.names})
        low, middle, high = (
            named.join(self._own_values(side * moves + 0.1)) for side in (-1, 0, 2)
        )
        return np.isclose(high - middle, 2 * (middle - low), atol=1e-9, rtol=1e-4).all(axis=1)

    def _valid_start(self, start: Array, is_linear: Mask) -> Array:
        """A scale with a flat prior starts at zero, where the model has no density."""
        for fill in (None, 0.5):
            tried = start if fill is None else np.where(is_linear & (start <= 0), fill, start)
            if np.isfinite(self.conditioned.log_density(tried, self.conditioned.start[None])[0]):
                return tried
        if (point := self._nearest_possible(tried, is_linear)) is None:
            refuse_invalid_parameters(self.audited.space, self.audited.findings.terms)
            return start
        self.conditioned.start = point[self.conditioned.free]
        return point[self.conditioned.held]

    def _nearest_possible(self, hyper: Array, is_linear: Mask) -> Array | None:
        """The likeliest point of the narrowest cloud in which any has a density.

        Draws of the prior would not do: a named variable's may be flat, or far from the data.
        """
        density, rng = self.conditioned, fixed_stream()
        centre = density.filled(hyper, density.start[None])
        is_log = np.isin(np.arange(centre.size), density.held[~is_linear])
        for spread, moves_latent in product(START_SPREADS, (False, True)):
            moves = rng.standard_normal((CLOUD, centre.size))
            # All the elements of a variable may have to pass the same bound.
            moves[::2] = moves[::2, self.audited.layout.blocks]
            moves[:, density.free] *= moves_latent
            cloud = centre + moves * np.where(is_log, np.log1p(spread), spread)
            values = density.log_density(cloud[:, density.held], cloud[:, density.free])
            if (is_possible := np.isfinite(values)).any():
                return cloud[is_possible][np.argmax(values[is_possible])]
        return None

    def _simplexes(self, is_linear: Mask) -> list[Indices]:
        """The coordinates of each one that is in PyMC's centred logs."""
        outer = self.conditioned.outer
        places = outer.split(np.arange(outer.size)[None])
        names = [name for name in self.names if self.audited.images(name) == ["simplex"]]
        rows = [row for name in names for row in places[name].reshape(-1, places[name].shape[-1])]
        return [row for row in rows if not is_linear[row].any()]

    def _ranges(self, plain: Joint, is_linear: Mask) -> Ranges:
        """Of the coordinates that have no transform."""
        probed = Ranges.probed(self.conditioned, self._start, is_linear)
        lower = probed.lower.copy()
        for j in np.flatnonzero(is_linear & ~probed.bounded).tolist():
            if self._is_signless(plain, j):
                lower[j] = 0
        return Ranges(lower, probed.upper)

    def _is_signless(self, plain: Joint, j: int) -> bool:
        """Whether it is a scale of symmetric latent values, so that its sign is idle."""
        joint = self.conditioned
        if not isinstance(joint, Elementwise) or not len(joint.start):
            return False
        tilted = joint.with_likelihood_power(2.0)

        def at(value: float) -> Array:
            return np.where(np.arange(len(self._start)) == j, value, self._start + 0.1)

        def unfelt(value: float) -> int:
            slopes = [
                each.value_and_gradient(at(value), joint.start[None] + 0.1)[1]
                for each in (joint, tilted)
            ]
            return int(np.count_nonzero(slopes[0] == slopes[1]))

        size = abs(self._start[j]) or 1.0
        if unfelt(0.0) <= unfelt(size) or (method := choose_method(plain, at(size))) is None:
            return False
        values = [method.rough.at(at(side * size), method.start).value for side in (1, -1)]
        return bool(np.isclose(values[0], values[1], rtol=1e-9))


@np.errstate(all="ignore")
def _unpacked(packed: Array) -> tuple[Array, Array]:
    """The standard deviations and the correlations, from the rows of Cholesky factors."""
    order = int(np.sqrt(2 * packed.shape[-1]))
    factors = np.zeros((*packed.shape[:-1], order, order))
    factors[(..., *np.tril_indices(order))] = packed
    stds = np.linalg.norm(factors, axis=-1)
    rows = factors / stds[..., None]
    return stds, rows @ rows.swapaxes(-1, -2)


def check_proper(hyperparameters: Hyperparameters, hyper: Array, latent: Array) -> None:
    """Under a flat prior, a direction in which the density never changes has no finite integral."""
    joint, improper = hyperparameters.joint, hyperparameters.audited.findings.improper
    owners = np.array(joint.names)[joint.blocks]
    columns = np.flatnonzero(np.isin(owners, improper))
    if not 0 < len(columns) <= affordable(Given(joint, hyper), MAX_FIXED_EFFECTS, MOST_CHECKED):
        return
    points = np.tile(latent[0], (len(columns) + 2, 1))
    nudges = fixed_stream().normal(0, NUDGE, (len(points), len(columns)))
    points[:2, columns] += nudges[:2]
    # Effects on a response in the billions are in billions too, as their slight slopes show.
    slopes = np.abs(joint.value_and_gradient(hyper, points[:2])[1][:, columns]).max(axis=0)
    units = 1 / np.where((slopes > 0) & (slopes < 1), slopes, 1)
    points[:, columns] = latent[0, columns] + nudges * units
    values, gradients = joint.value_and_gradient(hyper, points)
    if not np.isfinite(gradients := gradients[:, columns]).all():
        return
    sizes = np.linalg.norm(gradients, axis=0)
    sizes[sizes == 0] = 1
    weakest = np.linalg.svd(gradients / sizes)[2][-1]
    # Gradients only point it out, since they also line up where a link saturates.
    move = np.zeros(len(owners))
    move[columns] = weakest / sizes / np.abs(weakest / sizes / units).max()
    changes = joint.log_density(hyper, points[0] + np.outer([-FAR, FAR], move)) - values[0]
    if np.abs(changes).max() + ROUNDING * abs(values[0]) < TOLERANCE:
        names = wording.listed(dict.fromkeys(owners[columns][np.abs(weakest) > NUDGE].tolist()))
        raise ModelError(
            f"The prior of {names} is improper, and the data do not identify all of it, so it "
            "can't be integrated out. Collinear predictors do that. Drop one, or give it a proper "
            "prior."
        )
